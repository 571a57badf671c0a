"""Sort matrix entries of any order into blocks of consecutive rows, with bounded memory.

Each chunk of entries is sorted by row and written to a temporary file, from which each block then
reads its part of every chunk.
"""

import math
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from beam_epca.data.arrays import Array, batch_by_size, iter_slices
from beam_epca.data.blocks import Rows
from beam_epca.io.parsers.id_lists import build_sparse_matrix

ENTRY_DTYPE = np.dtype([("row", np.int32), ("column", np.int32), ("value", np.float64)])
MAX_DIMENSION = 2**31 - 1
POSITION_DTYPE = np.dtype(np.int64)
# The rows are divided into this many equal ranges, of which each block takes consecutive ones.
ROW_RANGE_COUNT = 4_096
# A block has about one entry or row for this many bytes of `block_bytes`.
BYTES_PER_ENTRY = 8


def sort_into_rows(
    entry_chunks: Iterable[Array], row_count: int, block_bytes: int
) -> Iterator[tuple[int, Rows]]:
    """Consume `entry_chunks`, and then yield each block with the index of its first row.

    Row ids and column names are indices from 1. Empty rows are included.

    Args:
        entry_chunks: Arrays of `ENTRY_DTYPE`, with indices from 0.
        row_count: The number of rows of the matrix.
        block_bytes: The approximate size of each block.
    """
    max_size = max(block_bytes // BYTES_PER_ENTRY, 1)
    rows_per_range = max(math.ceil(row_count / ROW_RANGE_COUNT), 1)
    boundaries = np.r_[0:row_count:rows_per_range, row_count]
    with tempfile.TemporaryFile() as file:
        spilled = _SpilledEntries(file, boundaries)
        for entries in entry_chunks:
            spilled.append_chunk(entries)
        range_sizes = spilled.range_sizes + np.diff(boundaries)
        for batch in batch_by_size(range(len(range_sizes)), range_sizes.item, max_size):
            entries = spilled.load_ranges(batch[0], batch[-1] + 1)
            first_row = int(boundaries[batch[0]])
            for row_slice in iter_slices(int(boundaries[batch[-1] + 1]) - first_row, max_size):
                start = first_row + row_slice.start
                yield start, _build_rows(entries, start, first_row + row_slice.stop)


class _SpilledEntries:
    """Chunks of entries in a temporary file, each sorted by the range that has the entry's row.

    Args:
        file: The empty temporary file.
        boundaries: The first row of each of the equally long ranges, and then the row count.

    Attributes:
        range_sizes: The number of entries in each range.
    """

    def __init__(self, file: IO[bytes], boundaries: Array) -> None:
        self.range_sizes = np.zeros(len(boundaries) - 1, np.int64)
        self._file = file
        self._boundaries = boundaries
        # Each chunk starts with the file position of each of its ranges, and of its end.
        self._chunk_positions: list[int] = []

    def append_chunk(self, entries: Array) -> None:
        # NumPy sorts 16-bit integers by radix.
        range_indices = (entries["row"] // self._boundaries[1]).astype(np.uint16)
        sizes = np.bincount(range_indices, minlength=len(self.range_sizes))
        self.range_sizes += sizes
        self._chunk_positions.append(self._file.tell())
        start = self._file.tell() + POSITION_DTYPE.itemsize * len(self._boundaries)
        positions = start + ENTRY_DTYPE.itemsize * np.r_[0, np.cumsum(sizes)]
        self._file.write(positions.astype(POSITION_DTYPE).data)
        self._file.write(entries.take(np.argsort(range_indices, kind="stable")).data)

    def load_ranges(self, start_index: int, stop_index: int) -> Array:
        """Return the entries of all chunks in these consecutive ranges."""
        data = bytearray()
        for chunk_position in self._chunk_positions:
            self._file.seek(chunk_position + POSITION_DTYPE.itemsize * start_index)
            index_bytes = self._file.read(POSITION_DTYPE.itemsize * (stop_index - start_index + 1))
            positions = np.frombuffer(index_bytes, POSITION_DTYPE)
            self._file.seek(positions[0])
            data += self._file.read(positions[-1] - positions[0])
        return np.frombuffer(data, ENTRY_DTYPE)


def _build_rows(entries: Array, start: int, stop: int) -> Rows:
    """Return the rows from index `start` to `stop`. Repeated entries are summed."""
    entries = entries.compress((entries["row"] >= start) & (entries["row"] < stop))
    coordinates = entries["row"] - start, entries["column"]
    indexed = sp.csr_array((entries["value"], coordinates), shape=(stop - start, MAX_DIMENSION))
    indexed.eliminate_zeros()
    names, matrix = build_sparse_matrix(pa.array(indexed.indices + 1), indexed.indptr, indexed.data)
    row_ids = pa.array(np.arange(start + 1, stop + 1)).cast(pa.string())
    line_indices = np.arange(stop - start, dtype=np.int32)
    return Rows(names, matrix, row_ids, pa.nulls(stop - start, pa.string()), line_indices)
