"""Selecting the user, item and weight fields of an event log."""

import re
from dataclasses import replace

import numpy as np

from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError, Setting
from beam_epca.io.parsers.item_patterns import check_item_pattern
from beam_epca.io.schema_inference.field_sample import ITEM_NAME, USER_NAME, FieldSample
from beam_epca.settings import ReadSettings

# Column names that suggest a weight, such as "Rating".
WEIGHT_NAME = re.compile(r"(?i)weight|count|rating")
# A numeric field with at least this median is a timestamp, and not a weight.
MIN_TIMESTAMP_MEDIAN = 1e7


def assign_event_roles(
    sample: FieldSample, schema: InputSchema, settings: ReadSettings, unassigned_names: list[str]
) -> InputSchema:
    """Return `schema` with the format "events" and its user, item, weight and item pattern.

    A weight is inferred only if the user or the item is inferred too.

    Args:
        sample: The sampled fields.
        schema: The input schema with the explicit roles.
        settings: The read settings.
        unassigned_names: The fields that have no explicit role.
    """
    if schema.id_column or settings.label_file:
        raise InputError(
            "the rows of an event log are its users; remove ",
            Setting("id_column"),
            " and ",
            Setting("label_file"),
        )
    if not (schema.user_column and schema.item_column):
        user, item = _infer_user_and_item(sample, schema, unassigned_names)
        other_names = [name for name in unassigned_names if name not in (user, item)]
        weight = schema.weight_column or _infer_weight(sample, other_names, user, item)
        schema = replace(schema, user_column=user, item_column=item, weight_column=weight)
    if settings.item_pattern:
        check_item_pattern(settings.item_pattern)
        schema = replace(schema, item_pattern=settings.item_pattern)
    used_names = set(schema.used_fields)
    ignored_names = [name for name in unassigned_names if name not in used_names]
    return replace(schema, format="events", ignored_fields=tuple(ignored_names))


def _infer_user_and_item(
    sample: FieldSample, schema: InputSchema, names: list[str]
) -> tuple[str, str]:
    """Return the fields with names such as "customer" and "sku", or the first two unnamed ones."""
    user = schema.user_column
    item = schema.item_column
    if sample.has_header_names:
        user = user or _find_unique_match(USER_NAME, names)
        item = item or _find_unique_match(ITEM_NAME, names)
    elif not (user or item) and len(names) >= 2:
        user, item = names[:2]
    if not (user and item):
        raise InputError(
            "pass ",
            Setting("user_column"),
            " and ",
            Setting("item_column"),
            f"; {sample.describe_names()}",
        )
    return user, item


def _infer_weight(sample: FieldSample, names: list[str], user: str, item: str) -> str | None:
    """Return the field with a name such as "rating", or the unnamed field after user and item.

    Raises:
        InputError: If neither exists, but another field could be a weight.
    """
    candidates = [name for name in names if _could_be_weight(sample, name)]
    if not candidates:
        return None
    if sample.has_header_names:
        weight = _find_unique_match(WEIGHT_NAME, candidates)
        if weight:
            return weight
    elif candidates[0] == names[0]:
        return candidates[0]
    raise InputError(
        f"column {candidates[0]} may be a weight. Pass ",
        Setting("weight_column", candidates[0]),
        " if it is, or ",
        Setting("user_column", user),
        " and ",
        Setting("item_column", item),
        " to ignore it",
    )


def _could_be_weight(sample: FieldSample, name: str) -> bool:
    if sample.get_type(name) != "number":
        return False
    values = sample.get_values(name)
    return len(values) > 0 and bool(np.median(values) < MIN_TIMESTAMP_MEDIAN)


def _find_unique_match(pattern: re.Pattern[str], names: list[str]) -> str | None:
    matches = list(filter(pattern.fullmatch, names))
    return matches[0] if len(matches) == 1 else None
