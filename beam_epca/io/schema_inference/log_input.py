"""The input schema of web access logs, whose fields are fixed."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError, Setting
from beam_epca.io.parsers.access_logs import FIELD_PATTERNS, extract_log_fields
from beam_epca.io.schema_inference.context import InferenceContext
from beam_epca.io.schema_inference.field_sample import ModelInputSpec
from beam_epca.io.schema_inference.model_columns import resolve_index_base
from beam_epca.io.schema_inference.typed_input import assign_table_roles
from beam_epca.settings import ReadSettings


def infer_log_schema(context: InferenceContext) -> InputSchema:
    return build_log_schema(context.settings, context.model_spec, context.lines)


def build_log_schema(
    settings: ReadSettings, model_spec: ModelInputSpec | None, sampled_lines: Sequence[str] = ()
) -> InputSchema:
    """Return the schema of requests as events. By default, a client address visits a URL."""
    if settings.format not in (None, "events"):
        raise InputError(
            Setting("format", settings.format), " does not apply to an access log; remove it"
        )
    if model_spec is None or model_spec.schema.container != "log":
        settings = settings.with_defaults(user_column="client", item_column="url")
    requests, _ = extract_log_fields(pa.array(sampled_lines, pa.string()), FIELD_PATTERNS)
    schema = assign_table_roles(requests, "log", replace(settings, format="events"), model_spec)
    return resolve_index_base(replace(schema, ignored_fields=()), settings, model_spec)
