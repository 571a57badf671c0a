"""The Shannon entropy of columns, in bits."""

import numpy as np

from beam_epca.data.arrays import Array
from beam_epca.statistics.histograms import Bins


def compute_presence_entropy(nonzero_counts: Array, value_counts: Array) -> Array:
    """Return each column's entropy over two outcomes: zero and nonzero.

    Args:
        nonzero_counts: The number of nonzero values, shape (column_count,).
        value_counts: The number of values that are not missing, shape (column_count,).
    """
    nonzero_terms = _compute_entropy_terms(nonzero_counts, value_counts)
    return nonzero_terms + _compute_entropy_terms(value_counts - nonzero_counts, value_counts)


def compute_value_entropy(bins: Bins, value_counts: Array) -> Array:
    """Return each column's entropy over its histogram bins.

    Args:
        bins: The canonical bins of all values, including the zeros.
        value_counts: The number of values that are not missing, shape (column_count,).
    """
    # Sort by column and then by count. Columns whose bins differ only in order are then summed in
    # the same order, and have bitwise equal entropies.
    stride = value_counts.max(initial=0) + 1
    keys = bins.column_indices.astype(np.int64) * stride + bins.counts.astype(np.int64)
    column_indices, counts = np.divmod(np.sort(keys), stride)
    terms = _compute_entropy_terms(counts, value_counts[column_indices])
    return np.bincount(column_indices, terms, len(value_counts))


def _compute_entropy_terms(counts: Array, totals: Array) -> Array:
    """Return -p log2(p) for p = counts / totals. `log1p` keeps it accurate for p near 1."""
    negative_logs = np.log1p((totals - counts) / np.maximum(counts, 1))
    return counts / np.maximum(totals, 1) * negative_logs / np.log(2)
