"""The window method, against its definition."""

from collections import Counter
from math import ceil, log2

import numpy as np
import pytest

from beam_epca import InputError
from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.feature_selection.window import WindowSize, select_by_window
from beam_epca.covariance.plans import COLUMN_STRATEGIES
from tests.support.blocks import (
    build_dense_block,
    build_sparse_block,
    compute_columns,
    fit_method,
    get_selected_indices,
)
from tests.support.reference import fill_missing, generate_matrix
from tests.support.selection import DATA_CASES, generate_redundant_matrix, get_selection_column


def run_reference_method(data, window_share, stop_share):
    """Return the kept columns, the round that dropped each other one, and the adjustment count."""
    remaining = [j for j in range(data.shape[1]) if np.ptp(data[:, j])]
    with np.errstate(all="ignore"):
        magnitudes = np.rint(np.abs(np.corrcoef(data.T)) * 2**30) * (1 - np.eye(data.shape[1]))
    column_count = len(remaining)
    fraction = window_share
    adjustment_count = 0
    drop_rounds = {}
    initial_range = None
    while True:
        sums = {i: sum(magnitudes[i, j] for j in remaining) for i in remaining}
        sum_range = max(sums.values()) - min(sums.values())
        if initial_range is None:
            initial_range = sum_range
        if initial_range == 0 or len(remaining) == 1 or sum_range < stop_share * initial_range:
            return remaining, drop_rounds, adjustment_count
        size = ceil(round(fraction * column_count, 9))
        while not 1 <= size < len(remaining):
            adjustment_count += 1
            step = window_share * log2((adjustment_count + 2) / (adjustment_count + 1))
            fraction += step if size < 1 else -step
            size = ceil(round(fraction * column_count, 9))
        appearances = Counter()
        for i in remaining:
            ranked = sorted((-magnitudes[i, j], -sums[j], f"c{j}", j) for j in remaining)
            appearances.update(j for *_, j in ranked[:size])
        dropped = sorted(remaining, key=lambda j: (-appearances[j], -sums[j], f"c{j}"))[:size]
        drop_rounds |= dict.fromkeys(dropped, max(drop_rounds.values(), default=0) + 1)
        remaining = [j for j in remaining if j not in dropped]


def assert_matches_definition(
    data, build_block=build_dense_block, window_share=0.05, stop_share=0.1, strategy=None
):
    """Return the kept columns, and the number of adjustments of the window size."""
    settings = {"window_share": window_share, "stop_share": stop_share}
    model, _ = fit_method("window", data, 0, build_block, strategy=strategy, **settings)
    data = fill_missing(data)
    kept, drop_rounds, adjustment_count = run_reference_method(data, window_share, stop_share)
    assert sorted(get_selected_indices(model)) == kept
    reasons = get_selection_column(model, "reason")
    for column, round_number in drop_rounds.items():
        assert reasons[column].endswith(f"round {round_number}")
    centered = data - data.mean(axis=0)
    predicted = centered[:, kept] @ np.linalg.lstsq(centered[:, kept], centered)[0]
    expected_fraction = np.sum(predicted**2) / np.sum(centered**2)
    assert model.facts["variance_explained"] == pytest.approx(expected_fraction, abs=1e-8)
    return kept, adjustment_count


@pytest.mark.parametrize("data_kind, build_block", DATA_CASES)
@pytest.mark.parametrize("strategy", COLUMN_STRATEGIES)
@pytest.mark.parametrize(
    "seed, window_share, stop_share", [(0, 0.05, 0.1), (1, 0.2, 0.3), (2, 0.13, 0.01)]
)
def test_window_method_drops_redundant_columns(
    data_kind, build_block, strategy, seed, window_share, stop_share
):
    data = generate_redundant_matrix(data_kind, seed)
    data[:, 11] = 1
    kept, _ = assert_matches_definition(data, build_block, window_share, stop_share, strategy)
    assert 1 <= len(kept) < 23


@pytest.mark.parametrize("window_share", [0.4, 0.7, 1])
def test_window_larger_than_remaining_columns_is_adjusted(window_share):
    data = generate_matrix(3, "measurements", 90, 21)
    _, adjustment_count = assert_matches_definition(data, build_dense_block, window_share, 0.001)
    assert adjustment_count > 0


@pytest.mark.parametrize(
    "columns, expected",
    [
        ([0, 1, 2, 3], [0, 1, 2, 3]),
        ([0], [0]),
        ([0, 0, 0], [0, 1, 2]),
        ([0, 1, 2, 3, 3], [0, 1, 2, 4]),
    ],
)
def test_columns_with_equal_row_sums_are_all_kept(columns, expected):
    factorial_design = (np.arange(16)[:, None] >> np.arange(4)) % 2
    kept, _ = assert_matches_definition(factorial_design[:, columns].astype(float))
    assert kept == expected


def test_window_method_fits_more_columns_than_rows():
    data = generate_matrix(0, "measurements", 6, 40)
    assert_matches_definition(data, window_share=0.1, stop_share=0.5)


@pytest.mark.parametrize("initial_fraction", [1e-6, 0.05, 1])
def test_window_size_always_reaches_valid_range(initial_fraction):
    window_size = WindowSize(initial_fraction, 50_000)
    for remaining_count in (40_000, 2_500, 7, 3, 2):
        assert 0 < window_size.adjust_to(remaining_count) < remaining_count


def test_column_limit_error_names_setting_that_avoids_it():
    data = generate_matrix(0, "visits")
    blocks = [build_dense_block(list(map(tuple, data)))]
    with pytest.raises(InputError, match="max_columns=10 or fewer"):
        select_by_window(FitContext(), compute_columns(blocks), None, max_columns=10)
    select_by_window(FitContext(), compute_columns(blocks, max_columns=10), None, max_columns=10)
    model, _ = fit_method("window", data, max_columns=10)
    assert get_selection_column(model, "reason").count("too little entropy") == 4


@pytest.mark.parametrize("strategy", COLUMN_STRATEGIES)
@pytest.mark.parametrize("row_count", [30, 400])
@pytest.mark.slow
def test_explained_variance_estimate_is_close_to_exact_value(strategy, row_count):
    data = np.random.default_rng(0).poisson(0.05, (row_count, 300)).astype(float)
    arguments = "window", data, 0, build_sparse_block, None, strategy
    exact, _ = fit_method(*arguments, stop_share=0.6)
    estimate, _ = fit_method(*arguments, {"max_exact_regression_columns": 0}, stop_share=0.6)
    assert not exact.facts["estimated"]
    assert estimate.facts["estimated"]
    expected = pytest.approx(exact.facts["variance_explained"], abs=0.005)
    assert estimate.facts["variance_explained"] == expected
