"""The section that lists the columns that `select` selected and dropped."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.io.output_names import SELECTION_DIRECTORY
from beam_epca.report.markup import (
    Html,
    format_number,
    format_percent,
    render_column_name,
    render_element,
    render_heading,
    render_paragraph,
    render_section,
    render_table,
)
from beam_epca.report.runs import Run

MAX_TABLE_ROWS = 15


def render_selection_section(run: Run, display_names: Mapping[str, str]) -> Html:
    """Return a summary of a `select` run, with tables of its selected and its dropped columns."""
    paths = run.list_files(SELECTION_DIRECTORY)
    columns = pa.concat_tables(run.open_parquet(path).read() for path in paths)
    selected = columns.filter(columns["kept"])
    dropped = columns.filter(pc.invert(columns["kept"]))

    sentences = [f"The {run.method} method selected {len(selected):,} of {len(columns):,} columns."]
    if len(dropped):
        dropped_percent = format_percent(run.summary["variance_filtered_share"])
        sentences.append(
            f"The dropped columns accounted for {dropped_percent} of the total variance."
        )
    explained_fraction = run.summary.get("variance_explained")
    if explained_fraction is not None:
        sentences.append(
            f"By regression, the selected columns explain {format_percent(explained_fraction)} of "
            "the total variance."
        )
    tables = [
        _render_column_table(title, group, display_names)
        for title, group in (("Selected", selected), ("Dropped", dropped))
        if len(group)
    ]
    return render_section(
        "Feature selection",
        render_paragraph(*sentences),
        *tables,
        subtitle=f"{run.directory.name}/",
    )


def _render_column_table(title: str, columns: pa.Table, display_names: Mapping[str, str]) -> Html:
    records = columns[:MAX_TABLE_ROWS].to_pylist()
    subtitle = f"{len(columns):,}"
    if len(records) < len(columns):
        subtitle = f"the first {len(records)} of {subtitle}"
    children = [render_heading(title, subtitle)]

    values_by_header: dict[str, list[str]] = {
        "column": [render_column_name(record["name"], display_names) for record in records],
        "score": [format_number(record["score"], ".4g") for record in records],
    }
    reasons = columns["reason"].drop_null().unique().to_pylist()
    if len(reasons) == 1:
        # Stating a common reason once leaves more width for the names on a narrow screen.
        children.append(render_paragraph(f"Reason: {reasons[0]}."))
    elif reasons:
        values_by_header["reason"] = [record["reason"] or "" for record in records]
    # `like` is the selected column that represents a dropped, correlated column.
    if any(record["like"] for record in records):
        values_by_header["represented by"] = [
            render_column_name(record["like"] or "", display_names) for record in records
        ]
    rows = zip(*values_by_header.values(), strict=True)
    children.append(render_table(list(values_by_header), rows, numeric_columns=[1]))
    return render_element("div", *children)
