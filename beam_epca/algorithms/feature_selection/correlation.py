"""Feature selection that drops each column that is highly correlated with a kept one."""

import numpy as np

from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.covariance import CovarianceAnalyzer
from beam_epca.algorithms.feature_selection.correlation_matrix import (
    MAX_COLUMNS,
    CorrelationMatrix,
    check_column_count,
    plan_correlations,
)
from beam_epca.algorithms.feature_selection.result import build_selection_model
from beam_epca.covariance.accumulator import CovarianceAccumulator
from beam_epca.covariance.plans import CovarianceStrategy
from beam_epca.data.arrays import Array, Matrix
from beam_epca.model import Model
from beam_epca.statistics.accumulator import ColumnStatisticsAccumulator
from beam_epca.statistics.columns import ColumnStatistics

# Correlations that differ by less than this are equal, so rounding cannot separate them.
TIE_TOLERANCE = 1e-12


def select_by_correlation(
    context: FitContext,
    columns: ColumnStatistics,
    _: ColumnStatisticsAccumulator,
    max_streamed_columns: int = MAX_COLUMNS,
) -> "CorrelationFilterAnalyzer":
    """Return the covariance pass of the correlation filter."""
    plan = plan_correlations(context, columns)
    if plan.solver.strategy is CovarianceStrategy.STREAMED:
        condition = " when the rows exceed the memory budget"
        check_column_count(context, columns.selected_count, max_streamed_columns, condition)
    return CorrelationFilterAnalyzer(context, plan)


class CorrelationFilterAnalyzer(CovarianceAnalyzer):
    """Visits the columns by descending entropy, and keeps those that resemble no kept column."""

    def extract_output(self, accumulator: CovarianceAccumulator) -> Model:
        threshold = self.context.method_settings.max_correlation
        selector = _GreedySelector(CorrelationMatrix(accumulator, self.plan), threshold)
        selector.visit_columns()
        reasons = [
            f"correlation of at most {threshold:g} with each kept column of more entropy",
            f"correlation above {threshold:g} with a kept column of more entropy",
        ]
        return build_selection_model(
            self.context,
            self.plan.preprocessor.columns,
            selector.max_correlations.clip(0, 1),
            (selector.substitute_indices >= 0).astype(int),
            reasons,
            selector.substitute_indices,
        )


class _GreedySelector:
    """The state of the correlation filter while it visits the columns in order.

    Attributes:
        max_correlations: Each column's largest absolute correlation with an earlier kept column.
        substitute_indices: That kept column, for a dropped column; -1 for a kept one.
    """

    def __init__(self, correlations: CorrelationMatrix, threshold: float) -> None:
        self._correlations = correlations
        self._threshold = threshold
        self.max_correlations = np.zeros(correlations.column_count)
        self.substitute_indices = np.full(correlations.column_count, -1)
        # These are zero until a column is kept, so that all other columns have correlation 0.
        self._kept_scales = np.zeros(correlations.column_count)
        self._kept_means = np.zeros(correlations.column_count)
        self._max_kept_mean = 0.0

    def visit_columns(self) -> None:
        """Decide on every column. Each decision depends on all earlier ones."""

        def load_panel(panel: slice) -> tuple[slice, Matrix]:
            return panel, self._correlations.compute_products(panel)

        for panel, products in self._correlations.map_panels(load_panel):
            for row, column in enumerate(range(panel.start, panel.stop)):
                self._decide_column(column, *self._correlate_with_kept(column, products, row))

    def _correlate_with_kept(
        self, column: int, products: Matrix, row: int
    ) -> tuple[Array, Array | None]:
        """Return absolute correlations of `column`, whose row of X'X is `products[row]`.

        Returns:
            The correlations, and the indices of the other columns. Those are None if the
            correlations cover all columns up to `column`.
        """
        preceding = slice(column + 1)
        if isinstance(products, np.ndarray):
            return self._scale_products(column, products[row, preceding], preceding), None
        entries = slice(products.indptr[row], products.indptr[row + 1])
        other_indices = products.indices[entries]
        magnitudes = self._scale_products(column, products.data[entries], other_indices)
        # Columns with no row in common are correlated too, but by at most this much.
        disjoint_bound = abs(self._correlations.scaled_means[column]) * self._max_kept_mean
        if magnitudes.max(initial=0) > disjoint_bound + TIE_TOLERANCE:
            return magnitudes, other_indices
        dense_products = np.bincount(other_indices, products.data[entries], column + 1)[preceding]
        return self._scale_products(column, dense_products, preceding), None

    def _scale_products(self, column: int, products: Array, others: Array | slice) -> Array:
        scaled = products * self._kept_scales[others] * self._correlations.scales[column]
        return np.abs(scaled - self._correlations.scaled_means[column] * self._kept_means[others])

    def _decide_column(self, column: int, magnitudes: Array, other_indices: Array | None) -> None:
        max_correlation = magnitudes.max()
        self.max_correlations[column] = max_correlation
        if max_correlation > self._threshold + TIE_TOLERANCE:
            tied_indices = np.flatnonzero(magnitudes >= max_correlation - TIE_TOLERANCE)
            if other_indices is not None:
                tied_indices = other_indices[tied_indices]
            self.substitute_indices[column] = tied_indices.min()
            return
        self._kept_scales[column] = self._correlations.scales[column]
        self._kept_means[column] = self._correlations.scaled_means[column]
        self._max_kept_mean = max(self._max_kept_mean, abs(self._kept_means[column]))
