"""Combining the masks of one case into a label map that preserves their overlaps."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.core.errors import PipelineError
from pipeline.core.geometry import Grid, compute_block_shape
from pipeline.core.volume import SourceMetadata, Volume, compute_label_values
from pipeline.io.formats.base import ScratchVolume
from pipeline.io.segmentations.registry import open_structure_masks, read_segmentation_header
from pipeline.io.segmentations.rules import StructureRules
from pipeline.io.segmentations.structures import Structure, StructureMask
from pipeline.io.sources import StructureSource

_MAX_COMBINATION_COUNT = 1 << 15
_MAX_BLOCK_VOXELS = 1 << 21


class SourceStructure(NamedTuple):
    """A structure that one file of a case declares."""

    path: Path
    structure: Structure
    name: str
    """The name in the file or, for a mask, the name that discovery derived from its path."""


class CombinedStructures(NamedTuple):
    """A label map with one value for each set of structures that contain the same voxel."""

    label_map: Volume
    keys_by_label: dict[int, frozenset[str]]
    """The normalized structure names of each non-zero value that occurs in `label_map`."""
    drawn_keys: set[str]
    """The structures that have voxels or a mask file. An empty mask file states that a structure
    is absent. An empty ROI or segment does not, since templates create them before any drawing."""
    warnings: list[str]


def list_source_structures(source: StructureSource) -> list[SourceStructure]:
    """Return the structures in the files of `source`, without reading any voxels."""
    entries = []
    for path, mask_name in itertools.zip_longest(source.files, source.mask_names):
        structures = read_segmentation_header(path).structures
        mask_name = mask_name if len(structures) == 1 else None
        entries += [SourceStructure(path, item, mask_name or item.name) for item in structures]
    return entries


@contextmanager
def combine_structures(
    structures: Sequence[SourceStructure],
    rules: StructureRules,
    grid: Grid,
    scratch_directory: Path,
    image_metadata: SourceMetadata | None = None,
) -> Iterator[CombinedStructures]:
    """Draw the structures that `rules` select on `grid`. Only one file is open at a time.

    The values of the label map are specific to this call. A `StructureTable` has the final ones.
    The last three arguments are those of `open_structure_masks`.

    Raises:
        PipelineError: If a file is invalid, or its structures are not on `grid`.
    """
    selected_by_path: dict[Path, dict[Structure, list[str]]] = {}
    for path, structure, name in structures:
        if keys := rules.select_keys(name):
            selected_by_path.setdefault(path, {})[structure] = keys
    warnings, drawn_keys = [], set[str]()
    with closing(ScratchVolume(grid, 1, np.int16, "label", scratch_directory)) as label_map:
        combiner = _MaskCombiner(label_map)
        for path, keys_by_structure in selected_by_path.items():
            with open_structure_masks(
                path, grid, scratch_directory, keys_by_structure, image_metadata
            ) as masks:
                for mask in masks:
                    combiner.add_mask(mask, keys := keys_by_structure[mask.structure])
                    is_mask_file = mask.structure.value is None
                    if mask.bounding_box.voxel_count or is_mask_file:
                        drawn_keys.update(keys)
                    # Datasets have an empty mask file for each structure outside the scan.
                    if mask.bounding_box.voxel_count or not is_mask_file:
                        warnings += mask.warnings
        key_sets, labels = list(combiner.labels_by_keys), compute_label_values(label_map)
        keys_by_label = {label: key_sets[label] for label in labels if label}
        yield CombinedStructures(label_map, keys_by_label, drawn_keys, warnings)


class _MaskCombiner:
    """Adds masks to a label map, and allocates a value for each new set of structures."""

    def __init__(self, label_map: ScratchVolume) -> None:
        self._label_map = label_map
        self.labels_by_keys = {frozenset[str](): 0}

    def add_mask(self, mask: StructureMask, keys: Iterable[str]) -> None:
        if not (bounding_box := mask.bounding_box).voxel_count:
            return
        block_shape = compute_block_shape(bounding_box.shape, (1, 1, 1), _MAX_BLOCK_VOXELS)
        for box in bounding_box.iter_tiles(block_shape):
            if not (is_inside := mask.read(box) != 0).any():
                continue
            labels, key_sets = self._label_map.read(box), list(self.labels_by_keys)
            covered_labels, lookup_table = labels[is_inside], np.zeros(len(key_sets), np.int16)
            for label in np.flatnonzero(np.bincount(covered_labels)):
                lookup_table[label] = self._allocate_label(key_sets[label].union(keys))
            labels[is_inside] = lookup_table[covered_labels]
            self._label_map.write_block(box, labels)

    def _allocate_label(self, keys: frozenset[str]) -> int:
        label = self.labels_by_keys.setdefault(keys, len(self.labels_by_keys))
        if label >= _MAX_COMBINATION_COUNT:
            raise PipelineError(
                f"the structures overlap in over {_MAX_COMBINATION_COUNT:,} combinations. Select "
                "fewer with --structures."
            )
        return label
