"""A block Davidson method for sparse data whose variance is concentrated in a few columns.

`HeadTailMatrix` partitions the scatter matrix as [[G, B], [B', D]], where the head block G is small
enough to materialize. The method applies if the eigenvalues of the tail block D are far below the
k-th eigenvalue. Each iteration does a Rayleigh-Ritz projection on the head and one block of tail
vectors, and then corrects that block by the diagonally preconditioned residuals. That takes three
or four wide products with the data, where Lanczos takes thirty narrow ones.

`scipy.sparse.linalg.lobpcg` cannot keep the head in its search subspace, which is the reason that
so few iterations suffice.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import iadd

import numpy as np
import scipy.sparse as sp
from scipy.linalg import eigh
from scipy.linalg.blas import dsymm

from beam_epca.data.arrays import Array, Sparse, cast_matrix, iter_slices
from beam_epca.linalg.fallback import decompose_symmetric, run_with_fallback
from beam_epca.linalg.head_tail import HeadTailMatrix
from beam_epca.linalg.lanczos_convergence import report_converged_count
from beam_epca.linalg.operators import CovarianceOperator, ImplicitCovarianceOperator
from beam_epca.linalg.tolerances import (
    EIGENVALUE_TOLERANCE,
    MAX_FLOAT32_CONDITION,
    RESIDUAL_TOLERANCE,
    ZERO_DIVISION_GUARD,
    ComponentCounter,
)
from beam_epca.runtime.parallel import map_partitions, parallel_map, single_blas_thread
from beam_epca.runtime.resources import get_core_count

# The limit on the largest eigenvalue of D, as a fraction of the estimated k-th eigenvalue.
MAX_TAIL_RATIO = 0.3
MAX_ITERATIONS = 8
# The power iteration on the tail stops at this count, or at this ratio of upper to lower bound.
MAX_POWER_ITERATIONS = 5
MAX_BOUND_RATIO = 1.25
# Added to the normalized vector of the power iteration, whose entries must remain positive.
MIN_POWER_ENTRY = 1e-9
# The number of Ritz pairs is rounded up to a multiple of this.
PAIR_COUNT_MULTIPLE = 8
# Trailing Ritz pairs can exceed the k-th at a coupling of 1. The rest is a margin for the pairs
# that are not computed.
MAX_TRAILING_COUPLING = 0.05
# For the residuals, relative to the largest eigenvalue, and the orthogonality of LAPACK's results.
SUBSET_TOLERANCE = 1e-11
# Orthonormalization drops the eigenvectors of the normalized Gram matrix below this eigenvalue.
MIN_GRAM_EIGENVALUE = 1e-10
# The number of rows that orthonormalization converts to float64 together.
ORTHONORMALIZATION_BATCH_ROWS = 2_048


def solve_preconditioned_eigenpairs(
    operator: CovarianceOperator, count_components: ComponentCounter, max_components: int
) -> tuple[Array, Array] | None:
    """Return the k largest eigenpairs of `operator`, or None if the method does not apply.

    Args:
        operator: The matrix. The method needs sparse in-memory rows with a low-variance tail.
        count_components: Returns k, at most `max_components`, for eigenvalue estimates.
        max_components: The upper bound on k.

    Returns:
        The eigenvalues, shape (k,), descending, and the eigenvectors, shape (dimension, k). The
        result is also None if they do not meet the tolerances within `MAX_ITERATIONS`.
    """
    if not isinstance(operator, ImplicitCovarianceOperator):
        return None
    matrix = operator.uncentered.matrix
    if not sp.issparse(matrix):
        return None

    # The sorted diagonal estimates the spectrum.
    column_order = np.argsort(-operator.diagonal, kind="stable")
    scale = operator.diagonal[column_order[max_components]]
    if operator.diagonal[column_order[0]] > MAX_FLOAT32_CONDITION * scale:
        return None
    head_size = _choose_head_size(matrix, max_components)
    if head_size is None:
        return None
    tail_indices = column_order[head_size:]
    # The means alone give the uncentered tail an eigenvalue of at least this, which needs no pass.
    tail_sums = operator.column_sums[tail_indices]
    if tail_sums @ tail_sums / operator.row_count > MAX_TAIL_RATIO * scale:
        return None
    tail_bound = _bound_tail_eigenvalues(matrix, tail_indices, MAX_TAIL_RATIO * scale)
    if not tail_bound:
        return None

    partitioned = HeadTailMatrix(operator, column_order, head_size, scale)
    return _iterate_davidson(partitioned, tail_bound / scale, count_components, max_components)


def _choose_head_size(matrix: Sparse, max_components: int) -> int | None:
    """Return the number of head columns, or None if the limits allow too few."""
    column_count = matrix.shape[1]
    preferred_size = max(16 * max_components, 512)
    # The dense solves on the head must take less time than the sparse products, and less memory
    # than the vectors.
    max_size_by_time = np.cbrt(20 * max_components * matrix.nnz)
    max_size_by_memory = max(1_024, np.sqrt(column_count * max_components / 6))
    head_size = int(min(preferred_size, column_count / 2, max_size_by_time, max_size_by_memory))
    if head_size < 4 * max_components + 16:
        return None
    return head_size


def _bound_tail_eigenvalues(matrix: Sparse, tail_indices: Array, max_bound: float) -> float | None:
    """Return an upper bound on the eigenvalues of D, or None if it would exceed `max_bound`.

    This is the Collatz-Wielandt bound: with T the tail columns and x any positive vector, no
    eigenvalue exceeds the largest entry of |T|'|T| x / x. Power iteration improves x.
    """
    magnitudes = cast_matrix(matrix if matrix.dtype == bool else abs(matrix), float)
    vector = np.zeros(matrix.shape[1])
    vector[tail_indices] = 1
    upper_bound = np.inf
    for _ in range(MAX_POWER_ITERATIONS):
        tail_vector = vector[tail_indices]
        product = (magnitudes.T @ (magnitudes @ vector))[tail_indices]
        upper_bound = (product / tail_vector).max()
        # No further iteration can reduce the upper bound below this Rayleigh quotient.
        lower_bound = product @ tail_vector / (tail_vector @ tail_vector)
        if lower_bound > max_bound or upper_bound < MAX_BOUND_RATIO * lower_bound:
            break
        vector[tail_indices] = product / product.max() + MIN_POWER_ENTRY
    return float(upper_bound) if upper_bound <= max_bound else None


def _iterate_davidson(
    matrix: HeadTailMatrix,
    tail_bound: float,
    count_components: ComponentCounter,
    max_components: int,
) -> tuple[Array, Array] | None:
    """Return the unscaled eigenpairs, or None. `tail_bound` bounds the scaled eigenvalues of D."""
    max_pairs = 2 * max_components + 16
    ritz_values, ritz_coefficients = _solve_largest_eigenpairs(matrix.head_matrix, max_pairs)
    # The i-th eigenvalue exceeds the i-th of G by at most `tail_bound`, so these pairs cannot be
    # among the first k.
    excluded_indices = np.flatnonzero(ritz_values + tail_bound < ritz_values[max_components - 1])
    if len(excluded_indices) == 0:
        return None
    min_pairs = max(excluded_indices[0], max_components + 1)
    pair_count = min(math.ceil(min_pairs / PAIR_COUNT_MULTIPLE) * PAIR_COUNT_MULTIPLE, max_pairs)
    ritz_values = ritz_values[:pair_count]
    ritz_coefficients = ritz_coefficients[:, :pair_count]

    tail_basis = np.zeros((matrix.tail_size, 0), np.float32)
    for _ in range(MAX_ITERATIONS):
        if not ritz_values[-1] > tail_bound:
            return None
        tails, residuals = matrix.correct_tails(ritz_values, ritz_coefficients, tail_basis)
        eigenvalues = ritz_values * matrix.scale
        k = count_components(eigenvalues)
        report_converged_count(ritz_values, residuals, k)
        if _has_converged(ritz_values, residuals, k, tail_bound):
            # k is ambiguous if the variance fraction is met within the eigenvalues' errors.
            margins = (1 - EIGENVALUE_TOLERANCE, 1 + EIGENVALUE_TOLERANCE)
            if any(count_components(eigenvalues * margin) != k for margin in margins):
                return None
            del tails
            eigenvectors = matrix.compute_ritz_vectors(ritz_coefficients[:, :k], tail_basis)
            return eigenvalues[:k], eigenvectors
        del tail_basis
        tail_basis = _orthonormalize(tails)
        del tails
        ritz_values, ritz_coefficients = _solve_largest_eigenpairs(
            matrix.compute_projected_matrix(tail_basis), pair_count
        )
    return None


def _has_converged(ritz_values: Array, residuals: Array, k: int, tail_bound: float) -> bool:
    """Return whether the first k Ritz pairs meet the tolerances and no later pair can exceed them.

    All residuals lie in the tail, whose eigenvalues are at most `tail_bound`. So the errors of
    the first k values are quadratic in their residuals, and by the Schur complement the later
    pairs yield no eigenvalue above t while sum(residual**2 / (t - value)) < t - `tail_bound`.
    """
    if not np.all(residuals[:k] <= RESIDUAL_TOLERANCE * ritz_values[:k]):
        return False
    threshold = ritz_values[k - 1] * (1 + EIGENVALUE_TOLERANCE)
    coupling = np.sum(residuals[k:] ** 2 / (threshold - ritz_values[k:])) / (threshold - tail_bound)
    return bool(coupling <= MAX_TRAILING_COUPLING)


def _solve_largest_eigenpairs(matrix: Array, pair_count: int) -> tuple[Array, Array]:
    """Return the `pair_count` largest eigenvalues, descending, and their eigenvectors."""
    values, vectors = run_with_fallback(
        lambda: _solve_subset(matrix, pair_count), lambda: decompose_symmetric(matrix)
    )
    return values[::-1][:pair_count], vectors[:, ::-1][:, :pair_count]


def _solve_subset(matrix: Array, pair_count: int) -> tuple[Array, Array] | None:
    """Return the `pair_count` largest eigenpairs, ascending, or None if they fail verification.

    On tied eigenvalues LAPACK's subset driver may raise, or return too few or inaccurate vectors.
    """
    index_range = (len(matrix) - pair_count, len(matrix) - 1)
    values, vectors = eigh(matrix, subset_by_index=index_range, check_finite=False)
    if len(values) != pair_count:
        return None
    residual = np.abs(dsymm(1.0, matrix.T, vectors) - vectors * values).max()
    orthogonality_error = np.abs(vectors.T @ vectors - np.eye(pair_count)).max()
    if residual <= SUBSET_TOLERANCE * values[-1] and orthogonality_error <= SUBSET_TOLERANCE:
        return values, vectors
    return None


def _orthonormalize(panels: list[Array]) -> Array:
    """Return an orthonormal float32 basis, shape (tail_size, rank), of the columns of `panels`.

    It uses the eigenvectors of the Gram matrix (SVQB), which needs no float64 copy of `panels`.
    """
    tail_size = len(panels[0])
    row_slices = list(iter_slices(tail_size, ORTHONORMALIZATION_BATCH_ROWS))

    def stack_panels(row_slice: slice) -> Array:
        return np.hstack([panel[row_slice] for panel in panels], dtype=float)

    def compute_gram(thread_slices: Sequence[slice]) -> Array:
        return reduce(iadd, (rows.T @ rows for rows in map(stack_panels, thread_slices)))

    with single_blas_thread:
        gram = reduce(iadd, map_partitions(compute_gram, row_slices, get_core_count()))
        norms = np.sqrt(gram.diagonal()) + ZERO_DIVISION_GUARD
        gram_values, gram_vectors = decompose_symmetric(gram / np.outer(norms, norms))
        is_retained = gram_values > MIN_GRAM_EIGENVALUE
        coefficients = (gram_vectors / norms[:, None])[:, is_retained]
        coefficients /= np.sqrt(gram_values[is_retained])
        basis = np.empty((tail_size, coefficients.shape[1]), np.float32)

        def fill_basis(row_slice: slice) -> None:
            basis[row_slice] = stack_panels(row_slice) @ coefficients

        parallel_map(fill_basis, row_slices)
    return basis
