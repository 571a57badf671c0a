"""The accumulator of the first pass, which merges partial statistics in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import concatenate_arrays, copy_array
from beam_epca.data.blocks import RowBlock
from beam_epca.data.schema import InputSchema
from beam_epca.data.store import IN_MEMORY_STORE, ArrayRef, Arrays, ArrayStore, InMemoryArrayRef
from beam_epca.errors import InputError, Setting
from beam_epca.statistics.histograms import MERGE_BATCH_BINS
from beam_epca.statistics.partial_statistics import (
    compute_partial_statistics,
    is_binary,
    merge_partial_statistics,
    split_partial_statistics,
    to_numeric_statistics,
)

# Distinct labels are collected only until there are more than this many.
MAX_LABELS = 256
# The input is rejected above this many distinct columns, or this many bytes of their names.
MAX_NAME_BYTES = 500 * 2**20
# The dtypes of the per-bin arrays in the state of `update`. See `Bins.to_arrays`.
STORED_BIN_DTYPES = {"owners": np.int32, "edges": np.float64, "sizes": np.int64}


class MergePolicy(NamedTuple):
    """When an accumulator merges and shards its partial statistics.

    Attributes:
        min_merge_bytes: Parts are merged once the pending ones exceed both this size, which is
            divided among the shards, and the result of the last merge.
        max_part_count: A shard's parts are also merged once there are more than this many.
        max_unsharded_bytes: Larger statistics are split, by a hash of the column names, into shards
            that merge independently.
        shard_count: The number of those shards.
        batch_bins: The approximate number of histogram bins that are merged at a time.
        max_columns: A merge fails if it gives more distinct columns than this.
    """

    min_merge_bytes: int = 12 * 2**20
    max_part_count: int = 64
    max_unsharded_bytes: int = 16 * 2**20
    shard_count: int = 64
    batch_bins: int = MERGE_BATCH_BINS
    max_columns: int = 20_000_000


class SpillPolicy(NamedTuple):
    """An accumulator keeps `max_bytes` of statistics in memory, and puts the rest in `store`."""

    store: ArrayStore
    max_bytes: int


class StatisticsSize(NamedTuple):
    """The number of columns, the total size of their names, and the number of histogram bins."""

    column_count: int
    name_bytes: int
    bin_count: int


class _Part(NamedTuple):
    """A reference to partial statistics, with the metadata that is needed without loading them."""

    data: ArrayRef
    size: StatisticsSize
    nbytes: int
    is_binary: bool
    is_stored: bool = False

    @classmethod
    def from_statistics(cls, statistics: Arrays) -> "_Part":
        names = statistics["names"]
        size = StatisticsSize(len(names), names.nbytes, len(statistics.get("edges", ())))
        nbytes = sum(array.nbytes for array in statistics.values())
        return cls(InMemoryArrayRef(statistics), size, nbytes, is_binary(statistics))

    def move_to(self, store: ArrayStore) -> "_Part":
        if self.is_stored:
            return self
        data = store.put(self.data.load())
        return self._replace(data=data, is_stored=store is not IN_MEMORY_STORE)


@dataclass
class ColumnStatisticsAccumulator:
    """Partial statistics by column name. Counts and histograms merge exactly, in any order.

    `rank_columns` computes the final statistics. The methods that return an accumulator modify and
    return `self`.

    Attributes:
        row_count: The number of rows that were added.
        schema: The input schema of the first block, or None if there was no block.
        labels: The distinct labels. If there are more than `MAX_LABELS`, a subset that also has
            more than `MAX_LABELS`.
        has_cross_product_matrix: Whether any of the rows are stored only as their X'X.
        merge_policy: When to merge and shard. It must be equal in accumulators that are merged.
    """

    row_count: int = 0
    schema: InputSchema | None = None
    labels: set[str] = field(default_factory=set)
    # The unmerged parts of each shard. There is one shard, or `merge_policy.shard_count` of them.
    _shards: list[list[_Part]] = field(default_factory=lambda: [[]])
    has_cross_product_matrix: bool = False
    merge_policy: MergePolicy = field(default_factory=MergePolicy)

    @classmethod
    def from_arrays(
        cls, statistics: Arrays, row_count: int, labels: set[str], schema: InputSchema | None
    ) -> "ColumnStatisticsAccumulator":
        """Return an accumulator of the partial `statistics` of `row_count` rows."""
        return cls(row_count, schema, labels, [[_Part.from_statistics(statistics)]])

    @classmethod
    def from_stored(
        cls, data: ArrayRef, row_count: int, labels: set[str], schema: InputSchema
    ) -> "ColumnStatisticsAccumulator":
        """Return an accumulator that only refers to `data`, so that pickling does not copy it."""
        part = _Part.from_statistics(data.load())._replace(data=data, is_stored=True)
        return cls(row_count, schema, labels, [[part]])

    @property
    def is_sharded(self) -> bool:
        return len(self._shards) > 1

    @property
    def is_binary(self) -> bool:
        """Whether every value so far is 0 or 1."""
        return all(part.is_binary for part in self._iter_parts())

    def add_block(
        self, block: RowBlock, spill: SpillPolicy | None = None
    ) -> "ColumnStatisticsAccumulator":
        """Add the rows of `block`. `spill` and the errors are those of `merge`."""
        return self.merge(self._analyze_block(block), spill)

    def merge(
        self, other: "ColumnStatisticsAccumulator", spill: SpillPolicy | None = None
    ) -> "ColumnStatisticsAccumulator":
        """Add the rows of `other`. Without `spill`, all new statistics stay in memory.

        Raises:
            InputError: If the columns exceed `MergePolicy.max_columns` or `MAX_NAME_BYTES`.
        """
        self.row_count += other.row_count
        self.schema = self.schema or other.schema
        self.has_cross_product_matrix |= other.has_cross_product_matrix
        if len(self.labels) <= MAX_LABELS:
            self.labels |= other.labels
        if self._needs_sharding(other):
            unsharded_parts = self._shards[0]
            self._shards = [[] for _ in range(self.merge_policy.shard_count)]
            self._add_unsharded_parts(unsharded_parts, spill)
        if other.is_sharded:
            for shard, parts in zip(self._shards, other._shards, strict=True):
                self._extend_shard(shard, parts, spill)
        else:
            self._add_unsharded_parts(other._shards[0], spill)
        self._check_limits()
        return self

    def compact(self, store: ArrayStore = IN_MEMORY_STORE) -> "ColumnStatisticsAccumulator":
        """Merge each shard's parts into one, and put it in `store`, before serialization."""
        for shard in filter(None, self._shards):
            shard[:] = [self._merge_parts(shard).move_to(store)]
        self._check_limits()
        return self

    def get_size(self) -> StatisticsSize:
        """Return the size of the merged statistics: exact after `compact`, and else an estimate."""
        sizes = [max(part.size for part in shard) for shard in self._shards if shard]
        return StatisticsSize(
            column_count=sum(size.column_count for size in sizes),
            name_bytes=sum(size.name_bytes for size in sizes),
            bin_count=sum(size.bin_count for size in sizes),
        )

    def iter_shards(self) -> Iterator[Arrays]:
        """Yield the merged partial statistics of each shard. All are binary, or none is."""
        if not any(self._shards):
            yield {"names": pa.array([], pa.string()), "counts": np.zeros(0, np.int64)}
        is_all_binary = self.is_binary
        for shard in filter(None, self._shards):
            statistics = self._merge_parts(shard).data.load()
            yield statistics if is_all_binary else to_numeric_statistics(statistics)

    def get_counts(self) -> Arrays:
        """Return the "names" and nonzero "counts" of all columns, without their histograms."""
        return concatenate_arrays(
            [{"names": shard["names"], "counts": shard["counts"]} for shard in self.iter_shards()]
        )

    def to_arrays(self) -> Arrays:
        """Return the partial statistics of all rows and columns, as `update` stores them."""
        # Fill the per-bin arrays one shard at a time: concatenation would hold every bin twice.
        bin_arrays: dict[str, Any] = {}
        if not self.is_binary:
            # A binary part gains up to one bin per column when it is converted to numeric.
            sizes = [part.size for part in self._iter_parts()]
            capacity = sum(size.bin_count + size.column_count for size in sizes)
            for key, dtype in STORED_BIN_DTYPES.items():
                bin_arrays[key] = np.empty(capacity, dtype)
        column_arrays = []
        column_count = 0
        bin_count = 0
        for shard in self.iter_shards():
            if bin_arrays:
                bin_slice = slice(bin_count, bin_count + len(shard["edges"]))
                for key, array in bin_arrays.items():
                    array[bin_slice] = shard[key]
                bin_arrays["owners"][bin_slice] += column_count
                bin_count = bin_slice.stop
            column_count += len(shard["names"])
            column_arrays.append(
                {key: copy_array(shard[key]) for key in shard if key not in bin_arrays}
            )
        trimmed_bin_arrays = {key: array[:bin_count] for key, array in bin_arrays.items()}
        return concatenate_arrays(column_arrays) | trimmed_bin_arrays

    def _iter_parts(self) -> Iterator[_Part]:
        for shard in self._shards:
            yield from shard

    def _analyze_block(self, block: RowBlock) -> "ColumnStatisticsAccumulator":
        """Return an accumulator of `block` alone, which must then be merged into this one."""
        rows = block.load()
        labels = set(pc.unique(rows.labels).drop_null()[: MAX_LABELS + 1].to_pylist())
        merge_target = None
        if not self.is_sharded and self._shards[0]:
            merge_target = self._shards[0][0].data.load()
        statistics = dict(compute_partial_statistics(rows, merge_target))
        # Without a copy, the names would keep the block's entire file in memory.
        statistics["names"] = copy_array(rows.names)
        return self.from_arrays(statistics, block.row_count, labels, block.schema)

    def _needs_sharding(self, other: "ColumnStatisticsAccumulator") -> bool:
        """Return whether this accumulator must be split into shards before merging `other`."""
        if self.is_sharded:
            return False
        if other.is_sharded:
            return True
        parts = [*self._shards[0], *other._shards[0]]
        return any(part.nbytes > self.merge_policy.max_unsharded_bytes for part in parts)

    def _add_unsharded_parts(self, parts: list[_Part], spill: SpillPolicy | None) -> None:
        if not self.is_sharded:
            # Unsharded statistics are small, so they are never spilled.
            self._extend_shard(self._shards[0], parts, spill=None)
            return
        for part in parts:
            for index, statistics in split_partial_statistics(part.data.load(), len(self._shards)):
                self._extend_shard(self._shards[index], [_Part.from_statistics(statistics)], spill)

    def _extend_shard(
        self, shard: list[_Part], parts: list[_Part], spill: SpillPolicy | None
    ) -> None:
        shard.extend(parts)
        if not shard:
            return
        policy = self.merge_policy
        pending_bytes = sum(part.nbytes for part in shard[1:])
        max_pending_bytes = max(policy.min_merge_bytes // len(self._shards), shard[0].nbytes)
        if pending_bytes > max_pending_bytes or len(shard) > policy.max_part_count:
            shard[:] = [self._merge_parts(shard)]
        if spill and self._count_resident_bytes() > spill.max_bytes:
            shard[:] = [part.move_to(spill.store) for part in shard]

    def _merge_parts(self, parts: list[_Part]) -> _Part:
        if len(parts) == 1:
            return parts[0]
        statistics = [part.data.load() for part in parts]
        merged = merge_partial_statistics(statistics, self.merge_policy.batch_bins)
        return _Part.from_statistics(merged)

    def _count_resident_bytes(self) -> int:
        return sum(part.nbytes for part in self._iter_parts() if not part.is_stored)

    def _check_limits(self) -> None:
        size = self.get_size()
        max_columns = self.merge_policy.max_columns
        if size.column_count > max_columns or size.name_bytes > MAX_NAME_BYTES:
            raise InputError(
                f"the input has over {max_columns:,} distinct columns, or over "
                f"{MAX_NAME_BYTES // 2**20} MB of column names, which is the limit. If row ids or "
                "timestamps are being read as columns, exclude them with ",
                Setting("has_id", True),
                " or ",
                Setting("skip_fields"),
            )
