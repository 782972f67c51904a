"""A source dataset: the files of each case and group, in any layout."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.core.errors import PipelineError, format_names
from pipeline.core.volume import Role, Volume
from pipeline.io.discovery.naming import infer_role
from pipeline.io.formats import registry
from pipeline.io.sources import Source, StructureSource, get_source_path

LABEL_GROUP = "label"
"""The group of the label maps in a layout that does not name it."""

_SURROGATE_REGEX = re.compile("[\udc80-\udcff]")


@dataclass
class SourceDataset:
    """The scan paths of a dataset by case and group, and the declarations of dataset.json."""

    path: Path
    files: dict[str, dict[str, list[Source]]] = field(default_factory=dict)
    roles: dict[str, Role] = field(default_factory=dict)
    label_names: dict[str, str] = field(default_factory=dict)
    """The keys are label values, as strings."""
    declared_labels: set[int] | None = None
    """The declared label values, including 0 and those in regions, or None if there are none."""
    regions: dict[str, list[int]] = field(default_factory=dict)
    """The labels of each region, in the declared order."""
    regions_class_order: list[int | None] = field(default_factory=list)
    """The label that nnU-Net writes for each region. It is empty if none is declared."""
    modalities: dict[str, str] = field(default_factory=dict)
    """The declared modality of each group, verbatim, such as "CT" or "T2"."""
    errors_by_case: dict[str, str] = field(default_factory=dict)
    """The errors that discovery detects without opening a scan."""
    warnings: list[str] = field(default_factory=list)
    """Messages for the user. `describe_unused_files` returns those about unused files."""
    errors_by_group: dict[tuple[str, str], str] = field(default_factory=dict)
    """The errors that affect only one group of a case, such as an ambiguous choice of series."""
    required_groups: set[str] = field(default_factory=set)
    """The groups that every case must have."""
    is_export: bool = False
    """Whether DICOM headers define the cases and groups, and not paths."""
    skipped_files: dict[str, dict[str, list[Path]]] = field(default_factory=dict)
    """The files that are not used, by reason and by the title of their series or file."""
    unmatched_reason: str = "the layout has no group for them"
    """The reason why any other scan or directory is not used."""

    @property
    def cases(self) -> list[str]:
        return sorted(self.files)

    def list_groups(self, case: str) -> list[str]:
        return sorted(self.files[case])

    def list_structure_groups(self) -> list[str]:
        """Return the groups that consist of named structures in at least one case."""
        entries = (entry for groups in self.files.values() for entry in groups.items())
        return sorted(
            {name for name, (source, *_) in entries if isinstance(source, StructureSource)}
        )

    def compute_expected_groups(self) -> set[str]:
        """Return the groups that are declared, or that more than half of the cases have."""
        case_counts = Counter(group for groups in self.files.values() for group in groups)
        case_count = sum(map(bool, self.files.values()))
        common_groups = {name for name in case_counts if 2 * case_counts[name] > case_count}
        return common_groups | self.required_groups

    def has_label_map(self, case: str) -> bool:
        return any(infer_role(group, self.roles) == "label" for group in self.files.get(case, ()))

    def list_used_files(self) -> set[Path]:
        """Return the files of all groups. An OME-Zarr image counts as one file."""
        paths = set()
        for groups in self.files.values():
            for source in itertools.chain(*groups.values()):
                try:
                    is_zarr = registry.get_scan_extension(source).endswith(".zarr")
                    paths.update(
                        [get_source_path(source)] if is_zarr else registry.list_scan_files(source)
                    )
                except (PipelineError, OSError):  # Opening the scan reports the error.
                    paths.add(get_source_path(source))
        return paths

    def list_skipped_files(self) -> set[Path]:
        return {
            path
            for files in self.skipped_files.values()
            for path in itertools.chain(*files.values())
        }

    def get_scan_path(self, case: str, group: str) -> Path:
        """Return the path that represents a scan. To read the scan, use `get_source`."""
        return get_source_path(self.get_source(case, group))

    def get_source(self, case: str, group: str) -> Source:
        """Return the source of a group, or raise `PipelineError` unless there is exactly one."""
        self.check_case_is_valid(case)
        if (case, group) in self.errors_by_group:
            raise PipelineError(self.errors_by_group[case, group])
        if not (paths := self.files[case].get(group)):
            group_list = format_names(self.list_groups(case))
            raise PipelineError(f"no scan for group '{group}'; the case has {group_list}")
        if len(paths) > 1:
            path_list = format_names(paths)
            raise PipelineError(f"group '{group}' has several files, {path_list}; keep only one")
        return paths[0]

    def open_volume(
        self, case: str, group: str, role: Role, scratch_directory: Path
    ) -> AbstractContextManager[Volume]:
        if isinstance(source := self.get_source(case, group), StructureSource):
            raise PipelineError(
                f"{source} has named structures, whose label values depend on the other cases. "
                "Run `pipeline prepare` on the dataset, and pass the store."
            )
        return registry.open_scan(source, role, scratch_directory)

    def add_scan(self, case: str, group: str, source: Source) -> None:
        if message := describe_invalid_name(group):
            return self.record_error(case, f"{str(source)!a}: {message}")
        self._add_case(case).setdefault(group, []).append(source)

    def remove_scan(self, case: str, group: str, source: Source) -> None:
        self.files[case][group].remove(source)
        if not self.files[case][group]:
            del self.files[case][group]

    def rename_case(self, case: str, new_name: str) -> None:
        if new_name in self.files:
            return self.record_error(case, f"it is a copy of the case {new_name}. Keep only one.")
        self.files[new_name] = self.files.pop(case)
        if case in self.errors_by_case:
            self.errors_by_case[new_name] = self.errors_by_case.pop(case)
        for group in [group for name, group in self.errors_by_group if name == case]:
            self.errors_by_group[new_name, group] = self.errors_by_group.pop((case, group))

    def skip_files(self, reason: str, title: object, paths: Iterable[Path]) -> None:
        """Record that `paths` are not used, for a warning that has `reason` and `title`."""
        self.skipped_files.setdefault(reason, {}).setdefault(str(title), []).extend(paths)

    def record_error(self, case: str, message: str) -> None:
        """Mark a case as invalid. It remains in `cases`, so that no command omits it silently."""
        self._add_case(case)
        self.errors_by_case[case] = message

    def check_case_is_valid(self, case: str) -> None:
        if case in self.errors_by_case:
            raise PipelineError(self.errors_by_case[case])

    def _add_case(self, case: str) -> dict[str, list[Source]]:
        if message := describe_invalid_name(case):
            raise PipelineError(f"{self.path}: {message}")
        return self.files.setdefault(case, {})


def describe_invalid_name(name: str) -> str | None:
    """Return why `name` cannot be a directory of a store, or None if it can."""
    if not name or name[0] == "." or name.lower() == "zarr.json" or set(name) & set("/\\\0"):
        return f"'{name}' cannot be the name of a case or group"
    return f"the name {name!a} is not UTF-8. Rename it." if _SURROGATE_REGEX.search(name) else None
