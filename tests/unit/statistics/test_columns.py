"""The entropy and moments of real-valued columns, however the rows are sharded."""

import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import entropy

from beam_epca.errors import InputError
from beam_epca.statistics.accumulator import ColumnStatisticsAccumulator
from beam_epca.statistics.columns import rank_columns
from tests.support.blocks import (
    build_dense_block,
    build_sparse_block,
    build_visit_block,
    compute_columns,
    shard_rows,
)
from tests.support.reference import fill_missing, generate_visits, to_dense_matrix


def compute_reference_entropy(column):
    """Return the entropy of the distinct values, in exact arithmetic.

    Above 256 of them, it is that of floor(x / 2**level) for the smallest level that gives 256 bins
    or fewer.
    """
    value_counts = Counter(Fraction(value) for value in column if not np.isnan(value))
    min_gap = np.diff(sorted(map(float, value_counts))).min(initial=1)
    # Start at a level that separates all values.
    level = math.frexp(min_gap)[1] - 2
    bin_counts = value_counts
    while len(bin_counts) > 256:
        level += 1
        bin_counts = Counter()
        for value, count in value_counts.items():
            bin_counts[value // Fraction(2) ** level] += count
    return entropy(list(bin_counts.values()), base=2)


def generate_edge_case_columns(rng, row_count):
    """Return 12 columns that are hard to bin or to sum. Only the last is constant."""
    normal = rng.normal(size=row_count)
    return np.column_stack(
        [
            normal,
            1e9 + normal,
            -np.abs(normal) * 1e-7,
            np.exp(4 * normal),
            np.where(rng.random(row_count) < 0.01, 1e15, normal),
            np.where(rng.random(row_count) < 0.6, 0, normal),
            rng.integers(256, size=row_count),
            rng.integers(-128, 129, size=row_count),
            rng.integers(9, size=row_count) / 10,
            rng.integers(2, size=row_count),
            np.where(normal > 0, 0.0, -0.0) + (np.arange(row_count) == 0),
            np.full(row_count, 0.1),
        ]
    )


def sort_by_input_order(columns):
    """Return `columns.table()` as a dict of lists, in the order c0, c1 and so on."""
    input_indices = [int(name[1:]) for name in columns.names.to_pylist()]
    return columns.table().take(np.argsort(input_indices)).to_pydict()


@pytest.mark.parametrize("build_block", [build_dense_block, build_sparse_block])
@pytest.mark.parametrize("seed", range(3))
def test_statistics_match_reference_with_and_without_sharding(seed, build_block):
    rng = np.random.default_rng(seed)
    data = generate_edge_case_columns(rng, 1500)
    if build_block is build_dense_block:
        data[1:][rng.random(data[1:].shape) < 0.05 * seed] = np.nan
    expected_entropies = [compute_reference_entropy(column) for column in data.T]
    expected_variances = np.var(fill_missing(data - np.nanmedian(data, axis=0)), axis=0, ddof=1)

    sharded = sort_by_input_order(compute_columns(shard_rows(data.tolist(), rng, build_block), rng))
    unsharded = sort_by_input_order(compute_columns([build_block(data.tolist())], rng))
    for actual in (sharded, unsharded):
        assert actual["entropy"] == pytest.approx(expected_entropies, rel=1e-12)
        assert actual["kept"] == [True] * 11 + [False]
        assert actual["missing"] == np.isnan(data).sum(axis=0).tolist()
        assert actual["mean"] == pytest.approx(np.nanmean(data, axis=0), rel=1e-12)
        assert actual["variance"] == pytest.approx(expected_variances, rel=1e-12)
    assert sharded["entropy"] == unsharded["entropy"]


@pytest.mark.parametrize("column_index", range(12))
@pytest.mark.slow
def test_entropy_is_exact_when_blocks_reuse_histogram_levels(column_index):
    data = generate_edge_case_columns(np.random.default_rng(column_index), 6000)[:, [column_index]]
    data[7::50] = np.nan
    accumulator = ColumnStatisticsAccumulator()
    for rows in np.split(data, [300, 2500]):
        accumulator.add_block(build_dense_block(rows.tolist()))
    expected = compute_reference_entropy(data[:, 0])
    assert rank_columns(accumulator).entropies[0] == pytest.approx(expected, rel=1e-12)


def test_presence_entropy_distinguishes_only_zero_from_nonzero():
    rows = [(1.5, 0, 2), (2.5, 7, np.nan), (3.5, 0, 0), (4.5, 8, 0)]
    table = compute_columns([build_dense_block(rows)], entropy="presence").table().to_pydict()
    assert table["name"] == ["c1", "c2", "c0"]
    assert table["entropy"] == pytest.approx([1, entropy([1, 2], base=2), 0])
    assert table["kept"] == [True, True, False]


def test_value_entropy_equals_presence_entropy_for_two_values():
    rows = generate_visits(0)
    binary_columns = compute_columns([build_visit_block(rows)])
    doubled_data = 2 * to_dense_matrix(rows, binary_columns.names.to_pylist())
    numeric_columns = compute_columns([build_sparse_block(doubled_data.tolist())])
    assert numeric_columns.entropies == pytest.approx(binary_columns.entropies, rel=1e-14)


def test_select_by_name_rejects_unknown_column():
    columns = compute_columns([build_visit_block([["a"], ["b"]])])
    with pytest.raises(InputError, match="no row has the column 'c'"):
        columns.select_by_name(pa.array(["a", "c"]))
