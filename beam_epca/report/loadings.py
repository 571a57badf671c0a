"""The section that shows the largest loadings of the leading components."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import Array
from beam_epca.io.model_files import COMPONENTS_FILE
from beam_epca.report.markup import (
    Html,
    format_percent,
    render_column_name,
    render_element,
    render_heading,
    render_paragraph,
)
from beam_epca.report.runs import Run
from beam_epca.report.style import BLUE, ORANGE

MAX_COMPONENTS = 6
MAX_LOADINGS_PER_COMPONENT = 10
# The position of zero, as a percentage of the width of the bar chart. It is also the longest bar.
BAR_ORIGIN_PERCENT = 50


class _Component(NamedTuple):
    """One component's loadings. `block_number` starts at 1, and is None without multiple blocks."""

    score_index: int
    block_number: int | None
    column_ids: pa.ChunkedArray
    loadings: Array


def render_loadings(run: Run, display_names: Mapping[str, str]) -> Iterator[Html]:
    """Yield a bar chart of loadings for each leading component, or the reason for having none."""
    if run.method == "kernel":
        yield render_paragraph(
            "Kernel components are combinations of landmark rows, so columns have no loadings."
        )
        return
    if not run.has_model:
        yield render_paragraph("These rows were scored with a saved model; see its fit's report.")
        return
    sentences = [
        "The loadings with the largest absolute values in each leading component.",
        "A component's overall sign is arbitrary; only the relative signs are meaningful.",
    ]
    if run.weighting != "none":
        sentences.append(f"They apply to the values after {run.weighting} weighting.")
    yield render_paragraph(*sentences)
    ratios = run.explained_ratios
    cards = []
    for component in _read_leading_components(run):
        subtitle = format_percent(ratios[component.score_index])
        if component.block_number is not None:
            subtitle += f", block {component.block_number}"
        heading = render_heading(f"Component {component.score_index + 1:,}", subtitle)
        cards.append(render_element("div", heading, _render_bar_chart(component, display_names)))
    yield render_element("div", *cards, css_class="cards")


def _read_leading_components(run: Run) -> Iterator[_Component]:
    score_indices = run.find_leading_components(MAX_COMPONENTS)
    # Block PCA stores the loadings of each block's j-th component in the same column, `pc_j`.
    component_counts = run.summary.get("block_components", [])
    has_blocks = len(component_counts) > 1
    block_starts = np.cumsum([0, *component_counts])
    block_numbers = block_starts.searchsorted(score_indices, "right")
    indices_in_block = score_indices - block_starts[block_numbers - 1]
    loading_columns = [f"pc_{index + 1}" for index in indices_in_block]

    key_columns = ["name", "block"] if has_blocks else ["name"]
    table = run.read_model_table(COMPONENTS_FILE, [*key_columns, *set(loading_columns)])
    for score_index, block_number, loading_column in zip(
        score_indices, block_numbers, loading_columns, strict=True
    ):
        rows = table.filter(pc.equal(table["block"], block_number)) if has_blocks else table
        yield _Component(
            score_index=score_index,
            block_number=int(block_number) if has_blocks else None,
            column_ids=rows["name"],
            loadings=np.asarray(rows[loading_column]),
        )


def _render_bar_chart(component: _Component, display_names: Mapping[str, str]) -> Html:
    loadings = component.loadings
    top_indices = np.argsort(-np.abs(loadings), kind="stable")[:MAX_LOADINGS_PER_COMPONENT]
    elements = []
    for index in top_indices[loadings[top_indices] != 0]:
        elements += [
            _render_bar(loadings[index] / abs(loadings[top_indices[0]])),
            render_element("small", f"{loadings[index]:+#.3g}", css_class="numeric"),
            render_column_name(component.column_ids[index].as_py(), display_names),
        ]
    return render_element("div", *elements, css_class="loadings")


def _render_bar(relative_loading: float) -> Html:
    """Return a horizontal bar from zero to `relative_loading`, which is in [-1, 1]."""
    width = BAR_ORIGIN_PERCENT * abs(relative_loading)
    is_positive = relative_loading > 0
    left = BAR_ORIGIN_PERCENT if is_positive else BAR_ORIGIN_PERCENT - width
    color = BLUE if is_positive else ORANGE
    style = f"margin-left:{left:.1f}%;width:{width:.1f}%;background:{color}"
    return render_element("span", render_element("i", style=style), css_class="bar")
