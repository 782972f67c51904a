"""Recognizing and parsing DICOM files of any kind: images, structure sets and segmentations."""

__lazy_modules__ = ["pydicom", "pydicom.errors", "pydicom.uid"]

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from pydicom import dcmread
from pydicom.errors import InvalidDicomError
from pydicom.uid import ExplicitVRBigEndian, ExplicitVRLittleEndian, ImplicitVRLittleEndian

from pipeline.core.errors import PipelineError
from pipeline.io.formats.voxels import require_regular_file

_DICOM_SUFFIXES = (".dcm", ".ima", ".dicom")
_PREFIX_OFFSET, _PREFIX = 128, b"DICM"
# Without a preamble, a file starts with a low-numbered element of the group 0002 or 0008: its tag,
# and then an explicit VR or a short implicit length. The last alternative is big-endian.
_FIRST_ELEMENT_PATTERN = re.compile(
    rb"[\x02\x08]\0[\0-\x20]\0([A-Z]{2}|.\0\0\0)|\0\x08\0[\0-\x20][A-Z]{2}", re.DOTALL
)
_STANDARD_UID_PREFIX, _SIGNATURE_BYTES = b"1.2.840.10008.", 1024
_MAX_EAGER_VALUE_BYTES = 1024
_PLACEHOLDER_ID_PATTERN = re.compile(  # The input is lowercase and alphanumeric.
    r"0*|x+|na|(anon(ym(ous|i[sz]ed?)?)?|deidentified|unknown|none|null|no|removed|redacted|dummy)?"
    r"(patient)?(id)?"
)
# The pattern differs from that of `warnings.filterwarnings("ignore", module="pydicom")`, which
# would otherwise replace this entry with a user's filter that `handle_pydicom_errors` removes.
_PYDICOM_WARNING_FILTER = ("ignore", None, Warning, re.compile(r"pydicom\b"), 0)


class SeriesParser:
    """Parses similar files, and converts each value that they have in common only once.

    pydicom takes longer to convert the values that a reader uses than to parse the file.
    """

    def __init__(self) -> None:
        self._first_dataset: Any = None
        self._raw_elements: list[Any] = []
        self._converted_pairs: list[tuple[bytes, Any]] | None = None

    def read_dataset(self, path: Path) -> Any:
        """Call `read_dataset`, and insert the equal values that were accessed in the first file."""
        dataset = read_dataset(path)
        if self._first_dataset is None:
            self._first_dataset = dataset
            self._raw_elements = [raw for raw in dataset.values() if raw.is_raw and raw.value]
            return dataset
        if self._converted_pairs is None:
            pairs = (
                (raw.value, self._first_dataset.get_item(raw.tag)) for raw in self._raw_elements
            )
            self._converted_pairs = [pair for pair in pairs if not pair[1].is_raw]
        for raw_value, element in self._converted_pairs:
            if getattr(dataset.get_item(element.tag, keep_deferred=True), "value", 0) == raw_value:
                dataset[element.tag] = element
        return dataset


def is_dicom(path: Path) -> bool:
    """Return whether a file has a DICOM suffix or starts like DICOM, and is not a DICOMDIR."""
    if path.suffix.lower() in _DICOM_SUFFIXES:
        return True
    with suppress(OSError, PipelineError):
        return path.name.upper() != "DICOMDIR" and _has_dicom_signature(path)
    return False


def read_dataset(path: Path) -> Any:
    """Parse a DICOM file, with or without a preamble, and return its `pydicom.Dataset`.

    Large values are read, and all values are converted, on first access. Both this call and those
    accesses therefore belong in a `handle_pydicom_errors` block.
    """
    try:
        dataset = dcmread(require_regular_file(path), defer_size=_MAX_EAGER_VALUE_BYTES)
    except InvalidDicomError:
        has_element = bool(_FIRST_ELEMENT_PATTERN.match(_read_start(path)))
        dataset = dcmread(path, defer_size=_MAX_EAGER_VALUE_BYTES, force=has_element)
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, is_little_endian = dataset.original_encoding
        explicit_syntax = ExplicitVRLittleEndian if is_little_endian else ExplicitVRBigEndian
        syntax = ImplicitVRLittleEndian if is_implicit else explicit_syntax
        dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def is_localizer(header: Any) -> bool:
    """Return whether ImageType marks a `pydicom.Dataset` as a localizer (scout) image."""
    return "LOCALIZER" in (header.get("ImageType") or "")


def get_patient_id(header: Any) -> str | None:
    """Return the PatientID of a `pydicom.Dataset`, or None if it is empty or a placeholder."""
    patient_id = str(header.get("PatientID") or "").strip()
    return None if is_placeholder(patient_id) else patient_id


def is_placeholder(identifier: str) -> bool:
    """Return whether a PatientID or a PatientName is empty, or a value such as ANONYMOUS."""
    return bool(_PLACEHOLDER_ID_PATTERN.fullmatch(re.sub(r"[\W_]+", "", identifier.lower())))


@contextmanager
def handle_pydicom_errors() -> Iterator[None]:
    """Suppress pydicom's warnings in the block, and convert its exceptions to `PipelineError`.

    Files commonly have conformance errors that do not affect pixels. pydicom's validation covers
    few of these warnings, and `warnings.catch_warnings` is not thread-safe, since it restores a
    snapshot of the filters. Instead each block adds one filter entry and removes one, so that
    blocks can overlap in any order. The entry applies to all threads while any block is active.
    pydicom's logger still receives the messages.
    """
    (filters := cast(list[Any], warnings.filters)).insert(0, _PYDICOM_WARNING_FILTER)
    try:
        yield
    except (PipelineError, ImportError, MemoryError):
        raise
    except Exception as error:  # A corrupt value can raise any exception type in pydicom.
        if isinstance(error, OSError) and error.errno:
            raise PipelineError(f"cannot read or decode the file: {error.strerror}") from None
        if isinstance(error, NotImplementedError) and "Value Representation" not in str(error):
            raise PipelineError(f"the file uses an unsupported feature ({error})") from None
        cause = " ".join(str(error).split()).partition(" Use force=True")[0][:400]
        raise PipelineError(f"the file is corrupt or cannot be decoded ({cause})") from None
    finally:
        with suppress(ValueError):  # `warnings.resetwarnings` may have removed the entry.
            filters.remove(_PYDICOM_WARNING_FILTER)


def _has_dicom_signature(path: Path) -> bool:
    if (start := _read_start(path)).startswith(_PREFIX, _PREFIX_OFFSET):
        return True
    # Raw voxels can match the pattern too, but do not contain the UID of a SOP class.
    return bool(_FIRST_ELEMENT_PATTERN.match(start)) and _STANDARD_UID_PREFIX in start


def _read_start(path: Path) -> bytes:
    with require_regular_file(path).open("rb") as file:
        return file.read(_SIGNATURE_BYTES)
