"""Partial statistics: mergeable per-column statistics of a subset of the rows.

They are a dict of arrays, whose keys are stored in the state of `update`. Each array has shape
(column_count,), except those of the bins. Binary (0/1) data has only the first two keys.

- "names": the column names.
- "counts": the number of values that are neither zero nor missing.
- "missing": the number of missing values.
- "cells": the number of explicit values, which excludes missing values and implicit zeros. A zero
  is implicit if a sparse matrix does not store it, or if its block lacks the column.
- "anchors": the shift, a value near the mean of the explicit values. Sums are taken after
  subtracting it, so that a mean of 1e9 causes no cancellation.
- "sums", "squares": the sum and the sum of squares of the shifted explicit values.
- "owners", "edges", "sizes", "levels": the histograms of the explicit values. See `Bins.to_arrays`.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from beam_epca.data.arrays import (
    CACHE_ENTRIES,
    Array,
    Sparse,
    concatenate_arrays,
    iter_slices,
    split_by_lengths,
    unify_names,
)
from beam_epca.data.blocks import Rows
from beam_epca.data.hashing import partition_strings
from beam_epca.data.store import Arrays
from beam_epca.statistics.histograms import (
    BIN_KEYS,
    MERGE_BATCH_BINS,
    Bins,
    compute_dense_bins,
    compute_sparse_bins,
    create_exact_levels,
    merge_bins,
)


class ColumnMoments(NamedTuple):
    """The counts and shifted sums of numeric partial statistics, as the module describes them."""

    nonzero_counts: Array
    missing_counts: Array
    explicit_counts: Array
    shifts: Array
    shifted_sums: Array
    shifted_squares: Array

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "ColumnMoments":
        """Return the moments that `to_arrays` put in `arrays`."""
        return cls(
            nonzero_counts=arrays["counts"],
            missing_counts=arrays["missing"],
            explicit_counts=arrays["cells"],
            shifts=arrays["anchors"],
            shifted_sums=arrays["sums"],
            shifted_squares=arrays["squares"],
        )

    @classmethod
    def concatenate(cls, parts: Sequence["ColumnMoments"]) -> "ColumnMoments":
        """Return the moments of the columns of all `parts`, in order."""
        return cls.from_arrays(concatenate_arrays([part.to_arrays() for part in parts]))

    def to_arrays(self) -> dict[str, Array]:
        """Return the arrays under their stored keys."""
        return {
            "counts": self.nonzero_counts,
            "missing": self.missing_counts,
            "cells": self.explicit_counts,
            "anchors": self.shifts,
            "sums": self.shifted_sums,
            "squares": self.shifted_squares,
        }


def is_binary(statistics: Arrays) -> bool:
    """Return whether `statistics` describe 0/1 data, and so have only names and counts."""
    return "cells" not in statistics


def compute_partial_statistics(rows: Rows, merge_target: Arrays | None = None) -> Arrays:
    """Return the partial statistics of `rows`.

    Args:
        rows: The rows of one block.
        merge_target: Statistics that the result will be merged with. If they have the same columns,
            their histogram levels are reused, and the result's bins are not canonical until then.
    """
    matrix = rows.matrix
    if not isinstance(matrix, np.ndarray):
        if matrix.dtype == bool:
            return {"names": rows.names, "counts": rows.count_nonzero()}
        moments = _compute_sparse_moments(matrix)
        return _build_statistics(rows.names, moments, compute_sparse_bins(matrix))
    # The first row alone rules out most numeric data.
    if _has_only_zeros_and_ones(matrix[:1]) and _has_only_zeros_and_ones(matrix):
        return {"names": rows.names, "counts": rows.count_nonzero()}
    columns = matrix.T
    batches = iter_slices(len(columns), CACHE_ENTRIES // len(matrix))
    moments = ColumnMoments.concatenate(
        [_compute_dense_moments(columns[batch]) for batch in batches]
    )
    min_levels = None
    if merge_target and not is_binary(merge_target) and merge_target["names"].equals(rows.names):
        min_levels = merge_target["levels"]
    return _build_statistics(rows.names, moments, compute_dense_bins(columns, min_levels))


def merge_partial_statistics(parts: Sequence[Arrays], batch_bins: int = MERGE_BATCH_BINS) -> Arrays:
    """Merge the statistics of disjoint sets of rows, matching their columns by name.

    The result is binary only if all `parts` are. `batch_bins` is passed to `merge_bins`.
    """
    names, name_indices = unify_names([part["names"] for part in parts])
    if all(map(is_binary, parts)):
        counts = np.concatenate([part["counts"] for part in parts])
        counts = np.bincount(name_indices, counts, len(names))
        return {"names": names, "counts": counts.astype(np.int64)}
    parts = [to_numeric_statistics(part) for part in parts]
    moments = ColumnMoments.concatenate([ColumnMoments.from_arrays(part) for part in parts])
    moments = _merge_moments(moments, name_indices, len(names))
    target_indices = split_by_lengths(name_indices, [len(part["names"]) for part in parts])
    part_bins = [Bins.from_arrays(part) for part in parts]
    bins = merge_bins(part_bins, target_indices, len(names), batch_bins)
    return _build_statistics(names, moments, bins)


def to_numeric_statistics(statistics: Arrays) -> Arrays:
    """Add moments and bins to binary statistics. Return numeric statistics unchanged."""
    if is_binary(statistics):
        return _build_constant_statistics(statistics["names"], statistics["counts"], value=1)
    return statistics


def split_partial_statistics(statistics: Arrays, shard_count: int) -> Iterator[tuple[int, Arrays]]:
    """Partition the columns by a hash of their names. Yield each nonempty shard with its index."""
    for shard_index, columns in partition_strings(statistics["names"], shard_count, salt=0):
        shard = {key: statistics[key].take(columns) for key in statistics if key not in BIN_KEYS}
        if not is_binary(statistics):
            shard |= Bins.from_arrays(statistics).take_columns(columns).downcast().to_arrays()
        yield shard_index, shard


def add_implicit_zeros(statistics: Arrays, row_count: int) -> Arrays:
    """Return numeric `statistics` of `row_count` rows with every implicit zero made explicit."""
    moments = ColumnMoments.from_arrays(statistics)
    zero_counts = row_count - moments.explicit_counts - moments.missing_counts
    zeros = _build_constant_statistics(statistics["names"], zero_counts, value=0)
    return merge_partial_statistics([statistics, zeros])


def _build_statistics(names: pa.Array, moments: ColumnMoments, bins: Bins) -> Arrays:
    return {"names": names} | moments.to_arrays() | bins.to_arrays()


def _build_constant_statistics(names: pa.Array, counts: Array, value: int) -> Arrays:
    """Return the statistics of columns that contain `value`, 0 or 1, `counts` times each."""
    zeros = np.zeros(len(names))
    moments = ColumnMoments(
        nonzero_counts=counts * value,
        missing_counts=zeros,
        explicit_counts=counts,
        shifts=zeros + value,
        shifted_sums=zeros,
        shifted_squares=zeros,
    )
    column_indices = np.flatnonzero(counts).astype(np.int32)
    edges = np.full(len(column_indices), float(value))
    bins = Bins(column_indices, edges, counts[column_indices], create_exact_levels(len(names)))
    return _build_statistics(names, moments, bins)


def _has_only_zeros_and_ones(values: Array) -> bool:
    return bool(np.all((values == 0) | (values == 1)))


def _merge_moments(
    moments: ColumnMoments, target_indices: Array, column_count: int
) -> ColumnMoments:
    """Merge the columns of `moments` that have the same target index."""

    def sum_by_target(values: Array) -> Array:
        return np.bincount(target_indices, values, column_count)

    counts = moments.explicit_counts
    sums = moments.shifted_sums
    merged_counts = sum_by_target(counts)
    merged_shifts = sum_by_target(moments.shifts * counts) / np.maximum(merged_counts, 1)
    # Changing the shift adds `delta` to each shifted value.
    deltas = moments.shifts - merged_shifts[target_indices]
    return ColumnMoments(
        nonzero_counts=sum_by_target(moments.nonzero_counts).astype(np.int64),
        missing_counts=sum_by_target(moments.missing_counts).astype(np.int64),
        explicit_counts=merged_counts.astype(np.int64),
        shifts=merged_shifts,
        shifted_sums=sum_by_target(sums + counts * deltas),
        shifted_squares=sum_by_target(
            moments.shifted_squares + deltas * (2 * sums + counts * deltas)
        ),
    )


def _compute_sparse_moments(matrix: Sparse) -> ColumnMoments:
    column_count = matrix.shape[1]
    column_indices = matrix.indices.astype(np.intp)
    counts = np.bincount(column_indices, minlength=column_count)
    shifts = np.bincount(column_indices, matrix.data, column_count) / np.maximum(counts, 1)
    shifted_values = matrix.data - shifts.take(column_indices)
    return ColumnMoments(
        nonzero_counts=counts,
        missing_counts=np.zeros_like(counts),
        explicit_counts=counts,
        shifts=shifts,
        shifted_sums=np.bincount(column_indices, shifted_values, column_count),
        shifted_squares=np.bincount(column_indices, shifted_values**2, column_count),
    )


def _compute_dense_moments(columns: Array) -> ColumnMoments:
    """Return the moments of `columns`, shape (column_count, row_count), with NaN for missing."""
    column_count, row_count = columns.shape
    sums = columns.sum(axis=1)
    missing_counts = np.zeros(column_count, np.int64)
    is_missing = None
    if np.isnan(sums).any():
        is_missing = np.isnan(columns)
        missing_counts = is_missing.sum(axis=1)
        columns = np.where(is_missing, 0, columns)
        sums = columns.sum(axis=1)
    explicit_counts = row_count - missing_counts
    shifts = sums / np.maximum(explicit_counts, 1)
    shifted_values = columns - shifts[:, None]
    if is_missing is not None:
        shifted_values[is_missing] = 0
    return ColumnMoments(
        nonzero_counts=(columns != 0).sum(axis=1, dtype=np.int32).astype(np.int64),
        missing_counts=missing_counts,
        explicit_counts=explicit_counts,
        shifts=shifts,
        shifted_sums=shifted_values.sum(axis=1),
        shifted_squares=np.einsum("ij,ij->i", shifted_values, shifted_values),
    )
