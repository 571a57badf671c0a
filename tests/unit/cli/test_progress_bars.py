"""Progress bars on a terminal, and the counters that jobs update."""

import io
import logging
import os
import sys
import time

import numpy as np
import pytest
import scipy.sparse as sp

from beam_epca import EPCA
from beam_epca.cli import progress_bars
from beam_epca.runtime import progress
from tests.support.containers import EVENTS, write_json_lines, write_parquet
from tests.support.marks import mark_slow
from tests.support.reference import write_compressed

TIMEOUT_SECONDS = 30


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def wait_for_text(self, text):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while text not in self.getvalue():
            assert time.monotonic() < deadline, self.getvalue()
            time.sleep(0.01)


@pytest.fixture(autouse=True)
def _reset_progress(monkeypatch):
    monkeypatch.setattr(progress_bars, "DELAY_SECONDS", 0)
    for phase in progress.PHASES:
        phase.reset()


def test_terminal_shows_each_phase_below_the_log(monkeypatch):
    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    logger = logging.getLogger("beam_epca")
    logger.addHandler(logging.StreamHandler())
    with progress_bars.show_progress(terminal):
        progress.READING.add_total(4_000_000)
        progress.READING.advance(1_000_000)
        terminal.wait_for_text("1.00M/4.00M bytes")
        logger.warning("a message")
        progress.SOLVING.set_completed(12, 64)
        terminal.wait_for_text("12/64 components")
        progress.WRITING.add_total(10)
        progress.WRITING.advance(5)
        terminal.wait_for_text("5/10 rows")
    assert "\ra message\n" in terminal.getvalue()
    assert terminal.getvalue().endswith(" \r")


def test_other_stream_stays_empty():
    stream = io.StringIO()
    with progress_bars.show_progress(stream):
        progress.SOLVING.set_completed(1, 2)
        time.sleep(2 * progress_bars.REFRESH_SECONDS)
    assert stream.getvalue() == ""


def write_input(name):
    if name == "in.parquet":
        return write_parquet(
            name,
            50,
            user=[event["user"] for event in EVENTS],
            item=[event["item"] for event in EVENTS],
        )
    if name == "in.jsonl":
        return write_json_lines(name, EVENTS)
    lines = (f"{event['user']},{event['item']}\n" for event in EVENTS)
    return write_compressed(name, "".join(lines).encode())


@pytest.mark.parametrize(
    "name", mark_slow(["in.gz", "in.jsonl", "in.parquet"], except_for=["in.gz"])
)
def test_job_completes_each_phase(cli, name):
    flags = "--user-column=1", "--item-column=2", "--components=3", "--epca_block_bytes=500"
    row_count = cli("fit", write_input(name), *flags).summary["rows"]
    actual = [(round(phase.completed), phase.total) for phase in progress.PHASES]
    assert actual == [(os.path.getsize(name),) * 2, (3, 3), (row_count, row_count)]


def test_iterative_solver_reports_converged_components(monkeypatch):
    reports = []
    monkeypatch.setattr(progress.SOLVING, "set_completed", lambda *counts: reports.append(counts))
    matrix = sp.random_array((400, 300), density=0.05, rng=np.random.default_rng(0))
    EPCA(components=10, solver="iterative").fit(matrix)
    assert any(0 < completed < total == 10 for completed, total in reports)
    assert reports[-1] == (10, 10)
