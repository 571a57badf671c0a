"""The fitted transformation from rows with named columns to a matrix over the selected columns."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import repeat
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from beam_epca.data import ids
from beam_epca.data.arrays import (
    Array,
    Matrix,
    cast_matrix,
    find_indices,
    reindex_columns,
    to_dense,
)
from beam_epca.data.blocks import Rows
from beam_epca.preprocessing.standardizer import Standardizer
from beam_epca.preprocessing.weighting import Weighting
from beam_epca.statistics.columns import ColumnStatistics

# From this fraction of nonzero entries, dense BLAS is faster than sparse products.
MIN_DENSE_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """The fitted column filter, `Weighting` and `Standardizer`, for fitting and serving.

    An input matrix has its own columns, in any order. It is passed with `column_indices`, which
    holds the index in `names` of each input column, or -1 for a column to ignore:

        column_indices = preprocessor.find_column_indices(rows.names)
        matrix = preprocessor.transform(rows.matrix, column_indices, dense=False)

    Attributes:
        columns: The statistics of all columns that the fit saw, with the d selected ones first.
            They include the fitted weighting.
        standardize: Whether each column is divided by its standard deviation.
        with_mean: Whether the class centers the columns.
    """

    columns: ColumnStatistics
    standardize: bool = False
    with_mean: ClassVar[bool] = True

    def __getstate__(self) -> dict[str, Any]:
        # Omit the cached properties. They are as large as `columns`, which is pickled by reference.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def weighting(self) -> Weighting | None:
        """The step that weights the selected columns, if there is one."""
        columns = self.columns
        if columns.weighting == "none":
            return None
        weights = columns.weights[: columns.selected_count]
        return Weighting(columns.weighting, self.names, weights, columns.mean_row_size)

    @cached_property
    def standardizer(self) -> Standardizer:
        """The step that imputes, centers and scales the weighted columns."""
        weighted_columns = self.columns.to_weighted()
        selected = slice(self.columns.selected_count)
        return Standardizer(
            weighted_columns.means[selected],
            weighted_columns.variances[selected],
            with_mean=self.with_mean,
            with_std=self.standardize,
            is_binary=self.is_binary,
        )

    @property
    def names(self) -> pa.Array:
        """The names of the d selected columns."""
        return self.columns.selected_names

    @property
    def means(self) -> Array:
        """The mean of each selected column after weighting and before scaling, shape (d,)."""
        return self.standardizer.means

    @property
    def scales(self) -> Array:
        """The divisor of each selected column, shape (d,)."""
        return self.standardizer.scales

    @property
    def variances(self) -> Array:
        """The variance of each selected column after scaling, shape (d,)."""
        return self.standardizer.variances / self.scales**2

    @property
    def sparse_means(self) -> Array:
        """The column means that remain in a sparse result of `transform`, shape (d,)."""
        return self.standardizer.sparse_means

    @property
    def shifts(self) -> Array:
        """The value that `transform_rows` subtracts from each column before scaling, shape (d,)."""
        return self.means if self.is_dense else self.standardizer.sparse_shifts

    @cached_property
    def is_binary(self) -> bool:
        """Whether the transformed rows are 0/1, so that their cross-products are integers."""
        return self.columns.to_weighted().is_binary and not self.standardize

    @cached_property
    def is_dense(self) -> bool:
        """Whether `transform_rows` returns dense arrays, regardless of the input's format."""
        if self.is_binary:
            return False
        column_count = self.columns.selected_count
        nonzero_count = self.columns.counts[:column_count].sum()
        missing_count = self.columns.missing_counts[:column_count].sum()
        min_entry_count = MIN_DENSE_FRACTION * self.columns.row_count * column_count
        return bool(nonzero_count + missing_count >= min_entry_count)

    @cached_property
    def has_float_names(self) -> bool:
        """Whether any selected column is named by an integer in float notation, such as 101.0."""
        return _contains_float_names(self.names)

    @cached_property
    def index_by_name(self) -> dict[str, int]:
        """The index of each selected column, by its exact name."""
        return {name: index for index, name in enumerate(self.names.to_pylist())}

    def find_column_indices(self, names: pa.Array, *, use_cache: bool = False) -> Array:
        """Return the index of each of `names` among the selected columns, or -1.

        The names 101 and 101.0 match each other, unless the fit saw both as separate columns.

        Args:
            names: The names of an input matrix's columns.
            use_cache: Whether to use `index_by_name`, which is built once. That is faster for
                repeated small requests, since Arrow hashes all selected names on each call.
        """
        if self.has_float_names or _contains_float_names(names):
            return self.mask_dropped_columns(self.find_seen_indices(names))
        if use_cache:
            indices = map(self.index_by_name.get, names.to_numpy(zero_copy_only=False), repeat(-1))
            return np.fromiter(indices, int, len(names))
        return find_indices(names, self.names)

    def find_seen_indices(self, names: pa.Array) -> Array:
        """Return the index of each of `names` in `columns`, selected or not, or -1 if unknown."""
        return ids.find_column_indices(names, self.columns.names)

    def mask_dropped_columns(self, seen_indices: Array) -> Array:
        """Convert the result of `find_seen_indices` to that of `find_column_indices`."""
        return np.where(seen_indices < self.columns.selected_count, seen_indices, -1)

    def select_columns(self, matrix: Matrix, column_indices: Array) -> Matrix:
        """Return the raw values of the selected columns, shape (n, d).

        The result is sparse if `matrix` is, and otherwise a dense copy. A selected column that
        `matrix` lacks is 0, and a missing value stays NaN.
        """
        return reindex_columns(matrix, column_indices, self.columns.selected_count)

    def remove_weighting(self) -> "Preprocessor":
        """Return the preprocessor of rows to which the weighting has already been applied."""
        return replace(self, columns=self.columns.to_weighted())

    def weight_columns(self, matrix: Matrix, column_indices: Array) -> Matrix:
        """Return the result of `select_columns`, with the weighting applied."""
        selected = self.select_columns(matrix, column_indices)
        if self.weighting is None:
            return selected
        if not isinstance(selected, np.ndarray) and _has_repeated_indices(column_indices):
            # The names 101 and 101.0 give two entries in one column, and f(x) is not additive.
            selected = selected.copy()
            selected.sum_duplicates()
        return self.weighting.transform(selected)

    def transform(self, matrix: Matrix, column_indices: Array, dense: bool) -> Matrix:
        """Return the selected columns, weighted, imputed, centered and scaled, shape (n, d).

        Args:
            matrix: Dense or sparse rows. It is not modified.
            column_indices: The result of `find_column_indices` for the columns of `matrix`.
            dense: Whether to return a fully centered float64 array. Otherwise the result is
                sparse, and still contains `sparse_means`.

        Raises:
            InputError: If a selected column has a value for which the weighting is not defined.
        """
        if dense:
            selected = to_dense(self.weight_columns(matrix, column_indices))
            return self.standardizer.transform_dense(selected.astype(float, copy=False))
        return self.standardizer.transform_sparse(
            self.weight_columns(sp.csr_array(matrix), column_indices)
        )

    def transform_rows(self, rows: Rows) -> Matrix:
        """Return the fit's `rows` in the format and dtype that all of its blocks share."""
        # Names match exactly: `columns` may be a subset that has 101, of rows that also have 101.0.
        column_indices = find_indices(rows.names, self.names)
        matrix = self.transform(rows.matrix, column_indices, self.is_dense)
        return cast_matrix(matrix, bool if self.is_binary else float)


class UncenteredPreprocessor(Preprocessor):
    """A `Preprocessor` that imputes and scales, but does not center."""

    with_mean = False


def _has_repeated_indices(column_indices: Array) -> bool:
    sorted_indices = np.sort(column_indices[column_indices >= 0])
    return bool(np.any(sorted_indices[1:] == sorted_indices[:-1]))


def _contains_float_names(names: pa.Array) -> bool:
    return ids.remove_float_suffix(names) is not names
