"""The index of the cases that a config selects, and of the stores that contain them."""

import itertools
import logging
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pipeline.config.dataset_schema import DatasetConfig, DatasetRoot, SourceGroupConfigs
from pipeline.core.errors import PipelineError, add_error_context, format_case_errors, format_names
from pipeline.core.geometry import Grid, Shape, compute_orientation
from pipeline.core.volume import SourceMetadata, Volume
from pipeline.data.alignment import find_slice_axis, select_orientation, select_orientations
from pipeline.io.case_source import get_modality
from pipeline.io.discovery.layouts import discover_dataset
from pipeline.io.discovery.naming import (
    are_modalities_compatible,
    infer_modality,
    match_label_values,
)
from pipeline.io.formats.registry import get_scan_extension
from pipeline.io.paths import S3Path, parse_store_path
from pipeline.io.pet_units import require_common_unit
from pipeline.io.segmentations.label_table import StructureTable
from pipeline.io.selection import select_cases
from pipeline.io.store.conversion import convert_dataset, get_default_store_path
from pipeline.io.store.store import Store, is_store
from pipeline.io.store.volume import StoredVolume
from pipeline.transforms.views import reorient_volume

logger = logging.getLogger(__name__)

_STORE_FORMATS = ("zarr", "omezarr", "ome.zarr")


