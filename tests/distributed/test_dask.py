"""`prepare` and `predict` write the same files on dask as locally, even if a worker is killed."""

import os
import pkgutil
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from distributed import Client
from helpers import (
    CT_KEY,
    DATASET_KEY,
    SEG_KEY,
    build_model_overrides,
    collect_samples,
    create_phantom,
    write_config,
    write_dataset,
    write_sitk_image,
)
from servers import LOOPBACK_ADDRESS, find_free_port, is_listening, run_module, wait_until

import pipeline
from pipeline.core.errors import FatalError
from pipeline.runtime.executors import open_executor

CONV_ARGUMENTS = {"in_channels": 1, "out_channels": 3, "kernel_size": 1}
# Once the trigger file exists, the first worker to run this code is killed during a case.
CRASH_ONCE_SOURCE = """
import os, pathlib, signal, torch

def crash_if_triggered(voxels):
    trigger_path = pathlib.Path({trigger_path!r})
    if trigger_path.exists() and os.environ.get("IS_WORKER") and voxels.any():
        try:
            trigger_path.unlink()
        except FileNotFoundError:
            return voxels
        os.kill(os.getpid(), signal.SIGKILL)
    return voxels

def subtract_mean(voxels):
    return (crash_if_triggered(voxels) if voxels.shape[1] == 20 else voxels) - voxels.mean()

class Net(torch.nn.Conv3d):
    def forward(self, voxels):
        return super().forward(crash_if_triggered(voxels))
"""
# On a worker, the forward pass creates the file "blocked" and waits for the file "unblock".
BLOCKING_NETWORK_SOURCE = """
import os, pathlib, time, torch

class Net(torch.nn.Conv3d):
    def forward(self, voxels):
        while os.environ.get("IS_WORKER") and not pathlib.Path({directory!r}, "unblock").exists():
            pathlib.Path({directory!r}, "blocked").touch()
            time.sleep(0.01)
        return super().forward(voxels)
"""
CRASHING_TASK_SOURCE = """
import contextlib, os, signal, time

def convert_case(case, report_progress):
    time.sleep(0.1 if case == "crash" else 0.5)
    return os.kill(os.getpid(), signal.SIGKILL) if case == "crash" else case.upper()

task_context = contextlib.nullcontext(convert_case)
"""


class DaskCluster:
    """A scheduler and its workers, each a subprocess with `directory` as its working directory."""

    def __init__(self, exit_stack, directory, **environment):
        self.exit_stack, self.directory, self.workers = exit_stack, directory, []
        self.environment = environment | {"IS_WORKER": "1"}
        port = find_free_port()
        self.address, self.scheduler_file = (
            f"tcp://{LOOPBACK_ADDRESS}:{port}",
            directory / "address.json",
        )
        arguments = "--port", port, "--scheduler-file", self.scheduler_file
        self.scheduler = self.start_process("scheduler", *arguments)
        wait_until(lambda: is_listening(port) and self.scheduler_file.exists())

    @property
    def running_workers(self):
        return [worker for worker in self.workers if worker.poll() is None]

    def start_process(self, *arguments):
        arguments += (
            "--host",
            LOOPBACK_ADDRESS,
            "--no-dashboard",
            "--dashboard-address",
            f"{LOOPBACK_ADDRESS}:0",
        )
        process = run_module("dask", *arguments, cwd=self.directory, env=self.environment)
        return self.exit_stack.enter_context(process)

    def start_worker(self, *arguments):
        arguments += self.address, "--local-directory", self.directory
        self.workers.append(self.start_process("worker", *arguments))

    def scale_workers(self, worker_count):
        for _ in range(worker_count - len(self.running_workers)):
            self.start_worker("--no-nanny", "--nthreads", 1)
        with Client(self.address, set_as_default=False) as client:
            wait_until(lambda: len(client.nthreads()) == worker_count)

    @contextmanager
    def pause_workers(self):
        def set_status(status_name, dask_worker):
            dask_worker.memory_manager.memory_pause_fraction = False  # This disables auto-resume.
            dask_worker.status = type(dask_worker.status)[status_name]

        with Client(self.address, set_as_default=False) as client:
            client.run(set_status, "paused")
            try:
                yield
            finally:
                client.run(set_status, "running")


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with ExitStack() as exit_stack:
        yield DaskCluster(exit_stack, tmp_path_factory.mktemp("cluster"))


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.scale_workers(2)
    return shared_cluster


