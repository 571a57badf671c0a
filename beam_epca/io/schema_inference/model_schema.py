"""Applying a model's input schema to new visit lines, and checking that the lines match it."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from beam_epca.data.arrays import find_indices
from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError, Setting
from beam_epca.io.schema_inference.field_sample import ModelInputSpec
from beam_epca.io.schema_inference.first_field import FirstField
from beam_epca.io.schema_inference.line_fields import split_fields
from beam_epca.io.schema_inference.sampling import FileSample
from beam_epca.io.schema_inference.visit_headers import check_no_header
from beam_epca.io.schema_inference.visit_schema import (
    build_ambiguous_field_error,
    check_same_prefix_fields,
    get_data_lines,
    get_prefix_delimiter,
    is_undeclared_prefix,
)
from beam_epca.settings import ReadSettings

# The settings that declare prefix fields, in field order, and the name of each field in messages.
PREFIX_SETTINGS = {"has_id": "id", "has_label": "label", "skip_fields": "skipped field"}
# The settings that determine how a line is split.
SPLIT_SETTINGS = ("delimiter", *PREFIX_SETTINGS)

# A known id is a column name of the model. These are the largest fractions of known ids among the
# values of a prefix field, and among the tokens of a header.
MAX_KNOWN_PREFIX_FRACTION = 0.1
MAX_KNOWN_HEADER_FRACTION = 0.25
# In up to this many lines, item ids can be unique by chance, if this fraction of them are known.
MAX_CHANCE_UNIQUE_LINES = 100
MIN_KNOWN_ITEM_FRACTION = 0.5
# A few lines that start with 1 do not prove a label, if 1 is also an item id.
MIN_LABEL_EVIDENCE_LINES = 20


def inherit_line_schema(
    samples: list[FileSample], settings: ReadSettings, model_spec: ModelInputSpec
) -> InputSchema:
    """Return the model's input schema, overridden by the `settings` that are not None.

    Raises:
        InputError: If the sampled visit lines contradict an inherited setting.
    """
    model_schema = model_spec.schema
    inherited = {
        name: getattr(model_schema, name)
        for name in ("skip_lines", *SPLIT_SETTINGS)
        if getattr(settings, name) is None
    }
    merged_settings = replace(settings, **inherited)
    delimiter = merged_settings.delimiter or model_schema.delimiter
    if settings.skip_lines is None:
        _check_header_matches_model(samples, delimiter, model_spec)

    lines_by_path = get_data_lines(samples, merged_settings.skip_lines or 0)
    # A model without a row id or a label does not rule one out in these files.
    declared_settings = settings.with_defaults(
        has_id=model_schema.has_id or None, has_label=model_schema.has_label or None
    )
    check_same_prefix_fields(lines_by_path, delimiter, declared_settings)

    lines = list(chain(*lines_by_path.values()))
    prefix_delimiters, lines = _strip_prefix_fields(lines, settings, merged_settings, model_spec)
    field = FirstField(lines, delimiter, settings.lead_delimiter)
    if _is_new_prefix_field(field, len(lines), settings, model_spec):
        raise build_ambiguous_field_error(field, len(prefix_delimiters), merged_settings)
    return replace(
        InputSchema.from_settings(merged_settings),
        guessed_delimiter=model_schema.guessed_delimiter and settings.delimiter is None,
        prefix_delimiters=tuple(prefix_delimiters),
        labels=model_schema.labels if settings.has_label is None else None,
        first_id_kind=field.category,
    )


def _strip_prefix_fields(
    lines: list[str],
    user_settings: ReadSettings,
    merged_settings: ReadSettings,
    model_spec: ModelInputSpec,
) -> tuple[list[str], list[str]]:
    """Return the delimiter that ends each prefix field, and `lines` without those fields."""
    model_schema = model_spec.schema
    delimiter = merged_settings.delimiter or model_schema.delimiter
    has_model_fields = all(
        getattr(merged_settings, name) == getattr(model_schema, name) for name in SPLIT_SETTINGS
    )
    # One entry per prefix field: the name of the setting that declares it.
    setting_names = [
        name for name in PREFIX_SETTINGS for _ in range(getattr(merged_settings, name))
    ]
    prefix_delimiters = []
    for field_index, setting_name in enumerate(setting_names):
        terminator = user_settings.lead_delimiter
        if not terminator and has_model_fields:
            terminator = model_schema.prefix_delimiters[field_index]
        field = FirstField(lines, delimiter, terminator)
        is_inherited = getattr(user_settings, setting_name) is None
        if lines and is_inherited and not _matches_model_prefix(field, setting_name, model_spec):
            raise _build_missing_prefix_error(field, field_index, setting_name, model_schema)
        prefix_delimiters.append(terminator or get_prefix_delimiter(field, user_settings))
        lines = field.remainders
    return prefix_delimiters, lines


def _matches_model_prefix(field: FirstField, setting_name: str, model_spec: ModelInputSpec) -> bool:
    """Return whether `field` is the prefix field that the model's input had at this position."""
    model_labels = model_spec.schema.labels
    if setting_name == "has_label" and model_labels is not None:
        return _has_model_labels(field, model_labels, model_spec)
    expected_category = "unique" if setting_name == "has_id" else "count"
    if field.has_distinct_terminator or field.category == expected_category:
        return True
    return _compute_known_fraction(field.values, model_spec) <= MAX_KNOWN_PREFIX_FRACTION


