"""Convert Arrow tables to rows. The tables come from text, Parquet or Python objects."""

import json
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import Array, Sparse
from beam_epca.data.blocks import RejectedRecords, Rows
from beam_epca.data.ids import convert_ids, format_values, normalize_user_ids
from beam_epca.data.schema import InputSchema
from beam_epca.data.strings import normalize_strings, normalize_unicode
from beam_epca.errors import InputError
from beam_epca.io.parsers.id_lists import (
    build_sparse_matrix,
    build_visit_matrix,
    find_rows_with_errors,
    renumber_indices,
)
from beam_epca.io.parsers.item_patterns import extract_items
from beam_epca.io.parsers.nested import flatten_lists, is_spark_vector_type
from beam_epca.io.parsers.numbers import (
    MAX_ABS_VALUE,
    is_missing_or_out_of_range,
    is_out_of_range,
    to_numbers,
)
from beam_epca.io.parsers.passthrough import read_passthrough
from beam_epca.io.parsers.sparse_vectors import read_dense_spark_vectors, read_sparse_matrix
from beam_epca.io.parsers.timestamps import to_seconds
from beam_epca.io.parsers.validator import RowValidator, find_invalid_text

# An event time further in the future is rejected, since its window would stay open until then.
MAX_FUTURE_SECONDS = 24 * 60 * 60


def parse_table(table: pa.Table, schema: InputSchema) -> tuple[Rows, RejectedRecords]:
    """Return the valid rows and the rejected records of a table that has no source text.

    The text of a rejected record is its JSON representation.

    Raises:
        InputError: If a column's type cannot be converted as `schema` requires.
    """

    def format_rows(row_indices: Array) -> pa.Array:
        records = table.take(row_indices).to_pylist() if len(row_indices) else []
        return pa.array((json.dumps(record, default=str) for record in records), pa.string())

    validator = RowValidator(np.arange(len(table)), format_rows)
    try:
        return convert_table_to_rows(table, schema, validator)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(
            f"a column cannot be read as {schema.describe()} ({error}); ids and labels must be "
            "text or numbers, and a column must have one type throughout"
        ) from None


def convert_table_to_rows(
    table: pa.Table, schema: InputSchema, validator: RowValidator, matrix: Array | None = None
) -> tuple[Rows, RejectedRecords]:
    """Return the valid rows and the rejected records of `table`.

    An event becomes a row with one entry, whose row id is the user.

    Args:
        table: The used fields of `schema`, with one row per record.
        schema: The input schema.
        validator: The validator of the records.
        matrix: The numeric columns, shape (record_count, column_count), if already parsed.
    """
    row_ids = _read_row_ids(table, schema)
    labels = None
    if schema.label_column:
        labels = normalize_strings(format_values(table[schema.label_column]))
    if schema.time_column:
        validator.event_times = _read_event_times(table, schema.time_column, validator)
    if schema.passthrough:
        validator.passthrough = read_passthrough(table, row_ids, schema, validator)

    if schema.format == "table":
        if matrix is None:
            matrix = _read_dense_matrix(table, schema, validator)
        names = _get_column_names(schema)
        _reject_out_of_range_rows(matrix, names, validator)
        return validator.split_valid_rows(names, matrix, row_ids, labels)

    if schema.format == "events":
        validator.reject_rows(np.asarray(pc.is_null(row_ids)), "has no user")
        names, sparse_matrix = _read_event_matrix(table, schema, validator)
    elif schema.format == "sparse":
        names, sparse_matrix = read_sparse_matrix(table, schema, validator)
    else:
        ids, indptr = flatten_lists(table[schema.list_column])
        names, sparse_matrix = build_visit_matrix(ids, indptr, schema.counts)
    validator.reject_invalid_rows(find_rows_with_errors(sparse_matrix, find_invalid_text(names)))
    names = renumber_indices(names, sparse_matrix, schema, validator)
    return validator.split_valid_rows(names, sparse_matrix, row_ids, labels)


def describe_missing_time(time_column: str) -> str:
    """Return the reason for rejecting a record without a valid time in `time_column`."""
    return f"has no time in column {time_column}, such as 2027-01-31T23:59:00Z"


def _read_row_ids(table: pa.Table, schema: InputSchema) -> pa.Array | None:
    if schema.user_column:
        return normalize_user_ids(normalize_strings(convert_ids(table[schema.user_column])))
    if schema.id_column:
        return normalize_strings(format_values(table[schema.id_column]))
    return None


def _read_event_times(table: pa.Table, time_column: str, validator: RowValidator) -> Array:
    """Return the times in Unix seconds, and reject the rows whose time is invalid."""
    seconds = to_seconds(table[time_column].combine_chunks())
    # The comparison is false for NaN.
    has_time = seconds >= 0
    validator.reject_rows(~has_time, describe_missing_time(time_column))
    is_in_future = seconds > time.time() + MAX_FUTURE_SECONDS
    validator.reject_rows(is_in_future, "has a time over a day from now")
    return seconds


