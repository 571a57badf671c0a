"""Every input row is scored or rejected."""

import csv

import numpy as np
import pandas as pd
import pytest

from beam_epca import InputError, Model
from tests.support.reading import read_rows
from tests.support.reference import assert_fits_table, generate_table, generate_visits, write_lines
from tests.support.tables import register_wide_table_parser

pytestmark = pytest.mark.usefixtures("single_worker")


def assert_rejects_only(actual, line_numbers, expected_rows, first_line_number=1):
    assert [rejected["line"] for rejected in actual.rejected] == line_numbers
    assert all("unmatched quote" in rejected["reason"] for rejected in actual.rejected)
    numbered_rows = enumerate(expected_rows, first_line_number)
    assert actual.entries == [row for number, row in numbered_rows if number not in line_numbers]


@pytest.mark.slow
@pytest.mark.parametrize("multiline", [False, True])
@pytest.mark.parametrize("distance", [1, 2, 150])
def test_stray_quotes_do_not_merge_visit_lines(multiline, distance):
    rows = generate_visits(0, 300)
    lines = list(map(",".join, rows))
    lines[100] += ',"weird al'
    lines[100 + distance] += ',pizza 12"'
    write_lines("visits.txt", lines)
    with pytest.raises(InputError, match="multiline=False"):
        read_rows("visits.txt")
    actual = read_rows("visits.txt", multiline=multiline)
    assert_rejects_only(actual, [101, 101 + distance], [dict.fromkeys(row, 1) for row in rows])


@pytest.mark.slow
@pytest.mark.parametrize("multiline", [None, True])
@pytest.mark.parametrize("delimiter", [",", ", "])
@pytest.mark.parametrize(
    ("open_index", "close_index", "distance"), [(0, 0, 1), (3, 3, 90), (3, 0, 2)]
)
def test_stray_quotes_do_not_merge_table_rows(
    multiline, delimiter, open_index, close_index, distance
):
    data = generate_table(0, 300, 2)
    rows = [["disk", str(first), str(second), "note"] for first, second in data.tolist()]
    rows[100][open_index] = '"weird al'
    rows[100 + distance][close_index] = 'pizza 12"'
    write_lines("table.csv", map(delimiter.join, [["product", "x", "y", "comment"], *rows]))
    expected = [{"x": first, "y": second} for first, second in data.tolist()]
    actual = read_rows("table.csv", multiline=multiline, format="table")
    assert_rejects_only(actual, [102, 102 + distance], expected, first_line_number=2)


@pytest.mark.parametrize("text_index", range(3))
@pytest.mark.parametrize(
    "text", ["one\ntwo", "good\nbut slow, loud, and big", "a, b\n\nc, d, e\nf"]
)
def test_quoted_line_breaks_stay_in_one_row(text_index, text):
    data = generate_table(0, 40, 2).tolist()
    rows = [["x", "y"], *map(list, data)]
    for row_index, row in enumerate(rows):
        row.insert(text_index, text if row_index else "review")
    with open("table.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    actual = read_rows("table.csv", format="table")
    assert actual.entries == [{"x": x, "y": y} for x, y in data]
    assert actual.rejected == []


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize(
    ("missing_marker", "delimiter", "header"),
    [("", ",", True), ("", "\t", False), ("NA", ",", False), ("-", " ", True), ("?", ";", True)],
)
@pytest.mark.slow
def test_row_of_missing_values_is_scored(
    cli, monkeypatch, is_wide, missing_marker, delimiter, header
):
    if is_wide:
        register_wide_table_parser(monkeypatch)
    data = generate_table(0, 61)
    data[::10] = np.nan
    frame = pd.DataFrame(data, columns=list("abcde" if header else "12345"))
    frame.to_csv("table.csv", index=False, na_rep=missing_marker, sep=delimiter, header=header)
    run = cli("fit", "table.csv", "--components=2")
    assert (run.summary["rows"], run.summary["cells_missing"]) == (61, 35)
    assert not run.scores[::10].any()
    assert_fits_table(Model.load("out/model"), data, list(frame.columns), None, 2)


def test_only_row_of_dashes_below_the_header_is_rejected():
    lines = ["x,y", "-,-", *(f"{x},{y}" for x, y in generate_table(0, 120, 2).tolist())]
    actual = read_rows(write_lines("table.csv", lines))
    assert len(actual.entries) == 120
    assert [rejected["line"] for rejected in actual.rejected] == [2]


def test_single_column_distinguishes_missing_value_from_blank_line():
    actual = read_rows(write_lines("table.csv", ["x", "1.5", '""', " ", "", "2.5"]), format="table")
    np.testing.assert_array_equal([row["x"] for row in actual.entries], [1.5, np.nan, 2.5])
