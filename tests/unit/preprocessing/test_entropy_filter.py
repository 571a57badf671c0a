"""Ranking binary columns by entropy, and selecting among them."""

from collections import Counter

import numpy as np
import pytest
from scipy.stats import entropy

from beam_epca.errors import InputError
from tests.support.blocks import build_visit_block, compute_columns, shard_rows
from tests.support.reference import generate_visits


def compute_reference_statistics(rows):
    """Return the entropies by name, in rank order, and the counts by name."""
    counts = Counter(name for row in rows for name in row)
    entropies = {
        name: entropy(sorted([count, len(rows) - count]), base=2) for name, count in counts.items()
    }
    ranked_names = sorted(entropies, key=lambda name: (-entropies[name], name.encode()))
    return {name: entropies[name] for name in ranked_names}, counts


def select_names(rows, seed=0, **settings):
    rng = np.random.default_rng(seed)
    return compute_columns(shard_rows(rows, rng), rng, **settings).selected_names.to_pylist()


@pytest.mark.parametrize("seed", range(5))
def test_counts_and_entropies_do_not_depend_on_sharding(seed):
    rows = [[*row, "always"] for row in generate_visits(seed)]
    entropies, counts = compute_reference_statistics(rows)
    rng = np.random.default_rng(seed)
    table = compute_columns(shard_rows(rows, rng), rng).table().to_pydict()
    assert table["name"] == list(entropies)
    assert table["count"] == [counts[name] for name in entropies]
    assert table["entropy"] == pytest.approx(list(entropies.values()), rel=1e-12)
    assert table["kept"] == [name != "always" for name in entropies]


@pytest.mark.parametrize("seed", range(5))
def test_each_setting_selects_expected_columns(seed):
    rows = generate_visits(seed)
    entropies, counts = compute_reference_statistics(rows)
    names = list(entropies)

    expected = [name for name in names if entropies[name] > 0.2]
    assert select_names(rows, seed, min_entropy=0.2) == expected

    assert select_names(rows, seed, max_columns=45) == names[:45]

    expected = [name for name in names if counts[name] >= 9]
    assert select_names(rows, seed, min_count=9) == expected

    cumulative_entropies = np.cumsum(list(entropies.values()))
    expected_count = 1 + np.count_nonzero(cumulative_entropies < 0.9 * cumulative_entropies[-1])
    assert select_names(rows, seed, entropy_share=0.9) == names[:expected_count]


def test_equal_entropies_are_ordered_by_name_bytes():
    rows = [["é", "10", "9", "a", "Z"], ["frequent"], ["frequent"], ["frequent"]]
    assert select_names(rows, max_columns=5) == ["10", "9", "Z", "a", "frequent"]


def test_min_entropy_is_exclusive():
    with pytest.raises(InputError, match="highest entropy is 1 bits; lower min_entropy"):
        select_names([["a"], ["b"]], min_entropy=1)


@pytest.mark.parametrize("settings", [{"max_columns": 5}, {"entropy_share": 1}])
def test_constant_column_is_never_selected(settings):
    assert select_names([["a", "c"], ["b", "c"]], **settings) == ["a", "b"]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([["a"], ["a"]], {}, "all rows are the same"),
        ([[], []], {}, "no site ids"),
        ([["a"], ["b"]], {"min_count": 2}, "lower min_count"),
    ],
)
def test_empty_selection_is_rejected_with_its_cause(rows, settings, message):
    with pytest.raises(InputError, match=message):
        compute_columns([build_visit_block(rows)], **settings)
