"""Loading the scores that a job wrote, as NumPy arrays."""

import json
import os
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from beam_epca.data.arrays import Array
from beam_epca.errors import InputError
from beam_epca.io.arrow_filesystem import resolve_uri
from beam_epca.io.filesystem import FileSystem, join_path
from beam_epca.io.output_names import SCORES_DIRECTORY, SUCCESS_FILE, SUMMARY_FILE
from beam_epca.io.score_files import COMPONENT_NAME
from beam_epca.runtime.parallel import parallel_map


class Scores(NamedTuple):
    """The scores of n rows.

    Attributes:
        matrix: The scores, float32 of shape (n, k).
        ids: Each row's id, a string or None; shape (n,).
        labels: Each row's label, a string or None; shape (n,).
    """

    matrix: Array
    ids: Array
    labels: Array


def load_scores(path: str | os.PathLike[str]) -> Scores:
    """Return the scores of a completed job, in input order.

    Args:
        path: The job's output directory or its `scores` subdirectory; local, s3:// or gs://.

    Raises:
        InputError: If `path` holds no complete output, or the output has no scores.

    >>> matrix, ids, labels = load_scores("out")
    >>> matrix.shape, sorted(set(labels))
    ((200, 8), ['-1', '1'])
    """
    file_system, directory = resolve_uri(path)
    manifest_path = _find_manifest(file_system, directory)
    if manifest_path is None:
        raise InputError(
            f"{path} holds no complete output; pass a directory that has a {SUMMARY_FILE} or a "
            f"{SUCCESS_FILE} file, after its job has ended"
        )
    score_paths = _list_score_files(file_system, manifest_path)
    if not score_paths:
        raise InputError(f"{path} has no scores; it is the output of a job that writes none")

    with file_system.open_file(score_paths[0]) as file:
        column_names = pq.read_schema(file).names
    flat_columns = list(filter(COMPONENT_NAME.fullmatch, column_names))
    if not flat_columns and "scores" not in column_names:
        raise InputError(f"{path} holds a selection's rows, not scores; read them as Parquet")

    shards = parallel_map(partial(_read_score_file, file_system, flat_columns), score_paths)
    if len({shard.matrix.shape[1] for shard in shards}) > 1:
        raise InputError(f"{path} holds scores of several models, which differ in dimension")
    return Scores(
        matrix=np.concatenate([shard.matrix for shard in shards]),
        ids=np.concatenate([shard.ids for shard in shards]),
        labels=np.concatenate([shard.labels for shard in shards]),
    )


def _find_manifest(file_system: FileSystem, directory: str) -> str | None:
    candidates = [
        join_path(directory, SUMMARY_FILE),
        join_path(directory, SUCCESS_FILE),
        join_path(directory, SCORES_DIRECTORY, SUCCESS_FILE),
    ]
    parent_directory, name = os.path.split(directory)
    if name == SCORES_DIRECTORY:
        candidates.append(join_path(parent_directory, SUMMARY_FILE))
    return next(filter(file_system.exists, candidates), None)


def _list_score_files(file_system: FileSystem, manifest_path: str) -> list[str]:
    # The _SUCCESS files of other programs are empty.
    manifest = json.loads(file_system.read_bytes(manifest_path) or "{}")
    names = manifest.get("files", [])
    directory, manifest_name = os.path.split(manifest_path)
    if manifest_name == SUMMARY_FILE:
        names = [name for name in names if name.startswith(f"{SCORES_DIRECTORY}/")]
    return [join_path(directory, name) for name in names]


def _read_score_file(file_system: FileSystem, flat_columns: list[str], path: str) -> Scores:
    """Read one shard, whose scores are in `flat_columns` or else in the list column `scores`."""
    score_columns = flat_columns or ["scores"]
    with file_system.open_file(path) as file:
        table = pq.ParquetFile(file).read([*score_columns, "row_id", "label"], use_threads=False)
    if flat_columns:
        matrix = np.column_stack([table[name] for name in flat_columns])
    else:
        matrix = np.asarray(pc.list_flatten(table["scores"])).reshape(len(table), -1)
    return Scores(matrix, table["row_id"].to_numpy(), table["label"].to_numpy())
