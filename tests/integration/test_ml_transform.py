"""`EPCAScores` in Beam's `MLTransform`."""

import math
import re
from ast import literal_eval
from operator import itemgetter
from pathlib import Path

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.ml.transforms.base import MLTransform

from beam_epca import InputError, Model
from beam_epca.adapters.ml_transform import EPCAScores
from beam_epca.io.text_files import BLOCK_BYTES
from tests.support.manual import ROOT
from tests.support.reading import collect_elements
from tests.support.reference import (
    assert_fits_table,
    assert_fits_visits,
    assert_scores,
    generate_table,
    generate_visits,
    to_dense_matrix,
    write_visits,
)

MANUAL = ROOT / "docs" / "integrations.md"
ROWS = generate_visits(0)
USERS = [
    {"index": index, "sites": row, "extra": {"key": (index, "x")}} for index, row in enumerate(ROWS)
]
DATA = generate_table(0, columns=3)
DATA[:9, 1] = np.nan
RECORDS = [
    {"index": index, "a": a, "b": None if np.isnan(b) else b, "c": c, "note": "x"}
    for index, (a, b, c) in enumerate(DATA.tolist())
]


def create_writing_transform(*steps):
    return MLTransform(write_artifact_location="artifacts", transforms=list(steps))


def run_transform(rows, transform, **options):
    results = collect_elements(
        lambda p: p | beam.Create(rows, reshuffle=False) | transform,
        direct_num_workers=1,
        **options,
    )
    return sorted(results, key=itemgetter("index"))


def pop_scores(rows, name="scores"):
    return np.array([row.pop(name) for row in rows])


@pytest.mark.slow
def test_written_artifacts_are_readable_after_a_move(cli, monkeypatch):
    batch_sizes = []
    original_transform = Model.transform

    def record_batch_size(model, rows):
        batch_sizes.append(len(rows))
        return original_transform(model, rows)

    monkeypatch.setattr(Model, "transform", record_batch_size)
    write = create_writing_transform(EPCAScores(["sites"], components=3))
    # A twentieth of the default block size gives batches of 50 instead of 1,000 rows.
    scored = run_transform(USERS, write, epca_block_bytes=math.ceil(BLOCK_BYTES / 20))
    assert batch_sizes == [50] * 4
    model = Model.load("artifacts/scores_model")
    assert_fits_visits(model, ROWS, None, 3)
    assert_scores(pop_scores(scored), model, to_dense_matrix(ROWS, model.names))
    assert scored == USERS

    Path("artifacts").rename("moved")
    new_rows = [*generate_visits(1, rows=20, sites=80), []]
    users = [{"index": index, "sites": row} for index, row in enumerate(new_rows)]
    window_into = beam.WindowInto(beam.window.FixedWindows(60))
    scored = run_transform(users, window_into | MLTransform(read_artifact_location="moved"))
    assert_scores(pop_scores(scored), model, to_dense_matrix(new_rows, model.names))
    assert scored == users
    assert not Path("artifacts").exists()
    assert Model.load("moved/scores_model").model_id == model.model_id

    projected = cli("project", write_visits("f", new_rows[:-1]), "--model", "moved/scores_model")
    assert_scores(projected.scores, model, to_dense_matrix(new_rows[:-1], model.names))

    Path("moved/scores_model").rename("renamed_model")
    with pytest.raises(InputError, match="moved/scores_model"):
        run_transform(users, MLTransform(read_artifact_location="moved"))


@pytest.mark.slow
def test_two_steps_score_beam_rows():
    counts = np.random.default_rng(0).integers(0, 9, (len(DATA), 4))
    rows = [
        beam.Row(**record, v=vector)
        for record, vector in zip(RECORDS, counts.tolist(), strict=True)
    ]
    numeric_step = EPCAScores(list("abc"), components=2, label_column="note")
    scored = run_transform(
        rows,
        create_writing_transform(
            numeric_step, EPCAScores("v", "v", vector_column="v", components=3)
        ),
    )
    model = Model.load("artifacts/scores_model")
    assert_scores(pop_scores(scored), model, assert_fits_table(model, DATA, list("abc"), None, 2))
    model = Model.load("artifacts/v_model")
    data = assert_fits_table(model, counts, list("1234"), None, 3)
    assert_scores(pop_scores(scored, "v"), model, data)
    assert scored == RECORDS


@pytest.mark.parametrize(
    ("rows", "settings", "expected_message"),
    [
        (RECORDS, {"columns": ["a", "z"]}, "no field 'z'; it has .*'note'"),
        (RECORDS, {"columns": ["a", "note"]}, "column note cannot be used"),
        (RECORDS, {"columns": "a", "output_column": "note"}, "field note already"),
        (
            [*RECORDS, *RECORDS, RECORDS[0] | {"a": "many"}],
            {"columns": ["a", "c"]},
            "'a': 'many'.* cannot be scored: has no finite number in column a",
        ),
    ],
)
@pytest.mark.slow
def test_unusable_rows_are_rejected(rows, settings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        run_transform(rows, create_writing_transform(EPCAScores(**settings)))


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"components": 2, "whiten": False}, {"columns": ["v"], "components": 2}),
        ({"vector_column": "v", "method": "lda"}, {"vector_column": "v", "method": "lda"}),
    ],
)
def test_stored_settings_are_the_non_default_keywords(keywords, expected):
    assert EPCAScores("v", **keywords).get_ptransform_for_processing().settings == expected


def test_invalid_settings_fail_in_constructor():
    with pytest.raises(TypeError, match="componets"):
        EPCAScores("a", componets=2)
    with pytest.raises(InputError, match="components must be"):
        EPCAScores("a", components=0)
    with pytest.raises(InputError, match="columns is empty"):
        EPCAScores([])
    with pytest.raises(InputError, match="use SelectColumns"):
        EPCAScores("a", method="entropy")


def test_exception_handling_is_rejected():
    with pytest.raises(InputError, match="remove with_exception_handling"):
        run_transform(RECORDS, create_writing_transform(EPCAScores("a")).with_exception_handling())


def test_windowed_fit_is_rejected():
    with pytest.raises(InputError, match="each window's model would overwrite"):
        run_transform(
            RECORDS,
            beam.WindowInto(beam.window.FixedWindows(60))
            | create_writing_transform(EPCAScores("a")),
        )


@pytest.mark.slow
def test_manual_example_runs(capsys):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", MANUAL.read_text("utf-8"))
    exec(code, {"__name__": "__main__"})
    printed_row = literal_eval(capsys.readouterr().out)
    model = Model.load("artifacts/scores_model")
    assert_scores(pop_scores([printed_row]), model, to_dense_matrix([["maps"]], model.names))
    assert printed_row == {"user": "joe", "sites": ["maps"]}