@pytest.fixture
def crash_trigger(tmp_path):
    path = tmp_path / "crash_trigger"
    (tmp_path / "crash_once.py").write_text(CRASH_ONCE_SOURCE.format(trigger_path=str(path)))
    return path


def train_blocking_network(directory):
    (directory / "blocking.py").write_text(BLOCKING_NETWORK_SOURCE.format(directory=str(directory)))
    overrides = build_model_overrides("blocking:Net", **CONV_ARGUMENTS)
    return pipeline.train(write_config(directory, overrides))


def read_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def test_prepare_matches_local_result_after_worker_is_killed(tmp_path, cluster):
    write_dataset(tmp_path / "dataset", 12, shape=(64, 96, 96))
    arguments = "prepare", "dataset", "--scheduler", cluster.address
    with run_module("pipeline", *arguments, stdout=subprocess.PIPE, text=True) as process:
        killed_worker = cluster.running_workers[0]
        # Suspend both workers while each has a partial case, so that the kill interrupts one.
        while True:
            for worker in cluster.running_workers:
                worker.send_signal(signal.SIGSTOP)
                os.waitpid(worker.pid, os.WUNTRACED)
            partial_case_count = len(list(tmp_path.glob("dataset.zarr/.partial/*/new")))
            if partial_case_count == 2:
                killed_worker.kill()
            for worker in cluster.running_workers:
                worker.send_signal(signal.SIGCONT)
            if partial_case_count == 2:
                break
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.003)
        assert "12 converted, 0 unchanged, 0 failed" in process.communicate(timeout=90)[0]
    assert (process.returncode, killed_worker.wait()) == (0, -signal.SIGKILL)
    actual_files = read_files("dataset.zarr")
    expected_files = read_files(pipeline.prepare("dataset", "local.zarr"))
    del (
        actual_files["zarr.json"],
        expected_files["zarr.json"],
    )  # Its source_key depends on the directory.
    assert actual_files == expected_files


def test_predict_matches_local_result_after_worker_is_killed(
    tmp_path, store, cluster, crash_trigger, cli
):
    config_path = write_config(tmp_path, build_model_overrides("crash_once:Net", **CONV_ARGUMENTS))
    model_path = pipeline.train(config_path).resolve().relative_to(tmp_path)
    other_model_path = pipeline.train(write_config(tmp_path, {"Trainer.train_name": "OTHER"}))
    write_sitk_image(tmp_path / "dataset/coarse/CT.mha", create_phantom(5)[0], spacing=(3, 3, 3))
    arguments = "predict", "dataset", "--model", model_path, other_model_path
    arguments += "--trust-code", "--probabilities"
    assert cli(*arguments, "--output", "local")[0] == 0
    crash_trigger.touch()
    arguments += "--output", "remote", "--scheduler"
    exit_code, stdout = cli(*arguments, cluster.scheduler_file)
    assert (exit_code, len(cluster.running_workers), crash_trigger.exists()) == (0, 1, False)
    assert "Note: coarse has voxels of 3x3x3 mm" in stdout
    assert read_files("remote") == read_files("local")
    assert "5 finished earlier" in cli(*arguments, cluster.address)[1]


