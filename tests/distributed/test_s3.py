"""A store on S3 is equivalent to its local copy. The server is moto, behind a fault injector."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
from collections import Counter
from pathlib import Path

import boto3
import numpy as np
import pytest
from helpers import (
    CT_KEY,
    DATASET_KEY,
    SEG_KEY,
    assert_identical,
    collect_samples,
    create_phantom,
    list_checkpoint_names,
    load_member_weights,
    read_sitk_voxels,
    read_volume,
    train_and_load_weights,
    write_config,
    write_dataset,
    write_sitk_image,
)
from servers import (
    LOOPBACK_ADDRESS,
    FaultInjectingProxy,
    find_free_port,
    is_listening,
    run_module,
    wait_until,
)

import pipeline
from pipeline import PipelineError
from pipeline.core.errors import RunInterruptedError
from pipeline.data.loader import Loader
from pipeline.io.paths import parse_store_path
from pipeline.io.store.access import StoreUnreachableError
from pipeline.io.store.store import Store

DATASET_FILENAMES_KEY = f"{DATASET_KEY}.dataset_filenames"
NUM_WORKERS_KEY = f"{DATASET_KEY}.num_workers"
STREAMING_OVERRIDES = {f"{DATASET_KEY}.use_cache": False}
RESAMPLE_OVERRIDES = {
    f"{key}.transforms": {"Resample": {"spacing": 1.5}} for key in (CT_KEY, SEG_KEY)
}
RETRY_TIMEOUT_TARGET = "pipeline.io.store.access.RETRY_TIMEOUT_SECONDS"
SHARD_INFIX = "/0/c."
bucket_names = (f"bucket-{index}" for index in itertools.count())


@pytest.fixture(scope="module")
def moto_port():
    with run_module("moto.server", "-H", LOOPBACK_ADDRESS, "-p", port := find_free_port()):
        wait_until(lambda: is_listening(port))
        yield port


@pytest.fixture(autouse=True)
def proxy(moto_port, monkeypatch):
    with FaultInjectingProxy(moto_port) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{LOOPBACK_ADDRESS}:{server.server_port}")
        yield server
        server.shutdown()


@pytest.fixture
def s3_client(moto_port):
    """A client that bypasses the proxy."""
    return boto3.client("s3", endpoint_url=f"http://{LOOPBACK_ADDRESS}:{moto_port}")


@pytest.fixture
def store_uri(store, s3_client):
    return upload_store(s3_client, store)


def upload_store(s3_client, store, prefix="some studies/d.zarr/"):
    """Copy `store` to a new bucket, as `aws s3 sync` would, and return its URI."""
    s3_client.create_bucket(Bucket=(bucket := next(bucket_names)))
    for file_path in filter(Path.is_file, store.rglob("*")):
        key = prefix + file_path.relative_to(store).as_posix()
        s3_client.put_object(Bucket=bucket, Key=key, Body=file_path.read_bytes())
    return f"s3://{bucket}/{prefix}"


def test_transient_errors_do_not_change_the_trained_weights(tmp_path, store, store_uri, proxy):
    overrides = STREAMING_OVERRIDES | {f"{DATASET_KEY}.validation": "case3", "Trainer.epochs": 2}
    expected_weights = train_and_load_weights(tmp_path, overrides)
    for directory in (store, tmp_path / "dataset"):
        shutil.rmtree(directory)
    faults = itertools.cycle(
        [503, None, None, "disconnect", *[None] * 5, 500, None, "truncate", *[None] * 7]
    )
    proxy.select_fault = lambda _: next(faults)
    actual_weights = train_and_load_weights(
        tmp_path, overrides | {DATASET_FILENAMES_KEY: [store_uri]}
    )
    assert_identical(actual_weights, expected_weights)
    fault_counts = Counter(fault for path, _, fault in proxy.requests if SHARD_INFIX in path)
    assert min(fault_counts[fault] for fault in (503, 500, "disconnect", "truncate")) > 1
    assert not list(tmp_path.rglob("*.zarr"))
    pipeline.resume("Config.yml", {"Trainer.epochs": 3})


@pytest.mark.parametrize("outcome", ["recovery", "timeout", "signal"])
def test_weights_are_identical_after_an_outage(
    tmp_path, store, store_uri, proxy, monkeypatch, outcome
):
    overrides = STREAMING_OVERRIDES | {NUM_WORKERS_KEY: 1, DATASET_FILENAMES_KEY: store_uri}
    expected_weights = train_and_load_weights(
        tmp_path, overrides | {DATASET_FILENAMES_KEY: str(store)}
    )
    monkeypatch.setattr(RETRY_TIMEOUT_TARGET, 0.5 if outcome == "timeout" else 600)
    read_counter = itertools.count()

    def select_fault(path):
        read_index = next(read_counter) if SHARD_INFIX in path else 0
        if read_index == 45 and outcome == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        return 503 if read_index > 40 and (read_index < 55 or outcome != "recovery") else None

    proxy.select_fault = select_fault
    if outcome == "recovery":
        return assert_identical(train_and_load_weights(tmp_path, overrides), expected_weights)
    error_type = RunInterruptedError if outcome == "signal" else StoreUnreachableError
    with pytest.raises(error_type, match="`pipeline resume` continues"):
        train_and_load_weights(tmp_path, overrides)
    proxy.disable_faults()
    assert any("_step_" in name for name in list_checkpoint_names())
    assert_identical(load_member_weights(pipeline.resume("Config.yml", cpu=1)), expected_weights)


def test_outage_does_not_delete_a_permanent_checkpoint(tmp_path, store_uri, proxy, monkeypatch):
    monkeypatch.setattr(RETRY_TIMEOUT_TARGET, 0.2)
    overrides = {"strategy.checkpoint_interval": 1, "Trainer.epochs": 4, NUM_WORKERS_KEY: 0}
    proxy.select_fault = lambda path: (
        503 if SHARD_INFIX in path and list_checkpoint_names() else None
    )
    with pytest.raises(StoreUnreachableError, match="is saved"):
        train_and_load_weights(
            tmp_path, STREAMING_OVERRIDES | overrides | {DATASET_FILENAMES_KEY: store_uri}
        )
    # The resumed run completes no step, so its error does not name a checkpoint.
    with pytest.raises(StoreUnreachableError, match=r"AWS_ENDPOINT_URL\.$"):
        pipeline.resume("Config.yml", cpu=1)
    proxy.disable_faults()
    pipeline.resume("Config.yml", cpu=1)
    assert list_checkpoint_names() == {"1", "2", "3", "4"}


def test_signal_is_handled_while_the_loader_closes(tmp_path, store, monkeypatch):
    original_close, pending_signals = Loader.close, [signal.SIGINT]

    def close_with_signal(loader):
        if list_checkpoint_names() and pending_signals:
            signal.raise_signal(pending_signals.pop())
        original_close(loader)

    monkeypatch.setattr(Loader, "close", close_with_signal)
    with pytest.raises(RunInterruptedError, match="saved a checkpoint"):
        train_and_load_weights(tmp_path, {NUM_WORKERS_KEY: 1})


def test_ranks_save_a_checkpoint_on_sigterm_during_an_outage(tmp_path, store_uri, proxy):
    overrides = {DATASET_FILENAMES_KEY: store_uri, "Trainer.epochs": 1000, NUM_WORKERS_KEY: 0}
    config_path = write_config(tmp_path, STREAMING_OVERRIDES | overrides)
    proxy.select_fault = lambda _: 503 if list_checkpoint_names() else None
    popen_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with run_module(
        "pipeline", "train", "--config", config_path, "--cpu", 2, **popen_options
    ) as process:
        assert any("does not respond" in line for line in process.stdout)
        process.terminate()
        assert "saved a checkpoint" in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal.SIGTERM


def test_initial_connection_failure_is_not_cached(store_uri, proxy, monkeypatch):
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    proxy.select_fault = lambda _: "disconnect"
    with pytest.raises(StoreUnreachableError):
        pipeline.inspect(store_uri)
    proxy.disable_faults()
    assert len(pipeline.inspect(store_uri).cases) == 4


def test_sigint_cancels_the_retries_of_all_threads(store_uri, proxy):
    # A background job inherits SIG_IGN, which the subprocess would inherit in turn.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    proxy.select_fault = lambda path: 503 if "/CT/" in path else None
    with run_module("pipeline", "inspect", store_uri, stdout=subprocess.PIPE, text=True) as process:
        assert "does not respond" in process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 128 + signal.SIGINT


def test_s3_reader_thread_count_exceeds_the_core_count(tmp_path, store_uri, monkeypatch):
    monkeypatch.setattr("pipeline.data.data_module.get_core_count", lambda: 2)
    config_path = write_config(tmp_path, {DATASET_FILENAMES_KEY: store_uri, NUM_WORKERS_KEY: None})
    cached_plan = pipeline.inspect(config=config_path)
    streamed_plan = pipeline.inspect(config=config_path, overrides=STREAMING_OVERRIDES)
    assert (cached_plan.worker_count, cached_plan.cache_thread_count) == (2, 8)
    assert streamed_plan.worker_count == 8


@pytest.mark.parametrize("region", ["garage", ""])
def test_requests_are_signed_for_the_configured_region(store_uri, proxy, monkeypatch, region):
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
        monkeypatch.setenv(name, region)
    pipeline.inspect(store_uri)
    signed_regions = {header.split("/")[2] for header in proxy.authorization_headers if header}
    assert signed_regions == {region or "us-east-1"}


def test_precomputation_skips_a_store_on_s3(tmp_path, store_uri):
    local_store = pipeline.prepare(write_dataset(tmp_path / "other", ["x"], shape=(20, 20, 20)))
    config_path = write_config(
        tmp_path, RESAMPLE_OVERRIDES | {DATASET_FILENAMES_KEY: [store_uri, str(local_store)]}
    )
    pipeline.prepare(config=config_path)
    footprints = pipeline.inspect(config=config_path).requirements.volumes
    assert {footprint.case_name for footprint in footprints if footprint.is_precomputed} == {"x"}


def test_uploaded_precomputed_volumes_are_used(tmp_path, store, s3_client):
    config_path = write_config(tmp_path, STREAMING_OVERRIDES | RESAMPLE_OVERRIDES)
    pipeline.prepare(config=config_path)
    # Closing the loader stops its prefetch threads, which would retry after the proxy exits.
    with pipeline.loader(
        config_path, {DATASET_FILENAMES_KEY: upload_store(s3_client, store)}
    ) as loader:
        assert all(volume.is_precomputed for volume in loader.memory_plan.requirements.volumes)
        np.testing.assert_equal(
            collect_samples(loader), collect_samples(pipeline.loader(config_path))
        )


def test_patch_downloads_a_small_fraction_of_its_shard(tmp_path, s3_client, proxy):
    store = pipeline.prepare(write_dataset(tmp_path / "dataset", 1, shape=(128, 128, 128)))
    overrides = STREAMING_OVERRIDES | {NUM_WORKERS_KEY: 0, f"{DATASET_KEY}.batch_size": 1}
    config_path = write_config(
        tmp_path, overrides | {DATASET_FILENAMES_KEY: upload_store(s3_client, store)}
    )
    pipeline.loader(config_path).load_batch(0)
    range_headers = [header for path, header, _ in proxy.requests if "/CT/0/c." in path]
    byte_ranges = [header.removeprefix("bytes=").split("-") for header in range_headers]
    byte_count = sum(int(end) - int(start or 0) for start, end in byte_ranges)
    assert 0 < byte_count < (store / "case0/CT/0/c.0.0.0.0").stat().st_size / 20


def test_every_command_that_reads_a_store_accepts_a_uri(tmp_path, s3_client, cli):
    store = pipeline.prepare(write_dataset(tmp_path / "dataset", ["a b", "é+1", "50%", "d#?"]))
    uri = upload_store(s3_client, store, prefix="")
    expected_output = cli("inspect", store, "--verify")[1].replace(str(store), uri)
    exit_code, output = cli("inspect", uri, "--verify")
    assert (exit_code, expected_output.endswith(output), "d#?" in output) == (0, True, True)
    assert cli("init", uri, "--cpu", 1, "--output", "remote.yml")[0] == 0
    expected_config = pipeline.init(store, "local.yml", cpu=True).read_text()
    assert Path("remote.yml").read_text().replace(f"'{uri}'", "./dataset.zarr") == expected_config
    model_path = pipeline.train(write_config(tmp_path))
    assert cli("predict", uri, "--model", model_path, "--output", "remote")[0] == 0
    for case, path in pipeline.predict(store, model_path, "local").items():
        actual_labels = read_sitk_voxels(f"remote/{case}/SEG.mha")
        np.testing.assert_array_equal(actual_labels, read_sitk_voxels(path))
    scores = [pipeline.evaluate("remote", path, "scores")["cases"] for path in (uri, store)]
    assert scores[0] == scores[1]


def test_validation_predictions_are_written_from_a_store_on_s3(tmp_path, store, store_uri):
    overrides = {
        "Trainer.save_validation": True,
        "Trainer.Dataset.dataset_filenames": [store_uri],
        "Trainer.Dataset.validation": "case3",
    }
    model_path = pipeline.train(write_config(tmp_path, overrides))
    expected_path = pipeline.predict(store, model_path, "local", cases=["case3"])["case3"]
    validation_directory = Path("Checkpoints/RUN/validation")
    assert (validation_directory / "case3/SEG.mha").read_bytes() == expected_path.read_bytes()
    assert (validation_directory / "report.html").exists()


@pytest.mark.parametrize(
    ("name", "corruption"),
    [
        ("case1/CT/0/c.0.0.0.0", "bit flip"),
        ("case1/CT/0/c.0.0.0.0", "deletion"),
        ("case1/zarr.json", "deletion"),
    ],
)
def test_corrupt_or_incomplete_upload_is_an_error(tmp_path, store, s3_client, name, corruption):
    if corruption == "deletion":
        (store / name).unlink()
    else:
        file_bytes = bytearray((store / name).read_bytes())
        file_bytes[99] ^= 1
        (store / name).write_bytes(file_bytes)
    config_path = write_config(
        tmp_path, STREAMING_OVERRIDES | {DATASET_FILENAMES_KEY: upload_store(s3_client, store)}
    )
    error_pattern = r"case case1: .*(is corrupt|is missing)"
    with pytest.raises(PipelineError, match=error_pattern), pipeline.loader(config_path) as loader:
        collect_samples(loader)


def test_upload_that_is_older_than_its_source_is_rejected(tmp_path, store_uri):
    config_path = write_config(tmp_path, {DATASET_FILENAMES_KEY: store_uri})
    write_sitk_image(tmp_path / "dataset/case2/SEG.mha", create_phantom(9)[1])
    with pytest.raises(PipelineError, match=r"case2/SEG changed.*upload the new store"):
        pipeline.loader(config_path)


def test_open_volume_rejects_each_object_of_a_later_upload(store, store_uri, s3_client):
    path = parse_store_path(store_uri)
    volume = Store(path).get_volume("case0", "CT")
    np.testing.assert_array_equal(read_volume(volume)[0], create_phantom(0)[0])
    for name, error_pattern in (("0/c.0.0.0.0", "another volume"), ("zarr.json", "was replaced")):
        file_bytes = (store / "case1/CT" / name).read_bytes()
        s3_client.put_object(Bucket=path.bucket, Key=f"{path.key}/case0/CT/{name}", Body=file_bytes)
        with pytest.raises(PipelineError, match=error_pattern):
            read_volume(volume)


@pytest.mark.parametrize("path_infix", ["d.zarr/zarr.json", "case1/CT/zarr.json", SHARD_INFIX])
@pytest.mark.parametrize("fault", [403, 400, 307, "expired"])
def test_rejected_request_is_not_reported_as_corruption(
    tmp_path, store_uri, proxy, path_infix, fault
):
    config_path = write_config(tmp_path, {DATASET_FILENAMES_KEY: store_uri})
    proxy.select_fault = lambda path: fault if path_infix in path else None
    cause_pattern = "HTTP 400: .*ExpiredToken" if fault == "expired" else f"HTTP {fault}"
    with pytest.raises(StoreUnreachableError, match=f"{cause_pattern}.*credentials"):
        pipeline.loader(config_path)


def test_expired_token_saves_a_checkpoint(tmp_path, store, store_uri, proxy):
    overrides = STREAMING_OVERRIDES | {NUM_WORKERS_KEY: 0, DATASET_FILENAMES_KEY: store_uri}
    expected_weights = train_and_load_weights(
        tmp_path, overrides | {DATASET_FILENAMES_KEY: str(store)}
    )
    read_counter = itertools.count()
    proxy.select_fault = lambda path: (
        "expired" if SHARD_INFIX in path and next(read_counter) > 40 else None
    )
    with pytest.raises(StoreUnreachableError, match=r"ExpiredToken.* Step \d+ is saved"):
        train_and_load_weights(tmp_path, overrides)
    proxy.disable_faults()
    assert any("_step_" in name for name in list_checkpoint_names())
    assert_identical(load_member_weights(pipeline.resume("Config.yml", cpu=1)), expected_weights)


def test_truncated_object_is_reported_as_corruption(tmp_path, store_uri, proxy):
    config_path = write_config(tmp_path, {DATASET_FILENAMES_KEY: store_uri})
    proxy.select_fault = lambda path: 416 if SHARD_INFIX in path else None
    with pytest.raises(PipelineError, match="is corrupt"):
        pipeline.loader(config_path)


def test_invalid_uri_or_endpoint_fails_without_the_full_timeout(store_uri, cli, monkeypatch):
    assert "is not a store" in cli("inspect", store_uri + "other")[0]
    assert "is not a store" in cli("inspect", "s3://no-such-bucket/d.zarr")[0]
    with socket.socket() as reserved_socket:  # It does not listen, so connections are refused.
        reserved_socket.bind((LOOPBACK_ADDRESS, 0))
        port = reserved_socket.getsockname()[1]
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{LOOPBACK_ADDRESS}:{port}")
        assert "AWS_ENDPOINT_URL" in cli("inspect", store_uri)[0]


@pytest.mark.parametrize(
    "command_line",
    [
        "prepare dataset --output s3://bucket/d.zarr",
        "prepare s3://bucket/scans",
        "inspect gs://bucket/d.zarr",
        "init dataset.zarr --output s3://bucket/Config.yml",
        "train --config Config.yml --checkpoints-dir s3://bucket/runs",
        "predict dataset --model final.pth --output s3://bucket/out",
        "evaluate dataset dataset --output s3://bucket/out",
    ],
)
def test_uri_is_never_treated_as_a_local_path(tmp_path, store, cli, proxy, command_line):
    write_config(tmp_path)
    assert "://bucket/" in cli(*command_line.split())[0]
    assert (list(tmp_path.glob("*:")), proxy.requests) == ([], [])
