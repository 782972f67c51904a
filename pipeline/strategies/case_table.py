"""Parsing of `strategy.case_table`, a CSV file with the patient and stratum of each case."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from pipeline.core.errors import PipelineError, add_error_context, format_names, suggest_name
from pipeline.io.files import read_text

type _Row = list[str]
_MISSING_VALUE_PATTERN = re.compile(r"|n/?a|nan|null|[-?]+|#(n/a|[a-z/0]+[!?])")
_MAX_HEADER_ROW = 50


def read_case_table(
    path: Path, case_column: str | None, column_names: Sequence[str], cases: Sequence[str]
) -> dict[str, dict[str, str]]:
    """Read columns of a case table. Letter case and extra spaces in their values are ignored.

    Args:
        path: The CSV file, with commas, semicolons or tabs.
        case_column: The column of case names, or None for the column that has most of `cases`.
        column_names: The columns to read.
        cases: The cases that must have a value in each of those columns.

    Returns:
        The values by column name and then by case. Rows of other cases are included, because they
        identify the patients of scans that are predicted later.

    Raises:
        PipelineError: If a column, a row or a value is missing or ambiguous.
    """
    text = read_text(path)
    with add_error_context(str(path)):
        header, rows = _parse_table(text, [*column_names, *filter(None, [case_column])])
        rows_by_case = _group_rows(header, rows, case_column, cases)
        return {name: _read_column(header, rows_by_case, name, cases) for name in column_names}


def _parse_table(text: str, column_names: Sequence[str]) -> tuple[_Row, list[_Row]]:
    """Return the normalized header and the rows below it, padded to its length.

    The header is the last row that contains all of `column_names`, with any supported delimiter.
    """
    longest_row: _Row = []
    for delimiter in ",;\t":
        try:
            rows = list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise PipelineError(f"not valid CSV: {error}") from None
        for index, row in reversed(list(enumerate(rows[:_MAX_HEADER_ROW]))):
            header = list(map(_normalize_value, row))
            if all(_normalize_value(name) in header for name in column_names):
                for name in column_names:
                    if header.count(_normalize_value(name)) > 1:
                        raise PipelineError(f"the table has two columns named '{name}'")
                return header, [row + [""] * (len(header) - len(row)) for row in rows[index + 1 :]]
            longest_row = max([cell.strip() for cell in row if cell.strip()], longest_row, key=len)
    header = list(map(_normalize_value, longest_row))
    name = min(column_names, key=lambda name: _normalize_value(name) in header)
    raise PipelineError(f"the table has no column '{name}'. {suggest_name(name, longest_row)}")


def _group_rows(
    header: _Row, rows: Sequence[_Row], case_column: str | None, cases: Collection[str]
) -> Mapping[str, list[_Row]]:
    """Return `rows` by normalized case name, and raise if any of `cases` has none."""
    case_names = set(map(_normalize_case_name, cases))

    def count_matches(column_index: int) -> int:
        return len(case_names.intersection(_normalize_case_name(row[column_index]) for row in rows))

    candidate_indices = [header.index(_normalize_value(case_column))] if case_column else None
    key_index = max(candidate_indices or range(len(header)), key=count_matches)
    rows_by_case: dict[str, list[_Row]] = {}
    for row in rows:
        rows_by_case.setdefault(_normalize_case_name(row[key_index]), []).append(row)
    if missing_cases := [case for case in cases if _normalize_case_name(case) not in rows_by_case]:
        raise PipelineError(
            f"the column '{header[key_index]}' has no row for {format_names(missing_cases)}; its "
            f"values are {format_names(filter(None, rows_by_case), 3)}. A spreadsheet drops "
            "leading zeros unless the column is text."
        )
    return rows_by_case


def _read_column(
    header: _Row, rows_by_case: Mapping[str, list[_Row]], name: str, cases: Sequence[str]
) -> dict[str, str]:
    """Return the column `name` by case. Each of `cases` must have one unambiguous value in it."""
    index, value_by_case = header.index(_normalize_value(name)), {}
    for case in cases:
        rows = rows_by_case[_normalize_case_name(case)]
        if any(any(row[len(header) :]) for row in rows):
            lengths = f"{max(map(len, rows))} > {len(header)}"
            raise PipelineError(f"the row of {case} has more values than the header ({lengths})")
        cells = sorted({_normalize_value(row[index]) for row in rows})
        if len(cells) > 1 or _MISSING_VALUE_PATTERN.fullmatch(cells[0]):
            value_text = f"two values ({format_names(cells)})" if len(cells) > 1 else "none"
            raise PipelineError(f"{case} needs one value of '{name}', and has {value_text}")
        value_by_case[case] = cells[0]
    first_values: dict[str, str] = {}
    for cell in value_by_case.values():
        if (first_value := first_values.setdefault(cell.lstrip("0"), cell)) != cell:
            raise PipelineError(f"'{name}' has both {first_value} and {cell}; use only one")
    for case, rows in rows_by_case.items():
        if case and not _MISSING_VALUE_PATTERN.fullmatch(cell := _normalize_value(rows[0][index])):
            value_by_case.setdefault(case, cell)
    return value_by_case


def _normalize_case_name(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip())


def _normalize_value(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).split()).casefold()
