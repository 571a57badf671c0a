"""Detecting whether sampled text is JSON Lines, an access log or MatrixMarket."""

import re

import pyarrow as pa

from beam_epca.data.schema import CONTAINER_DESCRIPTIONS
from beam_epca.errors import InputError, Setting
from beam_epca.formats import CONTAINER_NAMES
from beam_epca.io.parsers.access_logs import extract_log_fields
from beam_epca.io.parsers.matrix_market import has_banner
from beam_epca.io.schema_inference.context import InferenceContext
from beam_epca.io.schema_inference.json_input import infer_json_schema
from beam_epca.io.schema_inference.line_fields import MAX_INSPECTED_LINES, compute_true_fraction
from beam_epca.io.schema_inference.log_input import infer_log_schema
from beam_epca.io.schema_inference.matrix_input import infer_matrix_schema
from beam_epca.io.schema_inference.sampling import FileSample
from beam_epca.io.schema_inference.unsupported_syntax import check_no_json_document

CONTAINER_INFERRERS = {
    "jsonl": infer_json_schema,
    "log": infer_log_schema,
    "mtx": infer_matrix_schema,
}
JSON_OBJECT_LINE = re.compile(r'\s*\{\s*(".*)?\}\s*', re.DOTALL)


def detect_container(context: InferenceContext) -> str:
    """Return "text", or a key of `CONTAINER_INFERRERS`.

    Raises:
        InputError: If the files differ, contradict the setting `format`, or are other JSON.
    """
    stated_name = context.settings.format
    path_by_container: dict[str, str] = {}
    for sample in context.samples:
        container = _detect_file_container(sample, context.settings.skip_lines or 0, stated_name)
        if container:
            path_by_container.setdefault(container, sample.path)
    descriptions = [
        f"{path} ({CONTAINER_DESCRIPTIONS.get(container, 'plain text')})"
        for container, path in path_by_container.items()
    ]
    if len(descriptions) > 1:
        raise InputError(
            f"{descriptions[0]} and {descriptions[1]} have different formats; pass only files of "
            "one format, or a glob that matches them"
        )
    (container,) = path_by_container
    if stated_name in CONTAINER_NAMES and stated_name != container:
        raise InputError(
            f"{descriptions[0]} does not have the ", Setting("format", stated_name), "; remove it"
        )
    return container


def _detect_file_container(
    sample: FileSample, skip_lines: int, stated_name: str | None
) -> str | None:
    """Return the container of one file, or None if it is blank."""
    if has_banner(next(filter(str.strip, sample.lines), "")):
        return "mtx"
    lines = list(filter(str.strip, sample.lines[skip_lines:]))[:MAX_INSPECTED_LINES]
    if not lines:
        return None
    # With the setting, a few objects suffice, and the other lines are rejected.
    min_object_fraction = 0 if stated_name == "jsonl" else 0.5
    is_object = (bool(JSON_OBJECT_LINE.fullmatch(line)) for line in lines)
    if compute_true_fraction(is_object) > min_object_fraction:
        return "jsonl"
    check_no_json_document(sample.path, lines)
    _, is_request = extract_log_fields(pa.array(lines, pa.string()), ["client"])
    return "log" if is_request.mean() > 0.5 else "text"
