"""The transforms that read files into row blocks."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from threading import Semaphore
from typing import ClassVar

import apache_beam as beam
import pyarrow as pa

from beam_epca.beam_compat import lightweight
from beam_epca.beam_io import storage
from beam_epca.beam_io.listing import list_input
from beam_epca.beam_io.temp_storage import FileArrayStore
from beam_epca.data.blocks import RowBlock
from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError
from beam_epca.field_groups import FileFields, MemoryFields, RowFields, extract_settings
from beam_epca.io.parsers.parquet import estimate_metadata_bytes
from beam_epca.io.readers import can_split, read_file_ranges
from beam_epca.io.schema_inference.inference import infer_schema
from beam_epca.io.score_files import iter_rejected_tables
from beam_epca.io.text_files import FileRange, InputFile, partition_files
from beam_epca.keywords import check_constructor_keywords
from beam_epca.runtime import progress, resources
from beam_epca.runtime.budget import PROCESS_BYTES, THREAD_BYTES, check_budget, get_memory_budget
from beam_epca.settings import ReadSettings
from beam_epca.transforms.display_data import build_display_data
from beam_epca.transforms.group_events import GroupEvents
from beam_epca.transforms.labels import AttachLabels
from beam_epca.transforms.line_numbers import NumberLines
from beam_epca.transforms.model_io import read_input_spec
from beam_epca.transforms.options import get_block_bytes
from beam_epca.transforms.parse import create_counted_block
from beam_epca.transforms.pcollections import set_input_bytes
from beam_epca.validation import to_string_list

Path = str | os.PathLike[str]

logger = logging.getLogger("beam_epca")


@dataclass(frozen=True, eq=False, repr=False)
class _ReadArguments(FileFields, RowFields):
    paths: Path | Iterable[Path]
    like: Path | None = None
    exclude: Iterable[Path] = ()
    memory: int | str | None = MemoryFields.memory


@check_constructor_keywords
class ReadRows(_ReadArguments, beam.PTransform):
    """Read files in any supported format, and output `RowBlock`s.

    The input schema is inferred from a sample when the transform is applied. Keywords override the
    inference. `beam_epca.field_groups` documents all of them, in `RowFields` and `FileFields`.

    Args:
        paths: One or more files, directories or globs: local, gs:// or s3://.
        like: The path of a saved model, whose input schema provides the defaults.
        exclude: Files and directories to skip among those that `paths` match.
        memory: The memory budget of one worker, such as "4GB", for large Parquet metadata.
        format: "visits", "svmlight", "table", "events", "parquet", "jsonl" or "mtx".
        has_id: Whether each row begins with a row id.
        has_label: Whether each row begins with a label, after the row id if there is one.
        delimiter: "space", "tab", "comma", "semicolon", or the characters themselves, as in "::".
        id_column: The column with the row id.
        label_column: The column with the label.
        passthrough: Columns to copy to the scores, with their own names and types.
        max_rejected: The job fails if more than this fraction of the lines cannot be parsed.

    Attributes:
        schema: The `InputSchema`, once the transform has been applied.

    Raises:
        InputError: If a keyword is unknown, or a value is invalid. When applied: if no file
            matches, the input schema is ambiguous, or a keyword does not apply to the format.

    >>> with beam.Pipeline(options=local_options()) as p:
    ...     _ = p | ReadRows("visits.txt") | beam.Map(lambda block: print(block.row_count))
    200
    """

    default_format: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        beam.PTransform.__init__(self)
        self.input_paths = to_string_list(self.paths)
        if not self.input_paths:
            raise InputError("no input was specified; pass one or more files, directories or globs")
        settings = extract_settings(self, ReadSettings)
        self.settings = settings.with_defaults(format=self.default_format)
        self.excluded_paths = [*to_string_list(self.exclude), *(settings.label_file or ())]

    def display_data(self) -> dict[str, str]:
        return build_display_data(self.settings, paths=", ".join(self.input_paths), like=self.like)

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        files = list_input(self.input_paths, self.excluded_paths)
        metadata_bytes = _check_metadata_budget(files, self.memory)
        input_spec = None if self.like is None else read_input_spec(str(self.like))
        self.schema = infer_schema(files, storage.open_sample, self.settings, input_spec)
        resources.release_unused_memory()
        logger.info("Reading %s", self.schema.describe())

        block_bytes = get_block_bytes(begin.pipeline)
        store = FileArrayStore.for_pipeline(begin.pipeline)
        list_partitions = lightweight.FlatMap(
            _list_partitions, self.input_paths, self.excluded_paths, self.schema, block_bytes
        )
        read_partition = lightweight.FlatMap(
            _read_partition, self.schema, store, self.memory, metadata_bytes, block_bytes
        )
        blocks = (
            begin
            | beam.Impulse()
            | "ListFiles" >> list_partitions
            | "DistributeFiles" >> beam.GroupByKey()
            | "Parse" >> read_partition
            | "DistributeBlocks" >> lightweight.Reshuffle()
            | NumberLines(self.settings.max_rejected)
        )
        if self.settings.label_file:
            blocks |= AttachLabels(list(self.settings.label_file), self.schema.encoding)
        if self.schema.format == "events":
            blocks |= GroupEvents()
        set_input_bytes(blocks, sum(file.size for file in files))
        return blocks


class ReadVisits(ReadRows):
    """Read lines that each list the ids of one row. See `ReadRows` for arguments and output."""

    default_format = "visits"


class ReadSvmlight(ReadRows):
    """Read svmlight or LIBSVM lines. See `ReadRows` for arguments and output."""

    default_format = "svmlight"


class ReadTable(ReadRows):
    """Read a numeric table, in any container. See `ReadRows` for arguments and output."""

    default_format = "table"


class ReadEvents(ReadRows):
    """Read an event log, or a web access log, into one row per user.

    `user_column`, `item_column` and `weight_column` name the fields of an event. See `ReadRows`
    for the other arguments and the output.
    """

    default_format = "events"


class ReadParquet(ReadRows):
    """Read Parquet with lists, maps or numbers. See `ReadRows` for arguments and output."""

    default_format = "parquet"


@check_constructor_keywords
class RejectedLines(beam.PTransform):
    """Extract the lines that could not be parsed from `RowBlock`s.

    The output is Arrow tables with the columns source, line, text and reason.

    Args:
        label: The label of the transform.
    """

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        return blocks | beam.FlatMap(iter_rejected_tables)


def _list_partitions(
    _: bytes, paths: list[str], excluded_paths: list[str], schema: InputSchema, block_bytes: int
) -> Iterator[tuple[int, list[FileRange]]]:
    files = list_input(paths, excluded_paths)
    progress.READING.add_total(sum(file.size for file in files))
    partitions = partition_files(
        files, lambda path: can_split(path, schema), resources.get_core_count(), block_bytes
    )
    return enumerate(partitions)


def _check_metadata_budget(files: list[InputFile], memory: int | str | None) -> int:
    """Return the bytes of Parquet metadata that a reader of the largest file holds.

    Raises:
        InputError: If one such reader exceeds the budget `memory`.
    """
    largest_file = max(files, key=lambda file: file.size, default=None)
    if largest_file is None or not largest_file.size:
        return 0
    with pa.PythonFile(storage.open_sample(largest_file.path), "r") as file:
        metadata_bytes = estimate_metadata_bytes(file, get_memory_budget(memory) - PROCESS_BYTES)
    check_budget(
        memory,
        metadata_bytes + THREAD_BYTES // 2,
        f"reading the Parquet metadata and dictionaries of {largest_file.path}",
        "rewrite the file: many numeric columns as one list column, many row groups as several "
        "files, and categorical ids as plain strings",
    )
    return metadata_bytes


@cache
def _get_reader_semaphore(reader_count: int) -> Semaphore:
    return Semaphore(reader_count)


def _read_partition(
    group: tuple[int, Iterable[list[FileRange]]],
    schema: InputSchema,
    store: FileArrayStore,
    memory: int | str | None,
    metadata_bytes: int,
    block_bytes: int,
) -> Iterable[tuple[tuple[int, int], RowBlock]]:
    partition_index, (file_ranges,) = group
    blocks = _read_blocks(partition_index, file_ranges, schema, store, block_bytes)
    if metadata_bytes <= THREAD_BYTES // 2:
        return blocks
    # The thread count does not allow for this much metadata, so fewer threads read concurrently.
    reader_count = (get_memory_budget(memory) - PROCESS_BYTES) // (metadata_bytes + THREAD_BYTES)
    with _get_reader_semaphore(max(reader_count, 1)):
        block_list = list(blocks)
        resources.release_unused_memory()
    return block_list


def _read_blocks(
    partition_index: int,
    file_ranges: list[FileRange],
    schema: InputSchema,
    store: FileArrayStore,
    block_bytes: int,
) -> Iterator[tuple[tuple[int, int], RowBlock]]:
    """Yield each block of a partition, keyed by its sort key."""
    parsed_blocks = read_file_ranges(file_ranges, schema, storage.open_input, block_bytes)
    for block_index, (rows, rejected, source_ranges) in enumerate(parsed_blocks):
        block = create_counted_block(rows, rejected, schema, store)
        sort_key = (partition_index, block_index)
        yield sort_key, replace(block, source_ranges=source_ranges, sort_key=sort_key)
