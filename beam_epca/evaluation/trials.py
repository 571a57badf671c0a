"""Fitting each trial on a task's training rows, and choosing the best."""

import logging
import time
import tracemalloc
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar, TypeVar

from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.local_executor import fit_model
from beam_epca.data.blocks import RowBlock
from beam_epca.data.store import ArrayStore
from beam_epca.errors import ConvergenceError, InputError, Setting
from beam_epca.evaluation.results import RESULT_TYPES, Result
from beam_epca.evaluation.settings import Trial
from beam_epca.method_settings import MethodSettings, get_non_default_values
from beam_epca.model import Model
from beam_epca.settings import FitSettings

logger = logging.getLogger("beam_epca")

T = TypeVar("T")


class Task(ABC):
    """A split of the input, and the metrics by which models that are fitted on it are compared.

    Attributes:
        name: The `task` of the summary.
        ranking_metrics: The result key that determines the best trial, then those that break ties.
        train_blocks: The rows that each trial is fitted on.
        split_summary: The summary entries that describe the split.
    """

    name: ClassVar[str]
    ranking_metrics: ClassVar[tuple[str, ...]]
    train_blocks: Sequence[RowBlock]
    split_summary: dict[str, Any]

    @abstractmethod
    def run_baseline(self) -> Result:
        """Return the result that the trials are compared with."""

    @abstractmethod
    def evaluate_model(self, model: Model) -> dict[str, float]:
        """Return the metrics of `model` on the test data."""


def run_trials(task: Task, trials: Sequence[Trial], store: ArrayStore) -> dict[str, Any]:
    """Return the summary of `task`, with the results of its baseline and of `trials`."""

    # Two sweeps may contain the same settings, which are fitted once.
    @cache
    def run_fit(method: MethodSettings, settings: FitSettings) -> Result:
        context = FitContext(settings, method, store)
        return record_failure(lambda: _fit_and_evaluate(task, context))

    results = [task.run_baseline()]
    for trial in trials:
        keywords = [Setting(*item) for item in get_non_default_values(trial.settings).items()]
        logger.info("Evaluating %s", " ".join([trial.method.method, *map(str, keywords)]))
        results.append(_describe_trial(trial) | run_fit(trial.method, trial.settings))
    results = [dict.fromkeys(RESULT_TYPES) | result for result in results]
    best = _choose_best(trials, results, task.ranking_metrics)
    return {"task": task.name, **task.split_summary, "results": results, "best": best}


def record_failure(compute_result: Callable[[], Result]) -> Result:
    """Return `compute_result()`, or its expected error as a result, so that other trials run."""
    try:
        return compute_result()
    except (InputError, ConvergenceError) as error:
        return {"error": str(error)}


def measure_fit(fit: Callable[[], T]) -> tuple[T, Result]:
    """Return the output of `fit`, and its `seconds` and `peak_bytes`."""
    tracemalloc.start()
    try:
        start_time = time.perf_counter()
        output = fit()
        seconds = time.perf_counter() - start_time
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return output, {"seconds": seconds, "peak_bytes": peak_bytes}


def _describe_trial(trial: Trial) -> Result:
    result: Result = {
        "method": trial.method.method,
        "sweep": trial.sweep,
        "weighting": trial.settings.weighting,
    }
    if trial.sweep and trial.sweep != "weighting":
        result["value"] = getattr(trial.settings, trial.sweep)
    return result


def _fit_and_evaluate(task: Task, context: FitContext) -> Result:
    model, cost = measure_fit(lambda: fit_model(task.train_blocks, context))
    return {
        "columns": model.columns.selected_count,
        "k": model.dimensions,
        "variance_share": _compute_retained_variance(model),
        **cost,
        **task.evaluate_model(model),
    }


def _compute_retained_variance(model: Model) -> float | None:
    """Return the fraction of the total variance of all columns that `model` retains."""
    # The eigenvalues of LDA and of kernel PCA do not measure the variance of the columns.
    if model.method in ("lda", "kernel"):
        return None
    filtered_fraction = model.build_summary()["variance_filtered_share"]
    # Only the selected columns are weighted, so the others have no comparable variance.
    if model.settings.is_weighted and filtered_fraction > 0:
        return None
    return model.variance_share * (1 - filtered_fraction)


def _choose_best(
    trials: Sequence[Trial], results: Sequence[Result], metrics: Sequence[str]
) -> dict[str, Any] | None:
    """Return the `best` entry of the summary, or None if every trial failed.

    `results` starts with the baseline. Of trials with equal `metrics`, the smallest k is best.
    """

    def get_sort_key(index: int) -> list[float]:
        return [*(results[index][metric] for metric in metrics), -results[index]["k"]]

    successful_indices = [index for index in range(1, len(results)) if not results[index]["error"]]
    if not successful_indices:
        return None
    result_index = max(successful_indices, key=get_sort_key)
    trial = trials[result_index - 1]
    keywords = get_non_default_values(trial.method) | get_non_default_values(trial.settings)
    if trial.method.is_selection:
        # `select` has no eigensolver, and no flag for this setting.
        keywords.pop("max_restarts", None)
    return {
        "result_index": result_index,
        "metric": metrics[0],
        "command": "select" if trial.method.is_selection else "fit",
        "settings": keywords,
    }
