"""Array type aliases, and operations that accept both dense and CSR matrices."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Sparse: TypeAlias = sp.csr_array
# A two-dimensional array, dense or CSR.
Matrix: TypeAlias = Sparse | Array
T = TypeVar("T")

FLOAT64_BYTES = 8
CACHE_LINE_BYTES = 64
# Entries per batch of a multi-step computation: few enough to stay in the CPU cache between steps,
# and enough that NumPy releases the GIL most of the time.
CACHE_ENTRIES = 2**17
# The limit on the bytes of strings that `find_indices` copies into one hash table.
MAX_VALUE_SET_BYTES = 16 * 2**20
# A cumulative sum that is this close to its target, relatively, differs only by rounding error.
CUMULATIVE_SUM_TOLERANCE = 1e-13


def iter_slices(length: int, step: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `max(step, 1)` items that cover `range(length)`."""
    step = max(1, step)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def batch_by_size(
    items: Iterable[T], get_size: Callable[[T], int], min_batch_size: int
) -> Iterator[list[T]]:
    """Yield consecutive batches, each ending once its total size reaches `min_batch_size`.

    The last batch may be smaller.
    """
    batch: list[T] = []
    batch_size = 0
    for item in items:
        batch.append(item)
        batch_size += get_size(item)
        if batch_size >= min_batch_size:
            yield batch
            batch = []
            batch_size = 0
    if batch:
        yield batch


def find_lists_with_any(mask: Array, indptr: Array) -> Array:
    """Return a mask of the lists `mask[indptr[i] : indptr[i + 1]]` that have a true element."""
    return np.diff(np.searchsorted(np.flatnonzero(mask), indptr)) > 0


