"""Vectorized operations on the stored entries of sparse rows."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from beam_epca.data.arrays import Array, Sparse
from beam_epca.data.blocks import Rows


def get_entry_rows(matrix: Sparse) -> Array:
    """Return the row index of each entry, shape (nnz,)."""
    return np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr))


def contains_entries(matrix: Sparse, row_indices: Array, column_indices: Array) -> Array:
    """Return whether `matrix` has each entry. The indices broadcast, and column -1 never occurs."""
    stride = matrix.shape[1] + 1
    stored_keys = get_entry_rows(matrix) * stride + matrix.indices
    return np.isin(row_indices * stride + column_indices, stored_keys)


def count_entries(rows: Rows) -> Array:
    """Return the number of entries in each of the sparse `rows`."""
    matrix: Sparse = rows.matrix
    return np.diff(matrix.indptr)


def filter_entries(rows: Rows, mask: Array) -> Rows:
    """Return `rows` with only the entries where `mask`, of shape (nnz,), is true."""
    matrix: Sparse = rows.matrix
    entries = np.flatnonzero(mask)
    indptr = np.searchsorted(entries, matrix.indptr).astype(matrix.indptr.dtype)
    filtered = sp.csr_array((matrix.data[entries], matrix.indices[entries], indptr), matrix.shape)
    return replace(rows, matrix=filtered)
