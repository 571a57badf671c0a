"""Detection and schema inference for delimited text: tables and event logs."""

import re
from collections import Counter
from dataclasses import replace

from beam_epca.data.blocks import Rows
from beam_epca.data.schema import InputSchema
from beam_epca.io.schema_inference.applicability import check_settings_apply
from beam_epca.io.schema_inference.context import InferenceContext
from beam_epca.io.schema_inference.dialect import infer_dialect
from beam_epca.io.schema_inference.field_roles import assign_roles
from beam_epca.io.schema_inference.field_sample import ModelInputSpec
from beam_epca.io.schema_inference.format_detection import check_table_is_unambiguous
from beam_epca.io.schema_inference.grid import Grid, find_grid
from beam_epca.io.schema_inference.line_fields import (
    MAX_INSPECTED_FIELDS,
    MAX_INSPECTED_LINES,
    compute_true_fraction,
    count_prefix_tabs,
    drop_blank_lines,
    is_decimal_fraction,
)
from beam_epca.io.schema_inference.unsupported_syntax import check_id_syntax
from beam_epca.settings import ReadSettings

# Id lists rarely share a length of this many fields, so a less regular grid is still a table.
MIN_WIDE_TABLE_FIELDS = 5
# Padded id lists have this many distinct lengths, and no length reaches the fraction below.
MIN_PADDED_LENGTH_COUNT = 3
MAX_PADDED_LENGTH_FRACTION = 0.8
# Only a table has empty fields between values. This fraction of such rows indicates one.
MIN_GAP_ROW_FRACTION = 0.05


def is_delimited_table(context: InferenceContext) -> bool:
    """Return whether the sampled lines have a fixed set of fields, unlike lists of ids.

    An event log also qualifies; `infer_delimited_schema` distinguishes the two.
    """
    lines = drop_blank_lines(context.lines)[:MAX_INSPECTED_LINES]
    grid = find_grid(lines, context.settings.delimiter) if len(lines) > 1 else None
    if grid is None:
        return False
    rows = [[field.strip() for field in row] for row in grid.rows]
    if _has_decimals_in_most_rows(rows):
        return True
    if _has_id_list_after_tab(grid, rows) or _has_padded_id_lists(rows):
        return False
    return grid.is_regular or grid.field_count >= MIN_WIDE_TABLE_FIELDS


def infer_delimited_schema(context: InferenceContext) -> InputSchema:
    """Return the input schema of a delimited table or event log: its dialect and field roles."""
    settings = context.resolve_settings()
    model_spec = context.model_spec
    expected_names = _get_expected_header_names(settings, model_spec)
    schema, fields = infer_dialect(
        context.samples, settings, context.model_text_schema, expected_names
    )
    if not context.stated_format and not model_spec:
        check_table_is_unambiguous(fields)
    settings = replace(settings, format=context.stated_format)
    schema = assign_roles(fields, schema, settings, model_spec)
    # The roles determine the final format, and may include a weight that the user did not name.
    user_settings = context.settings.with_defaults(weight_column=schema.weight_column)
    check_settings_apply(user_settings, schema.format, "text")
    return schema


def check_events_sample(
    rows_by_path: dict[str, Rows], schema: InputSchema, context: InferenceContext
) -> None:
    """Raise `InputError` if the sampled item ids are in an unsupported syntax."""
    for path, rows in rows_by_path.items():
        check_id_syntax(path, rows, schema, context.settings, context.model_spec)


def _get_expected_header_names(
    settings: ReadSettings, model_spec: ModelInputSpec | None
) -> list[str]:
    """Return the column names that the model or the settings refer to, which identify a header."""
    if model_spec and model_spec.has_named_table_columns:
        return list(model_spec.selected_names.to_pylist())
    names = [settings.user_column, settings.item_column, settings.id_column, settings.label_column]
    names += settings.passthrough or ()
    if model_spec and not any(names):
        names = [model_spec.schema.user_column, model_spec.schema.item_column]
    return [name for name in names if name and not name.isdecimal()]


def _has_decimals_in_most_rows(rows: list[list[str]]) -> bool:
    """Return whether most rows have a decimal fraction, such as 1.5, which is not an id."""
    has_decimal = (any(map(is_decimal_fraction, row[:MAX_INSPECTED_FIELDS])) for row in rows)
    return compute_true_fraction(has_decimal) > 0.5


def _has_id_list_after_tab(grid: Grid, rows: list[list[str]]) -> bool:
    """Return whether the last field is a list of varying length, as in "u1<tab>a b c".

    The last column of a table may be short text, so two distinct lengths suffice only if there are
    two fields.
    """
    if grid.delimiter != "\t" or not count_prefix_tabs(grid.lines):
        return False
    list_lengths = {len(re.split("[ ,;]+", row[-1])) for row in rows}
    return len(list_lengths) > 2 or (len(list_lengths) > 1 and grid.field_count == 2)


def _has_padded_id_lists(rows: list[list[str]]) -> bool:
    """Return whether the rows are id lists that a spreadsheet padded, as in "a,b,," and "c,,,"."""
    id_lists = list(map(_strip_padding, rows))
    length_counts = Counter(map(len, id_lists))
    if len(length_counts) < MIN_PADDED_LENGTH_COUNT:
        return False
    is_ragged = max(length_counts.values()) < MAX_PADDED_LENGTH_FRACTION * len(id_lists)
    has_gaps = compute_true_fraction(not all(ids) for ids in id_lists) >= MIN_GAP_ROW_FRACTION
    has_repeats = compute_true_fraction(len(set(ids)) < len(ids) for ids in id_lists) > 0.5
    return is_ragged and not has_gaps and not has_repeats


def _strip_padding(row: list[str]) -> list[str]:
    length = len(row)
    while length and not row[length - 1]:
        length -= 1
    return row[:length]
