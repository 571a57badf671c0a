"""Finalizing a window: fitting or scoring its rows and committing them, or writing late data."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from threading import Lock
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.utils.shared import Shared

from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.local_executor import fit_model
from beam_epca.beam_io.staging import stage_model
from beam_epca.beam_io.temp_storage import FileArrayStore
from beam_epca.data.arrays import batch_by_size
from beam_epca.data.blocks import RejectedRecords, RowBlock
from beam_epca.data.grouping import concatenate_rows, merge_by_id
from beam_epca.data.schema import InputSchema
from beam_epca.data.store import IN_MEMORY_STORE, ArrayStore
from beam_epca.errors import ConvergenceError, InputError
from beam_epca.io.commit import StagedFile
from beam_epca.io.filesystem import join_path
from beam_epca.io.parsers.passthrough import find_common_type
from beam_epca.model import Model
from beam_epca.runtime.budget import get_thread_count
from beam_epca.runtime.parallel import parallel_map
from beam_epca.runtime.resources import limit_cores
from beam_epca.settings import FitSettings
from beam_epca.transforms.group_events import extract_rejected
from beam_epca.transforms.model_io import load_model
from beam_epca.transforms.streaming.mixed_blocks import reject_minority_blocks
from beam_epca.transforms.streaming.newest_model import SharedNewestModel
from beam_epca.transforms.streaming.output import CommittedBatches, LateBatch, StreamOutput
from beam_epca.transforms.streaming.windows import WindowedBlock
from beam_epca.transforms.streaming.writer_lease import WriterLease

LATE_TAG = "late"
# Blocks of messages are concatenated until they have this many rows, to avoid very small files.
MIN_COALESCED_ROWS = 50_000
# Each window uses all of the memory budget and all threads, so a process works on one at a time.
_WORKER_LOCK = Lock()


@dataclass(frozen=True)
class WindowFinalizer:
    """Fits or scores the blocks of a window, and publishes them.

    Attributes:
        output: The stream's output directory.
        fit_settings: The settings of each window's fit.
        scoring_model: The saved model that scores the rows, or None to fit each window.
        align_to: The directory of the reference model of each fit, if there is one.
    """

    output: StreamOutput
    fit_settings: FitSettings
    scoring_model: SharedNewestModel | None = None
    align_to: str | None = None
    _shared_reference_model: Shared = field(default_factory=Shared)

    def finalize_window(
        self, window_start: int, windowed_blocks: list[WindowedBlock]
    ) -> Iterator[Any]:
        """Commit the window and yield its summary or, if it is committed, yield its late data.

        Late data is Arrow tables, tagged with `LATE_TAG`. A retry after any failure is safe.
        """
        windowed_blocks = sorted(
            windowed_blocks, key=lambda block: (block.source_key, block.batch_index)
        )
        committed_batches = self.output.read_committed_batches(window_start)
        if committed_batches is None:
            yield self._commit_blocks(window_start, windowed_blocks)
        else:
            for windowed_block in windowed_blocks:
                # After a retry or a restart, the window may already contain the block.
                committed_indices = committed_batches.get(windowed_block.source_key, ())
                if windowed_block.batch_index not in committed_indices:
                    yield from self._write_late_block(windowed_block)
        self.output.delete_temp_files(window_start, windowed_blocks)

    @contextmanager
    def reserve_worker(self, window_start: int) -> Iterator[ArrayStore]:
        """Wait until this process works on no other window, and yield a temporary store."""
        staging_directory = self.output.create_committer(window_start).staging_directory
        temp_directory = join_path(staging_directory, uuid.uuid4().hex)
        thread_count = get_thread_count(self.fit_settings.memory)
        lease = WriterLease(self.output)
        with lease.renew_in_background(), _WORKER_LOCK, limit_cores(thread_count):
            try:
                yield FileArrayStore(temp_directory)
            finally:
                self.output.file_system.delete_directory(temp_directory)

    def commit_window(
        self,
        window_start: int,
        blocks: list[RowBlock],
        staged_files: list[StagedFile],
        summary_entries: dict[str, Any],
        store: ArrayStore,
    ) -> dict[str, Any]:
        """Fit or score `blocks`, commit the window, and return its summary.

        Args:
            window_start: The start of the window.
            blocks: The window's rows that are not scored yet.
            staged_files: The window's other files.
            summary_entries: Additional entries of the summary.
            store: The result of `reserve_worker`.
        """
        start_time = time.time()
        if blocks:
            new_files, model_summary = self._score_blocks(window_start, blocks, store)
            staged_files = staged_files + new_files
            unmatched_count = sum(block.unmatched_count for block in blocks)
            summary_entries = (
                model_summary | {"events_unmatched": unmatched_count} | summary_entries
            )
        summary_entries = summary_entries | {"seconds": round(time.time() - start_time, 2)}
        WriterLease(self.output).renew()
        return self.output.commit_window(window_start, staged_files, summary_entries)

    def stage_late_block(self, window_start: int, block: RowBlock) -> list[StagedFile]:
        """Stage the scores of late rows if the stream has a saved model, or else the rows."""
        model = None
        # An event is only a part of its user's row, so it cannot be scored.
        if self.scoring_model and block.schema.format != "events":
            model = self.scoring_model.find_model()
        return self.output.stage_block(window_start, block, model)

    def _write_late_block(self, windowed_block: WindowedBlock) -> Iterator[Any]:
        WriterLease(self.output).renew()
        window_start = windowed_block.window_start
        late_batch = LateBatch(window_start, windowed_block.source_key, windowed_block.batch_index)
        if self.output.has_late_batch(late_batch):
            return
        staged_files = list(windowed_block.staged_files)
        if windowed_block.block is not None:
            staged_files = self.stage_late_block(window_start, windowed_block.block)
        for table in self.output.write_late_batch(late_batch, staged_files):
            yield beam.pvalue.TaggedOutput(LATE_TAG, table)

    def _commit_blocks(
        self, window_start: int, windowed_blocks: list[WindowedBlock]
    ) -> dict[str, Any]:
        staged_files: list[StagedFile] = []
        summary_entries: dict[str, Any] = {}
        # If several models scored the window, its summary describes that of the last block.
        for windowed_block in sorted(windowed_blocks, key=_list_sort_keys):
            staged_files += windowed_block.staged_files
            summary_entries |= windowed_block.model_summary
        committed_batches: CommittedBatches = defaultdict(list)
        for windowed_block in windowed_blocks:
            committed_batches[windowed_block.source_key].append(windowed_block.batch_index)
        summary_entries["inputs"] = committed_batches
        blocks = [element.block for element in windowed_blocks if element.block]
        with self.reserve_worker(window_start) as store:
            return self.commit_window(window_start, blocks, staged_files, summary_entries, store)

    def _score_blocks(
        self, window_start: int, blocks: list[RowBlock], store: ArrayStore
    ) -> tuple[list[StagedFile], dict[str, Any]]:
        """Stage the scores and any fitted model, and return the files and the model's summary.

        If there is no model, the rows are staged instead, and "skipped" states the reason.
        """
        if self.scoring_model is None:
            blocks = reject_minority_blocks(blocks)
        passthrough_types = _find_passthrough_types(blocks)
        blocks = [
            _set_passthrough_types(block, passthrough_types)
            for block in _coalesce_blocks(blocks, store)
        ]
        model = None
        staged_files = []
        try:
            model = self._load_or_fit_model(blocks, store)
        except (InputError, ConvergenceError) as error:
            model_summary = {"skipped": str(error), "components": 0, "eigenvalues": []}
        else:
            model_summary = model.build_summary()
            if self.scoring_model is None:
                staged_files += stage_model(model, self.output.create_committer(window_start))
        files_per_block = parallel_map(
            lambda block: self.output.stage_block(window_start, block, model), blocks
        )
        for block_files in files_per_block:
            staged_files += block_files
        return staged_files, model_summary

    def _load_or_fit_model(self, blocks: list[RowBlock], store: ArrayStore) -> Model:
        if self.scoring_model:
            return self.scoring_model.get_model()
        reference_model = self._reference_model
        context = FitContext(
            self.fit_settings,
            store=store,
            reference_model=reference_model,
            is_aligned=reference_model is not None,
        )
        return fit_model([block for block in blocks if block.row_count], context)

    @cached_property
    def _reference_model(self) -> Model | None:
        """The model at `align_to`, which each process loads once."""
        path = self.align_to
        if not path:
            return None
        return self._shared_reference_model.acquire(lambda: load_model(path))


def _list_sort_keys(windowed_block: WindowedBlock) -> list[tuple[int, ...]]:
    return [staged_file.sort_key for staged_file in windowed_block.staged_files]


def _find_passthrough_types(blocks: list[RowBlock]) -> dict[str, pa.DataType]:
    """Return one type for each passthrough field, whose messages may have several."""
    types_by_name = defaultdict(set)
    for block in blocks:
        for passthrough_field in block.schema.passthrough if block.row_count else ():
            types_by_name[passthrough_field.name].add(passthrough_field.type)
    return {name: find_common_type(data_types) for name, data_types in types_by_name.items()}


def _set_passthrough_types(block: RowBlock, data_types: dict[str, pa.DataType]) -> RowBlock:
    if not block.row_count:
        return block
    fields = tuple(pa.field(name, data_types[name]) for name in block.schema.passthrough_names)
    return replace(block, schema=replace(block.schema, passthrough=fields))


def _coalesce_blocks(blocks: list[RowBlock], store: ArrayStore) -> Iterator[RowBlock]:
    """Yield `blocks`, with those of messages concatenated, and all events grouped by user."""
    blocks_by_schema = defaultdict(list)
    # The events of one user may differ in their other fields, or in the type of the user id.
    event_schemas: dict[str, InputSchema] = {}
    for block in sorted(blocks, key=lambda block: block.sort_key):
        if block.source_ranges and block.schema.format != "events":
            yield block
            continue
        yield from extract_rejected(block, IN_MEMORY_STORE)
        if block.row_count:
            schema = block.schema
            if schema.format == "events":
                schema = event_schemas.setdefault(schema.value_semantics, schema)
            blocks_by_schema[schema].append(block)
    for schema, schema_blocks in blocks_by_schema.items():
        if schema.format == "events":
            yield _merge_blocks(schema_blocks, schema, store)
            continue
        for batch in batch_by_size(
            schema_blocks, lambda block: block.row_count, MIN_COALESCED_ROWS
        ):
            yield _merge_blocks(batch, schema, store)


def _merge_blocks(blocks: list[RowBlock], schema: InputSchema, store: ArrayStore) -> RowBlock:
    """Return one block with the rows of `blocks`. Events become one row per user."""
    if len(blocks) == 1 and schema.format != "events" and not blocks[0].rejected_count:
        return blocks[0]
    rows = concatenate_rows([block.load() for block in blocks])
    if schema.format == "events":
        rows = merge_by_id(rows, schema.sums_events)
    merged_block = RowBlock.from_rows(rows, RejectedRecords.create_empty(), schema, store)
    return replace(merged_block, sort_key=blocks[0].sort_key)
