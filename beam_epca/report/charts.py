"""The report's charts, as `img` elements with embedded PNG data.

No chart contains text from the data, such as a label or a column name: matplotlib cannot render
arbitrary strings, so those appear only in the HTML.
"""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from beam_epca.data.arrays import Array
from beam_epca.errors import InputError
from beam_epca.report.markup import Html, render_element
from beam_epca.report.style import BLUE, GRAY, GRID_COLOR, ORANGE, PALETTE, TEXT_COLOR

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FIGURE_INCHES = (5, 3.2)
DOTS_PER_INCH = 200
# Left, bottom, width and height, as fractions of the figure. Fixed margins align the charts, and
# avoid the extra rendering pass of automatic margins.
AXES_RECTANGLE = (0.15, 0.15, 0.82, 0.75)
# A longer series is drawn without markers, and a longer column ranking on a logarithmic axis.
MAX_MARKED_POINTS = 100
# A scatter plot divides this area among its markers, within the limits. All are in square points.
TOTAL_MARKER_AREA = 16_000
MIN_MARKER_AREA = 7
MAX_MARKER_AREA = 36
HISTOGRAM_BIN_COUNT = 40
# A legend with more labels needs the compact style to fit on one line.
MAX_WIDE_LEGEND_LABELS = 3
COMPACT_LEGEND: dict[str, Any] = {
    "fontsize": "small",
    "columnspacing": 1,
    "handlelength": 1.5,
    "handletextpad": 0.4,
}


def plot_entropy_curve(entropies: Array, is_selected: Array) -> Html:
    """Plot each column's entropy in descending order. Both arguments have shape (columns,)."""
    axes = _create_axes("column rank, by descending entropy", "entropy (bits)")
    order = np.argsort(-entropies, kind="stable")
    _draw_column_ranking(axes, entropies[order], is_selected[order])
    axes.set_ylim(bottom=0)
    return _render_image(axes, "The entropy of the selected and the dropped columns")


def plot_column_variance(variances: Array, is_selected: Array) -> Html:
    """Plot the cumulative fraction of total variance. The selected columns must come first."""
    axes = _create_axes("columns, selected ones first", "cumulative fraction of variance")
    _draw_column_ranking(axes, variances.cumsum() / variances.sum(), is_selected)
    _set_percent_axis(axes)
    return _render_image(axes, "The cumulative variance of the selected and the dropped columns")


def plot_cumulative_ratios(ratios: Array, quantity: str) -> Html:
    """Plot the cumulative sum of `ratios`, each component's explained fraction of `quantity`."""
    axes = _create_axes("number of components", f"cumulative explained {quantity}")
    cumulative_ratios = ratios.cumsum()
    _draw_series(axes, cumulative_ratios)
    total_ratio = cumulative_ratios[-1]
    label = f"k = {len(ratios):,}: {total_ratio:.1%}"
    axes.plot(len(ratios), total_ratio, "o", color=ORANGE, label=label, clip_on=False)
    _set_percent_axis(axes)
    return _render_image(axes, f"The cumulative explained {quantity}")


def plot_scree(ratios: Array, quantity: str) -> Html:
    """Plot `ratios`, each component's explained fraction of `quantity`."""
    axes = _create_axes("component", f"explained {quantity} ratio")
    _draw_series(axes, ratios)
    axes.set_ylim(0, ratios.max() * 1.08)
    axes.yaxis.set_major_formatter(lambda ratio, _: f"{100 * ratio:.3g}%")
    return _render_image(axes, f"The explained {quantity} ratio of each component")


def plot_scatter(points: Array, colors: Array, x_label: str, y_label: str) -> Html:
    """Plot `points`, shape (rows, 2), in `colors`, shape (rows,)."""
    axes = _create_axes(x_label, y_label)
    # Gray points are drawn first. The others are shuffled, so that the last class in the input
    # does not cover the rest.
    random_keys = np.random.default_rng(0).random(len(points))
    order = np.lexsort([random_keys, colors != GRAY])
    x, y = points[order].T
    marker_area = np.clip(TOTAL_MARKER_AREA / len(points), MIN_MARKER_AREA, MAX_MARKER_AREA)
    axes.scatter(x, y, s=marker_area, c=colors[order], alpha=0.65, linewidths=0)
    return _render_image(axes, f"A scatter plot of {x_label} and {y_label}")


def plot_histogram(scores: Array, colors: Array, x_label: str) -> Html:
    """Plot a histogram of `scores`, stacked by `colors`. Both have shape (rows,)."""
    axes = _create_axes(x_label, "rows")
    distinct_colors = np.unique(colors)
    groups = [scores[colors == color].astype(float) for color in distinct_colors]
    axes.hist(groups, bins=HISTOGRAM_BIN_COUNT, stacked=True, color=distinct_colors.tolist())
    return _render_image(axes, f"A histogram of {x_label}")


