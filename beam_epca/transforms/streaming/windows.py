"""Assigning parsed rows to event-time windows."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from beam_epca.data.arrays import Array
from beam_epca.data.blocks import RejectedRecords, RowBlock, Rows, SourceRange
from beam_epca.data.schema import InputSchema
from beam_epca.io.commit import StagedFile
from beam_epca.settings import WindowSettings


@dataclass(frozen=True)
class WindowedBlock:
    """The rows of one parsed batch that belong to one window: the element of a file stream.

    `source_key` and `batch_index` identify the batch across retries and restarts.

    Attributes:
        window_start: The start of the window, in Unix seconds.
        source_key: The key of a file segment.
        batch_index: The index of the batch within its source.
        block: The rows, or None once they have been scored.
        staged_files: The scores and rejected records, once the rows have been scored.
        model_summary: The summary of the model that scored the rows, if any has.
    """

    window_start: int
    source_key: str
    batch_index: int
    block: RowBlock | None
    staged_files: tuple[StagedFile, ...] = ()
    model_summary: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ParsedBatch:
    """Parsed rows and rejected records, before they are assigned to windows.

    Attributes:
        rows: The valid rows.
        rejected: The records that could not be parsed.
        schema: The input schema that they were parsed with.
        timestamp: The event time of all rows, in Unix seconds, unless `rows.times` is set.
        source_ranges: The file ranges that the records came from. Empty for messages.
    """

    rows: Rows
    rejected: RejectedRecords
    schema: InputSchema
    timestamp: float
    source_ranges: tuple[SourceRange, ...] = ()

    @classmethod
    def from_rejected_texts(
        cls,
        texts: list[str],
        reason: str,
        timestamp: float,
        source_ranges: tuple[SourceRange, ...] = (),
    ) -> "ParsedBatch":
        """Return a batch without rows, in which each of `texts` is rejected for `reason`."""
        line_indices = np.arange(len(texts), dtype=np.int32)
        rejected = RejectedRecords(
            line_indices, pa.array(texts, pa.string()), pa.repeat(reason, len(texts))
        )
        no_strings = pa.array([], pa.string())
        no_rows = Rows(
            names=no_strings,
            matrix=np.zeros((0, 0)),
            ids=no_strings,
            labels=no_strings,
            line_indices=line_indices[:0],
        )
        return cls(no_rows, rejected, InputSchema(), timestamp, source_ranges)

    def assign_windows(
        self, source_key: str, batch_index: int, window_settings: WindowSettings
    ) -> Iterator[WindowedBlock]:
        """Yield a block for each window that has rows. The first has the rejected records."""
        rejected = self.rejected
        timestamp_millis = int(self.timestamp * 1000)
        for window_start, rows in self._split_by_window(window_settings):
            if (
                len(rows.line_indices)
                + len(rejected.line_indices)
                + len(rejected.unmatched_indices)
            ):
                block = replace(
                    RowBlock.from_rows(rows, rejected, self.schema),
                    source_ranges=self.source_ranges,
                    sort_key=(timestamp_millis, batch_index),
                )
                yield WindowedBlock(window_start, source_key, batch_index, block)
            rejected = RejectedRecords.create_empty()

    def _split_by_window(self, window_settings: WindowSettings) -> Iterator[tuple[int, Rows]]:
        """Yield each window's start, in ascending order, and its rows, in input order."""
        event_times = self.rows.times
        if event_times is None or len(event_times) == 0:
            for window_start in window_settings.get_window_starts(self.timestamp):
                yield window_start, self.rows
            return
        for window_start, row_indices in split_by_window(event_times, window_settings):
            yield window_start, self.rows.take(row_indices)


def split_by_window(
    event_times: Array, window_settings: WindowSettings
) -> Iterator[tuple[int, Array]]:
    """Yield each window's start, in ascending order, and the ascending indices of its times."""
    time_order = np.argsort(event_times, kind="stable")
    sorted_times = event_times[time_order]
    # Every window that contains a time also contains the start of that time's latest window.
    latest_starts = np.unique(sorted_times // window_settings.step) * window_settings.step
    window_starts: set[int] = set()
    for latest_start in latest_starts:
        window_starts.update(window_settings.get_window_starts(latest_start))
    for window_start in sorted(window_starts):
        window_end = window_start + window_settings.size
        start_index, stop_index = np.searchsorted(sorted_times, [window_start, window_end])
        yield window_start, np.sort(time_order[start_index:stop_index])
