"""The scatter matrix of the data, as a `scipy.sparse.linalg.LinearOperator`.

With Xc the n centered rows, the scatter matrix Xc'Xc and the Gram matrix Xc Xc' have the same
non-zero eigenvalues, which are n - 1 times those of the covariance. Solvers access either matrix
through a `CovarianceOperator`. A block of m vectors is an array of shape (dimension, m).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import pairwise
from operator import iadd

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike
from scipy.sparse.linalg import LinearOperator

from beam_epca.data.arrays import (
    Array,
    Matrix,
    Sparse,
    cast_matrix,
    create_aligned_zeros,
    iter_slices,
    slice_rows,
    sum_columns,
    sum_squares,
)
from beam_epca.linalg.cross_products import UPDATE_PANEL_ROWS, compute_cross_products
from beam_epca.runtime.parallel import map_partitions, parallel_map
from beam_epca.runtime.resources import get_core_count

# Loadings from the Gram matrix are reorthogonalized from this ratio of extreme eigenvalues on.
MIN_REORTHOGONALIZATION_CONDITION = 1e6
# The cost of a stored entry in a sparse product, relative to an entry in a dense BLAS product.
SPARSE_ENTRY_COST = 100
# Lower limits on the work that amortizes the overhead of a thread, and of a chunk of rows.
MIN_THREAD_NNZ = 50_000
MIN_CHUNK_ROWS = 50_000
# From this many stored entries and vectors, the compiled product repays its compilation.
MIN_KERNEL_NNZ = 10_000_000
MIN_KERNEL_VECTORS = 8
# The number of entries of a temporary array: in a rank-one update, and in a chunk of loadings.
UPDATE_CHUNK_ENTRIES = 32_768
LOADINGS_CHUNK_ENTRIES = 250_000


class SymmetricOperator(LinearOperator, ABC):
    """A symmetric positive semi-definite matrix that need not be materialized.

    Attributes:
        matrix: The in-memory matrix that backs the operator, or None if there is none.
    """

    matrix: Matrix = None

    def __init__(self, dimension: int, dtype: DTypeLike = np.float64) -> None:
        super().__init__(dtype, (dimension, dimension))

    @property
    def dimension(self) -> int:
        """The number of rows, which is also the number of columns."""
        return self.shape[0]

    @abstractmethod
    def get_submatrix(self, indices: Array) -> Array:
        """Return the principal submatrix on the rows and columns `indices`, as a new array."""

    def to_dense(self) -> Array:
        """Return the matrix as a new array of shape (dimension, dimension)."""
        return self.get_submatrix(np.arange(self.dimension))

    @abstractmethod
    def _matmat(self, vectors: Array) -> Array:
        """Return the matrix times `vectors`, as a new array of shape (dimension, m)."""

    def _adjoint(self) -> "SymmetricOperator":
        return self


class CovarianceOperator(SymmetricOperator):
    """The scatter matrix or the Gram matrix of centered rows.

    Attributes:
        diagonal: The diagonal of the matrix, shape (dimension,).
        uncentered: The corresponding operator of the uncentered rows, if centering is implicit.
    """

    uncentered: SymmetricOperator | None = None

    def __init__(self, diagonal: Array, dtype: DTypeLike = np.float64) -> None:
        super().__init__(len(diagonal), dtype)
        self.diagonal = diagonal

    def has_fast_matmat(self) -> bool:
        """Return whether `matmat` is at least as fast as a product with `to_dense()`."""
        if self.uncentered is None or self.uncentered.matrix is None:
            return False
        return SPARSE_ENTRY_COST * self.uncentered.matrix.size < self.dimension**2

    def compute_loadings(self, values: Array, vectors: Array, dtype: type) -> Array:
        """Return the eigenvectors of the covariance, shape (column_count, k), C-contiguous.

        Args:
            values: Eigenvalues of this operator, shape (k,), descending.
            vectors: Their eigenvectors, shape (dimension, k).
            dtype: The dtype of the result.
        """
        return np.ascontiguousarray(vectors, dtype)


class PrecomputedCovarianceOperator(CovarianceOperator):
    """Xc'Xc as a dense array, which is the attribute `matrix`.

    Args:
        cross_products: X'X, shape (column_count, column_count). It is centered in place.
        column_sums: The column sums of X, shape (column_count,).
        row_count: The number of rows of X.
    """

    def __init__(self, cross_products: Array, column_sums: Array, row_count: int) -> None:
        self.matrix = center_cross_products(cross_products, column_sums, row_count)
        super().__init__(self.matrix.diagonal().copy(), self.matrix.dtype)

    def get_submatrix(self, indices: Array) -> Array:
        return self.matrix[np.ix_(indices, indices)]

    def has_fast_matmat(self) -> bool:
        return True

    def _matmat(self, vectors: Array) -> Array:
        return self.matrix @ vectors


class ImplicitCovarianceOperator(CovarianceOperator):
    """Xc'Xc as X'X minus a rank-one term, so that sparse rows stay sparse.

    Args:
        uncentered: X'X, shape (column_count, column_count).
        column_sums: The column sums of X, shape (column_count,).
        column_squares: The column sums of squares of X, shape (column_count,).
        row_count: The number of rows of X.
    """

    uncentered: SymmetricOperator

    def __init__(
        self,
        uncentered: SymmetricOperator,
        column_sums: Array,
        column_squares: Array,
        row_count: int,
    ) -> None:
        super().__init__((row_count * column_squares - column_sums**2) / row_count)
        self.uncentered = uncentered
        self.column_sums = column_sums
        self.row_count = row_count

    @classmethod
    def from_matrix(cls, matrix: Matrix) -> "ImplicitCovarianceOperator":
        """Return the operator of the in-memory rows `matrix`, shape (row_count, column_count)."""
        uncentered = _InMemoryRowsOperator(matrix)
        return cls(uncentered, *uncentered.compute_column_moments(), matrix.shape[0])

    def get_submatrix(self, indices: Array) -> Array:
        cross_products = self.uncentered.get_submatrix(indices)
        return center_cross_products(cross_products, self.column_sums[indices], self.row_count)

    def center_products(self, products: Array, vectors: Array) -> Array:
        """Convert `products`, which is X'X times `vectors`, to Xc'Xc times them in place."""
        mean_scores = self.column_sums @ vectors / self.row_count
        return _subtract_outer_product(products, self.column_sums, mean_scores)

    def _matmat(self, vectors: Array) -> Array:
        return self.center_products(self.uncentered.matmat(vectors), vectors)


class GramOperator(CovarianceOperator):
    """Xc Xc', with each group of w identical rows merged into one row scaled by sqrt(w).

    Its dimension is the number of rows after merging.

    Args:
        matrix: X, shape (row_count, column_count).
    """

    uncentered: SymmetricOperator

    def __init__(self, matrix: Matrix) -> None:
        row_count = matrix.shape[0]
        column_sums = sum_columns(matrix)
        distinct_rows, multiplicities = _deduplicate_rows(matrix)
        # With n = row_count, n**2 Xc Xc' = n**2 XX' - shifts 1' - 1 shifts'. For integer data
        # this form is exact.
        shifts = row_count * (distinct_rows @ column_sums) - column_sums @ column_sums / 2
        scaled_diagonal = float(row_count) ** 2 * sum_squares(distinct_rows, 1) - 2 * shifts
        super().__init__(multiplicities * scaled_diagonal / row_count**2)

        transposed = distinct_rows.T
        if sp.issparse(transposed):
            transposed = sp.csr_array(transposed)
        self.uncentered = _InMemoryRowsOperator(transposed)
        self._row_count = row_count
        self._row_scales = np.sqrt(multiplicities)
        self._shifts = shifts

    def get_submatrix(self, indices: Array) -> Array:
        gram = self.uncentered.get_submatrix(indices)
        shifts = self._shifts[indices]
        scales = self._row_scales[indices] / self._row_count
        for panel in iter_slices(len(indices), UPDATE_PANEL_ROWS):
            centered = float(self._row_count) ** 2 * gram[panel] - shifts[panel, None] - shifts
            gram[panel] = centered * np.outer(scales[panel], scales)
        return gram

    def compute_loadings(self, values: Array, vectors: Array, dtype: type) -> Array:
        row_weights = self._compute_row_weights(vectors) / np.sqrt(values)
        transposed = self.uncentered.matrix
        loadings: Array = np.empty((transposed.shape[0], len(values)), dtype)

        def fill_loadings(column_slice: slice) -> None:
            loadings[column_slice] = slice_rows(transposed, column_slice) @ row_weights

        chunk_size = LOADINGS_CHUNK_ENTRIES // len(values)
        parallel_map(fill_loadings, iter_slices(len(loadings), chunk_size))
        if values[0] < MIN_REORTHOGONALIZATION_CONDITION * values[-1]:
            return loadings
        # The product with Xc' amplifies rounding errors along the leading components.
        return np.ascontiguousarray(np.linalg.qr(loadings)[0])

    def _matmat(self, vectors: Array) -> Array:
        return self._center_in_place(
            self.uncentered.matmat(self._compute_row_weights(vectors)) * self._row_scales[:, None]
        )

    def _compute_row_weights(self, vectors: Array) -> Array:
        """Return weights W on the distinct rows X, such that X'W is Xc' times `vectors`."""
        # The dtype is explicit because `matmat` also accepts integer and float32 vectors.
        centered = self._center_in_place(np.array(vectors, np.float64, order="C"))
        return centered * self._row_scales[:, None]

    def _center_in_place(self, vectors: Array) -> Array:
        """Subtract from each vector its mean over the rows before merging."""
        means = self._row_scales @ vectors / self._row_count
        return _subtract_outer_product(vectors, self._row_scales, means)


class _InMemoryRowsOperator(SymmetricOperator):
    """X'X for an in-memory X, which is the attribute `matrix`.

    A sparse X is split into chunks of rows for multithreading. For a dense X, BLAS does that.
    """

    def __init__(self, matrix: Matrix) -> None:
        column_count = matrix.shape[1]
        super().__init__(column_count)
        self.matrix = matrix
        if isinstance(matrix, np.ndarray):
            self._thread_count = 1
            self._chunks = [matrix]
        else:
            max_threads = matrix.nnz // max(column_count, MIN_THREAD_NNZ)
            self._thread_count = int(np.clip(max_threads, 1, get_core_count()))
            self._chunks = _split_rows(matrix, self._thread_count)

    @cached_property
    def _float64_chunks(self) -> Sequence[Matrix]:
        return [cast_matrix(chunk, np.float64) for chunk in self._chunks]

    def get_submatrix(self, indices: Array) -> Array:
        return compute_cross_products(self.matrix, indices)

    def compute_column_moments(self) -> tuple[Array, Array]:
        """Return the sum and the sum of squares of each column of X."""

        def sum_chunk(chunk: Matrix) -> Array:
            sums = sum_columns(chunk)
            return np.array([sums, sums if chunk.dtype == bool else sum_squares(chunk, 0)])

        sums, squares = reduce(iadd, parallel_map(sum_chunk, self._chunks, self._thread_count))
        return sums, squares

    def _matmat(self, vectors: Array) -> Array:
        is_large = sp.issparse(self.matrix) and self.matrix.size >= MIN_KERNEL_NNZ
        if is_large and vectors.shape[1] >= MIN_KERNEL_VECTORS:
            return self._multiply_by_kernel(vectors)

        def multiply_chunks(chunks: Sequence[Matrix]) -> Array:
            return reduce(iadd, (chunk.T @ (chunk @ vectors) for chunk in chunks))

        partial_sums = map_partitions(multiply_chunks, self._float64_chunks, self._thread_count)
        return reduce(iadd, partial_sums)

    def _multiply_by_kernel(self, vectors: Array) -> Array:
        from beam_epca.linalg.kernels import add_sparse_product

        aligned_vectors = create_aligned_zeros(vectors.shape)
        aligned_vectors[:] = vectors

        def multiply_chunks(chunks: Sequence[Matrix]) -> Array:
            products = create_aligned_zeros(vectors.shape)
            for chunk in chunks:
                add_sparse_product(chunk, aligned_vectors, products)
            return products

        return reduce(iadd, map_partitions(multiply_chunks, self._chunks, self._thread_count))


def center_cross_products(cross_products: Array, column_sums: Array, row_count: int) -> Array:
    """Convert X'X to Xc'Xc in place, and return it."""
    # For binary data, n X'X - s s' is an integer, so a nearly constant column loses no digits.
    for panel in iter_slices(len(column_sums), UPDATE_PANEL_ROWS):
        cross_products[panel] = (
            row_count * cross_products[panel] - np.outer(column_sums[panel], column_sums)
        ) / row_count
    return cross_products


def _subtract_outer_product(matrix: Array, left: Array, right: Array) -> Array:
    """Subtract `np.outer(left, right)` from `matrix` in place, and return `matrix`."""
    for row_slice in iter_slices(len(matrix), UPDATE_CHUNK_ENTRIES // len(right)):
        matrix[row_slice] -= np.dot(left[row_slice, None], right[None])
    return matrix


def _split_rows(matrix: Sparse, thread_count: int) -> list[Matrix]:
    """Return chunks of consecutive rows with about equal nnz, the same number for each thread."""
    row_count, column_count = matrix.shape
    # Each chunk yields a product with column_count rows, and needs enough rows to amortize that.
    chunk_rows = max(2 * column_count, MIN_CHUNK_ROWS)
    chunk_count = thread_count * (1 + row_count // (thread_count * chunk_rows))
    entry_offsets = np.linspace(0, matrix.nnz, chunk_count + 1)[1:-1]
    row_offsets = np.unique(np.r_[0, np.searchsorted(matrix.indptr, entry_offsets), row_count])
    return [slice_rows(matrix, slice(start, stop)) for start, stop in pairwise(row_offsets)]


def _deduplicate_rows(matrix: Matrix) -> tuple[Matrix, Array]:
    """Return the distinct rows, by descending nnz, and the multiplicity of each.

    Only sparse binary data is deduplicated. Other data is returned unchanged.
    """
    if isinstance(matrix, np.ndarray) or matrix.dtype != bool:
        return matrix, np.ones(matrix.shape[0])
    # A row's hash is the sum of its columns' random 128-bit keys, so collisions are negligible.
    keys = np.random.default_rng(0).integers(2**64, size=(matrix.shape[1], 2), dtype=np.uint64)
    hashes = (cast_matrix(matrix, np.uint64) @ keys).view("V16").ravel()
    _, first_indices, multiplicities = np.unique(hashes, return_index=True, return_counts=True)
    order = np.argsort(-np.diff(matrix.indptr)[first_indices], kind="stable")
    return matrix[first_indices[order]], multiplicities[order]
