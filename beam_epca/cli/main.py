"""The entry point: process set-up, logging, dispatch to a command, and the exit status."""

import atexit
import ctypes
import gc
import io
import logging
import os
import signal
import sys
import threading
import time
from argparse import Namespace
from typing import NoReturn

from beam_epca.beam_compat.import_filter import hide_unused_packages
from beam_epca.cli.arguments import create_settings, parse_command_line
from beam_epca.errors import EXPECTED_ERRORS, InputError, SettingStyle, set_setting_style
from beam_epca.settings import SampleSettings

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_INPUT_ERROR = 2
EXIT_INTERRUPTED = 128 + signal.SIGINT

# The parameter numbers of `mallopt`, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
# The upper limit of glibc's adaptive mmap threshold on 64-bit systems. Each arena may retain this
# much free memory, so a larger value would add to the peak resident memory.
MALLOC_THRESHOLD_BYTES = 32 * 2**20


def run(argv: list[str] | None = None) -> NoReturn:
    """Run the command as the process's only task, and exit with its status.

    Args:
        argv: The command and its arguments. The default is `sys.argv[1:]`.
    """
    argv = sys.argv[1:] if argv is None else argv
    _configure_process(argv)
    status = EXIT_FAILURE

    def exit_immediately_on_failure() -> None:
        # After a failure, Beam's threads may still be inside Arrow while Python unloads it.
        if status != EXIT_SUCCESS:
            sys.stdout.flush()
            os._exit(status)

    # Registered first, so it runs last: after Beam has stopped its job server.
    atexit.register(exit_immediately_on_failure)
    try:
        status = main(argv)
    except SystemExit as error:
        # This comes from --help and --version, or from Beam's parser rejecting a --runner-option.
        status = EXIT_INPUT_ERROR if error.code else EXIT_SUCCESS
    # During shutdown, Beam's threads report an error for each gRPC channel that closes.
    threading.excepthook = lambda _: None
    logging.disable()
    gc.freeze()
    sys.exit(status)


def main(argv: list[str]) -> int:
    """Run the command in `argv`, and return its exit status."""
    start_time = time.time()
    # Importing Beam logs warnings about extras that are not installed.
    logging.basicConfig(level=logging.CRITICAL, format="%(levelname)s %(name)s: %(message)s")
    previous_style = set_setting_style(SettingStyle.FLAG)
    try:
        print(_run_command(argv, start_time))
    except EXPECTED_ERRORS as error:
        print(f"beam-epca: {str(error) or type(error).__name__}", file=sys.stderr)
        return EXIT_INPUT_ERROR if isinstance(error, InputError) else EXIT_FAILURE
    except KeyboardInterrupt:
        print("beam-epca: interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
    finally:
        set_setting_style(previous_style)
    return EXIT_SUCCESS


def _configure_process(argv: list[str]) -> None:
    """Apply the settings that must precede the import of Beam, Arrow and NumPy."""
    # Between calls, OpenBLAS's idle threads would spin on the cores that the sparse products need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")
    # Arrow's allocator would reserve 1 GB at once, which counts against `ulimit -d` and `-v`.
    os.environ.setdefault("MIMALLOC_ARENA_RESERVE", "128MiB")
    _set_malloc_thresholds()
    # The imports create over 200,000 permanent objects, which each collection would traverse.
    gc.set_threshold(400_000)
    hide_unused_packages(argv)
    # The summary has column names, which the encoding of a redirected output may lack on Windows.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Schedulers stop a job with SIGTERM, which should clean up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _set_malloc_thresholds() -> None:
    """Make glibc reuse the memory of one block's temporary arrays for the next block.

    Its adaptive thresholds depend on the order of earlier allocations. While they are low, it
    returns that memory to the kernel after each block, and the next block faults every page in.
    """
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    # musl has no mallopt.
    if hasattr(libc, "mallopt"):
        libc.mallopt(M_MMAP_THRESHOLD, MALLOC_THRESHOLD_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, MALLOC_THRESHOLD_BYTES)


def _run_command(argv: list[str], start_time: float) -> str:
    """Run the command, and return the text to print. Each imports only the modules it needs."""
    arguments, beam_options = parse_command_line(argv)
    if arguments.command == "sample":
        return _write_sample(arguments)
    if arguments.command == "report":
        return _write_report(arguments)

    # Beam must be imported before the log level is lowered.
    from beam_epca.cli.batch import run_batch_command

    is_stream = arguments.command == "stream"
    _configure_logging(arguments.verbose, is_stream or "runner" in beam_options, start_time)
    if is_stream:
        from beam_epca.cli.stream import run_stream_command

        return run_stream_command(arguments, beam_options)
    return run_batch_command(arguments, beam_options, start_time)


def _write_sample(arguments: Namespace) -> str:
    from beam_epca.io.sample_data import write_sample

    settings = create_settings(arguments, SampleSettings)
    write_sample(arguments.file, settings)
    return f"Wrote {settings.rows:,} labeled rows over {settings.sites:,} sites to {arguments.file}"


def _write_report(arguments: Namespace) -> str:
    from beam_epca.report.page import write_report

    return f"Wrote {write_report(arguments.directory, arguments.names, arguments.encoding)}"


class _ElapsedTimeFormatter(logging.Formatter):
    """Prefixes each message with the seconds since `start_time`."""

    def __init__(self, start_time: float) -> None:
        super().__init__()
        self._start_time = start_time

    def format(self, record: logging.LogRecord) -> str:
        return f"[{record.created - self._start_time:5.1f} s] {record.getMessage()}"


def _configure_logging(is_verbose: bool, has_runner: bool, start_time: float) -> None:
    root_logger = logging.getLogger()
    if is_verbose:
        root_logger.setLevel(logging.INFO)
    elif has_runner:
        # This logger reports the URL of the Dataflow job.
        logging.getLogger("apache_beam.runners.dataflow.internal.apiclient").setLevel(logging.INFO)
        # Prism's logger has its own level, so the root level does not silence it.
        root_logger.handlers[0].addFilter(lambda record: record.name != "PrismRunner")
    handler = logging.StreamHandler()
    handler.setFormatter(_ElapsedTimeFormatter(start_time))
    logger = logging.getLogger("beam_epca")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO if is_verbose or sys.stderr.isatty() else logging.WARNING)
    # A stream prints no final summary, so it always logs each window.
    logging.getLogger("beam_epca.stream").setLevel(logging.INFO)
