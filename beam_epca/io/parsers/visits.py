"""Parse visit lines: optional prefix fields, such as a row id and a label, then a list of ids."""

import re
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import Array, Sparse, cast_matrix, count_per_row
from beam_epca.data.blocks import RejectedRecords, Rows
from beam_epca.data.schema import InputSchema, get_delimiter_name
from beam_epca.data.strings import (
    QUOTED_DELIMITER,
    WHITESPACE,
    contains_any,
    get_bytes_and_offsets,
    is_in,
    match_regex,
    normalize_strings,
    set_null_where,
    split_at_offsets,
)
from beam_epca.errors import Message, Setting
from beam_epca.io.parsers.delimiters import escape_quoted_delimiters
from beam_epca.io.parsers.id_lists import (
    build_visit_matrix,
    find_rows_with_errors,
    normalize_ids,
    renumber_indices,
)
from beam_epca.io.parsers.numbers import NUMBER_PATTERN
from beam_epca.io.parsers.validator import RowValidator, ValidationErrors, find_invalid_text
from beam_epca.settings import DELIMITERS

# In order of precedence: if a line has two of these, the later one is part of an id.
GUESSED_DELIMITERS = "\t;,"
# The SPMF format ends each itemset with -1 and each sequence with -2.
SPMF_MARKERS = ("-1", "-2")
# An SPMF metadata or comment line, such as `@ITEM=1=apple`.
SPMF_COMMENT_PATTERN = "^[@#%]"
# The start of a JSON object or of a list of strings, such as `{"id` or `['a`.
JSON_START_PATTERN = r"""^(\{"|\[["'])"""
# Several integers separated by spaces, such as `17 42 -1`.
INTEGER_LIST_PATTERN = "^-?[0-9]+( +-?[0-9]+)+$"
# An svmlight pair, such as `17:0.5`.
ID_VALUE_PAIR_PATTERN = rf"^\d+:{NUMBER_PATTERN}$"
# How many of the allowed labels a rejection reason lists.
MAX_LISTED_LABELS = 5


def parse_visits(
    lines: pa.Array, schema: InputSchema, validator: RowValidator
) -> tuple[Rows, RejectedRecords]:
    """Return the valid rows and the rejected records of `lines`, which each end in a line feed."""
    if schema.spmf:
        validator.skip_rows(match_regex(lines, SPMF_COMMENT_PATTERN))
    # Spreadsheets pad short rows with trailing delimiters, which may differ from that of the ids.
    padding = schema.delimiter
    if schema.guessed_delimiter:
        padding += GUESSED_DELIMITERS

    prefix_fields, id_lists = _split_prefix_fields(lines, schema, padding, validator)
    row_ids = prefix_fields[0] if schema.has_id else None
    labels = None
    if schema.has_label:
        labels = prefix_fields[1 if schema.has_id else 0]
        if schema.labels is not None:
            validator.reject_invalid_rows(_find_unknown_labels(labels, schema.labels))

    if contains_any(id_lists, padding.replace(schema.delimiter, "")):
        id_lists = pc.utf8_rtrim(id_lists, WHITESPACE + padding)
    names, matrix = build_visit_matrix(
        *_split_ids(id_lists, schema.delimiter), schema.counts, partial(_normalize_ids, schema)
    )
    validator.reject_invalid_rows(find_rows_with_errors(matrix, _find_invalid_ids(names, schema)))
    if schema.guessed_delimiter:
        validator.reject_invalid_rows(_find_svmlight_rows(names, matrix))

    is_blank = np.diff(matrix.indptr) == 0
    for field in prefix_fields:
        is_blank &= np.asarray(field.is_null())
    validator.skip_rows(is_blank)
    names = renumber_indices(names, matrix, schema, validator)
    return validator.split_valid_rows(names, matrix, row_ids, labels)


def split_first_field(
    lines: pa.Array, delimiter: str, padding: str = ""
) -> tuple[pa.Array, pa.Array]:
    """Split each line at its first `delimiter` that is outside quotes.

    Args:
        lines: The strings to split.
        delimiter: One character. A space stands for any run of whitespace.
        padding: Characters to remove from the end of the first field, besides whitespace.

    Returns:
        The normalized first fields, null where empty; and the remainders of the lines, null where
        a line has no `delimiter`.
    """
    if delimiter == " ":
        lines = pc.utf8_trim(lines, WHITESPACE)
    escaped_lines = escape_quoted_delimiters(lines, delimiter)
    if delimiter == " ":
        parts = pc.ascii_split_whitespace(escaped_lines, max_splits=1)
    else:
        parts = pc.split_pattern(escaped_lines, delimiter, max_splits=1)

    # `parts` is a list array with one or two strings per line.
    indptr = np.asarray(parts.offsets)
    remainders = parts.values.take(pa.array(indptr[:-1] + 1, mask=np.diff(indptr) < 2))
    if escaped_lines is not lines:
        remainders = pc.replace_substring(remainders, QUOTED_DELIMITER, delimiter)
    first_fields = pc.utf8_rtrim(parts.values.take(indptr[:-1]), WHITESPACE + padding)
    return normalize_strings(first_fields, delimiter), remainders


