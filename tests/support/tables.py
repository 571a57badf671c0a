"""A small table as CSV text, and a parser that treats every table as wide."""

import csv
import io
from dataclasses import replace
from pathlib import Path

from beam_epca.formats import INPUT_FORMATS
from beam_epca.io.parsers.delimited import parse_delimited
from tests.support.reference import generate_table

TABLE_DATA = generate_table(0, 120)
COLUMN_NAMES = ["mass", "height", "width", "flow rate", "größe"]
POSITIONAL_NAMES = ["1", "2", "3", "4", "5"]
TEXT_ROWS = [[f"{value:.3f}" for value in row] for row in TABLE_DATA]
CLEAN_CSV = "".join(",".join(row) + "\n" for row in [COLUMN_NAMES, *TEXT_ROWS])


def write_text(content, path="input"):
    """Write `content` without translating its line endings, and return `path`."""
    Path(path).write_text(content, "utf-8", newline="")
    return path


def format_csv(prefix=None, suffix=None, header=True, delimiter=","):
    """Return the table as text, with additional columns before and after the numeric ones.

    `prefix` and `suffix` map a column name to a function from the row index to the value.
    """
    prefix = prefix or {}
    suffix = suffix or {}
    output = io.StringIO()
    writer = csv.writer(output, delimiter=delimiter, lineterminator="\n")
    if header:
        writer.writerow([*prefix, *COLUMN_NAMES, *suffix])
    for index, row in enumerate(TEXT_ROWS):
        prefix_values = [get_value(index) for get_value in prefix.values()]
        suffix_values = [get_value(index) for get_value in suffix.values()]
        writer.writerow([*prefix_values, *row, *suffix_values])
    return output.getvalue()


def parse_as_wide_table(records, schema, validator):
    return parse_delimited(records, schema, validator, min_wide_field_count=1)


def register_wide_table_parser(monkeypatch):
    """Make pipelines in this process parse every text table as a wide one."""
    wide_format = replace(INPUT_FORMATS["table"], parser=f"{__name__}:parse_as_wide_table")
    monkeypatch.setitem(INPUT_FORMATS, "table", wide_format)
