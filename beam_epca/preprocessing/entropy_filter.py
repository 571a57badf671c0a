"""The entropy filter, which selects the informative columns."""

from dataclasses import replace

import numpy as np

from beam_epca.data.arrays import get_min_prefix_length
from beam_epca.data.store import IN_MEMORY_STORE, ArrayStore
from beam_epca.errors import InputError, Message, Setting
from beam_epca.settings import FitSettings
from beam_epca.statistics.columns import ColumnStatistics


def filter_columns(
    ranked: ColumnStatistics, settings: FitSettings, store: ArrayStore = IN_MEMORY_STORE
) -> ColumnStatistics:
    """Select the non-constant columns that satisfy the entropy settings and `min_count`.

    Args:
        ranked: The statistics of all columns, by descending entropy.
        settings: Provides `min_entropy`, `entropy_share`, `max_columns` and `min_count`.
        store: The store for the arrays of the result.

    Returns:
        The statistics of all columns, with the selected ones first.

    Raises:
        InputError: If no column is selected.
    """
    entropies = ranked.entropies
    is_selected = entropies > (settings.min_entropy or 0)
    if settings.entropy_share is not None:
        max_column_count = get_min_prefix_length(
            entropies, settings.entropy_share * entropies.sum()
        )
        is_selected[max_column_count:] = False
    if settings.max_columns is not None:
        is_selected[settings.max_columns :] = False
    is_selected &= (ranked.counts >= settings.min_count) & (ranked.variances > 0)

    selected_count = int(is_selected.sum())
    if not selected_count:
        raise InputError("no column is left: ", _explain_empty_selection(ranked, settings))
    if is_selected[:selected_count].all():
        # The order is unchanged, so the names need not be copied.
        return replace(ranked, data=store.put(ranked.data.load()), selected_count=selected_count)
    return ranked.reorder(np.argsort(~is_selected, kind="stable"), selected_count, store)


def _explain_empty_selection(ranked: ColumnStatistics, settings: FitSettings) -> Message:
    """Return the reason why `settings` select no column, and the remedy."""
    if not len(ranked.names):
        return Message(
            "the rows contain no site ids; check ",
            Setting("has_id"),
            ", ",
            Setting("has_label"),
            " and ",
            Setting("skip_fields"),
        )
    if not ranked.variances.any():
        return Message(
            "all rows are the same, so every column is constant; PCA needs rows that differ"
        )
    max_entropy = ranked.entropies[0]
    if max_entropy == 0:
        return Message(
            "no column has both zero and nonzero values; use ", Setting("entropy", "values")
        )
    if max_entropy <= (settings.min_entropy or 0):
        return Message(
            f"the highest entropy is {max_entropy:.4g} bits; lower ", Setting("min_entropy")
        )
    return Message(
        f"no column that passes the entropy filter occurs in {settings.min_count:,} rows; lower ",
        Setting("min_count"),
    )
