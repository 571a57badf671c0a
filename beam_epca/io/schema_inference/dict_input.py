"""Distinguishing Python dicts from id to value from the records of a table."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.ids import format_values
from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError, Setting
from beam_epca.formats import EVENT_SETTINGS
from beam_epca.io.parsers.nested import flatten_lists
from beam_epca.io.parsers.numbers import is_numeric_type
from beam_epca.io.parsers.objects import DICT_FIELD, build_dict_batch, create_field_mismatch_error
from beam_epca.io.schema_inference.field_sample import USER_NAME
from beam_epca.io.schema_inference.role_checks import ID_NAME, LABEL_NAME
from beam_epca.io.schema_inference.typed_input import infer_table_schema
from beam_epca.settings import ReadSettings

# Records that have, on average, this fraction of all their keys are a table with a few gaps.
MIN_TABLE_KEY_FRACTION = 0.9
# These read settings name the fields with the values, so the keys of a record are not ids.
VALUE_SETTINGS = ("columns", "list_column", "values_column", "vector_column", *EVENT_SETTINGS)


def list_dict_role_fields(settings: ReadSettings) -> list[str] | None:
    """Return the keys of a dict that are not ids, or None if `settings` rule out such dicts."""
    if settings.format or any(getattr(settings, name) for name in VALUE_SETTINGS):
        return None
    roles = [settings.id_column, settings.label_column, settings.time_column]
    return list(dict.fromkeys([*filter(None, roles), *(settings.passthrough or ())]))


def convert_to_dict_table(table: pa.Table, role_fields: list[str] | None) -> pa.Table:
    """Return `table` with its values in `DICT_FIELD`, as if its rows had different keys."""
    if DICT_FIELD in table.column_names:
        return table
    return pa.table(build_dict_batch(table.to_pylist(), role_fields))


def align_dict_table(table: pa.Table, schema: InputSchema, settings: ReadSettings) -> pa.Table:
    """Return one batch of objects in the form that `schema`, the job's or a model's, implies.

    The `{id: value}` dicts of a batch can have the same keys by chance, and so resemble a table.

    Raises:
        InputError: If `schema` is that of a table, and the objects have different keys.
    """
    if schema.format == "table" and DICT_FIELD in table.column_names:
        raise create_field_mismatch_error()
    role_fields = list_dict_role_fields(settings)
    if role_fields is None:
        return table
    value_types = [field.type for field in table.schema if field.name not in role_fields]
    lacks_items = schema.format == "events" and schema.item_column not in table.column_names
    if schema.list_column == DICT_FIELD and not any(map(pa.types.is_nested, value_types)):
        return convert_to_dict_table(table, role_fields)
    if lacks_items and all(map(is_numeric_type, value_types)):
        return convert_to_dict_table(table, role_fields)
    return table


def infer_object_schema(sample: pa.Table, settings: ReadSettings) -> InputSchema:
    """Return the input schema of Python objects.

    Raises:
        InputError: As `infer_table_schema`, or if dicts with different keys resemble a table.
    """
    if DICT_FIELD in sample.column_names:
        entries, _ = flatten_lists(sample[DICT_FIELD])
        keys, counts = pc.value_counts(format_values(entries.field("key"))).flatten()
        if len(entries) >= MIN_TABLE_KEY_FRACTION * len(keys) * len(sample):
            raise create_field_mismatch_error()
        for key in keys.filter(np.asarray(counts) == len(sample)).to_pylist():
            _check_is_not_role(key)
    return infer_table_schema(sample, "objects", settings)


def _check_is_not_role(key: str) -> None:
    """Raise `InputError` if a key that every dict has is named like a row id or a label."""
    is_id = ID_NAME.fullmatch(key) or USER_NAME.fullmatch(key)
    if is_id or LABEL_NAME.fullmatch(key):
        role = "id" if is_id else "label"
        raise InputError(
            f"the key {key!r} looks like a row's {role}. Pass ",
            Setting(f"{role}_column", key),
            " if it is one, or else pass each row as a (key, dict) pair",
        )
