"""Execute the task guides on a click log with planted groups, and check their results."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_epca import Model
from tests.support.containers import format_request, write_parquet
from tests.support.manual import DOCS_DIRECTORY, run_page
from tests.support.reference import generate_visits, read_scores, write_compressed, write_lines

pytestmark = pytest.mark.usefixtures("single_worker")

GROUP_COUNT = 6
ITEMS_PER_GROUP = 60
# The guides name the items 24409 and 38115, which both belong to group 0.
GROUP_ITEMS = np.array(
    ["24409", "38115", *(f"{index:04d}" for index in range(2, GROUP_COUNT * ITEMS_PER_GROUP))]
).reshape(GROUP_COUNT, ITEMS_PER_GROUP)
# With pandas' default parsing, "7" would collide with "007", and "NA" would be a missing value.
USER_IDS = [*(f"{index:03d}" for index in range(598)), "7", "NA"]
NEW_USER_IDS = [f"{index:05d}" for index in range(60)]
GROUP_BY_USER = {
    user_id: index % GROUP_COUNT for index, user_id in enumerate(USER_IDS + NEW_USER_IDS)
}


def generate_clicks(seed, user_ids):
    """Return shuffled (user, item) pairs, including repeated ones.

    A user has 30 clicks within their group, four on any group's items, one on an item that every
    user has, and one on an item that no other user has.
    """
    random = np.random.default_rng(seed)
    clicks = []
    for user_id in user_ids:
        group_items = random.choice(GROUP_ITEMS[GROUP_BY_USER[user_id]], 30).tolist()
        noise_items = random.choice(GROUP_ITEMS.ravel(), 4).tolist()
        items = [*group_items, *noise_items, "home", f"rare{user_id}"]
        clicks += [(user_id, item) for item in items]
    return [clicks[index] for index in random.permutation(len(clicks))]


def write_clicks(path, clicks):
    """Write a log that has an extra column, and padding around the ids of every tenth line."""
    lines = [
        f"{user_id},{item},web" if index % 10 else f"{user_id} ,{item} ,web"
        for index, (user_id, item) in enumerate(clicks)
    ]
    write_lines(path, ["user,item,device", *lines])


def get_label(user_id):
    return f"{GROUP_BY_USER[user_id]:02d}"


def compute_label_accuracy(predictions):
    return np.mean([label == get_label(user_id) for user_id, label in predictions.items()])


@pytest.fixture
def items_by_user():
    """The set of each user's items in clicks.csv, which also has one line without an item."""
    clicks = generate_clicks(0, USER_IDS)
    write_clicks("clicks.csv", [*clicks, ("007", "")])
    item_sets = {user_id: set() for user_id in USER_IDS}
    for user_id, item in clicks:
        item_sets[user_id].add(item)
    return item_sets


@pytest.mark.slow
@pytest.mark.usefixtures("items_by_user")
def test_classify_guide_predicts_planted_groups(cli):
    write_clicks("new_clicks.csv", generate_clicks(1, NEW_USER_IDS))
    labeled_ids = USER_IDS[:100] + USER_IDS[-200:]
    # The last labeled user is not in the log.
    label_lines = [f"{user_id},{get_label(user_id)}" for user_id in labeled_ids] + ["absent,00"]
    write_lines("labels.csv", ["user,label", *label_lines])

    namespace = run_page(DOCS_DIRECTORY / "classify.md", cli)

    train_ids = list(namespace["y_train"].index)
    test_ids = list(namespace["y_test"].index)
    assert sorted(train_ids + test_ids) == sorted(labeled_ids)
    predictions = namespace["predictions"]
    assert sorted(predictions.index) == sorted(USER_IDS)
    assert compute_label_accuracy(predictions) > 0.95
    assert namespace["accuracy"] == pytest.approx(compute_label_accuracy(predictions[test_ids]))
    assert namespace["baseline_accuracy"] < 0.3
    assert sorted(namespace["new_predictions"].index) == NEW_USER_IDS
    assert compute_label_accuracy(namespace["new_predictions"]) > 0.95
    assert namespace["label"] == "00"


