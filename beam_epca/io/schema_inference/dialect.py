"""Inferring the dialect of a delimited table: its delimiter, header and decimal mark."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from beam_epca.data.arrays import Array
from beam_epca.data.schema import InputSchema
from beam_epca.data.strings import match_regex
from beam_epca.errors import InputError, Setting
from beam_epca.io.parsers.numbers import NUMBER_PATTERN, to_numbers
from beam_epca.io.parsers.records import MAX_PREAMBLE_LINES, parse_header_names
from beam_epca.io.schema_inference.field_sample import FieldSample, FieldType
from beam_epca.io.schema_inference.grid import TABLE_DELIMITERS, Grid, find_grid
from beam_epca.io.schema_inference.header_detection import HeaderDetector
from beam_epca.io.schema_inference.line_fields import MAX_INSPECTED_LINES, drop_blank_lines
from beam_epca.io.schema_inference.sampling import FileSample
from beam_epca.settings import ReadSettings

MAX_FIELDS = 1_000_000
# The number of fields at the end of each row that are searched for its last value.
TRAILING_SEARCH_FIELDS = 8
# A column is evidence for the decimal mark if more than this fraction of it is `FORMATTED_NUMBER`.
MIN_NUMERIC_FRACTION = 0.25

# The start of a vector in brackets, such as [0.5, 1.5], complete or split at its delimiter.
BRACKETED_NUMBERS = (
    rf"^\s*[\[{{]\s*{NUMBER_PATTERN}\s*([,;\s\]}}]|$)|^\s*\({NUMBER_PATTERN}(,\s|,.*,|$)"
)
# A number with a unit or in accounting notation: 5%, $5, (5) or 5-.
NUMBER_WITH_UNIT = r"^\s*([-+]?[$€£¥] ?-?[\d.,]+|\([\d.,]+\)|[-+]?[\d.,]+[ \xa0]?[-%$€£¥])\s*$"
# A number with any decimal mark and thousands separators: 1.234,5 or 1'234.5.
FORMATTED_NUMBER = r"^\s*[-+\x{2212}]?[\d.,' \xa0]*\d([eE][-+]?\d+)?\s*$"


def infer_dialect(
    samples: list[FileSample],
    settings: ReadSettings,
    model_schema: InputSchema | None,
    expected_names: list[str],
    max_fields: int = MAX_FIELDS,
) -> tuple[InputSchema, FieldSample]:
    """Infer the dialect of delimited text, and parse the sample with it.

    Args:
        samples: The sampled files. The header is taken from the first that is not blank.
        settings: The read settings.
        model_schema: The input schema of a model that was fitted on text, if any.
        expected_names: Column names that identify a line as the header.
        max_fields: The maximum number of fields in a row.

    Returns:
        An input schema without field roles, and the sampled fields.
    """
    file_lines = [sample.lines[settings.skip_lines or 0 :] for sample in samples]
    file_lines = [lines for lines in file_lines if drop_blank_lines(lines)]
    lines = drop_blank_lines(list(chain(*file_lines)))
    delimiter = settings.delimiter or _infer_delimiter(lines)
    grid = Grid(delimiter, lines)
    if grid.field_count > max_fields:
        raise InputError(
            f"the table has over {max_fields:,} columns, which is the limit; save it as svmlight"
        )

    header_names = HeaderDetector(file_lines[0], grid).find_header(settings.header, expected_names)
    if any("\ufffd" in name for name in header_names):
        raise InputError("the header is not valid text; check ", Setting("encoding"))
    header = tuple(filter(None, header_names))
    preamble_lines = () if header else _find_preamble_lines(file_lines, grid)
    body_lines = chain(
        *(_strip_preamble(lines, delimiter, header, preamble_lines) for lines in file_lines)
    )
    body = Grid(delimiter, drop_blank_lines(list(body_lines)))
    if not body.lines:
        raise InputError("the input has a header but no rows")

    header_names = _align_header_names(header_names, body)
    field_count = len(header_names)
    padding = [""] * field_count
    fields = pa.array(chain(*((row + padding)[:field_count] for row in body.rows)), pa.string())
    decimal = settings.decimal or _infer_decimal_mark(fields, field_count, delimiter, model_schema)
    numbers = to_numbers(fields, decimal).reshape(-1, field_count)
    schema = replace(
        InputSchema.from_settings(settings),
        delimiter=delimiter,
        header=header,
        preamble_lines=preamble_lines,
        decimal=decimal,
    )
    return schema, FieldSample(
        header_names, _classify_fields(fields, numbers), numbers, texts=fields
    )


def _infer_delimiter(lines: list[str]) -> str:
    """Return the delimiter of the best grid, or else the most frequent one, as for one column."""
    grid = find_grid(lines, delimiter=None)
    if grid:
        return grid.delimiter
    text = "\n".join(lines[:MAX_INSPECTED_LINES])
    return max(TABLE_DELIMITERS, key=text.count)


def _find_preamble_lines(file_lines: list[list[str]], grid: Grid) -> tuple[str, ...]:
    return tuple(chain(*(HeaderDetector(lines, grid).find_preamble() for lines in file_lines)))


def _strip_preamble(
    lines: list[str], delimiter: str, header: tuple[str, ...], preamble_lines: tuple[str, ...]
) -> list[str]:
    """Return the lines of one file that follow `header`, or that are not `preamble_lines`."""
    if header:
        for index, line in enumerate(lines[: MAX_PREAMBLE_LINES + 1]):
            if tuple(filter(None, parse_header_names(line, delimiter))) == header:
                return lines[index + 1 :]
    return [line for line in lines if line.strip() not in preamble_lines]


def _align_header_names(header_names: list[str], body: Grid) -> list[str]:
    """Return one name for each field of `body`, with "" for a field that has none."""
    if not any(header_names):
        return [""] * _count_used_fields(body)
    # R omits the name of the first column, which holds the row names.
    lacks_one_name = len(header_names) == body.field_count - 1
    if lacks_one_name and all(row[-1].strip() for row in body.rows):
        return ["", *header_names]
    return header_names


def _count_used_fields(body: Grid) -> int:
    """Return the field count without trailing fields that are always empty: 2 for "1,2,,"."""
    trailing_indices = range(body.field_count)[-TRAILING_SEARCH_FIELDS:]
    used_indices = (index for row in body.rows for index in trailing_indices if row[index].strip())
    return max(used_indices, default=0) + 1


def _classify_fields(fields: pa.Array, numbers: Array) -> list[FieldType]:
    """Return the type of each column, by majority of its values.

    Args:
        fields: The text of all values, in row-major order.
        numbers: The parsed values, of shape (row_count, field_count), with infinity for text.
    """
    text_counts = np.isinf(numbers).sum(axis=0)
    number_counts = np.isfinite(numbers).sum(axis=0)
    unit_counts = match_regex(fields, NUMBER_WITH_UNIT).reshape(numbers.shape).sum(axis=0)
    list_counts = match_regex(fields, BRACKETED_NUMBERS).reshape(numbers.shape).sum(axis=0)
    is_text = text_counts > number_counts
    field_types = np.where(is_text, "text", "number")
    field_types[is_text & (unit_counts > text_counts / 2)] = "unit"
    field_types[list_counts > len(numbers) / 2] = "nested"
    return field_types.tolist()


def _infer_decimal_mark(
    fields: pa.Array, field_count: int, delimiter: str, model_schema: InputSchema | None
) -> str:
    """Return the decimal mark of the numeric columns, or "" if no number has one.

    "1,5" and "1.234,5" are evidence for a comma. "1,234" and "1.234" are valid with either mark.

    Raises:
        InputError: If there is no evidence, and a decimal comma is plausible.
    """
    is_number = match_regex(fields, FORMATTED_NUMBER)
    is_numeric_column = is_number.reshape(-1, field_count).mean(axis=0) > MIN_NUMERIC_FRACTION
    is_number &= np.tile(is_numeric_column, len(fields) // field_count)
    marked_numbers = fields.filter(is_number & match_regex(fields, "[.,]"))
    is_valid_with_point = np.isfinite(to_numbers(marked_numbers, "."))
    is_valid_with_comma = np.isfinite(to_numbers(marked_numbers, ","))
    point_count = np.sum(is_valid_with_point & ~is_valid_with_comma)
    comma_count = np.sum(is_valid_with_comma & ~is_valid_with_point)
    if point_count or comma_count:
        return "," if comma_count > point_count else "."
    if model_schema and model_schema.decimal:
        return model_schema.decimal
    ambiguous_numbers = marked_numbers.filter(is_valid_with_point)
    if not len(ambiguous_numbers):
        return ""
    if delimiter == ";" or match_regex(ambiguous_numbers, ",").any():
        raise InputError(
            f"{ambiguous_numbers[0]} could have a decimal mark or a thousands separator. Pass ",
            Setting("decimal", "point"),
            " or ",
            Setting("decimal", "comma"),
        )
    return "."
