"""Data and accessors for the tests of feature selection."""

from collections import Counter

import numpy as np
from scipy import stats

from tests.support.blocks import build_dense_block, build_sparse_block
from tests.support.reference import generate_matrix

# Each kind of data, with a block builder that can hold it.
DATA_CASES = [
    ("visits", build_sparse_block),
    ("visits", build_dense_block),
    ("counts", build_sparse_block),
    ("measurements", build_dense_block),
]


def get_selection_column(model, name):
    """Return the column `name` of the selection table, in the order of the data's columns."""
    rows = sorted(model.selection.to_pylist(), key=lambda row: int(row["name"][1:]))
    return [row[name] for row in rows]


def compute_entropy(column):
    value_counts = Counter(column[~np.isnan(column)])
    return stats.entropy(sorted(value_counts.values()), base=2)


def generate_redundant_matrix(data_kind, seed):
    """Return 24 columns that include a copy, a near copy, and a complement."""
    data = generate_matrix(seed, data_kind, 90, 24)
    data[:, 5] = data[:, 2]
    data[:, 6] = 1 - data[:, 0]
    data[3:, 7] = data[3:, 1]
    return data
