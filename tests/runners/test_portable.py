"""The batch commands on real Flink and Prism runners, compared with the in-process runner.

To test large inputs too, set BEAM_EPCA_LARGE to a list of visit files, separated as in PATH.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from beam_epca import Model
from tests.support.events import assert_fits_users, generate_events, prepare_update, to_user_frame
from tests.support.manual import list_commands
from tests.support.reference import assert_fits_visits, generate_visits, write_visits
from tests.support.runners import assert_same_scores, flatten_scores, read_table

INITIAL_DIRECTORY = Path.cwd()
LARGE_FILES = [
    INITIAL_DIRECTORY / name
    for name in os.environ.get("BEAM_EPCA_LARGE", "").split(os.pathsep)
    if name
]
# With a budget of 1.5GB, the rows of a larger file do not fit beside the solver's vectors.
MAX_IN_MEMORY_FILE_BYTES = 30 * 2**20
# For the commands that test_cluster.py runs on Flink.
ONLY_ON_PRISM = pytest.mark.parametrize(
    "runner_flags", [pytest.param("prism", marks=pytest.mark.prism)], indirect=True
)


@pytest.fixture
def run_on_runner(runner_flags):
    """A function that runs `beam-epca` on the runner in a subprocess, and returns its stderr."""

    def run_command(*argv, expected_status=0):
        command = [sys.executable, "-m", "beam_epca", *map(str, argv), *runner_flags]
        result = subprocess.run(command, capture_output=True, text=True, timeout=1800)
        assert result.returncode == expected_status, result.stderr[-3000:]
        return result.stderr

    return run_command


def assert_runner_matches_local(run_on_runner, cli, path, fit_flags, memory, expected_solver):
    """Run `fit` (to the directory fit) and `project` on the runner, and compare both to local."""
    local_summary = cli("fit", path, *fit_flags, output="local").summary
    run_on_runner("fit", path, *fit_flags, "--memory", memory, "--output", "fit")
    summary = json.loads(Path("fit/summary.json").read_text())
    assert summary["solver"] == expected_solver
    np.testing.assert_allclose(summary["eigenvalues"], local_summary["eigenvalues"], rtol=1e-6)
    assert_same_scores("fit", "local", 1e-3)
    run_on_runner("project", path, "--model", "local/model", "--output", "projected")
    assert_same_scores("projected", "local", 1e-6)
    assert sorted(os.listdir("fit")) == ["model", "scores", "summary.json"]


@ONLY_ON_PRISM
def test_fit_and_project_match_local_runner(run_on_runner, cli):
    rows = generate_visits(0, 9000, 300)
    path = write_visits("visits.txt", rows)
    assert_runner_matches_local(run_on_runner, cli, path, ["--variance", 0.9], "2GB", "covariance")
    assert_fits_visits(Model.load("fit/model"), rows, 0.9)


def test_weighted_fit_and_recommendations_match_local_runner(run_on_runner, cli):
    path = write_visits("visits.txt", generate_visits(0, 9000, 300))
    argv = ["fit", path, "--weighting=degree", "--components=5", "--top-n=3"]
    local_eigenvalues = cli(*argv, output="local").summary["eigenvalues"]
    run_on_runner(*argv, "--output=out")
    model = Model.load("out/model")
    np.testing.assert_allclose(model.eigenvalues, local_eigenvalues, rtol=1e-6)
    table = read_table("out/scores")
    rows = [line.split() for line in Path(path).read_text().splitlines()]
    np.testing.assert_allclose(flatten_scores(table), model.transform(rows).ravel(), atol=1e-5)
    assert table["recommendations"].to_pylist() == model.recommend(rows, top_n=3)


def test_update_merges_users_and_prunes(run_on_runner, cli):
    tables = [generate_events(seed, 5000, user_count=2000) for seed in range(3)]
    flags = ["--keep-last=2", "--prune", "--epca_bucket_events=2000"]
    for name, events in zip("ab", tables, strict=False):
        cli(*prepare_update(name, events, *flags))
    run_on_runner(*prepare_update("c", tables[2], *flags, "--output=out"))
    assert_fits_users("out/c", to_user_frame(tables[1:]))
    assert sorted(path.name for path in Path("state").glob("*/*")) == ["b", "c"]


@ONLY_ON_PRISM
def test_update_fits_all_partitions(run_on_runner):
    partitions = [generate_visits(0, 9000, 300), generate_visits(1, 100, 400)]
    for index, rows in enumerate(partitions):
        flags = ["--state=state", f"--partition={index}", "--components=5", "--output=out"]
        run_on_runner("update", write_visits("visits.txt", rows), *flags)
    assert_fits_visits(Model.load("out/1/model"), partitions[0] + partitions[1], None, 5)


@pytest.mark.parametrize("method", ["block", "lda", "kernel"])
def test_fit_method_matches_local_runner(run_on_runner, cli, method):
    rows = generate_visits(0, 9000, 300)
    path = write_visits("visits.txt", [[str(index % 3), *row] for index, row in enumerate(rows)])
    argv = ["fit", path, "--has-label", "--components=2", f"--method={method}"]
    cli(*argv, output="local")
    run_on_runner(*argv, "--output=out")
    assert_same_scores("out", "local", 1e-3)


def test_select_matches_local_runner(run_on_runner, cli):
    argv = ["select", write_visits("visits.txt", generate_visits(0, 9000, 300)), "--method=window"]
    cli(*argv, output="local")
    run_on_runner(*argv, "--output=out")
    actual = read_table("out/rows").drop(["model_id"])
    expected = read_table("local/rows").drop(["model_id"])
    assert actual == expected


def test_input_error_on_worker_is_reported_and_leaves_no_output(run_on_runner):
    path = write_visits("visits.txt", generate_visits(0, 9000, 300))
    stderr = run_on_runner("fit", path, "--min-entropy", 1, "--output", "out", expected_status=2)
    assert "beam-epca: no column is left" in stderr
    assert list(Path("out").rglob("*")) == []


@pytest.mark.parametrize("path", LARGE_FILES, ids=[path.name for path in LARGE_FILES])
def test_large_fit_matches_local_runner(run_on_runner, cli, path):
    is_streamed = path.stat().st_size > MAX_IN_MEMORY_FILE_BYTES
    solver = "distributed" if is_streamed else "iterative"
    assert_runner_matches_local(run_on_runner, cli, path, ["--components", 64], "1.5GB", solver)


def test_documented_command_for_runner_fits_model(run_on_runner, runner_flags):
    runner_name = runner_flags[0].removeprefix("--runner=")
    (argv,) = [argv for _, argv in list_commands() if {runner_name, "visits.txt"} <= set(argv)]
    rows = generate_visits(0)
    write_visits("visits.txt", rows)
    run_on_runner(*argv[1:])
    assert_fits_visits(Model.load("out/model"), rows)


def test_script_deletes_its_temporary_files(runner_flags):
    write_visits("visits.txt", generate_visits(0, 9000, 300))
    script = """
import glob
import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from beam_epca import FitEPCA, ReadVisits, SaveModel
with beam.Pipeline(options=PipelineOptions()) as pipeline:
    pipeline | ReadVisits("visits.txt") | FitEPCA(components=2) | SaveModel("model")
print(len(glob.glob("temp/beam-epca-*/*")))
"""
    command = [sys.executable, "-c", script, *runner_flags, "--temp_location=temp"]
    stdout = subprocess.check_output(command, timeout=600)
    temp_file_count_before_exit = int(stdout.split()[-1])
    assert temp_file_count_before_exit > 0
    assert list(Path("temp").glob("beam-epca-*")) == []
    assert Model.load("model").dimensions == 2
