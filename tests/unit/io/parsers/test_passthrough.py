"""The types and the values of passthrough fields."""

import numpy as np
import pyarrow as pa
import pytest

from beam_epca import InputError
from beam_epca.data.ids import format_values
from beam_epca.io.parsers.passthrough import convert_values
from tests.support.containers import write_json_lines, write_parquet
from tests.support.reading import parse_files
from tests.support.reference import write_lines


@pytest.mark.parametrize(
    ("texts", "expected_type", "expected_values"),
    [
        (["7", " -8 ", "NA", str(2**63 - 1)], pa.int64(), [7, -8, None, 2**63 - 1]),
        (["7", "1.5", "", "1e3"], pa.float64(), [7, 1.5, None, 1000]),
        (["7", "007", "", "1"], pa.string(), ["7", "007", None, "1"]),
        (["7", str(2**63), "NA", "1"], pa.string(), ["7", str(2**63), "NA", "1"]),
    ],
)
def test_text_field_has_the_narrowest_exact_type(texts, expected_type, expected_values):
    lines = [f"{text},{index}.5,0.25" for index, text in enumerate(texts)]
    actual = parse_files(write_lines("in.csv", ["key,x,y", *lines]), passthrough="key")
    assert actual.schema.passthrough == (pa.field("key", expected_type),)
    assert actual.passthrough == [{"key": value} for value in expected_values]
    assert actual.entries[1] == {"x": 1.5, "y": 0.25}


@pytest.mark.parametrize("settings", [{"format": "events"}, {"columns": "item"}])
@pytest.mark.parametrize("user", ["guest", "007", str(2**63)])
def test_unsampled_value_of_another_type_is_rejected(user, settings):
    lines = ["user,item", *(f"{index},{index % 5}" for index in range(6_000))]
    lines[3_003] = f"{user},1"
    actual = parse_files(write_lines("in.csv", lines), passthrough="user", **settings)
    assert [(record["line"], record["text"]) for record in actual.rejected] == [
        (3_004, f"{user},1")
    ]
    assert [row["user"] for row in actual.passthrough] == [*range(3_002), *range(3_003, 6_000)]


def test_json_fields_keep_their_types():
    fields = {"id": 2**60, "code": "123", "spend": 1e20, "active": True}
    records = [fields | {"sites": ["a"]}, {"sites": ["b"]}, fields | {"sites": ["a"], "spend": 2}]
    for suffix in ([], ["{"]):
        write_json_lines("in.jsonl", records)
        with open("in.jsonl", "a") as file:
            file.writelines(suffix)
        actual = parse_files("in.jsonl", passthrough=list(fields), id_column="id")
        assert actual.passthrough == [fields, dict.fromkeys(fields), fields | {"spend": 2.0}]
        assert actual.ids[0] == str(2**60)


def test_field_is_a_feature_only_if_columns_has_its_name():
    write_parquet("in.parquet", age=[30, 41], x=[0.5, 1.5])
    assert parse_files("in.parquet", passthrough="age", columns="*").entries[0] == {"x": 0.5}
    actual = parse_files("in.parquet", passthrough="age", columns=["age", "x"])
    assert (actual.entries[0], actual.passthrough[0]) == ({"age": 30, "x": 0.5}, {"age": 30})


def test_name_of_a_score_column_gets_a_suffix():
    write_parquet("in.parquet", Source=["a"], pc_1=["b"], pc_brand=["c"], sites=[["s"]])
    actual = parse_files("in.parquet", passthrough=["Source", "pc_1", "pc_brand", "sites"])
    assert actual.passthrough == [{"Source_": "a", "pc_1_": "b", "pc_brand": "c", "sites": ["s"]}]


def test_events_allow_only_the_user():
    write_parquet("in.parquet", user=[1], item=[2], country=["fr"])
    with pytest.raises(InputError, match="only the user column user"):
        parse_files("in.parquet", format="events", passthrough="country")


@pytest.mark.parametrize(
    "data_type",
    [
        pa.int16(),
        pa.uint64(),
        pa.float64(),
        pa.decimal128(38, 9),
        pa.timestamp("ms", "UTC"),
        pa.large_string(),
        pa.binary(),
        pa.binary(3),
        pa.uuid(),
    ],
    ids=str,
)
def test_row_id_converts_back_to_its_type(data_type):
    random = np.random.default_rng(0)
    if data_type in (pa.binary(), pa.binary(3), pa.uuid()):
        width = {pa.binary(3): 3}.get(getattr(data_type, "storage_type", data_type), 16)
        lengths = random.integers(1, 4, 3_000) if data_type == pa.binary() else [width] * 3_000
        values = pa.array(map(random.bytes, lengths), getattr(data_type, "storage_type", data_type))
    else:
        values = pa.array(random.integers(0, 2**15, 100))
    values = values.cast(data_type)[1:]
    assert convert_values(format_values(values), data_type).equals(values)
