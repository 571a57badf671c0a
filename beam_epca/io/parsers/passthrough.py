"""Passthrough fields: their types, and the conversion of values to those types."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.binary_ids import is_binary_type, parse_binary_ids
from beam_epca.data.ids import format_values, remove_float_suffix
from beam_epca.data.schema import LINE_CONTAINERS, InputSchema
from beam_epca.data.strings import is_in, match_regex, normalize_strings, set_null_where
from beam_epca.io.parsers.numbers import MISSING_VALUE_TOKENS, to_numbers
from beam_epca.io.parsers.validator import RowValidator

# An integer in its only spelling, of up to 20 digits. "007" and "+7" would lose their spelling.
INTEGER_PATTERN = r"^(0|-?[1-9]\d{0,19})$"
INTEGER_DECIMAL_TYPE = pa.decimal128(20)
# Text that a float would not preserve, such as the code "007", or a long integer id.
NON_FLOAT_PATTERN = r"^(\+|-?0\d|-?\d{16,}$)"


def read_passthrough(
    table: pa.Table, row_ids: pa.Array | None, schema: InputSchema, validator: RowValidator
) -> pa.StructArray | None:
    """Return the passthrough fields of `table`, and reject the records that have another type.

    For events the result is None. Their user is validated here, and converted from the row id
    once the events are grouped.
    """
    arrays = []
    for field in schema.passthrough:
        values = table[field.name].combine_chunks()
        # A line's invalid number has become infinity.
        is_unchecked = schema.container in LINE_CONTAINERS and pa.types.is_floating(values.type)
        if schema.format == "events" and values.type != field.type:
            values = row_ids
        elif schema.container == "text" or is_unchecked:
            values = normalize_strings(format_values(values))
        converted = convert_values(values, field.type, schema.decimal)
        if converted.null_count > values.null_count:
            if schema.format == "events":
                is_missing = np.asarray(values.is_null())
            else:
                is_missing = is_in(format_values(values), [*MISSING_VALUE_TOKENS, None])
            reason = f"has a value in {field.name} that is not {field.type}, the inferred type"
            validator.reject_rows(np.asarray(converted.is_null()) & ~is_missing, reason)
        arrays.append(converted)
    if schema.format == "events":
        return None
    return pa.StructArray.from_arrays(arrays, schema.passthrough_names)


def convert_values(values: pa.Array, data_type: pa.DataType, decimal: str = "") -> pa.Array:
    """Return `values` as `data_type`. A string that is not such a number or boolean becomes null.

    Raises:
        ValueError: If any other value cannot be converted.
    """
    if values.type == data_type:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), data_type)
    if data_type == pa.string():
        return format_values(values)
    if values.type != pa.string():
        return values.cast(data_type)
    if is_binary_type(data_type):
        return parse_binary_ids(values, data_type)
    if pa.types.is_integer(data_type):
        return _parse_integers(remove_float_suffix(values), data_type)
    if pa.types.is_floating(data_type):
        numbers = to_numbers(values, decimal)
        return pa.array(numbers, mask=~np.isfinite(numbers)).cast(data_type)
    if pa.types.is_boolean(data_type):
        values = set_null_where(~is_in(values, ["true", "false"]), values)
    return values.cast(data_type)


def infer_text_type(texts: pa.Array, decimal: str = "") -> pa.DataType:
    """Return int64 or float64 if all of `texts` are such numbers or missing, and else string."""
    texts = normalize_strings(texts)
    texts = texts.filter(~is_in(texts, [*MISSING_VALUE_TOKENS, None]))
    if not len(texts):
        return pa.string()
    if not _parse_integers(texts, pa.int64()).null_count:
        return pa.int64()
    is_float = np.isfinite(to_numbers(texts, decimal)) & match_regex(texts, r"\d")
    is_float &= ~match_regex(texts, NON_FLOAT_PATTERN)
    return pa.float64() if is_float.all() else pa.string()


def find_common_type(data_types: Collection[pa.DataType]) -> pa.DataType:
    """Return a type to which `convert_values` converts all of these scalar types."""
    distinct_types = set(data_types) - {pa.null()}
    if distinct_types == {pa.int64(), pa.float64()}:
        return pa.float64()
    if len(distinct_types) > 1:
        return pa.string()
    return next(iter(distinct_types), pa.null())


def _parse_integers(strings: pa.Array, data_type: pa.DataType) -> pa.Array:
    with suppress(pa.ArrowInvalid):
        integers = strings.cast(data_type)
        if integers.cast(pa.string()).equals(strings):
            return integers
    strings = set_null_where(~match_regex(strings, INTEGER_PATTERN), strings)
    # An integer that overflows formats to another string.
    integers = strings.cast(INTEGER_DECIMAL_TYPE).cast(data_type, safe=False)
    return pc.if_else(pc.equal(integers.cast(pa.string()), strings), integers, None)
