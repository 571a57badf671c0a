"""Selecting the input format, and rejecting a sample that fits several formats."""

import re

import numpy as np

from beam_epca.errors import InputError, Message, Setting
from beam_epca.formats import CONTAINER_NAMES, DEFAULT_FORMAT, INPUT_FORMATS
from beam_epca.io.schema_inference.context import InferenceContext
from beam_epca.io.schema_inference.field_sample import ITEM_NAME, USER_NAME, FieldSample
from beam_epca.io.schema_inference.line_fields import (
    MAX_INSPECTED_LINES,
    compute_true_fraction,
    drop_blank_lines,
    is_decimal_fraction,
)
from beam_epca.settings import ReadSettings

# An event has a user and an item, and at most a weight and a time.
MAX_EVENT_FIELDS = 4
MIN_EVENT_ID_FIELDS = 2
# The number of tokens per line that are tested for decimal fractions.
MAX_TESTED_TOKENS = 8

FORMAT_REMEDY = Message(
    "Pass ",
    Setting("format", "table"),
    " if they are measurements, ",
    Setting("format", "visits"),
    " if they are ids, or ",
    Setting("user_column"),
    " and ",
    Setting("item_column"),
    " if each line is one event (",
    Setting("format", "events"),
    ")",
)


def get_implied_format(settings: ReadSettings) -> str | None:
    """Return the format that `settings` name or that their column settings imply, if any."""
    if settings.format not in (None, *CONTAINER_NAMES):
        return settings.format
    if settings.user_column or settings.item_column or settings.item_pattern:
        return "events"
    if settings.columns or settings.id_column or settings.label_column:
        return "table"
    return None


def detect_format(context: InferenceContext) -> str:
    """Return the first registered format whose detector accepts the sample, or the default one.

    Raises:
        InputError: If no detector accepts the sample, and its tokens are not plausible ids.
    """
    for name in sorted(INPUT_FORMATS, key=lambda name: INPUT_FORMATS[name].detection_order):
        matches_format = INPUT_FORMATS[name].load_detector()
        if matches_format and matches_format(context):
            return name
    if _has_mostly_decimal_tokens(context.lines):
        raise InputError("the lines hold decimal numbers, but do not form a table. ", FORMAT_REMEDY)
    return DEFAULT_FORMAT


def check_table_is_unambiguous(sample: FieldSample, by_name_only: bool = False) -> None:
    """Raise `InputError` if the fields could also be an event log, or id lists of equal length.

    Args:
        sample: The sampled fields.
        by_name_only: Whether to use only the field names as evidence, and not the values.
    """
    if sample.has_list_fields:
        return
    is_ambiguous = _has_user_and_item_names(sample)
    if not by_name_only and "sparse" not in sample.field_types:
        is_ambiguous = is_ambiguous or _resembles_events(sample) or _resembles_id_lists(sample)
    if is_ambiguous:
        raise InputError(
            f"each row has {len(sample.names):,} fields, which could be a table, ids or an event "
            f"log ({sample.describe_names()}). ",
            FORMAT_REMEDY,
        )


def _has_mostly_decimal_tokens(lines: list[str]) -> bool:
    """Return whether most leading tokens are decimal fractions, as in "0.5 1.25 3.5"."""
    tokens: list[str] = []
    for line in drop_blank_lines(lines)[:MAX_INSPECTED_LINES]:
        fields = re.split(r"[\s;]+", line.strip(), maxsplit=MAX_TESTED_TOKENS)
        for field in fields[:MAX_TESTED_TOKENS]:
            tokens += field.split(",")[:MAX_TESTED_TOKENS]
    return compute_true_fraction(map(is_decimal_fraction, tokens)) > 0.5


def _has_user_and_item_names(sample: FieldSample) -> bool:
    """Return whether the header names both a user and an item, as in "customer_id,sku"."""
    has_user = any(map(USER_NAME.fullmatch, sample.header_names))
    has_item = any(map(ITEM_NAME.fullmatch, sample.header_names))
    return has_user and has_item


def _resembles_events(sample: FieldSample) -> bool:
    """Return whether there are few fields and two of them could be ids, as in "7,312,4.5"."""
    is_narrow = len(sample.names) <= MAX_EVENT_FIELDS
    return is_narrow and _count_id_like_fields(sample) >= MIN_EVENT_ID_FIELDS


def _resembles_id_lists(sample: FieldSample) -> bool:
    """Return whether unnamed fields could all be ids, and most rows repeat no value.

    "3 17 42 8 99" qualifies. A row of counts, such as "0 2 0 1 0", does not.
    """
    if sample.has_header_names or _count_id_like_fields(sample) < len(sample.names):
        return False
    sorted_numbers = np.sort(sample.get_finite_numbers(), axis=1)
    has_repeated_value = np.any(np.diff(sorted_numbers, axis=1) == 0, axis=1)
    return bool(has_repeated_value.mean() < 0.5)


def _count_id_like_fields(sample: FieldSample) -> int:
    """Return the number of fields that hold only integers or text."""
    has_fractions = np.any(sample.get_finite_numbers() % 1 > 0, axis=0)
    return int(np.count_nonzero(~has_fractions))
