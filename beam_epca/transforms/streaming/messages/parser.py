"""Parsing messages into rows: text lines, JSON objects and Python records.

Every message gives a row, a rejected record or an unmatched event. That result does not depend on
its batch, except as `check_lists_hold_ids` describes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import Array, iter_slices
from beam_epca.data.schema import InputSchema
from beam_epca.data.strings import QUOTED_DELIMITER, get_bytes_and_offsets
from beam_epca.errors import InputError
from beam_epca.io.parsers.delimiters import FIELD_END_MARKER
from beam_epca.io.parsers.mixed_records import INVALID_TEXT, convert_times, parse_records
from beam_epca.io.parsers.tables import MAX_FUTURE_SECONDS, describe_missing_time
from beam_epca.io.parsers.validator import RowValidator
from beam_epca.io.readers import parse_lines
from beam_epca.io.schema_inference.field_sample import ModelInputSpec
from beam_epca.io.text_files import BLOCK_BYTES, split_lines
from beam_epca.settings import ReadSettings
from beam_epca.transforms.streaming.messages.payloads import PayloadBatch, Payloads, format_object
from beam_epca.transforms.streaming.messages.schema import (
    Signature,
    build_line_schema,
    check_lists_hold_ids,
    get_signature,
    infer_record_schema,
    set_passthrough_types,
)
from beam_epca.transforms.streaming.windows import ParsedBatch

# In larger batches, decoded records live long enough to trigger full garbage collections.
MAX_BATCH_RECORDS = 1_000

Record: TypeAlias = dict[str, Any]
# The indices of the rejected messages, by reason.
Rejections: TypeAlias = defaultdict[str, list[int]]


class MessageParser:
    """Parses messages without a sample: only the settings and the model give the input schema.

    Args:
        settings: The read settings.
        input_spec: The input that the saved model or the reference model expects, if there is one.
    """

    def __init__(self, settings: ReadSettings, input_spec: ModelInputSpec | None) -> None:
        self.settings = settings
        self.input_spec = input_spec

    def parse_messages(self, messages: Payloads, timestamp: float | Array) -> Iterator[ParsedBatch]:
        """Yield the batches of `messages`. An invalid message becomes a rejected record.

        The `line_indices` of the rows and of the rejected records are indices into `messages`.

        Args:
            messages: The payloads or the Python objects.
            timestamp: In Unix seconds, one for all messages or one for each. With a time column,
                it is what `read_event_times` took or what it returned, which are equivalent.
        """
        batch = PayloadBatch.from_messages(messages)
        timestamps = np.broadcast_to(timestamp, len(messages))
        is_record = batch.find_records()
        infer_schema = cache(
            partial(infer_record_schema, settings=self.settings, input_spec=self.input_spec)
        )
        for indices in _split_by_size(batch.payloads):
            rejections: Rejections = defaultdict(list)
            parse_results = list(self._parse_texts(batch, indices[~is_record[indices]], rejections))
            record_indices = indices[is_record[indices]]
            for record_slice in iter_slices(len(record_indices), MAX_BATCH_RECORDS):
                parse_results += self._parse_records(
                    batch, record_indices[record_slice], timestamps, infer_schema, rejections
                )
            for reason, rejected_indices in rejections.items():
                parse_results.append(_reject_messages(batch, np.array(rejected_indices), reason))
            for parsed_batch in parse_results:
                yield replace(parsed_batch, timestamp=float(timestamps.min()))

    def read_event_times(self, messages: Payloads, timestamps: Array) -> Array:
        """Return the value of each message's time column, in Unix seconds.

        A message keeps its timestamp if it has no valid time, or one more than a day after that
        timestamp. `parse_messages` rejects such a message.

        Args:
            messages: The payloads or the Python objects.
            timestamps: In Unix seconds, shape (message_count,).
        """
        batch = PayloadBatch.from_messages(messages)
        time_values: list[Any] = [None] * len(messages)
        for index, record in batch.decode_records(np.flatnonzero(batch.find_records())):
            if not isinstance(record, Exception):
                time_values[index] = self._get_time_value(record)
        event_times = convert_times(time_values)
        is_missing, is_in_future = _find_invalid_times(event_times, timestamps)
        return np.where(is_missing | is_in_future, timestamps, event_times)

    def _get_time_value(self, record: Record) -> Any:
        """Return the value of the time column, by name or else by position from 1, or None."""
        name = self.settings.time_column or ""
        if name not in record and name.isdecimal() and 1 <= int(name) <= len(record):
            name = list(record)[int(name) - 1]
        return record.get(name)

    def _parse_texts(
        self, batch: PayloadBatch, indices: Array, rejections: Rejections
    ) -> Iterator[ParsedBatch]:
        """Yield the batches of the messages at `indices`, which are not records."""
        payloads = batch.payloads.take(indices)
        is_null = np.asarray(payloads.is_null())
        is_json_array = PayloadBatch(payloads, {}).find_json_arrays()
        _add_rejections(rejections, indices[is_null], "has no payload")
        _add_rejections(
            rejections,
            indices[is_json_array],
            "is a JSON array; put it in a field of a JSON object",
        )
        indices = indices[~(is_null | is_json_array)]
        if not len(indices):
            return
        try:
            schema = build_line_schema(self.settings, self.input_spec)
        except InputError as error:
            _add_rejections(rejections, indices, str(error))
            return
        is_reported = np.zeros(len(batch.payloads), bool)
        for parsed_batch in _isolate_failures(partial(_parse_lines, batch, schema), batch, indices):
            is_reported[parsed_batch.rows.line_indices] = True
            is_reported[parsed_batch.rejected.line_indices] = True
            is_reported[parsed_batch.rejected.unmatched_indices] = True
            yield parsed_batch
        _add_rejections(rejections, indices[~is_reported[indices]], "is blank or only a comment")

    def _parse_records(
        self,
        batch: PayloadBatch,
        indices: Array,
        timestamps: Array,
        infer_schema: Callable[[Signature], InputSchema],
        rejections: Rejections,
    ) -> Iterator[ParsedBatch]:
        """Yield a batch for each input schema among the records at `indices`."""
        records = {}
        indices_by_signature: dict[Signature, list[int]] = defaultdict(list)
        for index, record in batch.decode_records(indices):
            if isinstance(record, Exception):
                rejections[_describe_error(record)].append(index)
            else:
                records[index] = record
                indices_by_signature[get_signature(record)].append(index)

        indices_by_schema: dict[InputSchema, list[int]] = defaultdict(list)
        for signature, signature_indices in indices_by_signature.items():
            try:
                schema = infer_schema(signature)
            except (InputError, ValueError) as error:
                rejections[_describe_error(error)] += signature_indices
            else:
                indices_by_schema[schema] += signature_indices

        for schema, schema_indices in indices_by_schema.items():
            schema_indices.sort()
            try:
                schema_records = [records[index] for index in schema_indices]
                check_lists_hold_ids(schema_records, schema, self.settings, self.input_spec)
            except InputError as error:
                rejections[_describe_error(error)] += schema_indices
                continue
            parse = partial(self._convert_records, batch, records, timestamps, schema)
            yield from _isolate_failures(parse, batch, np.array(schema_indices))

    def _convert_records(
        self,
        batch: PayloadBatch,
        records: dict[int, Record],
        timestamps: Array,
        schema: InputSchema,
        indices: Array,
    ) -> ParsedBatch:
        selected_records = [records[index] for index in indices.tolist()]
        validator = RowValidator(indices, lambda rows: batch.format_messages(indices[rows]))
        time_column = self.settings.time_column
        if time_column:
            event_times = convert_times(list(map(self._get_time_value, selected_records)))
            is_missing, is_in_future = _find_invalid_times(event_times, timestamps[indices])
            validator.reject_rows(is_missing, describe_missing_time(time_column))
            validator.reject_rows(is_in_future, "has a time over a day after its timestamp")
            validator.event_times = event_times
        schema = set_passthrough_types(selected_records, schema)
        rows, rejected = parse_records(selected_records, schema, validator)
        return ParsedBatch(rows, rejected, schema.with_time_column(time_column), 0)


def _split_by_size(payloads: pa.LargeBinaryArray) -> list[Array]:
    """Return the indices of consecutive payloads, in groups of about `BLOCK_BYTES`."""
    if not len(payloads):
        return []
    group_indices = np.cumsum(pc.binary_length(payloads).fill_null(0).to_numpy()) // BLOCK_BYTES
    return np.split(np.arange(len(payloads)), np.flatnonzero(np.diff(group_indices)) + 1)


def _parse_lines(batch: PayloadBatch, schema: InputSchema, indices: Array) -> ParsedBatch:
    """Parse the text messages at `indices`, each of which may have several lines."""
    payloads = batch.payloads.take(indices).cast(pa.binary())
    terminated_payloads = pc.binary_join_element_wise(payloads, b"\n", b"")
    data = get_bytes_and_offsets(terminated_payloads)[0].tobytes()
    # The search for one byte is much faster than that for two.
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n")
    # The parser interprets these markers only in a batch that contains a quote.
    for marker in (QUOTED_DELIMITER, FIELD_END_MARKER):
        data = data.replace(marker.encode(), INVALID_TEXT.encode())
    lines = split_lines(data)
    message_indices = indices.astype(np.int32)
    if len(lines) > len(indices):
        message_indices = message_indices.repeat(pc.count_substring(terminated_payloads, "\n"))
    rows, rejected = parse_lines(lines, schema)
    rows = replace(rows, line_indices=message_indices[rows.line_indices])
    rejected = replace(
        rejected,
        line_indices=message_indices[rejected.line_indices],
        unmatched_indices=message_indices[rejected.unmatched_indices],
    )
    return ParsedBatch(rows, rejected, schema, 0)


def _isolate_failures(
    parse: Callable[[Array], ParsedBatch], batch: PayloadBatch, indices: Array
) -> Iterator[ParsedBatch]:
    """Yield `parse(indices)`. If it raises, bisect `indices` to reject only the causes."""
    try:
        parsed_batch = parse(indices)
    except Exception as error:
        # A message that raised an error here would raise it again after every restart.
        if len(indices) == 1:
            yield _reject_messages(batch, indices, _describe_error(error))
            return
    else:
        yield parsed_batch
        return
    for half in np.array_split(indices, 2):
        yield from _isolate_failures(parse, batch, half)


def _find_invalid_times(event_times: Array, timestamps: Array) -> tuple[Array, Array]:
    """Return masks of the missing times, and of those too long after their `timestamps`."""
    # Every comparison with NaN is false.
    return ~(event_times >= 0), event_times > timestamps + MAX_FUTURE_SECONDS


def _add_rejections(rejections: Rejections, indices: Array, reason: str) -> None:
    if len(indices):
        rejections[reason] += indices.tolist()


def _reject_messages(batch: PayloadBatch, indices: Array, reason: str) -> ParsedBatch:
    texts = batch.format_messages(indices).to_pylist()
    parsed_batch = ParsedBatch.from_rejected_texts(texts, reason, 0)
    rejected = replace(parsed_batch.rejected, line_indices=indices.astype(np.int32))
    return replace(parsed_batch, rejected=rejected)


def _describe_error(error: Exception) -> str:
    """Return the reason for rejecting a message that raised `error`."""
    if isinstance(error, InputError):
        return format_object(error)
    return f"is not a valid row: {format_object(error)}"
