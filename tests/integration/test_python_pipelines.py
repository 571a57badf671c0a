"""The public transforms in a user's pipeline."""

import logging
from pathlib import Path

import apache_beam as beam
import numpy as np
import pytest

from beam_epca import (
    ColumnEntropy,
    CovarianceFn,
    FitEPCA,
    InputError,
    Model,
    ParseRows,
    ParseVisits,
    Project,
    ReadVisits,
    RejectedLines,
    SaveModel,
    WriteScores,
    local_options,
)
from tests.support.reading import collect_elements
from tests.support.reference import (
    assert_fits_visits,
    assert_scores,
    generate_visits,
    list_varying_names,
    read_scores,
    to_dense_matrix,
    write_visits,
)

ROWS = generate_visits(0)
LINES = [" ".join(row) for row in ROWS]


def test_pipeline_reads_fits_projects_and_writes(caplog):
    write_visits("visits/a.txt", [["1", *row] for row in ROWS[:80]])
    write_visits("visits/b.txt", [["0", *row] for row in ROWS[80:]])
    with caplog.at_level(logging.WARNING), beam.Pipeline(options=local_options()) as p:
        rows = p | ReadVisits("visits/*.txt", has_label=True)
        model = rows | FitEPCA(min_entropy=0, variance=0.95)
        model | SaveModel("out/model")
        rows | Project(model) | WriteScores("out/scores")
    assert caplog.messages == []

    model = Model.load("out/model")
    table, scores = read_scores("out/scores")
    assert_fits_visits(model, ROWS)
    assert_scores(scores, model, to_dense_matrix(ROWS, model.names))
    assert table["label"].to_pylist() == ["1"] * 80 + ["0"] * 120
    assert Path("out/scores/_SUCCESS").exists()


@pytest.mark.slow
def test_project_scores_lines_with_saved_model(cli):
    cli("fit", write_visits("f", ROWS), output="fit")
    for lines in (LINES, LINES[:3]):
        with beam.Pipeline(options=local_options()) as p:
            blocks = p | beam.Create(lines, reshuffle=False) | ParseVisits()
            blocks | Project("fit/model") | WriteScores("scores")
    model = Model.load("fit/model")
    table, scores = read_scores("scores")
    assert_scores(scores, model, to_dense_matrix(ROWS[:3], model.names))
    assert table["line"].null_count == table["source"].null_count == 3


@pytest.mark.slow
def test_entropy_covariance_and_rejected_lines_are_usable_separately():
    def parse_lines(p):
        return p | beam.Create([*LINES, "\0"]) | ParseVisits()

    names = list_varying_names(ROWS)
    (columns,) = collect_elements(lambda p: parse_lines(p) | ColumnEntropy())
    counts = dict(zip(columns.names.to_pylist(), columns.counts, strict=True))
    assert [counts[name] for name in names] == to_dense_matrix(ROWS, names).sum(axis=0).tolist()

    (accumulator,) = collect_elements(
        lambda p: parse_lines(p) | beam.CombineGlobally(CovarianceFn())
    )
    np.testing.assert_allclose(
        accumulator.covariance(names), np.cov(to_dense_matrix(ROWS, names).T), atol=1e-15
    )

    (rejected,) = collect_elements(lambda p: parse_lines(p) | RejectedLines())
    assert rejected["text"].to_pylist() == ["\0"]


def test_each_window_is_scored_by_its_model():
    def build_scores_with_models(p):
        blocks = (
            p
            | beam.Create(list(enumerate(LINES)))
            | beam.MapTuple(
                lambda index, line: beam.window.TimestampedValue(f"{index} {line}", index)
            )
            | beam.WindowInto(beam.window.FixedWindows(100))
            | ParseVisits(has_id=True)
        )
        models = blocks | FitEPCA(components=5)
        pair_with_model = beam.Map(
            lambda scores, model: (scores, model), beam.pvalue.AsSingleton(models)
        )
        return blocks | Project(models) | pair_with_model

    scored_row_ids = []
    for scores, model in collect_elements(build_scores_with_models):
        row_ids = list(map(int, scores.table["row_id"].to_pylist()))
        start = row_ids[0] // 100 * 100
        assert_fits_visits(model, ROWS[start : start + 100], None, 5)
        assert_scores(
            scores.to_numpy(),
            model,
            to_dense_matrix([ROWS[index] for index in row_ids], model.names),
        )
        scored_row_ids += row_ids
    assert sorted(scored_row_ids) == list(range(200))


def test_large_arrays_are_passed_by_reference():
    write_visits("f", generate_visits(1, 6000, 3000, 20))
    coder = beam.coders.PickleCoder()

    def build_encoded_sizes(p):
        blocks = p | ReadVisits("f")
        accumulator = blocks | beam.CombineGlobally(CovarianceFn())
        elements = (blocks, accumulator, blocks | FitEPCA(components=50)) | beam.Flatten()
        return elements | beam.Map(lambda element: len(coder.encode(element)))

    assert max(collect_elements(build_encoded_sizes)) < 5_000


def test_empty_collection_is_rejected():
    with pytest.raises(InputError, match="no rows"):
        collect_elements(lambda p: p | beam.Create([]) | ParseVisits() | FitEPCA())


def test_read_accepts_iterator_of_paths():
    write_visits("visits/a.txt", ROWS)
    blocks = collect_elements(lambda p: p | ReadVisits(Path("visits").glob("*.txt")))
    assert sum(block.row_count for block in blocks) == len(ROWS)


@pytest.mark.parametrize(
    ("transform_type", "elements"),
    [(ParseVisits, LINES), (ParseRows, ROWS)],
    ids=["lines", "lists"],
)
def test_block_size_follows_pipeline_option(transform_type, elements):
    def build_row_counts(p):
        blocks = p | beam.Create(elements, reshuffle=False) | transform_type()
        return blocks | beam.Map(lambda block: block.row_count)

    assert collect_elements(build_row_counts, direct_num_workers=1) == [len(ROWS)]
    row_counts = collect_elements(build_row_counts, direct_num_workers=1, epca_block_bytes=1_000)
    assert len(row_counts) > 4
    assert sum(row_counts) == len(ROWS)
