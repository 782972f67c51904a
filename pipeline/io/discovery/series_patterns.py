"""The option --series, which selects the series of each group in a DICOM export."""

import shlex
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from pipeline.core.errors import PipelineError, escape_line
from pipeline.io.discovery.dataset import describe_invalid_name
from pipeline.io.discovery.dicom_index import Series
from pipeline.io.discovery.naming import are_modalities_compatible, infer_modality

type SeriesPatterns = Mapping[str, str]
"""The pattern of each group. It has alternatives, separated by "|", in order of preference."""


def check_series_patterns(patterns: object) -> None:
    """Reject a value of the parameter `series` that does not map group names to patterns."""
    if not isinstance(patterns, Mapping):
        raise PipelineError(
            f'series: expected a dict such as {{"CT": "*thorax*"}}, got {patterns!r}'
        )
    for group, pattern in patterns.items():
        if not (isinstance(group, str) and isinstance(pattern, str) and pattern):
            raise PipelineError(f"series: expected two strings, got {group!r}: {pattern!r}")
        if message := describe_invalid_name(group):
            raise PipelineError(f"--series: {message}")


def match_series(group: str, pattern: str, candidates: Sequence[Series]) -> list[Series]:
    """Return the candidates that match the first alternative of `pattern` that has a match.

    If the name `group` implies a modality, an image of another modality never matches.
    """
    group_modality = infer_modality(None, [group])

    def is_compatible(series: Series) -> bool:
        modality = infer_modality(series.modality, [])
        is_known = group_modality and modality
        return not is_known or are_modalities_compatible(str(group_modality), str(modality))

    for alternative in pattern.split("|"):
        matches = [series for series in candidates if _matches_pattern(series, alternative)]
        if matches := list(filter(is_compatible, matches)):
            return matches
    return []


def describe_ambiguity(group: str, candidates: Sequence[Series], problem: str = "") -> str:
    """Return an error that lists `candidates`, each with the option that selects it."""
    lines = [f"{problem or f'{len(candidates)} series could be the group {group!r}'}. Select one:"]
    for series in candidates:
        pattern = _find_unique_pattern(series, candidates)
        lines.append(escape_line(f"--series {shlex.quote(f'{group}={pattern}')} for {series}"))
    if candidates[0].is_image:
        lines.append("Name each other image group to use as well, as in --series PET=PT.")
    else:
        lines.append("The pattern applies to all cases. Append '|*' to keep the others' files.")
    return "\n    ".join(lines)


def _list_keys(series: Series) -> list[str]:
    """Return the values that a pattern is compared with, the most widely applicable first."""
    file_name = series.files[0].name if series.kind == "segmentation" else ""
    return [series.modality, series.description, series.number, file_name, series.uid]


def _matches_pattern(series: Series, pattern: str) -> bool:
    pattern, keys = pattern.strip().casefold(), map(str.casefold, filter(None, _list_keys(series)))
    return any(key == pattern or fnmatchcase(key, pattern) for key in keys)


def _find_unique_pattern(series: Series, candidates: Sequence[Series]) -> str:
    """Return a key of `series` alone. A store records it, so it must not identify the patient."""
    for key in _list_keys(series):
        is_unique = [item for item in candidates if _matches_pattern(item, key)] == [series]
        if is_unique and "|" not in key and not series.patient.is_disclosed_by(key):
            return key
    return series.uid
