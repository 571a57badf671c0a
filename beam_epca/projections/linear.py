"""The projection of PCA, block PCA and LDA: preprocessed rows times a matrix of loadings."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from beam_epca.data.arrays import Array, Matrix, iter_slices, sum_squares, to_dense
from beam_epca.data.store import ArrayStore
from beam_epca.preprocessing.preprocessor import Preprocessor
from beam_epca.projections.base import Projection
from beam_epca.projections.products import (
    CHUNK_ENTRIES,
    MAX_FLOAT32_SPARSE_TERMS,
    multiply_accurately,
    multiply_in_float64,
)

# Subtracting the offset cancels digits if the means' norm is this many standard deviations.
MAX_FLOAT32_MEAN_RATIO = 20
# A difference of squared norms is recomputed if it is below this fraction of its operands.
MIN_DISTANCE_FRACTION = 1e-2
MIN_FLOAT64_DISTANCE_FRACTION = 1e-8
# The number of loadings that are converted to float64 at a time to compute the offset.
OFFSET_CHUNK_ENTRIES = 100_000


class _ColumnBlock(NamedTuple):
    """A range of the selected columns, the range of its scores, and its loadings."""

    column_slice: slice
    score_slice: slice
    axes: Array


@dataclass(frozen=True, eq=False)
class LinearProjection(Projection):
    """Multiplies centered rows by loadings. The scores of several column blocks are concatenated.

    `data` has `loadings`, shape (d, components of the largest block), and the scores of the
    preprocessor's `sparse_means`: `offset` in the dtype of the loadings, and `float64_offset`.
    Subtracting the offset from the scores completes the centering while the rows stay sparse.

    Attributes:
        block_offsets: Block b has the columns `block_offsets[b]:block_offsets[b + 1]`.
        block_component_counts: Block b uses the first `block_component_counts[b]` columns of
            `loadings`.
    """

    block_offsets: tuple[int, ...]
    block_component_counts: tuple[int, ...]

    @classmethod
    def from_loadings(
        cls,
        preprocessor: Preprocessor,
        loadings: Array,
        store: ArrayStore,
        block_offsets: tuple[int, ...] = (),
        block_component_counts: tuple[int, ...] = (),
    ) -> "LinearProjection":
        """Return the projection on `loadings`, with its arrays in `store`.

        The default is a single block with all columns and components.
        """
        block_offsets = block_offsets or (0, len(loadings))
        block_component_counts = block_component_counts or (loadings.shape[1],)
        means = preprocessor.sparse_means
        offset = np.zeros(sum(block_component_counts))
        for block in _split_blocks(loadings, block_offsets, block_component_counts):
            block_means = means[block.column_slice]
            for chunk in iter_slices(len(block_means), OFFSET_CHUNK_ENTRIES // loadings.shape[1]):
                offset[block.score_slice] += block_means[chunk] @ block.axes[chunk]
        arrays = {
            "loadings": loadings,
            "offset": offset.astype(loadings.dtype),
            "float64_offset": offset,
        }
        return cls(preprocessor, store.put(arrays), block_offsets, block_component_counts)

    @property
    def output_size(self) -> int:
        return sum(self.block_component_counts)

    @property
    def axes(self) -> Array:
        """The loadings of all blocks as one block-diagonal matrix, shape (d, `output_size`)."""
        loadings = self.data.load()["loadings"]
        if len(self.block_component_counts) == 1:
            return np.asarray(loadings)
        return self._multiply_by_loadings(sp.eye_array(len(loadings), format="csr"))

    def transform(self, matrix: Matrix, column_indices: Array) -> Array:
        rows = self._preprocess_rows(matrix, column_indices)
        if isinstance(rows, np.ndarray):
            return self._multiply_by_loadings(rows)
        arrays = self.data.load()
        if self._has_large_means:
            return self._score_in_float64(rows).astype(arrays["loadings"].dtype, copy=False)
        scores = self._multiply_by_loadings(rows)
        scores -= arrays["offset"]
        return scores

    def transform_single_row(self, column_indices: list[int]) -> Array:
        """Return the scores, shape (1, k), of a 0/1 row, without building a sparse matrix.

        It requires a single block.

        Args:
            column_indices: The distinct indices of the selected columns that are 1 in the row.
        """
        arrays = self.data.load()
        if not self.preprocessor.is_binary:
            return self._score_scaled_row(np.array(column_indices, np.intp), arrays["loadings"])
        terms = arrays["loadings"].take(column_indices, axis=0)
        if len(column_indices) > MAX_FLOAT32_SPARSE_TERMS or self._has_large_means:
            scores = terms.sum(axis=0, dtype=float, keepdims=True) - arrays["float64_offset"]
            return scores.astype(terms.dtype)
        scores = np.add.reduce(terms, keepdims=True)
        scores -= arrays["offset"]
        return scores

    def compute_reconstruction_errors(
        self, matrix: Matrix, column_indices: Array, scores: Array
    ) -> Array:
        """Return each row's squared distance from the subspace of the orthonormal axes.

        `scores` is the result of `transform`. The distance is the difference of the squared norms
        of the centered row and its scores. Rows where that difference cancels are recomputed.
        """
        rows = self._preprocess_rows(matrix, column_indices)
        if self.output_size == self.block_offsets[-1]:
            return np.zeros(rows.shape[0])
        centered_norms, magnitudes = self._compute_squared_norms(rows)
        distances = centered_norms - sum_squares(scores.astype(float), 1)
        inaccurate = np.flatnonzero(distances < MIN_DISTANCE_FRACTION * magnitudes)
        if len(inaccurate) and not isinstance(rows, np.ndarray):
            # A float64 difference is sufficient for most sparse rows, and keeps them sparse.
            precise_scores = self._score_in_float64(rows[inaccurate])
            coefficients = self._solve_coefficients(precise_scores)
            projected_norms = np.einsum("ij,ij->i", precise_scores, coefficients)
            distances[inaccurate] = centered_norms[inaccurate] - projected_norms
            # 0/1 rows have one scale: a distance that still cancels is zero up to rounding.
            if rows.dtype == bool:
                return distances.clip(0)
            limits = MIN_FLOAT64_DISTANCE_FRACTION * magnitudes[inaccurate]
            inaccurate = inaccurate[distances[inaccurate] < limits]
        for chunk in iter_slices(len(inaccurate), CHUNK_ENTRIES // self.block_offsets[-1]):
            indices = inaccurate[chunk]
            distances[indices] = sum_squares(self._compute_residuals(rows[indices]), 1)
        return distances

    @cached_property
    def _has_large_means(self) -> bool:
        """Whether sparse rows need float64 scores, as with 0/1 columns that are almost all 1."""
        if self.data.load()["loadings"].dtype != np.float32:
            return False
        means = self.preprocessor.sparse_means
        return bool(means @ means > MAX_FLOAT32_MEAN_RATIO**2 * self.preprocessor.variances.max())

    @cached_property
    def _inverse_gram_matrices(self) -> list[Array]:
        """The inverse of V'V for each block's axes V, which are orthonormal only up to rounding."""
        inverses = []
        for _, _, axes in self._get_blocks():
            gram = np.zeros((axes.shape[1], axes.shape[1]))
            for chunk in iter_slices(len(axes), CHUNK_ENTRIES // axes.shape[1]):
                float64_axes = axes[chunk].astype(float, copy=False)
                gram += float64_axes.T @ float64_axes
            inverses.append(np.linalg.inv(gram))
        return inverses

    @cached_property
    def _mean_scores(self) -> Array:
        """The product of the scaled column means and the loadings, in float64, shape (1, k)."""
        scaled_means = self.preprocessor.means / self.preprocessor.scales
        return multiply_in_float64(scaled_means[None], self.data.load()["loadings"])

    def _score_scaled_row(self, column_indices: Array, loadings: Array) -> Array:
        """Return the result of `transform_single_row` for weighted or standardized columns."""
        preprocessor = self.preprocessor
        if preprocessor.weighting:
            values = preprocessor.weighting.transform_single_row(column_indices)
        else:
            values = np.ones(len(column_indices))
        if preprocessor.standardize:
            values /= preprocessor.scales.take(column_indices)
        return values.dot(loadings.take(column_indices, axis=0)) - self._mean_scores

    def _get_blocks(self) -> list[_ColumnBlock]:
        loadings = self.data.load()["loadings"]
        return _split_blocks(loadings, self.block_offsets, self.block_component_counts)

    def _compute_squared_norms(self, rows: Matrix) -> tuple[Array, Array]:
        """Return the fully centered rows' squared norms, and the magnitude of their terms."""
        norms = sum_squares(rows, 1)
        if isinstance(rows, np.ndarray):
            return norms, norms
        means = self.preprocessor.sparse_means
        magnitudes = norms + means @ means
        return magnitudes - 2 * (rows @ means), magnitudes

    def _score_in_float64(self, rows: Matrix) -> Array:
        """Return the scores of rows from `_preprocess_rows`, accumulated in float64."""
        scores = np.empty((rows.shape[0], self.output_size))
        for column_slice, score_slice, axes in self._get_blocks():
            block_rows = rows if len(self.block_component_counts) == 1 else rows[:, column_slice]
            scores[:, score_slice] = multiply_in_float64(block_rows, axes)
        if not isinstance(rows, np.ndarray):
            scores -= self.data.load()["float64_offset"]
        return scores

    def _solve_coefficients(self, scores: Array) -> Array:
        """Return the least-squares coefficients on the axes of the rows with these `scores`."""
        coefficients = np.empty(scores.shape)
        blocks = zip(self._get_blocks(), self._inverse_gram_matrices, strict=True)
        for (_, score_slice, _), inverse_gram in blocks:
            coefficients[:, score_slice] = scores[:, score_slice] @ inverse_gram
        return coefficients

    def _compute_residuals(self, rows: Matrix) -> Array:
        """Return the centered rows minus their projections on the axes, dense and in float64."""
        coefficients = self._solve_coefficients(self._score_in_float64(rows))
        residuals = to_dense(rows).astype(float)
        if not isinstance(rows, np.ndarray):
            residuals -= self.preprocessor.sparse_means
        for column_slice, score_slice, axes in self._get_blocks():
            block_residuals = residuals[:, column_slice]
            for chunk in iter_slices(len(axes), CHUNK_ENTRIES // axes.shape[1]):
                block_residuals[:, chunk] -= coefficients[:, score_slice] @ axes[chunk].T
        return residuals

    def _preprocess_rows(self, matrix: Matrix, column_indices: Array) -> Matrix:
        # A dense input that lacks over half of the selected columns is mostly zero once reindexed.
        is_wide = 2 * len(column_indices) >= self.block_offsets[-1]
        dense = isinstance(matrix, np.ndarray) and is_wide
        return self.preprocessor.transform(matrix, column_indices, dense)

    def _multiply_by_loadings(self, rows: Matrix) -> Array:
        """Return the product of preprocessed rows and the loadings, without the offset."""
        loadings = self.data.load()["loadings"]
        if len(self.block_component_counts) == 1:
            return multiply_accurately(rows, loadings)
        block_scores = []
        blocks = zip(pairwise(self.block_offsets), self.block_component_counts, strict=True)
        for (start, stop), component_count in blocks:
            product = multiply_accurately(rows[:, start:stop], loadings[start:stop])
            block_scores.append(product[:, :component_count])
        return np.hstack(block_scores)


def _split_blocks(
    loadings: Array, block_offsets: tuple[int, ...], component_counts: tuple[int, ...]
) -> list[_ColumnBlock]:
    """Return the blocks that have at least one component."""
    blocks = []
    score_index = 0
    for (start, stop), component_count in zip(
        pairwise(block_offsets), component_counts, strict=True
    ):
        if component_count:
            score_slice = slice(score_index, score_index + component_count)
            axes = loadings[start:stop, :component_count]
            blocks.append(_ColumnBlock(slice(start, stop), score_slice, axes))
        score_index += component_count
    return blocks
