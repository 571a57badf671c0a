"""Selecting the list column, and inferring whether it holds ids, vectors, or ids with values."""

from collections import Counter
from dataclasses import replace

from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError, Message, Setting
from beam_epca.formats import CONTAINER_NAMES
from beam_epca.io.parsers.nested import is_spark_vector_type
from beam_epca.io.parsers.sparse_vectors import inspect_spark_vectors
from beam_epca.io.schema_inference.field_sample import LIST_TYPES, FieldSample, ModelInputSpec
from beam_epca.io.schema_inference.list_sample import ListSample
from beam_epca.io.schema_inference.model_columns import UNNAMED_VALUES, check_vector_length
from beam_epca.settings import ReadSettings

FORMAT_BY_LIST_TYPE = {"ids": "visits", "vector": "table"}
# Two lists with these names are ids and their values. `select` writes the first pair.
PARALLEL_LIST_NAMES = (("ids", "values"), ("indices", "values"))


def assign_list_role(
    sample: FieldSample,
    schema: InputSchema,
    settings: ReadSettings,
    list_names: list[str],
    vector_name: str | None,
    model_spec: ModelInputSpec | None,
) -> InputSchema:
    """Return `schema` with its list column, and the format "visits", "table" or "sparse".

    Args:
        sample: The sampled fields.
        schema: The input schema with the explicit and the prefix roles.
        settings: The read settings.
        list_names: The selected fields that hold lists.
        vector_name: The field that the setting `vector_column` refers to, if any.
        model_spec: The input spec of the model that the rows are read for, if any.
    """
    if not (vector_name or schema.list_column) and tuple(list_names) in PARALLEL_LIST_NAMES:
        schema = replace(schema, list_column=list_names[0], values_column=list_names[1])
    name = vector_name or schema.list_column or _select_list_field(list_names, model_spec)
    vector_length = 0
    if schema.values_column:
        for list_name in (name, schema.values_column):
            _check_holds_lists(sample, list_name, schema.container)
        format_name = "sparse"
    elif sample.get_type(name) == "sparse":
        format_name, vector_length = _infer_sparse_format(sample, name, schema, model_spec)
    else:
        _check_holds_lists(sample, name, schema.container)
        if vector_name or schema.list_column:
            format_name = "table" if vector_name else "visits"
        else:
            format_name = _infer_list_format(sample, name, settings, model_spec)
        if format_name == "table":
            vector_length = _get_vector_length(sample.list_samples.get(name), model_spec)
    schema = replace(schema, format=format_name, list_column=name, vector_length=vector_length)
    used_names = set(schema.used_fields)
    ignored_names = [name for name in sample.names if name not in used_names]
    return replace(schema, ignored_fields=tuple(ignored_names))


def _check_holds_lists(sample: FieldSample, name: str, container: str) -> None:
    # A few Python objects may have None in a field that has lists in others.
    if sample.get_type(name) not in LIST_TYPES and container != "objects":
        raise InputError(
            f"column {name} does not hold lists; select numeric columns with ", Setting("columns")
        )


def _infer_sparse_format(
    sample: FieldSample, name: str, schema: InputSchema, model_spec: ModelInputSpec | None
) -> tuple[str, int]:
    """Return the format and the vector length of a field with the type "sparse"."""
    column = sample.get_column(name)
    if not is_spark_vector_type(column.type):
        return "sparse", 0
    if schema.container == "jsonl":
        raise InputError(f"column {name} has Spark ML vectors, which are read only from Parquet")
    lengths, is_dense = inspect_spark_vectors(column.drop_null())
    lengths = lengths[lengths > 0].astype(int)
    if not len(lengths):
        raise InputError(f"column {name} has no vector in the sampled rows; remove the null rows")
    vector_length = Counter(lengths.tolist()).most_common(1)[0][0]
    if model_spec:
        check_vector_length(vector_length, model_spec.schema)
        is_table = model_spec.schema.format == "table"
    else:
        is_table = bool(is_dense.all())
    return "table" if is_table else "sparse", vector_length


def _select_list_field(list_names: list[str], model_spec: ModelInputSpec | None) -> str:
    """Return the model's list column if it is present, or else the only list field."""
    model_name = model_spec.schema.list_column if model_spec else None
    if model_name is not None and model_name in list_names:
        return model_name
    if not list_names:
        raise InputError(Setting("values_column"), " needs the ids in ", Setting("list_column"))
    if len(list_names) > 1:
        raise InputError(
            f"the columns {', '.join(list_names)} all hold lists. ",
            _describe_list_choices("NAME"),
            ". If one holds the values of another's ids, also pass ",
            Setting("values_column", "NAME"),
        )
    return list_names[0]


def _infer_list_format(
    sample: FieldSample, name: str, settings: ReadSettings, model_spec: ModelInputSpec | None
) -> str:
    """Return the format from the settings, or else the model, or else the sampled lists."""
    if settings.format and settings.format not in CONTAINER_NAMES:
        return settings.format
    if model_spec:
        return _infer_list_format_for_model(name, sample.list_samples[name], model_spec)
    list_type = sample.get_type(name)
    if list_type not in FORMAT_BY_LIST_TYPE:
        raise create_ambiguous_lists_error(name)
    return FORMAT_BY_LIST_TYPE[list_type]


def create_ambiguous_lists_error(name: str) -> InputError:
    """Return the error for a column whose lists of integers may be either ids or vectors."""
    return InputError(
        f"the lists of integers in {name} are ambiguous. ", _describe_list_choices(name)
    )


def _infer_list_format_for_model(
    name: str, list_sample: ListSample, model_spec: ModelInputSpec
) -> str:
    """Return "table" if the model takes these lists as vectors, or "visits" if as ids."""
    model_schema = model_spec.schema
    if model_schema.vector_length:
        is_vector = list_sample.is_numeric or model_schema.format == "table"
        return "table" if is_vector else "visits"
    column_counts = (model_spec.selected_count, len(model_spec.column_names))
    if list_sample.resembles_vectors(column_counts, model_schema.has_non_binary_values):
        raise InputError(
            f"{UNNAMED_VALUES}. If the numbers are ids, pass them as strings, or pass ",
            Setting("list_column", name),
        )
    return "visits"


def _get_vector_length(list_sample: ListSample | None, model_spec: ModelInputSpec | None) -> int:
    if model_spec is None:
        return list_sample.length if list_sample else 0
    if not model_spec.schema.vector_length:
        raise InputError(UNNAMED_VALUES)
    return model_spec.schema.vector_length


def _describe_list_choices(name: str) -> Message:
    return Message(
        "Pass ",
        Setting("list_column", name),
        " if it lists ids, or ",
        Setting("vector_column", name),
        " if it holds values",
    )
