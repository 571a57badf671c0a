"""JSON Lines as events, lists, maps and numeric fields."""

import json

import numpy as np
import pytest

from beam_epca import InputError
from tests.support.containers import (
    ENTRIES,
    EVENTS,
    MATRIX,
    PRESENCE,
    USERS,
    group_entries,
    write_json_lines,
)
from tests.support.reading import parse_files
from tests.support.reference import write_lines

EVENT_SETTINGS = {"user_column": "user", "item_column": "item", "weight_column": "rating"}
EXPECTED_USERS = {user: entries for user, entries in zip(USERS, ENTRIES, strict=True) if entries}
INVALID_LINES = [
    '{"user": "x", "item": "1", "rat',
    '{"user": "x", "item": "1", "rating": 1}{"user": "y", "item": "1", "rating": 1}',
    '{"user": "x", "item": {"a": 1}, "rating": 1}',
    '{"user": "x", "item": "1", "rating": "many"}',
    '{"user": "x", "item": "1", "rating": 1e999}',
    '{"user": "x", "item": "\\udc00", "rating": 1}',
    '{"user": 1e300, "item": "1", "rating": 1}',
    '{"user": "x", "item": "1", "rating": 1, "extra": {"a": 1}',
    '{"item": "1", "rating": 1}',
    "{}",
    "null",
    '["x", "1", 1]',
    "[" * 5_000,
]


@pytest.mark.parametrize("block_bytes", [50, 700, 2**20])
@pytest.mark.parametrize("settings", [EVENT_SETTINGS, {"format": "events"}])
def test_events_do_not_depend_on_byte_ranges(settings, block_bytes):
    actual = parse_files(write_json_lines("in.json", EVENTS), block_bytes, **settings)
    assert group_entries(actual) == EXPECTED_USERS
    assert actual.lines == list(range(1, len(EVENTS) + 1))


@pytest.mark.parametrize("seed", range(4))
def test_each_invalid_line_is_rejected_alone(seed):
    random = np.random.default_rng(seed)
    lines = list(map(json.dumps, EVENTS * 12))
    for line in INVALID_LINES:
        lines.insert(random.integers(len(lines) + 1), line)
    actual = parse_files(write_lines("in.jsonl", lines), **EVENT_SETTINGS)
    expected_rejected = [
        (number, line) for number, line in enumerate(lines, 1) if line in INVALID_LINES
    ]
    assert [(record["line"], record["text"]) for record in actual.rejected] == expected_rejected
    assert actual.ids == [event["user"] for event in EVENTS * 12]
    assert actual.entries == [{event["item"]: event["rating"]} for event in EVENTS * 12]


@pytest.mark.parametrize("run_length", [1, 200])
def test_values_have_one_meaning_in_any_json_type(run_length):
    spellings = [int, float, str]
    events = []
    for index in range(600):
        spell = spellings[index // run_length % len(spellings)]
        events.append({"rating": spell(2), "item": spell(index % 7), "user": spell(index)})
    events[300]["user"] = 2**70
    events[301]["user"] = 2**53 + 1
    actual = parse_files(write_json_lines("in.jsonl", events), **EVENT_SETTINGS)
    expected_ids = [*range(300), 2**70, 2**53 + 1, *range(302, 600)]
    assert actual.ids == list(map(str, expected_ids))
    assert actual.entries == [{str(index % 7): 2} for index in range(600)]


def test_unused_fields_may_hold_anything():
    extras = [1, 'a "b', None, [1, {"a": "}"}], {"user": "other"}]
    events = [event | {"extra": extras[index % 5]} for index, event in enumerate(EVENTS)]
    actual = parse_files(write_json_lines("in.jsonl", events), **EVENT_SETTINGS)
    assert group_entries(actual) == EXPECTED_USERS


@pytest.mark.parametrize(
    ("build_fields", "expected"),
    [
        (lambda entries: {"sites": list(entries)}, PRESENCE),
        (lambda entries: {"sites": list(map(int, entries))}, PRESENCE),
        (lambda entries: {"sites": list(entries)} if entries else {}, PRESENCE),
        (lambda entries: {"visits": entries}, ENTRIES),
        (lambda entries: {"visits": [{"id": k, "n": v} for k, v in entries.items()]}, ENTRIES),
        (lambda entries: {"ids": list(entries), "values": list(entries.values())}, ENTRIES),
    ],
)
def test_nested_field_is_the_row(build_fields, expected):
    records = [
        {"user": user} | build_fields(entries)
        for user, entries in zip([*USERS, "empty"], [*ENTRIES, {}], strict=True)
    ]
    lines = [*map(json.dumps, records), json.dumps(dict.fromkeys(records[0], 3))]
    for block_bytes in (100, 2**20):
        actual = parse_files(write_lines("in.jsonl", lines), block_bytes, id_column="user")
        assert (actual.entries, actual.ids) == ([*expected, {}], [*USERS, "empty"])
        assert [record["line"] for record in actual.rejected] == [len(lines)]


@pytest.mark.parametrize("spell", [float, str])
def test_numeric_fields_are_a_table(spell):
    records = [
        {"name": "a"} | {str(index + 1): spell(value) for index, value in enumerate(row)}
        for row in MATRIX
    ]
    del records[3]["2"]
    records[4]["2"] = None
    actual = parse_files(write_json_lines("in.jsonl", records))
    assert np.isnan([actual.entries[3]["2"], actual.entries[4]["2"]]).all()
    assert actual.entries[5:] == ENTRIES[5:]
    assert actual.schema.ignored_fields == ("name",)


def test_vectors_are_a_table():
    records = [{"embedding": (row + 0.5).tolist()} for row in MATRIX]
    actual = parse_files(write_json_lines("in.jsonl", records))
    assert [list(entries.values()) for entries in actual.entries] == (MATRIX + 0.5).tolist()


def test_absent_numeric_keys_are_ambiguous():
    write_json_lines("in.jsonl", ENTRIES)
    with pytest.raises(InputError, match="absent key is a missing value"):
        parse_files("in.jsonl")
    assert np.isnan(list(parse_files("in.jsonl", columns="*").entries[0].values())).any()


@pytest.mark.parametrize(
    ("other_lines", "settings", "expected_message"),
    [
        (['{"user": "x", "Sites": ["a"]}'], {"list_column": "sites"}, "has the key 'sites'"),
        (["user,sites"], {}, "different formats"),
        ([], {"delimiter": "comma"}, "delimiter does not apply"),
        ([], {"format": "mtx"}, "does not have the format"),
        ([], {"transpose": True}, "transpose does not apply"),
        ([], {"passthrough": "sites"}, "lists or objects"),
    ],
)
def test_contradictory_input_is_refused(other_lines, settings, expected_message):
    write_json_lines("in/a.jsonl", [{"sites": list(entries)} for entries in ENTRIES])
    write_lines("in/b.jsonl", other_lines)
    with pytest.raises(InputError, match=expected_message):
        parse_files("in", **settings)


@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_is_refused_with_a_remedy(indent):
    with pytest.raises(InputError, match="jq -c"):
        parse_files(write_lines("in.json", [json.dumps(EVENTS, indent=indent)]))
