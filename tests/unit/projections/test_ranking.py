"""`ColumnRanker`, against sorting the entire product."""

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse as sp

from beam_epca.projections.ranking import ColumnRanker
from tests.support.memory import MB, measure_numpy_peak


def generate_names(random, count):
    return [f"{random.choice(list('aZé'))}{index}" for index in random.permutation(count)]


def sort_columns(values, is_excluded, names, top_n):
    """Return each row's best column indices, padded with -1."""
    name_ranks = np.argsort(np.argsort(list(map(str.encode, names))))
    result = np.full((len(values), min(top_n, len(names))), -1)
    for row_index, row_values in enumerate(values):
        order = np.lexsort((name_ranks, -row_values))
        best = order[~is_excluded[row_index, order]][:top_n]
        result[row_index, : len(best)] = best
    return result


@pytest.mark.parametrize("seed", range(60))
def test_top_columns_equal_sorted_product(seed):
    random = np.random.default_rng(seed)
    row_count = random.choice([0, 1, 40], p=[0.05, 0.15, 0.8])
    column_count = random.choice([1, 7, 65, 300, 701])
    k = random.choice([0, 1, 5])
    top_n = int(random.choice([1, 3, 20, 1000]))
    # Small integers have exact products and many ties. The norms vary, so that tiles are skipped.
    norms = random.choice([0, 1, 1, 1, 9], (column_count, 1))
    factors = random.integers(-3, 4, (column_count, k)) * norms
    offsets = random.integers(-20, 3, column_count) * random.integers(3)
    queries = random.integers(-3, 4, (row_count, k))
    densities = random.choice([0, 0.1, 0.97, 1], (row_count, 1))
    is_excluded = random.random((row_count, column_count)) < densities
    names = generate_names(random, column_count)

    dtype = (np.float32, np.float64)[seed % 2]
    tile_columns = int(random.choice([1, 16, 50, 130, 2048]))
    ranker = ColumnRanker(factors.astype(dtype), offsets * 1.0, pa.array(names), tile_columns)
    actual = ranker.find_top_columns(queries.astype(dtype), sp.csr_array(is_excluded), top_n)
    expected = sort_columns(queries @ factors.T + offsets, is_excluded, names, top_n)
    assert actual.dtype == np.int32
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("tile_columns", [8, 2048])
@pytest.mark.parametrize("sign", [1, -1])
def test_values_that_differ_by_rounding_error_are_tied(tile_columns, sign):
    random = np.random.default_rng(0)
    names = generate_names(random, 100)
    factors = 1 + 2e-7 * random.uniform(-1, 1, (100, 1))
    ranker = ColumnRanker(factors, np.zeros(100), pa.array(names), tile_columns)
    (indices,) = ranker.find_top_columns(np.array([[sign * 3.0]]), sp.csr_array((1, 100)), 2)
    assert [names[index] for index in indices] == sorted(names, key=str.encode)[:2]


@pytest.mark.parametrize("row_count, is_tied", [(1_200, False), (160, True)])
def test_memory_is_bounded_for_many_columns(row_count, is_tied):
    random = np.random.default_rng(0)
    column_count = 40_000
    names = [f"{index:05}" for index in range(column_count)]
    factors = random.integers(-30, 30, (column_count, 4)) * float(not is_tied)
    queries = random.integers(-30, 30, (row_count, 4)).astype(float)
    ranker = ColumnRanker(factors, np.ones(column_count), pa.array(names))
    excluded = sp.csr_array((row_count, column_count), dtype=bool)
    results = []
    peak_bytes = measure_numpy_peak(
        lambda: results.append(ranker.find_top_columns(queries, excluded, 5))
    )
    # Keeping the product, or all tied entries, would take over 350 MB.
    assert peak_bytes < 160 * MB
    sample = slice(0, None, row_count // 4)
    expected = sort_columns(queries[sample] @ factors.T, excluded[sample].toarray(), names, 5)
    np.testing.assert_array_equal(results[0][sample], expected)
