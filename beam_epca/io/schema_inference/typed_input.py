"""Inferring the input schema of fields with names and types, from an Arrow table."""

from dataclasses import replace

import pyarrow as pa

from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError, Setting
from beam_epca.formats import INPUT_FORMATS
from beam_epca.io.parsers.nested import is_entry_type, unwrap_lists
from beam_epca.io.parsers.numbers import is_numeric_type
from beam_epca.io.parsers.tables import parse_table
from beam_epca.io.schema_inference.applicability import check_settings_apply
from beam_epca.io.schema_inference.field_roles import assign_roles
from beam_epca.io.schema_inference.field_sample import FieldSample, ModelInputSpec
from beam_epca.io.schema_inference.format_detection import (
    check_table_is_unambiguous,
    get_implied_format,
)
from beam_epca.io.schema_inference.model_columns import needs_index_base, resolve_index_base
from beam_epca.io.schema_inference.sampling import DEFAULT_LIMITS
from beam_epca.io.schema_inference.unsupported_syntax import check_id_syntax
from beam_epca.settings import ReadSettings


def infer_table_schema(
    table: pa.Table,
    container: str,
    settings: ReadSettings,
    model_spec: ModelInputSpec | None = None,
) -> InputSchema:
    """Infer the input schema of rows in memory.

    Args:
        table: The rows, of which the first are sampled.
        container: The origin of the rows, such as "objects".
        settings: The read settings. Those that are None are inferred.
        model_spec: The input spec of the model that the rows are read for, if any.

    Raises:
        InputError: If the fields are ambiguous, or contradict `settings` or the model.
    """
    schema = assign_table_roles(table[: DEFAULT_LIMITS.line_count], container, settings, model_spec)
    lacks_index_base = settings.zero_based is None and needs_index_base(schema, model_spec)
    if lacks_index_base and schema.list_column and not _has_numeric_ids(table, schema):
        # Strings are the model's column names, which start at 1.
        settings = replace(settings, zero_based=False)
    return resolve_index_base(schema, settings, model_spec)


def check_sampled_rows(
    path: str,
    table: pa.Table,
    schema: InputSchema,
    settings: ReadSettings,
    model_spec: ModelInputSpec | None,
) -> InputSchema:
    """Check the ids in `table`, a sample of `path`, and return `schema` with its index base."""
    sampled_ids = None
    if schema.format != "table":
        rows, _ = parse_table(table, schema)
        check_id_syntax(path, rows, schema, settings, model_spec)
        sampled_ids = rows.names
    return resolve_index_base(schema, settings, model_spec, sampled_ids)


def _has_numeric_ids(table: pa.Table, schema: InputSchema) -> bool:
    data_type = unwrap_lists(table[schema.list_column][:0].combine_chunks()).type
    id_type = getattr(data_type, "value_type", pa.null())
    return is_numeric_type(id_type[0].type if is_entry_type(id_type) else id_type)


def assign_table_roles(
    table: pa.Table, container: str, settings: ReadSettings, model_spec: ModelInputSpec | None
) -> InputSchema:
    """Return the input schema of the sampled `table`, without an index base."""
    if settings.format in INPUT_FORMATS:
        if INPUT_FORMATS[settings.format].is_text_only:
            raise InputError(
                Setting("format", settings.format),
                " is for text, and this input has named fields; remove it",
            )
        check_settings_apply(settings, settings.format, container)
    fields = FieldSample.from_table(table, is_from_objects=container in ("objects", "jsonl"))
    if not (get_implied_format(settings) or settings.vector_column or model_spec):
        by_name_only = container == "objects" or bool(settings.format)
        check_table_is_unambiguous(fields, by_name_only)
    schema = InputSchema(
        container=container,
        encoding=settings.encoding or InputSchema.encoding,
        skip_lines=settings.skip_lines or 0,
    )
    schema = assign_roles(fields, schema, settings, model_spec)
    # The roles determine the final format, and may include a weight that the user did not name.
    settings = settings.with_defaults(weight_column=schema.weight_column)
    check_settings_apply(settings, schema.format, container)
    return schema
