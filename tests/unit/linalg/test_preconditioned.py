"""The preconditioned solver for sparse rows with skewed column variances."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp

from beam_epca import EPCA
from beam_epca.algorithms import components
from beam_epca.linalg import preconditioned
from beam_epca.linalg.operators import ImplicitCovarianceOperator
from beam_epca.linalg.preconditioned import solve_preconditioned_eigenpairs
from tests.support.spectra import (
    assert_eigenpairs,
    compute_scatter,
    generate_dense_rows,
    generate_spectrum,
    raise_lapack_error,
)


def generate_zipf_matrix(seed, row_count=30_000, column_count=1_300, exponent=1.1, is_binary=True):
    """Return sparse rows whose column frequencies follow a power law."""
    rng = np.random.default_rng(seed)
    weights = np.arange(1, column_count + 1) ** -exponent
    row_indices = np.repeat(np.arange(row_count), rng.geometric(0.15, row_count))
    permutation = rng.permutation(column_count)
    ranks = rng.choice(column_count, len(row_indices), p=weights / weights.sum())
    entries = np.ones(len(row_indices), bool)
    matrix = sp.csr_array((entries, (row_indices, permutation[ranks])), (row_count, column_count))
    if is_binary:
        return matrix
    return matrix * rng.normal(1, 1, column_count)[None].clip(0.5) * 1e20


def generate_head_tail_matrix(rng, spectrum):
    """Return sparse rows whose head has `spectrum`, and is weakly coupled to 1,000 tail columns."""
    head = generate_dense_rows(rng, spectrum)
    coupling = sp.random_array((len(head), 1_000), density=0.002, rng=rng)
    tail = sp.diags_array(rng.uniform(0.01, 0.03, 1_000))
    scale = rng.choice([0, 1e-3, 3e-2])
    return sp.block_array([[head, scale * coupling], [None, tail], [None, -tail]], format="csr")


def append_correlated_columns(matrix, column_count):
    """Append identical rare columns, which form a component that lies entirely in the tail."""
    is_present = np.arange(matrix.shape[0]) < 10
    columns = sp.csr_array(np.outer(is_present, np.ones(column_count, bool)))
    return sp.hstack([matrix, columns], "csr")


def solve_matrix(matrix, k, max_components=None):
    operator = ImplicitCovarianceOperator.from_matrix(sp.csr_array(matrix))
    return solve_preconditioned_eigenpairs(operator, lambda _: k, max_components or k)


def assert_leading_eigenpairs(matrix, values, vectors):
    """Check the eigenpairs with no allowance for rounding, and orthonormality to 1e-6."""
    scatter = compute_scatter(matrix)
    expected = np.linalg.eigvalsh(scatter)[::-1][: len(values)]
    np.testing.assert_allclose(values, expected, rtol=1e-6)
    assert np.all(np.linalg.norm(scatter @ vectors - vectors * values, axis=0) <= 1e-4 * values)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(len(values)), atol=1e-6)


def assert_matches_reference(matrix, eigenpairs, k):
    scatter = compute_scatter(matrix)
    assert_eigenpairs(scatter, *eigenpairs, np.linalg.eigvalsh(scatter)[::-1][:k])


@pytest.mark.parametrize(("seed", "k", "is_binary"), [(0, 1, True), (1, 12, True), (2, 7, False)])
def test_solver_returns_leading_eigenpairs(seed, k, is_binary):
    matrix = generate_zipf_matrix(seed, is_binary=is_binary)
    assert_leading_eigenpairs(matrix, *solve_matrix(matrix, k))
    values, _ = solve_matrix(matrix, 1, max_components=k)
    assert len(values) == 1


def test_solver_finds_all_copies_of_tied_eigenvalues():
    matrix = sp.block_diag([generate_zipf_matrix(0, 10_000, 450)] * 3, "csr")
    assert_leading_eigenpairs(matrix, *solve_matrix(matrix, 7))


def test_solver_finds_small_eigenvalue_of_nearly_collinear_columns():
    matrix = generate_zipf_matrix(0).astype(float)
    column_sums = matrix.sum(axis=0)
    large_column = 60 * matrix[:, [column_sums.argmax()]]
    perturbed_column = large_column + matrix[:, [column_sums.argsort()[-3]]]
    matrix = sp.hstack([matrix, large_column, perturbed_column])
    assert_leading_eigenpairs(matrix, *solve_matrix(matrix, 4))


def test_solver_finds_eigenvalue_that_tail_raises_above_kth():
    # Column 3 is fourth in the head, and first once the tail column in its rows is included.
    diagonal = np.sqrt(np.r_[1, 0.999, 0.998, 0.997, np.linspace(0.02, 0.01, 1_096)])
    rows = sp.diags_array(diagonal).tolil()
    rows[3, 1_099] = 0.07
    rows = sp.vstack([rows, sp.csr_array((1, 1_100))])
    matrix = sp.vstack([rows, -rows])
    assert_matches_reference(matrix, solve_matrix(matrix, 1), 1)


def test_solver_matches_reference_on_random_spectra():
    solved_count = 0
    for seed in range(6):
        rng = np.random.default_rng(seed)
        matrix = generate_head_tail_matrix(rng, generate_spectrum(rng, 40))
        k = int(rng.integers(1, 12))
        eigenpairs = solve_matrix(matrix, k)
        # The solver does not apply to every input.
        if eigenpairs is not None:
            assert_matches_reference(matrix, eigenpairs, k)
            solved_count += 1
    assert solved_count >= 2


def test_solver_returns_none_without_dominant_head():
    assert solve_matrix(generate_zipf_matrix(0, exponent=0), 8) is None
    assert solve_matrix(append_correlated_columns(generate_zipf_matrix(0), 600), 8) is None


@pytest.mark.parametrize("fault", ["error", "missing", "duplicate"])
def test_solver_recovers_from_subset_driver_fault(fault, monkeypatch):
    def solve_with_fault(matrix, **options):
        values, vectors = scipy.linalg.eigh(matrix, **options)
        if fault == "error":
            raise_lapack_error()
        if fault == "missing":
            return values[:-2], vectors[:, :-2]
        vectors[:, -1] = vectors[:, -2]
        return values, vectors

    monkeypatch.setattr(preconditioned, "eigh", solve_with_fault)
    spectrum = np.r_[3, 3, np.linspace(2, 0.1, 38)]
    matrix = generate_head_tail_matrix(np.random.default_rng(0), spectrum)
    assert_matches_reference(matrix, solve_matrix(matrix, 4), 4)


@pytest.mark.parametrize("column_count", [20, 60, 150, 600])
def test_fit_finds_component_in_tail(column_count):
    matrix = append_correlated_columns(generate_zipf_matrix(0), column_count)
    estimator = EPCA(8).fit(matrix)
    values = estimator.explained_variance_ * (matrix.shape[0] - 1)
    assert_leading_eigenpairs(matrix, values, estimator.components_.T.astype(float))


def test_fit_prefers_preconditioned_solver_to_lanczos(monkeypatch):
    monkeypatch.setattr(components, "solve_lanczos_eigenpairs", None)
    assert EPCA(8).fit(generate_zipf_matrix(0, column_count=9_000)).n_components_ == 8


@pytest.mark.parametrize("seed", range(3))
def test_fit_handles_many_single_visitor_columns(seed):
    rng = np.random.default_rng(seed)
    frequent = rng.random((3_000, 10)) < rng.uniform(0.01, 0.1, 10)
    row_indices = rng.integers(3_000, size=1_200)
    rare = sp.csr_array((np.ones(1_200), (row_indices, np.arange(1_200))), shape=(3_000, 1_200))
    matrix = sp.hstack([sp.csr_array(frequent), rare], format="csr")
    estimator = EPCA(7).fit(matrix)
    covariance = compute_scatter(matrix) / 2_999
    expected = np.linalg.eigvalsh(covariance)[::-1][:7]
    assert_eigenpairs(covariance, estimator.explained_variance_, estimator.components_.T, expected)
