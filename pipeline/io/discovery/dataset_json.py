"""The parser of dataset.json, the description of a Decathlon or nnU-Net dataset.

Published files differ in how they write integers, and in whether labels map values to names or
names to values. The parser accepts all of these variants.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.core.errors import PipelineError
from pipeline.io.files import read_json
from pipeline.io.formats.registry import get_scan_stem

type Description = Mapping[str, Any]

REGION_PART_PREFIX = "part of "
"""The start of the name of a label that occurs only in regions."""
_INTEGER_PATTERN = re.compile(r"\s*([-+]?\d{1,18})(\.0*)?\s*")


class _JsonObject(dict[str, Any]):
    """A JSON object that retains the entries of repeated keys, which a dict would overwrite."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


@contextmanager
def open_description(directory: Path) -> Iterator[Description]:
    """Yield the content of dataset.json, and report errors in the block as errors in that file."""
    path = directory / "dataset.json"
    description = read_json(path, _JsonObject) if path.exists() else {}
    try:
        yield description
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = str(error) if isinstance(error, ValueError) else repr(error)
        raise PipelineError(f"{path} is not a Decathlon or nnU-Net description ({cause})") from None


def parse_integer(value: object) -> int | None:
    """Return 1 for each of 1, 1.0, "1", "01", "1.0" and " 1", and None for a non-integer."""
    match = _INTEGER_PATTERN.fullmatch(str(value))
    return int(match[1]) if match else None


def parse_cases(description: Description) -> list[tuple[str, list[str], str | None]]:
    """Return the name, the image paths and the label path of each listed case.

    If all images have the same file name, each case is named after its directory.
    """
    entries = description.get("training", []) + description.get("validation", [])
    image_paths = [entry["image"] for entry in entries]
    image_paths = [[paths] if isinstance(paths, str) else paths for paths in image_paths]
    case_names = [get_scan_stem(Path(paths[0])) for paths in image_paths]
    if len(set(case_names)) == 1 < len(case_names):
        case_names = [Path(paths[0]).parent.name for paths in image_paths]
    cases = zip(case_names, image_paths, (entry.get("label") for entry in entries), strict=True)
    named_entries = description.get("dataset", {}).items()
    return [*cases, *((name, entry["images"], entry["label"]) for name, entry in named_entries)]


def parse_labels(description: Description) -> tuple[dict[str, str], set[int] | None]:
    """Return the names by label value, and all declared values, including 0 and those of regions.

    A value that only occurs in regions is named after them, so that it can be matched by name.

    Raises:
        ValueError: If an entry has no integer value, or contradicts another entry.
    """
    label_names: dict[int, str] = {}
    values_by_name: dict[str, list[int]] = {}
    label_section = description.get("labels")
    for values, name in _parse_entries(label_section, "labels"):
        previous_values = values_by_name.setdefault(name, values)
        # If the values are the keys, several may have the same name, such as "unused".
        if previous_values != values and name in (label_section or ()):
            raise ValueError(f"labels assigns '{name}' the values {previous_values} and {values}")
        if len(values) == 1:
            _assign_name(label_names, values[0], name, "labels")
    declared_labels = {0}.union(label_names, *values_by_name.values()) if values_by_name else None
    for value in (declared_labels or set()) - {0, *label_names}:
        region_names = sorted(name for name, values in values_by_name.items() if value in values)
        label_names[value] = f"{REGION_PART_PREFIX}{' and '.join(region_names)}"
    return {str(value): label_names[value] for value in sorted(label_names)}, declared_labels


def parse_regions(description: Description) -> tuple[dict[str, list[int]], list[int | None]]:
    """Return the labels of each region in the declared order, and `regions_class_order`, if any.

    As in nnU-Net, there are regions only if an entry has several values. Every entry other than
    the background and the ignore label is then a region. An item of the order that is not an
    integer is None. Only planning uses the order, so an invalid one must not fail other commands.
    """
    entries = _parse_entries(description.get("labels"), "labels")
    if all(len(values) == 1 for values, _ in entries):
        return {}, []
    regions: dict[str, list[int]] = {}
    for values, name in entries:
        if values != [0] and not (name == "ignore" and len(values) == 1):
            regions[name] = sorted({*regions.get(name, ()), *values})
    if (json_order := description.get("regions_class_order")) is None:
        return regions, []
    items = json_order if isinstance(json_order, list) else [json_order]
    return regions, list(map(parse_integer, items))


def parse_channels(description: Description) -> dict[int, str]:
    """Return the modality of each channel, in order of the channel index."""
    key = "channel_names" if description.get("channel_names") else "modality"
    channels = description.get(key)
    if isinstance(channels, str):
        channels = [channels]
    if isinstance(channels, dict) and not any(map(_parse_values, [*channels, *channels.values()])):
        channels = list(channels.values())  # The keys are names, as in {"image": "CT"}.
    modalities: dict[int, str] = {}
    for (index,), name in _parse_entries(channels, key):
        _assign_name(modalities, index, name, key)
    return dict(sorted(modalities.items()))


def _assign_name(names: dict[int, str], value: int, name: str, section_key: str) -> None:
    if names.setdefault(value, name) != name:
        raise ValueError(f"{section_key} assigns {value} the names '{names[value]}' and '{name}'")


def _parse_values(value: object) -> list[int]:
    """Return an integer, or the integers of a region, as a sorted list. It is empty for a name."""
    numbers = set(map(parse_integer, value if isinstance(value, list) else [value]))
    return [] if None in numbers else sorted(number for number in numbers if number is not None)


def _parse_entries(mapping: Any, key: str) -> list[tuple[list[int], str]]:
    """Return (values, name) pairs. The Decathlon maps values to names, nnU-Net 2 the reverse."""
    if isinstance(mapping, list):  # Each item is a name or a pair.
        pairs = [pair[1] if isinstance(pair[1], list) else pair for pair in enumerate(mapping)]
    else:
        pairs = mapping.pairs if mapping else []
    entries = []
    for json_key, json_value in pairs:
        raw_values, name = json_key, json_value
        if _parse_values(name) and (not _parse_values(raw_values) or _has_name_keys(pairs, key)):
            raw_values, name = name, raw_values
        if not (values := _parse_values(raw_values)):
            raise ValueError(f"{key} has no integer in the entry {json_key!r}: {json_value!r}")
        number = parse_integer(name)
        entries.append((values, str(name).strip() if number is None else str(number)))
    return entries


def _has_name_keys(pairs: Sequence[Sequence[Any]], section_key: str) -> bool:
    """Return whether the keys are names, for an entry such as "11": 1 (tooth 11, label 1).

    The values are the column that has more integers, or else the one that is consecutive from 0
    or 1.
    """
    columns = [list(map(parse_integer, column)) for column in zip(*pairs, strict=True)]
    if columns[0] == columns[1] or any(isinstance(json_value, list) for _, json_value in pairs):
        return True
    key_rank, value_rank = (
        (-column.count(None), {*column, 0} == set(range(len({*column, 0})))) for column in columns
    )
    if key_rank == value_rank:
        raise ValueError(
            f"cannot determine which numbers are names in {section_key}. Add the entry "
            '"background": 0, or "0": "background", with the key-value order of the other entries'
        )
    return value_rank > key_rank
