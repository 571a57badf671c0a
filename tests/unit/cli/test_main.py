"""The exit status of the process."""

import subprocess
import sys

import pytest

from tests.support.reference import generate_visits, write_visits

INVALID_RUNNER_OPTION = "--runner=BundleBasedDirectRunner --runner-option direct_num_workers=abc"


@pytest.mark.parametrize(
    "command_line, expected_status",
    [("fit --help", 0), (f"fit visits.txt --output out {INVALID_RUNNER_OPTION}", 2)],
)
def test_exit_of_argument_parser_keeps_its_status(command_line, expected_status):
    write_visits("visits.txt", generate_visits(0))
    command = [sys.executable, "-m", "beam_epca", *command_line.split()]
    assert subprocess.run(command, capture_output=True).returncode == expected_status
