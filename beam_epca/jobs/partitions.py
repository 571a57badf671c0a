"""One stored partition of `update`: its column statistics, and its rows or their X'X."""

import uuid
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

import pyarrow as pa

from beam_epca.beam_io.storage import get_file_system
from beam_epca.covariance.accumulator import CovarianceAccumulator
from beam_epca.covariance.plans import CovarianceStrategy, FitPlan
from beam_epca.covariance.stored_products import CrossProductMatrix, StoragePreprocessor
from beam_epca.data.blocks import HashBucket, RowBlock, Rows
from beam_epca.data.grouping import create_unnumbered_block
from beam_epca.data.schema import InputSchema
from beam_epca.data.store import ArrayRef, Arrays
from beam_epca.data.strings import normalize_unicode
from beam_epca.errors import InputError
from beam_epca.io.array_files import read_arrays, write_arrays
from beam_epca.io.filesystem import join_path
from beam_epca.runtime.parallel import parallel_map
from beam_epca.runtime.resources import limit_cores, release_unused_memory
from beam_epca.statistics.accumulator import ColumnStatisticsAccumulator

# One Arrow file of a partition: {"file": its name, "crc32": its checksum, "rows": its row count}.
# A file with user ids also has the "nnz", "string_bytes" and "bucket" of its `RowBlock`.
FileEntry: TypeAlias = dict[str, Any]


def build_state_file_error(path: str, problem: str) -> InputError:
    """Return the error for a state file with a `problem` such as "is missing"."""
    return InputError(
        f"the state file {path} {problem}. Restore it from a backup; or delete its partition's "
        "directory, and run that partition again if you still have its input"
    )


@dataclass(frozen=True)
class ChecksummedArrayRef(ArrayRef):
    """Arrays in a state file, whose CRC-32 is verified on every load."""

    path: str
    checksum: int

    def load(self) -> Arrays:
        try:
            with get_file_system(self.path).map_file(self.path) as file:
                data = file.read_buffer()
        except FileNotFoundError:
            raise build_state_file_error(self.path, "is missing") from None
        if zlib.crc32(data) != self.checksum:
            raise build_state_file_error(self.path, "is corrupt")
        arrays = read_arrays(data)
        # Release 0.2.1 stored names in NFD form when it ran on pyarrow 24 or older.
        return {**arrays, "names": normalize_unicode(arrays["names"])}


