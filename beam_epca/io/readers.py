"""Read file ranges of any input format, and parse them into blocks of rows."""

from collections.abc import Callable, Iterator
from typing import IO, TypeAlias

import pyarrow as pa

from beam_epca.data.arrays import batch_by_size
from beam_epca.data.blocks import RejectedRecords, Rows, SourceRange
from beam_epca.data.schema import LINE_CONTAINERS, InputSchema
from beam_epca.errors import InputError
from beam_epca.formats import INPUT_FORMATS
from beam_epca.io import text_files
from beam_epca.io.object_streams import ObjectReader
from beam_epca.io.parsers.access_logs import parse_access_log
from beam_epca.io.parsers.delimiters import UNIT_SEPARATOR, is_multibyte, replace_schema_delimiter
from beam_epca.io.parsers.json_lines import parse_json_lines
from beam_epca.io.parsers.matrix_market import read_matrix_blocks
from beam_epca.io.parsers.parquet import read_tables
from beam_epca.io.parsers.preamble import prepare_records
from beam_epca.io.parsers.records import align_chunks_to_records
from beam_epca.io.parsers.tables import parse_table
from beam_epca.io.text_files import FileRange, TextChunk
from beam_epca.runtime import progress

# Opens a path for binary reading.
OpenFile: TypeAlias = Callable[[str], IO[bytes]]
# The valid rows of a block, its rejected records, and the file ranges that both came from.
ParsedBlock: TypeAlias = tuple[Rows, RejectedRecords, tuple[SourceRange, ...]]
# The parser of each line container other than "text", for which the format selects one.
CONTAINER_PARSERS = {"jsonl": parse_json_lines, "log": parse_access_log}


def can_split(path: str, schema: InputSchema) -> bool:
    """Return whether several workers can each read a byte range of the file."""
    if schema.container == "parquet":
        return True
    has_independent_lines = schema.container in LINE_CONTAINERS and not schema.multiline
    return has_independent_lines and text_files.is_splittable(path, schema.encoding)


def read_file_ranges(
    file_ranges: list[FileRange],
    schema: InputSchema,
    open_file: OpenFile,
    block_bytes: int = text_files.BLOCK_BYTES,
) -> Iterator[ParsedBlock]:
    """Yield the parsed blocks of `file_ranges`, in order, each from about `block_bytes` of input.

    Raises:
        InputError: If a file is corrupt, or its header or columns do not match `schema`.
    """
    if schema.container == "parquet":
        return _read_parquet_blocks(file_ranges, schema, open_file, block_bytes)
    if schema.container == "mtx":
        return _read_matrix_blocks(file_ranges, schema, open_file, block_bytes)
    return _read_text_blocks(file_ranges, schema, open_file, block_bytes)


def parse_lines(
    lines: pa.Array, schema: InputSchema, source_ranges: tuple[SourceRange, ...] = ()
) -> tuple[Rows, RejectedRecords]:
    """Return the valid rows and the rejected records of `lines`.

    Args:
        lines: Strings that each end in a line feed.
        schema: The input schema, whose container and format select the parser.
        source_ranges: The file ranges that `lines` came from, in order. If there are none, no
            header is skipped and no lines are joined.
    """
    records, validator = prepare_records(lines, schema, source_ranges)
    if schema.container in CONTAINER_PARSERS:
        return CONTAINER_PARSERS[schema.container](records, schema, validator)
    if is_multibyte(schema.delimiter):
        schema = replace_schema_delimiter(schema, UNIT_SEPARATOR)
    parse_records = INPUT_FORMATS[schema.format].load_parser()
    return parse_records(records, schema, validator)


def _read_text_blocks(
    file_ranges: list[FileRange], schema: InputSchema, open_file: OpenFile, block_bytes: int
) -> Iterator[ParsedBlock]:
    all_chunks = _iter_text_chunks(file_ranges, schema, open_file, block_bytes)
    for chunks in batch_by_size(all_chunks, lambda chunk: len(chunk.data), block_bytes):
        lines = text_files.split_lines(b"".join(chunk.data for chunk in chunks))
        if len(chunks) == 1:
            # The common case needs no second scan for line feeds.
            line_counts = [len(lines)]
        else:
            line_counts = [chunk.data.count(b"\n") for chunk in chunks]
        source_ranges = tuple(
            SourceRange(chunk.path, chunk.offset, line_count)
            for chunk, line_count in zip(chunks, line_counts, strict=True)
        )
        yield *parse_lines(lines, schema, source_ranges), source_ranges


def _iter_text_chunks(
    file_ranges: list[FileRange], schema: InputSchema, open_file: OpenFile, block_bytes: int
) -> Iterator[TextChunk]:
    for file_range in file_ranges:
        with open_file(file_range.path) as file:
            chunks = text_files.read_text_chunks(file, file_range, schema.encoding, block_bytes)
            if schema.multiline:
                chunks = align_chunks_to_records(chunks, schema.delimiter)
            position = file_range.start
            for chunk in chunks:
                # The position in a compressed file is unrelated to the size of its chunks.
                previous_position = position
                position = file_range.stop or file.tell()
                progress.READING.advance(position - previous_position)
                yield chunk


def _read_matrix_blocks(
    file_ranges: list[FileRange], schema: InputSchema, open_file: OpenFile, block_bytes: int
) -> Iterator[ParsedBlock]:
    for file_range in file_ranges:
        chunks = _iter_text_chunks([file_range], schema, open_file, block_bytes)
        for rows, source_range in read_matrix_blocks(file_range.path, chunks, schema, block_bytes):
            yield rows, RejectedRecords.create_empty(), (source_range,)


def _read_parquet_blocks(
    file_ranges: list[FileRange], schema: InputSchema, open_file: OpenFile, block_bytes: int
) -> Iterator[ParsedBlock]:
    located_tables = _iter_parquet_tables(file_ranges, schema, open_file, block_bytes)
    for batch in batch_by_size(located_tables, lambda pair: pair[1].nbytes, block_bytes // 2):
        source_ranges, tables = zip(*batch, strict=True)
        try:
            table = pa.concat_tables(tables, promote_options="permissive")
        except pa.ArrowException as error:
            raise InputError(
                f"the files from {source_ranges[0].source} to {source_ranges[-1].source} have "
                f"incompatible column types ({error})"
            ) from None
        yield *parse_table(table, schema), source_ranges


def _iter_parquet_tables(
    file_ranges: list[FileRange], schema: InputSchema, open_file: OpenFile, block_bytes: int
) -> Iterator[tuple[SourceRange, pa.Table]]:
    for file_range in file_ranges:
        stream = open_file(file_range.path)
        prefetch_ranges = None
        if isinstance(stream, ObjectReader):
            # All but the footer is prefetched, so only the footer is shared with other ranges.
            stream.share_reads()
            prefetch_ranges = stream.prefetch_ranges
        with pa.PythonFile(stream, "r") as file:
            tables = read_tables(
                file, file_range, schema.used_fields, block_bytes, prefetch_ranges=prefetch_ranges
            )
            for row_offset, table in tables:
                yield SourceRange(file_range.path, row_offset, len(table)), table
