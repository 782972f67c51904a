"""Inspecting a store: tables of its volumes, and verification of every voxel."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from pipeline.core.errors import CorruptDataError, PipelineError, format_names
from pipeline.core.geometry import compute_orientation, format_shape
from pipeline.core.statistics import Statistics
from pipeline.core.units import format_bytes
from pipeline.core.volume import compute_label_values
from pipeline.io.store.store import CORRUPT_MARKER, Store
from pipeline.io.store.volume import StoredVolume
from pipeline.runtime.console import log_table
from pipeline.runtime.executors import ProgressCallback, ThreadExecutor


def verify_store(store: Store) -> dict[str, str]:
    """Read every voxel, mark corrupt cases for `prepare`, and return the errors by case."""

    def verify_case(case: str, report_progress: ProgressCallback) -> None:
        try:
            volumes = store.get_volumes(case).values()
            for volume in volumes:
                volume.verify_integrity()
                report_progress(1 / len(volumes))
        except CorruptDataError:
            with suppress(OSError, PipelineError):  # The store may be read-only, or on S3.
                (store.directory / case / CORRUPT_MARKER).touch()
            raise

    return ThreadExecutor().map_cases("Verifying", store.cases, verify_case).errors


def log_group_table(store: Store, cases: Sequence[str]) -> None:
    """Log a row for each group, with its median shape and spacing over `cases`."""
    volumes_by_group: dict[str, list[StoredVolume]] = defaultdict(list)
    for case in cases:
        for group in store.list_groups(case):
            volumes_by_group[group].append(store.get_volume(case, group))
    rows = []
    for group, volumes in volumes_by_group.items():
        shape = np.median([volume.grid.shape for volume in volumes], axis=0).round()
        spacing = np.median([volume.grid.spacing[::-1] for volume in volumes], axis=0).round(3)
        geometry = format_shape(shape), format_shape(spacing)
        rows.append([group, volumes[0].role, len(volumes), *geometry, *_format_summary(volumes)])
    if rows:
        header = ["group", "role", "cases", "shape z,y,x", "spacing x,y,z", "on disk", "values"]
        log_table(header, rows)


def log_case_table(store: Store) -> dict[str, str]:
    """Log a row for each volume, and return the error of each case that cannot be opened."""
    rows, errors_by_case = [], {}
    store.prefetch_metadata(store.cases)
    for case in store.cases:
        try:
            volumes = store.get_volumes(case)
        except PipelineError as error:
            errors_by_case[case] = str(error)
            continue
        for volume_name, volume in volumes.items():
            grid, voxel_type = volume.grid, f"{volume.channels} x {volume.dtype}"
            shape, spacing = format_shape(grid.shape), format_shape(grid.spacing[::-1])
            origin = ", ".join(f"{coordinate:.5g}" for coordinate in grid.affine[:3, 3])
            geometry = shape, spacing, origin, compute_orientation(grid)
            rows.append([case, volume_name, voxel_type, *geometry, *_format_summary([volume])])
    header = ["case", "group", "voxels", "shape z,y,x", "spacing x,y,z", "origin", "axes"]
    log_table([*header, "on disk", "values"], rows)
    return errors_by_case


def _format_summary(volumes: Sequence[StoredVolume]) -> tuple[str, str]:
    """Return the total size on disk of `volumes`, and their labels or their value range."""
    disk_usage = format_bytes(sum(volume.stored_bytes for volume in volumes))
    if volumes[0].role == "label":
        labels = {label for volume in volumes for label in compute_label_values(volume)}
        return disk_usage, format_names(sorted(labels))
    statistics = sum((moments for volume in volumes for moments in volume.moments), Statistics())
    return disk_usage, f"{statistics.minimum:.6g} to {statistics.maximum:.6g}"
