"""The properties of a store's cases that planning depends on. No voxels are read."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.core.errors import PipelineError, format_case_errors, format_names, suggest_name
from pipeline.core.geometry import Grid
from pipeline.core.statistics import Statistics, merge_statistics
from pipeline.core.units import round_to_significant_digits
from pipeline.core.volume import Role
from pipeline.data.laterality import detect_laterality
from pipeline.io.pet_units import require_common_unit
from pipeline.io.store.store import Store
from pipeline.io.store.volume import StoredVolume

logger = logging.getLogger(__name__)

type _VolumesByGroup = Mapping[str, Mapping[str, StoredVolume]]
"""The stored volumes by group, and then by case."""


@dataclass(frozen=True)
class GroupFingerprint:
    """The stored volumes of one group, in the order of the fingerprint's cases."""

    name: str
    volumes: Sequence[StoredVolume]
    modality: str
    """The modality that dataset.json declares, or an empty string."""

    def __post_init__(self) -> None:
        if len(channel_counts := {volume.channels for volume in self.volumes}) > 1:
            raise PipelineError(
                f"{self.name} has {format_names(sorted(channel_counts))} channels in different "
                "cases; a network needs a fixed channel count. See `pipeline inspect`."
            )
        if self.role == "label" and channel_counts != {1}:
            raise PipelineError(f"label map {self.name} has {self.channel_count} channels, not 1")

    @property
    def role(self) -> Role:
        return self.volumes[0].role

    @property
    def channel_count(self) -> int:
        return self.volumes[0].channels

    @property
    def grids(self) -> list[Grid]:
        return [volume.grid for volume in self.volumes]

    @cached_property
    def statistics(self) -> Statistics:
        """The statistics over all cases and channels."""
        case_statistics = (volume.compute_statistics() for volume in self.volumes)
        return sum(merge_statistics(case_statistics), Statistics())

    @property
    def labels(self) -> list[int]:
        """The non-zero values of a label map."""
        assert self.statistics.histogram is not None
        return [int(label) for label in self.statistics.histogram.values if label]


@dataclass(frozen=True)
class DatasetFingerprint:
    """The input groups and the target group, on the cases that have all of them."""

    store: Store
    cases: Sequence[str]
    inputs: Sequence[GroupFingerprint]
    """`inputs[0]` is the reference, whose grid the other groups and the predictions use."""
    target: GroupFingerprint

    @property
    def is_segmentation(self) -> bool:
        return self.target.role == "label"

    @property
    def ignore_label(self) -> int | None:
        """The label that dataset.json names "ignore", if any."""
        label_names = self.store.description.label_names if self.is_segmentation else {}
        return next((int(label) for label, name in label_names.items() if name == "ignore"), None)

    @property
    def labels(self) -> list[int]:
        """The foreground labels that the network predicts."""
        return [label for label in self.target.labels if label != self.ignore_label]

    @cached_property
    def loss_mask_group(self) -> str | None:
        """The name of a loss mask, if an image target must be padded to the reference's grid."""
        needs_no_mask = self.is_segmentation or all(
            target.contains_voxels(reference, reference.box.get_corners())
            for reference, target in zip(self.inputs[0].grids, self.target.grids, strict=True)
        )
        return None if needs_no_mask else f"{self.target.name}_covered"

    def compute_min_label_width(self) -> float:
        """Return the minimum over labels of the 10th percentile of the width over cases, in mm.

        The width is the minimum of the mean run length along x, which detects vessels, walls and
        scattered lesions, and of the extent on each axis, which detects a sheet parallel to x.
        """
        widths = defaultdict(list)
        for volume in self.target.volumes:
            spacing, run_lengths = volume.grid.spacing, volume.read_mean_run_lengths()
            is_spatial_axis = np.array(volume.grid.shape) > 1
            for label, indices in volume.read_foreground_samples().items():
                extents = np.ptp(indices, axis=0) + 1.0
                extents[2] = min(extents[2], run_lengths.get(label, 1))
                widths[label].append((extents * spacing)[is_spatial_axis].min(initial=np.inf))
        return float(min(np.percentile(widths[label], 10, method="lower") for label in self.labels))

    def find_cases_with_outside_labels(self) -> list[str]:
        """Return the cases that have labels outside the reference.

        The test uses sampled voxels, because a bounding box is too large on an oblique grid.
        """
        case_records = zip(self.cases, self.inputs[0].grids, self.target.volumes, strict=True)
        return [
            case
            for case, grid, label_map in case_records
            if not grid.has_same_voxels(label_map.grid)
            and not all(
                grid.contains_voxels(label_map.grid, indices)
                for indices in label_map.read_foreground_samples().values()
            )
        ]

    def detect_laterality(self) -> str | None:
        """Return why flipping could swap left and right labels, or None if all are symmetric."""
        groups = [group for group in (self.target, *self.inputs) if group.role == "label"]
        names = self.store.get_label_names(self.target.name).values()
        label_names = names if self.is_segmentation else ()
        return detect_laterality({group.name: group.volumes for group in groups}, label_names)


