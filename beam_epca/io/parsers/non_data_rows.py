"""Detect delimited records that are not data: repeated headers, separator lines, totals, notes."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from beam_epca.data.arrays import Array
from beam_epca.data.schema import InputSchema
from beam_epca.data.strings import (
    contains_any,
    get_bytes_and_offsets,
    is_in,
    match_regex,
    normalize_strings,
)
from beam_epca.io.parsers.validator import RowValidator

# `InputSchema.used_fields` starts with the fields that have a role. A table has at most an id, a
# label and a time.
MAX_ROLE_FIELDS = 3
# Among records without values: an empty line, or a separator line such as `----,---`.
SEPARATOR_LINE_PATTERN = "^\n$|--"
# The first field of a row of totals, such as `Total`, `"Subtotal:"` or `GRAND TOTALS`.
TOTAL_FIELD_PATTERN = r'(?i)^"?(grand |sub)?totals?:?"?'
# Each record that this module excludes starts with one of the first bytes, or has a delimiter or
# one of the last bytes before its line feed.
CANDIDATE_FIRST_BYTES = b'\n"TtGgSs'
CANDIDATE_LAST_BYTES = b' \t"\n-'


def exclude_non_data_rows(
    records: pa.Array, table: pa.Table, schema: InputSchema, validator: RowValidator
) -> None:
    """Skip repeated headers, blank records and separator lines. Reject totals and notes.

    Args:
        records: Strings that each end in a line feed.
        table: The parsed fields, with one row per record.
        schema: The input schema of a table or an event log.
        validator: The validator of `records`, which is updated.
    """
    validator.skip_rows(_find_repeated_headers(table, schema))
    match_records = _create_candidate_matcher(records, schema.delimiter)
    delimiter = re.escape(schema.delimiter)
    # Only delimiters, whitespace, quotes and dashes, such as `,,""` or `-,-`.
    no_values_pattern = rf'^[-\s"{delimiter}]*$'
    has_no_values = match_records(no_values_pattern)
    if schema.format != "table":
        validator.skip_rows(has_no_values)
        return

    # In a table, a record whose fields are all empty or `-` is a row of missing values. The only
    # such row with dashes is ambiguous if it directly follows the header.
    follows_skipped_record = np.roll(validator.is_skipped, 1)
    validator.skip_rows(has_no_values & match_records(SEPARATOR_LINE_PATTERN))
    has_only_dashes = has_no_values & ~validator.is_skipped & match_records("-")
    if schema.header and np.count_nonzero(has_only_dashes) == 1:
        reason = "has only dashes, so it may be a row of units or of missing values; delete it"
        validator.reject_rows(has_only_dashes & follows_skipped_record, reason)

    if len(schema.fields) <= 2:
        return
    validator.reject_rows(match_records(TOTAL_FIELD_PATTERN + delimiter), "is a row of totals")
    if schema.fields[0] not in schema.used_fields:
        # All fields but the first are empty, such as `Source: survey,,,`.
        first_field_only_pattern = rf'^("[^"]*"|[^{delimiter}]*)[\s{delimiter}]*$'
        is_note = match_records(first_field_only_pattern) & ~has_no_values
        validator.reject_rows(is_note, "holds only a note")


def _find_repeated_headers(table: pa.Table, schema: InputSchema) -> Array:
    """Return a mask of the rows that repeat the header, as in concatenated files."""
    no_rows = np.zeros(len(table), bool)
    names = [name for name in schema.used_fields[:MAX_ROLE_FIELDS] if name in schema.header]
    # A field that was parsed as numbers cannot contain its name.
    if not names or any(table[name].type != pa.string() for name in names):
        return no_rows
    # One matching field is sufficient evidence only if no other field is used.
    if len(names) == 1 and names != schema.used_fields:
        return no_rows
    is_header = np.ones(len(table), bool)
    for name in names:
        values = table[name].combine_chunks()
        if not contains_any(values, [name]):
            return no_rows
        is_header &= is_in(normalize_strings(values), [name])
    return is_header


def _create_candidate_matcher(records: pa.Array, delimiter: str) -> Callable[[str], Array]:
    """Return a function that maps a pattern to the mask of the matching candidate records.

    Candidates are selected by their first and last byte, so that the regular expressions run on
    few records of clean input.
    """
    text, offsets = get_bytes_and_offsets(records)
    first_bytes = text.take(offsets[:-1])
    # The byte before each record's line feed.
    last_bytes = text.take(offsets[1:] - 2, mode="clip")
    candidate_indices = np.flatnonzero(
        np.isin(last_bytes, list(delimiter.encode() + CANDIDATE_LAST_BYTES))
        | np.isin(first_bytes, list(CANDIDATE_FIRST_BYTES))
    )

    def match_records(pattern: str) -> Array:
        mask = np.zeros(len(records), bool)
        mask[candidate_indices] = match_regex(records.take(candidate_indices), pattern)
        return mask

    return match_records
