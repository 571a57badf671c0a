"""Convert ids with values to a matrix: maps, parallel lists and Spark ML vectors."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from beam_epca.data.arrays import Array, Sparse, find_lists_with_any
from beam_epca.data.schema import InputSchema
from beam_epca.io.parsers.id_lists import build_sparse_matrix
from beam_epca.io.parsers.nested import flatten_lists, is_entry_type, is_spark_vector_type
from beam_epca.io.parsers.numbers import is_missing_or_out_of_range, to_numbers
from beam_epca.io.parsers.validator import RowValidator

# The field `type` of a Spark vector that has all its values and no indices.
DENSE_VECTOR_TYPE = 1


class _Entries(NamedTuple):
    """The raw id and the value of each entry, shape (nnz,), and the offsets of the rows."""

    ids: pa.Array
    values: Array
    indptr: Array


def read_sparse_matrix(
    table: pa.Table, schema: InputSchema, validator: RowValidator
) -> tuple[pa.Array, Sparse]:
    """Return the column names and the matrix of the format "sparse". Repeated ids are summed."""
    column = table[schema.list_column]
    if schema.values_column:
        entries = _read_parallel_lists(column, table[schema.values_column], schema, validator)
    elif is_spark_vector_type(column.type):
        entries = _read_spark_vectors(column, schema, validator)
    else:
        entries = _read_entry_lists(column)
    is_invalid = find_lists_with_any(is_missing_or_out_of_range(entries.values), entries.indptr)
    reason = f"has a value in {schema.values_column or schema.list_column} that is not finite"
    validator.reject_rows(is_invalid, reason)
    # Copy the values, which may be a read-only view of Arrow memory.
    names, matrix = build_sparse_matrix(entries.ids, entries.indptr, np.array(entries.values))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return names, matrix


def read_dense_spark_vectors(
    vectors: pa.ChunkedArray, schema: InputSchema, validator: RowValidator
) -> Array:
    """Return Spark vectors as a dense matrix, shape (row_count, `schema.vector_length`)."""
    positions, values, indptr = _read_spark_vectors(vectors, schema, validator)
    shape = len(vectors), schema.vector_length
    return sp.csr_array((values, np.asarray(positions) - 1, indptr), shape=shape).toarray()


def inspect_spark_vectors(vectors: pa.Array) -> tuple[Array, Array]:
    """Return each vector's length, with NaN for a null, and a mask of the dense vectors."""
    is_dense = to_numbers(pc.struct_field(vectors, "type")) == DENSE_VECTOR_TYPE
    value_counts = np.diff(flatten_lists(pc.struct_field(vectors, "values"))[1])
    return np.where(is_dense, value_counts, to_numbers(pc.struct_field(vectors, "size"))), is_dense


def _read_entry_lists(entry_lists: pa.ChunkedArray) -> _Entries:
    entries, indptr = flatten_lists(entry_lists)
    if not len(entries):
        return _Entries(pa.array([], pa.string()), np.zeros(0), indptr)
    if not is_entry_type(entries.type):
        raise pa.ArrowInvalid(f"expected ids with values, but the elements are {entries.type}")
    ids, values = entries.flatten()
    return _Entries(ids, to_numbers(values), indptr)


def _read_parallel_lists(
    id_lists: pa.ChunkedArray,
    value_lists: pa.ChunkedArray,
    schema: InputSchema,
    validator: RowValidator,
) -> _Entries:
    ids, indptr = flatten_lists(id_lists)
    values, value_indptr = flatten_lists(value_lists)
    lengths = np.diff(indptr)
    is_aligned = lengths == np.diff(value_indptr)
    if not is_aligned.all():
        reason = (
            f"has lists of different lengths in {schema.list_column} and {schema.values_column}"
        )
        validator.reject_rows(~is_aligned, reason)
        ids = ids.filter(is_aligned.repeat(lengths))
        values = values.filter(is_aligned.repeat(np.diff(value_indptr)))
        indptr = np.r_[0, np.cumsum(np.where(is_aligned, lengths, 0))]
    return _Entries(ids, to_numbers(values), indptr)


def _read_spark_vectors(
    column: pa.ChunkedArray, schema: InputSchema, validator: RowValidator
) -> _Entries:
    """Return entries whose ids are positions from 1 to `schema.vector_length`."""
    vectors = column.combine_chunks()
    vector_length = schema.vector_length
    vector_lengths, is_dense = inspect_spark_vectors(vectors)
    reason = f"does not have {vector_length:,} values in {schema.list_column}"
    validator.reject_rows(vector_lengths != vector_length, reason)

    values, indptr = flatten_lists(pc.struct_field(vectors, "values"))
    stored_indices, index_indptr = flatten_lists(pc.struct_field(vectors, "indices"))
    value_counts = np.diff(indptr)
    index_counts = np.diff(index_indptr)
    has_indices = ~is_dense & (index_counts == value_counts)
    # A dense vector has the indices 0, 1, 2, ...
    indices = np.arange(len(values)) - indptr[:-1].repeat(value_counts)
    stored_indices = stored_indices.filter(has_indices.repeat(index_counts)).cast(pa.int64())
    indices[has_indices.repeat(value_counts)] = stored_indices.fill_null(-1).to_numpy()

    is_out_of_range = (indices < 0) | (indices >= vector_length)
    is_invalid = ~(is_dense | has_indices) | find_lists_with_any(is_out_of_range, indptr)
    validator.reject_rows(is_invalid, f"has invalid indices in {schema.list_column}")
    indices[is_out_of_range] = 0
    return _Entries(pa.array(indices + 1), to_numbers(values), indptr)
