"""Accumulation of the cross-product matrix X'X into a dense array.

Sparse data concentrates its entries in a few frequent columns. Those are multiplied as dense
arrays, where SIMD processes several entries at a time (eight, for binary data), and only the rare
columns are multiplied entry by entry. SciPy's sparse product does the latter for all columns, and
allocates a sparse result.
"""

import numpy as np

from beam_epca.data.arrays import (
    FLOAT64_BYTES,
    Array,
    Matrix,
    Sparse,
    cast_matrix,
    iter_slices,
    reindex_columns,
    slice_rows,
    to_dense,
)

# The density above which a column is faster to multiply as a dense one, by accumulator dtype.
MIN_DENSE_COLUMN_DENSITY = {np.uint16: 0.005, np.float64: 0.01}
# The size of a temporary dense array, in bytes.
DENSE_CHUNK_BYTES = 8_000_000
# The number of rows whose entry pairs are enumerated together.
SPARSE_CHUNK_ROWS = 60_000
# The number of rows of X'X that one BLAS call computes from dense input.
BLAS_PANEL_ROWS = 1024
# The number of rows of a square matrix that are updated together, to keep temporaries small.
UPDATE_PANEL_ROWS = 256


def compute_cross_products(matrix: Matrix, column_indices: Array) -> Array:
    """Return the full symmetric X'X, for X = `matrix[:, column_indices]`."""
    selected_count = len(column_indices)
    if not np.array_equal(column_indices, np.arange(matrix.shape[1])):
        new_indices = np.full(matrix.shape[1], -1)
        new_indices[column_indices] = np.arange(selected_count)
        matrix = reindex_columns(matrix, new_indices, selected_count)
    cross_products = np.zeros((selected_count, selected_count))
    add_cross_products(cross_products, matrix)
    return mirror_lower_triangle(cross_products)


def add_cross_products(cross_products: Array, matrix: Matrix) -> None:
    """Add X'X to the lower triangle of `cross_products`, leaving the upper triangle undefined.

    Args:
        cross_products: The C-contiguous accumulator, shape (column_count, column_count).
        matrix: X, shape (row_count, column_count). Any column order is correct, and descending
            density is the fastest.
    """
    row_count, column_count = matrix.shape
    if isinstance(matrix, np.ndarray):
        for panel in iter_slices(column_count, BLAS_PANEL_ROWS):
            cross_products[panel, : panel.stop] += matrix[:, panel].T @ matrix[:, : panel.stop]
        return

    dtype = np.uint16 if matrix.dtype == bool else np.float64
    dense_count = _count_dense_columns(matrix, MIN_DENSE_COLUMN_DENSITY[dtype])
    if dense_count > 0:
        dense_row_bytes = dense_count * np.dtype(dtype).itemsize
        # The second limit prevents overflow of the uint16 co-occurrence counts.
        chunk_rows = min(DENSE_CHUNK_BYTES // dense_row_bytes, np.iinfo(np.uint16).max)
        for row_slice in iter_slices(row_count, chunk_rows):
            chunk: Sparse = cast_matrix(slice_rows(matrix, row_slice), dtype)
            cross_products[:, :dense_count] += chunk.T @ chunk[:, :dense_count].toarray()
    if dense_count < column_count:
        for row_slice in iter_slices(row_count, SPARSE_CHUNK_ROWS):
            _add_entry_pairs(
                cross_products, slice_rows(matrix, row_slice)[:, dense_count:], dense_count
            )


def add_panel_products(panel: Array, matrix: Matrix) -> None:
    """Add the last `len(panel)` rows of X'X to `panel`.

    Args:
        panel: The accumulator, shape (panel_row_count, column_count).
        matrix: X, shape (row_count, column_count).
    """
    column_count = matrix.shape[1]
    transposed = matrix[:, column_count - len(panel) :].T
    if not isinstance(transposed, np.ndarray):
        transposed = transposed.tocsr()
    # Multiply in chunks, so that no temporary is as large as the panel.
    chunk_rows = 2 * DENSE_CHUNK_BYTES // (FLOAT64_BYTES * column_count)
    for row_slice in iter_slices(len(panel), chunk_rows):
        panel[row_slice] += to_dense(slice_rows(transposed, row_slice) @ matrix)


def mirror_lower_triangle(matrix: Array) -> Array:
    """Copy the lower triangle of `matrix` to its upper triangle in place, and return `matrix`."""
    for panel in iter_slices(len(matrix), UPDATE_PANEL_ROWS):
        diagonal_block = matrix[panel, panel]
        diagonal_block[:] = np.tril(diagonal_block) + np.tril(diagonal_block, -1).T
        matrix[panel, panel.stop :] = matrix[panel.stop :, panel].T
    return matrix


def _count_dense_columns(matrix: Sparse, min_density: float) -> int:
    """Return the number of leading columns that saves the most time if multiplied as dense."""
    row_count, column_count = matrix.shape
    column_nnz = np.bincount(matrix.indices, minlength=column_count)
    savings = column_nnz - min_density * row_count
    return int(np.cumulative_sum(savings, include_initial=True).argmax())


def _add_entry_pairs(cross_products: Array, matrix: Sparse, column_offset: int) -> None:
    """Add the product of each pair of entries of a row to the lower triangle of `cross_products`.

    Each iteration takes all pairs at one distance in the CSR arrays: 0, then 1, and so on. Column
    j of `matrix` is column `column_offset + j` of `cross_products`.
    """
    dimension = len(cross_products)
    columns = matrix.indices.astype(np.intp) + column_offset
    values = matrix.data
    entry_indices = np.arange(matrix.nnz)
    row_stops = np.repeat(matrix.indptr[1:], np.diff(matrix.indptr))
    distance = 0
    while len(entry_indices) > 0:
        left = columns.take(entry_indices)
        right = columns[distance:].take(entry_indices)
        flat_indices = np.maximum(left, right) * dimension + np.minimum(left, right)
        if values.dtype == bool:
            products = 1.0
        else:
            products = values.take(entry_indices) * values[distance:].take(entry_indices)
        np.add.at(cross_products.reshape(-1, copy=False), flat_indices, products)

        distance += 1
        remaining = np.flatnonzero(entry_indices + distance < row_stops)
        entry_indices = entry_indices.take(remaining)
        row_stops = row_stops.take(remaining)
