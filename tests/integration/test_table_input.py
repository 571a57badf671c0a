"""Reading delimited tables in the dialects that spreadsheets and other tools write."""

import re

import numpy as np
import pytest

from beam_epca import InputError
from beam_epca.io.text_files import COMPRESSIONS
from tests.support.reading import read_rows
from tests.support.reference import write_compressed, write_lines
from tests.support.tables import (
    CLEAN_CSV,
    COLUMN_NAMES,
    POSITIONAL_NAMES,
    TABLE_DATA,
    TEXT_ROWS,
    format_csv,
    register_wide_table_parser,
    write_text,
)

pytestmark = pytest.mark.usefixtures("single_worker")

# A first field with four integer digits, captured as `-1` and `234.500` in `-1234.500`.
FOUR_DIGIT_NUMBER_PATTERN = r"(?m)^(-?\d)(\d{3}[.,]\d+)"
DECIMAL_COMMA_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")


def insert_thousands_separator(content, separator):
    result, replacement_count = re.subn(FOUR_DIGIT_NUMBER_PATTERN, rf'"\1{separator}\2"', content)
    assert replacement_count > 0
    return result


def repeat_header(line_index):
    lines = CLEAN_CSV.splitlines(keepends=True)
    lines.insert(line_index, lines[0])
    return "".join(lines)


CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "bom": "\ufeff" + CLEAN_CSV,
    "separator line": CLEAN_CSV.replace("\n", "\n----,------,-----,---,--\n", 1),
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "no final newline": CLEAN_CSV[:-1],
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "pipes": CLEAN_CSV.replace(",", "|"),
    "spaces after delimiters": CLEAN_CSV.replace(",", ", "),
    "trailing delimiters": CLEAN_CSV.replace("\n", ",\n"),
    "trailing delimiters in first rows": CLEAN_CSV.replace("\n", ",,\n", 9),
    "blank rows": "\n" + CLEAN_CSV.replace("\n", "\n\n,,\n \n", 4) + ",,\n",
    "quotes": '"' + CLEAN_CSV.replace(",", '","').replace("\n", '"\n"')[:-1],
    "quotes after spaces": '"' + CLEAN_CSV.replace(",", '", "').replace("\n", '"\n"')[:-1],
    "title": "Measurements of 2024\n\n" + CLEAN_CSV,
    "padded title": "Measurements,,,,\n,,,,\n" + CLEAN_CSV,
    "group names": "Body,,Shape,,\n" + CLEAN_CSV,
    "comments": "# exported today\n# by hand\n" + CLEAN_CSV,
    "header as a comment": "# " + CLEAN_CSV,
    "delimiter hint": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "decimal commas": DECIMAL_COMMA_CSV,
    "thousands": insert_thousands_separator(CLEAN_CSV, ","),
    "german thousands": insert_thousands_separator(DECIMAL_COMMA_CSV, "."),
    "french thousands": insert_thousands_separator(DECIMAL_COMMA_CSV, "\u202f"),
    "minus signs": CLEAN_CSV.replace("-", "\u2212"),
    "decomposed accents": CLEAN_CSV.replace("ö", "o\u0308"),
    "concatenated files": repeat_header(52),
    "text columns": format_csv(
        prefix={"who": lambda index: f'Lee, "{index}"'},
        suffix={"when": lambda index: f"2024-01-{index % 9}"},
    ),
    "stray quotes": CLEAN_CSV.replace("\n", ',5" disk\n'),
    "line breaks": format_csv(
        suffix={"note": lambda index: "one\ntwo,\n\nthree" if index % 3 else ""}
    ),
}


@pytest.fixture(params=["narrow", "wide"])
def _each_table_parser(request, monkeypatch):
    if request.param == "wide":
        register_wide_table_parser(monkeypatch)


def get_values(actual, names):
    return [[row.get(name, 0) for name in names] for row in actual.entries]


def assert_table(actual, expected_names=COLUMN_NAMES, expected_data=TABLE_DATA):
    assert actual.rejected == []
    assert list(actual.entries[0]) == expected_names
    np.testing.assert_array_equal(get_values(actual, expected_names), expected_data)


@pytest.mark.usefixtures("_each_table_parser")
@pytest.mark.parametrize("variant", CSV_VARIANTS)
@pytest.mark.slow
def test_csv_variant_gives_the_same_table(variant):
    assert_table(read_rows(write_text(CSV_VARIANTS[variant])))


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["title", "line breaks", "concatenated files", "blank rows"])
def test_small_blocks_give_the_same_rows_and_line_numbers(variant):
    path = write_text(CSV_VARIANTS[variant])
    expected = read_rows(path)
    assert read_rows(path, options={"epca_block_bytes": 130}) == expected
    lines = CSV_VARIANTS[variant].split("\n")
    assert [lines[line_number - 1].split(",")[:5] for line_number in expected.lines] == TEXT_ROWS


