"""Converting ids to strings, and matching the two formats of an integer id: 101 and 101.0."""

import logging
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import Array, find_indices
from beam_epca.data.binary_ids import format_binary_ids, is_binary_type
from beam_epca.data.strings import contains_any, match_regex, to_strings
from beam_epca.errors import InputError

# An integer that is formatted as a float. The group is the integer.
FLOAT_ID_PATTERN = r"^(-?\d+)\.0+$"


def convert_ids(ids: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return `ids` as strings, so that 101, 101.0, "101" and b"101" are one id.

    Raises:
        InputError: If a float is too large to be an exact integer, so ids may have been merged.
    """
    if pa.types.is_floating(ids.type):
        max_exact_integer = 2 ** (np.finfo(f"float{ids.type.bit_width}").nmant + 1)
        max_id = pc.max(pc.abs(ids.cast(pa.float64()))).as_py()
        if max_id is not None and max_id > max_exact_integer:
            raise InputError(
                f"the id {max_id:.0f} is a {ids.type.bit_width}-bit float, which rounds integers "
                f"above {max_exact_integer:,} and so merges distinct ids; "
                "store ids as integers or strings"
            )
    return format_values(ids)


def format_values(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return ids or labels of any type as strings, including UUIDs and arbitrary bytes."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if pa.types.is_dictionary(values.type):
        return format_values(values.dictionary).take(values.indices)
    return format_binary_ids(values) if is_binary_type(values.type) else to_strings(values)


def remove_float_suffix(ids: pa.Array) -> pa.Array:
    """Rewrite each "101.0" as "101". Return `ids` itself if no id has that form."""
    if not contains_any(ids, [".0"]) or not match_regex(ids, FLOAT_ID_PATTERN).any():
        return ids
    return pc.replace_substring_regex(ids, FLOAT_ID_PATTERN, r"\1")


def normalize_user_ids(user_ids: pa.Array) -> pa.Array:
    """Return the ids by which events are grouped, so that 101 and 101.0 are one user."""
    normalized_ids = remove_float_suffix(user_ids)
    if normalized_ids is not user_ids:
        _warn_normalized_user_ids()
    return normalized_ids


@cache
def _warn_normalized_user_ids() -> None:
    """Log the warning, once per process."""
    logging.getLogger("beam_epca").warning(
        "User ids that are written as floats, such as 101.0, are read as integers, such as 101"
    )


def find_column_indices(names: pa.Array, column_names: pa.Array) -> Array:
    """Return the index of each of `names` in `column_names`, or -1. 101.0 also matches 101."""
    indices = find_indices(names, column_names)
    if np.all(indices >= 0):
        return indices
    integer_names = remove_float_suffix(names)
    integer_column_names = remove_float_suffix(column_names)
    if integer_names is names and integer_column_names is column_names:
        return indices
    return np.where(indices >= 0, indices, find_indices(integer_names, integer_column_names))
