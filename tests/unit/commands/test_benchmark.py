import json
import sys

import pytest
from helpers import write_config

import pipeline
from pipeline import PipelineError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def test_benchmark_reports_memory_and_enforces_its_cap(tmp_path, store):
    config_path = write_config(tmp_path)
    benchmark_result = pipeline.benchmark(
        config_path, {"Trainer.epochs": 2}, memory_cap="8GiB", output="out"
    )
    assert len(benchmark_result.epoch_peak_bytes) == 2
    assert (
        100 << 20
        < benchmark_result.fixed_batch_trace.get_peak_bytes()
        < 1.2 * benchmark_result.peak_bytes
        < 4 << 30
    )
    assert (tmp_path / "out" / "memory.png").stat().st_size > 5000
    memory_record = json.loads((tmp_path / "out" / "memory.json").read_text())
    assert list(memory_record) == [
        "trace",
        "peak",
        "epoch_peaks",
        "patches_per_second",
        "fixed_batch",
    ]
    assert list(memory_record["trace"]) == ["started", "seconds", "memory", "status"]
    with pytest.raises(PipelineError, match="under a cap of 60 MiB"):
        pipeline.benchmark(config_path, memory_cap="60MiB", loader_only=True)


def test_loader_only_benchmark_reports_throughput(tmp_path, store):
    benchmark_result = pipeline.benchmark(
        write_config(tmp_path), {"Trainer.epochs": 2}, loader_only=True
    )
    assert benchmark_result.fixed_batch_trace is None
    assert len(benchmark_result.patches_per_second) == 2
    assert min(benchmark_result.patches_per_second) > 0
