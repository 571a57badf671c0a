"""Convert lists of ids to a sparse matrix, working per block or per distinct id, never per row."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from beam_epca.data.arrays import Array, Sparse, cast_matrix, reindex_columns
from beam_epca.data.ids import convert_ids
from beam_epca.data.schema import InputSchema
from beam_epca.data.strings import contains_any, is_in, match_regex, normalize_strings
from beam_epca.errors import Message, MessagePart, Setting
from beam_epca.io.parsers.validator import RowValidator, ValidationErrors

# Space, thin space and narrow no-break space.
DIGIT_GROUP_SEPARATORS = " \u2009\u202f"
# An integer with a space between groups of three digits, such as `24 409`.
GROUPED_INTEGER_PATTERN = f"^[0-9]{{1,3}}([{DIGIT_GROUP_SEPARATORS}][0-9]{{3}})+$"
# Any character but a digit, such as the space in `24 409`.
NON_DIGIT_PATTERN = "[^0-9]"
# A non-negative integer that fits int64 and has no leading zero, such as `0` or `120`.
COLUMN_INDEX_PATTERN = r"^(0|[1-9]\d{0,17})$"

# Maps distinct raw ids to column names. Null means that the id is dropped.
IdNormalizer: TypeAlias = Callable[[pa.Array], pa.Array]


def normalize_ids(ids: pa.Array, delimiter: str = "") -> pa.Array:
    """Return the column name of each id, or null for an empty id.

    Padding, quotes and a trailing `delimiter` are removed, and `24 409` becomes `24409`.
    """
    names = normalize_strings(ids, delimiter)
    if contains_any(names, DIGIT_GROUP_SEPARATORS):
        is_grouped = match_regex(names, GROUPED_INTEGER_PATTERN)
        digits = pc.replace_substring_regex(names, NON_DIGIT_PATTERN, "")
        names = pc.if_else(is_grouped, digits, names)
    return names


def build_sparse_matrix(
    ids: pa.Array, indptr: Array, values: Array, normalize: IdNormalizer = normalize_ids
) -> tuple[pa.Array, Sparse]:
    """Return the distinct column names, and a CSR matrix whose duplicate entries are not summed.

    Args:
        ids: The raw column id of each entry, of any type that `convert_ids` takes, shape (nnz,).
        indptr: The offsets of the rows in `ids`, shape (row_count + 1,).
        values: The value of each entry, shape (nnz,).
        normalize: Maps raw ids to column names.
    """
    # Integers are faster to encode than their strings, so only the distinct ones are converted.
    if not pa.types.is_integer(ids.type):
        ids = convert_ids(ids)
    # The first encoding lets `normalize` run once per distinct raw id. The second one merges the
    # raw ids that have the same name.
    encoded_ids = ids.dictionary_encode(null_encoding="encode")
    encoded_names = normalize(convert_ids(encoded_ids.dictionary)).dictionary_encode()
    raw_id_matrix = sp.csr_array(
        (values, np.asarray(encoded_ids.indices), indptr.astype(np.int32)),
        shape=(len(indptr) - 1, len(encoded_names)),
    )
    names = encoded_names.dictionary
    column_indices = np.asarray(encoded_names.indices.fill_null(-1))
    return names, reindex_columns(raw_id_matrix, column_indices, len(names))


def build_visit_matrix(
    ids: pa.Array, indptr: Array, count_repeats: bool, normalize: IdNormalizer = normalize_ids
) -> tuple[pa.Array, Sparse]:
    """Return the distinct column names, and a CSR matrix with one entry per row and name.

    An entry is True, or with `count_repeats` the number of occurrences of the id in the row. The
    other arguments are those of `build_sparse_matrix`.
    """
    dtype = float if count_repeats else bool
    names, matrix = build_sparse_matrix(ids, indptr, np.ones(len(ids), dtype), normalize)
    matrix.sum_duplicates()
    return names, matrix


def find_rows_with_errors(
    matrix: Sparse, column_errors: Iterable[tuple[Array, MessagePart]]
) -> ValidationErrors:
    """Yield, for each mask of invalid columns, a mask of the rows with an entry in one of them."""
    for is_invalid_column, reason in column_errors:
        if is_invalid_column.any():
            # A boolean matrix-vector product is a logical OR over each row.
            yield cast_matrix(matrix, bool) @ is_invalid_column, reason


def renumber_indices(
    names: pa.Array, matrix: Sparse, schema: InputSchema, validator: RowValidator
) -> pa.Array:
    """Return `names` numbered from 1, if they are column indices of a model without column names.

    Rows with an index that only the other index base allows are rejected.
    """
    if not schema.vector_length:
        return names
    first_index = 0 if schema.zero_based else 1
    invalid_index = schema.vector_length if schema.zero_based else 0
    reason = Message(
        f"has the index {invalid_index}, but the model's {schema.vector_length:,} columns are "
        f"read as starting at {first_index}; check ",
        Setting("zero_based", True),
        " and ",
        Setting("zero_based", False),
    )
    is_invalid_column = is_in(names, [str(invalid_index)])
    validator.reject_invalid_rows(find_rows_with_errors(matrix, [(is_invalid_column, reason)]))
    if not schema.zero_based:
        return names
    is_index = match_regex(names, COLUMN_INDEX_PATTERN)
    indices = pc.if_else(is_index, names, "0").cast(pa.int64())
    return pc.if_else(is_index, pc.add(indices, 1).cast(pa.string()), names)
