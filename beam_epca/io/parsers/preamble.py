"""Prepare a block's records for a parser: skip each file's preamble, and check its first records.

The preamble is everything before the data: skipped lines, titles, comments and the header.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import Array
from beam_epca.data.blocks import SourceRange
from beam_epca.data.schema import InputSchema
from beam_epca.data.strings import contains_any, match_regex
from beam_epca.errors import InputError, Message, Setting
from beam_epca.io.parsers.delimiters import (
    UNIT_SEPARATOR,
    is_multibyte,
    replace_schema_delimiter,
    substitute_delimiter,
)
from beam_epca.io.parsers.records import (
    MAX_PREAMBLE_LINES,
    is_multiline_record,
    join_quoted,
    parse_header_names,
)
from beam_epca.io.parsers.validator import RowValidator

# How many of a file's first records are checked for unexpected labels, and the fraction of them
# that must start with 1 or -1 for the file to count as labeled.
MIN_LABEL_CHECK_RECORDS = 20
MAX_LABEL_CHECK_RECORDS = 200
MIN_LABELED_FRACTION = 0.98
# A line whose first field is -1, such as `-1 17 42`.
NEGATIVE_LABEL_PATTERN = r"^-1[\s,;]"
# A line whose first field is 1, such as `1,17,42` or `+1 17`.
POSITIVE_LABEL_PATTERN = r"^\+?1[\s,;]"


def prepare_records(
    lines: pa.Array, schema: InputSchema, source_ranges: Sequence[SourceRange] = ()
) -> tuple[pa.Array, RowValidator]:
    """Return the records of `lines`, and their validator.

    The validator has skipped each file's preamble, and rejected records with an unmatched quote.
    In the records, a delimiter of several bytes is replaced by `UNIT_SEPARATOR`.

    Args:
        lines: Strings that each end in a line feed.
        schema: The input schema.
        source_ranges: The file ranges that `lines` came from, in order.

    Raises:
        InputError: If a file's header or leading fields do not match `schema`.
    """
    file_delimiter = schema.delimiter
    if is_multibyte(file_delimiter):
        lines = substitute_delimiter(lines, file_delimiter)
        schema = replace_schema_delimiter(schema, UNIT_SEPARATOR)
    # Quotes cannot span whitespace-delimited lines, or lines that did not come from a file.
    delimiter = schema.delimiter if schema.delimiter != " " and source_ranges else ""
    records, line_indices, has_unmatched_quote = join_quoted(
        lines, delimiter, partial(is_multiline_record, schema)
    )

    def get_original_texts(indices: Array) -> pa.Array:
        texts = pc.utf8_rtrim(records.take(indices), "\r\n")
        return pc.replace_substring(texts, schema.delimiter, file_delimiter)

    validator = RowValidator(line_indices, get_original_texts)

    line_start = 0
    for source_range in source_ranges:
        line_stop = line_start + source_range.line_count
        if source_range.offset == 0:
            path = source_range.source
            start, stop = np.searchsorted(line_indices, [line_start, line_stop])
            data_start = start + _count_preamble_records(records[start:stop], schema, path)
            validator.is_skipped[start:data_start] = True
            _check_no_labels(records[data_start:stop], schema, path)
        line_start = line_stop

    reason = Message("has an unmatched quote")
    if not schema.multiline:
        reason = Message(
            reason, "; if quoted fields contain line breaks, pass ", Setting("multiline", True)
        )
    validator.reject_rows(has_unmatched_quote, reason)
    return records, validator


def _count_preamble_records(records: pa.Array, schema: InputSchema, path: str) -> int:
    """Return how many of a file's first `records` precede its data."""
    skipped_count = min(schema.skip_lines, len(records))
    candidates = records[skipped_count : skipped_count + MAX_PREAMBLE_LINES + 1]
    if schema.header:
        return skipped_count + _count_through_header(candidates, schema, path)
    if schema.preamble_lines:
        return skipped_count + _count_title_records(candidates, schema.preamble_lines)
    return skipped_count


def _count_through_header(records: pa.Array, schema: InputSchema, path: str) -> int:
    """Return the record count up to and including the header, or the total if all are blank."""
    is_blank = True
    for record_count, record in enumerate(records, start=1):
        text = record.as_py()
        names = parse_header_names(text, schema.delimiter)
        if tuple(name for name in names if name) == schema.header:
            return record_count
        if text.strip():
            is_blank = False
    if not is_blank:
        raise InputError(
            f"{path} does not have the header of the first file "
            f"({', '.join(schema.header[:3])}, ...); all files need the same columns, in the same "
            "order"
        )
    return len(records)


def _count_title_records(records: pa.Array, titles: tuple[str, ...]) -> int:
    """Return how many leading `records` are blank or among `titles`."""
    for index, record in enumerate(records):
        text = record.as_py().strip()
        if text and text not in titles:
            return index
    return len(records)


def _check_no_labels(records: pa.Array, schema: InputSchema, path: str) -> None:
    """Raise `InputError` if visit lines start with 1 or -1, although `schema` has no label.

    This covers the files that schema inference did not sample.
    """
    if schema.format != "visits" or schema.prefix_delimiters or schema.first_id_kind != "site":
        return
    records = records[:MAX_LABEL_CHECK_RECORDS]
    if len(records) < MIN_LABEL_CHECK_RECORDS or not contains_any(records, ["-1"]):
        return
    negative_count = np.count_nonzero(match_regex(records, NEGATIVE_LABEL_PATTERN))
    positive_count = np.count_nonzero(match_regex(records, POSITIVE_LABEL_PATTERN))
    if negative_count and negative_count + positive_count >= MIN_LABELED_FRACTION * len(records):
        raise InputError(
            f"the lines of {path} start with a label, 1 or -1, and those of other files "
            "do not; all files of one job need the same leading fields"
        )
