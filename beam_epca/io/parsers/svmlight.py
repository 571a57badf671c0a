"""Parse svmlight and LIBSVM lines: a label, then id:value pairs, then an optional # comment."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import Array
from beam_epca.data.blocks import RejectedRecords, Rows
from beam_epca.data.schema import InputSchema
from beam_epca.data.strings import (
    contains_any,
    find_bytes,
    get_bytes_and_offsets,
    match_regex,
    normalize_strings,
    set_null_where,
    split_at_offsets,
)
from beam_epca.errors import Message, Setting
from beam_epca.io.parsers.id_lists import (
    build_sparse_matrix,
    find_rows_with_errors,
    renumber_indices,
)
from beam_epca.io.parsers.numbers import NUMBER_PATTERN, is_missing_or_out_of_range, to_numbers
from beam_epca.io.parsers.validator import RowValidator, find_invalid_text

# The bytes that end a token: control characters, the space and the colon.
TOKEN_TERMINATORS = bytes(range(ord(" ") + 1)) + b":"
# The no-break space and the byte order mark, which are read as spaces.
UNICODE_SPACES = "\xa0\ufeff"
# One of those, such as the byte order mark that starts each of several concatenated files.
UNICODE_SPACE_PATTERN = f"[{UNICODE_SPACES}]"
# A comment up to the line feed, such as `# document 17`.
COMMENT_PATTERN = "#.*"
# One number, or several for multilabel data, such as `+1` or `1,0`.
LABEL_PATTERN = rf"^{NUMBER_PATTERN}(,{NUMBER_PATTERN})*$"
# An integer, captured without its plus sign and leading zeros: `7` in `+007`.
PADDED_INTEGER_PATTERN = r"^\+?0*(\d+)$"
# The id in `qid:3`, which names a query of ranking data and not a column.
QUERY_ID_PATTERN = "^qid$"


class _Tokens(NamedTuple):
    """The tokens of all lines of a block, classified by their neighboring colons.

    Attributes:
        texts: All tokens, without their terminators. Adjacent terminators give an empty token.
        indptr: The offsets of the lines in `texts`, shape (line_count + 1,).
        id_indices: The tokens that precede a colon. The token after each one is its value.
        id_indptr: The offsets of the lines in `id_indices`.
        plain_indices: The non-empty tokens that are not part of a pair: row ids and labels.
        plain_indptr: The offsets of the lines in `plain_indices`.
        malformed_indices: The empty ids and values, and the tokens between two colons.
    """

    texts: pa.Array
    indptr: Array
    id_indices: Array
    id_indptr: Array
    plain_indices: Array
    plain_indptr: Array
    malformed_indices: Array

    def find_line_indices(self, token_indices: Array) -> Array:
        """Return the index of the line of each of these tokens."""
        return np.searchsorted(self.indptr, token_indices, side="right") - 1

    def get_line_mask(self, token_indices: Array) -> Array:
        """Return a mask of the lines that contain any of these tokens."""
        line_count = len(self.indptr) - 1
        return np.bincount(self.find_line_indices(token_indices), minlength=line_count) > 0

    def get_prefix_field(self, field_index: int) -> pa.Array:
        """Return each line's plain token at `field_index`, or null if it has too few."""
        indices = self.plain_indptr[:-1] + field_index
        nullable_indices = pa.array(indices, mask=indices >= self.plain_indptr[1:])
        return normalize_strings(self.texts.take(self.plain_indices).take(nullable_indices))


