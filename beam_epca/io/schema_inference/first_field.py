"""Classifying the first field of visit lines: an item id, or a prefix field such as a label."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Literal, TypeAlias

import pyarrow as pa

from beam_epca.io.parsers.visits import split_first_field
from beam_epca.io.schema_inference.line_fields import (
    MAX_INSPECTED_FIELDS,
    compute_true_fraction,
    count_prefix_tabs,
    split_fields,
)

# Models store these values as `InputSchema.first_id_kind`. See `FirstField.category`.
FieldCategory: TypeAlias = Literal["sign", "binary", "constant", "count", "unique", "apart", "site"]

# "1.0" is how a table of floats writes a label.
SIGN_LABELS = ("1", "-1", "+1", "1.0", "-1.0")
BINARY_LABELS = ("0", "1")
NUMERIC_LABELS = ("0", *SIGN_LABELS)
# The characters that may end a prefix field, besides a tab and the delimiter of the ids.
PREFIX_DELIMITERS = " ,;|:"

# A few malformed lines must not change the schema; the parser rejects them later.
MIN_CONSISTENT_FRACTION = 0.98
# A field with more distinct values than this is not a label.
MAX_LABEL_COUNT = 10
# A field holds item ids if more than this fraction of its values also occur in later fields.
MIN_ITEM_OVERLAP_FRACTION = 0.25
# If fewer of the ids than this fraction recur, their recurrence cannot locate a delimiter.
MIN_RECURRING_ID_FRACTION = 0.2

# Row ids have at most this fraction of duplicates.
MAX_DUPLICATE_FRACTION = 0.02
# Row numbers need this many lines, of which more than the fraction below increment by 1.
MIN_ROW_NUMBER_LINES = 10
MIN_CONSECUTIVE_FRACTION = 0.9
# Longer digit strings are not converted to integers.
MAX_ROW_NUMBER_DIGITS = 19
# The second field must have this many times the duplicates of a row id.
MIN_DUPLICATE_RATIO = 5
# The significance level for the hypothesis that item ids fail to recur by chance.
MAX_CHANCE_PROBABILITY = 0.05

# A tab ends the first field if at least this fraction of the lines have one.
MIN_TAB_LINE_FRACTION = 0.9
# A character inside the first field ends a prefix if the text after it is an item id in this
# fraction of the lines, and more than this many times as often as the entire field is.
MIN_SUFFIX_MATCH_FRACTION = 0.2
MIN_SUFFIX_MATCH_RATIO = 2


class FirstField:
    """The first field of sampled visit lines.

    Args:
        lines: The lines, with quoted fields masked. Empty lines are dropped.
        delimiter: The delimiter between item ids.
        terminator: The character that ends the first field, or None to infer it.

    Attributes:
        values: The first field of each line.
        remainders: The text after the first field of each line.
    """

    def __init__(self, lines: Sequence[str], delimiter: str, terminator: str | None = None) -> None:
        self.lines = [line for line in lines if line]
        self.delimiter = delimiter
        self.terminator = terminator or _infer_terminator(self.lines, delimiter)
        values, remainders = split_first_field(pa.array(self.lines, pa.string()), self.terminator)
        self.values: list[str] = values.fill_null("").to_pylist()
        self.remainders: list[str] = remainders.fill_null("").to_pylist()

    @cached_property
    def category(self) -> FieldCategory:
        """The first of these categories that describes the values.

        - "sign": 1 or -1, with both present.
        - "binary": 0 or 1, with both present.
        - "constant": a single numeric label.
        - "count": the number of ids that follow, as in "3 a b c".
        - "unique": a row id, as in "u1 a b" and "u2 a c".
        - "apart": terminated by another character than the ids are, as in "red<tab>a b".
        - "site": an ordinary item id.
        """
        if len(self.values) < 2:
            return "apart" if self.values and self.has_distinct_terminator else "site"
        if self._is_sign_label():
            return "sign"
        if self._is_binary_label():
            return "binary"
        if self._is_constant_label():
            return "constant"
        if self._is_id_count():
            return "count"
        if self._is_row_id():
            return "unique"
        return "apart" if self.has_distinct_terminator else "site"

    @property
    def has_distinct_terminator(self) -> bool:
        """Whether the field ends in another character than the delimiter of the ids."""
        return self.terminator != self.delimiter

    @property
    def has_item_ids(self) -> bool:
        """Whether the values vary too much to be labels, and often occur in later fields too."""
        if self.category != "site" or len(set(self.values)) <= MAX_LABEL_COUNT:
            return False
        overlap = compute_true_fraction(value in self._later_id_counts for value in self.values)
        return overlap > MIN_ITEM_OVERLAP_FRACTION

    @property
    def has_ambiguous_terminator(self) -> bool:
        """Whether the sample cannot show if the first field of "u1 a,b" is "u1" or "u1 a"."""
        if self.has_distinct_terminator or self.delimiter == " ":
            return False
        if not _is_nearly_always(" " in value for value in self.values):
            return False
        return self._compute_recurring_fraction() < MIN_RECURRING_ID_FRACTION

    @cached_property
    def _later_ids(self) -> list[list[str]]:
        """The ids after the first field, for each line that has any."""
        return [
            split_fields(remainder, self.delimiter, MAX_INSPECTED_FIELDS)
            for remainder in self.remainders
            if remainder
        ]

    @cached_property
    def _later_id_counts(self) -> Counter[str]:
        """For each id, the number of lines in which it occurs after the first field."""
        return Counter(item_id for ids in self._later_ids for item_id in set(ids))

    def _compute_recurring_fraction(self) -> float:
        """Return the fraction of the later ids that occur in more than one line."""
        return compute_true_fraction(
            self._later_id_counts[item_id] > 1 for ids in self._later_ids for item_id in ids
        )

    def _is_sign_label(self) -> bool:
        signs = {float(value) for value in set(self.values).intersection(SIGN_LABELS)}
        return len(signs) == 2 and _is_nearly_always(value in SIGN_LABELS for value in self.values)

    def _is_binary_label(self) -> bool:
        has_both = set(self.values).issuperset(BINARY_LABELS)
        return has_both and _is_nearly_always(value in BINARY_LABELS for value in self.values)

    def _is_constant_label(self) -> bool:
        return len(set(self.values)) == 1 and self.values[0] in NUMERIC_LABELS

    def _is_id_count(self) -> bool:
        id_counts = (
            len(split_fields(remainder, self.delimiter)) if remainder else 0
            for remainder in self.remainders
        )
        pairs = zip(self.values, id_counts, strict=True)
        return _is_nearly_always(value == str(id_count) for value, id_count in pairs)

    def _is_row_id(self) -> bool:
        """Return whether the values are nearly unique, and item ids would not be."""
        if _count_duplicates(self.values) > MAX_DUPLICATE_FRACTION * len(self.values):
            return False
        return (
            self._is_row_number()
            or self._has_fewer_duplicates_than_second_field()
            or self._is_disjoint_from_later_ids()
        )

    def _is_row_number(self) -> bool:
        """Return whether the values are consecutive integers, such as 7, 8, 9."""
        if len(self.values) < MIN_ROW_NUMBER_LINES:
            return False
        is_consecutive = (_is_successor(*pair) for pair in pairwise(self.values))
        return compute_true_fraction(is_consecutive) > MIN_CONSECUTIVE_FRACTION

    def _has_fewer_duplicates_than_second_field(self) -> bool:
        """Return whether the second field repeats far more often; item ids would repeat equally."""
        second_values = [ids[0] for ids in self._later_ids if ids]
        min_duplicate_count = MIN_DUPLICATE_RATIO * (_count_duplicates(self.values) + 1)
        return _count_duplicates(second_values) >= min_duplicate_count

    def _is_disjoint_from_later_ids(self) -> bool:
        """Return whether no value recurs in a later field, although item ids probably would."""
        if not self._later_id_counts.keys().isdisjoint(self.values):
            return False
        chance_probability = (1 - self._compute_recurring_fraction()) ** len(self.values)
        return chance_probability < MAX_CHANCE_PROBABILITY


def _infer_terminator(lines: list[str], delimiter: str) -> str:
    """Return the character that ends the first field: "|" for "u1|a b", and " " for "a b"."""
    if _is_tab_terminated(lines, delimiter):
        return "\t"
    rows = [split_fields(line, delimiter, MAX_INSPECTED_FIELDS) for line in lines]
    first_fields = [row[0] for row in rows if len(row) > 1]
    later_ids = {item_id for row in rows for item_id in row[1:]}
    for candidate in PREFIX_DELIMITERS.replace(delimiter, ""):
        if _separates_prefix_from_id(candidate, first_fields, later_ids):
            return candidate
    return delimiter


def _is_tab_terminated(lines: list[str], delimiter: str) -> bool:
    if delimiter != "\t" and count_prefix_tabs(lines):
        return True
    tab_fraction = compute_true_fraction("\t" in line for line in lines)
    return delimiter != " " and tab_fraction >= MIN_TAB_LINE_FRACTION


def _separates_prefix_from_id(candidate: str, first_fields: list[str], later_ids: set[str]) -> bool:
    """Return whether `candidate` splits each first field into a prefix and an item id.

    That holds for a numeric label before a space, as in "-1 a". Otherwise, a suffix of the field
    must occur among `later_ids`, as "a" of "u1|a" does, far more often than the entire field.
    """
    token_lists = [split_fields(field, candidate) for field in first_fields]
    if not _is_nearly_always(len(tokens) > 1 and all(tokens) for tokens in token_lists):
        return False
    if candidate == " " and _is_nearly_always(
        tokens[0] in NUMERIC_LABELS for tokens in token_lists
    ):
        return True

    def has_id_suffix(tokens: list[str]) -> bool:
        return any(candidate.join(tokens[start:]) in later_ids for start in range(1, len(tokens)))

    suffix_fraction = compute_true_fraction(map(has_id_suffix, token_lists))
    field_fraction = compute_true_fraction(field in later_ids for field in first_fields)
    return (
        suffix_fraction >= MIN_SUFFIX_MATCH_FRACTION
        and suffix_fraction > MIN_SUFFIX_MATCH_RATIO * field_fraction
    )


def _is_nearly_always(conditions: Iterable[bool]) -> bool:
    return compute_true_fraction(conditions) >= MIN_CONSISTENT_FRACTION


def _count_duplicates(values: list[str]) -> int:
    return len(values) - len(set(values))


def _is_successor(previous: str, current: str) -> bool:
    is_row_number = previous.isdecimal() and len(previous) <= MAX_ROW_NUMBER_DIGITS
    return is_row_number and current == str(int(previous) + 1)
