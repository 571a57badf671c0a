"""The block Lanczos solver on diagonal matrices with ties, clusters and wide gaps."""

import numpy as np
import pytest
import scipy.sparse as sp

from beam_epca.algorithms.components import count_components
from beam_epca.errors import ConvergenceError
from beam_epca.linalg.lanczos import solve_lanczos_eigenpairs
from beam_epca.linalg.operators import ImplicitCovarianceOperator
from beam_epca.settings import FitSettings
from tests.support.spectra import assert_eigenpairs


def check_diagonal_matrix(spectrum, k, available_bytes=0):
    """Run block Lanczos on the matrix with the diagonal `spectrum`, and check the result."""
    rows = sp.diags_array(np.sqrt(spectrum / 2))
    operator = ImplicitCovarianceOperator.from_matrix(sp.vstack([rows, -rows], format="csr"))
    settings = FitSettings(components=k)
    values, vectors = solve_lanczos_eigenpairs(
        operator,
        lambda ritz_values: count_components(ritz_values, spectrum.sum(), k, settings),
        max_components=k,
        max_restarts=100,
        available_bytes=available_bytes,
    )
    expected = -np.sort(-spectrum[spectrum > 1e-12 * spectrum.max()])[:k]
    assert_eigenpairs(sp.diags_array(spectrum), values, vectors, expected)


@pytest.mark.parametrize("k", [1, 3, 12])
def test_lanczos_finds_eigenvalue_just_above_large_tie(k):
    check_diagonal_matrix(np.r_[1 + 1e-5, np.ones(2_000), np.linspace(0, 0.5, 500)], k)


def test_lanczos_finds_eigenvalue_above_tie_in_wide_spectrum():
    check_diagonal_matrix(np.r_[1e8, 1 + 3e-5, np.ones(50_000), np.linspace(0, 0.5, 500)], 4)


@pytest.mark.parametrize("k", [4, 6, 8])
def test_lanczos_resolves_cluster_between_wide_gaps(k):
    check_diagonal_matrix(np.r_[1e7, 4e6, 1 + 6e-5 * np.linspace(0, 1, 30), np.full(200, 1e-20)], k)


def test_lanczos_finds_all_copies_of_tie_above_null_space():
    check_diagonal_matrix(np.r_[np.ones(30), np.full(400, 1e-20)], 40)


def test_lanczos_finds_eigenvalue_just_above_null_threshold():
    check_diagonal_matrix(np.r_[1, 1.5e-12, np.linspace(0, 1e-13, 30_000)], 4)


@pytest.mark.slow
def test_lanczos_expands_basis_for_wide_cluster():
    rng = np.random.default_rng(0)
    spectrum = np.r_[1 + 1e-4 * rng.random(200), 0.9 * rng.random(600)]
    check_diagonal_matrix(spectrum, 6, available_bytes=1e8)
    with pytest.raises(ConvergenceError, match="basis of 66 vectors"):
        check_diagonal_matrix(spectrum, 6, available_bytes=0)
