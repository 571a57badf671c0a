"""The `evaluate` command and transform, compared with the same experiment in scikit-learn."""

import shlex

import apache_beam as beam
import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.decomposition import PCA
from sklearn.metrics import accuracy_score, balanced_accuracy_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC

from beam_epca import Evaluate
from tests.support.evaluation import compute_ranking_metrics, generate_split
from tests.support.reading import collect_elements
from tests.support.reference import generate_table, generate_visits, write_lines, write_visits

ROW_COUNT = 260
TRAIN_COUNT = 200
DATA = generate_table(0, ROW_COUNT, 9)[:, 1:]
NOISE = np.random.default_rng(1).normal(size=ROW_COUNT)
LABELS = np.where(DATA[:, 0] + DATA[:, 5] + NOISE > 2, "a", "b")
NAMES = [f"c{index}" for index in range(8)]
# The features of the training and test rows, centered on the training mean.
TRAIN, TEST = np.split(DATA - DATA[:TRAIN_COUNT].mean(axis=0), [TRAIN_COUNT])


def write_table(path, row_indices, names=NAMES, labels=LABELS):
    lines = [",".join(["y", *names])]
    for index in row_indices:
        lines.append(",".join([labels[index], *map(str, DATA[index, : len(names)])]))
    return write_lines(path, lines)


def write_train_arguments():
    """Write the training table, and return the arguments that evaluate it."""
    return "evaluate", write_table("train", range(TRAIN_COUNT)), "--label-column=y"


def compute_expected_accuracies(train, test):
    scale = train.var(axis=0).sum() ** -0.5
    accuracies = []
    for classifier in (KNeighborsClassifier(3), LinearSVC(class_weight="balanced")):
        predictions = classifier.fit(train * scale, LABELS[:TRAIN_COUNT]).predict(test * scale)
        accuracies.append(accuracy_score(LABELS[TRAIN_COUNT:], predictions))
        accuracies.append(balanced_accuracy_score(LABELS[TRAIN_COUNT:], predictions))
    return pytest.approx(accuracies)


def get_accuracies(result):
    return [result[key] for key in ("knn", "knn_balanced", "svm", "svm_balanced")]


def compute_pca_scores(variance, columns=slice(None)):
    """Return the training and test scores of scikit-learn's PCA of `columns`."""
    pca = PCA(variance).fit(TRAIN[:, columns])
    return pca.transform(TRAIN[:, columns]), pca.transform(TEST[:, columns])


def test_evaluate_with_test_file_matches_sklearn(cli):
    test_path = write_table("test", range(TRAIN_COUNT, ROW_COUNT))
    run = cli(
        *write_train_arguments(),
        *("--test", test_path, "--neighbours=3", "--variance=0.8", "--blocks=2"),
        *("--method=lda,variance", "--top=3", "--sweep-variance=0.5", "--sweep-entropy=0,99"),
    )
    results = run.summary["results"]
    baseline, pca, block, lda, selection, entropy_0, entropy_99, half_variance = results

    assert get_accuracies(baseline) == compute_expected_accuracies(TRAIN, TEST)
    train_scores, test_scores = compute_pca_scores(0.8)
    assert get_accuracies(pca) == compute_expected_accuracies(train_scores, test_scores)
    assert get_accuracies(entropy_0) == get_accuracies(pca)
    assert get_accuracies(half_variance) == compute_expected_accuracies(*compute_pca_scores(0.5))

    first_train, first_test = compute_pca_scores(0.8, slice(0, 4))
    second_train, second_test = compute_pca_scores(0.8, slice(4, 8))
    assert get_accuracies(block) == compute_expected_accuracies(
        np.hstack([first_train, second_train]), np.hstack([first_test, second_test])
    )

    normalized_variances = TRAIN.var(axis=0) / np.ptp(TRAIN, axis=0) ** 2
    top_columns = np.argsort(-normalized_variances)[:3]
    assert get_accuracies(selection) == compute_expected_accuracies(
        TRAIN[:, top_columns], TEST[:, top_columns]
    )

    # A fit that included the test rows would explain a different fraction.
    expected_fraction = PCA(0.8).fit(TRAIN).explained_variance_ratio_.sum()
    assert pca["variance_share"] == pytest.approx(expected_fraction)
    feature_counts = [result["k"] for result in (baseline, pca, lda, selection)]
    assert feature_counts == [8, train_scores.shape[1], 1, 3]
    assert pca["seconds"] > 0
    assert pca["peak_bytes"] > TRAIN.nbytes
    assert "lower --min-entropy" in entropy_99["error"]
    assert pq.read_table("out/results").to_pylist() == results
    assert "pca --min-entropy 99 was not run" in run.stdout
    assert f"{half_variance['svm_balanced']:.1%} |" in run.stdout.split("--variance 0.5")[1]


def test_reductions_are_fitted_without_held_out_rows(cli):
    rows = [[str(index % 2 * 2 - 1), f"unique{index}", f"class{index % 2}"] for index in range(100)]
    flags = "--format=visits", "--no-id", "--has-label", "--max-rows=40"
    summary = cli("evaluate", write_visits("visits", rows), *flags).summary
    assert (summary["rows_train"], summary["rows_taught"], summary["rows_test"]) == (80, 40, 10)
    # The 80 training rows have one unique id each, and there are 2 class ids.
    assert [(result["columns"], result["svm"]) for result in summary["results"]] == [(82, 1)] * 3


