"""Read Parquet files by row group, in tables of bounded size."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_epca.data.arrays import batch_by_size, iter_slices
from beam_epca.errors import InputError
from beam_epca.io.object_streams import MAX_FETCH_BYTES, ByteRange
from beam_epca.io.parsers.hive import append_partition_columns, parse_partition_values
from beam_epca.io.parsers.nested import is_list_type
from beam_epca.io.text_files import FileRange, is_storage_failure
from beam_epca.runtime import progress

# A file starts with the magic number, and ends with the footer length and the magic number.
MAGIC = b"PAR1"
FOOTER_LENGTH_BYTES = 4
TRAILER_BYTES = FOOTER_LENGTH_BYTES + len(MAGIC)
# The size of the buffered reads of each column chunk.
READ_BUFFER_BYTES = 2**16
# The decoded size of a number, and the maximum stored size of a dictionary index.
NUMBER_BYTES = 8
DICTIONARY_INDEX_BYTES = 4
# The metadata does not give the decoded size of dictionary- or delta-encoded strings, so they are
# decoded in batches that assume this length, and the batches are then measured.
ASSUMED_STRING_BYTES = 1_024
# Arrow's reader holds buffers, a dictionary and a data page for each column that it is reading.
COLUMN_READER_BYTES = 24 * 2**10
MAX_PAGE_BYTES = 2**20
# A row group whose readers would need more than this is read in batches of columns.
MAX_READER_BYTES = 128 * 2**20
# The parsed footer, per stored byte; and the schemas and arrays of the open tables, per column.
FOOTER_EXPANSION = 6
COLUMN_OBJECT_BYTES = 4 * 2**10
# A dictionary-typed column's dictionary is held by the page, the decoder, a hash table and batches.
DICTIONARY_COPIES = 6


class _RowGroupSize(NamedTuple):
    """Estimates for the selected columns of a row group, in bytes."""

    # Excluding what dictionary- and delta-encoded strings expand to.
    decoded_bytes: int
    # The decoded size of the largest string column, at ASSUMED_STRING_BYTES per value.
    string_bytes: int
    reader_bytes: int


def read_tables(
    file: pa.NativeFile,
    file_range: FileRange,
    fields: Sequence[str] | None,
    table_bytes: int,
    max_reader_bytes: int = MAX_READER_BYTES,
    prefetch_ranges: Callable[[list[ByteRange]], None] | None = None,
) -> Iterator[tuple[int, pa.Table]]:
    """Yield the rows of `file_range` in tables, each with the index of its first row in the file.

    Args:
        file: The open Parquet file.
        file_range: Selects the row groups. Ranges that partition the file's bytes also partition
            its row groups.
        fields: The columns to read, or None for all that the file stores. One that it does not
            store may be a Hive partition key in its path, and is then a column of strings.
        table_bytes: The approximate decoded size of each table.
        max_reader_bytes: A row group whose column readers would need more memory than this is
            read in batches of columns.
        prefetch_ranges: Called with the byte ranges of the column chunks that are read next.

    Raises:
        InputError: If the file is truncated or corrupt, or lacks one of `fields`.
    """
    path = file_range.path
    try:
        parquet = pq.ParquetFile(file, buffer_size=READ_BUFFER_BYTES, pre_buffer=False)
        missing_fields = set(fields or ()) - set(parquet.schema_arrow.names)
        partition_values = _get_partition_values(path, missing_fields)
        if fields and missing_fields:
            fields = [name for name in fields if name not in missing_fields] or None
        bytes_per_row = file.size() / max(parquet.metadata.num_rows, 1)
        groups = _select_row_groups(parquet, file_range, file.size())
        if prefetch_ranges:
            groups = _prefetch_row_groups(parquet.metadata, groups, fields, prefetch_ranges)
        for group_index, row_offset in groups:
            tables = _read_row_group(parquet, group_index, fields, table_bytes, max_reader_bytes)
            for table in tables:
                yield row_offset, append_partition_columns(table, partition_values)
                row_offset += len(table)
                progress.READING.advance(len(table) * bytes_per_row)
    except (pa.ArrowInvalid, OSError) as error:
        if is_storage_failure(error):
            raise
        raise InputError(f"{path} is not a complete Parquet file ({error})") from None


def _get_partition_values(path: str, names: set[str]) -> dict[str, str | None]:
    """Return the values of the partition keys `names`, or raise `InputError` if one is absent."""
    values = parse_partition_values(path)
    absent_names = names - set(values)
    if absent_names:
        raise InputError(f"{path} has no column {min(absent_names)!r}, which other files have")
    return {name: values[name] for name in sorted(names)}


def _select_row_groups(
    parquet: pq.ParquetFile, file_range: FileRange, file_bytes: int
) -> Iterator[tuple[int, int]]:
    """Yield the index and the row offset of each non-empty row group of `file_range`."""
    total_row_count = max(parquet.metadata.num_rows, 1)
    stop = file_range.stop or file_bytes
    row_offset = 0
    for group_index in range(parquet.num_row_groups):
        row_count = parquet.metadata.row_group(group_index).num_rows
        # A group's nominal byte offset is proportional to its row offset.
        byte_offset = row_offset * file_bytes // total_row_count
        if row_count and file_range.start <= byte_offset < stop:
            yield group_index, row_offset
        row_offset += row_count


def _prefetch_row_groups(
    metadata: pq.FileMetaData,
    groups: Iterator[tuple[int, int]],
    fields: Sequence[str] | None,
    prefetch_ranges: Callable[[list[ByteRange]], None],
) -> Iterator[tuple[int, int]]:
    """Yield `groups`, each after its column chunks of `fields` have been prefetched."""
    batches = batch_by_size(
        groups, lambda group: metadata.row_group(group[0]).total_byte_size, MAX_FETCH_BYTES
    )
    for batch in batches:
        byte_ranges = []
        for group_index, _ in batch:
            for column in _select_columns(metadata.row_group(group_index), fields):
                start = column.dictionary_page_offset or column.data_page_offset
                byte_ranges.append((start, start + column.total_compressed_size))
        prefetch_ranges(byte_ranges)
        yield from batch


def estimate_metadata_bytes(file: pa.NativeFile, max_bytes: int) -> int:
    """Estimate the memory that a reader of `file` holds for metadata, or 0 if it is not Parquet.

    This includes the dictionaries of dictionary-typed columns, which are loaded entirely.
    A footer that alone would exceed `max_bytes` is not parsed, and the result is a lower bound.
    """
    file.seek(max(file.size() - TRAILER_BYTES, 0))
    trailer = file.read(TRAILER_BYTES)
    footer_length = int.from_bytes(trailer[:FOOTER_LENGTH_BYTES], "little")
    if trailer[FOOTER_LENGTH_BYTES:] != MAGIC or footer_length > file.size():
        return 0
    footer_bytes = FOOTER_EXPANSION * footer_length
    if footer_bytes > max_bytes:
        return footer_bytes
    try:
        parquet = pq.ParquetFile(file)
    except (pa.ArrowInvalid, OSError) as error:
        if is_storage_failure(error):
            raise
        # `read_tables` reports a corrupt file.
        return 0
    metadata_bytes: int = footer_bytes + COLUMN_OBJECT_BYTES * parquet.metadata.num_columns
    if metadata_bytes > max_bytes:
        return metadata_bytes
    return metadata_bytes + DICTIONARY_COPIES * _estimate_dictionary_bytes(parquet)


def _estimate_dictionary_bytes(parquet: pq.ParquetFile) -> int:
    """Return the maximum, over row groups, of the dictionary bytes of dictionary-typed columns."""
    schema = parquet.schema_arrow
    names = [field.name for field in schema if _get_decoded_type(field.type) != field.type]
    if not names:
        return 0
    group_bytes = [0]
    for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
        dictionary_bytes = 0
        for column in _select_columns(group, names):
            # A column chunk consists of its dictionary, and one index per value.
            index_bytes = DICTIONARY_INDEX_BYTES * column.num_values
            dictionary_bytes += max(column.total_uncompressed_size - index_bytes, 0)
        group_bytes.append(dictionary_bytes)
    return max(group_bytes)


def _select_columns(
    group: pq.RowGroupMetaData, fields: Sequence[str] | None
) -> Iterator[pq.ColumnChunkMetaData]:
    """Yield the metadata of the column chunks of `fields`, or of all columns for None."""
    # Match on the first component, since a list's leaf column has a path like "ids.list.element".
    prefixes = {field.partition(".")[0] for field in fields or ()}
    for column in map(group.column, range(group.num_columns)):
        if not prefixes or column.path_in_schema.partition(".")[0] in prefixes:
            yield column


def _read_row_group(
    parquet: pq.ParquetFile,
    group_index: int,
    fields: Sequence[str] | None,
    table_bytes: int,
    max_reader_bytes: int,
) -> Iterator[pa.Table]:
    """Yield the rows of one row group in tables of about `table_bytes` once decoded."""
    group = parquet.metadata.row_group(group_index)
    size = _estimate_row_group_size(group, fields)
    batch_row_count = max(1, table_bytes * group.num_rows // size.decoded_bytes)
    string_row_count = max(1, table_bytes * group.num_rows // max(size.string_bytes, 1))
    schema = parquet.schema_arrow
    selected_names = set(fields or schema.names)
    column_types = {field.type for field in schema if field.name in selected_names}
    is_wide = size.reader_bytes > max_reader_bytes
    # Arrow copies the whole dictionary into each batch of a dictionary-typed column, and the
    # indices are small, so such a column is read in large batches and decoded in slices.
    if is_wide or any(map(_has_plain_strings, column_types)):
        batch_row_count = min(batch_row_count, string_row_count)

    if is_wide:
        # The readers of one batch of columns use a quarter of the limit.
        batch_column_count = len(selected_names) * (max_reader_bytes // 4) // size.reader_bytes
        names = list(dict.fromkeys(fields or schema.names))
        column_slices = iter_slices(len(names), batch_column_count)
        name_batches = [names[column_slice] for column_slice in column_slices]
        batches = _read_in_column_batches(parquet, group_index, name_batches, batch_row_count)
    else:
        batches = parquet.iter_batches(batch_row_count, [group_index], fields, use_threads=False)
        batches = _decode_dictionaries(batches, string_row_count)

    if not size.string_bytes:
        for batch in batches:
            yield pa.Table.from_batches([batch]).replace_schema_metadata()
        return
    # Strings are usually shorter than assumed, so combine batches by their measured size.
    for table_batches in batch_by_size(batches, lambda batch: batch.nbytes, table_bytes // 2):
        yield pa.Table.from_batches(table_batches).replace_schema_metadata()


def _estimate_row_group_size(
    group: pq.RowGroupMetaData, fields: Sequence[str] | None
) -> _RowGroupSize:
    decoded_bytes = 1
    string_count = 0
    reader_bytes = 0
    for column in _select_columns(group, fields):
        decoded_bytes += max(column.total_uncompressed_size, NUMBER_BYTES * column.num_values)
        page_bytes = min(column.total_uncompressed_size, MAX_PAGE_BYTES)
        reader_bytes += COLUMN_READER_BYTES + 2 * page_bytes
        if column.physical_type.endswith("BYTE_ARRAY"):
            string_count = max(string_count, column.num_values)
    return _RowGroupSize(decoded_bytes, string_count * ASSUMED_STRING_BYTES, reader_bytes)


def _read_in_column_batches(
    parquet: pq.ParquetFile, group_index: int, name_batches: list[list[str]], batch_row_count: int
) -> Iterator[pa.RecordBatch]:
    """Yield record batches of all columns, with readers open for one of `name_batches` at a time.

    The decoded values are transposed through a temporary file.
    """

    def read_columns(names: list[str]) -> Iterator[pa.RecordBatch]:
        batches = parquet.iter_batches(batch_row_count, [group_index], names, use_threads=False)
        return _decode_dictionaries(batches, batch_row_count)

    # Schema inference consumes only the first batch, which therefore bypasses the file.
    parts = [next(read_columns(names)) for names in name_batches]
    schemas = [part.schema for part in parts]
    schema = pa.schema(chain.from_iterable(schemas))
    yield _join_columns(parts, schema)
    if batch_row_count >= parquet.metadata.row_group(group_index).num_rows:
        return
    with tempfile.TemporaryFile() as file:
        # For each batch of columns, the offset and length in `file` of each batch of rows.
        extents: list[list[tuple[int, int]]] = []
        for names in name_batches:
            extents.append([])
            for batch in islice(read_columns(names), 1, None):
                offset = file.tell()
                length = file.write(batch.serialize())
                extents[-1].append((offset, length))
        for row_extents in zip(*extents, strict=True):
            parts = []
            for part_schema, (offset, length) in zip(schemas, row_extents, strict=True):
                file.seek(offset)
                parts.append(pa.ipc.read_record_batch(file.read(length), part_schema))
            yield _join_columns(parts, schema)


def _join_columns(parts: list[pa.RecordBatch], schema: pa.Schema) -> pa.RecordBatch:
    columns = [column for part in parts for column in part.columns]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _decode_dictionaries(
    batches: Iterator[pa.RecordBatch], row_count: int
) -> Iterator[pa.RecordBatch]:
    """Decode the dictionary arrays of `batches`, `row_count` rows at a time."""
    schema = None
    for batch in batches:
        if schema is None:
            fields = [field.with_type(_get_decoded_type(field.type)) for field in batch.schema]
            schema = pa.schema(fields)
        if schema == batch.schema:
            yield batch
            continue
        for row_slice in iter_slices(len(batch), row_count):
            # Unlike a slice, `take` also drops the list elements of the other rows.
            yield batch.take(np.arange(row_slice.start, row_slice.stop)).cast(schema)


def _get_decoded_type(data_type: pa.DataType) -> pa.DataType:
    """Return `data_type` without dictionary encoding, at the top level or in a list."""
    if pa.types.is_dictionary(data_type):
        return data_type.value_type
    if is_list_type(data_type) and pa.types.is_dictionary(data_type.value_type):
        return pa.list_(data_type.value_type.value_type)
    return data_type


def _has_plain_strings(data_type: pa.DataType) -> bool:
    """Return whether `data_type` may hold variable-length values that the reader decodes."""
    if is_list_type(data_type):
        return _has_plain_strings(data_type.value_type)
    return not (pa.types.is_primitive(data_type) or pa.types.is_dictionary(data_type))
