"""Selection by entropy, missing values and variance, against SciPy and NumPy."""

import numpy as np
import pytest

from beam_epca import InputError
from tests.support.blocks import build_dense_block, fit_method, get_selected_indices
from tests.support.reference import fill_missing, generate_matrix
from tests.support.selection import DATA_CASES, compute_entropy, get_selection_column


@pytest.mark.parametrize("data_kind, build_block", DATA_CASES)
def test_entropy_method_keeps_columns_above_threshold(data_kind, build_block):
    data = generate_matrix(0, data_kind)
    data[:, 3] = 1
    entropies = np.array(list(map(compute_entropy, data.T)))
    threshold = np.median(entropies) * (1 + 1e-9)
    model, rows = fit_method("entropy", data, 0, build_block, min_entropy=threshold)
    assert get_selection_column(model, "kept") == list(entropies > threshold)
    np.testing.assert_allclose(get_selection_column(model, "score"), entropies)
    reasons = get_selection_column(model, "reason")
    assert reasons[3] == "constant"
    assert set(reasons) == {"enough entropy", "too little entropy", "constant"}
    is_dense = build_block is build_dense_block
    assert isinstance(rows, np.ndarray) == is_dense
    dense_rows = rows if is_dense else rows.toarray()
    np.testing.assert_array_equal(dense_rows, data[:, get_selected_indices(model)])


def test_missing_method_drops_columns_above_threshold():
    data = fill_missing(generate_matrix(0, "measurements", 20, 4))
    data[:5, 1] = np.nan
    data[:6, 2] = np.nan
    data[:, 3] = np.nan
    model, _ = fit_method("missing", data, max_missing=0.25)
    assert get_selection_column(model, "score") == [0, 0.25, 0.3, 1]
    assert get_selection_column(model, "kept") == [True, True, False, False]
    reasons = get_selection_column(model, "reason")
    assert reasons[2:] == ["over 0.25 of its values missing", "has no value"]
    with pytest.raises(InputError, match="raise max_missing"):
        fit_method("missing", data[:, 1:], max_missing=0.1)


@pytest.mark.parametrize("data_kind, build_block", DATA_CASES)
@pytest.mark.parametrize("sign", [1, -1])
def test_variance_method_scales_columns_to_their_range(data_kind, build_block, sign):
    data = sign * generate_matrix(1, data_kind)
    if data_kind == "counts":
        # A sparse column with no zeros, whose range must not include 0.
        data[:, 0] += 9
    filled = fill_missing(data)
    expected = np.var(filled / np.ptp(filled, axis=0), axis=0, ddof=1)
    threshold = np.median(expected) * 1.001
    model, _ = fit_method("variance", data, 0, build_block, min_variance=threshold)
    np.testing.assert_allclose(get_selection_column(model, "score"), expected)
    assert get_selection_column(model, "kept") == list(expected >= threshold)

    ranking = sorted(range(14), key=lambda column: (-round(expected[column], 12), f"c{column}"))
    top_model, _ = fit_method("variance", data, 1, build_block, top=9)
    assert set(get_selected_indices(top_model)) == set(ranking[:9])
