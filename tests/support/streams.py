"""Build streaming pipelines with scripted watermarks, and read the windows that they write."""

import json
from pathlib import Path
from typing import NamedTuple

import apache_beam as beam
import pyarrow.parquet as pq
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.test_stream import TestStream
from apache_beam.transforms.window import TimestampedValue

# In Unix seconds. It is a multiple of 60, so a one-minute window starts at this time.
BASE_TIME = 1_700_000_040


class CommittedWindow(NamedTuple):
    directory: Path
    summary: dict


def build_test_stream(*steps):
    """Return a `TestStream` that runs `steps` and then advances the watermark to infinity.

    A number advances the watermark, and a list adds its (time, element) pairs as one bundle. All
    times are in seconds after `BASE_TIME`.
    """
    stream = TestStream(coder=beam.coders.PickleCoder())
    for step in steps:
        if isinstance(step, list):
            stream.add_elements([TimestampedValue(value, BASE_TIME + time) for time, value in step])
        else:
            stream.advance_watermark_to(BASE_TIME + step)
    return stream.advance_watermark_to_infinity()


def create_streaming_pipeline():
    options = PipelineOptions([], runner="BundleBasedDirectRunner", streaming=True)
    return beam.Pipeline(options=options)


def read_windows(output_directory="out"):
    """Return each `CommittedWindow` by its start, in seconds after `BASE_TIME`.

    Asserts that each window contains exactly the files that its summary lists.
    """
    windows = {}
    for summary_path in sorted(Path(output_directory).glob("[12]*/summary.json")):
        directory = summary_path.parent
        summary = json.loads(summary_path.read_text())
        paths = [path for path in directory.rglob("*") if path.is_file()]
        actual_names = {str(path.relative_to(directory)) for path in paths}
        assert actual_names == {"summary.json", *summary["files"]}
        window_start, _ = summary["window"]
        windows[window_start - BASE_TIME] = CommittedWindow(directory, summary)
    return windows


def read_row_ids(directory):
    """Return the row ids in a directory of Parquet files, as integers."""
    return [int(row_id) for row_id in pq.read_table(directory)["row_id"].to_pylist()]
