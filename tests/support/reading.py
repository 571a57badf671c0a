"""Running a pipeline or a reader, and returning its output as plain lists."""

import pickle
import tempfile
import uuid
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import apache_beam as beam
import pyarrow as pa
import scipy.sparse as sp

from beam_epca import ReadRows, local_options
from beam_epca.beam_compat.worker_errors import raise_expected_cause
from beam_epca.beam_io.listing import list_input
from beam_epca.beam_io.storage import open_input
from beam_epca.data.blocks import RowBlock
from beam_epca.data.schema import InputSchema
from beam_epca.io.readers import can_split, read_file_ranges
from beam_epca.io.schema_inference.inference import infer_schema
from beam_epca.io.score_files import build_passthrough_columns, iter_rejected_tables
from beam_epca.io.text_files import BLOCK_BYTES, partition_files
from beam_epca.settings import ReadSettings
from beam_epca.validation import to_string_list


def collect_elements(build, **options):
    """Run a pipeline, and return the elements of one PCollection in arbitrary order.

    Args:
        build: A function that takes the pipeline and returns the PCollection.
        **options: Pipeline options, as for `local_options`.
    """
    with tempfile.TemporaryDirectory() as directory:

        def save_element(element):
            Path(directory, uuid.uuid4().hex).write_bytes(pickle.dumps(element))

        try:
            with beam.Pipeline(options=local_options(**options)) as pipeline:
                build(pipeline) | "Collect" >> beam.Map(save_element)
        except Exception as error:
            raise_expected_cause(error)
            raise
        return [pickle.loads(path.read_bytes()) for path in Path(directory).iterdir()]


@dataclass
class ReadResult:
    """The output of a reader, in input order.

    Attributes:
        entries: For each row, its nonzero values by column name.
        ids: The id of each row.
        labels: The label of each row.
        lines: The line number of each row.
        rejected: A record for each rejected line.
        passthrough: For each row that has passthrough fields, a dict of them.
        unmatched_count: The number of skipped events.
        schema: The input schema.
    """

    entries: list = field(default_factory=list)
    ids: list = field(default_factory=list)
    labels: list = field(default_factory=list)
    lines: list = field(default_factory=list)
    rejected: list = field(default_factory=list)
    passthrough: list = field(default_factory=list)
    unmatched_count: int = 0
    schema: InputSchema | None = None


def read_rows(paths, reader=ReadRows, options=None, **settings):
    """Return the `ReadResult` of `reader(paths, **settings)`. `options` are pipeline options."""
    blocks = collect_elements(
        lambda pipeline: pipeline | reader(paths, **settings), **(options or {})
    )
    return to_read_result(blocks)


def parse_files(paths, block_bytes=BLOCK_BYTES, model=None, **settings):
    """Return the `ReadResult` of the readers alone, in milliseconds. Events are not grouped.

    Args:
        paths: One or more paths, directories and globs.
        block_bytes: The size of the byte ranges and of the blocks.
        model: The `Model` that the rows are read for.
        **settings: The read settings.
    """
    files = list_input(to_string_list(paths))
    input_spec = model.input_spec if model else None
    schema = infer_schema(files, open_input, ReadSettings(**settings), input_spec)
    blocks = []
    line_counts = Counter()
    for file_ranges in partition_files(files, partial(can_split, schema=schema), 1, block_bytes):
        for rows, rejected, ranges in read_file_ranges(
            file_ranges, schema, open_input, block_bytes
        ):
            numbered_ranges = []
            for source_range in ranges:
                first_line = line_counts[source_range.source] + 1
                numbered_ranges.append(source_range._replace(first_line=first_line))
                line_counts[source_range.source] += source_range.line_count
            block = RowBlock.from_rows(rows, rejected, schema)
            blocks.append(replace(block, source_ranges=numbered_ranges, sort_key=(len(blocks),)))
    return to_read_result(blocks)


def to_read_result(blocks):
    """Return the `ReadResult` of `RowBlock`s in any order."""
    result = ReadResult()
    for block in sorted(blocks, key=lambda block: block.sort_key):
        rows = block.load()
        names = rows.names.to_pylist()
        dense_matrix = rows.matrix.toarray() if sp.issparse(rows.matrix) else rows.matrix
        for values in dense_matrix:
            result.entries.append({names[index]: values[index] for index in values.nonzero()[0]})
        result.ids += rows.ids.to_pylist()
        result.labels += rows.labels.to_pylist()
        if block.row_count and block.schema.passthrough:
            result.passthrough += pa.table(
                build_passthrough_columns(rows, block.schema)
            ).to_pylist()
        result.unmatched_count += block.unmatched_count
        result.schema = block.schema
        _, line_numbers = block.locate_lines(rows.line_indices)
        result.lines += line_numbers.to_pylist()
        for table in iter_rejected_tables(block):
            result.rejected += table.to_pylist()
    return result
