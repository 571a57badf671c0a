"""Distinguishing the preamble and the header of a delimited table from its first row."""

import re
from functools import cached_property

import numpy as np

from beam_epca.data.arrays import Array
from beam_epca.errors import InputError, Setting
from beam_epca.io.parsers.numbers import NUMBER_PATTERN
from beam_epca.io.parsers.records import MAX_PREAMBLE_LINES, parse_header_names, split_record
from beam_epca.io.schema_inference.field_sample import ITEM_NAME, USER_NAME
from beam_epca.io.schema_inference.grid import Grid, parse_numbers
from beam_epca.io.schema_inference.line_fields import compute_true_fraction, drop_blank_lines

# This many consecutive integers, such as 0,1,2, are a header.
MIN_CONSECUTIVE_NAMES = 3
# This many increasing numbers, such as wavelengths, are unlikely to be a row.
MIN_INCREASING_NAMES = 8


class HeaderDetector:
    """Classifies the lines of a file up to its first data row.

    Args:
        lines: The sampled lines of one file, including blank ones.
        grid: The non-blank sampled lines of all files.
    """

    def __init__(self, lines: list[str], grid: Grid) -> None:
        self._lines = lines[: MAX_PREAMBLE_LINES + 1]
        self._grid = grid
        # The second half of the sample is unlikely to include a header.
        numbers = grid.numbers[len(grid.numbers) // 2 :]
        self._is_numeric_column = np.isfinite(numbers).sum(axis=0) > np.isinf(numbers).sum(axis=0)
        data_indices = (index for index, line in enumerate(self._lines) if self._is_data_row(line))
        self._first_row_index = next(data_indices, len(self._lines))

    def find_preamble(self) -> list[str]:
        """Return the comments and text lines above the data. Other lines are malformed rows."""
        lines = [line.strip() for line in self._lines[: self._first_row_index]]
        lines = [line for line in lines if line.startswith("#") or _is_mostly_text(line)]
        return [line for line in lines if not self._is_row_of_missing_values(line)]

    def find_header(self, has_header: bool | None, expected_names: list[str]) -> list[str]:
        """Return the names in the header, or an empty list if there is no header.

        Args:
            has_header: The setting `header`.
            expected_names: Names that identify a line as the header, if it has all of them.

        Raises:
            InputError: If several lines could be the header, or the first could also be a row.
        """
        if has_header is False:
            return []
        name_lists = [
            parse_header_names(line, self._grid.delimiter)
            for line in self._lines[: self._first_row_index + 1]
        ]
        for names in name_lists:
            if expected_names and set(expected_names) <= set(names):
                return names
        first_row = name_lists[-1]
        candidates = self._select_candidates(name_lists[: self._first_row_index], len(first_row))
        if len(candidates) > 1:
            raise InputError(
                f"more than one line could be the header: {candidates[0][:3]} and "
                f"{candidates[1][:3]}. Set ",
                Setting("skip_lines"),
                " to the number of lines above the header",
            )
        if candidates:
            return candidates[0]
        return first_row if has_header or self._is_first_row_header(first_row) else []

    def _select_candidates(self, name_lists: list[list[str]], field_count: int) -> list[list[str]]:
        """Return the lines that could be the header, preferring distinct names for all fields."""
        candidates = [names for names in name_lists if self._could_be_header(names, field_count)]
        candidates = [names for names in candidates if len(set(names)) == len(names)] or candidates
        return [names for names in candidates if len(names) >= field_count] or candidates

    def _could_be_header(self, names: list[str], field_count: int) -> bool:
        """Return whether `names` are text and name most fields, unlike the title "Results,,,"."""
        name_count = sum(map(bool, names))
        # R omits the name of the first column.
        if name_count <= field_count / 2 or len(names) < field_count - 1:
            return False
        if not _is_mostly_text(" ".join(names)):
            return False
        if not self._is_numeric_column.any():
            return True
        # A header names some numeric column. "ann,NA,NA" is a row with missing values.
        return not np.isnan(self._parse_row(names)[self._is_numeric_column]).all()

    def _is_row_of_missing_values(self, line: str) -> bool:
        """Return whether `line` is a full row without values, such as "NA,NA,NA"."""
        row = split_record(line, self._grid.delimiter)
        return len(row) == self._grid.field_count and bool(np.isnan(parse_numbers(row)).all())

    def _is_data_row(self, line: str) -> bool:
        """Return whether `line` has all fields, and mostly numbers in the numeric columns."""
        row = split_record(line, self._grid.delimiter)
        if len(row) < self._grid.field_count or not drop_blank_lines([line]):
            return False
        if not self._is_numeric_column.any():
            value_count = sum(bool(field.strip()) for field in row)
            return 1 < value_count <= self._grid.field_count
        numbers = self._parse_row(row)[self._is_numeric_column]
        text_count = np.isinf(numbers).sum()
        if np.isfinite(numbers).sum() >= max(text_count, 1):
            return True
        # The numbers are missing, or one is malformed, so only the text fields can identify a row.
        return bool(text_count <= 1) and self._has_row_text_patterns(row)

    def _has_row_text_patterns(self, row: list[str]) -> bool:
        """Return whether each text field resembles those of valid rows, as "u7" does "u12"."""
        patterns = [(index, _mask_digits(row[index])) for index in self._text_column_indices]
        has_text = any(pattern for _, pattern in patterns)
        return has_text and self._row_text_patterns.issuperset(patterns)

    @cached_property
    def _text_column_indices(self) -> list[int]:
        return np.flatnonzero(~self._is_numeric_column).tolist()

    @cached_property
    def _row_text_patterns(self) -> set[tuple[int, str]]:
        """The (column index, pattern) of every text field in a row with valid numbers."""
        numbers = self._grid.numbers[:, self._is_numeric_column]
        is_valid_row = np.isfinite(numbers).any(axis=1) & ~np.isinf(numbers).any(axis=1)
        return {
            (column_index, _mask_digits(self._grid.rows[row_index][column_index]))
            for row_index in np.flatnonzero(is_valid_row)
            for column_index in self._text_column_indices
        }

    def _parse_row(self, row: list[str]) -> Array:
        """Return the numbers of `row`, padded or truncated to the field count of the grid."""
        field_count = self._grid.field_count
        return parse_numbers((row + [""] * field_count)[:field_count])

    def _is_first_row_header(self, names: list[str]) -> bool:
        """Return whether a line that is valid as data is a header, like "0,1,2" or "user,item"."""
        if self._is_numeric_column.any():
            return self._is_numeric_header(names)
        return _is_text_header(names, self._grid.rows[1:])

    def _is_numeric_header(self, names: list[str]) -> bool:
        """Return whether `names` are increasing numbers that label columns, unlike the other rows.

        "0,1,2" and "id,400,402" are headers. A long series such as "400,402,404..." is ambiguous,
        and raises `InputError`.
        """
        numbers = self._parse_row(names)
        is_compared = self._is_numeric_column & np.isfinite(numbers)
        series = numbers[is_compared]
        steps = np.diff(series)
        if len(series) < 2 or np.any(steps <= 0):
            return False
        other_rows = self._grid.numbers[1:, is_compared]
        # The sample includes the header of every file.
        other_rows = other_rows[np.any(other_rows != series, axis=1)]
        is_increasing_row = np.all(other_rows[:, 1:] > other_rows[:, :-1], axis=1)
        if not len(other_rows) or is_increasing_row.mean() > 0.5:
            return False
        has_text_name = np.isinf(numbers[self._is_numeric_column]).any()
        is_consecutive = len(series) >= MIN_CONSECUTIVE_NAMES and np.all(steps == 1)
        if has_text_name or is_consecutive:
            return True
        if len(series) < MIN_INCREASING_NAMES or is_increasing_row.any():
            return False
        raise _build_ambiguous_header_error(names)


def _is_text_header(names: list[str], other_rows: list[list[str]]) -> bool:
    """Return whether the first line of a table without numbers names a user or an item column.

    Raises:
        InputError: If it does not, but no field resembles its column, as "a,b" above "u1,s7".
    """
    if any(map(USER_NAME.fullmatch, names)) or any(map(ITEM_NAME.fullmatch, names)):
        return True
    patterns = {
        (index, _mask_digits(field)) for row in other_rows for index, field in enumerate(row)
    }
    if other_rows and patterns.isdisjoint(enumerate(map(_mask_digits, names))):
        raise _build_ambiguous_header_error(names)
    return False


def _is_mostly_text(line: str) -> bool:
    """Return whether at least half of the tokens are neither numbers nor punctuation."""
    tokens = re.findall(r"[^\s,;|\"]+", line)
    is_text = (not re.fullmatch(rf"{NUMBER_PATTERN}|\W+", token) for token in tokens)
    return compute_true_fraction(is_text) >= 0.5


def _mask_digits(field: str) -> str:
    """Return the pattern of `field`, with 0 for each run of digits: "u0" for "u17"."""
    return re.sub(r"\d+", "0", field.strip())


def _build_ambiguous_header_error(names: list[str]) -> InputError:
    return InputError(
        f"the first line ({', '.join(names[:4])}) could be a header or a row. Pass ",
        Setting("header", True),
        " or ",
        Setting("header", False),
    )
