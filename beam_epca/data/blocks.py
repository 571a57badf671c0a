"""Row blocks: the pipeline element that every reader produces and every transform consumes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from beam_epca.data.arrays import Array, Matrix, cast_matrix, drop_empty_columns, sum_columns
from beam_epca.data.packing import pack_floats, unpack_floats
from beam_epca.data.schema import InputSchema
from beam_epca.data.store import IN_MEMORY_STORE, ArrayRef, Arrays, ArrayStore


@dataclass(frozen=True, eq=False)
class Rows:
    """A batch of rows in memory, over only the columns that occur in them.

    Two batches generally have different columns, so columns are matched by name.

    Attributes:
        names: The distinct column names, as strings, shape (column_count,).
        matrix: The values, shape (row_count, column_count). A sparse matrix is CSR, stores no
            zero, and has dtype bool if all its values are 1. A dense matrix has NaN for a missing
            value.
        ids: The row ids, as strings, shape (row_count,). Null for a row without an id.
        labels: The class labels, as strings, shape (row_count,). Null for an unlabeled row.
        line_indices: The 0-based index of each row among the lines or records that the batch was
            parsed from, shape (row_count,). See `RowBlock.locate_lines`.
        times: The event time of each row, shape (row_count,). Only a stream reads times, and a
            `RowBlock` does not store them.
        passthrough: A struct of the fields that are copied to the scores, shape (row_count,).
            Events have none, since their only such field is the row id.
    """

    names: pa.Array
    matrix: Matrix
    ids: pa.Array
    labels: pa.Array
    line_indices: Array
    times: Array | None = None
    passthrough: pa.StructArray | None = None

    def get_nonzero_mask(self) -> Matrix:
        """Return a boolean matrix that is true where a value is neither zero nor missing."""
        if isinstance(self.matrix, np.ndarray):
            # `!= 0` would be true for NaN.
            return (self.matrix > 0) | (self.matrix < 0)
        return cast_matrix(self.matrix, bool)

    def count_nonzero(self) -> Array:
        """Return each column's number of values that are neither zero nor missing."""
        return sum_columns(self.get_nonzero_mask()).astype(np.int64)

    def take(self, row_indices: Array) -> "Rows":
        """Return the rows at `row_indices`. A sparse matrix loses the columns that become empty."""
        names = self.names
        matrix = self.matrix[row_indices]
        if not isinstance(matrix, np.ndarray):
            matrix, column_indices = drop_empty_columns(matrix)
            names = names.take(column_indices)
        return Rows(
            names=names,
            matrix=matrix,
            ids=self.ids.take(row_indices),
            labels=self.labels.take(row_indices),
            line_indices=self.line_indices[row_indices],
            times=None if self.times is None else self.times[row_indices],
            passthrough=None if self.passthrough is None else self.passthrough.take(row_indices),
        )


@dataclass(frozen=True, eq=False)
class RejectedRecords:
    """The lines or records of a batch that could not be parsed.

    Attributes:
        line_indices: The index of each, numbered like `Rows.line_indices`, shape (record_count,).
        texts: The text of each, shape (record_count,).
        reasons: Why each was rejected, as strings, shape (record_count,).
        unmatched_indices: The indices of the valid events that were skipped, such as those that
            do not match the item pattern. A `RowBlock` stores only their count.
    """

    line_indices: Array
    texts: pa.Array
    reasons: pa.Array
    unmatched_indices: Array = field(default_factory=lambda: np.zeros(0, np.int32))

    @classmethod
    def create_empty(cls) -> "RejectedRecords":
        return cls(np.zeros(0, np.int32), pa.array([], pa.string()), pa.array([], pa.string()))


class SourceRange(NamedTuple):
    """Consecutive complete lines or records of one file.

    Attributes:
        source: The path of the file.
        offset: Where the range starts: a byte offset in lines of text, or else a row index.
        line_count: The number of lines or records in the range.
        first_line: The 1-based number of its first line in the file. It is only known, and set,
            once the lines of all preceding ranges have been counted.
    """

    source: str
    offset: int
    line_count: int
    first_line: int = 1


class HashBucket(NamedTuple):
    """One of `bucket_count` equal, consecutive ranges of the hash values of row ids."""

    bucket_index: int
    bucket_count: int


