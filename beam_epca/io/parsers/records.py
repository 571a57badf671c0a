"""Record syntax of delimited text: quoted fields, multiline records and field counts.

A record is one line, or several lines if a quoted field contains line breaks.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import Array
from beam_epca.data.schema import InputSchema
from beam_epca.data.strings import (
    contains_any,
    get_bytes_and_offsets,
    match_regex,
    normalize_strings,
    split_at_offsets,
)
from beam_epca.io.text_files import TextChunk, split_lines

# The maximum number of title, comment and blank lines before a header.
MAX_PREAMBLE_LINES = 50
# A quote that is not closed within this many lines is unmatched.
MAX_RECORD_LINES = 1_000
# An opening quote and the field's content, in which `""` is an escaped quote: `"a, ""b"" c`.
OPEN_QUOTED_FIELD_PATTERN = '"(?:[^"]|"")*'
# A complete quoted field, such as `"a, ""b"" c"`.
QUOTED_FIELD_PATTERN = OPEN_QUOTED_FIELD_PATTERN + '"'

# Takes the lines, and the indices of the first and the last line of each candidate multiline
# record. Returns a mask of the candidates to join.
JoinPredicate: TypeAlias = Callable[[pa.Array, Array, Array], Array]


class Records(NamedTuple):
    """The records of a block of lines. Each attribute has shape (record_count,).

    Attributes:
        texts: The text of each record, with its line feeds.
        line_indices: The index of each record's first line.
        has_unmatched_quote: Mask of the records with a quote that is not part of a quoted field.
    """

    texts: pa.Array
    line_indices: Array
    has_unmatched_quote: Array


def join_quoted(lines: pa.Array, delimiters: str, can_join: JoinPredicate | None = None) -> Records:
    """Return the records of `lines`, joining the lines of each multiline quoted field.

    A quote opens a field only at the start of that field. No text is copied: joining lines removes
    offsets from the string array.

    Args:
        lines: Strings that each end in a line feed.
        delimiters: The characters that may separate fields. If empty, no lines are joined.
        can_join: Selects among the syntactically valid candidates; by default all are joined. The
            first and the last line of each other candidate have an unmatched quote.
    """
    has_unmatched_quote = np.zeros(len(lines), bool)
    if not delimiters or not contains_any(lines, '"'):
        return Records(lines, np.arange(len(lines)), has_unmatched_quote)
    text, offsets = get_bytes_and_offsets(lines)
    open_record_pattern, complete_record_pattern = _build_record_patterns(delimiters)

    # Only a line with an odd quote count can open or close a multiline field.
    odd_line_indices = np.flatnonzero(_count_character(lines, '"') % 2)
    can_open = match_regex(lines.take(odd_line_indices), open_record_pattern)
    first_indices, last_indices = _pair_quoted_lines(odd_line_indices, can_open)

    # Splitting at the start and the stop of each candidate makes every second string a candidate.
    boundaries = np.column_stack([offsets[first_indices], offsets[last_indices + 1]]).ravel()
    candidates = split_at_offsets(text.data, boundaries).take(np.arange(1, len(boundaries), 2))
    is_joined = match_regex(candidates, complete_record_pattern)
    is_joined &= last_indices - first_indices < MAX_RECORD_LINES
    if can_join and is_joined.any():
        # This has no effect on a line that is joined, since a record takes its first line's flag.
        has_unmatched_quote[last_indices[is_joined]] = True
        is_joined &= can_join(lines, first_indices, last_indices)
    has_unmatched_quote[odd_line_indices[can_open]] = True
    has_unmatched_quote[first_indices[is_joined]] = False

    line_indices = _find_record_starts(
        len(lines), first_indices[is_joined], last_indices[is_joined]
    )
    texts = split_at_offsets(text.data, np.r_[offsets[line_indices[1:]], offsets[-1]])
    return Records(texts, line_indices, has_unmatched_quote[line_indices])


def _build_record_patterns(delimiters: str) -> tuple[str, str]:
    """Return the patterns of a line that ends inside a quoted field, and of a complete record."""
    escaped = re.escape(delimiters)
    # A possibly empty field that does not start with a quote, such as `5" disk`.
    unquoted_field_pattern = rf' *(?:[^ "\n{escaped}][^\n{escaped}]*)?'
    # Any field with its padding, such as ` "a, b" ` or ` 1.5`.
    field_pattern = f"(?: *{QUOTED_FIELD_PATTERN} *|{unquoted_field_pattern})"
    # All fields but the last, such as `1,"a",`.
    leading_fields_pattern = f"^(?:{field_pattern}[{escaped}])*"
    # Such as `1,"first line`.
    open_record_pattern = f"{leading_fields_pattern} *{OPEN_QUOTED_FIELD_PATTERN}$"
    # Such as `1,"first line\nsecond line",2\n`.
    complete_record_pattern = rf"{leading_fields_pattern}{field_pattern}\n?$"
    return open_record_pattern, complete_record_pattern


def _pair_quoted_lines(odd_line_indices: Array, can_open: Array) -> tuple[Array, Array]:
    """Return the indices of the first and the last line of each candidate multiline record.

    A line with an odd quote count closes the open field if there is one, and otherwise opens a
    field if `can_open`. So in a run of consecutive True values of `can_open`, the 1st, 3rd, 5th ...
    lines open a field, which the next of the `odd_line_indices` closes.
    """
    cumulative_counts = np.cumsum(can_open)
    # Subtracting the count at the latest False value gives the 1-based position in each run.
    run_positions = cumulative_counts - np.maximum.accumulate(cumulative_counts * ~can_open)
    opens_field = run_positions[:-1] % 2 == 1
    return odd_line_indices[:-1][opens_field], odd_line_indices[1:][opens_field]


def _find_record_starts(line_count: int, first_indices: Array, last_indices: Array) -> Array:
    """Return the indices of the lines that are in no interval (first_index, last_index]."""
    # The cumulative sum of this difference array is 1 on continuation lines, and otherwise 0.
    differences = np.zeros(line_count + 1, int)
    differences[first_indices + 1] = 1
    differences[last_indices + 1] = -1
    return np.flatnonzero(differences.cumsum()[:-1] == 0)


def is_multiline_record(
    schema: InputSchema, lines: pa.Array, first_indices: Array, last_indices: Array
) -> Array:
    """Return a mask of the candidates that are one record. With `schema`, a `JoinPredicate`.

    Two stray quotes in different rows have the same syntax as one quoted field with line breaks.
    This function only selects the test that detects stray quotes in the input's format:
    `covers_complete_rows` for a table, and `_spans_several_ids` for visit lines.
    """
    if not schema.multiline:
        return np.zeros(len(first_indices), bool)
    if schema.fields:
        has_stray_quotes = covers_complete_rows(
            lines, first_indices, last_indices, schema.delimiter, len(schema.fields)
        )
    else:
        has_stray_quotes = _spans_several_ids(lines, first_indices, last_indices, schema.delimiter)
    return ~has_stray_quotes


def covers_complete_rows(
    lines: pa.Array, first_indices: Array, last_indices: Array, delimiter: str, field_count: int
) -> Array:
    """Return a mask of the candidate multiline records of a table that are due to stray quotes.

    That is the case if more than half of a candidate's non-empty lines are complete rows. Parsing
    calls this through `is_multiline_record`. Schema inference has no input schema yet, so it calls
    this directly, with an estimated `delimiter` and `field_count`.

    Args:
        lines: Strings that each end in a line feed.
        first_indices: The index of each candidate's first line.
        last_indices: The index of each candidate's last line, inclusive.
        delimiter: The field delimiter.
        field_count: The number of fields in a complete row.
    """

    def count_lines(mask: Array) -> Array:
        return _sum_intervals(mask, first_indices, last_indices + 1)

    # A comma in prose precedes a space. Such a delimiter is counted only if the candidate's first
    # and last line have no other, as in a file that has a space after every delimiter.
    field_counts = count_fields(lines, delimiter)
    unspaced_counts = count_fields(pc.replace_substring(lines, delimiter + " ", " "), delimiter)
    has_unspaced_delimiter = (
        np.maximum(unspaced_counts[first_indices], unspaced_counts[last_indices]) > 1
    )
    complete_row_counts = np.where(
        has_unspaced_delimiter,
        count_lines(unspaced_counts >= field_count),
        count_lines(field_counts >= field_count),
    )
    _, offsets = get_bytes_and_offsets(lines)
    nonempty_line_counts = count_lines(np.diff(offsets) > len("\n"))
    return 2 * complete_row_counts > nonempty_line_counts


def _spans_several_ids(
    lines: pa.Array, first_indices: Array, last_indices: Array, delimiter: str
) -> Array:
    """Return a mask of the candidate multiline records of visits that are due to stray quotes.

    Visit lines have no fixed field count, so the test is whether the quoted text has a delimiter:
    no id may contain both a line break and a delimiter.
    """
    escaped = re.escape(delimiter)
    # No delimiter follows the opening quote, as in `a,b,"new`.
    id_start_pattern = f'"[^"{escaped}]*$'
    # No delimiter precedes the closing quote, as in `york",c`.
    id_end_pattern = f'^[^"{escaped}]*"'
    starts_one_id = match_regex(lines.take(first_indices), id_start_pattern)
    ends_one_id = match_regex(lines.take(last_indices), id_end_pattern)
    delimiter_counts = count_fields(lines, delimiter) - 1
    has_inner_delimiter = _sum_intervals(delimiter_counts, first_indices + 1, last_indices) > 0
    return ~starts_one_id | ~ends_one_id | has_inner_delimiter


def _sum_intervals(values: Array, starts: Array, stops: Array) -> Array:
    """Return the sum of each `values[start:stop]`, as a difference of two prefix sums."""
    prefix_sums = np.r_[0, np.cumsum(values)]
    return prefix_sums[stops] - prefix_sums[starts]


def count_fields(records: pa.Array, delimiter: str) -> Array:
    """Return each record's field count. A delimiter inside a quoted field does not count."""
    if contains_any(records, '"'):
        # A quoted field with the delimiter before it, which is kept: `,"a, b"`.
        delimited_field_pattern = f"(^|{re.escape(delimiter)}){QUOTED_FIELD_PATTERN}"
        records = pc.replace_substring_regex(records, delimited_field_pattern, r"\1")
    return _count_character(records, delimiter) + 1


