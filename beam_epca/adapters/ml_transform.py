"""E-PCA as a step of Beam's `MLTransform`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, NoReturn

import apache_beam as beam
from apache_beam.ml.transforms.base import ArtifactMode, MLTransformProvider

from beam_epca.beam_compat.ml_transform import get_artifact_location
from beam_epca.errors import InputError, InvalidRowError, Setting
from beam_epca.field_groups import (
    BlockFields,
    FitFields,
    KernelFields,
    LDAFields,
    RowFields,
    get_field_values,
)
from beam_epca.io.filesystem import join_path
from beam_epca.io.parsers.objects import to_record
from beam_epca.keywords import check_constructor_keywords
from beam_epca.method_settings import SELECT_METHODS, MethodSettings
from beam_epca.model import Model
from beam_epca.transforms.methods import fit_transform_for
from beam_epca.transforms.model_io import LoadModel, SaveModel, read_model_metadata
from beam_epca.transforms.parse import batch_records

Record = Mapping[str, Any]

# How much of a record an error message shows.
MAX_SHOWN_FIELDS = 20
MAX_SHOWN_CHARACTERS = 200


@dataclass(frozen=True, eq=False, repr=False)
class _EPCAScoresArguments(RowFields, KernelFields, LDAFields, BlockFields, FitFields):
    # `field()` removes the inherited default.
    columns: str | Sequence[str] = field()
    output_column: str = "scores"
    _: KW_ONLY
    method: str = MethodSettings.method
    align_to: str | os.PathLike[str] | None = None


@check_constructor_keywords
class EPCAScores(_EPCAScoresArguments, MLTransformProvider):
    """A step of `MLTransform` that outputs each row as a dict, with its scores added as a list.

    The model is saved in, or loaded from, the directory `<output_column>_model` in the artifact
    location. The other keywords are those of `FitEPCA`, and the parameters of `method`.

    Args:
        columns: The numeric fields to use, or the one field with a list of ids or a vector.
        output_column: The field for the scores: a new one, or one of `columns` to replace.
        method: "pca", "block", "lda" or "kernel".
        components: The number of components.
        variance: Instead of `components`, the fraction of the variance to explain.

    Raises:
        InputError: If a keyword is unknown or does not apply to `method`, or a value is invalid.
            While the pipeline runs: a row cannot be scored, or already has `output_column`.
    """

    def __post_init__(self) -> None:
        self.column_names = [self.columns] if isinstance(self.columns, str) else list(self.columns)
        if not self.column_names:
            raise InputError(
                Setting("columns"), " is empty; name the fields that hold the numbers or the ids"
            )
        if self.passthrough:
            raise InputError(
                Setting("passthrough"), " does not apply to EPCAScores, which keeps every field"
            )
        keywords = get_field_values(self, fit_transform_for)
        has_list_field = self.list_column or self.vector_column
        keywords["columns"] = None if has_list_field else self.column_names
        # Invalid settings must fail before MLTransform writes its artifacts, which it does once.
        fit_transform_for(**keywords)
        if self.method in SELECT_METHODS:
            raise InputError(
                "EPCAScores adds scores, which ",
                Setting("method", self.method),
                " does not produce; use SelectColumns",
            )
        defaults = {argument.name: argument.default for argument in fields(fit_transform_for)}
        self.settings = {name: value for name, value in keywords.items() if value != defaults[name]}

    def get_ptransform_for_processing(self, **_: Any) -> beam.PTransform:
        return AddScores(self.column_names, self.output_column, self.settings)


class AddScores(beam.PTransform):
    """The transform of `EPCAScores`.

    `MLTransform` stores this class's path and attributes in its artifacts, so they must not change.

    Attributes:
        columns: The fields that the model reads.
        output_column: The field for the scores.
        settings: The non-default keywords of `fit_transform_for`.
        artifact_mode: Whether to fit or to load the model. `MLTransform` sets it when it reads.
    """

    def __init__(self, columns: list[str], output_column: str, settings: dict[str, Any]) -> None:
        super().__init__(f"EPCAScores({output_column})")
        self.columns = columns
        self.output_column = output_column
        self.settings = settings
        self.artifact_mode = ArtifactMode.PRODUCE

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        model_path = join_path(get_artifact_location(rows.pipeline), f"{self.output_column}_model")
        records = rows | beam.Map(to_record)
        if self.artifact_mode == ArtifactMode.PRODUCE:
            models = self._fit_model(records) | SaveModel(model_path)
        else:
            # A missing model fails during pipeline construction instead of in the job.
            read_model_metadata(model_path)
            models = rows.pipeline | LoadModel(model_path)
        model = beam.pvalue.AsSingleton(models)
        return (
            records
            | batch_records(rows.pipeline)
            | "Score" >> beam.FlatMap(_add_scores, model, self.columns, self.output_column)
        )

    def with_exception_handling(self, **_: Any) -> NoReturn:
        # MLTransform would silently skip a step that lacks this method.
        raise InputError(
            "EPCAScores has no output for invalid rows; remove with_exception_handling"
        )

    def _fit_model(self, records: beam.PCollection) -> beam.PCollection:
        role_fields = [
            value for name, value in self.settings.items() if name.endswith("_column") and value
        ]
        return (
            records
            | "SelectFields" >> beam.Map(_select_fields, [*self.columns, *role_fields])
            | fit_transform_for(**self.settings)
            | "CheckFields" >> beam.Map(_check_all_fields_used)
        )


def _select_fields(record: Record, names: list[str]) -> Record:
    try:
        return {name: record[name] for name in names}
    except KeyError as error:
        actual_names = list(record)[:MAX_SHOWN_FIELDS]
        raise InputError(f"a row has no field {error}; it has {actual_names}") from None


def _check_all_fields_used(model: Model) -> Model:
    ignored_fields = model.schema.ignored_fields
    if ignored_fields:
        raise InputError(
            f"column {ignored_fields[0]} cannot be used: ",
            Setting("columns"),
            " must be numeric fields, or one field that holds a list",
        )
    return model


def _add_scores(
    records: list[Record], model: Model, columns: list[str], output_column: str
) -> Iterator[dict[str, Any]]:
    retained_names: set[str] = set().union(*records)
    if output_column in columns:
        retained_names.discard(output_column)
    for name in retained_names:
        if str(name).casefold() == output_column.casefold():
            raise InputError(
                f"the rows have a field {name} already; choose another ", Setting("output_column")
            )
    scores = _score_records([_select_fields(record, columns) for record in records], model)
    for record, row_scores in zip(records, scores, strict=True):
        yield {**record, output_column: row_scores}


def _score_records(records: list[Record], model: Model) -> list[list[float]]:
    try:
        return model.transform(records).tolist()
    except InputError as error:
        if len(records) == 1:
            reason = error.reason if isinstance(error, InvalidRowError) else error.message
            record_text = repr(records[0])[:MAX_SHOWN_CHARACTERS]
            raise InputError(f"{record_text} cannot be scored: ", reason) from None
    # An index in a batch means nothing to the user, so bisect until the record can be shown.
    middle = len(records) // 2
    return _score_records(records[:middle], model) + _score_records(records[middle:], model)
