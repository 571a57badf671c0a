"""The registry of input formats.

An entry names its functions as "module:function" strings, which are imported on first use. The
settings and `--help` can therefore list the formats without importing NumPy or Arrow.

To add a text format, write its functions in one module and add an entry to `INPUT_FORMATS`.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

EVENT_SETTINGS = ("user_column", "item_column", "weight_column")
# The read settings that describe named or numbered fields.
FIELD_SETTINGS = (
    "columns",
    "header",
    "decimal",
    "time_column",
    "vector_column",
    "id_column",
    "label_column",
    *EVENT_SETTINGS,
    "item_pattern",
    "list_column",
    "values_column",
    "passthrough",
)
DEFAULT_FORMAT = "visits"
# These values of the setting `format` name a container, whose content determines the format.
CONTAINER_NAMES = ("parquet", "jsonl", "mtx")


@dataclass(frozen=True)
class InputFormat:
    """The functions and the properties of one input format.

    In the signatures, `context` is a `schema_inference.context.InferenceContext`.

    Attributes:
        parser: `(records, schema, validator) -> (Rows, RejectedRecords)`. Parses text records.
            Empty, like `schema_inferrer`, for a format that only other containers have.
        schema_inferrer: `(context) -> InputSchema`. Infers the input schema of sampled text.
        detector: `(context) -> bool`. Tests whether sampled text has this format. Without one, the
            settings must name the format. Text that no detector accepts is `DEFAULT_FORMAT`.
        detection_order: Detectors are called in ascending order, and then in registry order.
        sample_checker: `(rows_by_path, schema, context) -> None`. Raises `InputError` if the parsed
            sample contradicts the schema. Without one, the sample is not parsed.
        unused_settings: The read settings that the format cannot use in any container.
        unused_text_settings: Further read settings that it cannot use in text files.
        delimiters: The valid values of the setting `delimiter`, or None if any is valid.
        has_values: Whether rows carry numeric values, instead of only listing ids.
        is_text_only: False if Parquet, JSON Lines and Python objects can also have this format.
    """

    parser: str = ""
    schema_inferrer: str = ""
    detector: str | None = None
    detection_order: int = 0
    sample_checker: str | None = None
    unused_settings: tuple[str, ...] = ()
    unused_text_settings: tuple[str, ...] = ()
    delimiters: tuple[str, ...] | None = None
    has_values: bool = False
    is_text_only: bool = True

    def load_parser(self) -> Callable[..., Any]:
        """Import and return the function that `parser` names."""
        return pkgutil.resolve_name(self.parser)

    def load_schema_inferrer(self) -> Callable[..., Any]:
        """Import and return the function that `schema_inferrer` names."""
        return pkgutil.resolve_name(self.schema_inferrer)

    def load_detector(self) -> Callable[..., bool] | None:
        """Import and return the function that `detector` names, if any."""
        return pkgutil.resolve_name(self.detector) if self.detector else None

    def load_sample_checker(self) -> Callable[..., None] | None:
        """Import and return the function that `sample_checker` names, if any."""
        return pkgutil.resolve_name(self.sample_checker) if self.sample_checker else None


INPUT_FORMATS = {
    "visits": InputFormat(
        parser="beam_epca.io.parsers.visits:parse_visits",
        schema_inferrer="beam_epca.io.schema_inference.visits_format:infer_visits_schema",
        detector="beam_epca.io.schema_inference.visits_format:is_spmf",
        sample_checker="beam_epca.io.schema_inference.visits_format:check_visits_sample",
        unused_settings=("vector_column", "values_column", *EVENT_SETTINGS, "item_pattern"),
        unused_text_settings=FIELD_SETTINGS,
        is_text_only=False,
    ),
    "svmlight": InputFormat(
        parser="beam_epca.io.parsers.svmlight:parse_svmlight",
        schema_inferrer="beam_epca.io.schema_inference.svmlight_format:infer_svmlight_schema",
        detector="beam_epca.io.schema_inference.svmlight_format:is_svmlight",
        sample_checker="beam_epca.io.schema_inference.svmlight_format:check_svmlight_sample",
        unused_settings=(
            *FIELD_SETTINGS,
            "counts",
            "spmf",
            "skip_fields",
            "lead_delimiter",
            "multiline",
        ),
        delimiters=(" ", "\t"),
        has_values=True,
    ),
    "table": InputFormat(
        parser="beam_epca.io.parsers.delimited:parse_delimited",
        schema_inferrer="beam_epca.io.schema_inference.delimited_format:infer_delimited_schema",
        detector="beam_epca.io.schema_inference.delimited_format:is_delimited_table",
        # Any text with a fixed field count passes as a table, so specific formats come first.
        detection_order=1,
        unused_settings=(
            "counts",
            "spmf",
            "lead_delimiter",
            "list_column",
            "values_column",
            "user_column",
            "item_column",
            "item_pattern",
        ),
        has_values=True,
        is_text_only=False,
    ),
    "events": InputFormat(
        parser="beam_epca.io.parsers.delimited:parse_delimited",
        schema_inferrer="beam_epca.io.schema_inference.delimited_format:infer_delimited_schema",
        sample_checker="beam_epca.io.schema_inference.delimited_format:check_events_sample",
        unused_settings=(
            "spmf",
            "lead_delimiter",
            "columns",
            "has_id",
            "has_label",
            "skip_fields",
            "list_column",
            "values_column",
            "vector_column",
        ),
        is_text_only=False,
    ),
    # Ids with values: maps, parallel lists, sparse vectors and MatrixMarket.
    "sparse": InputFormat(unused_settings=("counts",), has_values=True, is_text_only=False),
}


def get_format_names() -> tuple[str, ...]:
    """Return the valid values of the setting `format`: the text formats, and the containers."""
    text_formats = [name for name, entry in INPUT_FORMATS.items() if entry.parser]
    return (*text_formats, *CONTAINER_NAMES)
