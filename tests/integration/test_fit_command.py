"""The commands `fit` and `sample`, on visit files."""

import gzip
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_epca import Model
from tests.support.reference import (
    assert_fits_visits,
    assert_scores,
    generate_visits,
    to_dense_matrix,
    write_lines,
    write_visits,
)

ROWS = generate_visits(0)
LINES = [" ".join(row) for row in ROWS]
INVALID_LINE = "s1 \0"
BATCH_SCRIPT = Path(__file__).parents[2] / "pipelines" / "batch.py"
SCORE_SCHEMA = pa.schema(
    {
        "scores": pa.list_(pa.float32()),
        "row_id": pa.string(),
        "label": pa.string(),
        "source": pa.string(),
        "line": pa.int64(),
        "known": pa.int32(),
        "unknown": pa.int32(),
        "model_id": pa.string(),
    }
)


@pytest.fixture(autouse=True)
def _visit_file(tmp_path):
    write_visits(tmp_path / "visits.txt", ROWS)


def assert_output_is_pca(result, rows):
    """Assert that the saved model and the scores are the PCA of `rows`, and return the model."""
    model = Model.load(str(result.directory / "model"))
    assert_fits_visits(model, rows)
    assert_scores(result.scores, model, to_dense_matrix(rows, model.names))
    return model


def test_fit_writes_model_scores_and_summary(cli):
    result = cli("fit", "visits.txt")
    model = assert_output_is_pca(result, ROWS)
    assert result.table.schema == SCORE_SCHEMA
    assert result.table["known"].to_pylist() == [len(row) for row in ROWS]
    assert set(result.table["model_id"].to_pylist()) == {model.model_id}

    summary = result.summary
    files = {str(path.relative_to("out")) for path in Path("out").rglob("*") if path.is_file()}
    assert files == {*summary["files"], "summary.json"}
    assert sorted(os.listdir("out")) == ["model", "scores", "summary.json"]
    assert (summary["rows"], summary["rows_rejected"]) == (200, 0)
    assert summary["eigenvalues"] == model.eigenvalues.tolist()
    total_variance = to_dense_matrix(ROWS, model.names).var(axis=0, ddof=1).sum()
    assert summary["variance_share"] == pytest.approx(model.eigenvalues.sum() / total_variance)
    assert "the default variance target was reached" in result.stdout


@pytest.mark.parametrize(
    ("expected_solver", "row_count", "site_count"),
    [("covariance", 3000, 40), ("gram", 40, 3000), ("iterative", 3000, 1500)],
)
@pytest.mark.slow
def test_fit_chooses_solver_by_data_shape(cli, expected_solver, row_count, site_count):
    rows = generate_visits(1, row_count, site_count)
    result = cli("fit", write_visits("f", rows), "--components", 8)
    assert result.summary["solver"] == expected_solver
    assert_fits_visits(Model.load("out/model"), rows, None, 8)


def test_fit_preserves_row_order_and_line_numbers_across_blocks(cli):
    write_lines("in/a.txt", ["", *LINES[:90]])
    write_lines("in/_SUCCESS", ["not data"])
    Path("in/b.gz").write_bytes(gzip.compress("\n".join(LINES[90:170]).encode()))
    write_lines("more/c[1].txt", LINES[170:190])
    write_lines("d.visits", LINES[190:])
    result = cli("fit", "in", "more/c[1].txt", "*.visits", "in/a.txt", "--epca_block_bytes=300")
    assert_output_is_pca(result, ROWS)
    line_ranges = {
        "in/a.txt": range(2, 92),
        "in/b.gz": range(1, 81),
        "more/c[1].txt": range(1, 21),
        "d.visits": range(1, 11),
    }
    expected = [
        {"source": source, "line": line} for source, lines in line_ranges.items() for line in lines
    ]
    assert result.table.select(["source", "line"]).to_pylist() == expected


