"""The cases in the INPUT arguments of `predict`, and the scan that each model input reads."""

import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.errors import PipelineError, add_error_context, format_names
from pipeline.core.volume import SourceMetadata, Volume
from pipeline.inference.model_ensemble import ModelEnsemble
from pipeline.io.case_source import CaseSource, get_modality, get_scan_identity, open_case_source
from pipeline.io.discovery.case_directories import get_group_name
from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.discovery.dicom_export import discover_export
from pipeline.io.discovery.inputs import discover_scans, is_single_scan
from pipeline.io.discovery.layouts import check_source_directory
from pipeline.io.discovery.naming import infer_role
from pipeline.io.discovery.series_patterns import SeriesPatterns
from pipeline.io.discovery.unused_files import describe_unused_files
from pipeline.io.formats.registry import get_scan_stem, list_scans
from pipeline.io.paths import S3Path, StorePath
from pipeline.io.selection import select_cases_from_option
from pipeline.io.sources import get_source_path
from pipeline.io.store.access import StoreUnreachableError
from pipeline.io.store.store import Store, is_store

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CaseInputs:
    """The scans of one case. Its methods take and return the group names of the model."""

    source: CaseSource
    case: str
    input_names: Mapping[str, str]
    """The group of `source` for each group of the model."""

    def get_identities(self) -> dict[str, object]:
        """Return a value for each group that changes whenever its scan does."""
        names = self.input_names.items()
        return {group: get_scan_identity(self.source, self.case, name) for group, name in names}

    def open_volumes(
        self, ensemble: ModelEnsemble, scratch_directory: Path, stack: ExitStack
    ) -> dict[str, Volume]:
        """Open each scan once, until `stack` exits, and check its modality and its unit."""
        volumes, volumes_by_scan = {}, {}
        for group, name in self.input_names.items():
            if (key := (name, ensemble.sources[group].role)) not in volumes_by_scan:
                context = self.source.open_volume(self.case, *key, scratch_directory)
                volumes_by_scan[key] = stack.enter_context(context)
            volumes[group] = volumes_by_scan[key]
            metadata = self.get_metadata(group, volumes[group])
            ensemble.check_modality(group, get_modality(self.source, self.case, name, metadata))
            volumes[group] = ensemble.match_unit(group, volumes[group], metadata)
        return volumes

    def get_metadata(self, group: str, volume: Volume) -> SourceMetadata:
        """Return the metadata of `volume`, which is the scan of `group`."""
        if isinstance(self.source, Store):
            return self.source.get_metadata(self.case, self.input_names[group])
        return volume.metadata

    def get_source_path(self) -> str:
        """Return the path of the store, or of the first input's file."""
        is_stored = isinstance(self.source, Store)
        return str(self.source.path.absolute() if is_stored else self.get_file_path())

    def get_file_path(self) -> Path:
        """Return the path of the first input's file. A store records only the file name."""
        name = next(iter(self.input_names.values()))
        if isinstance(self.source, Store):
            return self.source.get_source_file_name(self.case, name)
        return self.source.get_scan_path(self.case, name).absolute()


def find_case_inputs(
    paths: Sequence[StorePath],
    selectors: Sequence[str],
    ensemble: ModelEnsemble,
    series_patterns: SeriesPatterns | None = None,
) -> dict[str, CaseInputs]:
    """Return the inputs of each case of `paths` that `selectors` selects.

    With `series_patterns`, each path is a DICOM export.

    Raises:
        PipelineError: If a path has no scans or lacks an input of the model, a store is outdated,
            or two paths contain cases of the same name.
    """
    sources: list[CaseSource]
    if series_patterns:
        sources = [_open_export(path, series_patterns) for path in dict.fromkeys(paths)]
    else:
        sources = list(_iter_sources(paths, ensemble))
    _check_unique_cases(sources)
    all_cases = [case for source in sources for case in source.cases]
    cases = select_cases_from_option(all_cases, selectors)
    selected_cases, case_inputs = set(cases), dict[str, CaseInputs]()
    for source in sources:
        if source_cases := [case for case in source.cases if case in selected_cases]:
            input_names = _match_groups(source, source_cases, ensemble)
            if isinstance(source, SourceDataset) and source.is_export and not selectors:
                source_cases = _select_studies(source, source_cases, input_names.values())
            _check_source(source, source_cases, list(input_names.values()))
            case_inputs |= {case: CaseInputs(source, case, input_names) for case in source_cases}
    return {case: case_inputs[case] for case in cases if case in case_inputs}


def _open_export(path: StorePath, series_patterns: SeriesPatterns) -> SourceDataset:
    if isinstance(path, S3Path) or is_store(path):
        raise PipelineError(f"--series selects series in a DICOM export, but {path} is a store")
    check_source_directory(path)
    return discover_export(path, series_patterns)


def _select_studies(export: SourceDataset, cases: list[str], groups: Collection[str]) -> list[str]:
    """Return the cases that have any of `groups`. An export has studies of other modalities too."""
    if other_cases := [case for case in cases if export.files[case].keys().isdisjoint(groups)]:
        message = "Not predicted, because they have no series for %s: %s"
        logger.warning(message, format_names(groups), format_names(other_cases, len(other_cases)))
    return sorted(set(cases).difference(other_cases))