@dataclass(frozen=True)
class CaseIndex:
    """Maps case names to their stores, and source groups to their training orientations."""

    stores_by_case: Mapping[str, Sequence[Store]]
    """The cases are in sorted order. The groups of one case may be in several stores."""
    aligns_orientations: bool = False
    slice_axis: int | None = None
    """The axis along which the config's patch is a slice, if there is one."""
    _orientations: dict[str, list[str]] = field(default_factory=dict, compare=False)

    @staticmethod
    def from_config(config: DatasetConfig) -> "CaseIndex":
        """Open the roots in `config.dataset_filenames`, and select the cases in `config.subset`.

        A root that is a directory of scans is first converted to a store.

        Raises:
            PipelineError: If no case is selected, a selected case cannot be converted, or the
                metadata of two roots conflict.
        """
        store_cases: dict[Store, set[str]] = {}
        cases: set[str] = set()
        errors: dict[str, str] = {}
        with add_error_context("Trainer.Dataset.dataset_filenames"):
            for root in map(DatasetRoot.from_string, config.dataset_filenames):
                store, root_errors = _open_root(root, tuple(config.Patch.patch_size))
                errors |= root_errors
                is_intersection = root.flag == "i" and bool(store_cases)
                store_cases[store] = root_cases = set(store.cases)
                cases = cases & root_cases if is_intersection else cases | root_cases
            if not cases:
                raise PipelineError(f"no case is common to the roots {config.dataset_filenames}")
        with add_error_context("Trainer.Dataset.subset"):
            subset = config.subset
            names = sorted(cases) if subset is None else select_cases(list(cases), subset)
            if not names or subset == []:
                raise PipelineError(f"{subset!r} selects no cases")
        if errors := {case: errors[case] for case in names if case in errors}:
            summary = "could not be prepared; fix the files, or exclude them with `subset`"
            raise PipelineError(format_case_errors(errors, summary))
        for store, root_cases in store_cases.items():
            store.prefetch_metadata(root_cases.intersection(names), config.groups_src)
        stores = {name: [key for key in store_cases if name in store_cases[key]] for name in names}
        with add_error_context("Trainer.Dataset.dataset_filenames"):
            _check_roots_match(stores, config.groups_src)
        logger.debug("Selected %d/%d cases from %d roots", len(names), len(cases), len(store_cases))
        return CaseIndex(stores, config.align_orientations, find_slice_axis(config.Patch))

    @property
    def case_names(self) -> list[str]:
        return list(self.stores_by_case)

    @property
    def stores(self) -> list[Store]:
        return list(dict.fromkeys(itertools.chain(*self.stores_by_case.values())))

    @property
    def label_names(self) -> dict[str, str]:
        return {label: name for store in self.stores for label, name in store.label_names.items()}

    @property
    def structure_tables(self) -> dict[str, StructureTable]:
        """The named structures by source group. All stores of a run's group have the same."""
        return dict(ChainMap(*(store.structure_tables for store in self.stores)))

    def list_groups(self, case: str) -> set[str]:
        """Return the source groups of `case` in all its stores."""
        return {group for store in self.stores_by_case[case] for group in store.list_groups(case)}

    def find_store(self, case: str, group: str) -> Store:
        """Return the first store that has `group` of `case`, or else the case's first store.

        Raises:
            PipelineError: If two stores have different volumes for `case` and `group`.
        """
        if len(stores := self.stores_by_case[case]) == 1:
            return stores[0]
        group_stores = [store for store in stores if group in store.list_groups(case)]
        if len({store.get_volume(case, group).identity for store in group_stores}) > 1:
            raise PipelineError(
                f"{format_names(store.path for store in group_stores)} each have a different "
                f"{group} for {case}. Rename one root's cases, or exclude the case with `subset`."
            )
        return (group_stores or stores)[0]

    def open_volume(self, case: str, group: str) -> StoredVolume:
        """Return `group` of `case` as it is stored."""
        return self.find_store(case, group).get_volume(case, group)

    def open_volumes(self, group: str, skip_missing: bool = False) -> dict[str, StoredVolume]:
        """Return `group` by case name. With `skip_missing`, cases that lack it are omitted."""
        volumes = {}
        for case in self.case_names:
            with add_error_context(f"case {case}"):
                if not skip_missing or group in self.list_groups(case):
                    volumes[case] = self.open_volume(case, group)
        return volumes

    def get_modalities(self, cases: Iterable[str], group: str) -> list[str]:
        """Return the distinct modalities that `group` declares in `cases`."""
        modalities = (get_modality(self.find_store(case, group), case, group) for case in cases)
        return sorted(set(filter(None, modalities)))

    def require_unit(self, group: str) -> str | None:
        """Return the unit of a PET group, or raise `PipelineError` if its cases differ in it."""
        metadata_by_case: dict[str, SourceMetadata] = {}
        for case, stores in self.stores_by_case.items():
            for store in stores:
                metadata_by_case |= store.get_image_metadata([case], group)
        return require_common_unit(group, metadata_by_case)

    def get_orientations(self, group: str) -> list[str]:
        """Return the orientations of `group` after alignment, which do not depend on the split."""
        if group not in self._orientations:
            grids = [volume.grid for volume in self.open_volumes(group, skip_missing=True).values()]
            self._orientations[group] = select_orientations(grids, self.slice_axis)
        return self._orientations[group]

    def find_reorientation(self, group: str, grid: Grid) -> str | None:
        """Return the orientation for a scan of `group`, or None if `grid` already has it."""
        if not self.aligns_orientations:
            return None
        orientation = select_orientation(grid, self.get_orientations(group), self.slice_axis)
        return None if orientation == compute_orientation(grid) else orientation

    def reorient_volume(self, group: str, volume: Volume) -> Volume:
        """Return `volume` in the training orientation of `group`."""
        orientation = self.find_reorientation(group, volume.grid)
        return reorient_volume(volume, orientation) if orientation else volume

    def check_up_to_date(self, volume_keys: Iterable[tuple[str, str]]) -> None:
        """Raise if a (case, group) in `volume_keys` is outdated or has undeclared structures."""
        keys_by_store: dict[Store, list[tuple[str, str]]] = {}
        for case, group in volume_keys:
            keys_by_store.setdefault(self.find_store(case, group), []).append((case, group))
        for store, keys in keys_by_store.items():
            store.check_up_to_date(keys)
            store.check_missing_structures(keys)


