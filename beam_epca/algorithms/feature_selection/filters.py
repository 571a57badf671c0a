"""Feature selection by a statistic of each column alone: entropy, missing values or variance."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from beam_epca.algorithms.analyzer import Analyzer, FitStep, ReducingAccumulator
from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.feature_selection.result import build_selection_model, select_by_score
from beam_epca.data.arrays import Array
from beam_epca.data.blocks import RowBlock
from beam_epca.data.store import Arrays
from beam_epca.errors import InputError, Setting
from beam_epca.model import Model
from beam_epca.preprocessing.preprocessor import Preprocessor
from beam_epca.statistics.accumulator import ColumnStatisticsAccumulator
from beam_epca.statistics.columns import ColumnStatistics


def select_by_entropy(
    context: FitContext, columns: ColumnStatistics, _: ColumnStatisticsAccumulator
) -> Model:
    """Keep exactly the columns that passed the entropy filter."""
    reason_codes = np.zeros(columns.selected_count, int)
    return build_selection_model(
        context, columns, columns.entropies, reason_codes, ["enough entropy"]
    )


def select_by_missing(
    context: FitContext, columns: ColumnStatistics, _: ColumnStatisticsAccumulator
) -> Model:
    """Keep the columns in which at most the fraction `max_missing` of the values is missing."""
    max_missing = context.method_settings.max_missing
    missing_fractions = columns.missing_counts / columns.row_count
    candidate_fractions = missing_fractions[: columns.selected_count]
    if candidate_fractions.min() > max_missing:
        raise InputError(
            "no column is left: the lowest fraction of missing values is "
            f"{candidate_fractions.min():.4g}; raise ",
            Setting("max_missing"),
        )
    reason_codes = (candidate_fractions > max_missing).astype(int)
    reasons = [
        f"at most {max_missing:g} of its values missing",
        f"over {max_missing:g} of its values missing",
    ]
    return build_selection_model(context, columns, missing_fractions, reason_codes, reasons)


def select_by_variance(
    context: FitContext, columns: ColumnStatistics, _: ColumnStatisticsAccumulator
) -> FitStep:
    """Keep columns by their variance after min-max scaling. Only 0/1 data needs no further pass."""
    if columns.is_binary:
        return _select_by_scaled_variance(context, columns, np.ones(columns.selected_count))
    return RangeAnalyzer(context, columns)


def _select_by_scaled_variance(
    context: FitContext, columns: ColumnStatistics, ranges: Array
) -> Model:
    scores = columns.variances[: columns.selected_count] / ranges**2
    return select_by_score(context, columns, scores, "min_variance", "scaled variance")


@dataclass(frozen=True)
class RangeAnalyzer(Analyzer[ReducingAccumulator]):
    """Finds each column's minimum and maximum, and extracts the selection by scaled variance."""

    columns: ColumnStatistics

    def create_accumulator(self) -> ReducingAccumulator:
        return ReducingAccumulator(_merge_extremes)

    def add_input(self, accumulator: ReducingAccumulator, block: RowBlock) -> ReducingAccumulator:
        rows = block.load()
        matrix = rows.matrix
        column_indices = Preprocessor(self.columns).find_column_indices(rows.names)
        extremes = {}
        for key, ufunc in (("min", np.fmin), ("max", np.fmax)):
            # The extra last entry receives index -1, which marks the unselected columns.
            values = np.full(self.columns.selected_count + 1, np.nan)
            if isinstance(matrix, np.ndarray):
                values[column_indices] = ufunc.reduce(matrix, axis=0)
            else:
                ufunc.at(values, column_indices.take(matrix.indices), matrix.data.astype(float))
            extremes[key] = values[:-1]
        return accumulator.add_arrays(extremes)

    def extract_output(self, accumulator: ReducingAccumulator) -> Model:
        columns = self.columns
        # Sparse blocks do not store their zeros.
        has_zero = columns.counts + columns.missing_counts < columns.row_count
        zeros = np.where(has_zero[: columns.selected_count], 0, np.nan)
        extremes = _merge_extremes([accumulator.load(), {"min": zeros, "max": zeros}])
        return _select_by_scaled_variance(self.context, columns, extremes["max"] - extremes["min"])


def _merge_extremes(extremes: Sequence[Arrays]) -> Arrays:
    return {
        "min": np.fmin.reduce([arrays["min"] for arrays in extremes]),
        "max": np.fmax.reduce([arrays["max"] for arrays in extremes]),
    }