@pytest.mark.slow
@pytest.mark.parametrize("preamble", ["", "\n", "Run of May\n"])
@pytest.mark.parametrize("delimiter", [",", " ", "   ", " \t"])
def test_columns_without_header_are_named_by_position(delimiter, preamble):
    padding = delimiter.strip(",\t")
    content = "".join(f"{padding}{delimiter.join(row)}{padding}\n" for row in TEXT_ROWS)
    assert_table(read_rows(write_text(preamble + content)), POSITIONAL_NAMES)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", COMPRESSIONS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_compressed_file_is_read_in_the_specified_encoding(suffix, encoding):
    path = f"input{suffix}"
    write_compressed(path, CLEAN_CSV.encode(encoding))
    assert_table(read_rows(path, encoding=encoding))
    if encoding != "utf-8":
        with pytest.raises(InputError) as error_info:
            read_rows(path)
        assert "encoding" in error_info.value.settings


def test_pandas_index_is_read_as_row_ids():
    actual = read_rows(write_text(",0,1,2,3,4\n" + format_csv({"": str}, header=False)))
    assert_table(actual, ["0", "1", "2", "3", "4"])
    assert actual.ids == [str(index) for index in range(120)]


def test_r_row_names_are_read_as_row_ids():
    header = " ".join(f'"{name}"' for name in COLUMN_NAMES)
    body = format_csv({"": str}, header=False, delimiter=" ")
    actual = read_rows(write_text(f"{header}\n{body}"))
    assert_table(actual)
    assert actual.ids == [str(index) for index in range(120)]


@pytest.mark.slow
@pytest.mark.usefixtures("_each_table_parser")
@pytest.mark.parametrize(
    "settings", [{"id_column": "who", "label_column": "kind"}, {"has_id": True, "label_column": 7}]
)
def test_id_and_label_columns_are_selected_by_name_or_position(settings):
    ids = [f"00{index}" for index in range(120)]
    labels = ["a", "b", None] * 40
    content = format_csv({"who": lambda index: ids[index]}, {"kind": lambda index: labels[index]})
    actual = read_rows(write_text(content), **settings)
    assert_table(actual)
    assert actual.ids == ids
    assert actual.labels == labels


@pytest.mark.usefixtures("_each_table_parser")
def test_first_column_of_signs_is_read_as_labels():
    actual = read_rows(write_text(format_csv({"": lambda index: (-1) ** index}, header=False)))
    assert_table(actual, POSITIONAL_NAMES)
    assert actual.labels == ["1", "-1"] * 60


@pytest.mark.usefixtures("_each_table_parser")
def test_columns_setting_selects_by_glob():
    actual = read_rows(write_text(CLEAN_CSV), columns=["*ight", "mass"])
    assert_table(actual, COLUMN_NAMES[:2], TABLE_DATA[:, :2])
    actual = read_rows(write_text(format_csv(header=False)), columns="[35]")
    assert_table(actual, ["3", "5"], TABLE_DATA[:, [2, 4]])


@pytest.mark.usefixtures("_each_table_parser")
def test_missing_value_tokens_and_booleans_are_converted():
    lines = ["a,b,c", "1.5,,True", "NA,2,false", "?,nan,", "3,null,1"]
    actual = read_rows(write_lines("input", lines), format="table")
    expected = [[1.5, np.nan, 1], [np.nan, 2, 0], [np.nan] * 3, [3, np.nan, 1]]
    np.testing.assert_array_equal(get_values(actual, "abc"), expected)


