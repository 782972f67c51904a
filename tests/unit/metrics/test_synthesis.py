"""Image metrics equal those of MONAI."""

from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from helpers import convert_to_sitk_image, create_phantom, write_sitk_image
from monai.metrics import MAEMetric, PSNRMetric, SSIMMetric
from monai.metrics.regression import compute_ssim_and_cs

import pipeline
from pipeline import PipelineError


def evaluate_image(**options):
    """Return the MAE, the PSNR and the SSIM of the case "a"."""
    results = pipeline.evaluate("predictions", "reference", "scores", group="CT", **options)
    return [results["cases"]["a"][metric]["all"] for metric in ("mae", "psnr", "ssim")]


def test_image_metrics_equal_monai_with_and_without_a_mask(monkeypatch):
    monkeypatch.setattr("pipeline.metrics.base.MAX_BLOCK_VOXELS", 1)
    reference, mask = create_phantom(0, (40, 45, 36))
    reference = reference - 100  # MONAI's float32 variances are precise only for values near 0.
    noise = np.random.default_rng(0).normal(10, 30, reference.shape)
    prediction = (reference + noise).astype(np.float32)
    write_sitk_image(Path("reference/a/CT.mha"), reference)
    write_sitk_image(Path("reference/a/body_mask.mha"), mask)
    write_sitk_image(
        Path("predictions/a.nii.gz"), sitk.DICOMOrient(convert_to_sitk_image(prediction), "SPR")
    )
    tensors = [torch.tensor(image).double()[None, None] for image in (prediction, reference)]

    data_range = float(np.ptp(reference))
    metrics = MAEMetric(), PSNRMetric(data_range), SSIMMetric(3, data_range)
    expected_scores = [metric(*tensors).item() for metric in metrics]
    assert evaluate_image() == pytest.approx(expected_scores, rel=1e-3)

    is_in_mask = torch.tensor(mask > 0)[None, None]
    ssim_map, _ = compute_ssim_and_cs(*tensors, 3, [11] * 3, [1.5] * 3, 4000)
    voxel_errors = (tensors[0] - tensors[1])[is_in_mask]
    expected_scores = [
        voxel_errors.abs().mean().item(),
        10 * (4000**2 / voxel_errors.square().mean()).log10().item(),
        ssim_map[is_in_mask[..., 5:-5, 5:-5, 5:-5]].mean().item(),
    ]
    assert evaluate_image(mask="body_mask", data_range=4000) == pytest.approx(
        expected_scores, rel=1e-3
    )
    with pytest.raises(PipelineError, match="--tolerance is for the role label"):
        evaluate_image(tolerance=2)


def test_ssim_is_omitted_if_no_window_fits():
    image = np.random.default_rng(0).random((12, 12, 12), np.float32)
    mask = np.zeros(image.shape, np.uint8)
    mask[0] = 1
    write_sitk_image(Path("reference/a/CT.mha"), image)
    write_sitk_image(Path("reference/a/MASK.mha"), mask)
    write_sitk_image(Path("predictions/a/CT.mha"), image + 1)
    results = pipeline.evaluate("predictions", "reference", "scores", group="CT", mask="MASK")
    assert results["cases"]["a"]["ssim"] == {}
    assert list(results["held_out"]["overall"]) == ["mae", "psnr"]
    assert results["held_out"]["mean"] == pytest.approx(1)
