"""Scores and reconstruction errors against float64 references, on ill-conditioned rows."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import scipy.sparse as sp

from beam_epca import EPCA
from beam_epca.data.store import IN_MEMORY_STORE
from beam_epca.projections.linear import LinearProjection
from tests.support.blocks import fit_method, get_selected_indices

COLUMN_COUNT = 200_000


@cache
def fit_wide_preprocessor(row_count):
    """Return the preprocessor of 0/1 data in which each column has one entry."""
    columns = np.arange(COLUMN_COUNT)
    entries = np.ones(COLUMN_COUNT, bool), (columns % 50, columns)
    matrix = sp.csr_array(entries, shape=(row_count, COLUMN_COUNT))
    return EPCA(1).fit(matrix).model_.projection.preprocessor


def compute_distances(model, data):
    """Return squared distances from the subspace of the model's components, by least squares."""
    centered = (data - model.mean) / model.scale
    axes = model.components.T.astype(float)
    residuals = centered - (axes @ np.linalg.lstsq(axes, centered.T)[0]).T
    return (residuals**2).sum(axis=1)


def convert_to_float32(model):
    """Return the model with float32 loadings, as version 0.2.1 stored them."""
    projection = model.projection
    loadings = projection.data.load()["loadings"].astype(np.float32)
    float32_projection = LinearProjection.from_loadings(
        projection.preprocessor,
        loadings,
        IN_MEMORY_STORE,
        projection.block_offsets,
        projection.block_component_counts,
    )
    return replace(model, projection=float32_projection)


def generate_mixed_scales(scale, density):
    """Return unit-scale columns, with one factor of size `scale` in columns 0, 1, 38 and 39."""
    rng = np.random.default_rng(0)
    data = rng.normal(size=(400, 40)) * (rng.random((400, 40)) < density)
    factor = scale * rng.normal(size=400) * (rng.random(400) < 0.3)
    data[:, [0, 1, 38, 39]] += np.outer(factor, [1, 0.7, 0.4, 0.9])
    return data


@pytest.mark.parametrize("block_count", [1, 2])
@pytest.mark.parametrize("convert", [sp.csr_array, np.asarray])
@pytest.mark.parametrize("row_count", [50, 2_000], ids=["large_means", "small_means"])
def test_transform_scores_long_rows_accurately(row_count, convert, block_count):
    preprocessor = fit_wide_preprocessor(row_count)
    loadings = np.full((COLUMN_COUNT, 2), [0.0021, -0.0013], np.float32)
    block_offsets = tuple(np.linspace(0, COLUMN_COUNT, block_count + 1, dtype=int))
    projection = LinearProjection.from_loadings(
        preprocessor, loadings, IN_MEMORY_STORE, block_offsets, (2,) * block_count
    )
    lengths = np.array([3, COLUMN_COUNT, 0, 1_025, 150_001, 700])
    data = (np.arange(COLUMN_COUNT) < lengths[:, None]).astype(float)
    expected = (data - preprocessor.means) @ projection.axes.astype(float)
    actual = projection.transform(convert(data), np.arange(COLUMN_COUNT))
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=1e-6)


def test_transform_single_row_scores_long_row_accurately():
    preprocessor = fit_wide_preprocessor(2_000)
    loadings = np.full((COLUMN_COUNT, 2), [0.0021, -0.0013], np.float32)
    projection = LinearProjection.from_loadings(preprocessor, loadings, IN_MEMORY_STORE)
    actual = projection.transform_single_row(list(range(COLUMN_COUNT)))
    expected = (1 - preprocessor.means) @ loadings.astype(float)
    np.testing.assert_allclose(actual, [expected], rtol=1e-6)


def test_scores_of_almost_constant_columns_do_not_cancel():
    data = np.ones((2_000, 300), bool)
    data[0] = False
    data[1, :200] = False
    model = convert_to_float32(EPCA(2).fit(sp.csr_array(data)).model_)
    data = data[:5, [int(name) - 1 for name in model.names]]
    expected = (data - model.mean) @ model.components.T.astype(float)
    actual = model.score_matrix(sp.csr_array(data), np.arange(300))[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    np.testing.assert_allclose(
        model.projection.transform_single_row(list(range(300))), expected[[4]], rtol=1e-5
    )


def test_whitened_scores_do_not_underflow():
    data = np.random.default_rng(0).normal(size=(100, 4))
    expected = EPCA(2, whiten=True).fit_transform(data)
    np.testing.assert_allclose(
        EPCA(2, whiten=True).fit_transform(1e-46 * data), expected, atol=1e-5
    )


@pytest.mark.parametrize("scale", [1e2, 1e5, 1e9])
@pytest.mark.parametrize(("convert", "density"), [(np.asarray, 1), (sp.csr_array, 0.05)])
@pytest.mark.parametrize(("method", "settings"), [("pca", {}), ("block", {"blocks": 2})])
def test_reconstruction_error_is_accurate_at_mixed_scales(
    method, settings, convert, density, scale
):
    data = generate_mixed_scales(scale, density)
    model, _ = fit_method(method, data, components=1, **settings)
    expected = np.zeros(len(data))
    centered = (data - data.mean(axis=0))[:, sorted(range(40), key=str)]
    for block in np.split(centered, settings.get("blocks", 1), axis=1):
        axis = np.linalg.svd(block, full_matrices=False)[2][0]
        expected += ((block - np.outer(block @ axis, axis)) ** 2).sum(axis=1)
    data = data[:, get_selected_indices(model)]
    _, actual = model.score_matrix(convert(data), np.arange(40), with_errors=True)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)

    stored_model = convert_to_float32(model)
    _, actual = stored_model.score_matrix(convert(data), np.arange(40), with_errors=True)
    np.testing.assert_allclose(actual, compute_distances(stored_model, data), rtol=1e-4)


def test_reconstruction_error_is_accurate_for_binary_rows_near_components():
    data = np.zeros((300, 3_000), bool)
    data[:100, :2_000] = True
    data[100:150, 2_000:] = True
    data[0, 0] = False
    model = convert_to_float32(EPCA(2).fit(sp.csr_array(data)).model_)
    data = data[:, [int(name) - 1 for name in model.names]]
    _, actual = model.score_matrix(sp.csr_array(data), np.arange(3_000), with_errors=True)
    np.testing.assert_allclose(actual, compute_distances(model, data), rtol=1e-4, atol=1e-10)
