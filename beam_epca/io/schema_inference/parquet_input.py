"""Inferring the input schema of Parquet files."""

import pyarrow as pa
import pyarrow.parquet as pq

from beam_epca.data.schema import ROLE_FIELDS, InputSchema
from beam_epca.errors import InputError, Setting
from beam_epca.io.parsers import parquet
from beam_epca.io.parsers.hive import parse_partition_values
from beam_epca.io.parsers.numbers import is_numeric_type
from beam_epca.io.parsers.passthrough import convert_values, infer_text_type
from beam_epca.io.readers import OpenFile
from beam_epca.io.schema_inference.field_sample import ModelInputSpec, classify_type
from beam_epca.io.schema_inference.format_detection import (
    get_implied_format,
)
from beam_epca.io.schema_inference.sampling import SampleLimits, select_sample_files
from beam_epca.io.schema_inference.typed_input import assign_table_roles, check_sampled_rows
from beam_epca.io.text_files import FileRange, InputFile
from beam_epca.settings import ReadSettings

# The byte after the magic number starts a page header or the footer. No text contains it.
PARQUET_SIGNATURE = parquet.MAGIC + b"\x15"


def infer_parquet_schema(
    files: list[InputFile],
    open_file: OpenFile,
    settings: ReadSettings,
    model_spec: ModelInputSpec | None,
    limits: SampleLimits,
) -> InputSchema:
    """Infer the input schema from the first Parquet rows, and check other files against it.

    The arguments are those of `inference.infer_schema`.
    """
    reference_path, table = _read_first_rows(files, open_file, limits)
    table = _add_partition_keys(table, reference_path, files, settings, model_spec)
    schema = assign_table_roles(table, "parquet", settings, model_spec)
    # Without a model or a selection, every numeric column is a feature.
    uses_all_columns = schema.columns and not model_spec and not settings.columns
    for file in select_sample_files(files, limits.max_files):
        if file.path == reference_path:
            continue
        arrow_schema = _read_arrow_schema(file.path, open_file)
        if arrow_schema is None:
            continue
        _check_same_types(reference_path, table.schema, file.path, arrow_schema, schema)
        if uses_all_columns:
            _check_no_extra_numeric_column(reference_path, table.schema, file.path, arrow_schema)
    return check_sampled_rows(reference_path, table, schema, settings, model_spec)


def is_parquet(path: str, open_file: OpenFile) -> bool:
    """Return whether the file at `path` starts with `PARQUET_SIGNATURE`."""
    with open_file(path) as file:
        return file.read(len(PARQUET_SIGNATURE)) == PARQUET_SIGNATURE


def _read_first_rows(
    files: list[InputFile], open_file: OpenFile, limits: SampleLimits
) -> tuple[str, pa.Table]:
    """Return the path and the first rows of the first file that has any."""
    for file in files:
        with pa.PythonFile(open_file(file.path), "r") as stream:
            batches = parquet.read_tables(
                stream, FileRange(file.path), fields=None, table_bytes=limits.byte_count
            )
            first_batch = next(batches, None)
            if first_batch:
                _, table = first_batch
                return file.path, table[: limits.line_count]
    raise InputError("the input has no rows: its Parquet files are empty")


def _add_partition_keys(
    table: pa.Table,
    path: str,
    files: list[InputFile],
    settings: ReadSettings,
    model_spec: ModelInputSpec | None,
) -> pa.Table:
    """Return the rows `table` of the file `path`, with the Hive partition keys that may be used.

    A key is never a feature or a weight by default, so one that nothing names is text, and is
    added only for events. The type of any other follows from its values in all `files`.
    """
    roles = [getattr(settings, role) for role in (*ROLE_FIELDS, "time_column")]
    named_keys = {*roles, *(settings.columns or ()), *(settings.passthrough or ())}
    if model_spec:
        named_keys.update(model_spec.schema.used_fields)
        if model_spec.has_named_table_columns:
            named_keys.update(model_spec.column_names.to_pylist())
    for key, value in parse_partition_values(path).items():
        if key in table.column_names:
            continue
        if key in named_keys:
            values = {parse_partition_values(file.path).get(key) for file in files}
            data_type = infer_text_type(pa.array(values, pa.string()))
        elif get_implied_format(settings) == "events":
            data_type = pa.string()
        else:
            continue
        column = pa.repeat(pa.scalar(value, pa.string()), len(table))
        table = table.append_column(key, convert_values(column, data_type))
    return table


def _read_arrow_schema(path: str, open_file: OpenFile) -> pa.Schema | None:
    """Return the schema of a Parquet file, or None if it is corrupt, which the reader reports."""
    try:
        with open_file(path) as file:
            return pq.read_schema(file)
    except pa.ArrowInvalid:
        return None


def _check_no_extra_numeric_column(
    reference_path: str, reference_schema: pa.Schema, path: str, arrow_schema: pa.Schema
) -> None:
    reference_names = set(reference_schema.names)
    for field in arrow_schema:
        if field.name not in reference_names and is_numeric_type(field.type):
            raise InputError(
                f"{path} has the numeric column {field.name!r}, and {reference_path} does not; "
                "add it to every file, or select the common columns with ",
                Setting("columns"),
            )


def _check_same_types(
    reference_path: str,
    reference_schema: pa.Schema,
    path: str,
    arrow_schema: pa.Schema,
    schema: InputSchema,
) -> None:
    """Raise `InputError` if a feature column of `path` has another `FieldType` than the reference.

    Arrow types of one `FieldType`, such as int32 and float64, give the same rows. The reader
    reports a missing column.
    """
    if schema.list_column:
        feature_names = {schema.list_column, schema.values_column}
    elif schema.format == "table":
        feature_names = {*schema.columns, *schema.ignored_fields}
    else:
        return
    reference_types = dict(zip(reference_schema.names, reference_schema.types, strict=True))
    for field in arrow_schema:
        if field.name not in feature_names or field.type in (pa.null(), pa.list_(pa.null())):
            continue
        reference_type = reference_types.get(field.name, field.type)
        if classify_type(field.type) != classify_type(reference_type):
            raise InputError(
                f"column {field.name} is {reference_type} in {reference_path} and {field.type} in "
                f"{path}; all files of one job need the same column types"
            )
