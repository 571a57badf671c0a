"""The stored format and the description of the input schema."""

import json

import pytest

from beam_epca.data.schema import InputSchema

STORED_KEYS = [
    "format",
    "container",
    "counts",
    "encoding",
    "delimiter",
    "skip_lines",
    "titles",
    "multiline",
    "guessed_delimiter",
    "has_id",
    "has_label",
    "leads",
    "spmf",
    "labels",
    "first_site",
    "header",
    "decimal",
    "fields",
    "columns",
    "left_out",
    "width",
    "places",
    "skipped",
    "id_column",
    "label_column",
    "user_column",
    "item_column",
    "weight_column",
    "list_column",
    "time_column",
]


def test_stored_keys_are_stable():
    assert list(InputSchema().to_json()) == STORED_KEYS
    assert list(InputSchema(zero_based=True).to_json()) == [*STORED_KEYS, "zero_based"]


@pytest.mark.parametrize(
    ("attribute", "key", "value"),
    [
        ("preamble_lines", "titles", ("title",)),
        ("prefix_delimiters", "leads", (":",)),
        ("first_id_kind", "first_site", "id"),
        ("ignored_fields", "left_out", ("note",)),
        ("vector_length", "width", 3),
        ("column_positions", "places", (1, 3)),
        ("skipped_field_count", "skipped", 2),
    ],
)
def test_attribute_round_trips_under_its_stored_key(attribute, key, value):
    schema = InputSchema(**{attribute: value})
    assert schema.to_json()[key] == value
    assert InputSchema.from_json(json.loads(json.dumps(schema.to_json()))) == schema


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (
            InputSchema(has_id=True, has_label=True, prefix_delimiters=(" ", " ", " "), spmf=True),
            "visits: a row id, then a label, then 1 skipped, then ids separated by space, "
            "SPMF markers",
        ),
        (
            InputSchema("svmlight", has_label=True, zero_based=True),
            "svmlight: id:value pairs, column indices from 0",
        ),
        (
            InputSchema("table", delimiter="\t", header=("key",), decimal=",", id_column="key"),
            "table: fields separated by tab, a header, decimal commas, id in column key",
        ),
        (
            InputSchema("events", "parquet", counts=True, user_column="u", item_column="i"),
            "events: parquet, user in column u, item in column i, repeats counted",
        ),
    ],
)
def test_describe_lists_non_default_properties(schema, expected):
    assert schema.describe() == expected
