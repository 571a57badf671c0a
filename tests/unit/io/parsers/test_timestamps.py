"""Converting the values of a time column to Unix seconds."""

import numpy as np
import pyarrow as pa
import pytest

from beam_epca.io.parsers.timestamps import to_seconds


def test_to_seconds_parses_text_and_returns_nan_for_invalid_values():
    equivalent_texts = [
        "2023-11-14T22:13:20Z",
        "2023-11-14 22:13:20",
        " 2023-11-14T23:43:20.5+01:30 ",
        "2023-11-14T17:13:20-0500",
        "2023-11-14 22:13:20 UTC",
        "1700000000",
        "1700000000000",
    ]
    invalid_texts = ["2023-02-30T00:00:00", "14/11/2023", "2023-11-14T25:00", "", None]
    actual = to_seconds(pa.array([*equivalent_texts, "2023-11-14", *invalid_texts]))
    expected = [1.7e9] * len(equivalent_texts) + [1_699_920_000] + [np.nan] * len(invalid_texts)
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize(
    "values",
    [pa.array([1.7e18]), pa.array([17 * 10**11], pa.timestamp("ms", "Asia/Tokyo"))],
    ids=["nanoseconds", "timestamp"],
)
def test_to_seconds_converts_numbers_and_timestamps(values):
    assert to_seconds(values).tolist() == [1.7e9]
