"""Formatting and parsing of byte sizes."""

import pytest

from pipeline.core.units import format_bytes, parse_bytes


@pytest.mark.parametrize("byte_count", [1, 999, 1000, 1023, 1024, 1_023_900, 5 << 30, 3 << 40])
def test_formatted_size_round_trips_to_three_digits(byte_count):
    formatted_size = format_bytes(byte_count)
    assert "e+" not in formatted_size
    assert parse_bytes(formatted_size) == pytest.approx(byte_count, rel=0.005)
