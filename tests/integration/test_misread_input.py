"""Input in an unsupported syntax, or with inconsistent schemas, raises an error."""

import json
from pathlib import Path

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp

from beam_epca import InputError, Model, ParseVisits, RejectedLines
from tests.support.reading import collect_elements, read_rows
from tests.support.reference import (
    assert_fits_visits,
    generate_table,
    generate_visits,
    write_lines,
    write_visits,
)

pytestmark = pytest.mark.usefixtures("single_worker")

ROWS = generate_visits(0, 120, prefix="")
EVENTS = [(f"u{index}", name) for index, row in enumerate(ROWS) for name in row]
SETTINGS = [{}, {"format": "visits"}, {"format": "visits", "has_id": True, "skip_lines": 1}]


def format_pairs(row):
    return [f"{name}:{index + 1}" for index, name in enumerate(row)]


UNSUPPORTED_SYNTAXES = {
    "Python lists": ("brackets", str),
    "integer lists": ("brackets", lambda row: str(list(map(int, row)))),
    "NumPy arrays": ("brackets", lambda row: str(np.array(row, int))),
    "tuples": ("brackets", lambda row: str(tuple(map(int, row)))),
    "PostgreSQL arrays": ("brackets", lambda row: "{" + ",".join(row) + "}"),
    "JSON arrays": ("brackets", lambda row: json.dumps(row, separators=(",", ":"))),
    "JSON array": ("JSON", lambda row: json.dumps({"sites": row}) + ","),
    "comma-separated pairs": ("id:value", lambda row: ",".join(format_pairs(row))),
    "pairs with equals signs": ("id:value", lambda row: " ".join(f"{name}=2" for name in row)),
    "named pairs": ("id:value", lambda row: ";".join(f"s{name}:1.5" for name in row)),
    "pipes": ("separator", "|".join),
    "carets": ("separator", "^".join),
}


@pytest.mark.parametrize("settings", SETTINGS, ids=["inferred", "format", "all"])
@pytest.mark.parametrize("syntax", UNSUPPORTED_SYNTAXES)
def test_unsupported_syntax_is_never_read_as_ids(syntax, settings):
    message, format_row = UNSUPPORTED_SYNTAXES[syntax]
    lines = list(map(format_row, ROWS))
    if settings.get("has_id"):
        lines = [f"u{index}\t{line}" for index, line in enumerate(["sites", *lines])]
    with pytest.raises(InputError, match=message):
        read_rows(write_lines("input.txt", lines), **settings)


@pytest.mark.parametrize("separator", ["|", ";", ",", ", ", " "])
def test_list_in_event_item_is_rejected(separator):
    frame = pd.DataFrame({"user": range(len(ROWS)), "item": list(map(separator.join, ROWS))})
    frame.to_csv("events.csv", index=False)
    frame.to_parquet("events.parquet")
    for path in ("events.csv", "events.parquet"):
        with pytest.raises(InputError, match="separator"):
            read_rows(path, user_column="user", item_column="item")


@pytest.mark.slow
@pytest.mark.parametrize(
    "template",
    [
        "https://shop.example/a,b;c?ids[]={}|x",
        "http://[2001:db8::1]:80/{}",
        "2001:db8::{}",
        "Matrix, The ({})",
        "[REC] {}",
        "({}) Days of Summer",
        "Star Trek: Part {} [Blu-ray]",
        "[tag{}]",
    ],
)
def test_urls_and_names_are_valid_ids(template):
    rows = [list(map(template.format, row)) for row in ROWS]
    actual = read_rows(
        write_visits("visits.txt", rows, "\t"), format="visits", has_id=False, has_label=False
    )
    assert actual.entries == [dict.fromkeys(row, 1) for row in rows]
    assert actual.rejected == []


@pytest.mark.parametrize("delimiter", [None, "space", "comma"])
@pytest.mark.parametrize("list_separator", [" ", ", "])
def test_quoted_list_is_rejected_with_any_delimiter(list_separator, delimiter):
    rows = generate_visits(0, 120)
    lines = (f'u{index},"{list_separator.join(row)}"' for index, row in enumerate(rows))
    with pytest.raises(InputError, match=r"quotes|separator"):
        read_rows(
            write_lines("visits.csv", lines), format="visits", has_id=True, delimiter=delimiter
        )


