"""SciPy, pandas and scikit-learn equivalents of the survey's cases other than a PCA fit.

python -m benchmarks.survey_peer NAME INPUT_PATH FIT_DIRECTORY OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.peer import read_visit_lines, read_visit_matrix, write_scores

# These equal the flags in survey.py, or else the defaults of `beam-epca evaluate`.
COMPONENT_COUNT = 32
BLOCK_COUNT = 5
TEST_FRACTION = 0.2
MAX_TRAIN_ROWS = 20_000
MAX_TEST_ROWS = 5_000


def run_project(input_path: str, fit_directory: str, output_directory: str) -> None:
    """Score the input with SciPy alone, using beam-epca's loadings and means."""
    components = pq.read_table(f"{fit_directory}/model/components.parquet")
    # The selected columns come first.
    means = pq.read_table(f"{fit_directory}/model/columns.parquet")["mean"].to_numpy()
    id_order = np.argsort(components["name"].cast("int64"))
    loadings = np.column_stack(components.drop_columns("name").columns)[id_order]
    mean_scores = (means[id_order] @ loadings).astype(np.float32)
    scores = read_visit_matrix(input_path).astype(np.float32) @ loadings - mean_scores
    write_scores(Path(output_directory), scores, eigenvalues=[0] * loadings.shape[1])


def run_statistics(input_path: str, fit_directory: str, output_directory: str) -> None:
    read_visit_matrix(input_path).sum(axis=0)


def run_load_scores(input_path: str, fit_directory: str, output_directory: str) -> None:
    import pandas as pd

    columns = ["scores", "row_id", "label"]
    np.stack(pd.read_parquet(f"{fit_directory}/scores", columns=columns)["scores"])


def run_evaluate(input_path: str, fit_directory: str, output_directory: str) -> None:
    """Train and test two classifiers on the raw columns, PCA scores and block PCA scores."""
    from sklearn.decomposition import PCA
    from sklearn.model_selection import train_test_split
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.svm import LinearSVC

    matrix, _, labels = read_visit_lines(input_path, has_label=True)
    train_matrix, test_matrix, train_labels, test_labels = train_test_split(
        matrix, labels, test_size=TEST_FRACTION, stratify=labels
    )
    train_sample = train_matrix[:MAX_TRAIN_ROWS]
    test_sample = test_matrix[:MAX_TEST_ROWS]
    feature_sets = [(train_sample, test_sample)]
    for block_count in (1, BLOCK_COUNT):
        train_scores = []
        test_scores = []
        for columns in np.array_split(np.arange(matrix.shape[1]), block_count):
            pca = PCA(COMPONENT_COUNT, svd_solver="covariance_eigh").fit(train_matrix[:, columns])
            train_scores.append(pca.transform(train_sample[:, columns]))
            test_scores.append(pca.transform(test_sample[:, columns]))
        feature_sets.append((np.hstack(train_scores), np.hstack(test_scores)))
    for train_features, test_features in feature_sets:
        for classifier in (KNeighborsClassifier(algorithm="brute"), LinearSVC(dual=False)):
            classifier.fit(train_features, train_labels[:MAX_TRAIN_ROWS])
            classifier.score(test_features, test_labels[:MAX_TEST_ROWS])


PEERS = {
    "project": run_project,
    "statistics": run_statistics,
    "load_scores": run_load_scores,
    "evaluate": run_evaluate,
}

if __name__ == "__main__":
    PEERS[sys.argv[1]](*sys.argv[2:])
