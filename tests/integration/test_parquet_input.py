"""Reading Parquet files."""

import datetime
import decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_epca import InputError, Model
from tests.support.reading import read_rows
from tests.support.reference import (
    assert_fits_table,
    assert_scores,
    generate_table,
    generate_visits,
)

pytestmark = pytest.mark.usefixtures("single_worker")

VISIT_ROWS = generate_visits(0, prefix="")
TABLE_DATA = generate_table(0, 200)


def write_parquet(columns, path="input", **options):
    pq.write_table(pa.table(columns), path, **options)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    "list_type", [pa.list_(pa.string()), pa.list_(pa.int32()), pa.large_list(pa.int64())]
)
def test_id_lists_are_read_as_visits(list_type):
    id_lists = pa.array([*VISIT_ROWS, None, [], ["1", None, "1"]]).cast(list_type)
    columns = {"user": np.arange(203.0), "age": range(203), "sites": id_lists}
    path = write_parquet(columns, row_group_size=30)
    options = {"epca_block_bytes": 700}
    actual = read_rows(path, options=options, id_column="user")
    assert actual.entries == [dict.fromkeys(row, 1) for row in [*VISIT_ROWS, [], [], ["1"]]]
    assert actual.ids == [str(index) for index in range(203)]
    assert actual.lines == list(range(1, 204))
    assert read_rows(path, options=options, counts=True).entries[-1] == {"1": 2}


@pytest.mark.parametrize("list_type", [pa.list_(pa.float64()), pa.list_(pa.float32(), 5)])
def test_float_lists_are_fitted_as_vectors(cli, list_type):
    vectors = pa.array(TABLE_DATA.tolist(), list_type)
    fit_run = cli("fit", write_parquet({"v": vectors}), "--components", 3)
    model = Model.load("out/model")
    data = np.array(vectors.to_pylist())
    reordered_data = assert_fits_table(model, data, list("12345"), None, 3)
    assert_scores(fit_run.scores, model, reordered_data)
    np.testing.assert_allclose(model.transform(data), fit_run.scores, atol=1e-3)


@pytest.mark.parametrize("invalid_vector", [None, [1.0], [1, 2, np.inf, 4, 5]])
def test_reader_rejects_only_the_invalid_vector(invalid_vector):
    path = write_parquet({"v": [*TABLE_DATA.tolist(), invalid_vector]})
    actual = read_rows(path)
    assert [(record["source"], record["line"]) for record in actual.rejected] == [(path, 201)]
    assert len(actual.entries) == 200


def test_table_consists_of_the_columns_of_any_numeric_type():
    columns = {
        "float": pa.array([1.5, None], pa.float32()),
        "int": [2**40, 7],
        "bool": [True, False],
        "price": [decimal.Decimal("0.25"), None],
        "zip": ["12345", "54321"],
        "day": [datetime.date(2024, 1, 1)] * 2,
    }
    first_row, second_row = read_rows(write_parquet(columns), format="table").entries
    assert first_row == {"float": 1.5, "int": 2**40, "bool": 1, "price": 0.25}
    assert second_row == pytest.approx({"float": np.nan, "int": 7, "price": np.nan}, nan_ok=True)


def test_files_may_differ_in_column_order_and_numeric_type():
    write_parquet({"a": [1.5], "b": [2.5]}, "one")
    write_parquet({"b": [4], "a": [3]}, "two")
    write_parquet({"a": pa.array([], "float64"), "b": pa.array([], "float64")}, "empty")
    assert read_rows(["empty", "one", "two"]).entries == [{"a": 1.5, "b": 2.5}, {"a": 3, "b": 4}]


def test_file_with_missing_column_raises():
    write_parquet({"a": [1.5], "b": [2.5]}, "one")
    write_parquet({"a": [1.0]}, "two")
    with pytest.raises(InputError, match="two has no column 'b'"):
        read_rows(["one", "two"])


@pytest.mark.parametrize(
    ("columns", "expected_message", "settings", "expected_first_row"),
    [
        ({"x": [[4, 5], [6, 7]]}, "list_column='x'", {"list_column": "x"}, {"4": 1, "5": 1}),
        ({"x": [[4, 5], [6, 7]]}, "vector_column='x'", {"vector_column": "x"}, {"1": 4, "2": 5}),
        ({"x": [["a"], []], "y": [["b"], []]}, "list_column", {"list_column": "y"}, {"b": 1}),
        ({"a": [1, 2], "b": [3, 5]}, "format='events'", {"format": "table"}, {"a": 1, "b": 3}),
    ],
)
def test_ambiguous_columns_require_a_setting(
    columns, expected_message, settings, expected_first_row
):
    path = write_parquet(columns)
    with pytest.raises(InputError, match=expected_message):
        read_rows(path)
    assert read_rows(path, **settings).entries[0] == expected_first_row


@pytest.mark.parametrize("paths", [["truncated"], ["complete", "truncated"]])
def test_truncated_file_raises(paths):
    write_parquet({"v": TABLE_DATA.tolist()}, "complete")
    Path("truncated").write_bytes(Path("complete").read_bytes()[:-50])
    with pytest.raises(InputError, match="truncated is not a complete Parquet file"):
        read_rows(paths)
