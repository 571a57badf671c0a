"""Recommendations and similar columns, from the components of a PCA or block PCA model."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from beam_epca.conversion import build_column_names
from beam_epca.data.arrays import Array, Matrix, Sparse, iter_slices, slice_rows
from beam_epca.errors import InputError
from beam_epca.projections.linear import LinearProjection
from beam_epca.projections.ranking import ZERO_TOLERANCE_ULPS, ColumnRanker, rank_values
from beam_epca.validation import create_value_error, is_number

# The number of scores that are held at a time.
SCORE_BATCH_ENTRIES = 2**22
# A column's scaled loadings are rounding error below this fraction of the largest column's norm.
MIN_RELATIVE_NORM = 1e-7


@dataclass(frozen=True, eq=False)
class Recommender:
    """Ranks the d selected columns of a model. Whitening and alignment do not affect the ranks.

    Attributes:
        projection: The model's projection, whose axes must be orthonormal.
        eigenvalues: The variance along each axis, shape (k,).
    """

    projection: LinearProjection
    eigenvalues: Array

    def recommend_columns(self, matrix: Matrix, column_indices: Array, top_n: int) -> Array:
        """Return the result of `Model.recommend_indices`."""
        _check_top_n(top_n)
        preprocessor = self.projection.preprocessor
        row_count = matrix.shape[0]
        result = np.empty((row_count, min(top_n, len(preprocessor.names))), np.int32)
        for batch in iter_slices(row_count, SCORE_BATCH_ENTRIES // self.projection.output_size):
            rows = slice_rows(matrix, batch)
            scores = self.projection.transform(rows, column_indices)
            excluded = preprocessor.select_columns(_find_nonzero(rows), column_indices)
            result[batch] = self._ranker.find_top_columns(scores, excluded, top_n)
        return result

    def find_similar_columns(self, name: str | int, top_n: int) -> list[tuple[str, float]]:
        """Return the result of `Model.get_similar_columns`."""
        _check_top_n(top_n)
        column_index = self._find_selected_index(name)
        axes = self._axes
        query = axes[column_index] * self.eigenvalues * self._inverse_norms[column_index]
        cosines = (axes @ query.astype(axes.dtype) * self._inverse_norms).clip(-1, 1)
        cosines[np.abs(cosines) < ZERO_TOLERANCE_ULPS * np.finfo(axes.dtype).eps] = 0

        names = self.projection.preprocessor.names
        candidates = np.delete(np.arange(len(names)), column_index)
        indices = rank_values(cosines[candidates], names.take(candidates), top_n)
        best = candidates[indices]
        return list(zip(names.take(best).to_pylist(), cosines[best].tolist(), strict=True))

    @cached_property
    def _axes(self) -> Array:
        return self.projection.axes

    @cached_property
    def _ranker(self) -> ColumnRanker:
        """Ranks by the reconstruction of the weighted row, divided by the column weights."""
        preprocessor = self.projection.preprocessor
        weights = preprocessor.columns.weights[: len(self._axes)]
        multipliers = (preprocessor.scales / weights).astype(self._axes.dtype)
        factors = self._axes * multipliers[:, None]
        return ColumnRanker(factors, preprocessor.means / weights, preprocessor.names)

    @cached_property
    def _inverse_norms(self) -> Array:
        """The reciprocal norm of each column's scaled loadings, or 0 if they are zero."""
        norms = np.sqrt(np.einsum("ij,ij,j->i", self._axes, self._axes, self.eigenvalues))
        return 1 / np.where(norms > MIN_RELATIVE_NORM * norms.max(), norms, np.inf)

    def _find_selected_index(self, name: str | int) -> int:
        preprocessor = self.projection.preprocessor
        names = build_column_names(1, [name])
        column_index = int(preprocessor.find_column_indices(names, use_cache=True)[0])
        if column_index >= 0:
            return column_index
        was_seen = preprocessor.find_seen_indices(names)[0] >= 0
        reason = "the entropy filter dropped it" if was_seen else "the fit never saw it"
        raise InputError(
            f"the model has no column {name!r}, because {reason}; pass one of its names, such as "
            f"{preprocessor.names[0].as_py()!r}"
        )


def to_name_lists(indices: Array, names: pa.Array) -> pa.Array:
    """Return an Arrow list of `names` for each row of `indices`, without the padding of -1."""
    is_column = indices >= 0
    offsets = np.cumulative_sum(is_column.sum(axis=1), include_initial=True)
    return pa.ListArray.from_arrays(offsets, names.take(indices[is_column]))


def _find_nonzero(matrix: Matrix) -> Sparse:
    """Return a sparse matrix that stores only the entries that are neither zero nor missing."""
    if matrix.dtype == bool:
        return sp.csr_array(matrix)
    # `!= 0` would be true for NaN. The copy is needed because SciPy sorts the indices in place.
    return sp.csr_array(abs(matrix.copy()) > 0)


def _check_top_n(top_n: int) -> None:
    if not (is_number(top_n, Integral) and top_n >= 1):
        raise create_value_error("top_n", "an integer of at least 1", top_n)
