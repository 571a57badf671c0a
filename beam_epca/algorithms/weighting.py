"""The pass that fits a weighting: it measures the means and variances of the weighted columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from beam_epca.algorithms.analyzer import Analyzer, ReducingAccumulator
from beam_epca.data.arrays import (
    Array,
    Matrix,
    find_indices,
    reindex_columns,
    square_entries,
    sum_squares,
    to_dense,
)
from beam_epca.data.blocks import RowBlock
from beam_epca.data.store import Arrays
from beam_epca.errors import InputError, Setting
from beam_epca.preprocessing.weighting import Weighting
from beam_epca.runtime.parallel import single_blas_thread
from beam_epca.statistics.columns import ColumnStatistics

# A centered sum of squares is recomputed if it is below this fraction of the uncentered one.
MIN_CENTERED_FRACTION = 1e-2
# A column is constant if its standard deviation is within this rounding error of its mean.
CONSTANT_TOLERANCE = 8 * np.finfo(float).eps


@dataclass(frozen=True)
class WeightingAnalyzer(Analyzer[ReducingAccumulator]):
    """Accumulates the moments of the selected columns, weighted by `context.settings.weighting`.

    Attributes:
        columns: The result of the entropy filter.
        continue_fit: Returns the output of the pass from `columns` with the fitted weighting.
    """

    columns: ColumnStatistics
    continue_fit: Callable[[ColumnStatistics], Any]

    def create_accumulator(self) -> ReducingAccumulator:
        return ReducingAccumulator(_merge_moments)

    def add_input(self, accumulator: ReducingAccumulator, block: RowBlock) -> ReducingAccumulator:
        if preserves_indicators(self.context.settings.weighting, self.columns):
            return accumulator
        weighting = self._create_weighting()
        rows = block.load()
        column_indices = find_indices(rows.names, weighting.column_names)
        matrix = reindex_columns(rows.matrix, column_indices, self.columns.selected_count)
        with single_blas_thread:
            values, row_weights, row_sizes = weighting.compute_factors(matrix)
            moments = _compute_moments(values, row_weights, weighting.column_weights)
        totals = np.array([block.row_count, row_sizes.sum()], float)
        return accumulator.add_arrays(moments | {"totals": totals})

    def extract_output(self, accumulator: ReducingAccumulator) -> Any:
        weighting = self._create_weighting()
        row_count = self.columns.row_count
        if preserves_indicators(weighting.name, self.columns):
            counts = self.columns.counts[: self.columns.selected_count]
            means = weighting.unit_value * counts / row_count
            variances = weighting.unit_value * means * (row_count - counts) / (row_count - 1)
            mean_row_size = 0.0
        else:
            moments = accumulator.load()
            means = moments["means"]
            variances = moments["squares"] / (row_count - 1)
            variances[variances <= (CONSTANT_TOLERANCE * means) ** 2] = 0
            mean_row_size = weighting.mean_row_size or float(moments["totals"][1] / row_count)
        if not variances.any():
            raise InputError(
                Setting("weighting", weighting.name),
                " makes every selected column constant, so all rows are the same; choose another ",
                Setting("weighting"),
            )
        arrays = {
            "weights": weighting.column_weights,
            "weighted_means": means,
            "weighted_variances": variances,
        }
        store = self.context.shared_store
        return self.continue_fit(
            self.columns.add_weighting(weighting.name, mean_row_size, arrays, store)
        )

    def _create_weighting(self) -> Weighting:
        # It is not a field, because its arrays would be pickled with each block.
        return Weighting.from_statistics(self.context.settings.weighting, self.columns)


def preserves_indicators(weighting: str, columns: ColumnStatistics) -> bool:
    """Return whether each weighted entry is 0 or one constant, so that counts give the moments."""
    return weighting == "binary" or (weighting == "log" and columns.is_binary)


def _compute_moments(values: Matrix, row_weights: Array, column_weights: Array) -> dict[str, Array]:
    """Return each weighted column's mean and sum of squared deviations, from the three factors."""
    row_count = values.shape[0]
    means = values.T @ row_weights * column_weights / row_count
    uncentered_squares = square_entries(values).T @ row_weights**2 * column_weights**2
    squares = uncentered_squares - row_count * means**2
    # These columns are nonzero in nearly every row, so a dense copy of them is small.
    inaccurate = np.flatnonzero(squares < MIN_CENTERED_FRACTION * uncentered_squares)
    if len(inaccurate):
        weighted = to_dense(values[:, inaccurate]) * column_weights[inaccurate]
        deviations = weighted * row_weights[:, None] - means[inaccurate]
        corrections = deviations.mean(axis=0)
        deviations -= corrections
        means[inaccurate] += corrections
        squares[inaccurate] = sum_squares(deviations, 0)
    return {"means": means, "squares": squares}


def _merge_moments(parts: Sequence[Arrays]) -> Arrays:
    """Merge "means", "squares" and "totals" (the row count and the sum of the row sizes)."""

    def merge_pair(left: Arrays, right: Arrays) -> Arrays:
        totals = left["totals"] + right["totals"]
        right_fraction = right["totals"][0] / totals[0]
        deltas = right["means"] - left["means"]
        between_squares = deltas**2 * left["totals"][0] * right_fraction
        return {
            "means": left["means"] + deltas * right_fraction,
            "squares": left["squares"] + right["squares"] + between_squares,
            "totals": totals,
        }

    return reduce(merge_pair, parts)
