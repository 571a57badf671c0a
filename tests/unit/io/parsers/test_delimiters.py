"""Delimiters of several bytes."""

import pytest

from beam_epca import InputError
from tests.support.containers import ENTRIES, MATRIX, PRESENCE, USERS
from tests.support.reading import parse_files
from tests.support.reference import write_lines

DELIMITERS = ["::", "||", " | ", "§", "~*~"]


@pytest.mark.parametrize("delimiter", DELIMITERS)
def test_table_is_split_outside_quotes(delimiter):
    lines = [delimiter.join(["name", *(f"c{index}" for index in range(1, 10))])]
    lines += [delimiter.join([f'"a{delimiter}b:c"', *map(str, row)]) for row in MATRIX]
    invalid_line = delimiter.join("xyz")
    path = write_lines("in.txt", [*lines, invalid_line])
    actual = parse_files(path, 300, delimiter=delimiter, id_column="name")
    assert actual.entries == [{f"c{k}": v for k, v in entries.items()} for entries in ENTRIES]
    assert set(actual.ids) == {f"a{delimiter}b:c"}
    assert [record["text"] for record in actual.rejected] == [invalid_line]
    assert actual.schema.delimiter == delimiter


@pytest.mark.parametrize("delimiter", DELIMITERS)
def test_visit_lines_are_split(delimiter):
    lines = [delimiter.join([user, *ids]) for user, ids in zip(USERS, PRESENCE, strict=True)]
    actual = parse_files(write_lines("in.txt", lines), delimiter=delimiter, has_id=True)
    assert (actual.ids, actual.entries) == (USERS, PRESENCE)


def test_double_colon_is_inferred():
    write_lines(
        "ratings.dat", ["1::1193::5::978300760", "1::661::3::978302109", "2::661::4::978301968"]
    )
    assert parse_files("ratings.dat", format="events").entries == [
        {"1193": 5},
        {"661": 3},
        {"661": 4},
    ]
    with pytest.raises(InputError, match="a table, ids or an event log"):
        parse_files("ratings.dat")
