"""In-memory matrices as row blocks, and the state that `EPCA.partial_fit` accumulates."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from beam_epca.algorithms.column_statistics import start_method
from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.covariance import create_storage_analyzer
from beam_epca.algorithms.local_executor import count_columns, run_pass, run_passes
from beam_epca.covariance.plans import CovarianceStrategy
from beam_epca.covariance.stored_products import CrossProductMatrix, StoragePreprocessor
from beam_epca.data.arrays import Matrix, iter_slices, slice_rows
from beam_epca.data.blocks import RowBlock, Rows
from beam_epca.data.schema import InputSchema
from beam_epca.data.store import InMemoryArrayRef
from beam_epca.model import Model
from beam_epca.runtime.resources import get_core_count
from beam_epca.settings import FitSettings
from beam_epca.statistics.accumulator import ColumnStatisticsAccumulator
from beam_epca.statistics.columns import ColumnStatistics, rank_columns

# Each block looks up every column name, so it needs enough entries per column to amortize that.
MIN_BLOCK_ENTRIES_PER_COLUMN = 32
# A matrix of at most this fraction of one slice is too small to split among threads.
MAX_UNSPLIT_FRACTION = 1 / 8
# The relative tolerance within which two passes over the same rows agree.
STATISTICS_TOLERANCE = 1e-9


def split_rows(matrix: Matrix, entries_per_slice: int) -> list[slice]:
    """Return row slices of roughly `entries_per_slice` entries or fewer, evenly per core."""
    slice_count = 1
    if matrix.size > MAX_UNSPLIT_FRACTION * entries_per_slice:
        core_count = get_core_count()
        slices_per_core = math.ceil(matrix.size / (entries_per_slice * core_count))
        slice_count = slices_per_core * core_count
    row_count = matrix.shape[0]
    return list(iter_slices(row_count, math.ceil(row_count / slice_count)))


@dataclass(frozen=True, eq=False)
class _MatrixViewBlock(RowBlock):
    """A block that references a slice of a matrix. It is not packed, since it stays in process."""

    def load(self) -> Rows:
        arrays = self.data.load()
        matrix = arrays["matrix"]
        if isinstance(matrix, np.ndarray):
            matrix = np.asarray(matrix, float, order="F")
        nulls = pa.nulls(self.row_count, pa.string())
        line_indices = np.arange(self.row_count, dtype=np.int32)
        return Rows(arrays["names"], matrix, nulls, nulls, line_indices)


def to_row_blocks(
    matrix: Matrix, names: pa.Array, schema: InputSchema, entries_per_block: int
) -> list[RowBlock]:
    """Return blocks that reference the rows of `matrix`, whose columns are named `names`."""
    entries_per_block = max(entries_per_block, MIN_BLOCK_ENTRIES_PER_COLUMN * len(names))
    blocks: list[RowBlock] = []
    for row_slice in split_rows(matrix, entries_per_block):
        data = InMemoryArrayRef({"names": names, "matrix": slice_rows(matrix, row_slice)})
        blocks.append(_MatrixViewBlock(data, row_slice.stop - row_slice.start, 0, schema))
    return blocks


@dataclass
class IncrementalFitState:
    """The sufficient statistics for an exact fit on all rows that have been added.

    Attributes:
        column_statistics: The accumulated statistics of each column.
        parts: The rows, or their X'X once that is smaller.
    """

    column_statistics: ColumnStatisticsAccumulator = field(
        default_factory=ColumnStatisticsAccumulator
    )
    parts: list[RowBlock | CrossProductMatrix] = field(default_factory=list)

    def add_blocks(self, blocks: list[RowBlock], settings: FitSettings) -> None:
        """Add the rows of `blocks`. The state may keep references to them."""
        context = FitContext(settings)
        self.column_statistics.merge(count_columns(blocks, context)).compact()
        self.parts += blocks
        self._compact_parts(context)

    def fit_model(self, settings: FitSettings) -> Model:
        """Return the model of all rows that have been added."""
        return run_passes(start_method(self.column_statistics, FitContext(settings)), self.parts)

    def matches_columns(self, columns: ColumnStatistics) -> bool:
        """Return whether the added rows have the row count, means and variances of `columns`."""
        if self.column_statistics.row_count != columns.row_count:
            return False
        actual = rank_columns(self.column_statistics).select_by_name(columns.names)
        return np.allclose(
            [actual.means, actual.variances],
            [columns.means, columns.variances],
            rtol=STATISTICS_TOLERANCE,
            atol=0,
        )

    def _compact_parts(self, context: FitContext) -> None:
        """Replace `parts` by their X'X, if that is smaller and no value is missing."""
        analyzer = create_storage_analyzer(self.column_statistics, context)
        if analyzer.plan.solver.strategy is not CovarianceStrategy.PRECOMPUTED:
            return
        preprocessor = analyzer.plan.preprocessor
        assert isinstance(preprocessor, StoragePreprocessor)
        # A `CrossProductMatrix` cannot pass the positions of its missing values on to the next one.
        if len(preprocessor.incomplete_columns):
            return
        totals = run_pass(analyzer, self.parts).get_totals()
        arrays = preprocessor.build_stored_arrays(totals["products"], totals["sums"])
        row_count = self.column_statistics.row_count
        self.parts = [CrossProductMatrix(InMemoryArrayRef(arrays), row_count)]
        self.column_statistics = replace(self.column_statistics, has_cross_product_matrix=True)
