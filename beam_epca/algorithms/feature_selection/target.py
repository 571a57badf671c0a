"""Feature selection by each column's Pearson or Spearman correlation with the label."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.covariance import BlockAnalyzer
from beam_epca.algorithms.feature_selection.result import select_by_score
from beam_epca.algorithms.labels import check_all_labeled, check_has_labels
from beam_epca.covariance.accumulator import CovarianceAccumulator
from beam_epca.data.arrays import (
    Array,
    Matrix,
    batch_by_size,
    cast_matrix,
    iter_slices,
    sum_columns,
)
from beam_epca.data.blocks import RowBlock, Rows
from beam_epca.data.store import IN_MEMORY_STORE
from beam_epca.errors import InputError, Setting
from beam_epca.io.parsers.numbers import MAX_ABS_VALUE, to_numbers
from beam_epca.model import Model
from beam_epca.preprocessing.preprocessor import Preprocessor
from beam_epca.runtime.budget import get_available_bytes
from beam_epca.runtime.parallel import parallel_map
from beam_epca.runtime.resources import get_core_count
from beam_epca.statistics.accumulator import ColumnStatisticsAccumulator
from beam_epca.statistics.columns import ColumnStatistics

TARGET_METHOD = Setting("method", "target")
# Ranking needs these bytes for each loaded entry, and for each row of the column in each thread.
RANKING_ENTRY_BYTES = 32
RANKING_ROW_BYTES = 80
# The columns of a matrix are ranked in this many parallel tasks.
RANKING_TASK_COUNT = 64


def select_by_target(
    context: FitContext, columns: ColumnStatistics, statistics: ColumnStatisticsAccumulator
) -> "TargetAnalyzer":
    """Check the labels, and return the pass that correlates the columns with them."""
    check_has_labels(statistics.labels, TARGET_METHOD)
    labels = pa.array(sorted(statistics.labels))
    decimal = context.schema.decimal
    # Two labels that are not both numbers count as 0 and 1, in sorted order.
    is_binary = len(labels) == 2 and np.isinf(to_numbers(labels, decimal)).any()
    positive_label = labels[1].as_py() if is_binary else None
    targets = _encode_labels(labels, positive_label, decimal)
    if not np.ptp(targets):
        raise InputError(f"every label is {labels[0].as_py()!r}, so nothing correlates with it")
    arguments = context, Preprocessor(columns), positive_label, float(np.median(targets))
    if context.method_settings.correlation == "pearson":
        return PearsonAnalyzer(*arguments)
    return SpearmanAnalyzer(*arguments)


def _encode_labels(labels: pa.Array, positive_label: str | None, decimal: str) -> Array:
    if positive_label is not None:
        return np.asarray(pc.equal(labels, positive_label), float)
    numbers = to_numbers(labels, decimal)
    is_valid = np.abs(numbers) <= MAX_ABS_VALUE
    if not is_valid.all():
        raise InputError(
            TARGET_METHOD,
            " needs labels that are numbers, or exactly two classes, and one label is "
            f"{labels[int(is_valid.argmin())].as_py()!r}; for more classes, fit with ",
            Setting("method", "lda"),
        )
    return numbers


@dataclass(frozen=True)
class TargetAnalyzer(BlockAnalyzer):
    """The label handling that both correlations share.

    Attributes:
        preprocessor: The columns that passed the entropy filter.
        positive_label: The one of two classes that counts as 1, or None if labels are numbers.
        shift: A value near the mean label. Subtracting it first avoids cancellation.
    """

    preprocessor: Preprocessor
    positive_label: str | None
    shift: float

    def _get_targets(self, rows: Rows) -> Array:
        check_all_labeled(rows, TARGET_METHOD)
        decimal = self.context.schema.decimal
        return _encode_labels(rows.labels, self.positive_label, decimal) - self.shift

    def _compute_column_norms(self) -> Array:
        """Return the Euclidean norm of each centered column."""
        return np.sqrt(self.preprocessor.variances * (self.preprocessor.columns.row_count - 1))

    def _build_model(self, correlations: Array) -> Model:
        scores = correlations.clip(-1, 1)
        columns = self.preprocessor.columns
        return select_by_score(self.context, columns, scores, "min_correlation", "correlation")


class PearsonAnalyzer(TargetAnalyzer):
    """Accumulates each column's product with the label."""

    def add_input(
        self, accumulator: CovarianceAccumulator, block: RowBlock
    ) -> CovarianceAccumulator:
        rows = block.load()
        matrix = self.preprocessor.transform_rows(rows)
        targets = self._get_targets(rows)
        if self.preprocessor.is_dense:
            products = np.einsum("i,ij", targets, matrix)
        else:
            products = targets @ matrix
        target_moments = np.array([targets.sum(), (targets**2).sum()])
        accumulator.add_sums(
            {"sums": sum_columns(matrix), "products": products, "target_moments": target_moments}
        )
        return accumulator

    def extract_output(self, accumulator: CovarianceAccumulator) -> Model:
        totals = accumulator.get_totals()
        target_sum, target_square_sum = totals["target_moments"]
        target_mean = target_sum / self.preprocessor.columns.row_count
        target_norm = np.sqrt(target_square_sum - target_sum * target_mean)
        centered_products = totals["products"] - totals["sums"] * target_mean
        return self._build_model(centered_products / (target_norm * self._compute_column_norms()))


