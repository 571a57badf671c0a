"""Products of rows and loadings that limit float32 rounding errors and temporary memory."""

import numpy as np
import scipy.sparse as sp

from beam_epca.data.arrays import (
    Array,
    Matrix,
    Sparse,
    cast_matrix,
    drop_empty_columns,
    iter_slices,
)

# The rounding error of a float32 sum grows with its length, so longer sums use float64.
MAX_FLOAT32_SPARSE_TERMS = 1_024
# The dense limit is higher because BLAS splits a sum among several accumulators.
MAX_FLOAT32_DENSE_TERMS = 4_096
# The number of terms in each float32 partial sum of a long sparse row.
SEGMENT_LENGTH = 256
# The size of a temporary float64 array.
CHUNK_ENTRIES = 2**21


def multiply_accurately(rows: Matrix, loadings: Array) -> Array:
    """Return `rows @ loadings` in the dtype of `loadings`, splitting long float32 sums."""
    if loadings.dtype == np.float32:
        if isinstance(rows, np.ndarray):
            if len(loadings) > MAX_FLOAT32_DENSE_TERMS:
                return _multiply_by_panel(rows, loadings)
        elif np.diff(rows.indptr).max(initial=0) > MAX_FLOAT32_SPARSE_TERMS:
            return _multiply_by_segment(rows, loadings)
    return cast_matrix(rows, loadings.dtype) @ loadings


def _multiply_by_segment(rows: Sparse, loadings: Array) -> Array:
    """Multiply segments of each long row in float32, and add their products in float64."""
    lengths = np.diff(rows.indptr)
    is_long = lengths > MAX_FLOAT32_SPARSE_TERMS
    segment_counts = np.where(is_long, np.ceil(lengths / SEGMENT_LENGTH), 1).astype(int)
    first_segments = np.cumsum(segment_counts) - segment_counts
    index_in_row = np.arange(segment_counts.sum()) - first_segments.repeat(segment_counts)
    starts = rows.indptr[:-1].repeat(segment_counts) + SEGMENT_LENGTH * index_in_row
    indptr = np.append(starts, rows.indptr[-1]).astype(rows.indptr.dtype)
    values = rows.data.astype(np.float32, copy=False)
    segments = sp.csr_array((values, rows.indices, indptr), shape=(len(starts), len(loadings)))
    segment_products = segments @ loadings

    product = segment_products.take(first_segments, axis=0)
    in_long_row = is_long.repeat(segment_counts)
    boundaries = np.flatnonzero(index_in_row[in_long_row] == 0)
    product[is_long] = np.add.reduceat(segment_products[in_long_row], boundaries, dtype=float)
    return product


def _multiply_by_panel(rows: Array, loadings: Array) -> Array:
    """Multiply panels of columns in float32, and add their products in float64."""
    product = np.zeros((len(rows), loadings.shape[1]))
    for panel in iter_slices(len(loadings), MAX_FLOAT32_DENSE_TERMS):
        product += rows[:, panel].astype(np.float32) @ loadings[panel]
    return product.astype(np.float32)


def multiply_in_float64(rows: Matrix, loadings: Array) -> Array:
    """Return `rows @ loadings` in float64, without a float64 copy of all of `loadings`."""
    product = np.zeros((rows.shape[0], loadings.shape[1]))
    if isinstance(rows, np.ndarray):
        for panel in iter_slices(len(loadings), CHUNK_ENTRIES // loadings.shape[1]):
            product += rows[:, panel] @ loadings[panel].astype(float, copy=False)
        return product
    rows, column_indices = drop_empty_columns(cast_matrix(rows, float))
    for panel in iter_slices(loadings.shape[1], CHUNK_ENTRIES // max(len(column_indices), 1)):
        product[:, panel] = rows @ loadings[column_indices, panel].astype(float, copy=False)
    return product
