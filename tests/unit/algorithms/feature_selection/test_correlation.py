"""The correlation filter, against its definition."""

import numpy as np
import pytest
from scipy import stats

from beam_epca.covariance.plans import COLUMN_STRATEGIES
from tests.support.blocks import fit_method, get_selected_indices
from tests.support.marks import mark_slow
from tests.support.reference import fill_missing
from tests.support.selection import (
    DATA_CASES,
    compute_entropy,
    generate_redundant_matrix,
    get_selection_column,
)


def run_reference_filter(data, threshold):
    """Return the kept columns, and each column's score and substitute."""
    column_count = data.shape[1]
    columns = fill_missing(data).T
    by_entropy = sorted(
        range(column_count), key=lambda j: (-round(compute_entropy(data[:, j]), 11), f"c{j}")
    )
    kept = []
    scores = np.zeros(column_count)
    substitutes = [None] * column_count
    for column in by_entropy:
        magnitudes = [abs(stats.pearsonr(columns[column], columns[j]).statistic) for j in kept]
        scores[column] = max(magnitudes, default=0)
        if scores[column] > threshold:
            substitutes[column] = f"c{kept[np.argmax(np.round(magnitudes, 11))]}"
        else:
            kept.append(column)
    return kept, scores, substitutes


@pytest.mark.parametrize("data_kind, build_block", DATA_CASES)
@pytest.mark.parametrize("strategy", COLUMN_STRATEGIES)
@pytest.mark.parametrize("threshold", mark_slow([0.05, 0.3, 0.9, 1], except_for=[0.3, 1]))
def test_correlation_method_matches_definition(data_kind, build_block, strategy, threshold):
    data = generate_redundant_matrix(data_kind, 0)
    model, _ = fit_method(
        "correlation", data, 0, build_block, strategy=strategy, max_correlation=threshold
    )
    kept, scores, substitutes = run_reference_filter(data, threshold)
    assert get_selected_indices(model) == kept
    np.testing.assert_allclose(get_selection_column(model, "score"), scores, atol=1e-9)
    assert get_selection_column(model, "like") == substitutes
