"""A job's output directory, and the steps that stage and commit its files."""

import hashlib
import logging
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PortableOptions

from beam_epca.beam_compat import lightweight
from beam_epca.beam_io.cleanup import delete_at_exit
from beam_epca.beam_io.staging import (
    build_run_summary,
    stage_model,
    stage_rejected,
    stage_scores,
)
from beam_epca.beam_io.storage import get_file_system
from beam_epca.beam_io.temp_storage import FileArrayStore, get_temp_location, is_local_runner
from beam_epca.data.blocks import RowBlock
from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError, Setting, StorageError
from beam_epca.io.commit import Manifest, OutputCommitter, StagedFile
from beam_epca.io.filesystem import get_canonical_path, is_local, join_path
from beam_epca.io.model_files import METADATA_FILE, MODEL_FILES
from beam_epca.io.output_names import (
    MODEL_DIRECTORY,
    OUTPUT_PATTERNS,
    REJECTED_DIRECTORY,
    SCORES_DIRECTORY,
    SHARD_DIRECTORIES,
    STAGING_DIRECTORY,
    SUMMARY_FILE,
)
from beam_epca.model import Model
from beam_epca.runtime import progress
from beam_epca.settings import ScoreSettings
from beam_epca.transforms.model_io import read_model_metadata
from beam_epca.transforms.project import Project

logger = logging.getLogger("beam_epca")


@dataclass(frozen=True)
class JobOutput:
    """The output directory and the temporary files of one run of a batch job.

    Attributes:
        committer: Commits to the output directory, with summary.json as the manifest.
        temp_root: Has a subdirectory of temporary files for each run with this output directory.
        score_settings: The format of the score files.
        start_time: When the run started, in Unix seconds.
    """

    committer: OutputCommitter
    temp_root: str
    score_settings: ScoreSettings
    start_time: float

    @classmethod
    def create(
        cls,
        directory: str,
        pipeline: beam.Pipeline,
        score_settings: ScoreSettings,
        start_time: float,
    ) -> "JobOutput":
        """Check that `directory` is writable, and set the array store of `pipeline`."""
        committer = OutputCommitter(
            get_file_system(directory), directory, SUMMARY_FILE, SHARD_DIRECTORIES
        )
        committer.check_writable(
            file_names=[SUMMARY_FILE, *(f"{MODEL_DIRECTORY}/{name}" for name in MODEL_FILES)],
            subdirectories=[SCORES_DIRECTORY, REJECTED_DIRECTORY],
        )
        temp_root = _choose_temp_root(directory, pipeline)
        FileArrayStore(join_path(temp_root, committer.run_id, "arrays")).attach_to(pipeline)
        return cls(committer, temp_root, score_settings, start_time)

    @property
    def excluded_paths(self) -> list[str]:
        """The output paths that a rerun must not read, if they lie inside an input directory."""
        return [self.committer.get_path(pattern) for pattern in OUTPUT_PATTERNS]

    def read_summary(self) -> dict[str, Any]:
        """Return the content of the committed summary.json."""
        return self.committer.read_manifest()

    def check_no_model(self, replaceable_methods: Sequence[str] = ()) -> None:
        """Raise `InputError` if the directory holds a model, unless of `replaceable_methods`.

        A command that writes no equivalent model must not replace the output of a fit.
        """
        model_path = self.committer.get_path(MODEL_DIRECTORY)
        if not self.committer.file_system.exists(join_path(model_path, METADATA_FILE)):
            return
        with suppress(InputError):
            if read_model_metadata(model_path)["method"] in replaceable_methods:
                return
        raise InputError(
            f"{self.committer.directory} holds a fit, whose scores would be replaced; choose "
            "another ",
            Setting("output"),
        )

    def commit(
        self,
        command: str,
        staged_file_lists: Iterable[list[StagedFile]],
        build_details: Callable[[], dict[str, Any]],
        fitted_model: Model | None = None,
    ) -> None:
        """Commit the staged files with a summary.json, and delete the temporary files.

        Args:
            command: The name of the command.
            staged_file_lists: The files of each staging step.
            build_details: Returns the command's additional summary keys. A retry after a
                completed commit does not call it, since the model's arrays may be deleted by then.
            fitted_model: The model that this run fitted, if any.
        """

        def build_manifest(files_by_name: dict[str, StagedFile]) -> Manifest:
            summary = build_run_summary(command, files_by_name, self.start_time, fitted_model)
            return summary | build_details()

        logger.info("Publishing %s", self.committer.directory)
        self.committer.commit(chain.from_iterable(staged_file_lists), build_manifest)
        # This also deletes the temporary files of killed runs.
        get_file_system(self.temp_root).delete_directory(self.temp_root)

    def abort_run(self, delete_other_runs: bool) -> None:
        """Delete this run's temporary files after a failure, and stop its threads creating more.

        Args:
            delete_other_runs: Also delete the temporary files of other runs, to free disk space.
        """
        roots = (self.temp_root, self.committer.get_path(STAGING_DIRECTORY))
        for root in roots:
            try:
                get_file_system(root).abandon_path(join_path(root, self.committer.run_id))
                if delete_other_runs:
                    get_file_system(root).delete_directory(root)
            except (PermissionError, StorageError) as error:
                # Raising this would hide the error that stopped the run.
                logger.info("The next successful run deletes %s: %s", root, error)
        for root in roots:
            get_file_system(root).delete_empty_directories(root)