def test_rare_ids_with_separators_are_valid_in_long_rows():
    rows = [[*row, *(f"film {index}" for index in range(9))] for row in ROWS]
    for row in rows[:80]:
        row.append("20,000 Leagues")
    assert read_rows(write_visits("visits.txt", rows, "\t")).entries[0].keys() == set(rows[0])


@pytest.mark.parametrize(("lead_delimiter", "delimiter"), [(",", ";"), ("|", " "), (":", ",")])
def test_has_id_keeps_the_first_item_id(lead_delimiter, delimiter):
    rows = generate_visits(0, 120)
    lines = [f"u{index}{lead_delimiter}{delimiter.join(row)}" for index, row in enumerate(rows)]
    with pytest.raises(InputError, match="has_id=True"):
        read_rows(write_lines("visits.txt", lines), format="visits")
    actual = read_rows("visits.txt", format="visits", has_id=True)
    assert actual.entries == [dict.fromkeys(row, 1) for row in rows]


def test_ids_with_a_numeric_suffix_require_the_format():
    rows = [[f"shop.example:{name}" for name in row] for row in ROWS]
    with pytest.raises(InputError, match="id:value"):
        read_rows(write_visits("visits.txt", rows))
    actual = read_rows("visits.txt", format="visits")
    assert actual.entries == [dict.fromkeys(row, 1) for row in rows]


@pytest.mark.parametrize("line", ["1 3:1 5:0.5", '["a"]', '{"a":1}'])
def test_unsupported_syntax_without_a_sample_is_rejected(line):
    lines = [line, "lunch at 12:30"]
    (rejected,) = collect_elements(
        lambda pipeline: (
            pipeline | beam.Create(lines) | ParseVisits(max_rejected=1) | RejectedLines()
        )
    )
    assert rejected["text"].to_pylist() == [line]


def test_unsupported_file_formats_are_named_in_the_error():
    matrix = sp.random_array((30, 8), density=0.5, rng=0)
    sp.save_npz("matrix.npz", matrix)
    np.save("matrix.npy", matrix.toarray())
    for suffix, name in (("npz", "SciPy"), ("npy", "NumPy")):
        for settings in ({}, {"format": "events", "skip_lines": 2}):
            with pytest.raises(InputError, match=name):
                read_rows(f"matrix.{suffix}", **settings)


def test_svmlight_with_several_labels_or_row_ids_is_recognized():
    expected = [{name: index + 1 for index, name in enumerate(row)} for row in ROWS]
    write_lines("labels.svm", (" ".join(["0,3", *format_pairs(row)]) for row in ROWS))
    assert read_rows("labels.svm").entries == expected
    write_lines("ids.svm", (" ".join(["ann", *format_pairs(row)]) for row in ROWS))
    with pytest.raises(InputError, match="has_id=True"):
        read_rows("ids.svm")
    assert read_rows("ids.svm", has_id=True).entries == expected


def test_header_without_rows_is_reported():
    with pytest.raises(InputError, match="header with no rows"):
        read_rows(write_lines("table.csv", ["height,weight"]))


@pytest.mark.slow
@pytest.mark.parametrize("delimiter", ["\t", "|", ","])
@pytest.mark.parametrize("has_header", [False, True])
def test_event_items_are_not_split_at_spaces(delimiter, has_header):
    lines = [f"{user}{delimiter}film {item}" for user, item in EVENTS]
    if has_header:
        lines.insert(0, f"user{delimiter}item")
    actual = read_rows(write_lines("events.txt", lines), format="events")
    expected = {f"u{index}": {f"film {name}": 1 for name in row} for index, row in enumerate(ROWS)}
    assert dict(zip(actual.ids, actual.entries, strict=True)) == expected


def test_stray_fields_do_not_turn_events_into_visit_lines():
    lines = ["user,item,,", *(f"{user},{item},," for user, item in EVENTS)]
    lines[5] = lines[5][:-1] + "3.5,"
    lines[9] = lines[9][:-1] + "3.5,4.5"
    with pytest.raises(InputError, match="format='events'"):
        read_rows(write_lines("events.csv", lines))


