"""The Jacobi-preconditioned conjugate gradient method, for several right-hand sides at once.

`scipy.sparse.linalg.cg` takes one right-hand side, so it would read the data once per step for
each of them, whereas here they share every matrix product.
"""

from collections.abc import Callable

import numpy as np

from beam_epca.data.arrays import Array
from beam_epca.errors import ConvergenceError, Setting

# A search direction p is in the null space if p'Ap is at most this fraction of p' diag(A) p.
MIN_RELATIVE_CURVATURE = 1e-12


def solve_conjugate_gradient(
    matmat: Callable[[Array], Array],
    diagonal: Array,
    right_hand_sides: Array,
    tolerance: float,
    max_iterations: int,
) -> Array:
    """Return X, shape (dimension, m), such that A X = B for a positive semi-definite A.

    Args:
        matmat: Returns A times an array of shape (dimension, m).
        diagonal: The diagonal of A, shape (dimension,), which is the preconditioner.
        right_hand_sides: B, shape (dimension, m).
        tolerance: The residual norm at which a column has converged, relative to its initial
            value. The norm is weighted by the inverse of `diagonal`.
        max_iterations: The iteration limit. Each iteration calls `matmat` once.

    Raises:
        LinAlgError: If A is singular and a column of B is outside its range.
        ConvergenceError: If a column has not converged within `max_iterations`.
    """
    solution = np.zeros(right_hand_sides.shape)
    residuals = right_hand_sides.copy()
    directions = residuals / diagonal[:, None]
    squared_norms = np.einsum("ij,ij->j", residuals, directions)
    max_squared_norms = tolerance**2 * squared_norms
    for _ in range(max_iterations):
        is_active = squared_norms > max_squared_norms
        if not is_active.any():
            return solution

        products = matmat(directions)
        curvatures = np.einsum("ij,ij->j", directions, products)
        is_null_direction = curvatures <= MIN_RELATIVE_CURVATURE * (diagonal @ directions**2)
        if np.any(is_active & is_null_direction):
            raise np.linalg.LinAlgError("the linear system is singular and has no solution")

        step_sizes = _divide_where(squared_norms, curvatures, is_active)
        solution += step_sizes * directions
        residuals -= step_sizes * products

        preconditioned_residuals = residuals / diagonal[:, None]
        previous_squared_norms = squared_norms
        squared_norms = np.einsum("ij,ij->j", residuals, preconditioned_residuals)
        direction_weights = _divide_where(squared_norms, previous_squared_norms, is_active)
        directions = preconditioned_residuals + direction_weights * directions
    raise ConvergenceError(
        f"the conjugate gradient solver did not converge in {max_iterations:,} iterations. "
        "Increase ",
        Setting("shrinkage"),
        " or ",
        Setting("max_restarts"),
    )


def _divide_where(numerators: Array, denominators: Array, mask: Array) -> Array:
    """Return the quotients where `mask` is true, and 0 elsewhere."""
    return np.divide(numerators, denominators, out=np.zeros(len(mask)), where=mask)
