"""`(key, ids)` pairs and `{id: value}` dicts, in pipelines, in streams and in serving."""

import json

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from apache_beam.ml.transforms.base import MLTransform

from beam_epca import EPCA, EPCAScores, FitEPCA, InputError, Model, ParseRows, Project, StreamEPCA
from beam_epca.adapters.beam_yaml import YamlProject
from tests.support.containers import (
    ENTRIES,
    EVENTS,
    MATRIX,
    PRESENCE,
    USERS,
    format_request,
    write_json_lines,
)
from tests.support.marks import mark_slow
from tests.support.reading import collect_elements, to_read_result
from tests.support.reference import assert_is_pca, assert_scores
from tests.support.streams import build_test_stream, create_streaming_pipeline, read_windows

pytestmark = pytest.mark.usefixtures("single_worker")

NAMES = [str(position) for position in range(1, MATRIX.shape[1] + 1)]
KEYED_ENTRIES = list(zip(USERS, ENTRIES, strict=True))
# Rows with the values of `MATRIX`, and their read settings.
ROWS = {
    "dicts": (ENTRIES, {}),
    "integer keys": ([{int(key): value for key, value in row.items()} for row in ENTRIES], {}),
    "dicts with ids": ([{"user": key} | row for key, row in KEYED_ENTRIES], {"id_column": "user"}),
    "keyed dicts": (KEYED_ENTRIES, {}),
    "keyed pairs": ([(key, list(row.items())) for key, row in KEYED_ENTRIES], {}),
    "nested dicts": ([{"visits": row} for row in ENTRIES], {}),
}


def run_stream(messages, **settings):
    """Fit one window to `messages`, and return its `CommittedWindow`."""
    with create_streaming_pipeline() as pipeline:
        stream = build_test_stream([(1, message) for message in messages])
        _ = pipeline | stream | StreamEPCA("out", components=2, **settings)
    (window,) = read_windows().values()
    return window


@pytest.mark.parametrize("has_weights", mark_slow([False, True], except_for=[False]))
def test_output_of_group_by_key_is_rows(has_weights):
    pairs = [
        (event["user"], (event["item"], event["rating"]) if has_weights else event["item"])
        for event in EVENTS
    ]
    blocks = collect_elements(lambda p: p | beam.Create(pairs) | beam.GroupByKey() | ParseRows())
    actual = to_read_result(blocks)
    expected = zip(USERS, ENTRIES if has_weights else PRESENCE, strict=True)
    assert dict(zip(actual.ids, actual.entries, strict=True)) == {k: v for k, v in expected if v}


@pytest.mark.slow
@pytest.mark.parametrize("block_bytes", [1, 2**23])
@pytest.mark.parametrize("name", ROWS)
def test_fit_and_project_are_exact_for_any_batch_size(name, block_bytes):
    rows, settings = ROWS[name]

    def fit(pipeline):
        return pipeline | beam.Create(rows) | FitEPCA(components=3, **settings) | beam.Map(save)

    def save(model):
        model.save("model")

    collect_elements(fit, epca_block_bytes=block_bytes)
    model = EPCA.load("model").model_
    data = MATRIX[:, list(map(NAMES.index, model.names))]
    assert_is_pca(model.eigenvalues, model.components, data, max_components=3)
    blocks = collect_elements(
        lambda p: p | beam.Create(rows) | Project("model", **settings), epca_block_bytes=block_bytes
    )
    scores = np.concatenate([block.to_numpy() for block in blocks])
    expected = (data - data.mean(axis=0)) @ np.asarray(model.components).reshape(3, -1).T
    np.testing.assert_allclose(np.sort(scores, axis=0), np.sort(expected, axis=0), atol=1e-4)


@pytest.mark.slow
def test_model_of_events_scores_dicts_with_the_same_keys(cli):
    cli("fit", write_json_lines("in.jsonl", EVENTS), "--format=events")
    (block,) = collect_elements(lambda p: p | beam.Create(ENTRIES[:1]) | Project("out/model"))
    np.testing.assert_allclose(block.to_numpy(), Model.load("out/model").transform(ENTRIES[:1]))


