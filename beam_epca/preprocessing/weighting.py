"""Weighting, which follows the entropy filter and precedes centering.

Entry (i, j) becomes f(x) * `column_weights[j]` * `row_weights[i]`. Since f(0) = 0, sparse rows stay
sparse. With n rows, of which df_j are nonzero in column j:

    name    f(x)          column weight                  row size                 row weight
    binary  1 if x != 0   1                                                       1
    log     ln(1 + x)     1                                                       1
    tfidf   ln(1 + x)     ln((1 + n) / (1 + df_j)) + 1   its weighted L2 norm     1 / size
    degree  x             1 / sqrt(m_j + M)              its sum                  1 / sqrt(size + R)

m_j is the column's mean, M is the mean of those, and R is the mean row size. Sums and norms run
over the selected columns only.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from beam_epca.data.arrays import Array, Matrix, cast_matrix, replace_values, square_entries
from beam_epca.errors import InputError, Setting
from beam_epca.statistics.columns import ColumnStatistics

# The weightings in which an entry depends on no other entry of its row or column.
ELEMENTWISE_WEIGHTINGS = ("binary", "log")


@dataclass(frozen=True, eq=False)
class Weighting:
    """A fitted weighting of the d selected columns.

    Attributes:
        name: "binary", "log", "tfidf" or "degree".
        column_names: The names of the columns, for error messages.
        column_weights: Shape (d,).
        mean_row_size: The mean row size in the fit. Only "degree" needs it in `transform`.
    """

    name: str
    column_names: pa.Array
    column_weights: Array
    mean_row_size: float = 0

    @classmethod
    def from_statistics(cls, name: str, columns: ColumnStatistics) -> "Weighting":
        """Return the weighting `name` of the selected `columns`, from their raw statistics.

        Raises:
            InputError: If the statistics show a missing or a negative value.
        """
        selected = slice(columns.selected_count)
        names = columns.selected_names
        means = columns.means[selected]
        is_invalid = columns.missing_counts[selected] > 0
        if is_invalid.any():
            raise _create_value_error(name, names[is_invalid.argmax()].as_py(), np.nan)
        if name != "binary" and means.min() < 0:
            raise _create_value_error(name, names[means.argmin()].as_py(), means.min())
        if name == "tfidf":
            ratios = (1 + columns.row_count) / (1 + columns.counts[selected])
            return cls(name, names, np.log(ratios) + 1)
        if name == "degree":
            # A mean that is not positive implies a negative value, which `transform` rejects.
            weights = 1 / np.sqrt(means + (means.mean() or 1))
            return cls(name, names, weights, float(means.sum()))
        return cls(name, names, np.ones(len(means)))

    @property
    def is_elementwise(self) -> bool:
        """Whether all column weights and row weights are 1."""
        return self.name in ELEMENTWISE_WEIGHTINGS

    @property
    def unit_value(self) -> float:
        """f(1), the value of each entry of 0/1 data before the column and row weights."""
        return float(np.log(2)) if self.name in ("log", "tfidf") else 1.0

    def transform(self, matrix: Matrix) -> Matrix:
        """Return the weighted rows, shape (n, d), dense if `matrix` is. It is not modified.

        Raises:
            InputError: If `find_invalid_values` would find a value.
        """
        values, row_weights, _ = self.compute_factors(matrix)
        if self.is_elementwise:
            return values
        if isinstance(values, np.ndarray):
            values *= self.column_weights
            values *= row_weights[:, None]
        else:
            values.data *= self.column_weights.take(values.indices)
            values.data *= row_weights.repeat(np.diff(values.indptr))
        return values

    def compute_factors(self, matrix: Matrix) -> tuple[Matrix, Array, Array]:
        """Return f of each entry, and each row's weight and size. The errors are `transform`'s."""
        self._check_values(matrix)
        values = self._map_values(matrix)
        row_count, column_count = matrix.shape
        if self.is_elementwise:
            return values, np.ones(row_count), np.zeros(row_count)
        if self.name == "tfidf":
            row_sizes = np.sqrt(square_entries(values) @ self._squared_weights)
        else:
            row_sizes = values @ np.ones(column_count)
        return values, self._compute_row_weights(row_sizes), row_sizes

    def transform_single_row(self, column_indices: Array) -> Array:
        """Return the weighted entries of a row that is 1 at `column_indices`, and otherwise 0."""
        values = self._unit_weights.take(column_indices)
        if not self.is_elementwise:
            row_size = values.dot(values) ** 0.5 if self.name == "tfidf" else len(values)
            values *= self._compute_row_weights(row_size)
        return values

    def inverse_transform(self, weighted: Array) -> Array:
        """Return the rows whose weighted values are `weighted`, shape (..., d).

        "binary" is not inverted. "tfidf" discards the row's size, so `mean_row_size` replaces it.
        """
        values = weighted / self.column_weights
        if self.name == "degree":
            # With t = sqrt(size + R), the values sum to size / t. Solve t**2 - sums * t - R = 0.
            sums = values.sum(axis=-1, keepdims=True)
            return values * (sums + np.sqrt(sums**2 + 4 * self.mean_row_size)) / 2
        if self.name == "tfidf":
            return np.expm1(values * self.mean_row_size)
        return np.expm1(values) if self.name == "log" else values

    def find_invalid_values(self, matrix: Matrix) -> tuple[Array, Array, Array]:
        """Return the row index, column index and value of each row's first invalid entry.

        A missing value is invalid, and so is a negative one unless the weighting is "binary".
        """
        values = matrix.ravel() if isinstance(matrix, np.ndarray) else matrix.data
        min_value = -np.inf if self.name == "binary" else 0
        # The minimum is NaN if any value is.
        if values.dtype == bool or values.min(initial=0) >= min_value:
            return np.zeros(0, int), np.zeros(0, int), np.zeros(0)
        entry_indices = np.flatnonzero(~(values >= min_value))
        if isinstance(matrix, np.ndarray):
            row_indices, column_indices = np.divmod(entry_indices, matrix.shape[1])
        else:
            row_indices = np.searchsorted(matrix.indptr, entry_indices, side="right") - 1
            column_indices = matrix.indices[entry_indices]
        row_indices, first_indices = np.unique(row_indices, return_index=True)
        return row_indices, column_indices[first_indices], values[entry_indices[first_indices]]

    @cached_property
    def _unit_weights(self) -> Array:
        """The value of a 1 in each column before the row weights, shape (d,)."""
        return self.column_weights * self.unit_value

    @cached_property
    def _squared_weights(self) -> Array:
        return self.column_weights**2

    def _check_values(self, matrix: Matrix) -> None:
        _, column_indices, values = self.find_invalid_values(matrix)
        if len(values):
            column_name = self.column_names[column_indices[0]].as_py()
            raise _create_value_error(self.name, column_name, values[0])

    def _map_values(self, matrix: Matrix) -> Matrix:
        """Return f of each entry, as new float64 values. A sparse result of "binary" is boolean."""
        values = matrix if isinstance(matrix, np.ndarray) else matrix.data
        if self.name == "binary":
            if not isinstance(matrix, np.ndarray):
                return cast_matrix(matrix, bool)
            values = (values != 0).astype(float)
        elif values.dtype == bool or self.name == "degree":
            values = np.multiply(values, self.unit_value, dtype=float)
        else:
            values = np.log1p(values, dtype=float)
        return values if isinstance(matrix, np.ndarray) else replace_values(matrix, values)

    def _compute_row_weights(self, row_sizes: Any) -> Any:
        """Return the weight of each row, for an array of sizes or for a single size."""
        if self.name == "degree":
            return (row_sizes + self.mean_row_size) ** -0.5
        # A row of zeros stays zero.
        return 1 / (row_sizes + (row_sizes == 0))


def describe_invalid_value(column_name: str, value: float) -> str:
    """Return a phrase such as "a negative value in column 'x'". A missing `value` is NaN."""
    return f"a {'missing' if np.isnan(value) else 'negative'} value in column {column_name!r}"


def _create_value_error(weighting: str, column_name: str, value: float) -> InputError:
    remedy = "fill in or remove those values" if np.isnan(value) else "correct those values"
    return InputError(
        f"the rows have {describe_invalid_value(column_name, value)}, for which ",
        Setting("weighting", weighting),
        f" is not defined; {remedy}, or fit without that column or with ",
        Setting("weighting", "none"),
    )
