"""Mean imputation, centering and scaling of the selected columns."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from beam_epca.data.arrays import Array, Sparse, cast_matrix, replace_values


@dataclass(frozen=True, eq=False)
class Standardizer:
    """Replaces missing values by the column mean, then centers and scales the columns.

    A dense matrix is centered fully. In a sparse matrix, only the columns whose mean exceeds their
    standard deviation are centered: their products would otherwise lose digits to cancellation,
    and over half of their entries are nonzero anyway. The caller corrects its products for the
    `sparse_means` that remain.

    Attributes:
        means: The mean of each column, shape (d,).
        variances: The variance of each column, shape (d,).
        with_mean: Whether to center the columns.
        with_std: Whether to divide each column by its standard deviation.
        is_binary: Whether sparse 0/1 matrices must stay 0/1, so that no column is centered in them.
    """

    means: Array
    variances: Array
    with_mean: bool = True
    with_std: bool = False
    is_binary: bool = False

    @cached_property
    def scales(self) -> Array:
        """The divisor of each column, shape (d,): its standard deviation, or 1."""
        if self.with_std:
            # A weighting can make a selected column constant.
            return np.sqrt(np.where(self.variances > 0, self.variances, 1))
        return np.ones(len(self.variances))

    @property
    def sparse_shifts(self) -> Array:
        """The value that `transform_sparse` subtracts from each column before scaling."""
        shifts = np.zeros(len(self.means))
        shifts[self._shifted_indices] = self.means[self._shifted_indices]
        return shifts

    @property
    def sparse_means(self) -> Array:
        """The column means that remain in the result of `transform_sparse`."""
        means = self.means / self.scales
        means[self._shifted_indices] = 0
        return means

    def transform_dense(self, matrix: Array) -> Array:
        """Standardize a float64 `matrix` of shape (n, d) in place, and return it."""
        matrix -= self.means
        if np.isnan(matrix.sum()):
            matrix[np.isnan(matrix)] = 0
        if self.with_std:
            matrix /= self.scales
        if not self.with_mean:
            matrix += self.means / self.scales
        return matrix

    def transform_sparse(self, matrix: Sparse) -> Sparse:
        """Return the imputed, partly centered and scaled rows. `matrix` is not modified."""
        if matrix.dtype != bool:
            matrix = cast_matrix(matrix, float)
            if np.isnan(matrix.data.sum()):
                matrix = self._impute_sparse(matrix)
        if len(self._shifted_indices):
            matrix = matrix - self._build_shift_matrix(matrix.shape[0])
        if self.with_std:
            matrix = replace_values(matrix, matrix.data / self.scales.take(matrix.indices))
        return matrix

    @cached_property
    def _shifted_indices(self) -> Array:
        """The indices of the columns that are centered in a sparse matrix."""
        if self.is_binary or not self.with_mean:
            return np.zeros(0, np.int32)
        return np.flatnonzero(self.means**2 > self.variances).astype(np.int32)

    def _impute_sparse(self, matrix: Sparse) -> Sparse:
        values = np.where(np.isnan(matrix.data), self.means[matrix.indices], matrix.data)
        return replace_values(matrix, values)

    def _build_shift_matrix(self, row_count: int) -> Sparse:
        """Return a sparse matrix that has `sparse_shifts` in each of its `row_count` rows."""
        indices = np.tile(self._shifted_indices, row_count)
        indptr = np.arange(row_count + 1) * len(self._shifted_indices)
        shape = row_count, len(self.means)
        return sp.csr_array((self.means[indices], indices, indptr), shape=shape)
