"""The output tables of scores, rows and rejected records, and their Parquet writer."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import scipy.sparse as sp

from beam_epca.data.arrays import Array, Matrix, to_dense
from beam_epca.data.blocks import RowBlock, Rows
from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError, Setting
from beam_epca.io.parsers.passthrough import convert_values

# The columns that follow a row's scores, or the values of its selected columns.
ROW_SCHEMA = pa.schema(
    {
        "row_id": pa.string(),
        "label": pa.string(),
        "source": pa.string(),
        "line": pa.int64(),
        "known": pa.int32(),
        "unknown": pa.int32(),
        "model_id": pa.string(),
    }
)
OPTIONAL_SCORE_COLUMNS = ("reconstruction_error", "recommendations")
# A flat table has the columns pc_1 ... pc_k.
COMPONENT_PREFIX = "pc_"
COMPONENT_NAME = re.compile(rf"(?i){COMPONENT_PREFIX}\d+")
# The Parquet columns with few distinct values. The last two hold the elements of lists.
DICTIONARY_ENCODED_COLUMNS = [
    "label",
    "source",
    "known",
    "unknown",
    "model_id",
    "reason",
    "ids.list.element",
    "recommendations.list.element",
]


@dataclass(frozen=True, eq=False)
class ScoreBlock:
    """The scores of a block of rows.

    Attributes:
        table: The column `scores`, those of `ROW_SCHEMA`, and any optional and passthrough ones.
        sort_key: The position of the rows in the input.
        missing_count: The number of missing values in the input rows.
        is_selection: Whether `table` has the values of selected columns instead of `scores`.
    """

    table: pa.Table
    sort_key: tuple[int, ...] = ()
    missing_count: int = 0
    is_selection: bool = False

    def to_numpy(self) -> Array:
        """Return the scores, shape (rows, k). Raise `InputError` for a feature selection."""
        if self.is_selection:
            raise InputError("a selection gives rows, not scores; use the block's table instead")
        values = self.table["scores"].chunk(0).flatten()
        return np.asarray(values).reshape(len(self.table), -1)

    def sum_column(self, name: str) -> int:
        """Return the sum of the integer column `name`."""
        return int(pc.sum(self.table[name]).as_py())

    def to_flat_table(self) -> pa.Table:
        """Return the table with the columns pc_1 ... pc_k instead of the list `scores`."""
        other_columns = {
            name: self.table[name] for name in self.table.column_names if name != "scores"
        }
        return pa.table(to_component_columns(self.to_numpy()) | other_columns)


def to_list_array(matrix: Array) -> pa.Array:
    """Return an Arrow list array with one list per row of the dense `matrix`."""
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1]
    return pa.ListArray.from_arrays(offsets, matrix.ravel())


def to_component_columns(matrix: Array) -> dict[str, Array]:
    """Return the columns of `matrix` as contiguous arrays named pc_1 ... pc_k."""
    columns = np.ascontiguousarray(matrix.T)
    return {f"{COMPONENT_PREFIX}{number}": column for number, column in enumerate(columns, 1)}


def iter_rejected_tables(block: RowBlock) -> Iterator[pa.Table]:
    """Yield one table of the rejected records of `block`, or none if it has no such record."""
    if block.rejected_count:
        rejected = block.load_rejected()
        sources, line_numbers = block.locate_lines(rejected.line_indices)
        yield pa.table(
            {
                "source": sources,
                "line": line_numbers,
                "text": rejected.texts,
                "reason": rejected.reasons,
            }
        )


def build_rows_table(block: RowBlock) -> pa.Table:
    """Return the unscored rows of `block`: each row's `ids`, `values`, id, label and origin."""
    rows = block.load()
    sources, line_numbers = block.locate_lines(rows.line_indices)
    metadata = {"row_id": rows.ids, "label": rows.labels, "source": sources, "line": line_numbers}
    columns = _build_list_columns(rows.names, rows.matrix) | metadata
    return pa.table(columns | build_passthrough_columns(rows, block.schema, columns))


