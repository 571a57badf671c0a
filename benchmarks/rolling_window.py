"""Time the 30th `update` of an event log against `fit` and pandas + SciPy, and size its state."""

import argparse
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.inputs import generate_daily_events
from benchmarks.timing import (
    BEAM_EPCA_ARGV,
    DATA_DIRECTORY,
    Argv,
    Measurement,
    compute_max_relative_error,
    compute_median_gigabytes,
    compute_median_seconds,
    measure_process,
    run_process,
    set_up_benchmark,
)

WINDOW_DAYS = 30
# The number of further updates after which the state is measured.
LATER_DAY_COUNT = 3
COMPONENT_COUNT = 64
FIT_FLAGS = ("--user-column=user", "--item-column=item", f"--components={COMPONENT_COUNT}")
WINDOW_FLAGS = (f"--keep-last={WINDOW_DAYS}", "--prune")
# The arguments of `generate_daily_events`: events per day, users, items, skew and seed.
CASES = {
    "large": (2_000_000, 1_000_000, 100_000, 1, 1),
    "small": (100_000, 40_000, 20_000, 0.8, 2),
}
PEER_SCRIPT = Path(__file__).with_name("peer.py")
WORK_DIRECTORY = DATA_DIRECTORY / "rolling-window"
INPUT_DIRECTORY = WORK_DIRECTORY / "days"
STATE_DIRECTORY = WORK_DIRECTORY / "state"
BACKUP_DIRECTORY = WORK_DIRECTORY / "backup"
OUTPUT_DIRECTORY = WORK_DIRECTORY / "out"


def write_day(day: int, logs: Iterator[bytes]) -> Argv:
    """Write the next log, and return the arguments of its `update`, up to the value of --output."""
    path = INPUT_DIRECTORY / f"day{day}.csv"
    path.write_bytes(next(logs))
    flags = "--state", STATE_DIRECTORY, "--partition", path.stem, *FIT_FLAGS
    return *BEAM_EPCA_ARGV, "update", path, *flags, "--output"


def compute_megabytes(directory: Path) -> float:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) / 2**20


def store_previous_days(logs: Iterator[bytes]) -> None:
    """Store all but the last day. Only the last of these runs needs to fit the whole window."""
    for day in range(1, WINDOW_DAYS):
        keep_last = WINDOW_DAYS if day == WINDOW_DAYS - 1 else 1
        run_process(
            *write_day(day, logs), OUTPUT_DIRECTORY, "--no-scores", f"--keep-last={keep_last}"
        )
    STATE_DIRECTORY.rename(BACKUP_DIRECTORY)


def measure_last_day(logs: Iterator[bytes], repeat_count: int) -> dict[str, list[Measurement]]:
    *update_argv, output_flag = write_day(WINDOW_DAYS, logs)
    argv_by_job = {
        "30th `update`": (*update_argv, *WINDOW_FLAGS, output_flag),
        "`fit` on the 30 files": (*BEAM_EPCA_ARGV, "fit", INPUT_DIRECTORY, *FIT_FLAGS, "--output"),
        "pandas + SciPy": (
            PEER_SCRIPT,
            "events-arrow",
            INPUT_DIRECTORY,
            "propack",
            COMPONENT_COUNT,
        ),
    }
    runs_by_job: dict[str, list[Measurement]] = {job: [] for job in argv_by_job}
    for _ in range(repeat_count):
        # Otherwise a repeated update would align to its own model. No run modifies a file.
        shutil.rmtree(STATE_DIRECTORY, ignore_errors=True)
        shutil.copytree(BACKUP_DIRECTORY, STATE_DIRECTORY, copy_function=os.link)
        for job, argv in argv_by_job.items():
            partition = f"day{WINDOW_DAYS}" if "update" in argv else ""
            runs_by_job[job].append(measure_process(*argv, partition=partition))
    return runs_by_job


def report_timings(runs_by_job: dict[str, list[Measurement]]) -> None:
    update_runs, *_ = runs_by_job.values()
    for job, runs in runs_by_job.items():
        seconds = compute_median_seconds(runs)
        all_seconds = ", ".join(f"{run.seconds:.1f}" for run in runs)
        error = compute_max_relative_error(runs[0].eigenvalues, update_runs[0].eigenvalues)
        print(
            f"| {job} | {seconds:.1f} s ({all_seconds}) | "
            f"{seconds / compute_median_seconds(update_runs):.1f}x | "
            f"{compute_median_gigabytes(runs):.1f} GB | {error:.0e} |",
            flush=True,
        )


def report_state_sizes(logs: Iterator[bytes]) -> None:
    print(f"input of {WINDOW_DAYS} days: {compute_megabytes(INPUT_DIRECTORY):.0f} MB")
    print(f"state on day {WINDOW_DAYS}: {compute_megabytes(STATE_DIRECTORY):.0f} MB")
    for day in range(WINDOW_DAYS + 1, WINDOW_DAYS + LATER_DAY_COUNT + 1):
        run_process(*write_day(day, logs), OUTPUT_DIRECTORY, "--no-scores", *WINDOW_FLAGS)
        print(f"state on day {day}: {compute_megabytes(STATE_DIRECTORY):.0f} MB", flush=True)


def main() -> None:
    arguments = set_up_benchmark(argparse.ArgumentParser(description=__doc__), CASES)
    for name in arguments.names:
        print(name)
        shutil.rmtree(WORK_DIRECTORY, ignore_errors=True)
        INPUT_DIRECTORY.mkdir(parents=True)
        logs = generate_daily_events(*CASES[name])
        store_previous_days(logs)
        report_timings(measure_last_day(logs, arguments.repeats))
        report_state_sizes(logs)
    shutil.rmtree(WORK_DIRECTORY)


if __name__ == "__main__":
    main()