def test_precompute_completes_after_worker_is_killed(tmp_path, store, cluster, crash_trigger):
    overrides = {
        f"{CT_KEY}.transforms": {"Resample": {"spacing": "median"}, "crash_once:subtract_mean": {}},
        f"{SEG_KEY}.transforms": {"Resample": {"like": "CT"}},
    }
    expected_samples = collect_samples(
        pipeline.loader(config_path := write_config(tmp_path, overrides))
    )
    crash_trigger.touch()
    pipeline.prepare(config=config_path, scheduler=cluster.address)
    assert len(cluster.running_workers) == 1
    loader = pipeline.loader(config_path)
    volumes = loader.memory_plan.requirements.volumes
    assert all(volume.is_precomputed for volume in volumes if volume.group == "CT")
    np.testing.assert_equal(collect_samples(loader), expected_samples)


def test_precompute_fails_if_worker_resolves_different_file(tmp_path, store, cluster):
    """The path gain.txt is relative, and the workers have a different working directory."""
    (tmp_path / "gain.txt").write_text("2")
    (cluster.directory / "gain.txt").write_text("3.0")
    (config_directory := tmp_path / "configs").mkdir()
    source_code = "def apply_gain(voxels, file: str): return voxels * float(open(file).read())"
    (config_directory / "gain.py").write_text(source_code)
    overrides = {
        f"{CT_KEY}.transforms": {"gain:apply_gain": {"file": "gain.txt"}},
        f"{DATASET_KEY}.dataset_filenames": [str(store.absolute())],
    }
    config_path = write_config(config_directory, overrides)
    with pytest.raises(FatalError, match=r"resolves paths .* to different files"):
        pipeline.prepare(config=config_path, scheduler=cluster.address)
    volumes = pipeline.inspect(config=config_path).requirements.volumes
    assert not any(volume.is_precomputed for volume in volumes)


def test_worker_of_killed_command_does_not_overwrite_later_output(tmp_path, store, cluster):
    def count_executing_tasks(dask_worker):
        return dask_worker.state.executing_count

    earlier_model_path = shutil.copy(train_blocking_network(tmp_path), "earlier.pth")
    config_path = write_config(tmp_path, {"Trainer.manual_seed": 5})
    later_model_path = pipeline.train(config_path, overwrite=True)
    arguments = (
        "predict",
        "dataset",
        "--model",
        earlier_model_path,
        "--trust-code",
        "--output",
        "out",
    )
    with run_module("pipeline", *arguments, "--scheduler", cluster.address):
        wait_until(Path("blocked").exists)
    pipeline.predict("dataset", later_model_path, "out")
    expected_files = read_files("out")
    Path("unblock").touch()
    with Client(cluster.address, set_as_default=False) as client:
        wait_until(lambda: not any(client.run(count_executing_tasks).values()))
    assert read_files("out") == expected_files


def test_command_times_out_if_all_workers_are_paused(tmp_path, cluster, monkeypatch):
    monkeypatch.setattr("pipeline.runtime.executors.PAUSE_TIMEOUT_SECONDS", 0)
    write_dataset(tmp_path / "dataset")
    with cluster.pause_workers(), pytest.raises(pipeline.PipelineError, match="--memory-limit"):
        pipeline.prepare("dataset", scheduler=cluster.address)


def test_paused_worker_completes_current_case(tmp_path, store, cluster, monkeypatch):
    monkeypatch.setattr("pipeline.runtime.executors.PAUSE_TIMEOUT_SECONDS", 2)
    arguments = "dataset", train_blocking_network(tmp_path), "out"
    options = {"cases": ["case0"], "trust_code": True, "scheduler": cluster.address}
    with ThreadPoolExecutor() as thread_pool:
        future = thread_pool.submit(pipeline.predict, *arguments, **options)
        wait_until(Path("blocked").exists)
        with cluster.pause_workers():
            wait([future], timeout=4.5)
            Path("unblock").touch()
            assert future.result()["case0"].is_file()


