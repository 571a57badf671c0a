"""Reading visit files: the inferred input schema, and the rows that it gives."""

from pathlib import Path

import pytest

from beam_epca.errors import InputError
from tests.support.reading import read_rows
from tests.support.reference import generate_visits, write_lines, write_visits

pytestmark = pytest.mark.usefixtures("single_worker")

ROWS = generate_visits(0, 120, prefix="")
LINES = [" ".join(row) for row in ROWS]
NAMED_ROWS = [
    [f"whole milk {name}" if int(name) % 2 else f"tea{name}" for name in row] for row in ROWS
]
SIGN_LABELS = ["1", "-1", "-1"] * 40
USER_IDS = [f"u{index}" for index in range(120)]


def format_prefixed_lines(prefixes, terminator=" ", rows=ROWS, delimiter=" "):
    pairs = zip(prefixes, rows, strict=True)
    return [prefix + terminator + delimiter.join(row) for prefix, row in pairs]


def to_binary_entries(rows):
    return [dict.fromkeys(row, 1) for row in rows]


def assert_rows_equal(actual, expected_rows=ROWS, ids=None, labels=None):
    assert actual.rejected == []
    assert actual.entries == to_binary_entries(expected_rows)
    assert actual.ids == (ids or [None] * len(expected_rows))
    assert actual.labels == (labels or [None] * len(expected_rows))


@pytest.mark.slow
@pytest.mark.parametrize("delimiter", [" ", "  ", "\t", ",", ", ", ";", " ; "])
def test_delimiter_is_inferred(delimiter):
    assert_rows_equal(read_rows(write_visits("f", ROWS, delimiter)))


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
def test_ids_keep_inner_spaces(delimiter):
    assert_rows_equal(read_rows(write_visits("f", NAMED_ROWS, delimiter)), NAMED_ROWS)


TEXT_VARIANTS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no final newline": lambda text: text[:-1],
    "trailing delimiters": lambda text: text.replace("\n", ",,\n"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n,,,\n \n", 9),
    "quotes": lambda text: '"' + text.replace(",", '","').replace("\n", '"\n"')[:-1],
    "repeated ids": lambda text: "".join(f"{line},{line}\n" for line in text.split("\n")[:-1]),
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_text_variants_give_the_same_rows(variant):
    text = "".join(",".join(row) + "\n" for row in NAMED_ROWS)
    Path("f").write_text(TEXT_VARIANTS[variant](text), newline="")
    assert_rows_equal(read_rows("f"), NAMED_ROWS)


def test_quoted_id_may_contain_the_delimiter():
    actual = read_rows(write_lines("f", ['"a, b",c', 'c,"say ""hi""",d', "d"]))
    assert_rows_equal(actual, [["a, b", "c"], ["c", 'say "hi"', "d"], ["d"]])


def test_ids_are_opaque_strings():
    rows = [["007", "7", "9" * 30], ["-1", "$(x)", "<b>", "語"], ["7"]]
    assert_rows_equal(read_rows(write_visits("f", rows)), rows)


def test_digit_groups_are_joined_as_in_the_epca_paper():
    actual = read_rows(write_lines("f", ["24 409, 38 115, 44 944", "38115, 7", "24 409"]))
    assert_rows_equal(actual, [["24409", "38115", "44944"], ["38115", "7"], ["24409"]])


@pytest.mark.parametrize(
    ("terminator", "delimiter"), [(" ", " "), ("\t", " "), (" ", ","), (",", ",")]
)
def test_leading_signs_are_inferred_as_labels(terminator, delimiter):
    write_lines("f", format_prefixed_lines(SIGN_LABELS, terminator, ROWS, delimiter))
    assert_rows_equal(read_rows("f"), labels=SIGN_LABELS)


@pytest.mark.parametrize("terminator", [" ", "\t", ","])
def test_row_id_precedes_label(terminator):
    prefixes = map(terminator.join, zip(USER_IDS, SIGN_LABELS, strict=True))
    write_lines("f", format_prefixed_lines(prefixes, terminator, NAMED_ROWS, ","))
    actual = read_rows("f", has_id=True, has_label=True)
    assert_rows_equal(actual, NAMED_ROWS, USER_IDS, SIGN_LABELS)


def test_line_with_only_a_row_id_is_a_zero_row():
    actual = read_rows(write_lines("f", ["u1 a b", "u2", "", "u3 b"]), has_id=True)
    assert_rows_equal(actual, [["a", "b"], [], ["b"]], ["u1", "u2", "u3"])
    assert actual.lines == [1, 2, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "name", "value"),
    [
        (format_prefixed_lines(["0", "1"] * 60), "has_label", True),
        (format_prefixed_lines(USER_IDS), "has_id", True),
        (format_prefixed_lines([str(len(row)) for row in ROWS]), "skip_fields", 1),
        (format_prefixed_lines(["red", "blue"] * 60, "\t"), "has_label", True),
        (["visited sites", *LINES], "skip_lines", 1),
        (["# from 2020", "# to 2021", *LINES], "skip_lines", 2),
    ],
)
def test_ambiguous_input_names_the_setting_that_resolves_it(lines, name, value):
    with pytest.raises(InputError, match=f"{name}={value}"):
        read_rows(write_lines("f", lines))
    assert read_rows("f", **{name: value}).entries == to_binary_entries(ROWS)