def build_passthrough_columns(
    rows: Rows, schema: InputSchema, other_names: Iterable[str] = ()
) -> dict[str, pa.Array]:
    """Return the passthrough fields of `rows`, with the types in `schema`.

    The keys are the result of `rename_passthrough_columns` for `other_names`.

    Raises:
        InputError: If the id of a user, who may be from a stored partition, has another type.
    """
    output_names = rename_passthrough_columns(schema.passthrough_names, other_names)
    columns = {}
    for output_name, field in zip(output_names, schema.passthrough, strict=True):
        if rows.passthrough is None:
            columns[output_name] = _convert_user_ids(rows.ids, field)
        else:
            columns[output_name] = convert_values(rows.passthrough.field(field.name), field.type)
    return columns


def rename_passthrough_columns(names: list[str], other_names: Iterable[str] = ()) -> list[str]:
    """Append `_` to each of `names` that is in `other_names`, or may be a column of scores."""
    reserved_names = ["scores", *ROW_SCHEMA.names, *OPTIONAL_SCORE_COLUMNS, *other_names]
    return make_unique_names(names, [*reserved_names, *filter(COMPONENT_NAME.fullmatch, names)])


def _convert_user_ids(user_ids: pa.Array, field: pa.Field) -> pa.Array:
    with suppress(ValueError):
        converted = convert_values(user_ids, field.type)
        if not converted.null_count:
            return converted
    raise InputError(
        f"column {field.name} is {field.type} in this input, but other partitions have user ids "
        "of another type; use the column row_id instead, and pass ",
        Setting("passthrough", ""),
    )


def build_selected_columns(
    names: pa.Array, matrix: Matrix, schema: InputSchema
) -> dict[str, pa.Array]:
    """Return the output columns of a feature selection.

    Args:
        names: The names of the d selected columns.
        matrix: Their values, shape (rows, d).
        schema: The input schema.

    Returns:
        For table input, one column per name, with nulls for NaN. For other input, the list column
        `ids`, and `values` too unless the input is binary.
    """
    if schema.format != "table":
        return _build_list_columns(names, matrix, include_values=schema.has_non_binary_values)
    values = np.asarray(to_dense(matrix), dtype=float, order="F")
    unique_names = make_unique_names(names.to_pylist(), ROW_SCHEMA.names)
    columns = (pa.array(column, from_pandas=True) for column in values.T)
    return dict(zip(unique_names, columns, strict=True))


def make_unique_names(names: list[str], reserved_names: list[str]) -> list[str]:
    """Append `_` to each name that equals a reserved or a preceding one, ignoring case.

    Spark, BigQuery and DuckDB compare column names case-insensitively.
    """
    used_keys = set(map(str.casefold, reserved_names))
    input_keys = set(map(str.casefold, names))
    unique_names = []
    for name in names:
        if name.casefold() in used_keys:
            while name.casefold() in used_keys or name.casefold() in input_keys:
                name += "_"
        used_keys.add(name.casefold())
        unique_names.append(name)
    return unique_names


def _build_list_columns(
    names: pa.Array, matrix: Matrix, include_values: bool = True
) -> dict[str, pa.Array]:
    """Return each row's stored entries as lists: their column names as `ids`, and `values`."""
    csr_matrix = sp.csr_array(matrix)
    columns = {"ids": pa.ListArray.from_arrays(csr_matrix.indptr, names.take(csr_matrix.indices))}
    if include_values:
        values = csr_matrix.data.astype(float)
        columns["values"] = pa.ListArray.from_arrays(csr_matrix.indptr, values)
    return columns


def create_parquet_writer(sink: Any, schema: pa.Schema, **options: Any) -> pq.ParquetWriter:
    """Return a writer tuned for floats, which gain nothing from dictionaries or compression."""
    return pq.ParquetWriter(
        sink,
        schema,
        use_dictionary=DICTIONARY_ENCODED_COLUMNS,
        compression="none",
        write_statistics=False,
        write_batch_size=65_536,
        # A page is copied several times, and this size stays in cache.
        data_page_size=2**18,
        **options,
    )
