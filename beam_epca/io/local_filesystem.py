"""The local `FileSystem`, and glob expansion on it."""

import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from threading import Lock
from typing import IO, NamedTuple

import pyarrow as pa

from beam_epca.io.filesystem import RECURSIVE_WILDCARD, FileSystem
from beam_epca.io.text_files import InputFile

# Path prefixes at which this process creates no more files; see `FileSystem.abandon_path`.
_ABANDONED_PATHS: set[str] = set()
# Keeps a directory from being deleted or abandoned between `makedirs` and the creation of a file.
_CREATE_LOCK = Lock()


class LocalFileSystem(FileSystem):
    """Local files, through Arrow's native streams, which are faster than Python's."""

    def open_file(self, path: str) -> pa.NativeFile:
        return pa.OSFile(path)

    def open_stream(self, path: str) -> IO[bytes]:
        return open(path, "rb")

    def map_file(self, path: str) -> pa.NativeFile:
        # Windows cannot delete a file while any array refers to its mapping.
        return super().map_file(path) if os.name == "nt" else pa.memory_map(path)

    def create_file(self, path: str) -> pa.NativeFile:
        with _CREATE_LOCK:
            if path.startswith(tuple(_ABANDONED_PATHS)):
                raise OSError(f"{path} belongs to a run that has ended")
            self.create_directory(os.path.dirname(os.path.abspath(path)))
            return pa.OSFile(path, "wb")

    def create_directory(self, directory: str) -> None:
        os.makedirs(directory or os.curdir, exist_ok=True)

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def list_files(self, directory: str, pattern: str = RECURSIVE_WILDCARD) -> dict[str, InputFile]:
        prefix = os.path.join(directory, "")
        files = FileMatcher().match_files(prefix, pattern.split("/"))
        return {file.path.removeprefix(prefix).replace(os.sep, "/"): file for file in files}

    def list_directories(self, directory: str) -> list[str]:
        if not os.path.isdir(directory):
            return []
        names = os.listdir(directory)
        return sorted(name for name in names if os.path.isdir(os.path.join(directory, name)))

    def move_files(self, targets_by_source: Mapping[str, str]) -> None:
        for directory in set(map(os.path.dirname, targets_by_source.values())):
            self.create_directory(directory)
        for source, target in targets_by_source.items():
            os.replace(source, target)

    def delete_files(self, paths: Iterable[str]) -> None:
        for path in paths:
            with suppress(FileNotFoundError):
                os.remove(path)

    def delete_directory(self, directory: str) -> None:
        shutil.rmtree(directory, ignore_errors=True)

    def delete_empty_directories(self, *directories: str) -> None:
        for directory in directories:
            with _CREATE_LOCK, suppress(OSError):
                os.rmdir(directory)

    def abandon_path(self, path: str) -> None:
        with _CREATE_LOCK:
            _ABANDONED_PATHS.add(path)
        self.delete_directory(path)
        with suppress(OSError):
            os.remove(path)

    def sync_files(self, paths: Iterable[str]) -> None:
        # Windows syncs only a file that is open for writing, and cannot open a directory.
        is_windows = os.name == "nt"
        for path in filter(os.path.isfile, paths) if is_windows else paths:
            descriptor = os.open(path or os.curdir, os.O_RDWR if is_windows else os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def start_writeback(self, path: str) -> None:
        if not hasattr(os, "posix_fadvise"):
            return
        with open(path, "rb") as file:
            # On Linux, this starts asynchronous writeback of dirty pages, and evicts clean ones.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


LOCAL_FILE_SYSTEM = LocalFileSystem()


def _raise_error(error: OSError) -> None:
    raise error


class FileMatcher(NamedTuple):
    """Expands glob patterns one path component at a time, and follows symbolic links.

    `os.walk` and `glob` omit a directory that cannot be read, and `os.walk` also omits a symlinked
    one. Either would drop input rows without an error.

    Attributes:
        hidden_prefixes: A wildcard does not match a name that starts with one of these.
        on_error: Called for a directory that cannot be listed, or a link that has no target.
    """

    hidden_prefixes: tuple[str, ...] = ()
    on_error: Callable[[OSError], None] = _raise_error

    def match_files(
        self, path: str, components: Sequence[str], ancestors: frozenset[str] = frozenset()
    ) -> Iterator[InputFile]:
        """Yield the regular files below `path` whose relative path matches `components`.

        A component that names an existing entry is literal, even if it contains `[` or `*`.
        `**` matches zero or more levels. `ancestors` holds the real paths of the directories
        that `**` has entered, so that a cycle of links ends.
        """
        if not components:
            yield from self._stat_file(path)
            return
        component, *remaining = components
        if component == RECURSIVE_WILDCARD:
            yield from self.match_files(path, remaining, ancestors)
            if os.path.isdir(path or os.curdir) and os.path.realpath(path) not in ancestors:
                ancestors |= {os.path.realpath(path)}
                for child in self._list_children(path, "*"):
                    yield from self.match_files(child, components, ancestors)
            return
        literal_path = os.path.join(path, component)
        if os.path.lexists(literal_path):
            children = [literal_path]
        else:
            children = self._list_children(path, component)
        for child in children:
            yield from self.match_files(child, remaining, ancestors)

    def _list_children(self, directory: str, pattern: str) -> list[str]:
        try:
            names = os.listdir(directory or os.curdir)
        except OSError as error:
            # Windows does not raise `NotADirectoryError` for every regular file.
            if not os.path.isfile(directory):
                self._report_error(directory, error)
            return []
        return [
            os.path.join(directory, name)
            for name in names
            if fnmatchcase(name, pattern) and not name.startswith(self.hidden_prefixes)
        ]

    def _stat_file(self, path: str) -> Iterator[InputFile]:
        try:
            status = os.stat(path or os.curdir)
        except OSError as error:
            self._report_error(path, error)
            return
        if stat.S_ISREG(status.st_mode):
            yield InputFile(path, status.st_size, status.st_mtime)

    def _report_error(self, path: str, error: OSError) -> None:
        # A pattern may reach a regular file, or an entry that was deleted during the listing.
        is_deleted = isinstance(error, FileNotFoundError) and not os.path.islink(path)
        if not is_deleted and not isinstance(error, NotADirectoryError):
            self.on_error(error)
