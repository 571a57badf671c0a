"""Time each command and Python entry point on two untuned inputs, one ten times the other."""

import argparse
import json
import math
import shutil
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from benchmarks.inputs import SURVEY_ROW_COUNTS
from benchmarks.timing import (
    BEAM_EPCA_ARGV,
    DATA_DIRECTORY,
    Argv,
    compute_median_seconds,
    ensure_input,
    measure_process,
    run_process,
    set_up_benchmark,
)

COMPONENT_COUNT = 32
COMPONENTS_FLAG = f"--components={COMPONENT_COUNT}"
# Runs a command that has no --output, by dropping the directory that `measure_process` appends.
NO_OUTPUT_ARGV = "-c", "import sys; from beam_epca.cli.main import run; run(sys.argv[1:-1])"

# Takes the input's path, and the output directory of a fit on skewed.txt with the same row count.
ArgvBuilder = Callable[[Path, Path], Argv]


class Case(NamedTuple):
    """The commands to compare. `input_name` is a key of `inputs.SURVEY_GENERATORS`."""

    build_epca_argv: ArgvBuilder
    build_peer_argv: ArgvBuilder | None = None
    input_name: str = "skewed.txt"


def make_command_builder(command: str, *flags: str) -> ArgvBuilder:
    return lambda input_path, _: (*BEAM_EPCA_ARGV, command, input_path, *flags, "--output")


def make_peer_fit_builder(
    component_count: int = COMPONENT_COUNT, solver: str = "propack", reader: str = "visits"
) -> ArgvBuilder:
    peer_argv = "-m", "benchmarks.peer", reader
    return lambda input_path, _: (*peer_argv, input_path, solver, component_count)


def make_script_builder(module: str, name: str) -> ArgvBuilder:
    script_argv = "-m", f"benchmarks.{module}", name
    return lambda input_path, fit_directory: (*script_argv, input_path, fit_directory)


build_fit_argv = make_command_builder("fit", COMPONENTS_FLAG)
build_variance_fit_argv = make_command_builder("fit", "--variance=0.4")
build_peer_fit_argv = make_peer_fit_builder()
build_peer_project_argv = make_script_builder("survey_peer", "project")


def build_peer_variance_fit_argv(input_path: Path, fit_directory: Path) -> Argv:
    """Pass beam-epca's component count, since no peer accepts a variance fraction on wide data."""
    epca_run = measure_process(*build_variance_fit_argv(input_path, fit_directory))
    return make_peer_fit_builder(len(epca_run.eigenvalues))(input_path, fit_directory)


def build_project_argv(input_path: Path, fit_directory: Path) -> Argv:
    return *BEAM_EPCA_ARGV, "project", input_path, "--model", fit_directory / "model", "--output"


def build_update_argv(input_path: Path, fit_directory: Path) -> Argv:
    """Also delete the previous run's state, so that each run starts from an empty one."""
    state_directory = fit_directory / "state"
    shutil.rmtree(state_directory, ignore_errors=True)
    flags = COMPONENTS_FLAG, "--state", state_directory, "--partition=a"
    return *BEAM_EPCA_ARGV, "update", input_path, *flags, "--output"


def build_peer_select_argv(input_path: Path, _fit_directory: Path) -> Argv:
    return "-m", "benchmarks.method_peer", "variance", input_path


def build_report_argv(_input_path: Path, fit_directory: Path) -> Argv:
    return *NO_OUTPUT_ARGV, "report", fit_directory


def build_sample_argv(input_path: Path, fit_directory: Path) -> Argv:
    row_count = input_path.name.partition("-")[0]
    return *NO_OUTPUT_ARGV, "sample", fit_directory / "sample", "--rows", row_count


def build_yaml_argv(input_path: Path, fit_directory: Path) -> Argv:
    variables = {
        "input": str(input_path),
        "output": str(fit_directory / "yaml"),
        "components": COMPONENT_COUNT,
    }
    flags = "--yaml_pipeline_file=pipelines/fit.yaml", f"--jinja_variables={json.dumps(variables)}"
    return "-m", "apache_beam.yaml.main", *flags, "--temp_location"


def build_beam_import_argv(_input_path: Path, _fit_directory: Path) -> Argv:
    return "-c", "import apache_beam"


