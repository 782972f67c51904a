"""Tests that loading modes and workers change speed and memory, but never the batches."""

import threading

import pytest
from helpers import CT_KEY, DATASET_KEY, SEG_KEY, collect_patch_locations, write_config
from loader_helpers import (
    IDENTITY_TRANSFORM,
    assert_batches_equal,
    build_chain_overrides,
    build_dataset_overrides,
    collect_batches,
    count_loading_modes,
)

import pipeline
from pipeline import PipelineError, augment
from pipeline.data.sampling import BatchSampler

RANDOM_SAMPLING_OVERRIDES = {
    f"{DATASET_KEY}.Patch.sampling": "random",
    "Trainer.steps_per_epoch": 12,
}
AUGMENTATION_OVERRIDES = {
    f"{DATASET_KEY}.augmentations.all.data_augmentations": {
        name: {"prob": 0.5}
        for name in (*augment.__all__, "RandZoom")
        if name not in ("Spatial", "Intensity")
    }
}


def test_batches_depend_only_on_seed_and_step(tmp_path, store):
    config_path = write_config(tmp_path, RANDOM_SAMPLING_OVERRIDES)
    serial_loader = pipeline.loader(config_path, {f"{DATASET_KEY}.num_workers": 0})
    expected_batches = [list(serial_loader), list(serial_loader)]
    threaded_loader = pipeline.loader(config_path, {f"{DATASET_KEY}.num_workers": 4})
    next(iter(threaded_loader))  # An incomplete iteration also increments the epoch.
    for epoch in (1, 0):
        assert_batches_equal(threaded_loader, expected_batches[epoch])
        threaded_loader.epoch = 0
    epoch_0_locations, epoch_1_locations = map(collect_patch_locations, expected_batches)
    reseeded_loader = pipeline.loader(config_path, {"Trainer.manual_seed": 1})
    assert collect_patch_locations(reseeded_loader) != epoch_0_locations
    assert epoch_0_locations != epoch_1_locations


@pytest.mark.parametrize("sampling_overrides", [{}, RANDOM_SAMPLING_OVERRIDES])
def test_batches_are_equal_in_every_loading_mode_and_worker_count(
    mixed_size_config, sampling_overrides
):
    def create_loader(halo, use_cache, worker_count):
        overrides = build_chain_overrides(halo) | AUGMENTATION_OVERRIDES | sampling_overrides
        overrides |= build_dataset_overrides(use_cache=use_cache, num_workers=worker_count)
        return pipeline.loader(mixed_size_config, overrides)

    epoch_count = 2 if sampling_overrides else 1
    expected_batches = collect_batches(
        create_loader(0, use_cache=False, worker_count=0), epoch_count
    )
    for loading_mode, halo, use_cache in (
        ("streamed", 0, False),
        ("buffered", None, False),
        ("cached", None, True),
    ):
        for worker_count in (0, 1, 4) if sampling_overrides else (4,):
            loader = create_loader(halo, use_cache, worker_count)
            assert count_loading_modes(loader)["CT", loading_mode] == 6
            assert_batches_equal(collect_batches(loader, epoch_count), expected_batches)


@pytest.mark.parametrize("worker_count", [0, 1, 4])
@pytest.mark.parametrize(("window_size", "world_size"), [(1, 1), (3, 1), (2, 2), (2, 3)])
def test_shuffle_window_loads_each_case_about_once_per_epoch(
    mixed_size_config, worker_count, window_size, world_size
):
    overrides = build_dataset_overrides(
        use_cache=False,
        num_workers=worker_count,
        shuffle_window=window_size,
        persistent_workers=False,
    )
    overrides |= {f"{key}.transforms": IDENTITY_TRANSFORM for key in (CT_KEY, SEG_KEY)}
    overrides[f"{DATASET_KEY}.Patch.patch_size"] = [8, 8, 16]
    loaders = [
        pipeline.loader(mixed_size_config, overrides, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    overrides |= build_dataset_overrides(shuffle_window=None, use_cache=True)
    expected_tiles = set(collect_patch_locations(pipeline.loader(mixed_size_config, overrides)))
    for epoch_count in (1, 2, 3):
        locations_by_rank = list(map(collect_patch_locations, loaders))
        assert len(set(map(len, locations_by_rank))) == 1
        assert set().union(*locations_by_rank) == expected_tiles
        assert sum(map(len, locations_by_rank)) < len(expected_tiles) + world_size
        for locations in locations_by_rank:
            case_names = [location.case for location in locations]
            for index in range(len(case_names)):
                active_cases = set(case_names[: index + 1]) & set(case_names[index:])
                assert len(active_cases) <= window_size
        load_count = sum(loader.buffer.load_counts.total() for loader in loaders)
        assert load_count <= 2 * epoch_count * (6 + world_size - 1)


def test_error_in_a_buffered_case_is_raised_with_the_case_name(mixed_size_config):
    transforms = [IDENTITY_TRANSFORM, {"TensorCast": {"dtype": "uint8"}}, "Standardize"]
    overrides = build_dataset_overrides(use_cache=False, num_workers=4)
    overrides[f"{CT_KEY}.transforms"] = transforms
    with pytest.raises(PipelineError, match=r"case case\d: TensorCast: uint8 cannot represent"):
        collect_batches(pipeline.loader(mixed_size_config, overrides))


@pytest.mark.parametrize(
    ("persistent_workers", "prefetch_factor", "expected_prefetch_count"),
    [(None, None, 4), (True, 3, 6), (False, 3, 0)],
)
def test_persistent_workers_prefetch_the_next_epoch(
    mixed_size_config, monkeypatch, persistent_workers, prefetch_factor, expected_prefetch_count
):
    original_compute_batch, requested_steps = BatchSampler.compute_batch, []

    def record_step(sampler, step):
        requested_steps.append(step)
        return original_compute_batch(sampler, step)

    monkeypatch.setattr(BatchSampler, "compute_batch", record_step)
    overrides = build_dataset_overrides(
        persistent_workers=persistent_workers, prefetch_factor=prefetch_factor, num_workers=2
    )
    with pipeline.loader(mixed_size_config, overrides) as loader:
        initial_threads = set(threading.enumerate())
        list(loader)
        new_threads = set(threading.enumerate()) - initial_threads
        has_workers = any(thread.name.startswith("pipeline-loader") for thread in new_threads)
        assert requested_steps == list(range(len(loader) + expected_prefetch_count))
        assert has_workers == (expected_prefetch_count > 0)
