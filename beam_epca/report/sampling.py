"""Deterministic samples, of bounded size, of a run's scores and rejected lines."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from beam_epca.data.arrays import Array
from beam_epca.io.output_names import REJECTED_DIRECTORY, SCORES_DIRECTORY
from beam_epca.report.runs import Run

SAMPLE_ROW_COUNT = 4_000
MAX_SAMPLED_FILES = 64
# Parquet decodes every element of a row's list of scores. If the files have more scores than this,
# only the first rows of each are read.
MAX_DECODED_SCORES = 2**24
MAX_REJECTED_SAMPLE_SIZE = 8
MAX_REJECTED_LINES_PER_FILE = 200


def sample_scores(
    run: Run,
    component_indices: list[int],
    sample_row_count: int = SAMPLE_ROW_COUNT,
    max_decoded_scores: int = MAX_DECODED_SCORES,
) -> tuple[Array, pa.Array]:
    """Sample rows from the score files of `run`, in proportion to each file's row count.

    Args:
        run: A run that has score files.
        component_indices: The zero-based indices of the scores to return.
        sample_row_count: The approximate size of the sample.
        max_decoded_scores: The approximate limit on the number of scores to decode.

    Returns:
        The scores, shape (sampled rows, len(component_indices)), and the labels of those rows.
    """
    files = _open_evenly_spaced_files(run, SCORES_DIRECTORY)
    total_row_count = sum(file.metadata.num_rows for file in files)
    is_flat = "scores" not in files[0].schema_arrow.names
    if is_flat:
        score_columns = [f"pc_{index + 1}" for index in component_indices]
        scores_per_row = len(component_indices)
    else:
        score_columns = ["scores"]
        scores_per_row = run.summary["dimensions"]
    max_decoded_rows = max(max_decoded_scores // scores_per_row, sample_row_count)

    rng = np.random.default_rng(0)
    scores = []
    labels = []
    for file in files:
        file_row_count = file.metadata.num_rows
        decoded_count = math.ceil(file_row_count * max_decoded_rows / total_row_count)
        batch = _read_first_rows(file, decoded_count, [*score_columns, "label"])
        quota = max(1, round(file_row_count * sample_row_count / total_row_count))
        row_indices = rng.choice(len(batch), min(quota, len(batch)), replace=False)
        batch = batch.take(np.sort(row_indices))
        if is_flat:
            scores.append(np.column_stack([batch[name] for name in score_columns]))
        else:
            all_scores = np.asarray(batch["scores"].flatten()).reshape(-1, scores_per_row)
            scores.append(all_scores[:, component_indices])
        labels.append(batch["label"])
    return np.concatenate(scores), pa.concat_arrays(labels)


def sample_rejected_lines(run: Run) -> list[dict[str, Any]]:
    """Return a few rejected records in input order, with as many distinct reasons as possible."""
    files = _open_evenly_spaced_files(run, REJECTED_DIRECTORY)
    table = pa.Table.from_batches(
        [_read_first_rows(file, MAX_REJECTED_LINES_PER_FILE) for file in files]
    )
    # The first record with each reason has priority over the first records overall.
    first_index_per_reason = np.asarray(pc.index_in(table["reason"].unique(), table["reason"]))
    first_indices = range(min(len(table), MAX_REJECTED_SAMPLE_SIZE))
    candidates = list(dict.fromkeys([*first_index_per_reason, *first_indices]))
    return table.take(sorted(candidates[:MAX_REJECTED_SAMPLE_SIZE])).to_pylist()


def _open_evenly_spaced_files(run: Run, subdirectory: str) -> list[pq.ParquetFile]:
    paths = run.list_files(subdirectory)
    file_count = min(len(paths), MAX_SAMPLED_FILES)
    indices = np.linspace(0, len(paths) - 1, file_count).round().astype(int)
    return [run.open_parquet(paths[index]) for index in indices]


def _read_first_rows(
    file: pq.ParquetFile, max_rows: int, columns: list[str] | None = None
) -> pa.RecordBatch:
    return next(file.iter_batches(max_rows, columns=columns, use_threads=False))