@dataclass(frozen=True)
class Partition:
    """The files of one partition.

    Attributes:
        directory: The directory of the run that wrote the files.
        record: The JSON object that the partition's manifest stores. Its keys are "counts", the
            `FileEntry` of the column statistics; "labels", the sorted class labels; "folds", a
            `FileEntry` for each cross-product matrix X'X; and "blocks", a `FileEntry` for each
            block of rows that no such matrix covers. State format 2 adds "settings", those that
            carry over to the next run, and "users": true if the blocks have user ids and labels.
            "counts" then has only each column's name and count, and "labels" is empty.
    """

    directory: str
    record: dict[str, Any]

    @classmethod
    def write_anonymous(
        cls,
        covariance: CovarianceAccumulator,
        statistics: ColumnStatisticsAccumulator,
        plan: FitPlan,
        directory: str,
    ) -> "Partition":
        """Write a partition's files to `directory`, in the form that `plan` chose."""
        matrix_entries = []
        if plan.solver.strategy is CovarianceStrategy.PRECOMPUTED:
            matrix_entries.append(
                _write_cross_products(directory, covariance, plan, statistics.row_count)
            )
        blocks = [block for block in covariance.get_sorted_blocks() if block.row_count]
        release_unused_memory()
        statistics_entry = _write_file(directory, statistics.to_arrays(), statistics.row_count)
        release_unused_memory()
        with limit_cores(plan.solver.thread_count):
            block_entries = parallel_map(partial(_write_block, directory), blocks)
        record = {
            "counts": statistics_entry,
            "labels": sorted(statistics.labels),
            "folds": matrix_entries,
            "blocks": block_entries,
        }
        return cls(directory, record)

    @classmethod
    def write_with_users(
        cls, statistics: ColumnStatisticsAccumulator, block_entries: list[FileEntry], directory: str
    ) -> "Partition":
        """Write the column counts of a partition whose `block_entries` are in `directory`."""
        record = {
            "counts": _write_file(directory, statistics.get_counts(), statistics.row_count),
            "labels": [],
            "folds": [],
            "blocks": sorted(block_entries, key=itemgetter("bucket", "crc32")),
            "users": True,
        }
        return cls(directory, record)

    def with_settings(self, settings: dict[str, Any]) -> "Partition":
        """Return this partition with the `settings` that carry over to the next run."""
        return replace(self, record=self.record | {"settings": settings})

    @property
    def settings(self) -> dict[str, Any] | None:
        """The argument of `with_settings`, or None in state format 1."""
        return self.record.get("settings")

    @property
    def has_user_ids(self) -> bool:
        return bool(self.record.get("users"))

    @property
    def row_count(self) -> int:
        return int(self.record["counts"]["rows"])

    @property
    def file_names(self) -> set[str]:
        entries = [self.record["counts"], *self.record["folds"], *self.record["blocks"]]
        return {entry["file"] for entry in entries}

    def load_statistics(self, schema: InputSchema) -> ColumnStatisticsAccumulator:
        """Return the partition's column statistics, for input with this `schema`."""
        array_ref = self._get_array_ref(self.record["counts"])
        statistics = ColumnStatisticsAccumulator.from_stored(
            array_ref, self.row_count, set(self.record["labels"]), schema
        )
        return replace(statistics, has_cross_product_matrix=bool(self.record["folds"]))

    def iter_parts(self, partition_index: int) -> Iterator[RowBlock | CrossProductMatrix]:
        """Yield the stored matrices and row blocks, unloaded. Blocks sort by `partition_index`."""
        for entry in self.record["folds"]:
            yield CrossProductMatrix(self._get_array_ref(entry), entry["rows"], (partition_index,))
        yield from self.iter_blocks(partition_index, InputSchema())

    def iter_blocks(self, partition_index: int, schema: InputSchema) -> Iterator[RowBlock]:
        """Yield the stored row blocks, unloaded and with `schema`."""
        for block_index, entry in enumerate(self.record["blocks"]):
            yield RowBlock(
                data=self._get_array_ref(entry),
                row_count=entry["rows"],
                rejected_count=0,
                schema=schema,
                sort_key=(partition_index, block_index),
                string_bytes=entry.get("string_bytes", 0),
                nnz=entry.get("nnz", 0),
                bucket=HashBucket(*entry["bucket"]) if self.has_user_ids else None,
            )

    def _get_array_ref(self, entry: FileEntry) -> ArrayRef:
        return ChecksummedArrayRef(join_path(self.directory, entry["file"]), entry["crc32"])


def write_user_rows(directory: str, rows: Rows, bucket: HashBucket) -> FileEntry:
    """Write `rows`, whose user ids are all in `bucket`, to a new file in `directory`."""
    block = create_unnumbered_block(rows, InputSchema())
    entry = _write_file(directory, block.data.load(), block.row_count)
    return entry | {"nnz": block.nnz, "string_bytes": block.string_bytes, "bucket": list(bucket)}


def _write_cross_products(
    directory: str, covariance: CovarianceAccumulator, plan: FitPlan, row_count: int
) -> FileEntry:
    totals = covariance.get_totals()
    preprocessor = StoragePreprocessor(plan.preprocessor.columns)
    arrays = preprocessor.build_stored_arrays(totals["products"], totals["sums"])
    return _write_file(directory, arrays, row_count)


def _write_block(directory: str, block: RowBlock) -> FileEntry:
    # A fit needs only the matrix, so the state does not disclose the other fields of a row.
    nulls = pa.nulls(block.row_count, pa.string())
    rows = replace(block.load(), ids=nulls, labels=nulls, passthrough=None)
    anonymous_block = create_unnumbered_block(rows, block.schema)
    return _write_file(directory, anonymous_block.data.load(), block.row_count)


def _write_file(directory: str, arrays: Arrays, row_count: int) -> FileEntry:
    name = f"{uuid.uuid4().hex}.arrow"
    with get_file_system(directory).create_file(join_path(directory, name)) as file:
        writer = _ChecksumWriter(file)
        write_arrays(pa.PythonFile(writer, "w"), arrays)
    return {"file": name, "crc32": writer.checksum, "rows": row_count}


@dataclass
class _ChecksumWriter:
    """Forwards writes to `file` and computes their CRC-32, without buffering them."""

    file: pa.NativeFile
    checksum: int = 0
    closed: bool = False

    def write(self, data: bytes | pa.Buffer) -> None:
        self.checksum = zlib.crc32(data, self.checksum)
        self.file.write(data)

    def close(self) -> None:
        self.closed = True
