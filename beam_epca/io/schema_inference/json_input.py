"""Inferring the input schema of JSON Lines, whose fields are the keys of the sampled objects."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from beam_epca.data.schema import InputSchema
from beam_epca.data.strings import match_regex
from beam_epca.errors import InputError, Message, Setting
from beam_epca.io.parsers.json_lines import decode_object
from beam_epca.io.parsers.numbers import NUMBER_PATTERN
from beam_epca.io.parsers.objects import MIXED_NUMERIC_TYPE, build_array
from beam_epca.io.readers import parse_lines
from beam_epca.io.schema_inference.context import InferenceContext
from beam_epca.io.schema_inference.dict_input import MIN_TABLE_KEY_FRACTION
from beam_epca.io.schema_inference.model_columns import resolve_index_base
from beam_epca.io.schema_inference.typed_input import assign_table_roles
from beam_epca.io.schema_inference.unsupported_syntax import check_id_syntax

# The limit on the number of sampled objects times that of their distinct keys.
MAX_SAMPLE_ENTRIES = 4_000_000
MAP_REMEDY = Message(
    'If the keys are ids, nest them in one field, as in {"user": "ann", "visits": {"a": 2}}'
)

Record = dict[str, Any]


def infer_json_schema(context: InferenceContext) -> InputSchema:
    """Return the input schema, with the roles that the same fields would have in Parquet."""
    settings = context.settings
    records_by_path = {
        sample.path: list(_decode_valid_lines(sample.lines[settings.skip_lines or 0 :]))
        for sample in context.samples
    }
    records = list(chain.from_iterable(records_by_path.values()))
    if not records:
        raise InputError(f"no sampled line of {context.samples[0].path} is a JSON object with keys")
    key_counts = Counter(chain.from_iterable(records))
    if len(key_counts) * len(records) > MAX_SAMPLE_ENTRIES:
        raise InputError(
            f"{len(records):,} sampled objects have {len(key_counts):,} distinct keys. ", MAP_REMEDY
        )
    table = pa.table(
        {key: _build_column([record.get(key) for record in records]) for key in key_counts}
    )
    schema = assign_table_roles(table, "jsonl", settings, context.model_spec)
    if not (settings.columns or context.model_spec):
        _check_keys_are_columns(schema, key_counts, len(records))
    for path, file_records in records_by_path.items():
        _check_has_row_fields(path, file_records, schema)

    sampled_ids = None
    if schema.format != "table":
        rows, _ = parse_lines(pa.array([f"{line}\n" for line in context.lines]), schema)
        check_id_syntax(context.samples[0].path, rows, schema, settings, context.model_spec)
        sampled_ids = rows.names
    return resolve_index_base(schema, settings, context.model_spec, sampled_ids)


def _decode_valid_lines(lines: list[str]) -> Iterator[Record]:
    """Yield the objects that have keys, except those with an unpaired surrogate in a string."""
    for record in filter(None, map(decode_object, lines)):
        try:
            json.dumps(record, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            continue
        yield record


def _build_column(values: list[Any]) -> pa.Array:
    """Return the values that are nested like most others. Numbers in quotes count as numbers."""

    def get_kind(value: Any) -> type | None:
        return type(value) if isinstance(value, list | dict) else None

    kinds = Counter(get_kind(value) for value in values if value is not None)
    kind = max(kinds, key=kinds.__getitem__, default=None)
    values = [value if get_kind(value) == kind else None for value in values]
    column = build_array(values)
    if column.type == pa.string():
        number_count = np.count_nonzero(match_regex(column, f"^{NUMBER_PATTERN}$"))
        if 2 * number_count > len(column) - column.null_count:
            return column.cast(MIXED_NUMERIC_TYPE)
    return column


def _check_keys_are_columns(
    schema: InputSchema, key_counts: Counter[str], record_count: int
) -> None:
    """Raise `InputError` if many numeric keys are absent, which may mean either 0 or missing."""
    present_count = sum(key_counts[name] for name in schema.columns)
    if present_count < MIN_TABLE_KEY_FRACTION * len(schema.columns) * record_count:
        raise InputError(
            "the objects have different numeric keys. If an absent key is a missing value, pass ",
            Setting("columns", "*"),
            ". ",
            MAP_REMEDY,
        )


def _check_has_row_fields(path: str, records: list[Record], schema: InputSchema) -> None:
    """Raise `InputError` if no sampled object of a file has a key that holds the row's values."""
    names = schema.columns or [schema.list_column or schema.item_column]
    if records and set(chain.from_iterable(records)).isdisjoint(names):
        raise InputError(
            f"no sampled object of {path} has the key {names[0]!r}, which other files have; all "
            "files need the same keys"
        )
