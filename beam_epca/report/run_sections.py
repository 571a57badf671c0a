"""The sections that describe one run: its input, selected columns and explained variance."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from beam_epca.data.schema import InputSchema
from beam_epca.io.model_files import COLUMNS_FILE
from beam_epca.io.output_names import REJECTED_DIRECTORY
from beam_epca.report import charts
from beam_epca.report.loadings import render_loadings
from beam_epca.report.markup import (
    Html,
    format_percent,
    render_chart_row,
    render_definition_list,
    render_element,
    render_heading,
    render_paragraph,
    render_section,
    render_table,
    truncate_text,
)
from beam_epca.report.runs import Run
from beam_epca.report.sampling import sample_rejected_lines
from beam_epca.report.scores import render_scores

# What a method's eigenvalues measure: a noun for titles, and a description of the total.
EXPLAINED_QUANTITIES = {
    "lda": ("separation", "the separation between labels"),
    "kernel": ("variance", "the variance in the kernel's feature space"),
}
DEFAULT_EXPLAINED_QUANTITY = ("variance", "the variance of the selected columns")
WEIGHTING_DESCRIPTIONS = {
    "none": "none",
    "binary": "binary: every nonzero value becomes 1",
    "log": "log: each value x becomes ln(1 + x)",
    "tfidf": "tfidf: ln(1 + x) times the inverse document frequency, in rows of unit length",
    "degree": "degree: each value is scaled down by its row's sum and its column's mean",
}


def render_run_sections(run: Run, display_names: Mapping[str, str]) -> Iterator[Html]:
    """Yield the sections that apply to `run`."""
    input_list = render_definition_list(_describe_input(run))
    yield render_section("Input", input_list, *_render_rejected_lines(run))
    if "columns_seen" in run.summary:
        yield render_section("Selected columns", *_render_selected_columns(run))
    if run.has_components:
        yield _render_explained_variance_section(run)
        yield render_section("Loadings", *render_loadings(run, display_names))
        yield render_section("Scores", *render_scores(run))


def _describe_input(run: Run) -> dict[str, str]:
    summary = run.summary
    definitions = {"Rows": f"{run.input_row_count:,} read, {summary['rows_rejected']:,} rejected"}
    if partitions := summary.get("partitions"):
        definitions["Fitted on"] = (
            f"{summary['rows']:,} rows of the partitions {partitions[0]} to {partitions[-1]}"
        )
    if "layout" in summary:
        schema = InputSchema.from_json(summary["layout"])
        definitions["Input schema"] = schema.describe()
        if schema.ignored_fields:
            definitions["Ignored fields"] = ", ".join(schema.ignored_fields)
    if "model_id" in summary:
        definitions["Weighting"] = WEIGHTING_DESCRIPTIONS[run.weighting]
    if missing_count := summary.get("cells_missing"):
        definitions["Missing values"] = f"{missing_count:,}, imputed with the column mean"
    if unknown_count := summary.get("visits_unknown"):
        unknown_fraction = unknown_count / (unknown_count + summary["visits_known"])
        definitions["Unknown ids"] = (
            f"{unknown_count:,} of the visits ({format_percent(unknown_fraction)}), "
            "with ids that were not seen during fitting"
        )
    if skip_reason := summary.get("skipped"):
        definitions["No model"] = skip_reason
    return definitions


def _render_rejected_lines(run: Run) -> Iterator[Html]:
    if not run.list_files(REJECTED_DIRECTORY):
        return
    rows = []
    for record in sample_rejected_lines(run):
        text = render_element("code", truncate_text(record["text"] or ""))
        rows.append((text, record["reason"], _format_location(record)))
    subtitle = f"{len(rows)} of {run.summary['rows_rejected']:,}; all are in {REJECTED_DIRECTORY}/"
    yield render_heading("Rejected lines", subtitle)
    yield render_table(("text", "reason", "file and line"), rows)


def _format_location(record: dict[str, Any]) -> str:
    """Return "file name:line number", omitting the directory and any part that is unknown."""
    location = ":".join(str(part) for part in (record["source"], record["line"]) if part)
    return location.rpartition("/")[2]


def _render_selected_columns(run: Run) -> Iterator[Html]:
    selected_count = run.summary["columns_kept"]
    column_count = run.summary["columns_seen"]
    sentences = [f"{selected_count:,} of {column_count:,} columns were selected."]
    if selected_count < column_count:
        dropped_percent = format_percent(run.summary["variance_filtered_share"])
        sentences.append(
            f"The other {column_count - selected_count:,} accounted for {dropped_percent} of the "
            "total variance."
        )
    if run.method == "block":
        sentences.append("Block PCA has no entropy filter.")
    if run.weighting != "none":
        sentences.append("This section describes the values before weighting.")
    yield render_paragraph(*sentences)
    if run.has_model and run.method != "block":
        columns = run.read_model_table(COLUMNS_FILE, ["entropy", "variance", "kept"])
        is_selected = np.asarray(columns["kept"])
        yield render_chart_row(
            charts.plot_entropy_curve(np.asarray(columns["entropy"]), is_selected),
            charts.plot_column_variance(np.asarray(columns["variance"]), is_selected),
        )


def _render_explained_variance_section(run: Run) -> Html:
    ratios = np.sort(run.explained_ratios)[::-1]
    quantity, total_description = EXPLAINED_QUANTITIES.get(run.method, DEFAULT_EXPLAINED_QUANTITY)
    explained = f"{format_percent(run.summary['variance_share'])} of {total_description}"
    if run.weighting != "none":
        explained += f", after {run.weighting} weighting"
    if len(ratios) == 1:
        text = f"The only component explains {explained}."
    else:
        text = (
            f"The {len(ratios):,} components explain {explained}. "
            f"The leading component explains {format_percent(ratios[0])}."
        )
    return render_section(
        f"Explained {quantity}",
        render_paragraph(text),
        render_chart_row(
            charts.plot_cumulative_ratios(ratios, quantity), charts.plot_scree(ratios, quantity)
        ),
    )
