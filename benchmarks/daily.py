"""Run 30 daily updates: time the last against a refit, and test day 1's classifier on day 30."""

import argparse
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from sklearn.linear_model import LogisticRegression

from beam_epca import Model
from benchmarks.inputs import generate_visits, write_chunks
from benchmarks.timing import (
    BEAM_EPCA_ARGV,
    DATA_DIRECTORY,
    Argv,
    compute_max_relative_error,
    compute_median_seconds,
    measure_process,
    run_process,
)

DAY_COUNT = 30
ROWS_PER_DAY = 500_000
# The number of rows in each chunk of `generate_visits`.
ROWS_PER_CHUNK = 250_000
REPEAT_COUNT = 3
COMPONENTS_FLAG = "--components=64"
WORK_DIRECTORY = DATA_DIRECTORY / "daily"
STATE_DIRECTORY = WORK_DIRECTORY / "state"
OUTPUT_DIRECTORY = WORK_DIRECTORY / "out"


def build_update_argv(day_path: Path) -> Argv:
    """Return the arguments that run `beam-epca update`, up to the value of --output."""
    flags = "--state", STATE_DIRECTORY, "--partition", day_path.name, COMPONENTS_FLAG
    return *BEAM_EPCA_ARGV, "update", day_path, *flags, "--output"


def read_scores_and_labels(day_path: Path) -> tuple[np.ndarray, list[str]]:
    table = pq.read_table(OUTPUT_DIRECTORY / day_path.name / "scores", columns=["scores", "label"])
    scores = np.asarray(table["scores"].combine_chunks().flatten())
    return scores.reshape(len(table), -1), table["label"].to_pylist()


def run_updates(day_paths: list[Path]) -> None:
    """Generate each day's input and add it to the state. Score only the first and last days."""
    chunks = generate_visits(
        DAY_COUNT * ROWS_PER_DAY, 2_000, mean_length=12, skew=1, has_label=True
    )
    for day_path in day_paths:
        write_chunks(day_path, islice(chunks, ROWS_PER_DAY // ROWS_PER_CHUNK))
        argv = [*build_update_argv(day_path), OUTPUT_DIRECTORY]
        if day_path not in (day_paths[0], day_paths[-1]):
            argv.append("--no-scores")
        run_process(*argv)


def report_timings(day_paths: list[Path]) -> None:
    """Print the time of the last update, and of a refit on all days with and without scores."""
    # Before the repeated updates add replaced partitions to the state.
    state_bytes = sum(
        path.stat().st_size for path in STATE_DIRECTORY.glob("partitions/*/*/*.arrow")
    )
    last_day = day_paths[-1]
    fit_argv = *BEAM_EPCA_ARGV, "fit", *day_paths, COMPONENTS_FLAG
    update_runs = []
    fit_runs = []
    no_scores_runs = []
    for _ in range(REPEAT_COUNT):
        update_runs.append(measure_process(*build_update_argv(last_day), partition=last_day.name))
        fit_runs.append(measure_process(*fit_argv, "--output"))
        no_scores_runs.append(measure_process(*fit_argv, "--no-scores", "--output"))

    update_seconds = compute_median_seconds(update_runs)
    runs_by_job = {
        "30th `update`": update_runs,
        "`fit` on all days": fit_runs,
        "`fit --no-scores` on all days": no_scores_runs,
    }
    for job, runs in runs_by_job.items():
        seconds = compute_median_seconds(runs)
        print(f"| {job} | {seconds:.1f} s | {seconds / update_seconds:.1f}x |")
    error = compute_max_relative_error(update_runs[0].eigenvalues, fit_runs[0].eigenvalues)
    print(f"eigenvalue gap {error:.0e}; state {state_bytes / DAY_COUNT / 2**20:.0f} MB per day")


def report_accuracy(first_day: Path, last_day: Path) -> None:
    """Train a classifier on half of the first day's scores, and print its test accuracies."""
    first_scores, first_labels = read_scores_and_labels(first_day)
    last_scores, last_labels = read_scores_and_labels(last_day)
    train_count = ROWS_PER_DAY // 2
    classifier = LogisticRegression().fit(first_scores[:train_count], first_labels[:train_count])
    alignment = Model.load(OUTPUT_DIRECTORY / last_day.name / "model").alignment
    test_sets = {
        "day 1's held-out half": (first_scores[train_count:], first_labels[train_count:]),
        "day 30": (last_scores, last_labels),
        "day 30 without alignment": (alignment.invert(last_scores), last_labels),
    }
    for name, (scores, labels) in test_sets.items():
        print(f"accuracy on {name}: {classifier.score(scores, labels):.1%}")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    shutil.rmtree(WORK_DIRECTORY, ignore_errors=True)
    input_directory = WORK_DIRECTORY / "days"
    input_directory.mkdir(parents=True)
    day_paths = [input_directory / f"day{day:02}" for day in range(1, DAY_COUNT + 1)]
    run_updates(day_paths)
    report_timings(day_paths)
    report_accuracy(day_paths[0], day_paths[-1])
    shutil.rmtree(WORK_DIRECTORY)


if __name__ == "__main__":
    main()
