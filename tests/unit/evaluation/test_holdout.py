"""The seeded holdout of ids, and the matching of test rows by row id."""

from collections import Counter

import numpy as np
import pytest

from beam_epca import InputError
from beam_epca.algorithms.context import FitContext
from beam_epca.evaluation.holdout import hold_out_ids
from beam_epca.evaluation.matching import match_test_rows
from tests.support.blocks import build_sparse_block, build_visit_block, shard_rows
from tests.support.evaluation import build_keyed_block, list_row_entries, list_row_names

RNG = np.random.default_rng(0)
# Short rows over few ids, so that many rows are identical.
ROWS = [
    [f"s{index}" for index in RNG.choice(14, size, replace=False)]
    for size in RNG.choice([0, 1, 2, 2, 2, 3, 7, 8, 13], 300)
]


def split_rows(rows, max_rows=1000, seed=0, shard_seed=0, block=build_visit_block):
    blocks = shard_rows(rows, np.random.default_rng(shard_seed), block)
    return hold_out_ids(blocks, max_rows, seed, FitContext())


def count_pairs(holdout):
    inputs = list_row_entries(holdout.inputs)
    return Counter(zip(inputs, list_row_entries(holdout.targets), strict=True))


def test_holdout_moves_a_fifth_of_the_ids_of_sampled_rows_out_of_the_training_rows():
    holdout = split_rows(ROWS)
    inputs = list_row_names(holdout.inputs)
    targets = list_row_names(holdout.targets)
    assert len(inputs) == int(0.3 * sum(len(row) >= 2 for row in ROWS))
    expected_rows = Counter(map(frozenset, ROWS))
    for kept, held_out in zip(inputs, targets, strict=True):
        assert not kept & held_out
        assert len(held_out) == {2: 1, 3: 1, 7: 1, 8: 2, 13: 3}[len(kept | held_out)]
        expected_rows[kept | held_out] -= 1
        expected_rows[kept] += 1
    train_rows = [row for block in holdout.train_blocks for row in list_row_names(block.load())]
    assert Counter(train_rows) == expected_rows


def test_holdout_is_limited_by_max_rows():
    holdout = split_rows(ROWS, max_rows=10)
    assert len(holdout.inputs.ids) == holdout.counts["rows_sampled"] == 10
    assert holdout.counts["rows_available"] == len(split_rows(ROWS).inputs.ids)


@pytest.mark.parametrize("has_values", [False, True])
def test_holdout_depends_on_seed_and_not_on_order_or_sharding(has_values):
    rows = ROWS
    block = build_visit_block
    if has_values:
        rows = list(map(tuple, np.random.default_rng(1).integers(3, size=(200, 4))))
        block = build_sparse_block
    expected = count_pairs(split_rows(rows, block=block))
    for shard_seed in range(1, 4):
        assert count_pairs(split_rows(rows, shard_seed=shard_seed, block=block)) == expected
    assert count_pairs(split_rows(rows, seed=1, block=block)) != expected


def test_identical_rows_lose_different_ids_with_equal_probability():
    holdout = split_rows([list("abcde")] * 5000, max_rows=1000)
    counts = holdout.targets.count_nonzero()
    assert counts.tolist() == pytest.approx([200] * 5, abs=50)


def test_holdout_rejects_too_few_rows_with_two_ids():
    with pytest.raises(InputError, match="has only 3 such rows"):
        split_rows([["a", "b"]] * 3 + [["a"]] * 20)


def test_matching_ignores_and_counts_repeated_ids_and_unmatched_rows():
    train = [build_keyed_block(["u1 a b", "u2 a"]), build_keyed_block(["u3 c", "u4 7", "u5 a"])]
    test = [build_keyed_block(["u4 7.0 a", "u9 a", "u2 a"]), build_keyed_block(["u1 b new", "u3"])]
    holdout = match_test_rows(train, test, 10, 0)
    rows = zip(list_row_names(holdout.inputs), list_row_names(holdout.targets), strict=True)
    actual = dict(zip(holdout.inputs.ids.to_pylist(), rows, strict=True))
    assert actual == {"u1": ({"a", "b"}, {"new"}), "u4": ({"7"}, {"a"})}
    assert holdout.counts == {
        "rows": 10,
        "rows_available": 3,
        "rows_sampled": 3,
        "rows_unmatched": 1,
        "ids_repeated": 3,
    }


def test_matching_samples_the_same_row_ids_in_any_order():
    def sample_ids(seed, shard_seed):
        rng = np.random.default_rng(shard_seed)
        train = shard_rows([f"u{index} a" for index in range(50)], rng, build_keyed_block)
        test = shard_rows([f"u{index} b" for index in range(40)], rng, build_keyed_block)
        holdout = match_test_rows(train, test, 10, seed)
        assert holdout.inputs.ids.equals(holdout.targets.ids)
        return set(holdout.inputs.ids.to_pylist())

    assert len(sample_ids(0, 0)) == 10
    assert sample_ids(0, 0) == sample_ids(0, 1) != sample_ids(1, 0)


@pytest.mark.parametrize(
    ("train_lines", "test_lines", "expected_message"),
    [
        (["u a", "u b"], ["u c"], "more than one training row has the row id 'u'"),
        (["u a"], ["u b", "v a", "u c"], "more than one test row has the row id 'u'"),
        (["u a"], ["v b"], r"\(such as 'v'\) .* \(such as 'u'\) have no value in common"),
        (["u a b"], ["u b"], "no test row has an id that its training row lacks"),
        (["u a b"], ["u"], "no test row has an id that its training row lacks"),
        (["u a"], [], "test has no rows"),
    ],
)
def test_matching_rejects_unusable_test_rows(train_lines, test_lines, expected_message):
    with pytest.raises(InputError, match=expected_message):
        match_test_rows([build_keyed_block(train_lines)], [build_keyed_block(test_lines)], 10, 0)


def test_matching_rejects_rows_without_row_id():
    keyed = [build_keyed_block(["u c0"])]
    anonymous = [build_sparse_block([(1, 1)])]
    with pytest.raises(InputError, match=r"some training rows have none; .* has_id=True"):
        match_test_rows(anonymous, keyed, 10, 0)
    with pytest.raises(InputError, match="some test rows have none"):
        match_test_rows(keyed, anonymous, 10, 0)
