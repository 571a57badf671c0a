"""Linear discriminant analysis, from the total scatter matrix and the column sums of each class.

The between-class scatter is H H', where H has one column less than there are classes, and the
within-class scatter is the total minus that. With W the within-class scatter after shrinkage, the
discriminants lie in the span of inv(W) H. So LDA needs one linear solve for each column of H, and
no large eigenproblem.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp
from scipy.linalg import LinAlgError, cho_factor, cho_solve, null_space

from beam_epca.algorithms.components import (
    NULL_EIGENVALUE,
    Components,
    count_components,
    fix_signs,
    get_stop_reason,
)
from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.covariance import BlockAnalyzer
from beam_epca.algorithms.labels import check_all_labeled, get_class_names
from beam_epca.covariance.accumulator import CovarianceAccumulator
from beam_epca.covariance.plans import COLUMN_STRATEGIES, CovarianceStrategy, SolverPlan
from beam_epca.data.arrays import Array, cast_matrix, iter_slices, sum_squares, to_dense
from beam_epca.data.blocks import RowBlock
from beam_epca.errors import InputError, Setting
from beam_epca.linalg.conjugate_gradient import solve_conjugate_gradient
from beam_epca.linalg.dense import estimate_dense_bytes
from beam_epca.linalg.fallback import decompose_symmetric, run_with_fallback
from beam_epca.linalg.lanczos import LANCZOS_BLOCK_SIZE
from beam_epca.linalg.operators import CovarianceOperator
from beam_epca.model import Model
from beam_epca.preprocessing.preprocessor import Preprocessor
from beam_epca.projections.linear import LinearProjection
from beam_epca.runtime.budget import get_memory_budget
from beam_epca.settings import FitSettings
from beam_epca.statistics.accumulator import ColumnStatisticsAccumulator
from beam_epca.statistics.columns import ColumnStatistics

LDA_METHOD = Setting("method", "lda")
# Up to this many columns, a Cholesky solve is fast, and it does not depend on the condition number.
MAX_DIRECT_COLUMNS = 1_024
# The relative residual at which conjugate gradient stops.
SOLVE_TOLERANCE = 1e-9
# Conjugate gradient may take this many iterations for each of `max_restarts`.
ITERATIONS_PER_RESTART = 20
# W is written out this many rows at a time, which avoids a second matrix of its size.
PANEL_ROWS = 256


def start_lda(
    context: FitContext, columns: ColumnStatistics, statistics: ColumnStatisticsAccumulator
) -> "LDAAnalyzer":
    """Check the labels, plan the solver, and return the pass that accumulates the scatter."""
    classes = get_class_names(statistics.labels, LDA_METHOD)
    preprocessor = Preprocessor(columns, context.settings.standardize)
    # The planner sizes its solver for one vector per class.
    plan_settings = replace(context.settings, variance=None, components=len(classes))
    plan = context.choose_plan(preprocessor, plan_settings, COLUMN_STRATEGIES, ("max_columns",))
    is_small = columns.selected_count <= MAX_DIRECT_COLUMNS
    if (
        is_small
        and plan.strategy is not CovarianceStrategy.STREAMED
        and not context.forced_strategy
    ):
        plan = replace(plan, is_iterative=False)
    return LDAAnalyzer(context, preprocessor, plan, classes)


@dataclass(frozen=True)
class LDAAnalyzer(BlockAnalyzer):
    """Accumulates the total scatter and each class's sums, and extracts the discriminants."""

    preprocessor: Preprocessor
    plan: SolverPlan
    classes: tuple[str, ...]
    iterations_per_restart: int = ITERATIONS_PER_RESTART

    def add_input(
        self, accumulator: CovarianceAccumulator, block: RowBlock
    ) -> CovarianceAccumulator:
        rows = block.load()
        check_all_labeled(rows, LDA_METHOD)
        matrix = self.preprocessor.transform_rows(rows)
        if self.plan.retains_blocks:
            accumulator.add_block(block)
        else:
            accumulator.add_matrix(matrix, self.plan.strategy, self.context.store)
        class_indices = np.asarray(pc.index_in(rows.labels, pa.array(self.classes)))
        indicators = sp.csr_array(
            (np.ones(block.row_count), (class_indices, np.arange(block.row_count))),
            shape=(len(self.classes), block.row_count),
        )
        class_sums = to_dense(indicators @ cast_matrix(matrix, float))
        accumulator.add_sums({"class_sums": class_sums, "class_sizes": indicators.sum(axis=1)})
        return accumulator

    def extract_output(self, accumulator: CovarianceAccumulator) -> Model:
        column_count = self.preprocessor.columns.selected_count
        # A weighting can make a selected column constant. It must not affect the other columns.
        is_constant = self.preprocessor.variances == 0
        shrinkage = self.context.method_settings.shrinkage
        if shrinkage is None:
            varying_count = column_count - int(is_constant.sum())
            # This makes the ridge one row's part of the scatter, so it vanishes as rows are added.
            shrinkage = varying_count / (varying_count + accumulator.row_count)
        scatter = accumulator.build_operator(self.preprocessor, self.plan)
        # Measurements have arbitrary units, but a rare id must not weigh as much as a common one.
        target = scatter.diagonal if self.preprocessor.is_dense else np.ones(column_count)
        target = np.where(is_constant, 0, target)
        totals = accumulator.get_totals("class_sums", "class_sizes")
        class_sizes = totals["class_sizes"]
        between = _factor_between_scatter(totals["class_sums"], class_sizes)
        within = _WithinScatter.from_total_scatter(scatter, between, shrinkage, target)
        components = _compute_discriminants(
            between, self._solve(within, shrinkage), class_sizes, self.context.settings
        )
        # Signs follow the standardized columns, where a tie does not depend on the units.
        deviations = np.sqrt(np.where(is_constant, 1, self.preprocessor.variances))[:, None]
        standardized_loadings = components.loadings * deviations
        fix_signs(standardized_loadings, self.preprocessor.names)
        projection = LinearProjection.from_loadings(
            self.preprocessor, standardized_loadings / deviations, self.context.shared_store
        )
        return self.context.build_model(
            projection,
            self.plan.solver_name,
            components,
            classes=list(self.classes),
            shrinkage=shrinkage,
        )

    def _solve(self, within: "_WithinScatter", shrinkage: float) -> Array:
        """Return inv(W) H. Conjugate gradient falls back to Cholesky if that fits in memory."""
        settings = self.context.settings
        available_bytes = get_memory_budget(settings.memory) - self.plan.memory_bytes
        direct_bytes = estimate_dense_bytes(len(within.diagonal), len(self.classes))

        def solve_iteratively() -> Array:
            return within.solve_iteratively(self.iterations_per_restart * settings.max_restarts)

        try:
            if not self.plan.is_iterative:
                return within.solve_directly()
            if direct_bytes <= available_bytes:
                return run_with_fallback(solve_iteratively, within.solve_directly)
            return solve_iteratively()
        except LinAlgError:
            raise _create_singular_error(shrinkage) from None


