"""Histograms of many columns at once, which merge exactly.

A column's bins are its distinct values or, above 256 of them, floor(x / 2**level) for the smallest
level that leaves at most 256 bins nonempty. More rows can only raise the level, and coarser bins
are unions of finer ones, so the result does not depend on how the rows were partitioned.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from beam_epca.data.arrays import CACHE_ENTRIES, Array, Sparse, iter_slices
from beam_epca.data.store import Arrays

# The keys of `Bins.to_arrays`.
BIN_KEYS = ("owners", "edges", "sizes", "levels")
MAX_BINS = 256
# The level of a column whose bins are its distinct values. It is below every float's exponent.
EXACT_LEVEL = -2_000
# The level at which values of opposite sign would share a bin. It is above every float's exponent.
UNREACHABLE_LEVEL = 2_000
# The levels of a dense block are first estimated from this many leading rows.
LEVEL_SAMPLE_ROWS = 1_024
# `_count_on_grid` allocates a counter for each bin in a column's range, including the empty ones.
MAX_GRID_SIZE = 8_192
MAX_GRID_SIZE_PER_ROW = 4
# `_count_on_grid` multiplies by 2**-level, which could overflow at a lower level.
MIN_GRID_LEVEL = -400
# `Bins.canonicalize` allocates about 100 bytes per bin, so it is called on this many at a time.
MERGE_BATCH_BINS = 2**18
# The fields of an IEEE 754 float64.
FRACTION_BITS = 52
EXPONENT_BIAS = 1_023


class Bins(NamedTuple):
    """The nonempty histogram bins of several columns, in coordinate format.

    Bins are canonical if they are distinct, at their column's level, at most `MAX_BINS` per column,
    and sorted by column and then by edge. Until `canonicalize`, they may repeat or be too narrow.

    Attributes:
        column_indices: The column of each bin, shape (bin_count,), of any integer dtype.
        edges: The inclusive lower edge of each bin, shape (bin_count,).
        counts: The number of values in each bin, shape (bin_count,), of any integer dtype.
        levels: The base-2 logarithm of each column's bin width, or `EXACT_LEVEL`, shape
            (column_count,).
    """

    column_indices: Array
    edges: Array
    counts: Array
    levels: Array

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Bins":
        """Return the bins that `to_arrays` put in `arrays`."""
        return cls(arrays["owners"], arrays["edges"], arrays["sizes"], arrays["levels"])

    def to_arrays(self) -> dict[str, Array]:
        """Return the arrays under `BIN_KEYS`, which are stored in the state of `update`."""
        return {
            "owners": self.column_indices,
            "edges": self.edges,
            "sizes": self.counts,
            "levels": self.levels,
        }

    def downcast(self) -> "Bins":
        """Return these bins with the smallest dtypes for `column_indices` and `counts`."""
        column_indices = self.column_indices.astype(np.min_scalar_type(len(self.levels)))
        counts = self.counts.astype(np.min_scalar_type(self.counts.max(initial=0)))
        return Bins(column_indices, self.edges, counts, self.levels)

    def take_columns(self, columns: Array) -> "Bins":
        """Return the bins of `columns`, renumbered from 0. `column_indices` must be sorted."""
        keys = columns.astype(self.column_indices.dtype)
        source_starts = np.searchsorted(self.column_indices, keys)
        lengths = np.searchsorted(self.column_indices, keys, side="right") - source_starts
        target_starts = lengths.cumsum() - lengths
        column_indices = np.arange(len(columns)).repeat(lengths)
        bin_indices = np.arange(len(column_indices))
        bin_indices += (source_starts - target_starts).take(column_indices)
        return Bins(
            column_indices, self.edges[bin_indices], self.counts[bin_indices], self.levels[columns]
        )

    def canonicalize(self) -> "Bins":
        """Return the canonical form of these bins, raising a column's level where necessary."""
        column_count = len(self.levels)
        # Adding zero turns -0.0 into 0.0.
        encoded_edges = pa.array(self._floor_edges(self.levels) + 0.0).dictionary_encode()
        distinct_edges, ranks = np.unique(np.asarray(encoded_edges.dictionary), return_inverse=True)
        edge_ranks = ranks.astype(np.int32).take(np.asarray(encoded_edges.indices))
        counts_by_edge = sp.coo_array(
            (self.counts, (edge_ranks, self.column_indices)), (len(distinct_edges), column_count)
        )
        # Each `tocsr` is a counting sort. The flag stops SciPy from running its slower comparison
        # sort between them.
        counts_by_edge.has_canonical_format = True
        counts_by_column = counts_by_edge.tocsr().T.tocsr()
        counts_by_column.sum_duplicates()
        bins_per_column = np.diff(counts_by_column.indptr)
        bins = Bins(
            column_indices=np.arange(column_count, dtype=np.int32).repeat(bins_per_column),
            edges=distinct_edges.take(counts_by_column.indices),
            counts=counts_by_column.data,
            levels=self.levels,
        )
        exceeds_limit = bins_per_column > MAX_BINS
        return bins._coarsen(exceeds_limit) if exceeds_limit.any() else bins

    def _coarsen(self, column_mask: Array) -> "Bins":
        """Merge the sorted, distinct bins of the masked columns, down to `MAX_BINS` or fewer."""
        levels = self.levels.copy()
        levels[column_mask] = self._find_min_levels(column_mask)
        edges = self._floor_edges(levels)
        is_boundary = (np.diff(edges) != 0) | (np.diff(self.column_indices) != 0)
        starts = np.flatnonzero(np.r_[True, is_boundary])
        counts = np.add.reduceat(self.counts, starts)
        return Bins(self.column_indices[starts], edges[starts], counts, levels)

    def _find_min_levels(self, column_mask: Array) -> Array:
        """Return the lowest level that leaves at most `MAX_BINS` bins, for each masked column."""
        bin_mask = column_mask.take(self.column_indices)
        column_indices = self.column_indices[bin_mask]
        merge_levels = _compute_merge_levels(self.edges[bin_mask])
        last_indices = np.flatnonzero(np.diff(column_indices, append=-1))
        # A column's last bin has no successor.
        merge_levels[last_indices] = EXACT_LEVEL
        # One key sorts by column and then by level, since the stride exceeds the range of levels.
        stride = np.int64(4 * UNREACHABLE_LEVEL)
        sorted_keys = np.sort(column_indices * stride + merge_levels)
        # At a column's 256th highest merge level, at most 255 adjacent pairs remain separate.
        return sorted_keys[last_indices + 1 - MAX_BINS] - column_indices[last_indices] * stride

    def _floor_edges(self, levels: Array) -> Array:
        """Return each edge rounded down to a multiple of 2**level, for its column's level."""
        bin_indices = np.flatnonzero((levels != EXACT_LEVEL).take(self.column_indices))
        values = self.edges.take(bin_indices)
        bin_levels = levels.take(self.column_indices.take(bin_indices))
        with np.errstate(over="ignore"):
            floored = np.ldexp(np.floor(np.ldexp(values, -bin_levels)), bin_levels)
        edges = self.edges.copy()
        # A value that overflows is far larger than the bin width, and so is already a multiple.
        edges[bin_indices] = np.where(np.isinf(floored), values, floored)
        return edges


