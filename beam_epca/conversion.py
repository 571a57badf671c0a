"""Rows in any in-memory container, converted to a matrix over named columns.

Records and tables go through `infer_table_schema` and `parse_table`, as Parquet files, `ParseRows`
and stream messages do, so a row has the same meaning at every entry point. Matrices go through
`validate_matrix`, as in the estimator.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from beam_epca.data.arrays import Matrix, replace_values
from beam_epca.data.ids import convert_ids, find_column_indices
from beam_epca.data.strings import is_in
from beam_epca.errors import InputError, InvalidRowError
from beam_epca.io.parsers import objects
from beam_epca.io.parsers.id_lists import build_sparse_matrix, normalize_ids
from beam_epca.io.parsers.numbers import MAX_ABS_VALUE, to_numbers
from beam_epca.io.parsers.tables import parse_table
from beam_epca.io.schema_inference.field_sample import ModelInputSpec
from beam_epca.io.schema_inference.model_columns import (
    AMBIGUOUS_INDICES,
    check_default_labels,
    check_vector_length,
)
from beam_epca.io.schema_inference.typed_input import infer_table_schema
from beam_epca.settings import ReadSettings

# Model.transform returns only scores, so it needs no other field.
FEATURES_ONLY = ReadSettings(has_id=False, has_label=False, passthrough=())


def convert_rows(rows: Any, input_spec: ModelInputSpec) -> tuple[pa.Array, Matrix]:
    """Return column names, and a matrix with one row for each of `rows`.

    Args:
        rows: Any container that `Model.transform` accepts.
        input_spec: The input schema and the columns of the model that will score the rows.

    Raises:
        InputError: If a row is invalid, or its meaning for the model is ambiguous.
    """
    if _is_matrix(rows, input_spec):
        return _convert_matrix(rows, input_spec)
    if hasattr(rows, "sparse") and hasattr(rows, "columns"):
        return _convert_sparse_frame(rows, input_spec)
    if hasattr(rows, "__arrow_c_stream__") or isinstance(rows, pa.Array):
        return _convert_table(objects.convert_to_table(rows), input_spec)

    rows = list(rows)
    row_types = set(map(type, rows))
    if any(issubclass(row_type, str | bytes | Number | None) for row_type in row_types):
        raise InputError('transform takes a list of rows, such as lists of ids: [["a", "b"]]')
    if not rows:
        return _create_empty_result()
    if sp.issparse(rows[0]):
        return _convert_matrix(sp.vstack([row.reshape(1, -1) for row in rows]), input_spec)
    if row_types == {tuple} and all(map(objects.is_keyed_row, rows)):
        return convert_rows([values for _, values in rows], input_spec)
    if row_types <= set(objects.LIST_TYPES):
        return _convert_table(pa.table({objects.LIST_FIELD: objects.build_array(rows)}), input_spec)
    return _convert_records(list(map(objects.to_record, rows)), input_spec)


def validate_matrix(matrix: Matrix) -> Matrix:
    """Return a dense or CSR matrix in the form that `Rows` holds. `matrix` is not modified.

    A sparse result has no duplicate entries or explicit zeros. Its dtype is bool if all its values
    are 1, and float64 otherwise.

    Raises:
        InputError: If a value exceeds `MAX_ABS_VALUE` in magnitude, or a sparse matrix has NaN.
    """
    values = matrix if isinstance(matrix, np.ndarray) else matrix.data
    min_value = np.fmin.reduce(values, None, initial=1)
    max_value = np.fmax.reduce(values, None, initial=1)
    if max(-float(min_value), float(max_value)) > MAX_ABS_VALUE:
        raise InputError(
            f"the matrix contains a value that is infinite, or beyond ±{MAX_ABS_VALUE:g}"
        )
    if isinstance(matrix, np.ndarray):
        return matrix
    if np.isnan(values.sum()):
        raise InputError("a sparse matrix cannot contain NaN; impute it, or pass a dense matrix")
    may_have_zeros = min_value < 1
    if not matrix.has_canonical_format or (may_have_zeros and not values.all()):
        matrix = matrix.copy()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    if matrix.dtype == bool or np.all(matrix.data == 1):
        return replace_values(matrix, np.ones(matrix.nnz, bool))
    return replace_values(matrix, matrix.data.astype(float, copy=False))


def build_column_names(column_count: int, labels: Sequence[Any] | None = None) -> pa.Array:
    """Return `labels` as column names, normalized like ids; without labels, "1", "2" and so on.

    Raises:
        InputError: If `labels` are not `column_count` distinct, non-null names.
    """
    if labels is None:
        return pa.array(np.arange(1, column_count + 1)).cast(pa.string())
    names = normalize_ids(convert_ids(objects.build_array(list(labels))))
    unique_count = len(names.drop_null().unique())
    if len(names) != column_count or unique_count != column_count:
        raise InputError(
            f"expected a unique, non-empty name for each of the {column_count:,} columns, but got "
            f"{len(names):,} names, of which {unique_count:,} are distinct"
        )
    return names


def get_column_labels(matrix: Any) -> list[Any] | None:
    """Return a table's column labels. None for an array, and for pandas' default 0, 1, 2..."""
    labels = list(getattr(matrix, "column_names", getattr(matrix, "columns", ())))
    return None if labels == list(range(len(labels))) else labels


def _is_matrix(rows: Any, input_spec: ModelInputSpec) -> bool:
    """Return whether `rows` is a matrix whose columns are identified by position."""
    if sp.issparse(rows):
        return True
    if not isinstance(rows, np.ndarray) or rows.ndim != 2:
        return False
    # For a model with named columns, an integer array may hold equally long lists of ids.
    matrix_dtype_kinds = "biuf" if input_spec.schema.vector_length else "bf"
    return rows.dtype.kind in matrix_dtype_kinds


def _create_empty_result() -> tuple[pa.Array, Matrix]:
    return pa.array([], pa.string()), sp.csr_array((0, 0))


def _convert_matrix(matrix: Any, input_spec: ModelInputSpec) -> tuple[pa.Array, Matrix]:
    if matrix.ndim != 2:
        raise InputError(f"transform takes a matrix of shape (rows, columns), not {matrix.shape}")
    check_vector_length(matrix.shape[1], input_spec.schema)
    if sp.issparse(matrix):
        matrix = sp.csr_array(matrix, dtype=float)
    else:
        matrix = np.asarray(np.ma.filled(matrix.astype(float, copy=False), np.nan))
    return build_column_names(matrix.shape[1]), validate_matrix(matrix)


def _convert_sparse_frame(frame: Any, input_spec: ModelInputSpec) -> tuple[pa.Array, Matrix]:
    """Convert a pandas DataFrame of sparse columns, which Arrow does not support."""
    if input_spec.schema.format == "table" or input_spec.schema.vector_length:
        return _convert_table(objects.convert_to_table(frame.sparse.to_dense()), input_spec)
    names = build_column_names(len(frame.columns), frame.columns)
    check_default_labels(names, input_spec)
    _require_known_column(names, input_spec)
    return names, validate_matrix(sp.csr_array(frame.sparse.to_coo(), dtype=float))


def _convert_records(
    records: list[Mapping[Any, Any]], input_spec: ModelInputSpec
) -> tuple[pa.Array, Matrix]:
    """Convert dicts, either as `{id: value}` rows or as the records of a table."""
    if input_spec.schema.format != "table" and input_spec.schema.item_column not in records[0]:
        values = list(chain.from_iterable(record.values() for record in records))
        value_types = set(map(type, values))
        if not any(issubclass(type_, (Mapping, *objects.LIST_TYPES)) for type_ in value_types):
            return _convert_sparse_records(records, values, input_spec)
    return _convert_table(pa.table(objects.build_record_batch(records)), input_spec)


def _convert_sparse_records(
    records: list[Mapping[Any, Any]], values: list[Any], input_spec: ModelInputSpec
) -> tuple[pa.Array, Matrix]:
    """Convert `{id: value}` dicts, in which an absent id has the value 0."""
    keys = objects.build_array(list(chain.from_iterable(records)))
    value_array = objects.build_array(values)
    numbers = np.inf if pa.types.is_nested(value_array.type) else to_numbers(value_array)
    if not np.all(np.abs(numbers) <= MAX_ABS_VALUE):
        raise InputError("each value in these dicts must be a finite number")
    offsets = np.cumsum([0, *map(len, records)])
    names, matrix = build_sparse_matrix(keys, offsets, np.array(numbers))
    has_names = keys.type in (pa.string(), pa.null()) and not is_in(names, ["0"]).any()
    if input_spec.schema.vector_length and not has_names:
        raise InputError(
            f"{AMBIGUOUS_INDICES}. Pass vectors or a sparse matrix, or use the strings of "
            "model.names as keys"
        )
    return names, matrix


def _convert_table(table: pa.Table, input_spec: ModelInputSpec) -> tuple[pa.Array, Matrix]:
    if not len(table):
        return _create_empty_result()
    schema = infer_table_schema(table, "objects", FEATURES_ONLY, input_spec)
    if schema.format == "events":
        raise InputError("transform takes one row for each user; group the events into lists first")
    rows, rejects = parse_table(table, schema)
    if len(rejects.line_indices):
        reason = rejects.reasons[0].as_py()
        raise InvalidRowError(f"row {rejects.line_indices[0]} {reason}", reason=reason)
    if not isinstance(rows.matrix, np.ndarray):
        return rows.names, rows.matrix
    if input_spec.schema.format != "table" and not input_spec.schema.vector_length:
        _require_known_column(rows.names, input_spec)
    return rows.names, rows.matrix.astype(float)


def _require_known_column(names: pa.Array, input_spec: ModelInputSpec) -> None:
    """Raise `InputError` if none of `names` is a column of the model."""
    if np.all(find_column_indices(names, input_spec.column_names) < 0):
        table_examples = ", ".join(names[:3].to_pylist())
        model_examples = ", ".join(input_spec.column_names[:3].to_pylist())
        raise InputError(
            f"no column of the table ({table_examples}) is an id of the model "
            f"({model_examples}, ...); name each column by its id"
        )
