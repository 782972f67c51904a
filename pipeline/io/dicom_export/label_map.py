"""The label map that a SEG or RTSTRUCT result encodes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.core.errors import PipelineError, format_names
from pipeline.core.geometry import Box, Grid
from pipeline.core.statistics import Array
from pipeline.core.volume import Volume, select_label_dtype
from pipeline.io.segmentations.structures import StructureMask


class SegmentLabelMap(Volume):
    """Gives each voxel the label whose segments are those that contain the voxel.

    Args:
        masks: The structures of the file. Those that are not segments are ignored.
        labels_by_segment: The labels that each segment unites, by name.
        grid: The grid of `masks`.

    Raises:
        PipelineError: If a segment has no mask.
    """

    def __init__(
        self,
        masks: Sequence[StructureMask],
        labels_by_segment: Mapping[str, Sequence[int]],
        grid: Grid,
    ) -> None:
        masks_by_name = {mask.structure.name: mask for mask in masks}
        if missing_names := [name for name in labels_by_segment if name not in masks_by_name]:
            raise PipelineError(
                f"the predicted structures {format_names(missing_names)} are missing"
            )
        masks_by_label = defaultdict(list)
        for name, labels in labels_by_segment.items():
            for label in labels:
                masks_by_label[label].append(masks_by_name[name])
        super().__init__(grid, 1, select_label_dtype(0, max(masks_by_label)), "label")
        # The label with the most segments is written last, so it takes precedence.
        self._masks_by_label = sorted(masks_by_label.items(), key=lambda item: len(item[1]))

    def read(self, box: Box) -> Array:
        voxels = np.zeros((1, *box.shape), self.dtype)
        for label, masks in self._masks_by_label:
            if not any(mask.is_all_zero(box) for mask in masks):
                voxels[np.all([mask.read(box) for mask in masks], axis=0)] = label
        return voxels
