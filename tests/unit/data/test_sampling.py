"""Tests of the sample order, its sharding across ranks, and the locations of patches."""

from collections import Counter

import numpy as np
import pytest
from helpers import (
    CT_KEY,
    DATASET_KEY,
    SEG_KEY,
    collect_patch_locations,
    collect_samples,
    write_config,
    write_sitk_image,
)

import pipeline
from pipeline import PipelineError
from pipeline.data.sampling import permute_index

PATCH_KEY = f"{DATASET_KEY}.Patch"
RANDOM_SAMPLING_OVERRIDES = {f"{PATCH_KEY}.sampling": "random"}


@pytest.mark.parametrize(
    ("overlap", "x_starts"),
    [(None, [0, 9, 18]), (0, [0, 10, 20]), (4, [0, 6, 12, 18]), (0.5, [0, 5, 10, 15, 20])],
)
def test_grid_sampling_yields_every_tile_once_per_epoch(tmp_path, store, overlap, x_starts):
    def list_tiles(loader):
        locations = collect_patch_locations(loader)
        return [(location.case, location.box.start[2]) for location in locations]

    overrides = {f"{PATCH_KEY}.patch_size": [20, 24, 10], f"{PATCH_KEY}.overlap": overlap}
    config_path = write_config(tmp_path, overrides)
    loader = pipeline.loader(config_path, {f"{DATASET_KEY}.batch_size": 5})
    first_epoch_tiles, second_epoch_tiles = list_tiles(loader), list_tiles(loader)
    expected_tiles = [(f"case{index}", x) for index in range(4) for x in x_starts]
    assert sorted(first_epoch_tiles) == sorted(second_epoch_tiles) == expected_tiles
    assert first_epoch_tiles != second_epoch_tiles
    assert (
        list_tiles(pipeline.loader(config_path, {f"{DATASET_KEY}.shuffle": False}))
        == expected_tiles
    )


def test_random_sampling_balances_cases_across_epochs(tmp_path, store):
    config_path = write_config(tmp_path, RANDOM_SAMPLING_OVERRIDES | {"Trainer.steps_per_epoch": 3})
    loader = pipeline.loader(config_path)
    assert len(loader) == 3
    locations = collect_patch_locations(loader) + collect_patch_locations(loader)
    assert set(Counter(location.case for location in locations).values()) == {3}


@pytest.mark.parametrize(
    ("foreground", "expected_fraction"), [(0, 0), (0.5, 0.5), (1, 1), (None, 1 / 3)]
)
def test_foreground_oversampling_weights_labels_equally(tmp_path, foreground, expected_fraction):
    labels = np.zeros((60, 70, 80), np.uint8)
    labels[0, 69, 40], labels[30:33, 30:33, 10:13] = 7, 1
    write_sitk_image(tmp_path / "dataset" / "a" / "CT.mha", labels.astype(np.int16))
    write_sitk_image(tmp_path / "dataset" / "a" / "SEG.mha", labels)
    pipeline.prepare(tmp_path / "dataset")
    overrides = {
        PATCH_KEY: {"patch_size": [8, 8, 8], "sampling": "random", "foreground": foreground},
        "Trainer.steps_per_epoch": 200,
    }
    samples = collect_samples(pipeline.loader(write_config(tmp_path, overrides)))
    patch_counts = Counter(patch["SEG"].max() for _, patch in samples)
    label_fractions = (patch_counts[1] / 400, patch_counts[7] / 400)
    assert label_fractions == pytest.approx((expected_fraction / 2,) * 2, abs=0.07)


def test_foreground_voxels_are_mapped_through_the_chain(tmp_path, store):
    overrides = {
        f"{CT_KEY}.transforms": {"Resample": {"like": "SEG"}},
        f"{SEG_KEY}.transforms": [
            {"Permute": {"axes": [2, 0, 1]}},
            {"Resample": {"spacing": "median"}},
            {"Flip": {"axes": [0]}},
            {"SelectLabel": {"labels": [2]}},
        ],
        PATCH_KEY: {"patch_size": [4, 4, 4], "sampling": "random", "foreground": 1},
        "Trainer.steps_per_epoch": 30,
    }
    for _, patch in collect_samples(pipeline.loader(write_config(tmp_path, overrides))):
        assert set(np.unique(patch["SEG"])) - {0} == {2}


def test_shuffle_window_of_all_cases_equals_a_full_shuffle(mixed_size_config):
    expected_locations = collect_patch_locations(pipeline.loader(mixed_size_config))
    loader = pipeline.loader(mixed_size_config, {f"{DATASET_KEY}.shuffle_window": 6})
    assert collect_patch_locations(loader) == expected_locations


def test_two_ranks_partition_the_batches_of_one_rank(mixed_size_config, monkeypatch):
    single_rank_loader = pipeline.loader(mixed_size_config, {f"{DATASET_KEY}.batch_size": 4})
    monkeypatch.setenv("WORLD_SIZE", "2")
    rank_loaders = [pipeline.loader(mixed_size_config, rank=rank) for rank in (0, 1)]
    for expected_batch, rank_0_batch, rank_1_batch in zip(
        single_rank_loader, *rank_loaders, strict=True
    ):
        assert rank_0_batch.cuts + rank_1_batch.cuts == expected_batch.cuts
    with pytest.raises(PipelineError, match="manual_seed"):
        pipeline.loader(mixed_size_config, {"Trainer.manual_seed": None})


@pytest.mark.parametrize("item_count", [1, 2, 3, 16, 17, 1000])
def test_permute_index_is_a_bijection(item_count):
    permutation_keys = np.random.default_rng(0).integers(1 << 63, size=6).tolist()
    indices = list(range(item_count))
    assert (
        sorted(permute_index(index, item_count, permutation_keys) for index in indices) == indices
    )


def test_permute_index_is_uniform():
    key_sets = np.random.default_rng(0).integers(1 << 63, size=(4000, 6)).tolist()
    pair_counts = Counter(
        (permute_index(0, 5, permutation_keys), permute_index(1, 5, permutation_keys))
        for permutation_keys in key_sets
    )
    assert len(pair_counts) == 20
    assert max(abs(pair_count - 200) for pair_count in pair_counts.values()) < 60
