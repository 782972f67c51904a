"""The table of a store's structures that `prepare` and `inspect` show."""

from collections import defaultdict
from collections.abc import Sequence

from pipeline.core.errors import format_names
from pipeline.io.store.store import Store
from pipeline.runtime.console import log_table

_STATUS_TITLES = {"absent": "absent in", "not-drawn": "not drawn in", None: "missing in"}


def log_structure_table(store: Store, cases: Sequence[str]) -> None:
    """Log a row for each structure, with its label values and those of `cases` that lack it."""
    rows = []
    for group, table in store.structure_tables.items():
        group_cases = [case for case in cases if group in store.list_groups(case)]
        missing_cases = {name: defaultdict[str, list[str]](list) for name in table.labels_by_name}
        for case in group_cases:
            for name, status in store.list_missing_structures(case, group).items():
                missing_cases[name][_STATUS_TITLES[status]].append(case)
        regions = table.regions
        for name, label in table.labels_by_name.items():
            overlap_labels = [value for value in regions.get(name, ()) if value != label]
            case_count = len(group_cases) - sum(map(len, missing_cases[name].values()))
            notes = (
                f"{key} {format_names(names, 3)}" for key, names in missing_cases[name].items()
            )
            overlap_text = format_names(overlap_labels) if overlap_labels else ""
            rows.append([group, name, label, overlap_text, case_count, "; ".join(notes)])
    if rows:
        log_table(["group", "structure", "value", "overlap values", "cases", "other cases"], rows)
