"""Tests of the grids of a case's groups, and of fitting transforms in dependency order."""

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import (
    CT_KEY,
    DATASET_KEY,
    OBLIQUE_GEOMETRY,
    SEG_KEY,
    collect_patch_locations,
    collect_samples,
    convert_to_sitk_image,
    create_phantom,
    write_config,
    write_dataset,
    write_sitk_image,
)
from loader_helpers import build_dataset_overrides

import pipeline
from pipeline import PipelineError

MEDIAN_RESAMPLE_CONFIG = {"Resample": {"spacing": "median"}}
DATASET_STANDARDIZE_CONFIG = {"Standardize": {"scope": "dataset"}}
USER_TRANSFORM_SOURCE = """
from pipeline.transforms import GroupDependencies, Resample, Transform

class ResampleLike(Transform):
    def __init__(self, group: str):
        self.group = group

    def apply(self, volume, context):
        return Resample(like=self.group).apply(volume, context)

class Identity(Transform):
    def apply(self, volume, context):
        return volume

class ResampleSubclass(Resample):
    def apply(self, volume, context):
        return Resample(like="SEG").apply(volume, context)

class DeclaredResampleLike(ResampleLike):
    def get_dependencies(self):
        return GroupDependencies(outputs=[self.group])

class MisdeclaredResampleLike(ResampleLike):
    def get_dependencies(self):
        return GroupDependencies()

class FitLike(ResampleLike):
    needs_fit = True

    def fit(self, cases):
        return {"shape": cases[0][1].get_output(self.group).grid.shape}
"""


def test_label_map_in_another_axis_order_is_aligned_with_the_image(tmp_path):
    image = convert_to_sitk_image(create_phantom(0)[1], **OBLIQUE_GEOMETRY)
    write_sitk_image(tmp_path / "dataset" / "a" / "CT.mha", image)
    write_sitk_image(tmp_path / "dataset" / "a" / "SEG.nii.gz", sitk.DICOMOrient(image, "ASR"))
    pipeline.prepare(tmp_path / "dataset")
    overrides = {
        f"{CT_KEY}.transforms": None,
        f"{DATASET_KEY}.Patch.sampling": "random",
        f"{DATASET_KEY}.Patch.foreground": 1,
        "Trainer.steps_per_epoch": 10,
    }
    for _, patch in collect_samples(pipeline.loader(write_config(tmp_path, overrides))):
        np.testing.assert_array_equal(patch["CT"], patch["SEG"])
        assert patch["SEG"].any()


@pytest.mark.parametrize(("origin_offset", "is_rejected"), [(1e-5, False), (0.5, True), (3, True)])
def test_grids_may_differ_only_by_rounding_error(tmp_path, origin_offset, is_rejected):
    dataset_root = write_dataset(tmp_path / "dataset", 1)
    labels = create_phantom(0)[1]
    labels[..., -3:] = 0  # `prepare` rejects foreground outside the image.
    write_sitk_image(dataset_root / "case0" / "SEG.mha", labels, origin=(origin_offset, 0, 0))
    pipeline.prepare(dataset_root)
    if is_rejected:
        with pytest.raises(PipelineError, match="case case0: CT and SEG are on different grids"):
            pipeline.loader(write_config(tmp_path))
    else:
        assert len(pipeline.loader(write_config(tmp_path))) == 4


@pytest.mark.parametrize("label_transforms", [[], ["custom:Identity"], [{"Flip": {"axes": [0]}}]])
@pytest.mark.parametrize(
    "resample_config",
    [
        {"Resample": {"like": "SEG"}},
        {"custom:ResampleLike": {"group": "SEG"}},
        {"custom:DeclaredResampleLike": {"group": "SEG"}},
        {"custom:ResampleSubclass": {"spacing": 1}},
    ],
)
def test_median_spacing_is_fitted_on_training_cases_before_its_dependents(
    tmp_path, resample_config, label_transforms
):
    (tmp_path / "custom.py").write_text(USER_TRANSFORM_SOURCE)
    for case_name, spacing in zip("abcd", (1, 2, 4, 9), strict=True):
        for group, voxels in zip(("CT", "SEG"), create_phantom(spacing, (16, 16, 16)), strict=True):
            path = tmp_path / "dataset" / case_name / f"{group}.mha"
            write_sitk_image(path, voxels, spacing=(spacing, 1, 1))
    overrides = build_dataset_overrides(
        dataset_filenames="dataset", validation="d", Patch=None, batch_size=1
    )
    overrides[f"{CT_KEY}.transforms"] = [resample_config, DATASET_STANDARDIZE_CONFIG]
    overrides[f"{SEG_KEY}.transforms"] = [*label_transforms, MEDIAN_RESAMPLE_CONFIG]
    locations = collect_patch_locations(pipeline.loader(write_config(tmp_path, overrides)))
    widths_by_case = {location.case: location.box.shape[2] for location in locations}
    assert widths_by_case == {"a": 8, "b": 16, "c": 32}


@pytest.mark.parametrize(
    ("transform", "parameter"), [("Resample", "like"), ("custom:ResampleLike", "group")]
)
def test_dependency_cycle_is_rejected(tmp_path, store, transform, parameter):
    (tmp_path / "custom.py").write_text(USER_TRANSFORM_SOURCE)
    overrides = {
        f"{CT_KEY}.transforms": {transform: {parameter: "SEG"}},
        f"{SEG_KEY}.transforms": {transform: {parameter: "CT"}},
    }
    with pytest.raises(PipelineError, match=r"(CT|SEG) depends on itself"):
        pipeline.loader(write_config(tmp_path, overrides))


def test_incomplete_declaration_error_names_get_dependencies(tmp_path, store):
    (tmp_path / "custom.py").write_text(USER_TRANSFORM_SOURCE)
    resample_config = {"custom:MisdeclaredResampleLike": {"group": "SEG"}}
    overrides = {
        f"{CT_KEY}.transforms": [resample_config, DATASET_STANDARDIZE_CONFIG],
        f"{SEG_KEY}.transforms": [{"Flip": {"axes": [0]}}, MEDIAN_RESAMPLE_CONFIG],
    }
    message = rf"SEG was read before {SEG_KEY}\.transforms\.Resample .*SEG from `get_dependencies`"
    with pytest.raises(PipelineError, match=message):
        pipeline.loader(write_config(tmp_path, overrides))


def test_undeclared_cycle_between_fits_is_rejected(tmp_path, store):
    (tmp_path / "custom.py").write_text(USER_TRANSFORM_SOURCE)
    overrides = {
        f"{CT_KEY}.transforms": {"custom:FitLike": {"group": "SEG"}},
        f"{SEG_KEY}.transforms": {"custom:FitLike": {"group": "CT"}},
    }
    with pytest.raises(PipelineError, match=r"was read before .*FitLike was fitted"):
        pipeline.loader(write_config(tmp_path, overrides))
