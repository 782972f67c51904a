"""The regions and the channel names of nnU-Net's dataset.json, from `prepare` to `evaluate`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import load_checkpoint, read_sitk_voxels, write_sitk_image
from planning_helpers import FULL_VOLUME_OVERRIDES, plan_config, train_planned_config

import pipeline
from pipeline import PipelineError
from pipeline.io.store.metadata import read_group_attributes, write_group_attributes

pytestmark = pytest.mark.usefixtures("fixed_hardware")

NESTED_REGIONS = {"whole": [1, 2, 3], "core": [2, 3], "center": [3]}
LABEL_MAP = np.zeros((12, 12, 16), "u1")
LABEL_MAP[1:11, 1:11, 1:15], LABEL_MAP[3:9, 3:9, 3:13], LABEL_MAP[4:8, 4:8, 5:11] = 1, 2, 3


def write_description(labels=NESTED_REGIONS, channel_names=("T1",), **other_keys):
    description = {"channel_names": dict(enumerate(channel_names)), **other_keys}
    description["labels"] = {"background": 0, **labels}
    Path("dataset/dataset.json").write_text(json.dumps(description))


def write_nnunet_dataset(*arguments, offset=0, scale=1, **keywords):
    """Write three cases whose intensity increases with the label, and return the first image."""
    noise = np.random.default_rng(0).integers(0, 10, (3, *LABEL_MAP.shape))
    images = (offset + scale * (60 * LABEL_MAP.astype(int) + noise)).astype("i2")
    for index, image in enumerate(images):
        write_sitk_image(Path(f"dataset/imagesTr/case{index}_0000.nii.gz"), image)
        write_sitk_image(Path(f"dataset/labelsTr/case{index}.nii.gz"), LABEL_MAP)
    write_description(*arguments, **keywords)
    return images[0]


def plan_network_section(store="dataset.zarr"):
    config_text = pipeline.init(store, time="20s", overwrite=True).read_text()
    return yaml.safe_load(config_text)["Trainer"]["Model"]["ResidualUNet"]


def test_regions_are_trained_predicted_and_scored():
    write_nnunet_dataset({"whole": [1, 2, 3], "core": [2, 3]}, regions_class_order=[1, 3])
    plan_config()
    model_path = train_planned_config(30)
    assert load_checkpoint(model_path)["signature"]["model"]["arguments"]["out_channels"] == 2
    prediction = read_sitk_voxels(pipeline.predict("dataset", model_path, "out")["case0"])
    assert np.unique(prediction).tolist() == [0, 1, 3]
    scores = pipeline.evaluate("out", "dataset", "scores")["cases"]["case0"]["dice"]
    region_scores = [score for name, score in scores.items() if not name.isdigit()]
    for min_label, score in zip((1, 2), region_scores, strict=True):
        predicted, expected = prediction >= min_label, min_label <= LABEL_MAP
        dice = 2 * (predicted & expected).sum() / (predicted.sum() + expected.sum())
        assert score == pytest.approx(dice) and dice > 0.8


def test_every_entry_but_the_background_and_ignore_is_a_region(capsys):
    labels = {"whole": [2, 1], "ignore": 3, "core": 2}
    write_nnunet_dataset(labels, regions_class_order=[1, 2])
    section = plan_config()["Model"]["ResidualUNet"]
    assert list(section["regions"].items()) == [("whole", [1, 2]), ("core", [2])]
    assert section["ignore_label"] == 3 and "regions_class_order" not in capsys.readouterr().out
    assert train_planned_config().exists()


def test_lists_of_one_label_are_not_regions():
    write_nnunet_dataset({"a": [1], "b": [2], "c": 3}, regions_class_order=[1])
    assert "regions" not in plan_config()["Model"]["ResidualUNet"]


def test_class_order_that_contradicts_the_regions_is_reported(capsys):
    write_nnunet_dataset({"a": [1, 3], "b": [2, 3]}, regions_class_order=[1, 2])
    assert plan_config()["Model"]["ResidualUNet"]["regions"] == {"a": [1, 3], "b": [2, 3]}
    assert "the label 3 instead of 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("labels", "class_order", "message"),
    [
        (NESTED_REGIONS, [1, 2], r"regions_class_order is \[1, 2\].*whole, core"),
        (NESTED_REGIONS, [1, 2, "x"], "one integer for each"),
        ({"all": [0, 1, 2, 3]}, None, r"region 'all': \[0, 1, 2, 3\]"),
        ({"all": [1, 2, 3], "ignore": 3}, None, "region 'all'"),
        ({"a": 1, "ignore": [2, 3]}, None, "region 'ignore'"),
    ],
)
def test_invalid_regions_are_rejected(labels, class_order, message):
    write_nnunet_dataset(labels, regions_class_order=class_order)
    with pytest.raises(PipelineError, match=message):
        plan_config()


def test_invalid_class_order_does_not_fail_other_commands():
    write_nnunet_dataset(regions_class_order=[1, "x"])
    store = pipeline.prepare("dataset")
    assert pipeline.evaluate("dataset/labelsTr", store, "scores")["held_out"]["mean"] == 1


def test_regions_are_read_from_the_source_and_otherwise_from_the_store():
    write_nnunet_dataset()
    pipeline.prepare("dataset")
    edited_regions = dict(reversed(NESTED_REGIONS.items()))
    write_description(edited_regions)
    assert list(plan_network_section()["regions"]) == list(edited_regions)
    shutil.rmtree("dataset")
    assert list(plan_network_section()["regions"].items()) == list(NESTED_REGIONS.items())


def test_store_of_format_2_uses_the_regions_of_its_source(capsys):
    write_nnunet_dataset()
    attributes = read_group_attributes(store := pipeline.prepare("dataset"))
    del attributes["regions"], attributes["regions_class_order"]
    write_group_attributes(store, attributes | {"version": 2})
    assert plan_network_section()["regions"] == NESTED_REGIONS
    shutil.rmtree("dataset")
    assert "regions" not in plan_network_section()
    assert "without the regions" in capsys.readouterr().out


def standardize_image(image):
    return (image - image.mean()) / image.std()


@pytest.mark.parametrize(
    ("channel_name", "offset", "scale", "normalize_image"),
    [
        ("noNorm", -100, 1, lambda image: image),
        ("ZSCORE", -1000, 10, standardize_image),  # These values would otherwise imply CT.
        ("nonCT", 0, 1, standardize_image),
        ("rescale_to_0_1", -50, 1, lambda image: (image - image.min()) / np.ptp(image)),
        ("rgb_to_0_1", 20, 1, lambda image: image / 255),
    ],
)
def test_channel_name_selects_the_normalization(channel_name, offset, scale, normalize_image):
    image = write_nnunet_dataset(channel_names=[channel_name], offset=offset, scale=scale)
    plan_config()
    overrides = {"Trainer.Dataset.subset": "case0", "Trainer.Dataset.validation": None}
    batch = next(iter(pipeline.loader("Config.yml", FULL_VOLUME_OVERRIDES | overrides)))
    np.testing.assert_allclose(batch["image"][0, 0], normalize_image(image), atol=1e-3)


def test_integer_channel_without_normalization_is_augmented_and_trained():
    write_nnunet_dataset(channel_names=["noNorm"])
    assert plan_config(time="2min")["Dataset"]["augmentations"]
    assert "No normalization" in Path("Config.yml").read_text()
    assert train_planned_config().exists()


def test_rgb_channel_outside_8_bits_is_rejected():
    write_nnunet_dataset(channel_names=["rgb_to_0_1"], offset=100)
    with pytest.raises(PipelineError, match="from 100 to 289; expected 0 to 255"):
        plan_config()


def test_channels_of_one_file_must_share_their_normalization():
    write_sitk_image(Path("dataset/imagesTr/a.nii.gz"), np.stack([LABEL_MAP] * 2, axis=-1))
    write_sitk_image(Path("dataset/labelsTr/a.nii.gz"), LABEL_MAP)
    write_description(channel_names=["noNorm", "noNorm"])
    plan_config()
    assert "No normalization" in Path("Config.yml").read_text()
    write_description(channel_names=["T2", "noNorm"])
    with pytest.raises(PipelineError, match="one file for each channel"):
        plan_config()


def test_channels_of_one_file_named_nonct_are_not_ct():
    write_sitk_image(Path("dataset/imagesTr/a.nii.gz"), np.stack([LABEL_MAP] * 2, axis=-1))
    write_sitk_image(Path("dataset/labelsTr/a.nii.gz"), LABEL_MAP)
    write_description(channel_names=["nonCT", "nonCT"])
    plan_config()
    assert "not CT, so" in Path("Config.yml").read_text()
