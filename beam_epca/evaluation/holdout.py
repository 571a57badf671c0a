"""Holding out ids from a seeded sample of unlabeled rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.labels import LABELS_REMEDY
from beam_epca.algorithms.local_executor import count_columns
from beam_epca.data.arrays import Array, Sparse, find_indices, split_by_lengths
from beam_epca.data.blocks import RejectedRecords, RowBlock, Rows
from beam_epca.data.grouping import concatenate_rows
from beam_epca.data.hashing import hash_uint64
from beam_epca.errors import InputError, Setting
from beam_epca.evaluation.entries import filter_entries, get_entry_rows
from beam_epca.runtime.parallel import parallel_map

# The fraction of a sampled row's ids that is held out. It is rounded, to at least one id.
HELD_OUT_FRACTION = 1 / 5
# The largest fraction of the rows with two or more ids that is sampled. The others stay intact.
MAX_SAMPLE_FRACTION = 0.3
# The low bits of a float64 that are rounded off before hashing, since a sum of event weights
# depends on the order of its terms.
ROUNDED_BITS = 29


@dataclass(frozen=True)
class Holdout:
    """Training rows, and the held-out ids of a sample of them.

    Attributes:
        train_blocks: All training rows, without the held-out ids.
        inputs: The sampled training rows.
        targets: The held-out ids of each row of `inputs`: at least one, and none that the row has.
        counts: These entries of the summary:

            - `rows`: the number of input and test rows.
            - `rows_available`: the size that the sample would have without `max_rows`.
            - `rows_sampled`: its actual size, including rows whose test ids are all repeated.
            - `rows_unmatched`: the test rows whose row id no training row has.
            - `ids_repeated`: the sample's test ids that were ignored because their row has them.
    """

    train_blocks: list[RowBlock]
    inputs: Rows
    targets: Rows
    counts: dict[str, int]


def check_has_id_columns(blocks: Sequence[RowBlock]) -> None:
    """Raise `InputError` if `blocks` are a table, whose rows have no ids to hold out."""
    if any(block.schema.format == "table" for block in blocks):
        raise InputError(
            "evaluate needs labels for a table of measurements, which has no ids to hold out; ",
            LABELS_REMEDY,
        )


def hold_out_ids(
    blocks: Sequence[RowBlock], max_rows: int, seed: int, context: FitContext
) -> Holdout:
    """Remove `HELD_OUT_FRACTION` of the ids from a sample of at most `max_rows` rows.

    The sample is drawn from the rows sorted by a hash of their content, so it depends neither on
    their order nor on the blocks.

    Raises:
        InputError: If too few rows have two or more ids.
    """
    blocks = [block for block in blocks if block.row_count]
    names = count_columns(blocks, context).to_arrays()["names"]
    sorted_names = names.take(pc.sort_indices(names))

    def hash_entries(rows: Rows) -> Array:
        """Return a hash of each entry's column and value, shape (nnz,)."""
        matrix: Sparse = rows.matrix
        name_hashes = hash_uint64(find_indices(rows.names, sorted_names).astype(np.uint64) + 1)
        value_bits = matrix.data.astype(float).view(np.uint64)
        rounded_bits = (value_bits + 2 ** (ROUNDED_BITS - 1)) >> ROUNDED_BITS
        return hash_uint64(name_hashes[matrix.indices] + rounded_bits)

    def describe_rows(block: RowBlock) -> tuple[Array, Array]:
        """Return each row's hash, and whether it can both keep an id and lose one."""
        rows = block.load()
        matrix: Sparse = rows.matrix
        cumulative_hashes = np.insert(hash_entries(rows).cumsum(), 0, 0)
        return np.diff(cumulative_hashes[matrix.indptr]), np.diff(matrix.indptr) >= 2

    def split_block(block_and_keys: tuple[RowBlock, Array]) -> tuple[RowBlock, list[Rows]]:
        """Return the training block, and its sampled rows' inputs and targets if it has any."""
        block, row_keys = block_and_keys
        if not row_keys.any():
            return block, []
        rows = block.load()
        is_held_out = _choose_entries(rows.matrix, hash_entries(rows), row_keys)
        train_rows = filter_entries(rows, ~is_held_out).take(np.arange(block.row_count))
        train_block = RowBlock.from_rows(
            train_rows, RejectedRecords.create_empty(), block.schema, context.store
        )
        sampled_indices = np.flatnonzero(row_keys)
        targets = filter_entries(rows, is_held_out).take(sampled_indices)
        samples = [train_rows.take(sampled_indices), targets]
        return replace(train_block, sort_key=block.sort_key), samples

    row_hashes, is_eligible = map(
        np.concatenate, zip(*parallel_map(describe_rows, blocks), strict=True)
    )
    eligible_count = int(is_eligible.sum())
    available_count = int(MAX_SAMPLE_FRACTION * eligible_count)
    if not available_count:
        raise InputError(
            f"evaluate holds out ids from {MAX_SAMPLE_FRACTION:.0%} of the unlabeled rows that "
            f"have two or more, and the input has only {eligible_count} such rows; provide more "
            "rows, labels or ",
            Setting("test"),
        )
    sample_size = min(max_rows, available_count)
    row_keys = _draw_row_keys(row_hashes, is_eligible, sample_size, seed)
    block_keys = split_by_lengths(row_keys, [block.row_count for block in blocks])
    splits = parallel_map(split_block, zip(blocks, block_keys, strict=True))
    inputs, targets = zip(*(samples for _, samples in splits if samples), strict=True)
    counts = {
        "rows": len(row_keys),
        "rows_available": available_count,
        "rows_sampled": sample_size,
        "rows_unmatched": 0,
        "ids_repeated": 0,
    }
    train_blocks = [train_block for train_block, _ in splits]
    return Holdout(train_blocks, concatenate_rows(inputs), concatenate_rows(targets), counts)


def _draw_row_keys(row_hashes: Array, is_eligible: Array, sample_size: int, seed: int) -> Array:
    """Return a random nonzero uint64 for each sampled row, and 0 for every other row."""
    eligible_indices = np.flatnonzero(is_eligible)
    sorted_indices = eligible_indices[np.argsort(row_hashes[eligible_indices])]
    rng = np.random.default_rng(seed)
    sampled_indices = rng.choice(sorted_indices, sample_size, replace=False)
    row_keys = np.zeros(len(row_hashes), np.uint64)
    row_keys[sampled_indices] = rng.integers(1, 2**64, sample_size, np.uint64)
    return row_keys


def _choose_entries(matrix: Sparse, entry_hashes: Array, row_keys: Array) -> Array:
    """Return a mask of the entries to hold out from the rows with a nonzero key, shape (nnz,)."""
    entry_rows = get_entry_rows(matrix)
    candidates = np.flatnonzero(row_keys[entry_rows])
    candidate_rows = entry_rows[candidates]
    priorities = hash_uint64(entry_hashes[candidates] + row_keys[candidate_rows])
    # Sorting permutes the entries within each row, so `candidate_rows` stays valid.
    shuffled_candidates = candidates[np.lexsort([priorities, candidate_rows])]
    ranks = candidates - matrix.indptr[candidate_rows]
    held_out_counts = np.maximum(np.rint(np.diff(matrix.indptr) * HELD_OUT_FRACTION), 1)
    is_held_out = np.zeros(matrix.nnz, bool)
    is_held_out[shuffled_candidates] = ranks < held_out_counts[candidate_rows]
    return is_held_out
