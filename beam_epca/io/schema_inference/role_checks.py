"""Detecting numeric columns that are row ids, labels or times, and would distort a model."""

import re

import numpy as np

from beam_epca.data.arrays import Array
from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError, Setting
from beam_epca.io.schema_inference.field_sample import USER_NAME, FieldSample
from beam_epca.settings import ReadSettings

# Column names that suggest a row id, such as "id", "user_id", "userId" or "Unnamed: 0".
ID_NAME = re.compile(r"(?i:id|index|key|row|unnamed: 0|__index_level_0__|.*[ _-]id)|.*[a-z]I[dD]")
# Column names that suggest a label.
LABEL_NAME = re.compile(r"(?i)label|class|target")
# Column names that suggest a timestamp, such as "date", "event_time" or "created_at".
TIME_NAME = re.compile(r"(?i)(.*[ _-])?(date|time|datetime|timestamp|ts)|.*[ _]at")
# A spreadsheet counts days from 1900, so this is in 1968. Unix times are far larger.
MIN_TIME_VALUE = 25_000
# Fewer integers may be increasing by chance.
MIN_ROW_NUMBER_COUNT = 5
# The number of columns, including the candidate label, that are tested for having its two values.
MAX_COMPARED_COLUMNS = 20


def check_no_undeclared_roles(
    sample: FieldSample, schema: InputSchema, settings: ReadSettings, feature_names: list[str]
) -> None:
    """Raise `InputError` if one of `feature_names` resembles a time, a row id or a label."""
    names = [name for name in feature_names if len(sample.get_values(name))] or feature_names
    if not settings.time_column:
        _check_no_time_column(sample, names)
    if schema.id_column:
        _check_no_second_id_column(sample, names, schema.id_column)
    elif settings.has_id is None:
        id_name = _find_id_column(sample, names)
        if id_name:
            raise _build_undeclared_role_error(id_name, "id")
    if not schema.label_column and settings.has_label is None and not settings.label_file:
        label_name = _find_label_column(sample, schema, names)
        if label_name:
            raise _build_undeclared_role_error(label_name, "label")


def starts_with_binary_label(sample: FieldSample, names: list[str], negative_label: int) -> bool:
    """Return whether only the first of `names` has exactly the values 1 and `negative_label`.

    If other fields have the same two values, the table is binary, and the field is a feature.
    """
    labels = {1, negative_label}
    if len(names) < 2 or set(sample.get_values(names[0])) != labels:
        return False
    return not any(set(sample.get_values(name)) == labels for name in names[1:MAX_COMPARED_COLUMNS])


def _check_no_time_column(sample: FieldSample, names: list[str]) -> None:
    """Raise `InputError` for a column with a name such as "created_at" and only large values."""
    for name in filter(TIME_NAME.fullmatch, names):
        if np.all(sample.get_values(name) >= MIN_TIME_VALUE):
            raise InputError(
                f"column {name} looks like a row's time. Pass ",
                Setting("time_column", name),
                " to exclude it, or select the feature columns with ",
                Setting("columns"),
                " ('*' selects all)",
            )


def _check_no_second_id_column(sample: FieldSample, names: list[str], id_column: str) -> None:
    """Raise `InputError` for a column of integers with a name such as "store_id"."""
    for name in filter(_is_id_name, names):
        if _is_integral(sample.get_values(name)):
            raise InputError(
                f"column {name} looks like a second id, besides {id_column}. Select the feature "
                "columns with ",
                Setting("columns"),
                " ('*' selects all)",
            )


def _find_id_column(sample: FieldSample, names: list[str]) -> str | None:
    """Return a column with a name such as "user_id", or a first column such as 1, 2, 5, 6, 9."""
    for name in names:
        if _is_id_name(name):
            return name
    values = sample.get_values(names[0])
    is_increasing = len(values) >= MIN_ROW_NUMBER_COUNT and np.all(np.diff(values) > 0)
    return names[0] if is_increasing and _is_integral(values) else None


def _find_label_column(sample: FieldSample, schema: InputSchema, names: list[str]) -> str | None:
    """Return a column with a name such as "class", or a first column of 1 and 0, or 1 and -1.

    In a table without column names, the last column is also a candidate.
    """
    for name in names:
        if LABEL_NAME.fullmatch(name):
            return name
    orderings = [names]
    if schema.vector_length or not sample.has_header_names:
        orderings.append(names[::-1])
    for ordered_names in orderings:
        for negative_label in (0, -1):
            if starts_with_binary_label(sample, ordered_names, negative_label):
                return ordered_names[0]
    return None


def _is_id_name(name: str) -> bool:
    # `USER_NAME` matches "u", which is also a common name for a measurement.
    return bool(ID_NAME.fullmatch(name) or (USER_NAME.fullmatch(name) and len(name) > 1))


def _is_integral(values: Array) -> bool:
    return bool(np.all(values % 1 == 0))


def _build_undeclared_role_error(name: str, role: str) -> InputError:
    """Return the error for a column that resembles the `role` "id" or "label"."""
    return InputError(
        f"column {name} looks like a row's {role}. Pass ",
        Setting(f"{role}_column", name),
        " if it is one, or ",
        Setting(f"has_{role}", False),
        " if it is a measurement; or select the feature columns with ",
        Setting("columns"),
    )
