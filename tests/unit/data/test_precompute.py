"""Tests of writing, reusing and invalidating precomputed volumes."""

import pytest
import torch
from helpers import (
    CT_KEY,
    DATASET_KEY,
    OBLIQUE_GEOMETRY,
    SEG_KEY,
    create_phantom,
    write_config,
    write_sitk_image,
)
from loader_helpers import (
    IDENTITY_SOURCE,
    IDENTITY_TRANSFORM,
    assert_batches_equal,
    build_chain_overrides,
    collect_batches,
    count_loading_modes,
)

import pipeline
from pipeline import PipelineError


def test_precomputed_full_volume_transform_is_streamed(mixed_size_config):
    overrides = build_chain_overrides(halo=None) | {f"{DATASET_KEY}.use_cache": False}
    expected_batches = collect_batches(pipeline.loader(mixed_size_config, overrides), 1)
    pipeline.prepare(config=mixed_size_config, overrides=overrides)
    loader = pipeline.loader(mixed_size_config, overrides)
    assert count_loading_modes(loader) == {("CT", "streamed"): 6, ("SEG", "streamed"): 6}
    assert all(volume.is_precomputed for volume in loader.memory_plan.requirements.volumes)
    for actual_batch, expected_batch in zip(
        collect_batches(loader, 1), expected_batches, strict=True
    ):
        torch.testing.assert_close(dict(actual_batch), dict(expected_batch))


def test_precomputed_resampling_is_not_used_before_another_resampling(mixed_size_config):
    def build_overrides(*spacings):
        return {
            f"{CT_KEY}.transforms": [{"Resample": {"spacing": spacing}} for spacing in spacings],
            f"{SEG_KEY}.transforms": {"Resample": {"like": "CT"}},
        }

    expected_batches = collect_batches(pipeline.loader(mixed_size_config, build_overrides(3, 1)), 1)
    pipeline.prepare(config=mixed_size_config, overrides=build_overrides(3))
    loader = pipeline.loader(mixed_size_config, build_overrides(3, 1))
    assert_batches_equal(collect_batches(loader, 1), expected_batches)


def test_fitted_values_are_precomputed_only_for_a_reproducible_split(mixed_size_config):
    overrides = {
        f"{CT_KEY}.transforms": [{"Standardize": {"scope": "dataset"}}, IDENTITY_TRANSFORM],
        f"{DATASET_KEY}.validation": 0.3,
        "Trainer.manual_seed": None,
    }
    with pytest.raises(PipelineError, match=r"Set Trainer\.manual_seed"):
        pipeline.prepare(config=mixed_size_config, overrides=overrides)
    overrides[f"{DATASET_KEY}.validation"] = "case1"
    pipeline.prepare(config=mixed_size_config, overrides=overrides)
    volumes = pipeline.inspect(config=mixed_size_config, overrides=overrides).requirements.volumes
    assert [volume.is_precomputed for volume in volumes if volume.group == "CT"] == [True] * 6


def test_model_trained_on_precomputed_volumes_needs_only_its_inputs(mixed_size_config):
    transform = {"Spacingd": {"keys": ["CT", "SEG"], "pixdim": 1.5}}
    overrides = {f"{CT_KEY}.transforms": transform, f"{SEG_KEY}.transforms": transform}
    pipeline.prepare(config=mixed_size_config, overrides=overrides)
    model_path = pipeline.train(mixed_size_config, overrides)
    assert list(pipeline.predict("dataset/case0/CT.mha", model_path, "out")) == ["case0"]


@pytest.mark.parametrize("dependency", ["argument", "code", "source", "mask"])
def test_changed_dependency_invalidates_precomputed_volume(tmp_path, mixed_size_config, dependency):
    def build_overrides(value_outside):
        transforms = [{"Mask": {"mask": "SEG", "value_outside": value_outside}}, IDENTITY_TRANSFORM]
        return {f"{CT_KEY}.transforms": transforms, f"{DATASET_KEY}.use_cache": False}

    overrides = build_overrides(0)
    pipeline.prepare(config=mixed_size_config, overrides=overrides)
    assert count_loading_modes(pipeline.loader(mixed_size_config, overrides))["CT", "streamed"] == 6
    if dependency == "argument":
        overrides = build_overrides(1)
    elif dependency == "code":
        (tmp_path / "custom.py").write_text(IDENTITY_SOURCE.replace("clone()", "clone() * 2"))
    else:
        image, labels = create_phantom(9, (14, 24, 28))
        file_name, voxels = ("SEG.mha", labels) if dependency == "mask" else ("CT.mha", image)
        write_sitk_image(tmp_path / "dataset" / "case0" / file_name, voxels, **OBLIQUE_GEOMETRY)
        with pytest.raises(PipelineError, match="older than its source"):
            pipeline.loader(mixed_size_config, overrides)
        pipeline.prepare(tmp_path / "dataset")
    mode_counts = count_loading_modes(pipeline.loader(mixed_size_config, overrides))
    assert mode_counts["CT", "buffered"] == (6 if dependency in ("argument", "code") else 1)


def test_file_argument_is_tracked_relative_to_the_config_directory(tmp_path, store, monkeypatch):
    (tmp_path / "gain.py").write_text(
        "from pathlib import Path\n"
        "def apply_gain(image, file_name: str):\n"
        "    return image * float(Path(__file__).with_name(file_name).read_text())\n"
    )
    (tmp_path / "gain.txt").write_text("2")
    transforms = {"gain:apply_gain": {"file_name": "gain.txt"}}
    config_path = write_config(tmp_path, {f"{CT_KEY}.transforms": transforms})
    monkeypatch.chdir(tmp_path / "dataset")
    pipeline.prepare(config=config_path)
    original_loader = pipeline.loader(config_path)
    assert original_loader.memory_plan.requirements.volumes[0].is_precomputed
    (tmp_path / "gain.txt").write_text("6.0")
    ct_batch = pipeline.loader(config_path).load_batch(0)["CT"]
    assert (ct_batch == 3 * original_loader.load_batch(0)["CT"]).all()
