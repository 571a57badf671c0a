"""Block PCA, against dense PCA of each block."""

import numpy as np
import pyarrow as pa
import pytest

from beam_epca.algorithms.block_pca import argsort_ids
from beam_epca.covariance.plans import COLUMN_STRATEGIES
from tests.support.blocks import (
    build_sparse_block,
    fit_method,
    get_block_builder,
    get_selected_indices,
)
from tests.support.reference import (
    DATA_KINDS,
    assert_is_pca,
    assert_same_up_to_sign,
    fill_missing,
    generate_matrix,
)


@pytest.mark.parametrize("data_kind", DATA_KINDS)
@pytest.mark.parametrize("seed, row_count", [(0, 90), (1, 90), (2, 8)])
def test_block_pca_equals_dense_pca_of_each_block(data_kind, seed, row_count):
    data = generate_matrix(seed, data_kind, row_count, 23)
    build_block = get_block_builder(data_kind, seed)
    model, scores = fit_method("block", data, seed, build_block, blocks=4, variance=0.9)
    data = fill_missing(data)
    axes = np.zeros((model.dimensions, 23))
    axes[:, get_selected_indices(model)] = model.components
    column_blocks = np.array_split(sorted(range(23), key=lambda column: f"c{column}"), 4)
    start = 0
    for columns, k in zip(column_blocks, model.facts["block_components"], strict=True):
        components = slice(start, start + k)
        start += k
        eigenvalues = model.eigenvalues[components]
        assert_is_pca(eigenvalues, axes[components, columns], data[:, columns], 0.9)
        assert not np.delete(axes[components], columns, axis=1).any()
    np.testing.assert_allclose(scores, (data - data.mean(axis=0)) @ axes.T, atol=1e-4)
    assert model.variance_share == pytest.approx(scores.var(axis=0).sum() / data.var(axis=0).sum())


@pytest.mark.parametrize("strategy", COLUMN_STRATEGIES)
def test_block_pca_scores_do_not_depend_on_strategy(strategy):
    data = np.random.default_rng(0).poisson(0.1, (200, 130)).astype(float)
    settings = {"blocks": 2, "components": 2}
    _, expected = fit_method("block", data, 0, build_sparse_block, **settings)
    _, actual = fit_method("block", data, 1, build_sparse_block, strategy=strategy, **settings)
    assert_same_up_to_sign(actual, expected, 2e-3)


def test_constant_columns_count_towards_block_size():
    data = generate_matrix(0, "measurements", 90, 6)
    data[:, [0, 1, 3]] = 5
    model, _ = fit_method("block", data, blocks=3, variance=1)
    assert model.facts["block_components"] == [0, 1, 2]


def test_argsort_ids_orders_integers_by_value():
    expected = ["-10", "-9", "0", "007", "7", "10", "9" * 30, "1" + "0" * 30, "1.5", "a10", "a9"]
    names = pa.array(np.random.default_rng(0).permutation(expected).tolist())
    assert names.take(argsort_ids(names)).to_pylist() == expected
