"""The other methods with scikit-learn or pandas, optimized for speed: a file in, Parquet out."""

import argparse
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from benchmarks.peer import fit_pca, read_visit_lines, write_scores

# These equal the flags in methods.py, or else beam-epca's defaults.
COMPONENT_COUNT = 16
BLOCK_COUNT = 5
SHRINKAGE = 0.01
LANDMARK_COUNT = 1_000
MIN_ENTROPY = 0.01
MAX_MISSING_FRACTION = 0.5
MIN_VARIANCE = 0.01
MIN_TARGET_CORRELATION = 0.005
MAX_CORRELATION = 0.9
WINDOW_FRACTION = 0.05
STOP_FRACTION = 0.1
# From this total column count, block PCA uses PROPACK instead of each block's covariance matrix.
MIN_PROPACK_COLUMNS = 20_000


class Dataset(NamedTuple):
    """`features` is a sparse matrix for visit lines, and a pandas DataFrame for a CSV file."""

    features: Any
    names: np.ndarray
    labels: np.ndarray


def read_dataset(path: str) -> Dataset:
    if path.endswith(".txt"):
        return Dataset(*read_visit_lines(path, has_label=True))
    import pandas as pd

    frame = pd.read_csv(path, engine="pyarrow")
    labels = frame.pop("label").to_numpy()
    return Dataset(frame, frame.columns.to_numpy(), labels)


def to_frame(features: Any) -> Any:
    import pandas as pd

    return pd.DataFrame(features.toarray(), copy=False) if sparse.issparse(features) else features


def to_matrix(features: Any) -> Any:
    return features if sparse.issparse(features) else features.to_numpy()