def _split_prefix_fields(
    lines: pa.Array, schema: InputSchema, padding: str, validator: RowValidator
) -> tuple[list[pa.Array], pa.Array]:
    """Return an array for each prefix field, and the remainders of the lines."""
    prefix_fields = []
    remainders = lines
    for prefix_delimiter in schema.prefix_delimiters:
        field, remainders = split_first_field(remainders, prefix_delimiter, padding)
        if prefix_delimiter != schema.delimiter and contains_any(field, schema.delimiter):
            # A line that lacks `prefix_delimiter` has all its ids in the prefix field.
            contains_ids = match_regex(field, re.escape(schema.delimiter))
            reason = f"has no {get_delimiter_name(prefix_delimiter)} after its id or label"
            validator.reject_rows(contains_ids & np.asarray(remainders.is_null()), reason)
        prefix_fields.append(field)
        remainders = remainders.fill_null("")
    return prefix_fields, remainders


def _split_ids(lines: pa.Array, delimiter: str) -> tuple[pa.Array, Array]:
    """Return the raw ids of all lines, and the offsets of the lines among those ids.

    Each id keeps the byte that terminates it, so the ids reuse the buffer of `lines` without a
    copy. `normalize_ids` removes that byte later, once per distinct id.
    """
    lines = escape_quoted_delimiters(lines, delimiter)
    text, line_offsets = get_bytes_and_offsets(lines)
    is_last_byte = text <= ord(" ") if delimiter == " " else text == ord(delimiter)
    # The last byte of each line also ends an id.
    is_last_byte[line_offsets[line_offsets > 0] - 1] = True
    id_stops = np.flatnonzero(is_last_byte) + 1
    ids = split_at_offsets(text.data, id_stops)
    return ids, np.searchsorted(id_stops, line_offsets, side="right")


def _normalize_ids(schema: InputSchema, ids: pa.Array) -> pa.Array:
    """Return the column name of each raw id, or null for an empty id or an SPMF marker."""
    names = normalize_ids(ids, schema.delimiter)
    if schema.spmf:
        return set_null_where(is_in(names, [*SPMF_MARKERS]), names)
    return names


def _find_invalid_ids(names: pa.Array, schema: InputSchema) -> ValidationErrors:
    """Yield masks of the column names that indicate another encoding, format or delimiter."""
    yield from find_invalid_text(names)
    if contains_any(names, ['{"', '["', "['"]):
        is_json = match_regex(names, JSON_START_PATTERN)
        yield is_json, "has JSON or a list in brackets instead of an id"
    if not schema.guessed_delimiter:
        return

    delimiter_setting = Setting("delimiter", schema.delimiter)
    if schema.delimiter in DELIMITERS.values():
        delimiter_setting = Setting("delimiter", get_delimiter_name(schema.delimiter))
    higher_precedence_delimiters, _, _ = GUESSED_DELIMITERS.partition(schema.delimiter)
    for delimiter in higher_precedence_delimiters:
        if contains_any(names, delimiter):
            cause = f"has a {get_delimiter_name(delimiter)} in an id"
            reason = Message(cause, "; if that is meant, pass ", delimiter_setting)
            yield match_regex(names, delimiter), reason
    if contains_any(names, " "):
        cause = "has numbers separated by spaces"
        reason = Message(cause, "; if they are one id, pass ", delimiter_setting)
        yield match_regex(names, INTEGER_LIST_PATTERN), reason


def _find_svmlight_rows(names: pa.Array, matrix: Sparse) -> ValidationErrors:
    """Yield a mask of the rows in which at least half of the ids are id:value pairs.

    This covers input that schema inference did not sample, such as messages or a later file.
    """
    if not contains_any(names, ":"):
        return
    is_pair = match_regex(names, ID_VALUE_PAIR_PATTERN)
    if is_pair.any():
        pair_counts = count_per_row(cast_matrix(matrix, bool), is_pair)
        reason = Message(
            "has id:value pairs, which are read only as ", Setting("format", "svmlight")
        )
        yield (pair_counts > 0) & (2 * pair_counts >= count_per_row(matrix)), reason


def _find_unknown_labels(labels: pa.Array, allowed_labels: tuple[str, ...]) -> ValidationErrors:
    """Yield a mask of the labels that are neither null nor among `allowed_labels`."""
    label_list = ", ".join(allowed_labels[:MAX_LISTED_LABELS])
    if len(allowed_labels) > MAX_LISTED_LABELS:
        label_list += ", ..."
    reason = Message(
        f"has none of the labels {label_list}; pass ", Setting("has_label", True), " to allow any"
    )
    yield ~is_in(labels, [*allowed_labels, None]), reason
