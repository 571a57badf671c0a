"""The nested types, binary ids and partition keys of Parquet that warehouses write."""

import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_epca import InputError
from tests.support.containers import (
    ENTRIES,
    EVENTS,
    MATRIX,
    PRESENCE,
    SPARK_VECTOR_TYPE,
    USERS,
    group_entries,
    to_spark_vector,
    write_parquet,
)
from tests.support.reading import parse_files

ID_LISTS = [list(entries) for entries in ENTRIES]
VALUE_LISTS = [list(entries.values()) for entries in ENTRIES]
PAIR_LISTS = [list(entries.items()) for entries in ENTRIES]
MAP_TYPE = pa.map_(pa.string(), pa.float64())


def build_spark_vectors(dense_period):
    """Return `MATRIX`, with a dense vector for each row whose index is a multiple of the period."""
    vectors = [to_spark_vector(row, index % dense_period == 0) for index, row in enumerate(MATRIX)]
    return pa.array(vectors, SPARK_VECTOR_TYPE)


def to_list_records(lists):
    return [{"list": [{"element": value} for value in values]} for values in lists]


COLUMNS_WITH_VALUES = {
    "dense vectors": {"features": build_spark_vectors(1)},
    "mixed vectors": {"features": build_spark_vectors(3)},
    "map": {"visits": pa.array(PAIR_LISTS, MAP_TYPE)},
    "integer map": {
        "visits": pa.array(
            [[(int(key), int(value)) for key, value in pairs] for pairs in PAIR_LISTS],
            pa.map_(pa.int64(), pa.int32()),
        )
    },
    "list of structs": {"visits": [[{"id": k, "n": v} for k, v in pairs] for pairs in PAIR_LISTS]},
    "parallel lists": {"ids": ID_LISTS, "values": VALUE_LISTS},
    "parallel records": {
        "indices": to_list_records(ID_LISTS),
        "values": to_list_records(VALUE_LISTS),
    },
}


@pytest.mark.parametrize("block_bytes", [200, 2**20])
@pytest.mark.parametrize("name", COLUMNS_WITH_VALUES)
def test_column_with_values_is_detected(name, block_bytes):
    write_parquet("in.parquet", 15, user=USERS, **COLUMNS_WITH_VALUES[name])
    actual = parse_files("in.parquet", block_bytes, id_column="user")
    assert (actual.entries, actual.ids, actual.rejected) == (ENTRIES, USERS, [])
    assert actual.schema.format == ("table" if name == "dense vectors" else "sparse")


def test_list_records_are_ids():
    write_parquet("in.parquet", sites=[*to_list_records(ID_LISTS), None, {"list": None}])
    assert parse_files("in.parquet").entries == [*PRESENCE, {}, {}]


@pytest.mark.parametrize("dense_period", [1, 3])
@pytest.mark.parametrize(
    "vector",
    [
        None,
        {"type": 0, "size": 10, "indices": [1], "values": [1.0]},
        {"type": 0, "size": 9, "indices": [9], "values": [1.0]},
        {"type": 0, "size": 9, "indices": [-1], "values": [1.0]},
        {"type": 0, "size": 9, "indices": [1, 2], "values": [1.0]},
        {"type": 0, "size": 9, "indices": [1], "values": [np.inf]},
        {"type": 1, "size": None, "indices": None, "values": [1.0]},
    ],
)
def test_invalid_spark_vector_is_rejected_alone(vector, dense_period):
    write_parquet("a.parquet", features=build_spark_vectors(dense_period))
    vectors = [pa.array([vector], SPARK_VECTOR_TYPE), build_spark_vectors(2)]
    write_parquet("b.parquet", features=pa.concat_arrays(vectors))
    actual = parse_files(["a.parquet", "b.parquet"])
    assert actual.entries == ENTRIES * 2
    assert [(record["source"], record["line"]) for record in actual.rejected] == [("b.parquet", 1)]


def test_parallel_lists_reject_unequal_lengths_and_sum_repeated_ids():
    write_parquet(
        "in.parquet",
        sites=[["a", "b"], ["a", "b", "a"], None, ["c"], ["c"]],
        counts=[[1], [1, 2, 3], None, [None], [5]],
    )
    actual = parse_files("in.parquet", list_column="sites", values_column="counts")
    assert actual.entries == [{"a": 4, "b": 2}, {}, {"c": 5}]
    assert [record["line"] for record in actual.rejected] == [1, 4]


def test_map_beside_other_features_needs_a_setting():
    maps = pa.array(PAIR_LISTS, MAP_TYPE)
    write_parquet("numbers.parquet", age=MATRIX[:, 0] + 0.5, visits=maps)
    with pytest.raises(InputError, match="vector_column='visits'"):
        parse_files("numbers.parquet")
    assert parse_files("numbers.parquet", vector_column="visits").entries == ENTRIES
    write_parquet("lists.parquet", sites=ID_LISTS, visits=maps)
    assert parse_files("lists.parquet").entries == PRESENCE


@pytest.mark.parametrize(
    ("data_type", "values", "expected_ids"),
    [
        (pa.uuid(), [uuid.UUID(int=2**127 + 5).bytes], ["80000000-0000-0000-0000-000000000005"]),
        (pa.binary(16), [b"0123456789abcdef"], ["30313233-3435-3637-3839-616263646566"]),
        (pa.binary(2), [b"ab", b"\xff\x00"], [r"\x6162", r"\xff00"]),
        (
            pa.binary(),
            ["é".encode(), b"\xff", b" a", rb"\xff"],
            ["é", r"\xff", r"\x2061", r"\x5c786666"],
        ),
    ],
)
def test_binary_ids_become_distinct_strings(data_type, values, expected_ids):
    ids = pa.array([*values, None], getattr(data_type, "storage_type", data_type)).cast(data_type)
    write_parquet("in.parquet", user=ids, item=ids)
    actual = parse_files("in.parquet", format="events", passthrough="user")
    assert actual.ids == expected_ids
    assert actual.entries == [{name: 1} for name in expected_ids]
    assert actual.passthrough == pq.read_table("in.parquet", columns=["user"])[:-1].to_pylist()
    assert len(actual.rejected) == 1


@pytest.mark.parametrize("keys", [["item"], ["rating", "user"]])
def test_partition_keys_are_columns(keys):
    events = [event | {"item": f"a/b {event['item']}"} for event in EVENTS]
    pq.write_to_dataset(pa.Table.from_pylist(events), "table", partition_cols=keys)
    actual = parse_files("table", user_column="user", item_column="item", weight_column="rating")
    expected = {}
    for event in events:
        expected.setdefault(event["user"], {})[event["item"]] = event["rating"]
    assert group_entries(actual) == expected


def test_partition_key_is_a_feature_only_by_name():
    table = pa.table({"x": [0.5, 1.5, 2.5], "y": [0.25, 0.5, 1], "year": [2026, 2027, None]})
    pq.write_to_dataset(table, "table", partition_cols=["year"])
    for settings in ({}, {"columns": "*"}):
        assert parse_files("table", **settings).entries[0] == {"x": 0.5, "y": 0.25}
    assert parse_files("table", columns=["x", "year"]).entries[0] == {"x": 0.5, "year": 2026}
    actual = parse_files("table", passthrough="year")
    assert actual.passthrough == [{"year": 2026}, {"year": 2027}, {"year": None}]
