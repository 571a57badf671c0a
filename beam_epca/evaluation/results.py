"""The result of a trial, the choice of the best one, and their names in the summary and report."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from beam_epca.errors import Setting, SettingStyle
from beam_epca.settings import DELIMITERS

Result: TypeAlias = dict[str, Any]

# The length of the recommendation list that recall and NDCG are computed on.
TOP_N = 20
# The Arrow type of each key of a result, in stored order. A key that does not apply is None.
RESULT_TYPES = {
    "method": "string",  # The baselines are "none" (no reduction) and "popular".
    "sweep": "string",  # The setting that a sweep varies.
    "value": "float64",  # The value of that setting, unless it is `weighting`.
    "columns": "int64",  # The number of selected columns.
    "k": "int64",  # The number of features per row.
    "variance_share": "float64",  # The retained fraction of the total variance of all columns.
    "seconds": "float64",  # The duration of the fit.
    "peak_bytes": "int64",  # The peak allocation of the fit, according to tracemalloc.
    "knn": "float64",
    "knn_balanced": "float64",
    "svm": "float64",
    "svm_balanced": "float64",
    "error": "string",  # The reason why the trial failed.
    "weighting": "string",  # Absent from the output of release 0.2.1, like the keys below.
    "recall_at_20": "float64",
    "ndcg_at_20": "float64",
}
METRIC_NAMES = {
    "knn": "KNN accuracy",
    "knn_balanced": "KNN balanced accuracy",
    "svm": "SVM accuracy",
    "svm_balanced": "SVM balanced accuracy",
    "recall_at_20": f"recall@{TOP_N}",
    "ndcg_at_20": f"NDCG@{TOP_N}",
}
# The metric that determines the best trial of each task, and the one that breaks ties.
CLASSIFICATION_METRICS = ("knn_balanced", "svm_balanced")
RECOMMENDATION_METRICS = ("recall_at_20", "ndcg_at_20")
# The label and the description of each summary count that qualifies recall and NDCG.
HOLDOUT_NOTES = {
    "ids_unknown": ("Unknown ids", "held-out ids are in no training row, and count as misses"),
    "ids_repeated": ("Repeated", "test ids are in their own training row, and were ignored"),
    "rows_unmatched": ("Unmatched", "test rows have no training row, and were ignored"),
}
BASELINE_DESCRIPTIONS = {"none": "no reduction", "popular": "the most popular ids"}


def is_recommendation(summary: Mapping[str, Any]) -> bool:
    """Return whether an evaluation had no labels. Release 0.2.1 stored no `task`."""
    return summary.get("task") == "recommendation"


def list_holdout_notes(summary: Mapping[str, Any]) -> dict[str, str]:
    """Return a note, by label, on each nonzero count of `HOLDOUT_NOTES`."""
    return {
        label: f"{summary[key]:,} {description}"
        for key, (label, description) in HOLDOUT_NOTES.items()
        if summary[key]
    }


def format_trial_name(result: Result) -> str:
    """Return the method of `result`, and the flags that distinguish it from the other trials."""
    keywords = {}
    weighting = result.get("weighting", "none")
    if weighting != "none" or result["sweep"] == "weighting":
        keywords["weighting"] = weighting
    if result["value"] is not None:
        keywords[result["sweep"]] = f"{result['value']:g}"
    return " ".join([result["method"], *_format_flags(keywords)])


def format_best_command(summary: Mapping[str, Any]) -> str:
    """Return the command line that repeats the best trial of an evaluation."""
    best = summary["best"]
    flags = _format_flags(summary.get("read_settings", {}) | best["settings"])
    return " ".join(["beam-epca", best["command"], "INPUT", *flags])


def describe_best(summary: Mapping[str, Any]) -> list[str]:
    """Return sentences that compare the best trial with the baseline and introduce its command."""
    results: Sequence[Result] = summary["results"]
    best = summary["best"]
    baseline = results[0]
    metric = best["metric"]
    best_text = format_metric(metric, results[best["result_index"]][metric])
    sentences = []
    comparison = ""
    if not baseline["error"]:
        description = BASELINE_DESCRIPTIONS[baseline["method"]]
        if baseline["weighting"] != "none":
            description += f", {baseline['weighting']} weighting"
        comparison = f"; baseline {format_metric(metric, baseline[metric])}"
        if baseline[metric] > results[best["result_index"]][metric]:
            sentences.append(f"The baseline ({description}) beat every setting.")
    sentences.append(f"Best setting by {METRIC_NAMES[metric]} ({best_text}{comparison}):")
    return sentences


def format_metric(metric: str, value: float) -> str:
    """Return an accuracy as a percentage, and recall or NDCG as a decimal fraction."""
    return format(value, ".4f" if metric in RECOMMENDATION_METRICS else ".1%")


def _format_flags(keywords: Mapping[str, Any]) -> list[str]:
    """Return one shell-quoted flag for each keyword, or for each item of a list value."""
    delimiter_names = {character: name for name, character in DELIMITERS.items()}
    flags = []
    for name, value in keywords.items():
        if name in ("delimiter", "lead_delimiter"):
            items = [delimiter_names.get(value, value)]
        else:
            items = list(value) if isinstance(value, list | tuple) else [value]
        flags += [Setting(name, item).format(SettingStyle.FLAG) for item in items]
    return flags
