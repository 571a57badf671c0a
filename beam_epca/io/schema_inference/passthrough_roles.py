"""Selecting the passthrough fields, and the types that they have in the scores."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.ids import remove_float_suffix
from beam_epca.data.schema import LINE_CONTAINERS, InputSchema
from beam_epca.data.strings import normalize_strings
from beam_epca.errors import InputError, Setting
from beam_epca.io.parsers.objects import MIXED_NUMERIC_TYPE
from beam_epca.io.parsers.passthrough import infer_text_type
from beam_epca.io.schema_inference.field_sample import FieldSample
from beam_epca.settings import ReadSettings


def resolve_passthrough_names(
    sample: FieldSample, settings: ReadSettings, model_schema: InputSchema | None
) -> list[str]:
    """Return the fields that the setting names or else, of the model's, those that `sample` has."""
    if settings.passthrough is None:
        model_names = model_schema.passthrough_names if model_schema else []
        return [name for name in model_names if name in sample.index_by_name]
    names = (sample.resolve_name(name, "passthrough") for name in settings.passthrough)
    return list(dict.fromkeys(filter(None, names)))


def add_passthrough_fields(
    sample: FieldSample,
    schema: InputSchema,
    names: list[str],
    settings: ReadSettings,
    model_schema: InputSchema | None,
) -> InputSchema:
    """Return `schema`, which has all other roles, with the passthrough fields `names`.

    Raises:
        InputError: If a field of events is not the user, or one of JSON Lines is not a scalar.
    """
    if schema.format == "events":
        other_names = [name for name in names if name != schema.user_column]
        if other_names and settings.passthrough:
            raise InputError(
                Setting("passthrough", other_names[0]),
                " has a value for each event, but a row is a user; only the user column "
                f"{schema.user_column} can be copied",
            )
        names = [name for name in names if name == schema.user_column]
    model_types = (
        {field.name: field.type for field in model_schema.passthrough} if model_schema else {}
    )
    fields = [
        pa.field(name, _infer_type(sample, name, schema, model_types.get(name))) for name in names
    ]
    ignored_names = [name for name in schema.ignored_fields if name not in names]
    return replace(schema, passthrough=tuple(fields), ignored_fields=tuple(ignored_names))


def _infer_type(
    sample: FieldSample, name: str, schema: InputSchema, model_type: pa.DataType | None
) -> pa.DataType:
    column = sample.get_column(name)
    data_type = column.type
    if schema.container == "jsonl" and pa.types.is_nested(data_type):
        raise InputError(
            Setting("passthrough", name),
            " has lists or objects, but only numbers, booleans and strings of JSON can be copied",
        )
    # A small batch of string ids may have only numbers.
    if schema.container in LINE_CONTAINERS and model_type == pa.string():
        return model_type
    if schema.container == "log" and column.null_count == len(column):
        data_type = pa.null()
    elif schema.container in ("text", "log") and data_type == pa.string():
        texts = normalize_strings(column)
        # A concatenation of files repeats the header.
        texts = texts.filter(pc.not_equal(texts, name if schema.header else ""))
        if schema.format == "events":
            data_type = infer_text_type(remove_float_suffix(texts))
            return data_type if data_type == pa.int64() else pa.string()
        return infer_text_type(texts, schema.decimal)
    if pa.types.is_dictionary(data_type):
        return data_type.value_type
    if data_type == pa.null():
        return pa.string() if model_type in (None, pa.null()) else model_type
    if schema.container != "parquet" and (data_type, model_type) == (pa.int64(), pa.float64()):
        return model_type
    is_mixed = data_type == MIXED_NUMERIC_TYPE and schema.container != "parquet"
    return pa.string() if is_mixed else data_type