def compute_dataset_fingerprint(
    store: Store, input_names: Sequence[str], target_name: str | None
) -> DatasetFingerprint:
    """Select the groups and cases to train on.

    Args:
        store: The prepared store.
        input_names: The input groups. If empty, the images other than the target are used.
        target_name: The target group. If None, the only label map is used, or else the
            structures that were drawn on the input with the smallest voxels.

    Raises:
        PipelineError: If a case is unreadable, or the groups are ambiguous or cannot be trained on.
    """
    volumes, modalities = _open_volumes(store), store.description.modalities
    for option, name in [*(("--input", name) for name in input_names), ("--target", target_name)]:
        if name is not None and name not in volumes:
            raise PipelineError(f"{option} {name}: no such group. {suggest_name(name, volumes)}")
    target_name = (
        target_name
        or _find_contours(store, volumes, input_names)
        or _infer_target(volumes, input_names)
    )
    if target_name in input_names:
        raise PipelineError(f"{target_name} is passed to both --input and --target")
    groups = [*(dict.fromkeys(input_names) or _infer_inputs(volumes, target_name)), target_name]
    cases = [case for case in store.cases if all(case in volumes[name] for name in groups)]
    if not cases:
        raise PipelineError(f"no case has all of {format_names(groups)}")
    for name in groups:
        require_common_unit(name, store.get_image_metadata(cases, name))
    *inputs, target = (
        GroupFingerprint(name, [volumes[name][case] for case in cases], modalities.get(name, ""))
        for name in groups
    )
    reference = min(inputs, key=lambda group: _rank_reference(group, target))
    inputs.sort(key=lambda group: group is not reference)
    fingerprint = DatasetFingerprint(store, cases, inputs, target)
    if fingerprint.is_segmentation and not fingerprint.labels:
        raise PipelineError(f"the target {target_name} has no foreground label in any case")
    if fingerprint.is_segmentation and (min_label := fingerprint.labels[0]) < 0:
        raise PipelineError(f"{target_name} has the label {min_label}; expected labels >= 0")
    return fingerprint


def _open_volumes(store: Store) -> _VolumesByGroup:
    volumes: dict[str, dict[str, StoredVolume]] = defaultdict(dict)
    errors_by_case = {}
    store.prefetch_metadata(store.cases)
    for case in store.cases:
        try:
            for group in store.list_groups(case):
                volumes[group][case] = store.get_volume(case, group)
        except PipelineError as error:
            errors_by_case[case] = str(error)
    if errors_by_case:
        summary = "cannot be read. Fix the scans, or move them out of the dataset"
        raise PipelineError(format_case_errors(errors_by_case, summary))
    return dict(sorted(volumes.items()))


def _list_groups(volumes: _VolumesByGroup, role: Role) -> list[str]:
    return [name for name in volumes if next(iter(volumes[name].values())).role == role]


def _find_contours(
    store: Store, volumes: _VolumesByGroup, input_names: Sequence[str]
) -> str | None:
    """If several images have structures, return those of the input with the smallest voxels."""
    label_maps = [name for name in _list_groups(volumes, "label") if name not in input_names]
    images = input_names or _list_groups(volumes, "image")
    if len(label_maps) < 2 or not images or not store.structure_tables.keys() >= {*label_maps}:
        return None
    image = min(
        images,
        key=lambda name: np.median(
            [volume.grid.spacing.prod() for volume in volumes[name].values()]
        ),
    )
    candidates = [
        name
        for name in label_maps
        if all(
            case in volumes[image] and volumes[image][case].grid.is_equivalent(volume.grid)
            for case, volume in volumes[name].items()
        )
    ]
    if len(candidates) != 1:
        return None
    other_names = format_names(name for name in label_maps if name not in candidates)
    logger.warning(
        "Note: the target is %s, which was drawn on %s. To predict %s, pass --target.",
        candidates[0],
        image,
        other_names,
    )
    return candidates[0]


def _infer_target(volumes: _VolumesByGroup, input_names: Sequence[str]) -> str:
    label_maps = [name for name in _list_groups(volumes, "label") if name not in input_names]
    candidates = label_maps or [name for name in volumes if name not in input_names]
    if len(candidates) == 1 and (label_maps or input_names):
        return candidates[0]
    description = f"these label maps: {format_names(label_maps)}" if label_maps else "no label map"
    raise PipelineError(
        f"the store has {description}. Specify with --target which group to predict: a label "
        f"map, or an image to synthesize. The groups are {format_names(volumes, 24)}."
    )


def _infer_inputs(volumes: _VolumesByGroup, target_name: str) -> list[str]:
    """Return the image groups that have the most cases in common with `target_name`."""
    image_groups = [name for name in _list_groups(volumes, "image") if name != target_name]
    if not image_groups:
        raise PipelineError(f"the store has no image to predict {target_name} from")
    case_counts = {name: len(volumes[name].keys() & volumes[target_name]) for name in image_groups}
    return [name for name in image_groups if case_counts[name] == max(case_counts.values())]


def _rank_reference(group: GroupFingerprint, target: GroupFingerprint) -> tuple[bool, bool, float]:
    """Return a sort key that prefers an image, then the target's grid, then the smallest voxel."""
    match_count = sum(map(Grid.has_same_voxels, group.grids, target.grids))
    voxel_volume = float(np.median([grid.spacing.prod() for grid in group.grids]))
    has_other_grid = 2 * match_count <= len(group.volumes)
    return group.role != "image", has_other_grid, round_to_significant_digits(voxel_volume, 2)
