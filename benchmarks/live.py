"""Add one file per second to a watched directory; check exactly-once output, and measure latency.

Unrecognized flags, such as --prism_location, are passed to `beam-epca stream`.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow.parquet as pq

from benchmarks.inputs import generate_visits, write_chunks
from benchmarks.timing import (
    BEAM_EPCA_ARGV,
    DATA_DIRECTORY,
    build_command,
    get_environment,
    read_anonymous_bytes,
    run_process,
)

WORK_DIRECTORY = DATA_DIRECTORY / "live"
WATCHED_DIRECTORY = WORK_DIRECTORY / "in"
# Every input file is a hard link to this one.
ROWS_PATH = WORK_DIRECTORY / "rows"
LOG_PATH = WORK_DIRECTORY / "log"


class OutputMonitor:
    """Counts how often each input line occurs in the published windows.

    Attributes:
        line_counts: For each input file, the occurrences of each line number. Index 0 is unused.
        latencies: For each window, the seconds from its end to its summary.json.
        row_count: The number of rows in all windows so far.
    """

    def __init__(self, rows_per_file: int) -> None:
        self.line_counts = defaultdict(lambda: np.zeros(rows_per_file + 1, np.uint8))
        self.latencies = []
        self.row_count = 0

    def poll_windows(self) -> None:
        """Count the rows of each new window, and delete its scores to free disk space."""
        for scores_directory in sorted(WORK_DIRECTORY.glob("out/2*/scores")):
            summary_path = scores_directory.with_name("summary.json")
            if not summary_path.exists():
                continue
            _, window_end = json.loads(summary_path.read_text())["window"]
            self.latencies.append(summary_path.stat().st_ctime - window_end)
            for shard_path in scores_directory.iterdir():
                self._count_lines(shard_path)
            shutil.rmtree(scores_directory)

    def is_exactly_once(self, file_count: int) -> bool:
        if len(self.line_counts) != file_count:
            return False
        return all(np.all(counts[1:] == 1) for counts in self.line_counts.values())

    def _count_lines(self, shard_path: Path) -> None:
        table = pq.read_table(shard_path, columns=["source", "line"], read_dictionary=["source"])
        (source,) = table["source"].unique().to_pylist()
        np.add.at(self.line_counts[source], table["line"].to_numpy(), np.uint8(1))
        self.row_count += len(table)


def measure_session_megabytes(session_id: int) -> float:
    """Return the anonymous memory of all processes in a session: the stream and its runner."""
    total_bytes = 0
    for process_directory in Path("/proc").glob("[0-9]*"):
        pid = int(process_directory.name)
        # The process may have exited since the listing.
        with suppress(OSError):
            if os.getsid(pid) == session_id:
                total_bytes += read_anonymous_bytes(pid)
    return total_bytes / 2**20


def start_stream(extra_flags: list[str]) -> subprocess.Popen:
    """Fit a model, and start `beam-epca stream` with it in a new session."""
    fit_flags = "--components=64", "--no-scores", "--output=fit"
    run_process(*BEAM_EPCA_ARGV, "fit", ROWS_PATH.name, *fit_flags, cwd=WORK_DIRECTORY)
    stream_flags = "--model=fit/model", "--window=10s", "--output=out", *extra_flags
    command = build_command(*BEAM_EPCA_ARGV, "stream", WATCHED_DIRECTORY.name, *stream_flags)
    with LOG_PATH.open("w") as log_file:
        return subprocess.Popen(
            command,
            cwd=WORK_DIRECTORY,
            env=get_environment(),
            stderr=log_file,
            start_new_session=True,
        )


def feed_stream(
    process: subprocess.Popen, monitor: OutputMonitor, file_count: int, rows_per_file: int
) -> list[float]:
    """Add one file per second, and wait until `monitor` has counted all rows.

    Returns:
        The stream's memory in megabytes at each second in which a file was added.
    """
    timeout_seconds = 3 * file_count + 60
    memory_samples = []
    start_time = time.time()
    second = 0
    while monitor.row_count < rows_per_file * file_count:
        if process.poll() is not None:
            raise SystemExit(f"the stream exited with status {process.returncode}; see {LOG_PATH}")
        if second > timeout_seconds:
            raise SystemExit(f"the stream timed out after {timeout_seconds} s; see {LOG_PATH}")
        if second < file_count:
            os.link(ROWS_PATH, WATCHED_DIRECTORY / f"{second:06}.txt")
        memory_samples.append(measure_session_megabytes(process.pid))
        monitor.poll_windows()
        second += 1
        time.sleep(max(0, start_time + second - time.time()))
    return memory_samples[:file_count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=200_000, help="rows per second")
    parser.add_argument("--seconds", type=int, default=300, help="how long to add files")
    arguments, extra_flags = parser.parse_known_args()
    shutil.rmtree(WORK_DIRECTORY, ignore_errors=True)
    WATCHED_DIRECTORY.mkdir(parents=True)
    write_chunks(ROWS_PATH, generate_visits(arguments.rate, 2_000, mean_length=12, skew=1))

    monitor = OutputMonitor(arguments.rate)
    process = start_stream(extra_flags)
    try:
        memory_samples = feed_stream(process, monitor, arguments.seconds, arguments.rate)
    finally:
        # The process group no longer exists if the stream failed at startup.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    latencies = monitor.latencies
    is_exactly_once = monitor.is_exactly_once(arguments.seconds)
    memory_medians = [f"{np.median(part):.0f}" for part in np.array_split(memory_samples, 5)]
    print(f"{monitor.row_count:,} rows in {len(latencies)} windows")
    print(f"each row exactly once: {is_exactly_once}")
    print(f"latency: median {median(latencies):.1f} s, maximum {max(latencies):.1f} s")
    print(f"median MB in each fifth of the run: {', '.join(memory_medians)}")
    shutil.rmtree(WORK_DIRECTORY)


if __name__ == "__main__":
    main()
