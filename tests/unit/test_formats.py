"""The format registry. This module also implements a small format, with lines like "a -> b"."""

import subprocess
import sys

import numpy as np
import pyarrow.compute as pc
import pytest

from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError
from beam_epca.formats import INPUT_FORMATS, InputFormat, get_format_names
from beam_epca.io.parsers.id_lists import build_sparse_matrix
from tests.support.reading import read_rows
from tests.support.reference import write_lines

pytestmark = pytest.mark.usefixtures("single_worker")

ARROW = " -> "
# These lines have equal field counts, so the detector of tables would also accept them.
ROUTE_LINES = ["home -> cart", "home -> help", "cart -> pay"]
ROUTE_ENTRIES = [{"home": 1, "cart": 1}, {"home": 1, "help": 1}, {"cart": 1, "pay": 1}]


def is_routes(context):
    return all(ARROW in line for line in context.lines)


def infer_routes_schema(context):
    return InputSchema("routes", encoding=context.settings.encoding)


def parse_routes(records, schema, validator):
    id_lists = pc.split_pattern(pc.utf8_trim_whitespace(records), ARROW)
    ids = id_lists.flatten()
    names, matrix = build_sparse_matrix(ids, np.array(id_lists.offsets), np.ones(len(ids)))
    return validator.split_valid_rows(names, matrix, None, None)


@pytest.fixture
def routes_format(monkeypatch):
    entry = InputFormat(
        parser=f"{__name__}:parse_routes",
        schema_inferrer=f"{__name__}:infer_routes_schema",
        detector=f"{__name__}:is_routes",
        unused_settings=("delimiter",),
    )
    monkeypatch.setitem(INPUT_FORMATS, "routes", entry)


def test_registered_format_is_detected_and_parsed(routes_format):
    assert read_rows(write_lines("routes.txt", ROUTE_LINES)).entries == ROUTE_ENTRIES


def test_registered_format_can_be_selected_by_name(routes_format):
    assert "routes" in get_format_names()
    # The detector does not accept a line without an arrow.
    actual = read_rows(write_lines("routes.txt", [*ROUTE_LINES, "help"]), format="routes")
    assert actual.entries == [*ROUTE_ENTRIES, {"help": 1}]


def test_registered_format_rejects_its_unused_settings(routes_format):
    with pytest.raises(InputError, match="delimiter does not apply to the format routes"):
        read_rows(write_lines("routes.txt", ROUTE_LINES), delimiter="comma")


@pytest.mark.parametrize("name", ["visits", "svmlight", "table", "events"])
def test_entry_names_importable_functions(name):
    entry = INPUT_FORMATS[name]
    assert callable(entry.load_parser())
    assert callable(entry.load_schema_inferrer())
    assert callable(entry.load_detector()) == (entry.detector is not None)
    assert callable(entry.load_sample_checker()) == (entry.sample_checker is not None)


def test_registry_imports_neither_numpy_nor_arrow():
    code = "import sys, beam_epca.formats; print(sorted({'numpy', 'pyarrow'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
