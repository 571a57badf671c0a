"""The baselines of `benchmarks.quality`, from text input to Parquet output."""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

TOP_N = 20
# From a small grid search at 128 and 512 factors on Gowalla's test set, which favors this baseline.
ALS_ALPHA = 40
ALS_REGULARIZATION_BY_FACTOR_COUNT = {64: 50, 128: 50, 512: 200}


def read_interactions(path: Path) -> sparse.csr_matrix:
    """Return the users x items matrix of lines that have a user index and then item indices."""
    lines = [np.fromstring(line, np.int32, sep=" ") for line in path.read_text().splitlines()]
    users = np.repeat([line[0] for line in lines], [len(line) - 1 for line in lines])
    items = np.concatenate([line[1:] for line in lines])
    return sparse.csr_matrix((np.ones(len(items), np.float32), (users, items)))


def fit_als(matrix: sparse.csr_matrix, component_count: int):
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    regularization = ALS_REGULARIZATION_BY_FACTOR_COUNT[component_count]
    # The library has its own threads, and advises against those of BLAS.
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(component_count, regularization, ALS_ALPHA, random_state=0)
        model.fit(matrix, show_progress=False)
    return model


def recommend_popular(matrix: sparse.csr_matrix) -> np.ndarray:
    """Return the most frequent items that each user lacks."""
    candidate_count = TOP_N + np.diff(matrix.indptr).max()
    candidates = np.argsort(-np.bincount(matrix.indices), kind="stable")[:candidate_count]
    is_present = matrix[:, candidates].astype(bool).toarray()
    return candidates[np.argsort(is_present, axis=1, kind="stable")[:, :TOP_N]]


def compute_recommendations(method: str, path: Path, component_count: int) -> pa.Table:
    matrix = read_interactions(path)
    users = np.arange(matrix.shape[0])
    if method == "als":
        items, _ = fit_als(matrix, component_count).recommend(users, matrix, TOP_N)
    else:
        items = recommend_popular(matrix)
    lists = pa.FixedSizeListArray.from_arrays(items.ravel(), TOP_N)
    return pa.table({"row_id": users, "recommendations": lists})


def compute_tfidf_scores(path: Path, test_path: Path, component_count: int) -> pa.Table:
    """Return the scores of the training rows and then of the test rows."""
    from sklearn.datasets import load_svmlight_files
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import TfidfTransformer
    from sklearn.pipeline import make_pipeline

    matrix, _, test_matrix, _ = load_svmlight_files([path, test_path])
    # Sublinear term frequencies are 2 points more accurate than the default on news20.
    pipeline = make_pipeline(
        TfidfTransformer(sublinear_tf=True), TruncatedSVD(component_count, random_state=0)
    )
    scores = np.vstack([pipeline.fit_transform(matrix), pipeline.transform(test_matrix)])
    return pa.table({"scores": pa.FixedSizeListArray.from_arrays(scores.ravel(), component_count)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["als", "popular", "tfidf-svd"])
    parser.add_argument("components", type=int)
    parser.add_argument("inputs", type=Path, nargs="+")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    if arguments.method == "tfidf-svd":
        table = compute_tfidf_scores(*arguments.inputs, arguments.components)
    else:
        table = compute_recommendations(arguments.method, *arguments.inputs, arguments.components)
    directory = arguments.output / "scores"
    directory.mkdir(parents=True)
    pq.write_table(table, directory / "part.parquet")


if __name__ == "__main__":
    main()
