"""Convert records whose types are not trusted, such as JSON messages, to rows.

Arrow infers one type for all values of a column, so one value can change how the others are read.
Here, the result for a value depends only on that value and on the role of its field.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from numbers import Integral, Real
from operator import itemgetter
from types import NoneType
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from beam_epca.data.arrays import Array, find_lists_with_any
from beam_epca.data.blocks import RejectedRecords, Rows
from beam_epca.data.schema import InputSchema
from beam_epca.data.strings import is_in
from beam_epca.io.parsers.nested import build_entry_lists
from beam_epca.io.parsers.numbers import to_numbers
from beam_epca.io.parsers.objects import LIST_TYPES
from beam_epca.io.parsers.tables import convert_table_to_rows
from beam_epca.io.parsers.timestamps import to_seconds
from beam_epca.io.parsers.validator import RowValidator

NUMBER_TYPES = (Real, Decimal, np.bool_)
ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
NESTED_TYPES = (dict, *LIST_TYPES)
# Replaces a value that is neither valid text nor a number.
INVALID_TEXT = "\ufffd"
# A larger float cannot represent every integer, so distinct ids may have been merged.
MAX_EXACT_FLOAT = 2**53

# Masks of the invalid records, each with its reason.
FieldErrors: TypeAlias = list[tuple[Array, str]]


def parse_records(
    records: Sequence[dict[str, Any]], schema: InputSchema, validator: RowValidator
) -> tuple[Rows, RejectedRecords]:
    """Return the valid rows and the rejected records.

    Args:
        records: At least one record. Each has the values of `schema.fields`, in that order.
        schema: The input schema, without a time column.
        validator: The validator of `records`.
    """
    columns = zip(*map(dict.values, records), strict=True)
    values_by_field = dict(zip(schema.fields, columns, strict=True))
    table, errors = convert_fields(values_by_field, schema)
    validator.reject_invalid_rows(errors)
    return convert_table_to_rows(table, schema, validator)


def convert_fields(
    values_by_field: Mapping[str, Sequence[Any]], schema: InputSchema
) -> tuple[pa.Table, FieldErrors]:
    """Return the used fields of `schema` as a table, and the masks of the invalid records.

    The elements of `get_number_fields` are float64, and all others are strings.
    """
    number_fields = get_number_fields(schema)
    arrays = {}
    errors: FieldErrors = []
    for name in schema.used_fields:
        values = values_by_field[name]
        if name == schema.list_column and has_entry_lists(schema):
            arrays[name] = _convert_entries(values, name, errors)
        elif name in (schema.list_column, schema.values_column):
            arrays[name] = _convert_lists(values, name, name in number_fields, errors)
        elif name in number_fields:
            arrays[name] = pa.array(_convert_numbers(values))
        else:
            arrays[name] = _convert_ids(values, np.arange(len(values) + 1), name, errors)
    return pa.table(arrays), errors


def get_number_fields(schema: InputSchema) -> set[str | None]:
    """Return the fields that contain numbers or lists of numbers, instead of ids or text."""
    number_fields = {*schema.columns, schema.weight_column, schema.values_column}
    if schema.format == "table":
        number_fields.add(schema.list_column)
    float_fields = {field.name for field in schema.passthrough if field.type == pa.float64()}
    return number_fields | (float_fields - {schema.user_column})


def has_entry_lists(schema: InputSchema) -> bool:
    """Return whether the list column has both the ids and their values."""
    return schema.format == "sparse" and not schema.values_column


def convert_times(values: Sequence[Any]) -> Array:
    """Return `values` in Unix seconds, with NaN for each one that is not a time."""
    return to_seconds(_build_number_array(values))


def _convert_lists(
    values: Sequence[Any], name: str, has_numbers: bool, errors: FieldErrors
) -> pa.Array:
    """Return a list array of numbers or of ids. None is an empty list."""
    is_scalar = np.array([value is not None and type(value) is not list for value in values])
    errors.append((is_scalar, f"has no list in {name}"))
    lists = [value if type(value) is list else [] for value in values]
    indptr = np.cumsum([0, *map(len, lists)])
    elements = list(chain.from_iterable(lists))
    if has_numbers:
        return pa.ListArray.from_arrays(indptr, _convert_numbers(elements))
    return pa.ListArray.from_arrays(indptr, _convert_ids(elements, indptr, name, errors))


def _convert_entries(values: Sequence[Any], name: str, errors: FieldErrors) -> pa.Array:
    """Return a list array of ids with numbers. None is an empty list."""
    entry_lists = list(map(_list_entries, values))
    is_invalid = np.array([entries is None for entries in entry_lists])
    errors.append((is_invalid, f"has no ids with values in {name}"))
    indptr = np.cumsum([0, *(len(entries or ()) for entries in entry_lists)])
    entries = list(chain.from_iterable(filter(None, entry_lists)))
    ids = _convert_ids(list(map(itemgetter(0), entries)), indptr, name, errors)
    numbers = _convert_numbers(list(map(itemgetter(1), entries)))
    return build_entry_lists(ids, pa.array(numbers), indptr)


def _list_entries(value: Any) -> list[Sequence[Any]] | None:
    """Return the (id, value) pairs of a dict or of a list of pairs, or None for another value."""
    if value is None:
        return []
    if isinstance(value, dict):
        return list(value.items())
    if type(value) is not list:
        return None
    pairs = [list(pair.values()) if isinstance(pair, dict) else pair for pair in value]
    is_valid = all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs)
    return pairs if is_valid else None


def _convert_ids(values: Sequence[Any], indptr: Array, name: str, errors: FieldErrors) -> pa.Array:
    """Return `values` as strings. Record i has those from `indptr[i]` to `indptr[i + 1]`."""
    ids = _convert_texts(values)
    reason = f"has a value in {name} that is neither valid text nor an exact number"
    errors.append((find_lists_with_any(is_in(ids, [INVALID_TEXT]), indptr), reason))
    return ids


def _convert_numbers(values: Sequence[Any]) -> Array:
    """Return `values` as float64, with NaN for a missing value and infinity for a non-number."""
    return to_numbers(_build_number_array(values))


def _build_number_array(values: Sequence[Any]) -> pa.Array:
    """Return `values` as float64 if all are plain numbers or None, and otherwise as strings."""
    if set(map(type, values)) <= {float, int, bool, NoneType}:
        with suppress(OverflowError):
            return pa.array(np.array(values, float))
    return pa.array(map(_format_number, values), pa.string())


def _convert_texts(values: Sequence[Any]) -> pa.Array:
    """Return `values` as strings, with `INVALID_TEXT` for each one that cannot be an id."""
    value_types = set(map(type, values)) - {NoneType}
    if value_types in ({str}, {int}):
        with suppress(OverflowError, ValueError):
            return pa.array(values).cast(pa.string())
    return pa.array(map(_format_text, values), pa.string())


def _format_number(value: Any) -> str | None:
    """Return text that `to_numbers` parses to exactly `float(value)`, if `value` is a number."""
    if not isinstance(value, NUMBER_TYPES):
        return _format_text(value)
    try:
        return repr(float(value))
    except (OverflowError, ValueError):
        return INVALID_TEXT


def _format_text(value: Any) -> str | None:
    """Return `value` as valid Unicode text, or `INVALID_TEXT`. None and NaN give None."""
    if value is None:
        return None
    if isinstance(value, NESTED_TYPES):
        return INVALID_TEXT
    try:
        if isinstance(value, NUMBER_TYPES):
            return _format_numeric_id(value)
        data = value if isinstance(value, bytes) else str(value).encode()
        return data.decode()
    except Exception:
        # Besides invalid Unicode, the `__str__` of an arbitrary object may raise any error.
        return INVALID_TEXT


def _format_numeric_id(number: Any) -> str | None:
    """Return `number` as `to_strings` formats a typed column: 101.0 is "101"."""
    if isinstance(number, bool | np.bool_):
        return "true" if number else "false"
    if isinstance(number, Integral | Decimal) and number == int(number):
        return str(int(number))
    number = float(number)
    if math.isnan(number):
        return None
    if abs(number) > MAX_EXACT_FLOAT:
        return INVALID_TEXT
    return str(int(number) if number.is_integer() else number)
