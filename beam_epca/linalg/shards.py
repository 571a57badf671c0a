"""The stored terms whose sum is X'X: shards of rows, and panels of X'X."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import isqrt
from typing import Protocol

import numpy as np

from beam_epca.data.arrays import (
    Array,
    Matrix,
    batch_by_size,
    create_aligned_zeros,
    csr_from_arrays,
    csr_to_arrays,
    iter_slices,
    stack_rows,
)
from beam_epca.data.store import ArrayRef, ArrayStore
from beam_epca.linalg.cross_products import add_panel_products
from beam_epca.runtime.parallel import single_blas_thread

# Shards are stacked until they have this many entries, which amortizes a pass over the panel.
STACKED_ENTRIES = 2**21
# The number of entries of a temporary array in a dense product.
DENSE_CHUNK_ENTRIES = 2**21


class Shard(Protocol):
    """A stored term of X'X."""

    def add_product(self, vectors: Array, products: Array) -> None:
        """Add the term times `vectors` to `products`, both C-contiguous float64 of one shape."""


@dataclass(frozen=True, eq=False)
class MatrixShard:
    """A stored subset of the rows of the preprocessed matrix.

    Attributes:
        data: For dense rows, their transpose under the key "by_column". For sparse rows, the CSR
            arrays. Binary rows omit the key "values".
        nnz: The number of stored entries.
        column_count: The number of columns.
        sort_key: Orders the shards of a fit, so that their sum does not depend on the runner.
    """

    data: ArrayRef
    nnz: int
    column_count: int
    sort_key: tuple[int, ...]

    @classmethod
    def from_matrix(
        cls, matrix: Matrix, store: ArrayStore, sort_key: tuple[int, ...] = ()
    ) -> "MatrixShard":
        """Write `matrix` to `store`, and return its shard."""
        if isinstance(matrix, np.ndarray):
            arrays = {"by_column": matrix.T}
        else:
            arrays = csr_to_arrays(matrix)
            if matrix.dtype == bool:
                del arrays["values"]
        return cls(store.put(arrays), matrix.size, matrix.shape[1], sort_key)

    def load(self) -> Matrix:
        """Return the rows as floats, shape (row_count, column_count)."""
        arrays = self.data.load()
        if "by_column" in arrays:
            return arrays["by_column"].T
        if "values" not in arrays:
            arrays = {**arrays, "values": np.ones(self.nnz)}
        return csr_from_arrays(arrays, self.column_count)

    def add_product(self, vectors: Array, products: Array) -> None:
        matrix = self.load()
        if isinstance(matrix, np.ndarray):
            for rows in iter_slices(len(matrix), DENSE_CHUNK_ENTRIES // vectors.shape[1]):
                _add_dense_product(products, matrix[rows].T, matrix[rows] @ vectors)
            return
        from beam_epca.linalg.kernels import add_sparse_product

        add_sparse_product(matrix, vectors, products)


@dataclass(frozen=True, eq=False)
class CrossProductPanel:
    """The stored panel `(X'X)[start:stop, :stop]`. The other columns follow by symmetry.

    Attributes:
        start: The first row.
        stop: The end of the rows and of the columns, exclusive.
        data: The panel, shape (stop - start, stop), under the key "products".
    """

    start: int
    stop: int
    data: ArrayRef

    def load(self) -> Array:
        """Return the panel, shape (stop - start, stop)."""
        return self.data.load()["products"]

    def add_product(self, vectors: Array, products: Array) -> None:
        rows = slice(self.start, self.stop)
        entries = self.load()
        _add_dense_product(products[rows], entries, vectors[: self.stop])
        # The entries left of the diagonal block also occur, transposed, above it.
        _add_dense_product(products[: self.start], entries[:, : self.start].T, vectors[rows])


def multiply_shards(shards: Sequence[Shard], vectors: Array) -> Array:
    """Return the sum of the terms `shards` times `vectors`, using one thread."""
    vectors = np.ascontiguousarray(vectors, float)
    products = create_aligned_zeros(vectors.shape)
    with single_blas_thread:
        for shard in shards:
            shard.add_product(vectors, products)
    return products


def compute_panel(start: int, stop: int, shards: Sequence[MatrixShard]) -> Array:
    """Return `(X'X)[start:stop, :stop]` for the rows X of `shards`."""
    products = np.zeros((stop - start, stop))
    for batch in batch_by_size(shards, lambda shard: shard.nnz, STACKED_ENTRIES):
        with single_blas_thread:
            add_panel_products(products, stack_rows([shard.load()[:, :stop] for shard in batch]))
    return products


def iter_panel_bounds(column_count: int, max_entries: int) -> Iterator[tuple[int, int]]:
    """Yield the (start, stop) of panels that cover the lower triangle of X'X.

    Each panel has at most `max_entries` entries, or a single row.
    """
    start = 0
    while start < column_count:
        # The largest integer with (stop - start) * stop <= max_entries.
        stop = (start + isqrt(start**2 + 4 * max_entries)) // 2
        stop = min(max(stop, start + 1), column_count)
        yield start, stop
        start = stop


def _add_dense_product(products: Array, left: Array, right: Array) -> None:
    """Add `left @ right` to `products` in place."""
    for rows in iter_slices(len(products), DENSE_CHUNK_ENTRIES // products.shape[1]):
        products[rows] += left[rows] @ right