def test_segment_guide_reports_exact_size_reach_and_lift(cli, items_by_user):
    namespace = run_page(DOCS_DIRECTORY / "segment.md", cli)

    segment_by_user = namespace["segments"].to_dict()
    overall_counts = Counter(item for items in items_by_user.values() for item in items)
    matched_groups = set()
    for segment in range(GROUP_COUNT):
        user_ids = [user_id for user_id in USER_IDS if segment_by_user[user_id] == segment]
        (group,) = {GROUP_BY_USER[user_id] for user_id in user_ids}
        matched_groups.add(group)
        counts = Counter(item for user_id in user_ids for item in items_by_user[user_id])
        measures = {}
        for item, count in counts.items():
            reach = count / len(user_ids)
            lift = count * len(USER_IDS) / (len(user_ids) * overall_counts[item])
            if reach >= 0.05:
                measures[item] = (lift, reach)

        actual = namespace["top_items"].query(f"segment == {segment}")
        assert namespace["segment_sizes"][segment] == len(user_ids)
        assert actual["size"].tolist() == [len(user_ids)] * 3
        assert set(actual["item"]) <= set(GROUP_ITEMS[group])
        actual_measures = actual[["lift", "reach"]].to_numpy()
        item_measures = [measures[item] for item in actual["item"]]
        np.testing.assert_allclose(actual_measures, item_measures, atol=1e-6)
        best_measures = sorted(measures.values(), reverse=True)[:3]
        np.testing.assert_allclose(actual_measures, best_measures, atol=1e-6)
    assert len(matched_groups) == GROUP_COUNT


def assert_look_alikes_match_brute_force(look_alikes, seed_id):
    table, scores = read_scores("users/scores")
    user_ids = table["row_id"].to_pylist()
    unit_scores = scores / np.linalg.norm(scores, axis=1, keepdims=True)
    cosines = dict(zip(user_ids, unit_scores @ unit_scores[user_ids.index(seed_id)], strict=True))
    del cosines[seed_id]
    expected_ids = sorted(cosines, key=cosines.get, reverse=True)[:10]

    actual = look_alikes[look_alikes["seed"] == seed_id]
    assert actual["user"].tolist() == expected_ids
    expected_cosines = [cosines[user_id] for user_id in expected_ids]
    np.testing.assert_allclose(actual["similarity"], expected_cosines, atol=1e-5)
    assert {GROUP_BY_USER[user_id] for user_id in expected_ids} == {GROUP_BY_USER[seed_id]}


@pytest.mark.slow
def test_recommend_guide_finds_items_and_users_of_the_same_group(cli, items_by_user):
    namespace = run_page(DOCS_DIRECTORY / "recommend.md", cli)

    baseline, *results = json.loads(Path("evaluation/summary.json").read_text())["results"]
    assert sorted(result["k"] for result in results) == [16, 64, 128]
    assert max(result["recall_at_20"] for result in results) > 3 * baseline["recall_at_20"]

    recommendations = namespace["recommendations"]
    assert sorted(recommendations.index) == sorted(USER_IDS)
    in_group_count = 0
    for user_id, items in recommendations.items():
        assert len(set(items) - items_by_user[user_id]) == 10
        in_group_count += len(set(items) & set(GROUP_ITEMS[GROUP_BY_USER[user_id]]))
    assert in_group_count > 0.95 * 10 * len(USER_IDS)

    candidate_items = set(GROUP_ITEMS[0]) - {"24409"}
    assert len(set(namespace["items"]) & (candidate_items - {"38115"})) == 5
    assert len({item for item, _ in namespace["similar_items"]} & candidate_items) == 5
    for seed_id in ("007", "042"):
        assert_look_alikes_match_brute_force(namespace["look_alikes"], seed_id)


def test_web_log_guide_joins_each_user_to_their_scores(cli):
    rows = generate_visits(0, 60)
    lines = [
        format_request("203.0.113.7", f"/topic/{item}/8?page=2", user)
        for user, row in enumerate(rows, 1_000)
        for item in row
    ]
    lines += [format_request("203.0.113.7", "/topic/s1/8"), format_request("::1", "/", 1_000)]
    write_lines("access.log", lines)
    write_compressed("access.log.1.gz", "\n".join(lines).encode())
    write_parquet("users.parquet", user_id=range(1_000, 1_070), plan=["free"] * 70)
    joined = run_page(DOCS_DIRECTORY / "web-logs.md", cli)["joined"].fetchall()

    user_ids, _, scores = zip(*sorted(joined), strict=True)
    assert user_ids == tuple(range(1_000, 1_060))
    expected = Model.load("out/model").transform(
        [[f"topic/{item}" for item in row] for row in rows]
    )
    np.testing.assert_allclose(scores, expected, atol=1e-6)
    assert pq.read_schema(next(Path("scored/scores").iterdir())).field("user").type == pa.int64()