@pytest.mark.parametrize(
    ("line", "expected_reason"),
    [
        ("x,1,2,inf,4,5", "column width"),
        ("x,1,2,3,-Infinity,5", "column flow rate"),
        ("x,1,twelve,3,4,5", "column height"),
        ("x,1,2,3,4,1e99", "column größe"),
        ('x,1,2,3,4,"1,5"', "column größe"),
        ("x,1,2,3", "6 fields"),
        ("x,1,2,3,4,5,6", "6 fields"),
        ('"x,1,2,3,4,5', "quote"),
        ("Total,1,2,3,4,5", "totals"),
        ("Source: our own,,,,,", "note"),
    ],
)
@pytest.mark.parametrize("line_index", [1, 60, 121])
@pytest.mark.usefixtures("_each_table_parser")
@pytest.mark.slow
def test_reader_rejects_only_the_invalid_line(line, expected_reason, line_index):
    lines = format_csv({"who": lambda index: "x"}).splitlines()
    lines.insert(line_index, line)
    actual = read_rows(write_lines("input", lines))
    (rejected,) = actual.rejected
    assert (rejected["line"], rejected["text"]) == (line_index + 1, line)
    assert expected_reason in rejected["reason"]
    actual.rejected.clear()
    assert_table(actual)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "expected_message", "settings"),
    [
        pytest.param(
            format_csv({"user_id": lambda index: index * 7 % 120}),
            "id_column='user_id'",
            {"has_id": True},
            id="id",
        ),
        pytest.param(
            format_csv({"nr": lambda index: index + 1}),
            "id_column='nr'",
            {"id_column": "nr"},
            id="row number",
        ),
        pytest.param(
            format_csv(suffix={"label": lambda index: index % 3}),
            "label_column",
            {"label_column": "label"},
            id="label",
        ),
        pytest.param(
            format_csv({"sick": lambda index: index % 2}),
            "label_column='sick'",
            {"has_label": True},
            id="two values",
        ),
        pytest.param(
            format_csv(suffix={"%": lambda index: f"{index}%"}),
            "with columns",
            {"columns": "??*"},
            id="unit",
        ),
        pytest.param(
            format_csv({"w": lambda index: f"{index}-" if index % 3 else ""}),
            "5-",
            {"columns": "??*"},
            id="trailing minus",
        ),
        pytest.param(
            format_csv({"date": lambda index: 45_000 + index % 9}),
            "time_column",
            {"time_column": "date"},
            id="time",
        ),
        pytest.param("a,b,c,d,e\n" + CLEAN_CSV, "skip_lines", {"skip_lines": 1}, id="two headers"),
    ],
)
def test_ambiguous_table_requires_a_setting(content, expected_message, settings):
    path = write_text(content)
    with pytest.raises(InputError, match=expected_message):
        read_rows(path)
    assert_table(read_rows(path, **settings))


def test_empty_column_is_not_read_as_labels():
    actual = read_rows(write_text(format_csv(suffix={"class": lambda index: ""})))
    assert set(actual.labels) == {None}
    np.testing.assert_array_equal(get_values(actual, ["mass"]), TABLE_DATA[:, :1])


@pytest.mark.parametrize("has_header", [True, False])
def test_first_row_without_numbers_is_not_read_as_a_header(has_header):
    lines = ["shop 77,town 1,"]
    lines += [f"shop {index},town {index % 3},{index * 7 % 11}.5" for index in range(40)]
    if has_header:
        lines.insert(0, "shop,town,sales")
    actual = read_rows(write_lines("input", lines), format="table", has_id=True)
    assert actual.ids[:2] == ["shop 77", "shop 0"]


def test_ambiguous_decimal_separator_requires_a_setting():
    path = write_lines("input", ["a;b", "1,234;5", "2,500;7"])
    with pytest.raises(InputError) as error_info:
        read_rows(path, format="table")
    assert "decimal" in error_info.value.settings
    assert read_rows(path, format="table", decimal="comma").entries[0]["a"] == 1.234
    assert read_rows(path, format="table", decimal="point").entries[0]["a"] == 1234


def test_numeric_header_requires_a_setting():
    header = ",".join(str(400 + 2 * index) for index in range(10))
    path = write_lines("input", [header, *(",".join(row * 2) for row in TEXT_ROWS)])
    with pytest.raises(InputError, match="header=True or header=False"):
        read_rows(path)
    assert len(read_rows(path, header=True).entries) == 120
    assert len(read_rows(path, header=False).entries) == 121


def test_files_must_have_the_same_header():
    write_text(CLEAN_CSV, "a")
    write_text(CSV_VARIANTS["title"], "b")
    assert len(read_rows(["a", "b"]).entries) == 240
    write_text(CLEAN_CSV.replace("mass,height", "height,mass"), "b")
    with pytest.raises(InputError, match="b does not have the header"):
        read_rows(["a", "b"])


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"id_column": "maas"}, "is it mass"),
        ({"columns": "x*"}, "matches no column"),
        ({"counts": True}, "counts does not apply"),
        ({"weight_column": "mass"}, "is for events"),
        ({"id_column": "mass", "label_column": "1"}, "two roles"),
        ({"format": "parquet"}, "not a Parquet file"),
    ],
)
def test_invalid_settings_raise(settings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_rows(write_text(CLEAN_CSV), **settings)


def test_label_file_has_one_label_per_valid_or_rejected_row():
    lines = [" ".join(row) for row in TEXT_ROWS]
    path = write_lines("input", ["", *lines[:70], "1 2 x 4 5", "", *lines[70:]])
    labels = [f"l{index}" for index in range(121)]
    options = {"epca_block_bytes": 500}
    actual = read_rows(path, options=options, label_file=write_lines("labels", [*labels, ""]))
    assert actual.labels == labels[:70] + labels[71:]
    with pytest.raises(InputError, match="120 labels for 121 rows"):
        read_rows(path, options=options, label_file=write_lines("labels", labels[1:]))
