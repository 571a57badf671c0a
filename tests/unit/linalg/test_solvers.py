"""Every solver and covariance strategy against a dense reference, under random sharding."""

from itertools import combinations, product

import numpy as np
import pytest

from beam_epca.errors import ConvergenceError
from beam_epca.settings import FitSettings
from tests.support.blocks import DISTRIBUTED_NAMES, STRATEGY_NAMES, solve_pca
from tests.support.marks import mark_slow
from tests.support.reference import assert_is_pca, generate_visits, to_dense_matrix
from tests.support.spectra import VISIT_GENERATORS, generate_skewed_visits


def assert_matches_reference(result, rows, names, variance=None, max_components=None):
    data = to_dense_matrix(rows, names)
    assert_is_pca(result.eigenvalues, result.loadings.T, data, variance, max_components)


@pytest.mark.parametrize(
    ("strategy", "is_iterative"),
    [*product(STRATEGY_NAMES, [False, True]), *product(DISTRIBUTED_NAMES, [True])],
)
@pytest.mark.parametrize("generate_rows", VISIT_GENERATORS)
@pytest.mark.parametrize(
    ("seed", "k"), mark_slow([(0, 1), (1, 5), (2, 12), (3, 30)], except_for=[(2, 12)])
)
def test_solver_returns_requested_component_count(generate_rows, seed, k, strategy, is_iterative):
    rows = generate_rows(seed)
    result, names = solve_pca(rows, seed, strategy, is_iterative, components=k)
    assert_matches_reference(result, rows, names, max_components=k)
    expected_reason = "components" if len(result.eigenvalues) == k else "rank"
    assert result.stopped_by == expected_reason


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
@pytest.mark.parametrize("generate_rows", VISIT_GENERATORS)
@pytest.mark.parametrize(
    ("seed", "variance"), mark_slow([(4, 0.3), (5, 0.95), (6, 1)], except_for=[(5, 0.95)])
)
def test_dense_solver_stops_at_variance_fraction(generate_rows, seed, variance, strategy):
    rows = generate_rows(seed)
    result, names = solve_pca(rows, seed, strategy, is_iterative=False, variance=variance)
    assert_matches_reference(result, rows, names, variance)


@pytest.mark.parametrize("strategy", [*STRATEGY_NAMES, *DISTRIBUTED_NAMES])
@pytest.mark.parametrize("generate_rows", VISIT_GENERATORS)
def test_iterative_solver_stops_at_variance_fraction(generate_rows, strategy, monkeypatch):
    monkeypatch.setattr(FitSettings, "max_components", 35)
    rows = generate_rows(7)
    result, names = solve_pca(rows, 7, strategy, is_iterative=True, variance=0.1)
    assert_matches_reference(result, rows, names, variance=0.1, max_components=35)


@pytest.mark.parametrize("rows", [[["a"], []], [["a"], ["b"]], [["a", "b"], ["a"], ["a"]]])
@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
def test_dense_solver_accepts_minimal_input(rows, strategy):
    result, names = solve_pca(rows, 0, strategy, is_iterative=False, components=5)
    assert_matches_reference(result, rows, names)


@pytest.mark.parametrize("seed", range(3))
def test_solvers_agree_on_loading_signs(seed):
    rows = generate_skewed_visits(seed)
    all_loadings = [
        solve_pca(rows, seed, strategy, is_iterative, components=6)[0].loadings
        for strategy in STRATEGY_NAMES
        for is_iterative in (False, True)
    ]
    for loadings in all_loadings:
        assert np.all(loadings.max(axis=0) > -loadings.min(axis=0))
    for first, second in combinations(all_loadings, 2):
        np.testing.assert_allclose(first, second, atol=2e-3)


def test_first_column_name_determines_sign_of_tied_loadings():
    result, names = solve_pca([["b"], ["a"]] * 3, 0, "in_memory", is_iterative=False, components=1)
    assert dict(zip(names, np.sign(result.loadings[:, 0]), strict=True)) == {"a": 1, "b": -1}


@pytest.mark.parametrize("strategy", ["gram", "streamed", "distributed_streamed"])
def test_nonconvergence_raises_if_dense_solver_exceeds_memory(strategy):
    rows = generate_visits(0, 600, 5000, 30)
    with pytest.raises(ConvergenceError, match="Increase max_restarts"):
        solve_pca(rows, 0, strategy, is_iterative=True, components=12, max_restarts=1, memory="1MB")
