"""A weighted `update`, against a dense fit of the retained rows."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from beam_epca import Model
from tests.support.weighting import (
    FIT_FLAGS,
    FIT_SETTINGS,
    WEIGHTINGS,
    ReferenceModel,
    generate_frames,
    write_frame,
)

pytestmark = pytest.mark.usefixtures("single_worker")

RELEASE = Path(__file__).parents[1] / "stored" / "0.2.1"
SLOW = pytest.mark.slow


def prepare_update(name, frame, input_format, *flags):
    """Write `frame` as the input of partition `name`, and return the argv."""
    arguments = write_frame(f"in-{name}", frame, input_format)
    return "update", *arguments, "--state=state", f"--partition={name}", *FIT_FLAGS, *flags


def assert_fits_frames(partition_name, frames, weighting, settings=FIT_SETTINGS):
    rows = pd.concat(frames, ignore_index=True).fillna(0)
    reference = ReferenceModel(rows, weighting, **settings)
    reference.assert_model(Model.load(f"out/{partition_name}/model"))
    return reference


def read_state_files():
    return {path: path.read_bytes() for path in Path("state").rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "weighting, input_format",
    [
        ("degree", "counts"),
        pytest.param("tfidf", "visits", marks=SLOW),
        pytest.param("log", "table", marks=SLOW),
        pytest.param("binary", "weighted events", marks=SLOW),
    ],
)
def test_update_equals_weighted_fit_of_retained_rows(cli, weighting, input_format):
    data_kind = "visits" if input_format == "visits" else "counts"
    # Without a weighting, the first partition would be stored as cross-products.
    frames = [generate_frames(seed, data_kind, size)[0] for seed, size in enumerate((600, 40, 50))]
    flags = (f"--weighting={weighting}", "--epca_block_bytes=5000")
    if input_format.endswith("events"):
        flags += ("--no-merge-users",)
    cli(*prepare_update("a", frames[0], input_format, *flags, "--no-scores"))
    first_reference = assert_fits_frames("a", frames[:1], weighting)

    run = cli(*prepare_update("b", frames[1], input_format, *flags, "--top-n=3"))
    run.directory /= "b"
    reference = assert_fits_frames("b", frames[:2], weighting)
    order = np.argsort(np.array(run.table["row_id"].to_pylist(), int))
    expected_scores = reference.align_scores(frames[1], first_reference)
    np.testing.assert_allclose(run.scores[order], expected_scores, atol=2e-5)
    recommendations = run.table["recommendations"].take(order).to_pylist()
    reference.assert_recommendations(recommendations, frames[1], 3)

    expected_files = read_state_files()
    message = cli.expect_error(*prepare_update("c", frames[2], input_format, "--weighting=none"))
    assert f"fitted with --weighting {weighting}" in message
    assert "--rebase" in message
    assert read_state_files() == expected_files


@SLOW
@pytest.mark.parametrize("weighting", ["tfidf", "degree"])
def test_replaced_and_expired_partitions_leave_no_trace_in_the_weights(cli, weighting):
    frames = [generate_frames(seed, columns=10 + 3 * seed)[0] for seed in range(4)]
    flags = (f"--weighting={weighting}", "--no-scores", "--keep-last=2")
    for name, frame in zip("abbc", frames, strict=True):
        cli(*prepare_update(name, frame, "counts", *flags))
    assert_fits_frames("b", [frames[0], frames[2]], weighting)
    assert_fits_frames("c", frames[2:], weighting)
    cli(*prepare_update("c", frames[3], "counts", "--no-scores", "--rebase", "--reset-settings"))
    assert_fits_frames("c", [frames[0], *frames[2:]], "none")


@SLOW
def test_update_with_invalid_value_leaves_state_unchanged(cli):
    frame, _ = generate_frames(0)
    cli(*prepare_update("a", frame, "table", "--weighting=log"))
    expected_files = read_state_files()
    frame.loc[3, "s2"] = -1
    message = cli.expect_error(*prepare_update("b", frame, "table", "--weighting=log"))
    assert "negative value in column 's2'" in message
    assert read_state_files() == expected_files


@SLOW
def test_cross_products_of_counts_are_refused_until_they_are_not_retained(cli):
    old_frame, new_frame = (generate_frames(seed, rows=600)[0] for seed in range(2))
    cli(*prepare_update("a", old_frame, "counts", "--no-scores"))
    expected_files = read_state_files()
    argv = prepare_update("b", new_frame, "counts", "--rebase", "--weighting=binary", "--no-scores")
    assert "only their cross-products" in cli.expect_error(*argv)
    assert read_state_files() == expected_files
    cli(*argv, "--keep-last=1")
    assert_fits_frames("b", [new_frame], "binary")


def copy_released_state(name, weighting, new_path):
    """Copy a state of RELEASE, and return the argv that adds `new_path` with `weighting`."""
    shutil.copytree(RELEASE / "states" / name, "state")
    flags = ("--state=state", "--partition=day2", "--components=2", "--no-scores", "--rebase")
    return "update", RELEASE / "inputs" / new_path, f"--weighting={weighting}", *flags


def read_visit_frame(name):
    lines = (RELEASE / "inputs" / name).read_text().splitlines()
    return pd.DataFrame([dict.fromkeys(line.split(), 1.0) for line in lines])


@pytest.mark.parametrize(
    "state_name, input_name, weighting",
    [
        ("visits-cross-products", "long-visits.txt", "log"),
        pytest.param("visits-cross-products", "long-visits.txt", "binary", marks=SLOW),
        *(pytest.param("visits-rows", "short-visits.txt", name, marks=SLOW) for name in WEIGHTINGS),
    ],
)
def test_rebase_adds_weighting_to_released_state(cli, state_name, input_name, weighting):
    cli(*copy_released_state(state_name, weighting, "short-visits.txt"))
    frames = map(read_visit_frame, (input_name, "short-visits.txt"))
    assert_fits_frames("day2", frames, weighting, {"components": 2})


@pytest.mark.slow
@pytest.mark.parametrize(
    "state_name, input_name, weighting",
    [
        ("visits-cross-products", "short-visits.txt", "tfidf"),
        pytest.param("visits-cross-products", "short-visits.txt", "degree", marks=SLOW),
        pytest.param("table-cross-products", "long-table.csv", "binary", marks=SLOW),
    ],
)
def test_released_cross_products_are_refused_and_unchanged(cli, state_name, input_name, weighting):
    argv = copy_released_state(state_name, weighting, input_name)
    expected_files = read_state_files()
    message = cli.expect_error(*argv)
    assert "only their cross-products are stored" in message
    assert f"--weighting {weighting}" in message
    assert read_state_files() == expected_files