@dataclass(frozen=True, eq=False)
class RowBlock:
    """A small pipeline element: a reference to stored `Rows`, and their metadata.

    Attributes:
        data: The rows and the rejected records, as `from_rows` serializes them.
        row_count: The number of rows, excluding rejected records.
        rejected_count: The number of rejected records.
        schema: The input schema that the rows were parsed with, without its field lists.
        source_ranges: The file ranges that the lines came from, in order. Empty if they came from
            no file.
        sort_key: Sorting blocks by this key restores the input order.
        labels: Labels from a separate file, under the key "labels", shape (row_count,). They
            replace those in `data`.
        string_bytes: The size of the column names, row ids and labels in `data`.
        nnz: The number of stored entries of the matrix.
        bucket: The hash bucket that contains all row ids, if it is known.
        unmatched_count: The number of valid events that were skipped.
    """

    data: ArrayRef
    row_count: int
    rejected_count: int
    schema: InputSchema
    source_ranges: tuple[SourceRange, ...] = ()
    sort_key: tuple[int, ...] = ()
    labels: ArrayRef | None = None
    string_bytes: int = 0
    nnz: int = 0
    bucket: HashBucket | None = None
    unmatched_count: int = 0

    @classmethod
    def from_rows(
        cls,
        rows: Rows,
        rejected: RejectedRecords,
        schema: InputSchema,
        store: ArrayStore = IN_MEMORY_STORE,
    ) -> "RowBlock":
        """Serialize `rows` and `rejected` into `store`, and return the block that refers to them.

        The state of `update` stores these keys. An array that equals its default is omitted.

        - "names": `Rows.names`.
        - "ids", "labels": those of `Rows`. The default is all null.
        - "passthrough": `Rows.passthrough`, which the state never has.
        - "lines": `Rows.line_indices`. The default is 0, 1, 2, ...
        - "indices": the CSR column indices. Omitted if, and only if, the matrix is dense.
        - "ends": the CSR `indptr`. The default is one entry per row.
        - "values", "divisor": the result of `pack_floats` for the CSR `data`, whose default is all
          ones, or for the transposed dense matrix, shape (column_count, row_count).
        - "rejected_lines", "rejected_texts", "rejected_reasons": the `RejectedRecords`.
        """
        arrays: dict[str, Any] = {"names": rows.names}
        for key, strings in (("ids", rows.ids), ("labels", rows.labels)):
            if strings.null_count < len(strings):
                arrays[key] = strings
        string_bytes = sum(strings.nbytes for strings in arrays.values())
        if rows.passthrough is not None:
            arrays["passthrough"] = rows.passthrough
        if not _is_arange(rows.line_indices):
            arrays["lines"] = rows.line_indices
        arrays |= _serialize_matrix(rows.matrix, len(rows.names))
        arrays["rejected_lines"] = rejected.line_indices
        arrays["rejected_texts"] = rejected.texts
        arrays["rejected_reasons"] = rejected.reasons
        return cls(
            data=store.put(arrays),
            row_count=len(rows.line_indices),
            rejected_count=len(rejected.line_indices),
            schema=schema.drop_field_lists(),
            string_bytes=string_bytes,
            nnz=rows.matrix.size,
            unmatched_count=len(rejected.unmatched_indices),
        )

    def load(self) -> Rows:
        """Return the rows. They may share memory with the store, so do not modify them."""
        arrays = self.data.load()
        label_arrays = self.labels.load() if self.labels else arrays
        nulls = pa.nulls(self.row_count, pa.string())
        return Rows(
            names=arrays["names"],
            matrix=_deserialize_matrix(arrays, self.row_count),
            ids=arrays.get("ids", nulls),
            labels=label_arrays.get("labels", nulls),
            line_indices=_get_or_arange(arrays, "lines", self.row_count),
            passthrough=arrays.get("passthrough"),
        )

    def load_rejected(self) -> RejectedRecords:
        """Return the records that could not be parsed."""
        arrays = self.data.load()
        return RejectedRecords(
            arrays["rejected_lines"], arrays["rejected_texts"], arrays["rejected_reasons"]
        )

    def locate_lines(self, line_indices: Array) -> tuple[pa.Array, pa.Array]:
        """Return the file path, and the 1-based line number in it, of each of `line_indices`.

        Both arrays are null if the block came from no file.
        """
        if not self.source_ranges:
            line_count = len(line_indices)
            return pa.nulls(line_count, pa.string()), pa.nulls(line_count, pa.int64())
        paths, _, line_counts, first_lines = zip(*self.source_ranges, strict=True)
        range_starts = np.cumsum([0, *line_counts[:-1]])
        range_indices = np.searchsorted(range_starts, line_indices, side="right") - 1
        line_numbers = line_indices + (first_lines - range_starts)[range_indices]
        return pa.array(paths).take(range_indices), pa.array(line_numbers)


def _serialize_matrix(matrix: Matrix, column_count: int) -> dict[str, Array]:
    if isinstance(matrix, np.ndarray):
        return pack_floats(np.ascontiguousarray(matrix.T))
    arrays = {"indices": matrix.indices.astype(np.min_scalar_type(column_count))}
    if not _is_arange(matrix.indptr):
        arrays["ends"] = matrix.indptr
    if not np.all(matrix.data == 1):
        arrays |= pack_floats(matrix.data)
    return arrays


def _deserialize_matrix(arrays: Arrays, row_count: int) -> Matrix:
    if "indices" not in arrays:
        return unpack_floats(arrays).T
    indices = arrays["indices"].astype(np.int32)
    data = unpack_floats(arrays) if "values" in arrays else np.ones(len(indices), bool)
    indptr = _get_or_arange(arrays, "ends", row_count + 1)
    return sp.csr_array((data, indices, indptr), shape=(row_count, len(arrays["names"])))


def _is_arange(values: Array) -> bool:
    return np.array_equal(values, np.arange(len(values), dtype=np.int32))


def _get_or_arange(arrays: Arrays, key: str, length: int) -> Array:
    return arrays[key] if key in arrays else np.arange(length, dtype=np.int32)
