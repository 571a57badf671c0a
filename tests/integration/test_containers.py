"""Each container gives the model of the same data in plain text, in every command."""

import json
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp

from beam_epca import EPCA, Model, load_scores
from tests.support.containers import (
    ENTRIES,
    EVENTS,
    MATRIX,
    SPARK_VECTOR_TYPE,
    TEXT_VARIANTS,
    USERS,
    format_matrix_market,
    format_request,
    to_spark_vector,
    write_json_lines,
    write_parquet,
)
from tests.support.marks import mark_slow
from tests.support.reading import parse_files
from tests.support.reference import (
    assert_is_pca,
    assert_scores,
    read_scores,
    write_compressed,
    write_lines,
)
from tests.support.streams import read_windows
from tests.support.watched_stream import run_watched_stream

pytestmark = pytest.mark.usefixtures("single_worker")

COMPONENT_COUNT = 3
COMPONENTS = f"--components={COMPONENT_COUNT}"
LOG_LINES = [
    format_request(event["user"], f"/{event['item']}/page?n={index}")
    for event in EVENTS
    for index in range(int(event["rating"]))
]
# The lines of each text file, and its read settings.
TEXT_INPUTS = {
    "JSON events": (list(map(json.dumps, EVENTS)), {"format": "events"}),
    "JSON maps": ([json.dumps({"visits": entries}) for entries in ENTRIES], {}),
    "double colons": (
        ["{user}::{item}::{rating}".format(**event) for event in EVENTS],
        {"format": "events", "delimiter": "::"},
    ),
    "MatrixMarket": (format_matrix_market(MATRIX), {}),
    "transposed": (format_matrix_market(MATRIX.T), {"transpose": True}),
    "access log": (
        [*LOG_LINES, format_request("u0", "/robots.txt")],
        {"item_pattern": r"^/(\d+)/", "counts": True},
    ),
}
PARQUET_INPUTS = {
    "Spark vectors": {
        "features": pa.array([to_spark_vector(row, False) for row in MATRIX], SPARK_VECTOR_TYPE)
    },
    "map": {"visits": pa.array(ENTRIES, pa.map_(pa.string(), pa.float64()))},
    "parallel lists": {
        "ids": [list(entries) for entries in ENTRIES],
        "values": [list(entries.values()) for entries in ENTRIES],
    },
}
INPUT_NAMES = [*TEXT_INPUTS, *PARQUET_INPUTS]


def write_input(name):
    """Write the input `name` to the directory `in`, and return its read settings."""
    Path("in").mkdir()
    if name in PARQUET_INPUTS:
        write_parquet("in/data", **PARQUET_INPUTS[name])
        return {}
    lines, settings = TEXT_INPUTS[name]
    write_lines("in/data", lines)
    return settings


def to_flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def assert_output(directory, model_directory=None):
    """Assert that `directory` has the PCA of `MATRIX`, and the scores of each of its rows."""
    model = Model.load(f"{model_directory or directory}/model")
    table, scores = read_scores(f"{directory}/scores")
    data = MATRIX[:, [int(name) - 1 for name in model.names]]
    assert sorted(map(int, model.names)) == list(range(1, MATRIX.shape[1] + 1))
    if model.schema.format == "events":
        row_indices = list(map(USERS.index, table["row_id"].to_pylist()))
        assert sorted(row_indices) == np.flatnonzero(MATRIX.any(axis=1)).tolist()
        data = data[row_indices]
    assert_is_pca(model.eigenvalues, model.components, data, max_components=COMPONENT_COUNT)
    assert_scores(scores, model, data)


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize("name", TEXT_INPUTS)
def test_text_variant_gives_the_same_rows(name, variant):
    lines, settings = TEXT_INPUTS[name]
    expected = parse_files(write_lines("plain", lines), **settings)
    suffix, text = TEXT_VARIANTS[variant](lines)
    actual = parse_files(write_compressed(f"variant{suffix}", text.encode()), 1_500, **settings)
    assert len(expected.entries) >= len(MATRIX)
    assert (actual.entries, actual.ids, actual.rejected) == (expected.entries, expected.ids, [])
    assert (actual.schema, actual.unmatched_count) == (expected.schema, expected.unmatched_count)


@pytest.mark.parametrize("name", mark_slow(INPUT_NAMES, except_for=["access log"]))
def test_fit_is_exact_and_project_inherits_its_settings(cli, name):
    settings = write_input(name)
    fitted = cli("fit", "in", *to_flags(settings), COMPONENTS)
    assert_output("out")
    projected = cli("project", "in", "--model=out/model", output="projected")
    assert_output("projected", "out")
    unmatched_count = 1 if name == "access log" else 0
    assert fitted.summary["events_unmatched"] == unmatched_count
    assert projected.summary["events_unmatched"] == unmatched_count
    assert ("Skipped     1 events" in fitted.stdout) == bool(unmatched_count)


