"""The section that shows how the model changed across partitions or windows."""

from collections.abc import Iterator, Mapping
from statistics import median
from typing import Any

from beam_epca.errors import Setting, SettingStyle
from beam_epca.report import charts
from beam_epca.report.markup import (
    Html,
    format_number,
    format_percent,
    render_chart_row,
    render_column_name,
    render_definition_list,
    render_element,
    render_heading,
    render_paragraph,
    render_section,
    render_table,
)
from beam_epca.report.runs import Run

MAX_TABLE_ROWS = 30
MAX_LISTED_COLUMNS = 12
# The threshold of the retained variance. docs/benchmarks.md has its measurement.
MIN_STABLE_FRACTION = 0.9
NUMERIC_HEADERS = (
    "step",
    "rows",
    "rejected",
    "selected columns",
    "k",
    "explained variance",
    "retained variance",
)
# The stored key that lists the ids of each type of changed column. `columns_<key>` is their count.
COLUMN_CHANGE_KEYS = {"added": "entered", "removed": "left"}


def render_drift_section(
    primary_run: Run, runs: list[Run], display_names: Mapping[str, str]
) -> Html | None:
    """Return the history of `runs` and the drift of `primary_run`, or None if neither exists."""
    children: list[Html] = []
    history = [run for run in runs if run.command in ("update", "stream")]
    if len(history) > 1:
        children += _render_history(history)
    if _get_drift(primary_run):
        children += _render_latest_drift(primary_run, runs, display_names)
    return render_section("Drift", *children) if children else None


def _get_drift(run: Run) -> dict[str, Any]:
    """Return the drift of the model that `run` fitted, or an empty dict."""
    # The summary of a run that only scores rows repeats the drift of its saved model.
    if not run.has_model:
        return {}
    return run.summary.get("drift") or {}


def _get_retained_variance(run: Run) -> float | None:
    """Return the fraction, or None without drift. The summaries of release 0.2.1 lack it."""
    return _get_drift(run).get("variance_retained")


def _render_history(history: list[Run]) -> Iterator[Html]:
    unit = "partition" if history[-1].command == "update" else "window"
    first_name = history[0].directory.name
    last_name = history[-1].directory.name
    sentences = [f"{len(history):,} {unit}s, from {first_name} to {last_name}."]
    if len(history) > MAX_TABLE_ROWS:
        sentences.append(f"The table lists the last {MAX_TABLE_ROWS}.")
    yield render_paragraph(*sentences)
    if any(map(_get_drift, history)):
        yield _plot_history(history, f"step (one per {unit})")
    rows = [_format_history_row(step, run) for step, run in enumerate(history, 1)]
    headers = (unit, *NUMERIC_HEADERS)
    yield render_table(headers, rows[-MAX_TABLE_ROWS:], numeric_columns=range(1, len(headers)))


def _plot_history(history: list[Run], x_label: str) -> Html:
    fractions = {"retained": list(map(_get_retained_variance, history))}
    change_counts = {
        change: [_get_drift(run).get(f"columns_{key}") for run in history]
        for change, key in COLUMN_CHANGE_KEYS.items()
    }
    # The y axis extends to at least 1, even if no column changed.
    max_count = max(count or 1 for counts in change_counts.values() for count in counts)
    return render_chart_row(
        charts.plot_lines(
            fractions,
            x_label,
            "retained variance",
            as_percent=True,
            y_max=1,
            baseline=MIN_STABLE_FRACTION,
        ),
        charts.plot_lines(change_counts, x_label, "columns", y_max=max_count),
    )


def _format_history_row(step: int, run: Run) -> list[str]:
    summary = run.summary
    name = run.directory.name
    if "skipped" in summary:
        name += f" (no model: {summary['skipped']})"
    return [
        name,
        format_number(step),
        format_number(run.input_row_count),
        format_number(summary["rows_rejected"]),
        format_number(summary.get("columns_kept")),
        format_number(summary.get("components") or None),
        format_percent(summary.get("variance_share")),
        format_percent(_get_retained_variance(run)),
    ]


def _render_latest_drift(
    primary_run: Run, runs: list[Run], display_names: Mapping[str, str]
) -> Iterator[Html]:
    drift = _get_drift(primary_run)
    names_by_model_id = {
        run.summary.get("model_id"): run.directory.name for run in runs if run.has_model
    }
    reference_name = names_by_model_id.get(drift["since"], f"model {drift['since']}")
    yield render_heading(f"From {reference_name} to {primary_run.directory.name}")

    definitions = {
        "Retained variance": format_percent(_get_retained_variance(primary_run)),
        "Median principal angle": f"{median(drift['angles']):.1f}°",
    }
    for change, key in COLUMN_CHANGE_KEYS.items():
        definitions[f"Columns {change}"] = _render_column_list(
            drift[f"columns_{key}"], drift[key][:MAX_LISTED_COLUMNS], display_names
        )
    yield render_definition_list(definitions)
    rebase_flag = Setting("rebase").format(SettingStyle.FLAG)
    yield render_paragraph(
        "Retained variance is the fraction of the reference model's variance that lies in the span "
        "of the new components.",
        f"If it falls below {MIN_STABLE_FRACTION:.0%} between two windows that share most of their "
        "rows, check the input.",
        f"If the change is real, start new coordinates (update {rebase_flag}) and retrain "
        "downstream models.",
    )


def _render_column_list(
    column_count: int, listed_ids: list[str], display_names: Mapping[str, str]
) -> Html:
    """Return `column_count`, followed by the names of the first of those columns."""
    children = [f"{column_count:,}"]
    for index, column_id in enumerate(listed_ids):
        separator = ", " if index else ": "
        children += [separator, render_column_name(column_id, display_names)]
    if column_count > len(listed_ids):
        children.append(", …")
    return render_element("span", *children)
