"""The entry point of an evaluation, which chooses the task by whether the rows have labels."""

from collections.abc import Sequence
from typing import Any

from beam_epca.algorithms.context import FitContext
from beam_epca.data.blocks import RowBlock
from beam_epca.data.store import ArrayStore
from beam_epca.errors import InputError, Setting
from beam_epca.evaluation.classification import ClassificationTask
from beam_epca.evaluation.holdout import check_has_id_columns, hold_out_ids
from beam_epca.evaluation.matching import match_test_rows
from beam_epca.evaluation.recommendation import RecommendationTask
from beam_epca.evaluation.settings import EvaluateSettings
from beam_epca.evaluation.trials import run_trials
from beam_epca.method_settings import MethodSettings
from beam_epca.settings import FitSettings


def run_experiment(
    blocks: Sequence[RowBlock],
    test_blocks: Sequence[RowBlock] | None,
    settings: EvaluateSettings,
    parameters: MethodSettings,
    fit_settings: FitSettings,
    store: ArrayStore,
) -> dict[str, Any]:
    """Compare reductions by classifier accuracy or, if no row has a label, by recommendations.

    Args:
        blocks: The input.
        test_blocks: The test set, or None to hold out a part of `blocks`.
        settings: The methods and sweeps to compare, and the size of the samples.
        parameters: The parameters of all methods. Its `seed` also determines the split.
        fit_settings: The settings of all fits.
        store: The store for the splits and for the fits' large arrays.

    Returns:
        A dict with the `split_summary` of the task and these keys, which summary.json also stores:

        - `task`: "classification" or "recommendation".
        - `results`: dicts with the keys of `RESULT_TYPES`, for the baseline and then each trial.
        - `best`: None if every trial failed. Otherwise the `result_index` of the best trial, the
          `metric` that chose it, and the `command` and non-default `settings` that repeat it.

    Raises:
        InputError: If a setting does not apply to the task, or the rows cannot be split.
    """
    seed = parameters.seed
    if not any(block.row_count for block in blocks):
        raise InputError("evaluate needs rows, and the input has none")
    if _has_labels(blocks):
        trials = settings.list_trials(parameters, fit_settings, has_labels=True)
        task = ClassificationTask(blocks, test_blocks, settings, fit_settings, seed, store)
        return run_trials(task, trials, store)

    check_has_id_columns([*blocks, *(test_blocks or ())])
    trials = settings.list_trials(parameters, fit_settings, has_labels=False)
    context = FitContext(FitSettings(memory=fit_settings.memory), store=store)
    if test_blocks is None:
        holdout = hold_out_ids(blocks, settings.max_rows, seed, context)
    elif _has_labels(test_blocks):
        raise InputError(
            "the rows of ",
            Setting("test"),
            " have labels, and the training rows have none; provide labels for both or for neither",
        )
    else:
        holdout = match_test_rows(blocks, test_blocks, settings.max_rows, seed)
    return run_trials(RecommendationTask(holdout, context), trials, store)


def _has_labels(blocks: Sequence[RowBlock]) -> bool:
    """Return whether any row has a label."""
    return any(block.load().labels.null_count < block.row_count for block in blocks)
