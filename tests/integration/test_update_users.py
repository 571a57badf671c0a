"""`update` on event logs, against `fit` and a dense PCA of the users of the retained partitions."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from beam_epca import Model
from beam_epca.transforms import group_events
from tests.support.events import (
    COMPONENT_COUNT,
    EVENT_FLAGS,
    assert_fits_users,
    generate_events,
    prepare_update,
    to_user_frame,
)
from tests.support.faults import read_files
from tests.support.marks import mark_slow
from tests.support.reference import (
    assert_fits_table,
    generate_visits,
    read_scores,
    write_visits,
)
from tests.support.weighting import WEIGHTINGS

pytestmark = pytest.mark.usefixtures("single_worker")

VALUE_FLAGS = {"presence": [], "counts": ["--counts"], "weights": ["--weight-column=weight"]}
# With these, the stored and the merged bucket counts vary, and large buckets are split again.
BUCKET_EVENTS = (1_000_000, 400, 60)
# These seeds cover each weighting twice, with different types of value.
SEEDS = mark_slow(range(10), except_for=[0])


def read_scores_by_user(directory):
    table, scores = read_scores(f"{directory}/scores")
    table = table.drop(["scores", "model_id"])
    return table.sort_by("row_id"), scores[np.argsort(table["row_id"].to_pylist())]


def split_events(random, events, partition_count):
    """Return nonempty random subsets of `events`, of very different sizes."""
    fractions = random.dirichlet(np.full(partition_count, 0.7))
    sizes = 30 + (fractions * (len(events) - 30 * partition_count)).astype(int)
    stops = np.cumsum(sizes)
    return [events[stop - size : stop] for size, stop in zip(sizes, stops, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_update_equals_fit_for_any_split_order_and_window(cli, seed):
    random = np.random.default_rng(seed)
    weighting = ["none", *WEIGHTINGS][seed % 5]
    values = list(VALUE_FLAGS)[seed % 3]
    flags = [f"--weighting={weighting}", *VALUE_FLAGS[values]]
    events = generate_events(seed, 400)
    events["label"] = random.choice(["a", "b", ""], len(events))
    flags.append("--label-column=label")
    partitions = split_events(random, events, random.integers(2, 5))
    # Partition 9 precedes partition 10. One partition is first stored with other events.
    runs = list(enumerate(partitions, 8))
    runs = [runs[index] for index in random.permutation(len(runs))]
    runs.insert(0, (runs[-1][0], generate_events(seed + 100).assign(label="c")))

    stored = {}
    for number, partition in runs:
        keep_last = random.integers(1, len(partitions) + 2)
        name = f"day{number}"
        run_flags = (
            f"--keep-last={keep_last}",
            f"--epca_bucket_events={random.choice(BUCKET_EVENTS)}",
        )
        cli(*prepare_update(name, partition, *flags, *run_flags))
        os.remove(f"{name}.csv")
        stored[number] = partition
        window = [stored[number] for number in sorted(stored)[-keep_last:]]
        assert_fits_users(f"out/{name}", to_user_frame(window, values), weighting)

    pd.concat(window).to_csv("window.csv", index=False)
    # `fit` reaches the same coordinates by aligning to the model of `update`.
    cli("fit", "window.csv", *EVENT_FLAGS, *flags, f"--align-to=out/{name}/model", output="fit")
    actual_table, actual_scores = read_scores_by_user(f"out/{name}")
    expected_table, expected_scores = read_scores_by_user("fit")
    assert actual_table == expected_table
    np.testing.assert_allclose(actual_scores, expected_scores, atol=1e-4)


@pytest.mark.slow
def test_stored_buckets_are_merged_in_bounded_batches_without_rehashing(cli, monkeypatch):
    tables = [generate_events(seed, 600, user_count=500) for seed in range(2)]
    cli(*prepare_update("a", tables[0], "--epca_bucket_events=100", "--no-scores"))
    batch_sizes = []
    split_sizes = []
    concatenate_rows = group_events.concatenate_rows
    split_by_id = group_events.split_by_id

    def record_and_concatenate(batches):
        batch_sizes.append(sum(rows.matrix.nnz for rows in batches))
        return concatenate_rows(batches)

    def record_and_split(rows, *arguments):
        split_sizes.append(rows.matrix.nnz)
        return split_by_id(rows, *arguments)

    monkeypatch.setattr(group_events, "concatenate_rows", record_and_concatenate)
    monkeypatch.setattr(group_events, "split_by_id", record_and_split)
    cli(*prepare_update("b", tables[1], "--epca_bucket_events=100"))
    assert_fits_users("out/b", to_user_frame(tables))
    assert max(batch_sizes) <= 200
    # Only the events of the input are hashed for the shuffle.
    assert sum(split_sizes) == len(tables[1])


@pytest.mark.slow
def test_weights_that_cancel_leave_the_user_with_an_empty_row(cli):
    tables = [generate_events(seed) for seed in range(2)]
    tables[0].loc[:2] = [["refund", "s1", 2], ["same day", "s2", 1], ["same day", "s2", -1]]
    tables[1].loc[0] = ["refund", "s1", -2]
    for name, events in zip("ab", tables, strict=True):
        cli(*prepare_update(name, events, "--weight-column=weight"))
    assert_fits_users("out/b", to_user_frame(tables, "weights"))


@pytest.mark.slow
def test_no_merge_users_fits_each_partitions_users_separately(cli):
    tables = [generate_events(seed, user_prefix="person") for seed in range(2)]
    cli(*prepare_update("a", tables[0], "--no-merge-users"))
    run = cli(*prepare_update("b", tables[1]))
    assert "not merged by user" in run.stdout
    rows = pd.concat([to_user_frame([events]) for events in tables]).fillna(0)
    model = Model.load("out/b/model")
    assert_fits_table(model, rows.to_numpy(), list(rows.columns), None, COMPONENT_COUNT)
    assert set(read_scores("out/b/scores")[0]["row_id"].to_pylist()) == set(tables[1]["user"])

    state_files = read_files("state")
    assert not any(b"person" in data for data in state_files.values())
    message = cli.expect_error(*prepare_update("c", tables[1], "--merge-users"))
    assert "the state has no user ids" in message
    assert read_files("state") == state_files


def test_merging_state_rejects_other_modes_and_formats(cli):
    write_visits("visits", generate_visits(0))
    visits_argv = "update", "visits", "--format=visits", "--state=state", "--partition=b"
    for flag in ("--merge-users", "--no-merge-users"):
        assert f"{flag} applies only to event logs" in cli.expect_error(*visits_argv, flag)
    cli(*prepare_update("a", generate_events(0), "--no-scores"))
    state_files = read_files("state")
    assert "the state merges event logs" in cli.expect_error(*visits_argv)
    message = cli.expect_error(*prepare_update("b", generate_events(1), "--no-merge-users"))
    assert "the state merges users" in message
    assert read_files("state") == state_files


@pytest.mark.slow
def test_partitions_with_and_without_user_ids_are_never_combined(cli):
    cli(*prepare_update("a", generate_events(0), "--no-merge-users"))
    Path("state").rename("other")
    for name in "bc":
        cli(*prepare_update(name, generate_events(1)))
    shutil.copytree("other/partitions/a", "state/partitions/a")
    assert "stored with --no-merge-users" in cli.expect_error(
        *prepare_update("d", generate_events(2))
    )


@pytest.mark.slow
def test_users_match_across_file_formats_and_id_types(cli):
    tables = [generate_events(seed, user_prefix="") for seed in range(2)]
    cli(*prepare_update("a", tables[0]))
    tables[1].astype({"user": float}).astype({"user": "int64"}).to_parquet("b.parquet")
    cli("update", "b.parquet", "--state=state", "--partition=b")
    assert_fits_users("out/b", to_user_frame(tables))