def test_fit_reports_variance_that_entropy_filter_discards(cli):
    summary = cli("fit", "visits.txt", "--max_columns=10").summary
    names = sorted({name for row in ROWS for name in row})
    variances = to_dense_matrix(ROWS, names).var(axis=0)
    assert (summary["columns_seen"], summary["columns_kept"]) == (len(names), 10)
    discarded_fraction = np.sort(variances)[:-10].sum() / variances.sum()
    assert summary["variance_filtered_share"] == pytest.approx(discarded_fraction)


@pytest.mark.slow
def test_explicit_variance_overrides_default_component_limit(cli):
    write_visits("f", generate_visits(2, 600, 2000, 10))
    result = cli("fit", "f", "--no-scores")
    assert result.summary["components"] == 256
    assert "the default limit; --variance or --components overrides it" in result.stdout
    assert not Path("out/scores").exists()
    assert cli("fit", "f", "--variance", 0.95).summary["components"] > 256


def test_fit_limits_components_to_rank(cli):
    result = cli("fit", write_lines("f", ["a b", "c", "a b", "d e f"]), "--components", 9)
    assert result.summary["components"] == 2
    assert "9 were requested, but this is the rank of the data" in result.stdout


@pytest.mark.slow
def test_flat_writes_one_column_per_component(cli):
    expected = cli("fit", "visits.txt", "--components", 3).scores
    cli("fit", "visits.txt", "--components", 3, "--flat")
    table = pq.read_table("out/scores")
    assert table.column_names[:4] == ["pc_1", "pc_2", "pc_3", "row_id"]
    np.testing.assert_array_equal(np.transpose(table.columns[:3]), expected)


def test_fit_writes_rejected_lines(cli):
    result = cli("fit", write_lines("f", [*LINES, INVALID_LINE]))
    assert (result.summary["rows"], result.summary["rows_rejected"]) == (200, 1)
    assert "1 rejected" in result.stdout
    assert pq.read_table("out/rejected")["line"].to_pylist() == [201]


def test_fit_fails_above_max_rejected(cli):
    write_lines("f", LINES + [INVALID_LINE] * 3)
    assert re.search(r"(?s)3 of 203 lines.*--max-rejected.*f:201", cli.expect_error("fit", "f"))
    assert cli("fit", "f", "--max-rejected", 0.02).summary["rows_rejected"] == 3


@pytest.mark.parametrize(
    ("lines", "expected"),
    [([], "no rows"), (["", " "], "no rows"), (["a b"], "two rows"), (["a", "a"], "no column")],
)
def test_fit_rejects_insufficient_input(cli, lines, expected):
    assert expected in cli.expect_error("fit", write_lines("f", lines))
    assert not Path("out/summary.json").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "no input"),
        ("missing.txt", "missing.txt"),
        ("visits.txt *.csv", "*.csv"),
        ("nope://bucket/x", "unsupported file system"),
        ("visits.txt --componnets 3", "did you mean --components?"),
        ("visits.txt --comp 3", "not a known flag"),
        ("visits.txt --label", "--label"),
        ("visits.txt --variance 95", "0.95 is 95%"),
        ("visits.txt --variance nan", "--variance"),
        ("visits.txt --components 0", "--components"),
        ("visits.txt --variance 0.5 --components 2", "exclude each other"),
        ("visits.txt --min-entropy 0 --max-columns 2", "exclude each other"),
        ("visits.txt --min-entropy 1", "lower --min-entropy"),
        ("visits.txt --memory 4", "4GB"),
        ("visits.txt --encoding klingon", "--encoding"),
        ("visits.txt --runner NoSuchRunner", "NoSuchRunner"),
    ],
)
def test_fit_rejects_invalid_arguments(cli, arguments, expected):
    assert expected in cli.expect_error("fit", *arguments.split())


def test_fit_rejects_truncated_gzip_file(cli):
    Path("f.gz").write_bytes(gzip.compress(Path("visits.txt").read_bytes())[:-200])
    assert "f.gz cannot be decompressed" in cli.expect_error("fit", "f.gz")


