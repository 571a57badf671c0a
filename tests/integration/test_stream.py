"""Streaming pipelines, with scripted event times and watermarks."""

import json
import time
from pathlib import Path

import apache_beam as beam
import numpy as np
import pyarrow.parquet as pq
import pytest
from apache_beam.ml.inference.base import ModelMetadata, RunInference
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.transforms.window import TimestampedValue

from beam_epca import (
    EPCAHandler,
    FitEPCA,
    InputError,
    Model,
    ParseVisits,
    Project,
    StreamEPCA,
    WriteScores,
    local_options,
)
from beam_epca.algorithms.local_executor import fit_model
from beam_epca.transforms.streaming import window_finalizer
from tests.support import watched_stream
from tests.support.reference import (
    assert_fits_table,
    assert_fits_visits,
    assert_scores,
    generate_table,
    generate_visits,
    read_scores,
    to_dense_matrix,
    write_lines,
    write_visits,
)
from tests.support.streams import (
    BASE_TIME,
    build_test_stream,
    create_streaming_pipeline,
    read_row_ids,
    read_windows,
)

ROWS = generate_visits(0, 120, 20)
ROWS_PER_MINUTE = 40
# Ten rows every 15 seconds, for three minutes.
EVENT_TIMES = [index // 10 * 15 for index in range(len(ROWS))]
# (event seconds, line) pairs. Each line's row id is its index in ROWS.
TIMED_LINES = [(EVENT_TIMES[index], f"{index} {' '.join(row)}") for index, row in enumerate(ROWS)]
SCORE_OR_FIT = pytest.mark.parametrize(
    "mode_settings", [{"components": 3}, {"model": "saved/model"}], ids=["fitting", "scoring"]
)


def run_stream(steps, **settings):
    """Apply `StreamEPCA` to the test stream of `steps`, and return the windows."""
    with create_streaming_pipeline() as pipeline:
        pipeline | build_test_stream(*steps) | StreamEPCA("out", **settings)
    staged_files = [path for path in Path("out/.beam-epca-staging").rglob("*") if path.is_file()]
    assert staged_files == []
    return read_windows()


def get_window_rows(window_start):
    """Return the rows of the one-minute window that starts at `window_start`."""
    start_index = window_start // 60 * ROWS_PER_MINUTE
    return ROWS[start_index : start_index + ROWS_PER_MINUTE]


def assert_window_scores(window_directory, model, rows):
    _, scores = read_scores(window_directory / "scores")
    assert_scores(scores, model, to_dense_matrix(rows, model.names))


@pytest.fixture
def saved_model(cli):
    """A model with three components, saved in saved/model and fitted on train.txt."""
    path = write_visits("train.txt", generate_visits(1, 300, 20))
    cli("fit", path, "--components=3", output="saved")
    return Model.load("saved/model")


@pytest.mark.parametrize("period", [60, 30])
def test_window_model_equals_batch_fit_of_its_rows(period):
    steps = TIMED_LINES[60:70], TIMED_LINES[:60], 80, TIMED_LINES[70:]
    windows = run_stream(steps, window="1m", every=period, has_id=True, components=3)
    assert list(windows) == list(range(period - 60, 180, period))
    for start, (directory, summary) in windows.items():
        expected_ids = [
            index for index, seconds in enumerate(EVENT_TIMES) if start <= seconds < start + 60
        ]
        model = Model.load(directory / "model")
        assert_fits_visits(model, [ROWS[index] for index in expected_ids], None, 3)
        actual_ids = read_row_ids(directory / "scores")
        assert sorted(actual_ids) == expected_ids
        assert summary["rows"] == len(expected_ids)
        assert_window_scores(directory, model, [ROWS[index] for index in actual_ids])


def test_window_without_reference_model_is_stopped_by_components():
    (window,) = run_stream([TIMED_LINES[:40]], has_id=True, components=3).values()
    assert window.summary["stopped_by"] == "components"
    assert Model.load(window.directory / "model").stopped_by == "components"


def test_stream_continues_after_small_windows_and_invalid_messages():
    irregular_messages = [(61, "7 a b"), (62, b"\xff\x00"), (63, "{broken"), (64, 5), (121, "\0")]
    fourth_minute = [(seconds + 180, line) for seconds, line in TIMED_LINES[:40]]
    windows = run_stream([TIMED_LINES[:40], irregular_messages, 180, fourth_minute], has_id=True)
    assert [window.summary["rows"] for window in windows.values()] == [40, 1, 0, 40]
    assert [window.summary["rows_rejected"] for window in windows.values()] == [0, 3, 1, 0]
    single_row_window = windows[60]
    assert "at least two rows" in single_row_window.summary["skipped"]
    assert pq.read_table(single_row_window.directory / "rows")["ids"].to_pylist() == [["a", "b"]]


@pytest.mark.slow
@SCORE_OR_FIT
@pytest.mark.usefixtures("saved_model")
def test_late_rows_are_written_counted_and_output(mode_settings):
    # Rows 30 to 36 arrive within the allowed lateness, and rows 37 to 39 after it.
    steps = TIMED_LINES[:30], 65, TIMED_LINES[30:37], 75, TIMED_LINES[37:80]
    with create_streaming_pipeline() as pipeline:
        transform = StreamEPCA("out", allowed_lateness=10, has_id=True, **mode_settings)
        result = pipeline | build_test_stream(*steps) | transform
        late_ids = result.late | beam.FlatMap(lambda table: table["row_id"].to_pylist())
        late_ids | beam.Map(lambda row_id: write_lines(f"late_ids/{row_id}", []))
    window_ids = [read_row_ids(window.directory / "scores") for window in read_windows().values()]
    assert window_ids == [list(range(37)), list(range(40, 80))]
    assert sorted(path.name for path in Path("late_ids").iterdir()) == ["37", "38", "39"]
    subdirectory = "scores" if "model" in mode_settings else "rows"
    (late_directory,) = Path("out/late").glob(f"*/{subdirectory}")
    assert read_row_ids(late_directory) == [37, 38, 39]
    manifests = [json.loads(path.read_text()) for path in late_directory.parent.glob("*.json")]
    assert sum(manifest["rows"] for manifest in manifests) == 3


def test_stream_scores_messages_with_saved_model(saved_model):
    windows = run_stream([TIMED_LINES], model="saved/model", has_id=True, reconstruction_error=True)
    assert list(windows) == [0, 60, 120]
    for start, (directory, summary) in windows.items():
        rows = get_window_rows(start)
        assert_window_scores(directory, saved_model, rows)
        table, _ = read_scores(directory / "scores")
        np.testing.assert_allclose(
            table["reconstruction_error"], saved_model.reconstruction_error(rows), rtol=1e-5
        )
        assert summary["model_id"] == saved_model.model_id
        assert summary["rows"] == ROWS_PER_MINUTE


@pytest.mark.slow
@pytest.mark.usefixtures("saved_model")
def test_stream_scores_watched_file_in_blocks_with_newest_model(cli):
    cli("fit", "train.txt", "--components=2", output="newer")
    newest_model = Model.load("newer/model")
    path = Path(write_visits("in/visits.txt", ROWS))
    options = {"epca_block_bytes": path.stat().st_size // 3 + 1}
    watched_stream.run_watched_stream("out", options, watch="in", model="*/model")
    ((directory, summary),) = read_windows().values()
    assert_window_scores(directory, newest_model, ROWS)
    assert summary["model_id"] == newest_model.model_id
    assert list(summary["inputs"].values()) == [[0, 1, 2]]
    # With another block size, the recorded batch indices would denote other rows.
    with pytest.raises(InputError, match="whose epca_block_bytes is"):
        watched_stream.run_watched_stream("out", watch="in", model="*/model")


def test_stream_rejects_unlabeled_line_for_model_with_labels(cli):
    # The alternative would be to take the line's first id as its label.
    lines = [f"{(-1) ** index} {' '.join(row)}" for index, row in enumerate(ROWS)]
    cli("fit", write_lines("labeled.txt", lines), output="saved")
    (window,) = run_stream([[(0, "1 s0 s1"), (0, "s0 s1")]], model="saved/model").values()
    assert window.summary["rows"] == 1
    assert window.summary["rows_rejected"] == 1


def test_every_window_is_aligned_to_reference_model(saved_model):
    windows = run_stream([TIMED_LINES], align_to="saved/model", has_id=True)
    assert list(windows) == [0, 60, 120]
    for start, (directory, summary) in windows.items():
        assert summary["coordinates"] == saved_model.model_id
        assert summary["drift"]["since"] == saved_model.model_id
        expected_mean = saved_model.transform(get_window_rows(start)).mean(axis=0)
        _, scores = read_scores(directory / "scores")
        np.testing.assert_allclose(scores.mean(axis=0), expected_mean, atol=1e-5)


@pytest.mark.slow
@SCORE_OR_FIT
def test_json_events_are_grouped_in_window_of_their_time_column(saved_model, mode_settings):
    messages = []
    for row_index, row in enumerate(ROWS):
        event_time = BASE_TIME + EVENT_TIMES[row_index]
        for item_index, item in enumerate(row):
            event = {"user": row_index % ROWS_PER_MINUTE, "item": item, "at": event_time}
            # Each message's timestamp is after the end of the last window.
            messages.append((200 + item_index, json.dumps(event)))
    windows = run_stream(
        [messages], user_column="user", item_column="item", time_column="at", **mode_settings
    )
    assert list(windows) == [0, 60, 120]
    for start, (directory, _) in windows.items():
        rows = [get_window_rows(start)[user] for user in read_row_ids(directory / "scores")]
        assert len(rows) == ROWS_PER_MINUTE
        model = saved_model
        if "model" not in mode_settings:
            model = Model.load(directory / "model")
            assert_fits_visits(model, rows, None, 3)
        assert_window_scores(directory, model, rows)


def test_stream_accepts_missing_value_and_rejects_text_in_numeric_field():
    data = generate_table(0, 20, 3)
    data[3, 1] = np.nan
    records = [dict(zip("abc", np.where(np.isnan(row), None, row), strict=True)) for row in data]
    messages = [*enumerate(records), (30, {"a": 1, "b": "two", "c": 3})]
    (window,) = run_stream([messages], columns="*", components=2).values()
    assert_fits_table(Model.load(window.directory / "model"), data, list("abc"), None, 2)
    assert window.summary["rows_rejected"] == 1


def test_batch_transforms_accept_windowed_unbounded_input():
    # The second window has a single row, so it has no model and no output.
    steps = [*TIMED_LINES[:40], (61, "7 a")], 120, TIMED_LINES[80:]
    with create_streaming_pipeline() as pipeline:
        lines = pipeline | build_test_stream(*steps)
        blocks = lines | beam.WindowInto(beam.window.FixedWindows(60)) | ParseVisits(has_id=True)
        blocks | Project(blocks | FitEPCA(components=3)) | WriteScores("out")
    directories = [path.parent for path in sorted(Path("out").glob("*/_SUCCESS"))]
    window_ids = [sorted(read_row_ids(directory)) for directory in directories]
    assert window_ids == [list(range(40)), list(range(80, 120))]
    matrix = to_dense_matrix(ROWS[:40], sorted({item for row in ROWS for item in row}))
    expected_variances = np.linalg.eigvalsh(np.cov(matrix.T))[::-1][:3]
    _, scores = read_scores(directories[0])
    np.testing.assert_allclose(scores.var(axis=0, ddof=1), expected_variances, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("saved_model")
def test_handler_applies_model_update_from_run_inference_side_input(cli):
    cli("fit", "train.txt", "--components=2", output="newer")
    newer_model = Model.load("newer/model")
    expected = [
        (newer_model.model_id, round(float(scores[0]), 4)) for scores in newer_model.transform(ROWS)
    ]
    with beam.Pipeline(options=local_options()) as pipeline:
        update = pipeline | "Update" >> beam.Create([ModelMetadata("newer/model/model.json", "")])
        inference = RunInference(EPCAHandler("saved/model"), model_metadata_pcoll=update)
        results = pipeline | beam.Create(ROWS) | inference
        actual = results | beam.Map(
            lambda result: (result.model_id, round(float(result.inference[0]), 4))
        )
        assert_that(actual, equal_to(expected))


@pytest.mark.parametrize(
    ("argv", "expected_message"),
    [
        (["in"], "go install"),
        (["in", "--runner=DirectRunner"], "PrismRunner"),
        (["kafka://localhost:9/t"], "FlinkRunner"),
        (["in", "--kafka-option=a=b"], "--kafka-option needs a source such as kafka://"),
        (["kafka://localhost:9/t", "--kafka-option=a"], "--kafka-option must be NAME=VALUE"),
        (["kafka://localhost:9/t", "--kafka-option=enable.auto.commit=true"], "unpublished rows"),
        (["pubsub://topic"], "pubsub://projects/"),
        (["in", "--window=soon"], "30s, 5m"),
        (["in", "--window=1m", "--every=2m"], "--every"),
        (["in", "--model=m", "--components=2"], "remove --model"),
    ],
)
def test_stream_command_rejects_invalid_arguments(cli, monkeypatch, argv, expected_message):
    # Hide any installed Prism binary.
    monkeypatch.setenv("PATH", ".")
    monkeypatch.setenv("HOME", ".")
    assert expected_message in cli.expect_error("stream", *argv)


def test_stream_rejects_output_directory_with_different_window_size():
    run_stream([TIMED_LINES[:40]], has_id=True)
    with pytest.raises(InputError, match="window is 60s every 60s"):
        run_stream([TIMED_LINES[:40]], has_id=True, window="2m")


@pytest.mark.slow
@SCORE_OR_FIT
@pytest.mark.usefixtures("saved_model")
def test_replayed_elements_are_not_written_again(mode_settings):
    # The first two lines are equal in content and timestamp, and are two messages.
    lines = [TIMED_LINES[0], *TIMED_LINES[:39]]
    run_stream([lines], has_id=True, **mode_settings)
    # The replay has other bundles, and one new message. It is then replayed too.
    for _ in range(2):
        steps = [lines[:7], [*lines[7:], TIMED_LINES[39]]]
        (window,) = run_stream(steps, has_id=True, **mode_settings).values()
    assert read_row_ids(window.directory / "scores") == [0, *range(39)]
    (late_directory,) = Path("out/late").glob("*/[rs]*")
    assert read_row_ids(late_directory) == [39]


def test_pubsub_messages_are_identified_by_their_id():
    from apache_beam.io.gcp.pubsub import PubsubMessage

    for message_ids in (["a", "b"], ["b", "c"]):
        messages = [(0, PubsubMessage(b"7 s0", {}, message_id)) for message_id in message_ids]
        (window,) = run_stream([messages], has_id=True).values()
    assert window.summary["rows"] == 2
    assert read_row_ids(next(Path("out/late").glob("*/rows"))) == [7]


@pytest.mark.slow
def test_windows_of_one_process_are_fitted_one_at_a_time(monkeypatch):
    active_fits = []
    concurrent_counts = []

    def fit_slowly(blocks, context):
        active_fits.append(context)
        time.sleep(0.05)
        concurrent_counts.append(len(active_fits))
        active_fits.pop()
        return fit_model(blocks, context)

    monkeypatch.setattr(window_finalizer, "fit_model", fit_slowly)
    with beam.Pipeline(
        options=local_options(direct_num_workers=3, direct_running_mode="multi_threading")
    ) as pipeline:
        lines = pipeline | beam.Create(TIMED_LINES)
        lines |= beam.MapTuple(lambda seconds, line: TimestampedValue(line, BASE_TIME + seconds))
        lines | StreamEPCA("out", window=15, has_id=True, components=2)
    assert concurrent_counts == [1] * 12
