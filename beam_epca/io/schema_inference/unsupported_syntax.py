"""Rejecting input that is written in a syntax other than the one it would be parsed with.

Any string is a valid id, so a misread file would give a model and no error. The evidence is
therefore statistical: one syntax appears throughout the sample of a file.
"""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from beam_epca.data.arrays import Array, count_per_row
from beam_epca.data.blocks import Rows
from beam_epca.data.ids import find_column_indices
from beam_epca.data.schema import InputSchema
from beam_epca.data.strings import match_regex
from beam_epca.errors import InputError, Message, MessagePart, Setting
from beam_epca.io.parsers.numbers import NUMBER_PATTERN
from beam_epca.io.schema_inference.field_sample import ModelInputSpec
from beam_epca.io.schema_inference.line_fields import (
    MAX_INSPECTED_LINES,
    compute_true_fraction,
    quote_excerpt,
)
from beam_epca.settings import ReadSettings

# The first bytes of formats that are not read, with a description and a remedy.
FILE_SIGNATURES = {
    b"PK\x03\x04": (
        "a ZIP archive, such as a SciPy .npz file or a workbook. Load a SciPy matrix with "
        "scipy.sparse.load_npz and pass it to EPCA, or save the data as svmlight, CSV or Parquet"
    ),
    b"\x93NUMPY": "a NumPy array. Load it with numpy.load and pass it to EPCA, or save it as CSV",
}
MAX_SIGNATURE_BYTES = max(map(len, FILE_SIGNATURES))
# An object on one line, or a line of indented JSON.
JSON_LINE = re.compile(r'\s*(\[?\{\s*"[^"]*"\s*:|[\[\]{}],?\s*$|"[^"]*"\s*:\s)')
# The start of a list of quoted strings or of numbers, anywhere in a line.
LIST_START = re.compile(r"""[\[{]\s*(["']|\d+\s*,|\d+\s+\d)|\(\d+, \d""")
# The number of characters at the start of a line that are searched for these two patterns.
MAX_SEARCH_LENGTH = 200
# A syntax is reported if it matches more than this fraction of the non-zero entries.
MIN_ENTRY_FRACTION = 0.3
# Splitting a long list leaves brackets on few of its ids, but in every row.
MIN_BRACKETED_ROW_FRACTION = 0.9

# Names such as "[REC]", "(500) Days" and "Heat (1995)", and URLs, match none of these.
BRACKETED_LIST = "|".join(
    [
        r"^[\[{(][^\]})]*$",  # The first fragment of a list that was split: [1
        r'^[^"]*"$',  # The last fragment of a quoted list that was split: 3"
        r"""^[\[{(]\s*["'].*[\]}]$""",  # ['a']
        r"^[\[{][-+.\d\s]*[\]}]$",  # [1 2 3]
        r"^[\[{(].*,.*[\]})]$",  # [a, b]
    ]
)
# Names such as "Matrix, The" and "film 3" match none of these.
UNSPLIT_LIST = "|".join(
    [
        r"\S(::|[|;,\t])\S",  # a|b
        r"[|;,] .*[|;,] ",  # a, b, c
        r"^\S*\d( \S*\d)+$",  # s1 s2
    ]
)
LIST_REMEDY = (
    "Save the ids without brackets or quotes around the list, or as a list in Parquet or JSON Lines"
)
PAIR_REMEDY = Message(
    "Pairs are read only as svmlight, in which spaces separate them (",
    Setting("format", "svmlight"),
    ")",
)
# A URL or an absolute path: https://a.com, www.a.com or /index.html.
URL = r"://|^www\.|^/"
# An abbreviated IPv6 address, such as 2001:db8::1.
IPV6_ADDRESS = r"^[0-9a-fA-F]{1,4}(:[0-9a-fA-F]{1,4})*::([0-9a-fA-F]{1,4}(:[0-9a-fA-F]{1,4})*)?$"


class UnsupportedSyntax(NamedTuple):
    """A syntax that is not parsed, and whose fragments would be read as ids.

    Attributes:
        pattern: The regular expression for an id that is evidence of the syntax.
        description: The name of the syntax in the error message.
        remedy: The last sentence of the error message.
        overriding_settings: If there are any, and all of them are set, such ids are accepted.
    """

    pattern: str
    description: str
    remedy: MessagePart
    overriding_settings: tuple[str, ...] = ()


