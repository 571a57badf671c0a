"""Parsing the file of display names."""

from pathlib import Path

import pyarrow as pa
import pytest

from beam_epca.report.display_names import read_display_names


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("1,Café, Inc\n2,b", "utf-8"),
        ('\ufeff"1","Café, Inc"\r\n\r\n"2","b"\r\n3,\r\n', "utf-8"),
        ('id,name\r 1 , "Café, Inc" \r9,"two\nlines"\r2,b,,\r', "utf-8"),
        ("site id\tname\r\n1\tCafé, Inc\r\n2\tb\r\n", "utf-16"),
        ("id;name\n1;Café, Inc\n2;b\n", "cp1252"),
    ],
)
def test_read_display_names_accepts_csv_dialects_and_encodings(text, encoding):
    Path("names.csv").write_bytes(text.encode(encoding))
    column_ids = ["1", "2", "3"]
    names = read_display_names("names.csv", pa.array(column_ids), encoding)
    assert [names.get(column_id) for column_id in column_ids] == ["Café, Inc", "b", None]
