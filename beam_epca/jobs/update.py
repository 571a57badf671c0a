"""The pipeline of `update`: store a partition, refit on all retained ones, and score rows."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from itertools import compress
from typing import Any

import apache_beam as beam

from beam_epca.algorithms.context import FitContext
from beam_epca.beam_compat import lightweight
from beam_epca.beam_io.temp_storage import FileArrayStore, is_local_runner
from beam_epca.data.blocks import RowBlock
from beam_epca.data.schema import InputSchema
from beam_epca.data.store import ArrayStore
from beam_epca.errors import Message, Setting
from beam_epca.io.filesystem import FileSystem, join_path
from beam_epca.io.output_names import OUTPUT_PATTERNS, REPORT_FILE, SUMMARY_FILE
from beam_epca.jobs.output import JobOutput, add_commit_step, add_model_staging, add_score_staging
from beam_epca.jobs.partition_storage import store_anonymous_partition, store_user_partition
from beam_epca.jobs.partitions import Partition
from beam_epca.jobs.project import check_model_fits
from beam_epca.jobs.update_checks import (
    check_compatible_schema,
    check_same_merging,
    check_unknown_ids,
    resolve_merge_users,
)
from beam_epca.jobs.update_cleanup import delete_unused_files, retire_obsolete_commits
from beam_epca.jobs.update_plan import UpdatePlan
from beam_epca.jobs.update_state import PartitionCommit
from beam_epca.model import Model
from beam_epca.runtime.parallel import parallel_map
from beam_epca.settings import ReadSettings
from beam_epca.statistics.accumulator import ColumnStatisticsAccumulator
from beam_epca.transforms.beam_executor import count_columns, fit_models
from beam_epca.transforms.fit import get_aligned_settings
from beam_epca.transforms.group_events import MergeUserBlocks
from beam_epca.transforms.model_io import load_model, read_model_metadata, save_model
from beam_epca.transforms.pcollections import get_input_bytes, set_input_bytes
from beam_epca.transforms.read import ReadRows

logger = logging.getLogger("beam_epca")

REBASE_REMEDY = Message("pass ", Setting("rebase"), " to start new coordinates")
# The number of concurrent metadata requests to an object store.
REQUEST_THREADS = 16


def build_update_job(
    pipeline: beam.Pipeline,
    inputs: list[str],
    output: JobOutput,
    read_settings: ReadSettings,
    keywords: Mapping[str, Any],
    writes_scores: bool = True,
) -> None:
    """Add the steps of one `update` run to `pipeline`, and lease the state until they end.

    If this function or the job fails, the caller must call `UpdateState.abort_run`.

    Args:
        inputs: Input paths, directories and globs.
        output: The partition's subdirectory of the output.
        keywords: The fields of `UpdateSettings`, `FitSettings` and `ScoreSettings` that were given.
        writes_scores: Also commit scores: those of all users of the retained partitions if the
            state merges users, and else those of the input rows.

    Raises:
        InputError: If the input or the settings are incompatible with the state.
    """
    plan = UpdatePlan.create(keywords, output.committer.run_id)
    output = replace(output, score_settings=plan.resolved_settings.create_score_settings())
    reference_path = plan.settings.align_to or plan.previous_path
    context = _create_context(plan, reference_path)
    memory = context.settings.memory

    excluded_paths = _list_excluded_paths(plan, output)
    reader = ReadRows(
        inputs, plan.previous_path, excluded_paths, memory=memory, **asdict(read_settings)
    )
    new_blocks = pipeline | reader
    if plan.previous_path:
        check_compatible_schema(reader.schema, plan.previous_path)
    schema = reader.schema.drop_field_lists()
    merges_users = resolve_merge_users(plan, schema)

    new_statistics = count_columns(new_blocks, memory)
    # A partition that replaces the only stored one has nothing to be compared with.
    if plan.stored_names and schema.format != "table":
        new_statistics |= "CheckUnknown" >> lightweight.Map(check_unknown_ids, plan)
    if merges_users:
        new_partition = store_user_partition(new_blocks, new_statistics, plan.run_directory)
        parts, statistics = _merge_users(new_partition, plan, schema, memory)
    else:
        new_partition = store_anonymous_partition(
            new_blocks, new_statistics, context, plan.run_directory
        )
        parts, statistics = _stack_partitions(new_partition, plan, schema, memory)
    # Only a cluster needs the size, to decide whether it distributes the solver.
    if not is_local_runner(pipeline):
        stored_bytes = plan.state.compute_stored_bytes()
        set_input_bytes(parts, (get_input_bytes(new_blocks) or 0) + stored_bytes)

    model = fit_models(parts, statistics, context, reference_path)
    model |= "Commit" >> lightweight.Map(
        _commit_partition,
        beam.pvalue.AsSingleton(new_partition),
        plan,
        FileArrayStore.for_pipeline(pipeline).cached,
    )
    staged_files = [add_model_staging(model, output)]
    if writes_scores:
        staged_files.append(add_score_staging(parts if merges_users else new_blocks, model, output))
    summary = beam.pvalue.AsSingleton(new_partition | lightweight.Map(_build_summary, plan))
    published = add_commit_step("update", new_blocks, model, staged_files, schema, output, summary)
    _ = published | "CleanUp" >> lightweight.Map(_clean_up_state, plan)


def _create_context(plan: UpdatePlan, reference_path: str | None) -> FitContext:
    is_aligned = reference_path is not None and not plan.settings.rebase
    settings = plan.resolved_settings.create_fit_settings(is_aligned)
    if plan.previous_path:
        check_model_fits(plan.previous_path, settings.memory)
    if is_aligned:
        settings = get_aligned_settings(settings, reference_path, REBASE_REMEDY)
    return FitContext(settings, is_aligned=is_aligned, alignment_remedy=REBASE_REMEDY)


def _list_excluded_paths(plan: UpdatePlan, output: JobOutput) -> list[str]:
    """Return the paths that `update` and `report` write, which must never be read as input."""
    committer = output.committer
    output_root = committer.directory.removesuffix(plan.settings.partition)
    paths = [
        plan.state.partitions_directory,
        plan.state.leases_directory,
        join_path(output_root, REPORT_FILE),
    ]
    # The output of a pruned partition remains.
    published_names = _list_published_names(committer.file_system, output_root)
    for name in {*plan.stored_names, *published_names, plan.settings.partition}:
        paths += [join_path(output_root, name, pattern) for pattern in OUTPUT_PATTERNS]
    return paths


def _list_published_names(file_system: FileSystem, output_root: str) -> list[str]:
    """Return the subdirectories that have a summary. Other ones may not even be readable."""
    names = file_system.list_directories(output_root)
    summary_paths = [join_path(output_root, name, SUMMARY_FILE) for name in names]
    return list(compress(names, parallel_map(file_system.exists, summary_paths, REQUEST_THREADS)))


def _merge_users(
    new_partition: beam.PCollection, plan: UpdatePlan, schema: InputSchema, memory: int | str | None
) -> tuple[beam.PCollection, beam.PCollection]:
    """Return `RowBlock`s with one row per user of the retained partitions, and their statistics."""
    block_lists = new_partition | "ListBlocks" >> lightweight.Map(_list_user_blocks, plan, schema)
    blocks = block_lists | MergeUserBlocks()
    return blocks, count_columns(blocks, memory, "CountMergedColumns")


def _list_user_blocks(
    new_partition: Partition, plan: UpdatePlan, schema: InputSchema
) -> list[RowBlock]:
    return [
        block
        for index, partition in enumerate(_read_partitions(new_partition, plan))
        for block in partition.iter_blocks(index, schema)
    ]


def _stack_partitions(
    new_partition: beam.PCollection, plan: UpdatePlan, schema: InputSchema, memory: int | str | None
) -> tuple[beam.PCollection, beam.PCollection]:
    """Return the row blocks and matrices of the retained partitions, and their statistics."""
    partitions = new_partition | "ListPartitions" >> lightweight.FlatMap(_list_partitions, plan)
    # This precedes the reshuffle, so that one thread loads one partition's statistics at a time.
    statistics = partitions | lightweight.Map(_load_statistics, schema)
    parts = (
        partitions
        | "DistributePartitions" >> lightweight.Reshuffle()
        | "ListParts" >> lightweight.FlatMap(_list_parts)
        | "DistributeParts" >> lightweight.Reshuffle()
    )
    return parts, count_columns(statistics, memory, "MergeStatistics")


def _read_partitions(new_partition: Partition, plan: UpdatePlan) -> list[Partition]:
    partitions = plan.read_retained_partitions(new_partition)
    for partition in partitions:
        check_same_merging(new_partition, partition)
    return partitions


def _list_partitions(
    new_partition: Partition, plan: UpdatePlan
) -> Iterator[tuple[int, tuple[int, Partition]]]:
    """Yield each retained partition with its index, which is also its shuffle key."""
    for index, partition in enumerate(_read_partitions(new_partition, plan)):
        yield index, (index, partition)


def _load_statistics(
    element: tuple[int, tuple[int, Partition]], schema: InputSchema
) -> ColumnStatisticsAccumulator:
    _, (_, partition) = element
    return partition.load_statistics(schema)


def _list_parts(element: tuple[int, Partition]) -> Iterator[tuple[tuple[int, int], Any]]:
    """Yield the partition's row blocks or its cross-product matrix, each with a shuffle key."""
    partition_index, partition = element
    for part_index, part in enumerate(partition.iter_parts(partition_index)):
        yield (partition_index, part_index), part