@pytest.mark.parametrize("path", ["table.csv", "table.parquet"])
def test_nested_feature_column_is_not_ignored(path):
    data = generate_table(0)
    frame = pd.DataFrame({"age": data[:, 0], "features": data.tolist()})
    if path == "table.csv":
        frame.to_csv(path, index=False)
    else:
        frame["features"] = [{"values": row} for row in data.tolist()]
        frame.to_parquet(path, index=False)
    with pytest.raises(InputError, match="column features holds nested values"):
        read_rows(path, format="table")
    assert read_rows(path, columns="age").entries == [{"age": age} for age in data[:, 0]]


def test_second_id_column_is_not_a_feature():
    frame = pd.DataFrame(generate_table(0, columns=3), columns=["x", "y", "z"])
    frame.insert(0, "Unnamed: 0", frame.index * 7 % 60)
    frame.to_csv("table.csv")
    assert list(read_rows("table.csv").entries[1]) == ["x", "y", "z"]
    frame.rename(columns={"Unnamed: 0": "store_id"}).to_csv("table.csv")
    with pytest.raises(InputError, match="store_id looks like a second id"):
        read_rows("table.csv")


def test_fit_rejects_ids_that_do_not_repeat(cli):
    rows = [[f"{name}@{index}" for name in row] + ["GET"] for index, row in enumerate(ROWS)]
    message = cli.expect_error("fit", write_visits("visits.txt", rows), "--no-id")
    assert "occur in more than one row" in message


PREFIX_FORMATTERS = {
    "signs": lambda index, row: str(index % 2 * 2 - 1),
    "binary labels": lambda index, row: str(index % 2),
    "row ids": lambda index, row: f"u{index}",
    "counts": lambda index, row: str(len(row)),
}


@pytest.mark.parametrize("settings", [{}, {"has_label": True}, {"has_id": True}])
@pytest.mark.parametrize("prefix", PREFIX_FORMATTERS)
def test_files_with_different_prefix_fields_are_rejected(prefix, settings):
    write_visits("day1.txt", ROWS)
    format_prefix = PREFIX_FORMATTERS[prefix]
    write_visits("day2.txt", [[format_prefix(index, row), *row] for index, row in enumerate(ROWS)])
    with pytest.raises(InputError, match=r"field 1 of day2\.txt .* same leading fields"):
        read_rows(["day1.txt", "day2.txt"], **settings)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"x": [0.5, 1.5]}, {"x": [0.5, 1.5], "y": [2.5, 3.5]}, "numeric column 'y'"),
        ({"x": [0.5, 1.5], "y": [None, None]}, {"x": [0.5], "y": [2.5]}, "column y is null"),
        ({"x": [[1], [2, 3]]}, {"x": [[0.5, 1.5]]}, "column x is list"),
    ],
)
def test_parquet_files_with_different_schemas_are_rejected(first, second, message):
    pq.write_table(pa.table(first), "first.parquet")
    pq.write_table(pa.table(second), "second.parquet")
    with pytest.raises(InputError, match=message):
        read_rows(["first.parquet", "second.parquet"])


def test_item_ids_written_as_integers_and_floats_are_rejected(cli):
    write_lines("day1.csv", ["user,item", *(f"{user},{item}" for user, item in EVENTS[:300])])
    write_lines("day2.csv", ["user,item", *(f"{user},{item}.0" for user, item in EVENTS[300:])])
    message = cli.expect_error("fit", "day*.csv", "--format=events")
    assert "both as integers and as floats" in message


def test_user_ids_written_as_integers_and_floats_are_one_user(cli, monkeypatch):
    warnings = []
    monkeypatch.setattr("beam_epca.data.ids._warn_normalized_user_ids", lambda: warnings.append(1))
    for start, suffix in enumerate(["", ".0"]):
        lines = (f"{user[1:]}{suffix},{item}" for user, item in EVENTS[start::2])
        write_lines(f"day{start}.csv", ["user,item", *lines])
    run = cli("fit", "day*.csv", "--format=events")
    assert sorted(map(int, run.table["row_id"].to_pylist())) == list(range(len(ROWS)))
    assert_fits_visits(Model.load(Path("out/model")), ROWS)
    assert warnings


def test_version_numbers_are_distinct_ids(cli):
    names = ["2", "2.0", "2.1", "2.5", "3.1"]
    rows = [sorted({names[int(name) % 5] for name in row}) for row in ROWS]
    run = cli("fit", write_visits("visits.txt", rows), "--format=visits")
    assert run.summary["columns_seen"] == 5
