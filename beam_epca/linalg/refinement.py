"""Refinement of float32 eigenvectors by first-order perturbation theory.

For approximate eigenpairs (L, V) with residuals R = AV - VL, the matrix V'R holds the coupling
between each two vectors. A coupling to a vector with a much larger eigenvalue is corrected to first
order. The other couplings only contribute to the error estimate.
"""

from collections.abc import Callable

import numpy as np

from beam_epca.data.arrays import Array, iter_slices, sum_squares
from beam_epca.linalg.tolerances import (
    EIGENVALUE_TOLERANCE,
    RESIDUAL_TOLERANCE,
    ZERO_DIVISION_GUARD,
    ComponentCounter,
)
from beam_epca.runtime.parallel import parallel_map, single_blas_thread

# The number of vectors that a thread processes together.
PANEL_WIDTH = 128
# A coupling is corrected if the gap, relative to the smaller eigenvalue, exceeds this.
MIN_CORRECTED_GAP = 1


def refine_eigenpairs(
    matmat: Callable[[Array], Array],
    initial_vectors: Array,
    count_components: ComponentCounter,
    max_omitted_ratio: float,
) -> tuple[Array, Array] | None:
    """Return the k largest eigenpairs in float64, or None if they do not meet the tolerances.

    Args:
        matmat: Returns the matrix times an array of shape (dimension, m), in float64.
        initial_vectors: The approximate leading eigenvectors, shape (dimension, vector_count).
        count_components: Returns k, at most vector_count, for descending eigenvalues.
        max_omitted_ratio: An upper bound on the eigenvalues that `initial_vectors` omits, as a
            fraction of the k-th eigenvalue.

    Returns:
        The eigenvalues, shape (k,), descending, and the eigenvectors, shape (dimension, k).
    """
    vector_count = initial_vectors.shape[1]
    values = np.empty(vector_count)
    vectors = np.empty(initial_vectors.shape)
    # Each residual is divided by its eigenvalue, so couplings, gaps and errors are all relative.
    residuals = np.empty(initial_vectors.shape, np.float32)

    def compute_rayleigh_quotients(panel: slice) -> None:
        """Fill this panel of `values`, `vectors` and `residuals`."""
        unit_vectors = np.array(initial_vectors[:, panel], float, order="C")
        unit_vectors /= np.sqrt(sum_squares(unit_vectors, 0))
        products = matmat(unit_vectors)
        values[panel] = np.einsum("ij,ij->j", unit_vectors, products)
        vectors[:, panel] = unit_vectors
        residuals[:, panel] = products / values[panel] - unit_vectors

    def correct_vectors(panel: slice) -> tuple[Array, Array]:
        """Update `vectors`; return the eigenvalue errors and the remaining squared residuals."""
        couplings = initial_vectors.T @ residuals[:, panel]
        squared_residuals = sum_squares(residuals[:, panel], 0)
        gaps = (values[:, None] / values[panel] - 1).astype(np.float32)

        dominant = slice(np.sum(values > (1 + MIN_CORRECTED_GAP) * values[panel].min()))
        corrected_couplings = np.where(gaps[dominant] > MIN_CORRECTED_GAP, couplings[dominant], 0)
        vectors[:, panel] -= initial_vectors[:, dominant] @ (
            corrected_couplings / np.maximum(gaps[dominant], MIN_CORRECTED_GAP)
        )

        # A coupling shifts an eigenvalue by its square over the gap, and by at most itself.
        shifts = couplings**2 / np.maximum(np.abs(gaps), np.abs(couplings) + ZERO_DIVISION_GUARD)
        omitted_squared_couplings = (squared_residuals - sum_squares(couplings, 0)).clip(0)
        errors = shifts.sum(axis=0) + omitted_squared_couplings / (1 - max_omitted_ratio)
        return errors, squared_residuals - sum_squares(corrected_couplings, 0)

    panels = list(iter_slices(vector_count, PANEL_WIDTH))
    with single_blas_thread:
        parallel_map(compute_rayleigh_quotients, panels)
        errors, squared_residuals = np.hstack(parallel_map(correct_vectors, panels))

    order = np.argsort(-values, kind="stable")
    values = values[order]
    errors = errors[order].astype(float)
    k = count_components(values * (1 - errors))
    is_accurate = (
        errors[:k].max() <= EIGENVALUE_TOLERANCE
        and squared_residuals[order[:k]].max() <= RESIDUAL_TOLERANCE**2
    )
    # k is ambiguous if the variance fraction is met within the eigenvalues' errors.
    if not is_accurate or k != count_components(values * (1 + errors)):
        return None
    return values[:k], vectors.take(order[:k], axis=1)
