"""The data report's PNG figures: an image with its labels, and distributions with outliers."""

from collections.abc import Collection, Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from pipeline.core.geometry import Grid, apply_affine
from pipeline.core.statistics import Array
from pipeline.evaluation.data_report.measurements import format_label_title
from pipeline.evaluation.data_report.outliers import Chart
from pipeline.evaluation.figures import create_strip_panels, draw_strips, encode_png
from pipeline.evaluation.planes import (
    PLANE_NAMES,
    colorize_labels,
    compute_display_range,
    list_plane_axes,
    read_plane,
)
from pipeline.io.store.volume import StoredVolume
from pipeline.transforms.views import reorient_volume, resample_mask

_MAX_LEGEND_LABELS = 8
_MAX_LINEAR_RATIO = 10
"""Values that span more than this factor are drawn on a logarithmic axis."""


def render_case_overlay(
    image: StoredVolume | None,
    label_map: StoredVolume | None,
    label_names: Mapping[str, str],
    center_labels: Collection[int],
) -> bytes:
    """Draw three planes through `center_labels`, or through the center if there are none."""
    source = image or label_map
    assert source is not None, "an overlay needs an image or a label map"
    background = reorient_volume(source, "LPS")
    grid, axes = background.grid, list_plane_axes(background.grid)
    indices, extents_mm = _select_center(grid, label_map, center_labels), grid.spacing * grid.shape
    planes = [read_plane(background, axis, indices[axis]) * bool(image) for axis in axes]
    is_rgb = len(axes) == 1 and len(planes[0]) >= 3 and source.dtype == np.uint8
    window = compute_display_range([plane[0] for plane in planes])
    figure, visible_labels = Figure(figsize=(7.5, 3)), set[int]()
    panels = figure.subplots(1, len(axes), squeeze=False)[0]
    figure.subplots_adjust(0, 0.15, 1, 0.92, wspace=0.03)
    for axis, panel, plane in zip(axes, panels, planes, strict=True):
        height, width = np.delete(extents_mm, axis)
        extent = 0, width, height, 0
        pixels = np.moveaxis(plane[:3], 0, -1) if is_rgb else plane[0]
        panel.imshow(pixels, "gray", vmin=window[0], vmax=window[1], extent=extent)
        if label_map:
            labels = read_plane(resample_mask(grid, label_map), axis, indices[axis])[0]
            panel.imshow(colorize_labels(labels), interpolation="nearest", extent=extent)
            visible_labels.update(map(int, np.unique(labels[labels != 0])))
        panel.set_axis_off()
        panel.set_title(PLANE_NAMES[axis] if len(axes) > 1 else "", fontsize=9, pad=3)
    if legend_labels := sorted(visible_labels)[:_MAX_LEGEND_LABELS]:
        handles = [Patch(color=color) for color in colorize_labels(np.array(legend_labels))]
        titles = [format_label_title(label, label_names)[:24] for label in legend_labels]
        legend = figure.legend(
            handles, titles, loc="lower center", ncols=4, fontsize=9, frameon=False
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return encode_png(figure)


def render_chart(chart: Chart) -> bytes:
    """Draw a panel for each quantity of `chart`, with the outliers in red."""
    figure, panels = create_strip_panels(list(next(iter(chart.values()))), len(chart))
    for panel, (title, rows) in zip(panels, chart.items(), strict=True):
        samples, outlier_flags = zip(*rows.values(), strict=True)
        draw_strips(panel, title, samples, outlier_flags)
        _scale_axis(panel, np.concatenate(samples), is_fraction=title.startswith("Position"))
    return encode_png(figure)


def _scale_axis(panel: Axes, values: Array, is_fraction: bool) -> None:
    panel.tick_params("x", labelsize=8)
    if is_fraction:
        panel.set(xlim=(-0.08, 1.08), xticks=[0, 0.25, 0.5, 0.75, 1])
        panel.xaxis.set_major_formatter("{x:.0%}")
    elif values.min() > 0 and (ratio := values.max() / values.min()) > _MAX_LINEAR_RATIO:
        panel.set_xscale("log")
        multiples = (1, 2, 5) if ratio < 200 else (1,)
        panel.xaxis.set(major_locator=LogLocator(subs=multiples), major_formatter="{x:g}")
        panel.xaxis.set_minor_locator(NullLocator())
    else:
        panel.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        panel.ticklabel_format(axis="x", useOffset=False)


def _select_center(
    grid: Grid, label_map: StoredVolume | None, labels: Collection[int]
) -> list[int]:
    """Return the index in `grid` of a voxel of `labels` that is near their center."""
    if not (label_map and labels):
        return [extent // 2 for extent in grid.shape]
    index_map, samples = label_map.grid.compute_index_map(grid), label_map.read_foreground_samples()
    indices = apply_affine(index_map, np.concatenate([samples[label] for label in labels]))
    distances = np.linalg.norm((indices - np.median(indices, axis=0)) * grid.spacing, axis=1)
    return list(map(int, indices[distances.argmin()].round().clip(0, np.subtract(grid.shape, 1))))
