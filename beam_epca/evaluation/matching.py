"""Taking the held-out ids of unlabeled rows from a test set, by row id."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import Array, Sparse, find_indices
from beam_epca.data.blocks import RowBlock, Rows
from beam_epca.data.grouping import concatenate_rows
from beam_epca.data.ids import find_column_indices
from beam_epca.errors import InputError, Message, Setting
from beam_epca.evaluation.entries import (
    contains_entries,
    count_entries,
    filter_entries,
    get_entry_rows,
)
from beam_epca.evaluation.holdout import Holdout
from beam_epca.runtime.parallel import parallel_map


def match_test_rows(
    blocks: Sequence[RowBlock], test_blocks: Sequence[RowBlock], max_rows: int, seed: int
) -> Holdout:
    """Pair a sample of at most `max_rows` test rows with the training rows of the same row ids.

    A test id that its training row has is ignored, since it is never recommended.

    Raises:
        InputError: If a row has no id, a test row's id is repeated in either input, or no test row
            has both a training row and an id that this row lacks.
    """
    blocks = [block for block in blocks if block.row_count]
    test_blocks = [block for block in test_blocks if block.row_count]
    if not test_blocks:
        raise InputError(Setting("test"), " has no rows; provide the held-out ids of each row id")
    test_ids = pa.concat_arrays([_load_row_ids(block, "test") for block in test_blocks])
    test_order = np.asarray(pc.sort_indices(test_ids))
    sorted_ids = test_ids.take(test_order)
    _check_not_repeated(sorted_ids[1:].filter(pc.equal(sorted_ids[1:], sorted_ids[:-1])), "test")

    def find_test_indices(block: RowBlock) -> Array:
        return find_indices(_load_row_ids(block, "training"), test_ids)

    test_indices = np.concatenate(parallel_map(find_test_indices, blocks))
    matched_rows = np.flatnonzero(test_indices >= 0)
    if not len(matched_rows):
        raise InputError(
            f"the test row ids (such as {test_ids[0].as_py()!r}) and the training row ids (such as "
            f"{blocks[0].load().ids[0].as_py()!r}) have no value in common; without labels, ",
            Setting("test"),
            " must contain held-out ids of the training rows",
        )
    match_counts = np.bincount(test_indices[matched_rows], minlength=len(test_ids))
    _check_not_repeated(test_ids.filter(match_counts > 1), "training")
    train_indices = np.zeros(len(test_ids), int)
    train_indices[test_indices[matched_rows]] = matched_rows

    id_counts = np.concatenate([count_entries(block.load()) for block in test_blocks])
    # Sorted by row id, so that the sample does not depend on the order of the rows.
    eligible_indices = test_order[((match_counts > 0) & (id_counts > 0))[test_order]]
    sample_size = min(max_rows, len(eligible_indices))
    sample = np.random.default_rng(seed).choice(eligible_indices, sample_size, replace=False)
    inputs = _take_rows(blocks, train_indices[sample])
    test_rows = _take_rows(test_blocks, sample.astype(int))

    matrix: Sparse = test_rows.matrix
    input_columns = find_column_indices(test_rows.names, inputs.names)[matrix.indices]
    is_repeated = contains_entries(inputs.matrix, get_entry_rows(matrix), input_columns)
    targets = filter_entries(test_rows, ~is_repeated)
    evaluated_indices = np.flatnonzero(count_entries(targets))
    if not len(evaluated_indices):
        raise InputError(
            "no test row has an id that its training row lacks, and a row's own ids are never "
            "recommended; remove the ids of ",
            Setting("test"),
            " from the training rows",
        )
    counts = {
        "rows": len(test_indices) + len(test_ids),
        "rows_available": len(eligible_indices),
        "rows_sampled": sample_size,
        "rows_unmatched": len(test_ids) - len(matched_rows),
        "ids_repeated": int(is_repeated.sum()),
    }
    return Holdout(blocks, inputs.take(evaluated_indices), targets.take(evaluated_indices), counts)


def _load_row_ids(block: RowBlock, input_name: str) -> pa.Array:
    row_ids = block.load().ids
    if row_ids.null_count:
        raise InputError(
            "without labels, the rows of ",
            Setting("test"),
            f" are matched by row id, and some {input_name} rows have none; provide row ids with ",
            Message.join(" or ", [Setting("has_id", True), Setting("id_column")]),
        )
    return row_ids


def _check_not_repeated(repeated_ids: pa.Array, input_name: str) -> None:
    if len(repeated_ids):
        raise InputError(
            f"more than one {input_name} row has the row id {repeated_ids[0].as_py()!r}, so the "
            "rows of ",
            Setting("test"),
            " cannot be matched; merge the rows of each id",
        )


def _take_rows(blocks: Sequence[RowBlock], row_indices: Array) -> Rows:
    """Return the rows at `row_indices` of the concatenated `blocks`, in that order."""
    order = np.argsort(row_indices)
    block_starts = np.cumsum([0, *(block.row_count for block in blocks[:-1])])
    sorted_indices = row_indices[order]
    groups = np.split(sorted_indices, np.searchsorted(sorted_indices, block_starts[1:]))
    batches = [
        block.load().take(group - start)
        for block, start, group in zip(blocks, block_starts, groups, strict=True)
    ]
    return concatenate_rows(batches).take(np.argsort(order))
