"""Writing scores, models and rejected records to a committer's staging directory."""

import time
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from beam_epca.data.blocks import RowBlock
from beam_epca.io.commit import OutputCommitter, StagedFile
from beam_epca.io.model_files import COMPONENTS_FILE, MODEL_FILES, write_model_files
from beam_epca.io.output_names import (
    MODEL_DIRECTORY,
    REJECTED_DIRECTORY,
    ROWS_DIRECTORY,
    SCORES_DIRECTORY,
    SELECTION_DIRECTORY,
)
from beam_epca.io.score_files import ScoreBlock, create_parquet_writer, iter_rejected_tables
from beam_epca.model import Model
from beam_epca.runtime import progress


def stage_table(
    table: pa.Table, committer: OutputCommitter, subdirectory: str, sort_key: tuple[int, ...]
) -> StagedFile:
    """Stage `table` as a shard of `subdirectory`. The commit orders shards by `sort_key`."""
    file_system = committer.file_system
    path = committer.generate_temp_path()
    with file_system.create_file(path) as file, create_parquet_writer(file, table.schema) as writer:
        writer.write_table(table)
    # Overlap the disk writes, for which the commit blocks, with the rest of the job.
    file_system.start_writeback(path)
    return StagedFile(path, subdirectory, sort_key=sort_key, row_count=len(table))


def stage_scores(
    scores: ScoreBlock, committer: OutputCommitter, flat: bool, subdirectory: str | None = None
) -> StagedFile:
    """Stage `scores` as one shard.

    Args:
        flat: Write the columns pc_1 ... pc_k instead of one list column.
        subdirectory: By default `scores`, or `rows` for the output of a feature selection.
    """
    if subdirectory is None:
        subdirectory = ROWS_DIRECTORY if scores.is_selection else SCORES_DIRECTORY
    table = scores.to_flat_table() if flat else scores.table
    staged_file = stage_table(table, committer, subdirectory, scores.sort_key)
    progress.WRITING.advance(len(table))
    return staged_file._replace(
        known_count=scores.sum_column("known"),
        unknown_count=scores.sum_column("unknown"),
        missing_count=scores.missing_count,
    )


def stage_model(model: Model, committer: OutputCommitter) -> list[StagedFile]:
    """Stage the files of `model`, and the selection table if it is a feature selection."""
    paths = {name: committer.generate_temp_path() for name in MODEL_FILES}
    write_model_files(
        committer.file_system, paths, model.build_summary(), model.projection, model.alignment
    )
    committer.file_system.start_writeback(paths[COMPONENTS_FILE])
    staged_files = [StagedFile(path, MODEL_DIRECTORY, name) for name, path in paths.items()]
    if model.method_settings.is_selection:
        staged_files.append(stage_table(model.selection, committer, SELECTION_DIRECTORY, ()))
    return staged_files


def stage_rejected(block: RowBlock, committer: OutputCommitter) -> Iterator[StagedFile]:
    """Stage the rejected records of `block`, and yield their file, if there are any."""
    for table in iter_rejected_tables(block):
        yield stage_table(table, committer, REJECTED_DIRECTORY, block.sort_key)


def build_run_summary(
    command: str,
    files_by_name: dict[str, StagedFile],
    start_time: float,
    fitted_model: Model | None = None,
) -> dict[str, Any]:
    """Return the keys of summary.json that every command writes.

    Args:
        command: The name of the command.
        files_by_name: The output files, by their final relative path.
        start_time: When the run started, in Unix seconds.
        fitted_model: The model that the run fitted, if any. The row and entry counts are then
            those of its training data, instead of those of the scored rows.
    """
    files = files_by_name.values()
    row_files = [file for file in files if file.directory in (SCORES_DIRECTORY, ROWS_DIRECTORY)]
    rejected_files = [file for file in files if file.directory == REJECTED_DIRECTORY]
    if fitted_model is None:
        row_count = sum(file.row_count for file in row_files)
        known_count = sum(file.known_count for file in row_files)
        missing_count = sum(file.missing_count for file in row_files)
    else:
        row_count = fitted_model.columns.row_count
        known_count = int(fitted_model.columns.counts.sum())
        missing_count = int(fitted_model.columns.missing_counts.sum())
    return {
        "command": command,
        "rows": row_count,
        "rows_rejected": sum(file.row_count for file in rejected_files),
        "events_unmatched": 0,
        "visits_known": known_count,
        "visits_unknown": sum(file.unknown_count for file in row_files),
        "cells_missing": missing_count,
        "seconds": round(time.time() - start_time, 2),
        "files": list(files_by_name),
    }