def _has_model_labels(
    field: FirstField, model_labels: tuple[str, ...], model_spec: ModelInputSpec
) -> bool:
    """Return whether at least half of the values are `model_labels`, and are not item ids."""
    labels = [value for value in field.values if value in model_labels]
    if len(labels) < sum(map(bool, field.values)) / 2:
        return False
    has_varied_labels = len(set(labels)) > 1 and len(labels) >= MIN_LABEL_EVIDENCE_LINES
    if field.has_distinct_terminator or field.category == "sign" or has_varied_labels:
        return True
    return _compute_known_fraction(labels, model_spec) < 1


def _is_new_prefix_field(
    field: FirstField, line_count: int, settings: ReadSettings, model_spec: ModelInputSpec
) -> bool:
    """Return whether the first item id resembles a prefix field, unlike in the model's input."""
    if field.category == model_spec.schema.first_id_kind:
        return False
    if not is_undeclared_prefix(field.category, settings, is_complete_sample=True):
        return False
    if field.category == "unique" and line_count <= MAX_CHANCE_UNIQUE_LINES:
        return _compute_known_fraction(field.values, model_spec) < MIN_KNOWN_ITEM_FRACTION
    return True


def _check_header_matches_model(
    samples: list[FileSample], delimiter: str, model_spec: ModelInputSpec
) -> None:
    """Raise `InputError` if only one of the files and the model's input has a header."""
    skip_lines = model_spec.schema.skip_lines
    if not skip_lines:
        check_no_header(samples, delimiter)
        return
    for sample in samples:
        skipped_lines = sample.lines[:skip_lines]
        tokens = [token for line in skipped_lines for token in split_fields(line, delimiter)]
        if _compute_known_fraction(tokens, model_spec) > MAX_KNOWN_HEADER_FRACTION:
            raise InputError(
                f"the model was fitted on files with a header, but {sample.path} begins with "
                "data. Pass ",
                Setting("skip_lines", 0),
                ", or ",
                Setting("skip_lines", skip_lines),
                " to drop it",
            )


def _compute_known_fraction(values: list[str], model_spec: ModelInputSpec) -> float:
    """Return the fraction of the distinct `values` that are column names of the model."""
    indices = find_indices(pa.array(set(values), pa.string()), model_spec.column_names)
    return float(np.sum(indices >= 0) / max(len(indices), 1))


def _build_missing_prefix_error(
    field: FirstField, field_index: int, setting_name: str, model_schema: InputSchema
) -> InputError:
    if setting_name == "skip_fields":
        present_setting = Setting(setting_name, model_schema.skip_fields)
        absent_setting = Setting(setting_name, 0)
    else:
        present_setting = Setting(setting_name, True)
        absent_setting = Setting(setting_name, False)
    return InputError(
        f"the model was fitted on lines with a leading {PREFIX_SETTINGS[setting_name]}, but field "
        f"{field_index + 1} of these ({', '.join(field.values[:3])}) may be an item id. Pass ",
        present_setting,
        " if they have it, or ",
        absent_setting,
        " if not",
    )