@pytest.mark.slow
@pytest.mark.parametrize("name", INPUT_NAMES)
def test_update_evaluate_and_stream_read_the_container(cli, name):
    settings = write_input(name)
    flags = *to_flags(settings), COMPONENTS
    cli("update", "in", *flags, "--state=state", "--partition=a", output="daily")
    assert_output("daily/a")
    assert cli("evaluate", "in", *flags, output="compared").summary["task"] == "recommendation"
    run_watched_stream("live", watch="in", components=COMPONENT_COUNT, **settings)
    (window,) = read_windows("live").values()
    assert_output(window.directory)
    assert window.summary["events_unmatched"] == (1 if name == "access log" else 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MatrixMarket", "Spark vectors"])
def test_positions_match_those_of_a_matrix(cli, name):
    write_input(name)
    estimator = EPCA(components=COMPONENT_COUNT).fit(sp.csr_array(MATRIX))
    estimator.save("matrix/model")
    cli("project", "in", "--model=matrix/model")
    assert_output("out", "matrix")
    fitted = cli("fit", "in", COMPONENTS, output="fitted")
    np.testing.assert_allclose(
        EPCA.load("fitted/model").transform(MATRIX), fitted.scores, atol=1e-5
    )


@pytest.mark.slow
def test_label_file_follows_the_rows_of_a_matrix(cli):
    write_input("transposed")
    write_lines("barcodes.tsv", USERS)
    cli("fit", "in", "--transpose", "--label-file=barcodes.tsv", "--epca_block_bytes=400")
    assert load_scores("out").labels.tolist() == USERS


@pytest.mark.parametrize("format_name", mark_slow(["svmlight", "table"], except_for=["svmlight"]))
def test_fit_reads_the_output_of_select(cli, format_name):
    if format_name == "svmlight":
        fields = [[f"{name}:{value}" for name, value in entries.items()] for entries in ENTRIES]
    else:
        fields = [list(map(str, row)) for row in MATRIX]
    write_lines(
        "in.txt", [" ".join([user, "1", *row]) for user, row in zip(USERS, fields, strict=True)]
    )
    flags = f"--format={format_name}", "--has-id", "--has-label"
    cli("select", "in.txt", *flags, "--method=entropy", output="selected")
    table = cli("fit", "selected/rows", COMPONENTS).table
    assert_output("out")
    assert table["row_id"].to_pylist() == USERS
    assert set(table["label"].to_pylist()) == {"1"}


def test_pattern_without_any_match_is_an_error(cli):
    write_input("access log")
    message = cli.expect_error("fit", "in", "--item-pattern=^https://([^/]+)")
    assert f"all {len(LOG_LINES) + 1} events were skipped" in message


@pytest.mark.parametrize("command", mark_slow(["fit", "select"], except_for=["fit"]))
def test_passthrough_columns_equal_those_of_the_input(cli, command):
    keys = [uuid.UUID(int=index).bytes for index in range(len(MATRIX))]
    columns = {
        "key": pa.array(keys, pa.binary(16)).cast(pa.uuid()),
        "number": pa.array([None, *range(1, len(MATRIX))], pa.int32()),
        "created": pa.array(range(len(MATRIX)), pa.timestamp("ms", "UTC")),
        "profile": [{"tags": [user]} for user in USERS],
    }
    write_parquet("in.parquet", 7, **columns, **PARQUET_INPUTS["map"])
    flags = [f"--passthrough={name}" for name in columns]
    flags += ["--method=entropy"] if command == "select" else ["--flat"]
    cli(command, "in.parquet", *flags, "--epca_block_bytes=3000")
    actual = pq.read_table(
        "out/rows" if command == "select" else "out/scores", columns=list(columns)
    )
    assert actual.equals(pq.read_table("in.parquet", columns=list(columns)))


@pytest.mark.slow
def test_update_converts_the_users_of_all_partitions(cli):
    events = [event | {"user": USERS.index(event["user"])} for event in EVENTS]
    middle = len(events) // 2
    flags = "--format=events", "--state=state"
    cli("update", write_json_lines("a.jsonl", events[:middle]), *flags, "--partition=a")
    write_json_lines("b.jsonl", events[middle:])
    cli("update", "b.jsonl", *flags, "--partition=b", "--passthrough=user")
    cli("update", "b.jsonl", *flags, "--partition=c")
    table, _ = read_scores("out/c/scores")
    assert table["user"].equals(table["row_id"].cast(pa.int64()))
    assert set(table["user"].to_pylist()) == {event["user"] for event in events}


@pytest.mark.slow
def test_state_does_not_store_passthrough_fields(cli):
    write_parquet("in.parquet", email=["secret@example.com"] * len(MATRIX), **PARQUET_INPUTS["map"])
    flags = "--passthrough=email", "--weighting=log", "--state=state", "--partition=a"
    cli("update", "in.parquet", *flags)
    assert read_scores("out/a/scores")[0]["email"][0].as_py() == "secret@example.com"
    assert not any(b"secret" in path.read_bytes() for path in Path("state").rglob("*.arrow"))


def test_evaluate_refuses_passthrough(cli):
    write_input("map")
    assert "writes no scores" in cli.expect_error("evaluate", "in", "--passthrough=visits")
