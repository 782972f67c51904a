"""Checks of a case's stored label maps against its images and dataset.json."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from pipeline.core.errors import PipelineError, add_error_context, format_case_errors, format_names
from pipeline.core.geometry import Box, Grid, Matrix, apply_affine, has_overlap
from pipeline.core.statistics import Array
from pipeline.core.volume import Volume, compute_label_values

if TYPE_CHECKING:  # Discovery imports the segmentation readers, which import this module.
    from pipeline.io.discovery.dataset import SourceDataset

# Rounding can extend a resampled label map beyond its image by less than half a label voxel.
_MARGIN_VOXELS = 0.45
_MAX_SPACING_RATIO = 200
_HEADER_HINT = "Check the origin, direction, spacing and unit in both headers."


def check_declared_labels(dataset: "SourceDataset", group: str, volume: Volume) -> None:
    """Reject a value in a label map that `dataset.json` does not declare."""
    declared_labels = dataset.declared_labels
    if declared_labels is None or volume.role != "label" or dataset.roles.get(group) == "image":
        return
    if unknown_labels := sorted(set(compute_label_values(volume)) - declared_labels):
        raise PipelineError(
            f"'{group}' has label values that dataset.json does not declare: "
            f"{format_names(unknown_labels)}; expected only {format_names(sorted(declared_labels))}"
            ". Correct the label map, or add the values to `labels`."
        )


def check_inputs_cover_labels(
    cases: Iterable[str], groups: Collection[str], open_volume: Callable[[str, str], Volume]
) -> None:
    """Apply `check_label_geometry` to the `groups` that a run reads, in one or more stores."""
    errors_by_case = {}
    for case in cases:
        with add_error_context(f"case {case}"):
            volumes = {group: open_volume(case, group) for group in groups}
            if error_message := _describe_geometry_error(volumes, "input image"):
                errors_by_case[case] = error_message
    if errors_by_case:
        raise PipelineError(
            f"{format_case_errors(errors_by_case, 'cannot be trained on')}\n{_HEADER_HINT} If "
            "they are correct, use an input image that covers the labels (`init --input`), crop "
            "the label maps, or remove these cases."
        )


def check_label_geometry(volumes: Mapping[str, Volume]) -> None:
    """Reject a label map that differs in unit from the images, or has foreground outside them.

    No voxels are read if one image contains the bounding box of a stored label map's foreground.

    Args:
        volumes: One case's images and label maps, by the name to use in errors.
    """
    if error_message := _describe_geometry_error(volumes, "image"):
        raise PipelineError(f"{error_message} {_HEADER_HINT}")


def _describe_geometry_error(volumes: Mapping[str, Volume], image_noun: str) -> str | None:
    image_grids = {name: volume.grid for name, volume in volumes.items() if volume.role == "image"}
    for name, label_map in volumes.items():
        if label_map.role != "label" or not image_grids:
            continue
        grids = [grid for grid in image_grids.values() if _has_same_unit(label_map.grid, grid)]
        if not grids:
            relation = "has another unit of length than"
        elif not any(has_overlap(label_map.grid, grid) for grid in grids):
            relation = "is outside"
        elif (index := _find_outside_voxel(label_map, grids)) is not None:
            relation = f"has foreground at z, y, x = {index.tolist()} outside"
        else:
            continue
        example_image = "{} ({})".format(*next(iter(image_grids.items())))
        return f"{name} ({label_map.grid}) {relation} every {image_noun}, such as {example_image}."
    return None


def _has_same_unit(label_grid: Grid, image_grid: Grid) -> bool:
    """Return False if the spacing ratio exceeds `_MAX_SPACING_RATIO`, or is 10^n at one shape."""
    grids = label_grid, image_grid
    spacings = [np.sort(grid.spacing[np.greater(grid.shape, 1)]) for grid in grids]
    if not 0 < len(spacings[0]) == len(spacings[1]):
        return True
    log_ratios = np.log10(spacings[0] / spacings[1])
    if np.abs(log_ratios).min() > math.log10(_MAX_SPACING_RATIO):
        return False
    exponent = round(log_ratios[0])
    has_same_shape = sorted(label_grid.shape) == sorted(image_grid.shape)
    return not (has_same_shape and exponent and np.allclose(log_ratios, exponent, 0, atol=1e-3))


def _find_outside_voxel(label_map: Volume, image_grids: Sequence[Grid]) -> Array | None:
    """Return the index of a foreground voxel that is inside none of `image_grids`, or None."""

    def is_inside_one_image(box: Box) -> bool:
        corners = box.get_corners()
        return any(_is_inside_image(corners, label_map.grid, grid).all() for grid in image_grids)

    bounding_box = label_map.grid.box
    if label_map.occupied_planes:
        bounding_box = Box(
            tuple(planes.find(1) for planes in label_map.occupied_planes),
            tuple(planes.rfind(1) + 1 for planes in label_map.occupied_planes),
        )
    if is_inside_one_image(bounding_box):
        return None
    for box in bounding_box.iter_tiles(label_map.block_shape):
        if not is_inside_one_image(box):
            indices = np.argwhere(label_map.read(box).any(axis=0)) + box.start
            for grid in image_grids:
                indices = indices[~_is_inside_image(indices, label_map.grid, grid)]
            if len(indices):
                return np.asarray(indices[0])
    return None


def _is_inside_image(indices: Matrix | Array, label_grid: Grid, image_grid: Grid) -> Array:
    index_map = label_grid.compute_index_map(image_grid)
    # The margin is also limited in image voxels, since a coarse label voxel can cover many.
    margin = _MARGIN_VOXELS * np.minimum(1, np.abs(index_map[:3, :3]).max(axis=1))
    positions = apply_affine(index_map, indices) + 0.5
    return np.asarray(((positions >= -margin) & (positions <= margin + image_grid.shape)).all(1))
