"""Detection and schema inference for svmlight lines, such as "-1 3:0.5 17:2"."""

import re
from itertools import takewhile

from beam_epca.data.blocks import Rows
from beam_epca.data.schema import InputSchema
from beam_epca.io.parsers.numbers import NUMBER_PATTERN
from beam_epca.io.parsers.records import MAX_PREAMBLE_LINES
from beam_epca.io.schema_inference.context import InferenceContext
from beam_epca.io.schema_inference.line_fields import (
    MAX_INSPECTED_FIELDS,
    MAX_INSPECTED_LINES,
    compute_true_fraction,
    drop_blank_lines,
    split_fields,
)
from beam_epca.io.schema_inference.model_columns import check_svmlight_index_base

# Up to two prefix fields, a row id and a label, then only id:value pairs.
SVMLIGHT_LINE = re.compile(
    rf"\s*(([^\s,;:]+|{NUMBER_PATTERN}(,{NUMBER_PATTERN})+)\s+){{0,2}}"
    rf"(\w+:{NUMBER_PATTERN}(\s+|$))+"
)
# A data line starts with a number or contains a pair.
DATA_LINE = re.compile(r"^\s*[-+.\d]|\S:\S")


def is_svmlight(context: InferenceContext) -> bool:
    """Return whether most sampled lines match `SVMLIGHT_LINE`."""
    matches = []
    for line in drop_blank_lines(context.lines)[:MAX_INSPECTED_LINES]:
        tokens = split_fields(_strip_comment(line), " ", MAX_INSPECTED_FIELDS)
        # A line with only a label is no evidence for or against the format.
        if len(tokens) > 1 or ":" in "".join(tokens):
            matches.append(bool(SVMLIGHT_LINE.fullmatch(" ".join(tokens))))
    return compute_true_fraction(matches) > 0.5


def infer_svmlight_schema(context: InferenceContext) -> InputSchema:
    """Return the input schema of svmlight files. `has_id` defaults to the model's value."""
    settings = context.settings
    model_schema = context.model_text_schema
    has_id = settings.has_id
    if has_id is None:
        has_id = bool(model_schema and model_schema.format == "svmlight" and model_schema.has_id)
    return InputSchema(
        "svmlight",
        encoding=settings.encoding or InputSchema.encoding,
        skip_lines=settings.skip_lines or 0,
        # With row ids, a line of text may be a row of zeros.
        preamble_lines=() if has_id else _find_preamble_lines(context),
        has_id=has_id,
        has_label=settings.has_label is not False,
    )


def check_svmlight_sample(
    rows_by_path: dict[str, Rows], schema: InputSchema, context: InferenceContext
) -> None:
    """Raise `InputError` if a sampled file has another index base than the model's input."""
    if context.model_spec:
        for path, rows in rows_by_path.items():
            check_svmlight_index_base(path, rows, context.model_spec)


def _find_preamble_lines(context: InferenceContext) -> tuple[str, ...]:
    """Return the distinct lines that precede the data of any file, such as "Training set"."""
    preamble_lines: set[str] = set()
    for sample in context.samples:
        first_lines = sample.lines[context.settings.skip_lines or 0 :][:MAX_PREAMBLE_LINES]
        preamble_lines.update(line.strip() for line in takewhile(_is_preamble_line, first_lines))
    return tuple(sorted(preamble_lines))


def _is_preamble_line(line: str) -> bool:
    return not DATA_LINE.search(_strip_comment(line))


def _strip_comment(line: str) -> str:
    return line.partition("#")[0]
