"""Assigning a role to each field: row id, label, event field, list or numeric feature."""

from collections import Counter
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from beam_epca.data.schema import ROLE_FIELDS, InputSchema
from beam_epca.errors import InputError, Setting
from beam_epca.io.parsers.objects import KEY_FIELD, LIST_FIELD
from beam_epca.io.schema_inference.event_roles import assign_event_roles
from beam_epca.io.schema_inference.field_sample import LIST_TYPES, FieldSample, ModelInputSpec
from beam_epca.io.schema_inference.format_detection import get_implied_format
from beam_epca.io.schema_inference.list_roles import assign_list_role
from beam_epca.io.schema_inference.model_columns import UNNAMED_VALUES
from beam_epca.io.schema_inference.model_roles import inherit_model_roles
from beam_epca.io.schema_inference.numeric_roles import assign_numeric_roles
from beam_epca.io.schema_inference.passthrough_roles import (
    add_passthrough_fields,
    resolve_passthrough_names,
)
from beam_epca.io.schema_inference.role_checks import starts_with_binary_label
from beam_epca.io.score_files import OPTIONAL_SCORE_COLUMNS, ROW_SCHEMA
from beam_epca.settings import ReadSettings


def assign_roles(
    sample: FieldSample,
    schema: InputSchema,
    settings: ReadSettings,
    model_spec: ModelInputSpec | None = None,
) -> InputSchema:
    """Return `schema` with its format and the role of each field.

    Args:
        sample: The sampled fields.
        schema: The input schema so far: the container and, for text, the dialect.
        settings: The read settings.
        model_spec: If given, its roles are the defaults, and its columns are the features.

    Raises:
        InputError: If a setting matches no field, or the role of a field is ambiguous.
    """
    model_schema = model_spec.schema if model_spec else None
    passthrough_names = resolve_passthrough_names(sample, settings, model_schema)
    if model_schema:
        settings = inherit_model_roles(settings, model_schema, sample)
    schema = _assign_roles(sample, schema, settings, model_spec, passthrough_names)
    return add_passthrough_fields(sample, schema, passthrough_names, settings, model_schema)


def _assign_roles(
    sample: FieldSample,
    schema: InputSchema,
    settings: ReadSettings,
    model_spec: ModelInputSpec | None,
    passthrough_names: list[str],
) -> InputSchema:
    is_events = get_implied_format(settings) == "events" or bool(settings.user_column)
    metadata_names = [] if is_events else _find_metadata_fields(sample, schema)
    settings = _add_metadata_roles(settings, metadata_names)
    roles = _resolve_explicit_roles(sample, settings)
    schema = replace(schema, fields=tuple(sample.names), counts=bool(settings.counts), **roles)
    assigned_names = {sample.resolve_name(settings.time_column, "time_column"), *roles.values()}
    unassigned_names = [name for name in sample.names if name not in assigned_names]
    if is_events or schema.item_column:
        return assign_event_roles(sample, schema, settings, unassigned_names)
    if schema.weight_column:
        raise InputError(
            Setting("weight_column"),
            " is for events; add ",
            Setting("user_column"),
            " and ",
            Setting("item_column"),
        )

    schema, value_names = _assign_prefix_roles(
        sample, schema, settings, unassigned_names, model_spec
    )
    excluded_names = _list_excluded_fields(
        sample, [*metadata_names, *passthrough_names], settings, model_spec
    )
    value_names = [name for name in value_names if name not in excluded_names]
    selected_names = _select_columns(sample, value_names, settings)
    list_names = _find_list_fields(sample, selected_names, model_spec)
    vector_name = sample.resolve_name(settings.vector_column, "vector_column")
    if list_names or vector_name or schema.list_column or schema.values_column:
        return assign_list_role(sample, schema, settings, list_names, vector_name, model_spec)
    return assign_numeric_roles(sample, schema, settings, value_names, selected_names, model_spec)


def _find_metadata_fields(sample: FieldSample, schema: InputSchema) -> list[str]:
    """Return the fields that are not features in a `(key, ids)` pair, or in a job's output."""
    if schema.container == "objects" and sample.names == [KEY_FIELD, LIST_FIELD]:
        return [KEY_FIELD]
    is_job_output = all(name in sample.index_by_name for name in ROW_SCHEMA.names)
    return [*ROW_SCHEMA.names, *OPTIONAL_SCORE_COLUMNS] if is_job_output else []


