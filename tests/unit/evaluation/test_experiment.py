"""Both tasks of `evaluate`, run without a pipeline and compared with dense references."""

import sys

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.neighbors import KNeighborsClassifier

from beam_epca import InputError
from beam_epca.data.store import IN_MEMORY_STORE
from beam_epca.evaluation import trials
from beam_epca.evaluation.experiment import run_experiment
from beam_epca.evaluation.results import describe_best, format_best_command, format_trial_name
from beam_epca.evaluation.settings import EvaluateSettings
from beam_epca.field_groups import extract_settings
from beam_epca.method_settings import MethodSettings
from beam_epca.settings import FitSettings
from tests.support.blocks import add_labels, build_dense_block, build_sparse_block, shard_rows
from tests.support.evaluation import build_keyed_block, compute_ranking_metrics, generate_split

TRAIN_ROWS, TEST_ROWS = generate_split()
TEST_ROWS[1].append("unknown")
LABELS = np.arange(160) % 4
RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(RNG.gamma(2, 0.5, (4, 12))[LABELS] * RNG.gamma(3, 1, (160, 1)))


def evaluate(blocks, test_blocks=None, /, **keywords):
    source = type("Keywords", (), keywords)
    classes = EvaluateSettings, MethodSettings, FitSettings
    settings = [extract_settings(source, settings_class) for settings_class in classes]
    return run_experiment(blocks, test_blocks, *settings, IN_MEMORY_STORE)


def build_blocks(rows):
    lines = [" ".join([f"u{index}", *row]) for index, row in enumerate(rows)]
    return shard_rows(lines, np.random.default_rng(len(rows[1])), build_keyed_block)


def build_labeled_blocks(data, labels=LABELS):
    return [add_labels(build_sparse_block)(list(zip(*data.T, labels, strict=True)))]


def get_metrics(result):
    return pytest.approx([result["recall_at_20"], result["ndcg_at_20"]])


def test_recommendation_metrics_match_dense_reference():
    evaluation = evaluate(
        build_blocks(TRAIN_ROWS),
        build_blocks(TEST_ROWS),
        components=3,
        sweep_weighting=["none", "degree"],
        sweep_components=[3, 30],
    )
    baseline, *results = evaluation["results"]
    assert baseline["method"] == "popular"
    assert compute_ranking_metrics(TRAIN_ROWS, TEST_ROWS) == get_metrics(baseline)
    grid = [("none", 3), ("none", 30), ("degree", 3), ("degree", 30)]
    assert [(result["weighting"], result["value"]) for result in results] == grid
    expected = [compute_ranking_metrics(TRAIN_ROWS, TEST_ROWS, *setting) for setting in grid]
    assert expected == list(map(get_metrics, results))
    assert evaluation["best"]["result_index"] == 1 + expected.index(max(expected))

    known_names = {name for row in TRAIN_ROWS for name in row}
    test_names = [name for row in TEST_ROWS for name in row]
    assert evaluation["ids_held_out"] == len(test_names)
    assert evaluation["ids_unknown"] == sum(name not in known_names for name in test_names)


def test_recommendation_with_fewer_than_20_columns_counts_padding_as_no_hit():
    train_rows = [["a", "b"], ["a"], ["b", "c"], ["c"], ["a", "c"]]
    test_rows = [["c"], ["b", "new"], ["a"], ["new"], ["b"]]
    evaluation = evaluate(build_blocks(train_rows), build_blocks(test_rows), components=1)
    baseline, pca = evaluation["results"]
    assert compute_ranking_metrics(train_rows, test_rows) == get_metrics(baseline)
    assert pca["recall_at_20"] == pytest.approx(3.5 / 5)


def test_only_labeled_rows_need_sklearn(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "sklearn"]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setitem(sys.modules, "beam_epca.evaluation.classifiers", None)
    evaluation = evaluate(build_blocks(TRAIN_ROWS), components=3, methods="block", blocks=2)
    actual = [(result["method"], result["error"]) for result in evaluation["results"]]
    assert actual == [("popular", None), ("pca", None), ("block", None)]
    with pytest.raises(InputError, match="needs scikit-learn for labeled rows"):
        evaluate(build_labeled_blocks(COUNTS))


def test_description_says_whether_baseline_beat_every_setting():
    blocks = build_blocks(TRAIN_ROWS), build_blocks(TEST_ROWS)
    overfitted = describe_best(evaluate(*blocks, components=70))
    assert overfitted[0] == "The baseline (the most popular ids) beat every setting."
    assert "beat" not in " ".join(describe_best(evaluate(*blocks, components=3)))


