"""Reading event logs, and grouping their events by user."""

from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_epca import InputError, Model
from tests.support.reading import read_rows
from tests.support.reference import (
    assert_fits_visits,
    assert_scores,
    to_dense_matrix,
    write_lines,
    write_visits,
)

USER_COUNT = 60
# The indices of an event's fields.
USER, ITEM, WEIGHT, TIME = range(4)
HEADER = "who,what,n,when"
COLUMN_SETTINGS = {"user_column": "who", "item_column": "what"}


def generate_events():
    draws = np.random.default_rng(0).integers([USER_COUNT, 25, 4], size=(900, 3))
    events = []
    for index, (user, item, weight) in enumerate(draws):
        # The repetition gives user ids of different lengths.
        user_id = f"user{user}" * (1 + user % 3)
        events.append((user_id, f"i{item}", int(weight), 1_700_000_000 + index))
    return events


EVENTS = generate_events()


def write_events(header=None, fields=(USER, ITEM, WEIGHT, TIME), delimiter=","):
    lines = [delimiter.join(str(event[field]) for field in fields) for event in EVENTS]
    if header:
        lines.insert(0, header)
    return write_lines("input", lines)


def compute_expected_rows(aggregation):
    """Return each user's nonzero entries. `aggregation` is "binary", "count" or "weight"."""
    totals_by_user = defaultdict(Counter)
    for user, item, weight, _ in EVENTS:
        if aggregation == "binary":
            totals_by_user[user][item] = 1
        elif aggregation == "count":
            totals_by_user[user][item] += 1
        else:
            totals_by_user[user][item] += weight
    return {
        user: {item: total for item, total in totals.items() if total}
        for user, totals in totals_by_user.items()
    }


def assert_user_rows(actual, aggregation="binary"):
    assert len(actual.ids) == USER_COUNT
    assert dict(zip(actual.ids, actual.entries, strict=True)) == compute_expected_rows(aggregation)
    assert set(actual.lines) == {None}


@pytest.mark.parametrize(("bucket_events", "max_buckets"), [(10**6, 32), (100, 32), (60, 2)])
@pytest.mark.parametrize(
    ("settings", "aggregation"),
    [({}, "binary"), ({"counts": True}, "count"), ({"weight_column": "n"}, "weight")],
)
@pytest.mark.slow
def test_grouping_is_independent_of_bucket_count(settings, aggregation, bucket_events, max_buckets):
    options = {
        "epca_block_bytes": 4000,
        "epca_bucket_events": bucket_events,
        "epca_max_buckets": max_buckets,
    }
    actual = read_rows(write_events(HEADER), options=options, **COLUMN_SETTINGS, **settings)
    assert_user_rows(actual, aggregation)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "fields", "aggregation"),
    [
        (None, (USER, ITEM), "binary"),
        (None, (USER, ITEM, TIME), "binary"),
        (None, (USER, ITEM, WEIGHT, TIME), "weight"),
        ("user,item", (USER, ITEM), "binary"),
        ("Time,ItemId,session_id", (TIME, ITEM, USER), "binary"),
        ("user,item,count", (USER, ITEM, WEIGHT), "weight"),
        ("time,user,item,rating", (TIME, USER, ITEM, WEIGHT), "weight"),
    ],
)
def test_event_log_requires_only_the_format_setting(header, fields, aggregation):
    path = write_events(header, fields)
    with pytest.raises(InputError, match="format='events'"):
        read_rows(path)
    assert_user_rows(read_rows(path, format="events"), aggregation)


@pytest.mark.parametrize(
    ("header", "expected_setting"),
    [(HEADER, "user_column"), ("user,item,page no,t", "weight_column")],
)
def test_ambiguous_column_roles_require_a_setting(header, expected_setting):
    with pytest.raises(InputError, match=expected_setting):
        read_rows(write_events(header), format="events")


def test_header_is_not_read_as_an_event():
    lines = [f"{user} {item}" for user, item, *_ in EVENTS]
    header = "who what"
    path = write_lines("input", ["Clicks of the day", header, *lines[:400], header, *lines[400:]])
    assert_user_rows(read_rows(path, **COLUMN_SETTINGS))
    with pytest.raises(InputError, match="header=True"):
        read_rows(write_events(header, (USER, ITEM), " "), user_column=1, item_column=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "expected_reason"),
    [(",i1,1,5", "no user"), ("u,,1,5", "no item"), ("u,i1,,5", "column n"), ("u,i1", "4 fields")],
)
def test_reader_rejects_only_the_invalid_event(line, expected_reason):
    path = write_events(HEADER)
    with open(path, "a") as file:
        file.write(line)
    actual = read_rows(path, **COLUMN_SETTINGS, weight_column="n")
    (rejected,) = actual.rejected
    assert (rejected["line"], rejected["text"]) == (902, line)
    assert expected_reason in rejected["reason"]
    assert_user_rows(actual, "weight")


@pytest.mark.slow
@pytest.mark.parametrize("weight", ["", "n/a", "inf", "about 3"])
def test_invalid_first_event_is_not_read_as_a_header(weight):
    path = write_events(f"user,item,count\nuser7,i1,{weight}", (USER, ITEM, WEIGHT))
    actual = read_rows(path, format="events")
    assert [record["line"] for record in actual.rejected] == [2]
    assert_user_rows(actual, "weight")


def test_numeric_field_after_the_time_requires_weight_column():
    with pytest.raises(InputError, match=r"weight_column='?4"):
        read_rows(write_events(None, (USER, ITEM, TIME, WEIGHT)), format="events")


def test_parquet_events_give_one_label_per_user():
    users, items, weights, _ = zip(*EVENTS, strict=True)
    labels = [user[-1] if weight else None for user, weight in zip(users, weights, strict=True)]
    table = pa.table({"who": pa.array(users).dictionary_encode(), "what": items, "group": labels})
    pq.write_table(table, "input", row_group_size=100)
    actual = read_rows("input", **COLUMN_SETTINGS, label_column="group")
    assert_user_rows(actual)
    assert actual.labels == [user[-1] for user in actual.ids]


@pytest.mark.slow
def test_model_fitted_on_events_projects_events_and_visits(cli):
    path = write_events(HEADER)
    fit_run = cli("fit", path, "--user-column", "who", "--item-column", "what", output="fit")
    expected_rows = compute_expected_rows("binary")
    visit_rows = [list(expected_rows[user]) for user in fit_run.table["row_id"].to_pylist()]
    model = Model.load("fit/model")
    assert_fits_visits(model, visit_rows)
    assert_scores(fit_run.scores, model, to_dense_matrix(visit_rows, model.names))
    assert fit_run.table["source"].null_count == USER_COUNT

    reordered_path = write_events("what;who", (ITEM, USER), ";")
    assert cli("project", reordered_path, "--model", "fit/model").table == fit_run.table
    visit_path = write_visits("visits", visit_rows)
    visit_run = cli("project", visit_path, "--model", "fit/model", "--format", "visits")
    np.testing.assert_allclose(visit_run.scores, fit_run.scores, atol=1e-5)
