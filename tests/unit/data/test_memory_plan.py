"""Tests of the memory budget, and of the plan that allocates it."""

import tracemalloc

import pytest
from helpers import CT_KEY, DATASET_KEY, SEG_KEY, write_config, write_dataset
from loader_helpers import (
    IDENTITY_TRANSFORM,
    assert_batches_equal,
    build_dataset_overrides,
    collect_batches,
)

import pipeline
from pipeline import PipelineError
from pipeline.core.units import parse_bytes

BUDGET_KEY = f"{DATASET_KEY}.memory_budget"


def find_minimum_budget(config_path, overrides):
    """Return the smallest budget that is accepted, by bisection to within 1 KiB."""
    lower_bound, upper_bound = 1, 1 << 28
    while upper_bound - lower_bound > 1024:
        budget_bytes = (lower_bound + upper_bound) // 2
        try:
            pipeline.inspect(
                config=config_path, overrides=overrides | {BUDGET_KEY: f"{budget_bytes}b"}
            )
            upper_bound = budget_bytes
        except PipelineError:
            lower_bound = budget_bytes
    return upper_bound


def set_available_memory(monkeypatch, available_bytes):
    patch_target = "pipeline.data.memory_plan.get_available_memory"
    monkeypatch.setattr(patch_target, lambda: (available_bytes, "a test limit"))


def test_plan_caches_the_maximum_volume_count_within_the_budget(mixed_size_config):
    overrides = {f"{DATASET_KEY}.num_workers": 2}
    minimum_bytes = find_minimum_budget(mixed_size_config, overrides)
    expected_batches = collect_batches(pipeline.loader(mixed_size_config))
    cached_volume_counts = []
    for extra_bytes in (0, 150_000, 400_000, 1_100_000):
        overrides[BUDGET_KEY] = f"{minimum_bytes + extra_bytes}b"
        loader = pipeline.loader(mixed_size_config, overrides)
        plan = loader.memory_plan
        uncached_volumes = set(plan.requirements.volumes) - plan.cached_volumes
        min_uncached_bytes = min((volume.nbytes for volume in uncached_volumes), default=1e99)
        assert plan.peak_bytes <= plan.budget.usable_bytes < plan.peak_bytes + min_uncached_bytes
        assert_batches_equal(collect_batches(loader), expected_batches)
        cached_volume_counts.append(len(plan.cached_volumes))
    assert cached_volume_counts == sorted(set(cached_volume_counts))
    assert (cached_volume_counts[0], cached_volume_counts[-1]) == (0, 12)


def test_buffer_with_capacity_for_one_case_yields_the_same_batches(tmp_path, mixed_size_config):
    overrides = build_dataset_overrides(num_workers=4, batch_size=3)
    overrides[f"{CT_KEY}.transforms"] = IDENTITY_TRANSFORM
    for index in range(6):  # At this size, caching all cases requires more memory than a buffer.
        write_dataset(tmp_path / "dataset", [f"case{index}"], shape=(16, 48, 48))
    pipeline.prepare(tmp_path / "dataset", overwrite=True)
    minimum_bytes = find_minimum_budget(mixed_size_config, overrides)
    loader = pipeline.loader(mixed_size_config, overrides | {BUDGET_KEY: f"{minimum_bytes}b"})
    assert loader.memory_plan.buffer_bytes < 2 * 16 * 48 * 48 * 4
    expected_batches = collect_batches(pipeline.loader(mixed_size_config, overrides))
    assert_batches_equal(collect_batches(loader), expected_batches)


@pytest.mark.parametrize(
    "transforms", [["Standardize"], [{"Resample": {"spacing": 1.3}}], ["HistogramNormalize"]]
)
def test_peak_bytes_bounds_the_allocated_memory(tmp_path, transforms):
    pipeline.prepare(write_dataset(tmp_path / "dataset", 4, shape=(64, 96, 96)))
    overrides = build_dataset_overrides(use_cache=False, shuffle_window=2, num_workers=2) | {
        f"{CT_KEY}.transforms": transforms,
        f"{SEG_KEY}.transforms": {"Resample": {"like": "CT"}},
        f"{DATASET_KEY}.Patch.patch_size": [32, 48, 48],
        f"{DATASET_KEY}.augmentations.a.data_augmentations": ["Rotate", "Elastic", "GaussianNoise"],
    }
    config_path = write_config(tmp_path, overrides)
    # A warm-up batch excludes imports and kernel compilation from the measurement.
    next(iter(pipeline.loader(config_path, build_dataset_overrides(num_workers=0, batch_size=16))))
    loader = pipeline.loader(config_path)
    tracemalloc.start()
    with loader:
        for _ in loader:
            pass
    _, actual_peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert loader.memory_plan.peak_bytes / 10 < actual_peak_bytes < loader.memory_plan.peak_bytes


