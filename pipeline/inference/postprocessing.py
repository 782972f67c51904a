"""Connected-component filters for a predicted label map, in bounded memory."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from pipeline.core.components import ConnectedComponents
from pipeline.core.statistics import Array
from pipeline.core.volume import Volume
from pipeline.io.formats.base import ScratchVolume
from pipeline.models.model_file import ComponentFilter
from pipeline.transforms.views import PointwiseView

_VOLUME_TOLERANCE = 1e-5  # Headers round the spacing.


class ComponentTable(NamedTuple):
    """The components of a label map without their voxels, which suffice to evaluate a filter.

    Each array has one entry for each component of a single label. Entry 0 is the background.
    """

    labels: Array
    voxel_counts: Array
    parents: Mapping[tuple[int, ...], Array]
    """For each union of several labels, the union's component that contains each entry, or 0."""
    voxel_mm3: float

    @classmethod
    def from_components(
        cls, components: ConnectedComponents, label_map: Volume, unions: Iterable[Sequence[int]]
    ) -> Self:
        """Relate the `components` of `label_map` to those of each union of labels."""
        parents = {}
        for labels in {tuple(labels) for labels in unions if len(labels) > 1}:
            mask = PointwiseView(label_map, partial(np.isin, test_elements=labels), np.bool_)
            intersections = components.count_shared_voxels(ConnectedComponents(mask))
            parents[labels] = np.zeros_like(components.labels)
            parents[labels][intersections.row] = intersections.col
        voxel_mm3 = abs(float(np.linalg.det(label_map.grid.affine)))
        return cls(components.labels, components.voxel_counts, parents, voxel_mm3)

    def find_removed_entries(self, component_filter: ComponentFilter) -> Array:
        """Return whether `component_filter` removes each entry."""
        labels, min_size = tuple(component_filter.labels), component_filter.min_size
        if len(labels) > 1:
            parents = self.parents[labels]
        else:
            parents = np.where(self.labels == labels[0], np.arange(len(self.labels)), 0)
        sizes = np.bincount(parents, self.voxel_counts * (parents != 0))
        if min_size is not None:
            is_removed = sizes[parents] * self.voxel_mm3 < min_size * (1 - _VOLUME_TOLERANCE)
        elif component_filter.keeps_ties:
            is_removed = sizes[parents] < sizes.max()
        else:
            is_removed = parents != sizes.argmax()
        return np.asarray(is_removed & (parents != 0))


def filter_components(label_map: ScratchVolume, filters: Sequence[ComponentFilter]) -> None:
    """Set each component that any of `filters` removes to 0, in place.

    The filters of one stage are evaluated on the same labels, so their order has no effect.
    """
    for stage in sorted({entry.stage for entry in filters}):
        _apply_filters(label_map, [entry for entry in filters if entry.stage == stage])


def _apply_filters(label_map: ScratchVolume, filters: Sequence[ComponentFilter]) -> None:
    components = ConnectedComponents(label_map)
    table = ComponentTable.from_components(components, label_map, (f.labels for f in filters))
    is_retained = ~np.any(list(map(table.find_removed_entries, filters)), axis=0)
    for index, slab in enumerate(components.slabs):
        if not is_retained[components.list_slab_components(index)].all():
            mask = is_retained[components.read_slab(index)]
            label_map.write_block(slab, label_map.read(slab) * mask)
