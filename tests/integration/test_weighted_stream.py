"""Weighting and recommendations in `StreamEPCA`, against a dense reference."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from beam_epca import InputError, Model, StreamEPCA
from tests.support.blocks import fit_frame
from tests.support.marks import mark_slow
from tests.support.streams import (
    build_test_stream,
    create_streaming_pipeline,
    read_row_ids,
    read_windows,
)
from tests.support.watched_stream import run_watched_stream
from tests.support.weighting import (
    FIT_SETTINGS,
    WEIGHTINGS,
    ReferenceModel,
    generate_frames,
    write_frame,
)

TRAINING, NEW = generate_frames(0)


def to_messages(frame, time):
    """Return a JSON message at `time` for each row. Its field "user" is the row's index."""
    records = frame.rename_axis("user").reset_index().to_json(orient="records")
    return [(time, json.dumps(record)) for record in json.loads(records)]


def run_stream(*steps, output="out", **settings):
    with create_streaming_pipeline() as pipeline:
        pipeline | build_test_stream(*steps) | StreamEPCA(output, id_column="user", **settings)
    return read_windows(output)


def save_model(weighting, training=TRAINING, container="dense"):
    """Save a model in `model`, and return its reference."""
    fit_frame(training, container=container, weighting=weighting, **FIT_SETTINGS).save("model")
    return ReferenceModel(training, weighting, **FIT_SETTINGS)


@pytest.mark.parametrize("weighting", mark_slow(WEIGHTINGS, except_for=["tfidf"]))
def test_each_window_has_its_own_weights_or_keeps_its_rows(weighting):
    frames = {0: TRAINING, 60: TRAINING[:20].copy(), 120: generate_frames(1)[0]}
    frames[60].loc[5, "s1"] = np.nan
    steps = [to_messages(frame, start) for start, frame in frames.items()]
    settings = FIT_SETTINGS | {"weighting": weighting}
    windows = run_stream(*steps, columns="*", top_n=2, reconstruction_error=True, **settings)
    for start in (0, 120):
        reference = ReferenceModel(frames[start], **settings)
        reference.assert_model(Model.load(windows[start].directory / "model"))
        reference.assert_table(pq.read_table(windows[start].directory / "scores"), frames[start], 2)
    assert "missing value in column 's1'" in windows[60].summary["skipped"]
    assert read_row_ids(windows[60].directory / "rows") == list(range(20))


def test_scoring_stream_rejects_invalid_rows_and_continues():
    reference = save_model("degree")
    frame = NEW[list(TRAINING)].copy()
    frame.loc[[4, 10, 11], "s2"] = -1
    frame.loc[6, "s3"] = np.nan
    frame.loc[7, "s13"] = -1
    # The second window has only invalid rows, and the last step is late for the first window.
    steps = [to_messages(frame[:9], 0), to_messages(frame[10:12], 60), to_messages(frame[12:], 120)]
    late_messages = to_messages(frame[9:11], 1)
    windows = run_stream(
        *steps, 200, late_messages, model="model", top_n=2, reconstruction_error=True
    )
    summaries = [window.summary for window in windows.values()]
    assert [(each["rows"], each["rows_rejected"]) for each in summaries] == [(7, 2), (0, 2), (8, 0)]
    reference.assert_table(
        pq.read_table(windows[0].directory / "scores"), frame[:9].drop([4, 6]), 2
    )
    reference.assert_table(pq.read_table(windows[120].directory / "scores"), frame[12:], 2)

    negative, missing = pq.read_table(windows[0].directory / "rejected").to_pylist()
    assert "negative value in column 's2'" in negative["reason"]
    assert "missing value in column 's3'" in missing["reason"]
    # The text must be standard JSON, which has no NaN.
    record = json.loads(missing["text"], parse_constant=pytest.fail)
    assert record["row_id"] == "6"
    assert record["values"][record["ids"].index("s3")] is None

    (late_directory,) = Path("out/late").iterdir()
    assert read_row_ids(late_directory / "scores") == [9]
    assert len(pq.read_table(late_directory / "rejected")) == 1


def test_scoring_stream_weights_the_sum_of_a_users_events():
    reference = save_model("log", container="sparse")
    frame = NEW[3:].copy()
    frame.loc[5, "s1"] = -2
    events = [
        {"user": int(user), "item": name, "count": value / 2}
        for (user, name), value in frame.stack().items()
        if value
    ]
    messages = [(0, json.dumps(event)) for event in events]
    columns = {"user_column": "user", "item_column": "item", "weight_column": "count"}
    with create_streaming_pipeline() as pipeline:
        transform = StreamEPCA("out", "model", top_n=2, reconstruction_error=True, **columns)
        pipeline | build_test_stream(messages, messages) | transform
    ((directory, summary),) = read_windows().values()
    assert summary["rows_rejected"] == 1
    reference.assert_table(pq.read_table(directory / "scores"), frame.drop(5), 2)


def test_watched_stream_reports_the_lines_of_invalid_rows():
    training, new = generate_frames(0, prefix="")
    reference = save_model("log", training, "sparse")
    # These lines fill at least one block.
    invalid_indices = [3, *range(8, 18)]
    new.loc[invalid_indices, "2"] = -2
    path = write_frame("in/rows", new, "svmlight")[0]
    options = {"epca_block_bytes": Path(path).stat().st_size // 5}
    run_watched_stream("out", options, watch="in", model="model", top_n=2)
    ((directory, _),) = read_windows().values()
    rejected = pq.read_table(directory / "rejected")
    assert rejected["line"].to_pylist() == [index + 1 for index in invalid_indices]
    table = pq.read_table(directory / "scores")
    valid_rows = new.drop(invalid_indices)
    assert table["line"].to_pylist() == list(valid_rows.index + 1)
    reference.assert_scores(table["scores"].to_pylist(), valid_rows)
    reference.assert_recommendations(table["recommendations"].to_pylist(), valid_rows, 2)


def test_stream_rejects_other_weighting_and_model_without_recommendations():
    save_model("log")
    with pytest.raises(InputError, match="fitted with weighting='log'"):
        StreamEPCA("out", align_to="model", weighting="tfidf")
    fit_frame(TRAINING, "kernel", components=2).save("kernel")
    with pytest.raises(InputError, match="top_n"):
        run_stream([], model="kernel", top_n=2)
