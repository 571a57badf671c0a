"""Scores in other libraries, Beam's counters, and scoring of single rows."""

from pathlib import Path

import apache_beam as beam
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

from beam_epca import FitEPCA, InputError, Model, Project, ReadVisits, load_scores, local_options
from tests.support.reference import (
    assert_scores,
    generate_visits,
    to_dense_matrix,
    write_lines,
    write_visits,
)

ROWS = generate_visits(0)
IDS = [f"u{index}" for index in range(200)]
LABELS = ["a", "b"] * 100


@pytest.mark.slow
@pytest.mark.parametrize("flat", [False, True])
def test_libraries_read_scores_in_input_order(cli, flat):
    write_visits(
        "f", [[row_id, label, *row] for row_id, label, row in zip(IDS, LABELS, ROWS, strict=True)]
    )
    flags = "--has-id", "--has-label", "--components=11", "--epca_block_bytes=300"
    run = cli("fit", "f", *flags, f"--flat={flat}")
    assert len(run.summary["files"]) > 14
    model = Model.load("out/model")
    for path in ("out", Path("out/scores"), "out/scores/"):
        matrix, ids, labels = load_scores(path)
        assert_scores(matrix, model, to_dense_matrix(ROWS, model.names))
        assert (matrix.dtype, list(ids), list(labels)) == (np.float32, IDS, LABELS)
    for records in (
        pd.read_parquet("out/scores").to_dict("records"),
        pl.read_parquet("out/scores").to_dicts(),
        duckdb.sql("select * from 'out/scores/*.parquet'").df().to_dict("records"),
    ):
        assert [record["row_id"] for record in records] == IDS
        if flat:
            scores = [[record[f"pc_{number}"] for number in range(1, 12)] for record in records]
        else:
            scores = [record["scores"] for record in records]
        np.testing.assert_array_equal(scores, matrix)


@pytest.mark.slow
def test_load_scores_rejects_incomplete_output_and_selections(cli):
    cli("fit", write_visits("f", ROWS))
    assert set(load_scores("out").ids) == {None}
    Path("out/summary.json").unlink()
    for path in ("out", "out/scores", "missing"):
        with pytest.raises(InputError, match="no complete output"):
            load_scores(path)
    cli("select", "f", "--method=entropy", output="selection")
    with pytest.raises(InputError, match="has no scores"):
        load_scores("selection")


def test_counters_report_rows_columns_and_models():
    write_lines("f", ["1 a b", "-1 a", "1 a c", "-1 a b c"] * 30)
    write_lines("new", ["1 a z", "-1 b", "1 \ufffd\0"] + ["1 c"] * 200)
    pipeline = beam.Pipeline(options=local_options())
    model = pipeline | ReadVisits("f") | FitEPCA(components=1)
    pipeline | "New" >> ReadVisits("new", has_label=True) | Project(model)
    totals = {}
    for counter in pipeline.run().metrics().query()["counters"]:
        metric = counter.key.metric
        if metric.namespace == "beam_epca":
            totals[metric.name] = totals.get(metric.name, 0) + counter.committed
    assert totals == {
        "rows_read": 322,
        "rows_rejected": 1,
        "models": 1,
        "rows_fitted": 120,
        "columns_seen": 3,
        "columns_kept": 2,
        "components": 1,
        "rows_scored": 202,
        "visits_unknown": 1,
    }


@pytest.mark.parametrize(
    "flags", [[], ["--whiten", "--align-to=old/model"], ["--standardize"], ["--counts"]]
)
@pytest.mark.slow
def test_single_row_is_scored_as_in_a_batch(cli, flags):
    write_visits("f", [[*row, row[0]] for row in generate_visits(0, prefix="")])
    cli("fit", "f", "--whiten", "--max-columns=30", "--components=4", output="old")
    cli("fit", "f", "--max-columns=40", *flags)
    model = Model.load("out/model")
    rows = [
        ["1", "2"],
        (2, 1, 1),
        {"3", "new.example"},
        [" 4", '"5"', "é"],
        ["59"],
        [],
        [1.0, None],
    ]
    single_row_scores = np.vstack([model.transform([row]) for row in rows])
    assert single_row_scores.dtype == np.float32
    np.testing.assert_allclose(single_row_scores, model.transform(rows), atol=1e-5)
