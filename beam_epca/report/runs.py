"""Finding the completed runs in an output directory, and reading their files."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_epca.data.arrays import Array
from beam_epca.errors import InputError
from beam_epca.io.arrow_filesystem import resolve_uri
from beam_epca.io.filesystem import FileSystem, join_path
from beam_epca.io.model_files import COLUMNS_FILE
from beam_epca.io.output_names import MODEL_DIRECTORY, PRODUCT, SUMMARY_FILE, get_natural_sort_key

# A stream may have thousands of windows, and each request to an object store has a high latency.
READ_THREAD_COUNT = 16
# With a buffered reader, the first rows of a Parquet file cost only the pages that contain them.
PARQUET_BUFFER_BYTES = 2**20
# Other programs also write a summary.json. The product is the first key, so that this pattern
# matches a truncated file too.
SUMMARY_PREFIX = re.compile(rb'\s*\{\s*"product":\s*"%b"' % PRODUCT.encode())


@dataclass(frozen=True)
class Directory:
    """A directory, local or on an object store.

    Attributes:
        file_system: The file system that contains it.
        path: Its path in `file_system`.
    """

    file_system: FileSystem
    path: str

    @classmethod
    def from_uri(cls, uri: str) -> "Directory":
        """Return the directory at a local path or a URI."""
        return cls(*resolve_uri(uri))

    @property
    def name(self) -> str:
        """The last component of `path`."""
        return self.path.rpartition("/")[2]

    def get_path(self, relative_path: str) -> str:
        """Return the path in `file_system` of an entry of this directory."""
        return join_path(self.path, relative_path)

    def list_subdirectories(self) -> list["Directory"]:
        """Return the immediate subdirectories, in natural sort order."""
        names = sorted(self.file_system.list_directories(self.path), key=get_natural_sort_key)
        return [Directory(self.file_system, self.get_path(name)) for name in names]


@dataclass(frozen=True)
class Run:
    """The output of one completed job, partition or window.

    Attributes:
        directory: The directory that contains its summary.json.
        summary: The content of that file. docs/output.md describes the keys.
    """

    directory: Directory
    summary: dict[str, Any]

    @property
    def command(self) -> str:
        return self.summary["command"]

    @property
    def method(self) -> str:
        return self.summary.get("method", "pca")

    @property
    def weighting(self) -> str:
        """The weighting of the run's model. Release 0.2.1 stored none, and applied none."""
        return self.summary.get("settings", {}).get("weighting", "none")

    @property
    def has_model(self) -> bool:
        """Whether the run wrote a model. One that only scored rows with a saved model did not."""
        return f"{MODEL_DIRECTORY}/{COLUMNS_FILE}" in self.summary.get("files", ())

    @property
    def has_components(self) -> bool:
        return bool(self.summary.get("eigenvalues"))

    @property
    def is_aligned(self) -> bool:
        """Whether the scores are in the coordinates of a reference model."""
        return bool(self.summary["coordinates"] != self.summary["model_id"])

    @property
    def input_row_count(self) -> int:
        """The number of rows that the run read. `update` also fits on those of other partitions."""
        return self.summary.get("partition_rows", self.summary["rows"])

    @property
    def explained_ratios(self) -> Array:
        """Each component's explained variance ratio, shape (k,), in the order of the scores."""
        eigenvalues = np.array(self.summary["eigenvalues"])
        return eigenvalues / eigenvalues.sum() * self.summary["variance_share"]

    def find_leading_components(self, max_count: int) -> list[int]:
        """Return the indices of the components with the largest eigenvalues, largest first.

        These are not the first indices for block PCA, which orders its components by block.
        """
        return np.argsort(-self.explained_ratios, kind="stable")[:max_count].tolist()

    def list_files(self, subdirectory: str) -> list[str]:
        """Return the sorted relative paths of the files that the run wrote to `subdirectory`."""
        relative_paths = self.summary.get("files", ())
        return sorted(path for path in relative_paths if path.startswith(f"{subdirectory}/"))

    def open_parquet(self, relative_path: str) -> pq.ParquetFile:
        """Open one of the run's Parquet files, with checksum verification."""
        return pq.ParquetFile(
            self.directory.file_system.open_file(self.directory.get_path(relative_path)),
            buffer_size=PARQUET_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )

    def read_model_table(self, file_name: str, columns: list[str]) -> pa.Table:
        """Return `columns` of one of the model's Parquet files."""
        return self.open_parquet(f"{MODEL_DIRECTORY}/{file_name}").read(columns)


def find_runs(root: Directory) -> list[Run]:
    """Return the run in `root`, if any, and then those in its subdirectories, sorted by name.

    Raises:
        InputError: If a run's summary.json is corrupt.
    """
    with ThreadPoolExecutor(READ_THREAD_COUNT) as pool:
        runs = pool.map(_read_run, [root, *root.list_subdirectories()])
        return [run for run in runs if run is not None]


def select_primary_run(runs: list[Run], root: Directory) -> Run:
    """Return the run that the report describes in full.

    That is the run in `root` itself. Otherwise it is the last run that has scored rows, preferring
    one that also wrote a model, or else the last of all.
    """
    if runs[0].directory == root:
        return runs[0]
    scored_runs = [run for run in runs if run.has_components and run.summary["rows"]]
    fitted_runs = [run for run in scored_runs if run.has_model]
    candidates = fitted_runs or scored_runs or runs
    return candidates[-1]


def _read_run(directory: Directory) -> Run | None:
    summary_path = directory.get_path(SUMMARY_FILE)
    try:
        content = directory.file_system.read_bytes(summary_path)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    if not SUMMARY_PREFIX.match(content):
        return None
    try:
        return Run(directory, json.loads(content))
    except ValueError as error:
        raise InputError(
            f"{summary_path} is corrupt ({error}); copy it again or repeat the run"
        ) from None
