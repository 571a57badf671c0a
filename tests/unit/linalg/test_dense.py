"""The dense solver's float32 path and its refinement, against a float64 reference."""

import numpy as np
import pytest

from beam_epca.algorithms import components
from beam_epca.linalg import dense
from beam_epca.linalg.operators import PrecomputedCovarianceOperator
from beam_epca.linalg.refinement import refine_eigenpairs
from beam_epca.settings import FitSettings
from tests.support.blocks import solve_pca
from tests.support.reference import assert_is_pca, to_dense_matrix
from tests.support.spectra import (
    VISIT_GENERATORS,
    assert_eigenpairs,
    generate_dense_rows,
    generate_skewed_visits,
    generate_symmetric_matrix,
    solve_float32_first,
)


@pytest.fixture
def solved_dtypes(monkeypatch):
    """Return a list that records the dtype of each matrix that the dense solver decomposes."""
    dtype_names = []
    solve_matrix = dense._solve_by_divide_and_conquer

    def record_dtype(matrix, count_components):
        dtype_names.append(matrix.dtype.name)
        return solve_matrix(matrix, count_components)

    monkeypatch.setattr(dense, "_solve_by_divide_and_conquer", record_dtype)
    return dtype_names


def build_operator(matrix):
    return PrecomputedCovarianceOperator(matrix.copy(), np.zeros(len(matrix)), 1)


def build_component_counter(spectrum, settings):
    return lambda values: components.count_components(
        values, spectrum.sum(), len(spectrum), settings
    )


@pytest.mark.parametrize("strategy", ["gram", "in_memory", "precomputed"])
@pytest.mark.parametrize("generate_rows", VISIT_GENERATORS)
@pytest.mark.parametrize("variance", [0.5, 0.95, 1])
def test_float32_solver_matches_reference_on_visits(
    generate_rows, strategy, variance, solved_dtypes, monkeypatch
):
    monkeypatch.setattr(components, "solve_dense_eigenpairs", solve_float32_first)
    rows = generate_rows(8)
    result, names = solve_pca(rows, 8, strategy, is_iterative=False, variance=variance)
    assert_is_pca(result.eigenvalues, result.loadings.T, to_dense_matrix(rows, names), variance)
    if generate_rows is generate_skewed_visits and variance < 1:
        assert solved_dtypes == ["float32"]


@pytest.mark.parametrize("scale", [1e-60, 1, 1e60])
@pytest.mark.parametrize("gap", [0, 1e-7, 1e-6, 1e-5, 1e-3])
@pytest.mark.parametrize("max_eigenvalue", [3, 3e3, 1e9])
def test_float32_solver_resolves_clustered_and_wide_spectra(max_eigenvalue, gap, scale):
    leading_values = np.geomspace(max_eigenvalue, 2, 100)
    cluster = 1 + gap * np.arange(100)[::-1]
    spectrum = scale * np.r_[leading_values, cluster, np.linspace(0.9, 0, 100)]
    matrix, _ = generate_symmetric_matrix(spectrum)
    values, vectors = solve_float32_first(build_operator(matrix), lambda _: 150)
    assert_eigenpairs(matrix, values, vectors, spectrum[:150])


@pytest.mark.parametrize("seed", range(6))
def test_float32_solver_stops_at_exactly_met_variance_fraction(seed):
    spectrum = np.repeat([40.0, 3, 1], [10, 100, 190])
    matrix, _ = generate_symmetric_matrix(spectrum, seed)
    settings = FitSettings(variance=spectrum[:60].sum() / spectrum.sum())
    count_components = build_component_counter(spectrum, settings)
    values, _ = solve_float32_first(build_operator(matrix), count_components)
    assert len(values) == 60


@pytest.mark.parametrize("seed", range(4))
def test_float32_solver_keeps_eigenvalue_below_its_precision(seed):
    spectrum = np.r_[np.linspace(2, 1, 59), 1e-10]
    data = generate_dense_rows(np.random.default_rng(seed), spectrum)
    operator = PrecomputedCovarianceOperator(data.T @ data, np.zeros(60), 61)
    count_components = build_component_counter(spectrum, FitSettings(components=60))
    values, vectors = solve_float32_first(operator, count_components)
    assert_eigenpairs(data.T @ data, values, vectors, spectrum)


def refine_perturbed_eigenvectors(coupled_index, coupling):
    """Rotate eigenvector 100 toward another one. Return the matrix and the refined eigenpairs."""
    spectrum = np.r_[1e3, 1 + 2e-5 * np.arange(149)[::-1], np.linspace(0.9, 0, 150)]
    matrix, eigenvectors = generate_symmetric_matrix(spectrum)
    perturbed = eigenvectors.copy()
    perturbed[:, 100] += coupling * eigenvectors[:, coupled_index]
    perturbed[:, coupled_index] -= coupling * eigenvectors[:, 100]
    initial_vectors = perturbed[:, :150].astype(np.float32)
    return matrix, refine_eigenpairs(matrix.__matmul__, initial_vectors, lambda _: 140, 0.99)


def test_refinement_corrects_coupling_to_dominant_eigenvector():
    matrix, (values, vectors) = refine_perturbed_eigenvectors(0, 1e-6)
    residuals = np.linalg.norm(matrix @ vectors - vectors * values, axis=0)
    assert residuals[1:].max() < 1e-5


@pytest.mark.parametrize(
    ("coupled_index", "coupling"),
    [
        pytest.param(298, 1e-3, id="omitted_eigenvector"),
        pytest.param(101, 0.3, id="neighbor_within_residual_tolerance"),
    ],
)
def test_refinement_rejects_uncorrectable_coupling(coupled_index, coupling):
    _, eigenpairs = refine_perturbed_eigenvectors(coupled_index, coupling)
    assert eigenpairs is None