@dataclass(frozen=True)
class SpearmanAnalyzer(TargetAnalyzer):
    """Collects the blocks. Ranks need whole columns, so one worker loads them in batches.

    Attributes:
        batch_entries: The entries in each batch of columns. By default, what the budget allows.
    """

    batch_entries: int | None = None

    def extract_output(self, accumulator: CovarianceAccumulator) -> Model:
        columns = self.preprocessor.columns
        batch_entries = self.batch_entries or self._get_max_batch_entries()
        targets = parallel_map(
            lambda block: self._get_targets(block.load()), accumulator.get_sorted_blocks()
        )
        target_ranks = _compute_unit_ranks(np.concatenate(targets))
        del targets
        # In the worst case, a batch of sparse columns is full enough to be loaded as a dense one.
        stored_counts = columns.counts + columns.missing_counts
        entry_counts = np.minimum(4 * stored_counts, columns.row_count).tolist()
        correlations = []
        batches = batch_by_size(
            range(columns.selected_count), entry_counts.__getitem__, batch_entries
        )
        for indices in batches:
            batch_columns = columns.reorder(np.array(indices), len(indices), IN_MEMORY_STORE)
            matrix = accumulator.load_matrix(Preprocessor(batch_columns))
            if columns.is_binary:
                # The ranks of a 0/1 column are an affine function of its values.
                norms = self._compute_column_norms()[indices]
                correlations.append(target_ranks @ cast_matrix(matrix, float) / norms)
            else:
                correlations.append(_compute_rank_correlations(matrix, target_ranks))
        return self._build_model(np.concatenate(correlations))

    def _get_max_batch_entries(self) -> int:
        columns = self.preprocessor.columns
        available_bytes = get_available_bytes(self.context.settings.memory, len(columns.names))
        available_bytes -= RANKING_ROW_BYTES * get_core_count() * columns.row_count
        # A batch ends after the column that fills it, so reserve one more column.
        batch_entries = available_bytes // RANKING_ENTRY_BYTES - columns.row_count
        if batch_entries < 0:
            raise InputError(
                f"ranking {columns.row_count:,} rows exceeds the memory budget; raise ",
                Setting("memory"),
                ", or pass ",
                Setting("correlation", "pearson"),
            )
        return batch_entries


def _compute_unit_ranks(values: Array) -> Array:
    """Return the ranks of `values`, centered and scaled to norm 1. Ties get their mean rank."""
    # Importing scipy.stats for `rankdata` would take longer than a small job's ranking.
    _, tie_indices, tie_sizes = np.unique(values, return_inverse=True, return_counts=True)
    ranks = _compute_centered_ranks(tie_sizes).take(tie_indices)
    return ranks / np.linalg.norm(ranks)


def _compute_rank_correlations(matrix: Matrix, target_ranks: Array) -> Array:
    """Return the Spearman correlation of each nonconstant column of `matrix` with the target.

    `scipy.stats.spearmanr` would convert a sparse matrix to a dense one.
    """
    row_count, column_count = matrix.shape
    is_dense = isinstance(matrix, np.ndarray)
    transposed: Any = np.ascontiguousarray(matrix.T) if is_dense else sp.csr_array(matrix.T)

    def correlate_column(column: int) -> float:
        if is_dense:
            values = transposed[column]
            ranks = target_ranks
        else:
            entries = slice(transposed.indptr[column], transposed.indptr[column + 1])
            values = transposed.data[entries]
            ranks = target_ranks.take(transposed.indices[entries])
        # One more entry represents all implicit zeros. The centered target ranks sum to 0.
        multiplicities = np.append(np.ones(len(values)), row_count - len(values))
        values = np.append(values, 0)
        ranks = np.append(ranks, -ranks.sum())
        order = values.argsort()
        tie_starts = np.flatnonzero(np.diff(values.take(order), prepend=-np.inf))
        tie_sizes = np.add.reduceat(multiplicities.take(order), tie_starts)
        target_rank_sums = np.add.reduceat(ranks.take(order), tie_starts)
        value_ranks = _compute_centered_ranks(tie_sizes)
        norm = np.sqrt((tie_sizes * value_ranks**2).sum())
        return float((value_ranks * target_rank_sums).sum() / norm)

    def correlate_columns(columns: slice) -> list[float]:
        return [correlate_column(column) for column in range(columns.start, columns.stop)]

    tasks = iter_slices(column_count, 1 + column_count // RANKING_TASK_COUNT)
    return np.concatenate(parallel_map(correlate_columns, tasks))


def _compute_centered_ranks(tie_sizes: Array) -> Array:
    """Return the mean rank of each group of tied values, minus the mean of all ranks."""
    cumulative_sizes = np.cumsum(tie_sizes)
    return cumulative_sizes - (tie_sizes + cumulative_sizes[-1]) / 2
