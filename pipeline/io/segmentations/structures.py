"""The data model of a segmentation file: its header, its structures and their masks."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np

from pipeline.core.geometry import Box, Grid
from pipeline.core.volume import SourceMetadata, Volume

type Color = tuple[int, int, int]
"""The red, green and blue components in sRGB, from 0 to 255."""
type SegmentationFormat = Literal["rtstruct", "dicom-seg", "slicer", "mask"]


@dataclass(frozen=True)
class Structure:
    """One named structure of a segmentation file. Two structures can have the same name."""

    name: str
    value: int | None = None
    """The ROINumber, SegmentNumber or LabelValue. It is unique within one `layer` of a file."""
    color: Color | None = None
    layer: int = 0
    """The channel of a 3D Slicer segmentation that contains `value`."""


@dataclass(frozen=True)
class SegmentationHeader:
    """The structures that a file declares, and the images that it refers to."""

    format: SegmentationFormat
    structures: tuple[Structure, ...]
    """The structures in file order, including those that have no voxels."""
    metadata: SourceMetadata = field(default_factory=SourceMetadata)
    """The file's own patient hash, modality and UIDs, including its FrameOfReferenceUID."""
    referenced_series_uids: frozenset[str] = frozenset()
    referenced_instance_uids: frozenset[str] = frozenset()
    """The SOPInstanceUIDs of the referenced images. Either set is empty if a file omits it."""

    @classmethod
    def from_references(
        cls,
        format: SegmentationFormat,
        structures: Iterable[Structure],
        metadata: SourceMetadata,
        series: Iterable[Any],
        images: Iterable[Any],
    ) -> Self:
        """Create the header of a DICOM file from the sequence items that refer to its images."""
        return cls(
            format,
            tuple(structures),
            metadata,
            frozenset(str(uid) for item in series if (uid := item.get("SeriesInstanceUID"))),
            frozenset(str(uid) for item in images if (uid := item.get("ReferencedSOPInstanceUID"))),
        )


class StructureMask(Volume):
    """One structure on the grid of an image, as one uint8 channel of 0 and 1.

    Attributes:
        structure: The name, value and color.
        bounding_box: A box outside which every voxel is 0. It need not be the smallest such box.
        warnings: One sentence for each part of the structure that the mask does not reproduce.
    """

    def __init__(self, structure: Structure, grid: Grid, bounding_box: Box) -> None:
        super().__init__(grid, 1, np.uint8, "label")
        self.structure = structure
        self.bounding_box = bounding_box
        self.warnings: list[str] = []

    def is_all_zero(self, box: Box) -> bool:
        return not (box & self.bounding_box).voxel_count
