"""Scoring of a `RowBlock` into output tables: the scores and the metadata of each row."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import Array, Matrix, count_per_row, iter_slices, slice_rows
from beam_epca.data.blocks import RejectedRecords, RowBlock, Rows
from beam_epca.io.score_files import (
    ROW_SCHEMA,
    ScoreBlock,
    build_passthrough_columns,
    build_rows_table,
    build_selected_columns,
    to_list_array,
)
from beam_epca.model import Model
from beam_epca.preprocessing.weighting import describe_invalid_value
from beam_epca.recommendation import to_name_lists
from beam_epca.runtime.parallel import single_blas_thread
from beam_epca.settings import ScoreSettings

# The approximate size of one output table.
SCORE_BLOCK_BYTES = 16 * 2**20
BYTES_PER_SCORE = np.dtype(np.float32).itemsize
# The approximate size of one row's values in `ROW_SCHEMA`.
METADATA_BYTES_PER_ROW = 64
DEFAULT_SCORE_SETTINGS = ScoreSettings()


def score_block(
    model: Model,
    block: RowBlock,
    settings: ScoreSettings = DEFAULT_SCORE_SETTINGS,
    rows: Rows | None = None,
    max_bytes: int | None = None,
) -> Iterator[ScoreBlock]:
    """Yield the output tables of consecutive slices of the rows of `block`.

    Args:
        model: The model that scores the rows.
        block: The rows to score.
        settings: Whether to add the columns `reconstruction_error` and `recommendations`.
        rows: The result of `block.load()`, if the caller has it already.
        max_bytes: The approximate size of each table. The default is `SCORE_BLOCK_BYTES`.
    """
    rows = rows or block.load()
    is_selection = model.method_settings.is_selection
    seen_indices = model.preprocessor.find_seen_indices(rows.names)
    column_indices = model.preprocessor.mask_dropped_columns(seen_indices)
    known_counts, unknown_counts = _count_row_entries(rows, is_unknown=seen_indices < 0)
    max_bytes = max_bytes or SCORE_BLOCK_BYTES
    slice_size = _choose_slice_size(model, rows, column_indices, settings.top_n or 0, max_bytes)
    with_errors = settings.reconstruction_error
    passthrough = {}
    if block.row_count and block.schema.passthrough:
        selected_names = ["ids", "values", *model.names] if is_selection else []
        passthrough = build_passthrough_columns(rows, block.schema, selected_names)

    for slice_index, row_slice in enumerate(iter_slices(block.row_count, slice_size)):
        matrix = slice_rows(rows.matrix, row_slice)
        with single_blas_thread:
            scores, errors = model.score_matrix(matrix, column_indices, with_errors)
        if is_selection:
            columns = build_selected_columns(model.columns.selected_names, scores, model.schema)
        else:
            columns = {"scores": to_list_array(scores)}
        metadata = [
            rows.ids[row_slice],
            rows.labels[row_slice],
            *block.locate_lines(rows.line_indices[row_slice]),
            known_counts[row_slice],
            unknown_counts[row_slice],
            pa.repeat(model.model_id, matrix.shape[0]),
        ]
        columns |= zip(ROW_SCHEMA.names, pa.table(metadata, schema=ROW_SCHEMA), strict=True)
        if with_errors:
            columns["reconstruction_error"] = errors
        if settings.top_n:
            indices = model.recommend_indices(matrix, column_indices, settings.top_n)
            columns["recommendations"] = to_name_lists(indices, model.preprocessor.names)
        columns |= {name: values[row_slice] for name, values in passthrough.items()}
        sort_key = (*block.sort_key, slice_index)
        yield ScoreBlock(pa.table(columns), sort_key, _count_missing_values(matrix), is_selection)


def reject_unscorable_rows(model: Model, block: RowBlock) -> RowBlock:
    """Return `block`, with the rows that the model's weighting does not allow as rejected."""
    preprocessor = model.preprocessor
    if preprocessor.weighting is None:
        return block
    rows = block.load()
    if rows.matrix.dtype == bool:
        return block
    matrix = preprocessor.select_columns(rows.matrix, preprocessor.find_column_indices(rows.names))
    row_indices, column_indices, values = preprocessor.weighting.find_invalid_values(matrix)
    if not len(row_indices):
        return block
    reasons = [
        f"has {describe_invalid_value(name, value)}, which the model's weighting does not allow"
        for name, value in zip(
            preprocessor.names.take(column_indices).to_pylist(), values, strict=True
        )
    ]
    return reject_rows(block, row_indices, reasons)


def reject_rows(block: RowBlock, row_indices: Array, reasons: list[str]) -> RowBlock:
    """Return `block`, with the rows at `row_indices` as rejected records, one reason for each.

    The text of such a record is a JSON object with the row's id, label, ids and values.
    """
    rows = block.load()
    table = build_rows_table(block).select(["row_id", "label", "ids", "values"]).take(row_indices)
    texts = list(map(_format_record, table.to_pylist()))
    previous = block.load_rejected()
    rejected = RejectedRecords(
        np.concatenate([previous.line_indices, rows.line_indices[row_indices]]),
        pa.concat_arrays([previous.texts, pa.array(texts, previous.texts.type)]),
        pa.concat_arrays([previous.reasons, pa.array(reasons, previous.reasons.type)]),
    )
    valid_rows = rows.take(np.delete(np.arange(block.row_count), row_indices))
    valid_block = RowBlock.from_rows(valid_rows, rejected, block.schema)
    return replace(valid_block, source_ranges=block.source_ranges, sort_key=block.sort_key)


def _format_record(record: dict[str, Any]) -> str:
    """Return `record` as JSON. A missing value becomes null, since JSON has no NaN."""
    values = [None if math.isnan(value) else value for value in record["values"]]
    return json.dumps(record | {"values": values}, ensure_ascii=False)


def _count_row_entries(rows: Rows, is_unknown: Array) -> tuple[Array, Array]:
    """Return each row's number of nonzero values in known columns, and in unknown columns."""
    nonzero_mask = rows.get_nonzero_mask()
    nonzero_counts = count_per_row(nonzero_mask)
    if not is_unknown.any():
        return nonzero_counts, np.zeros_like(nonzero_counts)
    unknown_counts = count_per_row(nonzero_mask, is_unknown)
    return nonzero_counts - unknown_counts, unknown_counts


def _choose_slice_size(
    model: Model, rows: Rows, column_indices: Array, top_n: int, max_bytes: int
) -> int:
    """Return the number of rows whose output takes about `max_bytes`."""
    if not model.method_settings.is_selection:
        names = model.preprocessor.names
        recommendation_bytes = min(top_n, len(names)) * names.nbytes // len(names)
        score_bytes = BYTES_PER_SCORE * model.dimensions
        return max_bytes // (score_bytes + recommendation_bytes + METADATA_BYTES_PER_ROW)
    row_count: int = rows.matrix.shape[0]
    if model.schema.format == "table":
        return row_count
    # Each output row repeats the names of its selected columns.
    name_lengths = np.where(column_indices >= 0, np.asarray(pc.binary_length(rows.names)), 0)
    output_bytes = int(rows.count_nonzero() @ name_lengths)
    return row_count * max_bytes // max(output_bytes, 1)


def _count_missing_values(matrix: Matrix) -> int:
    if isinstance(matrix, np.ndarray):
        return int(np.count_nonzero(np.isnan(matrix)))
    return 0
