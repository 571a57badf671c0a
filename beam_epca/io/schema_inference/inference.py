"""Inferring the input schema of files from the read settings, a model and a sample."""

import re
from dataclasses import replace

import pyarrow as pa

from beam_epca.data.blocks import Rows, SourceRange
from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError, Setting
from beam_epca.formats import INPUT_FORMATS
from beam_epca.io.parsers.delimiters import (
    UNIT_SEPARATOR,
    is_multibyte,
    replace_schema_delimiter,
    substitute_delimiter,
)
from beam_epca.io.readers import OpenFile, parse_lines
from beam_epca.io.schema_inference.applicability import check_settings_apply
from beam_epca.io.schema_inference.containers import CONTAINER_INFERRERS, detect_container
from beam_epca.io.schema_inference.context import InferenceContext, get_text_schema
from beam_epca.io.schema_inference.field_sample import ModelInputSpec
from beam_epca.io.schema_inference.format_detection import detect_format, get_implied_format
from beam_epca.io.schema_inference.line_fields import compute_true_fraction, drop_blank_lines
from beam_epca.io.schema_inference.model_columns import resolve_index_base
from beam_epca.io.schema_inference.parquet_input import infer_parquet_schema, is_parquet
from beam_epca.io.schema_inference.sampling import (
    DEFAULT_LIMITS,
    FileSample,
    SampleLimits,
    sample_files,
)
from beam_epca.io.text_files import InputFile
from beam_epca.settings import ReadSettings

# At least three fields that have no other delimiter, as in MovieLens: 1::1193::5::978300760
DOUBLE_COLON_LINE = re.compile(r"[^\s,;:|]+(::[^\s,;:|]+){2,}")


def infer_schema(
    files: list[InputFile],
    open_file: OpenFile,
    settings: ReadSettings,
    model_spec: ModelInputSpec | None = None,
    limits: SampleLimits = DEFAULT_LIMITS,
) -> InputSchema:
    """Infer the input schema from a sample of `files`, and validate it by parsing that sample.

    Args:
        files: All input files of the job.
        open_file: Opens a path for binary reading.
        settings: The read settings. Those that are None are inferred.
        model_spec: The input spec of the model that the rows are read for, if any.
        limits: The size limits of the sample.

    Raises:
        InputError: If the input is empty, unsupported or ambiguous, or contradicts `settings`.
    """
    files = [file for file in files if file.size]
    if files and is_parquet(files[0].path, open_file):
        return infer_parquet_schema(files, open_file, settings, model_spec, limits)
    if files and settings.format == "parquet":
        raise InputError(
            f"{files[0].path} is not a Parquet file; remove ",
            Setting("format"),
            " or pass another format",
        )

    context = _sample_text(files, open_file, settings, model_spec, limits)
    container = detect_container(context)
    if container != "text":
        if context.has_quoted_line_breaks:
            # An escaped quote has made several lines resemble one record of a table.
            single_line_settings = replace(settings, multiline=False)
            context = _sample_text(files, open_file, single_line_settings, model_spec, limits)
        return CONTAINER_INFERRERS[container](context)

    delimiter = _choose_delimiter(context)
    if delimiter and is_multibyte(delimiter):
        schema = _infer_text_schema(_substitute_sampled_delimiter(context, delimiter))
        return replace_schema_delimiter(schema, delimiter)
    return _infer_text_schema(context)


def _infer_text_schema(context: InferenceContext) -> InputSchema:
    format_name = context.stated_format or detect_format(context)
    check_settings_apply(context.settings, format_name, "text")
    infer_format_schema = INPUT_FORMATS[format_name].load_schema_inferrer()
    schema = infer_format_schema(context)

    # The schema's format may differ from `format_name`: a table can prove to be an event log.
    check_sample = INPUT_FORMATS[schema.format].load_sample_checker()
    sampled_ids = None
    if check_sample:
        rows_by_path = {sample.path: _parse_sample(sample, schema) for sample in context.samples}
        check_sample(rows_by_path, schema, context)
        sampled_ids = pa.concat_arrays([rows.names for rows in rows_by_path.values()])
    return resolve_index_base(schema, context.settings, context.model_spec, sampled_ids)


def _choose_delimiter(context: InferenceContext) -> str | None:
    """Return the stated delimiter, or else one of several bytes that the sample evidently has."""
    if context.settings.delimiter:
        return context.settings.delimiter
    lines = drop_blank_lines(context.lines)
    model_schema = context.model_text_schema
    if model_schema and is_multibyte(model_schema.delimiter):
        # A visit line may have a single id.
        has_delimiter = any(model_schema.delimiter in line for line in lines)
        if has_delimiter or model_schema.format == "visits":
            return model_schema.delimiter
    is_double_colon = (bool(DOUBLE_COLON_LINE.fullmatch(line.strip())) for line in lines)
    return "::" if compute_true_fraction(is_double_colon) > 0.5 else None


def _substitute_sampled_delimiter(context: InferenceContext, delimiter: str) -> InferenceContext:
    """Return `context` as it would be if the input had `UNIT_SEPARATOR` for `delimiter`."""

    def substitute(lines: list[str]) -> list[str]:
        return substitute_delimiter(pa.array(lines, pa.string()), delimiter).to_pylist()

    model_spec = context.model_spec
    if model_spec and model_spec.schema.delimiter == delimiter:
        model_schema = replace_schema_delimiter(model_spec.schema, UNIT_SEPARATOR)
        model_spec = model_spec._replace(schema=model_schema)
    return replace(
        context,
        samples=[replace(sample, lines=substitute(sample.lines)) for sample in context.samples],
        lines=substitute(context.lines),
        settings=replace(context.settings, delimiter=UNIT_SEPARATOR),
        model_spec=model_spec,
    )


def _sample_text(
    files: list[InputFile],
    open_file: OpenFile,
    settings: ReadSettings,
    model_spec: ModelInputSpec | None,
    limits: SampleLimits,
) -> InferenceContext:
    model_schema = get_text_schema(model_spec)
    encoding = settings.encoding or (model_schema or InputSchema).encoding
    samples = sample_files(files, open_file, encoding, settings.multiline, limits)
    lines = [line for sample in samples for line in sample.lines[settings.skip_lines or 0 :]]
    if not drop_blank_lines(lines):
        raise InputError("the input has no rows: its files are empty or blank")
    stated_format = get_implied_format(settings)
    if not stated_format and model_schema:
        stated_format = model_schema.format
    settings = settings.with_defaults(encoding=encoding)
    return InferenceContext(samples, lines, settings, model_spec, stated_format)


def _parse_sample(sample: FileSample, schema: InputSchema) -> Rows:
    """Return the rows of `sample`, including those that a guessed delimiter would reject."""
    lines = pa.array([line + "\n" for line in sample.lines or [""]], pa.string())
    schema = replace(schema, guessed_delimiter=False)
    rows, _ = parse_lines(lines, schema, (SourceRange(sample.path, 0, len(lines)),))
    return rows
