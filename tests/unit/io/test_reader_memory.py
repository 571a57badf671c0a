"""The memory of each reader depends on the block size, and not on the file size."""

import json
import os

import numpy as np
import pyarrow as pa
import pytest

from beam_epca.beam_io.storage import open_input
from beam_epca.io.readers import read_file_ranges
from beam_epca.io.schema_inference.inference import infer_schema
from beam_epca.io.text_files import FileRange, InputFile
from beam_epca.settings import ReadSettings
from tests.support.containers import format_request, write_parquet
from tests.support.memory import measure_numpy_peak, track_arrow_memory
from tests.support.reference import write_compressed, write_lines

pytestmark = pytest.mark.slow

BLOCK_BYTES = 2**16
ROW_LENGTH = 10


def write_json(users, items):
    lines = (
        json.dumps({"user": user, "item": item}) for user, item in zip(users, items, strict=True)
    )
    return write_compressed("in.gz", "\n".join(lines).encode()), {"format": "events"}


def write_log(users, items):
    return write_lines("in.log", map(format_request, users, items)), {"item_pattern": "(.)"}


def write_ratings(users, items):
    return write_lines("in.dat", map("{}::{}::1".format, users, items)), {"format": "events"}


def write_matrix(users, items):
    header = f"%%MatrixMarket matrix coordinate pattern general\n{max(users)} 99 {len(users)}"
    return write_lines("in.mtx", [header, *map("{} {}".format, users, items)]), {}


def write_maps(users, items):
    offsets = np.arange(0, len(items) + 1, ROW_LENGTH)
    return write_parquet(
        "in.parquet", visits=pa.MapArray.from_arrays(offsets, items, [1] * len(items))
    ), {}


def measure_peak_bytes(write_input, entry_count):
    random = np.random.default_rng(0)
    users = random.integers(1, entry_count // ROW_LENGTH, entry_count).tolist()
    path, settings = write_input(users, random.integers(1, 100, entry_count).tolist())
    files = [InputFile(str(path), os.path.getsize(path))]
    schema = infer_schema(files, open_input, ReadSettings(**settings))

    def read_blocks():
        blocks = read_file_ranges([FileRange(str(path))], schema, open_input, BLOCK_BYTES)
        assert sum(rows.matrix.nnz for rows, _, _ in blocks) > 0.9 * entry_count

    with track_arrow_memory() as pool:
        return measure_numpy_peak(read_blocks) + pool.max_memory()


@pytest.mark.parametrize(
    "write_input", [write_json, write_log, write_ratings, write_matrix, write_maps]
)
def test_peak_memory_does_not_follow_the_file_size(write_input):
    small_peak_bytes = measure_peak_bytes(write_input, 50_000)
    assert measure_peak_bytes(write_input, 500_000) < 2 * small_peak_bytes
