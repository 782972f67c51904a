"""Tests of when augmentation parameters are drawn, and of the groups that they apply to."""

import numpy as np
import pytest
from helpers import (
    CT_KEY,
    DATASET_KEY,
    SEG_KEY,
    collect_samples,
    create_phantom,
    write_config,
    write_sitk_image,
)

import pipeline
from pipeline import PipelineError, augment

AUGMENTATION_LIST_KEY = f"{DATASET_KEY}.augmentations.list"
RANDOM_SAMPLING_OVERRIDES = {
    f"{DATASET_KEY}.Patch.sampling": "random",
    "Trainer.steps_per_epoch": 10,
}
BUILTIN_AUGMENTATION_NAMES = [
    name for name in augment.__all__ if name not in ("Spatial", "Intensity")
]


@pytest.mark.parametrize(
    "augmentation_name",
    [*BUILTIN_AUGMENTATION_NAMES, "RandGaussianNoise", "RandAdjustContrastd", "RandZoom"],
)
def test_only_spatial_augmentations_change_targets_and_none_adds_labels(
    tmp_path, augmentation_name
):
    image, labels = create_phantom(0, labels=(4, 200))
    write_sitk_image(tmp_path / "dataset/a/CT.mha", image)
    write_sitk_image(tmp_path / "dataset/a/SEG.mha", labels)
    pipeline.prepare(tmp_path / "dataset")
    overrides = {
        f"{DATASET_KEY}.groups_src.CT.groups_dest.target.is_input": False,
        f"{DATASET_KEY}.groups_src.CT.groups_dest.copy": {},
        f"{CT_KEY}.transforms": None,
    }
    config_path = write_config(tmp_path, RANDOM_SAMPLING_OVERRIDES | overrides)
    original_samples = collect_samples(pipeline.loader(config_path))
    augmentation_overrides = {
        f"{AUGMENTATION_LIST_KEY}.data_augmentations": {augmentation_name: {"prob": 1}}
    }
    augmented_samples = collect_samples(pipeline.loader(config_path, augmentation_overrides))
    changed_groups = set()
    for index, (location, patch) in enumerate(augmented_samples):
        original_location, original_patch = original_samples[index]
        assert location == original_location
        assert set(np.unique(patch["SEG"])) <= {0, 4, 200}
        assert augmentation_name == "GaussianNoise" or np.array_equal(patch["CT"], patch["copy"])
        changed_groups |= {
            group for group in patch if (patch[group] != original_patch[group]).any()
        }
    assert len(augmented_samples) == len(original_samples)
    is_spatial = augmentation_name in (
        "Flip",
        "QuarterTurn",
        "Rotate",
        "Scale",
        "Elastic",
        "RandZoom",
    )
    assert changed_groups == ({"CT", "copy", "target", "SEG"} if is_spatial else {"CT", "copy"})


def build_shift_list(min_shift, max_shift, **arguments):
    """Return an augmentation list that adds a constant between `min_shift` and `max_shift`."""
    brightness_arguments = {"factor": [1, 1], "shift": [min_shift, max_shift], **arguments}
    return {"data_augmentations": {"Brightness": brightness_arguments}}


def create_loader(directory, overrides):
    return pipeline.loader(write_config(directory, {f"{CT_KEY}.transforms": None} | overrides))


def measure_shifts(loader):
    """Return the constant that was added to each sample of one epoch, sorted by location."""
    shifts = []
    for location, patch in collect_samples(loader):
        original_patch = create_phantom(int(location.case[-1]))[0][location.box.slices]
        shifts.append((str(location), round(float(patch["CT"].mean() - original_patch.mean()), 2)))
    return [shift for _, shift in sorted(shifts)]


def test_lists_add_passes_in_grid_sampling_and_compose_in_random_sampling(tmp_path, store):
    augmentation_lists = {"one": build_shift_list(1, 1), "ten": build_shift_list(10, 10)}
    overrides = {f"{DATASET_KEY}.augmentations": augmentation_lists}
    loader = create_loader(tmp_path, overrides | {f"{DATASET_KEY}.augmentations.ten.nb": 2})
    assert measure_shifts(loader) == [0, 1, 10, 10] * 32
    assert set(measure_shifts(create_loader(tmp_path, RANDOM_SAMPLING_OVERRIDES | overrides))) == {
        11
    }
    loader = create_loader(
        tmp_path, {AUGMENTATION_LIST_KEY: build_shift_list(1, 1, prob=0.25) | {"nb": 8}}
    )
    assert sum(measure_shifts(loader)) / 256 == pytest.approx(0.25, abs=0.08)


