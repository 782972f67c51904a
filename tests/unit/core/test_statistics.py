"""Blockwise statistics, compared with NumPy."""

import numpy as np
import pytest

from pipeline.core.statistics import (
    Statistics,
    compute_block_percentiles,
    compute_histogram_percentiles,
)

DTYPES = ["uint8", "int8", "int16", "uint16", "int32", "float32", "float64"]


def generate_values(dtype, value_count=300_000):
    values = np.random.default_rng(0).normal(20, 30, value_count)
    return (np.abs(values) if dtype[0] == "u" else values).clip(-120, 120).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_merged_statistics_equal_numpy(dtype):
    values = generate_values(dtype)
    merged_statistics = sum(
        map(Statistics.from_array, np.split(values, [0, 7, 200_000])), Statistics()
    )
    values = values.astype(np.float64)
    assert merged_statistics.count == values.size
    assert (merged_statistics.minimum, merged_statistics.maximum) == (values.min(), values.max())
    assert (merged_statistics.mean, merged_statistics.std) == pytest.approx(
        (values.mean(), values.std()), rel=1e-12
    )


def test_std_is_accurate_with_large_offset():
    values = 1e9 + generate_values("float64")
    assert Statistics.from_array(values).std == pytest.approx(values.std(), rel=1e-9)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value_count", [1, 2, 1001, 300_000])
def test_percentiles_equal_numpy(dtype, value_count):
    values, percentile_ranks = generate_values(dtype, value_count), [0, 0.5, 37.3, 50, 99.5, 100]
    expected_percentiles = np.percentile(values.astype(np.float64), percentile_ranks)
    actual_percentiles = compute_block_percentiles(
        lambda: np.array_split(values, 3), percentile_ranks
    )
    np.testing.assert_allclose(actual_percentiles, expected_percentiles, rtol=1e-6)
    if histogram := Statistics.from_array(values).histogram:
        np.testing.assert_allclose(
            compute_histogram_percentiles(histogram, percentile_ranks), expected_percentiles
        )