LIST_SYNTAX = UnsupportedSyntax(BRACKETED_LIST, "brackets, quotes or JSON", LIST_REMEDY)
ID_SYNTAXES = (
    LIST_SYNTAX,
    UnsupportedSyntax(
        rf"^\d+([:=]{NUMBER_PATTERN})+$|^[^:]+:-?\d*\.\d+$",
        "id:value pairs",
        PAIR_REMEDY,
        ("format", "delimiter"),
    ),
    UnsupportedSyntax(
        rf"^[^:]+:{NUMBER_PATTERN}$",
        "id:value pairs",
        Message(PAIR_REMEDY, ". If the number is part of the id, set ", Setting("format")),
        ("format",),
    ),
    UnsupportedSyntax(
        UNSPLIT_LIST,
        "a separator that was not split",
        Message("Use one separator throughout, and pass it as ", Setting("delimiter")),
        ("format", "delimiter"),
    ),
)


def check_file_signature(path: str, first_bytes: bytes) -> None:
    """Raise `InputError` if `first_bytes` start with one of `FILE_SIGNATURES`."""
    for signature, description in FILE_SIGNATURES.items():
        if first_bytes.startswith(signature):
            raise InputError(f"{path} cannot be read, because it is {description}")


def check_no_json_document(path: str, lines: list[str]) -> None:
    """Raise `InputError` for JSON that is not JSON Lines, and would be split into fields."""
    lines = [line for line in lines[:MAX_INSPECTED_LINES] if line.strip()]
    is_json = (bool(JSON_LINE.match(line[:MAX_SEARCH_LENGTH])) for line in lines)
    if compute_true_fraction(is_json) > 0.5:
        raise InputError(
            f"{path} holds JSON ({quote_excerpt(lines[0])}), but not one object per line. Save it "
            "as JSON Lines, as jq -c '.[]' does for an array of objects"
        )


def check_no_list_syntax(path: str, lines: list[str]) -> None:
    """Raise `InputError` if most of the unparsed visit `lines` contain a list in brackets."""
    matching_lines = [line for line in lines if LIST_START.search(line[:MAX_SEARCH_LENGTH])]
    if len(matching_lines) > len(lines) / 2:
        raise _build_syntax_error(path, LIST_SYNTAX, matching_lines[0])


def check_id_syntax(
    path: str,
    rows: Rows,
    schema: InputSchema,
    settings: ReadSettings,
    model_spec: ModelInputSpec | None,
) -> None:
    """Raise `InputError` if many ids of the sampled `rows` are in one of `ID_SYNTAXES`.

    An id that is a column name of the model is valid in any syntax.
    """
    is_bracketed = match_regex(rows.ids, BRACKETED_LIST)
    if np.count_nonzero(is_bracketed) > MIN_BRACKETED_ROW_FRACTION * len(rows.ids):
        raise _build_syntax_error(path, LIST_SYNTAX, rows.ids[int(is_bracketed.argmax())].as_py())

    entry_counts = count_per_row(rows.get_nonzero_mask())
    for syntax in ID_SYNTAXES:
        if _is_overridden(syntax, schema, settings):
            continue
        is_evidence = _match_ids(rows.names, syntax)
        if model_spec and is_evidence.any():
            is_evidence &= find_column_indices(rows.names, model_spec.column_names) < 0
        evidence_counts = count_per_row(rows.get_nonzero_mask(), is_evidence)
        is_frequent = evidence_counts.sum() > MIN_ENTRY_FRACTION * entry_counts.sum()
        if syntax is LIST_SYNTAX:
            min_row_count = MIN_BRACKETED_ROW_FRACTION * np.count_nonzero(entry_counts)
            is_frequent |= np.count_nonzero(evidence_counts) > min_row_count
        if is_frequent:
            raise _build_syntax_error(path, syntax, rows.names[int(is_evidence.argmax())].as_py())


def _build_syntax_error(path: str, syntax: UnsupportedSyntax, example: str) -> InputError:
    return InputError(
        f"{path} has {syntax.description} where ids are expected, as in {quote_excerpt(example)}. ",
        syntax.remedy,
    )


def _is_overridden(syntax: UnsupportedSyntax, schema: InputSchema, settings: ReadSettings) -> bool:
    if not syntax.overriding_settings:
        return False
    # A Parquet column has no delimiter, and naming the item column states the format.
    is_stated = {
        "format": settings.format
        or settings.item_column
        or settings.list_column
        or settings.vector_column,
        "delimiter": settings.delimiter or (schema.container != "text" and settings.format),
    }
    return all(is_stated[name] for name in syntax.overriding_settings)


def _match_ids(ids: pa.Array, syntax: UnsupportedSyntax) -> Array:
    """Return which `ids` are evidence of `syntax`. URLs may contain any separator."""
    is_match = match_regex(ids, syntax.pattern)
    if syntax is LIST_SYNTAX or not is_match.any():
        return np.array(is_match)
    return is_match & ~match_regex(ids, f"{URL}|{IPV6_ADDRESS}")
