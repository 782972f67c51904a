"""Case selection: the grammar of the config keys `subset` and `validation`, and of --cases."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from pipeline.core.errors import PipelineError, add_error_context, suggest_name
from pipeline.io.files import read_text

CaseSelector = int | str
_RANGE_PATTERN = re.compile(r"(-?\d*):(-?\d*)")


def select_cases(
    cases: Sequence[str],
    selectors: CaseSelector | Sequence[CaseSelector],
    allow_relative_paths: bool = False,
) -> list[str]:
    """Return the selected cases in sorted order.

    Args:
        cases: The names of all cases.
        selectors: Case names, indices, `start:end` ranges, or paths of files with one name per
            line. A selector that starts with ~ excludes its cases. If there are only exclusions,
            they apply to all cases.
        allow_relative_paths: Whether a file's path may be relative to the working directory.

    Raises:
        PipelineError: If a selector is ambiguous or matches no case.
    """
    nfc_by_case = {case: _normalize_unicode(case) for case in sorted(cases)}
    inclusions, exclusions = [], []
    for selector in [selectors] if isinstance(selectors, int | str) else selectors:
        if isinstance(selector, str) and selector.startswith("~") and selector not in nfc_by_case:
            if selector.startswith("~/") and not Path(selector[1:]).is_file():
                raise PipelineError(f"'{selector}': ~ denotes an exclusion. Use the absolute path.")
            exclusions += _resolve_selector(selector[1:], nfc_by_case, allow_relative_paths)
        else:
            inclusions.append(_resolve_selector(selector, nfc_by_case, allow_relative_paths))
    return sorted(set[str]().union(*(inclusions or [list(nfc_by_case)])).difference(exclusions))


def select_cases_from_option(cases: Sequence[str], selectors: Sequence[str]) -> list[str]:
    """Return the cases that --cases selects, or raise `PipelineError` if there are none."""
    with add_error_context("--cases"):
        if not (selected_cases := select_cases(cases, selectors, allow_relative_paths=True)):
            raise PipelineError(f"the selection {list(selectors)} matches no cases")
    return selected_cases


def _resolve_selector(
    selector: CaseSelector, cases: dict[str, str], allow_relative_paths: bool
) -> list[str]:
    """Return the cases of one selector. `cases` maps the sorted names to their NFC forms."""
    if isinstance(selector, int):
        indexed_case = list(cases)[selector] if -len(cases) <= selector < len(cases) else None
        if str(selector) in cases and indexed_case not in (None, str(selector)):
            raise PipelineError(
                f"{selector} is the name of one case and the index of another ('{indexed_case}'). "
                f"Write '{selector}' in quotes for the name, or '{selector}:{selector + 1}'."
            )
        if indexed_case is None and str(selector) not in cases:
            raise PipelineError(f"there is no index {selector} among {len(cases)} cases")
        return [indexed_case or str(selector)]
    if selector in cases:
        return [selector]
    normal_form = _normalize_unicode(selector)
    if matches := [case for case in cases if not case.isascii() and cases[case] == normal_form]:
        return matches
    if match := _RANGE_PATTERN.fullmatch(selector):
        bounds = [int(bound) if bound.strip("-") else None for bound in match.groups()]
        if any(bound and abs(bound) > len(cases) for bound in bounds):
            raise PipelineError(f"the range {selector} exceeds the {len(cases)} cases")
        return list(cases)[slice(*bounds)]
    if not (Path(selector).is_file() and (allow_relative_paths or Path(selector).is_absolute())):
        hint = suggest_name(selector, cases)
        raise PipelineError(f"'{selector}' is neither a case nor a file of case names. {hint}")
    return _read_case_file(selector, cases)


def _read_case_file(path: str, nfc_by_case: dict[str, str]) -> list[str]:
    listed_cases, cases_by_normal_form = [], {nfc_by_case[case]: case for case in nfc_by_case}
    for line_number, line in enumerate(read_text(Path(path)).splitlines(), 1):
        # A spreadsheet pads a row with separators, and quotes a name that contains one.
        cell = line.strip(" \t\xa0,;")
        cell = cell[1:-1].replace('""', '"').strip() if re.fullmatch('".*"', cell) else cell
        if cell:
            matched_case = cases_by_normal_form.get(_normalize_unicode(cell))
            if (case_name := line.strip() if line.strip() in nfc_by_case else matched_case) is None:
                raise PipelineError(
                    f"{path}, line {line_number}: there is no case '{cell}'. Each line is one "
                    f"name, with no header. {suggest_name(cell, nfc_by_case)}"
                )
            listed_cases.append(case_name)
    if not listed_cases:
        raise PipelineError(f"{path} lists no cases")
    return listed_cases


def _normalize_unicode(name: str) -> str:
    """Return the NFC form of `name`. macOS file names use NFD, but typed input uses NFC."""
    return unicodedata.normalize("NFC", name)
