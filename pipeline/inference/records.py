"""The records in a prediction directory, and the replacement of the files that they describe.

Later runs of `predict` and `evaluate` read the records. The alias of a field is its stored key.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field

from pipeline.config.fields import ConfigSection, FileName, validate_section
from pipeline.core.errors import PipelineError, add_error_context, format_names
from pipeline.core.volume import Role
from pipeline.io.dicom_export.formats import split_output_name
from pipeline.io.discovery.directory_tree import MANIFEST_FILE
from pipeline.io.files import move_to_superseded, read_json, remove_path, write_json
from pipeline.io.migration import NewerFormatError, Record, StoredFormat
from pipeline.metrics.scoring import ScoringRules

FLAT_RECORDS_DIRECTORY = ".cases"


@dataclass(frozen=True)
class CaseFiles:
    """Locates the files of one case. A record lists them by their names in the nested layout.

    | File | Nested | Flat |
    |---|---|---|
    | Prediction | <case>/<group>.mha | <case>.mha |
    | Map | <case>/<group>_<map>.mha | <group>_<map>/<case>.mha |
    | Record | <case>/.finished.json | .cases/<case>/.finished.json |
    """

    root_directory: Path
    case: str
    group: str
    is_flat: bool

    @property
    def directory(self) -> Path:
        """The directory of the prediction."""
        return self.root_directory if self.is_flat else self.root_directory / self.case

    @property
    def record_directory(self) -> Path:
        """The directory of the completion record and the staged files. No other case uses it."""
        if self.is_flat:
            return self.root_directory / FLAT_RECORDS_DIRECTORY / self.case
        return self.directory

    def get_path(self, file_name: str) -> Path:
        """Return the path of the file that a record lists as `file_name`."""
        stem, extension = split_output_name(file_name)
        if self.is_flat and stem == self.group:
            return self.root_directory / (self.case + extension)
        if self.is_flat and stem.startswith(f"{self.group}_"):
            return self.root_directory / stem / (self.case + extension)
        return self.record_directory / file_name


class _JsonRecord(ConfigSection):
    FILE: ClassVar[str]
    FORMAT: ClassVar[StoredFormat]

    @classmethod
    def read_record(cls, directory: Path) -> Self | None:
        """Return the record in `directory`, or None if the file does not exist."""
        if not (path := directory / cls.FILE).is_file():
            return None
        content = read_json(path)
        with add_error_context(str(path)):
            return validate_section(cls, cls.FORMAT.upgrade_record(content))

    def write_record(self, directory: Path) -> None:
        """Write the record to `directory` atomically."""
        write_json(directory / self.FILE, self.FORMAT.add_version(self.to_dict()))


class MarkerRecord(_JsonRecord):
    """A record that is written last, so that it marks the completion of the files that it lists."""

    @classmethod
    def read_record(cls, directory: Path) -> Self | None:
        """Return the record in `directory`, or None if it is missing or corrupt."""
        try:
            return super().read_record(directory)
        except NewerFormatError:
            raise
        except PipelineError:
            return None


def _migrate_manifest_from_version_2(record: Record) -> Record:
    options = {"window": None, "overlap": None, **record["options"]}
    return {"flat": False, **record, "options": options}


class PredictionManifest(_JsonRecord):
    """Describes an output directory of `predict`."""

    FILE = MANIFEST_FILE
    # The keys of versions 2, 4 and 5 have defaults.
    FORMAT = StoredFormat(
        "prediction manifest", [dict, _migrate_manifest_from_version_2, dict, dict]
    )

    model_digest: Annotated[str, Field(alias="model")]
    """The SHA-256 of each model file, separated by spaces."""
    options: dict[str, Any]
    """The options that affect the prediction, by command-line name."""
    is_flat: Annotated[bool, Field(alias="flat")]
    """The value of `--flat`."""
    group: str
    """The stem of each case's prediction file in the nested layout."""
    reference_group: str
    """The source group that the model was trained to predict."""
    input_group: str
    """The group whose grid the predictions have."""
    inputs_use_reference: Annotated[bool, Field(alias="saw_reference")]
    """Whether the inputs depend on the reference, for example through a crop to it."""
    has_training_keys: Annotated[bool, Field(alias="lists_scans")] = True
    """Whether every member has the keys of its training scans, which an imported one has not."""
    has_patient_keys: Annotated[bool, Field(alias="lists_patients")] = False
    """Whether the model has the keys of its training patients, in addition to their scans."""
    role: Role
    label_names: dict[str, str]
    scoring: ScoringRules
    cases: list[FileName]
    """All requested cases, so that `evaluate` reports a failed case as missing."""
    selected_on_cases: list[str] = []
    """The settings of the model that training selected on these cases, such as "mirroring"."""

    def locate_case(self, root_directory: Path, case: str) -> CaseFiles:
        """Return the files of `case` in the directory that this manifest describes."""
        return CaseFiles(root_directory, case, self.group, self.is_flat)

    def get_recorded_name(self, prediction_path: Path) -> str:
        """Return the name under which a completion record lists the prediction of a case."""
        if self.is_flat:
            return self.group + split_output_name(prediction_path.name)[1]
        return prediction_path.name

    def has_case_records(self, root_directory: Path) -> bool:
        """Return whether any file was written for any of `cases`."""
        case_files = (self.locate_case(root_directory, case) for case in self.cases)
        return any(files.record_directory.is_dir() for files in case_files)


