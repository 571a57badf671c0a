"""The exact top columns of each row of a matrix product, without storing the product.

The product is computed one tile at a time. Each row has a threshold, a lower bound on its n-th
largest value, and only values that reach it are sorted. A row skips a tile whose upper bound, from
the Cauchy-Schwarz inequality, is below its threshold, as most tiles of rare columns are.
"""

import math
from threading import Lock
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import Array, Sparse, iter_slices, slice_rows
from beam_epca.runtime.parallel import parallel_map, single_blas_thread

# Values whose relative difference is at most this are tied. It exceeds the rounding error that
# separates identical columns.
TIE_TOLERANCE = 1e-5
# An inner product is 0 if it is within this many rounding errors of the product of the two norms.
ZERO_TOLERANCE_ULPS = 16
# The number of entries of one tile, and its number of columns unless `top_n` needs more.
TILE_ENTRIES = 2**20
TILE_COLUMNS = 2_048
# Thresholds come from the maxima of groups of columns. A tile has at least this many groups for
# each requested column, and a group has at most this many columns.
MIN_GROUPS_PER_RESULT = 4
MAX_GROUP_SIZE = 16

# A ranking uses every core, so concurrent calls from a pipeline's threads would only add memory.
_all_cores_lock = Lock()


class _Candidates(NamedTuple):
    """Entries of the product, in coordinate format. A column is identified by its name's rank."""

    row_indices: Array
    name_ranks: Array
    values: Array

    @classmethod
    def concatenate(cls, parts: list["_Candidates"]) -> "_Candidates":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, indices: Array) -> "_Candidates":
        return _Candidates(*(array.take(indices) for array in self))


