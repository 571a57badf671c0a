"""The window method of feature selection.

A column's window is the W other columns that it is most correlated with. Each round drops the W
columns that appear in the most windows. The method stops once the row sums of the absolute
correlation matrix, over the remaining columns, are nearly equal.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, log2
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.covariance import CovarianceAnalyzer
from beam_epca.algorithms.feature_selection.correlation_matrix import (
    MAX_COLUMNS,
    CorrelationMatrix,
    check_column_count,
    plan_correlations,
)
from beam_epca.algorithms.feature_selection.explained_variance import (
    compute_r_squared,
    estimate_explained_variance,
)
from beam_epca.algorithms.feature_selection.result import build_selection_model
from beam_epca.covariance.accumulator import CovarianceAccumulator
from beam_epca.data.arrays import CACHE_ENTRIES, Array, iter_slices
from beam_epca.data.store import ArrayRef, ArrayStore
from beam_epca.model import Model
from beam_epca.runtime.parallel import parallel_map
from beam_epca.statistics.accumulator import ColumnStatisticsAccumulator
from beam_epca.statistics.columns import ColumnStatistics

# Correlations are stored in fixed point with this scale, so that sums are exact and can tie.
FIXED_POINT_SCALE = 2**30
# A sort key is a correlation times this, plus a column tag. It must exceed `MAX_COLUMNS`.
TAG_RANGE = 2**16
# An exact regression takes cubic time, and its matrix has 128 MB at this many kept columns.
MAX_EXACT_REGRESSION_COLUMNS = 4_000


def select_by_window(
    context: FitContext,
    columns: ColumnStatistics,
    _: ColumnStatisticsAccumulator,
    max_columns: int = MAX_COLUMNS,
) -> "WindowAnalyzer":
    """Return the covariance pass of the window method."""
    plan = plan_correlations(context, columns)
    check_column_count(context, columns.selected_count, max_columns)
    return WindowAnalyzer(context, plan)


@dataclass(frozen=True)
class WindowAnalyzer(CovarianceAnalyzer):
    """Runs the rounds of the window method, and measures the variance that its result explains."""

    max_exact_regression_columns: int = MAX_EXACT_REGRESSION_COLUMNS

    def extract_output(self, accumulator: CovarianceAccumulator) -> Model:
        columns = self.plan.preprocessor.columns
        correlations = CorrelationMatrix(accumulator, self.plan)
        drop_rounds, row_sums = self._run_rounds(correlations)
        kept_indices = np.flatnonzero(drop_rounds == 0)
        has_dropped = len(kept_indices) < columns.selected_count
        is_estimated = has_dropped and len(kept_indices) > self.max_exact_regression_columns
        explained_variance = columns.variances[kept_indices].sum()
        if is_estimated:
            scatter = accumulator.build_operator(self.plan.preprocessor, self.plan.solver)
            explained_variance += estimate_explained_variance(
                scatter, kept_indices, accumulator.row_count
            )
        elif has_dropped:
            r_squared = compute_r_squared(correlations, kept_indices)
            explained_variance = r_squared @ columns.variances[: columns.selected_count]
        reasons = ["remaining when the row sums converged"]
        for round_number in range(1, drop_rounds.max() + 1):
            reasons.append(f"most often in a window in round {round_number}")
        return build_selection_model(
            self.context,
            columns,
            row_sums,
            drop_rounds,
            reasons,
            variance_explained=float(explained_variance / columns.variances.sum()),
            estimated=is_estimated,
        )

    def _run_rounds(self, correlations: CorrelationMatrix) -> tuple[Array, Array]:
        """Return the round that dropped each column, or 0, and each column's last row sum.

        Ties go to the larger row sum and then to the first name, both within a window and among
        the counts. Otherwise an uncorrelated column could be dropped because of its name alone.
        """
        parameters = self.context.method_settings
        panels, row_sums = _store_panels(correlations, self.context.store)
        window_size = WindowSize(parameters.window_share, correlations.column_count)
        min_range = parameters.stop_share * np.ptp(row_sums)
        drop_rounds = np.zeros(correlations.column_count, int)
        remaining = np.asarray(pc.sort_indices(self.plan.preprocessor.names), int)
        while min_range and np.ptp(row_sums[remaining]) >= min_range:
            size = window_size.adjust_to(len(remaining))
            ranked = remaining[np.argsort(-row_sums[remaining], kind="stable")]
            appearance_counts = _count_appearances(panels, ranked, size)
            dropped = ranked[np.argsort(-appearance_counts, kind="stable")[:size]]
            drop_rounds[dropped] = drop_rounds.max() + 1
            remaining = remaining[drop_rounds[remaining] == 0]
            for panel in panels:
                for rows in panel.iter_rows(dropped):
                    row_sums[remaining] -= rows.sum(axis=0, dtype=np.int64)[remaining]
        return drop_rounds, row_sums.clip(0) / FIXED_POINT_SCALE


class WindowSize:
    """W = ceil(e d) for d columns. Adjustment t changes e by e0 log2((t + 2) / (t + 1)).

    The steps tend to zero but their sum diverges, so W always reaches its valid range.
    """

    def __init__(self, initial_fraction: float, column_count: int) -> None:
        self._initial_fraction = initial_fraction
        self._fraction = initial_fraction
        self._column_count = column_count
        self._adjustment_count = 0

    def adjust_to(self, remaining_count: int) -> int:
        """Return a W from 1 to `remaining_count` - 1. At least two columns must remain."""
        while True:
            size = ceil(round(self._fraction * self._column_count, 9))
            if 0 < size < remaining_count:
                return size
            self._adjustment_count += 1
            ratio = (self._adjustment_count + 2) / (self._adjustment_count + 1)
            step = self._initial_fraction * log2(ratio)
            self._fraction += -step if size > 0 else step


class _StoredPanel(NamedTuple):
    """The rows `rows` of the absolute correlation matrix in fixed point, with a zero diagonal."""

    rows: slice
    data: ArrayRef

    def iter_rows(self, row_indices: Array) -> Iterator[Array]:
        """Yield those of the rows `row_indices` that this panel has, in cache-sized chunks."""
        is_in_panel = (row_indices >= self.rows.start) & (row_indices < self.rows.stop)
        local_indices = np.sort(row_indices[is_in_panel]) - self.rows.start
        if not len(local_indices):
            return
        magnitudes = self.data.load()["magnitudes"]
        for chunk in iter_slices(len(local_indices), CACHE_ENTRIES // magnitudes.shape[1]):
            yield magnitudes[local_indices[chunk]]


def _store_panels(
    correlations: CorrelationMatrix, store: ArrayStore
) -> tuple[list[_StoredPanel], Array]:
    """Store the absolute correlation matrix, and return its panels and its row sums."""
    row_sums = np.zeros(correlations.column_count, np.int64)

    def store_panel(rows: slice) -> _StoredPanel:
        panel = correlations.compute_panel(rows)
        np.abs(panel, out=panel)
        panel *= FIXED_POINT_SCALE
        magnitudes = np.rint(panel, out=panel).astype(np.uint32)
        np.fill_diagonal(magnitudes[:, rows], 0)
        row_sums[rows] = magnitudes.sum(axis=1)
        return _StoredPanel(rows, store.put({"magnitudes": magnitudes}))

    return list(correlations.map_panels(store_panel)), row_sums


def _count_appearances(panels: list[_StoredPanel], ranked: Array, window_size: int) -> Array:
    """Return the number of windows that contain each of the remaining columns `ranked`."""
    # The low bits of a sort key identify its column, and break ties in favor of the earlier one.
    tags = np.arange(len(ranked))[::-1].copy()

    def count_in_panel(panel: _StoredPanel) -> Array:
        counts_by_tag = np.zeros(len(ranked), int)
        for rows in panel.iter_rows(ranked):
            sort_keys = np.multiply(rows.take(ranked, axis=1), TAG_RANGE, dtype=np.int64)
            sort_keys += tags
            sort_keys.partition(-window_size, axis=1)
            window_tags = sort_keys[:, -window_size:] & (TAG_RANGE - 1)
            counts_by_tag += np.bincount(window_tags.ravel(), minlength=len(ranked))
        return counts_by_tag[::-1]

    return np.sum(parallel_map(count_in_panel, panels), axis=0)
