"""The schema of `Trainer.Dataset`: its cases, groups, patches and augmentations."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, PlainValidator

from pipeline.config.fields import (
    ArgumentValue,
    ComponentConfigs,
    ConfigSection,
    FileName,
    NonEmptyStrings,
    NonNegativeInt,
    Number,
    PositiveInt,
    String,
    UnitInterval,
    create_validator,
    to_list,
    to_source_text,
)
from pipeline.core.units import parse_bytes
from pipeline.io.selection import CaseSelector

_ROOT_PATTERN = re.compile(r"(.*?)(?::([ai]))?(?::([A-Za-z][\w.]*))?", re.DOTALL)
_OVERLAP_PATTERN = re.compile(r"\s*(\d+\s*|(\d+\.?\d*|\.\d+)\s*%)")
_Selectors = list[CaseSelector] | None


def compute_overlap_voxels(overlap: Any, extent: int) -> int:
    """Convert `overlap` (a count, a fraction or a percentage) to voxels of an axis of `extent`."""
    number = overlap
    if isinstance(overlap, str) and _OVERLAP_PATTERN.fullmatch(overlap):
        number = float(overlap[:-1]) / 100 if overlap.endswith("%") else int(overlap)
    if type(number) is int and number >= 0:
        return number
    if isinstance(number, float) and 0 <= number < 1:
        return int(number * extent + 1e-9)
    raise ValueError(f"overlap {overlap}: expected a voxel count, a fraction below 1, or 0% to 99%")


def parse_memory_budget(value: Any) -> int | None:
    """Return the budget in bytes, or None if `value` is None or "auto"."""
    return None if value is None or str(value).strip().lower() == "auto" else parse_bytes(value)


def _parse_selectors(value: Any) -> _Selectors:
    if value is None:
        return None
    selectors = [entry if type(entry) is int else to_source_text(entry) for entry in to_list(value)]
    if not all(type(selector) in (int, str) for selector in selectors):
        raise ValueError("expected case names, files of names, indices or start:end ranges")
    return selectors


def _parse_validation(value: Any) -> float | _Selectors:
    if isinstance(value, str) and re.fullmatch(r"0\.\d+", value):
        value = float(value)
    if isinstance(value, float) and 0 <= value < 1:
        return float(value) or None
    if isinstance(value, int | float):
        raise ValueError(
            "a number must be a fraction between 0 and 1. Write null for no validation, "
            "or a list for indices and names"
        )
    return _parse_selectors(value)


def _expand_to_zyx(value: Any, default_z: int = 1) -> Any:
    """Prepend `default_z` to a list of y and x. Any value other than a list is returned as is."""
    if isinstance(value, list | tuple) and len(value) not in (2, 3):
        raise ValueError(f"expected three values (z, y, x), or two for a 2D patch, not {value}")
    return [default_z, *value][-3:] if isinstance(value, list | tuple) else value


def _check_overlap(overlap: Any) -> None:
    for axis_overlap in to_list(_expand_to_zyx(overlap)):
        if axis_overlap is not None:
            compute_overlap_voxels(axis_overlap, 1)


class TileConfig(ConfigSection):
    """The keys that the dataset's `Patch` and a network's `Patch` have in common."""

    patch_size: Annotated[list[NonNegativeInt], BeforeValidator(_expand_to_zyx)] = [0, 0, 0]
    """The size along z, y and x. A 0 selects the full extent of an axis. An axis of size 1 is
    dropped, so `[1, H, W]` is a 2D patch."""
    overlap: Annotated[ArgumentValue, create_validator(_check_overlap)] = None
    """The overlap of grid tiles, as a voxel count, a fraction or a percentage such as `20%`, for
    all axes or for each. With null, the remainder is distributed evenly between the tiles."""
    pad_value: Number | None = None
    """The value that pads an image. With null, the image's minimum is used. Label maps are always
    padded with 0."""
    extend_slice: NonNegativeInt = 0
    """The number of neighboring slices that are added as input channels, for 2.5D networks.
    Targets remain a single slice."""

    @property
    def overlaps(self) -> list[Any]:
        """The overlap along z, y and x, in the units that the config uses."""
        overlaps = _expand_to_zyx(self.overlap, default_z=0)
        return overlaps if isinstance(overlaps, list) else [overlaps] * 3

    def find_conflicts(self) -> Iterator[str]:
        if self.extend_slice and self.patch_size[0] != 1:
            yield f"extend_slice requires a patch of one slice, not patch_size={self.patch_size}"
        for overlap, extent in zip(self.overlaps, self.patch_size, strict=True):
            if overlap is not None and compute_overlap_voxels(overlap, extent) >= extent > 1:
                yield f"overlap {overlap} is not less than the patch size {extent}"


class PatchConfig(TileConfig):
    sampling: Literal["grid", "random"] = "grid"
    """`grid` visits every tile once per epoch. `random` samples `steps_per_epoch` batches of
    patches at random positions."""
    foreground: UnitInterval | None = None
    """The fraction of random patches that are positioned on a labeled voxel. With null, it is one
    third if there is a label map."""

    def find_conflicts(self) -> Iterator[str]:
        yield from super().find_conflicts()
        if self.foreground is not None and self.sampling == "grid":
            yield f"foreground ({self.foreground}) requires `sampling: random`"


class DestinationGroupConfig(ConfigSection):
    is_input: bool = True
    """If true, the group is a network input. Inputs are passed in the order of the config, and all
    other groups are targets."""
    transforms: ComponentConfigs = []
    """The transform chain, which is applied to the full case in order. Write it as a list to repeat
    a transform."""
    patch_transforms: ComponentConfigs = []
    """These transforms are applied to each patch after augmentation, and use the statistics of that
    patch."""


class SourceGroupConfig(ConfigSection):
    groups_dest: Annotated[dict[FileName, DestinationGroupConfig], Field(min_length=1)]
    """Each entry defines one named tensor that is computed from this group."""


SourceGroupConfigs = dict[FileName, SourceGroupConfig]


class AugmentationListConfig(ConfigSection):
    data_augmentations: Annotated[ComponentConfigs, Field(min_length=1)]
    """The augmentations are applied in this order, except that the built-in spatial ones are
    composed into one resampling step, which runs first."""
    nb: PositiveInt = 1
    """With grid sampling, this list adds this many augmented passes to the unaugmented pass."""


class DatasetRoot(NamedTuple):
    """A parsed entry of `dataset_filenames`."""

    path: str
    flag: str | None
    format: str | None

    @staticmethod
    def from_string(text: str) -> "DatasetRoot":
        match = _ROOT_PATTERN.fullmatch(text)
        assert match, "the path group of the pattern matches any string"
        return DatasetRoot(*match.groups())

    def __str__(self) -> str:
        return ":".join(filter(None, self))


class DatasetConfig(ConfigSection):
    dataset_filenames: NonEmptyStrings = ["./Dataset"]
    """Each entry is a store, on disk or on `s3://`, or a directory of scans. It is written as
    `path`, `path:format` or `path:flag:format`."""
    groups_src: SourceGroupConfigs
    """Each key names a stored group to read."""
    allow_target_in_inputs: bool = False
    """If true, the transforms of an input may read the target group. Every score is then flagged
    accordingly."""
    align_orientations: bool = True
    """If true, cases are reoriented to the most frequent orientation. If false, each case is used
    in its stored orientation."""
    Patch: PatchConfig = PatchConfig()
    """This section defines how patches are extracted. Without it, each case is one patch."""
    subset: Annotated[_Selectors, PlainValidator(_parse_selectors)] = None
    """Only these cases are used. A selector is a name, a file of names, an index or a `start:end`
    range, and the prefix `~` excludes its cases."""
    validation: Annotated[float | _Selectors, PlainValidator(_parse_validation)] = 0.2
    """The validation set is this fraction of the patients, or the cases selected as in `subset`.
    With null, which is the default for `kfold`, no cases are held out."""
    split_indexfile: String | None = None
    """The splits in this file replace the random splits. It is the `split_indices.json` of an
    earlier run, or nnU-Net's `splits_final.json`."""
    exclude_leaking_cases: bool = False
    """If true, a training case of `split_indexfile` is excluded from each split whose validation
    cases have its patient or its voxel values. If false, such a split is an error."""
    augmentations: Annotated[
        dict[FileName, AugmentationListConfig], BeforeValidator(lambda value: value or {})
    ] = {}
    """Each entry is a named list of augmentations. With random sampling, all lists are applied to
    every sample."""
    inline_augmentations: bool = True
    """If true, augmentation parameters are resampled in every epoch. If false, each sample has the
    same parameters in every epoch."""
    validation_augmentations: bool = False
    """If true, validation includes the augmented passes of each list, with fixed parameters."""
    shuffle: bool = True
    """If false, cases and their tiles are visited in order."""
    shuffle_window: PositiveInt | None = None
    """Patches are shuffled within windows of this many cases, so that a buffered case is loaded
    once per epoch."""
    batch_size: PositiveInt = 1
    """Each step uses this many patches."""
    num_workers: NonNegativeInt | None = None
    """The loader uses this many threads, and 0 loads in the training thread. With null, it uses two
    per core (one if every case is cached), up to 8 and within the memory limit."""
    prefetch_factor: PositiveInt | None = None
    """Each worker loads this many batches in advance. With null, it loads 2."""
    persistent_workers: bool | None = None
    """With null or true, workers prefetch across epoch boundaries. With false, they stop at the end
    of each epoch."""
    pin_memory: bool | None = None
    """If true, batches are allocated in page-locked memory, so that copies to the GPU overlap with
    computation. With null, this is enabled for training on a CUDA GPU."""
    device_augmentation: bool = True
    """If true, training on a CUDA GPU runs the built-in augmentations there. If false, all
    augmentation runs on the CPU, and no case is cached in GPU memory."""
    device_cache: bool = True
    """If true, the cases that fit beside the network are cached in GPU memory. It has no effect
    with `device_augmentation: false`, or with `use_cache: false` and no `memory_budget`."""
    use_cache: bool | None = None
    """If true, every case is cached in memory, and exceeding the memory limit is an error. If
    false, no case is cached. With null, cases are cached up to the memory limit."""
    memory_budget: Annotated[Any, create_validator(parse_memory_budget)] = None
    """The memory limit of each rank is a size, such as `24` (GiB), `512MB` or `32GiB`, or `auto`.
    If set, it overrides `use_cache`."""

    def find_conflicts(self) -> Iterator[str]:
        if self.shuffle_window and not self.shuffle:
            yield f"shuffle_window ({self.shuffle_window}) requires `shuffle: true`"
        if self.exclude_leaking_cases and not self.split_indexfile:
            yield "exclude_leaking_cases requires split_indexfile"
        uses_grid = self.Patch.sampling == "grid" or self.validation_augmentations
        if not uses_grid and any(entry.nb > 1 for entry in self.augmentations.values()):
            yield "augmentations: `nb` counts passes over a grid; use `sampling: grid`"
        destinations = [group.groups_dest for group in self.groups_src.values()]
        group_names = [name for groups in destinations for name in groups]
        if duplicates := {name for name in group_names if group_names.count(name) > 1}:
            yield f"groups_dest names {', '.join(sorted(duplicates))} more than once"
        if not any(group.is_input for groups in destinations for group in groups.values()):
            yield f"no group has `is_input: true` in groups_dest {group_names}"
