"""Time what a weighting adds to a fit and to scoring one row, and time batch recommendations."""

import argparse
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import numpy as np
from threadpoolctl import threadpool_limits

from beam_epca import EPCA
from beam_epca.settings import WEIGHTINGS
from benchmarks.in_memory import measure_latency
from benchmarks.quality_peer import TOP_N, fit_als, read_interactions
from benchmarks.run import add_data_argument
from benchmarks.timing import (
    Measurement,
    compute_median_gigabytes,
    ensure_input,
    measure_process,
    set_up_benchmark,
)

FIT_COMPONENTS = 64
RECOMMENDATION_COMPONENTS = (64, 512)
LATENCY_ROW_COUNT = 1_000
# Runs the command with the log message that has the duration of the eigensolver.
COMMAND_SCRIPT = """\
import logging
from beam_epca.cli.main import run
logging.getLogger("beam_epca.solver").setLevel(logging.DEBUG)
run()"""


def get_solver_seconds(run: Measurement) -> float:
    return float(re.search(r"The eigensolver took ([\d.]+) s", run.log)[1])


def compare_fits(name: str, repeat_count: int) -> Iterator[str]:
    """Yield the time of `fit` with each weighting, within and outside the eigensolver."""
    argv = "-c", COMMAND_SCRIPT, "fit", ensure_input(f"{name}.txt"), "--components", FIT_COMPONENTS
    runs = {weighting: [] for weighting in WEIGHTINGS}
    for _ in range(repeat_count):
        for weighting in WEIGHTINGS:
            runs[weighting].append(measure_process(*argv, "--weighting", weighting, "--output"))
    other_seconds = {
        weighting: median(run.seconds - get_solver_seconds(run) for run in weighting_runs)
        for weighting, weighting_runs in runs.items()
    }
    yield f"| {name} | eigensolver | other time | change | peak GB |\n|---|--:|--:|--:|--:|"
    for weighting, weighting_runs in runs.items():
        fields = [
            f"`{weighting}`",
            f"{median(map(get_solver_seconds, weighting_runs)):.1f} s",
            f"{other_seconds[weighting]:.2f} s",
            f"{other_seconds[weighting] / other_seconds['none'] - 1:+.0%}",
            f"{compute_median_gigabytes(weighting_runs):.2f}",
        ]
        yield f"| {' | '.join(fields)} |"


def read_id_lists(path: Path) -> list[list[str]]:
    return [line.split()[1:] for line in path.read_text().splitlines()]


def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def compare_recommendations(path: Path, repeat_count: int) -> Iterator[str]:
    """Yield the time to recommend items to all users, with models that are already fitted."""
    matrix = read_interactions(path)
    users = np.arange(matrix.shape[0])
    id_lists = read_id_lists(path)
    yield "| k | `Model.recommend` | `implicit` | speed-up |\n|--:|--:|--:|--:|"
    for component_count in RECOMMENDATION_COMPONENTS:
        estimator = EPCA(component_count, weighting="degree", names=range(matrix.shape[1]))
        model = estimator.fit(matrix).model_
        peer = fit_als(matrix, component_count)
        durations = []
        # The peer's time is that of its faster configuration: one BLAS thread, or all.
        peer_durations = {1: [], None: []}
        for _ in range(repeat_count):
            durations.append(measure_seconds(model.recommend, id_lists, TOP_N))
            for thread_count, thread_durations in peer_durations.items():
                with threadpool_limits(thread_count, "blas"):
                    thread_durations.append(measure_seconds(peer.recommend, users, matrix, TOP_N))
        seconds = median(durations)
        peer_seconds = min(map(median, peer_durations.values()))
        speedup = peer_seconds / seconds
        yield f"| {component_count} | {seconds:.1f} s | {peer_seconds:.1f} s | {speedup:.1f}x |"


def compare_latencies(path: Path, repeat_count: int) -> Iterator[str]:
    """Yield the time of `Model.transform` on one list of ids, with each weighting."""
    matrix = read_interactions(path)
    id_lists = read_id_lists(path)[:: matrix.shape[0] // LATENCY_ROW_COUNT]
    models = {}
    for weighting in WEIGHTINGS:
        estimator = EPCA(FIT_COMPONENTS, weighting=weighting, names=range(matrix.shape[1]))
        models[weighting] = estimator.fit(matrix).model_
    yield f"| ids | {' | '.join(WEIGHTINGS)} |\n|---|{'--:|' * len(WEIGHTINGS)}"
    for max_id_count in (2, None):
        requests = [[ids[:max_id_count]] for ids in id_lists]
        durations = {weighting: [] for weighting in WEIGHTINGS}
        for _ in range(repeat_count):
            for weighting, model in models.items():
                durations[weighting].append(measure_latency(model.transform, requests))
        fields = []
        for seconds in map(median, durations.values()):
            fields.append(f"{seconds * 1e6:.1f} µs, {seconds / median(durations['none']):.2f}x")
        yield f"| {max_id_count or 'all'} | {' | '.join(fields)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_argument(parser)
    arguments = set_up_benchmark(parser, ["tall", "wide", "recommend", "latency"])
    gowalla_path = arguments.data / "gowalla-train.txt"
    for name in arguments.names:
        if name == "recommend":
            lines = compare_recommendations(gowalla_path, arguments.repeats)
        elif name == "latency":
            lines = compare_latencies(gowalla_path, arguments.repeats)
        else:
            lines = compare_fits(name, arguments.repeats)
        print(*lines, sep="\n", end="\n\n", flush=True)


if __name__ == "__main__":
    main()
