"""Selection by correlation with the label, against SciPy."""

import numpy as np
import pytest
from scipy import stats

from beam_epca import InputError
from tests.support.blocks import fit_method
from tests.support.reference import fill_missing, generate_matrix
from tests.support.selection import DATA_CASES, get_selection_column


@pytest.mark.parametrize("data_kind, build_block", DATA_CASES)
@pytest.mark.parametrize(
    "correlation, correlate, analyzer_fields",
    [("pearson", stats.pearsonr, None), ("spearman", stats.spearmanr, {"batch_entries": 210})],
)
@pytest.mark.parametrize("label_kind", ["numbers", "large numbers", "names"])
def test_target_method_matches_scipy(
    data_kind, build_block, correlation, correlate, analyzer_fields, label_kind
):
    data = generate_matrix(2, data_kind)
    if data_kind == "counts":
        data[:, 5] *= -1
    noise = np.random.default_rng(0).normal(size=len(data))
    targets = np.round(fill_missing(data)[:, :3] @ [1, -2, 1] + noise)
    labels = targets + 1e9 if label_kind == "large numbers" else targets
    if label_kind == "names":
        targets = (targets > np.median(targets)).astype(float)
        labels = np.where(targets, "yes", "no")
    model, _ = fit_method(
        "target",
        data,
        0,
        build_block,
        labels,
        analyzer_fields=analyzer_fields,
        correlation=correlation,
    )
    expected = np.array([correlate(column, targets).statistic for column in fill_missing(data).T])
    np.testing.assert_allclose(get_selection_column(model, "score"), expected, atol=1e-9)
    assert get_selection_column(model, "kept") == list(np.abs(expected) >= 0.1)


@pytest.mark.parametrize(
    "labels, message",
    [
        (None, "needs labels"),
        (["a", "b", "c"] * 30, "exactly two classes"),
        (["1", "1.0"] * 45, "nothing correlates"),
        ([*range(89), "?"], "numbers"),
        (range(90), "lower min_correlation"),
    ],
)
def test_target_method_rejects_unusable_labels(labels, message):
    with pytest.raises(InputError, match=message):
        fit_method("target", generate_matrix(0, "counts"), labels=labels, min_correlation=0.99)
