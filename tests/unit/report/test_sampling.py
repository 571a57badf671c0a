"""Sampling the score files of a run."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_epca.report.runs import Directory, Run
from beam_epca.report.sampling import sample_scores

DIMENSIONS = 5


def write_run(row_counts, is_flat):
    """Write one file per row count. Score j of row i is i + j / 8; the label is the file index."""
    Path("out/scores").mkdir(parents=True)
    relative_paths = []
    for file_index, row_count in enumerate(row_counts):
        scores = np.arange(row_count)[:, None] + np.arange(DIMENSIONS) / 8
        if is_flat:
            columns = {f"pc_{index + 1}": scores[:, index] for index in range(DIMENSIONS)}
        else:
            columns = {"scores": scores.tolist()}
        columns["label"] = [str(file_index)] * row_count
        relative_paths.append(f"scores/{file_index}.parquet")
        pq.write_table(pa.table(columns), Path("out", relative_paths[-1]))
    return Run(Directory.from_uri("out"), {"files": relative_paths, "dimensions": DIMENSIONS})


@pytest.mark.parametrize(("is_flat", "decoded_scores_per_row"), [(False, DIMENSIONS), (True, 2)])
def test_sample_scores_is_proportional_to_file_sizes(is_flat, decoded_scores_per_row):
    run = write_run([1000, 6000, 3000], is_flat)
    scores, labels = sample_scores(
        run, [3, 1], sample_row_count=100, max_decoded_scores=200 * decoded_scores_per_row
    )
    assert labels.to_pylist() == ["0"] * 10 + ["1"] * 60 + ["2"] * 30
    assert np.all(scores % 1 == [3 / 8, 1 / 8])
    # Of the 200 decoded rows, 120 are the first rows of the largest file.
    assert scores.max() < 120
