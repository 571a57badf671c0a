"""E-PCA: exact PCA of the columns that pass the entropy filter."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from beam_epca.algorithms.components import Components, EigenProblem
from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.covariance import CovarianceAnalyzer
from beam_epca.algorithms.distributed_solver import SolverPass
from beam_epca.algorithms.tasks import RowRange, Task, TaskRound
from beam_epca.covariance.accumulator import CovarianceAccumulator
from beam_epca.covariance.plans import SINGLE_WORKER_STRATEGIES, CovarianceStrategy, FitPlan
from beam_epca.data.arrays import batch_by_size
from beam_epca.data.store import ArrayRef, ArrayStore
from beam_epca.errors import InputError, Setting
from beam_epca.linalg.shards import CrossProductPanel, MatrixShard, compute_panel, iter_panel_bounds
from beam_epca.model import Model
from beam_epca.preprocessing.preprocessor import Preprocessor
from beam_epca.projections.linear import LinearProjection
from beam_epca.runtime import progress
from beam_epca.settings import FitSettings
from beam_epca.statistics.accumulator import ColumnStatisticsAccumulator
from beam_epca.statistics.columns import ColumnStatistics

logger = logging.getLogger("beam_epca")

# The strategies that accept a partition whose rows were replaced by their X'X.
CROSS_PRODUCT_STRATEGIES = (CovarianceStrategy.PRECOMPUTED, CovarianceStrategy.STREAMED)
# A panel task reads this many entries of the rows for each entry of X'X that it writes.
TASK_READ_RATIO = 16


def start_pca(
    context: FitContext, columns: ColumnStatistics, statistics: ColumnStatisticsAccumulator
) -> "PCAAnalyzer":
    """Plan the solver within the memory budget, and return the covariance pass."""
    strategies: tuple[CovarianceStrategy, ...]
    if statistics.has_cross_product_matrix:
        strategies = CROSS_PRODUCT_STRATEGIES
    elif context.workers or context.forced_strategy:
        strategies = tuple(CovarianceStrategy)
    else:
        strategies = SINGLE_WORKER_STRATEGIES
    preprocessor = Preprocessor(columns, context.settings.standardize)
    solver_plan = context.choose_plan(
        preprocessor,
        _get_solver_settings(context),
        strategies,
        ("components", "max_columns"),
        workers=context.workers,
    )
    progress.SOLVING.set_completed(0, context.settings.components or 0)
    return PCAAnalyzer(context, FitPlan(preprocessor, solver_plan, context.schema))


class PCAAnalyzer(CovarianceAnalyzer):
    """Accumulates the covariance, and extracts its leading eigenvectors as a `Model`."""

    def extract_output(self, accumulator: CovarianceAccumulator) -> TaskRound | Model:
        if self.plan.solver.strategy is CovarianceStrategy.PANELS:
            return PanelRound(self.context, self.plan, accumulator, self.start_solver)
        return self.start_solver(accumulator, ())

    def start_solver(
        self, accumulator: CovarianceAccumulator, panels: Sequence[CrossProductPanel]
    ) -> SolverPass | Model:
        """Return the first pass of the distributed solver, or the model from another solver."""
        logger.info("Finding components with the %s solver", self.plan.solver.solver_name)
        settings = _get_solver_settings(self.context)
        if not self.plan.solver.is_distributed:
            components = EigenProblem(accumulator, self.plan, settings, panels).solve()
            return self.build_model(components, {})
        return SolverPass(
            self.context, self.plan, settings, accumulator, panels, self.build_model
        ).add_start_vectors()

    def build_model(self, components: Components, facts: dict[str, int]) -> Model:
        """Return the model of `components`, compared to the reference model if there is one."""
        context = self.context
        component_count = len(components.eigenvalues)
        progress.SOLVING.set_completed(component_count, component_count)
        logger.info("Found %s components", f"{component_count:,}")
        if context.reference_model and context.is_aligned:
            _check_aligned_count(component_count, context.reference_model, context)
            if components.stopped_by == "components":
                components = replace(components, stopped_by="alignment")
        projection = LinearProjection.from_loadings(
            self.plan.preprocessor, components.loadings, context.shared_store
        )
        model = context.build_model(projection, self.plan.solver.solver_name, components, **facts)
        if context.reference_model is None:
            return model
        return model.compare_to(
            context.reference_model,
            context.is_aligned,
            context.shared_store,
            context.alignment_remedy,
        )


@dataclass(frozen=True)
class PanelRound(TaskRound):
    """Computes X'X for the PANELS strategy. Unlike an accumulator, a task holds one panel.

    Attributes:
        accumulator: The shards.
        start_solver: Returns the output of the round from `accumulator` and the panels.
    """

    accumulator: CovarianceAccumulator
    start_solver: Callable[[CovarianceAccumulator, Sequence[CrossProductPanel]], SolverPass | Model]

    def list_tasks(self) -> Iterator[Task]:
        panel_entries = self.plan.solver.panel_entries
        column_count = self.plan.preprocessor.columns.selected_count
        all_shards = sorted(self.accumulator.shards, key=lambda shard: shard.sort_key)
        min_task_entries = TASK_READ_RATIO * panel_entries
        for shards in batch_by_size(all_shards, lambda shard: shard.nnz, min_task_entries):
            for row_range in iter_panel_bounds(column_count, panel_entries):
                yield partial(_store_panel, row_range, shards, self.context.store)

    def extract_output(self, sums: Mapping[RowRange, ArrayRef]) -> SolverPass | Model:
        panels = [CrossProductPanel(*row_range, sums[row_range]) for row_range in sorted(sums)]
        return self.start_solver(self.accumulator, panels)


def _store_panel(
    row_range: RowRange, shards: Sequence[MatrixShard], store: ArrayStore
) -> list[tuple[RowRange, ArrayRef]]:
    return [(row_range, store.put({"products": compute_panel(*row_range, shards)}))]


def _get_solver_settings(context: FitContext) -> FitSettings:
    """Return the settings for the solver, whose k is the reference model's in an aligned fit."""
    if context.reference_model is None or not context.is_aligned:
        return context.settings
    component_count = context.reference_model.dimensions
    if (context.settings.components or 0) > component_count:
        # One more shows whether the alignment, or only the rank, limits the request.
        component_count += 1
    return replace(context.settings, variance=None, components=component_count)


def _check_aligned_count(component_count: int, reference_model: Model, context: FitContext) -> None:
    if component_count > reference_model.dimensions:
        raise InputError(
            Setting("components"),
            f" is {context.settings.components:,}, but aligned scores keep the "
            f"{reference_model.dimensions:,} components of the reference model, whose data had no "
            "more. This data has more: to get them, ",
            context.alignment_remedy,
            "; to keep the coordinates, pass ",
            Setting("components", reference_model.dimensions),
        )