@pytest.mark.slow
def test_each_remedy_of_memory_error_succeeds(cli):
    write_visits("f", generate_visits(3, 1500, 4000, 10))
    failing_flags = {"--variance": 0.95, "--memory": "430MB"}
    message = cli.expect_error("fit", "f", "--variance", 0.95, "--memory", "430MB")
    remedies = dict(re.findall(r"(--[a-z-]+) (\d\S*)", message.partition("would fit")[2]))
    assert list(remedies) == ["--components", "--max-columns", "--memory"]
    for remedy_flag, remedy_value in remedies.items():
        flags = failing_flags | {remedy_flag: remedy_value}
        if remedy_flag == "--components":
            del flags["--variance"]
        arguments = [f"{flag}={value}" for flag, value in flags.items()]
        assert cli("fit", "f", "--no-scores", *arguments).summary["rows"] == 1500


@pytest.mark.parametrize("mode", ["multi_threading", "multi_processing"])
@pytest.mark.slow
def test_fit_runs_on_workers_without_shared_memory(cli, mode):
    rows = generate_visits(4, 6000, 200)
    beam_flags = ["--runner=FnApiRunner", "--direct_num_workers=2", "--direct-running-mode", mode]
    result = cli("fit", write_visits("f", rows), "--temp_location", "temp", *beam_flags)
    assert_output_is_pca(result, rows)
    assert os.listdir("temp") == []


@pytest.mark.slow
def test_batch_script_logs_progress_only_to_a_terminal():
    command = [sys.executable, BATCH_SCRIPT, "--input=visits.txt", "--output=out"]
    piped_run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert piped_run.stderr == ""
    assert re.search("Rows +200", piped_run.stdout)

    controller_fd, terminal_fd = os.openpty()
    try:
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal_fd, check=True)
        # Fail instead of blocking if nothing was logged.
        os.set_blocking(controller_fd, False)
        progress = os.read(controller_fd, 10_000).decode()
    finally:
        os.close(controller_fd)
        os.close(terminal_fd)
    assert re.search(r"(?s)Read 200 rows.*Kept.*Found.*Publishing", progress)


def test_sample_is_deterministic_and_never_overwrites_other_content(cli):
    cli("sample", "a.txt", "--rows", 300, output=None)
    cli("sample", "b.txt", "--rows", 300, output=None)
    assert Path("a.txt").read_bytes() == Path("b.txt").read_bytes()
    assert set(cli("fit", "a.txt").table["label"].to_pylist()) == {"1", "-1"}
    message = cli.expect_error("sample", "a.txt", "--seed", 1, output=None)
    assert "exists with different content" in message
    assert Path("a.txt").read_bytes() == Path("b.txt").read_bytes()


@pytest.mark.slow
def test_select_replaces_a_selection_but_not_a_fit(cli):
    select_arguments = ["select", "visits.txt", "--method=entropy"]
    cli(*select_arguments)
    cli(*select_arguments)
    fit_summary = cli("fit", "visits.txt").summary
    assert "holds a fit" in cli.expect_error(*select_arguments)
    assert Model.load("out/model").model_id == fit_summary["model_id"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "flags", "expected_names"),
    [
        (["u1 a,b c", "u2 a", "u3 d,b c"], "--has-id --lead-delimiter space", ["a", "b c", "d"]),
        (["a -1 b -1 -2", "c -1 -2", "a -1 -2"], "--no-spmf", ["-1", "-2", "a", "b", "c"]),
        (['u,"a', 'b"', "v,c"], "--has-id --delimiter comma --multiline", ["a\nb", "c"]),
    ],
)
def test_flags_override_schema_inference(cli, lines, flags, expected_names):
    cli("fit", write_lines("f", lines), "--format=visits", "--no-label", *flags.split())
    assert sorted(Model.load("out/model").columns.names.to_pylist()) == expected_names