def test_row_numbers_are_detected_without_recurring_ids():
    rows = [[index, *range(100 * index, 100 * index + index % 7)] for index in range(30)]
    write_lines("f", [" ".join(map(str, row)) for row in rows])
    with pytest.raises(InputError, match="has_id=True"):
        read_rows("f")


def test_has_id_false_reads_the_first_field_as_an_item():
    actual = read_rows(write_lines("f", format_prefixed_lines(USER_IDS)), has_id=False)
    assert_rows_equal(actual, [[user, *row] for user, row in zip(USER_IDS, ROWS, strict=True)])


def test_lines_of_equal_length_require_the_format():
    rows = [[f"a{index % 7}", f"b{index % 5}"] for index in range(50)]
    with pytest.raises(InputError, match="format='visits'"):
        read_rows(write_visits("f", rows))
    assert_rows_equal(read_rows("f", format="visits"), rows)


def test_files_with_different_delimiters_are_rejected():
    with pytest.raises(InputError, match=r"by comma in a and by semicolon in b"):
        read_rows([write_visits("a", ROWS, ","), write_visits("b", ROWS, ";")])


@pytest.mark.parametrize(
    ("invalid_line", "reason"),
    [(b"1 a\xff b", "encoding"), (b"1 a\0", "text"), (b"1 4,5", "comma"), (b"7 4 5", "label")],
)
def test_invalid_line_is_rejected_with_its_location(invalid_line, reason):
    lines = [line.encode() for line in format_prefixed_lines(SIGN_LABELS)]
    Path("f").write_bytes(b"\n".join([*lines[:70], invalid_line, *lines[70:]]))
    actual = read_rows("f")
    (rejected,) = actual.rejected
    assert (rejected["source"], rejected["line"]) == ("f", 71)
    assert rejected["text"] == invalid_line.decode(errors="replace")
    assert reason in rejected["reason"]
    assert actual.entries == to_binary_entries(ROWS)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_require_the_setting(encoding):
    rows = [[f"café{name}" for name in row] for row in ROWS]
    Path("f").write_text("\n".join(map(" ".join, rows)), encoding)
    with pytest.raises(InputError, match=r"(?<!--)encoding"):
        read_rows("f")
    assert_rows_equal(read_rows("f", encoding=encoding), rows)


def test_counts_sums_repeated_ids():
    write_lines("f", ["a b a", "b", "c c c a"])
    assert read_rows("f", counts=True).entries == [{"a": 2, "b": 1}, {"b": 1}, {"c": 3, "a": 1}]


def test_spmf_markers_and_comments_are_dropped():
    lines = [" -1 ".join([*row, "-2"]) for row in ROWS]
    write_lines("f", ["@CONVERTED_FROM_TEXT", "@ITEM=7=tea", *lines])
    assert_rows_equal(read_rows("f"))
    assert "-1" in read_rows("f", spmf=False, skip_lines=2).entries[0]


def test_spreadsheet_padding_is_dropped():
    padded_rows = [row + [""] * (12 - len(row)) for row in NAMED_ROWS]
    write_lines("f", ["sep=,", *map(",".join, padded_rows)])
    assert_rows_equal(read_rows("f"), NAMED_ROWS)


@pytest.mark.parametrize("preamble", [["Baskets of May,,", ",,"], ["Baskets"], ["```csv"]])
def test_preamble_above_text_ids_requires_skip_lines(preamble):
    write_lines("f", [*preamble, *map(",".join, NAMED_ROWS)])
    with pytest.raises(InputError, match=f"skip_lines={len(preamble)}"):
        read_rows("f")


def test_unicode_variants_of_an_id_are_one_column():
    write_lines("f", ["caf\u00e9 noir,tea", "cafe\u0301 noir", '"caf\u00e9\xa0noir","a\nb",c'])
    expected = [["café noir", "tea"], ["café noir"], ["café noir", "a\nb", "c"]]
    assert_rows_equal(read_rows("f", multiline=True), expected)
