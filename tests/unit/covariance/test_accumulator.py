"""Every covariance strategy gives the exact components of real-valued data."""

import numpy as np
import pytest

from tests.support.blocks import STRATEGY_NAMES, build_dense_block, build_sparse_block, solve_pca
from tests.support.marks import mark_slow
from tests.support.reference import assert_is_pca, fill_missing


def generate_correlated_columns(rng):
    return rng.normal(size=(150, 20)) @ rng.normal(size=(20, 140)) + rng.random((150, 140))


def generate_large_means(rng):
    return 1e9 + rng.normal(size=(160, 130)) * np.linspace(1, 2, 130)


def generate_unequal_scales(rng):
    return rng.normal(size=(120, 150)) * np.maximum(10.0 ** -np.arange(0, 75, 0.5), 1e-8)


def generate_sparse_counts(rng):
    counts = rng.poisson(3, (300, 250))
    densities = 1 / np.arange(2, 252) + 0.01
    return np.where(rng.random((300, 250)) < densities, counts, 0)


def generate_sparse_counts_with_large_mean(rng):
    return np.column_stack([generate_sparse_counts(rng), 1e9 + rng.normal(size=300)])


@pytest.mark.parametrize("standardize", mark_slow([False, True], except_for=[False]))
@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
@pytest.mark.parametrize(
    ("build_block", "missing_fraction"),
    [(build_dense_block, 0), (build_sparse_block, 0), (build_dense_block, 0.02)],
)
@pytest.mark.parametrize(
    "generate_data",
    [
        generate_correlated_columns,
        generate_large_means,
        generate_unequal_scales,
        generate_sparse_counts,
        generate_sparse_counts_with_large_mean,
    ],
)
def test_components_match_reference_pca(
    generate_data, build_block, missing_fraction, strategy, standardize
):
    rng = np.random.default_rng(0)
    data = generate_data(rng).astype(float)
    data[rng.random(data.shape) < missing_fraction] = np.nan
    shifted_data = fill_missing(data - np.nanmedian(data, axis=0))
    for is_iterative, settings in ((True, {"components": 11}), (False, {"variance": 1})):
        actual, names = solve_pca(
            data.tolist(),
            1,
            strategy,
            is_iterative,
            build_block,
            standardize=standardize,
            **settings,
        )
        assert len(names) == np.count_nonzero(np.ptp(shifted_data, axis=0))
        selected_data = shifted_data[:, [int(name[1:]) for name in names]]
        if standardize:
            selected_data /= selected_data.std(axis=0, ddof=1)
        max_components = settings.get("components")
        assert_is_pca(actual.eigenvalues, actual.loadings.T, selected_data, None, max_components)
