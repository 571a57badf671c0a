"""The first pass of every method: count the columns, and apply the entropy filter."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial, reduce
from pkgutil import resolve_name

from beam_epca.algorithms.analyzer import Analyzer, FitStep
from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.weighting import WeightingAnalyzer
from beam_epca.data.blocks import RowBlock
from beam_epca.data.schema import InputSchema
from beam_epca.data.store import ArrayStore
from beam_epca.errors import InputError, Message, Setting
from beam_epca.method_settings import METHODS
from beam_epca.preprocessing.entropy_filter import filter_columns
from beam_epca.preprocessing.id_checks import check_counted_ids
from beam_epca.preprocessing.weighting import ELEMENTWISE_WEIGHTINGS
from beam_epca.runtime.budget import COLUMN_BYTES, check_budget, get_accumulator_bytes
from beam_epca.settings import FitSettings
from beam_epca.statistics.accumulator import (
    MAX_LABELS,
    ColumnStatisticsAccumulator,
    SpillPolicy,
    StatisticsSize,
)
from beam_epca.statistics.columns import ColumnStatistics, rank_columns
from beam_epca.validation import format_size

logger = logging.getLogger("beam_epca")


class ColumnStatisticsAnalyzer(Analyzer[ColumnStatisticsAccumulator]):
    """Accumulates each column's counts, moments and histogram. Its output is that accumulator.

    An input is a `RowBlock`, or the stored statistics of a partition of `update`.
    """

    def create_accumulator(self) -> ColumnStatisticsAccumulator:
        return ColumnStatisticsAccumulator()

    def add_input(
        self,
        accumulator: ColumnStatisticsAccumulator,
        block: RowBlock | ColumnStatisticsAccumulator,
    ) -> ColumnStatisticsAccumulator:
        # The default budget depends on the worker's memory, so it is computed on the worker.
        max_bytes = get_accumulator_bytes(self.context.settings.memory)
        spill_policy = SpillPolicy(self.context.store, max_bytes)
        if isinstance(block, RowBlock):
            return accumulator.add_block(block, spill_policy)
        return accumulator.merge(block, spill_policy)

    def merge_accumulators(
        self, accumulators: Iterable[ColumnStatisticsAccumulator]
    ) -> ColumnStatisticsAccumulator:
        return reduce(self.add_input, accumulators)

    def extract_output(
        self, accumulator: ColumnStatisticsAccumulator
    ) -> ColumnStatisticsAccumulator:
        return accumulator.compact(self.context.store)


def start_method(statistics: ColumnStatisticsAccumulator, context: FitContext) -> FitStep:
    """Apply the entropy filter, and return the next analyzer, or the method's model.

    A weighted fit has a `WeightingAnalyzer` before the analyzers of its method.
    """
    columns = select_columns(statistics, context.settings, context.shared_store)
    context = replace(context, schema=_build_model_schema(statistics))
    if not context.settings.is_weighted:
        return _call_entry_point(context, statistics, columns)
    _check_can_reweight(statistics, context.settings.weighting)
    return WeightingAnalyzer(context, columns, partial(_call_entry_point, context, statistics))


def _call_entry_point(
    context: FitContext, statistics: ColumnStatisticsAccumulator, columns: ColumnStatistics
) -> FitStep:
    entry_point = METHODS[context.method_settings.method].entry_point
    return resolve_name(entry_point)(context, columns, statistics)


def _check_can_reweight(statistics: ColumnStatisticsAccumulator, weighting: str) -> None:
    """Raise `InputError` if `weighting` needs rows of which only the cross-products are stored."""
    # On 0/1 data, an elementwise weighting multiplies every entry by the same constant.
    is_constant_factor = weighting in ELEMENTWISE_WEIGHTINGS and statistics.is_binary
    if statistics.has_cross_product_matrix and not is_constant_factor:
        raise InputError(
            "some earlier rows were added without a weighting, and only their cross-products are "
            "stored, to which ",
            Setting("weighting", weighting),
            " cannot be applied. Add all rows again with that weighting, to a new state directory "
            "or estimator; or continue with ",
            Setting("weighting", "none"),
        )


def select_columns(
    statistics: ColumnStatisticsAccumulator, settings: FitSettings, store: ArrayStore
) -> ColumnStatistics:
    """Return all columns ranked by entropy, with those that pass the entropy filter first.

    Raises:
        InputError: If there are fewer than two rows, no column passes, the column names exceed the
            memory budget, or the ids were probably parsed incorrectly.
    """
    if statistics.row_count < 2:
        raise InputError(f"a fit needs at least two rows, and the input has {statistics.row_count}")
    check_names_fit(statistics.get_size(), settings.memory)
    columns = rank_columns(statistics, presence=settings.uses_presence_entropy)
    columns = filter_columns(columns, settings, store)
    assert statistics.schema
    check_counted_ids(columns, statistics.schema)
    logger.info("Kept %s of %s columns", f"{columns.selected_count:,}", f"{len(columns.names):,}")
    return columns


def check_names_fit(size: StatisticsSize, memory: int | str | None) -> None:
    """Raise `InputError` unless `memory` holds the two copies of the names that sorting needs."""
    check_budget(
        memory,
        COLUMN_BYTES * size.column_count + 2 * size.name_bytes,
        f"ranking {size.column_count:,} distinct columns with "
        f"{format_size(size.name_bytes)} of names",
        Message(
            "shorten the ids. If row ids or times are being read as columns, drop them with ",
            Setting("has_id", True),
            " or ",
            Setting("skip_fields"),
        ),
    )


def _build_model_schema(statistics: ColumnStatisticsAccumulator) -> InputSchema:
    """Return the input schema to store in the model."""
    assert statistics.schema
    labels = statistics.schema.labels or None
    # Labels that repeat are classes. With them, `project` can tell whether new input has labels.
    has_classes = 0 < len(statistics.labels) <= min(MAX_LABELS, statistics.row_count / 2)
    if labels is None and has_classes:
        labels = tuple(sorted(statistics.labels))
    return replace(statistics.schema, labels=labels, zero_based=False)