def create_aligned_zeros(shape: tuple[int, ...]) -> Array:
    """Return a C-contiguous float64 array of zeros whose data starts at a cache line."""
    size = math.prod(shape)
    buffer = np.zeros(size + CACHE_LINE_BYTES // FLOAT64_BYTES)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES // FLOAT64_BYTES
    return buffer[start : start + size].reshape(shape)


def slice_rows(matrix: Matrix, row_slice: slice) -> Matrix:
    """Return `matrix[row_slice]`, without SciPy's scan of every column index.

    `row_slice` must have a nonnegative start and stop, and no step.
    """
    if isinstance(matrix, np.ndarray):
        return matrix[row_slice]
    indptr = matrix.indptr[row_slice.start : row_slice.stop + 1]
    entries = slice(indptr[0], indptr[-1])
    return sp.csr_array(
        (matrix.data[entries], matrix.indices[entries], indptr - indptr[0]),
        shape=(len(indptr) - 1, matrix.shape[1]),
    )


def cast_matrix(matrix: Matrix, dtype: Any) -> Matrix:
    """Return `matrix` with values of `dtype`, which are copied only if the dtype changes."""
    if isinstance(matrix, np.ndarray):
        return matrix.astype(dtype, copy=False)
    return replace_values(matrix, matrix.data.astype(dtype, copy=False))


def to_dense(matrix: Matrix) -> Array:
    """Return `matrix` as a NumPy array. A dense matrix is not copied."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def stack_rows(matrices: Sequence[Matrix]) -> Matrix:
    """Stack `matrices` vertically. They must be all dense or all sparse."""
    if isinstance(matrices[0], np.ndarray):
        return np.vstack(matrices)
    return sp.vstack(matrices, "csr")


def csr_to_arrays(matrix: Sparse) -> dict[str, Array]:
    """Return the CSR `data`, `indices` and `indptr` under the keys "values", "indices", "ends"."""
    return {"values": matrix.data, "indices": matrix.indices, "ends": matrix.indptr}


def csr_from_arrays(arrays: Mapping[str, Array], column_count: int) -> Sparse:
    """Return the matrix that `csr_to_arrays` put in `arrays`."""
    indptr = arrays["ends"]
    return sp.csr_array(
        (arrays["values"], arrays["indices"], indptr), shape=(len(indptr) - 1, column_count)
    )


def replace_values(matrix: Sparse, values: Array) -> Sparse:
    """Return a matrix with the sparsity pattern of `matrix` and `values`, of shape (nnz,).

    It shares the index arrays of `matrix`, which SciPy's operations would copy and sort.
    """
    return sp.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def sum_columns(matrix: Matrix) -> Array:
    """Return the sum of each column, shape (column_count,)."""
    if isinstance(matrix, np.ndarray):
        return matrix.sum(axis=0)
    if matrix.dtype == bool:
        return np.bincount(matrix.indices, minlength=matrix.shape[1]).astype(float)
    return matrix.T @ np.ones(matrix.shape[0])


def count_per_row(mask: Matrix, column_mask: Array | None = None) -> Array:
    """Return the number of true entries in each row, shape (row_count,).

    Args:
        mask: A boolean matrix. If it is sparse, it must store only true entries.
        column_mask: Which columns to count, shape (column_count,). By default, all.
    """
    if isinstance(mask, np.ndarray):
        if column_mask is not None:
            mask = mask[:, column_mask]
        return mask.sum(axis=1, dtype=np.int32)
    if column_mask is None:
        return np.diff(mask.indptr)
    return mask @ column_mask.astype(np.int32)


def square_entries(matrix: Matrix) -> Matrix:
    """Return the square of each entry of a float `matrix`."""
    if isinstance(matrix, np.ndarray):
        return matrix**2
    return replace_values(matrix, matrix.data**2)


def sum_squares(matrix: Matrix, axis: int) -> Array:
    """Return the sum of squares of each column (`axis=0`) or each row (`axis=1`)."""
    if isinstance(matrix, np.ndarray):
        subscripts = "ij,ij->j" if axis == 0 else "ij,ij->i"
        return np.einsum(subscripts, matrix, matrix)
    if matrix.dtype != bool:
        matrix = square_entries(matrix)
    if axis == 0:
        return sum_columns(matrix)
    return matrix @ np.ones(matrix.shape[1])


def reindex_columns(matrix: Matrix, target_indices: Array, column_count: int) -> Matrix:
    """Move column j of `matrix` to index `target_indices[j]`, or drop it if that is -1.

    Returns:
        A matrix of shape (row_count, `column_count`), dense if `matrix` is dense. A column that no
        index refers to is zero.
    """
    if isinstance(matrix, np.ndarray):
        return _reindex_dense_columns(matrix, target_indices, column_count)
    index_dtype = matrix.indices.dtype
    data = matrix.data
    indices = target_indices.astype(index_dtype).take(matrix.indices)
    indptr = matrix.indptr
    if target_indices.min(initial=0) < 0:
        retained_entries = np.flatnonzero(indices >= 0)
        data = data.take(retained_entries)
        indices = indices.take(retained_entries)
        indptr = np.searchsorted(retained_entries, indptr).astype(index_dtype)
    return sp.csr_array((data, indices, indptr), shape=(matrix.shape[0], column_count))


def _reindex_dense_columns(matrix: Array, target_indices: Array, column_count: int) -> Array:
    if not len(target_indices):
        return np.zeros((len(matrix), column_count))
    # The extra last element receives the dropped columns, whose target index is -1.
    source_indices = np.full(column_count + 1, -1)
    source_indices[target_indices] = np.arange(len(target_indices))
    source_indices = source_indices[:-1]
    transposed = matrix.T[source_indices]
    transposed[source_indices < 0] = 0
    return transposed.T


def drop_empty_columns(matrix: Sparse) -> tuple[Sparse, Array]:
    """Return `matrix` without the columns that store no entry, and the indices of the others."""
    is_nonempty = np.bincount(matrix.indices, minlength=matrix.shape[1]) > 0
    nonempty_indices = np.flatnonzero(is_nonempty).astype(np.int32)
    # No entry is dropped, so avoid the index -1, for which `reindex_columns` filters the entries.
    target_indices = np.maximum(np.cumsum(is_nonempty) - 1, 0)
    return reindex_columns(matrix, target_indices, len(nonempty_indices)), nonempty_indices


def copy_array(array: Array | pa.Array) -> Array | pa.Array:
    """Copy a NumPy or Arrow array, so that it no longer references a memory-mapped file."""
    return array.copy() if isinstance(array, np.ndarray) else pa.concat_arrays([array])


def concatenate_arrays(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Concatenate the NumPy or Arrow arrays that `parts` have under each key."""
    result = {}
    for key, first_array in parts[0].items():
        arrays = [part[key] for part in parts]
        if isinstance(first_array, np.ndarray):
            result[key] = np.concatenate(arrays)
        else:
            result[key] = pa.concat_arrays(arrays)
    return result


def unify_names(name_arrays: Sequence[pa.Array]) -> tuple[pa.Array, Array]:
    """Return the distinct names, and the index among them of each concatenated input name."""
    encoded = pa.concat_arrays(name_arrays).dictionary_encode()
    return encoded.dictionary, np.asarray(encoded.indices)


def split_by_lengths(array: Array, lengths: Sequence[int]) -> list[Array]:
    """Split `array` along its first axis into consecutive views of these `lengths`."""
    return np.split(array, np.cumsum(lengths)[:-1])


def find_indices(
    names: pa.Array, value_set: pa.Array, max_table_bytes: int = MAX_VALUE_SET_BYTES
) -> Array:
    """Return the index of each of `names` in `value_set`, or -1 if it is absent.

    Args:
        names: The values to look up.
        value_set: Distinct values.
        max_table_bytes: The approximate limit on the values in one hash table.

    Returns:
        An int32 array of shape (len(names),).
    """
    if value_set.nbytes <= max_table_bytes:
        return _lookup_indices(names, value_set)
    # Arrow copies the value set into a hash table, so hash batches of `names` instead.
    indices = np.empty(len(names), np.int32)
    batch_length = len(names) * max_table_bytes // max(names.nbytes, 1)
    for batch in iter_slices(len(names), batch_length):
        encoded = names[batch].dictionary_encode(null_encoding="encode")
        dictionary_indices = _lookup_indices(value_set, encoded.dictionary)
        matched_indices = np.flatnonzero(dictionary_indices >= 0)
        value_set_indices = np.full(len(encoded.dictionary), -1, np.int32)
        value_set_indices[dictionary_indices[matched_indices]] = matched_indices
        indices[batch] = value_set_indices.take(np.asarray(encoded.indices))
    return indices


def _lookup_indices(values: pa.Array, value_set: pa.Array) -> Array:
    return np.asarray(pc.index_in(values, value_set=value_set).fill_null(-1))


def get_min_prefix_length(values: Array, total: float) -> int:
    """Return the length of the shortest prefix of the nonnegative `values` that sums to `total`.

    Rounding error is tolerated. If all values sum to less, the result is `len(values) + 1`.
    """
    cumulative_sums = np.cumsum(values, dtype=np.longdouble)
    return int(np.searchsorted(cumulative_sums, total * (1 - CUMULATIVE_SUM_TOLERANCE))) + 1