def _add_metadata_roles(settings: ReadSettings, metadata_names: list[str]) -> ReadSettings:
    """Return `settings` with the row id and the label among `metadata_names` as defaults."""
    assigned_names = {getattr(settings, role) for role in ROLE_FIELDS}
    names = [name for name in metadata_names if name not in assigned_names]
    if settings.has_id is not False:
        id_column = next((name for name in names if name in (KEY_FIELD, "row_id")), None)
        settings = settings.with_defaults(id_column=id_column)
    if "label" in names and settings.has_label is not False and not settings.label_file:
        settings = settings.with_defaults(label_column="label")
    return settings


def _list_excluded_fields(
    sample: FieldSample, names: list[str], settings: ReadSettings, model_spec: ModelInputSpec | None
) -> set[str]:
    """Return `names`, except those that `columns` has exactly, or that are the model's features."""
    excluded_names = set(names) - set(settings.columns or ())
    if excluded_names and model_spec and model_spec.has_named_table_columns:
        excluded_names -= set(model_spec.column_names.to_pylist())
    list_names = set(sample.list_samples)
    # The only list is still the row.
    return excluded_names - list_names if len(list_names) == 1 else excluded_names


def _resolve_explicit_roles(sample: FieldSample, settings: ReadSettings) -> dict[str, Any]:
    """Return the field name, or None, for each of `ROLE_FIELDS`."""
    roles = {role: sample.resolve_name(getattr(settings, role), role) for role in ROLE_FIELDS}
    names = [name for name in roles.values() if name]
    if len(set(names)) < len(names):
        repeated_name, _ = Counter(names).most_common(1)[0]
        raise InputError(f"column {repeated_name} is assigned two roles")
    return roles


def _assign_prefix_roles(
    sample: FieldSample,
    schema: InputSchema,
    settings: ReadSettings,
    unassigned_names: list[str],
    model_spec: ModelInputSpec | None,
) -> tuple[InputSchema, list[str]]:
    """Assign the first fields to the row id, the label and `skip_fields`, in that order.

    Returns:
        The updated schema, and the names of the remaining fields.
    """
    names = list(unassigned_names)
    has_id = settings.has_id
    if has_id is None:
        has_id = _has_unnamed_index_column(sample, schema, names)
    id_column = schema.id_column
    if has_id and not id_column and names:
        id_column = names.pop(0)

    has_label = settings.has_label
    if has_label is None and not (model_spec or settings.columns or settings.label_file):
        has_label = starts_with_binary_label(sample, names, negative_label=-1)
    label_column = schema.label_column
    if has_label and not label_column and names:
        label_column = names.pop(0)

    skip_fields = settings.skip_fields or 0
    schema = replace(
        schema,
        id_column=id_column,
        label_column=label_column,
        has_id=bool(id_column),
        has_label=bool(label_column),
        skipped_field_count=skip_fields,
    )
    return schema, names[skip_fields:]


def _has_unnamed_index_column(
    sample: FieldSample, schema: InputSchema, unassigned_names: list[str]
) -> bool:
    """Return whether the header starts like ",x,y", which is how pandas and R write row names."""
    if not schema.header or sample.header_names[0]:
        return False
    return sample.names[0] in unassigned_names


def _select_columns(sample: FieldSample, names: list[str], settings: ReadSettings) -> list[str]:
    """Return the `names` that match the setting `columns`, exactly or else as a glob pattern."""
    if settings.columns is None:
        return names
    selected_names: set[str] = set()
    for pattern in settings.columns:
        if pattern in sample.index_by_name:
            matches = [name for name in names if name == pattern]
        else:
            matches = [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise InputError(
                Setting("columns", pattern), f" matches no column; {sample.describe_names(pattern)}"
            )
        selected_names.update(matches)
    return [name for name in names if name in selected_names]


def _find_list_fields(
    sample: FieldSample, names: list[str], model_spec: ModelInputSpec | None
) -> list[str]:
    """Return the `names` that hold lists or, if they are the only numbers, ids with values.

    A model of named table columns cannot use any.
    """
    if model_spec and model_spec.has_named_table_columns:
        if sample.names == [LIST_FIELD] and sample.list_samples:
            raise InputError(UNNAMED_VALUES)
        return []
    list_names = [name for name in names if sample.get_type(name) in LIST_TYPES]
    if list_names or any(sample.get_type(name) == "number" for name in names):
        return list_names
    return [name for name in names if sample.get_type(name) == "sparse"]
