"""The roles that the fields of new input inherit from the input schema of a model."""

from typing import Any

from beam_epca.data.schema import InputSchema
from beam_epca.formats import CONTAINER_NAMES, EVENT_SETTINGS
from beam_epca.io.schema_inference.field_sample import FieldSample
from beam_epca.settings import ReadSettings


def inherit_model_roles(
    settings: ReadSettings, model_schema: InputSchema, sample: FieldSample
) -> ReadSettings:
    """Return `settings` with the model's roles as defaults, where they apply to `sample`."""
    defaults: dict[str, Any] = {
        "counts": model_schema.counts,
        "skip_fields": model_schema.skipped_field_count if model_schema.vector_length else 0,
        **_get_model_prefix_roles(settings, model_schema, sample),
        **_get_model_list_role(settings, model_schema, sample),
    }
    if model_schema.format == "events" and _may_be_events(settings, model_schema, sample):
        defaults |= {role: getattr(model_schema, role) for role in EVENT_SETTINGS}
        if settings.item_column in (None, model_schema.item_column):
            defaults["item_pattern"] = model_schema.item_pattern
    return settings.with_defaults(**defaults)


def _may_be_events(settings: ReadSettings, model_schema: InputSchema, sample: FieldSample) -> bool:
    """Return whether `sample` can have events, like the input of the model."""
    if settings.format not in (None, "events", *CONTAINER_NAMES):
        return False
    if sample.has_list_fields or settings.vector_column:
        return False
    has_item = (settings.item_column or model_schema.item_column) in sample.index_by_name
    return has_item or "sparse" not in sample.field_types


def _get_model_prefix_roles(
    settings: ReadSettings, model_schema: InputSchema, sample: FieldSample
) -> dict[str, str]:
    """Return the model's id and label columns, if `sample` has them and `settings` allow them."""
    model_has_names = model_schema.container != "text" or bool(model_schema.header)
    # A position does not identify a named field, and a name does not identify an unnamed one.
    if model_has_names != sample.has_header_names:
        return {}
    roles = {}
    if settings.has_id is not False:
        roles["id_column"] = model_schema.id_column
    if settings.has_label is not False and not settings.label_file:
        roles["label_column"] = model_schema.label_column
    return {role: name for role, name in roles.items() if name and name in sample.index_by_name}


def _get_model_list_role(
    settings: ReadSettings, model_schema: InputSchema, sample: FieldSample
) -> dict[str, str]:
    """Return the model's list column, if `sample` has it and `settings` select no other values."""
    name = model_schema.list_column
    if name is None or name not in sample.index_by_name:
        return {}
    if settings.columns or settings.list_column or settings.vector_column or settings.item_column:
        return {}
    if model_schema.format == "table" or sample.get_type(name) == "sparse":
        return {"vector_column": name}
    if model_schema.values_column:
        return {"list_column": name, "values_column": model_schema.values_column}
    # `assign_list_role` must inspect sampled lists, which may be vectors where the model had ids.
    if name in sample.list_samples:
        return {}
    return {"list_column": name}