def plot_lines(
    series: Mapping[str, Sequence[float | None]],
    x_label: str,
    y_label: str,
    *,
    tick_labels: Sequence[str] = (),
    as_percent: bool = False,
    y_max: float | None = None,
    baseline: float | None = None,
) -> Html:
    """Plot one line per series, at x = 1, 2, 3 and so on.

    Args:
        series: The y values by legend label. None leaves a gap.
        x_label: The label of the x axis.
        y_label: The label of the y axis.
        tick_labels: The text to show instead of each x value.
        as_percent: Whether to format the y values as percentages.
        y_max: The y axis extends from 0 to this value. By default, it fits the data.
        baseline: The y value of a horizontal reference line.
    """
    axes = _create_axes(x_label, y_label)
    for (label, values), color in zip(series.items(), PALETTE, strict=False):
        _draw_series(axes, np.array(values, float), color, label)
    _draw_baseline(axes, baseline)
    if tick_labels:
        axes.set_xticks(range(1, len(tick_labels) + 1), tick_labels)
    if as_percent:
        axes.yaxis.set_major_formatter("{x:.1%}")
    if y_max:
        axes.set_ylim(0, y_max * 1.05)
    return _render_image(axes, f"{y_label} by {x_label}")


def plot_bars(
    values: Mapping[str, float],
    x_label: str,
    y_label: str,
    baseline: float | None,
    as_percent: bool,
) -> Html:
    """Plot one bar per item of `values`, and a horizontal line at `baseline` unless it is None."""
    axes = _create_axes(x_label, y_label)
    axes.bar(range(len(values)), list(values.values()), width=0.6, color=BLUE)
    axes.set_xticks(range(len(values)), list(values))
    axes.grid(visible=False, axis="x")
    _draw_baseline(axes, baseline)
    if as_percent:
        axes.yaxis.set_major_formatter("{x:.0%}")
    return _render_image(axes, f"{y_label} by {x_label}")


def _create_axes(x_label: str, y_label: str) -> "Axes":
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError(
            "the report needs matplotlib, which is not installed; run pip install matplotlib"
        ) from None
    axes = Figure(FIGURE_INCHES).add_axes(AXES_RECTANGLE)
    axes.ticklabel_format(scilimits=(-3, 5))
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GRAY)
    axes.tick_params(color=GRAY)
    axes.grid(color=GRID_COLOR)
    return axes


def _render_image(axes: "Axes", alt_text: str) -> Html:
    _, legend_labels = axes.get_legend_handles_labels()
    if legend_labels:
        # Above the plot, the legend covers no data, and matplotlib need not search for free space.
        axes.legend(
            loc="lower right",
            bbox_to_anchor=(1, 1),
            ncols=len(legend_labels),
            frameon=False,
            borderpad=0,
            **(COMPACT_LEGEND if len(legend_labels) > MAX_WIDE_LEGEND_LABELS else {}),
        )
    png_file = io.BytesIO()
    cast("Figure", axes.figure).savefig(png_file, format="png", dpi=DOTS_PER_INCH)
    encoded_png = base64.b64encode(png_file.getvalue()).decode()
    return render_element("img", src=f"data:image/png;base64,{encoded_png}", alt=alt_text)


def _draw_column_ranking(axes: "Axes", values: Array, is_selected: Array) -> None:
    """Draw `values` by rank, with a cutoff line if the selected columns are a prefix."""
    ranks = np.arange(1, len(values) + 1)
    selected_count = int(is_selected.sum())
    has_dropped = selected_count < len(values)
    is_prefix = is_selected[:selected_count].all()
    for mask, color, name in ((~is_selected, GRAY, "dropped"), (is_selected, BLUE, "selected")):
        if not mask.any():
            continue
        # If selected and dropped columns are interleaved, a line would hide the gaps.
        line_format = "-" if is_prefix and mask.sum() > MAX_MARKED_POINTS else "."
        label = name if has_dropped else ""
        axes.plot(ranks[mask], values[mask], line_format, color=color, label=label, clip_on=False)
    if is_prefix and has_dropped:
        label = f"cutoff: {selected_count:,}"
        axes.axvline(selected_count + 0.5, color=TEXT_COLOR, linestyle="--", lw=1, label=label)
    if len(values) > MAX_MARKED_POINTS:
        axes.set_xscale("log")
        axes.minorticks_off()
        axes.xaxis.set_major_formatter("{x:,.0f}")
    else:
        axes.locator_params("x", integer=True, min_n_ticks=1)


def _draw_series(axes: "Axes", values: Array, color: str = BLUE, label: str = "") -> None:
    steps = np.arange(1, len(values) + 1)
    line_format = ".-" if len(values) <= MAX_MARKED_POINTS else "-"
    axes.plot(steps, values, line_format, color=color, label=label, clip_on=False)
    axes.locator_params("x", integer=True, min_n_ticks=1)


def _draw_baseline(axes: "Axes", baseline: float | None) -> None:
    if baseline is not None:
        axes.axhline(baseline, color=TEXT_COLOR, linestyle="--", lw=1, label="baseline")


def _set_percent_axis(axes: "Axes") -> None:
    axes.set_ylim(0, 1.03)
    axes.yaxis.set_major_formatter("{x:.0%}")
