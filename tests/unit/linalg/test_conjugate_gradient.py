"""The conjugate gradient solver, against a direct solve."""

import numpy as np
import pytest

from beam_epca.errors import ConvergenceError
from beam_epca.linalg.conjugate_gradient import solve_conjugate_gradient
from tests.support.spectra import generate_symmetric_matrix


def solve_system(matrix, right_hand_sides, max_iterations=200):
    return solve_conjugate_gradient(
        matrix.__matmul__, matrix.diagonal(), right_hand_sides, 1e-10, max_iterations
    )


def test_conjugate_gradient_solves_each_right_hand_side():
    matrix, _ = generate_symmetric_matrix(np.linspace(1, 50, 30))
    right_hand_sides = np.random.default_rng(0).normal(size=(30, 3)) * [1, 0, 1e6]
    expected = np.linalg.solve(matrix, right_hand_sides)
    np.testing.assert_allclose(solve_system(matrix, right_hand_sides), expected, rtol=1e-6)


def test_conjugate_gradient_rejects_inconsistent_system():
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        solve_system(np.ones((2, 2)), np.array([[1.0], [-1.0]]))


def test_conjugate_gradient_raises_at_iteration_limit():
    matrix, _ = generate_symmetric_matrix(np.linspace(1, 50, 30))
    with pytest.raises(
        ConvergenceError, match=r"2 iterations\. Increase shrinkage or max_restarts"
    ):
        solve_system(matrix, np.ones((30, 1)), max_iterations=2)
