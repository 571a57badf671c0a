"""Parsing the recorded segments of a watched file, even if it is rotated before or meanwhile."""

import logging
import os
import uuid
from collections.abc import Iterator
from itertools import islice

from beam_epca.beam_io.listing import list_input
from beam_epca.data.arrays import iter_slices
from beam_epca.data.blocks import SourceRange
from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError, StorageError
from beam_epca.io.filesystem import escape_glob, join_path
from beam_epca.io.readers import read_file_ranges
from beam_epca.io.text_files import FileRange, read_text_chunks
from beam_epca.settings import WindowSettings
from beam_epca.transforms.streaming.files.content import FileContent, is_appendable, is_archive_of
from beam_epca.transforms.streaming.files.ledger_store import FileSegment
from beam_epca.transforms.streaming.files.rotation import get_base_path, list_unrotated_paths
from beam_epca.transforms.streaming.windows import ParsedBatch, WindowedBlock

# A rotation has several steps, and each can move the file again while it is being searched for.
MAX_READ_ATTEMPTS = 5

logger = logging.getLogger("beam_epca.stream")


class _ContentMissingError(Exception):
    """The bytes of a segment are no longer in the file that had them."""


class SegmentReader:
    """Reads segments of one file, in ascending order.

    The batches of a segment depend only on its bytes, whichever file now has them.

    Args:
        path: The path of the file when the segments were recorded.
        schema: The input schema.
        window_settings: The windows to assign the rows to.
        block_bytes: The approximate input size of each batch.
    """

    def __init__(
        self, path: str, schema: InputSchema, window_settings: WindowSettings, block_bytes: int
    ) -> None:
        self.path = path
        self.schema = schema
        self.window_settings = window_settings
        self.block_bytes = block_bytes
        self._content: FileContent | None = None
        # The end of the last segment that was read, and the number of lines before it.
        self._offset = 0
        self._line_count = 0

    def read_segment(self, segment: FileSegment) -> Iterator[WindowedBlock]:
        """Yield the blocks of `segment`. An unreadable file gives one rejected record."""
        try:
            for batch_index, batch in enumerate(self._iter_batches(segment)):
                yield from batch.assign_windows(segment.key, batch_index, self.window_settings)
        except InputError as error:
            logger.warning("%s is rejected: %s", self.path, error)
            source_range = SourceRange(self.path, offset=0, line_count=1)
            rejected_batch = ParsedBatch.from_rejected_texts(
                [""], str(error), segment.arrival_time, (source_range,)
            )
            # A random key leaves the segment uncommitted, so that a restart retries it.
            yield from rejected_batch.assign_windows(uuid.uuid4().hex, 0, self.window_settings)

    def _iter_batches(self, segment: FileSegment) -> Iterator[ParsedBatch]:
        """Yield each batch of `segment` once, and continue in another file if this one moves."""
        batch_count = 0
        for attempt_number in range(1, MAX_READ_ATTEMPTS + 1):
            try:
                for batch in islice(self._iter_verified_batches(segment), batch_count, None):
                    yield batch
                    batch_count += 1
                return
            except _ContentMissingError:
                continue
            except StorageError:
                # A request also fails if its object is replaced during the read.
                if attempt_number == MAX_READ_ATTEMPTS:
                    raise
        raise InputError(
            f"{self.path} was removed, replaced or made unreadable before its bytes "
            f"{segment.start} to {segment.stop} were read; keep each file until its windows are "
            "written"
        )

    def _iter_verified_batches(self, segment: FileSegment) -> Iterator[ParsedBatch]:
        """Yield each batch after checking that the file still has the bytes of `segment`."""
        content = self._find_content(segment)
        last_range = None
        try:
            for batch in self._parse_segment(content, segment):
                _check_content(content, segment)
                yield batch
                last_range = batch.source_ranges[-1]
        except (InputError, OSError):
            _check_content(content, segment)
            raise
        # A truncation would have ended the batches early.
        _check_content(content, segment)
        if last_range is not None:
            self._offset = segment.stop
            self._line_count = last_range.first_line + last_range.line_count - 1

    def _find_content(self, segment: FileSegment) -> FileContent:
        """Return the content that has the bytes of `segment`, or raise `_ContentMissingError`."""
        if self._content is not None and self._content.has_prefix(segment.fingerprint):
            return self._content
        for path in self._iter_possible_paths():
            content = FileContent(path, is_archive_of(path, segment.file_id.original_path))
            if content.has_prefix(segment.fingerprint):
                self._content = content
                return content
        raise _ContentMissingError

    def _iter_possible_paths(self) -> Iterator[str]:
        """Yield the recorded path, and then those that rotation may have moved the file to."""
        yield self.path
        base_path = get_base_path(self.path)
        directory, name = os.path.split(base_path)
        pattern = escape_glob(join_path(directory, name.partition(".")[0])) + "*"
        files = list_input([pattern], required=False)
        for file in sorted(files, key=lambda file: -file.modified_time):
            if file.path != self.path and base_path in list_unrotated_paths(file.path):
                yield file.path

    def _parse_segment(self, content: FileContent, segment: FileSegment) -> Iterator[ParsedBatch]:
        """Yield the batches of `segment`, with line numbers from the start of its file."""
        name = content.name
        file_ranges = [FileRange(name)]
        previous_line_count = self._line_count
        if is_appendable(name, self.schema):
            for file_range in self._split_byte_range(name, self._offset, segment.start):
                previous_line_count += self._count_lines(content, file_range)
            file_ranges = self._split_byte_range(name, segment.start, segment.stop)
        elif self.schema.container != "parquet":
            # A truncated file must fail before it yields a row, since it may be delivered again.
            self._count_lines(content, FileRange(name))

        for file_range in file_ranges:
            parsed_blocks = read_file_ranges(
                [file_range], self.schema, lambda _name: content.open_stream(), self.block_bytes
            )
            for rows, rejected, source_ranges in parsed_blocks:
                numbered_ranges = []
                for source_range in source_ranges:
                    numbered_ranges.append(
                        source_range._replace(
                            source=content.path, first_line=previous_line_count + 1
                        )
                    )
                    previous_line_count += source_range.line_count
                yield ParsedBatch(
                    rows, rejected, self.schema, segment.arrival_time, tuple(numbered_ranges)
                )

    def _split_byte_range(self, name: str, start: int, stop: int) -> list[FileRange]:
        return [
            FileRange(name, start + byte_slice.start, start + byte_slice.stop)
            for byte_slice in iter_slices(stop - start, self.block_bytes)
        ]

    def _count_lines(self, content: FileContent, file_range: FileRange) -> int:
        with content.open_stream() as file:
            chunks = read_text_chunks(file, file_range, self.schema.encoding)
            return sum(chunk.data.count(b"\n") for chunk in chunks)


def _check_content(content: FileContent, segment: FileSegment) -> None:
    if not content.has_prefix(segment.fingerprint):
        raise _ContentMissingError
