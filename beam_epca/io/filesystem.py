"""The `FileSystem` interface, and functions on paths.

A path is a local path or a URI such as `s3://bucket/key`. There are three implementations:

- `io.local_filesystem.LocalFileSystem`, for local paths.
- `io.arrow_filesystem.ArrowFileSystem`, for object stores in code that must not import Beam.
- `beam_io.storage.BeamFileSystem`, for object stores with a pipeline's credentials.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import IO

import pyarrow as pa

from beam_epca.errors import InputError
from beam_epca.io.text_files import InputFile

RECURSIVE_WILDCARD = "**"
# The supported URI schemes, each with the extra of Beam that installs its client.
EXTRAS_BY_SCHEME = {"gs": "gcp", "s3": "aws"}
# The environment variable with the URL of a GCS emulator, as Google's client libraries define it.
GCS_EMULATOR_VARIABLE = "STORAGE_EMULATOR_HOST"
# How long a GCS client retries one request.
GCS_RETRY_SECONDS = 120
# The rule by which Beam tells a URI from a local path.
_URI_SCHEME = re.compile(r"\s*[a-zA-Z][-a-zA-Z0-9+.]*://")


class FileSystem(ABC):
    """File operations on one type of storage.

    No path is treated as a glob, and nothing is compressed or decompressed. The default methods
    suit an object store, which has no directories and needs no `fsync`.

    Reading a missing file raises `FileNotFoundError`, and denied access `PermissionError`. Any
    other failed request to an object store raises `StorageError`, after retries if it is transient.
    """

    @abstractmethod
    def open_file(self, path: str) -> pa.NativeFile:
        """Open `path` for random access by Arrow. Raise `FileNotFoundError` if it is missing."""

    @abstractmethod
    def open_stream(self, path: str) -> IO[bytes]:
        """Open the existing file `path` as a binary Python stream."""

    @abstractmethod
    def create_file(self, path: str) -> pa.NativeFile:
        """Open `path` for writing, replacing any existing file and creating its parents."""

    @abstractmethod
    def exists(self, path: str) -> bool:
        """Return whether `path` exists. On an object store, a mere prefix does not."""

    @abstractmethod
    def list_files(self, directory: str, pattern: str = RECURSIVE_WILDCARD) -> dict[str, InputFile]:
        """Return the files below `directory`, keyed by their relative, `/`-separated path.

        Args:
            directory: If it does not exist, the result is empty.
            pattern: A glob for the relative path. `*` matches within one level, and `**` alone
                matches every file.
        """

    @abstractmethod
    def move_files(self, targets_by_source: Mapping[str, str]) -> None:
        """Rename each source path to its target path, replacing any existing target."""

    @abstractmethod
    def delete_files(self, paths: Iterable[str]) -> None:
        """Delete those of the files `paths` that exist."""

    def map_file(self, path: str) -> pa.NativeFile:
        """Return the entire file in memory, so that Arrow reads it without further copies."""
        return pa.BufferReader(self.read_bytes(path))

    def read_bytes(self, path: str, max_bytes: int | None = None) -> bytes:
        """Return the content of the file `path`, or only its first `max_bytes`."""
        with self.open_stream(path) as file:
            return file.read() if max_bytes is None else file.read(max_bytes)

    def write_bytes(self, path: str, data: bytes) -> None:
        """Write `data` to `path`. A crash may leave the file truncated."""
        with self.create_file(path) as file:
            file.write(data)

    def write_atomically(self, path: str, data: bytes, temp_path: str) -> None:
        """Write `data` to `temp_path` and commit it, so that `path` is never truncated."""
        try:
            self.write_bytes(temp_path, data)
            self.commit_file(temp_path, path)
        except BaseException:
            with suppress(OSError):
                self.delete_files([temp_path])
            raise

    def commit_file(self, temp_path: str, path: str) -> None:
        """Replace `path` by the complete file `temp_path`, atomically and durably."""
        self.sync_files([temp_path])
        self.move_files({temp_path: path})
        self.sync_files([os.path.dirname(path)])

    def sync_files(self, paths: Iterable[str]) -> None:
        """Block until the files or directories `paths` are durable."""
        return

    def start_writeback(self, path: str) -> None:
        """Start making the file `path` durable, so that a later `sync_files` blocks for less."""
        return

    def create_directory(self, directory: str) -> None:
        """Create `directory` and its parents, unless they exist."""
        return

    def list_directories(self, directory: str) -> list[str]:
        """Return the names of the subdirectories of `directory`; none if it does not exist."""
        relative_paths = self.list_files(directory)
        return sorted({path.partition("/")[0] for path in relative_paths if "/" in path})

    def delete_directory(self, directory: str) -> None:
        """Delete `directory` recursively, if it exists."""
        self.delete_files(file.path for file in self.list_files(directory).values())

    def delete_empty_directories(self, *directories: str) -> None:
        """Delete, in order, each of `directories` that is empty."""
        return

    def abandon_path(self, path: str) -> None:
        """Delete the temporary directory `path` of a run that has ended.

        Beam's other threads keep running after a failure. The local file system therefore also
        rejects every later `create_file` at or below `path`, which may be a file there.
        """
        self.delete_directory(path)


def is_local(path: str) -> bool:
    """Return whether `path` is a local path rather than a URI."""
    return _URI_SCHEME.match(path) is None


def get_scheme(uri: str) -> str:
    """Return the scheme of `uri`, such as "s3"."""
    return uri.partition("://")[0]


def check_supported_uri(uri: str) -> None:
    """Raise `InputError` unless `uri` names a bucket of a supported object store."""
    scheme, _, location = uri.partition("://")
    if scheme not in EXTRAS_BY_SCHEME:
        raise InputError(
            f"{uri} is on an unsupported file system ({scheme}://); use a local path, gs:// or "
            "s3://. Copy the files there, or mount their file system on every worker"
        )
    if not location[:1].isalnum():
        raise InputError(f"{uri} names no bucket; write it as {scheme}://BUCKET/PATH")


def join_path(directory: str, *names: str) -> str:
    """Append `names` to a local path or a URI. An empty last name adds a trailing separator.

    Within a name, the separator is `/` on every operating system.
    """
    if is_local(directory):
        return os.path.join(directory, *(name.replace("/", os.sep) for name in names))
    path = directory
    for name in names:
        path = f"{path.rstrip('/')}/{name.lstrip('/')}"
    return path


def get_canonical_path(path: str) -> str:
    """Return a local `path` as an absolute path without symbolic links, and a URI unchanged."""
    return os.path.realpath(path) if is_local(path) else path


def is_inside(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or lies below it, after resolving symbolic links."""
    directory_prefix = join_path(get_canonical_path(directory), "")
    return join_path(get_canonical_path(path), "").startswith(directory_prefix)


def escape_glob(path: str) -> str:
    """Return a glob that matches only `path`."""
    return re.sub(r"[\[*?]", r"[\g<0>]", path)
