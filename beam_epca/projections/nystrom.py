"""Kernel PCA by the Nystrom method: PCA in the feature subspace that the landmark rows generate.

Let K be the kernel matrix between the rows and the landmarks, and U diag(w) U' the
eigendecomposition of the landmarks' kernel matrix. The rows' coordinates in that subspace are
K U / sqrt(w), so a fit only has to accumulate K'K.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from beam_epca.data.arrays import (
    Array,
    Matrix,
    Sparse,
    cast_matrix,
    csr_from_arrays,
    drop_empty_columns,
    iter_slices,
    reindex_columns,
    slice_rows,
    sum_squares,
    to_dense,
)
from beam_epca.errors import InputError, Setting
from beam_epca.preprocessing.preprocessor import Preprocessor, UncenteredPreprocessor
from beam_epca.projections.base import Projection

KERNEL_CHUNK_ENTRIES = 2**20
MAX_DENSE_LANDMARK_ENTRIES = 2**23
# Products of larger kernel values could overflow float64.
MAX_KERNEL_VALUE = 1e60

# Float32 is used only within these limits: the range of the landmarks' largest squared norm,
MIN_FLOAT32_SQUARED_NORM = 1e-20
MAX_FLOAT32_SQUARED_NORM = 1e20
# the size of the terms that cancel in the exponent of the RBF kernel,
MAX_FLOAT32_RBF_EXPONENT = 100
# and the ratio of the smallest to the largest eigenvalue of the landmarks' kernel matrix.
MIN_FLOAT32_EIGENVALUE_RATIO = 1e-7


class Kernel(NamedTuple):
    """A kernel function, with parameters as in `sklearn.metrics.pairwise`.

    Attributes:
        name: "rbf", "polynomial" or "cosine".
        gamma: The factor of the squared distance (RBF) or of the inner product (polynomial).
        degree: The exponent of the polynomial kernel.
        coef0: The constant term of the polynomial kernel.
    """

    name: str
    gamma: float
    degree: int
    coef0: float

    @staticmethod
    def compute_default_gamma(name: str, preprocessor: Preprocessor) -> float:
        """Return the reciprocal of the rows' mean squared distance (RBF) or mean squared norm."""
        total_variance = preprocessor.variances.sum()
        if name == "rbf":
            return float(1 / (2 * total_variance))
        means = preprocessor.means / preprocessor.scales
        return float(1 / (total_variance + means @ means))

    def evaluate(
        self, products: Array, left_squared_norms: Array, right_squared_norms: Array
    ) -> Array:
        """Return the kernel values of pairs of rows.

        Args:
            products: The inner product of each pair. It is overwritten.
            left_squared_norms: Those of the first rows, broadcastable to `products`.
            right_squared_norms: Those of the second rows, broadcastable to `products`.

        Raises:
            InputError: If the polynomial kernel overflows.
        """
        if self.name == "cosine":
            for squared_norms in (left_squared_norms, right_squared_norms):
                products *= 1 / np.sqrt(np.where(squared_norms > 0, squared_norms, 1))
            return products
        if self.name == "rbf":
            products *= 2 * self.gamma
            products -= self.gamma * left_squared_norms
            products -= self.gamma * right_squared_norms
            return np.exp(products, out=products)
        return self._evaluate_polynomial(products)

    def _evaluate_polynomial(self, products: Array) -> Array:
        products *= self.gamma
        products += self.coef0
        powers = products.copy()
        # `np.power` calls pow() for each entry, which is many times slower.
        with np.errstate(over="ignore"):
            for _ in range(self.degree - 1):
                powers *= products
        if not np.abs(powers).max(initial=0) < MAX_KERNEL_VALUE:
            raise InputError(
                "the polynomial kernel overflows with ",
                Setting("gamma", self.gamma),
                " and ",
                Setting("degree", self.degree),
                "; lower one of them",
            )
        return powers


class _LandmarkMatrix(NamedTuple):
    """The preprocessed landmarks, as the right operand of a product with preprocessed rows.

    Attributes:
        transposed: One column per landmark. For sparse landmarks, it has one row only for each
            selected column that is nonzero in some landmark.
        squared_norms: The squared norm of each landmark.
        row_indices: The row of `transposed` for each selected column, or -1. None if dense.
    """

    transposed: Matrix
    squared_norms: Array
    row_indices: Array | None


