"""Each solver path of a fit on tied, clustered and rank-deficient spectra, and the fallbacks."""

from collections import Counter

import numpy as np
import pytest

from beam_epca.algorithms import components, kernel_pca
from beam_epca.linalg import dense
from beam_epca.linalg.krylov import KrylovSubspace
from beam_epca.settings import FitSettings
from tests.support.blocks import (
    DISTRIBUTED_NAMES,
    STRATEGY_NAMES,
    build_dense_block,
    fit_method,
    solve_pca,
)
from tests.support.reference import assert_is_pca, generate_matrix, generate_visits, to_dense_matrix
from tests.support.spectra import (
    generate_dense_rows,
    generate_spectrum,
    raise_lapack_error,
    solve_float32_first,
)

MAX_COMPONENTS = 20


@pytest.fixture
def success_counts(monkeypatch):
    """Return a counter of the results that each solver returns."""
    counts = Counter()

    def count_successes(module, function_name, solver_name):
        function = getattr(module, function_name)

        def call_and_count(*args, **kwargs):
            result = function(*args, **kwargs)
            if result is not None:
                counts[solver_name] += 1
            return result

        monkeypatch.setattr(module, function_name, call_and_count)

    count_successes(components, "solve_preconditioned_eigenpairs", "preconditioned")
    count_successes(components, "solve_lanczos_eigenpairs", "lanczos")
    count_successes(components, "solve_dense_eigenpairs", "dense")
    count_successes(dense, "_solve_float32", "float32")
    return counts


def generate_settings(rng, spectrum):
    """Return a component count, or a variance fraction that k eigenvalues meet exactly."""
    k = int(rng.integers(1, MAX_COMPONENTS))
    if rng.random() < 0.6:
        return {"components": k}
    return {"variance": min(1, spectrum[:k].sum() / spectrum.sum())}


def assert_matches_reference(result, data, settings):
    """Check k, eigenvalues and residuals, and that each vector is in its cluster's subspace."""
    max_components = settings.get("components", MAX_COMPONENTS)
    loadings = result.loadings
    assert_is_pca(result.eigenvalues, loadings.T, data, settings.get("variance"), max_components)
    values, vectors = np.linalg.eigh(np.cov(data.T))
    is_distant = np.abs(values[:, None] / result.eigenvalues - 1) > 0.05
    assert np.linalg.norm((vectors.T @ loadings) * is_distant, axis=0).max() < 2e-3


def check_random_spectrum(seed, strategy, is_iterative, padding_count=0):
    rng = np.random.default_rng(seed)
    spectrum = np.r_[generate_spectrum(rng, 150), np.zeros(padding_count)]
    data = generate_dense_rows(rng, spectrum)
    settings = generate_settings(rng, spectrum)
    with pytest.MonkeyPatch.context() as patch:
        if "variance" in settings:
            patch.setattr(FitSettings, "max_components", MAX_COMPONENTS)
        result, names = solve_pca(
            data.tolist(), seed, strategy, is_iterative, build_dense_block, **settings
        )
    column_indices = [int(name.removeprefix("c")) for name in names]
    assert_matches_reference(result, data[:, column_indices], settings)


@pytest.mark.parametrize(
    ("solver", "strategy"),
    [
        *(("lanczos", strategy) for strategy in STRATEGY_NAMES),
        *(("dense", strategy) for strategy in ("in_memory", "gram", "precomputed", "panels")),
        *(("float32", strategy) for strategy in ("in_memory", "gram", "precomputed")),
    ],
)
@pytest.mark.slow
def test_solver_matches_reference_on_random_spectra(solver, strategy, success_counts, monkeypatch):
    # Disable the fallback from Lanczos to the dense solver.
    monkeypatch.setattr(components, "estimate_dense_bytes", lambda *_: np.inf)
    first_seed = 10 * STRATEGY_NAMES.index(strategy)
    seeds = range(first_seed, first_seed + 6)
    min_success_count = len(seeds)
    if solver == "float32":
        monkeypatch.setattr(components, "solve_dense_eigenpairs", solve_float32_first)
        # float32 is not accurate enough for every spectrum.
        min_success_count = 2
    for seed in seeds:
        check_random_spectrum(seed, strategy, is_iterative=solver == "lanczos")
    assert success_counts[solver] >= min_success_count


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_distributed_solver_matches_reference_on_random_spectra(seed, monkeypatch):
    # Disable the fallback to the dense solver. The matrix is large enough to iterate on.
    monkeypatch.setattr(components, "estimate_dense_bytes", lambda *_: np.inf)
    check_random_spectrum(seed, DISTRIBUTED_NAMES[seed % 2], is_iterative=True, padding_count=150)


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
def test_fit_falls_back_to_dense_solver_after_max_restarts(strategy, success_counts):
    rows = generate_visits(0, 200, 300, 20)
    result, names = solve_pca(rows, 0, strategy, is_iterative=True, components=12, max_restarts=1)
    assert success_counts == {"dense": 1}
    assert_is_pca(result.eigenvalues, result.loadings.T, to_dense_matrix(rows, names), None, 12)


def test_distributed_solver_falls_back_to_dense_solver(success_counts, monkeypatch):
    monkeypatch.setattr(KrylovSubspace, "compute_ritz_pairs", raise_lapack_error)
    rows = generate_visits(0, 200, 300, 20)
    result, names = solve_pca(rows, 0, "distributed_streamed", is_iterative=True, components=12)
    assert success_counts == {"dense": 1}
    assert_is_pca(result.eigenvalues, result.loadings.T, to_dense_matrix(rows, names), None, 12)


def test_fit_falls_back_to_lanczos_if_preconditioned_solver_raises(success_counts, monkeypatch):
    monkeypatch.setattr(components, "solve_preconditioned_eigenpairs", raise_lapack_error)
    rows = generate_visits(0, 200, 300, 20)
    result, names = solve_pca(rows, 0, "in_memory", is_iterative=True, components=3)
    assert success_counts == {"lanczos": 1}
    assert_is_pca(result.eigenvalues, result.loadings.T, to_dense_matrix(rows, names), None, 3)


@pytest.mark.parametrize("method", ["block", "kernel", "lda"])
def test_method_falls_back_if_divide_and_conquer_raises(method, monkeypatch):
    data = generate_matrix(0, "counts")
    labels = np.arange(len(data)) % 3
    expected_model, expected_scores = fit_method(method, data, labels=labels, components=2)
    for module in (components, kernel_pca):
        monkeypatch.setattr(module, "solve_dense_eigenpairs", solve_float32_first)
    monkeypatch.setattr(dense, "eigh_tridiagonal", raise_lapack_error)
    monkeypatch.setattr(np.linalg, "eigh", raise_lapack_error)
    model, scores = fit_method(method, data, labels=labels, components=2)
    np.testing.assert_allclose(model.eigenvalues, expected_model.eigenvalues, rtol=1e-6)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-4)
