"""Read a MatrixMarket file as blocks of rows, in row order."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from beam_epca.data.arrays import Array
from beam_epca.data.blocks import Rows, SourceRange
from beam_epca.data.schema import InputSchema
from beam_epca.data.strings import get_bytes_and_offsets, match_regex
from beam_epca.errors import InputError, Setting
from beam_epca.io.parsers.entry_sorting import ENTRY_DTYPE, MAX_DIMENSION, sort_into_rows
from beam_epca.io.parsers.numbers import MAX_ABS_VALUE, is_missing_or_out_of_range
from beam_epca.io.text_files import TextChunk, split_lines

BANNER = "%%MatrixMarket"
INDEX_PATTERN = r"\d+"
VALUE_PATTERN = r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
# A comment or a blank line.
NON_DATA_PATTERN = r"^\s*(%|$)"
# For each symmetry, the factor by which an entry is mirrored across the diagonal.
MIRROR_FACTORS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}
MAX_EXCERPT_LENGTH = 60


class MatrixHeader(NamedTuple):
    """The banner and the size line of a file.

    Attributes:
        shape: The row count and the column count in the file.
        entry_count: The number of lines with an entry.
        is_array: Whether the lines have only values, in column-major order.
        is_pattern: Whether the lines have only indices, and each value is 1.
        mirror_factor: A value of `MIRROR_FACTORS`.
    """

    shape: tuple[int, int]
    entry_count: int
    is_array: bool
    is_pattern: bool
    mirror_factor: int

    def get_shape(self, transpose: bool) -> tuple[int, int]:
        """Return the shape of the matrix that is read."""
        return (self.shape[1], self.shape[0]) if transpose else self.shape


def has_banner(line: str) -> bool:
    """Return whether `line` is the first line of a MatrixMarket file."""
    return line.lstrip().startswith(BANNER)


def read_header(path: str, chunks: Iterator[TextChunk]) -> tuple[MatrixHeader, int, bytes]:
    """Consume `chunks` through the size line.

    Returns:
        The header, the number of lines through the size line, and the remainder of that chunk.

    Raises:
        InputError: If the header is invalid, or the matrix is complex or too large.
    """
    banner = b""
    line_count = 0
    for chunk in chunks:
        reader = io.BytesIO(chunk.data)
        for line in reader:
            line_count += 1
            if not banner:
                banner = line.lstrip()
            elif not re.match(NON_DATA_PATTERN.encode(), line):
                return _parse_header(path, banner + line), line_count, reader.read()
    raise InputError(f"{path} has no MatrixMarket banner that a size line follows; copy it again")


def read_matrix_blocks(
    path: str, chunks: Iterator[TextChunk], schema: InputSchema, block_bytes: int
) -> Iterator[tuple[Rows, SourceRange]]:
    """Yield all rows of the file, including the empty ones. A row's id is its number, from 1.

    Raises:
        InputError: Before the first block, if the file is truncated or has an invalid line. Such a
            line cannot be rejected alone, because it is part of a row.
    """
    header, line_count, remainder = read_header(path, chunks)
    row_count, column_count = header.get_shape(schema.transpose)
    if column_count != schema.vector_length:
        raise InputError(
            f"{path} has rows of {column_count:,} values, but {schema.vector_length:,} are "
            "expected; all files need the same columns. Check ",
            Setting("transpose", True),
        )
    texts = chain([remainder], (chunk.data for chunk in chunks))
    entry_chunks = _parse_entries(path, texts, header, line_count, schema.transpose)
    for start, rows in sort_into_rows(entry_chunks, row_count, block_bytes):
        yield rows, SourceRange(path, start, len(rows.line_indices))


def _parse_header(path: str, text: bytes) -> MatrixHeader:
    # Importing this takes 50 ms, which other formats should not pay.
    import scipy.io

    try:
        row_count, column_count, entry_count, layout, field, symmetry = scipy.io.mminfo(
            io.BytesIO(text)
        )
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path} has an invalid MatrixMarket header ({error})") from None
    if field == "complex":
        raise InputError(f"{path} has complex values; save their real parts or their magnitudes")
    if max(row_count, column_count) > MAX_DIMENSION:
        raise InputError(f"{path} has over {MAX_DIMENSION:,} rows or columns, which is the limit")
    mirror_factor = MIRROR_FACTORS[symmetry]
    if mirror_factor and row_count != column_count:
        raise InputError(f"{path} is declared {symmetry}, but is not square; correct its header")
    is_array = layout == "array"
    if is_array and mirror_factor:
        entry_count = row_count * (row_count + mirror_factor) // 2
    shape = row_count, column_count
    return MatrixHeader(shape, entry_count, is_array, field == "pattern", mirror_factor)


def _parse_entries(
    path: str, texts: Iterable[bytes], header: MatrixHeader, line_count: int, transpose: bool
) -> Iterator[Array]:
    """Yield an array of `ENTRY_DTYPE` for each of `texts`, which follow `line_count` lines."""
    entry_count = 0
    for text in filter(None, texts):
        lines = split_lines(text)
        entry_lines = _select_entry_lines(path, lines, header, line_count)
        line_count += len(lines)
        if entry_count + len(entry_lines) > header.entry_count:
            raise InputError(
                f"{path} has more than the {header.entry_count:,} entries that its header "
                "declares; correct the header, or pass each matrix as a separate file"
            )
        if len(entry_lines):
            matrix = _parse_matrix(path, entry_lines, header, entry_count)
            yield _to_entries(matrix.T if transpose else matrix, header)
        entry_count += len(entry_lines)
    if entry_count < header.entry_count:
        raise InputError(
            f"{path} has {entry_count:,} of the {header.entry_count:,} entries that its header "
            "declares, so it is truncated; copy it again"
        )


def _select_entry_lines(
    path: str, lines: pa.Array, header: MatrixHeader, line_count: int
) -> pa.Array:
    """Return `lines` without comments and blanks. SciPy would read "1,5" as 1, so check them."""
    fields = {"row": INDEX_PATTERN, "column": INDEX_PATTERN, "value": VALUE_PATTERN}
    if header.is_array:
        fields = {"value": VALUE_PATTERN}
    elif header.is_pattern:
        del fields["value"]
    entry_pattern = r"^[ \t]*" + r"[ \t]+".join(fields.values()) + r"[ \t]*\n$"
    is_entry = match_regex(lines, entry_pattern)
    if is_entry.all():
        return lines
    is_invalid = ~is_entry & ~match_regex(lines, NON_DATA_PATTERN)
    if is_invalid.any():
        index = int(is_invalid.argmax())
        excerpt = lines[index].as_py().strip()[:MAX_EXCERPT_LENGTH]
        raise InputError(
            f"{path}:{line_count + index + 1} {excerpt!r} does not have the form "
            f"'{' '.join(fields)}' with finite numbers; correct that line"
        )
    return lines.filter(is_entry)


def _parse_matrix(
    path: str, lines: pa.Array, header: MatrixHeader, previous_count: int
) -> sp.coo_array:
    """Return the entries of `lines`, which follow `previous_count` entries of the file."""
    import scipy.io

    field = "pattern" if header.is_pattern else "real"
    chunk_header = f"coordinate {field} general\n{header.shape[0]} {header.shape[1]} {len(lines)}"
    if header.is_array:
        chunk_header = f"array real general\n{len(lines)} 1"
    text = f"{BANNER} matrix {chunk_header}\n".encode() + get_bytes_and_offsets(lines)[0].tobytes()
    try:
        matrix = scipy.io.mmread(io.BytesIO(text), spmatrix=False)
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"{path} has an invalid entry ({str(error).partition(': ')[2]}); its header allows "
            f"rows from 1 to {header.shape[0]:,} and columns from 1 to {header.shape[1]:,}"
        ) from None
    if header.is_array:
        coordinates = _locate_values(previous_count + np.arange(len(lines)), header)
        matrix = sp.coo_array((matrix.ravel(), coordinates), shape=header.shape)
    if is_missing_or_out_of_range(matrix.data).any():
        raise InputError(f"{path} has a value beyond ±{MAX_ABS_VALUE:g}; scale the matrix")
    return matrix


def _locate_values(value_indices: Array, header: MatrixHeader) -> tuple[Array, Array]:
    """Return the row and the column of each value of an array file, by its index in the file."""
    row_count = header.shape[0]
    if not header.mirror_factor:
        return value_indices % row_count, value_indices // row_count
    # The file has the lower triangle, with its diagonal unless the matrix is skew-symmetric.
    column_stops = np.cumsum(np.arange(row_count, 0, -1) + min(header.mirror_factor, 0))
    columns = np.searchsorted(column_stops, value_indices, side="right")
    return row_count - (column_stops[columns] - value_indices), columns


def _to_entries(matrix: sp.coo_array, header: MatrixHeader) -> Array:
    """Return the nonzero entries of `matrix`, and their mirror images if it has a symmetry."""
    entries: Array = np.rec.fromarrays([matrix.row, matrix.col, matrix.data], ENTRY_DTYPE)
    if header.mirror_factor:
        values = header.mirror_factor * matrix.data
        mirrored = np.rec.fromarrays([matrix.col, matrix.row, values], ENTRY_DTYPE)
        entries = np.concatenate([entries, mirrored[matrix.row != matrix.col]])
    return entries.compress(entries["value"] != 0)