@dataclass(frozen=True)
class _WithinScatter:
    """W = (1 - shrinkage) (S - H H') + diag(ridge), where S is the total scatter.

    Attributes:
        between: H, shape (column_count, class_count - 1).
        ridge: Shape (column_count,).
        diagonal: The diagonal of W, which preconditions conjugate gradient.
    """

    total_scatter: CovarianceOperator
    between: Array
    shrinkage: float
    ridge: Array
    diagonal: Array

    @classmethod
    def from_total_scatter(
        cls, scatter: CovarianceOperator, between: Array, shrinkage: float, target: Array
    ) -> "_WithinScatter":
        """Return W, shrunk towards a multiple of the diagonal matrix `target`.

        `target` is 0 for a constant column.
        """
        is_varying = target > 0
        unshrunk_diagonal = (scatter.diagonal - sum_squares(between, 1)).clip(0)
        if np.all(unshrunk_diagonal <= NULL_EIGENVALUE * scatter.diagonal, where=is_varying):
            # Each class is a single point, so any nonzero scale gives the same discriminants.
            unshrunk_diagonal = scatter.diagonal
        ridge = shrinkage * target * np.mean(unshrunk_diagonal[is_varying] / target[is_varying])
        # This keeps W regular. The loadings of these columns are 0, since their rows of H are.
        ridge[~is_varying] = 1
        diagonal = (1 - shrinkage) * unshrunk_diagonal + ridge
        if np.any(diagonal <= NULL_EIGENVALUE * scatter.diagonal):
            raise _create_singular_error(shrinkage)
        return cls(scatter, between, shrinkage, ridge, diagonal)

    def matmat(self, vectors: Array) -> Array:
        products = self.total_scatter.matmat(vectors) - self.between @ (self.between.T @ vectors)
        return (1 - self.shrinkage) * products + self.ridge[:, None] * vectors

    def solve_iteratively(self, max_iterations: int) -> Array:
        """Return inv(W) H by conjugate gradient, a block of columns at a time."""
        solutions = [
            solve_conjugate_gradient(
                self.matmat, self.diagonal, self.between[:, block], SOLVE_TOLERANCE, max_iterations
            )
            for block in iter_slices(self.between.shape[1], LANCZOS_BLOCK_SIZE)
        ]
        return np.hstack(solutions)

    def solve_directly(self) -> Array:
        """Return inv(W) H by Cholesky factorization. Raises `LinAlgError` if W is singular."""
        column_count = len(self.ridge)
        matrix = self.total_scatter.get_submatrix(np.arange(column_count))
        for panel in iter_slices(column_count, PANEL_ROWS):
            unshrunk_panel = matrix[panel] - self.between[panel] @ self.between.T
            matrix[panel] = (1 - self.shrinkage) * unshrunk_panel
        matrix[np.diag_indices(column_count)] += self.ridge
        factor = cho_factor(matrix.T, overwrite_a=True, check_finite=False)
        if np.any(factor[0].diagonal() ** 2 <= NULL_EIGENVALUE * self.diagonal):
            raise LinAlgError("the within-class scatter matrix is singular")
        return cho_solve(factor, self.between, check_finite=False)


