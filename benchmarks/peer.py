"""PCA with scikit-learn or SciPy, optimized for speed: text in, Parquet scores out."""

import argparse
import gzip
import json
from array import array
from collections import defaultdict
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse
from scipy.sparse import linalg

# Loose, for speed. The benchmark reports the resulting difference in the eigenvalues.
PROPACK_TOLERANCE = 1e-2


def list_files(path: str) -> list[Path]:
    """Return the files of the directory `path`, or else `path` itself."""
    return sorted(Path(path).iterdir()) if Path(path).is_dir() else [Path(path)]


def read_visit_lines(
    path: str, has_label: bool = False, has_string_ids: bool = False
) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
    """Read a file of visit lines, a gzip file of them, or a directory of such files.

    Returns:
        The binary matrix of the non-constant columns, their integer ids, and the labels.
    """
    site_ids = array("q")
    row_lengths = array("q", [0])
    labels = array("q")
    # String ids are numbered in order of first occurrence.
    parse_id = defaultdict(count().__next__).__getitem__ if has_string_ids else int
    open_file = gzip.open if path.endswith(".gz") else open
    for file_path in list_files(path):
        with open_file(file_path, "rb") as file:
            for fields in map(bytes.split, file):
                if has_label:
                    labels.append(int(fields.pop(0)))
                site_ids.extend(map(parse_id, fields))
                row_lengths.append(len(fields))
    ids = np.asarray(site_ids)
    min_id = ids.min()
    indptr = np.cumsum(row_lengths, dtype=np.int32)
    matrix = sparse.csr_array((np.ones(len(ids), bool), (ids - min_id).astype(np.int32), indptr))
    matrix.sum_duplicates()
    # A column is constant if it occurs in no row or in every row.
    varying_columns = np.flatnonzero(np.bincount(matrix.indices) % matrix.shape[0])
    return matrix[:, varying_columns].astype(float), varying_columns + min_id, np.asarray(labels)


def read_visit_matrix(path: str, **options: bool) -> sparse.csr_array:
    """Return only the matrix of `read_visit_lines`."""
    return read_visit_lines(path, **options)[0]


def read_svmlight(path: str) -> sparse.csr_matrix:
    from sklearn.datasets import load_svmlight_file

    return load_svmlight_file(path)[0]


def read_table(path: str, engine: str = "c") -> np.ndarray:
    import pandas as pd

    return pd.read_csv(path, dtype=float, engine=engine).to_numpy()


def read_events(path: str, engine: str = "c") -> sparse.csr_array:
    """Read an event log, or a directory of them, as a binary matrix with one row per user."""
    import pandas as pd

    tables = [
        pd.read_csv(file_path, usecols=["user", "item"], engine=engine)
        for file_path in list_files(path)
    ]
    events = pd.concat(tables) if len(tables) > 1 else tables[0]
    del tables
    return build_event_matrix(events)


def read_json_events(path: str, engine: str = "ujson") -> sparse.csr_array:
    import pandas as pd

    return build_event_matrix(pd.read_json(path, lines=True, engine=engine))


def read_json_events_with_polars(path: str) -> sparse.csr_array:
    """Read only the two fields, and number their distinct values without pandas."""
    import polars as pl

    events = pl.scan_ndjson(path).select("user", "item").collect()
    coordinates = []
    for ids in events:
        if ids.dtype == pl.String:
            # Each column has its own categories, whose codes are consecutive.
            codes = ids.cast(pl.Categorical(pl.Categories.random())).to_physical()
        else:
            codes = ids.to_arrow().dictionary_encode().indices
        coordinates.append(codes.to_numpy().astype(np.int32))
    return sparse.csr_array((np.ones(len(events), bool), tuple(coordinates))).astype(float)


def build_event_matrix(events: Any) -> sparse.csr_array:
    """Return the binary matrix of a pandas DataFrame with the columns user and item."""
    import pandas as pd

    row_indices = pd.factorize(events["user"])[0].astype(np.int32)
    column_indices = pd.factorize(events["item"])[0].astype(np.int32)
    coordinates = row_indices, column_indices
    return sparse.csr_array((np.ones(len(events), bool), coordinates)).astype(float)


READERS = {
    "visits": read_visit_matrix,
    "labelled": partial(read_visit_matrix, has_label=True),
    "named": partial(read_visit_matrix, has_string_ids=True),
    "svmlight": read_svmlight,
    "table": read_table,
    "table-arrow": partial(read_table, engine="pyarrow"),
    "events": read_events,
    "events-arrow": partial(read_events, engine="pyarrow"),
    "json-pandas": read_json_events,
    "json-arrow": partial(read_json_events, engine="pyarrow"),
    "json-polars": read_json_events_with_polars,
}


def fit_pca(matrix: Any, solver: str, n_components: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores, shape (n, k), and the eigenvalues, shape (k,).

    Args:
        matrix: A dense or sparse matrix, shape (n, d).
        solver: "propack", or an `svd_solver` of scikit-learn's `PCA`.
        n_components: A component count, or a variance fraction below 1.
    """
    if n_components >= 1:
        n_components = int(n_components)
    if solver == "propack":
        return fit_propack(matrix, n_components)

    from sklearn.decomposition import PCA

    estimator = PCA(n_components, svd_solver=solver, random_state=0)
    needs_dense = solver == "full" and sparse.issparse(matrix)
    scores = estimator.fit_transform(matrix.toarray() if needs_dense else matrix)
    return scores, estimator.explained_variance_


def fit_propack(matrix: Any, component_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores and eigenvalues from a truncated SVD of the implicitly centered matrix."""
    means = np.ravel(matrix.mean(axis=0))
    transposed = matrix.T

    def matvec(vector: np.ndarray) -> np.ndarray:
        return matrix @ vector - means @ vector

    def rmatvec(vector: np.ndarray) -> np.ndarray:
        return transposed @ vector.ravel() - vector.sum() * means

    operator = linalg.LinearOperator(matrix.shape, matvec, rmatvec, dtype=float)
    left_vectors, singular_values, _ = linalg.svds(
        operator, component_count, tol=PROPACK_TOLERANCE, solver="propack", random_state=0
    )
    # `svds` returns the singular values in ascending order.
    eigenvalues = np.flip(singular_values) ** 2 / (len(left_vectors) - 1)
    return np.fliplr(left_vectors * singular_values), eigenvalues


def write_scores(output_directory: Path, scores: np.ndarray, eigenvalues: Any) -> None:
    """Write `scores` as uncompressed float32 Parquet, and `eigenvalues` to summary.json."""
    output_directory.mkdir()
    values = scores.astype(np.float32, order="C").ravel()
    table = pa.table({"scores": pa.FixedSizeListArray.from_arrays(values, len(eigenvalues))})
    scores_path = output_directory / "scores.parquet"
    pq.write_table(table, scores_path, compression=None, use_dictionary=False)
    (output_directory / "summary.json").write_text(json.dumps({"eigenvalues": list(eigenvalues)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=READERS)
    parser.add_argument("input_path")
    parser.add_argument("solver", choices=["covariance_eigh", "full", "arpack", "propack"])
    parser.add_argument("n_components", type=float, help="a count, or a variance fraction")
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    read_matrix = READERS[arguments.reader]
    # The matrix has no name here, so that it is freed before the scores are written.
    scores, eigenvalues = fit_pca(
        read_matrix(arguments.input_path), arguments.solver, arguments.n_components
    )
    write_scores(arguments.output_directory, scores, eigenvalues)


if __name__ == "__main__":
    main()
