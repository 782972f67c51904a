"""The metadata of a store's Zarr groups: the versioned `pipeline` attribute, and OME-Zarr 0.5.

docs/formats.md describes every stored key. The documents are parsed as plain JSON, because
zarr-python takes five times as long per group, and its import alone would slow every command.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from pipeline.core.errors import CorruptDataError, PipelineError, add_error_context
from pipeline.core.geometry import AXIS_DIRECTIONS, Grid, compute_orientation
from pipeline.core.statistics import Histogram, Statistics
from pipeline.core.volume import SourceMetadata, Volume
from pipeline.io.files import write_json
from pipeline.io.formats.segments import compute_label_color
from pipeline.io.migration import NewerFormatError, Record, StoredFormat
from pipeline.io.paths import StorePath
from pipeline.io.store.access import StoreUnreachableError, read_zarr_json

OME_ORIENTATIONS = {
    end[0].upper(): f"{start}-to-{end}"
    for pair in (("left", "right"), ("anterior", "posterior"), ("inferior", "superior"))
    for start, end in (pair, pair[::-1])
}
"""The OME-Zarr RFC-4 value for each letter of an orientation code."""
_MOMENT_KEYS = ("count", "minimum", "maximum", "mean", "variance")
# These fields of `SourceMetadata` are the stored keys. Readers of format 2 reject unknown keys in
# the `metadata` attribute, so later fields are stored in `source_header`.
_METADATA_KEYS = ("patient_hash", "modality", "dimension_count", "nifti_geometry")
_SOURCE_HEADER_KEYS = (
    "dicom_uids",
    "segments",
    "dicom_frames",
    "unit",
    "source_unit",
    "suv_factor",
)


def _add_image_attributes(record: Record) -> Record:
    """Migrate to format 2, which adds shard stamps and source metadata to an image."""
    return {"metadata": None, "is_stamped": False} | record if "digest" in record else record


def _add_regions(record: Record) -> Record:
    """Migrate to format 3, which adds regions to the root. None means that they are unknown."""
    return {"regions": None, "regions_class_order": []} | record if "cases" in record else record


def _add_structures(record: Record) -> Record:
    """Migrate to format 4, which adds named structures, the selection of DICOM series and SUV."""
    rules: Record = {"rules_by_name": {}, "missing": None}
    defaults = {"structures": {}, "structure_rules": rules, "series": {}, "suv": False}
    return defaults | record if "cases" in record else record


STORE_FORMAT = StoredFormat("store", [_add_image_attributes, _add_regions, _add_structures])


@dataclass(frozen=True)
class StoredStructures:
    """The `structures` attribute of a label map. A key is a normalized structure name."""

    keys_by_label: Mapping[int, frozenset[str]]
    """The structures of each non-zero value that occurs in the label map."""
    drawn_keys: list[str]
    selection: Mapping[str, list[str]]
    """The structures that each selected name in the source files is a part of."""
    content_digest: str
    """The digest of the source files, which identifies a copy that has other timestamps."""
    image_fingerprint: Record
    """The fingerprint of the scan whose grid the label map has."""

    @classmethod
    def from_record(cls, record: Record) -> Self:
        labels = {int(label): frozenset(keys) for label, keys in record["labels"].items()}
        return cls(labels, *(record[key] for key in ("drawn", "selection", "digest", "image")))

    def to_record(self) -> Record:
        return {
            "labels": {str(label): sorted(keys) for label, keys in self.keys_by_label.items()},
            "drawn": self.drawn_keys,
            "selection": self.selection,
            "digest": self.content_digest,
            "image": self.image_fingerprint,
        }


def write_group_attributes(directory: Path, record: Record, **other_attributes: Any) -> None:
    """Write a Zarr group whose `pipeline` attribute is `record` with a version and a checksum."""
    record = STORE_FORMAT.add_version(record)
    attributes = {**other_attributes, "pipeline": record | {"checksum": _compute_checksum(record)}}
    document = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    write_json(directory / "zarr.json", document, indent=None)


def read_group_attributes(directory: StorePath) -> Record:
    """Return the `pipeline` attribute of a Zarr group, upgraded to the current format.

    Raises:
        CorruptDataError: If the attribute is missing or invalid, or its checksum does not match.
        NewerFormatError: If a later release wrote the group.
    """
    try:
        record: Record = read_zarr_json(directory)["attributes"]["pipeline"]
        # The version is checked first, because a newer format may use another checksum.
        with add_error_context(str(directory)):
            STORE_FORMAT.check_version(record)
    except (StoreUnreachableError, NewerFormatError):
        raise
    except (KeyError, TypeError, PipelineError):
        raise create_corruption_error(directory, "no valid `pipeline` attribute") from None
    if (stored_checksum := record.pop("checksum", None)) != (checksum := _compute_checksum(record)):
        cause = f"the checksum of zarr.json does not match: {checksum}; expected {stored_checksum}"
        raise create_corruption_error(directory, cause)
    with add_error_context(str(directory)):
        return STORE_FORMAT.upgrade_record(record)


def create_corruption_error(directory: StorePath, cause: str) -> CorruptDataError:
    hint = "Run `pipeline prepare` again; for a case, run `pipeline inspect STORE --verify` first."
    return CorruptDataError(f"{directory} is corrupt ({cause}). {hint}")


def _compute_checksum(record: Record) -> int:
    return zlib.crc32(json.dumps(record).encode())


def serialize_statistics(statistics: Statistics) -> Record:
    """Return one channel's item of the `statistics` attribute."""
    record = {key: getattr(statistics, key) for key in _MOMENT_KEYS}
    if statistics.histogram:
        record["values"] = list(map(int, statistics.histogram.values.tolist()))
        record["counts"] = statistics.histogram.counts.tolist()
    return record


