"""The transforms that convert the elements of a PCollection to row blocks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa

from beam_epca.beam_compat import lightweight
from beam_epca.beam_io.temp_storage import FileArrayStore
from beam_epca.data.blocks import RejectedRecords, RowBlock, Rows
from beam_epca.data.schema import InputSchema
from beam_epca.data.store import ArrayRef
from beam_epca.errors import InputError, Setting
from beam_epca.field_groups import FileFields, RowFields, extract_settings, get_field_values
from beam_epca.io.parsers import objects
from beam_epca.io.parsers.tables import parse_table
from beam_epca.io.readers import parse_lines
from beam_epca.io.schema_inference.applicability import check_settings_apply
from beam_epca.io.schema_inference.dict_input import (
    align_dict_table,
    convert_to_dict_table,
    infer_object_schema,
    list_dict_role_fields,
)
from beam_epca.io.schema_inference.format_detection import get_implied_format
from beam_epca.io.schema_inference.model_columns import resolve_index_base
from beam_epca.io.schema_inference.sampling import SAMPLE_BYTES
from beam_epca.io.schema_inference.typed_input import infer_table_schema
from beam_epca.io.text_files import BLOCK_BYTES
from beam_epca.keywords import check_constructor_keywords
from beam_epca.method_settings import get_non_default_values
from beam_epca.model import Model
from beam_epca.settings import ReadSettings
from beam_epca.transforms.display_data import build_display_data
from beam_epca.transforms.group_events import GroupEvents
from beam_epca.transforms.line_numbers import NumberLines
from beam_epca.transforms.metrics import increment_counters
from beam_epca.transforms.options import get_block_bytes
from beam_epca.transforms.pcollections import is_batch

# The maximum number of entries and of rows in a batch of Python records. In larger batches, the
# records live long enough to trigger full garbage collections.
MAX_BATCH_ENTRIES = 500_000
MAX_BATCH_ROWS = 1_000
# The approximate size of the Arrow table from which the input schema is inferred.
TABLE_SAMPLE_BYTES = SAMPLE_BYTES // 16
MIN_SAMPLE_ROWS = 2
# The output of the rows whose window has no model.
UNSCORED_TAG = "unscored"


@check_constructor_keywords
class ParseVisits(RowFields, beam.PTransform):
    """Parse a PCollection of visit lines, as `str`, and output `RowBlock`s.

    There is no file to sample, so the input schema is not inferred: by default, ids are separated
    by spaces, and there is no row id or label. `beam_epca.field_groups.RowFields` documents all
    keywords. Those that name columns do not apply.

    Args:
        delimiter: "space", "tab", "comma", "semicolon", or the characters themselves, as in "::".
        has_id: Whether each line begins with a row id.
        has_label: Whether each line begins with a label, after the row id if there is one.
        counts: Whether to count each occurrence of an id in a line, instead of only its presence.
        max_rejected: A batch fails if more than this fraction of the lines cannot be parsed.

    Raises:
        InputError: If a keyword is unknown or does not apply to visit lines, or a value is invalid.
    """

    def __post_init__(self) -> None:
        beam.PTransform.__init__(self)
        self.settings = extract_settings(self, ReadSettings)
        if get_implied_format(self.settings) not in (None, "visits"):
            raise InputError("ParseVisits reads visit lines; ParseRows reads rows with fields")
        check_settings_apply(self.settings, "visits", "text")
        # Raises if `zero_based` is set, since there is no model that it could refer to.
        resolve_index_base(InputSchema(), self.settings, model_spec=None)

    def display_data(self) -> dict[str, str]:
        return build_display_data(self.settings)

    def expand(self, lines: beam.PCollection) -> beam.PCollection:
        schema = InputSchema.from_settings(self.settings)
        store = FileArrayStore.for_pipeline(lines.pipeline)
        batch_bytes = _get_batch_bytes(lines.pipeline)
        blocks = (
            lines
            | _create_batch_transform(batch_bytes, _get_line_size)
            | "Parse" >> beam.Map(_parse_lines, schema, store)
        )
        return _limit_rejected_rows(blocks, self.settings, is_batch(lines))


@dataclass(frozen=True, eq=False, repr=False)
class _ParseRowsArguments(RowFields):
    models: beam.PCollection | None = None


@check_constructor_keywords
class ParseRows(_ParseRowsArguments, beam.PTransform):
    """Convert dicts, Beam rows, named tuples or lists of ids, and output `RowBlock`s.

    A field that holds a list is the row's ids, or its vector. Without one, the numeric fields are
    the columns. A `(key, ids)` pair, as from `GroupByKey`, is a row with the id `key`. Dicts of
    numbers whose keys differ are `{id: value}` rows, in which an absent id is 0. Elements that are
    already `RowBlock`s pass through. `beam_epca.field_groups.RowFields` documents all keywords.

    Args:
        models: A PCollection with one `Model` for each window, whose columns are the ones to read.
            By default, the input schema is inferred from a sample of each window. Rows in a
            window without a model are only counted, in the metric `rows_unscored`.
        id_column: The field with the row id.
        label_column: The field with the label.
        columns: Names or globs of the fields to use as features.
        user_column: For events, the field whose values become rows.
        item_column: For events, the field whose values become columns.
        passthrough: Fields to copy to the scores, with their own names and types.
        max_rejected: A batch fails if more than this fraction of the rows cannot be converted.

    Raises:
        InputError: If a keyword is unknown, or a value is invalid. While the pipeline runs: if the
            rows have different fields, or their input schema is ambiguous.
    """

    def __post_init__(self) -> None:
        beam.PTransform.__init__(self)
        self.settings = extract_settings(self, ReadSettings)

    def display_data(self) -> dict[str, str]:
        return build_display_data(self.settings)

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        blocks, _ = self._parse_rows(rows)
        return blocks

    def _parse_rows(self, rows: beam.PCollection) -> tuple[beam.PCollection, beam.PCollection]:
        """Return the blocks, and Arrow tables of the rows whose window has none of `models`."""
        store = FileArrayStore.for_pipeline(rows.pipeline)
        batch_bytes = _get_batch_bytes(rows.pipeline)
        role_fields = list_dict_role_fields(self.settings)
        elements = rows | "ToRecords" >> beam.Map(_to_record).with_outputs("blocks", main="records")
        tables = (
            elements.records
            | "BatchRecords" >> batch_records(rows.pipeline)
            | "ToArrow" >> lightweight.Map(objects.build_record_batch, role_fields)
            | _create_batch_transform(batch_bytes, _get_record_batch_size)
            | "StoreTables" >> lightweight.FlatMap(_store_tables, store)
        )
        schema_sources = self.models
        if schema_sources is None:
            schema_sources = (
                tables
                | "Sample" >> lightweight.Map(_load_sample)
                | lightweight.CombineGlobally(partial(_merge_samples, role_fields))
                | "InferSchema" >> lightweight.Map(infer_object_schema, self.settings)
            )
        parsed = tables | "Parse" >> lightweight.Map(
            _parse_table, beam.pvalue.AsSingleton(schema_sources, None), self.settings, store
        ).with_outputs(UNSCORED_TAG, main="blocks")
        blocks = (parsed.blocks, elements.blocks) | beam.Flatten()
        blocks |= "SetElementType" >> lightweight.Map(_cast_to_block)
        blocks = _limit_rejected_rows(blocks, self.settings, is_batch(rows))
        if get_implied_format(self.settings) == "events":
            blocks |= GroupEvents()
        return blocks, parsed[UNSCORED_TAG]


class ParseRowsWithOutputs(ParseRows):
    """`ParseRows`, with a second output: Arrow tables of the rows whose window has no model."""

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        # The result is a pair, but Beam logs a warning for any other return annotation.
        return self._parse_rows(rows)


def ensure_row_blocks(
    rows: beam.PCollection,
    settings: ReadSettings,
    models: beam.PCollection | None = None,
    label: str = "ParseRows",
) -> beam.PCollection:
    """Return `rows` if its element type is `RowBlock`, and otherwise apply `ParseRows` to it.

    Raises:
        InputError: If `rows` is already parsed, so a non-default field of `settings` has no effect.
    """
    keywords = get_non_default_values(settings)
    if rows.element_type is not RowBlock:
        return rows | label >> ParseRows(models, **keywords)
    if keywords:
        raise InputError(
            Setting(min(keywords)),
            " has no effect on rows that are already parsed; pass it to the reader instead",
        )
    return rows


def batch_records(pipeline: beam.Pipeline) -> beam.PTransform:
    """Return a transform that batches records into lists.

    If `epca_block_bytes` is below its default, the batches are proportionally smaller.
    """
    block_bytes = min(get_block_bytes(pipeline), BLOCK_BYTES)
    entry_count = max(MAX_BATCH_ENTRIES * block_bytes // BLOCK_BYTES, 1)
    return _create_batch_transform(entry_count, _get_record_size)


def create_counted_block(
    rows: Rows, rejected: RejectedRecords, schema: InputSchema, store: FileArrayStore
) -> RowBlock:
    """Return a block in `store`, and increment the counters of read and rejected rows."""
    block = RowBlock.from_rows(rows, rejected, schema, store)
    increment_counters(rows_read=block.row_count, rows_rejected=block.rejected_count)
    if block.unmatched_count:
        increment_counters(events_unmatched=block.unmatched_count)
    return block


def get_collection_settings(keywords: dict[str, Any]) -> ReadSettings:
    """Return `keywords` as read settings. Raise `InputError` if one applies only to files."""
    settings = ReadSettings(**keywords)
    for name, value in get_field_values(settings, FileFields).items():
        if value:
            raise InputError(
                Setting(name), " applies only to files, and this input is a PCollection"
            )
    return settings


def check_max_rejected_unset(settings: ReadSettings) -> None:
    """Raise `InputError` if `max_rejected` is set for input that has no total row count."""
    if settings.max_rejected != ReadSettings.max_rejected:
        raise InputError(
            Setting("max_rejected"),
            " applies only to a batch without windows; remove it, and monitor the metric "
            "rows_rejected",
        )


def _limit_rejected_rows(
    blocks: beam.PCollection, settings: ReadSettings, is_batch_input: bool
) -> beam.PCollection:
    if is_batch_input:
        return blocks | NumberLines(settings.max_rejected)
    check_max_rejected_unset(settings)
    return blocks


def _create_batch_transform(max_size: int, get_size: Callable[[Any], int]) -> beam.PTransform:
    """Return a transform that outputs nonempty batches. An element over `max_size` is one batch."""

    def get_capped_size(element: Any) -> int:
        # Beam 2.70 outputs an empty batch before an element that exceeds the batch size.
        return min(get_size(element), max_size)

    return beam.BatchElements(max_size, max_size, element_size_fn=get_capped_size)


def _get_batch_bytes(pipeline: beam.Pipeline) -> int:
    """Return the size of the lines or Arrow batches that become one row block."""
    return max(get_block_bytes(pipeline) // 2, 1)


def _get_line_size(line: str) -> int:
    return len(line) + 1


def _parse_lines(lines: list[str], schema: InputSchema, store: FileArrayStore) -> RowBlock:
    rows, rejected = parse_lines(pa.array(lines, pa.string()), schema)
    return create_counted_block(rows, rejected, schema, store)


def _to_record(row: Any) -> Any:
    if isinstance(row, RowBlock):
        return beam.pvalue.TaggedOutput("blocks", row)
    return objects.to_record(row)


def _cast_to_block(block: Any) -> RowBlock:
    """Return `block`. The annotation sets the element type, which `ensure_row_blocks` checks."""
    return block


def _get_record_size(record: Mapping[str, Any]) -> int:
    # The lower bound limits a batch to `MAX_BATCH_ROWS` records.
    return max(objects.estimate_record_size(record), MAX_BATCH_ENTRIES // MAX_BATCH_ROWS)


def _get_record_batch_size(batch: pa.RecordBatch) -> int:
    return int(batch.nbytes) + len(batch)


def _store_tables(batches: list[pa.RecordBatch], store: FileArrayStore) -> Iterator[ArrayRef]:
    """Store one table for each distinct Arrow schema in `batches`, and yield its reference."""
    arrays_by_schema = defaultdict(list)
    for batch in batches:
        arrays_by_schema[batch.schema].append(batch.to_struct_array())
    for arrays in arrays_by_schema.values():
        yield store.put({"rows": pa.concat_arrays(arrays)})


def _load_table(table_ref: ArrayRef) -> pa.Table:
    return pa.Table.from_struct_array(table_ref.load()["rows"])


def _load_sample(table_ref: ArrayRef) -> pa.Table:
    return _take_sample(_load_table(table_ref))


def _take_sample(table: pa.Table) -> pa.Table:
    """Return a copy of the first rows. A slice would be serialized with the entire table."""
    row_count = MIN_SAMPLE_ROWS + TABLE_SAMPLE_BYTES * len(table) // max(table.nbytes, 1)
    return table.take(np.arange(min(row_count, len(table))))


def _merge_samples(role_fields: list[str] | None, samples: Iterable[pa.Table]) -> pa.Table:
    """Return one sample. A field that is all None in one input takes its type from the others."""
    # The merge of no samples has no columns.
    sorted_samples = sorted(filter(len, samples), key=len, reverse=True)
    if not sorted_samples:
        return pa.table({})
    if len({frozenset(sample.column_names) for sample in sorted_samples}) > 1:
        sorted_samples = [convert_to_dict_table(sample, role_fields) for sample in sorted_samples]
    merged = sorted_samples[0]
    for sample in sorted_samples[1:]:
        # A sample with incompatible types is skipped; parsing reports its rows.
        with suppress(pa.ArrowException):
            merged = _take_sample(pa.concat_tables([merged, sample], promote_options="permissive"))
    return merged


def _parse_table(
    table_ref: ArrayRef,
    schema_source: InputSchema | Model | None,
    settings: ReadSettings,
    store: FileArrayStore,
) -> Any:
    table = _load_table(table_ref)
    if schema_source is None:
        increment_counters(rows_unscored=len(table))
        return beam.pvalue.TaggedOutput(UNSCORED_TAG, table)
    expected_schema = schema_source.schema if isinstance(schema_source, Model) else schema_source
    table = align_dict_table(table, expected_schema, settings)
    if isinstance(schema_source, InputSchema):
        schema = schema_source
    else:
        schema = infer_table_schema(table, "objects", settings, schema_source.input_spec)
    if set(table.column_names) != set(schema.fields):
        raise objects.create_field_mismatch_error()
    if schema.format == "events" and get_implied_format(settings) != "events":
        raise InputError(
            "the model was fitted on events; pass ",
            Setting("user_column"),
            " and ",
            Setting("item_column"),
        )
    rows, rejected = parse_table(table, schema)
    return create_counted_block(rows, rejected, schema, store)
