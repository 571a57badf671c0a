"""Convert timestamps, numbers and ISO 8601 text to Unix seconds."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import Array
from beam_epca.data.strings import normalize_strings
from beam_epca.io.parsers.numbers import to_numbers

# A date with an optional time and UTC offset, such as `2027-01-31`, `2027-01-31 23:59 UTC` or
# `2027-01-31T23:59:00.5+01:00`. The fraction of a second is not captured.
ISO_8601_PATTERN = (
    r"^(?P<date>\d{4}-\d\d-\d\d)(?:[T ](?P<hour>[01]\d|2[0-3]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d)(?:[.,]\d+)?)?"
    r" ?(?:Z|UTC|(?P<offset_sign>[-+])(?P<offset_hours>\d\d):?(?P<offset_minutes>\d\d)?)?)?$"
)
# The year 5138. A larger number is taken to be in one of the subsecond units.
MAX_UNIX_SECONDS = 1e11
SUBSECOND_UNITS = ("ms", "us", "ns")


def to_seconds(values: pa.Array) -> Array:
    """Return `values` in Unix seconds, with NaN for each one that is not a time.

    Args:
        values: Arrow timestamps or dates, ISO 8601 text, or Unix times in seconds, milliseconds,
            microseconds or nanoseconds. A time without a time zone is in UTC.
    """
    if pa.types.is_temporal(values.type):
        microseconds = values.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        return to_numbers(microseconds) / 1e6
    # Copy, because the result of `to_numbers` may be a read-only view of Arrow memory.
    seconds = np.array(to_numbers(values))
    is_text = np.isinf(seconds)
    if is_text.any():
        parsed_seconds = _parse_iso_8601(normalize_strings(values.cast(pa.string())))
        seconds = np.where(is_text, parsed_seconds, seconds)
    for _ in SUBSECOND_UNITS:
        seconds[seconds > MAX_UNIX_SECONDS] /= 1000
    return seconds


def _parse_iso_8601(texts: pa.Array) -> Array:
    groups = pc.extract_regex(texts, ISO_8601_PATTERN)

    def parse_group(name: str) -> Array:
        # An optional group that did not match is empty, and the padding makes it 0.
        return to_numbers(pc.utf8_lpad(pc.struct_field(groups, name), 1, "0"))

    date_texts = pc.struct_field(groups, "date")
    dates = pc.strptime(date_texts, "%Y-%m-%d", "s", error_is_null=True)
    # Arrow parses February 30 as a day in March, so a valid date must format to the same text.
    is_valid_date = pc.equal(dates.cast(pa.date32()).cast(pa.string()), date_texts)
    date_seconds = to_numbers(pc.if_else(is_valid_date, dates, None).cast(pa.int64()))
    time_seconds = 3600 * parse_group("hour") + 60 * parse_group("minute") + parse_group("second")

    is_negative = np.asarray(pc.equal(pc.struct_field(groups, "offset_sign"), "-").fill_null(False))
    offset_seconds = 3600 * parse_group("offset_hours") + 60 * parse_group("offset_minutes")
    offset_seconds[is_negative] *= -1
    return date_seconds + time_seconds - offset_seconds