@dataclass(frozen=True, eq=False)
class NystromProjection(Projection):
    """Computes `(kernel(rows, landmarks) - means) @ loadings`.

    `data` has the arrays of `csr_to_arrays` for the m landmarks; `means`, shape (m,); and
    `loadings`, shape (m, k). Only `transform` and `output_size` need the last two.

    Attributes:
        kernel: The kernel function.
        dtype: The float type of the kernel values and the scores.
        chunk_entries: The number of entries in one chunk of the kernel matrix.
        max_dense_landmark_entries: Sparse landmarks are densified, for a faster product, if that
            takes at most this many entries.
    """

    kernel: Kernel
    dtype: type = np.float64
    chunk_entries: int = KERNEL_CHUNK_ENTRIES
    max_dense_landmark_entries: int = MAX_DENSE_LANDMARK_ENTRIES

    @property
    def output_size(self) -> int:
        return int(self.data.load()["loadings"].shape[1])

    @property
    def landmarks(self) -> Sparse:
        """The unscaled landmark rows over the selected columns, shape (m, d)."""
        return csr_from_arrays(self.data.load(), self.preprocessor.columns.selected_count)

    def transform(self, matrix: Matrix, column_indices: Array) -> Array:
        arrays = self.data.load()
        scores = np.empty((matrix.shape[0], self.output_size), self.dtype)
        for row_slice, kernel_values, _ in self.iter_kernel_chunks(matrix, column_indices):
            kernel_values -= arrays["means"]
            np.matmul(kernel_values, arrays["loadings"], out=scores[row_slice])
        return scores

    def compute_landmark_kernel(self) -> Array:
        """Return the kernel matrix of the landmarks, shape (m, m)."""
        column_indices = np.arange(self.preprocessor.columns.selected_count)
        chunks = self.iter_kernel_chunks(self.landmarks, column_indices)
        return np.vstack([kernel_values for _, kernel_values, _ in chunks])

    def allows_single_precision(self, landmark_kernel: Array) -> bool:
        """Return whether float32 rounding is far below the error of the Nystrom approximation.

        Float32 is twice as fast. `landmark_kernel` is the result of `compute_landmark_kernel`.
        """
        if self.kernel.name == "polynomial":
            return False
        max_squared_norm = self._landmark_matrix.squared_norms.max()
        if not MIN_FLOAT32_SQUARED_NORM < max_squared_norm < MAX_FLOAT32_SQUARED_NORM:
            return False
        max_exponent = self.kernel.gamma * max_squared_norm
        if self.kernel.name == "rbf" and max_exponent > MAX_FLOAT32_RBF_EXPONENT:
            return False
        eigenvalues = np.linalg.eigvalsh(landmark_kernel)
        return bool(eigenvalues[0] > MIN_FLOAT32_EIGENVALUE_RATIO * eigenvalues[-1])

    def iter_kernel_chunks(
        self, matrix: Matrix, column_indices: Array
    ) -> Iterator[tuple[slice, Array, Array]]:
        """Yield the kernel values of consecutive chunks of rows. Arguments are as in `transform`.

        Yields:
            The slice of the chunk's rows; their kernel values with the landmarks, shape
            (rows, m); and the kernel value of each row with itself, shape (rows,).
        """
        landmarks = self._landmark_matrix
        rows = self._preprocess_rows(matrix, column_indices)
        squared_norms: Array = sum_squares(rows, 1).astype(self.dtype)
        if landmarks.row_indices is not None:
            rows = reindex_columns(rows, landmarks.row_indices, landmarks.transposed.shape[0])
        rows_per_chunk = self.chunk_entries // len(landmarks.squared_norms)
        for row_slice in iter_slices(len(squared_norms), rows_per_chunk):
            products = to_dense(slice_rows(rows, row_slice) @ landmarks.transposed)
            norms = squared_norms[row_slice]
            kernel_values = self.kernel.evaluate(products, norms[:, None], landmarks.squared_norms)
            yield row_slice, kernel_values, self.kernel.evaluate(norms.copy(), norms, norms)

    def _preprocess_rows(self, matrix: Matrix, column_indices: Array) -> Matrix:
        preprocessor = self._kernel_preprocessor
        rows = preprocessor.transform(matrix, column_indices, preprocessor.is_dense)
        return cast_matrix(rows, self.dtype)

    @cached_property
    def _kernel_preprocessor(self) -> Preprocessor:
        # Only distances are independent of the origin, and centering avoids cancellation in them.
        if self.kernel.name == "rbf":
            return self.preprocessor
        return UncenteredPreprocessor(self.preprocessor.columns, self.preprocessor.standardize)

    @cached_property
    def _landmark_matrix(self) -> _LandmarkMatrix:
        column_count = self.preprocessor.columns.selected_count
        landmarks = self._preprocess_rows(self.landmarks, np.arange(column_count))
        squared_norms: Array = sum_squares(landmarks, 1).astype(self.dtype)
        if isinstance(landmarks, np.ndarray):
            return _LandmarkMatrix(landmarks.T, squared_norms, None)
        landmarks, nonempty_columns = drop_empty_columns(landmarks)
        row_indices = np.full(column_count, -1)
        row_indices[nonempty_columns] = np.arange(len(nonempty_columns))
        transposed = sp.csr_array(landmarks.T)
        if len(nonempty_columns) * len(squared_norms) <= self.max_dense_landmark_entries:
            transposed = transposed.toarray()
        return _LandmarkMatrix(transposed, squared_norms, row_indices)
