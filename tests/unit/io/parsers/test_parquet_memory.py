"""Memory bounds of the Parquet reader."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_epca.io.parsers.parquet import read_tables
from beam_epca.io.text_files import FileRange
from tests.support.memory import MB, build_names, track_arrow_memory


def read_parquet(path, table_bytes, **arguments):
    with pa.OSFile(str(path)) as file:
        yield from read_tables(file, FileRange(str(path)), None, table_bytes, **arguments)


@pytest.mark.parametrize("encoding", ["dictionary", "dictionary type", "list", "delta"])
def test_tables_are_bounded_in_decoded_bytes(encoding, tmp_path):
    indices = np.arange(40_000, dtype=np.int32) % 50
    column = pa.DictionaryArray.from_arrays(indices, build_names(50))
    options = {}
    if encoding == "list":
        column = pa.ListArray.from_arrays(np.arange(0, 40_001, 10, dtype=np.int32), column)
    elif encoding != "dictionary type":
        column = column.dictionary_decode()
    if encoding == "delta":
        options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    pq.write_table(pa.table({"ids": column}), tmp_path / "ids.parquet", **options)
    offsets, tables = zip(*read_parquet(tmp_path / "ids.parquet", MB), strict=True)
    decoded_type = pa.list_(pa.string()) if encoding == "list" else pa.string()
    assert max(table["ids"].cast(decoded_type).nbytes for table in tables) <= MB
    assert pa.concat_tables(tables)["ids"].to_pylist() == column.to_pylist()
    assert list(offsets) == np.cumsum([0, *map(len, tables[:-1])]).tolist()


def test_wide_row_group_is_read_in_column_batches(tmp_path):
    data = np.random.default_rng(0).normal(size=(200, 5_000))
    expected = pa.table({f"c{index}": values for index, values in enumerate(data)})
    pq.write_table(expected, tmp_path / "wide.parquet")
    row_count = 0
    with track_arrow_memory() as pool:
        for offset, table in read_parquet(tmp_path / "wide.parquet", MB, max_reader_bytes=4 * MB):
            assert table == expected.slice(offset, len(table))
            row_count += len(table)
    assert row_count == len(expected)
    assert pool.max_memory() < data.nbytes / 2
