"""Structures in ordinary scan files: 3D Slicer segmentations, and masks of one structure."""

__lazy_modules__ = ["scipy.ndimage"]

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.ndimage import find_objects

from pipeline.core.errors import PipelineError, format_names
from pipeline.core.geometry import Grid
from pipeline.core.statistics import Array
from pipeline.core.volume import SourceMetadata, Volume
from pipeline.io.segmentations.masks import PackedMask, TileFile, place_mask
from pipeline.io.segmentations.structures import SegmentationHeader, Structure

_MAX_LABEL_VALUE = 1 << 20  # `find_objects` allocates one entry for each value up to the maximum.


def parse_slicer_header(metadata: SourceMetadata) -> SegmentationHeader:
    """Return the segments in the metadata of a NRRD file."""
    structures = [
        Structure(
            segment["name"].strip() or f"Segment {index + 1}",
            segment["label_value"],
            tuple(segment["color"]) if "color" in segment else None,
            segment["layer"],
        )
        for index, segment in enumerate(metadata.segments or ())
    ]
    return SegmentationHeader("slicer", tuple(structures), metadata)


def split_layers(
    volume: Volume,
    header: SegmentationHeader,
    structures: Sequence[Structure],
    grid: Grid,
    tile_file: TileFile,
) -> list[PackedMask]:
    """Split a Slicer segmentation in one pass, and return the masks of `structures` on `grid`.

    Raises:
        PipelineError: If the segments do not match the voxels, or have foreground outside `grid`.
    """
    masks = {item: PackedMask(item, volume.grid, tile_file) for item in structures}
    if volume.grid.box.voxel_count > 1:  # Slicer saves an empty segmentation as one voxel.
        layers: list[dict[int | None, PackedMask | None]] = [{} for _ in range(volume.channels)]
        for item in header.structures:
            if item.layer >= len(layers) or item.value in layers[item.layer]:
                raise PipelineError(
                    f"'{item.name}' has LabelValue {item.value} in Layer {item.layer}; expected "
                    f"a value of its own in a layer below {len(layers)}"
                )
            layers[item.layer][item.value] = masks.get(item)
        for box in volume.iter_blocks():
            for masks_by_value, block in zip(layers, volume.read(box), strict=True):
                add_label_block(masks_by_value, box.start, block)
    return [place_mask(mask, grid) for mask in masks.values()]


def binarize_mask(
    volume: Volume, structure: Structure, grid: Grid, tile_file: TileFile
) -> PackedMask:
    """Return the non-zero voxels of a mask file on `grid`.

    Raises:
        PipelineError: If `volume` has several channels or several non-zero values.
    """
    if volume.channels > 1:
        raise PipelineError(f"the mask of one structure has {volume.channels} channels; expected 1")
    mask, values = PackedMask(structure, volume.grid, tile_file), set[float]()
    for box in volume.iter_blocks():
        block = volume.read(box)[0]
        if len(foreground := block[is_foreground := block != 0]):
            values |= {foreground.min().item(), foreground.max().item()}
            mask.add_block(box.start, is_foreground)
        if len(values) > 1:
            raise PipelineError(
                f"the mask of one structure has the values {format_names(sorted(values))}; "
                "expected 0 and one other value"
            )
    return place_mask(mask, grid)


def add_label_block(
    masks_by_value: Mapping[int | None, PackedMask | None],
    start: Sequence[int],
    block: Array,
    background_value: int | None = 0,
) -> None:
    """Add each label of a z, y, x block to its mask. A declared label without one is skipped."""
    if not (is_foreground := block != background_value).any():
        return
    foreground = block[is_foreground]
    is_valid = (foreground >= 0) & (foreground < _MAX_LABEL_VALUE) & (foreground % 1 == 0)
    unknown_values = np.unique(foreground[~is_valid]).tolist()
    if not unknown_values:
        # `find_objects` ignores the label 0, which is a segment if another value is the background.
        for value, slices in enumerate(find_objects((block.astype(np.int32) + 1) * is_foreground)):
            if slices and value not in masks_by_value:
                unknown_values.append(value)
            elif slices and (mask := masks_by_value[value]):
                crop_start = [index + axis.start for index, axis in zip(start, slices, strict=True)]
                mask.add_block(crop_start, block[slices] == value)
    if unknown_values:
        raise PipelineError(
            f"the voxels have values that no segment declares: {format_names(unknown_values)}; "
            f"expected only {format_names(masks_by_value)}"
        )
