"""The covariance operators as SciPy linear operators."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import eigsh

from beam_epca.data.store import IN_MEMORY_STORE
from beam_epca.linalg import operators
from beam_epca.linalg.operators import (
    GramOperator,
    ImplicitCovarianceOperator,
    PrecomputedCovarianceOperator,
)
from beam_epca.linalg.shards import CrossProductPanel, MatrixShard, compute_panel, iter_panel_bounds
from beam_epca.linalg.streamed import PanelOperator, ShardedOperator
from tests.support.spectra import compute_scatter


@pytest.fixture
def matrix():
    """Return sparse binary rows, of which ten are duplicates."""
    data = np.random.default_rng(0).random((50, 30)) < 0.3
    return sp.csr_array(np.vstack([data, data[:10]]))


@pytest.fixture(params=["in_memory", "gram", "precomputed", "panels", "streamed"])
def operator(request, matrix):
    if request.param == "in_memory":
        return ImplicitCovarianceOperator.from_matrix(matrix)
    if request.param == "gram":
        return GramOperator(matrix)

    data = matrix.toarray().astype(float)
    row_count, column_count = data.shape
    column_sums = data.sum(axis=0)
    if request.param == "precomputed":
        return PrecomputedCovarianceOperator(data.T @ data, column_sums, row_count)

    shards = [MatrixShard.from_matrix(matrix[index::3], IN_MEMORY_STORE) for index in range(3)]
    if request.param == "streamed":
        uncentered = ShardedOperator(shards, 2, column_count)
    else:
        panels = [
            CrossProductPanel(
                *bounds, IN_MEMORY_STORE.put({"products": compute_panel(*bounds, shards)})
            )
            for bounds in iter_panel_bounds(column_count, 200)
        ]
        uncentered = PanelOperator(panels[::-1], 2)
    return ImplicitCovarianceOperator(uncentered, column_sums, (data**2).sum(axis=0), row_count)


def test_eigsh_finds_largest_eigenvalues_of_operator(operator, matrix):
    expected = np.linalg.eigvalsh(compute_scatter(matrix))[-3:]
    start_vector = np.random.default_rng(0).random(operator.dimension)
    actual, _ = eigsh(operator, k=3, v0=start_vector)
    np.testing.assert_allclose(actual, expected, rtol=1e-10)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
def test_operator_products_match_dense_matrix(operator, dtype):
    vectors = np.random.default_rng(0).integers(-5, 5, (operator.dimension, 4)).astype(dtype)
    expected = operator.to_dense() @ vectors
    for actual in (operator @ vectors, operator.H @ vectors, operator.T @ vectors):
        assert actual.dtype == operator.dtype == np.float64
        np.testing.assert_allclose(actual, expected, atol=1e-10)
    np.testing.assert_allclose(operator @ vectors[:, 0], expected[:, 0], atol=1e-10)


def test_operator_diagonal_matches_dense_matrix(operator):
    np.testing.assert_allclose(operator.diagonal, operator.to_dense().diagonal())


@pytest.mark.parametrize("dtype", [bool, float, int])
@pytest.mark.parametrize("vector_count", [1, 7, 8, 13, 24])
def test_compiled_product_equals_dense_product(monkeypatch, dtype, vector_count):
    monkeypatch.setattr(operators, "MIN_KERNEL_NNZ", 0)
    monkeypatch.setattr(operators, "MIN_KERNEL_VECTORS", 0)
    monkeypatch.setattr(operators, "MIN_THREAD_NNZ", 1)
    random = np.random.default_rng(vector_count)
    # Some rows are empty.
    data = (random.normal(size=(200, 30)) * (random.random((200, 30)) < 0.1)).astype(dtype)
    vectors = random.normal(size=(vector_count, 30)).T
    matrix = sp.csr_array(data)
    actual = ImplicitCovarianceOperator.from_matrix(matrix).matmat(vectors)
    np.testing.assert_allclose(actual, compute_scatter(matrix) @ vectors, rtol=0, atol=1e-11)