def test_evaluate_reads_label_files_and_sparse_values_with_a_dense_column(cli):
    lines = [f"0:{9 + index % 3} {1 + index % 2}:2 {3 + index % 60}:1.5" for index in range(120)]
    label_path = write_lines("labels", [index % 2 for index in range(120)])
    run = cli(
        *("evaluate", write_lines("train", lines), "--label-file", label_path),
        *("--test", write_lines("test", lines), "--test-label-file", label_path),
    )
    assert [result["svm"] for result in run.summary["results"]] == [1, 1, 1]


@pytest.mark.slow
def test_evaluate_transform_accepts_dict_rows():
    rows = [{"y": y, "x": list(x)} for y, x in zip(LABELS.tolist(), DATA, strict=True)]

    def build_pipeline(pipeline):
        test = pipeline | "Test" >> beam.Create(rows[TRAIN_COUNT:])
        train = pipeline | "Train" >> beam.Create(rows[:TRAIN_COUNT])
        return train | Evaluate(test, label_column="y", neighbours=3)

    (evaluation,) = collect_elements(build_pipeline)
    assert get_accuracies(evaluation["results"][0]) == compute_expected_accuracies(TRAIN, TEST)


@pytest.mark.parametrize(
    ("flag", "expected_message"),
    [
        ("--method=tsne", "--method must be one of"),
        ("--shrinkage=0.5", "add a method that uses it to --method\n"),
        ("--sweep-variance=a", "must be comma-separated numbers"),
        ("--sweep-components=1.5", "must be comma-separated integers"),
        ("--sweep-variance=95", "--variance must be a fraction"),
        ("--test-label-file=x", "--test-label-file needs --test"),
    ],
)
def test_evaluate_rejects_invalid_flag(cli, flag, expected_message):
    assert expected_message in cli.expect_error(*write_train_arguments(), flag)


@pytest.mark.slow
def test_evaluate_without_labels_prints_a_fit_command_that_repeats_the_best_trial(cli):
    train_rows, test_rows = generate_split()
    paths = []
    for name, rows in (("train.tsv", train_rows), ("test.tsv", [*test_rows, ["s1"]])):
        events = [f"u{index}\t{item}" for index, row in enumerate(rows) for item in row]
        paths.append(write_lines(name, ["who\twhat", *events]))
    run = cli(
        *("evaluate", paths[0], "--test", paths[1], "--delimiter=tab", "--user-column=who"),
        *("--item-column=what", "--components=40", "--weighting=degree", "--sweep-components=3"),
    )
    results = run.summary["results"]
    expected = compute_ranking_metrics(train_rows, test_rows, "degree", 3)
    assert [results[2]["recall_at_20"], results[2]["ndcg_at_20"]] == pytest.approx(expected)
    assert f"{expected[0]:.4f} |  {expected[1]:.4f} |" in run.stdout
    assert "1 test rows have no training row" in run.stdout
    assert "add --sweep-weighting" in run.stdout
    assert "--max-rows" not in run.stdout
    table = pq.read_table("out/results")
    assert table.to_pylist() == results
    assert table["value"].type == table["knn"].type == "double"
    assert run.summary["best"]["settings"] == {"components": 3, "weighting": "degree"}

    program, command, _, *flags = shlex.split(run.stdout.splitlines()[-1])
    assert (program, flags[:2]) == ("beam-epca", ["--delimiter", "tab"])
    fit = cli(command, paths[0], *flags, "--no-scores", output="fit")
    assert fit.summary["variance_share"] == pytest.approx(results[2]["variance_share"])
    assert "\nWeighting   degree\n" in fit.stdout


def test_evaluate_without_labels_says_when_max_rows_limits_the_sample(cli):
    path = write_visits("visits", generate_split()[0])
    flags = "--format=visits", "--no-label", "--no-id", "--max-rows=10", "--sweep-weighting=log"
    run = cli("evaluate", path, *flags)
    assert "20 ids of 10 of the 120 training rows (a sample of 36 rows; see --max" in run.stdout
    assert "add --sweep-weighting" not in run.stdout


@pytest.mark.slow
def test_evaluate_rejects_test_set_with_missing_column(cli):
    test_path = write_table("test", range(9), NAMES[:7])
    assert "no column 'c7'" in cli.expect_error(*write_train_arguments(), "--test", test_path)


def test_evaluate_rejects_test_set_with_disjoint_labels(cli):
    test_path = write_table("test", range(9), labels=["A"] * 9)
    assert "no value in common" in cli.expect_error(*write_train_arguments(), "--test", test_path)


def test_evaluate_rejects_too_few_rows(cli):
    path = write_lines("small", ["y,a,b", "p,1.5,2", "q,2,1"])
    message = cli.expect_error("evaluate", path, "--label-column=y")
    assert "provide more rows, or increase --max-rows" in message


def test_evaluate_rejects_output_directory_of_a_fit(cli):
    cli("fit", write_visits("visits", generate_visits(0)))
    assert "holds a fit" in cli.expect_error(*write_train_arguments())
