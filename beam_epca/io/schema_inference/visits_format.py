"""Detection and schema inference for visit lines: one list of ids per line, such as "a b c"."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from beam_epca.data.arrays import count_per_row
from beam_epca.data.blocks import Rows
from beam_epca.data.schema import InputSchema
from beam_epca.data.strings import match_regex
from beam_epca.errors import InputError, Setting
from beam_epca.io.parsers.visits import SPMF_COMMENT_PATTERN, SPMF_MARKERS
from beam_epca.io.schema_inference.context import InferenceContext
from beam_epca.io.schema_inference.format_detection import get_implied_format
from beam_epca.io.schema_inference.line_fields import (
    compute_true_fraction,
    drop_blank_lines,
    quote_excerpt,
)
from beam_epca.io.schema_inference.model_schema import inherit_line_schema
from beam_epca.io.schema_inference.sampling import FileSample
from beam_epca.io.schema_inference.unsupported_syntax import check_id_syntax, check_no_list_syntax
from beam_epca.io.schema_inference.visit_schema import infer_line_schema
from beam_epca.settings import ReadSettings

# More than this fraction of the data lines must end in the SPMF markers.
MIN_SPMF_LINE_FRACTION = 0.9
# Fewer sampled lines may each have a single id by chance.
MIN_EVIDENCE_LINES = 10
# Excel's delimiter declaration is the only preamble line that cannot be a row.
EXCEL_DELIMITER_LINE = re.compile("sep=.")


def is_spmf(context: InferenceContext) -> bool:
    """Return whether the settings or the lines indicate SPMF, as in "3 -1 8 -1 -2".

    Other visit lines have no distinctive syntax, so they are the default format.
    """
    return bool(context.settings.spmf) or _has_spmf_markers(context.lines)


def infer_visits_schema(context: InferenceContext) -> InputSchema:
    """Return the input schema of visit lines, based on the model's if it was fitted on such."""
    if context.has_quoted_line_breaks and context.settings.multiline is None:
        raise InputError(
            "a quote opens in one line and closes in a later one. Pass ",
            Setting("multiline", False),
            " if each line is a row, or ",
            Setting("multiline", True),
            " if an id contains a line break",
        )
    model_schema = context.model_text_schema
    is_model_spmf = bool(model_schema and model_schema.spmf)
    settings = context.resolve_settings(is_spmf=is_model_spmf or _has_spmf_markers(context.lines))
    preamble_lines = _find_excel_delimiter_lines(context.samples)
    samples = [_clear_metadata(sample, preamble_lines, settings) for sample in context.samples]
    try:
        if context.model_spec and model_schema and model_schema.format == "visits":
            schema = inherit_line_schema(samples, settings, context.model_spec)
        else:
            schema = infer_line_schema(samples, settings)
    except InputError:
        # Brackets make the first field resemble a header or a row id, so report them first.
        for sample in context.samples:
            check_no_list_syntax(sample.path, drop_blank_lines(sample.lines))
        raise
    return replace(schema, preamble_lines=tuple(line.strip() for line in preamble_lines))


def check_visits_sample(
    rows_by_path: dict[str, Rows], schema: InputSchema, context: InferenceContext
) -> None:
    """Raise `InputError` unless the parsed sample consists of lists of plain ids."""
    settings = context.settings
    for path, rows in rows_by_path.items():
        check_id_syntax(path, rows, schema, settings, context.model_spec)
    if context.model_spec:
        return
    lines = drop_blank_lines(context.lines)
    if len(lines) == 1 and not get_implied_format(settings):
        raise InputError(
            f"the input is a single line ({quote_excerpt(lines[0])}), such as a header with no "
            "rows; a fit needs at least two rows"
        )
    if _has_unsplit_lines(list(rows_by_path.values()), settings):
        raise InputError(
            f"no sampled line has more than one id, as in {quote_excerpt(lines[-1])}, so the "
            "separator was not recognized. Set ",
            Setting("delimiter"),
            " to the character between the ids, and remove any quotes around an entire list",
        )


def _has_spmf_markers(lines: list[str]) -> bool:
    """Return whether nearly all lines that are not SPMF comments end in "-1 -2"."""
    data_lines = drop_blank_lines([line for line in lines if not _is_spmf_comment(line)])
    has_markers = (line.split()[-len(SPMF_MARKERS) :] == list(SPMF_MARKERS) for line in data_lines)
    return compute_true_fraction(has_markers) > MIN_SPMF_LINE_FRACTION


def _is_spmf_comment(line: str) -> bool:
    return bool(re.match(SPMF_COMMENT_PATTERN, line))


def _find_excel_delimiter_lines(samples: list[FileSample]) -> set[str]:
    first_lines = (sample.lines[0] for sample in samples if sample.lines)
    return set(filter(EXCEL_DELIMITER_LINE.fullmatch, first_lines))


def _clear_metadata(
    sample: FileSample, preamble_lines: set[str], settings: ReadSettings
) -> FileSample:
    """Return `sample` with its preamble and SPMF comments emptied, which keeps the line numbers."""

    def is_metadata(line: str) -> bool:
        return line in preamble_lines or (bool(settings.spmf) and _is_spmf_comment(line))

    return replace(sample, lines=["" if is_metadata(line) else line for line in sample.lines])


def _has_unsplit_lines(file_rows: list[Rows], settings: ReadSettings) -> bool:
    """Return whether each line was parsed as a single id, as "a^b^c" is.

    With an explicit delimiter, single ids are valid unless most contain another delimiter.
    """
    id_counts = np.concatenate([count_per_row(rows.get_nonzero_mask()) for rows in file_rows])
    if len(id_counts) < MIN_EVIDENCE_LINES or id_counts.max() != 1:
        return False
    if not settings.delimiter:
        return True
    ids = pa.concat_arrays([rows.names for rows in file_rows])
    return bool(match_regex(ids, "[ ,;|]").mean() > 0.5)
