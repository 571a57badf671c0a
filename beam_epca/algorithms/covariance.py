"""The pass that accumulates the covariance, for a fit or for storage."""

from dataclasses import dataclass
from typing import Any

from beam_epca.algorithms.analyzer import Analyzer
from beam_epca.algorithms.column_statistics import check_names_fit
from beam_epca.algorithms.context import FitContext
from beam_epca.covariance.accumulator import CovarianceAccumulator
from beam_epca.covariance.plans import CovarianceStrategy, FitPlan, SolverPlan
from beam_epca.covariance.stored_products import CrossProductMatrix, StoragePreprocessor
from beam_epca.data.blocks import RowBlock
from beam_epca.data.schema import InputSchema
from beam_epca.runtime.budget import (
    COLUMN_BYTES,
    check_budget,
    get_memory_budget,
    get_thread_count,
)
from beam_epca.statistics.accumulator import ColumnStatisticsAccumulator
from beam_epca.statistics.columns import rank_columns

# A stored histogram bin has 20 bytes, and the accumulator that reads it needs 8 more.
STORED_BIN_BYTES = 28


class BlockAnalyzer(Analyzer[CovarianceAccumulator]):
    """Collects references to the blocks in a `CovarianceAccumulator`, which is its output.

    Subclasses accumulate sums or cross-products instead, and extract a result from them.
    """

    def create_accumulator(self) -> CovarianceAccumulator:
        return CovarianceAccumulator()

    def add_input(
        self, accumulator: CovarianceAccumulator, block: RowBlock
    ) -> CovarianceAccumulator:
        return accumulator.add_block(block)

    def extract_output(self, accumulator: CovarianceAccumulator) -> Any:
        return accumulator


@dataclass(frozen=True)
class CovarianceAnalyzer(BlockAnalyzer):
    """Accumulates the cross-products of the selected columns, by the strategy of `plan`.

    An input is a `RowBlock`, or the stored `CrossProductMatrix` of a partition.
    """

    plan: FitPlan

    @property
    def thread_count(self) -> int:
        return self.plan.solver.thread_count

    def add_input(
        self, accumulator: CovarianceAccumulator, block: RowBlock | CrossProductMatrix
    ) -> CovarianceAccumulator:
        return accumulator.add_part(block, self.plan, self.context.store)


def create_storage_analyzer(
    statistics: ColumnStatisticsAccumulator, context: FitContext
) -> CovarianceAnalyzer:
    """Return the pass that prepares rows for later fits, as `update` and `partial_fit` do.

    It keeps every column, and accumulates either the rows or their X'X, whichever is smaller.
    A weighted fit always stores the rows, since later rows change the weights of these.

    Raises:
        InputError: If the names or the histograms of the columns exceed the memory budget.
    """
    memory = context.settings.memory
    size = statistics.get_size()
    check_names_fit(size, memory)
    check_budget(
        memory,
        COLUMN_BYTES * size.column_count + STORED_BIN_BYTES * size.bin_count,
        f"storing the histograms of {size.column_count:,} numeric columns",
        "use fit, which does not store them",
    )
    preprocessor = StoragePreprocessor(rank_columns(statistics, context.shared_store))
    thread_count = get_thread_count(memory)
    # Each thread accumulates one X'X, and merging takes two more, within half of the budget.
    max_matrix_bytes = get_memory_budget(memory) // 2 // (thread_count + 2)
    if not context.settings.is_weighted and preprocessor.prefers_cross_products(max_matrix_bytes):
        strategy = CovarianceStrategy.PRECOMPUTED
    else:
        strategy = CovarianceStrategy.IN_MEMORY
    solver_plan = SolverPlan(
        is_iterative=False, strategy=strategy, max_components=0, thread_count=thread_count
    )
    return CovarianceAnalyzer(context, FitPlan(preprocessor, solver_plan, InputSchema()))
