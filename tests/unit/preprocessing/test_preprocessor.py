"""`Preprocessor`: name lookup, column selection and standardization."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse as sp

from beam_epca.data.arrays import to_dense
from beam_epca.preprocessing.preprocessor import Preprocessor, UncenteredPreprocessor
from tests.support.blocks import build_dense_block, build_visit_block, compute_columns

# c0 has a large mean, c1 a small mean and a missing value, and c2 is constant.
DATA = np.array([[100, 0, 1], [101, 3, 1], [103, np.nan, 1], [106, 0, 1], [110, 0, 1]])
NAMES = pa.array(["c0", "c1", "c2"])


def fit_columns():
    return compute_columns([build_dense_block(list(map(tuple, DATA)))])


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["2", "rare", "unknown", "1"], ["2", None, None, "1"]),
        (["1.0", "2"], ["1", "2"]),
        # The fit saw 2.0 as a separate column, and dropped it.
        (["2.0", "1"], [None, "1"]),
    ],
)
def test_find_column_indices_matches_selected_columns(names, expected, use_cache):
    block = build_visit_block([["1", "2"], ["1", "rare"], ["2", "2.0"], []])
    preprocessor = Preprocessor(compute_columns([block], min_count=2))
    indices = preprocessor.find_column_indices(pa.array(names), use_cache=use_cache)
    actual = [preprocessor.names[index].as_py() if index >= 0 else None for index in indices]
    assert actual == expected


@pytest.mark.parametrize("convert", [np.array, sp.csr_array])
def test_select_columns_returns_unscaled_values(convert):
    preprocessor = Preprocessor(fit_columns(), standardize=True)
    actual = preprocessor.select_columns(convert(DATA), preprocessor.find_column_indices(NAMES))
    assert type(actual) is type(convert(DATA))
    np.testing.assert_array_equal(to_dense(actual), DATA[:, :2])


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("convert", [np.array, sp.csr_array])
def test_transform_imputes_centers_and_scales_a_copy(convert, standardize, dense):
    means = np.nanmean(DATA[:, :2], axis=0)
    imputed = np.where(np.isnan(DATA[:, :2]), means, DATA[:, :2])
    scales = imputed.std(axis=0, ddof=1) if standardize else 1
    matrix = convert(DATA)
    preprocessor = Preprocessor(fit_columns(), standardize)
    column_indices = preprocessor.find_column_indices(NAMES)

    actual = preprocessor.transform(matrix, column_indices, dense)
    if not dense:
        assert np.flatnonzero(preprocessor.sparse_means).tolist() == [1]
        actual = actual.toarray() - preprocessor.sparse_means
    np.testing.assert_allclose(actual, (imputed - means) / scales, atol=1e-12)

    uncentered = UncenteredPreprocessor(preprocessor.columns, standardize)
    actual = to_dense(uncentered.transform(matrix, column_indices, dense))
    np.testing.assert_allclose(actual, imputed / scales, atol=1e-12)
    np.testing.assert_array_equal(to_dense(matrix), DATA)


def test_pickle_omits_cached_properties():
    preprocessor = Preprocessor(fit_columns())
    expected = pickle.dumps(preprocessor)
    preprocessor.transform(DATA, preprocessor.find_column_indices(NAMES, use_cache=True), True)
    assert pickle.dumps(preprocessor) == expected
