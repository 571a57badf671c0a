"""A command's output directory after reruns and failures: complete, or without a manifest."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import apache_beam as beam
import numpy as np
import pyarrow.parquet as pq
import pytest

from beam_epca import Project, ReadVisits, WriteScores, load_scores, local_options
from beam_epca.io.local_filesystem import LOCAL_FILE_SYSTEM, LocalFileSystem
from tests.support.faults import read_files
from tests.support.reference import generate_visits, write_lines, write_visits

ROWS = generate_visits(0)


def raise_disk_full(*_arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.slow
def test_rerun_deletes_stale_files_and_keeps_user_files(cli):
    write_lines("first", [*map(" ".join, generate_visits(1, 9000)), "\0"])
    assert len(cli("fit", "first").summary["files"]) > 5
    user_files = ["notes.txt", "scores/user.parquet", "scores/epca-1.parquet", "model/README"]
    for name in user_files:
        write_lines(f"out/{name}", ["user content"])
    summary = cli("fit", write_visits("second", ROWS)).summary
    assert set(read_files("out")) == {"summary.json", *summary["files"], *user_files}
    assert not Path("out/rejected").exists()


@pytest.mark.parametrize("name", ["summary.json", "model/model.json", "model/columns.parquet"])
def test_fit_refuses_to_overwrite_user_file(cli, name):
    write_lines(f"out/{name}", ["{}"])
    assert "was not written by" in cli.expect_error("fit", write_visits("visits.txt", ROWS))
    assert read_files("out") == {name: b"{}\n"}


def test_fit_rejects_regular_file_as_output_directory(cli):
    path = write_visits("visits.txt", ROWS)
    assert "not a writable directory" in cli.expect_error("fit", path, output=path)


def test_failed_run_keeps_previous_output(cli, monkeypatch):
    cli("fit", write_visits("visits.txt", ROWS))
    expected = read_files("out")
    cli.expect_error("fit", "visits.txt", "--min-entropy", 1)
    assert read_files("out") == expected

    monkeypatch.setattr("beam_epca.beam_io.staging.create_parquet_writer", raise_disk_full)
    assert "No space left" in cli.expect_error("fit", "visits.txt", status=1)
    assert read_files("out") == expected


def test_output_inside_input_directory_is_not_read(cli):
    write_visits("data/visits.txt", ROWS)
    for _ in range(2):
        assert cli("fit", "data", output="data/out").summary["rows"] == 200


def test_thread_of_failed_run_cannot_create_files(cli, monkeypatch):
    attempted_paths = []

    def record_and_fail(_file_system, path):
        attempted_paths.append(path)
        raise_disk_full()

    with monkeypatch.context() as patch:
        patch.setattr(LocalFileSystem, "create_file", record_and_fail)
        cli.expect_error("fit", write_visits("visits.txt", ROWS), status=1)
    with pytest.raises(OSError, match="has ended"):
        LOCAL_FILE_SYSTEM.create_file(attempted_paths[0])
    assert read_files("out") == {}


@pytest.mark.slow
def test_sigterm_deletes_temporary_files():
    path = write_visits("visits.txt", generate_visits(1, 6000, 3000, 20))
    argv = [sys.executable, "-m", "beam_epca", "fit", path, "--output", "out", "--verbose"]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Finding components" in line)
        process.terminate()
        assert "interrupted" in process.stderr.read()
    assert process.returncode == 130
    assert read_files("out") == {}


@pytest.mark.usefixtures("single_worker")
def test_commit_syncs_every_file_before_the_summary_appears(cli, monkeypatch):
    synced_inodes = set()
    sync_file = os.fsync

    def record_sync(descriptor):
        if not Path("out/summary.json").exists():
            synced_inodes.add(os.fstat(descriptor).st_ino)
        sync_file(descriptor)

    monkeypatch.setattr(os, "fsync", record_sync)
    summary = cli("fit", write_visits("visits.txt", generate_visits(0))).summary
    for name in (*summary["files"], "summary.json", "scores", "model"):
        assert Path("out", name).stat().st_ino in synced_inodes, name


@pytest.mark.slow
@pytest.mark.usefixtures("single_worker")
def test_rerun_does_not_expand_output_path_as_glob(cli):
    write_visits("visits.txt", generate_visits(0))
    other_summary = cli("fit", "visits.txt", output="run1").summary
    for _ in range(2):
        summary = cli("fit", "visits.txt", output="run[1]").summary
    assert all(Path("run1", name).exists() for name in ["summary.json", *other_summary["files"]])
    assert set(load_scores("run[1]").matrix.shape) == {200, summary["components"]}
    assert len(os.listdir("run[1]/scores")) == 1


@pytest.mark.usefixtures("single_worker")
def test_second_pipeline_run_replaces_scores(cli):
    cli("fit", write_visits("visits.txt", generate_visits(0)))
    pipeline = beam.Pipeline(options=local_options(direct_num_workers=1))
    _ = pipeline | ReadVisits("visits.txt") | Project("out/model") | WriteScores("scores")
    for row_count in (50, 70):
        write_visits("visits.txt", generate_visits(1, row_count))
        pipeline.run().wait_until_finish()
        assert len(load_scores("scores").matrix) == pq.read_table("scores").num_rows == row_count


@pytest.mark.usefixtures("single_worker")
def test_selected_column_names_are_unique_ignoring_case(cli):
    # The entropies tie, so the columns are in bytewise name order.
    data = np.arange(40).reshape(8, 5) + 0.5
    lines = ["A,Line,a,a_,line_", *(",".join(map(str, row)) for row in data)]
    cli("select", write_lines("table.csv", lines), "--method=entropy")
    table = pq.read_table("out/rows")
    assert table.column_names[:5] == ["A", "Line__", "a__", "a_", "line_"]
    np.testing.assert_array_equal(np.column_stack(table.columns[:5]), data)
