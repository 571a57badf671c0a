"""Aligned scores and drift against SciPy, and reconstruction errors against a dense SVD."""

import numpy as np
import pytest
from scipy.linalg import orthogonal_procrustes, subspace_angles

from beam_epca import Model
from tests.support.reference import (
    generate_table,
    generate_visits,
    to_dense_matrix,
    write_lines,
    write_visits,
)


def add_id(rows, name, skip_interval):
    """Return `rows` with the id `name` added, except to every `skip_interval`-th row."""
    return [[*row, name] if index % skip_interval else row for index, row in enumerate(rows)]


OLD_ROWS = add_id(generate_visits(0, 500, 40), "removed", 9)
NEW_ROWS = add_id(generate_visits(1, 400, 40), "added", 5)


def reindex_loadings(model, names):
    """Return the model's loadings with one row per name, and zeros for a name that it lacks."""
    loadings_by_name = dict(zip(model.names, model.components.T.astype(float), strict=True))
    zeros = np.zeros_like(model.eigenvalues)
    return np.array([loadings_by_name.get(name, zeros) for name in names])


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--whiten", "--standardize"]])
def test_aligned_scores_and_drift_match_scipy(cli, flags):
    cli("fit", write_visits("old", OLD_ROWS), "--components", 7, *flags, output="reference")
    write_visits("new", NEW_ROWS)
    unaligned_run = cli("fit", "new", "--components", 7, *flags, output="unaligned")
    run = cli("fit", "new", "--align-to", "reference/model", *flags)
    reference_model = Model.load("reference/model")
    unaligned_model = Model.load("unaligned/model")
    model = Model.load("out/model")

    names = sorted({*reference_model.names, *model.names})
    loadings = reindex_loadings(model, names)
    reference_loadings = reindex_loadings(reference_model, names)
    rotation = orthogonal_procrustes(loadings, reference_loadings)[0]
    offset = reference_model.transform(NEW_ROWS).mean(axis=0)
    expected = unaligned_run.scores @ rotation + offset
    for actual in (run.scores, model.transform(NEW_ROWS)):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    np.testing.assert_allclose(model.components, unaligned_model.components, atol=1e-6)
    expected_rows = unaligned_model.inverse_transform(unaligned_run.scores)
    np.testing.assert_allclose(model.inverse_transform(run.scores), expected_rows, atol=1e-4)

    drift = run.summary["drift"]
    expected_angles = np.degrees(subspace_angles(loadings, reference_loadings))[::-1]
    np.testing.assert_allclose(drift["angles"], expected_angles, atol=0.02)
    reference_covariance = reference_loadings * reference_model.eigenvalues @ reference_loadings.T
    retained_variance = np.trace(loadings.T @ reference_covariance @ loadings)
    expected_fraction = retained_variance / np.trace(reference_covariance)
    assert drift["variance_retained"] == pytest.approx(expected_fraction, abs=1e-5)
    assert f"Drift       {expected_fraction:.1%} of" in run.stdout
    assert drift["entered"] == ["added"]
    assert drift["left"] == ["removed"]
    assert drift["since"] == reference_model.model_id
    assert model.coordinates == reference_model.model_id
    assert "1 columns added, 1 removed" in run.stdout


@pytest.mark.slow
def test_chained_alignments_keep_first_models_coordinates(cli):
    first_run = cli("fit", write_visits("old", OLD_ROWS), "--components", 7, output="first")
    cli("fit", write_visits("new", NEW_ROWS), "--align-to", "first/model", output="second")
    third_run = cli("fit", "new", "--align-to", "second/model", output="third")
    expected = Model.load("second/model").transform(NEW_ROWS)
    np.testing.assert_allclose(third_run.scores, expected, atol=1e-5)
    assert third_run.summary["coordinates"] == first_run.summary["model_id"]

    assert cli("fit", "new", output="third").summary["drift"] is None
    assert Model.load("third/model").alignment is None


def test_aligned_fit_of_lower_rank_keeps_score_dimensions(cli):
    cli("fit", write_visits("old", OLD_ROWS), "--components", 7)
    write_visits("new", NEW_ROWS[:3])
    run = cli("fit", "new", "--format=visits", "--align-to", "out/model")
    assert run.summary["components"] == 2
    assert run.scores.shape == (3, 7)


@pytest.mark.slow
def test_align_to_rejects_incompatible_settings_input_and_path(cli):
    cli("fit", write_visits("old", OLD_ROWS), "--components", 7, output="reference")
    align_flag = "--align-to=reference/model"
    assert "keep the 7 components" in cli.expect_error("fit", "old", "--components", 8, align_flag)
    assert "without --whiten" in cli.expect_error("fit", "old", "--whiten", align_flag)
    write_visits("disjoint", generate_visits(0, prefix="t"))
    assert "wrong input" in cli.expect_error("fit", "disjoint", align_flag)
    assert "no complete model" in cli.expect_error("fit", "old", "--align-to", "missing")


def compute_expected_errors(model, data):
    """Return each row's squared distance from the first three principal axes of `data`."""
    centered = (data - model.mean) / model.scale
    axes = np.linalg.svd(centered, full_matrices=False)[2][:3]
    return np.sum((centered - centered @ axes.T @ axes) ** 2, axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--whiten", "--standardize"]])
def test_reconstruction_error_of_visits_matches_svd(cli, flags):
    path = write_lines("input", map(" ".join, OLD_ROWS))
    run = cli("fit", path, "--components", 3, "--reconstruction-error", *flags)
    model = Model.load("out/model")
    expected = compute_expected_errors(model, to_dense_matrix(OLD_ROWS, model.names))
    np.testing.assert_allclose(run.table["reconstruction_error"], expected, atol=1e-4)
    np.testing.assert_allclose(model.reconstruction_error(OLD_ROWS), expected, atol=1e-4)


@pytest.mark.parametrize("flags", [[], ["--whiten", "--standardize"]])
def test_reconstruction_error_of_table_matches_svd(cli, flags):
    data = generate_table(0)
    path = write_lines("input", ["a,b,c,d,e", *(",".join(map(str, row)) for row in data)])
    run = cli("fit", path, "--components", 3, "--reconstruction-error", *flags)
    model = Model.load("out/model")
    column_indices = ["abcde".index(name) for name in model.names]
    expected = compute_expected_errors(model, data[:, column_indices])
    np.testing.assert_allclose(run.table["reconstruction_error"], expected, atol=1e-4)
