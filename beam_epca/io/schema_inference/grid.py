"""Splitting sampled lines into a grid of fields, and finding the delimiter that fits best."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa

from beam_epca.data.arrays import Array
from beam_epca.io.parsers.numbers import to_numbers
from beam_epca.io.parsers.records import MAX_PREAMBLE_LINES, split_record
from beam_epca.io.schema_inference.line_fields import (
    MAX_INSPECTED_FIELDS,
    MAX_INSPECTED_LINES,
    compute_true_fraction,
)

# The candidate delimiters of a table, in order of precedence.
TABLE_DELIMITERS = "\t;|, "
# The `Grid.regularity` at which a delimiter is a candidate, and at which its grid is regular.
MIN_CANDIDATE_REGULARITY = 0.6
MIN_REGULARITY = 0.9
# Delimiters are scored on the last lines of the sample, which are unlikely to be a header.
SCORED_LINE_COUNT = 5
# Text contains spaces, so a space must score much higher than another delimiter.
SPACE_SCORE_WEIGHT = 0.5
# A space-delimited vector has at least this many values, and less than this fraction of text.
MIN_VECTOR_LENGTH = 2
MAX_VECTOR_TEXT_FRACTION = 0.1
# A space is not the delimiter if it leaves more unsplit lists per line than this.
MAX_UNSPLIT_LISTS_PER_LINE = 0.1


@dataclass(frozen=True)
class Grid:
    """Sampled lines, split at one delimiter."""

    delimiter: str
    lines: list[str]

    @cached_property
    def split_lines(self) -> list[list[str]]:
        """The fields of every line."""
        return [split_record(line, self.delimiter) for line in self.lines]

    @cached_property
    def field_count(self) -> int:
        """The most frequent number of fields in a line; the largest one in case of a tie."""
        line_counts = Counter(map(len, self.split_lines))
        return max(line_counts, key=lambda count: (line_counts[count], count), default=0)

    @cached_property
    def rows(self) -> list[list[str]]:
        """The fields of the lines that have `field_count` of them."""
        return [row for row in self.split_lines if len(row) == self.field_count]

    @property
    def regularity(self) -> float:
        """The fraction of the lines after the preamble that have `field_count` fields."""
        is_full_row = [len(row) == self.field_count for row in self.split_lines]
        preamble_length = min(is_full_row.index(True), MAX_PREAMBLE_LINES, len(is_full_row) // 2)
        return compute_true_fraction(is_full_row[preamble_length:])

    @property
    def is_regular(self) -> bool:
        """Whether nearly all lines have `field_count` fields."""
        return self.regularity >= MIN_REGULARITY

    @cached_property
    def numbers(self) -> Array:
        """The values of `rows`, of shape (len(rows), field_count). See `parse_numbers`."""
        return parse_numbers(list(chain(*self.rows))).reshape(-1, self.field_count)


def find_grid(lines: list[str], delimiter: str | None) -> Grid | None:
    """Return the grid with the most regular rows and the most numeric fields.

    Args:
        lines: Non-blank sampled lines.
        delimiter: The only delimiter to try, or None to try all `TABLE_DELIMITERS`.

    Returns:
        None if no delimiter gives most lines the same number of fields, and at least two.
    """
    grids = []
    for candidate in delimiter or TABLE_DELIMITERS:
        grid = Grid(candidate, lines[:MAX_INSPECTED_LINES])
        if grid.field_count < 2 or grid.regularity < MIN_CANDIDATE_REGULARITY:
            continue
        if not delimiter and candidate == " " and _has_unsplit_lists(grid):
            continue
        grids.append(grid)
    if any(grid.delimiter in "\t|" and grid.is_regular for grid in grids):
        # Spaces are then part of a field, unless they separate the values of a vector.
        grids = [grid for grid in grids if grid.delimiter != " " or _is_vector_after_id(grid)]
    return max(grids, key=_score_grid, default=None)


def parse_numbers(fields: list[str]) -> Array:
    """Parse `fields` with either decimal mark. A missing value gives NaN, and text infinity."""
    strings = pa.array(fields, pa.string())
    numbers = to_numbers(strings, ".")
    is_text = np.isinf(numbers)
    if is_text.any():
        return np.where(is_text, to_numbers(strings, ","), numbers)
    return numbers


def _score_grid(grid: Grid) -> tuple[bool, float]:
    """Return a sort key: regularity first, then the fraction of fields that are not text."""
    numeric_fraction = float(np.mean(~np.isinf(_parse_last_lines(grid))))
    if grid.delimiter == " ":
        numeric_fraction *= SPACE_SCORE_WEIGHT
    return grid.is_regular, numeric_fraction


def _parse_last_lines(grid: Grid) -> Array:
    return Grid(grid.delimiter, grid.lines[-SCORED_LINE_COUNT:]).numbers


def _is_vector_after_id(grid: Grid) -> bool:
    """Return whether all fields but the first are numbers, as in "u1<tab>0.5 1.5 2.5"."""
    values = _parse_last_lines(grid)[:, 1:]
    if values.shape[1] < MIN_VECTOR_LENGTH:
        return False
    return bool(np.mean(np.isinf(values)) < MAX_VECTOR_TEXT_FRACTION)


def _has_unsplit_lists(grid: Grid) -> bool:
    """Return whether space-delimited fields contain further delimiters, as in "1 a,b,c"."""
    unquoted_rows = [
        row[:MAX_INSPECTED_FIELDS]
        for row, line in zip(grid.split_lines, grid.lines, strict=True)
        if '"' not in line
    ]
    fields = [field for row in unquoted_rows for field in row if "," in field or ";" in field]
    # "1,5" may be a number with a decimal comma, but "1," is an element of a list.
    has_trailing_comma = np.array([field.endswith(",") for field in fields], bool)
    is_list = np.isinf(parse_numbers(fields)) | has_trailing_comma
    return bool(is_list.sum() > MAX_UNSPLIT_LISTS_PER_LINE * len(unquoted_rows))
