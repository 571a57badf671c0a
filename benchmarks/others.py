"""Time Spark MLlib, gensim, IncrementalPCA, a NumPy Gram solver and the floor, once each."""

import argparse
from pathlib import Path

from benchmarks.run import add_data_argument, build_fit_argv, resolve_input
from benchmarks.timing import (
    Measurement,
    compute_max_relative_error,
    measure_process,
    set_up_benchmark,
)
from benchmarks.workloads import WORKLOADS

VISIT_WORKLOADS = [
    name for name, workload in WORKLOADS.items() if workload.reader in ("visits", "labelled")
]
TOOLS = "floor", "gram", "spark", "gensim", "incremental"
HEADER = """\
| workload | floor | NumPy Gram | Spark MLlib | gensim LSI | IncrementalPCA |
|---|--:|--:|--:|--:|--:|"""
# The limit of Spark's PCA.
MAX_SPARK_COLUMNS = 65_535
# Above this, LAPACK needs over 20 GB.
MAX_GRAM_ROWS = 30_000


def compare_tool(
    tool: str, reader: str, input_path: Path, epca_run: Measurement, timeout: float
) -> str:
    """Return the table field for `tool`, at the component count of `epca_run`."""
    summary = epca_run.summary
    if tool == "spark" and summary["columns_seen"] > MAX_SPARK_COLUMNS:
        return "too many columns"
    if tool == "gram" and summary["rows"] > MAX_GRAM_ROWS:
        return "too many rows"
    argv = "-m", "benchmarks.other_peers", tool, input_path, reader, summary["components"]
    try:
        peer_run = measure_process(*argv, timeout=timeout)
    except MemoryError:
        return "out of memory"
    if peer_run is None:
        return f"over {timeout:.0f} s"
    if tool == "floor":
        return f"{peer_run.seconds:.1f} s"
    peer_eigenvalues = peer_run.eigenvalues
    if tool == "spark":
        total_variance = sum(epca_run.eigenvalues) / summary["variance_share"]
        peer_eigenvalues = [fraction * total_variance for fraction in peer_eigenvalues]
    error = compute_max_relative_error(peer_eigenvalues, epca_run.eigenvalues)
    return f"{peer_run.seconds:.1f} s, gap {error:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_argument(parser)
    parser.add_argument("--limit", type=float, default=60, help="each run's timeout, in seconds")
    arguments = set_up_benchmark(parser, VISIT_WORKLOADS)
    print(HEADER)
    for name in arguments.names:
        workload = WORKLOADS[name]
        input_path = resolve_input(workload, arguments.data)
        if not input_path.exists():
            continue
        epca_run = measure_process(*build_fit_argv(workload, input_path))
        fields = [
            compare_tool(tool, workload.reader, input_path, epca_run, arguments.limit)
            for tool in TOOLS
        ]
        print(f"| {name} | {' | '.join(fields)} |", flush=True)


if __name__ == "__main__":
    main()