def _choose_temp_root(output_directory: str, pipeline: beam.Pipeline) -> str:
    temp_location = get_temp_location(pipeline)
    if temp_location:
        # The name depends only on the output directory, so that a rerun finds a killed run's files.
        digest = hashlib.sha256(get_canonical_path(output_directory).rstrip("/").encode())
        return join_path(temp_location, f"beam-epca-{digest.hexdigest()[:16]}")
    if is_local(output_directory) or not _workers_share_local_disk(pipeline):
        # All workers can access the output directory.
        return join_path(output_directory, STAGING_DIRECTORY)
    # On the object store, each pass over the rows would download them again.
    directory = tempfile.mkdtemp(prefix="beam-epca-")
    delete_at_exit(directory, pipeline, is_local_runner=True)
    return directory


def _workers_share_local_disk(pipeline: beam.Pipeline) -> bool:
    environment_type = pipeline.options.view_as(PortableOptions).environment_type
    return is_local_runner(pipeline) and environment_type in (None, "LOOPBACK")


def add_model_staging(model: beam.PCollection, output: JobOutput) -> beam.PCollection:
    """Add the step that stages `model`, and return its `StagedFile`s."""
    return model | "StageModel" >> lightweight.FlatMap(stage_model, output.committer)


def add_score_staging(
    blocks: beam.PCollection, model: beam.PCollection, output: JobOutput, max_unknown: float = 1
) -> beam.PCollection:
    """Add the steps that score `blocks` and stage the scores, and return their `StagedFile`s."""
    settings = output.score_settings
    _ = blocks | "CountRows" >> lightweight.Map(_add_to_progress_total)
    scores = blocks | Project(model, max_unknown, settings.reconstruction_error, settings.top_n)
    stage = lightweight.Map(stage_scores, output.committer, settings.flat)
    return scores | "StageScores" >> stage


def _add_to_progress_total(block: RowBlock) -> None:
    progress.WRITING.add_total(block.row_count)


def add_unmatched_count(blocks: beam.PCollection, schema: InputSchema) -> Any:
    """Return a side input with the number of skipped events in each block, or an empty list."""
    if not schema.may_skip_events:
        return []
    counts = blocks | "CountUnmatched" >> lightweight.Map(_get_unmatched_count)
    return beam.pvalue.AsList(counts)


def _get_unmatched_count(block: RowBlock) -> int:
    return block.unmatched_count


def add_commit_step(
    command: str,
    blocks: beam.PCollection,
    model: beam.PCollection,
    staged_files: list[beam.PCollection],
    schema: InputSchema,
    output: JobOutput,
    extra_summary: beam.pvalue.AsSingleton | None = None,
) -> beam.PCollection:
    """Add the steps that stage the rejected records of `blocks` and commit the output.

    Args:
        command: The name of the command.
        blocks: The input `RowBlock`s.
        model: The single `Model` that the job fitted or loaded.
        staged_files: The `StagedFile`s of each other staging step.
        schema: The input schema, for the summary.
        output: The output to commit.
        extra_summary: A side input with a dict of additional summary keys.

    Returns:
        One element, None, once the output is committed.
    """
    rejected = blocks | "StageRejected" >> lightweight.FlatMap(stage_rejected, output.committer)
    file_lists = [beam.pvalue.AsList(files) for files in (*staged_files, rejected)]
    unmatched_counts = add_unmatched_count(blocks, schema)
    commit = lightweight.Map(
        _commit_output, command, schema, output, extra_summary, unmatched_counts, *file_lists
    )
    return model | "Publish" >> commit


def _commit_output(
    model: Model,
    command: str,
    schema: InputSchema,
    output: JobOutput,
    extra_summary: dict[str, Any] | None,
    unmatched_counts: list[int],
    *staged_file_lists: list[StagedFile],
) -> None:
    def build_details() -> dict[str, Any]:
        details = model.build_summary()
        details |= {"layout": schema.to_json(), "events_unmatched": sum(unmatched_counts)}
        if model.method_settings.is_selection:
            details["selected"] = model.names
        return details | (extra_summary or {})

    fitted_model = None if command == "project" else model
    output.commit(command, staged_file_lists, build_details, fitted_model)