# The peer of each function in entry_points.py.
ENTRY_POINT_PEERS = {
    "read_visits": build_peer_fit_argv,
    "parse_visits": build_peer_fit_argv,
    "parse_rows": build_peer_fit_argv,
    "ml_transform": build_peer_fit_argv,
    "estimator": build_peer_fit_argv,
    "partial_fit": build_peer_fit_argv,
    "run_inference": build_peer_project_argv,
    "stream": build_peer_project_argv,
    "model_transform": build_peer_project_argv,
    "statistics": make_script_builder("survey_peer", "statistics"),
    "load_scores": make_script_builder("survey_peer", "load_scores"),
}
CASES = {
    "fit": Case(build_fit_argv, build_peer_fit_argv),
    "fit-flat": Case(build_fit_argv, build_peer_fit_argv, "flat.txt"),
    "fit-long-rows": Case(build_fit_argv, build_peer_fit_argv, "long.txt"),
    "fit-string-ids": Case(build_fit_argv, make_peer_fit_builder(reader="named"), "names.txt"),
    "fit-10000-files": Case(build_fit_argv, build_peer_fit_argv, "skewed.parts"),
    "fit-gzip": Case(build_fit_argv, build_peer_fit_argv, "skewed.txt.gz"),
    "fit-k-2": Case(make_command_builder("fit", "--components=2"), make_peer_fit_builder(2)),
    "fit-k-500": Case(
        make_command_builder("fit", "--components=500"),
        make_peer_fit_builder(500, "covariance_eigh"),
        "narrow.txt",
    ),
    "fit-share": Case(build_variance_fit_argv, build_peer_variance_fit_argv),
    "project": Case(build_project_argv, build_peer_project_argv),
    "update": Case(build_update_argv, build_peer_fit_argv),
    "select": Case(
        make_command_builder("select", "--method=variance"), build_peer_select_argv, "classes.txt"
    ),
    "evaluate": Case(
        make_command_builder("evaluate", COMPONENTS_FLAG),
        make_script_builder("survey_peer", "evaluate"),
        "classes.txt",
    ),
    "report": Case(build_report_argv),
    "sample": Case(build_sample_argv),
    "yaml": Case(build_yaml_argv, build_peer_fit_argv),
    "beam-import": Case(build_beam_import_argv),
    "beam-elements": Case(make_script_builder("entry_points", "beam_alone")),
}
CASES |= {
    name: Case(make_script_builder("entry_points", name), build_peer_argv)
    for name, build_peer_argv in ENTRY_POINT_PEERS.items()
}


@cache
def prepare_fit_directory(row_count: int) -> Path:
    """Fit skewed.txt at `row_count`, once per process, and return the output directory."""
    fit_directory = DATA_DIRECTORY / f"{row_count}-fit"
    input_path = ensure_input(f"{row_count}-skewed.txt")
    run_process(*build_fit_argv(input_path, fit_directory), fit_directory)
    return fit_directory


@cache
def measure_peer_seconds(argv: Argv, repeat_count: int) -> float:
    """Return the median time. It is cached, since many cases have the same peer."""
    return compute_median_seconds(measure_process(*argv) for _ in range(repeat_count))


def compare_case(case: Case, repeat_count: int) -> tuple[float, str]:
    """Return the speed-up on the larger input (infinite without a peer), and the table fields."""
    fields = []
    durations = []
    speedup = math.inf
    for row_count in SURVEY_ROW_COUNTS:
        paths = ensure_input(f"{row_count}-{case.input_name}"), prepare_fit_directory(row_count)
        runs = [measure_process(*case.build_epca_argv(*paths)) for _ in range(repeat_count)]
        epca_seconds = compute_median_seconds(runs)
        durations.append(epca_seconds)
        fields.append(f"{epca_seconds:.1f} s")
        if case.build_peer_argv is None:
            fields += ["", ""]
        else:
            peer_seconds = measure_peer_seconds(case.build_peer_argv(*paths), repeat_count)
            speedup = peer_seconds / epca_seconds
            fields += [f"{peer_seconds:.1f} s", f"{speedup:.1f}x"]
    small_seconds, large_seconds = durations
    fields.append(f"{large_seconds / small_seconds:.1f}")
    return speedup, " | ".join(fields)


def main() -> None:
    arguments = set_up_benchmark(argparse.ArgumentParser(description=__doc__), CASES)
    results = []
    for name in arguments.names:
        speedup, fields = compare_case(CASES[name], arguments.repeats)
        row = f"| {name} | {fields} |"
        results.append((speedup, row))
        # Progress only: the table is printed at the end, sorted by speed-up.
        print(row, file=sys.stderr)
    size_headers = "".join(f" {count:,} rows | peer | speed-up |" for count in SURVEY_ROW_COUNTS)
    print(f"| case |{size_headers} growth |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for _, row in sorted(results):
        print(row)


if __name__ == "__main__":
    main()
