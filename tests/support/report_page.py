"""A generated report, parsed for assertions."""

import re
from pathlib import Path
from xml.etree import ElementTree


class ReportPage:
    """The HTML of the report at `path`, and the matplotlib axes of its charts by y-axis label."""

    def __init__(self, path, charts):
        self.source = Path(path).read_text("utf-8")
        self.charts = charts
        body = self.source.partition("</style>")[2]
        # An XML parser is strict, so it fails on any markup in text that was not escaped.
        self.root = ElementTree.fromstring("<html>" + re.sub("(<img [^>]*)>", r"\1/>", body))
        self.text = "".join(self.root.itertext())

    def find_texts(self, xpath):
        return _find_texts(self.root, xpath)

    def get_table_rows(self):
        """Return the values in each body row of all tables."""
        return [_find_texts(row, "td") for row in self.root.iterfind(".//tr[td]")]

    def get_loadings(self):
        """Return each component's loadings by column name, keyed by the component's heading."""
        loadings = {}
        for card in self.root.iterfind(".//div[@class='cards']/div"):
            (heading,) = _find_texts(card, "h3")
            names = _find_texts(card, "div//bdi")
            values = map(float, _find_texts(card, "div/small"))
            loadings[heading] = dict(zip(names, values, strict=True))
        return loadings

    def get_chart_lines(self, y_label):
        """Return the (x, y) points of each line of a chart, by legend label."""
        return {line.get_label(): line.get_xydata() for line in self.charts[y_label].lines}


def _find_texts(parent, xpath):
    return ["".join(element.itertext()) for element in parent.iterfind(xpath)]
