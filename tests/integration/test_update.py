"""The `update` command, compared with a dense fit of all partitions' rows."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from beam_epca import Model
from beam_epca.jobs.update_state import UpdateState
from tests.support.faults import run_killed_at
from tests.support.reference import (
    assert_fits_visits,
    assert_scores,
    generate_table,
    generate_visits,
    to_dense_matrix,
    write_lines,
    write_visits,
)

pytestmark = pytest.mark.usefixtures("single_worker")

# A partition with many rows over few sites is stored as X'X, and any other as rows.
PARTITIONS = {
    "day8": generate_visits(0, 900, 30),
    "day9": generate_visits(1, 60, 90),
    "day10": [*generate_visits(2, 1200, 40), ["late", "s1"], ["late"]],
}
ALL_ROWS = [row for rows in PARTITIONS.values() for row in rows]


def prepare_update(name, *flags, rows=None):
    """Write the input of partition `name`, by default `PARTITIONS[name]`, and return the argv."""
    path = write_visits(f"in-{name}", rows or PARTITIONS[name])
    return ("update", path, "--state", "state", "--partition", name, "--format=visits", *flags)


@pytest.fixture
def run_update(cli):
    """Run `update`, and delete its input, so that later runs can use only the state."""

    def run_partition(name, *flags, rows=None):
        run = cli(*prepare_update(name, *flags, rows=rows))
        os.remove(f"in-{name}")
        run.directory /= name
        return run

    return run_partition


def list_manifests():
    return sorted(Path("state").glob("partitions/*/*.json"))


def read_state_files():
    return {path: path.read_bytes() for path in Path("state").rglob("*") if path.is_file()}


@pytest.mark.slow
def test_model_equals_fit_of_all_partitions(run_update):
    seen_rows = []
    for name, new_rows in PARTITIONS.items():
        previous_files = read_state_files()
        run = run_update(name, "--components", 6)
        seen_rows += new_rows
        model = Model.load(run.directory / "model")
        assert_fits_visits(model, seen_rows, None, 6)
        assert_scores(run.scores, model, to_dense_matrix(new_rows, model.names))
        assert run.summary["rows"] == len(seen_rows)
        assert run.summary["partition_rows"] == len(new_rows)
        # A run adds files to the state, modifies none, and deletes only old models.
        assert {path for path, _ in previous_files.items() - read_state_files().items()} == {
            path for path in previous_files if name == "day10" and path.match("day8/*/model/*")
        }
    records = [json.loads(path.read_text())["partition"] for path in list_manifests()]
    # The manifests sort as day10, day8, day9.
    assert [bool(record["folds"]) for record in records] == [True, True, False]
    assert run.summary["partitions"] == list(PARTITIONS)
    assert "late" in run.summary["drift"]["entered"]
    assert "3 in the model, day8 to day10" in run.stdout


@pytest.mark.slow
def test_column_selected_later_keeps_its_previous_counts(run_update):
    partitions = [[*generate_visits(seed, 900, 20), ["rare", "s3"]] for seed in range(3)]
    for index, rows in enumerate(partitions):
        run = run_update(f"d{index}", "--min-count", 3, "--components", 20, rows=rows)
        assert ("rare" in Model.load(run.directory / "model").names) == (index == 2)
    all_rows = [row for rows in partitions for row in rows]
    assert_fits_visits(Model.load("out/d2/model"), all_rows, None, 20)


@pytest.mark.slow
def test_rerun_backfill_and_keep_last_select_the_right_partitions(run_update):
    last_two_rows = PARTITIONS["day9"] + PARTITIONS["day10"]
    run_update("day10", "--components", 4, rows=PARTITIONS["day8"])
    run_update("day9")
    run_update("day10")
    assert_fits_visits(Model.load("out/day10/model"), last_two_rows, None, 4)
    backfill = run_update("day8", "--keep-last", 2)
    assert backfill.summary["partitions"] == ["day9", "day10"]
    assert len(backfill.table) == len(PARTITIONS["day8"])
    assert_fits_visits(Model.load("out/day8/model"), last_two_rows, None, 4)
    run_update("day9", "--no-scores", "--keep-last", 3)
    assert_fits_visits(Model.load("out/day9/model"), ALL_ROWS, None, 4)


@pytest.mark.slow
def test_tables_with_missing_values_and_large_means_match_fit(cli):
    column_offsets = np.array([0, 1e9, 0, 0, 0])
    tables = [
        generate_table(seed, row_count) + column_offsets
        for seed, row_count in enumerate((80, 2, 50))
    ]
    tables[0][::7, 1] = np.nan
    tables[0][::5, 2] = np.nan
    tables[1][0, 3] = np.nan
    tables[2][:, 1] = np.nan
    fit_flags = ("--standardize", "--components=4")
    paths = []
    for index, table in enumerate(tables):
        lines = [",".join(map(repr, row)) for row in table.tolist()]
        path = write_lines(f"table{index}", ["a,b,c,d,e", *lines])
        paths.append(path)
        cli("update", path, "--format=table", "--state=state", f"--partition={index}", *fit_flags)
    expected = cli("fit", *paths, *fit_flags, output="fit").summary["eigenvalues"]
    np.testing.assert_allclose(Model.load("out/2/model").eigenvalues, expected, rtol=1e-6)


@pytest.mark.slow
def test_settings_carry_over_and_a_change_is_printed(run_update):
    run_update("day8", "--components=3", "--max-columns=12", "--whiten", "--flat", "--keep-last=1")
    run = run_update("day9")
    assert "Changed" not in run.stdout
    assert run.summary["partitions"] == ["day9"]
    assert run.summary["columns_kept"] == 12
    scores = pq.read_table(run.directory / "scores", columns=["pc_1", "pc_2", "pc_3"]).to_pandas()
    np.testing.assert_allclose(scores.std(), 1, rtol=1e-4)

    run = run_update("day10", "--rebase", "--no-whiten", "--min-entropy=0")
    assert_fits_visits(Model.load("out/day10/model"), PARTITIONS["day10"], None, 3)
    changes = (
        "--min-entropy from unset to 0.0, --max-columns from 12 to unset, --whiten from on to off"
    )
    assert f"Changed     {changes}\n" in run.stdout


def test_state_stores_no_row_ids_or_rejected_lines(cli):
    lines = [f"person{index} {' '.join(row)}" for index, row in enumerate(PARTITIONS["day9"] * 2)]
    path = write_lines("visits", [*lines, "x\0y"])
    cli("update", path, "--has-id", "--state=state", "--partition=a")
    state_files = read_state_files()
    assert state_files
    for data in state_files.values():
        assert b"person" not in data
        assert b"x\0y" not in data


@pytest.mark.slow
def test_output_and_state_inside_input_directory_are_not_read(cli):
    write_visits("all/visits", PARTITIONS["day8"])
    for name in ("a", "b"):
        cli("update", "all", "--state=all/state", "--partition", name, output="all/out")
    assert Model.load("all/out/b/model").columns.row_count == 2 * len(PARTITIONS["day8"])


@pytest.mark.slow
def test_update_reads_symlinked_partition_of_state(run_update):
    run_update("day1", "--components=2", rows=generate_visits(0))
    os.rename("state/partitions/day1", "archived")
    os.symlink("../../archived", "state/partitions/day1")
    assert run_update("day2", "--components=2", rows=generate_visits(1)).summary["rows"] == 400


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--components", 5], "--rebase"),
        (["--variance", 0.5], "--rebase"),
        (["--standardize"], "without --standardize"),
        (["--counts", "--rebase"], "another --state"),
        (["--partition", "../up"], "--partition ../up is not a valid directory name"),
        (["--keep-last", 0], "--keep-last"),
        (["--min-entropy", 1], "no column is left"),
    ],
)
@pytest.mark.slow
def test_rejected_run_leaves_state_unchanged(cli, run_update, flags, message):
    run_update("day8", "--components", 4)
    expected = read_state_files()
    assert message in cli.expect_error(*prepare_update("day9", *flags))
    assert read_state_files() == expected


@pytest.mark.slow
def test_component_count_is_fixed_until_rebase(run_update):
    first_summary = run_update("day8", "--variance", 0.8).summary
    for flags in ([], ["--variance", 0.8]):
        summary = run_update("day9", *flags, rows=generate_visits(5, 3000, 90)).summary
        assert summary["components"] == first_summary["components"]
        assert summary["coordinates"] == first_summary["model_id"]
    summary = run_update("day10", "--variance", 0.8, "--rebase").summary
    assert summary["components"] > first_summary["components"]
    assert summary["coordinates"] == summary["model_id"]
    assert summary["drift"]["columns_entered"] == 1


@pytest.mark.slow
def test_update_rejects_corrupt_or_missing_state_file(cli, run_update):
    run_update("day8")
    run_update("day9")
    argv = prepare_update("day10")
    state_files = read_state_files()
    assert state_files
    for path, data in state_files.items():
        # Only the latest model is read.
        if "day8" in path.parts and "model" in path.parts:
            continue
        path.write_bytes(data[: len(data) // 2])
        assert str(path.parent) in cli.expect_error(*argv)
        path.write_bytes(data)

    next(Path("state").glob("partitions/day8/*/*.arrow")).unlink()
    assert "is missing" in cli.expect_error(*argv)

    run_update("day8")
    manifest_path = list_manifests()[-1]
    manifest_text = manifest_path.read_text()
    manifest_path.write_text(manifest_text.replace('"rows": 60', '"rows": 61'))
    assert "is corrupt" in cli.expect_error(*argv)
    manifest_path.write_text(manifest_text.replace('"format_version": 2', '"format_version": 3'))
    assert "upgrade beam-epca" in cli.expect_error(*argv)


@pytest.mark.parametrize("stored_names", [[], ["day10"]])
@pytest.mark.slow
def test_concurrent_runs_both_commit_in_the_same_coordinates(run_update, monkeypatch, stored_names):
    for name in stored_names:
        run_update(name, "--components", 4)
    is_committed = UpdateState.is_committed

    # This is the first call of the commit step, so the other run commits after this one's fit.
    def run_concurrent_update_first(state, *arguments):
        argv = prepare_update("day9", "--components=4", "--output=out")
        subprocess.run([sys.executable, "-m", "beam_epca", *argv], check=True, capture_output=True)
        return is_committed(state, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(UpdateState, "is_committed", run_concurrent_update_first)
        run_update("day8", "--components", 4)
    run_update("day10")
    assert_fits_visits(Model.load("out/day10/model"), ALL_ROWS, None, 4)
    assert len({Model.load(f"out/{name}/model").coordinates for name in PARTITIONS}) == 1


@pytest.mark.slow
def test_sigkill_keeps_either_the_old_or_the_new_partition(run_update):
    old_rows = PARTITIONS["day8"]
    run_update("day8", "--components", 3)
    run_update("day9", rows=old_rows)
    shutil.copytree("state", "backup")
    argv = prepare_update("day9", "--output=out")
    _, operation_count = run_killed_at(0, argv)

    outcomes = set()
    for operation_number in np.linspace(operation_count // 8, operation_count, 8).astype(int):
        shutil.rmtree("state")
        shutil.copytree("backup", "state")
        exit_status, _ = run_killed_at(operation_number, argv)
        assert exit_status in (-signal.SIGKILL, 0)
        is_replaced = UpdateState("state").list_commits()[-1].sequence_number == 3
        run_update("day10")
        day9_rows = PARTITIONS["day9"] if is_replaced else old_rows
        expected_rows = PARTITIONS["day8"] + day9_rows + PARTITIONS["day10"]
        assert_fits_visits(Model.load("out/day10/model"), expected_rows, None, 3)
        outcomes.add(is_replaced)
    assert outcomes == {False, True}
