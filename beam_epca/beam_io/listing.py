"""Expanding input paths, directories and globs to a list of files."""

import logging
import math
import os
import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain

from beam_epca.beam_io.storage import BEAM_FILE_SYSTEM, check_scheme, get_file_system
from beam_epca.errors import InputError, StorageError
from beam_epca.io.filesystem import (
    RECURSIVE_WILDCARD,
    escape_glob,
    get_canonical_path,
    is_local,
    join_path,
)
from beam_epca.io.local_filesystem import FileMatcher
from beam_epca.io.text_files import InputFile

# Names such as _SUCCESS and .DS_Store are metadata, not input.
HIDDEN_PREFIXES = ("_", ".")
# For each transactional table format, files that exist below the table's root directory.
TABLE_METADATA = {
    "Delta Lake": ("_delta_log", "*.json"),
    "Apache Iceberg": ("metadata", "*.metadata.json"),
    "Apache Hudi": (".hoodie", "hoodie.properties"),
}
# Each check of a directory on an object store costs several requests.
MAX_REMOTE_TABLE_CHECKS = 16


def list_input(
    patterns: Iterable[str], exclude: Iterable[str] = (), required: bool = True
) -> list[InputFile]:
    """Return the files that these paths, directories and globs name, each once, in order.

    Args:
        patterns: Local paths or URIs.
        exclude: Files and directories to omit where a directory or a glob includes them. An
            entry that ends in `*` is a prefix.
        required: If false, as for a watched directory, a pattern may match nothing, and a
            directory that cannot be listed is logged and skipped.

    Raises:
        InputError: If a required pattern matches nothing or cannot be listed, or if a file
            belongs to a Delta Lake, Iceberg or Hudi table.
    """
    files_by_path: dict[str, InputFile] = {}
    excluded_prefixes = tuple(
        re.sub(r"\*[/\\]$", "", join_path(get_canonical_path(path), "")) for path in exclude
    )
    for pattern in patterns:
        check_scheme(pattern)
        if is_local(pattern):
            files = _expand_local_pattern(pattern, required)
        else:
            try:
                files = _expand_remote_pattern(pattern)
            except PermissionError as error:
                raise InputError(f"{pattern} cannot be listed: {error.strerror}") from None
        if required and not files:
            raise InputError(f"no input file matches {pattern}")
        _reject_transactional_tables(files)
        for file in sorted(files):
            path = get_canonical_path(file.path)
            is_excluded = join_path(path, "").startswith(excluded_prefixes)
            if file.path == pattern or not is_excluded:
                files_by_path.setdefault(path, file)
    return list(files_by_path.values())


def _expand_local_pattern(pattern: str, required: bool) -> list[InputFile]:
    if not pattern:
        return []
    if os.path.exists(pattern) and not (os.path.isfile(pattern) or os.path.isdir(pattern)):
        raise InputError(f"{pattern} is a pipe or a device; save the data to a file first")

    def report_error(error: OSError) -> None:
        message = (
            f"{error.filename} cannot be read ({error.strerror}); correct its permissions or "
            "link target, or move it out of the input"
        )
        if required:
            raise InputError(message)
        _log_warning_once(message)

    drive, path = os.path.splitdrive(pattern)
    path = path.replace(os.sep, "/")
    root = drive + os.sep if path.startswith("/") else drive
    # `**.txt` is short for `**/*.txt`.
    components = re.sub(r"(?<![^/])\*\*(?=[^/])", "**/*", path).split("/")
    # As in a shell, a glob may match directories, whose files are all input.
    components = [*filter(None, components), RECURSIVE_WILDCARD]
    return list(FileMatcher(HIDDEN_PREFIXES, report_error).match_files(root, components))


@lru_cache
def _log_warning_once(message: str) -> None:
    logging.getLogger("beam_epca.stream").warning("%s", message)


def _expand_remote_pattern(pattern: str) -> list[InputFile]:
    # An object or a prefix that exists is literal, even if it contains [ or *.
    if not pattern.endswith("/"):
        files = BEAM_FILE_SYSTEM.match_files(escape_glob(pattern))
        if files:
            return files
    files_by_name = BEAM_FILE_SYSTEM.list_files(pattern)
    if files_by_name or escape_glob(pattern) == pattern:
        return [file for name, file in files_by_name.items() if not _is_hidden(name)]

    # Hidden names are omitted only below the literal directory at the start of the pattern.
    prefix = os.path.dirname(re.split(r"[\[*?]", pattern)[0])
    directory, name = pattern.rsplit("/", 1)
    if directory != prefix and BEAM_FILE_SYSTEM.list_files(directory):
        prefix = directory
        pattern = f"{escape_glob(directory)}/{name}"
    # Beam's `**/` matches one or more levels, and a shell's also matches none.
    globs = {pattern, pattern.replace("/**/", "/")}
    globs |= {join_path(glob, RECURSIVE_WILDCARD) for glob in globs}
    matches = chain.from_iterable(map(BEAM_FILE_SYSTEM.match_files, globs))
    return [file for file in matches if not _is_hidden(file.path.removeprefix(prefix))]


def _is_hidden(relative_path: str) -> bool:
    return any(part.startswith(HIDDEN_PREFIXES) for part in relative_path.split("/"))


def _reject_transactional_tables(files: list[InputFile]) -> None:
    """Raise `InputError` if a Parquet file belongs to a table whose log selects its files."""
    directories = {os.path.dirname(file.path) for file in files if file.path.endswith(".parquet")}
    roots = sorted(set(chain.from_iterable(map(_list_possible_roots, directories))), key=len)
    if roots and not is_local(roots[0]):
        stride = math.ceil(len(roots) / MAX_REMOTE_TABLE_CHECKS)
        roots = roots[::stride]
    for root in roots:
        file_system = get_file_system(root)
        for table_format, (subdirectory, pattern) in TABLE_METADATA.items():
            try:
                metadata_files = file_system.list_files(join_path(root, subdirectory), pattern)
            except StorageError:
                raise
            except OSError:
                # Permission to read the input need not extend to its parent directory.
                continue
            if metadata_files:
                raise InputError(
                    f"{root} is a table in {table_format} format. Its directory also holds files "
                    "that were removed from the table, so reading them would repeat or restore "
                    "rows. Export the current snapshot as plain Parquet to another directory, "
                    "and read that"
                )


def _list_possible_roots(directory: str) -> list[str]:
    """Return the directories that could be the root of a table with a data file in `directory`."""
    # Strip Hive partition levels such as /year=2026/day=3.
    directory = re.sub(r"(/[^/]+=[^/]*)+$", "", get_canonical_path(directory).replace(os.sep, "/"))
    # Data files may be below a generated prefix; Iceberg's are anywhere below `data/`.
    roots = [directory, os.path.dirname(directory), directory.rpartition("/data/")[0]]
    return [root for root in roots if root and not root.endswith(":")]
