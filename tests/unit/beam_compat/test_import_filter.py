"""`hide_unused_packages`. Beam is already imported here, so each test uses a new process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from beam_epca import Model
from beam_epca.beam_compat.import_filter import CLOUD_CLIENTS
from tests.support.reference import assert_fits_visits, generate_visits, write_visits

REPOSITORY = Path(__file__).parents[3]
# Prints which of the packages in argv[1] are hidden for the command line in argv[2:].
LIST_HIDDEN_SCRIPT = """
import importlib.util, json, sys
from beam_epca.beam_compat.import_filter import hide_unused_packages

def is_hidden(package):
    try:
        importlib.util.find_spec(package)
    except ModuleNotFoundError as error:
        return "this job runs without" in str(error)
    return False

hide_unused_packages(sys.argv[2:])
print(json.dumps([package for package in json.loads(sys.argv[1]) if is_hidden(package)]))
"""
FIT_SCRIPT = """
import json, pathlib, sys
from beam_epca.beam_compat.import_filter import hide_unused_packages
from beam_epca.cli.main import main

argv = ["fit", "visits.txt", "--output=out"]
hide_unused_packages(argv)
status = main(argv)
# A .pth file of the cloud clients may add their empty namespace package at start-up.
names = [name for name, module in sys.modules.items() if getattr(module, "__file__", None)]
pathlib.Path("modules.json").write_text(json.dumps(names))
sys.exit(status)
"""


def list_hidden_packages(packages, argv):
    command = [sys.executable, "-S", "-c", LIST_HIDDEN_SCRIPT, json.dumps(packages), *argv]
    # Without the site module, no .pth file imports one of `packages` first.
    environment = {"PYTHONPATH": os.pathsep.join([str(REPOSITORY), *sys.path])}
    return json.loads(subprocess.check_output(command, env=environment))


def test_local_command_hides_pandas_and_cloud_clients():
    expected = ["pandas", "pandas.core", *CLOUD_CLIENTS]
    other_packages = ["numpy", "google.protobuf", "pandas_extension"]
    argv = ["fit", "visits.txt", "--output=out"]
    assert list_hidden_packages(expected + other_packages, argv) == expected


@pytest.mark.parametrize(
    "arguments",
    [
        ["gs://bucket/visits.txt"],
        ["visits.txt", "--output=s3://bucket/out"],
        ["visits.txt", "--runner", "DataflowRunner"],
        ["visits.txt", "--runner=DataflowRunner"],
    ],
)
def test_url_or_runner_keeps_cloud_clients(arguments):
    assert list_hidden_packages(["pandas", *CLOUD_CLIENTS], ["fit", *arguments]) == ["pandas"]


@pytest.mark.slow
def test_local_fit_succeeds_without_hidden_packages():
    rows = generate_visits(0)
    write_visits("visits.txt", rows)
    process = subprocess.run([sys.executable, "-c", FIT_SCRIPT], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert_fits_visits(Model.load("out/model"), rows)
    module_names = json.loads(Path("modules.json").read_text())
    assert "apache_beam" in module_names
    hidden_prefixes = tuple(f"{package}." for package in ["pandas", *CLOUD_CLIENTS])
    assert [name for name in module_names if f"{name}.".startswith(hidden_prefixes)] == []
