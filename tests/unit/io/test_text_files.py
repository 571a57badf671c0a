"""Partitioning text files, and reading them in chunks of complete lines."""

import io
import lzma
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from beam_epca.errors import InputError
from beam_epca.io.text_files import (
    COMPRESSIONS,
    FileRange,
    InputFile,
    partition_files,
    read_text_chunks,
)
from tests.support.reference import write_compressed


def read_lines(data, file_ranges, encoding="utf-8", **options):
    text = b""
    for file_range in file_ranges:
        for chunk in read_text_chunks(io.BytesIO(data), file_range, encoding, **options):
            text += chunk.data
    return text.decode().split("\n")[:-1]


def generate_lines(rng):
    lines = ["".join(rng.choice(list("ab é語,"), rng.integers(8))) for _ in range(12)]
    return [*lines, "last"]


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("seed", "has_bom", "has_final_line_ending"),
    [(0, False, False), (1, True, False), (2, False, True), (3, True, True)],
)
def test_ranges_split_at_any_byte_yield_each_line_once(
    seed, has_bom, has_final_line_ending, line_ending
):
    rng = np.random.default_rng(seed)
    expected = generate_lines(rng)
    text = line_ending.join(expected)
    if has_bom:
        text = "\ufeff" + text
    if has_final_line_ending:
        text += line_ending
    data = text.encode()

    all_offsets = list(range(1, len(data)))
    single_splits = [[offset] for offset in all_offsets]
    random_splits = [sorted(set(rng.integers(1, len(data), 30).tolist())) for _ in range(20)]
    for offsets in [*single_splits, *random_splits, all_offsets]:
        bounds = pairwise([0, *offsets, len(data)])
        file_ranges = [FileRange("input", start, stop) for start, stop in bounds]
        assert read_lines(data, file_ranges) == expected


@pytest.mark.parametrize("suffix", COMPRESSIONS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_compressed_file_is_read_sequentially(suffix, encoding):
    expected = generate_lines(np.random.default_rng(0))
    path = f"input{suffix}"
    write_compressed(path, "\r\n".join(expected).encode(encoding))
    actual = read_lines(Path(path).read_bytes(), [FileRange(path)], encoding, block_bytes=7)
    assert actual == expected


@pytest.mark.parametrize("seed", range(10))
def test_partitions_cover_each_byte_once(seed):
    rng = np.random.default_rng(seed)
    sizes = (10 ** rng.uniform(0, 8, 20)).astype(int).tolist()
    files = [
        InputFile(f"{index}.gz" if index % 5 == 0 else f"{index}", size)
        for index, size in enumerate(sizes)
    ]
    size_by_path = {file.path: file.size for file in files}
    covered_bytes = dict.fromkeys(size_by_path, 0)
    partitions = partition_files(
        files, can_split=lambda path: not path.endswith(".gz"), worker_count=1 + seed
    )
    for partition in partitions:
        for path, start, stop in partition:
            assert start == covered_bytes[path]
            assert (stop is None) == path.endswith(".gz")
            covered_bytes[path] = stop or size_by_path[path]
    assert covered_bytes == size_by_path


def test_line_longer_than_limit_raises():
    with pytest.raises(InputError, match="line of over 1 MB"):
        read_lines(b"a\n" + b"b" * 2**21, [FileRange("input", 0, 100)], max_line_bytes=2**20)


@pytest.mark.parametrize("damage", [lambda data: data[:-20], lambda data: b"plain text"])
def test_damaged_xz_file_is_an_input_error(damage):
    data = damage(lzma.compress(b"a b\n" * 100))
    with pytest.raises(InputError, match="cannot be decompressed"):
        read_lines(data, [FileRange("input.xz")])
