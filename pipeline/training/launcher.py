"""Assigning devices to the ranks of one machine, starting them, and reporting why they failed.

Each rank process runs this module as `python -m pipeline.training.launcher`.
"""

# A rank process must monitor its parent and configure MONAI before the slow imports run.
__lazy_modules__ = [
    "pipeline.models.devices",
    "pipeline.runtime.distributed",
    "pipeline.training.ensemble_runner",
    "tensorboard",
    "torch",
    "torch.distributed.elastic.multiprocessing",
    "torch.distributed.elastic.multiprocessing.errors",
    "torch.distributed.launcher.api",
]

import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from tensorboard import program
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from pipeline.config.loading import load_config
from pipeline.config.schema import Config
from pipeline.core.errors import USER_ERRORS, PipelineError, RunInterruptedError, format_exception
from pipeline.io.files import write_atomically
from pipeline.models.devices import configure_backends, select_devices, translate_mps_errors
from pipeline.runtime.distributed import RankCommunicationError, get_rank, join_process_group
from pipeline.runtime.lazy_monai import enable_lazy_monai
from pipeline.runtime.logs import get_log_level, set_log_level
from pipeline.runtime.resources import configure_cpu_allocator, enable_huge_pages
from pipeline.runtime.signals import get_stop_signals, track_keyboard_interrupt
from pipeline.training.ensemble_runner import Devices, EnsembleRunner, TrainingOptions

_MODULE_NAME = "pipeline.training.launcher"
logger = logging.getLogger(_MODULE_NAME)

type _RankErrors = dict[int, PipelineError]
_OPTIONS_FILE_NAME, _ERROR_SUFFIX = "options.pickle", ".error"


def launch_training(config: Config, options: "TrainingOptions") -> Path:
    """Train in this process if it is the only rank or torchrun started it, or else start the ranks.

    Args:
        config: The config that `options` refers to.
        options: The options of the command.

    Returns:
        The path of the final model or, while other members are unfinished, of this member's model.
    """
    devices_by_rank = _assign_devices(config, options)
    rank_count = max(options.cpu_rank_count, len(devices_by_rank))
    if "LOCAL_RANK" in os.environ or rank_count == 1:
        return _run_rank(config, options)
    # Checking here reports an invalid config once, instead of once for each rank.
    runner = EnsembleRunner(config, options, devices_by_rank[0], rank_count)
    runner.run_directory.check_conflicts()
    _start_ranks(options, rank_count)
    return runner.run_directory.get_result_path()


def _assign_devices(config: Config, options: "TrainingOptions") -> list["Devices"]:
    """Return the GPUs of each local rank, or one entry for the CPU, which all ranks share."""
    gpus_per_rank = len(config.Trainer.gpu_checkpoints) + 1
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    gpu_indices = list(options.gpu_indices)
    if not (gpu_indices or options.cpu_rank_count) and torch.cuda.is_available():
        gpu_indices = list(range(max(1, local_world_size) * gpus_per_rank))
    devices = select_devices(gpu_indices, bool(options.cpu_rank_count))
    if len(devices) % gpus_per_rank:
        raise PipelineError(
            f"Trainer.gpu_checkpoints: each rank needs {gpus_per_rank} GPUs; this run has "
            f"{len(gpu_indices)}. List a multiple of {gpus_per_rank} GPUs after --gpu."
        )
    rank_count = len(gpu_indices) // gpus_per_rank or options.cpu_rank_count
    if local_world_size not in (0, rank_count) and (gpu_indices or options.cpu_rank_count > 1):
        raise PipelineError(
            f"torchrun started {local_world_size} ranks on this machine, but --gpu or --cpu "
            f"specifies {rank_count}. The rank counts must be equal."
        )
    offsets = range(0, len(devices), gpus_per_rank)
    return [devices[offset : offset + gpus_per_rank] for offset in offsets]


def _run_rank(config: Config, options: "TrainingOptions") -> Path:
    """Configure this process as one rank, and train."""
    devices_by_rank = _assign_devices(config, options)
    if (devices := devices_by_rank[0])[0].type == "cuda":
        devices = devices_by_rank[int(os.environ.get("LOCAL_RANK", 0))]
        torch.cuda.set_device(devices[0])
    else:
        configure_cpu_allocator()
    with translate_mps_errors(devices[0]), configure_backends(config.Trainer), ExitStack() as stack:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            stack.enter_context(join_process_group(devices[0]))
        runner = EnsembleRunner(config, options, devices)
        if options.should_serve_tensorboard and get_rank() == 0:
            _start_tensorboard(runner.run_directory.statistics_directory, stack)
        runner.train_members()
    return runner.run_directory.get_result_path()


def _start_tensorboard(log_directory: Path, stack: ExitStack) -> None:
    """Serve `log_directory` on a free loopback port until `stack` is closed.

    The server runs in this process, so that it cannot outlive the run.
    """
    servers = []

    def create_server(*arguments: Any) -> Any:
        servers.append(program.create_port_scanning_werkzeug_server(*arguments))
        return servers[0]

    application = program.TensorBoard(server_class=create_server)
    arguments = ["tensorboard", "--load_fast=false"]
    application.configure(arguments, logdir=str(log_directory), host="127.0.0.1", port=0)
    # The port is random, so the URL must be printed with --quiet too.
    logger.warning("TensorBoard is at %s", application.launch())
    stack.callback(servers[0].server_close)
    stack.callback(servers[0].shutdown)


