"""What the state of `update` retains, beside running, failed and killed runs."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from beam_epca import Model
from beam_epca.jobs.update_cleanup import delete_unused_files, retire_obsolete_commits
from beam_epca.jobs.update_plan import UpdatePlan
from beam_epca.jobs.update_state import UpdateState
from tests.support.events import assert_fits_users, generate_events, prepare_update, to_user_frame
from tests.support.faults import read_files, run_killed_at
from tests.support.reference import write_lines

pytestmark = pytest.mark.usefixtures("single_worker")

# The users of each day are also its marker in the files of the state.
EVENTS = {
    name: generate_events(seed, user_prefix=f"user-{name}") for seed, name in enumerate("abcd")
}
PRUNE_FLAGS = ("--keep-last=2", "--prune")
OTHER_RUN_ID = "0123456789ab"
STATE = UpdateState("state")


def list_partition_names():
    return sorted(os.listdir("state/partitions"))


def list_names_with_model():
    return sorted(path.parts[2] for path in Path("state").glob("partitions/*/*/model"))


def list_names_with_users():
    data = b"".join(read_files("state").values())
    return [name for name in EVENTS if f"user-{name}".encode() in data]


def assert_fits_partitions(name, expected_names):
    assert_fits_users(f"out/{name}", to_user_frame(map(EVENTS.get, expected_names)))


def run_updates(cli, names, *flags):
    for name in names:
        run = cli(*prepare_update(name, EVENTS[name], *flags))
    return run


@pytest.fixture(scope="module")
def state_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache") / "run"


@pytest.fixture
def stored_state(cli, state_cache):
    """Create `state` and `out` with the partitions a, b and c. The runs are made once."""
    if not state_cache.exists():
        run_updates(cli, "abc", "--no-scores")
        shutil.copytree(".", state_cache)
    shutil.copytree(state_cache, ".", dirs_exist_ok=True)


@pytest.mark.slow
@pytest.mark.usefixtures("stored_state")
def test_prune_deletes_the_users_outside_the_window(cli):
    assert list_names_with_users() == ["a", "b", "c"]
    assert list_names_with_model() == ["b", "c"]
    assert "--keep-last" in cli.expect_error(*prepare_update("d", EVENTS["d"], "--prune"))
    run = run_updates(cli, "d", *PRUNE_FLAGS)
    assert_fits_partitions("d", "cd")
    assert list_partition_names() == list_names_with_users() == ["c", "d"]
    assert list_names_with_model() == ["c", "d"]
    assert "Pruned      a, b\n" in run.stdout
    assert not os.listdir("state/leases")


@pytest.mark.slow
@pytest.mark.usefixtures("stored_state")
def test_backfill_outside_the_window_is_pruned_by_the_next_run(cli):
    run_updates(cli, "da", *PRUNE_FLAGS)
    assert_fits_partitions("a", "cd")
    run_updates(cli, "d", "--prune")
    assert list_partition_names() == ["c", "d"]
    assert Model.load("out/d/model").coordinates == Model.load("out/b/model").coordinates


@pytest.mark.usefixtures("stored_state")
def test_leased_files_remain_readable_until_the_lease_is_released():
    commits = STATE.acquire_lease(OTHER_RUN_ID)
    retire_obsolete_commits(STATE, keep_last=1)
    delete_unused_files(STATE)
    assert STATE.list_commits() == commits[-1:]
    for commit in commits:
        assert STATE.is_committed(commit.partition_name, commit.run_id)
        partition = STATE.read_partition(commit)
        assert partition.file_names <= set(os.listdir(partition.directory))
    assert list_names_with_model() == ["c"]

    STATE.release_leases(OTHER_RUN_ID)
    delete_unused_files(STATE)
    assert list_partition_names() == list_names_with_users() == ["c"]


@pytest.mark.usefixtures("stored_state")
def test_lease_excludes_partitions_that_are_pruned_before_it_is_written(monkeypatch):
    write_bytes = STATE.file_system.write_bytes

    def prune_and_write(path, data):
        retire_obsolete_commits(STATE, keep_last=1)
        delete_unused_files(STATE)
        write_bytes(path, data)

    monkeypatch.setattr(type(STATE.file_system), "write_bytes", staticmethod(prune_and_write))
    assert [commit.partition_name for commit in STATE.acquire_lease(OTHER_RUN_ID)] == ["c"]


@pytest.mark.usefixtures("stored_state")
def test_files_of_a_killed_run_are_deleted_once_its_lease_expires():
    STATE.acquire_lease(OTHER_RUN_ID)
    write_lines(f"state/partitions/killed/{OTHER_RUN_ID}/orphan.arrow", [""])
    user_paths = [
        write_lines(f"state/{directory}/notes.txt", [""])
        for directory in ("partitions/a", "leases")
    ]
    expected_files = read_files("state")
    delete_unused_files(STATE)
    assert read_files("state") == expected_files

    for path in expected_files:
        os.utime(f"state/{path}", (0, 0))
    delete_unused_files(STATE)
    assert read_files("state").keys() == {
        path for path in expected_files if OTHER_RUN_ID not in path
    }
    assert list_partition_names() == ["a", "b", "c"]
    assert all(map(os.path.exists, user_paths))


@pytest.mark.slow
@pytest.mark.usefixtures("stored_state")
@pytest.mark.parametrize("flags", [[], ["--align-to=out/a/model"]])
def test_run_completes_while_other_runs_prune_its_partitions_and_its_model(cli, monkeypatch, flags):
    create_plan = UpdatePlan.create

    def create_plan_and_run_others(keywords, run_id):
        plan = create_plan(keywords, run_id)
        monkeypatch.setattr(UpdatePlan, "create", create_plan)
        for name in "ef":
            argv = prepare_update(name, EVENTS["a"], *PRUNE_FLAGS, "--output=out")
            assert run_killed_at(0, argv)[0] == 0
        return plan

    monkeypatch.setattr(UpdatePlan, "create", create_plan_and_run_others)
    run_updates(cli, "d", *flags)
    assert_fits_partitions("d", "abcd")
    assert list_partition_names() == ["d", "e", "f"]
    assert len({Model.load(f"out/{name}/model").coordinates for name in "adef"}) == 1
    assert STATE.read_partition(STATE.list_commits()[-1]).settings["keep_last"] == 2


@pytest.mark.slow
@pytest.mark.usefixtures("stored_state")
def test_sigkill_during_commit_or_pruning_is_repaired_by_a_rerun(cli):
    shutil.copytree("state", "backup")
    argv = prepare_update("d", EVENTS["d"], *PRUNE_FLAGS, "--output=out")
    _, operation_count = run_killed_at(0, argv)
    commit_counts = set()
    for operation_number in np.linspace(1, operation_count, 10).astype(int):
        shutil.rmtree("state")
        shutil.rmtree("out/d")
        shutil.copytree("backup", "state")
        assert run_killed_at(operation_number, argv)[0] == -signal.SIGKILL
        commit_counts.add(len(STATE.list_commits()))
        for path in Path("state").glob("leases/*"):
            os.utime(path, (0, 0))
        run_updates(cli, "d", *PRUNE_FLAGS)
        assert_fits_partitions("d", "cd")
        assert list_names_with_users() == list_names_with_model() == ["c", "d"]
    # The kills came before the commit, between it and the pruning, and during the pruning.
    assert commit_counts >= {3, 4, 2}


@pytest.mark.slow
@pytest.mark.usefixtures("stored_state")
def test_removing_the_latest_partitions_keeps_the_coordinates(cli):
    shutil.rmtree("state/partitions/c")
    run_updates(cli, "d")
    assert_fits_partitions("d", "abd")
    for name in "bd":
        shutil.rmtree(f"state/partitions/{name}")
    assert "--align-to" in cli.expect_error(*prepare_update("c", EVENTS["c"]))
    run_updates(cli, "c", "--align-to=out/a/model")
    assert_fits_partitions("c", "ac")
    assert len({Model.load(f"out/{name}/model").coordinates for name in "acd"}) == 1


@pytest.mark.slow
def test_output_of_a_pruned_partition_inside_the_input_is_not_read(cli):
    os.mkdir("all")
    for name in "abc":
        EVENTS[name].to_csv("all/events.csv", index=False)
        flags = ("--user-column=user", "--item-column=item", "--components=3", "--keep-last=1")
        cli(
            "update",
            "all",
            "--state=all/state",
            "--partition",
            name,
            *flags,
            "--prune",
            output="all/out",
        )
    assert_fits_users("all/out/c", to_user_frame([EVENTS["c"]]))
