"""Selecting the numeric fields of a table that are its feature columns."""

import re
import unicodedata
from dataclasses import replace

import pyarrow as pa

from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError, Setting
from beam_epca.io.schema_inference.field_sample import FieldSample, ModelInputSpec
from beam_epca.io.schema_inference.model_columns import check_default_labels, check_vector_length
from beam_epca.io.schema_inference.role_checks import check_no_undeclared_roles
from beam_epca.settings import ReadSettings

# pandas saves its index under these names, again each time that a file is read and saved.
PANDAS_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__")


def assign_numeric_roles(
    sample: FieldSample,
    schema: InputSchema,
    settings: ReadSettings,
    value_names: list[str],
    selected_names: list[str],
    model_spec: ModelInputSpec | None,
) -> InputSchema:
    """Return `schema` with the format "table" and its feature columns.

    Args:
        sample: The sampled fields.
        schema: The input schema with the explicit and the prefix roles.
        settings: The read settings.
        value_names: The fields that have no role and are not skipped.
        selected_names: The `value_names` that the setting `columns` selects.
        model_spec: The input spec of the model that the rows are read for, if any.
    """
    if settings.format == "visits":
        raise InputError(
            "no column holds lists of ids, which ", Setting("format", "visits"), " requires"
        )
    column_by_field, vector_length = _map_fields_to_columns(sample, value_names, model_spec)
    if model_spec and not vector_length:
        numeric_names = _filter_numeric(sample, selected_names)
        check_default_labels(pa.array(numeric_names, pa.string()), model_spec)

    if model_spec and model_spec.schema.format == "table":
        feature_names = _select_model_features(sample, column_by_field, model_spec)
    elif model_spec and vector_length:
        feature_names = list(column_by_field)
    else:
        feature_names = _select_numeric_features(sample, selected_names)
        if settings.columns is None and not model_spec:
            feature_names = _drop_pandas_index(feature_names, schema)
            check_no_undeclared_roles(sample, schema, settings, feature_names)

    used_names = set(feature_names)
    return replace(
        schema,
        format="table",
        columns=tuple(feature_names),
        vector_length=vector_length,
        column_positions=_get_column_positions(feature_names, column_by_field, vector_length),
        ignored_fields=tuple(name for name in selected_names if name not in used_names),
    )


def _map_fields_to_columns(
    sample: FieldSample, value_names: list[str], model_spec: ModelInputSpec | None
) -> tuple[dict[str, str], int]:
    """Return the matrix column name of each field, and the vector length.

    Positional columns are named "1" to the vector length. Named columns give a length of 0.
    """
    if value_names and not sample.has_header_names:
        if model_spec:
            check_vector_length(len(value_names), model_spec.schema)
        column_by_field = {name: str(position) for position, name in enumerate(value_names, 1)}
        return column_by_field, len(value_names)
    if model_spec and model_spec.schema.vector_length:
        vector_length = model_spec.schema.vector_length
        return _map_index_names(sample, value_names, vector_length), vector_length
    return {name: unicodedata.normalize("NFC", name) for name in value_names}, 0


def _map_index_names(sample: FieldSample, names: list[str], vector_length: int) -> dict[str, str]:
    """Map fields that are named by index, from 0 or from 1, to the columns of a positional model.

    For example, the names "0", "1", "2" map to "1", "2", "3".
    """
    first_index = 0 if "0" in names else 1
    index_names = [name for name in names if name.isdecimal() and name == str(int(name))]
    if sorted(map(int, index_names)) != list(range(first_index, first_index + vector_length)):
        raise InputError(
            f"the model's {vector_length:,} columns have no names, so a table must name all of "
            f"them by index, from 0 or from 1; {sample.describe_names()}. Or pass rows without "
            "column names"
        )
    return {name: str(int(name) + 1 - first_index) for name in index_names}


def _select_model_features(
    sample: FieldSample, column_by_field: dict[str, str], model_spec: ModelInputSpec
) -> list[str]:
    """Return the fields that are columns of the model, which must include all that it uses."""
    input_columns = set(column_by_field.values())
    missing_columns = [
        column for column in model_spec.selected_names.to_pylist() if column not in input_columns
    ]
    if missing_columns:
        raise InputError(
            f"the input lacks {len(missing_columns):,} of the model's columns, such as "
            f"{missing_columns[0]!r}; {sample.describe_names(missing_columns[0])}. Columns are "
            "matched by name, so rename or add them"
        )
    model_columns = set(model_spec.column_names.to_pylist())
    return [name for name, column in column_by_field.items() if column in model_columns]


def _select_numeric_features(sample: FieldSample, names: list[str]) -> list[str]:
    """Return the numeric fields among `names`, or raise `InputError` if there is none."""
    _check_no_unparsable_features(sample, names)
    numeric_names = _filter_numeric(sample, names)
    if not numeric_names:
        raise InputError(
            f"no column holds numbers; {sample.describe_names()}. For an event log, pass ",
            Setting("user_column"),
            " and ",
            Setting("item_column"),
            "; for lists of ids, ",
            Setting("format", "visits"),
        )
    return numeric_names


def _check_no_unparsable_features(sample: FieldSample, names: list[str]) -> None:
    """Raise `InputError` for a field such as "5%" or "[1, 2]", instead of ignoring it as text."""
    for name in names:
        if sample.get_type(name) == "unit":
            raise InputError(
                f"column {name} has numbers written like 5%, $5, (5) or 5-; save them as plain "
                "numbers, or select the other columns with ",
                Setting("columns"),
            )
    for name in names:
        if sample.get_type(name) == "sparse":
            raise InputError(
                f"column {name} holds a vector or a map, and other columns hold numbers. Pass ",
                Setting("vector_column", name),
                " to read it, or select the other columns with ",
                Setting("columns"),
            )
        if sample.get_type(name) == "nested":
            raise InputError(
                f"column {name} holds nested values, such as a struct or a list in brackets, which "
                "cannot be read. Save them as numeric columns, or as a list or a map of numbers in "
                "Parquet; if they are not features, select the feature columns with ",
                Setting("columns"),
            )


def _filter_numeric(sample: FieldSample, names: list[str]) -> list[str]:
    return [name for name in names if sample.get_type(name) == "number"]


def _drop_pandas_index(names: list[str], schema: InputSchema) -> list[str]:
    """Drop names such as "Unnamed: 0", if the rows have an id and other features remain."""
    if not schema.id_column:
        return names
    return [name for name in names if not PANDAS_INDEX_NAME.fullmatch(name)] or names


def _get_column_positions(
    feature_names: list[str], column_by_field: dict[str, str], vector_length: int
) -> tuple[int, ...]:
    """Return the position of each feature in the vector, or () if no mapping is necessary."""
    if not vector_length:
        return ()
    positions = tuple(int(column_by_field[name]) for name in feature_names)
    is_identity = positions == tuple(range(1, vector_length + 1))
    return () if is_identity else positions
