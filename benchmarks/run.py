"""Time `beam-epca fit` and its fastest peer alternately, as whole processes, and print a table."""

import argparse
from pathlib import Path

from benchmarks.timing import (
    BEAM_EPCA_ARGV,
    DATA_DIRECTORY,
    DEFAULT_TIMEOUT_SECONDS,
    Argv,
    Measurement,
    compute_max_relative_error,
    compute_median_gigabytes,
    compute_median_seconds,
    ensure_input,
    measure_process,
    set_up_benchmark,
)
from benchmarks.workloads import WORKLOADS, Workload

PEER_SCRIPT = Path(__file__).with_name("peer.py")
HEADER = """\
| workload | k | beam-epca | fastest peer | speed-up | peak GB, ours / peer | eigenvalue gap |
|---|--:|--:|--:|--:|--:|--:|"""


def add_data_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", type=Path, default=DATA_DIRECTORY, help="the directory of the public inputs"
    )


def build_fit_argv(workload: Workload, input_path: Path) -> Argv:
    """Return the arguments that run `beam-epca fit`, up to the value of --output."""
    size_flag = "--variance" if workload.n_components < 1 else "--components"
    flags = *workload.flags, size_flag, workload.n_components
    return *BEAM_EPCA_ARGV, "fit", input_path, *flags, "--output"


def resolve_input(workload: Workload, public_directory: Path) -> Path:
    """Return the path of the workload's input. A public input may not exist."""
    if workload.is_public:
        return public_directory / workload.file_name
    return ensure_input(workload.file_name)


def compare_workload(workload: Workload, input_path: Path, repeat_count: int) -> str:
    """Return the workload's table row, without its name."""
    fit_argv = build_fit_argv(workload, input_path)

    def measure_peer(solver: str, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> Measurement | None:
        return measure_process(
            PEER_SCRIPT, workload.reader, input_path, solver, workload.n_components, timeout=timeout
        )

    # The first round also selects the peer's fastest solver: a slower one times out.
    fastest_solver, *other_solvers = workload.solvers
    epca_runs = [measure_process(*fit_argv)]
    peer_runs = [measure_peer(fastest_solver)]
    for solver in other_solvers:
        faster_run = measure_peer(solver, timeout=peer_runs[0].seconds)
        if faster_run is not None:
            fastest_solver = solver
            peer_runs = [faster_run]
    for _ in range(repeat_count - 1):
        epca_runs.append(measure_process(*fit_argv))
        peer_runs.append(measure_peer(fastest_solver))

    eigenvalues = epca_runs[0].eigenvalues
    epca_seconds = compute_median_seconds(epca_runs)
    peer_seconds = compute_median_seconds(peer_runs)
    fields = [
        f"{len(eigenvalues):,}",
        f"{epca_seconds:.1f} s",
        f"`{fastest_solver}` {peer_seconds:.1f} s",
        f"{peer_seconds / epca_seconds:.1f}x",
        f"{compute_median_gigabytes(epca_runs):.2f} / {compute_median_gigabytes(peer_runs):.2f}",
        f"{compute_max_relative_error(eigenvalues, peer_runs[0].eigenvalues):.0e}",
    ]
    return " | ".join(fields)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_argument(parser)
    arguments = set_up_benchmark(parser, WORKLOADS)
    print(HEADER)
    for name in arguments.names:
        workload = WORKLOADS[name]
        input_path = resolve_input(workload, arguments.data)
        if input_path.exists():
            row = compare_workload(workload, input_path, arguments.repeats)
        else:
            row = f"not run: {workload.file_name} is not in {arguments.data}"
        print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
