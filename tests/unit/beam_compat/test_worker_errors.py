"""`raise_expected_cause`, on the exceptions that Beam's runner raises."""

import apache_beam as beam
import pytest

from beam_epca import local_options
from beam_epca.beam_compat.worker_errors import raise_expected_cause
from beam_epca.errors import ConvergenceError, InputError

MULTILINE_MESSAGE = "2 of 3 lines are invalid:\n  f:1: 'a' is not a number\n  f:2: too [few] fields"


def get_runner_exception(error_type, message, running_mode="in_memory"):
    """Return the exception of a pipeline in which a step raises `error_type(message)`."""

    def raise_error(_):
        raise error_type(message)

    options = local_options(direct_num_workers=1, direct_running_mode=running_mode)
    pipeline = beam.Pipeline(options=options)
    pipeline | beam.Impulse() | beam.Map(raise_error)
    with pytest.raises(Exception, match="while running") as exception_info:
        pipeline.run().wait_until_finish()
    return exception_info.value


def assert_recovers(runner_exception, expected_type, expected_message):
    with pytest.raises(expected_type) as exception_info:
        raise_expected_cause(runner_exception)
    assert exception_info.type is expected_type
    assert str(exception_info.value) == expected_message


@pytest.mark.parametrize(
    "error_type",
    [InputError, ConvergenceError, OSError, PermissionError, FileNotFoundError, MemoryError],
)
def test_recovers_expected_error_from_the_same_process(error_type):
    runner_exception = get_runner_exception(error_type, MULTILINE_MESSAGE)
    assert_recovers(runner_exception, error_type, MULTILINE_MESSAGE)


@pytest.mark.parametrize(
    "running_mode", ["multi_threading", pytest.param("multi_processing", marks=pytest.mark.slow)]
)
def test_recovers_multiline_input_error_from_traceback_text(running_mode):
    runner_exception = get_runner_exception(InputError, MULTILINE_MESSAGE, running_mode)
    assert not isinstance(runner_exception, InputError)
    assert_recovers(runner_exception, InputError, MULTILINE_MESSAGE)


@pytest.mark.parametrize("running_mode", ["in_memory", "multi_threading"])
def test_ignores_unexpected_error_of_a_worker(running_mode):
    runner_exception = get_runner_exception(ValueError, "a bug", running_mode)
    assert raise_expected_cause(runner_exception) is None


def test_ignores_error_that_no_step_raised():
    assert raise_expected_cause(InputError("no input")) is None


def test_ignores_expected_error_that_the_worker_handled():
    runner_exception = RuntimeError(
        "InputError: invalid line\n\nDuring handling of the above exception, another exception "
        "occurred:\n\nTraceback (most recent call last):\nKeyError: 'a' [while running 'Parse']"
    )
    assert raise_expected_cause(runner_exception) is None
