"""The measurements of one case. Most of them come from the store's metadata, not from voxels."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from sys import intern

import numpy as np

from pipeline.core.geometry import Grid, Shape, apply_affine, compute_orientation, has_overlap
from pipeline.core.statistics import Array, Statistics, compute_histogram_percentiles
from pipeline.evaluation.planes import MAX_PLANE_CHANNELS, read_plane
from pipeline.io.case_source import get_modality
from pipeline.io.store.store import Store
from pipeline.io.store.volume import StoredVolume
from pipeline.transforms.views import reorient_volume

PERCENTS = (0.5, 50, 99.5)
MAX_LABEL_COUNT = 256
"""The labels of a map that has more, such as one for each cell, are measured only together."""
FOREGROUND = "all labels"
_SAMPLE_PLANE_FRACTIONS = (0.1, 0.3, 0.5, 0.7, 0.9)


@dataclass(frozen=True, slots=True)
class ImageMeasurements:
    """The properties of an image. `shape` and `spacing` are along z, y, x in LPS orientation."""

    shape: Shape
    spacing: Array
    orientation: str
    channel_count: int
    modality: str | None
    digest: str
    is_constant: bool
    means: list[float]
    percentiles: Array
    """A row for each of the first channels, with its intensities at `PERCENTS`."""


@dataclass(frozen=True, slots=True)
class LabelMeasurements:
    """The non-empty labels of a label map. The first one is `FOREGROUND`, their union."""

    image_group: str | None
    """The image that the label map annotates, if the case has one."""
    is_2d: bool
    titles: list[str]
    values: Array
    """A row for each title: the volume in mL or the area in mm², and the centroid's z, y and x.

    The centroid is a fraction of the image's extent, in LPS orientation.
    """
    declared_missing_names: list[str]
    """The structures that the user has declared to be absent or not drawn."""


type Measurements = ImageMeasurements | LabelMeasurements


def measure_case(store: Store, case: str) -> dict[str, Measurements]:
    """Return the measurements of each group of `case`."""
    volumes = {group: store.get_volume(case, group) for group in store.list_groups(case)}
    return {
        group: _measure_image(volume, get_modality(store, case, group))
        if volume.role == "image"
        else _measure_labels(store, case, group, volumes)
        for group, volume in volumes.items()
    }


def list_label_sets(store: Store, group: str, labels: Collection[int]) -> dict[str, list[int]]:
    """Return the values among `labels` of the foreground and of each structure, by title."""
    label_names, table = store.get_label_names(group), store.structure_tables.get(group)
    label_sets = {label: [label] for label in labels if len(labels) <= MAX_LABEL_COUNT}
    if table and (regions := table.regions):  # An overlap belongs to each of its structures.
        label_sets = {
            label: [value for value in regions[name] if value in labels]
            for name, label in table.labels_by_name.items()
        }
    return {FOREGROUND: list(labels)} | {
        format_label_title(label, label_names): values
        for label, values in label_sets.items()
        if values
    }


def format_label_title(label: int, label_names: Mapping[str, str]) -> str:
    return f"{label} {label_names.get(str(label), '')}".strip()


def _measure_image(volume: StoredVolume, modality: str | None) -> ImageMeasurements:
    channel_statistics = volume.get_known_statistics()[:MAX_PLANE_CHANNELS]
    if histograms := [entry.histogram for entry in channel_statistics if entry.histogram]:
        percentiles = [compute_histogram_percentiles(entry, PERCENTS) for entry in histograms]
    else:
        indices = {int(fraction * volume.grid.shape[0]) for fraction in _SAMPLE_PLANE_FRACTIONS}
        planes = np.stack([read_plane(volume, 0, index) for index in indices], axis=1)
        percentiles = [np.percentile(channel, PERCENTS) for channel in planes]
    grid = reorient_volume(volume, "LPS").grid
    return ImageMeasurements(
        shape=grid.shape,
        spacing=grid.spacing,
        orientation=compute_orientation(volume.grid),
        channel_count=volume.channels,
        modality=modality,
        digest=volume.digest,
        is_constant=all(moments.minimum == moments.maximum for moments in volume.moments),
        means=[moments.mean for moments in volume.moments[:MAX_PLANE_CHANNELS]],
        percentiles=np.array(percentiles, np.float64),
    )


def _measure_labels(
    store: Store, case: str, group: str, volumes: Mapping[str, StoredVolume]
) -> LabelMeasurements:
    label_map = volumes[group]
    image_group = _select_image_group(label_map.grid, volumes)
    grid, image_grid = label_map.grid, reorient_volume(volumes[image_group or group], "LPS").grid
    is_2d = min(image_grid.shape) == 1
    statuses = store.list_missing_structures(case, group)
    declared_names = [name for name, status in statuses.items() if status]
    if not (samples := label_map.read_foreground_samples()):
        return LabelMeasurements(image_group, is_2d, [], np.empty((0, 4)), declared_names)
    histogram = sum(label_map.compute_statistics(), Statistics()).histogram
    assert histogram is not None, "label maps always have a histogram"
    voxel_size = np.delete(grid.spacing, np.argmin(grid.shape)) if is_2d else grid.spacing / 10
    sizes = dict(zip(histogram.values.tolist(), histogram.counts * voxel_size.prod(), strict=True))
    centroids = {label: indices.mean(axis=0) for label, indices in samples.items()}
    index_map, values = grid.compute_index_map(image_grid), []
    for labels in (labels_by_title := list_label_sets(store, group, samples)).values():
        weights = [sizes[label] for label in labels]
        centroid = np.average([centroids[label] for label in labels], axis=0, weights=weights)
        position = (apply_affine(index_map, centroid) + 0.5) / image_grid.shape
        values.append([sum(weights), *position])
    titles = list(map(intern, labels_by_title))
    return LabelMeasurements(image_group, is_2d, titles, np.array(values), declared_names)


def _select_image_group(label_grid: Grid, volumes: Mapping[str, StoredVolume]) -> str | None:
    """Return the first image on `label_grid`, or else an overlapping one of similar spacing."""

    def rank_group(group: str) -> tuple[bool, float]:
        grid = volumes[group].grid
        voxel_ratio = grid.spacing.prod() / label_grid.spacing.prod()
        return not grid.has_same_voxels(label_grid), round(abs(np.log(voxel_ratio)), 3)

    images = [group for group, volume in volumes.items() if volume.role == "image"]
    if len(images) > 1:
        images = [group for group in images if has_overlap(label_grid, volumes[group].grid)]
        images.sort(key=rank_group)
    return next(iter(images), None)
