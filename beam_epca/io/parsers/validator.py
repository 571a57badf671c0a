"""Classify records as valid rows, rejected records, or skipped records such as blank lines."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from beam_epca.data.arrays import Array, Matrix
from beam_epca.data.blocks import RejectedRecords, Rows
from beam_epca.data.strings import get_bytes_and_offsets, match_regex
from beam_epca.errors import Message, MessagePart, Setting

# A control character other than whitespace, such as NUL, or U+FFFD, which replaces invalid UTF-8.
INVALID_CHARACTER_PATTERN = "[\\x00-\\x08\\x0e-\\x1f\ufffd]"
REPLACEMENT_CHARACTER_FIRST_BYTE = "\ufffd".encode()[0]

# Pairs of a boolean mask of the invalid items, and the reason why they are invalid.
ValidationErrors: TypeAlias = Iterator[tuple[Array, MessagePart]]


class RowValidator:
    """Tracks which records of a block are skipped or rejected, and each one's first reason.

    All masks are boolean arrays of shape (record_count,).

    Args:
        line_indices: The index in the block of each record's first line.
        get_texts: Returns the text of the records at the given indices, for the rejected output.

    Attributes:
        is_skipped: Mask of the records that are not data, and are not reported.
        is_rejected: Mask of the invalid records.
        is_unmatched: Mask of the skipped records that are valid events, and are counted.
        event_times: Each record's time in Unix seconds, if the input schema has a time column.
        passthrough: A struct with each record's passthrough fields, if the input schema has any.
    """

    def __init__(self, line_indices: Array, get_texts: Callable[[Array], pa.Array]) -> None:
        record_count = len(line_indices)
        self.is_skipped = np.zeros(record_count, bool)
        self.is_rejected = np.zeros(record_count, bool)
        self.is_unmatched = np.zeros(record_count, bool)
        self.event_times: Array | None = None
        self.passthrough: pa.StructArray | None = None
        self._line_indices = line_indices.astype(np.int32)
        self._get_texts = get_texts
        self._reasons: list[str] = []
        # For each rejected record, an index into `_reasons`.
        self._reason_codes = np.zeros(record_count, np.int32)

    def reject_rows(self, mask: Array, reason: MessagePart) -> None:
        """Reject the records in `mask`. One that is already rejected keeps its first reason."""
        if mask.any():
            self._reason_codes[mask & ~self.is_rejected] = len(self._reasons)
            self._reasons.append(str(reason))
            self.is_rejected |= mask

    def reject_invalid_rows(self, errors: Iterable[tuple[Array, MessagePart]]) -> None:
        """Call `reject_rows` with each mask and reason in `errors`."""
        for mask, reason in errors:
            self.reject_rows(mask, reason)

    def skip_rows(self, mask: Array) -> None:
        """Skip the records in `mask` that are not already rejected."""
        self.is_skipped |= mask & ~self.is_rejected

    def skip_unmatched_events(self, mask: Array) -> None:
        """Skip and count the records in `mask` that are not already skipped or rejected."""
        self.is_unmatched |= mask & ~self.is_skipped & ~self.is_rejected
        self.skip_rows(mask)

    def split_valid_rows(
        self, names: pa.Array, matrix: Matrix, ids: pa.Array | None, labels: pa.Array | None
    ) -> tuple[Rows, RejectedRecords]:
        """Return the valid rows and the rejected records.

        Args:
            names: The column names.
            matrix: Shape (record_count, column_count), including skipped and rejected records.
            ids: Each record's row id, or None if the input has none.
            labels: Each record's label, or None if the input has none.
        """
        ids = self._validate_text_field(ids)
        labels = self._validate_text_field(labels)
        rows = Rows(
            names, matrix, ids, labels, self._line_indices, self.event_times, self.passthrough
        )
        is_excluded = self.is_skipped | self.is_rejected
        if is_excluded.any():
            rows = rows.take(np.flatnonzero(~is_excluded))

        rejected_indices = np.flatnonzero(self.is_rejected & ~self.is_skipped)
        reasons = pa.array(self._reasons, pa.string()).take(self._reason_codes[rejected_indices])
        return rows, RejectedRecords(
            self._line_indices[rejected_indices],
            self._get_texts(rejected_indices),
            reasons,
            self._line_indices[self.is_unmatched],
        )

    def _validate_text_field(self, values: pa.Array | None) -> pa.Array:
        """Reject the records whose value is invalid text. Return `values`, or nulls for None."""
        if values is None:
            return pa.nulls(len(self._line_indices), pa.string())
        self.reject_invalid_rows(find_invalid_text(values))
        return values


def find_invalid_text(strings: pa.Array) -> ValidationErrors:
    """Yield a mask of the strings with control characters or invalid UTF-8, if any may exist."""
    if strings.null_count == len(strings):
        return
    text, _ = get_bytes_and_offsets(strings)
    # The range of byte values rules out most input, much faster than the regular expression.
    if len(text) and (text.min() < ord(" ") or text.max() >= REPLACEMENT_CHARACTER_FIRST_BYTE):
        reason = Message("is not readable text; check ", Setting("encoding"))
        yield match_regex(strings, INVALID_CHARACTER_PATTERN), reason
