"""Attaching labels from separate files, which have one label per line in row order."""

from dataclasses import replace
from typing import NamedTuple, TypeAlias

import apache_beam as beam
import numpy as np
import pyarrow as pa

from beam_epca.beam_compat import lightweight
from beam_epca.beam_io import storage
from beam_epca.beam_io.listing import list_input
from beam_epca.beam_io.temp_storage import FileArrayStore
from beam_epca.data.blocks import RowBlock
from beam_epca.data.store import ArrayRef
from beam_epca.data.strings import normalize_strings
from beam_epca.errors import InputError, Setting
from beam_epca.io.parsers.validator import find_invalid_text
from beam_epca.io.text_files import FileRange, read_text_chunks, split_lines

SortKey: TypeAlias = tuple[int, ...]


class _LabelIndex(NamedTuple):
    """All labels, and the index of the first label of each block."""

    labels_ref: ArrayRef
    block_offsets: dict[SortKey, int]


class AttachLabels(beam.PTransform):
    """Assign the n-th label to the n-th record of the input `RowBlock`s.

    Blank lines are skipped in both inputs. A rejected record consumes its label.

    Args:
        paths: The label files, directories or globs, in order.
        encoding: The text encoding of the label files.
    """

    def __init__(self, paths: list[str], encoding: str) -> None:
        super().__init__()
        self.paths = [file.path for file in list_input(paths)]
        self.encoding = encoding

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        store = FileArrayStore.for_pipeline(blocks.pipeline)
        record_counts = blocks | "CountRecords" >> lightweight.Map(_count_records)
        build_index = lightweight.Map(
            _build_label_index, self.paths, self.encoding, beam.pvalue.AsList(record_counts), store
        )
        label_index = blocks.pipeline | beam.Impulse() | "ReadLabels" >> build_index
        return blocks | "SetLabels" >> lightweight.Map(
            _set_labels, beam.pvalue.AsSingleton(label_index), store
        )


def _count_records(block: RowBlock) -> tuple[SortKey, int]:
    return block.sort_key, block.row_count + block.rejected_count


def _read_labels(paths: list[str], encoding: str) -> pa.Array:
    label_arrays = [pa.array([], pa.string())]
    for path in paths:
        with storage.open_input(path) as file:
            for chunk in read_text_chunks(file, FileRange(path), encoding):
                labels = normalize_strings(split_lines(chunk.data)).drop_null()
                if any(is_invalid.any() for is_invalid, _ in find_invalid_text(labels)):
                    raise InputError(f"{path} is not {encoding} text; check ", Setting("encoding"))
                label_arrays.append(labels)
    return pa.concat_arrays(label_arrays)


def _build_label_index(
    _: bytes,
    paths: list[str],
    encoding: str,
    record_counts: list[tuple[SortKey, int]],
    store: FileArrayStore,
) -> _LabelIndex:
    labels = _read_labels(paths, encoding)
    block_offsets = {}
    total_count = 0
    for sort_key, record_count in sorted(record_counts):
        block_offsets[sort_key] = total_count
        total_count += record_count
    if len(labels) != total_count:
        raise InputError(
            f"{', '.join(paths)} has {len(labels):,} labels for {total_count:,} rows; ",
            Setting("label_file"),
            " needs one line for each row, and no header",
        )
    return _LabelIndex(store.cached.put({"labels": labels}), block_offsets)


def _set_labels(block: RowBlock, label_index: _LabelIndex, store: FileArrayStore) -> RowBlock:
    line_indices = block.load().line_indices
    preceding_rejected_counts = np.searchsorted(block.load_rejected().line_indices, line_indices)
    record_indices = np.arange(block.row_count) + preceding_rejected_counts
    all_labels = label_index.labels_ref.load()["labels"]
    labels = all_labels.take(label_index.block_offsets[block.sort_key] + record_indices)
    return replace(block, labels=store.put({"labels": labels}))