def parse_statistics(record: Record) -> Statistics:
    """Invert `serialize_statistics`."""
    values, counts = record.get("values"), record.get("counts")
    histogram = values and Histogram(np.array(values, np.float64), np.array(counts, np.int64))
    return Statistics(**{key: record[key] for key in _MOMENT_KEYS}, histogram=histogram)


def serialize_source_metadata(metadata: SourceMetadata) -> Record:
    """Return the `metadata` attribute and, if it would not be empty, `source_header`."""
    record = {"metadata": {key: getattr(metadata, key) for key in _METADATA_KEYS}}
    for key in _SOURCE_HEADER_KEYS:
        if (value := getattr(metadata, key)) is not None:
            record.setdefault("source_header", {})[key] = value
    return record


def parse_source_metadata(record: Mapping[str, Any]) -> SourceMetadata:
    """Invert `serialize_source_metadata`. A field that is not stored has its default."""
    fields = (record["metadata"] or {}) | record.get("source_header", {})
    known_keys = _METADATA_KEYS + _SOURCE_HEADER_KEYS
    return SourceMetadata(**{key: fields[key] for key in known_keys if key in fields})


def build_ome_metadata(volume: Volume, name: str, statistics: Sequence[Statistics]) -> Record:
    """Return the `ome` attribute, with RFC-4 orientations and the colors of an integer label map.

    Only viewers read it. The `affine` key of the `pipeline` attribute is authoritative.
    """
    ome_metadata = build_format_1_ome_metadata(volume.grid, name)
    (multiscale,) = ome_metadata["multiscales"]
    origin, offsets = volume.grid.affine[:3, 3].tolist(), [0.0]
    axes, axis_codes = multiscale["axes"][1:], compute_orientation(volume.grid)[::-1]
    for axis, axis_code, position in zip(axes, axis_codes, origin[::-1], strict=True):
        axis["orientation"] = {"type": "anatomical", "value": OME_ORIENTATIONS[axis_code]}
        world_axis, sign = AXIS_DIRECTIONS[axis_code]
        offsets.append(sign * origin[world_axis] - position)
    # In the specification, a coordinate increases along its axis's orientation. ngff-zarr instead
    # reads the level's translation as an LPS origin, and ignores the multiscale's transform.
    if any(offsets):
        multiscale["coordinateTransformations"] = _build_transforms([1.0] * 4, offsets)
    if volume.role == "label" and volume.dtype.kind in "iu":
        histogram = sum(statistics, Statistics()).histogram
        labels = map(int, histogram.values if histogram else [0])
        ome_metadata["image-label"] = {"colors": list(map(_build_color, labels))}
    return ome_metadata


def build_format_1_ome_metadata(grid: Grid, name: str) -> Record:
    """Return the `ome` attribute of store format 1, which has no orientations and no labels."""
    spatial_axes = [{"name": axis, "type": "space", "unit": "millimeter"} for axis in "zyx"]
    scale, translation = [1.0, *grid.spacing.tolist()], [0.0, *grid.affine[2::-1, 3].tolist()]
    level = {"path": "0", "coordinateTransformations": _build_transforms(scale, translation)}
    axes = [{"name": "c", "type": "channel"}, *spatial_axes]
    return {"version": "0.5", "multiscales": [{"name": name, "axes": axes, "datasets": [level]}]}


def _build_transforms(scale: list[float], translation: list[float]) -> list[Record]:
    return [{"type": "scale", "scale": scale}, {"type": "translation", "translation": translation}]


def _build_color(label: int) -> Record:
    return {
        "label-value": label,
        "rgba": [*compute_label_color(label), 255] if label else [0, 0, 0, 0],
    }
