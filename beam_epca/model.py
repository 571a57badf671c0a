"""A fitted model. Using one needs no pipeline and does not import Beam."""

import os
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from beam_epca.conversion import convert_rows
from beam_epca.data.arrays import Array, Matrix
from beam_epca.data.blocks import Rows
from beam_epca.data.schema import InputSchema
from beam_epca.data.store import IN_MEMORY_STORE, ArrayStore
from beam_epca.errors import InputError, Message
from beam_epca.io.arrow_filesystem import resolve_uri
from beam_epca.io.filesystem import FileSystem
from beam_epca.io.model_directory import replace_model
from beam_epca.io.model_files import ModelReader, translate_read_errors
from beam_epca.io.schema_inference.field_sample import ModelInputSpec
from beam_epca.method_settings import INVERTIBLE_METHODS, MethodSettings
from beam_epca.model_comparison import REMOVE_ALIGN_TO, compare_models
from beam_epca.preprocessing.preprocessor import Preprocessor
from beam_epca.projections.alignment import Alignment
from beam_epca.projections.base import Projection
from beam_epca.projections.column_selection import ColumnSelection
from beam_epca.projections.linear import LinearProjection
from beam_epca.recommendation import Recommender, to_name_lists
from beam_epca.settings import FitSettings
from beam_epca.single_row import find_single_row_indices, supports_single_row
from beam_epca.statistics.columns import ColumnStatistics


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A fitted mapping from rows to k scores, or to the columns of a feature selection.

    Get one from `Model.load`, from a fit transform such as `FitEPCA`, or from `EPCA.model_`. In
    the shapes below, n is the number of rows, d of selected columns, and k of components.

    Attributes:
        model_id: The unique id of this fit. Every scored row includes it.
        eigenvalues: The variance along each component, shape (k,), in descending order.
        solver: "covariance", "gram", "iterative", "distributed", "streamed-rows" or "nystrom";
            "none" for a feature selection.
        stopped_by: What determined k: the "variance" target, the "components" limit, the data's
            "rank", the "alignment" to a reference model, or a feature "selection".
        settings: The settings of the fit.
        schema: The input schema of the training rows.
        projection: The fitted mapping, before whitening and alignment.
        method_settings: The method and its parameters.
        facts: Additional results of the method, such as LDA's `classes`.
        alignment: The `rotation` and `offset` into a reference model's coordinates, or None.
        drift: The retained variance, principal angles and column changes relative to a reference
            model, or None.

    >>> model = Model.load("out/model")
    >>> model.transform([["24409", "38115"]]).shape
    (1, 8)
    """

    model_id: str
    eigenvalues: Array
    solver: str
    stopped_by: str
    settings: FitSettings
    schema: InputSchema
    projection: Projection
    method_settings: MethodSettings
    facts: dict[str, Any]
    alignment: Alignment | None = None
    drift: dict[str, Any] | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str], file_system: FileSystem | None = None) -> "Model":
        """Return a saved model.

        Args:
            path: The model's directory: a local path, or an s3:// or gs:// URI.
            file_system: The file system to use. Pipelines pass one that has their credentials.

        Raises:
            InputError: If the files are missing, corrupt, of different fits or a newer format.
        """
        directory = str(path)
        with translate_read_errors(directory):
            if file_system is None:
                file_system, directory = resolve_uri(path)
            return cls(**ModelReader(file_system, directory).read_fields()._asdict())

    def save(self, path: str | os.PathLike[str], file_system: FileSystem | None = None) -> None:
        """Write the model, replacing any previous one. After a crash, one of the two is complete.

        Args:
            path: The model's directory: a local path, or an s3:// or gs:// URI.
            file_system: The file system to use. Pipelines pass one that has their credentials.

        Raises:
            OSError: If the files cannot be written.
        """
        directory = str(path)
        if file_system is None:
            file_system, directory = resolve_uri(path)
        replace_model(file_system, directory, self.build_summary(), self.projection, self.alignment)

    @property
    def method(self) -> str:
        """The name of the method, such as "pca" or "lda"."""
        return self.method_settings.method

    @property
    def weighting(self) -> str:
        """The name of the weighting that the model applies to rows, such as "none" or "tfidf"."""
        return self.settings.weighting

    @property
    def preprocessor(self) -> Preprocessor:
        """The fitted column filter, weighting and standardizer."""
        return self.projection.preprocessor

    @property
    def columns(self) -> ColumnStatistics:
        """The statistics of every column that the fit saw; `columns.table()` lists them."""
        return self.preprocessor.columns

    @property
    def selection(self) -> pa.Table:
        """A feature selection's `name`, `kept`, `score`, `reason` and `like` for every column.

        Raises:
            InputError: If the method is not a feature selection.
        """
        if not isinstance(self.projection, ColumnSelection):
            raise self._create_unsupported_error("selection")
        return self.projection.to_table()

    @property
    def names(self) -> list[str]:
        """The names of the d selected columns, in the order of `mean` and `components`."""
        return list(self.preprocessor.names.to_pylist())

    @property
    def mean(self) -> Array:
        """The mean of each selected column after weighting, shape (d,)."""
        return self.preprocessor.means

    @property
    def scale(self) -> Array:
        """The divisor of each centered column, shape (d,): 1 unless `standardize` was set."""
        return self.preprocessor.scales

    @property
    def components(self) -> Array:
        """The orthonormal principal axes, or LDA's discriminants, shape (k, d).

        Raises:
            InputError: If the method is kernel PCA or a feature selection.
        """
        if not isinstance(self.projection, LinearProjection):
            raise self._create_unsupported_error("components over columns")
        return self.projection.axes.T

    @property
    def dimensions(self) -> int:
        """The number of scores per row: k, or the reference model's if this one is aligned."""
        return len(self.alignment.offset) if self.alignment else self.projection.output_size

    @property
    def coordinates(self) -> str:
        """The id of the coordinate system. Scores are comparable between models that share it."""
        return self.alignment.origin if self.alignment else self.model_id

    @property
    def variance_share(self) -> float:
        """The fraction of the selected columns' variance that the components explain."""
        return float(self.facts["variance_share"])

    @property
    def input_spec(self) -> ModelInputSpec:
        """The input schema and the columns against which new input is checked."""
        return ModelInputSpec(
            self.schema, self.columns.names, self.columns.selected_count, self.columns.row_count
        )

    def transform(self, rows: Any) -> Matrix:
        """Return the scores of `rows`. Columns that the fit never saw are ignored.

        Args:
            rows: Lists of ids; dicts or Beam rows; an Arrow, pandas or Polars table; or, if the
                model's columns have no names, vectors or a dense or sparse matrix.

        Returns:
            A float32 array of shape (n, `dimensions`). A feature selection returns the values of
            its `names` instead, shape (n, d), as a sparse array unless `rows` is a table.

        Raises:
            InputError: If a row is invalid, or its meaning for this model is ambiguous.
        """
        projection = self._single_row_projection
        if projection is not None:
            column_indices = find_single_row_indices(rows, projection.preprocessor)
            if column_indices is not None:
                return self._postprocess_scores(projection.transform_single_row(column_indices))
        return self.score_matrix(*self._convert_rows(rows))[0]

    def reconstruction_error(self, rows: Any) -> Array:
        """Return each row's squared distance from the subspace of the components.

        Args:
            rows: As in `transform`.

        Returns:
            A float64 array of shape (n,), measured over the weighted and scaled columns.

        Raises:
            InputError: If `transform` would, or if the method is not PCA or block PCA.
        """
        return self.score_matrix(*self._convert_rows(rows), with_errors=True)[1]

    def inverse_transform(self, scores: ArrayLike) -> Array:
        """Return the rows that are reconstructed from `scores`, with the weighting inverted.

        "binary" cannot be inverted, so the result estimates 0 or 1. "tfidf" discards the norm of a
        row, so the result has the mean norm of the training rows.

        Args:
            scores: Shape (n, `dimensions`), as from `transform`.

        Returns:
            A float64 array of shape (n, d), with the columns in the order of `names`.

        Raises:
            InputError: If `scores` has another width, or the method is not PCA or block PCA.
        """
        scores = np.asarray(scores, np.float64)
        axes = self._get_orthonormal_projection("inverse transform").axes
        if scores.shape[-1:] != (self.dimensions,):
            raise InputError(
                f"the model has {self.dimensions} components, so scores must have the shape "
                f"(rows, {self.dimensions}), not {scores.shape}"
            )
        if self.alignment:
            scores = self.alignment.invert(scores)
        if self.settings.whiten:
            scores = scores * np.sqrt(self.eigenvalues)
        rows = scores @ axes.T * self.scale + self.mean
        weighting = self.preprocessor.weighting
        return weighting.inverse_transform(rows) if weighting else rows

    def recommend(self, rows: Any, top_n: int = 10) -> list[list[str]]:
        """Return for each row the names of the `top_n` best columns that it lacks, best first.

        Columns are ranked by their value in the row's reconstruction, divided by their weight.
        Ties are broken by name. A list is shorter if the row lacks fewer selected columns.

        Args:
            rows: As in `transform`.
            top_n: The number of columns for each row.

        Raises:
            InputError: If `transform` would, or if the method is not PCA or block PCA.
        """
        indices = self.recommend_indices(*self._convert_rows(rows), top_n)
        return list(to_name_lists(indices, self.preprocessor.names).to_pylist())

    def get_similar_columns(self, name: str | int, top_n: int = 10) -> list[tuple[str, float]]:
        """Return the name and the cosine similarity of the `top_n` columns most like `name`.

        The cosine is that of the columns' loadings, with each component scaled by the square root
        of its eigenvalue. The most similar column is first, and ties are broken by name.

        Raises:
            InputError: If `name` is not a selected column, or the method is not PCA or block PCA.
        """
        return self._recommender.find_similar_columns(name, top_n)

    def recommend_indices(self, matrix: Matrix, column_indices: Array, top_n: int) -> Array:
        """Return the result of `recommend` for the arguments of `score_matrix`.

        Returns:
            Indices into `names`, int32 of shape (n, min(`top_n`, d)), padded with -1.
        """
        return self._recommender.recommend_columns(matrix, column_indices, top_n)

    def transform_rows(self, rows: Rows) -> Matrix:
        """Return the result of `transform` for parsed `Rows`, as from `RowBlock.load`."""
        return self.score_matrix(rows.matrix, self.preprocessor.find_column_indices(rows.names))[0]

    def score_matrix(
        self, matrix: Matrix, column_indices: Array, with_errors: bool = False
    ) -> tuple[Matrix, Array]:
        """Return the scores of a validated matrix. All entry points score through this method.

        Args:
            matrix: A float64 array or a CSR array, shape (n, m). It is not modified.
            column_indices: The index in `names` of each of the m columns, or -1 to ignore it, as
                from `preprocessor.find_column_indices`.
            with_errors: Whether to compute the reconstruction errors.

        Returns:
            The scores, as from `transform`, and the errors, as from `reconstruction_error`. The
            errors are empty unless `with_errors` is set.

        Raises:
            InputError: If `with_errors` is set, and the method is not PCA or block PCA.
        """
        scores = self.projection.transform(matrix, column_indices)
        errors = np.zeros(0)
        if with_errors:
            projection = self._get_orthonormal_projection("reconstruction error")
            errors = projection.compute_reconstruction_errors(matrix, column_indices, scores)
        if not self.method_settings.is_selection:
            scores = self._postprocess_scores(scores)
        return scores, errors

    def compare_to(
        self,
        reference_model: "Model",
        aligned: bool = True,
        store: ArrayStore = IN_MEMORY_STORE,
        remedy: Message = REMOVE_ALIGN_TO,
    ) -> "Model":
        """Return a copy of this model that has its `drift` from `reference_model`.

        Args:
            reference_model: A previous fit on comparable input.
            aligned: Whether the copy also gets an `alignment` to the reference's coordinates.
            store: The store for the arrays of the alignment.
            remedy: How the caller can fit without alignment, for error messages.

        Raises:
            InputError: If a model has no `components`; or, if `aligned`, when the models have no
                selected column in common or number their columns from different bases.
        """
        return compare_models(self, reference_model, aligned, store, remedy)

    def move_to(self, store: ArrayStore) -> "Model":
        """Return a copy of this model whose arrays are in `store`."""
        alignment = self.alignment
        if alignment is not None:
            alignment = replace(alignment, data=store.put(alignment.data.load()))
        return replace(self, projection=self.projection.move_to(store), alignment=alignment)

    def build_summary(self) -> dict[str, Any]:
        """Return the model's entries of model.json and summary.json. Their keys are stored."""
        variances = self.columns.variances
        selected_count = self.columns.selected_count
        return {
            "model_id": self.model_id,
            "method": self.method,
            "columns_seen": len(variances),
            "columns_kept": selected_count,
            "components": self.projection.output_size,
            "dimensions": self.dimensions,
            "coordinates": self.coordinates,
            "stopped_by": self.stopped_by,
            **self.facts,
            "variance_filtered_share": float(variances[selected_count:].sum() / variances.sum()),
            "solver": self.solver,
            "settings": self.settings.to_json(),
            "method_settings": self.method_settings.parameters,
            # "layout" is the stored key of the input schema.
            "layout": self.schema.to_json(),
            "eigenvalues": self.eigenvalues.tolist(),
            "drift": self.drift,
        }

    def __repr__(self) -> str:
        return (
            f"<Model {self.model_id}: {self.columns.selected_count:,} columns, "
            f"{self.projection.output_size:,} components>"
        )

    def __getstate__(self) -> dict[str, Any]:
        # Omit the cached properties.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def _single_row_projection(self) -> LinearProjection | None:
        """The projection, if it supports the fast path for a single list of ids."""
        projection = self.projection
        if isinstance(projection, LinearProjection) and supports_single_row(
            projection, self.schema
        ):
            return projection
        return None

    @cached_property
    def _recommender(self) -> Recommender:
        return Recommender(self._get_orthonormal_projection("recommendations"), self.eigenvalues)

    def _convert_rows(self, rows: Any) -> tuple[Matrix, Array]:
        """Return the `matrix` and `column_indices` arguments of `score_matrix` for `rows`."""
        names, matrix = convert_rows(rows, self.input_spec)
        return matrix, self.preprocessor.find_column_indices(names, use_cache=True)

    def _postprocess_scores(self, scores: Array) -> Array:
        """Return the projection's `scores` whitened, aligned and as float32. Modifies `scores`."""
        if self.settings.whiten:
            scores /= np.sqrt(self.eigenvalues)
        if self.alignment:
            scores = self.alignment.apply(scores)
        return scores.astype(np.float32, copy=False)

    def _get_orthonormal_projection(self, operation_name: str) -> LinearProjection:
        if (
            not isinstance(self.projection, LinearProjection)
            or self.method not in INVERTIBLE_METHODS
        ):
            raise self._create_unsupported_error(operation_name)
        return self.projection

    def _create_unsupported_error(self, feature_name: str) -> InputError:
        return InputError(f"a model of the method {self.method!r} has no {feature_name}")
