"""Parse JSON Lines: one object per line.

Arrow's reader takes a range of lines with one type for each field, and fails as a whole. A range
that fails is split, and only the few lines around each irregular one are decoded one at a time.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from beam_epca.data.arrays import Array, iter_slices
from beam_epca.data.blocks import RejectedRecords, Rows
from beam_epca.data.ids import convert_ids
from beam_epca.data.schema import InputSchema
from beam_epca.data.strings import WHITESPACE, get_bytes_and_offsets, match_regex
from beam_epca.errors import InputError
from beam_epca.io.parsers.mixed_records import (
    ARROW_TYPES,
    convert_fields,
    get_number_fields,
    has_entry_lists,
)
from beam_epca.io.parsers.nested import flatten_lists, is_list_type
from beam_epca.io.parsers.numbers import to_numbers
from beam_epca.io.parsers.tables import convert_table_to_rows
from beam_epca.io.parsers.validator import RowValidator

OBJECT_LINE_PATTERN = r"^[ \t]*\{.*\}\s*$"
# The types of a range come from this many of its first lines.
TYPE_SAMPLE_LINES = 4
# A range that fails at an unknown line is split into this many parts. One that fails within this
# many lines is faster to decode than to split.
SPLIT_COUNT = 16
MAX_UNSPLIT_LINES = 64
# Arrow is fastest on blocks that fit the CPU cache.
JSON_BLOCK_BYTES = 2**20
# The end of an error message such as "JSON parse error: Invalid value. in row 109".
ERROR_ROW = re.compile(r" in row (\d+)$")
# In larger batches, decoded records live long enough to trigger full garbage collections.
MAX_DECODED_LINES = 1_000


class _ParsedLines(NamedTuple):
    """The indices of some lines, and a table with their used fields."""

    line_indices: Array
    table: pa.Table


def parse_json_lines(
    lines: pa.Array, schema: InputSchema, validator: RowValidator
) -> tuple[Rows, RejectedRecords]:
    """Return the valid rows and the rejected records of `lines`, which each end in a line feed."""
    is_pending = ~validator.is_skipped
    parts: list[_ParsedLines] = []
    # Arrow would read each key of a map as a separate field.
    if not has_entry_lists(schema):
        indices = np.flatnonzero(_find_object_lines(lines) & is_pending)
        object_lines = lines if len(indices) == len(lines) else lines.take(indices)
        parts += _read_regular_ranges(object_lines, indices, schema)
    if len(parts) == 1 and len(parts[0].table) == len(lines):
        return convert_table_to_rows(parts[0].table, schema, validator)

    for part in parts:
        is_pending[part.line_indices] = False
    parts = [part._replace(table=_normalize_types(part.table, schema)) for part in parts]
    parts += _decode_lines(lines, np.flatnonzero(is_pending), schema, validator)
    # A line of the preamble is in no part, and becomes a row of nulls.
    row_indices = np.full(len(lines), -1)
    line_indices = np.concatenate([part.line_indices for part in parts])
    row_indices[line_indices] = np.arange(len(line_indices))
    table = pa.concat_tables([part.table for part in parts])
    table = table.take(pa.array(row_indices, mask=row_indices < 0))
    return convert_table_to_rows(table, schema, validator)


def decode_object(line: str) -> dict[str, Any] | None:
    """Return the fields of `line`, or None if it is not one JSON object."""
    try:
        record = json.loads(line.strip(WHITESPACE))
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _find_object_lines(lines: pa.Array) -> Array:
    """Return a mask of the lines that start and end like an object.

    If such lines are valid JSON together, no object spans two of them.
    """
    text, offsets = get_bytes_and_offsets(lines)
    is_object = text.take(offsets[:-1]) == ord("{")
    is_object &= text.take(offsets[1:] - 2, mode="clip") == ord("}")
    other_indices = np.flatnonzero(~is_object)
    is_object[other_indices] = match_regex(lines.take(other_indices), OBJECT_LINE_PATTERN)
    return is_object


def _read_regular_ranges(
    lines: pa.Array, line_indices: Array, schema: InputSchema
) -> Iterator[_ParsedLines]:
    """Yield the ranges of `lines` that Arrow can read. `line_indices` identify the lines."""
    pending_ranges = [(0, len(lines))]
    while pending_ranges:
        start, stop = pending_ranges.pop()
        if start == stop:
            continue
        try:
            yield _ParsedLines(line_indices[start:stop], _read_range(lines[start:stop], schema))
        except (pa.ArrowInvalid, InputError) as error:
            retry_ranges = _split_failed_range(lines[start:stop], str(error))
            pending_ranges += [(start + part.start, start + part.stop) for part in retry_ranges]


def _split_failed_range(lines: pa.Array, message: str) -> list[slice]:
    """Return the smaller ranges of `lines` to read after a failure with this error `message`."""
    line_count = len(lines)
    if line_count <= MAX_UNSPLIT_LINES:
        return []
    # Arrow counts the rows of each block, and does not locate every error.
    match = ERROR_ROW.search(message)
    if not match or lines.nbytes > JSON_BLOCK_BYTES:
        return list(iter_slices(line_count, max(line_count // SPLIT_COUNT + 1, MAX_UNSPLIT_LINES)))
    invalid_index = min(int(match[1]), line_count - 1)
    if invalid_index < MAX_UNSPLIT_LINES:
        return [slice(MAX_UNSPLIT_LINES, line_count)]
    return [slice(0, invalid_index), slice(invalid_index + 1, line_count)]


def _read_range(lines: pa.Array, schema: InputSchema) -> pa.Table:
    """Return one row for each of `lines`.

    Raises:
        ArrowInvalid: If a line is invalid, or has other types than the first ones.
        InputError: If an id is a float that may have been rounded.
    """
    records = [decode_object(line) or {} for line in lines[:TYPE_SAMPLE_LINES].to_pylist()]
    number_fields = get_number_fields(schema)
    arrow_types = {}
    for name in schema.used_fields:
        values = [record.get(name) for record in records]
        is_list = name in (schema.list_column, schema.values_column)
        arrow_types[name] = _choose_type(values, is_list, name in number_fields)

    text, offsets = get_bytes_and_offsets(lines)
    block_bytes = max(JSON_BLOCK_BYTES, 2 * int(np.diff(offsets).max()))
    table = pyarrow.json.read_json(
        pa.BufferReader(pa.py_buffer(text)),
        pyarrow.json.ReadOptions(use_threads=False, block_size=block_bytes),
        pyarrow.json.ParseOptions(
            explicit_schema=pa.schema(arrow_types), unexpected_field_behavior="ignore"
        ),
    )
    if len(table) != len(lines):
        raise pa.ArrowInvalid("a line has several objects")
    # An escaped surrogate gives invalid UTF-8.
    table.validate(full=True)
    for name in set(arrow_types) - number_fields:
        if arrow_types[name] in (pa.float64(), pa.list_(pa.float64())):
            _normalize_column(table[name].combine_chunks(), has_numbers=False)
    return table


def _choose_type(values: list[Any], is_list: bool, has_numbers: bool) -> pa.DataType:
    """Return the Arrow type of a field, from the first scalar among its sampled `values`."""
    if is_list:
        elements = [value[0] for value in values if isinstance(value, list) and value]
        return pa.list_(_choose_type(elements, False, has_numbers))
    value_type = next((type(value) for value in values if type(value) in ARROW_TYPES), None)
    if has_numbers and value_type in (int, None):
        return pa.float64()
    return ARROW_TYPES[value_type or str]


def _normalize_types(table: pa.Table, schema: InputSchema) -> pa.Table:
    """Return `table` with the types that `convert_fields` gives."""
    number_fields = get_number_fields(schema)
    return pa.table(
        {
            name: _normalize_column(table[name].combine_chunks(), name in number_fields)
            for name in schema.used_fields
        }
    )


def _normalize_column(column: pa.Array, has_numbers: bool) -> pa.Array:
    if is_list_type(column.type):
        elements, indptr = flatten_lists(column)
        return pa.ListArray.from_arrays(indptr, _normalize_column(elements, has_numbers))
    return pa.array(to_numbers(column)) if has_numbers else convert_ids(column)


def _decode_lines(
    lines: pa.Array, line_indices: Array, schema: InputSchema, validator: RowValidator
) -> Iterator[_ParsedLines]:
    """Yield the lines at `line_indices` in at least one part, and reject the invalid ones."""

    def expand_mask(indices: Array, mask: Array) -> Array:
        line_mask = np.zeros(len(lines), bool)
        line_mask[indices] = mask
        return line_mask

    for indices in np.array_split(line_indices, len(line_indices) // MAX_DECODED_LINES + 1):
        texts = lines.take(indices).to_pylist()
        records = list(map(decode_object, texts))
        is_blank = np.array([not text.strip(WHITESPACE) for text in texts], bool)
        is_invalid = np.array([record is None for record in records], bool)
        validator.skip_rows(expand_mask(indices, is_blank))
        validator.reject_rows(expand_mask(indices, is_invalid), "is not a valid JSON object")
        values_by_field = {
            name: [record.get(name) if record else None for record in records]
            for name in schema.used_fields
        }
        table, errors = convert_fields(values_by_field, schema)
        for mask, reason in errors:
            validator.reject_rows(expand_mask(indices, mask), reason)
        yield _ParsedLines(indices, table)
