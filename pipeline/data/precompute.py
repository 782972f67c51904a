"""Precomputed volumes: the stored output of a chain's expensive transforms.

Each precomputed volume is a directory `<source group>@<key>` beside its source volume. The
computation of the key and the attributes of the volume are stored formats.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pipeline.core.geometry import Shape
from pipeline.core.volume import Volume
from pipeline.data.case import Case
from pipeline.data.case_index import CaseIndex
from pipeline.data.chains import TransformChains
from pipeline.io.store.comparison import compute_file_fingerprint
from pipeline.io.store.volume import StoredVolume
from pipeline.io.store.writer import write_stored_volume
from pipeline.runtime.executors import ProgressCallback
from pipeline.transforms import Resample
from pipeline.transforms.views import find_warp_source


@dataclass(frozen=True)
class PrecomputedVolumes:
    """Finds and writes the precomputed volumes in the stores of `case_index`."""

    case_index: CaseIndex

    def open_case(self, case_name: str, chains: TransformChains, budget_bytes: int) -> Case:
        """Open `case_name`, so that each chain starts from its precomputed volume, if any."""
        open_group = partial(self.case_index.open_volume, case_name)
        reorient_volume = self.case_index.reorient_volume
        return Case(case_name, chains, open_group, budget_bytes, reorient_volume, self._find_volume)

    def find_pending_directories(self, case: Case) -> dict[str, str]:
        """Return the directory name of each precomputable group that is not yet stored."""
        return {
            chain_name: self._compute_key(case, chain_name, transform_count)[0]
            for chain_name, chain in case.chains.items()
            if (transform_count := _count_precomputable_transforms(case, chain_name))
            and isinstance(self.case_index.find_store(case.name, chain.source_group).path, Path)
        }

    def write_volume(
        self, case: Case, group: str, patch_shape: Shape, report_progress: ProgressCallback
    ) -> None:
        """Write the precomputed volume of the destination group `group`, chunked for `patch_shape`.

        The caller must have locked the store, and must have created its scratch directory.
        """
        transform_count, chain = _count_precomputable_transforms(case, group), case.chains[group]
        store = self.case_index.find_store(case.name, chain.source_group)
        volume = case.get_transform_input(group, transform_count)
        directory_name, source_groups = self._compute_key(case, group, transform_count)
        attributes = {
            "stages": [entry.config.to_dict() for entry in chain.transforms[:transform_count]],
            "groups": source_groups,
            "one_hot": volume.is_one_hot,
            "ends_in_warp": find_warp_source(volume) is not volume,
        }
        with TemporaryDirectory(dir=store.scratch_directory) as temp_path, volume.pin_buffers():
            partial_path = Path(temp_path, directory_name)
            write_stored_volume(volume, partial_path, patch_shape, attributes, report_progress)
            # The directory exists if `_find_volume` skipped it because of a later `Resample`.
            if not (output_path := store.directory / case.name / directory_name).exists():
                partial_path.rename(output_path)

    def _find_volume(self, case: Case, group_name: str, transform_count: int) -> Volume | None:
        """Return the stored output of the first `transform_count` transforms of a chain."""
        store = self.case_index.find_store(case.name, case.chains[group_name].source_group)
        if not (stored_names := store.list_precomputed(case.name)):
            return None
        compute_key = partial(self._compute_key, case, group_name, transform_count)
        candidate_names = (compute_key(is_format_1)[0] for is_format_1 in (False, True))
        if not (directory_name := next(filter(stored_names.__contains__, candidate_names), None)):
            return None
        volume = store.get_volume(case.name, directory_name)
        later_entries = case.chains[group_name].transforms[transform_count:]
        has_resample = any(isinstance(entry.transform, Resample) for entry in later_entries)
        if has_resample and volume.fingerprint["ends_in_warp"]:
            return None  # `Resample` interpolates from the source of a warp, not from its output.
        volume.is_one_hot = volume.fingerprint["one_hot"]
        for group in volume.fingerprint["groups"]:
            case.open_source(group)  # Only opened groups are checked against their source files.
        return volume

    def _compute_key(
        self, case: Case, chain_name: str, transform_count: int, is_format_1: bool = False
    ) -> tuple[str, list[str]]:
        """Return the directory name of a view, and the source groups that the view reads.

        The name hashes the transforms, their code, the groups and files that they read, and the
        orientation. Any string argument that matches a group or a file counts as a dependency. With
        `is_format_1`, code is identified by `format_1_digest`, whose value None matches no key.
        """
        stored_groups, groups = self.case_index.list_groups(case.name), {case.reference_group}
        key_components: list[Any] = []
        pending_views, visited_names = [(case.chains[chain_name], transform_count)], {chain_name}
        while pending_views:
            chain, transform_count = pending_views.pop()
            groups.add(chain.source_group)
            transform_records = []
            for entry in (entries := chain.transforms[:transform_count]):
                code_id = entry.format_1_digest if is_format_1 else sorted(entry.versions.items())
                transform_records.append((entry.config.to_dict(), code_id))
            key_components.append([chain.name, chain.source_group, transform_records])
            for argument in iterate_strings([entry.config.arguments for entry in entries]):
                groups |= {argument} & stored_groups
                # A path may be relative to the config or to the working directory. `os.path.isfile`
                # does not raise for a string that is not a valid path.
                paths = filter(os.path.isfile, [chain.config_directory / argument, Path(argument)])
                distinct_paths = {path.resolve(): path for path in paths}.values()
                key_components += map(compute_file_fingerprint, distinct_paths)
                if (dependency := case.chains.get(argument)) and argument not in visited_names:
                    visited_names.add(argument)
                    pending_views.append((dependency, len(dependency.transforms)))
        chain, identities = case.chains[chain_name], {}
        for group in sorted(groups):
            volume = self.case_index.open_volume(case.name, group)
            orientation = self.case_index.find_reorientation(group, volume.grid)
            identities[group] = volume.identity + (f" {orientation}" if orientation else "")
        key_text = json.dumps([key_components, chain.code_digest, case.reference_group, identities])
        key = hashlib.sha256(key_text.encode()).hexdigest()[:16]
        return f"{chain.source_group}@{key}", sorted(groups)


def is_precomputed(volume: Volume) -> bool:
    """Return whether `volume` is, or is a view of, a precomputed volume."""
    *_, source = volume.iter_lineage()
    return isinstance(source, StoredVolume) and "stages" in source.fingerprint


def iterate_strings(node: Any) -> Iterator[str]:
    """Yield the strings in a nested structure of lists and dictionary values."""
    if isinstance(node, str):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from iterate_strings(child)


def _count_precomputable_transforms(case: Case, group: str) -> int:
    """Count the transforms up to the last expensive one.

    Computing the transforms that follow is faster than reading their floating-point output.
    """
    views = case.get_output(group).iter_lineage()
    if not (expensive_view := next((view for view in views if view.is_expensive), None)):
        return 0
    transform_count = len(case.chains[group].transforms)
    while expensive_view in case.get_transform_input(group, transform_count - 1).iter_lineage():
        transform_count -= 1
    return transform_count
