"""`Project` for Beam YAML, which takes a model as a named input and can output Beam rows."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import apache_beam as beam
from apache_beam.typehints import Optional
from apache_beam.typehints.row_type import RowTypeConstraint

from beam_epca.errors import InputError, Setting
from beam_epca.field_groups import RowFields, ScoreFields, extract_settings, get_field_values
from beam_epca.io.score_files import ScoreBlock, rename_passthrough_columns
from beam_epca.keywords import check_constructor_keywords
from beam_epca.settings import MAX_UNKNOWN, ReadSettings
from beam_epca.transforms.project import Project

# Rows are converted in batches, since scores take eight times the memory as Python objects.
CONVERSION_BATCH_ROWS = 1_000
# Beam needs the schema before any table exists, and treats `str | None` as an opaque type.
FIELD_TYPES = {
    "scores": Sequence[float],
    "row_id": Optional[str],
    "label": Optional[str],
    "source": Optional[str],
    "line": Optional[int],
    "known": int,
    "unknown": int,
    "model_id": str,
}


@dataclass(frozen=True, eq=False, repr=False)
class _YamlProjectArguments(RowFields):
    model: str | None = None
    as_rows: bool = False
    _: KW_ONLY
    max_unknown: float = MAX_UNKNOWN
    reconstruction_error: bool = ScoreFields.reconstruction_error
    top_n: int | None = ScoreFields.top_n


@check_constructor_keywords
class YamlProject(_YamlProjectArguments, beam.PTransform):
    """Apply `Project` to one input with a saved model, or to the inputs `rows` and `model`.

    The output is `ScoreBlock`s for `WriteScores`, or Beam rows. The other keywords, such as
    `id_column`, are those of `Project`.

    Args:
        model: The path of a saved model, if there is no input `model`.
        as_rows: Output Beam rows with a schema, for other YAML transforms.
        max_unknown: A batch fails if more than this fraction of its nonzero entries is in columns
            that the model has not seen.
        reconstruction_error: Add a column with each row's squared distance from its projection.
        top_n: Add the column `recommendations`, as from `Model.recommend`.

    Raises:
        InputError: If a keyword is unknown, a value is invalid, or there is not exactly one model.
    """

    def __post_init__(self) -> None:
        beam.PTransform.__init__(self, "Project")
        # Validates the keywords, since the model may not be available until `expand`.
        self._create_project("")

    def expand(self, inputs: Any) -> beam.PCollection:
        named_inputs = inputs if isinstance(inputs, dict) else {"rows": inputs}
        expected_names = {"rows"} if self.model else {"rows", "model"}
        if set(named_inputs) != expected_names:
            raise InputError(
                "Project takes one model: either `input: {rows: NAME, model: NAME}`, or one input "
                "and a saved model's path as `model` in its config"
            )
        scores = named_inputs["rows"] | self._create_project(self.model or named_inputs["model"])
        if not self.as_rows:
            return scores
        field_types = dict(FIELD_TYPES)
        if self.reconstruction_error:
            field_types["reconstruction_error"] = float
        if self.top_n:
            field_types["recommendations"] = Sequence[str]
        # The types of these fields are unknown until the rows are parsed.
        passthrough_names = list(extract_settings(self, ReadSettings).passthrough or ())
        field_types |= dict.fromkeys(rename_passthrough_columns(passthrough_names), Any)
        row_type = RowTypeConstraint.from_fields(list(field_types.items()))
        to_rows = beam.FlatMap(_to_beam_rows, list(field_types)).with_output_types(row_type)
        return scores | "ToRows" >> to_rows

    def _create_project(self, model: beam.PCollection | str) -> Project:
        row_keywords = get_field_values(self, RowFields)
        return Project(
            model, self.max_unknown, self.reconstruction_error, self.top_n, **row_keywords
        )


def _to_beam_rows(block: ScoreBlock, field_names: list[str]) -> Iterator[beam.Row]:
    if block.is_selection:
        raise InputError(
            Setting("as_rows"),
            " outputs scores, which a selection model does not produce; use WriteScores",
        )
    for batch in block.table.select(field_names).to_batches(CONVERSION_BATCH_ROWS):
        for record in batch.to_pylist():
            yield beam.Row(**record)
