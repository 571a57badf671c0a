"""Time the estimator on matrices in memory, and a loaded model on one row, against scikit-learn."""

import argparse
import tempfile
import time
import timeit
from statistics import median

from sklearn.decomposition import PCA

from beam_epca import EPCA, Model
from benchmarks.peer import read_visit_lines
from benchmarks.timing import compute_max_relative_error, ensure_input, set_up_benchmark

# `n_components`, and scikit-learn's fastest solver that accepts this sparse input.
CASES = {
    "paper": (0.95, "covariance_eigh"),
    "tall": (64, "covariance_eigh"),
    "wide": (64, "arpack"),
}
# The latency is the mean over this many rows.
LATENCY_ROW_COUNT = 20
HEADER = """\
| workload | `EPCA` | `PCA` | speed-up | eigenvalue gap | one row, `Model` | `PCA` | speed-up |
|---|--:|--:|--:|--:|--:|--:|--:|"""


def measure_fit_seconds(estimator, matrix) -> float:
    start_time = time.perf_counter()
    estimator.fit_transform(matrix)
    return time.perf_counter() - start_time


def measure_latency(transform, rows) -> float:
    """Return the seconds per call of `transform` on one of `rows`."""
    durations = timeit.repeat(lambda: list(map(transform, rows)), number=1, repeat=5)
    return median(durations) / len(rows)


def compare_latency(epca: EPCA, peer: PCA, matrix, column_ids) -> str:
    """Return the table fields for scoring one row with each fitted estimator."""
    with tempfile.TemporaryDirectory() as model_directory:
        epca.save(model_directory)
        model = Model.load(model_directory)
    sparse_rows = [matrix[[index]] for index in range(LATENCY_ROW_COUNT)]
    dense_rows = [row.toarray() for row in sparse_rows]
    id_lists = [[list(map(str, column_ids[row.indices]))] for row in sparse_rows]
    epca_seconds = measure_latency(model.transform, id_lists)
    # scikit-learn receives each row already vectorized, in whichever format it scores faster.
    peer_seconds = min(measure_latency(peer.transform, rows) for rows in (sparse_rows, dense_rows))
    speedup = peer_seconds / epca_seconds
    return f"{epca_seconds * 1e6:.0f} µs | {peer_seconds * 1e6:,.0f} µs | {speedup:,.0f}x"


def compare_workload(name: str, repeat_count: int) -> str:
    """Return the workload's table row, without its name."""
    n_components, solver = CASES[name]
    matrix, column_ids, _ = read_visit_lines(str(ensure_input(f"{name}.txt")))
    if n_components < 1:
        epca = EPCA(variance=n_components, names=column_ids)
    else:
        epca = EPCA(components=n_components, names=column_ids)
    peer = PCA(n_components, svd_solver=solver, random_state=0)

    epca_durations = []
    peer_durations = []
    for _ in range(repeat_count):
        epca_durations.append(measure_fit_seconds(epca, matrix))
        peer_durations.append(measure_fit_seconds(peer, matrix))
    epca_seconds = median(epca_durations)
    peer_seconds = median(peer_durations)
    fields = [
        f"{epca_seconds:.1f} s",
        f"`{solver}` {peer_seconds:.1f} s",
        f"{peer_seconds / epca_seconds:.1f}x",
        f"{compute_max_relative_error(epca.explained_variance_, peer.explained_variance_):.0e}",
        compare_latency(epca, peer, matrix, column_ids),
    ]
    return " | ".join(fields)


def main() -> None:
    arguments = set_up_benchmark(argparse.ArgumentParser(description=__doc__), CASES)
    print(HEADER)
    for name in arguments.names:
        print(f"| {name} | {compare_workload(name, arguments.repeats)} |", flush=True)


if __name__ == "__main__":
    main()
