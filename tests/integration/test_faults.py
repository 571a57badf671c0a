"""Commands under retried bundles, killed processes and full disks."""

import errno
import json
import math
import os
import signal
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from apache_beam.runners.direct import transform_evaluator

from beam_epca import Model
from beam_epca.io.local_filesystem import LocalFileSystem
from beam_epca.jobs.update_state import UpdateState
from tests.support.events import assert_fits_users, generate_events, prepare_update, to_user_frame
from tests.support.faults import read_files, run_killed_at
from tests.support.reference import (
    assert_fits_visits,
    assert_scores,
    generate_visits,
    read_scores,
    to_dense_matrix,
    write_lines,
    write_visits,
)

pytestmark = pytest.mark.slow

NEW_ROWS = generate_visits(0, 9000, 150)
OLD_ROWS = generate_visits(1, 7000, 150)
# This runner retries a failed bundle. Small blocks give each step several bundles.
RETRY_FLAGS = ("--runner=BundleBasedDirectRunner", "--epca_block_bytes=20000")


def list_files(directory):
    return set(read_files(directory))


def read_committed_row_count():
    """Return the row count of `out` after checking that it is complete; None without a manifest."""
    if not Path("out/summary.json").exists():
        return None
    summary = json.loads(Path("out/summary.json").read_text())
    visible_files = {name for name in list_files("out") if not name.startswith(".")}
    assert visible_files == {"summary.json", *summary["files"]}
    table, _ = read_scores("out/scores")
    assert table["line"].to_pylist() == list(range(1, summary["rows"] + 1))
    assert set(table["model_id"].to_pylist()) == {summary["model_id"]}
    assert Model.load("out/model").model_id == summary["model_id"]
    return summary["rows"]


def assert_next_run_recovers(cli, *flags):
    """Fit `OLD_ROWS`, and check that no file of any previous run remains."""
    summary = cli("fit", "old.txt", "--components", 3, *flags).summary
    assert read_committed_row_count() == len(OLD_ROWS)
    assert list_files("out") == {"summary.json", *summary["files"]}
    assert list_files("temp") == set()


@pytest.fixture
def retried_steps(monkeypatch):
    """Fail each bundle once, after all of its work. Return the labels of steps with input."""
    evaluator_class = transform_evaluator._ParDoEvaluator
    finish_bundle = evaluator_class.finish_bundle
    failed_bundles = set()
    label_parts = set()

    def fail_first_attempt(self):
        result = finish_bundle(self)
        label = self._applied_ptransform.full_label
        bundle = (label, self._input_committed_bundle)
        if bundle not in failed_bundles:
            failed_bundles.add(bundle)
            # The runner also executes an empty bundle for a step that has no input.
            if self._input_committed_bundle.has_elements():
                label_parts.update(label.split("/"))
            raise RuntimeError("the worker was lost")
        return result

    monkeypatch.setattr(evaluator_class, "finish_bundle", fail_first_attempt)
    return label_parts


@pytest.mark.parametrize("strategy", ["in_memory", "precomputed"])
def test_retries_do_not_change_fit_or_scores(cli, retried_steps, strategy):
    path = write_lines("new.txt", [*map(" ".join, NEW_ROWS), "\0"])
    strategy_flag = f"--epca_covariance_strategy={strategy}"
    fit_run = cli("fit", path, "--components", 5, strategy_flag, *RETRY_FLAGS)
    project_run = cli("project", path, "--model", "out/model", *RETRY_FLAGS, output="projected")
    assert retried_steps >= {"Parse", "CountColumns", "Eigenpairs", "StageScores", "Publish"}
    model = Model.load("out/model")
    assert_fits_visits(model, NEW_ROWS, None, 5)
    for run in (fit_run, project_run):
        assert_scores(run.scores, model, to_dense_matrix(NEW_ROWS, model.names))
        assert run.summary["rows"] == len(NEW_ROWS)
        assert run.summary["rows_rejected"] == 1
        assert list_files(run.directory) == {"summary.json", *run.summary["files"]}


@pytest.mark.parametrize("strategy", ["panels", "streamed"])
def test_retries_change_no_bit_of_distributed_fit(cli, request, strategy):
    flags = "--components=5", "--max-passes=3", f"--epca_covariance_strategy={strategy}"
    argv = "fit", write_visits("new.txt", NEW_ROWS), "--no-scores", *flags
    cli(*argv, RETRY_FLAGS[1], output="expected")
    retried_steps = request.getfixturevalue("retried_steps")
    summary = cli(*argv, *RETRY_FLAGS).summary
    assert retried_steps >= {"Pass3", "Multiply", "Sum", "Advance", "FinishModel"}
    assert summary["single_worker_passes"] > 0
    model = Model.load("out/model")
    expected_model = Model.load("expected/model")
    np.testing.assert_array_equal(model.eigenvalues, expected_model.eigenvalues)
    np.testing.assert_array_equal(model.components, expected_model.components)
    assert_fits_visits(model, NEW_ROWS, None, 5)


