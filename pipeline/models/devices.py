"""The selection of torch devices, of the autocast dtype and of the backends' global settings."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from pipeline.config.schema import TrainerConfig
from pipeline.core.errors import PipelineError, format_exception
from pipeline.runtime.resources import get_core_count

_NONDETERMINISM_PATTERN = re.compile(r"(\w[^:\n]*) does not have a deterministic implementation")
_MPS_HINT = (
    "The device is Apple's MPS, which lacks float64 and some 3D operations. To use the CPU, pass "
    "`--cpu 1` to train and resume, or `--cpu` to other commands."
)


def to_gpu_list(gpus: int | Sequence[int] | None) -> list[int]:
    """Return the value of a `gpu` option as a list of GPU indices."""
    return [gpus] if isinstance(gpus, int) else list(gpus or ())


def select_devices(gpus: int | Sequence[int] | None, cpu: bool) -> list[torch.device]:
    """Return `resolve_devices(gpus, cpu)`, and set up this process to run a command.

    Unless OMP_NUM_THREADS is set, this limits torch's thread count to the cgroup CPU quota, which
    torch ignores.
    """
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > get_core_count():
        torch.set_num_threads(get_core_count())
    return resolve_devices(gpus, cpu)


def resolve_devices(gpus: int | Sequence[int] | None, cpu: bool) -> list[torch.device]:
    """Return the requested devices. The default is CUDA's GPU 0, Apple's MPS or the CPU.

    MPS is not selected for one of several ranks, because torch has no collectives for it.

    Args:
        gpus: The value of `--gpu`.
        cpu: The value of `--cpu`.

    Raises:
        PipelineError: If both options are set, or a GPU index is out of range or repeated.
    """
    gpus = to_gpu_list(gpus)
    if gpus and cpu:
        raise PipelineError(f"pass --gpu or --cpu, not both (got --gpu {gpus} and --cpu)")
    for gpu in gpus:
        if not 0 <= gpu < (gpu_count := torch.cuda.device_count()):
            raise PipelineError(f"--gpu {gpu} is out of range: torch detects {gpu_count} GPUs")
        if gpus.count(gpu) > 1:
            raise PipelineError(f"--gpu {gpu} is specified twice")
    if not cpu and torch.cuda.is_available():
        return [torch.device("cuda", gpu) for gpu in gpus or [0]]
    if not cpu and torch.backends.mps.is_available() and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return [torch.device("mps", 0)]
    return [torch.device("cpu")]


def get_free_device_memory(device: torch.device) -> int:
    """Return the free bytes of a CUDA device, or 0 for a device that shares the host's memory."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def select_autocast_dtype(device: torch.device) -> torch.dtype:
    """Return the 16-bit dtype that `device` supports natively, or float32 if it has none.

    Emulating a 16-bit dtype makes a CPU several times slower. On MPS, the supported dtypes depend
    on the macOS version and on the operation, so float32 is used.
    """
    if device.type == "mps":
        return torch.float32
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


@contextmanager
def configure_backends(config: TrainerConfig) -> Iterator[None]:
    """Apply `cudnn_benchmark`, `allow_tf32` and `deterministic`, and restore torch's state on exit.

    Raises:
        PipelineError: If `config.deterministic` is set and the block runs an operation that has no
            deterministic implementation.
    """
    with ExitStack() as stack:

        def set_flag(backend: object, name: str, value: bool) -> None:
            stack.callback(setattr, backend, name, getattr(backend, name))
            setattr(backend, name, value)

        if (use_benchmark := config.cudnn_benchmark) is None:
            use_benchmark = 0 not in config.Dataset.Patch.patch_size
        # Timing noise makes cuDNN select different algorithms in different runs.
        set_flag(torch.backends.cudnn, "benchmark", use_benchmark and not config.deterministic)
        if config.allow_tf32 is not None:
            set_flag(torch.backends.cudnn, "allow_tf32", config.allow_tf32)
            set_flag(torch.backends.cuda.matmul, "allow_tf32", config.allow_tf32)
        if config.deterministic:
            stack.enter_context(_require_deterministic_algorithms())
        yield


@contextmanager
def _require_deterministic_algorithms() -> Iterator[None]:
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    except (RuntimeError, PipelineError) as error:  # A PipelineError may quote torch's message.
        if not (match := _NONDETERMINISM_PATTERN.search(str(error))):
            raise
        raise PipelineError(
            f"Trainer.deterministic: torch has no deterministic implementation of {match[1]}. "
            "Replace the layer or the loss that uses it, or set `deterministic: false`."
        ) from None
    finally:
        torch.use_deterministic_algorithms(was_enabled, warn_only=was_warn_only)


@contextmanager
def translate_mps_errors(device: torch.device) -> Iterator[None]:
    """If `device` is MPS, convert torch's exceptions to user errors that name the `--cpu` option.

    torch raises a RuntimeError for an unsupported operation, and a TypeError for float64.
    """
    try:
        yield
    except (RuntimeError, TypeError, PipelineError) as error:
        is_wrapped = isinstance(error, PipelineError)
        cause = error.__cause__ if is_wrapped else error
        if device.type != "mps" or not isinstance(cause, RuntimeError | TypeError):
            raise
        message = str(error).rstrip(".") if is_wrapped else format_exception(error)
        raise PipelineError(f"{message}. {_MPS_HINT}") from None
