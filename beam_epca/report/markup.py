"""HTML rendering and text formatting. Every string is escaped unless it is an `Html`."""

import html
import re
from collections.abc import Container, Iterable, Mapping, Sequence

# Lengths in characters, beyond which text from the data is truncated.
MAX_TEXT_LENGTH = 200
MAX_DEFINITION_LENGTH = 500
MAX_NAME_LENGTH = 80
MAX_ID_LENGTH = 40
# Control characters are invisible, bidirectional overrides reorder the surrounding text, and lone
# surrogates cannot be encoded.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
MISSING_VALUE = "\N{EN DASH}"
# A fraction that is closer than this to 0 or 1 differs from it only by floating-point error.
FRACTION_TOLERANCE = 1e-9
# A fraction that is closer than this to 0 or 1 rounds to 0.0% or 100.0%.
PERCENT_ROUNDING_LIMIT = 0.0005


class Html(str):
    """Markup that is safe to embed, and is not escaped again."""


def render_element(name: str, *children: str, css_class: str = "", **attributes: str) -> Html:
    """Return the element `name`, with its children and non-empty attribute values escaped."""
    attributes = {"class": css_class} | attributes
    attribute_text = "".join(
        f' {key}="{_escape_text(value)}"' for key, value in attributes.items() if value
    )
    content = "".join(map(_escape_text, children))
    end_tag = "" if name == "img" else f"</{name}>"
    return Html(f"<{name}{attribute_text}>{content}{end_tag}")


def render_section(title: str, *children: str, subtitle: str = "") -> Html:
    """Return a top-level section of the report."""
    return render_element("section", render_heading(title, subtitle, "h2"), *children)


def render_heading(title: str, subtitle: str = "", level: str = "h3") -> Html:
    """Return a heading, with `subtitle` in small type on the same line."""
    if not subtitle:
        return render_element(level, title)
    return render_element(level, title, " ", render_element("small", subtitle))


def render_paragraph(*sentences: str) -> Html:
    """Return a paragraph of plain-text `sentences`."""
    return render_element("p", " ".join(sentences))


def render_chart_row(*charts: Html) -> Html:
    """Return `charts` side by side. They are stacked on a narrow screen."""
    return render_element("div", *charts, css_class="charts")


def render_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], numeric_columns: Container[int] = ()
) -> Html:
    """Return a table that scrolls on a narrow screen.

    Args:
        headers: The column headers.
        rows: One value per column in each row. Long plain text is truncated.
        numeric_columns: The indices of the columns to align right.
    """

    def render_row(tag_name: str, values: Sequence[str]) -> Html:
        elements = []
        for index, value in enumerate(values):
            css_class = "numeric" if index in numeric_columns else ""
            elements.append(render_element(tag_name, truncate_text(value), css_class=css_class))
        return render_element("tr", *elements)

    body_rows = [render_row("td", row) for row in rows]
    table = render_element("table", render_row("th", headers), *body_rows)
    return render_element("div", table, css_class="scroll")


def render_definition_list(definitions: Mapping[str, str]) -> Html:
    """Return a list of terms, each with its definition beside it."""
    elements = []
    for term, definition in definitions.items():
        elements.append(render_element("dt", term))
        elements.append(render_element("dd", truncate_text(definition, MAX_DEFINITION_LENGTH)))
    return render_element("dl", *elements)


def render_column_name(column_id: str, display_names: Mapping[str, str]) -> Html:
    """Return the display name of a column, followed by its id if the two differ."""
    display_name = display_names.get(column_id, column_id)
    name_element = render_element("bdi", truncate_text(display_name, MAX_NAME_LENGTH))
    if display_name == column_id:
        return name_element
    id_element = render_element("small", truncate_text(column_id, MAX_ID_LENGTH))
    return render_element("span", name_element, " ", id_element)


def format_number(value: float | None, format_spec: str = ",") -> str:
    """Return `value` formatted by `format_spec`, or a dash for None."""
    return MISSING_VALUE if value is None else format(value, format_spec)


def format_percent(fraction: float | None) -> str:
    """Return `fraction` as a percentage, which is 0.0% or 100.0% only if that is exact."""
    if fraction is None:
        return MISSING_VALUE
    if FRACTION_TOLERANCE < fraction < PERCENT_ROUNDING_LIMIT:
        return "<0.1%"
    if FRACTION_TOLERANCE < 1 - fraction < PERCENT_ROUNDING_LIMIT:
        return ">99.9%"
    return f"{fraction:.1%}"


def truncate_text(text: str, max_length: int = MAX_TEXT_LENGTH) -> str:
    """Return the first `max_length` characters and an ellipsis. `Html` is never truncated."""
    if isinstance(text, Html) or len(text) <= max_length:
        return text
    return f"{text[:max_length]}…"


def _escape_text(text: str) -> str:
    if isinstance(text, Html):
        return text
    # `ascii` returns the character's escape sequence between quotes.
    printable_text = UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
    return html.escape(printable_text)