def fit_block_pca(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    solver = "covariance_eigh" if len(dataset.names) < MIN_PROPACK_COLUMNS else "propack"
    matrix = to_matrix(dataset.features)
    blocks = np.array_split(np.argsort(dataset.names), BLOCK_COUNT)
    fits = [fit_pca(matrix[:, columns], solver, COMPONENT_COUNT) for columns in blocks]
    scores, eigenvalues = zip(*fits, strict=True)
    return np.hstack(scores), np.hstack(eigenvalues)


def fit_lda(dataset: Dataset) -> tuple[np.ndarray, list[float]]:
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    features = dataset.features
    if sparse.issparse(features):
        matrix = features.toarray()
    else:
        matrix = ((features - features.mean()) / features.std()).to_numpy()
    # lsqr is the fastest solver, and for two classes its decision vector is the discriminant.
    estimator = LinearDiscriminantAnalysis("lsqr", shrinkage=SHRINKAGE).fit(matrix, dataset.labels)
    discriminant = estimator.coef_[0]
    mean_difference = estimator.means_[1] - estimator.means_[0]
    eigenvalue = estimator.priors_.prod() * mean_difference @ discriminant
    return matrix @ discriminant[:, None], [eigenvalue]


def fit_kernel_pca(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.kernel_approximation import Nystroem

    matrix = to_matrix(dataset.features)
    total_variance = np.sum((matrix * matrix).mean(axis=0) - matrix.mean(axis=0) ** 2)
    gamma = 1 / (2 * total_variance)
    nystroem = Nystroem(gamma=gamma, n_components=LANDMARK_COUNT, random_state=0)
    return fit_pca(nystroem.fit_transform(matrix), "covariance_eigh", COMPONENT_COUNT)


def select_by_entropy(dataset: Dataset) -> np.ndarray:
    """Select by the entropy, in bits, of whether a value is nonzero."""
    from scipy.special import entr

    nonzero_fractions = np.asarray((dataset.features != 0).mean(axis=0))
    entropies = (entr(nonzero_fractions) + entr(1 - nonzero_fractions)) / np.log(2)
    return entropies > MIN_ENTROPY


def select_by_missing_fraction(dataset: Dataset) -> np.ndarray:
    return dataset.features.isna().mean().to_numpy() <= MAX_MISSING_FRACTION


def select_by_variance(dataset: Dataset) -> np.ndarray:
    features = dataset.features
    if not sparse.issparse(features):
        scaled_variances = features.var() / (features.max() - features.min()) ** 2
        return scaled_variances.to_numpy() >= MIN_VARIANCE
    from sklearn.feature_selection import VarianceThreshold

    return VarianceThreshold(MIN_VARIANCE).fit(features).get_support()


def select_by_pearson(dataset: Dataset) -> np.ndarray:
    from sklearn.feature_selection import r_regression

    correlations = r_regression(dataset.features, dataset.labels.astype(float))
    return np.abs(correlations) >= MIN_TARGET_CORRELATION


def select_by_spearman(dataset: Dataset) -> np.ndarray:
    import pandas as pd

    correlations = to_frame(dataset.features).corrwith(pd.Series(dataset.labels), method="spearman")
    return correlations.abs().to_numpy() >= MIN_TARGET_CORRELATION


def select_uncorrelated(dataset: Dataset) -> np.ndarray:
    """Keep the first of two correlated columns. Only beam-epca also ranks them by entropy."""
    correlations = to_frame(dataset.features).corr().abs().to_numpy()
    is_selected = np.zeros(len(correlations), bool)
    for index, row in enumerate(correlations):
        is_selected[index] = not np.any(row[is_selected] > MAX_CORRELATION)
    return is_selected


def select_by_window(dataset: Dataset) -> np.ndarray:
    """Repeatedly drop the columns that are most often among another's strongest correlations."""
    column_count = len(dataset.names)
    correlations = to_frame(dataset.features).corr().abs().to_numpy() * (1 - np.eye(column_count))
    window_size = math.ceil(WINDOW_FRACTION * column_count)
    min_range = STOP_FRACTION * np.ptp(correlations.sum(axis=1))
    remaining = np.arange(column_count)
    while window_size < len(remaining):
        submatrix = correlations[np.ix_(remaining, remaining)]
        row_sums = submatrix.sum(axis=1)
        if not np.ptp(row_sums) >= min_range:
            break
        strongest = np.argpartition(submatrix, -window_size)[:, -window_size:].ravel()
        occurrence_counts = np.bincount(strongest, minlength=len(remaining))
        ranking = np.lexsort((-row_sums, -occurrence_counts))
        remaining = np.delete(remaining, ranking[:window_size])
    return np.isin(np.arange(column_count), remaining)


# Each returns the scores and the eigenvalues.
REDUCTIONS = {"block": fit_block_pca, "lda": fit_lda, "kernel": fit_kernel_pca}
# Each returns a boolean mask over the columns.
SELECTIONS = {
    "entropy": select_by_entropy,
    "missing": select_by_missing_fraction,
    "variance": select_by_variance,
    "target": select_by_pearson,
    "spearman": select_by_spearman,
    "correlation": select_uncorrelated,
    "window": select_by_window,
}


def write_selection(output_directory: Path, dataset: Dataset, is_selected: np.ndarray) -> None:
    """Write the selected columns as uncompressed Parquet, and their names to summary.json."""
    indices = np.flatnonzero(is_selected)
    names = dataset.names[indices]
    if sparse.issparse(dataset.features):
        matrix = dataset.features[:, indices]
        table = pa.table({"ids": pa.ListArray.from_arrays(matrix.indptr, names[matrix.indices])})
    else:
        table = pa.Table.from_pandas(dataset.features.iloc[:, indices])
    table = table.append_column("label", [dataset.labels])
    output_directory.mkdir()
    pq.write_table(table, output_directory / "rows.parquet", compression=None, use_dictionary=False)
    (output_directory / "summary.json").write_text(json.dumps({"selected": list(map(str, names))}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=REDUCTIONS | SELECTIONS)
    parser.add_argument("input_path")
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    dataset = read_dataset(arguments.input_path)
    if arguments.method in REDUCTIONS:
        scores, eigenvalues = REDUCTIONS[arguments.method](dataset)
        write_scores(arguments.output_directory, scores, eigenvalues)
    else:
        is_selected = SELECTIONS[arguments.method](dataset)
        write_selection(arguments.output_directory, dataset, is_selected)


if __name__ == "__main__":
    main()
