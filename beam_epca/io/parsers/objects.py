"""Convert Python objects, such as dicts from BigQuery or Beam rows, to Arrow tables."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from numbers import Number
from operator import itemgetter, length_hint
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from beam_epca.errors import InputError, Setting
from beam_epca.io.parsers.nested import build_entry_lists
from beam_epca.io.parsers.numbers import is_numeric_type

# The field name of a row that is a sequence, and so has no field names.
LIST_FIELD = "values"
# The field name of the key of a `(key, ids)` pair.
KEY_FIELD = "key"
# The field name of the entries of a row that is a dict from id to value.
DICT_FIELD = "{id: value}"
LIST_TYPES = (list, tuple, set, frozenset, np.ndarray)
# Tags a column of mixed types, converted to text, in which more than half of the values were
# numbers. Arrow infers `string` for Python text, so `large_string` is otherwise unused.
MIXED_NUMERIC_TYPE = pa.large_string()


def to_record(row: Any) -> Mapping[str, Any]:
    """Return a row's fields by name. A list, array or other sequence becomes `LIST_FIELD`.

    A `(key, ids)` pair becomes `KEY_FIELD` and `LIST_FIELD`.

    Raises:
        InputError: If `row` is text, a sparse matrix, or not iterable.
    """
    if isinstance(row, Mapping):
        return row
    if hasattr(row, "_asdict"):
        return row._asdict()
    if is_keyed_row(row):
        key, values = row
        is_collection = isinstance(values, (Mapping, *LIST_TYPES))
        return {KEY_FIELD: key, LIST_FIELD: values if is_collection else list(values)}
    if isinstance(row, LIST_TYPES):
        return {LIST_FIELD: row}
    if isinstance(row, pa.StructScalar | pa.ListScalar):
        return to_record(row.as_py())
    if isinstance(row, pa.Array):
        return {LIST_FIELD: row.to_pylist()}
    if hasattr(row, "to_dict") and list(row.index) != list(range(len(row))):
        # A row of a pandas DataFrame, indexed by column label.
        return row.to_dict()
    if isinstance(row, str | bytes):
        raise InputError(
            f"rows must be dicts, Beam rows or lists, not {type(row).__name__}; ParseVisits reads "
            "lines of text"
        )
    if isinstance(row, Iterable) and not sp.issparse(row):
        return {LIST_FIELD: list(row)}
    raise InputError(f"rows must be dicts, Beam rows or lists, not {type(row).__name__}")


def is_keyed_row(row: Any) -> bool:
    """Return whether `row` is a key and a collection, as `GroupByKey` outputs."""
    if type(row) is not tuple or len(row) != 2:
        return False
    return isinstance(row[1], Iterable) and not isinstance(row[1], str | bytes)


def convert_to_table(rows: Any) -> pa.Table:
    """Convert an Arrow, pandas or Polars table, or one column of lists or structs, to a table.

    Raises:
        InputError: If a column name is repeated, or a column has values of several types.
    """
    try:
        if hasattr(rows, "columns") or hasattr(rows, "schema"):
            table = pa.table(rows)
        else:
            array = pa.chunked_array([rows] if isinstance(rows, pa.Array) else rows)
            if pa.types.is_struct(array.type):
                table = pa.Table.from_struct_array(array)
            else:
                table = pa.table({LIST_FIELD: array})
    except (pa.ArrowException, ValueError) as error:
        raise InputError(
            f"the table cannot be converted to Arrow ({error}); each column needs a unique name "
            "and one type"
        ) from None
    if MIXED_NUMERIC_TYPE not in table.schema.types:
        return table
    # In a typed table, `large_string` is ordinary text and must not be read as the tag.
    fields = [
        field.with_type(pa.string()) if field.type == MIXED_NUMERIC_TYPE else field
        for field in table.schema
    ]
    return table.cast(pa.schema(fields))


def estimate_record_size(record: Mapping[str, Any]) -> int:
    """Return the approximate number of fields, list elements and characters in `record`."""
    return 1 + len(record) + sum(map(length_hint, record.values()))


def build_record_batch(
    records: Sequence[Mapping[str, Any]], role_fields: Sequence[str] | None = None
) -> pa.RecordBatch:
    """Transpose at least one record into a record batch, with one column per field.

    Args:
        records: The rows.
        role_fields: For `build_dict_batch`, which converts records whose fields differ.

    Raises:
        InputError: If the fields differ, and the records are not dicts from id to value.
    """
    names = list(records[0])
    if not names or set(map(len, records)) != {len(names)}:
        return build_dict_batch(records, role_fields)
    try:
        columns = [list(map(itemgetter(name), records)) for name in names]
    except KeyError:
        return build_dict_batch(records, role_fields)
    arrays = [build_array(column) for column in columns]
    return pa.record_batch(arrays, [format_value(name) for name in names])


def build_dict_batch(
    records: Sequence[Mapping[str, Any]], role_fields: Sequence[str] | None
) -> pa.RecordBatch:
    """Return a record batch with the entries of `{id: value}` dicts in `DICT_FIELD`.

    Args:
        records: The rows.
        role_fields: The keys that become columns instead, such as that of the row id. None if the
            read settings rule out such dicts.

    Raises:
        InputError: If `role_fields` is None, or a value is not a number.
    """
    if role_fields is None:
        raise create_field_mismatch_error()
    columns = {name: build_array([record.get(name) for record in records]) for name in role_fields}
    if role_fields:
        records = [
            {key: value for key, value in record.items() if key not in columns}
            for record in records
        ]
    entry_lists = _build_entry_array(records)
    if entry_lists is None:
        raise create_field_mismatch_error()
    return pa.record_batch(columns | {DICT_FIELD: entry_lists})


def create_field_mismatch_error() -> InputError:
    """Return the error for rows whose field names differ."""
    return InputError(
        "all rows need the same fields; use None for a missing value, or 0. Dicts from id to value "
        "may differ if they have only numbers, besides ",
        Setting("id_column"),
        " and ",
        Setting("label_column"),
        "; a (key, dict) pair is always read as such",
    )


def build_array(values: list[Any]) -> pa.Array:
    """Convert `values` to an array of the type that Arrow infers, or to text if there is none.

    Dicts from id to number, and lists of `(id, number)` tuples, become lists of entries.
    """
    if _starts_with_entries(values):
        entry_lists = _build_entry_array(values)
        if entry_lists is not None:
            return entry_lists
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):
        return _build_mixed_array(values)


def _starts_with_entries(values: list[Any]) -> bool:
    """Return whether the first value that is not None or [] is a dict, or a list of tuples."""
    for value in values:
        if type(value) is list and value:
            return type(value[0]) is tuple
        if value is not None and type(value) is not list:
            return isinstance(value, Mapping)
    return False


def _build_entry_array(values: Sequence[Any]) -> pa.Array | None:
    """Return each of `values` as a list of entries, or None unless all have ids and numbers."""
    try:
        entry_lists = [
            value.items() if isinstance(value, Mapping) else value or () for value in values
        ]
        entries = list(chain.from_iterable(entry_lists))
        if set(map(len, entries)) - {2}:
            return None
        numbers = pa.array(list(map(itemgetter(1), entries)))
    except (TypeError, ValueError, KeyError, OverflowError):
        return None
    if entries and not is_numeric_type(numbers.type):
        return None
    ids = build_array(list(map(itemgetter(0), entries)))
    return build_entry_lists(ids, numbers, np.cumsum([0, *map(len, entry_lists)]))


def _build_mixed_array(values: list[Any]) -> pa.Array:
    """Convert values of several types to lists if any is a list, and otherwise to text."""
    if any(isinstance(value, LIST_TYPES) for value in values):
        lists = [list(value) if isinstance(value, LIST_TYPES) else [value] for value in values]
        elements = build_array(list(chain.from_iterable(lists)))
        return pa.ListArray.from_arrays(np.cumsum([0, *map(len, lists)]), elements)
    texts = pa.array(list(map(format_value, values)), pa.string())
    number_count = sum(isinstance(value, Number) for value in values)
    non_null_count = len(texts) - texts.null_count
    return texts.cast(MIXED_NUMERIC_TYPE) if 2 * number_count > non_null_count else texts


def format_value(value: Any) -> str | None:
    """Format one value of a column of mixed types, as `format_values` formats a typed column."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float | np.floating):
        if math.isnan(value):
            return None
        if float(value).is_integer():
            return str(int(value))
    return None if value is None else str(value)
