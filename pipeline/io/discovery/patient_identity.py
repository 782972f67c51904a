"""The identifiers of a DICOM patient, and the detection of them in a name or a description."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any, Self

from pipeline.io.formats.dicom_files import get_patient_id, is_placeholder

_MIN_SUBSTRING_LENGTH = 4  # A shorter component of a name, such as "Li", must match a full word.
_MIN_TRUNCATED_LENGTH = 6  # File systems and exporters truncate long names.
_TRANSLITERATIONS = (
    str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "å": "aa", "æ": "ae", "ø": "oe"}),
    str.maketrans(
        {"æ": "ae", "ø": "o", "ł": "l", "đ": "d", "\N{LATIN SMALL LETTER DOTLESS I}": "i"}
    ),
)


@dataclass(frozen=True, repr=False)
class PatientIdentity:
    """PatientID, PatientName and PatientBirthDate. They exist only in memory during discovery."""

    patient_id: str | None
    name: str
    birth_date: str

    @classmethod
    def from_header(cls, header: Any) -> Self:
        name, birth_date = (
            str(header.get(key) or "") for key in ("PatientName", "PatientBirthDate")
        )
        return cls(get_patient_id(header), name, birth_date)

    def is_disclosed_by(self, text: str) -> bool:
        """Return whether `text` contains the birth date, or a component of the name.

        A name that has a digit and equals PatientID is a pseudonym, such as STS_002.
        """
        return self._has_birth_date(text) or self._has_name(text)

    def _has_birth_date(self, text: str) -> bool:
        if len(date := re.sub(r"\D", "", self.birth_date)) != 8:
            return False
        month, day, digits = date[4:6], date[6:], re.sub(r"\D", "", text)
        return any(
            form in digits
            for year in (date[:4], date[2:4])
            for form in (year + month + day, day + month + year, month + day + year)
        )

    def _has_name(self, text: str) -> bool:
        is_pseudonym = self.name.strip("^ ") == self.patient_id and re.search(r"\d", self.name)
        if is_pseudonym or is_placeholder(self.name):
            return False
        name, words = unicodedata.normalize("NFC", self.name.casefold()), _split_letters(text)
        candidates = set()
        for spelling in {name, *map(name.translate, _TRANSLITERATIONS)}:
            components = _split_letters(spelling)
            candidates |= {*components, "".join(components), "".join(reversed(components))}
        prefixes = tuple(word for word in words if len(word) >= _MIN_TRUNCATED_LENGTH)
        return any(
            name.startswith(prefixes)
            or (name in "".join(words) if len(name) >= _MIN_SUBSTRING_LENGTH else name in words)
            for name in candidates
            if len(name) > 1 or not name.isascii()
        )


def _split_letters(text: str) -> list[str]:
    """Return the runs of letters in `text`, case-folded and without diacritics."""
    characters = unicodedata.normalize("NFKD", text.casefold())
    base_text = "".join(item for item in characters if not unicodedata.combining(item))
    return re.findall(r"[^\W\d_]+", base_text)
