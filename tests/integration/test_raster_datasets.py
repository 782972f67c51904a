"""Datasets of PNG and TIFF files in nnU-Net's layout, from `prepare` to `evaluate`."""

import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import (
    DATASET_KEY,
    create_phantom,
    read_sitk_voxels,
    read_volume,
    write_config,
    write_dataset,
    write_exact_model,
    write_sitk_image,
)
from PIL import Image

import pipeline
from pipeline.io.store.store import Store


def write_nnunet_dataset(extension, shape, channel_names):
    """Write two phantoms, and return the label map of case1."""
    for seed in range(2):
        image, labels = (voxels.squeeze() for voxels in create_phantom(seed, shape))
        pixels = ((image + 20) // 2).astype("u1")
        if is_rgb := len(channel_names) == 3:
            pixels = np.stack([pixels, 255 - pixels, pixels // 2], axis=-1)
        image_path = Path(f"dataset/imagesTr/case{seed}_0000{extension}")
        write_sitk_image(image_path, sitk.GetImageFromArray(pixels, isVector=is_rgb))
        write_sitk_image(Path(f"dataset/labelsTr/case{seed}{extension}"), labels)
        if shape[0] > 1:
            Path(f"dataset/imagesTr/case{seed}.json").write_text('{"spacing": [3, 0.5, 0.25]}')
    description = {"channel_names": dict(enumerate(channel_names)), "file_ending": extension}
    description["labels"] = {"background": 0, "nucleus": 1, "cell": 2}
    Path("dataset/dataset.json").write_text(json.dumps(description))
    return labels


@pytest.mark.parametrize(
    ("extension", "shape", "channel_names", "spacing"),
    [(".png", (1, 24, 28), "RGB", [1, 1, 1]), (".tif", (8, 24, 28), ["light"], [3, 0.5, 0.25])],
)
def test_prediction_has_the_format_of_its_input(tmp_path, extension, shape, channel_names, spacing):
    expected_labels = write_nnunet_dataset(extension, shape, channel_names)
    image = Store(pipeline.prepare("dataset")).get_volume("case1", "image")
    assert (image.channels, image.grid.spacing.tolist()) == (len(channel_names), spacing)
    overrides = write_exact_model(tmp_path, (10, 85, 160)) | {
        f"{DATASET_KEY}.groups_src": {
            "image": {"groups_dest": {"image": {}}},
            "label": {"groups_dest": {"label": {"is_input": False}}},
        },
        f"{DATASET_KEY}.Patch.patch_size": [shape[0], 16, 16],
    }
    model_path = pipeline.train(write_config(tmp_path, overrides), cpu=1)
    pipeline.predict("dataset/imagesTr", model_path, "output", probabilities=True, trust_code=True)
    labels = read_sitk_voxels(Path(f"output/case1/label{extension}"))
    np.testing.assert_array_equal(labels, expected_labels)
    assert (
        sitk.ReadImage("output/case1/label_probabilities.mha").GetNumberOfComponentsPerPixel() == 3
    )
    results = pipeline.evaluate("output", "dataset/labelsTr", "scores")
    assert results["cases"]["case1"]["dice"] == {"1": 1, "2": 1}


def test_changed_spacing_file_converts_the_case_again():
    expected_labels = write_nnunet_dataset(".tif", (8, 24, 28), ["light"])
    pipeline.prepare("dataset")
    Path("dataset/imagesTr/case1.json").write_text('{"spacing": [2, 1, 1]}')
    label_map = Store(pipeline.prepare("dataset")).get_volume("case1", "label")
    assert label_map.grid.spacing.tolist() == [2, 1, 1]
    np.testing.assert_array_equal(read_volume(label_map)[0], expected_labels)


def test_screenshot_becomes_neither_a_group_nor_a_case():
    write_dataset(Path("dataset"), 2)
    Path("dataset/figures").mkdir()
    for name in ("case0/CT.png", "case0/qc.bmp", "case1/qc.tif", "figures/a.png", "a.png", "b.png"):
        Image.new("RGB", (4, 4)).save(Path("dataset", name))
    store = Store(pipeline.prepare("dataset"))
    assert list(map(store.list_groups, store.cases)) == [["CT", "SEG"]] * 2
