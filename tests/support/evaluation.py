"""Blocks with row ids, and dense reference implementations for the tests of `evaluate`."""

from itertools import pairwise

import numpy as np
import pyarrow as pa

from beam_epca.data.blocks import RowBlock
from beam_epca.data.schema import InputSchema
from beam_epca.io.readers import parse_lines
from beam_epca.settings import ReadSettings


def build_keyed_block(lines, has_label=False):
    """Return a block of visit lines that start with a row id."""
    schema = InputSchema.from_settings(ReadSettings(has_id=True, has_label=has_label))
    text = pa.array([f"{line}\n" for line in lines], pa.string())
    return RowBlock.from_rows(*parse_lines(text, schema), schema)


def list_row_entries(rows):
    """Return the set of (name, value) pairs of each sparse row."""
    names = np.array(rows.names.to_pylist())[rows.matrix.indices].tolist()
    entries = list(zip(names, rows.matrix.data.tolist(), strict=True))
    return [frozenset(entries[start:stop]) for start, stop in pairwise(rows.matrix.indptr)]


def list_row_names(rows):
    """Return the set of column names of each sparse row."""
    return [frozenset(name for name, _ in entries) for entries in list_row_entries(rows)]


def generate_split(seed=0, row_count=120, column_count=90):
    """Return the ids of each training row, and other ids of the same row as its test set."""
    rng = np.random.default_rng(seed)
    preferences = rng.dirichlet(np.full(column_count, 0.5), 4)
    train_rows = []
    test_rows = []
    for index in range(row_count):
        # Some rows have more than 20 test ids.
        size = 35 if index % 20 == 0 else rng.integers(11, 17)
        columns = rng.choice(column_count, size, replace=False, p=preferences[index % 4])
        names = [f"s{column}" for column in columns]
        train_rows.append(names[:10])
        test_rows.append(names[10:])
    return train_rows, test_rows


def compute_ranking_metrics(train_rows, test_rows, weighting=None, component_count=None):
    """Return recall@20 and NDCG@20 of dense PCA, or of popularity if `weighting` is None."""
    names = sorted({name for row in train_rows for name in row})
    data = np.array([[name in row for name in names] for row in train_rows], float)
    if weighting is None:
        values = np.tile(data.sum(axis=0), (len(data), 1))
    else:
        column_weights = np.ones(len(names))
        row_weights = np.ones(len(data))
        if weighting == "degree":
            column_weights = (data.mean(axis=0) + data.mean()) ** -0.5
            row_weights = (data.sum(axis=1) + data.sum(axis=1).mean()) ** -0.5
        weighted = data * column_weights * row_weights[:, None]
        centered = weighted - weighted.mean(axis=0)
        axes = np.linalg.svd(centered, full_matrices=False)[2][:component_count]
        values = (centered @ axes.T @ axes + weighted.mean(axis=0)) / column_weights
    metrics = []
    for row_values, train_row, test_row in zip(values, train_rows, test_rows, strict=True):
        ranked = [names[index] for index in np.argsort(-row_values.round(9), kind="stable")]
        top_names = [name for name in ranked if name not in train_row][:20]
        ranks = [rank for rank, name in enumerate(top_names, 1) if name in test_row]
        gain = sum(1 / np.log2(rank + 1) for rank in ranks)
        ideal_gain = sum(1 / np.log2(rank + 1) for rank in range(1, min(20, len(test_row)) + 1))
        metrics.append((len(ranks) / len(test_row), gain / ideal_gain))
    return np.mean(metrics, axis=0).tolist()