def test_insufficient_budget_error_names_the_transform_and_the_bytes(tmp_path, monkeypatch):
    pipeline.prepare(write_dataset(tmp_path / "dataset", 2, shape=(128, 192, 192)))
    config_path = write_config(tmp_path, {f"{DATASET_KEY}.num_workers": 1})
    message = r"case case\d: HistogramNormalize on CT.*[\d,]{10} bytes"
    with pytest.raises(PipelineError, match=message):
        pipeline.train(
            config_path, {BUDGET_KEY: "64MiB", f"{CT_KEY}.transforms": "HistogramNormalize"}
        )
    with pytest.raises(PipelineError, match="lower batch_size"):
        pipeline.train(config_path, {BUDGET_KEY: "1024b"})
    set_available_memory(monkeypatch, 70 << 20)
    with pytest.raises(PipelineError, match="`use_cache: true`: all the cases would need"):
        pipeline.train(config_path, {f"{DATASET_KEY}.use_cache": True})
    assert not (tmp_path / "Checkpoints").exists()


def test_inspect_and_train_print_the_plan(mixed_size_config, cli):
    config_options = ["--config", mixed_size_config]
    cli_options = [*config_options, "--set", f"{CT_KEY}.transforms={IDENTITY_TRANSFORM}"]
    cli_options += ["--set", f"{DATASET_KEY}.use_cache=false"]
    for command in ("inspect", "train"):
        exit_code, output = cli(command, *cli_options)
        output = " ".join(output.split())
        assert exit_code == 0
        ct_row = "CT buffered 6 378 KiB copy_image needs the full volume"
        assert f"{ct_row} SEG streamed 6 94.5 KiB" in output
        assert "(auto: 80% of " in output
        assert "Set `shuffle_window: 3`" in output
    _, output = cli("inspect", *cli_options, "--set", f"{BUDGET_KEY}=2")
    assert "a budget of 2 GiB (memory_budget)" in output
    assert "use_cache has no effect" in output
    _, output = cli("inspect", "-c", mixed_size_config, "--set", f"{BUDGET_KEY}=40MiB")
    assert "a budget under 96 MiB limits only voxel memory" in output


def test_plan_warns_of_chunks_for_another_patch_size(tmp_path, store, cli):
    overrides = {f"{DATASET_KEY}.Patch.patch_size": [1, 16, 16], f"{DATASET_KEY}.use_cache": False}
    config_path = write_config(tmp_path, overrides)
    assert "chosen for another patch size" in cli("inspect", "--config", config_path)[1]
    pipeline.prepare(config=config_path)
    assert "chosen for another patch size" not in cli("inspect", "--config", config_path)[1]


@pytest.mark.parametrize(
    ("budget", "expected_bytes"),
    [
        *[(budget, 24 << 30) for budget in (24, "24", 24.0, "24GiB", "24 gib")],
        *[("24GB", 24e9), ("512MB", 512e6), ("512MiB", 512 << 20), ("1024b", 1024), (0.5, 1 << 29)],
    ],
)
def test_memory_budget_accepts_every_size_format(mixed_size_config, budget, expected_bytes):
    assert parse_bytes(budget) == expected_bytes
    if expected_bytes > 1024:
        loader = pipeline.loader(mixed_size_config, {BUDGET_KEY: budget})
        assert loader.memory_plan.budget.total_bytes == expected_bytes


@pytest.mark.parametrize("budget", ["large", "-1", 0, "24 G B", True, "1,5GB"])
def test_invalid_memory_budget_is_rejected(mixed_size_config, budget):
    with pytest.raises(PipelineError, match="memory_budget: expected a size"):
        pipeline.loader(mixed_size_config, {BUDGET_KEY: budget})


def test_auto_budget_is_divided_among_local_ranks(mixed_size_config, monkeypatch):
    set_available_memory(monkeypatch, 10**9)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    loader = pipeline.loader(mixed_size_config, {BUDGET_KEY: "AUTO"})
    assert loader.memory_plan.budget.total_bytes == 2e8
