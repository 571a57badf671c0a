"""Fitting and projecting delimited tables."""

import re

import numpy as np
import pyarrow as pa
import pytest

from beam_epca import InputError, Model
from tests.support.reference import assert_fits_table, assert_scores, write_lines
from tests.support.tables import (
    CLEAN_CSV,
    COLUMN_NAMES,
    POSITIONAL_NAMES,
    TABLE_DATA,
    TEXT_ROWS,
    format_csv,
    write_text,
)

pytestmark = pytest.mark.usefixtures("single_worker")


def test_summary_reports_ignored_columns_and_missing_values(cli):
    data = TABLE_DATA.copy()
    data[3, 1] = np.nan
    content = format_csv({"who": lambda index: f"p{index}"}).replace(f",{TEXT_ROWS[3][1]},", ",,")
    run = cli("fit", write_text(content), "--components", 3)
    assert re.search(r"Ignored +who \(text\)\nMissing +1 values", run.stdout)
    model = Model.load("out/model")
    reordered_data = assert_fits_table(model, data, COLUMN_NAMES, None, 3)
    assert_scores(run.scores, model, reordered_data)


def test_standardized_whitened_scores_have_identity_covariance(cli):
    run = cli("fit", write_text(CLEAN_CSV), "--standardize", "--whiten", "--variance", 1)
    model = Model.load("out/model")
    expected_eigenvalues = np.linalg.eigvalsh(np.corrcoef(TABLE_DATA.T))[::-1]
    np.testing.assert_allclose(model.eigenvalues, expected_eigenvalues)
    np.testing.assert_allclose(np.cov(run.scores.T), np.eye(5), atol=1e-5)
    reordered_data = TABLE_DATA[:, [COLUMN_NAMES.index(name) for name in model.names]]
    np.testing.assert_allclose(model.inverse_transform(run.scores), reordered_data, atol=1e-2)
    assert run.summary["variance_share"] == pytest.approx(1)


def test_scores_are_accurate_for_columns_with_large_means(cli):
    data = TABLE_DATA[:, 1:] + 1e9
    lines = [",".join(map(repr, row)) for row in data.tolist()]
    run = cli("fit", write_lines("input", lines))
    model = Model.load("out/model")
    reordered_data = assert_fits_table(model, data, POSITIONAL_NAMES[:4])
    assert_scores(run.scores, model, reordered_data)


def test_model_matches_columns_by_name(cli):
    path = write_text(format_csv({"who": str}))
    fit_run = cli("fit", path, "--has-id", "--components", 4, output="fit")
    project_argv = ("project", "new", "--model", "fit/model")

    reversed_header = ";".join(["extra", *reversed(COLUMN_NAMES)])
    reversed_row = ";".join(["7", *reversed(TEXT_ROWS[0])])
    write_lines("new", [reversed_header, reversed_row])
    np.testing.assert_allclose(cli(*project_argv).scores, fit_run.scores[:1], atol=1e-3)
    write_text(CLEAN_CSV.replace("height", "Height"), "new")
    assert re.search("lacks 1 .* 'height'.*is it Height", cli.expect_error(*project_argv))
    write_text(format_csv(header=False), "new")
    assert "matched by name" in cli.expect_error(*project_argv)

    model = Model.load("fit/model")
    records = [dict(zip(COLUMN_NAMES, row, strict=True)) for row in TABLE_DATA]
    for rows in (records, pa.Table.from_pylist(records)):
        np.testing.assert_allclose(model.transform(rows), fit_run.scores, atol=1e-3)
    with pytest.raises(InputError, match="have names"):
        model.transform(TABLE_DATA)
    with pytest.raises(InputError, match="row 1 has no finite number in column mass"):
        model.transform([records[0], records[1] | {"mass": np.inf}])


@pytest.mark.slow
def test_model_without_column_names_matches_columns_by_position(cli):
    labeled_path = write_text(format_csv({"": lambda index: (-1) ** index}, header=False))
    fit_run = cli("fit", labeled_path, "--components", 4, output="fit")
    unlabeled_path = write_text(format_csv(header=False), "new")
    project_argv = ("project", unlabeled_path, "--model", "fit/model")
    assert "--no-label" in cli.expect_error(*project_argv)
    np.testing.assert_array_equal(cli(*project_argv, "--no-label").scores, fit_run.scores)
    model = Model.load("fit/model")
    np.testing.assert_allclose(model.transform(TABLE_DATA), fit_run.scores, atol=1e-3)
