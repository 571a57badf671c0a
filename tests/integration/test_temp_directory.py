"""Deletion of a pipeline's temporary directory when the process exits."""

import atexit
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from apache_beam.runners.runner import PipelineState

from beam_epca.beam_io.cleanup import delete_at_exit
from tests.support.reference import generate_visits, write_lines, write_visits


@pytest.mark.slow
def test_script_deletes_its_temporary_files():
    write_visits("visits.txt", generate_visits(0, 4_000))
    script = """
import glob
import apache_beam as beam
from beam_epca import FitEPCA, ReadVisits, local_options
with beam.Pipeline(options=local_options(temp_location="temp")) as pipeline:
    pipeline | ReadVisits("visits.txt") | FitEPCA(components=2)
print(len(glob.glob("temp/*/*")))
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) > 0
    assert os.listdir("temp") == []


@pytest.mark.parametrize(
    ("states", "is_deleted"),
    [
        ([], False),
        ([PipelineState.DONE], True),
        ([PipelineState.RUNNING], False),
        ([PipelineState.UPDATED], False),
        ([PipelineState.DONE, "not awaited"], False),
    ],
)
def test_remote_job_keeps_temporary_files_until_it_completes(states, is_deleted, monkeypatch):
    exit_handlers = []
    monkeypatch.setattr(atexit, "register", exit_handlers.append)
    path = Path(write_lines("temp/rows", ["row"])).resolve()
    pipeline = SimpleNamespace(run=lambda state: SimpleNamespace(wait_until_finish=lambda: state))
    delete_at_exit(str(path.parent), pipeline, is_local_runner=False)
    for state in states:
        result = pipeline.run(state)
        if state != "not awaited":
            assert result.wait_until_finish() == state
    exit_handlers[0]()
    assert path.exists() != is_deleted