def test_settings_of_two_sweeps_are_fitted_once(monkeypatch):
    fitted_settings = []
    fit_model = trials.fit_model

    def record_fit(blocks, context):
        fitted_settings.append(context.settings)
        return fit_model(blocks, context)

    monkeypatch.setattr(trials, "fit_model", record_fit)
    evaluation = evaluate(
        build_blocks(TRAIN_ROWS),
        variance=0.5,
        sweep_variance=[0.5],
        sweep_weighting=["none", "log", "log"],
    )
    assert list(map(format_trial_name, evaluation["results"][1:])) == [
        "pca --variance 0.5",
        "pca --weighting none",
        "pca --weighting log",
    ]
    assert [settings.weighting for settings in fitted_settings] == ["none", "log"]


def test_weighted_baseline_and_trial_match_sklearn():
    train, test = np.split(COUNTS, [100])
    evaluation = evaluate(
        build_labeled_blocks(train, LABELS[:100]),
        build_labeled_blocks(test, LABELS[100:]),
        weighting="tfidf",
        components=2,
    )

    def compute_accuracy(transform):
        knn = KNeighborsClassifier().fit(transform(train), LABELS[:100])
        return pytest.approx(knn.score(transform(test), LABELS[100:]))

    def apply_tfidf(data):
        return TfidfTransformer().fit(np.log1p(train)).transform(np.log1p(data)).toarray()

    pca = PCA(2).fit(apply_tfidf(train))
    baseline, result, _ = evaluation["results"]
    assert (baseline["weighting"], result["weighting"]) == ("tfidf", "tfidf")
    assert baseline["knn"] == compute_accuracy(apply_tfidf) != compute_accuracy(np.asarray)
    assert result["knn"] == compute_accuracy(lambda data: pca.transform(apply_tfidf(data)))
    assert result["variance_share"] == pytest.approx(pca.explained_variance_ratio_.sum())


def test_failed_weighting_is_recorded_and_never_best():
    blocks = build_labeled_blocks(COUNTS - 1)
    assert evaluate(blocks, weighting="tfidf")["best"] is None
    evaluation = evaluate(blocks, weighting="tfidf", sweep_weighting=["none"])
    *failures, _ = evaluation["results"]
    assert all("negative" in result["error"] for result in failures)
    assert format_best_command(evaluation) == "beam-epca fit INPUT"
    assert "baseline" not in " ".join(describe_best(evaluation))


def test_best_selection_is_a_select_command():
    # PCA keeps the noise column, which has the most variance.
    data = np.column_stack([LABELS % 2 + 1, np.random.default_rng(1).uniform(1, 99, len(LABELS))])
    blocks = build_labeled_blocks(data, LABELS % 2)
    keywords = {"components": 1, "blocks": 1, "max_restarts": 9, "min_count": 2, "top": 1}
    command = format_best_command(evaluate(blocks, methods="target", **keywords))
    assert command == "beam-epca select INPUT --method target --top 1 --min-count 2"


@pytest.mark.parametrize(
    ("keywords", "expected_message"),
    [
        ({"neighbours": 3}, "^neighbours has no effect on recommendations"),
        ({"whiten": True}, "^whiten has no effect on recommendations"),
        ({"methods": ["kernel"]}, "'kernel' cannot make; remove it from methods"),
        ({"blocks": 2}, "^blocks applies to none of the methods"),
    ],
)
def test_unlabeled_rows_reject_setting_without_effect(keywords, expected_message):
    with pytest.raises(InputError, match=expected_message):
        evaluate(build_blocks(TRAIN_ROWS), **keywords)


def test_unlabeled_table_is_rejected():
    with pytest.raises(InputError, match="table of measurements, which has no ids to hold out"):
        evaluate([build_dense_block(list(map(tuple, COUNTS)))])


def test_partly_labeled_input_is_rejected():
    labeled = [build_keyed_block(["u0 x s1", "u1 y s2"], has_label=True)]
    with pytest.raises(InputError, match="a label in every row, and 120 have none"):
        evaluate(build_blocks(TRAIN_ROWS) + labeled)
    with pytest.raises(InputError, match="have labels, and the training rows have none"):
        evaluate(build_blocks(TRAIN_ROWS), labeled)
