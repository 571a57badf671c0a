"""Counters of the work that this process has done, which the command displays as progress bars."""

from threading import Lock


class ProgressCounter:
    """The progress of one phase of a job. Any thread may update it.

    Attributes:
        description: The name of the phase.
        unit: What `completed` and `total` count.
        completed: The amount of work that is done.
        total: The amount of work that is known so far.
        is_started: Whether the phase has begun.
    """

    def __init__(self, description: str, unit: str) -> None:
        self.description = description
        self.unit = unit
        self._lock = Lock()
        self.reset()

    def reset(self) -> None:
        self.completed = 0.0
        self.total = 0
        self.is_started = False

    def add_total(self, amount: int) -> None:
        with self._lock:
            self.total += amount

    def advance(self, amount: float) -> None:
        with self._lock:
            self.completed += amount
            self.is_started = True

    def set_completed(self, completed: int, total: int) -> None:
        """Replace both amounts, for a phase whose estimates can also decrease."""
        with self._lock:
            self.completed = completed
            self.total = total
            self.is_started = True


READING = ProgressCounter("Reading", "bytes")
SOLVING = ProgressCounter("Solving", "components")
WRITING = ProgressCounter("Writing", "rows")
PHASES = (READING, SOLVING, WRITING)
