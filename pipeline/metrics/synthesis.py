"""Intensity metrics of images: MAE, PSNR and SSIM."""

__lazy_modules__ = ["scipy.ndimage"]

import math

import numpy as np
from scipy.ndimage import gaussian_filter

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Box
from pipeline.core.statistics import Array
from pipeline.metrics.base import (
    METRICS,
    CaseMetrics,
    LabelScores,
    MetricOptions,
    MetricSuite,
    VolumePair,
    compute_ratios,
)

_SSIM_SIGMA, _SSIM_RADIUS = 1.5, 5


class SynthesisMetrics(MetricSuite):
    """MAE, PSNR and SSIM over the voxels that are inside both the reference and the mask."""

    primary_metric = "mae"

    def compute_primary_metric(self, pair: VolumePair) -> LabelScores:
        return {"all": _compute_error_statistics(pair)[0]}

    def compute_metrics(self, pair: VolumePair, options: MetricOptions) -> CaseMetrics:
        mae, mse, minimum, maximum = _compute_error_statistics(pair)
        if not (data_range := options.data_range or maximum - minimum):
            raise PipelineError(f"the reference is constant ({minimum:g}); pass --data-range")
        max_psnr = METRICS["psnr"].perfect_value
        psnr = min(max_psnr, 10 * math.log10(data_range**2 / mse)) if mse else max_psnr
        return {
            "mae": {"all": mae},
            "psnr": {"all": psnr},
            "ssim": _compute_ssim(pair, minimum, data_range),
            "data_range": {"all": data_range},
        }


def _compute_error_statistics(pair: VolumePair) -> tuple[float, float, float, float]:
    """Return the mean absolute error, the mean squared error, and the reference's extrema."""

    def reduce_block(box: Box) -> list[float]:
        prediction, reference = (voxels.astype(np.float64) for voxels in pair.read_block(box))
        is_included = np.isfinite(reference) & _read_mask(pair, box)
        errors = np.abs(prediction[is_included] - (reference := reference[is_included]))
        extrema = reference.min(initial=np.inf), reference.max(initial=-np.inf)
        return [errors.size, errors.sum(), np.square(errors).sum(), *extrema]

    voxel_counts, l1_sums, l2_sums, minima, maxima = np.array(pair.map_blocks(reduce_block)).T
    if not (voxel_count := voxel_counts.sum()):
        raise PipelineError(f"the mask has no non-zero voxel inside {pair.reference.grid}")
    mae, mse = l1_sums.sum() / voxel_count, l2_sums.sum() / voxel_count
    return float(mae), float(mse), float(minima.min()), float(maxima.max())


def _compute_ssim(pair: VolumePair, minimum: float, data_range: float) -> LabelScores:
    """Return the mean SSIM of the mask's voxels whose window is inside the reference, if any."""
    grid = pair.reference.grid
    halo = tuple(_SSIM_RADIUS * (extent > 2 * _SSIM_RADIUS) for extent in grid.shape)
    valid_box = grid.box.add_halo(tuple(-halo_width for halo_width in halo))
    axes = tuple(axis + 1 for axis in range(3) if halo[axis])

    def reduce_block(box: Box) -> list[float]:
        if not (box := box & valid_box).voxel_count:
            return [0, 0]
        halo_box = box.add_halo(halo)
        interior = box.get_relative_slices(halo_box)
        # As in the SSIM paper, x and y are the two images.
        x, y = (
            (voxels.astype(np.float64) - minimum).astype(np.float32) / data_range
            for voxels in pair.read_block(halo_box)
        )
        mean_x, mean_y, mean_squares, mean_product = (
            gaussian_filter(values, _SSIM_SIGMA, radius=_SSIM_RADIUS, axes=axes)[interior]
            for values in (x, y, x * x + y * y, x * y)
        )
        variance_sum = mean_squares - mean_x**2 - mean_y**2
        covariance = mean_product - mean_x * mean_y
        # Subtracting `minimum` keeps the variances precise in float32, but biases the means.
        mean_x, mean_y = mean_x + minimum / data_range, mean_y + minimum / data_range
        luminance = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
        similarity = luminance * (2 * covariance + 0.03**2) / (variance_sum + 0.03**2)
        similarity = similarity[np.isfinite(similarity) & _read_mask(pair, box)]
        return [similarity.size, similarity.sum(dtype=np.float64)]

    voxel_count, similarity_sum = np.sum(pair.map_blocks(reduce_block), axis=0)
    return compute_ratios(float(similarity_sum), all=float(voxel_count))


def _read_mask(pair: VolumePair, box: Box) -> Array:
    return np.asarray(pair.mask.read(box).any(axis=0) if pair.mask else True)
