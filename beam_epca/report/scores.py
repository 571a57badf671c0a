"""The section that plots a sample of the scores, colored by label."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import Array
from beam_epca.io.output_names import SCORES_DIRECTORY
from beam_epca.report import charts
from beam_epca.report.markup import (
    Html,
    render_chart_row,
    render_element,
    render_paragraph,
    truncate_text,
)
from beam_epca.report.runs import Run
from beam_epca.report.sampling import sample_scores
from beam_epca.report.style import BLUE, GRAY, PALETTE

MAX_PLOTTED_COMPONENTS = 4
MAX_LABEL_LENGTH = 60


def render_scores(run: Run) -> Iterator[Html]:
    """Yield a caption, a legend, and scatter plots of the scores, or a histogram if k is 1."""
    if not run.list_files(SCORES_DIRECTORY):
        yield render_paragraph("This run wrote no scores.")
        return
    if run.is_aligned:
        score_indices = list(range(min(MAX_PLOTTED_COMPONENTS, run.summary["dimensions"])))
        axis_name = "aligned score"
    else:
        score_indices = run.find_leading_components(MAX_PLOTTED_COMPONENTS)
        axis_name = "component"
    scores, labels = sample_scores(run, score_indices)
    colors, legend_items = _assign_colors(labels)
    yield _render_caption(run, len(scores), has_labels=bool(legend_items))
    if legend_items:
        yield render_element("ul", *legend_items, css_class="legend")
    yield _plot_scores(scores, colors, [f"{axis_name} {index + 1:,}" for index in score_indices])


def _render_caption(run: Run, sample_size: int, has_labels: bool) -> Html:
    if sample_size < run.input_row_count:
        sentences = [f"A sample of {sample_size:,} of {run.input_row_count:,} rows."]
    else:
        sentences = ["All rows."]
    sentences.append("Colors indicate labels." if has_labels else "The rows have no labels.")
    if run.is_aligned:
        sentences.append(
            "Aligned scores are in the coordinates of a reference model, so each is a linear "
            "combination of the components above."
        )
    return render_paragraph(*sentences)


def _plot_scores(scores: Array, colors: Array, axis_labels: list[str]) -> Html:
    """Plot the first two columns of `scores` and, if there are more, the last two."""
    column_count = len(axis_labels)
    if column_count == 1:
        return charts.plot_histogram(scores[:, 0], colors, axis_labels[0])
    column_pairs = [(0, 1)]
    if column_count > 2:
        column_pairs.append((column_count - 2, column_count - 1))
    plots = [
        charts.plot_scatter(scores[:, [x, y]], colors, axis_labels[x], axis_labels[y])
        for x, y in column_pairs
    ]
    return render_chart_row(*plots)


def _assign_colors(labels: pa.Array) -> tuple[Array, list[Html]]:
    """Return each row's color, and the legend items, of which there are none without labels.

    The most frequent labels get the colors of `PALETTE`. All other rows are gray.
    """
    if labels.null_count == len(labels):
        return np.full(len(labels), BLUE), []
    label_counts = pa.Table.from_struct_array(labels.drop_null().value_counts())
    label_counts = label_counts.sort_by([("counts", "descending"), ("values", "ascending")])
    # Colors follow the labels' sort order, so that they are stable between reports.
    frequent_labels = label_counts[: len(PALETTE)].sort_by("values")
    legend_items = [
        _render_legend_item(color, entry["values"], entry["counts"])
        for color, entry in zip(PALETTE, frequent_labels.to_pylist(), strict=False)
    ]

    gray_row_count = len(labels) - pc.sum(frequent_labels["counts"]).as_py()
    if gray_row_count:
        rare_label_count = len(label_counts) - len(frequent_labels)
        descriptions = []
        if rare_label_count:
            descriptions.append(f"{rare_label_count:,} more")
        if labels.null_count:
            descriptions.append("no label")
        legend_items.append(_render_legend_item(GRAY, ", or ".join(descriptions), gray_row_count))

    color_indices = pc.index_in(labels, frequent_labels["values"]).fill_null(len(PALETTE))
    return np.array([*PALETTE, GRAY])[np.asarray(color_indices)], legend_items


def _render_legend_item(color: str, label: str, row_count: int) -> Html:
    return render_element(
        "li",
        render_element("i", style=f"background:{color}"),
        render_element("bdi", truncate_text(label, MAX_LABEL_LENGTH)),
        render_element("small", f" ({row_count:,})"),
    )