def _iter_sources(paths: Sequence[StorePath], ensemble: ModelEnsemble) -> Iterator[CaseSource]:
    """Open each path. Scans in one directory are opened together, as they may form one case."""
    scans_by_directory: dict[Path, list[Path]] = {}
    unused_scans: list[Path] = []
    for path in {path.absolute(): path for path in paths}.values():
        if isinstance(path, S3Path) or is_store(path):
            yield Store(path)
        elif not path.exists() and len(paths) > 1:
            raise PipelineError(f"{path} is missing")
        elif is_single_scan(path):
            scans_by_directory.setdefault(_normalize_path(path).parent, []).append(path)
        else:
            yield _open_directory(path, ensemble, unused_scans)
    if unused_scans:
        message = "Not used, because their directory is one case: %s. Pass a file to predict it."
        logger.warning(message, format_names(unused_scans))
    for directory, scans in scans_by_directory.items():
        # With one input, the file CT.nii.gz is the case CT, unless CT is the name of that input.
        named_scans = scans if len(ensemble.sources) > 1 else []
        groups = _select_groups(ensemble, named_scans, directory.name)
        if len(scans) == 1:
            yield open_case_source(scans[0], groups)
        else:
            names = [get_group_name(scan, directory.name) for scan in named_scans]
            all_groups = ensemble.infer_inputs(names).values()
            yield from discover_scans(list(map(_normalize_path, scans)), groups, all_groups)


def _open_directory(path: Path, ensemble: ModelEnsemble, unused_scans: list[Path]) -> CaseSource:
    """Open a directory, which is one case if a scan in it matches an input, as CT does CT_image.

    After an automatic match, its other scans that could be cases are added to `unused_scans`.
    """
    scans, case = list_scans(path) if path.is_dir() else [], _normalize_path(path).name
    if (groups := _select_groups(ensemble, scans, case)) != _select_groups(ensemble, [], case):
        names = [get_group_name(scan, case) for scan in scans]
        used_names = ensemble.infer_inputs(names).values()
        for scan, name in zip(scans, names, strict=True):
            if name not in used_names and infer_role(name, {}) != "label":
                unused_scans.append(scan)
    source = open_case_source(path, groups)
    if isinstance(source, SourceDataset) and not _has_inputs(source, ensemble):
        # The directories that were read as cases can be the series of one study.
        export = source if source.is_export else discover_export(path, {})
        if len(export.cases) < len(source.cases) and _has_inputs(export, ensemble):
            return export
    is_flat = len(scans) > 1 and set(source.cases) == set(map(get_scan_stem, scans))
    if is_flat and groups[0] in ensemble.options.input_names.values():
        message = "--input: %s has no scan named %s, so each of its %d scans is a case."
        logger.warning(message, path, groups[0], len(scans))
    return source


def _has_inputs(dataset: SourceDataset, ensemble: ModelEnsemble) -> bool:
    groups = {group for case_groups in dataset.files.values() for group in case_groups}
    return groups.issuperset(ensemble.infer_inputs(groups, dataset.modalities).values())


def _select_groups(ensemble: ModelEnsemble, scans: Sequence[Path], case: str) -> list[str]:
    """Return the names of the first model's inputs, assuming that `scans` belong to `case`."""
    input_names = ensemble.infer_inputs([get_group_name(scan, case) for scan in scans])
    return list(dict.fromkeys(input_names[group] for group in ensemble.datasets[0].sources))


def _match_groups(source: CaseSource, cases: list[str], ensemble: ModelEnsemble) -> dict[str, str]:
    """Match the inputs of the model with the groups that any of `cases` has."""
    default_names, groups = ensemble.infer_inputs([]), set[str]()
    for case in cases:
        try:
            groups.update(source.list_groups(case))
        except StoreUnreachableError:
            raise
        except PipelineError:  # The case reports this error when it is predicted.
            continue
        if groups.issuperset(default_names.values()):
            return default_names
    with add_error_context(str(source.path)):
        return ensemble.match_inputs(groups, source.modalities) if groups else default_names


def _check_source(source: CaseSource, cases: list[str], groups: list[str]) -> None:
    """Reject a store that is outdated, or log the warnings from the discovery of scan files."""
    if isinstance(source, Store):
        source.prefetch_metadata(cases, groups)
        source.check_up_to_date((case, group) for case in cases for group in groups)
    else:
        is_directory = source.is_export or not is_single_scan(source.path)
        for message in source.warnings + (describe_unused_files(source) if is_directory else []):
            logger.warning("%s", message)


def _check_unique_cases(sources: Sequence[CaseSource]) -> None:
    """Reject a case name that two sources have. On macOS and Windows, paths ignore letter case."""
    first_cases: dict[str, tuple[CaseSource, str]] = {}
    for source in sources:
        for case in source.cases:
            first_source, first_case = first_cases.setdefault(case.casefold(), (source, case))
            if first_source is not source:
                detail = "" if case == first_case else " apart from letter case"
                raise PipelineError(
                    f"{_get_case_path(first_source, first_case)} and "
                    f"{_get_case_path(source, case)} have the same case name{detail}, '{case}'. "
                    "Rename one, or predict them into different directories. If each directory is "
                    "one case, pass the directories, or name the scan to read with --input."
                )


def _get_case_path(source: CaseSource, case: str) -> StorePath:
    scans = [] if isinstance(source, Store) else list(source.files[case].values())
    return get_source_path(scans[0][0]) if scans else source.path


def _normalize_path(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 - `resolve` would follow links.
