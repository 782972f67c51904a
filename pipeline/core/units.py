"""Parsing and formatting of byte sizes and durations."""

import re

from pipeline.core.errors import PipelineError, add_error_context

_QUANTITY_PATTERN = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d\d?)?)\s*([a-z]*)\s*")
_BYTES_PER_UNIT = {"": 1 << 30, "b": 1} | {
    prefix + suffix: base**exponent
    for exponent, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SECONDS_PER_UNIT = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


class _QuantityError(PipelineError, ValueError):
    """An invalid size or duration. As a `ValueError`, it is reported by pydantic with its key."""


def parse_bytes(text: str | float) -> int:
    """Parse a size. A number without a unit is GiB, "512MB" is decimal and "512 mib" is binary."""
    return round(_parse_quantity(text, _BYTES_PER_UNIT, "a size such as 24 (GiB), 512MB or 32GiB"))


def parse_seconds(text: str | float) -> float:
    """Parse a duration. A number without a unit is seconds."""
    return _parse_quantity(text, _SECONDS_PER_UNIT, "a duration such as 90s, 20min, 1.5h or 2d")


def parse_bytes_option(option_name: str, text: str | float) -> int:
    """Parse a size, and raise a `PipelineError` that names `option_name` if it is invalid."""
    with add_error_context(f"{option_name} {text}"):
        return parse_bytes(text)


def parse_seconds_option(option_name: str, text: str | float) -> float:
    """Parse a duration, and raise a `PipelineError` that names `option_name` if it is invalid."""
    with add_error_context(f"{option_name} {text}"):
        return parse_seconds(text)


def round_to_significant_digits(number: float, digit_count: int) -> float:
    return float(f"{number:.{digit_count}g}")


def format_bytes(byte_count: float) -> str:
    """Format a size with three significant digits and a binary unit."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if byte_count < 999.5:
            return f"{byte_count:.3g} {unit}"
        byte_count /= 1024
    return f"{byte_count:.3g} TiB"


def format_duration(seconds: float) -> str:
    """Format the completed seconds as m:ss, or as h:mm:ss from one hour."""
    total_minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(total_minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def _parse_quantity(text: str | float, unit_factors: dict[str, int], expected_format: str) -> float:
    match = _QUANTITY_PATTERN.fullmatch(str(text).lower())
    if not match or match[2] not in unit_factors or not float(match[1]):
        raise _QuantityError(f"expected {expected_format}")
    return float(match[1]) * unit_factors[match[2]]