class ColumnRanker:
    """Ranks d columns by `queries @ factors.T + offsets`, in descending order and then by name.

    Args:
        factors: Shape (d, k), in the float dtype of the product. k may be 0.
        offsets: Shape (d,).
        names: The distinct column names, which are compared bytewise.
        tile_columns: The number of columns of one tile.
    """

    def __init__(
        self, factors: Array, offsets: Array, names: pa.Array, tile_columns: int = TILE_COLUMNS
    ) -> None:
        self._tile_columns = tile_columns
        self._indices_by_name_rank = np.asarray(pc.sort_indices(names), np.int32)
        norms = np.sqrt(np.einsum("ij,ij->i", factors, factors, dtype=float))
        # Columns with large norms come first: they raise the thresholds for the later tiles.
        order = np.lexsort((-offsets, -norms))
        self._positions = np.argsort(order)
        self._name_ranks = np.argsort(self._indices_by_name_rank)[order]
        self._norms = norms[order]
        # Each query gets a final 1, so that the product includes the offsets.
        self._factors = np.empty((len(order), factors.shape[1] + 1), factors.dtype)
        self._factors[self._positions, :-1] = factors
        self._factors[self._positions, -1] = offsets

    def find_top_columns(self, queries: Array, excluded: Sparse, top_n: int) -> Array:
        """Return the indices of each row's best columns, best first.

        Args:
            queries: Shape (n, k).
            excluded: Shape (n, d). The columns that a row stores are left out of its result.
            top_n: The number of columns for each row.

        Returns:
            An int32 array of shape (n, min(`top_n`, d)), padded with -1.
        """
        column_count = len(self._factors)
        top_n = min(top_n, column_count)
        tile_columns = min(max(self._tile_columns, MIN_GROUPS_PER_RESULT * top_n), column_count)
        result = np.full((len(queries), top_n), -1, np.int32)

        def rank_batch(batch: slice) -> None:
            best = self._search_tiles(
                queries[batch], slice_rows(excluded, batch), top_n, tile_columns
            )
            ranks = _rank_within_rows(best.row_indices)
            result[batch][best.row_indices, ranks] = self._indices_by_name_rank[best.name_ranks]

        batches = list(iter_slices(len(queries), TILE_ENTRIES // tile_columns))
        if len(batches) < 2:
            parallel_map(rank_batch, batches)
            return result
        with _all_cores_lock, single_blas_thread:
            parallel_map(rank_batch, batches)
        return result

    def _search_tiles(
        self, queries: Array, excluded: Sparse, top_n: int, tile_columns: int
    ) -> _Candidates:
        """Return the best `top_n` entries of each row, sorted by row and then best first."""
        row_count = len(queries)
        dtype = self._factors.dtype
        query_norms = np.linalg.norm(queries.astype(float), axis=1)
        relative_errors = ZERO_TOLERANCE_ULPS * np.finfo(dtype).eps * query_norms
        max_errors = relative_errors * self._norms[0]
        queries = np.hstack([queries, np.ones((row_count, 1))], dtype=dtype)
        excluded_rows = np.arange(row_count).repeat(np.diff(excluded.indptr))
        excluded_positions = self._positions.take(excluded.indices)
        group_size = min(max(tile_columns // (MIN_GROUPS_PER_RESULT * top_n), 1), MAX_GROUP_SIZE)
        # The `top_n` largest group maxima of each row so far, of which the first is the smallest.
        top_maxima = np.full((row_count, top_n), -np.inf, dtype)
        thresholds = np.full(row_count, np.finfo(dtype).min)
        parts = []
        for tile in iter_slices(len(self._factors), tile_columns):
            factors = self._factors[tile]
            upper_bounds = query_norms * self._norms[tile.start] + factors[:, -1].max()
            is_active = upper_bounds >= thresholds
            active_rows = np.flatnonzero(is_active)
            if not len(active_rows):
                continue

            values = _multiply_padded(queries[active_rows], factors, group_size)
            is_in_tile = (tile.start <= excluded_positions) & (excluded_positions < tile.stop)
            entries = np.flatnonzero(is_in_tile & is_active[excluded_rows])
            tile_rows = np.searchsorted(active_rows, excluded_rows[entries])
            values[excluded_positions[entries] - tile.start, tile_rows] = -np.inf

            # Axes: the column within its group, the group, and the row.
            groups = values.reshape(group_size, -1, len(active_rows))
            maxima = groups.max(axis=0)
            merged_maxima = np.hstack([top_maxima[active_rows], maxima.T])
            merged_maxima.partition(-top_n, axis=1)
            top_maxima[active_rows] = merged_maxima[:, -top_n:]
            thresholds = np.maximum(thresholds, _widen_for_ties(top_maxima[:, 0]) - max_errors)

            tile_rows, positions, values = _find_large_values(
                groups, maxima, thresholds[active_rows]
            )
            row_indices = active_rows.take(tile_rows)
            errors = relative_errors.take(row_indices) * self._norms[tile].take(positions)
            values[np.abs(values) <= errors] = 0
            parts.append(_Candidates(row_indices, self._name_ranks[tile].take(positions), values))
            # Only large groups of tied values reach this limit.
            if sum(len(part.values) for part in parts) > TILE_ENTRIES:
                parts = [_select_best(parts, thresholds, top_n)]
        return _select_best(parts, thresholds, top_n)


def rank_values(values: Array, names: pa.Array, top_n: int) -> Array:
    """Return the indices of the `top_n` largest `values`, in the order of a `ColumnRanker`."""
    top_n = min(top_n, len(values))
    if not top_n:
        return np.zeros(0, int)
    threshold = _widen_for_ties(np.partition(values, -top_n)[-top_n])
    indices = np.flatnonzero(values >= threshold)
    indices = indices[np.asarray(pc.sort_indices(names.take(indices)))]
    candidates = _Candidates(np.zeros(len(indices), int), np.arange(len(indices)), values[indices])
    return indices[_select_best([candidates], np.array([threshold]), top_n).name_ranks]


def _widen_for_ties(lower_bounds: Array) -> Array:
    """Return thresholds that the values tied with `lower_bounds` also reach."""
    return lower_bounds - 2 * TIE_TOLERANCE * np.abs(lower_bounds)


def _multiply_padded(queries: Array, factors: Array, group_size: int) -> Array:
    """Return `factors @ queries.T`, padded with rows of -inf to a multiple of `group_size`."""
    padded_count = math.ceil(len(factors) / group_size) * group_size
    values = np.empty((padded_count, len(queries)), factors.dtype)
    np.matmul(factors, queries.T, out=values[: len(factors)])
    values[len(factors) :] = -np.inf
    return values


def _find_large_values(
    groups: Array, maxima: Array, thresholds: Array
) -> tuple[Array, Array, Array]:
    """Return the row, the tile column and the value of each entry that reaches its threshold."""
    group_size, group_count, row_count = groups.shape
    flat_indices = np.flatnonzero(maxima >= thresholds)
    group_indices, row_indices = np.divmod(flat_indices, row_count)
    values = groups.reshape(group_size, -1).take(flat_indices, axis=1)
    entries = np.flatnonzero(values >= thresholds.take(row_indices))
    member_indices, selected = np.divmod(entries, len(flat_indices))
    positions = member_indices * group_count + group_indices.take(selected)
    return row_indices.take(selected), positions, values.take(entries)


def _select_best(parts: list[_Candidates], thresholds: Array, top_n: int) -> _Candidates:
    """Return the best `top_n` candidates of each row, sorted by row and then best first."""
    candidates = _Candidates.concatenate(parts)
    retained = np.flatnonzero(candidates.values >= thresholds.take(candidates.row_indices))
    order = retained.take(np.argsort(-candidates.values.take(retained)))
    # NumPy's stable sort of 16-bit integers is a radix sort.
    row_keys = candidates.row_indices.take(order).astype(np.min_scalar_type(len(thresholds)))
    candidates = candidates.take(order.take(np.argsort(row_keys, kind="stable")))

    row_indices, name_ranks, values = candidates
    starts_tie = np.ones(len(values), bool)
    starts_tie[1:] = values[:-1] - values[1:] > TIE_TOLERANCE * np.abs(values[1:])
    starts_tie[1:] |= row_indices[1:] != row_indices[:-1]
    # The keys are nearly sorted, for which the stable sort is the fastest.
    order = np.argsort((np.cumsum(starts_tie) << 32) + name_ranks, kind="stable")
    return candidates.take(order[_rank_within_rows(row_indices) < top_n])


def _rank_within_rows(row_indices: Array) -> Array:
    """Return each entry's index among the entries of its row. `row_indices` must be sorted."""
    counts = np.bincount(row_indices)
    return np.arange(len(row_indices)) - (counts.cumsum() - counts).take(row_indices)