def test_case_that_crashes_workers_does_not_fail_other_cases(tmp_path):
    """The worker runs all three cases concurrently, so dask first reports all three as failed."""
    (tmp_path / "crashing.py").write_text(CRASHING_TASK_SOURCE)
    environment = {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"}
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    with ExitStack() as exit_stack:
        cluster = DaskCluster(exit_stack, tmp_path, **environment)
        cluster.start_worker("--nanny", "--nthreads", 3)
        with open_executor(cluster.address) as executor:
            job_result = executor.map_cases(
                "Test",
                ["a", "crash", "c"],
                task=None,
                worker_count=3,
                shared_directory=tmp_path,
                task_factory=partial(pkgutil.resolve_name, "crashing:task_context"),
            )
    assert (job_result.results, list(job_result.errors)) == ({"a": "A", "c": "C"}, ["crash"])
    assert "every worker that ran this case died" in job_result.errors["crash"]


def test_corrupt_file_fails_one_case_and_ambiguous_role_fails_job(tmp_path, cluster, cli):
    dataset_directory = write_dataset(tmp_path / "dataset")
    os.truncate(dataset_directory / "case1/CT.mha", 2000)
    error_message, stdout = cli("prepare", "dataset", "--scheduler", cluster.address)
    assert "case1: " in error_message
    assert "3 converted, 0 unchanged, 1 failed" in stdout
    for case_directory in dataset_directory.iterdir():
        shutil.copy(case_directory / "SEG.mha", case_directory / "GTV.mha")
    assert "Pass --label GTV" in cli("prepare", "dataset", "--scheduler", cluster.address)[0]


def test_worker_debug_messages_are_printed_only_with_verbose(tmp_path, cluster, cli):
    os.truncate(write_dataset(tmp_path / "dataset") / "case1/CT.mha", 2000)
    arguments = "prepare", "dataset", "--scheduler", cluster.address
    assert "Case case1 failed with" in cli(*arguments, "--verbose")[1]
    assert "Case case1 failed with" not in cli(*arguments)[1]


def test_worker_reports_inaccessible_shared_directory(tmp_path, cluster):
    """/proc/self/cwd differs between processes, as a local disk differs between nodes."""
    with (
        open_executor(cluster.address) as executor,
        pytest.raises(FatalError, match="a worker cannot read the job file"),
    ):
        executor.map_cases("Test", ["a"], print, shared_directory=Path("/proc/self/cwd"))
    assert not list(tmp_path.iterdir())


def test_command_fails_when_scheduler_is_killed_and_rerun_succeeds(tmp_path):
    write_dataset(tmp_path / "dataset")
    with ExitStack() as exit_stack:
        cluster = DaskCluster(exit_stack, tmp_path)
        arguments = "prepare", "dataset", "--scheduler", cluster.address
        pipe_options = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        process = exit_stack.enter_context(
            run_module("pipeline", *arguments, **pipe_options, text=True)
        )
        assert "no workers" in process.stdout.readline()
        wait_until(lambda: list(tmp_path.glob("dataset.zarr/.order*")))
        cluster.scheduler.kill()
        stderr = process.communicate(timeout=60)[1]
    assert (process.returncode, len(stderr.splitlines())) == (1, 1), stderr
    assert "the scheduler disconnected" in stderr
    pipeline.inspect(pipeline.prepare("dataset"), verify=True)


@pytest.mark.parametrize(
    "address",
    [
        "",
        "dataset/case0/CT.mha",
        "none.json",
        f"unknown://{LOOPBACK_ADDRESS}:1",
        f"{LOOPBACK_ADDRESS}:{{port}}",
    ],
)
def test_invalid_scheduler_address_fails_without_writing_files(tmp_path, cli, monkeypatch, address):
    monkeypatch.setattr("pipeline.runtime.executors.CONNECT_TIMEOUT_SECONDS", 0.3)
    write_dataset(tmp_path / "dataset", 1)
    scheduler_address = address.format(port=find_free_port())
    assert cli("prepare", "dataset", "--scheduler", scheduler_address)[0].startswith(
        "Error: --scheduler"
    )
    assert not Path("dataset.zarr").exists()
