"""Reading a bounded sample of the input's lines, from which the input schema is inferred."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import IO

import numpy as np
import pyarrow as pa

from beam_epca.data.arrays import Array
from beam_epca.errors import InputError, Setting
from beam_epca.io.parsers.records import count_fields, covers_complete_rows, join_quoted
from beam_epca.io.schema_inference.line_fields import MAX_INSPECTED_LINES
from beam_epca.io.schema_inference.unsupported_syntax import (
    MAX_SIGNATURE_BYTES,
    check_file_signature,
)
from beam_epca.io.text_files import (
    FileRange,
    InputFile,
    TextChunk,
    is_splittable,
    read_text_chunks,
    split_lines,
)

# The delimiters of the dialects in which a quoted field can contain a line break.
QUOTABLE_DELIMITERS = "\t;|,"
SAMPLE_BYTES = 2**20
# Files are often sorted, for example by label, so a large file is sampled at several offsets.
RANGES_PER_FILE = 4
# Header detection needs rows, so the head of a file has this many lines, however long they are.
MIN_HEAD_LINES = 8
# The same minimum, for a head that exceeds `SampleLimits.long_head_bytes`.
MIN_LONG_HEAD_LINES = 3
# A chunk ends at a line break, so this fraction of the requested bytes counts as a full range.
MIN_RANGE_FILL_FRACTION = 0.9
# A file is binary, or has another encoding, if more of its lines than this contain a NUL.
MAX_NUL_LINE_FRACTION = 0.25


@dataclass(frozen=True)
class SampleLimits:
    """The size of a sample.

    Attributes:
        byte_count: The approximate number of bytes to read, over all files.
        line_count: The approximate number of lines to keep, over all files.
        max_files: The maximum number of files to read.
        long_head_bytes: The size above which the head of a file needs only `MIN_LONG_HEAD_LINES`.
    """

    byte_count: int = SAMPLE_BYTES
    line_count: int = 2_000
    max_files: int = 16
    long_head_bytes: int = 2**23

    def divide(self, part_count: int) -> "SampleLimits":
        """Return the limits for each of `part_count` equal parts of the sample."""
        return replace(
            self, byte_count=self.byte_count // part_count, line_count=self.line_count // part_count
        )


DEFAULT_LIMITS = SampleLimits()


@dataclass(frozen=True)
class FileSample:
    """Sampled records of one file.

    Attributes:
        path: The path of the file.
        lines: The records in file order, starting with the first, without line terminators.
        is_complete: Whether these are all records of the file, and every input file was sampled.
        has_quoted_line_breaks: Whether a quoted field spans several lines.
    """

    path: str
    lines: list[str]
    is_complete: bool
    has_quoted_line_breaks: bool


def sample_files(
    files: list[InputFile],
    open_file: Callable[[str], IO[bytes]],
    encoding: str,
    multiline: bool | None = None,
    limits: SampleLimits = DEFAULT_LIMITS,
) -> list[FileSample]:
    """Return samples of evenly spaced, non-empty text files.

    Args:
        files: All input files.
        open_file: Opens a path for binary reading.
        encoding: The text encoding of the files.
        multiline: If False, lines inside a quoted field are not joined into one record.
        limits: The total size of the samples.

    Raises:
        InputError: If a sampled file is not text in `encoding`, or has an unsupported format.
    """
    files = [file for file in files if file.size]
    selected_files = select_sample_files(files, limits.max_files)
    samples = []
    for file in selected_files:
        with open_file(file.path) as stream:
            check_file_signature(file.path, stream.read(MAX_SIGNATURE_BYTES))
            stream.seek(0)
            file_limits = limits.divide(len(selected_files))
            sample = _sample_file(stream, file, encoding, multiline, file_limits)
        _check_is_text(sample, encoding)
        if len(selected_files) < len(files):
            sample = replace(sample, is_complete=False)
        samples.append(sample)
    return samples


def select_sample_files(files: list[InputFile], max_files: int) -> list[InputFile]:
    """Return up to `max_files` evenly spaced files, including the first and the last."""
    indices = np.linspace(0, len(files) - 1, min(len(files), max_files)).astype(int)
    return [files[index] for index in np.unique(indices)]


def _sample_file(
    stream: IO[bytes], file: InputFile, encoding: str, multiline: bool | None, limits: SampleLimits
) -> FileSample:
    range_starts = []
    if is_splittable(file.path, encoding) and file.size > limits.byte_count:
        limits = limits.divide(RANGES_PER_FILE)
        last_start = file.size - limits.byte_count
        range_starts = np.linspace(0, last_start, RANGES_PER_FILE).astype(int).tolist()[1:]

    # Garbage collection of this generator closes `stream`, so it must outlive the reads below.
    head_chunks = read_text_chunks(stream, FileRange(file.path), encoding, limits.byte_count)
    head, is_exhausted = _read_head(head_chunks, limits)
    texts = [head]
    for start in range_starts:
        if start >= len(head):
            file_range = FileRange(file.path, start, start + limits.byte_count)
            texts += [chunk.data for chunk in read_text_chunks(stream, file_range, encoding)]

    delimiters = "" if multiline is False else QUOTABLE_DELIMITERS
    record_arrays = [
        join_quoted(split_lines(text), delimiters, _is_single_record).texts for text in texts
    ]
    has_quoted_line_breaks = any(
        len(records) < text.count(b"\n") for records, text in zip(record_arrays, texts, strict=True)
    )
    if has_quoted_line_breaks:
        # Any range but the head may start inside a quoted field.
        record_arrays = record_arrays[:1]
    lines = [line for records in record_arrays for line in _subsample(records, limits.line_count)]
    is_complete = is_exhausted and not range_starts and len(record_arrays[0]) < limits.line_count
    return FileSample(file.path, lines, is_complete, has_quoted_line_breaks)


def _read_head(chunks: Iterator[TextChunk], limits: SampleLimits) -> tuple[bytes, bool]:
    """Return the first lines of a file, and whether `chunks` ended before the limits applied."""
    head = b""
    for chunk in chunks:
        head += chunk.data
        min_lines = MIN_HEAD_LINES if len(head) <= limits.long_head_bytes else MIN_LONG_HEAD_LINES
        is_full = len(head) >= MIN_RANGE_FILL_FRACTION * limits.byte_count
        if is_full and head.count(b"\n") >= min_lines:
            return head, False
    return head, True


def _subsample(records: pa.Array, line_count: int) -> list[str]:
    """Return about `line_count` records: half from the start, and the others evenly spaced."""
    head_count = line_count // 2
    step = 1 + 2 * (len(records) // line_count)
    indices = np.r_[: min(head_count, len(records)), head_count : len(records) : step]
    return [line.removesuffix("\n") for line in records.take(indices.astype(int)).to_pylist()]


def _is_single_record(lines: pa.Array, first_indices: Array, last_indices: Array) -> Array:
    """Return whether each range of `lines` is one record, and not rows between stray quotes.

    The dialect is not known yet, so the delimiter and the field count are estimates.
    """
    text = "".join(lines[:MAX_INSPECTED_LINES].to_pylist())
    delimiter = max(QUOTABLE_DELIMITERS, key=text.count)
    # Too high an estimate only joins sampled lines; the parser knows the true count.
    field_count = int(count_fields(lines, delimiter).max())
    if field_count < 2:
        return np.ones(len(first_indices), bool)
    return ~covers_complete_rows(lines, first_indices, last_indices, delimiter, field_count)


def _check_is_text(sample: FileSample, encoding: str) -> None:
    nul_line_count = sum("\0" in line for line in sample.lines)
    if nul_line_count > MAX_NUL_LINE_FRACTION * len(sample.lines):
        raise InputError(
            f"{sample.path} is not {encoding} text. Pass its encoding, as in ",
            Setting("encoding", "utf-16"),
            "; a compressed file's name must end in .gz, .bz2, .xz or .zst; "
            "and all files of one job must be text, or all Parquet",
        )