def _get_column_names(schema: InputSchema) -> pa.Array:
    """Return a table's column names. Positional columns are named by their index, from 1."""
    if not schema.vector_length:
        return normalize_unicode(pa.array(schema.columns, pa.string()))
    positions = schema.column_positions or np.arange(1, schema.vector_length + 1)
    return pa.array(positions).cast(pa.string())


def _reject_out_of_range_rows(matrix: Array, names: pa.Array, validator: RowValidator) -> None:
    """Reject the rows with text, infinity or too large a number, naming the first such column."""
    # These reductions ignore NaN, and allocate no mask for valid input.
    max_value = np.fmax.reduce(matrix, axis=None, initial=0)
    min_value = np.fmin.reduce(matrix, axis=None, initial=0)
    if max(max_value, -min_value) <= MAX_ABS_VALUE:
        return
    is_invalid = is_out_of_range(matrix)
    for column_index in np.flatnonzero(is_invalid.any(axis=0)):
        reason = f"has no finite number in column {names[column_index]}"
        validator.reject_rows(is_invalid[:, column_index], reason)


def _read_dense_matrix(table: pa.Table, schema: InputSchema, validator: RowValidator) -> Array:
    """Return a table's numbers, shape (row_count, column_count). Float32 input stays float32."""
    if schema.list_column:
        return _read_vector_column(table, schema, validator)
    table = table.select(schema.columns)
    column_types = set(table.schema.types)
    if all(map(_is_tensor_type, column_types)):
        return _copy_to_matrix(table, np.float32 if column_types == {pa.float32()} else np.float64)

    columns = table.columns
    if column_types == {pa.string()}:
        # Concatenate the columns, so that `to_numbers` is called once instead of once per column.
        columns = [pa.chunked_array([chunk for column in columns for chunk in column.chunks])]
    numbers = [to_numbers(column.combine_chunks(), schema.decimal) for column in columns]
    return np.concatenate(numbers).reshape(table.shape, order="F")


def _is_tensor_type(data_type: pa.DataType) -> bool:
    """Return whether `RecordBatch.to_tensor` supports columns of `data_type`."""
    return pa.types.is_floating(data_type) or pa.types.is_integer(data_type)


def _copy_to_matrix(table: pa.Table, dtype: type[np.floating]) -> Array:
    """Copy numeric columns to a column-major matrix, with one Arrow call per record batch."""
    matrix = np.empty(table.shape, dtype, order="F")
    start = 0
    for batch in table.to_batches():
        stop = start + len(batch)
        if stop > start:
            matrix[start:stop] = batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()
        start = stop
    return matrix


def _read_vector_column(table: pa.Table, schema: InputSchema, validator: RowValidator) -> Array:
    """Return the list column as a matrix, and reject the rows whose list has another length."""
    vector_length = schema.vector_length
    vectors = table[schema.list_column]
    if is_spark_vector_type(vectors.type):
        return read_dense_spark_vectors(vectors, schema, validator)
    values, indptr = flatten_lists(vectors)
    if values.type == pa.float32():
        numbers = values.to_numpy(zero_copy_only=False)
    else:
        numbers = to_numbers(values)
    has_valid_length = np.diff(indptr) == vector_length
    if has_valid_length.all():
        return numbers.reshape(len(table), vector_length)

    reason = f"does not have {vector_length:,} values in {schema.list_column}"
    validator.reject_rows(~has_valid_length, reason)
    matrix = np.zeros((len(table), vector_length), numbers.dtype)
    valid_numbers = numbers[has_valid_length.repeat(np.diff(indptr))]
    matrix[has_valid_length] = valid_numbers.reshape(-1, vector_length)
    return matrix


def _read_event_matrix(
    table: pa.Table, schema: InputSchema, validator: RowValidator
) -> tuple[pa.Array, Sparse]:
    """Return the item names, and a matrix that has each event's weight in a separate row."""
    if schema.weight_column:
        weights = to_numbers(table[schema.weight_column].combine_chunks(), schema.decimal)
        reason = f"has no finite number in column {schema.weight_column}"
        validator.reject_rows(is_missing_or_out_of_range(weights), reason)
    else:
        weights = np.ones(len(table), float if schema.counts else bool)
    items = table[schema.item_column].combine_chunks()
    if schema.item_pattern:
        items, is_unmatched = extract_items(items, schema.item_pattern)
        validator.skip_unmatched_events(is_unmatched)
    names, matrix = build_sparse_matrix(items, np.arange(len(table) + 1), weights)
    validator.reject_rows(np.diff(matrix.indptr) == 0, "has no item")
    return names, matrix