def _open_root(root: DatasetRoot, patch_shape: Shape) -> tuple[Store, Mapping[str, str]]:
    """Return the store of `root`, updated from its scans, and the conversion errors by case."""
    path, file_format = parse_store_path(root.path), (root.format or "").lower()
    if isinstance(path, S3Path) or is_store(path):
        if file_format and file_format not in _STORE_FORMATS:
            raise PipelineError(f"{path} is a store, not a directory of .{file_format} files")
        return Store(path), {}
    if path.suffix == ".zarr" and not path.exists():
        raise PipelineError(f"{path} is missing. Create it with `pipeline prepare`.")
    if file_format:
        case_files = discover_dataset(path).files.values()
        scan_paths = (paths[0] for groups in case_files for paths in groups.values())
        extensions = sorted({(get_scan_extension(scan) or ".dcm")[1:] for scan in scan_paths})
        expected_suffix = {"dicom": "dcm", "omezarr": "zarr"}.get(file_format, file_format)
        if extensions and not any(expected_suffix in extension for extension in extensions):
            raise PipelineError(
                f"{path} has no .{file_format} scans; it has {format_names(extensions)}"
            )
    store_path = get_default_store_path(path)
    chunk_patch_shape = None if is_store(store_path) else patch_shape
    # Other ranks or jobs may be converting the same directory, so wait for their lock.
    conversion = convert_dataset(
        path, store_path, patch_shape=chunk_patch_shape, wait_for_lock=True
    )
    if conversion.converted_cases:
        logger.info("Prepared %s in %s", format_names(conversion.converted_cases, 3), store_path)
    for warning in conversion.warnings:
        logger.warning("%s", warning)
    return conversion.store, conversion.errors_by_case


def _check_roots_match(
    stores_by_case: Mapping[str, Sequence[Store]], group_configs: SourceGroupConfigs
) -> None:
    """Raise if two roots that contain one of `group_configs` have conflicting metadata for it."""
    if len(set(itertools.chain(*stores_by_case.values()))) == 1:
        return
    for group, group_config in group_configs.items():
        roles_by_store = {}
        for case, stores in stores_by_case.items():
            with add_error_context(f"case {case}"):
                for store in stores:
                    if store not in roles_by_store and group in store.list_groups(case):
                        roles_by_store[store] = store.get_volume(case, group).role
        for store, other_store in itertools.combinations(roles_by_store, 2):
            with add_error_context(f"{store.path} and {other_store.path}"):
                if roles_by_store[store] == "label":
                    _check_label_names(store, other_store, group)
                elif any(destination.is_input for destination in group_config.groups_dest.values()):
                    _check_modalities([store, other_store], group)


def _check_label_names(store: Store, other_store: Store, group: str) -> None:
    tables = [entry.structure_tables.get(group) for entry in (store, other_store)]
    if len({table and frozenset(table.labels_by_keys.items()) for table in tables}) > 1:
        names = [entry.get_label_names(group) for entry in (store, other_store)]
        raise PipelineError(
            f"the structures of {group} differ: {names[0]} and {names[1]}. Prepare the cases as "
            "one dataset, so that their structures are matched by name."
        )
    if label_mapping := match_label_values(store.label_names, other_store.label_names):
        conflicts = (
            f"'{store.label_names[str(label)]}' is {label} and {other_label}"
            for label, other_label in label_mapping.items()
        )
        raise PipelineError(
            f"the label values differ: {format_names(conflicts)}. Renumber the label maps and "
            "dataset.json of one root."
        )


def _check_modalities(stores: Sequence[Store], group: str) -> None:
    modalities = (infer_modality(None, [store.modalities.get(group, "")]) for store in stores)
    modality, other_modality = modalities
    if modality and other_modality and not are_modalities_compatible(modality, other_modality):
        raise PipelineError(
            f"the input {group} is declared as {modality} and as {other_modality}. Use roots of "
            "one modality, or use a channel name that is not a modality in each dataset.json."
        )
