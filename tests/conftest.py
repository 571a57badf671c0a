"""Fixtures of all tests: isolation from the machine, and running the command in this process."""

import gc
import ipaddress
import json
import logging
import socket
from dataclasses import dataclass
from pathlib import Path

import pytest

from beam_epca.cli.main import EXIT_INPUT_ERROR, EXIT_SUCCESS, main
from tests.support.reference import read_scores


def pytest_collection_finish():
    # Imported objects are permanent, so exclude them from every garbage collection.
    gc.freeze()
    # The threshold that the command sets: building a Beam graph allocates many short-lived objects.
    gc.set_threshold(200_000)


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Run each test in an empty directory, and fail if it resolves a host that is not loopback."""
    monkeypatch.chdir(tmp_path)
    # The command's log handler would outlive the captured standard error of the test.
    monkeypatch.setattr(logging.getLogger("beam_epca"), "handlers", [])
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback_host(host, *arguments, **options):
        assert host in (None, "localhost") or ipaddress.ip_address(host).is_loopback, host
        return getaddrinfo(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_host)


@pytest.fixture
def single_worker(monkeypatch):
    """Run pipelines on one worker, for tests of input handling, where a second only adds set-up.

    This patches the default of `direct_num_workers` instead of passing the option, because the
    tests, and the documentation examples that they execute, call `local_options()` themselves.
    """
    monkeypatch.setattr("beam_epca.transforms.options.get_thread_count", lambda memory: 1)


@dataclass
class CommandResult:
    """The output directory and the standard output of a command that succeeded."""

    directory: Path
    stdout: str

    @property
    def summary(self):
        """The contents of summary.json."""
        return json.loads((self.directory / "summary.json").read_text())

    @property
    def table(self):
        """The Parquet table in scores/."""
        return read_scores(self.directory / "scores")[0]

    @property
    def scores(self):
        """The scores, as an array of shape (row_count, component_count)."""
        return read_scores(self.directory / "scores")[1]


class CommandRunner:
    """Runs `beam-epca` in this process. `output` is the value of --output, or None to omit it."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments, output="out"):
        """Assert that the command succeeds with an empty standard error, and return its result."""
        status, captured = self._run_command(arguments, output)
        assert (status, captured.err) == (EXIT_SUCCESS, "")
        return CommandResult(Path(output or "."), captured.out)

    def expect_error(self, *arguments, output="out", status=EXIT_INPUT_ERROR):
        """Assert that the command exits with `status` and no traceback, and return its message."""
        actual_status, captured = self._run_command(arguments, output)
        assert actual_status == status, captured
        assert captured.err.startswith("beam-epca: ")
        assert "Traceback" not in captured.err
        return captured.err

    def _run_command(self, arguments, output):
        argv = [str(argument) for argument in arguments]
        if output:
            argv += ["--output", str(output)]
        # Discard what the test has printed so far.
        self._capsys.readouterr()
        status = main(argv)
        return status, self._capsys.readouterr()


@pytest.fixture
def cli(capsys):
    """A `CommandRunner`."""
    return CommandRunner(capsys)
