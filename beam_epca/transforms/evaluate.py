"""`Evaluate`, which compares reductions by classification or by recommendation."""

from dataclasses import dataclass

import apache_beam as beam

from beam_epca.beam_compat import lightweight
from beam_epca.beam_io.temp_storage import FileArrayStore
from beam_epca.errors import InputError, Setting
from beam_epca.evaluation.experiment import run_experiment
from beam_epca.evaluation.settings import EvaluateSettings
from beam_epca.field_groups import (
    EvaluationFields,
    FitFields,
    MethodFields,
    RowFields,
    extract_settings,
)
from beam_epca.keywords import check_constructor_keywords
from beam_epca.method_settings import MethodSettings
from beam_epca.settings import FitSettings, ReadSettings
from beam_epca.transforms.display_data import build_display_data
from beam_epca.transforms.parse import ensure_row_blocks
from beam_epca.transforms.pcollections import is_batch


@dataclass(frozen=True, eq=False, repr=False)
class _EvaluateArguments(RowFields, MethodFields, FitFields, EvaluationFields):
    test: beam.PCollection | None = None


@check_constructor_keywords
class Evaluate(_EvaluateArguments, beam.PTransform):
    """Compare reductions by classifier accuracy or, if the rows have no labels, by recall@20.

    The input is a batch of rows, in any form that `FitEPCA` accepts. The output is one dict, whose
    `results` has an entry for the baseline and for each reduction, and whose `best` has the
    `settings` of the best reduction, as keywords. One worker fits the reductions in sequence, so
    that their run times and memory use are comparable.

    `beam_epca.field_groups` documents all keywords, in `EvaluationFields`, `FitFields`,
    `MethodFields` and `RowFields`. Each method uses those that apply to it.

    Args:
        test: The test rows. Without labels, each has the held-out ids of the input row with the
            same row id. By default, a seeded fifth of the labeled rows is held out, or a fifth of
            the ids of a sample of the unlabeled rows.
        methods: Methods to compare in addition to "pca" and, with labels, "block".
        sweep_entropy: Values of `min_entropy`, each of which adds a PCA fit.
        sweep_variance: Values of `variance`, each of which adds a PCA fit.
        sweep_weighting: Values of `weighting`, each of which adds a PCA fit.
        sweep_components: Values of `components`, each of which adds a PCA fit for each weighting.
        neighbours: The number of neighbors of the KNN classifier.
        max_rows: The maximum number of rows that the classifiers are trained on or, without
            labels, that recommendations are evaluated on.
        seed: The seed of the split, and of the landmarks of kernel PCA.

    Raises:
        InputError: If a keyword is unknown or applies to none of the methods, a value is invalid,
            or the input is unbounded or windowed.
    """

    def __post_init__(self) -> None:
        beam.PTransform.__init__(self)
        self.read_settings = extract_settings(self, ReadSettings)
        check_no_passthrough(self.read_settings)
        self.settings = extract_settings(self, EvaluateSettings)
        self.method_settings = extract_settings(self, MethodSettings)
        self.fit_settings = extract_settings(self, FitSettings)
        self.fit_settings.check_single_worker("evaluate")
        # The rows determine the task. Settings that are invalid with labels are invalid for both.
        self.settings.list_trials(self.method_settings, self.fit_settings, has_labels=True)

    def display_data(self) -> dict[str, str]:
        return build_display_data(self.settings, self.fit_settings, self.read_settings)

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        if not is_batch(rows):
            raise InputError("Evaluate needs a bounded PCollection without windows")
        store = FileArrayStore.for_pipeline(rows.pipeline)
        test_blocks = None
        if self.test is not None:
            test_blocks = beam.pvalue.AsList(
                ensure_row_blocks(self.test, self.read_settings, label="ParseTestRows")
            )
        blocks = ensure_row_blocks(rows, self.read_settings) | beam.combiners.ToList()
        return blocks | "Experiment" >> lightweight.Map(
            run_experiment,
            test_blocks,
            self.settings,
            self.method_settings,
            self.fit_settings,
            store,
        )


def check_no_passthrough(read_settings: ReadSettings) -> None:
    """Raise `InputError` if `passthrough` is set, since an evaluation writes no scores."""
    if read_settings.passthrough:
        raise InputError(
            Setting("passthrough"), " does not apply to evaluate, which writes no scores; remove it"
        )
