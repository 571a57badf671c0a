"""Parse CSV, TSV and whitespace-delimited records, which hold tables or events."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from beam_epca.data.arrays import Array
from beam_epca.data.blocks import RejectedRecords, Rows
from beam_epca.data.schema import InputSchema
from beam_epca.data.strings import (
    contains_any,
    find_bytes,
    get_bytes_and_offsets,
    match_regex,
    split_at_offsets,
)
from beam_epca.io.parsers.non_data_rows import MAX_ROLE_FIELDS, exclude_non_data_rows
from beam_epca.io.parsers.numbers import MISSING_VALUE_TOKENS, to_numbers
from beam_epca.io.parsers.records import count_fields
from beam_epca.io.parsers.tables import convert_table_to_rows
from beam_epca.io.parsers.validator import RowValidator

# Arrow's CSV reader spends kilobytes and microseconds on each column of each block, so a table
# with this many fields is split with NumPy instead.
MIN_WIDE_FIELD_COUNT = 2_000
# Arrow is fastest on CSV blocks that fit the CPU cache, but a block must also be large enough to
# amortize its overhead per column.
MIN_CSV_BLOCK_BYTES = 2**19
MIN_CSV_BLOCK_BYTES_PER_FIELD = 2**11
# An empty record, or only whitespace, such as ` \t\n`.
BLANK_RECORD_PATTERN = r"^\s*$"


def parse_delimited(
    records: pa.Array,
    schema: InputSchema,
    validator: RowValidator,
    min_wide_field_count: int = MIN_WIDE_FIELD_COUNT,
) -> tuple[Rows, RejectedRecords]:
    """Return the valid rows and the rejected records of a table or an event log.

    Args:
        records: Strings that each end in a line feed.
        schema: The input schema.
        validator: The validator of `records`.
        min_wide_field_count: A table with this many fields bypasses Arrow's CSV reader.
    """
    is_table = schema.format == "table"
    records = _remove_padding(records, schema.delimiter)
    if is_table and len(schema.fields) == 1:
        # With only one field, a blank line would be parsed as a missing value.
        validator.skip_rows(match_regex(records, BLANK_RECORD_PATTERN))
    records = _clear_excluded_records(records, validator)

    table = None
    matrix = None
    if is_table and len(schema.fields) >= min_wide_field_count:
        records = _enforce_field_count(records, schema, validator)
        table, matrix = _split_wide_records(records, schema)

    # Clean input needs one attempt. Each further attempt tolerates more errors, and is slower.
    numeric_fields = list(schema.columns)
    if schema.weight_column:
        numeric_fields.append(schema.weight_column)
    if table is None:
        table = _read_csv(records, schema, numeric_fields)
    if table is None:
        records = _enforce_field_count(records, schema, validator)
        table = _read_csv(records, schema, numeric_fields)
    if table is None:
        table = _read_csv(records, schema, numeric_fields=[])
    if table is None:
        validator.reject_rows(match_regex(records, '"'), "has unbalanced quotes")
        table = _read_csv(_clear_excluded_records(records, validator), schema, numeric_fields=[])

    exclude_non_data_rows(records, table, schema, validator)
    return convert_table_to_rows(table, schema, validator, matrix)


def _read_csv(records: pa.Array, schema: InputSchema, numeric_fields: list[str]) -> pa.Table | None:
    """Return one table row per record, or None if Arrow's CSV reader cannot produce that.

    `numeric_fields` are parsed as float64, and the other used fields as strings.
    """
    text, offsets = get_bytes_and_offsets(records)
    column_types = dict.fromkeys(schema.used_fields, pa.string())
    column_types |= dict.fromkeys(numeric_fields, pa.float64())
    max_record_bytes = int(np.diff(offsets).max())
    block_bytes = max(
        MIN_CSV_BLOCK_BYTES,
        MIN_CSV_BLOCK_BYTES_PER_FIELD * len(schema.fields),
        2 * max_record_bytes,
    )
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(text),
            pyarrow.csv.ReadOptions(
                column_names=schema.fields,
                use_threads=False,
                block_size=min(block_bytes, len(text) + 1),
            ),
            pyarrow.csv.ParseOptions(
                delimiter=schema.delimiter,
                newlines_in_values=contains_any(records, '"'),
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=column_types,
                include_columns=list(column_types),
                null_values=MISSING_VALUE_TOKENS,
                decimal_point=schema.decimal or ".",
            ),
        )
    except pa.ArrowInvalid:
        return None
    return table if len(table) == len(records) else None


def _split_wide_records(
    records: pa.Array, schema: InputSchema
) -> tuple[pa.Table, Array] | tuple[None, None]:
    """Split all fields of all records into one string array, with no overhead per column.

    Returns:
        A table of the fields that are not features, as text, and the numbers with shape
        (record_count, column_count). Both are None if a quoted field contains a separator.
    """
    delimiter = schema.delimiter
    text, offsets = get_bytes_and_offsets(records)
    # Each delimiter or line feed terminates one field.
    terminators = find_bytes(text, lambda chunk: (chunk == ord(delimiter)) | (chunk == ord("\n")))
    field_indptr = np.searchsorted(terminators, offsets)
    is_empty_record = np.diff(offsets) == 1
    if not np.all(is_empty_record | (np.diff(field_indptr) == len(schema.fields))):
        return None, None

    # Deleting the terminators moves the end of field i back by i bytes.
    field_bytes = text.tobytes().translate(None, f"{delimiter}\n".encode())
    fields = split_at_offsets(field_bytes, terminators - np.arange(len(terminators)))
    is_empty_field = np.diff(terminators, prepend=-1) == 1
    index_by_name = {name: index for index, name in enumerate(schema.fields)}

    def take_fields(names: Sequence[str]) -> pa.Array:
        """Return these fields of each record in row-major order, with null for an empty field."""
        name_indices = [index_by_name[name] for name in names]
        # An empty record has only one field, so all its indices are multiplied by 0.
        indices = (field_indptr[:-1, None] + np.outer(~is_empty_record, name_indices)).ravel()
        return fields.take(pa.array(indices, mask=is_empty_field.take(indices)))

    matrix = to_numbers(take_fields(schema.columns), schema.decimal).reshape(len(records), -1)
    text_fields = schema.used_fields[: MAX_ROLE_FIELDS + len(schema.passthrough)]
    table = pa.table({name: take_fields([name]) for name in text_fields})
    return table, matrix


def _clear_excluded_records(records: pa.Array, validator: RowValidator) -> pa.Array:
    """Replace skipped and rejected records by empty lines, which keeps all record indices."""
    is_excluded = validator.is_skipped | validator.is_rejected
    return pc.if_else(is_excluded, "\n", records) if is_excluded.any() else records


def _remove_padding(records: pa.Array, delimiter: str) -> pa.Array:
    """Remove the whitespace that would make Arrow split `records` incorrectly."""
    if delimiter == " ":
        return _collapse_whitespace(records)
    # Arrow recognizes a quote only directly after the delimiter. The scan for one byte is faster.
    padded_quote = delimiter + ' "'
    if contains_any(records, '"') and contains_any(records, [padded_quote]):
        return pc.replace_substring(records, padded_quote, delimiter + '"')
    return records


def _collapse_whitespace(records: pa.Array) -> pa.Array:
    """Return `records` with one space between fields, and none at the start or the end."""
    text, offsets = get_bytes_and_offsets(records)
    if contains_any(records, "\t"):
        text = np.where(text == ord("\t"), np.uint8(ord(" ")), text)

    # Delete leading and repeated spaces. The first byte's neighbor is the final line feed.
    neighbors = np.roll(text, 1)
    is_redundant = (text == ord(" ")) & ((neighbors == ord(" ")) | (neighbors == ord("\n")))
    text, offsets = _delete_bytes(text, offsets, is_redundant)

    # Delete the one trailing space that may remain in a record.
    neighbors = np.roll(text, -1)
    is_redundant = (text == ord(" ")) & (neighbors == ord("\n"))
    text, offsets = _delete_bytes(text, offsets, is_redundant)
    return split_at_offsets(text.data, offsets[1:])


def _delete_bytes(text: Array, offsets: Array, mask: Array) -> tuple[Array, Array]:
    """Return `text` without the bytes in `mask`, and `offsets` adjusted to the result."""
    if not mask.any():
        return text, offsets
    return text[~mask], offsets - np.searchsorted(np.flatnonzero(mask), offsets)


def _enforce_field_count(
    records: pa.Array, schema: InputSchema, validator: RowValidator
) -> pa.Array:
    """Reject records with too few or too many fields, and drop surplus empty trailing fields.

    Returns:
        Records that are either empty lines or have exactly the fields of `schema`.
    """
    delimiter = schema.delimiter
    field_count = len(schema.fields)
    trimmed_records = pc.utf8_rtrim(records, delimiter + " \t\n")
    trimmed_field_counts = count_fields(trimmed_records, delimiter)
    has_too_few = count_fields(records, delimiter) < field_count
    has_too_many = trimmed_field_counts > field_count
    is_blank = np.diff(get_bytes_and_offsets(trimmed_records)[1]) == 0
    validator.skip_rows(has_too_few & is_blank)
    validator.reject_rows(has_too_few | has_too_many, f"does not have {field_count:,} fields")

    padding = pc.binary_repeat(delimiter, np.maximum(field_count - trimmed_field_counts, 0))
    # The last argument is the separator of the concatenation.
    padded_records = pc.binary_join_element_wise(trimmed_records, padding, "\n", "")
    return _clear_excluded_records(padded_records, validator)
