"""`suppress_parallelism_warning`, on the log of Beam's in-process runner."""

import logging

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions

from beam_epca.beam_compat.log_filter import (
    RUNNER_LOGGER,
    WARNING_PREFIX,
    suppress_parallelism_warning,
)


@pytest.fixture(autouse=True)
def _unfiltered_logger(monkeypatch, caplog):
    # Any previous call of `local_options` has added the filter.
    monkeypatch.setattr(logging.getLogger(RUNNER_LOGGER), "filters", [])
    caplog.set_level(logging.WARNING, RUNNER_LOGGER)


def run_on_two_workers():
    options = PipelineOptions([], runner="FnApiRunner", direct_num_workers=2)
    with beam.Pipeline(options=options) as pipeline:
        pipeline | beam.Impulse()


def test_beam_logs_the_warning_without_the_filter(caplog):
    run_on_two_workers()
    (record,) = [record for record in caplog.records if record.name == RUNNER_LOGGER]
    assert record.getMessage().startswith(WARNING_PREFIX)


def test_filter_removes_only_that_warning(caplog):
    suppress_parallelism_warning()
    run_on_two_workers()
    logging.getLogger(RUNNER_LOGGER).warning("another warning")
    messages = [record.getMessage() for record in caplog.records if record.name == RUNNER_LOGGER]
    assert messages == ["another warning"]


def test_filter_is_added_only_once():
    suppress_parallelism_warning()
    suppress_parallelism_warning()
    assert len(logging.getLogger(RUNNER_LOGGER).filters) == 1
