"""Suppressing a false warning of Beam's in-process runner.

Reason: needed. With several workers, the runner warns that its in-memory mode is not parallel,
although it does run bundles on threads.

Internals used: the name of the runner's logger, and the text of the warning.
"""

import logging

RUNNER_LOGGER = "apache_beam.runners.portability.fn_api_runner.fn_runner"
WARNING_PREFIX = "If direct_num_workers is not equal to 1"


def suppress_parallelism_warning() -> None:
    """Remove that warning from the log of this process."""
    logging.getLogger(RUNNER_LOGGER).addFilter(_is_other_message)


def _is_other_message(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(WARNING_PREFIX)