def create_exact_levels(column_count: int) -> Array:
    """Return the `Bins.levels` of columns whose bins are their distinct values."""
    return np.full(column_count, EXACT_LEVEL, np.int32)


def merge_bins(
    parts: Sequence[Bins],
    target_indices: Sequence[Array],
    column_count: int,
    batch_bins: int = MERGE_BATCH_BINS,
) -> Bins:
    """Merge `parts` into canonical bins.

    Args:
        parts: The bins to merge, canonical or not.
        target_indices: Column j of part i becomes column `target_indices[i][j]`.
        column_count: The number of columns in the result.
        batch_bins: Columns are merged in batches of about this many bins, to bound peak memory.
    """
    levels = create_exact_levels(column_count)
    bins_per_column = np.zeros(column_count, np.int64)
    for part, targets in zip(parts, target_indices, strict=True):
        levels[targets] = np.maximum(levels[targets], part.levels)
        bins_per_column[targets] += np.bincount(part.column_indices, minlength=len(targets))
    boundaries = np.flatnonzero(np.diff(bins_per_column.cumsum() // batch_bins)) + 1
    batches = []
    for start, stop in pairwise([0, *boundaries.tolist(), column_count]):
        batch = _collect_column_range(parts, target_indices, levels, start, stop)
        batches.append(batch.canonicalize().downcast())
    return _concatenate_columns(batches)


def _collect_column_range(
    parts: Sequence[Bins], target_indices: Sequence[Array], levels: Array, start: int, stop: int
) -> Bins:
    """Return the bins of `parts` whose target column is in [start, stop), renumbered from 0."""
    column_indices = []
    edges = []
    counts = []
    for part, targets in zip(parts, target_indices, strict=True):
        is_in_range = (start <= targets) & (targets < stop)
        bin_indices = np.flatnonzero(is_in_range[part.column_indices])
        column_indices.append((targets[part.column_indices[bin_indices]] - start).astype(np.int32))
        edges.append(part.edges[bin_indices])
        counts.append(part.counts[bin_indices].astype(np.int64))
    return Bins(
        np.concatenate(column_indices),
        np.concatenate(edges),
        np.concatenate(counts),
        levels[start:stop],
    )


def compute_sparse_bins(matrix: Sparse) -> Bins:
    """Return the canonical bins of the stored entries of `matrix`."""
    column_count = matrix.shape[1]
    counts = np.ones(matrix.nnz, np.uint8)
    entries = Bins(matrix.indices, matrix.data, counts, create_exact_levels(column_count))
    return merge_bins([entries], [np.arange(column_count)], column_count)


def compute_dense_bins(columns: Array, min_levels: Array | None = None) -> Bins:
    """Return the bins of a transposed dense matrix, ignoring NaN.

    Args:
        columns: The values, shape (column_count, row_count).
        min_levels: Known lower bounds of the levels, shape (column_count,). With them, the result
            is not canonical, and is left for a later `merge_bins` to canonicalize.
    """
    column_count, row_count = columns.shape
    batches = []
    for batch in iter_slices(column_count, CACHE_ENTRIES // max(row_count, 1)):
        if min_levels is not None:
            bins = _count_at_levels(columns[batch], min_levels[batch])
        else:
            bins = _create_unit_bins(columns[batch, :LEVEL_SAMPLE_ROWS]).canonicalize()
            if row_count > LEVEL_SAMPLE_ROWS:
                bins = _count_at_levels(columns[batch], bins.levels).canonicalize()
        batches.append(bins.downcast())
    return _concatenate_columns(batches)


def _concatenate_columns(parts: Sequence[Bins]) -> Bins:
    """Concatenate the bins of consecutive column ranges."""
    offsets = list(accumulate((len(part.levels) for part in parts), initial=0))
    dtype = np.min_scalar_type(offsets[-1])
    column_indices = [
        part.column_indices.astype(dtype) + offset
        for part, offset in zip(parts, offsets[:-1], strict=True)
    ]
    return Bins(
        np.concatenate(column_indices),
        np.concatenate([part.edges for part in parts]),
        np.concatenate([part.counts for part in parts]),
        np.concatenate([part.levels for part in parts]),
    )


def _count_at_levels(columns: Array, levels: Array) -> Bins:
    bins = _count_on_grid(columns, levels)
    if bins is None:
        bins = _create_unit_bins(columns)._replace(levels=levels)
    return bins


def _create_unit_bins(columns: Array) -> Bins:
    """Return one bin for each value that is not NaN."""
    is_present = ~np.isnan(columns)
    column_indices = np.nonzero(is_present)[0].astype(np.int32)
    counts = np.ones(len(column_indices), np.int64)
    return Bins(column_indices, columns[is_present], counts, create_exact_levels(len(columns)))


def _count_on_grid(columns: Array, levels: Array) -> Bins | None:
    """Count with `bincount` instead of sorting. Return None if the values fit no small grid."""
    column_count, row_count = columns.shape
    is_exact = levels == EXACT_LEVEL
    if np.any(levels[~is_exact] < MIN_GRID_LEVEL):
        return None
    bin_widths = np.ldexp(1.0, np.where(is_exact, 0, levels))
    positions = columns * (1 / bin_widths[:, None])
    np.floor(positions, out=positions)
    min_positions = np.fmin.reduce(positions, axis=1, initial=np.inf)
    max_positions = np.fmax.reduce(positions, axis=1, initial=-np.inf)
    # Each column has one extra slot, the last, which counts its missing values.
    required_size = np.max(max_positions - min_positions) + 2
    if not 0 < required_size <= min(MAX_GRID_SIZE, MAX_GRID_SIZE_PER_ROW * row_count):
        return None
    # A column at the exact level fits the grid only if its values are integers.
    if is_exact.any() and np.any(positions[is_exact] < columns[is_exact]):
        return None
    grid_size = int(required_size)
    positions -= min_positions[:, None]
    if np.isnan(positions.max()):
        np.fmin(positions, grid_size - 1, out=positions)
    slots = positions.astype(np.intp)
    slots += np.arange(column_count)[:, None] * grid_size
    grid = np.bincount(slots.ravel(), minlength=column_count * grid_size).reshape(column_count, -1)
    column_indices, slots = np.nonzero(grid[:, :-1])
    edges = (slots + min_positions[column_indices]) * bin_widths[column_indices]
    return Bins(column_indices, edges, grid[column_indices, slots], levels)


def _compute_merge_levels(values: Array) -> Array:
    """Return the lowest level at which each value shares a bin with the next value.

    It follows from the highest bit in which their float64 representations differ.
    """
    is_negative = values < 0
    # A bin includes its lower edge, which is the upper edge in magnitude for a negative bin. So
    # replace each negative value's magnitude with the next smaller float.
    bits = np.abs(values).view(np.int64) - is_negative
    next_bits = np.roll(bits, -1)
    # Subnormal numbers have the exponent field 0, and the same scale as the field 1.
    exponents = np.maximum(np.maximum(bits, next_bits) >> FRACTION_BITS, 1) - EXPONENT_BIAS
    differing_bit_counts = np.frexp((bits ^ next_bits).astype(float))[1]
    levels = exponents - FRACTION_BITS + np.minimum(differing_bit_counts, FRACTION_BITS + 1)
    return np.where(is_negative == np.roll(is_negative, -1), levels, UNREACHABLE_LEVEL)
