"""Read text files in chunks of complete lines, by byte range where the file is splittable."""

import codecs
import io
import lzma
import math
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from beam_epca.data.strings import find_bytes, split_at_offsets
from beam_epca.errors import InputError, Setting, StorageError

# The target size of the input of one row block.
BLOCK_BYTES = 8 * 2**20
# The minimum size of a partition and of a file's first range, which must contain any header.
MIN_BLOCK_BYTES = 64 * 2**10
# Limits the memory used for a file that has no line feeds.
MAX_LINE_BYTES = 64 * 2**20
# The codec for each file name suffix. Arrow has all but xz.
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
DECOMPRESSION_ERRORS = (OSError, EOFError, lzma.LZMAError)


class InputFile(NamedTuple):
    """A file's path, its size in bytes, and its modification time in Unix seconds."""

    path: str
    size: int
    modified_time: float = 0


class FileRange(NamedTuple):
    """The lines of a file that begin in the byte range [start, stop); all if `stop` is None."""

    path: str
    start: int = 0
    stop: int | None = None


class TextChunk(NamedTuple):
    """Consecutive complete lines of one file.

    Attributes:
        path: The file.
        offset: The byte offset of the first line, after any decompression and transcoding.
        data: The lines in UTF-8, each ending in a line feed.
    """

    path: str
    offset: int
    data: bytes


def is_splittable(path: str, encoding: str) -> bool:
    """Return whether a reader can start at any byte offset of the file."""
    return encoding == "utf-8" and get_compression(path) is None


def partition_files(
    files: list[InputFile],
    can_split: Callable[[str], bool],
    worker_count: int,
    block_bytes: int = BLOCK_BYTES,
) -> Iterator[list[FileRange]]:
    """Yield partitions of about equal size, splitting large files and grouping small ones.

    Args:
        files: The input, in order.
        can_split: Returns whether the file with this path can be read by byte range.
        worker_count: The target partition count is a multiple of this, to balance the load.
        block_bytes: The maximum target size of a partition.
    """
    total_bytes = sum(file.size for file in files)
    min_block_bytes = min(MIN_BLOCK_BYTES, block_bytes)
    partitions_per_worker = math.ceil(total_bytes / (worker_count * block_bytes))
    partition_count = max(worker_count * partitions_per_worker, 1)
    partition_bytes = max(math.ceil(total_bytes / partition_count), min_block_bytes)

    partition: list[FileRange] = []
    available_bytes = partition_bytes
    for file in files:
        is_split = can_split(file.path)
        start = 0
        while start < file.size:
            if is_split:
                # A file's first range has a minimum size, so that it contains all of any header.
                range_bytes = available_bytes if start else max(available_bytes, min_block_bytes)
                stop = min(start + range_bytes, file.size)
                partition.append(FileRange(file.path, start, stop))
            else:
                stop = file.size
                partition.append(FileRange(file.path))
            available_bytes -= stop - start
            start = stop
            if available_bytes <= 0:
                yield partition
                partition = []
                available_bytes = partition_bytes
    if partition:
        yield partition


def read_text_chunks(
    file: IO[bytes],
    file_range: FileRange,
    encoding: str,
    block_bytes: int = BLOCK_BYTES,
    max_line_bytes: int = MAX_LINE_BYTES,
) -> Iterator[TextChunk]:
    """Yield the lines of `file_range` in UTF-8, with line feeds and without a byte order mark.

    Args:
        file: The open file, not yet decompressed.
        file_range: A byte range, which gives at most one chunk, or an entire file.
        encoding: The file's encoding. A byte range requires UTF-8.
        block_bytes: The approximate size of each chunk of an entire file.
        max_line_bytes: How far a line may extend beyond the end of a chunk.

    Raises:
        InputError: If the file cannot be decompressed or decoded, or a line is too long.
    """
    path, start, stop = file_range
    try:
        if stop is None:
            chunks = _read_sequentially(file, path, encoding, block_bytes, max_line_bytes)
        else:
            chunks = _read_byte_range(file, path, start, stop, max_line_bytes)
        for offset, data in chunks:
            if offset == 0:
                data = data.removeprefix(codecs.BOM_UTF8)
            if b"\r" in data:
                data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if not data:
                continue
            if not data.endswith(b"\n"):
                data += b"\n"
            yield TextChunk(path, offset, data)
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding} text ({error}); check ", Setting("encoding")
        ) from None
    except DECOMPRESSION_ERRORS as error:
        if is_storage_failure(error) or not get_compression(path):
            raise
        raise InputError(f"{path} cannot be decompressed ({error}); copy it again") from None


def is_storage_failure(error: Exception) -> bool:
    """Return whether `error` came from the storage, rather than from Arrow decoding the data."""
    # Arrow reports corrupt data as an `OSError` too, but without an errno.
    return isinstance(error, StorageError) or bool(getattr(error, "errno", None))


def split_lines(data: bytes) -> pa.Array:
    """Return the lines of `data`, each with its line feed. Invalid UTF-8 becomes U+FFFD."""
    if not data.isascii():
        data = data.decode(errors="replace").encode()
    line_stops = find_bytes(np.frombuffer(data, np.uint8), lambda text: text == ord("\n")) + 1
    return split_at_offsets(data, line_stops)


def get_compression(path: str) -> str | None:
    """Return the name of the codec that the suffix of `path` denotes, if any."""
    return COMPRESSIONS.get(PurePosixPath(path).suffix.lower())


def open_decompressed(file: IO[bytes], path: str) -> pa.NativeFile:
    """Return the content of `file`, decompressed as the suffix of its `path` requires."""
    compression = get_compression(path)
    if compression == "xz":
        return pa.input_stream(lzma.LZMAFile(file))
    return pa.input_stream(file, compression=compression)


def _read_byte_range(
    file: IO[bytes], path: str, start: int, stop: int, max_line_bytes: int
) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and the bytes of the lines that begin in [start, stop), if there are any."""
    if start:
        # The line that contains byte `start - 1` belongs to a previous range, so skip it.
        file.seek(start - 1)
        start += len(file.readline(stop - start + 1)) - 1
    if start < stop:
        file.seek(start)
        yield start, _read_complete_lines(file, path, stop - start, max_line_bytes)


def _read_sequentially(
    file: IO[bytes], path: str, encoding: str, block_bytes: int, max_line_bytes: int
) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and the bytes of each chunk, decompressed and transcoded to UTF-8."""
    stream = open_decompressed(file, path)
    reader = io.BufferedReader(pa.transcoding_input_stream(stream, encoding, "utf-8"))
    offset = 0
    while data := _read_complete_lines(reader, path, block_bytes, max_line_bytes):
        yield offset, data
        offset += len(data)


def _read_complete_lines(file: IO[bytes], path: str, byte_count: int, max_line_bytes: int) -> bytes:
    """Return the next `byte_count` bytes, and the remainder of the line in which they end."""
    data = file.read(byte_count)
    if data.endswith(b"\n"):
        return data
    remainder = file.readline(max_line_bytes + 1)
    if len(remainder) > max_line_bytes:
        raise InputError(
            f"{path} has a line of over {max_line_bytes // 2**20} MB, which is the limit; "
            "each row must be a separate line that ends in a line feed"
        )
    return data + remainder
