"""The report's PNG figures: overlays of a prediction and its reference, and score distributions."""

import io
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pipeline.core.geometry import Shape
from pipeline.core.statistics import Array
from pipeline.core.volume import Volume
from pipeline.evaluation.planes import (
    PLANE_NAMES,
    colorize_labels,
    compute_display_range,
    list_plane_axes,
    read_plane,
)
from pipeline.metrics.base import METRICS, CaseMetrics, VolumePair
from pipeline.transforms.views import reorient_volume, resample_to_grid

_ERROR_COLORS = np.array([[0] * 4, [0.1, 0.55, 1, 0.9], [1, 0.25, 0.15, 0.9], [1, 0.85, 0, 0.9]])
"""The RGBA of a correct voxel, a false negative, a false positive and a misclassified voxel."""
_IMAGE_LEGEND = "Positive error (red), negative error (blue)"
_LABEL_LEGEND = "False negative (blue), false positive (red),\nmisclassified (yellow)"


def render_overlay(pair: VolumePair, image: Volume | None) -> bytes:
    """Draw the reference, the prediction and the errors in three planes, in radiological view.

    Args:
        pair: Two images, which are shown at their center, or two label maps, which are shown in
            the planes with the most errors.
        image: The background image of label maps.
    """
    reference = reorient_volume(pair.reference, "LPS")
    grid = reference.grid
    prediction = resample_to_grid(pair.prediction, grid)
    if reference.role == "image":
        plane_indices, image = tuple(extent // 2 for extent in grid.shape), reference
    else:
        plane_indices = _select_plane_indices(prediction, reference)
        image = image and resample_to_grid(image, grid)
    axes, extents_mm = list_plane_axes(grid), grid.spacing * grid.shape
    heights = [min(1.5, max(0.3, np.divide(*np.delete(extents_mm, axis)))) for axis in axes]
    figure = Figure(figsize=(9, 0.4 + 2.9 * sum(heights)), layout="constrained")
    panel_rows = figure.subplots(len(axes), 3, squeeze=False, height_ratios=heights)
    planes = [
        read_plane(image or reference, axis, plane_indices[axis])[0] * bool(image) for axis in axes
    ]
    window_min, window_max = compute_display_range(planes)
    gray_options = {"cmap": "gray", "vmin": window_min, "vmax": window_max}
    for axis, panels, background_plane in zip(axes, panel_rows, planes, strict=True):
        reference_plane = read_plane(reference, axis, plane_indices[axis])[0]
        predicted_plane = read_plane(prediction, axis, plane_indices[axis])[0]
        if reference.role == "image":
            half_width = (window_max - window_min) / 2
            panels[0].imshow(reference_plane, **gray_options)
            panels[1].imshow(predicted_plane, **gray_options)
            differences = predicted_plane.astype(float) - reference_plane
            panels[2].imshow(differences, "RdBu_r", vmin=-half_width, vmax=half_width)
        else:
            error_codes = (reference_plane != 0) + 2 * (predicted_plane != 0)
            error_layer = _ERROR_COLORS[(predicted_plane != reference_plane) * error_codes]
            layers = *map(colorize_labels, (reference_plane, predicted_plane)), error_layer
            for panel, layer in zip(panels, layers, strict=True):
                panel.imshow(background_plane, **gray_options)
                panel.imshow(layer, interpolation="nearest")
        pixel_height, pixel_width = np.delete(extents_mm, axis) / reference_plane.shape
        for panel in panels:
            panel.set(aspect=pixel_height / pixel_width, xticks=[], yticks=[])
        panels[0].set_ylabel(PLANE_NAMES[axis])
    legend = _IMAGE_LEGEND if reference.role == "image" else _LABEL_LEGEND
    for panel, title in zip(panel_rows[0], ("Reference", "Prediction", legend), strict=True):
        panel.set_title(title, fontsize=9)
    return encode_png(figure)


def render_distributions(
    cases: Sequence[CaseMetrics], metrics: Sequence[str], titles_by_label: Mapping[str, str]
) -> bytes:
    """Draw a panel for each metric, with each label's scores, interquartile range and median."""
    figure, panels = create_strip_panels(list(titles_by_label.values()), len(metrics))
    for panel, metric in zip(panels, metrics, strict=True):
        case_scores = [case_metrics.get(metric, {}) for case_metrics in cases]
        samples = [[row[label] for row in case_scores if label in row] for label in titles_by_label]
        draw_strips(panel, METRICS[metric].title, samples)
    return encode_png(figure)


def create_strip_panels(row_titles: Sequence[str], panel_count: int) -> tuple[Figure, list[Axes]]:
    """Create a figure with panels side by side, which have the same rows."""
    row_count = len(row_titles)
    height_inches = 0.8 + row_count * (0.45 if row_count < 12 else 0.2)
    figure = Figure(figsize=(11, height_inches))
    panels = list(figure.subplots(1, panel_count, squeeze=False)[0])
    figure.subplots_adjust(0.16, 0.35 / height_inches, 0.98, 1 - 0.35 / height_inches, wspace=0.08)
    for panel in panels:
        panel.set(ylim=(row_count - 0.5, -0.5), yticks=[])
    tick_labels = [title[:24] for title in row_titles]
    panels[0].set_yticks(range(row_count), tick_labels, fontsize=8, parse_math=False)
    return figure, panels


def draw_strips(
    panel: Axes,
    title: str,
    samples: Sequence[Sequence[float] | Array],
    outlier_flags: Sequence[Array] = (),
) -> None:
    """Draw a row for each sample: its values, outliers in red, interquartile range and median."""
    positions, values = range(len(samples)), np.concatenate(samples)
    random_generator = np.random.default_rng(0)
    y = np.repeat(positions, list(map(len, samples))) + random_generator.uniform(
        -0.2, 0.2, len(values)
    )
    is_outlier = np.concatenate(outlier_flags) if outlier_flags else np.zeros(len(values), bool)
    quartiles = np.array([np.percentile(sample, [25, 50, 75]) for sample in samples]).T
    panel.hlines(positions, quartiles[0], quartiles[2], "#c5d3e8", linewidth=9)
    for mask, size, color in ((~is_outlier, 9, "#2a5db0"), (is_outlier, 30, "#e01010")):
        panel.scatter(values[mask], y[mask], size, color, alpha=0.6, linewidths=0, zorder=2)
    panel.scatter(quartiles[1], positions, 130, "#1c2430", marker="|", zorder=3)
    panel.set_title(title, fontsize=10, y=1)


def encode_png(figure: Figure) -> bytes:
    with warnings.catch_warnings():
        # The font may lack a glyph of a label's name, which a table also shows.
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    return buffer.getvalue()


def _select_plane_indices(prediction: Volume, reference: Volume) -> Shape:
    """Return, for each axis, the plane with the most foreground, weighting errors four times."""
    axis_weights = [np.zeros(extent) for extent in reference.grid.shape]
    for box in reference.iter_blocks():
        predicted_labels, true_labels = prediction.read(box)[0], reference.read(box)[0]
        weights = (true_labels != 0) + 4 * (predicted_labels != true_labels).view(np.uint8)
        projection = weights.sum(axis=0, dtype=np.uint32)
        z_sums = weights.reshape(len(weights), -1).sum(axis=1)
        plane_sums = z_sums, projection.sum(axis=1), projection.sum(axis=0)
        for axis, block_slice in enumerate(box.slices[1:]):
            axis_weights[axis][block_slice] += plane_sums[axis]
    return tuple(int(sums.argmax()) if sums.any() else len(sums) // 2 for sums in axis_weights)
