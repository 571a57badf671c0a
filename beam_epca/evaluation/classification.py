"""The E-PCA paper's experiment: fit each reduction on training rows, and classify test rows."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec

import numpy as np

from beam_epca.algorithms.column_statistics import select_columns
from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.local_executor import count_columns, fit_weighting
from beam_epca.data.arrays import Matrix, stack_rows
from beam_epca.data.blocks import RowBlock, Rows
from beam_epca.data.store import IN_MEMORY_STORE, ArrayStore
from beam_epca.errors import InputError, Setting
from beam_epca.evaluation.results import CLASSIFICATION_METRICS, Result
from beam_epca.evaluation.settings import EvaluateSettings
from beam_epca.evaluation.splits import LabeledRows
from beam_epca.evaluation.trials import Task, record_failure
from beam_epca.model import Model
from beam_epca.preprocessing.preprocessor import Preprocessor
from beam_epca.settings import FitSettings
from beam_epca.statistics.columns import ColumnStatistics

# The fraction of the input that is held out if there is no separate test set.
TEST_FRACTION = 1 / 5
# The size limit of the training sample, divided by that of the test sample.
TRAIN_TEST_RATIO = 4
# A test set is rejected if a larger fraction of its entries have ids that no training row has.
MAX_UNSEEN_FRACTION = 0.9


class ClassificationTask(Task):
    """The accuracy of two classifiers on labeled test rows. The baseline has no reduction.

    `split_summary` has these keys:

    - `rows`: the number of training and test rows, before sampling.
    - `rows_train`: the number of rows that each reduction is fitted on.
    - `rows_taught`: the size of the sample of those that the classifiers are trained on.
    - `rows_test`: the size of the sample that the classifiers are tested on.
    - `classes`: the labels of the training rows, sorted.

    Args:
        blocks: The labeled input.
        test_blocks: The labeled test set, or None to hold out `TEST_FRACTION` of `blocks`.
        settings: The settings of the classifiers.
        fit_settings: The baseline uses their `weighting` and `standardize`.
        seed: The seed of the split and of the samples.
        store: The store for the splits.

    Raises:
        InputError: If scikit-learn is not installed, labels are missing, there are too few rows,
            or the test set does not have the columns of the training rows.
    """

    name = "classification"
    ranking_metrics = CLASSIFICATION_METRICS

    def __init__(
        self,
        blocks: Sequence[RowBlock],
        test_blocks: Sequence[RowBlock] | None,
        settings: EvaluateSettings,
        fit_settings: FitSettings,
        seed: int,
        store: ArrayStore,
    ) -> None:
        if not find_spec("sklearn"):
            raise InputError(
                "evaluate needs scikit-learn for labeled rows, and it is not installed; "
                "run pip install scikit-learn"
            )
        train, test = _split_rows(blocks, test_blocks, seed, store)
        # The classifiers hold their rows in memory, and KNN compares every test and training row.
        self._train_sample = train.sample_rows(settings.max_rows, seed, store)
        self._test_sample = test.sample_rows(settings.max_rows // TRAIN_TEST_RATIO, seed, store)
        _check_sample_sizes(self._train_sample, self._test_sample)

        self._neighbor_count = settings.neighbours
        self._context = FitContext(fit_settings)
        statistics = count_columns(train.blocks, self._context)
        self._columns = select_columns(statistics, FitSettings(), IN_MEMORY_STORE)
        if test_blocks is not None:
            _check_test_columns(self._columns, self._test_sample.blocks)
        self.train_blocks = train.blocks
        self.split_summary = {
            "rows": train.row_count + test.row_count,
            "rows_train": train.row_count,
            "rows_test": self._test_sample.row_count,
            "rows_taught": self._train_sample.row_count,
            "classes": list(train.classes),
        }

    def run_baseline(self) -> Result:
        description = {"method": "none", "weighting": self._context.settings.weighting}
        return description | record_failure(self._evaluate_all_columns)

    def evaluate_model(self, model: Model) -> dict[str, float]:
        if model.method_settings.is_selection:
            return self._evaluate_columns(model.columns)
        return self._evaluate_classifiers(model.transform_rows)

    def _evaluate_all_columns(self) -> Result:
        columns = fit_weighting(self.train_blocks, self._columns, self._context)
        return {
            "columns": columns.selected_count,
            "k": columns.selected_count,
            "variance_share": 1.0,
            **self._evaluate_columns(columns),
        }

    def _evaluate_columns(self, columns: ColumnStatistics) -> dict[str, float]:
        """Return the accuracies on the selected `columns`, preprocessed but not projected."""
        preprocessor = Preprocessor(columns, self._context.settings.standardize)
        return self._evaluate_classifiers(preprocessor.transform_rows)

    def _evaluate_classifiers(self, transform: Callable[[Rows], Matrix]) -> dict[str, float]:
        # Importing scikit-learn takes a second, so invalid input is rejected before it.
        from beam_epca.evaluation.classifiers import compute_accuracies

        def compute_features(sample: LabeledRows) -> Matrix:
            return stack_rows([transform(block.load()) for block in sample.blocks])

        return compute_accuracies(
            compute_features(self._train_sample),
            self._train_sample.labels,
            compute_features(self._test_sample),
            self._test_sample.labels,
            self._neighbor_count,
        )


def _split_rows(
    blocks: Sequence[RowBlock], test_blocks: Sequence[RowBlock] | None, seed: int, store: ArrayStore
) -> tuple[LabeledRows, LabeledRows]:
    """Return the training rows and the test rows."""
    rows = LabeledRows.from_blocks(blocks)
    if test_blocks is not None:
        return rows, LabeledRows.from_blocks(test_blocks, rows.classes)
    is_test = rows.draw_stratified_mask(TEST_FRACTION, seed)
    return rows.select_rows(~is_test, store), rows.select_rows(is_test, store)


def _check_sample_sizes(train_sample: LabeledRows, test_sample: LabeledRows) -> None:
    class_count = len(np.unique(train_sample.class_indices))
    if class_count < 2 or not test_sample.row_count:
        raise InputError(
            "evaluate needs at least 2 classes in the training sample and 1 test row, and has "
            f"{class_count} and {test_sample.row_count:,}; provide more rows, or increase ",
            Setting("max_rows"),
        )


def _check_test_columns(train_columns: ColumnStatistics, test_blocks: list[RowBlock]) -> None:
    """Raise `InputError` if the test rows lack the training columns, which would count as zeros."""
    test_statistics = count_columns(test_blocks, FitContext()).to_arrays()
    test_names = test_statistics["names"].to_pylist()
    if test_blocks[0].schema.format == "table":
        missing_names = set(train_columns.selected_names.to_pylist()).difference(test_names)
        if missing_names:
            raise InputError(
                f"the test rows have no column {min(missing_names)!r}; they need every column of "
                "the training rows"
            )
        return
    train_names = set(train_columns.names.to_pylist())
    is_unseen = [name not in train_names for name in test_names]
    entry_counts = test_statistics["counts"]
    if entry_counts[is_unseen].sum() > MAX_UNSEEN_FRACTION * entry_counts.sum():
        raise InputError(
            f"more than {MAX_UNSEEN_FRACTION:.0%} of the ids in the test rows occur in no training "
            "row; check that ",
            Setting("test"),
            " is the right input, and has the same input schema",
        )
