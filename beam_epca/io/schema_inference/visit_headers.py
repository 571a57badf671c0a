"""Detecting a header above visit lines, which would otherwise be parsed as a row."""

import re
from collections import Counter
from itertools import chain

from beam_epca.errors import InputError, Setting
from beam_epca.io.schema_inference.line_fields import (
    MAX_INSPECTED_FIELDS,
    compute_true_fraction,
    mask_quoted_fields,
    quote_excerpt,
    split_fields,
)
from beam_epca.io.schema_inference.sampling import FileSample

MAX_HEADER_LINES = 20

# Text above numeric ids is a header if this many lines follow, and this fraction end in an integer.
MIN_NUMERIC_LINES = 3
MIN_NUMERIC_LINE_FRACTION = 0.98
# An integer as the last field of a line: the " 42" of "a b 42".
TRAILING_INTEGER = re.compile(r"(^|[\s,;|])-?\d+$")
# The number of characters at the end of a line that are searched for that integer.
TRAILING_SEARCH_LENGTH = 40

# A line is isolated if none of its tokens occurs in another line. Leading isolated lines are a
# header if this many lines follow, and at most this fraction of those are isolated too.
MIN_BODY_LINES = 20
MAX_ISOLATED_FRACTION = 0.05
# A blank line below the header is further evidence, which permits a higher fraction.
MAX_ISOLATED_FRACTION_AFTER_BLANK = 0.25
# A token with no digit or dot: "visits", but not "s12" or "a.com".
ALPHABETIC_TOKEN = re.compile(r"(?<![\w.])[^\W\d]+(?![\w.])")

# The number of consecutively numbered names that identify a header.
NUMBERED_NAME_COUNT = 3
# A name followed by a number, such as "item1".
NUMBERED_NAME = re.compile(r"(\D+)(\d+)")


def check_no_header(samples: list[FileSample], delimiter: str) -> None:
    """Raise `InputError` if a file starts with a title, comments or column names."""
    for sample in samples:
        lines = list(map(mask_quoted_fields, sample.lines))
        header_line_count = _count_header_lines(lines, delimiter)
        if header_line_count:
            first_line = next(line for line in lines if line)
            raise InputError(
                f"{sample.path} seems to begin with a header ({quote_excerpt(first_line)}). Pass ",
                Setting("skip_lines", header_line_count),
                " to drop it, ",
                Setting("skip_lines", 0),
                " if it is a row, or ",
                Setting("format", "table"),
                " or ",
                Setting("format", "events"),
                " if it names columns",
            )


def _count_header_lines(lines: list[str], delimiter: str) -> int:
    line_count = _count_text_lines_above_numbers(lines)
    if not line_count:
        line_count = _count_leading_isolated_lines(lines, delimiter)
    for line_number, line in enumerate(lines[:MAX_HEADER_LINES], 1):
        if line.startswith("# ") or _is_numbered_header(line, lines[line_number:], delimiter):
            line_count = max(line_count, line_number)
    return line_count


def _count_text_lines_above_numbers(lines: list[str]) -> int:
    """Return the number of text lines above numeric ids: 1 for "sites" above "3 17", "8"..."""
    is_numeric = [bool(TRAILING_INTEGER.search(line[-TRAILING_SEARCH_LENGTH:])) for line in lines]
    if not any(is_numeric[: MAX_HEADER_LINES + 1]):
        return 0
    body_start = is_numeric.index(True)
    is_body_numeric = [is_numeric[index] for index in range(body_start, len(lines)) if lines[index]]
    if not any(lines[:body_start]) or len(is_body_numeric) < MIN_NUMERIC_LINES:
        return 0
    return body_start if compute_true_fraction(is_body_numeric) >= MIN_NUMERIC_LINE_FRACTION else 0


def _count_leading_isolated_lines(lines: list[str], delimiter: str) -> int:
    """Return the number of leading text lines that share no token with any other line.

    For example, return 1 for "Baskets" above "tea,milk", "milk,jam" and so on.
    """
    token_sets = [set(split_fields(line, delimiter, MAX_INSPECTED_FIELDS)) - {""} for line in lines]
    line_counts = Counter(chain(*token_sets))
    is_isolated = [all(line_counts[token] == 1 for token in tokens) for tokens in token_sets]
    if all(is_isolated):
        return 0
    body_start = is_isolated.index(False)
    if body_start > MAX_HEADER_LINES or not any(map(ALPHABETIC_TOKEN.search, lines[:body_start])):
        return 0
    is_body_isolated = [
        is_isolated[index] for index in range(body_start, len(lines)) if token_sets[index]
    ]
    if len(is_body_isolated) < MIN_BODY_LINES:
        return 0
    ends_in_blank_line = not lines[body_start - 1]
    max_fraction = (
        MAX_ISOLATED_FRACTION_AFTER_BLANK if ends_in_blank_line else MAX_ISOLATED_FRACTION
    )
    return body_start if compute_true_fraction(is_body_isolated) <= max_fraction else 0


def _is_numbered_header(line: str, later_lines: list[str], delimiter: str) -> bool:
    """Return whether `line` ends like "item1,item2,item3", and no later line contains "item"."""
    names = split_fields(line, delimiter, MAX_INSPECTED_FIELDS)[-NUMBERED_NAME_COUNT:]
    matches = [match for match in map(NUMBERED_NAME.fullmatch, names) if match]
    if len(matches) < NUMBERED_NAME_COUNT:
        return False
    stem = matches[0][1]
    first_number = int(matches[0][2])
    is_series = all(
        match[1] == stem and int(match[2]) == number
        for number, match in enumerate(matches, first_number)
    )
    return is_series and any(later_lines) and not any(stem in later for later in later_lines)
