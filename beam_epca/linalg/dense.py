"""The dense eigensolver: Householder tridiagonalization, then divide and conquer.

A large matrix is first solved in float32, and the eigenpairs are refined in float64. If they fail
an accuracy check, it is solved in float64. If divide and conquer does not converge, the solver
falls back to QR iteration.
"""

import numpy as np
from scipy.linalg import eigh, eigh_tridiagonal, get_lapack_funcs

from beam_epca.data.arrays import FLOAT64_BYTES, Array
from beam_epca.linalg.fallback import run_with_fallback
from beam_epca.linalg.operators import CovarianceOperator
from beam_epca.linalg.refinement import refine_eigenpairs
from beam_epca.linalg.tolerances import (
    MAX_FLOAT32_CONDITION,
    ComponentCounter,
    has_small_residual_variance,
    is_rank_limited,
)

# From this dimension on, float32 saves more time than the refinement of its results costs.
MIN_FLOAT32_DIMENSION = 1_500
# The refinement needs every eigenpair whose eigenvalue is at least this fraction of the k-th.
NEIGHBOR_RATIO = 0.99
# The relative amount by which float32 may overestimate an eigenvalue.
FLOAT32_EIGENVALUE_MARGIN = 1e-5
# The largest block size of LAPACK's `ormqr`, which determines its optimal workspace.
ORMQR_BLOCK_SIZE = 64


def solve_dense_eigenpairs(
    operator: CovarianceOperator,
    count_components: ComponentCounter,
    min_float32_dimension: int = MIN_FLOAT32_DIMENSION,
) -> tuple[Array, Array]:
    """Return the k largest eigenpairs of `operator`, by materializing it.

    Args:
        operator: The matrix, shape (dimension, dimension).
        count_components: Returns k for descending eigenvalues.
        min_float32_dimension: The smallest dimension for which float32 is tried first.

    Returns:
        The eigenvalues, shape (k,), descending, and the eigenvectors, shape (dimension, k).
    """
    if operator.dimension < min_float32_dimension:
        return _solve_float64(operator, count_components)
    return run_with_fallback(
        lambda: _solve_float32(operator, count_components),
        lambda: _solve_float64(operator, count_components),
    )


def estimate_dense_bytes(dimension: int, max_components: int) -> int:
    """Return the peak memory of `solve_dense_eigenpairs` for a matrix with `dimension` rows."""
    # The matrix, all eigenvectors of its tridiagonal form, LAPACK's workspace, and the result.
    return FLOAT64_BYTES * (3 * dimension**2 + dimension * max_components)


def _solve_float64(
    operator: CovarianceOperator, count_components: ComponentCounter
) -> tuple[Array, Array]:
    """Solve by divide and conquer, and by the slower QR iteration if that does not converge."""

    def solve_by_qr_iteration() -> tuple[Array, Array]:
        values, vectors = eigh(operator.to_dense().T, driver="ev", overwrite_a=True)
        k = count_components(values[::-1])
        return values[::-1][:k], vectors[:, ::-1][:, :k].copy()

    return run_with_fallback(
        lambda: _solve_by_divide_and_conquer(operator.to_dense(), count_components),
        solve_by_qr_iteration,
    )


def _solve_float32(
    operator: CovarianceOperator, count_components: ComponentCounter
) -> tuple[Array, Array] | None:
    """Solve in float32 and refine. Return None if the result would not meet the tolerances."""
    # The sorted diagonal estimates the spectrum before any work is done.
    diagonal = -np.sort(-operator.diagonal)
    if diagonal[0] > MAX_FLOAT32_CONDITION * diagonal[count_components(diagonal) - 1]:
        return None

    # Scale the entries into the range of float32.
    scale = diagonal[0]
    matrix = operator.to_dense()
    float32_matrix = np.empty(matrix.shape, np.float32)
    np.divide(matrix, scale, out=float32_matrix, casting="same_kind")
    matmat = operator.matmat if operator.has_fast_matmat() else matrix.__matmul__
    del matrix

    def count_with_neighbors(scaled_values: Array) -> int:
        # Overestimated eigenvalues would reach a variance fraction with too few components.
        max_components = count_components(scaled_values * scale * (1 - FLOAT32_EIGENVALUE_MARGIN))
        return int(np.sum(scaled_values >= NEIGHBOR_RATIO * scaled_values[max_components - 1]))

    scaled_values, vectors = _solve_by_divide_and_conquer(float32_matrix, count_with_neighbors)
    del float32_matrix
    if not scaled_values[0] < MAX_FLOAT32_CONDITION * scaled_values[-1]:
        return None

    eigenpairs = refine_eigenpairs(matmat, vectors, count_components, NEIGHBOR_RATIO)
    if eigenpairs is None:
        return None
    values = eigenpairs[0]
    if len(values) == operator.dimension:
        return eigenpairs
    # float32 cannot distinguish a null eigenvalue from one below 1e-7 of the largest.
    if is_rank_limited(values, count_components):
        return None
    if has_small_residual_variance(values, diagonal.sum()):
        return None
    return eigenpairs


def _solve_by_divide_and_conquer(
    matrix: Array, count_components: ComponentCounter
) -> tuple[Array, Array]:
    """Return the k largest eigenpairs, with eigenvectors in the dtype of `matrix`.

    This calls the three steps of LAPACK's `syevd` separately, unlike `scipy.linalg.eigh`, so that
    k is known before the back-transformation, which then processes k vectors instead of all.
    `matrix` is overwritten.
    """
    if len(matrix) == 1:
        return matrix[0], np.ones((1, 1))
    sytrd, sytrd_lwork, ormqr = get_lapack_funcs(("sytrd", "sytrd_lwork", "ormqr"), [matrix])

    workspace_size = int(sytrd_lwork(len(matrix), lower=1)[0])
    reflectors, diagonal, subdiagonal, reflector_scales, _ = sytrd(
        matrix.T, lower=1, lwork=workspace_size, overwrite_a=1
    )

    # The errors of this step are relative to the largest eigenvalue, so it always uses float64.
    values, vectors = eigh_tridiagonal(
        diagonal.astype(float), subdiagonal.astype(float), lapack_driver="stevd"
    )
    values = values[::-1]
    k = count_components(values)
    vectors = np.array(vectors[:, ::-1][:, :k], matrix.dtype, order="F")

    workspace_size = ORMQR_BLOCK_SIZE * (k + ORMQR_BLOCK_SIZE + 1)
    vectors[1:] = ormqr(
        side="L",
        trans="N",
        a=reflectors[1:, :-1],
        tau=reflector_scales,
        c=vectors[1:],
        lwork=workspace_size,
        overwrite_c=1,
    )[0]
    return values[:k], vectors
