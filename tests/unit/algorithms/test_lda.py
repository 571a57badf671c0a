"""LDA, against scikit-learn."""

import logging

import numpy as np
import pytest
from scipy.linalg import eigh, subspace_angles
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from beam_epca import InputError
from beam_epca.covariance.plans import COLUMN_STRATEGIES, CovarianceStrategy
from tests.support.blocks import fit_method, get_block_builder, get_selected_indices
from tests.support.reference import (
    DATA_KINDS,
    assert_same_up_to_sign,
    fill_missing,
    generate_matrix,
    standardize,
)


def generate_labels(data, seed, class_count=3):
    """Return class indices that depend linearly on the rows, with noise."""
    random = np.random.default_rng(seed)
    signal = standardize(fill_missing(data)) @ random.normal(size=(data.shape[1], class_count))
    return np.argmax(signal + 3 * random.normal(size=signal.shape), axis=1)


@pytest.mark.parametrize("data_kind", DATA_KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_lda_without_shrinkage_matches_scikit_learn(data_kind, seed):
    data = generate_matrix(seed, data_kind)
    labels = generate_labels(data, seed, class_count=2 + seed)
    build_block = get_block_builder(data_kind, seed)
    model, scores = fit_method("lda", data, seed, build_block, labels, shrinkage=0)
    reference = LinearDiscriminantAnalysis(solver="eigen").fit(fill_missing(data), labels)
    expected = reference.transform(fill_missing(data))
    assert_same_up_to_sign(scores, expected - expected.mean(axis=0))
    ratios = model.eigenvalues / model.eigenvalues.sum()
    np.testing.assert_allclose(ratios, reference.explained_variance_ratio_, rtol=1e-6)


@pytest.mark.parametrize("data_kind", DATA_KINDS)
@pytest.mark.parametrize("strategy", [None, *COLUMN_STRATEGIES])
@pytest.mark.parametrize("shrinkage, expected_shrinkage", [(None, 120 / 160), (0.3, 0.3)])
def test_lda_with_shrinkage_fits_more_columns_than_rows(
    data_kind, strategy, shrinkage, expected_shrinkage
):
    data = generate_matrix(1, data_kind, 40, 120)
    labels = np.arange(40) % 11
    build_block = get_block_builder(data_kind)
    model, scores = fit_method("lda", data, 0, build_block, labels, strategy, shrinkage=shrinkage)
    data = fill_missing(data)
    data = standardize(data) if data_kind == "measurements" else data - data.mean(axis=0)
    reference = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=expected_shrinkage)
    reference.fit(data, labels)
    reference_scores = data @ (reference.coef_[1:] - reference.coef_[0]).T
    assert subspace_angles(scores, reference_scores).max() < 1e-5
    between_scatter = reference.means_.T * reference.priors_ @ reference.means_
    ratios, axes = eigh(between_scatter, reference.covariance_)
    np.testing.assert_allclose(model.eigenvalues, ratios[:-11:-1], rtol=1e-6)
    assert_same_up_to_sign(scores, data @ axes[:, :-11:-1], 1e-4)


def test_lda_of_measurements_is_invariant_to_units_and_offsets():
    data = generate_matrix(0, "measurements")
    labels = generate_labels(data, 0)
    _, expected = fit_method("lda", data, labels=labels)
    _, actual = fit_method("lda", data * np.logspace(0, 5, 14) + 1e9, 1, labels=labels)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    "column_count, settings, expected_count",
    [
        (14, {"components": 2}, 2),
        (14, {"components": 9}, 4),
        (14, {"variance": 0.01}, 1),
        (2, {}, 2),
    ],
)
def test_lda_component_count_is_limited_by_settings_and_rank(
    column_count, settings, expected_count
):
    data = generate_matrix(0, "measurements")
    labels = generate_labels(data, 0, class_count=5)
    model, _ = fit_method("lda", data[:, :column_count], labels=labels, **settings)
    assert model.dimensions == expected_count


def test_lda_falls_back_to_cholesky_after_iteration_limit(caplog):
    data = generate_matrix(0, "counts")
    labels = np.arange(len(data)) % 3
    expected, _ = fit_method("lda", data, labels=labels)
    logger = logging.getLogger("beam_epca")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        actual, _ = fit_method(
            "lda",
            data,
            labels=labels,
            strategy=CovarianceStrategy.STREAMED,
            analyzer_fields={"iterations_per_restart": 1},
            max_restarts=1,
        )
    assert "Falling back" in caplog.text
    assert actual.solver == "streamed-rows"
    assert get_selected_indices(actual) == get_selected_indices(expected)
    np.testing.assert_allclose(actual.components, expected.components, atol=1e-8)


@pytest.mark.parametrize("strategy", [None, CovarianceStrategy.IN_MEMORY])
def test_lda_rejects_invalid_labels_and_singular_scatter(strategy):
    data = generate_matrix(0, "measurements", 10)
    cases = [
        ("singular at shrinkage=0", data, np.arange(10) % 2, {"shrinkage": 0}),
        ("every label is 'a'", data, ["a"] * 10, {}),
        ("needs labels", data, None, {}),
        ("same mean", np.vstack([data, data]), np.arange(20) // 10, {}),
        ("up to 256 classes", generate_matrix(0, "visits", 300), range(300), {}),
    ]
    for message, rows, labels, settings in cases:
        with pytest.raises(InputError, match=message):
            fit_method("lda", rows, labels=labels, strategy=strategy, **settings)