def test_dicts_are_sparse_rows():
    rows, settings = ROWS["dicts with ids"]
    parse = ParseRows(passthrough="user", **settings)
    actual = to_read_result(collect_elements(lambda p: p | beam.Create(rows) | parse))
    assert dict(zip(actual.ids, actual.entries, strict=True)) == dict(KEYED_ENTRIES)
    assert actual.passthrough == [{"user": user} for user in actual.ids]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "settings", "expected_message"),
    [
        ([{"a": 1.5, "b": 2.5}] * 20 + [{"a": 1.5}], {}, "same fields"),
        (ENTRIES, {"columns": "*"}, "same fields"),
        ([{"user_id": 7} | row for row in ENTRIES], {}, "id_column='user_id'"),
    ],
)
def test_dicts_that_resemble_a_table_are_refused(rows, settings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        collect_elements(lambda p: p | beam.Create(rows) | ParseRows(**settings))


@pytest.mark.parametrize("name", ["keyed dicts", "keyed pairs", "nested dicts"])
def test_model_transforms_keyed_rows(name):
    model = EPCA(components=3, names=NAMES).fit(sp.csr_array(MATRIX)).model_
    data = MATRIX[:, list(map(NAMES.index, model.names))]
    assert_scores(model.transform(ROWS[name][0]), model, data)
    np.testing.assert_array_equal(model.transform([(7, ["1", "2"])]), model.transform([["1", "2"]]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("messages", "settings"),
    [
        (KEYED_ENTRIES, {}),
        ([(key, list(row.items()) or {}) for key, row in KEYED_ENTRIES], {}),
        ([json.dumps({"visits": row}) for row in ENTRIES], {}),
    ],
)
def test_stream_fits_messages_with_values(messages, settings):
    window = run_stream(messages, **settings)
    expected = np.linalg.eigvalsh(np.cov(MATRIX.T))[::-1][:2]
    np.testing.assert_allclose(window.summary["eigenvalues"], expected, rtol=1e-6)


@pytest.mark.slow
def test_stream_reads_access_log_messages():
    messages = [format_request(event["user"], f"/{event['item']}/") for event in EVENTS]
    summary = run_stream([*messages, format_request("a", "/")], item_pattern="/(.+)/").summary
    expected = np.linalg.eigvalsh(np.cov(np.sign(MATRIX[MATRIX.any(axis=1)]).T))[::-1][:2]
    np.testing.assert_allclose(summary["eigenvalues"], expected, rtol=1e-6)
    assert (summary["events_unmatched"], summary["rows_rejected"]) == (1, 0)


@pytest.mark.slow
def test_window_has_one_type_for_each_passthrough_field():
    spends = [1, 2.5, None]
    messages = [
        {"id": index, "spend": spends[index % 3], "sites": list(row), f"extra{index % 3}": "a"}
        for index, row in enumerate(ENTRIES)
    ]
    window = run_stream(messages, passthrough=["id", "spend"])
    tables = [pq.read_table(path) for path in (window.directory / "scores").iterdir()]
    assert {(table["id"].type, table["spend"].type) for table in tables} == {
        (pa.int64(), pa.float64())
    }
    table = pa.concat_tables(tables).sort_by("id")
    assert table["spend"].to_pylist() == [message["spend"] for message in messages]


@pytest.mark.slow
def test_events_of_a_user_are_merged_whatever_their_other_fields():
    messages = [event | {f"extra{index % 2}": "a"} for index, event in enumerate(EVENTS)]
    window = run_stream(messages, user_column="user", item_column="item", passthrough="user")
    users = pq.read_table(window.directory / "scores")["user"].to_pylist()
    assert sorted(users) == sorted({event["user"] for event in EVENTS})


@pytest.mark.slow
def test_yaml_rows_have_the_passthrough_fields():
    EPCA(components=3, names=NAMES).fit(sp.csr_array(MATRIX)).save("model")
    rows = [{"user": 2**60, "source": "web", "visits": {"1": 2.0}}]
    project = YamlProject("model", as_rows=True, passthrough=["user", "source"])
    (actual,) = collect_elements(
        lambda p: p | beam.Create(rows) | project | beam.Map(lambda row: row._asdict())
    )
    assert (actual["user"], actual["source_"], actual["known"]) == (2**60, "web", 1)


@pytest.mark.slow
def test_ml_transform_scores_a_dict_field():
    transform = MLTransform(write_artifact_location="artifacts").with_transform(
        EPCAScores("visits", components=3)
    )
    rows = collect_elements(lambda p: p | beam.Create(ROWS["nested dicts"][0]) | transform)
    model = Model.load("artifacts/scores_model")
    data = np.array([[row["visits"].get(name, 0) for name in model.names] for row in rows])
    assert_is_pca(model.eigenvalues, model.components, data, max_components=3)
    assert_scores(np.array([row["scores"] for row in rows]), model, data)
