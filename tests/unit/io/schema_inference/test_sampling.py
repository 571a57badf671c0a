"""The size limits of the sample, and of the tables that are inferred from it."""

from pathlib import Path

import numpy as np
import pytest

from beam_epca.errors import InputError
from beam_epca.io.readers import read_file_ranges
from beam_epca.io.schema_inference.dialect import infer_dialect
from beam_epca.io.schema_inference.inference import infer_schema
from beam_epca.io.schema_inference.sampling import SampleLimits, sample_files
from beam_epca.io.text_files import FileRange, InputFile
from beam_epca.settings import ReadSettings
from tests.support.reference import generate_table, generate_visits, write_lines, write_visits

DATA = generate_table(0, 120)
COLUMN_NAMES = ["mass", "height", "width", "flow rate", "größe"]
TABLE_LINES = [",".join(COLUMN_NAMES), *(",".join(f"{x:.3f}" for x in row) for row in DATA)]


def open_file(path):
    return Path(path).open("rb")


def list_files(*paths):
    return [InputFile(path, Path(path).stat().st_size) for path in paths]


def test_header_longer_than_the_sample_is_detected():
    files = list_files(write_lines("table.csv", TABLE_LINES))
    limits = SampleLimits(byte_count=16, long_head_bytes=16)
    schema = infer_schema(files, open_file, ReadSettings(), limits=limits)
    ((rows, rejected, _),) = read_file_ranges([FileRange("table.csv")], schema, open_file)
    assert len(rejected.line_indices) == 0
    assert rows.names.to_pylist() == COLUMN_NAMES
    np.testing.assert_array_equal(rows.matrix, DATA)


@pytest.mark.parametrize(("long_head_bytes", "expected_count"), [(2**20, 8), (16, 3)])
def test_head_has_fewer_lines_above_long_head_bytes(long_head_bytes, expected_count):
    lines = [f"{index:03} " + "a " * 50 for index in range(100)]
    files = list_files(write_lines("visits.txt", lines))
    limits = SampleLimits(byte_count=16, long_head_bytes=long_head_bytes)
    (sample,) = sample_files(files, open_file, "utf-8", limits=limits)
    assert sample.lines[:expected_count] == lines[:expected_count]
    assert lines[expected_count] not in sample.lines
    assert not sample.is_complete


def test_infer_dialect_rejects_more_than_max_fields():
    samples = sample_files(list_files(write_lines("table.csv", TABLE_LINES)), open_file, "utf-8")
    schema, _ = infer_dialect(samples, ReadSettings(), None, [], max_fields=5)
    assert list(schema.header) == COLUMN_NAMES
    with pytest.raises(InputError, match=r"over 4 columns.*svmlight"):
        infer_dialect(samples, ReadSettings(), None, [], max_fields=4)


def test_labels_in_an_unsampled_file_are_rejected_by_the_parser():
    rows = generate_visits(0, 120, prefix="")
    labeled_rows = [[str(index % 2 * 2 - 1), *row] for index, row in enumerate(rows)]
    files = list_files(
        write_visits("day1.txt", rows),
        write_visits("day2.txt", labeled_rows),
        write_visits("day3.txt", rows),
    )
    schema = infer_schema(files, open_file, ReadSettings(), limits=SampleLimits(max_files=2))
    with pytest.raises(InputError, match=r"day2\.txt start with a label"):
        list(read_file_ranges([FileRange(file.path) for file in files], schema, open_file))