@pytest.mark.parametrize("is_inline", [True, False])
def test_parameters_differ_between_epochs_only_if_inline(tmp_path, store, is_inline):
    overrides = {
        AUGMENTATION_LIST_KEY: build_shift_list(1, 99),
        f"{DATASET_KEY}.inline_augmentations": is_inline,
    }
    loader = create_loader(tmp_path, overrides)
    first_shifts, second_shifts = measure_shifts(loader), measure_shifts(loader)
    assert (first_shifts != second_shifts) == is_inline
    assert len(set(first_shifts)) > 30


def test_validation_is_augmented_only_with_validation_augmentations(tmp_path, store, capsys):
    base_overrides = {
        f"{DATASET_KEY}.validation": "case0",
        "Trainer.Model.Conv3d.optimizer.lr": 0,
        "Trainer.epochs": 2,
    }

    def collect_validation_losses(overrides):
        pipeline.train(write_config(tmp_path, base_overrides | overrides), overwrite=True)
        return {text[:6] for text in capsys.readouterr().out.split("validation loss ")[1:]}

    augmentation_overrides = {AUGMENTATION_LIST_KEY: build_shift_list(1, 9)}
    baseline_losses = collect_validation_losses({})
    augmented_losses = collect_validation_losses(
        augmentation_overrides | {f"{DATASET_KEY}.validation_augmentations": True}
    )
    assert collect_validation_losses(augmentation_overrides) == baseline_losses != augmented_losses
    assert len(augmented_losses) == 1


def test_mask_in_patch_transforms_is_warped_with_the_patch(tmp_path, store):
    overrides = {
        f"{CT_KEY}.patch_transforms": {"Mask": {"mask": "SEG", "value_outside": -77}},
        f"{AUGMENTATION_LIST_KEY}.data_augmentations": [
            "Rotate",
            {"RandFlip": {"prob": 0.5}},
            "Gamma",
        ],
        f"{SEG_KEY}.patch_transforms": {"OneHot": {"num_classes": 3}},
    }
    loader = pipeline.loader(write_config(tmp_path, RANDOM_SAMPLING_OVERRIDES | overrides))
    for _, patch in collect_samples(loader):
        np.testing.assert_array_equal(patch["CT"][0] == -77, patch["SEG"][0])


@pytest.mark.parametrize(
    ("list_config", "message"),
    [
        ({"data_augmentations": "Rotat"}, "Did you mean 'Rotate'"),
        ({"data_augmentations": {"Scale": {"factor": [2, 1]}}}, r"factor must be \[low, high\]"),
        ({"data_augmentations": {"Flip": {"prob": 50}}}, "prob must be a probability"),
        ({"data_augmentations": "NormalizeIntensity"}, "belong under `transforms`"),
        ({"data_augmentations": {"Gamma": {"groups": ["SEG"]}}}, "SEG is a label map"),
        ({"data_augmentations": {"RandFlipd": {"keys": ["CT"]}}}, "SEG would be misaligned"),
        ({"data_augmentations": {"RandSpatialCrop": {"roi_size": 4}}}, "must preserve the shape"),
        ({"data_augmentations": {"RandGaussianNoised": {"keys": "SEG"}}}, "SEG is a label map"),
        ({"data_augmentations": "RandLambda"}, "add `moves: true`"),
        ({"data_augmentations": "Flip", "nb": 2}, "`nb` counts passes over a grid"),
    ],
)
def test_invalid_augmentation_is_rejected(tmp_path, store, list_config, message):
    with pytest.raises(PipelineError, match=message):
        list(
            pipeline.loader(
                write_config(
                    tmp_path, RANDOM_SAMPLING_OVERRIDES | {AUGMENTATION_LIST_KEY: list_config}
                )
            )
        )
