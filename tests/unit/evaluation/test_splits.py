"""Stratified samples of labeled row blocks."""

import numpy as np
import pytest

from beam_epca.data.store import IN_MEMORY_STORE
from beam_epca.evaluation.splits import LabeledRows
from tests.support.blocks import add_labels, build_dense_block, shard_rows


def get_row_indices(rows):
    """Return the only column of `rows`, which holds each row's index in the input."""
    return np.vstack([block.load().matrix for block in rows.blocks]).ravel().astype(int)


@pytest.mark.parametrize("seed", range(5))
def test_split_is_stratified_and_seeded(seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(4, 200, p=[0.7, 0.2, 0.08, 0.02])
    blocks = shard_rows(list(enumerate(labels)), rng, add_labels(build_dense_block))
    rows = LabeledRows.from_blocks(blocks)

    mask = rows.draw_stratified_mask(0.2, seed)
    assert mask.sum() == 40
    actual_counts = np.bincount(rows.class_indices, weights=mask)
    expected_counts = np.bincount(rows.class_indices) / 5
    assert np.abs(actual_counts - expected_counts).max() < 1
    assert np.array_equal(mask, rows.draw_stratified_mask(0.2, seed))
    assert not np.array_equal(mask, rows.draw_stratified_mask(0.2, seed + 1))

    test = rows.select_rows(mask, IN_MEMORY_STORE)
    train = rows.select_rows(~mask, IN_MEMORY_STORE)
    test_indices = get_row_indices(test)
    assert sorted([*test_indices, *get_row_indices(train)]) == list(range(200))
    assert list(test.labels) == [str(label) for label in labels[test_indices]]
