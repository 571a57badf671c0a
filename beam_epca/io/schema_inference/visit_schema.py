"""Inferring the delimiter and the prefix fields (row id, label, skipped fields) of visit lines."""

from dataclasses import replace
from itertools import chain

from beam_epca.data.schema import InputSchema, get_delimiter_name
from beam_epca.errors import InputError, Message, Setting
from beam_epca.io.schema_inference.first_field import SIGN_LABELS, FieldCategory, FirstField
from beam_epca.io.schema_inference.line_fields import (
    build_delimiter_setting,
    count_prefix_tabs,
    infer_id_delimiter,
    mask_quoted_fields,
    quote_excerpt,
)
from beam_epca.io.schema_inference.sampling import FileSample
from beam_epca.io.schema_inference.visit_headers import check_no_header
from beam_epca.settings import ReadSettings

# Smaller files give too little evidence to be compared with each other.
MIN_COMPARED_LINES = 20
LABEL_CATEGORIES = ("sign", "binary")
CATEGORY_DESCRIPTIONS = {
    "sign": "is always 1 or -1, like a label",
    "binary": "is always 0 or 1, like a label",
    "constant": "is the same in all sampled lines, like the label of a sorted file",
    "count": "equals the number of fields after it, like a count",
    "unique": "is nearly always unique while other fields repeat, like a row id",
    "apart": "has another delimiter than the ids after it, like a row id or a label",
}


def infer_line_schema(samples: list[FileSample], settings: ReadSettings) -> InputSchema:
    """Return the input schema of visit lines, inferring the settings that are None.

    A field of 1 and -1 is the only prefix field that is accepted without a setting.

    Raises:
        InputError: If the files differ, or another field may be a prefix field.
    """
    lines_by_path = get_data_lines(samples, settings.skip_lines or 0)
    delimiter = settings.delimiter or _infer_common_delimiter(lines_by_path, settings)
    if settings.skip_lines is None:
        check_no_header(samples, delimiter)
    check_same_prefix_fields(lines_by_path, delimiter, settings)

    def get_next_field(field: FirstField) -> FirstField:
        return FirstField(field.remainders, delimiter, settings.lead_delimiter)

    field = FirstField(list(chain(*lines_by_path.values())), delimiter, settings.lead_delimiter)
    prefix_delimiters = []
    if settings.has_id:
        prefix_delimiters.append(get_prefix_delimiter(field, settings))
        field = get_next_field(field)

    labels = None
    if settings.has_label is None and field.category == "sign":
        settings = replace(settings, has_label=True)
        labels = SIGN_LABELS
    # In "u1 -1 a b", the declared label is probably the second field.
    may_be_row_id = settings.has_label and settings.has_id is None and field.category == "unique"
    if may_be_row_id and get_next_field(field).category in LABEL_CATEGORIES:
        raise build_ambiguous_field_error(field, len(prefix_delimiters), settings)

    for _ in range(int(bool(settings.has_label)) + (settings.skip_fields or 0)):
        prefix_delimiters.append(get_prefix_delimiter(field, settings))
        field = get_next_field(field)
    is_complete_sample = all(sample.is_complete for sample in samples)
    if is_undeclared_prefix(field.category, settings, is_complete_sample):
        raise build_ambiguous_field_error(field, len(prefix_delimiters), settings)
    return replace(
        InputSchema.from_settings(settings),
        delimiter=delimiter,
        prefix_delimiters=tuple(prefix_delimiters),
        labels=labels,
        first_id_kind=field.category,
    )


def get_data_lines(samples: list[FileSample], skip_lines: int) -> dict[str, list[str]]:
    """Return the non-empty lines after the first `skip_lines`, by path, with quotes masked."""
    lines_by_path = {}
    for sample in samples:
        masked_lines = map(mask_quoted_fields, sample.lines[skip_lines:])
        lines_by_path[sample.path] = [line for line in masked_lines if line]
    return lines_by_path


def check_same_prefix_fields(
    lines_by_path: dict[str, list[str]], delimiter: str, settings: ReadSettings
) -> None:
    """Raise `InputError` if a field is a label, a row id or a count in only some of the files."""
    lines_by_path = _select_comparable_files(lines_by_path)
    if len(lines_by_path) < 2:
        return
    prefix_count = bool(settings.has_id) + bool(settings.has_label) + (settings.skip_fields or 0)
    for field_index in range(prefix_count + 1):
        fields = {
            path: FirstField(lines, delimiter, settings.lead_delimiter)
            for path, lines in lines_by_path.items()
        }
        item_id_paths = [path for path, field in fields.items() if field.has_item_ids]
        for path, field in fields.items():
            if item_id_paths and _may_be_prefix(field.category, settings):
                raise InputError(
                    f"field {field_index + 1} of {path} {CATEGORY_DESCRIPTIONS[field.category]}, "
                    f"but in {item_id_paths[0]} it is an ordinary id; all files of one job need "
                    "the same leading fields"
                )
        lines_by_path = {path: field.remainders for path, field in fields.items()}


