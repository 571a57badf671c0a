"""Measure the quality and the time of recommendations and of embeddings, on public data."""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import mean, median

import numpy as np
import pyarrow.parquet as pq
from sklearn.model_selection import StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier

from benchmarks.quality_peer import TOP_N
from benchmarks.run import add_data_argument
from benchmarks.timing import (
    BEAM_EPCA_ARGV,
    DATA_DIRECTORY,
    compute_median_seconds,
    measure_process,
    set_up_benchmark,
)

PEER_SCRIPT = Path(__file__).with_name("quality_peer.py")
# The training file and the test file of each data set without labels.
SPLITS = {
    "gowalla": ("gowalla-train.txt", "gowalla.txt"),
    "yelp2018": ("yelp2018-train.txt", "yelp2018-test.txt"),
}
RECOMMENDATION_COMPONENTS = 512
ALS_FACTOR_COUNTS = (128, 512)
CLASSIFICATION_COMPONENTS = 64
FOLD_COUNT = 5
NEIGHBOR_COUNT = 15


def score_recommendations(test_path: Path, output_directory: Path) -> dict[str, float]:
    """Return the mean recall and NDCG over the users that have test items."""
    table = pq.read_table(output_directory / "scores", columns=["row_id", "recommendations"])
    lists_by_user = dict(zip(map(int, table[0].to_pylist()), table[1].to_pylist(), strict=True))
    discounts = 1 / np.log2(np.arange(TOP_N) + 2)
    recalls = []
    gains = []
    for line in test_path.read_text().splitlines():
        user, *test_items = map(int, line.split())
        if test_items:
            is_hit = np.isin(list(map(int, lists_by_user[user])), test_items)
            recalls.append(is_hit.sum() / len(test_items))
            gains.append(discounts[is_hit].sum() / discounts[: len(test_items)].sum())
    return {"recall": mean(recalls), "ndcg": mean(gains)}


def compare_recommenders(train_path: Path, test_path: Path, repeat_count: int) -> Iterator[str]:
    """Yield one table row for each recommender."""
    fit_argv = *BEAM_EPCA_ARGV, "fit", train_path, "--has-id", f"--top-n={TOP_N}"
    fit_argv += (f"--components={RECOMMENDATION_COMPONENTS}",)
    cases = {"most popular": (PEER_SCRIPT, "popular", 0, train_path)}
    for factor_count in ALS_FACTOR_COUNTS:
        cases[f"ALS, k = {factor_count}"] = (PEER_SCRIPT, "als", factor_count, train_path)
    for weighting in ("none", "degree"):
        name = f"`{weighting}`, k = {RECOMMENDATION_COMPONENTS}"
        cases[name] = (*fit_argv, f"--weighting={weighting}", "--output")
    inspect_output = partial(score_recommendations, test_path)
    for name, argv in cases.items():
        runs = [measure_process(*argv, inspect_output=inspect_output) for _ in range(repeat_count)]
        summary = runs[0].summary
        metrics = f"recall {summary['recall']:.4f}, NDCG {summary['ndcg']:.4f}"
        yield f"{name} | {metrics} | {compute_median_seconds(runs):.1f} s"


def read_score_matrix(output_directory: Path) -> dict[str, np.ndarray]:
    return {"matrix": np.array(pq.read_table(output_directory / "scores")["scores"].to_pylist())}


def compute_product_scores(
    weighting: str, train_path: Path, test_path: Path
) -> tuple[np.ndarray, float]:
    """Return the scores of both files, and the seconds of `fit` and `project` together."""
    model_directory = train_path.with_name(f"model-{weighting}")

    def keep_model(output_directory: Path) -> dict[str, np.ndarray]:
        shutil.copytree(output_directory / "model", model_directory, dirs_exist_ok=True)
        return read_score_matrix(output_directory)

    flags = f"--weighting={weighting}", f"--components={CLASSIFICATION_COMPONENTS}", "--output"
    fit_run = measure_process(*BEAM_EPCA_ARGV, "fit", train_path, *flags, inspect_output=keep_model)
    project_argv = *BEAM_EPCA_ARGV, "project", test_path, "--model", model_directory, "--output"
    project_run = measure_process(*project_argv, inspect_output=read_score_matrix)
    scores = np.vstack([fit_run.summary["matrix"], project_run.summary["matrix"]])
    return scores, fit_run.seconds + project_run.seconds


def compute_peer_scores(train_path: Path, test_path: Path) -> tuple[np.ndarray, float]:
    argv = PEER_SCRIPT, "tfidf-svd", CLASSIFICATION_COMPONENTS, train_path, test_path
    run = measure_process(*argv, inspect_output=read_score_matrix)
    return run.summary["matrix"], run.seconds


def compare_embeddings(path: Path) -> Iterator[str]:
    """Yield one table row for each embedding of a labeled svmlight file, cross-validated."""
    lines = np.array(path.read_text().splitlines(), object)
    labels = np.array([line.split(maxsplit=1)[0] for line in lines])
    cases = {
        "TF-IDF + TruncatedSVD": compute_peer_scores,
        "`none`": partial(compute_product_scores, "none"),
        "`tfidf`": partial(compute_product_scores, "tfidf"),
    }
    accuracies = {name: [] for name in cases}
    durations = {name: [] for name in cases}
    folds = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0).split(lines, labels)
    with tempfile.TemporaryDirectory(dir=DATA_DIRECTORY) as directory:
        train_path = Path(directory, "train.svm")
        test_path = Path(directory, "test.svm")
        for train_indices, test_indices in folds:
            train_path.write_text("\n".join(lines[train_indices]))
            test_path.write_text("\n".join(lines[test_indices]))
            for name, compute_scores in cases.items():
                scores, seconds = compute_scores(train_path, test_path)
                train_scores, test_scores = np.split(scores, [len(train_indices)])
                classifier = KNeighborsClassifier(NEIGHBOR_COUNT, metric="cosine")
                classifier.fit(train_scores, labels[train_indices])
                accuracies[name].append(classifier.score(test_scores, labels[test_indices]))
                durations[name].append(seconds)
    for name in cases:
        yield f"{name} | accuracy {mean(accuracies[name]):.4f} | {median(durations[name]):.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_argument(parser)
    arguments = set_up_benchmark(parser, [*SPLITS, "news20"])
    print("| data | method | quality | time |\n|---|---|---|--:|")
    for name in arguments.names:
        if name in SPLITS:
            paths = [arguments.data / file_name for file_name in SPLITS[name]]
            rows = compare_recommenders(*paths, arguments.repeats)
        else:
            rows = compare_embeddings(arguments.data / "news20.svm")
        for row in rows:
            print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
