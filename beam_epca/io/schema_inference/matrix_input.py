"""The input schema of MatrixMarket files, whose columns are identified by position."""

from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError, Setting
from beam_epca.io.parsers.matrix_market import read_header
from beam_epca.io.schema_inference.applicability import check_settings_apply
from beam_epca.io.schema_inference.context import InferenceContext
from beam_epca.io.schema_inference.model_columns import UNNAMED_VALUES, resolve_index_base
from beam_epca.io.text_files import TextChunk


def infer_matrix_schema(context: InferenceContext) -> InputSchema:
    """Return the schema from the first header. `transpose` defaults to the model's value."""
    settings = context.settings
    if settings.format not in (None, "mtx"):
        raise InputError(
            Setting("format", settings.format), " does not apply to a MatrixMarket file; remove it"
        )
    check_settings_apply(settings, "sparse", "mtx")
    model_schema = context.model_spec.schema if context.model_spec else None
    transpose = settings.transpose
    if transpose is None:
        transpose = bool(model_schema and model_schema.transpose)

    sample = next(sample for sample in context.samples if any(map(str.strip, sample.lines)))
    text = "".join(f"{line}\n" for line in sample.lines)
    header, _, _ = read_header(sample.path, iter([TextChunk(sample.path, 0, text.encode())]))
    _, column_count = header.get_shape(transpose)
    if model_schema and not model_schema.vector_length:
        raise InputError(UNNAMED_VALUES)
    schema = InputSchema(
        "sparse",
        "mtx",
        encoding=settings.encoding or InputSchema.encoding,
        vector_length=model_schema.vector_length if model_schema else column_count,
        transpose=transpose,
    )
    return resolve_index_base(schema, settings, context.model_spec)
