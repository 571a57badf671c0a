"""The projection of a feature selection."""

from dataclasses import dataclass

import pyarrow as pa

from beam_epca.data.arrays import Array, Matrix
from beam_epca.projections.base import Projection


@dataclass(frozen=True, eq=False)
class ColumnSelection(Projection):
    """Outputs the selected columns, without centering or scaling.

    `data` has three arrays with one value per column that the fit saw: `score`, the method's
    statistic; `reason`, why the column was selected or dropped; and `like`, the name of the
    column that makes it redundant, or null.
    """

    @property
    def output_size(self) -> int:
        return self.preprocessor.columns.selected_count

    def transform(self, matrix: Matrix, column_indices: Array) -> Matrix:
        return self.preprocessor.select_columns(matrix, column_indices)

    def to_table(self) -> pa.Table:
        """Return each column's `name`, whether it is `kept`, and its values in `data`."""
        statistics = self.preprocessor.columns.table()
        return pa.table(
            {"name": statistics["name"], "kept": statistics["kept"], **self.data.load()}
        )
