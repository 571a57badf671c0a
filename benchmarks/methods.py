"""Time each method other than E-PCA against its scikit-learn or pandas equivalent."""

import argparse
from contextlib import suppress

from benchmarks.timing import (
    BEAM_EPCA_ARGV,
    Measurement,
    compute_median_gigabytes,
    compute_median_seconds,
    ensure_input,
    measure_process,
    set_up_benchmark,
)

# The constants in method_peer.py must match these flags.
COMMANDS = {
    "block": ("fit", "--method=block", "--components=16"),
    "lda": ("fit", "--method=lda", "--shrinkage=0.01"),
    "kernel": ("fit", "--method=kernel", "--components=16"),
    "entropy": ("select", "--method=entropy", "--min-entropy=0.01"),
    "missing": ("select", "--method=missing"),
    "variance": ("select", "--method=variance"),
    "target": ("select", "--method=target", "--min-correlation=0.005"),
    "spearman": ("select", "--method=target", "--correlation=spearman", "--min-correlation=0.005"),
    "correlation": ("select", "--method=correlation"),
    "window": ("select", "--method=window"),
}
TALL_VISITS = "labelled-tall.txt"
WIDE_VISITS = "labelled-wide.txt"
SMALL_VISITS = "labelled-200k.txt"
MEDIUM_VISITS = "labelled-20k-sites.txt"
TABLE = "labelled.csv"
INPUT_NAMES = {
    "block": (TALL_VISITS, WIDE_VISITS, TABLE),
    "lda": (SMALL_VISITS, WIDE_VISITS, TABLE),
    "kernel": (SMALL_VISITS, TABLE),
    "entropy": (TALL_VISITS,),
    "missing": ("gaps.csv",),
    "variance": (TALL_VISITS, TABLE),
    "target": (TALL_VISITS, TABLE),
    "spearman": (TABLE,),
    "correlation": (MEDIUM_VISITS, TABLE),
    "window": (MEDIUM_VISITS, TABLE),
}
HEADER = """\
| method | input | beam-epca | peer | speed-up | peak GB, ours / peer | agreement |
|---|---|--:|--:|--:|--:|---|"""


def format_agreement(epca_run: Measurement, peer_run: Measurement) -> str:
    """Compare the selected columns or, for a reduction, the sums of the eigenvalues."""
    if "selected" not in peer_run.summary:
        return f"Σλ {sum(epca_run.eigenvalues) / sum(peer_run.eigenvalues) - 1:+.0e}"
    epca_columns = set(epca_run.summary["selected"])
    peer_columns = set(peer_run.summary["selected"])
    if epca_columns == peer_columns:
        return f"same {len(epca_columns):,} columns"
    common_count = len(epca_columns & peer_columns)
    return f"{len(epca_columns)} and {len(peer_columns)} columns, {common_count} in common"


def compare_method(method: str, input_name: str, repeat_count: int) -> str:
    """Return the table row, without the method and the input."""
    input_path = ensure_input(input_name)
    label_flag = "--has-label" if input_name.endswith(".txt") else "--label-column=label"
    epca_argv = *BEAM_EPCA_ARGV, *COMMANDS[method], input_path, label_flag, "--output"
    epca_runs = []
    peer_runs = []
    for _ in range(repeat_count):
        epca_runs.append(measure_process(*epca_argv))
        with suppress(MemoryError):
            peer_runs.append(measure_process("-m", "benchmarks.method_peer", method, input_path))

    epca_seconds = compute_median_seconds(epca_runs)
    epca_gigabytes = compute_median_gigabytes(epca_runs)
    if not peer_runs:
        return f"{epca_seconds:.1f} s | out of memory | | {epca_gigabytes:.2f} / | "
    peer_seconds = compute_median_seconds(peer_runs)
    fields = [
        f"{epca_seconds:.1f} s",
        f"{peer_seconds:.1f} s",
        f"{peer_seconds / epca_seconds:.1f}x",
        f"{epca_gigabytes:.2f} / {peer_runs[0].peak_gigabytes:.2f}",
        format_agreement(epca_runs[0], peer_runs[0]),
    ]
    return " | ".join(fields)


def main() -> None:
    arguments = set_up_benchmark(argparse.ArgumentParser(description=__doc__), COMMANDS)
    print(HEADER)
    for method in arguments.names:
        for input_name in INPUT_NAMES[method]:
            row = compare_method(method, input_name, arguments.repeats)
            print(f"| {method} | {input_name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
