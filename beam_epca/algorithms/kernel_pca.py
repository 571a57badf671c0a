"""Kernel PCA by the Nystrom method, in two passes.

The first pass samples landmark rows. With K the kernel between all rows and the landmarks, and
U w U' the kernel among the landmarks, K U / sqrt(w) are the rows' coordinates in the feature space
that the landmarks span. PCA of those needs only K'K, which the second pass accumulates.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import isqrt

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from beam_epca.algorithms.analyzer import Analyzer, ReducingAccumulator
from beam_epca.algorithms.components import Components, count_components, fix_signs, get_stop_reason
from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.covariance import BlockAnalyzer
from beam_epca.covariance.accumulator import CovarianceAccumulator
from beam_epca.covariance.plans import CovarianceStrategy
from beam_epca.data.arrays import (
    FLOAT64_BYTES,
    Array,
    Matrix,
    csr_from_arrays,
    csr_to_arrays,
    replace_values,
)
from beam_epca.data.blocks import RowBlock
from beam_epca.data.hashing import hash_uint64
from beam_epca.data.store import Arrays
from beam_epca.errors import InputError, Message, Setting
from beam_epca.linalg.cross_products import mirror_lower_triangle
from beam_epca.linalg.dense import solve_dense_eigenpairs
from beam_epca.linalg.fallback import decompose_symmetric
from beam_epca.linalg.operators import PrecomputedCovarianceOperator
from beam_epca.model import Model
from beam_epca.preprocessing.preprocessor import Preprocessor
from beam_epca.projections.nystrom import Kernel, NystromProjection
from beam_epca.runtime.budget import get_available_bytes, get_memory_budget, get_thread_count
from beam_epca.runtime.parallel import single_blas_thread
from beam_epca.statistics.accumulator import ColumnStatisticsAccumulator
from beam_epca.statistics.columns import ColumnStatistics
from beam_epca.validation import format_size

# The solver holds this many float64 matrices of shape (landmarks, landmarks).
SOLVER_MATRIX_COUNT = 8
# Each thread needs this many bytes for each stored entry of the landmark rows.
LANDMARK_ENTRY_BYTES = 32
# With this many rows per landmark, the approximation error exceeds float32's rounding error.
MIN_FLOAT32_ROWS_PER_LANDMARK = 20
# Eigenvectors of the landmarks' kernel below this fraction of its largest eigenvalue are dropped,
# because they would amplify the rounding error of K'K.
MIN_RELATIVE_EIGENVALUE = 1e-11
# The centered kernel counts as zero if its variance is below this fraction of its diagonal.
MIN_RELATIVE_VARIANCE = 1e-13
# An eigenvalue counts as zero up to this multiple of its estimated rounding error.
NOISE_SAFETY_FACTOR = 4


def start_kernel_pca(
    context: FitContext, columns: ColumnStatistics, _: ColumnStatisticsAccumulator
) -> "LandmarkAnalyzer":
    """Check that the landmarks fit in the memory budget, and return the pass that samples them."""
    preprocessor = Preprocessor(columns, context.settings.standardize)
    landmark_count = min(context.method_settings.landmarks, columns.row_count)
    _check_landmarks_fit(landmark_count, preprocessor, context.settings.memory)
    return LandmarkAnalyzer(context, preprocessor, landmark_count)


def _check_landmarks_fit(
    landmark_count: int, preprocessor: Preprocessor, memory: int | str | None
) -> None:
    columns = preprocessor.columns
    available_bytes = get_available_bytes(memory, len(columns.names))
    thread_count = get_thread_count(memory)
    entries_per_row = columns.counts.sum() / columns.row_count
    if preprocessor.is_dense:
        entries_per_row = columns.selected_count
    max_by_matrices = isqrt(
        available_bytes // (FLOAT64_BYTES * (SOLVER_MATRIX_COUNT + thread_count))
    )
    max_by_rows = available_bytes / (LANDMARK_ENTRY_BYTES * thread_count * entries_per_row)
    max_landmarks = int(min(max_by_matrices, max_by_rows))
    if landmark_count <= max_landmarks:
        return
    remedy = Message("raise ", Setting("memory"))
    if max_landmarks > 1:
        remedy = Message("pass ", Setting("landmarks", max_landmarks), ", or ", remedy)
    budget = Setting("memory", format_size(get_memory_budget(memory)))
    raise InputError(f"{landmark_count:,} landmarks do not fit in ", budget, "; ", remedy)


@dataclass(frozen=True)
class LandmarkAnalyzer(Analyzer[ReducingAccumulator]):
    """Samples distinct rows as landmarks. Its output is the pass that accumulates K'K.

    Each row gets a pseudorandom priority from its content and its line number, and the lowest
    priorities win, so the sample does not depend on how the rows are divided into blocks.
    """

    preprocessor: Preprocessor
    landmark_count: int
    min_float32_rows_per_landmark: float = MIN_FLOAT32_ROWS_PER_LANDMARK

    def create_accumulator(self) -> ReducingAccumulator:
        column_count = self.preprocessor.columns.selected_count
        return ReducingAccumulator(partial(_merge_samples, self.landmark_count, column_count))

    def add_input(self, accumulator: ReducingAccumulator, block: RowBlock) -> ReducingAccumulator:
        rows = block.load()
        column_indices = self.preprocessor.find_column_indices(rows.names)
        matrix = self.preprocessor.select_columns(rows.matrix, column_indices)
        _, line_numbers = block.locate_lines(rows.line_indices)
        fingerprints = _compute_fingerprints(matrix, self.context.method_settings.seed)
        offsets = np.asarray(line_numbers.fill_null(0)).astype(np.uint64)
        priorities = hash_uint64(fingerprints + offsets)
        return accumulator.add_arrays(
            _take_sample(matrix, priorities, fingerprints, self.landmark_count)
        )

    def extract_output(self, accumulator: ReducingAccumulator) -> "KernelCovarianceAnalyzer":
        parameters = self.context.method_settings
        gamma = parameters.gamma or Kernel.compute_default_gamma(
            parameters.kernel, self.preprocessor
        )
        kernel = Kernel(parameters.kernel, gamma, parameters.degree, parameters.coef0)
        landmarks = self.context.shared_store.put(accumulator.load())
        projection = NystromProjection(self.preprocessor, landmarks, kernel)
        landmark_kernel = projection.compute_landmark_kernel()
        min_row_count = self.min_float32_rows_per_landmark * self.landmark_count
        # With fewer distinct rows than requested landmarks, every row is one, and the fit is exact.
        is_approximate = (
            self.preprocessor.columns.row_count >= min_row_count
            and len(landmark_kernel) == self.landmark_count
        )
        if is_approximate and projection.allows_single_precision(landmark_kernel):
            projection = replace(projection, dtype=np.float32)
        shifts = landmark_kernel.mean(axis=0).astype(projection.dtype)
        return KernelCovarianceAnalyzer(self.context, projection, shifts)


def _compute_fingerprints(matrix: Matrix, seed: int) -> Array:
    """Return a 64-bit hash of each row, which is the same for its dense and its sparse form."""
    weights = np.random.default_rng(seed).integers(2**64, size=matrix.shape[1], dtype=np.uint64)
    if isinstance(matrix, np.ndarray):
        hashes = _hash_values(matrix)
    else:
        hashes = replace_values(matrix, _hash_values(matrix.data))
    return hashes @ (weights | np.uint64(1))


def _hash_values(values: Array) -> Array:
    """Return a hash of each value. Zero hashes to 0; adding 0.0 converts -0.0 to 0.0."""
    return hash_uint64(np.nan_to_num(values.astype(float) + 0.0, nan=np.inf).view(np.uint64))


def _take_sample(matrix: Matrix, priorities: Array, fingerprints: Array, row_count: int) -> Arrays:
    """Return the `row_count` distinct rows with the lowest priorities.

    A repeated row has one priority for each occurrence, and is sampled at most once.
    """
    order = np.argsort(priorities)
    _, first_occurrences = np.unique(fingerprints[order], return_index=True)
    indices = order[np.sort(first_occurrences)[:row_count]]
    sample = {"priorities": priorities[indices], "fingerprints": fingerprints[indices]}
    return sample | csr_to_arrays(sp.csr_array(matrix[indices], dtype=float))


def _merge_samples(row_count: int, column_count: int, samples: Sequence[Arrays]) -> Arrays:
    matrix = sp.vstack([csr_from_arrays(sample, column_count) for sample in samples], "csr")
    priorities = np.concatenate([sample["priorities"] for sample in samples])
    fingerprints = np.concatenate([sample["fingerprints"] for sample in samples])
    return _take_sample(matrix, priorities, fingerprints, row_count)


@dataclass(frozen=True)
class KernelCovarianceAnalyzer(BlockAnalyzer):
    """Accumulates K'K, and extracts the kernel principal components as a `Model`.

    Attributes:
        projection: The landmarks and the kernel, without loadings yet.
        shifts: Approximate column means of K. Subtracting them first avoids cancellation.
    """

    projection: NystromProjection
    shifts: Array

    def add_input(
        self, accumulator: CovarianceAccumulator, block: RowBlock
    ) -> CovarianceAccumulator:
        rows = block.load()
        column_indices = self.projection.preprocessor.find_column_indices(rows.names)
        chunks = self.projection.iter_kernel_chunks(rows.matrix, column_indices)
        with single_blas_thread:
            for _, kernel_chunk, kernel_diagonal in chunks:
                kernel_chunk -= self.shifts
                accumulator.add_matrix(kernel_chunk, CovarianceStrategy.PRECOMPUTED)
                accumulator.add_sums({"trace": kernel_diagonal.sum(dtype=float, keepdims=True)})
        return accumulator

    def extract_output(self, accumulator: CovarianceAccumulator) -> Model:
        totals = accumulator.get_totals()
        row_count = accumulator.row_count
        scatter = PrecomputedCovarianceOperator(
            mirror_lower_triangle(totals["products"]), totals["sums"], row_count
        )
        landmark_kernel = replace(self.projection, dtype=np.float64).compute_landmark_kernel()
        components, basis = self._compute_components(scatter, landmark_kernel, row_count)
        means = self.shifts + totals["sums"] / row_count
        arrays = {
            **self.projection.data.load(),
            "loadings": components.loadings,
            "means": means.astype(self.projection.dtype),
        }
        # The trace of the centered kernel of all rows, of which the landmarks capture a fraction.
        full_scatter = totals["trace"][0] - row_count * np.sum((means @ basis) ** 2)
        captured_scatter = components.total_variance * (row_count - 1)
        return self.context.build_model(
            replace(self.projection, data=self.context.shared_store.put(arrays)),
            "nystrom",
            components,
            gamma=self.projection.kernel.gamma,
            landmarks=len(landmark_kernel),
            landmark_share=min(1.0, float(captured_scatter / full_scatter)),
        )

    def _compute_components(
        self, scatter: PrecomputedCovarianceOperator, landmark_kernel: Array, row_count: int
    ) -> tuple[Components, Array]:
        """Return the components as loadings on the columns of K, and the basis U / sqrt(w)."""
        settings = self.context.settings
        dtype = self.projection.dtype
        kernel_eigenvalues, kernel_eigenvectors = decompose_symmetric(landmark_kernel)
        is_kept = kernel_eigenvalues > MIN_RELATIVE_EIGENVALUE * kernel_eigenvalues[-1]
        basis = kernel_eigenvectors[:, is_kept] / np.sqrt(kernel_eigenvalues[is_kept])
        feature_scatter = PrecomputedCovarianceOperator(
            basis.T @ scatter.matrix @ basis, np.zeros(basis.shape[1]), row_count
        )
        trace = feature_scatter.diagonal.sum()
        if not trace > MIN_RELATIVE_VARIANCE * row_count * landmark_kernel.diagonal().mean():
            raise InputError(
                "the centered kernel matrix has zero variance (",
                Setting("kernel", self.context.method_settings.kernel),
                f", gamma {self.projection.kernel.gamma:g}); change ",
                Setting("gamma"),
                " or ",
                Setting("kernel"),
            )
        # The basis amplifies the rounding error of K'K by up to its smallest eigenvalue's inverse.
        rounding_error = np.finfo(dtype).eps * scatter.diagonal.mean()
        noise_level = rounding_error / kernel_eigenvalues[is_kept][0] * NOISE_SAFETY_FACTOR
        max_components = min(settings.max_components or row_count, row_count - 1)

        def choose_k(eigenvalues: Array) -> int:
            threshold = min(noise_level, eigenvalues[0] / 2)
            return count_components(eigenvalues, trace, max_components, settings, threshold)

        eigenvalues, eigenvectors = solve_dense_eigenpairs(feature_scatter, choose_k)
        loadings = (basis @ eigenvectors).astype(dtype)
        fix_signs(loadings, pa.array(np.arange(len(loadings))))
        stopped_by = get_stop_reason(eigenvalues, trace, settings)
        components = Components(
            eigenvalues / (row_count - 1), loadings, stopped_by, trace / (row_count - 1)
        )
        return components, basis