def _factor_between_scatter(class_sums: Array, class_sizes: Array) -> Array:
    """Return H from `class_sums`, shape (class_count, column_count), and `class_sizes`."""
    expected_sums = np.outer(class_sums.sum(axis=0), class_sizes / class_sizes.sum())
    deviations = (class_sums.T - expected_sums) / np.sqrt(class_sizes)
    # The weighted deviations of the classes sum to zero, so one column is redundant.
    return deviations @ null_space(np.sqrt(class_sizes)[None])


def _compute_discriminants(
    between: Array, solution: Array, class_sizes: Array, settings: FitSettings
) -> Components:
    """Return the ratios of between- to within-class variance, and axes on which the latter is 1.

    `between` is H, and `solution` is inv(W) H.
    """
    ratios, coefficients = decompose_symmetric(between.T @ solution)
    ratios = ratios[::-1]
    coefficients = coefficients[:, ::-1]
    if not ratios[0] > NULL_EIGENVALUE:
        raise InputError("all classes have the same mean, so LDA has no discriminant to find")
    total = ratios.sum()
    max_components = settings.components or len(ratios)
    if not settings.variance:
        # LDA has no default variance target: it keeps every discriminant.
        settings = replace(settings, components=settings.components or len(class_sizes))
    k = count_components(ratios, total, max_components, settings, SOLVE_TOLERANCE * ratios[0])
    axes = solution @ (coefficients[:, :k] * np.sqrt(class_sizes.sum() / ratios[:k]))
    return Components(ratios[:k], axes, get_stop_reason(ratios[:k], total, settings), total)


def _create_singular_error(shrinkage: float) -> InputError:
    return InputError(
        "the within-class scatter is singular at ",
        Setting("shrinkage", shrinkage),
        ", because some columns are constant or linearly dependent within the classes; raise ",
        Setting("shrinkage"),
        ", or omit it to use the default",
    )