def _count_character(strings: pa.Array, character: str) -> Array:
    """Return how often each string contains an ASCII `character`, from one scan of the buffer."""
    text, offsets = get_bytes_and_offsets(strings)
    return np.diff(np.searchsorted(np.flatnonzero(text == ord(character)), offsets))


def align_chunks_to_records(chunks: Iterable[TextChunk], delimiter: str) -> Iterator[TextChunk]:
    """Yield the text of one file's `chunks`, split so that no chunk ends inside a quoted field."""
    path = ""
    offset = 0
    pending_data = b""
    for path, _, data in chunks:
        lines = split_lines(pending_data + data)
        records = join_quoted(lines, delimiter)
        # The next chunk can close a quote only if that quote is near the end of this one.
        is_near_end = records.line_indices >= len(lines) - MAX_RECORD_LINES
        open_line_indices = records.line_indices[records.has_unmatched_quote & is_near_end]
        text, line_offsets = get_bytes_and_offsets(lines)
        complete_bytes = len(text)
        if len(open_line_indices):
            complete_bytes = int(line_offsets[open_line_indices[-1]])
        if complete_bytes:
            yield TextChunk(path, offset, text[:complete_bytes].tobytes())
        offset += complete_bytes
        pending_data = text[complete_bytes:].tobytes()
    if pending_data:
        yield TextChunk(path, offset, pending_data)


def split_record(record: str, delimiter: str) -> list[str]:
    """Return the fields of one record. This is for headers and samples; Arrow splits the data.

    A space as the `delimiter` stands for any run of whitespace.
    """
    is_whitespace_delimited = delimiter == " "
    record = record.strip() if is_whitespace_delimited else record.rstrip("\n")
    if '"' in record and len(record) < csv.field_size_limit():
        if is_whitespace_delimited:
            record = record.replace("\t", " ")
        lines = record.splitlines(keepends=True)
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    return record.split() if is_whitespace_delimited else record.split(delimiter)


def parse_header_names(record: str, delimiter: str) -> list[str]:
    """Return the names in a header, which may be a `# ` comment, without trailing empty names."""
    fields = pa.array(split_record(record.removeprefix("# "), delimiter), pa.string())
    names: list[str] = normalize_strings(fields).fill_null("").to_pylist()
    while names and not names[-1]:
        names.pop()
    return names
