"""Wall time and peak memory of whole processes, and the helpers that all benchmarks use."""

import argparse
import compileall
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from statistics import median
from threading import Timer
from typing import Any, NamedTuple

# The arguments of the Python interpreter.
Argv = tuple[object, ...]

DATA_DIRECTORY = Path("bench-data")
BEAM_EPCA_ARGV = ("-m", "beam_epca")
DEFAULT_TIMEOUT_SECONDS = 3600
# These would pin OpenBLAS to the kernels of another processor.
EXCLUDED_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
# The unit of `ru_maxrss`.
MAX_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class Measurement(NamedTuple):
    """One run's wall time, peak resident memory, summary.json (or empty) and standard error."""

    seconds: float
    peak_gigabytes: float
    summary: dict[str, Any]
    log: str

    @property
    def eigenvalues(self) -> list[float]:
        return self.summary["eigenvalues"]


def get_environment() -> dict[str, str]:
    """Return the environment variables of a measured process."""
    return {name: value for name, value in os.environ.items() if name not in EXCLUDED_VARIABLES}


def build_command(*argv: object) -> list[str]:
    """Return the command that runs this Python interpreter on `argv`."""
    return [sys.executable, *map(str, argv)]


def run_process(*argv: object, cwd: Path | None = None) -> None:
    """Run Python on `argv` without measuring it, and discard its standard output."""
    subprocess.run(build_command(*argv), cwd=cwd, check=True, stdout=subprocess.DEVNULL)


def measure_process(
    *argv: object,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    partition: str = "",
    inspect_output: Callable[[Path], dict[str, Any]] | None = None,
) -> Measurement | None:
    """Run Python on `argv`, with a temporary output directory as the last argument.

    Args:
        timeout: Seconds after which the process group is killed.
        partition: The subdirectory of the output directory that receives summary.json.
        inspect_output: Returns additional entries of the summary, from the output directory.

    Returns:
        The measurement, or None after a timeout.

    Raises:
        MemoryError: The process ran out of memory.
        SystemExit: The process failed for another reason.
    """
    with (
        tempfile.TemporaryDirectory(dir=DATA_DIRECTORY) as temp_directory,
        tempfile.TemporaryFile() as stderr_file,
    ):
        output_directory = Path(temp_directory, "out")
        command = build_command(*argv, output_directory)
        start_time = time.perf_counter()
        process = subprocess.Popen(
            command,
            env=get_environment(),
            stdout=subprocess.DEVNULL,
            stderr=stderr_file,
            process_group=0,
        )
        timer = Timer(timeout, os.killpg, (process.pid, signal.SIGKILL))
        timer.start()
        _, exit_status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        timer.cancel()
        if seconds >= timeout:
            return None
        stderr_file.seek(0)
        stderr = stderr_file.read().decode(errors="replace")
        if exit_status:
            if "MemoryError" in stderr:
                raise MemoryError(stderr)
            raise SystemExit(f"command failed: {' '.join(command)}\n{stderr[-3000:]}")
        summary_path = output_directory / partition / "summary.json"
        summary = json.loads(summary_path.read_text()) if summary_path.exists() else {}
        if inspect_output:
            summary |= inspect_output(output_directory)
    return Measurement(seconds, usage.ru_maxrss * MAX_RSS_UNIT_BYTES / 2**30, summary, stderr)


def read_anonymous_bytes(pid: int) -> int:
    """Return the resident anonymous memory of a Linux process, or 0 for a zombie."""
    match = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 if match else 0


def compute_median_seconds(runs: Iterable[Measurement]) -> float:
    return median(run.seconds for run in runs)


def compute_median_gigabytes(runs: Iterable[Measurement]) -> float:
    return median(run.peak_gigabytes for run in runs)


def compute_max_relative_error(actual: Iterable[float], expected: Iterable[float]) -> float:
    """Return the maximum of |actual / expected - 1|, over sequences of the same length."""
    pairs = zip(actual, expected, strict=True)
    return max(abs(actual_value / expected_value - 1) for actual_value, expected_value in pairs)


def ensure_input(name: str) -> Path:
    """Return the path of the synthetic input `name`, generating it on first use."""
    path = DATA_DIRECTORY / name
    if not path.exists():
        # In a separate process, because a child's peak memory starts from that of its parent.
        run_process("-m", "benchmarks.inputs", path)
    return path


def set_up_benchmark(
    parser: argparse.ArgumentParser, case_names: Collection[str]
) -> argparse.Namespace:
    """Parse the command line, create the data directory, and compile the package.

    Returns:
        The arguments of `parser`, plus `names`, the cases to run, and `repeats`.
    """
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(case_names)}")
    parser.add_argument("--repeats", type=int, default=3, help="runs per case (default: 3)")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in case_names:
            parser.error(f"unknown case {name!r}; choose from {', '.join(case_names)}")
    arguments.names = arguments.names or list(case_names)
    DATA_DIRECTORY.mkdir(exist_ok=True)
    # Installed peers have their bytecode, so the clone that is timed against them must too.
    compileall.compile_dir("beam_epca", quiet=1)
    return arguments
