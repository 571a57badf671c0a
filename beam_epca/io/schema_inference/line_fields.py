"""Filtering and splitting sampled lines, and inferring the delimiter between their ids."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from beam_epca.data.schema import get_delimiter_name
from beam_epca.data.strings import WHITESPACE
from beam_epca.errors import InputError, Setting
from beam_epca.io.parsers.visits import GUESSED_DELIMITERS
from beam_epca.settings import DELIMITERS

# The costlier rules inspect only this many lines, and this many fields of each line.
MAX_INSPECTED_LINES = 200
MAX_INSPECTED_FIELDS = 24
# The number of characters of input that a message quotes.
MAX_EXCERPT_LENGTH = 60

# Tabs delimit prefix fields if more than this fraction of the lines end in a list,
MIN_LIST_LINE_FRACTION = 0.1
# at least this fraction of those lines have the same tab count,
MIN_EQUAL_TAB_COUNT_FRACTION = 0.9
# at most this fraction of all lines have more tabs,
MAX_EXTRA_TAB_FRACTION = 0.05
# and the tab count is at most this.
MAX_PREFIX_TABS = 4
# A delimiter that occurs in at most this fraction of the lines is part of an id, or damage.
MAX_STRAY_DELIMITER_FRACTION = 0.02

# A field in double quotes, in which a quote is doubled: "a ""b"", c".
QUOTED_FIELD = re.compile(r'(?<![^\s,;])"(?:[^"]|"")*"')
# A number with digits after a decimal point or comma: 1.5, ,25 or 2.5e3.
DECIMAL_FRACTION = re.compile(r"\s*[-+]?\d*[.,]\d+([eE][-+]?\d+)?\s*")


def compute_true_fraction(conditions: Iterable[bool]) -> float:
    """Return the fraction of `conditions` that are true, or 0 if it is empty."""
    counts = Counter(conditions)
    return counts[True] / max(counts.total(), 1)


def quote_excerpt(text: str) -> str:
    """Return the start of `text` in quotes, for a message."""
    return repr(text[:MAX_EXCERPT_LENGTH])


def build_delimiter_setting(name: str, character: str) -> Setting:
    """Return the `Setting` that selects `character`, by its alias (such as "tab") if it has one."""
    aliases = {delimiter: alias for alias, delimiter in DELIMITERS.items()}
    return Setting(name, aliases.get(character, character))


def is_decimal_fraction(field: str) -> bool:
    """Return whether `field` is a number with a decimal mark, such as "1.5" or ",25"."""
    return bool(DECIMAL_FRACTION.fullmatch(field))


def drop_blank_lines(lines: list[str]) -> list[str]:
    """Return the lines that have content, unlike "", ",,,", "|---|" or "# a comment"."""
    blank_characters = WHITESPACE + ',;|"-'
    return [line for line in lines if line.strip(blank_characters) and not line.startswith("# ")]


def mask_quoted_fields(line: str) -> str:
    """Return `line` without padding and quotes, and with "_" for each delimiter inside quotes.

    For example, '"a, b",c,,' becomes 'a__b,c'.
    """
    masked_line = QUOTED_FIELD.sub(lambda match: re.sub(r"[\s,;]", "_", match[0][1:-1]), line)
    return masked_line.strip(WHITESPACE + ",;")


def split_fields(line: str, delimiter: str, max_fields: int | None = None) -> list[str]:
    """Return the first `max_fields` stripped fields. A space delimiter matches any whitespace."""
    separator = None if delimiter == " " else delimiter
    fields = line.split(separator, -1 if max_fields is None else max_fields)
    return [field.strip() for field in fields[:max_fields]]


def count_prefix_tabs(lines: Sequence[str]) -> int:
    """Return the number of tabs that precede a list of ids with another delimiter.

    Lines such as "u1<tab>a,b,c" give 1. Lines such as "a<tab>b<tab>c" give 0.
    """
    list_lines = [line for line in lines if re.search("[ ,;]", line.rpartition("\t")[2].strip())]
    if len(list_lines) <= MIN_LIST_LINE_FRACTION * len(lines):
        return 0
    tab_count, line_count = Counter(line.count("\t") for line in list_lines).most_common(1)[0]
    is_consistent = line_count >= MIN_EQUAL_TAB_COUNT_FRACTION * len(list_lines)
    extra_tab_fraction = compute_true_fraction(line.count("\t") > tab_count for line in lines)
    is_ragged = extra_tab_fraction > MAX_EXTRA_TAB_FRACTION
    if tab_count <= MAX_PREFIX_TABS and is_consistent and not is_ragged:
        return tab_count
    return 0


def infer_id_delimiter(lines: Sequence[str]) -> str | None:
    """Return the delimiter between the ids, or None if no line has two ids.

    A space has the lowest precedence, because ids may contain one: "green tea,milk" gives ",".

    Raises:
        InputError: If a delimiter occurs in a minority of the lines that is too large to ignore.
    """
    list_lines = [line for line in lines if re.search("[ \t,;]", line)]
    if not list_lines:
        return None
    for delimiter in GUESSED_DELIMITERS:
        matching_lines = [line for line in list_lines if delimiter in line]
        if len(matching_lines) >= len(list_lines) / 2:
            return delimiter
        if len(matching_lines) > max(MAX_STRAY_DELIMITER_FRACTION * len(list_lines), 1):
            raise InputError(
                f"only some lines have a {get_delimiter_name(delimiter)}, such as "
                f"{quote_excerpt(matching_lines[0])}. Pass ",
                build_delimiter_setting("delimiter", delimiter),
                " if it separates the ids, or name the separator, as in ",
                Setting("delimiter", "space"),
            )
    return " "