def get_prefix_delimiter(field: FirstField, settings: ReadSettings) -> str:
    """Return the character that ends the prefix `field`, or raise `InputError` if ambiguous."""
    if settings.lead_delimiter is None and field.has_ambiguous_terminator:
        raise InputError(
            f"it is unclear where the leading field of {quote_excerpt(field.lines[0])} ends. Pass ",
            Setting("lead_delimiter", "space"),
            " or ",
            build_delimiter_setting("lead_delimiter", field.delimiter),
        )
    return field.terminator


def is_undeclared_prefix(
    category: FieldCategory, settings: ReadSettings, is_complete_sample: bool
) -> bool:
    """Return whether a field of this category may be a prefix field whose setting is None.

    A constant field matters only if unsampled lines could have another value.
    """
    if category in LABEL_CATEGORIES or (category == "constant" and not is_complete_sample):
        return settings.has_label is None
    if category == "apart":
        return settings.has_id is None or settings.has_label is None
    if category == "unique":
        return settings.has_id is None
    if category == "count":
        return settings.skip_fields is None
    return False


def build_ambiguous_field_error(
    field: FirstField, field_index: int, settings: ReadSettings
) -> InputError:
    """Return the error for a `field` that may be either a prefix field or an item id."""
    examples = ", ".join(field.values[:3])
    return InputError(
        f"field {field_index + 1} ({examples}, ...) {CATEGORY_DESCRIPTIONS[field.category]}. Pass ",
        _describe_prefix_choices(field.category, settings.skip_fields or 0),
        " if it is an item id",
    )


def _describe_prefix_choices(category: FieldCategory, skip_fields: int) -> Message:
    """Return the settings that declare a prefix field, then those that declare an item id."""
    if category == "count":
        return Message(
            Setting("skip_fields", skip_fields + 1),
            " to drop it, or ",
            Setting("skip_fields", skip_fields),
        )
    if category == "apart":
        return Message(
            Setting("has_id", True),
            " or ",
            Setting("has_label", True),
            ", or both ",
            Setting("has_id", False),
            " and ",
            Setting("has_label", False),
        )
    name = "has_id" if category == "unique" else "has_label"
    return Message(Setting(name, True), " if it is one, or ", Setting(name, False))


def _may_be_prefix(category: FieldCategory, settings: ReadSettings) -> bool:
    """Return whether `category` indicates a prefix field that `settings` do not rule out."""
    if category in LABEL_CATEGORIES:
        return settings.has_label is not False
    if category == "unique":
        return settings.has_id is not False
    return category in ("count", "apart")


def _select_comparable_files(lines_by_path: dict[str, list[str]]) -> dict[str, list[str]]:
    return {
        path: lines for path, lines in lines_by_path.items() if len(lines) >= MIN_COMPARED_LINES
    }


def _infer_common_delimiter(lines_by_path: dict[str, list[str]], settings: ReadSettings) -> str:
    """Return the delimiter between the ids, or raise `InputError` if it differs between files."""
    path_by_delimiter = {}
    for path, lines in _select_comparable_files(lines_by_path).items():
        delimiter = _infer_delimiter_after_prefix(lines, settings)
        if delimiter:
            path_by_delimiter[delimiter] = path
    if len(path_by_delimiter) > 1:
        differences = " and ".join(
            f"by {get_delimiter_name(delimiter)} in {path}"
            for delimiter, path in path_by_delimiter.items()
        )
        raise InputError(f"ids are separated {differences}; save all files with one delimiter")
    return _infer_delimiter_after_prefix(list(chain(*lines_by_path.values())), settings) or " "


def _infer_delimiter_after_prefix(lines: list[str], settings: ReadSettings) -> str | None:
    """Return the delimiter between the ids, ignoring tab-terminated prefix fields."""
    has_no_prefix = (
        settings.has_id is False and settings.has_label is False and not settings.skip_fields
    )
    tab_count = 0 if has_no_prefix else count_prefix_tabs(lines)
    return infer_id_delimiter([line.split("\t", tab_count)[-1].strip() for line in lines])
