"""The command `project`, on visit files."""

from pathlib import Path

import numpy as np
import pytest

from beam_epca import Model
from tests.support.reference import (
    assert_scores,
    generate_visits,
    to_dense_matrix,
    write_lines,
    write_visits,
)

pytestmark = pytest.mark.usefixtures("single_worker")

# The ids are integers, so that a label or a row id could be mistaken for one.
TRAINING_ROWS = generate_visits(0, prefix="")
NEW_ROWS = generate_visits(1, rows=50, prefix="")
PROJECT_ARGUMENTS = ("project", "new", "--model", "fit/model")


def add_labels(rows):
    """Return `rows` with the alternating labels 1 and -1 in front."""
    return [["-1" if index % 2 else "1", *row] for index, row in enumerate(rows)]


def test_project_reproduces_scores_of_fit(cli):
    fit_result = cli("fit", write_visits("new", add_labels(TRAINING_ROWS)), output="fit")
    result = cli(*PROJECT_ARGUMENTS)
    assert result.table == fit_result.table
    assert result.summary["eigenvalues"] == fit_result.summary["eigenvalues"]


def test_project_ignores_and_counts_unknown_ids(cli):
    cli("fit", write_visits("train", TRAINING_ROWS), "--max-columns", 20, output="fit")
    extra_ids = [[], ["x"], ["x", "y"]]
    rows = [row + extra_ids[index % 3] for index, row in enumerate(NEW_ROWS)]
    write_visits("new", rows)
    result = cli(*PROJECT_ARGUMENTS)
    model = Model.load("fit/model")
    assert_scores(result.scores, model, to_dense_matrix(rows, model.names))

    training_ids = {name for row in TRAINING_ROWS for name in row}
    unknown_counts = [len(set(row) - training_ids) for row in rows]
    visit_counts = [len(row) for row in rows]
    assert result.table["unknown"].to_pylist() == unknown_counts
    assert np.add(result.table["known"], unknown_counts).tolist() == visit_counts
    assert result.summary["visits_unknown"] == sum(unknown_counts)
    assert f"{sum(unknown_counts)} of {sum(visit_counts)} visits" in result.stdout


def test_project_fails_above_max_unknown(cli):
    cli("fit", write_visits("train", TRAINING_ROWS), output="fit")
    write_visits("new", generate_visits(1, prefix="other"))
    assert "--max-unknown" in cli.expect_error(*PROJECT_ARGUMENTS)
    assert not Path("out/summary.json").exists()
    assert cli(*PROJECT_ARGUMENTS, "--max-unknown", 1).summary["visits_known"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("rows", [NEW_ROWS, [["1", "2", "3"]], [["1", "5"], ["1"]]])
def test_project_rejects_unlabeled_rows_if_model_had_labels(cli, rows):
    cli("fit", write_visits("train", add_labels(TRAINING_ROWS)), output="fit")
    write_visits("new", rows)
    assert "--no-label" in cli.expect_error(*PROJECT_ARGUMENTS)
    result = cli(*PROJECT_ARGUMENTS, "--no-label")
    model = Model.load("fit/model")
    assert_scores(result.scores, model, to_dense_matrix(rows, model.names))


def test_project_rejects_rows_without_ids_if_model_had_row_ids(cli):
    rows_with_ids = [[f"u{index}", *row] for index, row in enumerate(TRAINING_ROWS)]
    cli("fit", write_visits("train", rows_with_ids), "--has-id", output="fit")
    write_visits("new", NEW_ROWS)
    assert "--no-id" in cli.expect_error(*PROJECT_ARGUMENTS)
    write_lines("new", ["someone 1 2"])
    assert cli(*PROJECT_ARGUMENTS).table["row_id"].to_pylist() == ["someone"]


def test_project_rejects_labeled_rows_if_model_had_no_labels(cli):
    cli("fit", write_visits("train", TRAINING_ROWS), output="fit")
    write_visits("new", add_labels(NEW_ROWS))
    assert "--has-label" in cli.expect_error(*PROJECT_ARGUMENTS)
    result = cli(*PROJECT_ARGUMENTS, "--has-label")
    assert result.table["known"].to_pylist() == [len(row) for row in NEW_ROWS]


def test_project_detects_a_different_delimiter(cli):
    cli("fit", write_visits("train", TRAINING_ROWS), output="fit")
    write_visits("new", NEW_ROWS, ",")
    assert "--delimiter" in cli.expect_error(*PROJECT_ARGUMENTS)
    assert cli(*PROJECT_ARGUMENTS, "--delimiter", "comma").summary["rows"] == 50


def test_no_counts_overrides_schema_of_model(cli):
    training_path = write_lines("train", ["a a b", "b", "a c"])
    cli("fit", training_path, "--counts", "--format=visits", output="fit")
    write_lines("new", ["a a b", "a b", "c"])
    count_scores = cli(*PROJECT_ARGUMENTS).scores
    presence_scores = cli(*PROJECT_ARGUMENTS, "--no-counts").scores
    assert not np.array_equal(count_scores[0], count_scores[1])
    np.testing.assert_array_equal(presence_scores[0], count_scores[1])


def test_project_rejects_directory_without_a_model(cli):
    cli("fit", write_visits("new", TRAINING_ROWS), output="fit")
    assert "such as out/model" in cli.expect_error("project", "new", "--model", "fit")


def test_project_does_not_overwrite_a_fit(cli):
    fit_files = cli("fit", write_visits("new", TRAINING_ROWS), output="fit").summary["files"]
    assert "holds a fit" in cli.expect_error(*PROJECT_ARGUMENTS, output="fit")
    assert fit_files
    assert all(Path("fit", name).exists() for name in fit_files)