def _build_summary(partition: Partition, plan: UpdatePlan) -> dict[str, Any]:
    return {
        "partition": plan.settings.partition,
        "partition_rows": partition.row_count,
        "partitions": plan.retained_names,
        "partitions_pruned": plan.pruned_names,
        "merge_users": partition.has_user_ids,
        "settings_changed": plan.resolved_settings.changes,
    }


def _commit_partition(
    model: Model, partition: Partition, plan: UpdatePlan, store: ArrayStore
) -> Model:
    """Commit the partition and the model together, and return the model as it was committed."""
    state = plan.state
    name = plan.settings.partition
    model_path = state.get_model_path(name, plan.run_id)
    if state.is_committed(name, plan.run_id):
        # This is a retry of the step.
        return load_model(model_path).move_to(store)
    logger.info("Committing partition %s", name)
    resolved_settings = plan.resolved_settings
    while True:
        save_model(model, model_path)
        state.sync_files(partition)
        commits = state.acquire_lease(plan.run_id)
        if commits[-1:] in ([], plan.commits[-1:]):
            break
        # A concurrent run has committed since this one started.
        latest_path = state.get_model_path(commits[-1].partition_name, commits[-1].run_id)
        check_compatible_schema(model.schema, latest_path)
        latest_partition = state.read_partition(commits[-1])
        check_same_merging(partition, latest_partition)
        if latest_partition.settings and not plan.settings.rebase:
            # Values that this run only inherited must not undo that run's changes.
            resolved_settings = replace(resolved_settings, previous=latest_partition.settings)
        if plan.settings.rebase or plan.settings.align_to:
            break
        if read_model_metadata(latest_path)["coordinates"] == model.coordinates:
            break
        # That run has set new coordinates, as one of two concurrent first runs does.
        aligned_settings = get_aligned_settings(model.settings, latest_path, REBASE_REMEDY)
        model = replace(model, settings=aligned_settings)
        model = model.compare_to(load_model(latest_path), store=store, remedy=REBASE_REMEDY)
    sequence_number = max((commit.sequence_number for commit in commits), default=0) + 1
    state.commit(
        PartitionCommit(sequence_number, plan.run_id, name),
        partition.with_settings(resolved_settings.persistent),
    )
    return model


def _clean_up_state(_published: None, plan: UpdatePlan) -> None:
    settings = plan.settings
    retire_obsolete_commits(plan.state, settings.keep_last if settings.prune else None)
    plan.state.release_leases(plan.run_id)
    delete_unused_files(plan.state)
