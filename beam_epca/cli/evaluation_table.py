"""The results table and the best setting that `evaluate` prints."""

from collections.abc import Callable
from typing import Any

from beam_epca.evaluation.results import (
    METRIC_NAMES,
    RECOMMENDATION_METRICS,
    describe_best,
    format_best_command,
    format_metric,
    format_trial_name,
    is_recommendation,
)
from beam_epca.validation import format_size

# For each column of the table: its key in a result, and its formatter.
COST_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "columns": ("columns", "{:,}".format),
    "k": ("k", "{:,}".format),
    "variance": ("variance_share", "{:.1%}".format),
    "time": ("seconds", "{:.2f} s".format),
    "memory": ("peak_bytes", format_size),
}
CLASSIFICATION_COLUMNS = {
    "KNN": "knn",
    "KNN balanced": "knn_balanced",
    "SVM": "svm",
    "SVM balanced": "svm_balanced",
}
RECOMMENDATION_COLUMNS = {METRIC_NAMES[key]: key for key in RECOMMENDATION_METRICS}
WEIGHTING_HINT = "To compare weightings, add --sweep-weighting none,log,tfidf,degree"


def format_evaluation(summary: dict[str, Any]) -> str:
    """Return the table, a note on each failed trial, and the command of the best setting."""
    results = summary["results"]
    paragraphs = [_format_table(summary)]
    for result in results:
        if result["error"]:
            paragraphs.append(f"{format_trial_name(result)} was not run: {result['error']}")
    pca_weightings = {result["weighting"] for result in results if result["method"] == "pca"}
    if len(pca_weightings) == 1:
        paragraphs.append(WEIGHTING_HINT)
    if summary["best"]:
        paragraphs.append("\n".join([*describe_best(summary), format_best_command(summary)]))
    return "\n\n".join(paragraphs)


def _format_table(summary: dict[str, Any]) -> str:
    """Return a Markdown table with aligned columns."""
    metrics = RECOMMENDATION_COLUMNS if is_recommendation(summary) else CLASSIFICATION_COLUMNS
    headers = [*COST_COLUMNS, *metrics]
    rows = [["reduction", *headers], ["--"] + ["--:"] * len(headers)]
    for result in summary["results"]:
        row = [format_trial_name(result)]
        for key, format_value in COST_COLUMNS.values():
            row.append("" if result[key] is None else format_value(result[key]))
        for key in metrics.values():
            row.append("" if result[key] is None else format_metric(key, result[key]))
        rows.append(row)
    name_width, *value_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for name, *values in rows:
        padded = [name.ljust(name_width), *map(str.rjust, values, value_widths)]
        lines.append(f"| {' | '.join(padded)} |")
    return "\n".join(lines)
