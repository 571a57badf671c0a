"""Web access logs, and item patterns on any event log."""

import re

import pyarrow as pa
import pytest

from beam_epca import InputError
from beam_epca.io.parsers.access_logs import FIELD_PATTERNS, extract_log_fields
from beam_epca.io.parsers.item_patterns import extract_items
from tests.support.containers import format_request
from tests.support.reading import parse_files
from tests.support.reference import write_lines

URLS = ["https://a.example:80/x/y?q=(1)", "http://www.b.example/x", "/z/é", "(none)", "a\\b"]


def test_fields_of_a_combined_line():
    line = format_request("::1", '/a\\"b', "ann", "http://c.example/", 'x \\"y\\"') + ' "10.0.0.1"'
    table, is_request = extract_log_fields(pa.array([line]), FIELD_PATTERNS)
    (actual,) = table.to_pylist()
    assert actual.pop("time").isoformat() == "2027-01-31T22:59:00+00:00"
    assert is_request.tolist() == [True]
    assert actual == {
        "client": "::1",
        "user": "ann",
        "method": "GET",
        "url": '/a\\"b',
        "status": "200",
        "bytes": "512",
        "referrer": "http://c.example/",
        "agent": 'x \\"y\\"',
    }


def test_each_line_is_an_event_or_is_skipped_or_rejected():
    time = "[31/Jan/2027:23:59:00 +0100]"
    lines = [
        format_request("10.0.0.1", "/news/1"),
        f'10.0.0.2 - - {time} "GET /shop/2 HTTP/1.0" 304 -',
        f'10.0.0.3 - - {time} "-" 408 0 "-" "-"',
        f'10.0.0.3 - - {time} "\\x16\\x03\\x01" 400 0 "-" "-"',
        format_request("10.0.0.4", "/favicon.ico"),
        format_request("10.0.0.5", "/news/1")[:55],
        "",
        format_request("10.0.0.6", "/news/a b"),
    ]
    actual = parse_files(write_lines("access.log", lines), item_pattern="^/([^/]+)/")
    assert actual.ids == ["10.0.0.1", "10.0.0.2", "10.0.0.6"]
    assert actual.entries == [{"news": 1}, {"shop": 1}, {"news": 1}]
    assert actual.unmatched_count == 3
    assert [record["line"] for record in actual.rejected] == [6]


def test_other_fields_can_be_the_user_and_the_item():
    lines = [
        format_request("10.0.0.1", "/", "ann", "https://a.example/x"),
        format_request("10.0.0.1", "/", "-", "https://a.example/x"),
        format_request("10.0.0.1", "/", "bob", "-"),
    ]
    actual = parse_files(
        write_lines("access.log", lines),
        user_column="user",
        item_column="referrer",
        weight_column="bytes",
        item_pattern="//([^/]+)",
    )
    assert (actual.ids, actual.entries) == (["ann"], [{"a.example": 512}])
    assert (actual.unmatched_count, actual.rejected) == (2, [])


@pytest.mark.parametrize(
    "pattern",
    [
        r"://(?:www\.)?([^/:]+)",
        r"^(https?)://([^/]+)",
        r"(?P<path>/[xz])(/)?",
        r"[(]([^()]+)\)",
        r"\((\w+)",
        r"a\\(b)",
        r"(?i)//(A|B)|(z)",
        r"x(.*)",
    ],
)
def test_item_is_the_first_group_of_the_first_match(pattern):
    matches = [re.search(pattern, url) for url in URLS]
    expected = [(match[1] or None) if match else None for match in matches]
    items, is_unmatched = extract_items(pa.array([*URLS, "", None]), pattern)
    assert items.to_pylist() == [*expected, None, None]
    assert is_unmatched.tolist() == [*(item is None for item in expected), False, False]


def test_pattern_applies_to_a_column_of_urls():
    lines = ["user,url", "ann,https://a.example/x", "", "bob,about:blank", "user,url", "eve,"]
    actual = parse_files(write_lines("in.csv", lines), item_pattern="://([^/]+)")
    assert (actual.ids, actual.entries) == (["ann"], [{"a.example": 1}])
    assert actual.unmatched_count == 1
    assert [record["reason"] for record in actual.rejected] == ["has no item"]


@pytest.mark.parametrize(
    ("pattern", "expected_message"),
    [("/news", "no capture group"), ("(", "not an RE2 pattern"), ("(?<=/)(a)", "lookaround")],
)
def test_invalid_pattern_is_refused(pattern, expected_message):
    with pytest.raises(InputError, match=expected_message):
        parse_files(write_lines("access.log", [format_request("a", "/")]), item_pattern=pattern)