def parse_svmlight(
    lines: pa.Array, schema: InputSchema, validator: RowValidator
) -> tuple[Rows, RejectedRecords]:
    """Return the valid rows and the rejected records of `lines`, which each end in a line feed."""
    if contains_any(lines, "#"):
        lines = pc.replace_substring_regex(lines, COMMENT_PATTERN, "")
    if contains_any(lines, UNICODE_SPACES):
        lines = pc.replace_substring_regex(lines, UNICODE_SPACE_PATTERN, " ")
    if contains_any(lines, "\0"):
        validator.reject_rows(match_regex(lines, "\0"), "is not text")

    tokens = _tokenize_lines(lines)
    is_malformed = _find_malformed_lines(tokens, schema.has_id + schema.has_label)
    validator.reject_rows(is_malformed, "has a field that is not id:value")
    values = to_numbers(tokens.texts.take(tokens.id_indices + 1))
    has_invalid_value = tokens.get_line_mask(tokens.id_indices[is_missing_or_out_of_range(values)])
    validator.reject_rows(has_invalid_value, "has a value that is not a finite number")
    labels = tokens.get_prefix_field(1 if schema.has_id else 0)
    _reject_non_numeric_labels(labels, schema, validator)

    # Copy `values`, which may be a read-only view of Arrow memory.
    names, matrix = build_sparse_matrix(
        tokens.texts.take(tokens.id_indices), tokens.id_indptr, np.array(values), _normalize_ids
    )
    validator.reject_invalid_rows(find_rows_with_errors(matrix, find_invalid_text(names)))
    # Summing duplicates shortens exactly the rows that repeat an id.
    entry_counts = np.diff(matrix.indptr)
    matrix.sum_duplicates()
    validator.reject_rows(np.diff(matrix.indptr) < entry_counts, "has the same id twice")
    matrix.eliminate_zeros()

    is_blank = (np.diff(tokens.id_indptr) == 0) & (np.diff(tokens.plain_indptr) == 0)
    validator.skip_rows(is_blank)
    names = renumber_indices(names, matrix, schema, validator)
    row_ids = tokens.get_prefix_field(0) if schema.has_id else None
    return validator.split_valid_rows(names, matrix, row_ids, labels)


def _tokenize_lines(lines: pa.Array) -> _Tokens:
    """Split all lines at once, from one scan of their buffer for `TOKEN_TERMINATORS`."""
    text, line_offsets = get_bytes_and_offsets(lines)
    terminators = find_bytes(text, lambda chunk: (chunk <= ord(" ")) | (chunk == ord(":")))
    # Deleting the terminators moves the end of token i back by i bytes.
    texts = split_at_offsets(
        text.tobytes().translate(None, TOKEN_TERMINATORS),
        terminators - np.arange(len(terminators)),
    )
    indptr = np.searchsorted(terminators, line_offsets)

    is_id = text.take(terminators) == ord(":")
    is_value = np.roll(is_id, 1)
    is_empty = np.diff(terminators, prepend=-1) == 1
    is_in_pair = is_id | is_value
    id_indices = np.flatnonzero(is_id)
    plain_indices = np.flatnonzero(~(is_empty | is_in_pair))
    return _Tokens(
        texts=texts,
        indptr=indptr,
        id_indices=id_indices,
        id_indptr=np.searchsorted(id_indices, indptr),
        plain_indices=plain_indices,
        plain_indptr=np.searchsorted(plain_indices, indptr),
        malformed_indices=np.flatnonzero((is_id & is_value) | (is_in_pair & is_empty)),
    )


def _find_malformed_lines(tokens: _Tokens, max_prefix_field_count: int) -> Array:
    """Return a mask of the lines with a malformed pair, or a misplaced or surplus plain token."""
    # A plain token follows a pair if more pairs precede the token than precede its line.
    pairs_before_token = np.searchsorted(tokens.id_indices, tokens.plain_indices)
    pairs_before_line = tokens.id_indptr[tokens.find_line_indices(tokens.plain_indices)]
    misplaced_indices = tokens.plain_indices[pairs_before_token > pairs_before_line]
    has_invalid_token = tokens.get_line_mask(np.r_[tokens.malformed_indices, misplaced_indices])
    return has_invalid_token | (np.diff(tokens.plain_indptr) > max_prefix_field_count)


def _reject_non_numeric_labels(
    labels: pa.Array, schema: InputSchema, validator: RowValidator
) -> None:
    # A missing label is valid. The pattern is matched once per distinct label.
    encoded = labels.fill_null("0").dictionary_encode()
    is_numeric = match_regex(encoded.dictionary, LABEL_PATTERN).take(encoded.indices)
    reason = Message("has a label that is not a number")
    if not schema.has_id:
        reason = Message(reason, "; if that field is a row id, pass ", Setting("has_id", True))
    validator.reject_rows(~is_numeric, reason)


def _normalize_ids(ids: pa.Array) -> pa.Array:
    """Return the ids as column names, with no index base assumed. `007` is `7`; `qid` is null."""
    names = pc.replace_substring_regex(normalize_strings(ids), PADDED_INTEGER_PATTERN, r"\1")
    return set_null_where(match_regex(names, QUERY_ID_PATTERN), names)
