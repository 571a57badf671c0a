"""Fitting and scoring a PCollection of dicts, Beam rows or lists."""

from typing import NamedTuple

import apache_beam as beam
import numpy as np
import pytest

from beam_epca import FitEPCA, InputError, Model, ParseRows, Project, ReadVisits, RejectedLines
from tests.support.reading import collect_elements
from tests.support.reference import (
    assert_fits_table,
    assert_fits_visits,
    assert_scores,
    generate_table,
    generate_visits,
    to_dense_matrix,
    write_visits,
)

ROWS = generate_visits(0)
DATA = generate_table(0, rows=200, columns=3)
DATA[:40, 1] = np.nan
RECORDS = [
    {
        "user": index,
        "a": a,
        "b": None if np.isnan(b) else b,
        "c": c,
        "note": "x" if index > 150 else None,
    }
    for index, (a, b, c) in enumerate(DATA.tolist())
]


class User(NamedTuple):
    user: int
    sites: list[str]


def collect_with_small_blocks(build):
    """Return the elements of a pipeline that parses its records in many batches."""
    return collect_elements(build, epca_block_bytes=4_000)


def fit_and_project(elements, **settings):
    """Return the model, and the scores in the order of their numeric row ids."""

    def build(p):
        rows = p | beam.Create(elements)
        model = rows | FitEPCA(components=2, **settings)
        return (model, rows | Project(model)) | beam.Flatten()

    results = collect_with_small_blocks(build)
    (model,) = (result for result in results if isinstance(result, Model))
    blocks = [result for result in results if result is not model]
    ids = [int(value or 0) for block in blocks for value in block.table["row_id"].to_pylist()]
    return model, np.vstack([block.to_numpy() for block in blocks])[np.argsort(ids)]


@pytest.mark.parametrize("record_type", [dict, beam.Row])
@pytest.mark.slow
def test_numeric_fields_are_columns(record_type):
    model, scores = fit_and_project([record_type(**record) for record in RECORDS], id_column="user")
    assert_scores(scores, model, assert_fits_table(model, DATA, list("abc"), None, 2))


@pytest.mark.parametrize("record_type", [dict, beam.Row, User])
@pytest.mark.slow
def test_list_field_is_ids(record_type):
    elements = [record_type(user=index, sites=row) for index, row in enumerate(ROWS)]
    model, scores = fit_and_project(elements, id_column="user")
    assert_fits_visits(model, ROWS, None, 2)
    assert_scores(scores, model, to_dense_matrix(ROWS, model.names))
    assert_scores(
        model.transform([{"sites": row} for row in ROWS]), model, to_dense_matrix(ROWS, model.names)
    )


@pytest.mark.slow
def test_lists_and_vectors_need_no_field_names():
    assert_fits_visits(fit_and_project(ROWS)[0], ROWS, None, 2)
    assert_fits_table(fit_and_project(list(DATA))[0], DATA, list("123"), None, 2)


def test_events_are_grouped_by_user():
    events = [{"user": index, "site": site} for index, row in enumerate(ROWS) for site in row]

    def build(p):
        blocks = p | beam.Create(events) | ParseRows(user_column="user", item_column="site")
        return blocks | FitEPCA()

    assert_fits_visits(*collect_with_small_blocks(build), ROWS)


def test_project_scores_records_with_saved_model(cli):
    fit = cli("fit", write_visits("f", ROWS))
    row = [{"name": "ann", "visited": ROWS[0]}]
    (block,) = collect_with_small_blocks(
        lambda p: p | beam.Create(row) | Project("out/model", id_column="name")
    )
    np.testing.assert_allclose(block.to_numpy(), fit.scores[:1], atol=1e-6)
    assert block.table["row_id"].to_pylist() == ["ann"]


def test_text_in_a_numeric_field_is_rejected():
    records = [*RECORDS[:99], RECORDS[99] | {"a": "many"}, *RECORDS[100:]]
    parse_rows = ParseRows(id_column="user")
    (rejected,) = collect_with_small_blocks(
        lambda p: p | beam.Create(records) | parse_rows | RejectedLines()
    )
    assert '"a": "many"' in rejected["text"][0].as_py()


def test_blocks_without_type_hint_pass_through():
    write_visits("f", ROWS)
    (model,) = collect_with_small_blocks(
        lambda p: p | ReadVisits("f") | beam.Map(lambda block: [block].pop()) | FitEPCA()
    )
    assert_fits_visits(model, ROWS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("elements", "expected_message"),
    [
        (["a b", "c"], "ParseVisits"),
        ([{"a": 1.5}, {"b": "x"}], "same fields"),
        ([{"a": "x"}, {"a": "y"}], "no column holds numbers"),
        ([{"user_id": 5, "a": 0.5}, {"user_id": 3, "a": 1.5}], "id_column='user_id'"),
    ],
)
def test_unusable_records_are_rejected(elements, expected_message):
    with pytest.raises(InputError, match=expected_message):
        collect_with_small_blocks(lambda p: p | beam.Create(elements) | FitEPCA())
