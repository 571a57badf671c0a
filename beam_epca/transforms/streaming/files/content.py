"""Identifying the content of a watched file, which may be renamed, truncated or compressed."""

import os
import shutil
import weakref
import zlib
from functools import cached_property
from tempfile import NamedTemporaryFile
from typing import IO, NamedTuple

from beam_epca.beam_io import storage
from beam_epca.data.schema import LINE_CONTAINERS, InputSchema
from beam_epca.errors import InputError
from beam_epca.io.filesystem import get_canonical_path
from beam_epca.io.readers import can_split
from beam_epca.io.text_files import (
    DECOMPRESSION_ERRORS,
    get_compression,
    is_storage_failure,
    open_decompressed,
)
from beam_epca.transforms.streaming.files.rotation import remove_compression_suffix

# A checksum covers this many bytes at the start of a file, and as many at the end of a prefix.
CHECKSUM_BYTES = 2**16


class Fingerprint(NamedTuple):
    """The size of a prefix of a file, and the CRC-32 of the head and the tail of that prefix."""

    size: int
    checksum: int


class FileContent:
    """The bytes of a watched file.

    Args:
        path: The file.
        is_archive: Whether the file was compressed after its segments were recorded. Their offsets
            then refer to the decompressed bytes, which are copied to a temporary file on first use.
    """

    def __init__(self, path: str, is_archive: bool = False) -> None:
        self.path = path
        self.is_archive = is_archive

    @property
    def name(self) -> str:
        """The path to give to a parser, which decompresses according to the suffix."""
        return remove_compression_suffix(self.path) if self.is_archive else self.path

    def open_stream(self) -> IO[bytes]:
        """Open the content. Raise `InputError` if it is missing or cannot be decompressed."""
        return storage.open_input(self._decompressed_path if self.is_archive else self.path)

    def read_size(self) -> int:
        """Return the current size in bytes."""
        with self.open_stream() as file:
            return file.seek(0, os.SEEK_END)

    def compute_fingerprint(self, size: int) -> Fingerprint | None:
        """Return the fingerprint of the first `size` bytes, or None if there are fewer."""
        byte_count = min(size, CHECKSUM_BYTES)
        with self.open_stream() as file:
            head = file.read(byte_count)
            tail = head
            if size > byte_count:
                file.seek(size - byte_count)
                tail = file.read(byte_count)
        return Fingerprint(size, zlib.crc32(head + tail)) if len(tail) == byte_count else None

    def has_prefix(self, fingerprint: Fingerprint) -> bool:
        """Return whether the file is readable, and starts with the bytes of `fingerprint`."""
        try:
            return self.compute_fingerprint(fingerprint.size) == fingerprint
        except (InputError, FileNotFoundError):
            return False

    @cached_property
    def _decompressed_path(self) -> str:
        temp_file = NamedTemporaryFile(prefix="beam-epca-")  # noqa: SIM115
        weakref.finalize(self, temp_file.close)
        with storage.open_input(self.path) as file:
            try:
                shutil.copyfileobj(open_decompressed(file, self.path), temp_file)
            except DECOMPRESSION_ERRORS as error:
                if is_storage_failure(error):
                    raise
                raise InputError(f"{self.path} cannot be decompressed ({error})") from None
        temp_file.flush()
        return temp_file.name


def is_archive_of(path: str, original_path: str) -> bool:
    """Return whether `path` is compressed, although the canonical `original_path` was not."""
    return bool(get_compression(get_canonical_path(path))) and not get_compression(original_path)


def is_appendable(path: str, schema: InputSchema) -> bool:
    """Return whether lines that are appended to the file can be read without the previous ones."""
    return schema.container in LINE_CONTAINERS and can_split(path, schema)
