"""Rewriting delimiters: those inside quotes, and those of several bytes, such as `::`.

The parsers and the schema inference split at one ASCII byte. A longer delimiter is replaced by
`UNIT_SEPARATOR` before they see the text.
"""

import re
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.schema import InputSchema
from beam_epca.data.strings import QUOTED_DELIMITER, contains_any
from beam_epca.io.parsers.records import QUOTED_FIELD_PATTERN

# Python counts this control character as whitespace, so the inference treats it like a tab.
UNIT_SEPARATOR = "\x1f"
# Marks the end of each field while quoted delimiters are escaped. It is a Unicode noncharacter.
FIELD_END_MARKER = "\ufdd1"


def is_multibyte(delimiter: str) -> bool:
    return len(delimiter.encode()) > 1


def substitute_delimiter(lines: pa.Array, delimiter: str) -> pa.Array:
    """Return `lines` with `UNIT_SEPARATOR` for each `delimiter` that is outside quotes."""
    lines = pc.replace_substring(lines, delimiter, UNIT_SEPARATOR)
    if not contains_any(lines, '"'):
        return lines
    # The escaping terminates a nonempty last field, so add one that is then removed.
    last_field = UNIT_SEPARATOR + "$"
    lines = pc.binary_join_element_wise(lines, last_field, "")
    lines = escape_quoted_delimiters(lines, UNIT_SEPARATOR)
    lines = pc.utf8_slice_codeunits(lines, 0, -len(last_field + UNIT_SEPARATOR))
    return pc.replace_substring(lines, QUOTED_DELIMITER, delimiter)


def replace_schema_delimiter(schema: InputSchema, delimiter: str) -> InputSchema:
    """Return `schema` with `delimiter` wherever it has its current delimiter."""
    prefix_delimiters = tuple(
        delimiter if prefix_delimiter == schema.delimiter else prefix_delimiter
        for prefix_delimiter in schema.prefix_delimiters
    )
    return replace(schema, delimiter=delimiter, prefix_delimiters=prefix_delimiters)


def escape_quoted_delimiters(lines: pa.Array, delimiter: str) -> pa.Array:
    """Replace each `delimiter` inside a quoted field by `QUOTED_DELIMITER`.

    If there are no quotes, the result is the `lines` object itself. Otherwise, a `delimiter` is
    appended to each line whose last field is not empty.
    """
    if not contains_any(lines, '"'):
        return lines
    escaped = re.escape(delimiter)
    # A field, which is captured, and its terminator, such as `"a,b",` or `c,`.
    field_pattern = rf"( *{QUOTED_FIELD_PATTERN}[\r\n]*|[^{escaped}]*)(?:{escaped}|$)"
    # Once the terminators are replaced by markers, all remaining delimiters are inside quotes.
    marked_lines = pc.replace_substring_regex(lines, field_pattern, r"\1" + FIELD_END_MARKER)
    marked_lines = pc.replace_substring(marked_lines, delimiter, QUOTED_DELIMITER)
    return pc.replace_substring(marked_lines, FIELD_END_MARKER, delimiter)
