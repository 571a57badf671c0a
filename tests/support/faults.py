"""Fault injection: killing a command before a chosen file system operation."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

from beam_epca.cli.main import main
from beam_epca.io.local_filesystem import LocalFileSystem

# Each process is forked from one that has already imported Beam.
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(["beam_epca.cli.batch", "pytest"])
WRITE_AUDIT_EVENTS = ("os.mkdir", "os.rename", "os.remove", "os.rmdir")


class SimulatedCrashError(Exception):
    """Raised by a test in place of a file system operation."""


def read_files(directory):
    """Return the content of each file below `directory`, by its relative path."""
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def run_killed_at(operation_number, argv):
    """Run a command in a process that gets SIGKILL at one of its writes to the file system.

    Args:
        operation_number: The write operation, counted from 1; or 0 to let the command finish.
        argv: The command's arguments.

    Returns:
        The exit status, and the number of write operations that the command started.
    """
    operation_count = PROCESS_CONTEXT.RawValue("i")
    process = PROCESS_CONTEXT.Process(
        target=_run_command, args=(operation_number, list(map(str, argv)), operation_count)
    )
    process.start()
    process.join()
    return process.exitcode, operation_count.value


def _run_command(operation_number, argv, operation_count):
    create_file = LocalFileSystem.create_file

    def count_operation():
        operation_count.value += 1
        if operation_count.value == operation_number:
            os.kill(os.getpid(), signal.SIGKILL)

    def handle_audit_event(event, _arguments):
        if event in WRITE_AUDIT_EVENTS:
            count_operation()

    # Arrow creates files without an audit event.
    def create_and_count(self, path):
        file = create_file(self, path)
        count_operation()
        return file

    LocalFileSystem.create_file = create_and_count
    sys.dont_write_bytecode = True
    sys.addaudithook(handle_audit_event)
    sys.exit(main(argv))
