"""The section that shows the results of `evaluate`."""

from collections.abc import Iterator
from typing import Any

from beam_epca.errors import Setting, SettingStyle
from beam_epca.evaluation.results import (
    CLASSIFICATION_METRICS,
    METRIC_NAMES,
    RECOMMENDATION_METRICS,
    TOP_N,
    Result,
    describe_best,
    format_best_command,
    format_metric,
    format_trial_name,
    is_recommendation,
    list_holdout_notes,
)
from beam_epca.report import charts
from beam_epca.report.markup import (
    Html,
    format_number,
    format_percent,
    render_chart_row,
    render_element,
    render_paragraph,
    render_section,
    render_table,
)
from beam_epca.report.runs import Run

ACCURACY_METRICS = ("knn", "knn_balanced", "svm", "svm_balanced")
COST_HEADERS = ("selected columns", "k", "retained variance", "fit time (s)", "peak memory (MB)")


def render_evaluation_section(run: Run) -> Html:
    """Return the best setting of an `evaluate` run, its results table and its sweeps' charts."""
    summary = run.summary
    results = [result for result in summary["results"] if not result["error"]]
    error_paragraphs = [
        render_paragraph(f"{format_trial_name(result)} could not run: {result['error']}")
        for result in summary["results"]
        if result["error"]
    ]
    metrics = RECOMMENDATION_METRICS if is_recommendation(summary) else ACCURACY_METRICS
    headers = ["reduction", *(METRIC_NAMES[metric] for metric in metrics), *COST_HEADERS]
    rows = [_format_row(result, metrics) for result in results]
    return render_section(
        "Evaluation",
        _render_description(summary),
        *_render_best(summary),
        render_table(headers, rows, numeric_columns=range(1, len(headers))),
        *error_paragraphs,
        render_chart_row(*_plot_weightings(summary), *_plot_threshold_sweeps(summary)),
        subtitle=f"{run.directory.name}/",
    )


def _render_description(summary: dict[str, Any]) -> Html:
    if not is_recommendation(summary):
        return render_paragraph(
            f"Accuracy on {summary['rows_test']:,} test rows, with each reduction fitted on "
            f"{summary['rows_train']:,} training rows.",
            "Balanced accuracy is the mean of the per-class accuracies.",
        )
    return render_paragraph(
        f"Recommendations for {summary['rows_test']:,} of the {summary['rows_train']:,} training "
        f"rows, from which {summary['ids_held_out']:,} ids were held out.",
        f"Recall is the mean fraction of a row's held-out ids that are among its top {TOP_N}, and "
        "NDCG also rewards ranking them first.",
        "The baseline recommends the most popular ids.",
        *(f"{note}." for note in list_holdout_notes(summary).values()),
    )


def _render_best(summary: dict[str, Any]) -> Iterator[Html]:
    # Release 0.2.1 stored no best setting.
    if summary.get("best"):
        yield render_paragraph(*describe_best(summary))
        yield render_element("p", render_element("code", format_best_command(summary)))


def _format_row(result: Result, metrics: tuple[str, ...]) -> list[str]:
    peak_bytes = result["peak_bytes"]
    peak_megabytes = None if peak_bytes is None else peak_bytes / 2**20
    return [
        render_element("span", format_trial_name(result), css_class="nowrap"),
        *(format_metric(metric, result[metric]) for metric in metrics),
        format_number(result["columns"]),
        format_number(result["k"]),
        format_percent(result["variance_share"]),
        format_number(result["seconds"], ",.2f"),
        format_number(peak_megabytes, ",.1f"),
    ]


def _list_sweep_results(summary: dict[str, Any], sweep: str) -> list[Result]:
    return [item for item in summary["results"] if item["sweep"] == sweep and not item["error"]]


def _plot_weightings(summary: dict[str, Any]) -> Iterator[Html]:
    """Yield, for each ranking metric, a bar per weighting or a line per weighting against k."""
    weighting_results = _list_sweep_results(summary, "weighting")
    grid_results = _list_sweep_results(summary, "components")
    component_counts = sorted({result["value"] for result in grid_results})
    as_percent = not is_recommendation(summary)
    for metric in CLASSIFICATION_METRICS if as_percent else RECOMMENDATION_METRICS:
        y_label = METRIC_NAMES[metric]
        baseline = summary["results"][0][metric]
        if weighting_results:
            values = {result["weighting"]: result[metric] for result in weighting_results}
            yield charts.plot_bars(values, "weighting", y_label, baseline, as_percent)
        if grid_results:
            series: dict[str, list[float | None]] = {}
            for result in grid_results:
                line = series.setdefault(result["weighting"], [None] * len(component_counts))
                line[component_counts.index(result["value"])] = result[metric]
            yield charts.plot_lines(
                series,
                "components",
                y_label,
                tick_labels=[f"{count:,}" for count in component_counts],
                as_percent=as_percent,
                baseline=baseline,
            )


def _plot_threshold_sweeps(summary: dict[str, Any]) -> Iterator[Html]:
    """Yield a chart of two metrics for each sweep of `min_entropy` or `variance`."""
    as_percent = not is_recommendation(summary)
    if as_percent:
        y_label = "accuracy"
        metrics = {"KNN": "knn", "SVM": "svm"}
    else:
        y_label = "recall and NDCG"
        metrics = {METRIC_NAMES[metric]: metric for metric in RECOMMENDATION_METRICS}
    for sweep in ("min_entropy", "variance"):
        results = sorted(_list_sweep_results(summary, sweep), key=lambda result: result["value"])
        if not results:
            continue
        yield charts.plot_lines(
            {label: [result[metric] for result in results] for label, metric in metrics.items()},
            f"pca {Setting(sweep).format(SettingStyle.FLAG)}",
            y_label,
            tick_labels=[f"{result['value']:.3g}" for result in results],
            as_percent=as_percent,
        )
