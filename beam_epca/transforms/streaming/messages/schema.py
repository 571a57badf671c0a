"""The input schema of a message, from the settings, the model and that message alone."""

import unicodedata
from dataclasses import replace
from types import NoneType
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError, Setting
from beam_epca.formats import FIELD_SETTINGS
from beam_epca.io.parsers.mixed_records import ARROW_TYPES, NUMBER_TYPES
from beam_epca.io.parsers.objects import build_array
from beam_epca.io.parsers.passthrough import find_common_type
from beam_epca.io.schema_inference.applicability import TEXT_SETTINGS, check_settings_apply
from beam_epca.io.schema_inference.field_sample import ModelInputSpec
from beam_epca.io.schema_inference.format_detection import get_implied_format
from beam_epca.io.schema_inference.list_roles import create_ambiguous_lists_error
from beam_epca.io.schema_inference.list_sample import MIN_SPARSE_ZERO_FRACTION, ListSample
from beam_epca.io.schema_inference.log_input import build_log_schema
from beam_epca.io.schema_inference.model_columns import resolve_index_base
from beam_epca.io.schema_inference.role_checks import TIME_NAME
from beam_epca.io.schema_inference.typed_input import infer_table_schema
from beam_epca.settings import ReadSettings

# The settings for the fields of a line that default to those of the model.
INHERITED_LINE_SETTINGS = ("delimiter", "has_id", "has_label", "skip_fields")
# Null counts as a number, so that a missing value does not change the features of a record.
KIND_BY_TYPE = {
    NoneType: "number",
    bool: "number",
    int: "number",
    float: "number",
    str: "text",
    dict: "nested",
}
EXAMPLE_BY_KIND = {"number": 1, "text": "a", "nested": {"a": 1}}
MAX_SAMPLED_LISTS = 1000


class ListKind(NamedTuple):
    """The properties of a list that determine whether it holds ids or a vector.

    Attributes:
        length: The number of elements.
        example: A representative element. For numbers, it is 0.5 if one has a fraction, else 0 if
            most are zero, and else 1. It is an `int` only if all numbers are.
        is_float: Whether `example` is a float, since 1.0 and 1 compare equal.
        is_distinct: Whether the elements are distinct integers, of which few are zero.
    """

    length: int
    example: str | float
    is_float: bool = False
    is_distinct: bool = False


# The field names of a record, and the kind of each value. Schema inference uses nothing else.
Signature: TypeAlias = tuple[tuple[str, ...], tuple[str | ListKind, ...]]


def build_line_schema(settings: ReadSettings, input_spec: ModelInputSpec | None) -> InputSchema:
    """Return the input schema of text lines, from the settings and else from the model.

    Raises:
        InputError: If the settings or the model do not allow text lines.
    """
    is_log_model = input_spec is not None and input_spec.schema.container == "log"
    if (is_log_model or settings.item_pattern) and not settings.time_column:
        return build_log_schema(settings, input_spec)
    schema = _inherit_line_schema(settings, input_spec)
    # One stream may contain both lines and records, and each ignores the other's settings.
    check_settings_apply(_clear_settings(settings, FIELD_SETTINGS), schema.format, "text")
    return resolve_index_base(schema, settings, input_spec)


def get_signature(record: dict[str, Any]) -> Signature:
    """Return the signature of `record`, whose sequences must be of type `list`."""
    kinds = [KIND_BY_TYPE.get(type(value)) or _classify_value(value) for value in record.values()]
    return tuple(record), tuple(kinds)


def infer_record_schema(
    signature: Signature, settings: ReadSettings, input_spec: ModelInputSpec | None
) -> InputSchema:
    """Return the input schema of all records with `signature`.

    Raises:
        InputError: If such a record contradicts the settings or the model, or is ambiguous.
    """
    names, kinds = signature
    if not names:
        raise InputError("has no fields")
    if len({unicodedata.normalize("NFC", name) for name in names}) < len(names):
        raise InputError("has two field names that differ only in Unicode normalization")
    examples = [_build_example(name, kind) for name, kind in zip(names, kinds, strict=True)]
    table = pa.table([build_array([example]) for example in examples], names)
    record_settings = _clear_settings(settings, TEXT_SETTINGS)
    schema = infer_table_schema(table, "objects", record_settings, input_spec)
    if schema.format == "table" and schema.list_column and not schema.vector_length:
        raise InputError(f"has no list of numbers in {schema.list_column}")
    if schema.columns and input_spec is None:
        # One record is too small a sample to infer which fields are numeric.
        if not settings.columns:
            raise InputError(
                "has no list of ids; name its numeric fields with ", Setting("columns")
            )
        selected_names = {*schema.columns, *schema.ignored_fields}
        columns = tuple(name for name in schema.fields if name in selected_names)
        schema = replace(schema, columns=columns, ignored_fields=())
    return schema


