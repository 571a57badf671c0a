"""A progress bar for the current phase of a job that runs in this process."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from beam_epca.runtime.progress import PHASES, ProgressCounter

# A job that ends sooner shows no bar.
DELAY_SECONDS = 1.0
REFRESH_SECONDS = 0.1
# A larger count is abbreviated, as in 1.25M.
MAX_EXACT_COUNT = 99_999
BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {unit} [{elapsed}]"
# With a variance target, the number of components is unknown at first.
ELAPSED_TIME_FORMAT = "{desc} [{elapsed}]"


@contextmanager
def show_progress(stream: TextIO) -> Iterator[None]:
    """Draw the counters of `runtime.progress` on `stream`, if that is a terminal.

    Log messages are written above the bar, which is erased at the end.
    """
    if not stream.isatty():
        yield
        return
    from tqdm.contrib.logging import logging_redirect_tqdm

    for phase in PHASES:
        phase.reset()
    is_finished = threading.Event()
    # The elapsed time must also advance while a long step reports nothing.
    thread = threading.Thread(target=_draw_until_finished, args=(stream, is_finished), daemon=True)
    with logging_redirect_tqdm([logging.getLogger("beam_epca")]):
        thread.start()
        try:
            yield
        finally:
            is_finished.set()
            thread.join()


def _draw_until_finished(stream: TextIO, is_finished: threading.Event) -> None:
    from tqdm import tqdm

    start_time = time.time()
    bar: Any = None
    timeout = DELAY_SECONDS
    while not is_finished.wait(timeout):
        timeout = REFRESH_SECONDS
        started_phases = [phase for phase in PHASES if phase.is_started]
        if not started_phases:
            continue
        if bar is None:
            # The constructor draws the bar, which has no phase yet.
            bar = tqdm(file=stream, leave=False, dynamic_ncols=True, bar_format=" ")
            bar.start_t = start_time
        _update_bar(bar, started_phases[-1])
    if bar is not None:
        bar.close()


def _update_bar(bar: Any, phase: ProgressCounter) -> None:
    bar.desc = phase.description
    bar.unit = phase.unit
    bar.unit_scale = phase.total > MAX_EXACT_COUNT
    bar.total = phase.total
    bar.n = min(round(phase.completed), phase.total)
    bar.bar_format = BAR_FORMAT if phase.total else ELAPSED_TIME_FORMAT
    bar.refresh()