class DicomRecord(ConfigSection):
    """Describes a prediction in a DICOM format, from whose file `evaluate` restores the voxels."""

    shape: list[int]
    affine: list[list[float]]
    """With `shape`, the grid of the prediction, which a structure set does not define."""
    frames: list[list[Any]]
    """The SOPInstanceUID, the frame number and the z index of each source image."""
    labels_by_segment: dict[str, list[int]]
    """The labels that each segment unites, by name. It is empty for an image."""
    header_fingerprint: dict[str, Any] | None
    """Identifies the files that provided the patient's attributes. None means there were none."""


class CompletionRecord(MarkerRecord):
    """Describes the prediction of one case."""

    FILE = ".finished.json"
    # The keys of versions 2 and 3 have defaults.
    FORMAT = StoredFormat("completion record", [dict, dict])

    source: str
    """The path of the first input's file, or of its store."""
    input_identities: Annotated[dict[str, Any], Field(alias="inputs")]
    """By group, a value that changes whenever the input changes."""
    input_digests: dict[str, str] = {}
    """By group, a digest of the input's values."""
    files: list[FileName] = []
    digests: dict[FileName, str] = {}
    """By file name, the SHA-256 of the content that `predict` wrote."""
    pending_digests: dict[FileName, str] = {}
    """By file name, the SHA-256 of each file that is being moved into the directory."""
    is_complete: bool = True
    is_training_scan: Annotated[bool, Field(alias="trained_on")]
    patient_keys: list[str] | None = None
    """The hashed keys of the case's patient. It is None in a record of format 1."""
    training_patient_keys: list[str] = []
    """The entries of `patient_keys` that a training case also has."""
    resampled_spacing: list[float] | None = None
    """The x, y, z spacing to which the scan was resampled to match the training spacing."""
    dicom: DicomRecord | None = None

    def has_same_scan(self, other_record: Self) -> bool:
        """Return whether the records have the same source path, identities or input digests."""
        return (
            self.source == other_record.source
            or self.input_identities == other_record.input_identities
            or self.input_digests == other_record.input_digests
        )

    def has_modified_files(self, files: CaseFiles) -> bool:
        """Return whether a recorded file differs from the content that `predict` wrote."""
        return any(
            compute_file_digest(path) not in (digest, self.pending_digests.get(name))
            for name, digest in self.digests.items()
            if (path := files.get_path(name)).exists()
        )

    def add_missing_digests(self, files: CaseFiles) -> Self:
        """Return a copy with a digest for every file.

        A record of format 1 has no digests. It was written after its files, so a file with a later
        modification time has been edited.
        """
        record_time = (files.record_directory / self.FILE).stat().st_mtime_ns
        digests = {
            name: "modified" if path.stat().st_mtime_ns > record_time else compute_file_digest(path)
            for name in self.files
            if name not in self.digests and (path := files.get_path(name)).exists()
        }
        return self.model_copy(update={"digests": self.digests | digests})


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file, or of all files in a directory."""
    if path.is_dir():
        entries = [(entry.name, compute_file_digest(entry)) for entry in sorted(path.iterdir())]
        return hashlib.sha256(ascii(entries).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def publish_files(
    staged_paths: Mapping[str, Path],
    files: CaseFiles,
    record: CompletionRecord,
    old_record: CompletionRecord | None,
    overwrite: bool,
) -> None:
    """Move the staged files to their paths, remove outdated files, and write `record` last.

    Args:
        staged_paths: The new files, by their recorded name.
        files: The locations of the case's files.
        record: The new completion record, without `files` and `digests`.
        old_record: The current record of the case.
        overwrite: Whether a file that the user created or edited may be replaced.

    Raises:
        PipelineError: If such a file conflicts with a new file, in which case nothing is changed.
    """
    new_digests = {name: compute_file_digest(path) for name, path in staged_paths.items()}
    old_digests = old_record.digests if old_record else {}
    pending_digests = old_record.pending_digests if old_record else {}
    old_identities = old_record.input_identities if old_record and old_record.is_complete else None
    is_current = old_identities == record.input_identities
    paths = {name: files.get_path(name) for name in old_digests | pending_digests | new_digests}
    actual_digests = {
        name: compute_file_digest(path) for name, path in paths.items() if path.exists()
    }
    replaceable_files = {
        name
        for name, digest in actual_digests.items()
        if overwrite
        or digest in (old_digests.get(name), pending_digests.get(name), new_digests.get(name))
    }
    # An edit remains valid as long as the prediction that it corrects is unchanged.
    user_files = new_digests.keys() & actual_digests.keys() - replaceable_files
    if conflicts := sorted(
        paths[name].relative_to(files.directory)
        for name in user_files
        if not (name in old_digests and (is_current or old_digests[name] == new_digests[name]))
    ):
        raise PipelineError(
            f"{format_names(conflicts)} in {files.directory} was edited or not written by "
            "`predict`, and the new prediction would replace it. Move it, or pass -y to replace it."
        )
    new_stems = {split_output_name(name)[0] for name in new_digests}
    # The current maps of earlier runs are retained.
    digests = new_digests | {
        name: digest
        for name, digest in old_digests.items()
        if is_current and name in actual_digests and split_output_name(name)[0] not in new_stems
    }
    # If the process is killed below, this record still identifies the files that `predict` wrote.
    interim_digests = old_digests | {name: actual_digests[name] for name in replaceable_files}
    digest_fields = {"digests": interim_digests, "pending_digests": new_digests}
    interim_record = record.model_copy(update=digest_fields | {"is_complete": False})
    interim_record.write_record(files.record_directory)
    if old_record and old_record.input_digests != record.input_digests and not overwrite:
        # These files cannot be recomputed, because their input has changed or was not recorded.
        names = (name for name in replaceable_files if actual_digests[name] != digests.get(name))
        outdated_paths = sorted(paths[name] for name in names)
        for directory in {path.parent for path in outdated_paths}:
            move_to_superseded(path for path in outdated_paths if path.parent == directory)
    for name in replaceable_files - digests.keys():
        remove_path(paths[name])
    for name, staged_path in staged_paths.items():
        if name not in user_files:
            if staged_path.is_dir():
                remove_path(paths[name])
            paths[name].parent.mkdir(exist_ok=True)
            staged_path.replace(paths[name])
    final_record = record.model_copy(update={"files": list(digests), "digests": digests})
    final_record.write_record(files.record_directory)