def _start_ranks(options: "TrainingOptions", rank_count: int) -> None:
    """Run `rank_count` ranks with torch's elastic launcher, and raise the cause of any failure."""
    with tempfile.TemporaryDirectory() as directory_name, ExitStack() as stack:
        _configure_launcher_process(stack)
        directory = Path(directory_name)
        (directory / _OPTIONS_FILE_NAME).write_bytes(pickle.dumps((options, get_log_level())))
        launch_config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=rank_count,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(directory_name),
            signals_to_handle=",".join(stop_signal.name for stop_signal in get_stop_signals()),
        )
        arguments = "-u", "-m", _MODULE_NAME, directory_name, str(os.getpid())
        try:
            elastic_launch(launch_config, sys.executable)(*arguments)
        except SignalException as error:
            interruption = RunInterruptedError(f"stopped by {error.sigval.name}", error.sigval)
            raise _select_cause(_read_rank_errors(directory)) or interruption from None
        except ChildFailedError as error:
            errors = _read_rank_errors(directory)
            raise _select_cause(errors) or _create_rank_error(error.failures, errors) from None


def _configure_launcher_process(stack: ExitStack) -> None:
    """Set the environment that the ranks inherit. Closing `stack` restores the process state."""
    # OMP_NUM_THREADS=1 is torchrun's default. torch overwrites TORCHELASTIC_SIGNALS_TO_HANDLE.
    env_defaults = {"OMP_NUM_THREADS": "1", "TORCHELASTIC_SIGNALS_TO_HANDLE": ""}
    # The timeout in seconds for a rank to finish its step and checkpoint after a stop signal.
    env_defaults["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "120"
    if sys.platform == "linux":
        env_defaults["GLOO_SOCKET_IFNAME"] = "lo"
    for name, default in env_defaults.items():
        if name not in os.environ:
            stack.callback(os.environ.pop, name)
        stack.callback(os.environ.update, {name: os.environ.setdefault(name, default)})
    for stop_signal in get_stop_signals():  # The elastic launcher replaces their handlers.
        stack.callback(signal.signal, stop_signal, signal.getsignal(stop_signal))
    # The elastic launcher's failure report would obscure the rank's error message.
    stack.callback(logging.disable, logging.root.manager.disable)
    logging.disable(logging.ERROR)


def _read_rank_errors(directory: Path) -> _RankErrors:
    """Return the error that each rank reported, by rank and in chronological order."""
    paths = sorted(directory.glob(f"*{_ERROR_SUFFIX}"), key=lambda path: path.stat().st_mtime_ns)
    return {int(path.stem): pickle.loads(path.read_bytes()) for path in paths}


def _select_cause(errors: _RankErrors) -> PipelineError | None:
    """Return the earliest error that is not a consequence of another rank's failure.

    Interruptions have the lowest priority, because the launcher sends SIGTERM to surviving ranks.
    Only the interruption of rank 0 is used, since it states whether a checkpoint was saved.
    """
    for error in errors.values():
        if not isinstance(error, RankCommunicationError | RunInterruptedError):
            return error
    return errors[0] if isinstance(errors.get(0), RunInterruptedError) else None


def _create_rank_error(failures: Mapping[int, Any], errors: _RankErrors) -> PipelineError:
    """Return the error of the rank that most likely failed first.

    The order of precedence is a rank that exited without an error file, a rank with an error file,
    and a rank that received SIGTERM. `failures` maps each failed rank to torch's `ProcessFailure`.
    """
    is_terminated = {rank: failures[rank].exitcode == -signal.SIGTERM for rank in failures}
    rank = min(failures, key=lambda rank: (is_terminated[rank], rank in errors, rank))
    if rank in errors:
        return errors[rank]
    if (failure := failures[rank]).exitcode >= 0:
        return PipelineError(f"rank {rank} exited with status {failure.exitcode}")
    hint = ", possibly by the out-of-memory killer" if failure.exitcode == -signal.SIGKILL else ""
    return PipelineError(f"rank {rank} was killed by {failure.signal_name()}{hint}")


def _run_rank_process(directory: Path, launcher_pid: int) -> int:
    """Run a rank that `_start_ranks` started, and return its exit status."""

    def monitor_launcher() -> None:
        while os.getppid() == launcher_pid:
            time.sleep(0.2)
        os._exit(1)  # An orphaned rank would continue training and never release the run's locks.

    threading.Thread(target=monitor_launcher, daemon=True).start()
    rank = os.environ["RANK"]
    try:
        with track_keyboard_interrupt():
            options, log_level = pickle.loads((directory / _OPTIONS_FILE_NAME).read_bytes())
            set_log_level(log_level)
            enable_huge_pages()
            _run_rank(load_config(options.config_path, options.overrides), options)
    except KeyboardInterrupt:
        return 1
    except Exception as error:
        is_communication_error = isinstance(error, RankCommunicationError)
        error_type = RankCommunicationError if is_communication_error else PipelineError
        message = error if isinstance(error, USER_ERRORS) else format_exception(error)
        is_interruption = isinstance(error, RunInterruptedError)
        reported_error = error if is_interruption else error_type(f"rank {rank}: {message}")
        with write_atomically(directory / f"{rank}{_ERROR_SUFFIX}") as temporary_path:
            temporary_path.write_bytes(pickle.dumps(reported_error))
        return 1
    return 0


if __name__ == "__main__":
    enable_lazy_monai()
    sys.exit(_run_rank_process(Path(sys.argv[1]), int(sys.argv[2])))
