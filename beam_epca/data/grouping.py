"""Grouping rows by id, such as events by user: first into hash buckets, then within each bucket."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from beam_epca.data.arrays import (
    Array,
    Sparse,
    cast_matrix,
    reindex_columns,
    split_by_lengths,
    stack_rows,
    unify_names,
)
from beam_epca.data.blocks import RejectedRecords, RowBlock, Rows
from beam_epca.data.hashing import partition_strings
from beam_epca.data.schema import InputSchema
from beam_epca.data.store import IN_MEMORY_STORE, ArrayStore


def split_by_id(rows: Rows, bucket_count: int, salt: int) -> Iterator[tuple[int, Rows]]:
    """Yield the index and the rows of each nonempty hash bucket.

    For the same `bucket_count` and `salt`, an id has the same bucket on every machine.
    """
    for bucket_index, row_indices in partition_strings(rows.ids, bucket_count, salt):
        yield bucket_index, rows.take(row_indices)


def create_unnumbered_block(
    rows: Rows, schema: InputSchema, store: ArrayStore = IN_MEMORY_STORE
) -> RowBlock:
    """Return a block of `rows` that stores neither their line indices nor rejected records."""
    # The default indices are not stored.
    rows = replace(rows, line_indices=np.arange(len(rows.line_indices), dtype=np.int32))
    return RowBlock.from_rows(rows, RejectedRecords.create_empty(), schema, store)


def concatenate_rows(batches: Sequence[Rows]) -> Rows:
    """Concatenate `batches`, all sparse or all dense, over the union of their columns.

    The result has no times, and all its line indices are 0.
    """
    names, name_indices = unify_names([batch.names for batch in batches])
    target_indices = split_by_lengths(name_indices, [len(batch.names) for batch in batches])
    matrices = [
        reindex_columns(batch.matrix, indices, len(names))
        for batch, indices in zip(batches, target_indices, strict=True)
    ]
    ids = pa.concat_arrays([batch.ids for batch in batches])
    labels = pa.concat_arrays([batch.labels for batch in batches])
    passthrough = None
    if batches[0].passthrough is not None:
        passthrough = pa.concat_arrays([batch.passthrough for batch in batches])
    line_indices = np.zeros(len(ids), np.int32)
    return Rows(names, stack_rows(matrices), ids, labels, line_indices, passthrough=passthrough)


def merge_by_id(rows: Rows, sum_values: bool) -> Rows:
    """Return one row for each distinct id, with the first non-null label of that id.

    Args:
        rows: Sparse rows, none of whose ids is null.
        sum_values: Whether to sum the values of an id's rows. Otherwise the result is boolean, and
            true where any of those rows has an entry.
    """
    encoded_ids = rows.ids.dictionary_encode()
    group_indices = np.asarray(encoded_ids.indices)
    group_count = len(encoded_ids.dictionary)
    matrix: Sparse = cast_matrix(rows.matrix, float if sum_values else bool)
    # Each conversion is a counting sort. Together they are faster than sorting each merged row.
    by_column = matrix.tocsc()
    merged = sp.csc_array(
        (by_column.data, group_indices.take(by_column.indices), by_column.indptr),
        shape=(group_count, len(rows.names)),
    ).tocsr()
    merged.sum_duplicates()
    merged.eliminate_zeros()
    labels = _take_first_labels(rows.labels, group_indices, group_count)
    return Rows(rows.names, merged, encoded_ids.dictionary, labels, np.zeros(group_count, np.int32))


def _take_first_labels(labels: pa.Array, group_indices: Array, group_count: int) -> pa.Array:
    """Return the first non-null label of each group, or null if the group has none."""
    row_count = len(group_indices)
    first_indices = np.full(group_count, row_count)
    if labels.null_count < row_count:
        labeled_indices = np.flatnonzero(labels.is_valid())
        np.minimum.at(first_indices, group_indices[labeled_indices], labeled_indices)
    return labels.take(pa.array(first_indices, mask=first_indices == row_count))
