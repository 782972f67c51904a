"""Uniform access to the input of `predict` or `evaluate`, which is a store or source scans."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.core.volume import Role, SourceMetadata
from pipeline.io.discovery.dataset import SourceDataset
from pipeline.io.discovery.inputs import discover_inputs
from pipeline.io.discovery.naming import infer_modality, infer_role
from pipeline.io.formats.registry import get_scan_stem
from pipeline.io.paths import S3Path, StorePath
from pipeline.io.sources import get_source_name
from pipeline.io.store.comparison import compute_file_fingerprint
from pipeline.io.store.store import Store, is_store

CaseSource = SourceDataset | Store


def open_case_source(path: StorePath, groups: Sequence[str]) -> CaseSource:
    """Open a store, a dataset, a flat directory of scans or a single scan.

    Args:
        path: The path or S3 URI that the user has passed.
        groups: The groups to assign to scans whose layout does not name their group.

    Raises:
        PipelineError: If `path` has no scans, or mixes two layouts.
    """
    if isinstance(path, S3Path) or is_store(path):
        return Store(path)
    return discover_inputs(path, groups)


def get_role(source: CaseSource, case: str, group: str) -> Role | None:
    """Return the stored, declared or inferred role of a group, or None if it has none."""
    if isinstance(source, Store):
        return source.get_volume(case, group).role
    return infer_role(group, source.roles)


def get_scan_identity(source: CaseSource, case: str, group: str) -> object:
    """Return a JSON value that changes whenever the scan does, without reading its voxels."""
    if isinstance(source, Store):
        return source.get_volume(case, group).identity
    return compute_file_fingerprint(source.get_source(case, group))


def get_modality(
    source: CaseSource, case: str, group: str, metadata: SourceMetadata | None = None
) -> str | None:
    """Return the modality that a scan's header, dataset description or file name declares.

    Unless `source` is a store, the header is used only if the caller passes its `metadata`.
    """
    if isinstance(source, Store):
        metadata, path = source.get_metadata(case, group), source.get_source_file_name(case, group)
    else:
        path = Path(get_source_name(source.get_source(case, group)))
    descriptions = [source.modalities.get(group, ""), get_scan_stem(path)]
    return infer_modality(metadata.modality if metadata else None, descriptions)