def test_retries_count_each_event_once(cli, retried_steps):
    rows = NEW_ROWS[:2000]
    events = [f"u{index},{site}" for index, row in enumerate(rows) for site in row]
    run = cli("fit", write_lines("events.txt", events), "--format=events", "--counts", *RETRY_FLAGS)
    assert len(set(run.table["row_id"].to_pylist())) == len(rows)
    assert retried_steps >= {"SplitIntoBuckets", "MergeByUser"}
    assert_fits_visits(Model.load("out/model"), rows)


def test_retries_store_each_partition_once(cli, retried_steps):
    for name, rows in (("a", NEW_ROWS), ("b", OLD_ROWS[:50])):
        flags = ("--state=state", "--partition", name, "--components=5", *RETRY_FLAGS)
        cli("update", write_visits("visits.txt", rows), *flags)
    assert retried_steps >= {"StorePartition", "Commit"}
    assert len(list(Path("state").glob("partitions/*/*.json"))) == 2
    assert_fits_visits(Model.load("out/b/model"), NEW_ROWS + OLD_ROWS[:50], None, 5)


def test_retries_merge_each_event_once(cli, retried_steps):
    tables = [generate_events(seed, 2000, user_count=900) for seed in range(3)]
    for name, events in zip("abc", tables, strict=True):
        cli(*prepare_update(name, events, "--counts", "--keep-last=2", "--prune", *RETRY_FLAGS))
    assert retried_steps >= {"StoreUsers", "MergeByUser", "Commit", "CleanUp"}
    assert_fits_users("out/c", to_user_frame(tables[1:], "counts"))
    state = UpdateState("state")
    partitions = list(map(state.read_partition, state.list_commits()))
    expected_names = set.union(*(partition.file_names for partition in partitions))
    assert {path.name for path in Path("state").rglob("*.arrow")} == expected_names


def test_sigkill_never_leaves_incomplete_output_with_manifest(cli):
    write_visits("old.txt", OLD_ROWS)
    write_visits("new.txt", NEW_ROWS)
    temp_flag = "--temp_location=temp"
    argv = ("fit", "new.txt", "--components=3", "--output=out", temp_flag)
    assert_next_run_recovers(cli, temp_flag)
    _, operation_count = run_killed_at(0, argv)

    # The kill points are denser among the last operations, which belong to the commit.
    early_points = np.linspace(1, operation_count - 28, 7).astype(int)
    late_points = range(operation_count - 26, operation_count, 2)
    row_counts = set()
    for operation_number in (*early_points, *late_points):
        assert_next_run_recovers(cli, temp_flag)
        exit_status, _ = run_killed_at(operation_number, argv)
        assert exit_status == -signal.SIGKILL
        row_counts.add(read_committed_row_count())
    assert row_counts == {len(OLD_ROWS), None, len(NEW_ROWS)}
    assert_next_run_recovers(cli, temp_flag)


def limit_file_count(monkeypatch, max_file_count):
    """Truncate each file after the first `max_file_count`, with ENOSPC. Return the file counter."""
    create_file = LocalFileSystem.create_file
    file_indices = count()

    def create_or_fail(self, path):
        file = create_file(self, path)
        if next(file_indices) >= max_file_count:
            file.write(b"truncated")
            file.close()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return file

    monkeypatch.setattr(LocalFileSystem, "create_file", create_or_fail)
    return file_indices


def test_full_disk_at_any_file_keeps_previous_output(cli, monkeypatch):
    write_visits("old.txt", OLD_ROWS)
    write_visits("new.txt", NEW_ROWS)
    with monkeypatch.context() as patch:
        file_indices = limit_file_count(patch, math.inf)
        assert_next_run_recovers(cli)
    file_count = next(file_indices)
    assert file_count > 0

    for max_file_count in range(file_count):
        # The files of a killed run may be what fills the disk.
        write_lines("out/.beam-epca-staging/killed/file", ["stale"])
        with monkeypatch.context() as patch:
            limit_file_count(patch, max_file_count)
            message = cli.expect_error("fit", "new.txt", "--components", 3, status=1)
        assert "No space left" in message
        assert read_committed_row_count() == len(OLD_ROWS)
        assert not Path("out/.beam-epca-staging").exists()
    assert_next_run_recovers(cli)
