"""The scatter matrix of sparse rows, partitioned into high-variance and low-variance columns.

The head is the set of columns with the highest variance, and the tail is the rest. In that order
the scatter matrix is [[G, B], [B', D]]. G is dense and in float64. B and D are applied through the
sparse rows, and their contribution is small, so float32 is sufficient for them.

A search subspace consists of the head's coordinate axes and the orthonormal columns of a tail
basis, shape (tail_size, basis_size). Ritz coefficients refer to those vectors, in that order.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import iadd
from typing import NamedTuple

import numpy as np

from beam_epca.data.arrays import (
    Array,
    Sparse,
    iter_slices,
    reindex_columns,
    replace_values,
    slice_rows,
)
from beam_epca.linalg.cross_products import add_cross_products, mirror_lower_triangle
from beam_epca.linalg.operators import ImplicitCovarianceOperator, center_cross_products
from beam_epca.runtime.parallel import map_partitions, parallel_map, single_blas_thread
from beam_epca.runtime.resources import get_core_count

# The lower limit on the target number of rows of a `_RowChunk`.
MIN_CHUNK_ROWS = 100_000
# The number of rows of a temporary array of scores, and of residuals.
SCORE_BATCH_ROWS = 8_192
RESIDUAL_BATCH_ROWS = 2_048
# The number of rows that are summed in float32, which is small enough to lose no digits.
FLOAT32_SUM_ROWS = 4_096
# The range of the number of Ritz vectors that a thread processes together.
MIN_PANEL_WIDTH = 16
MAX_PANEL_WIDTH = 48


class _RowChunk(NamedTuple):
    """The head columns and the tail columns of the same rows, scaled and in float32."""

    head: Sparse
    tail: Sparse


class HeadTailMatrix:
    """The partitioned scatter matrix, divided by `scale`.

    Args:
        operator: The scatter matrix of sparse in-memory rows.
        column_order: All column indices, by descending variance.
        head_size: The number of columns of the head.
        scale: An estimate of the k-th eigenvalue, which keeps the entries in the range of float32.

    Attributes:
        head_matrix: G, shape (head_size, head_size).
        tail_size: The number of columns of the tail.
    """

    def __init__(
        self,
        operator: ImplicitCovarianceOperator,
        column_order: Array,
        head_size: int,
        scale: float,
    ) -> None:
        self.head_size = head_size
        self.tail_size = len(column_order) - head_size
        self.scale = scale
        self._head_indices = column_order[:head_size]
        self._tail_indices = column_order[head_size:]
        self._row_count = operator.row_count
        self._tail_diagonal = (operator.diagonal[self._tail_indices] / scale).astype(np.float32)
        self._column_sums = operator.column_sums[column_order] / np.sqrt(scale)

        head_products, self._chunks = self._split_columns(operator.uncentered.matrix, column_order)
        head_sums = operator.column_sums[self._head_indices]
        self.head_matrix = center_cross_products(head_products, head_sums, self._row_count) / scale

    def compute_projected_matrix(self, tail_basis: Array) -> Array:
        """Return the Rayleigh-Ritz projection, a square array of size head_size + basis_size."""
        head_size = self.head_size
        basis_size = tail_basis.shape[1]

        def multiply_chunks(chunks: Sequence[_RowChunk]) -> Array:
            products = np.zeros((head_size + basis_size, basis_size))
            for head, tail in chunks:
                for row_slice in iter_slices(head.shape[0], FLOAT32_SUM_ROWS):
                    scores = slice_rows(tail, row_slice) @ tail_basis
                    products[:head_size] += slice_rows(head, row_slice).T @ scores
                    products[head_size:] += scores.T @ scores
            return products

        with single_blas_thread:
            border = reduce(iadd, map_partitions(multiply_chunks, self._chunks, get_core_count()))
        score_sums = self._compute_score_sums(tail_basis)
        border -= np.outer(score_sums, score_sums[head_size:] / self._row_count)
        return np.block([[self.head_matrix, border[:head_size]], [border.T]])

    def correct_tails(
        self, ritz_values: Array, ritz_coefficients: Array, tail_basis: Array
    ) -> tuple[list[Array], Array]:
        """Add to the tail of each Ritz vector its residual, preconditioned by the diagonal of D.

        Args:
            ritz_values: Shape (pair_count,).
            ritz_coefficients: Shape (head_size + basis_size, pair_count).
            tail_basis: Shape (tail_size, basis_size).

        Returns:
            The corrected tails, as panels of shape (tail_size, panel_width), and the residual norms
            before the correction, shape (pair_count,). The head of each residual is zero.
        """
        pair_count = len(ritz_values)
        score_sums = self._compute_score_sums(tail_basis) @ ritz_coefficients
        mean_scores = (score_sums / self._row_count).astype(np.float32)
        squared_residuals = np.zeros(pair_count)

        def correct_panel(panel: slice) -> Array:
            coefficients = np.ascontiguousarray(ritz_coefficients[:, panel], np.float32)
            values = ritz_values[panel].astype(np.float32)
            heads = coefficients[: self.head_size]
            tails = tail_basis @ coefficients[self.head_size :]

            def multiply_chunk(chunk: _RowChunk) -> Array:
                scores = np.empty((chunk.head.shape[0], len(values)), np.float32)
                for batch in iter_slices(len(scores), SCORE_BATCH_ROWS):
                    np.subtract(
                        slice_rows(chunk.head, batch) @ heads, mean_scores[panel], out=scores[batch]
                    )
                    if tail_basis.shape[1] > 0:
                        scores[batch] += slice_rows(chunk.tail, batch) @ tails
                return chunk.tail.T @ scores

            # `reduce` would hold each product while the next one is computed.
            products = multiply_chunk(self._chunks[0])
            for chunk in self._chunks[1:]:
                products += multiply_chunk(chunk)

            for batch in iter_slices(self.tail_size, RESIDUAL_BATCH_ROWS):
                residuals = products[batch] - tails[batch] * values
                squared_residuals[panel] += np.einsum("ij,ij->j", residuals, residuals)
                residuals /= values - self._tail_diagonal[batch, None]
                tails[batch] += residuals
            return tails

        panel_width = max(MIN_PANEL_WIDTH, _get_balanced_size(pair_count, MAX_PANEL_WIDTH))
        with single_blas_thread:
            corrected_tails = parallel_map(correct_panel, iter_slices(pair_count, panel_width))
        return corrected_tails, np.sqrt(squared_residuals)

    def compute_ritz_vectors(self, ritz_coefficients: Array, tail_basis: Array) -> Array:
        """Return the Ritz vectors in the original column order, shape (dimension, pair_count)."""
        vectors = np.empty((self.head_size + self.tail_size, ritz_coefficients.shape[1]))
        tail_coefficients = ritz_coefficients[self.head_size :].astype(np.float32)
        vectors[self._head_indices] = ritz_coefficients[: self.head_size]
        vectors[self._tail_indices] = tail_basis @ tail_coefficients
        return vectors

    def _split_columns(self, matrix: Sparse, column_order: Array) -> tuple[Array, list[_RowChunk]]:
        """Return the unscaled X'X of the head, and chunks of the rows that have tail entries."""
        row_count, column_count = matrix.shape
        new_indices = np.argsort(column_order)

        def split_rows(row_slices: Sequence[slice]) -> tuple[Array, list[_RowChunk]]:
            head_products = np.zeros((self.head_size, self.head_size))
            chunks = []
            for row_slice in row_slices:
                rows: Sparse = reindex_columns(
                    slice_rows(matrix, row_slice), new_indices, column_count
                )
                head = rows[:, : self.head_size]
                tail = rows[:, self.head_size :]
                add_cross_products(head_products, head)
                # A row without tail entries contributes only to G.
                row_indices = np.flatnonzero(np.diff(tail.indptr))
                chunks.append(
                    _RowChunk(
                        self._scale_to_float32(head[row_indices]),
                        self._scale_to_float32(tail[row_indices]),
                    )
                )
            return head_products, chunks

        # Each chunk yields a product with tail_size rows, and needs enough rows to amortize that.
        chunk_rows = _get_balanced_size(row_count, max(column_count, MIN_CHUNK_ROWS))
        row_slices = list(iter_slices(row_count, chunk_rows))
        with single_blas_thread:
            results = map_partitions(split_rows, row_slices, get_core_count())
        head_products = reduce(iadd, (partial_sum for partial_sum, _ in results))
        chunks = [chunk for _, thread_chunks in results for chunk in thread_chunks]
        return mirror_lower_triangle(head_products), chunks

    def _scale_to_float32(self, matrix: Sparse) -> Sparse:
        return replace_values(matrix, (matrix.data / np.sqrt(self.scale)).astype(np.float32))

    def _compute_score_sums(self, tail_basis: Array) -> Array:
        """Return the sum of the rows' scores on each vector of the search subspace."""
        tail_sums = np.einsum("i,ij", self._column_sums[self.head_size :], tail_basis)
        return np.concatenate([self._column_sums[: self.head_size], tail_sums])


def _get_balanced_size(item_count: int, max_size: int) -> int:
    """Return a chunk size of at most `max_size` that gives each core equally many chunks."""
    core_count = get_core_count()
    chunk_count = core_count * math.ceil(item_count / (core_count * max_size))
    return math.ceil(item_count / chunk_count)