def check_lists_hold_ids(
    records: list[dict[str, Any]],
    schema: InputSchema,
    settings: ReadSettings,
    input_spec: ModelInputSpec | None,
) -> None:
    """Raise `InputError` if the lists that each of `records` suggests are ids may be vectors.

    One list of integers resembles ids. Only the equal length of many reveals vectors.
    """
    name = schema.list_column
    is_inferred = input_spec is None and not (settings.list_column or settings.format)
    if not is_inferred or name is None or schema.format != "visits":
        return
    try:
        lists = pa.array([record[name] for record in records[:MAX_SAMPLED_LISTS]])
    except (pa.ArrowException, OverflowError, UnicodeError):
        # Values of mixed types, or of no Arrow type, are not vectors.
        return
    is_integer = pa.types.is_list(lists.type) and pa.types.is_integer(lists.type.value_type)
    if is_integer and ListSample.from_lists(lists).infer_list_type() == "ambiguous":
        raise create_ambiguous_lists_error(name)


def set_passthrough_types(records: list[dict[str, Any]], schema: InputSchema) -> InputSchema:
    """Return `schema` with the types of the passthrough values of `records`."""
    fields = []
    for name in schema.passthrough_names:
        value_types = {type(record[name]) for record in records} - {NoneType}
        data_types = [ARROW_TYPES.get(value_type, pa.string()) for value_type in value_types]
        fields.append(pa.field(name, find_common_type(data_types)))
    return replace(schema, passthrough=tuple(fields))


def _inherit_line_schema(settings: ReadSettings, input_spec: ModelInputSpec | None) -> InputSchema:
    model_schema = input_spec.schema if input_spec else InputSchema()
    line_format = get_implied_format(settings) or model_schema.format
    if line_format not in ("visits", "svmlight") or settings.time_column:
        raise InputError("is a line of text, but named fields require a JSON object")
    settings = settings.with_defaults(counts=model_schema.counts, spmf=model_schema.spmf)

    is_model_format = model_schema.container == "text" and model_schema.format == line_format
    if input_spec is None or not is_model_format:
        settings = settings.with_defaults(has_label=line_format == "svmlight")
        return replace(InputSchema.from_settings(settings), format=line_format)

    overridable_names = (*INHERITED_LINE_SETTINGS, "lead_delimiter")
    if all(getattr(settings, name) is None for name in overridable_names):
        return replace(model_schema, counts=bool(settings.counts), spmf=bool(settings.spmf))

    labels = model_schema.labels if settings.has_label is None else None
    model_defaults = {name: getattr(model_schema, name) for name in INHERITED_LINE_SETTINGS}
    schema = InputSchema.from_settings(settings.with_defaults(**model_defaults))
    return replace(schema, format=line_format, labels=labels)


def _clear_settings(settings: ReadSettings, names: tuple[str, ...]) -> ReadSettings:
    """Return a copy of `settings` in which the fields `names` are None."""
    cleared_fields: dict[str, Any] = dict.fromkeys(names)
    return replace(settings, **cleared_fields)


def _classify_value(value: Any) -> str | ListKind:
    has_pairs = type(value) is list and bool(value) and isinstance(value[0], tuple | dict)
    if type(value) is list and not has_pairs:
        return _classify_list(value)
    if has_pairs or isinstance(value, dict):
        return "nested"
    return "number" if isinstance(value, NUMBER_TYPES) else "text"


def _classify_list(values: list[Any]) -> ListKind:
    length = len(values)
    value_types = set(map(type, values))
    if NoneType in value_types:
        value_types.remove(NoneType)
        values = [value for value in values if value is not None]
    if not value_types <= {int, float, bool} or not value_types:
        return ListKind(length, "a")
    if bool in value_types or (float in value_types and any(value % 1 for value in values)):
        return ListKind(length, 0.5, is_float=True)
    number_type = float if float in value_types else int
    if values.count(0) >= MIN_SPARSE_ZERO_FRACTION * length:
        return ListKind(length, number_type(0), number_type is float)
    return ListKind(length, number_type(1), number_type is float, len(set(values)) == len(values))


def _build_example(name: str, kind: str | ListKind) -> Any:
    """Return a value of the field `name` that has this `kind`."""
    if isinstance(kind, ListKind):
        if kind.is_distinct:
            return [kind.example * number for number in range(1, kind.length + 1)]
        return [kind.example] * kind.length
    if kind == "number" and TIME_NAME.fullmatch(name):
        # A field without values is not a candidate for the weight of an event.
        return float("nan")
    return EXAMPLE_BY_KIND[kind]
