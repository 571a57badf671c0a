"""Converting a model's projection to and from the table in components.parquet.

The table depends on the type of the projection:

- `LinearProjection`: one row per selected column, with its `name`, its `block` number (from 1, and
  only if there are several blocks), and its loadings `pc_1` ... `pc_k`.
- `NystromProjection`: one row per landmark, with the `columns` (indices) and `values` of its
  nonzero entries, its `mean` kernel value, and its loadings `pc_1` ... `pc_k`.
- `ColumnSelection`: the table of `Model.selection`.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_epca.data.arrays import Array, iter_slices
from beam_epca.data.store import IN_MEMORY_STORE, Arrays, InMemoryArrayRef
from beam_epca.io.score_files import COMPONENT_PREFIX, to_component_columns
from beam_epca.method_settings import MethodSettings
from beam_epca.preprocessing.preprocessor import Preprocessor
from beam_epca.projections.base import Projection
from beam_epca.projections.column_selection import ColumnSelection
from beam_epca.projections.linear import LinearProjection
from beam_epca.projections.nystrom import Kernel, NystromProjection

# Loadings are transposed one row group at a time, so this bounds the size of the copy.
ROW_GROUP_BYTES = 32 * 2**20


def iter_component_tables(projection: Projection) -> Iterator[pa.Table]:
    """Yield the table of `projection`, one row group at a time."""
    if isinstance(projection, ColumnSelection):
        yield projection.to_table()
        return
    arrays = projection.data.load()
    if isinstance(projection, LinearProjection):
        key_columns = _build_linear_columns(projection)
    else:
        key_columns = _build_landmark_columns(arrays)
    loadings = arrays["loadings"]
    for row_slice in iter_slices(len(loadings), ROW_GROUP_BYTES // loadings[0].nbytes):
        sliced_columns = {name: column[row_slice] for name, column in key_columns.items()}
        yield pa.table(sliced_columns | to_component_columns(loadings[row_slice]))


def _build_linear_columns(projection: LinearProjection) -> dict[str, Any]:
    columns = {"name": projection.preprocessor.names}
    if len(projection.block_component_counts) > 1:
        block_widths = np.diff(projection.block_offsets)
        columns["block"] = np.arange(1, len(block_widths) + 1).repeat(block_widths)
    return columns


def _build_landmark_columns(arrays: Arrays) -> dict[str, Any]:
    # The landmarks are a CSR matrix, whose indptr has the key "ends".
    return {
        "columns": pa.ListArray.from_arrays(arrays["ends"], arrays["indices"]),
        "values": pa.ListArray.from_arrays(arrays["ends"], arrays["values"]),
        "mean": arrays["means"],
    }


def read_projection(
    parquet_file: pq.ParquetFile,
    preprocessor: Preprocessor,
    method_settings: MethodSettings,
    metadata: dict[str, Any],
) -> Projection:
    """Return the projection in `parquet_file`. `metadata` is the content of model.json."""
    if method_settings.is_selection:
        arrays = {name: _read_column(parquet_file, name) for name in ("score", "reason", "like")}
        return ColumnSelection(preprocessor, InMemoryArrayRef(arrays))
    if method_settings.method == "kernel":
        kernel = Kernel(
            method_settings.kernel, metadata["gamma"], method_settings.degree, method_settings.coef0
        )
        return _read_nystrom_projection(parquet_file, preprocessor, kernel)
    block_component_counts = tuple(metadata.get("block_components", ()))
    return _read_linear_projection(parquet_file, preprocessor, block_component_counts)


def _read_nystrom_projection(
    parquet_file: pq.ParquetFile, preprocessor: Preprocessor, kernel: Kernel
) -> NystromProjection:
    loadings = _read_loadings(parquet_file)
    column_indices = _read_column(parquet_file, "columns")
    arrays = {
        "values": np.asarray(_read_column(parquet_file, "values").values),
        "indices": np.asarray(column_indices.values),
        "ends": np.asarray(column_indices.offsets),
        "means": np.asarray(_read_column(parquet_file, "mean")),
        "loadings": loadings,
    }
    return NystromProjection(preprocessor, InMemoryArrayRef(arrays), kernel, loadings.dtype.type)


def _read_linear_projection(
    parquet_file: pq.ParquetFile,
    preprocessor: Preprocessor,
    block_component_counts: tuple[int, ...],
) -> LinearProjection:
    loadings = _read_loadings(parquet_file)
    block_count = len(block_component_counts)
    if block_count < 2:
        return LinearProjection.from_loadings(preprocessor, loadings, IN_MEMORY_STORE)
    # Blocks are numbered from 1, so the count at index 0 is the first offset, 0.
    block_widths = np.bincount(_read_column(parquet_file, "block"), minlength=block_count + 1)
    block_offsets = tuple(accumulate(block_widths.tolist()))
    return LinearProjection.from_loadings(
        preprocessor, loadings, IN_MEMORY_STORE, block_offsets, block_component_counts
    )


def _read_column(parquet_file: pq.ParquetFile, name: str) -> pa.Array:
    return parquet_file.read([name])[name].combine_chunks()


def _read_loadings(parquet_file: pq.ParquetFile) -> Array:
    """Return the columns pc_1 ... pc_k as a row-major matrix, read one row group at a time."""
    schema = parquet_file.schema_arrow
    names = [name for name in schema.names if name.startswith(COMPONENT_PREFIX)]
    dtype = f"float{schema.field(names[0]).type.bit_width}"
    loadings = np.empty((parquet_file.metadata.num_rows, len(names)), dtype)
    start = 0
    for group_index in range(parquet_file.num_row_groups):
        for batch in parquet_file.read_row_group(group_index, names).to_batches():
            stop = start + len(batch)
            loadings[start:stop] = batch.to_tensor(row_major=False).to_numpy()
            start = stop
    return loadings
