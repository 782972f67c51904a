"""Segmentation metrics equal those of SimpleITK and MONAI."""

from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from helpers import (
    OBLIQUE_GEOMETRY,
    convert_to_sitk_image,
    create_phantom,
    write_dataset,
    write_sitk_image,
)
from monai import metrics as monai_metrics
from scipy import ndimage

import pipeline


def compute_monai_metrics(prediction, reference, label, spacing, tolerance):
    """Return MONAI's value of each metric for one label, as `pytest.approx` objects."""
    masks = [torch.tensor(labels == label)[None, None] for labels in (prediction, reference)]
    distance_options = {"include_background": True, "spacing": spacing}
    confusion = monai_metrics.get_confusion_matrix(*(mask.float() for mask in masks))
    scores = {
        "dice": monai_metrics.compute_dice(*masks),
        "iou": monai_metrics.compute_iou(*masks),
        "hd95": monai_metrics.compute_hausdorff_distance(*masks, percentile=95, **distance_options),
        "mean_surface_distance": monai_metrics.compute_average_surface_distance(
            *masks, symmetric=True, **distance_options
        ),
        "surface_dice": monai_metrics.compute_surface_dice(*masks, [tolerance], **distance_options),
        "area_weighted_surface_dice": monai_metrics.compute_surface_dice(
            *masks, [tolerance], use_subvoxels=True, **distance_options
        ),
        "sensitivity": monai_metrics.compute_confusion_matrix_metric("sensitivity", confusion),
        "precision": monai_metrics.compute_confusion_matrix_metric("precision", confusion),
        "volume_error": (masks[0].sum() - masks[1].sum()).abs() * np.prod(spacing) / 1000,
    }
    return {metric: pytest.approx(score.item(), rel=1e-4) for metric, score in scores.items()}


def create_random_labels(seed, shape):
    """Return smooth regions with labels 0 to 3, adjacent to each other and to the border."""
    noise = np.random.default_rng(seed).normal(size=(4, *shape))
    return ndimage.gaussian_filter(noise, [0, *[2] * len(shape)]).argmax(0).astype(np.uint8)


def test_dice_equals_simpleitk_in_any_axis_order():
    write_dataset(Path("dataset"), 3, labels=(1, 5), **OBLIQUE_GEOMETRY)
    expected_dice_by_case = {}
    for seed in range(3):
        labels = create_phantom(seed, labels=(1, 5))[1]
        prediction = convert_to_sitk_image(np.roll(labels, seed + 1, axis=seed), **OBLIQUE_GEOMETRY)
        write_sitk_image(
            Path(f"predictions/case{seed}.nii.gz"), sitk.DICOMOrient(prediction, "SPR")
        )
        overlap_filter = sitk.LabelOverlapMeasuresImageFilter()
        overlap_filter.Execute(prediction, convert_to_sitk_image(labels, **OBLIQUE_GEOMETRY))
        expected_dice_by_case[f"case{seed}"] = {
            str(label): overlap_filter.GetDiceCoefficient(label) for label in (1, 5)
        }
    expected_mean = np.mean([list(dice.values()) for dice in expected_dice_by_case.values()])
    for reference in ("dataset", pipeline.prepare("dataset")):
        results = pipeline.evaluate("predictions", reference, "scores")
        for case, dice in expected_dice_by_case.items():
            assert results["cases"][case]["dice"] == pytest.approx(dice)
        assert results["held_out"]["mean"] == pytest.approx(expected_mean)


@pytest.mark.parametrize("shape", [(40, 70, 45), (50, 60)])
def test_label_metrics_equal_monai(monkeypatch, shape):
    # With MAX_BLOCK_VOXELS = 1, the surfaces cross many block boundaries.
    monkeypatch.setattr("pipeline.metrics.base.MAX_BLOCK_VOXELS", 1)
    reference, selector, noise = (create_random_labels(seed, shape) for seed in range(3))
    prediction = np.where(selector == 0, noise, np.roll(reference, 1, 0))
    geometry = OBLIQUE_GEOMETRY if len(shape) == 3 else {}
    spacing = geometry.get("spacing", (1, 1))[::-1]
    write_sitk_image(Path("reference/a.mha"), reference, **geometry)
    write_sitk_image(Path("predictions/a.mha"), prediction, **geometry)
    case_metrics = pipeline.evaluate("predictions", "reference", "scores", tolerance=1.5)["cases"][
        "a"
    ]
    for label in (1, 2, 3):
        expected_metrics = compute_monai_metrics(prediction, reference, label, spacing, 1.5)
        assert {
            metric: case_metrics[metric][str(label)] for metric in expected_metrics
        } == expected_metrics


def test_metrics_of_clinical_masks_equal_monai(public_data):
    dataset_directory, translation = (
        public_data / "sarcoma",
        sitk.TranslationTransform(3, (2, 1, 0)),
    )
    for case_path in sorted(dataset_directory.glob("STS_*"))[:3]:
        case = case_path.name
        reference = sitk.ReadImage(case_path / "CT_mask.nii.gz", sitk.sitkUInt8)
        mr_mask = sitk.ReadImage(case_path / "MR_T1_mask.nii.gz", sitk.sitkUInt8)
        prediction = sitk.Resample(mr_mask, reference, translation, sitk.sitkNearestNeighbor)
        write_sitk_image(Path(f"predictions/{case}.mha"), prediction)
        results = pipeline.evaluate(
            "predictions", dataset_directory, "scores", cases=[case], group="CT_mask"
        )
        label_maps = map(sitk.GetArrayFromImage, (prediction, reference))
        expected_metrics = compute_monai_metrics(*label_maps, 1, reference.GetSpacing()[::-1], 1)
        assert {
            metric: results["cases"][case][metric]["1"] for metric in expected_metrics
        } == expected_metrics
