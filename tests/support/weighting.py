"""Weighted PCA and recommendations in dense NumPy, without the product's code, and their data.

Rows are pandas tables, so that columns are matched by name.
"""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.reference import assert_is_pca, write_lines

WEIGHTINGS = ["binary", "log", "tfidf", "degree"]
# With this `min_count`, the filter drops the rare column of `generate_frames`.
MIN_COUNT = 3
FIT_SETTINGS = {"components": 3, "min_count": MIN_COUNT}
FIT_FLAGS = ["--components=3", f"--min-count={MIN_COUNT}"]


def generate_frames(seed, data_kind="counts", rows=70, columns=12, prefix="s"):
    """Return training rows and new rows of "counts" or 0/1 "visits", with names from `prefix` + 1.

    Of the training columns, the last is constant and the one before it is rare. The first training
    row has no other entry. The new rows have one more column. The first of them is empty, and the
    next two have only dropped columns and only the unknown column.
    """
    random = np.random.default_rng(seed)
    shape = rows + 20, columns + 3
    densities = 0.6 / np.arange(1, shape[1] + 1) ** 0.8
    data = (random.random(shape) < densities) * random.integers(1, 9, shape).astype(float)
    for index in range(columns):
        data[1 + random.choice(rows - 1, MIN_COUNT, replace=False), index] = 1 + index % 3
    training, new = data[:rows, :-1], data[rows:]
    training[0] = 0
    training[:, -2] = 0
    training[:2, -2] = 5
    training[:, -1] = 2
    new[:, -3:] = random.integers(0, 3, (len(new), 3))
    new[:3] = 0
    new[1, -3:-1] = 4
    new[2, -1] = 4
    names = [f"{prefix}{index + 1}" for index in range(shape[1])]
    frames = pd.DataFrame(training, columns=names[:-1]), pd.DataFrame(new, columns=names)
    return tuple(frame.clip(upper=1) if data_kind == "visits" else frame for frame in frames)


def to_dicts(frame):
    """Return each row's nonzero values by column name."""
    records = frame.to_dict("records")
    return [{name: value for name, value in row.items() if value != 0} for row in records]


def to_id_lists(frame):
    """Return each row's names of nonzero columns."""
    return list(map(list, to_dicts(frame)))


def write_frame(path, frame, input_format="counts"):
    """Write `frame` to `path`, and return the command's arguments that read it.

    The row id is the index of `frame`, except in svmlight, which has none.
    """
    rows = dict(zip(frame.index, to_dicts(frame), strict=True))
    if input_format.startswith("Parquet"):
        is_table = input_format == "Parquet table"
        columns = frame.to_dict("list") if is_table else {"sites": to_id_lists(frame)}
        pq.write_table(pa.table({"user": list(rows), **columns}), path)
        return [path, "--id-column=user"]
    if input_format == "table":
        frame.to_csv(path, index_label="user")
        return [path, "--format=table", "--id-column=user"]
    if input_format == "svmlight":
        entries = ([f"{name}:{value:g}" for name, value in row.items()] for row in rows.values())
        return [write_lines(path, (" ".join(["1", *row]) for row in entries)), "--format=svmlight"]
    if input_format.endswith("events"):
        events = [
            f"{user},{name},{value:g}" for user, row in rows.items() for name, value in row.items()
        ]
        flags = ["--format=events", "--user-column=user", "--item-column=item"]
        if input_format == "weighted events":
            flags.append("--weight-column=weight")
        return [write_lines(path, ["user,item,weight", *events]), *flags]
    lines = [
        " ".join([f"{user}", *(name for name in row for _ in range(int(row[name])))])
        for user, row in rows.items()
    ]
    flags = {"visits": [], "counts": ["--counts"]}[input_format]
    return [write_lines(path, lines), "--format=visits", "--has-id", *flags]


class ReferenceWeighting:
    """A weighting of the columns of `frame` that vary, and have at least `min_count` entries."""

    def __init__(self, frame, weighting, min_count=1):
        is_selected = (frame.nunique() > 1) & ((frame != 0).sum() >= min_count)
        self.names = sorted(frame.columns[is_selected])
        self.weighting = weighting
        data = self.select_columns(frame)
        self.column_weights = np.ones(len(self.names))
        if weighting == "tfidf":
            self.column_weights = np.log((1 + len(data)) / (1 + (data != 0).sum(axis=0))) + 1
            self.mean_row_norm = np.linalg.norm(np.log1p(data) * self.column_weights, axis=1).mean()
        if weighting == "degree":
            column_means = data.mean(axis=0)
            self.column_weights = 1 / np.sqrt(column_means + column_means.mean())
            self.mean_row_sum = data.sum(axis=1).mean()

    def select_columns(self, frame):
        return frame.reindex(columns=self.names, fill_value=0).to_numpy(float)

    def weight_rows(self, frame):
        """Return the weighted values of `frame` in the columns `names`."""
        data = self.select_columns(frame)
        if self.weighting == "binary":
            return (data != 0).astype(float)
        if self.weighting == "log":
            return np.log1p(data)
        if self.weighting == "tfidf":
            weighted = np.log1p(data) * self.column_weights
            norms = np.linalg.norm(weighted, axis=1, keepdims=True)
            return weighted / np.where(norms > 0, norms, 1)
        if self.weighting == "degree":
            row_sums = data.sum(axis=1, keepdims=True)
            return data * self.column_weights / np.sqrt(row_sums + self.mean_row_sum)
        assert self.weighting == "none"
        return data


class ReferenceModel(ReferenceWeighting):
    """Weighted PCA. With `blocks`, it is block PCA, with `components` in each block."""

    def __init__(
        self,
        frame,
        weighting,
        components,
        min_count=1,
        standardize=False,
        whiten=False,
        blocks=None,
    ):
        super().__init__(frame, weighting, min_count)
        self.whiten = whiten
        self.is_blocked = blocks is not None
        weighted = self.weight_rows(frame)
        self.mean = weighted.mean(axis=0)
        # A second pass removes the rounding error of a large mean.
        self.mean += (weighted - self.mean).mean(axis=0)
        deviations = weighted.std(axis=0, ddof=1)
        is_scaled = standardize & (deviations > 1e-14 * self.mean)
        self.scale = np.where(is_scaled, deviations, 1)
        self.training_data = self.standardize_rows(frame)

        eigenvalues = []
        axes = []
        for block_names in np.array_split(sorted(frame.columns), blocks or 1):
            block = self.training_data * np.isin(self.names, block_names)
            _, singular_values, block_axes = np.linalg.svd(block, full_matrices=False)
            eigenvalues += list(singular_values[:components] ** 2 / (len(frame) - 1))
            axes += list(block_axes[:components])
        self.eigenvalues = np.array(eigenvalues)
        # The largest loading is positive. Of loadings that tie, the first by name decides.
        signs = [np.sign(axis[np.argmax(abs(axis) >= abs(axis).max() - 1e-6)]) for axis in axes]
        self.components = np.array(axes) * np.array(signs)[:, None]

    def standardize_rows(self, frame):
        return (self.weight_rows(frame) - self.mean) / self.scale

    def transform(self, frame):
        scores = self.standardize_rows(frame) @ self.components.T
        return scores / np.sqrt(self.eigenvalues) if self.whiten else scores

    def align_scores(self, frame, reference):
        """Return the scores in the coordinates of `reference`, whose columns this one has."""
        indices = [self.names.index(name) for name in reference.names]
        left, _, right = np.linalg.svd(self.components[:, indices] @ reference.components.T)
        offset = (self.mean[indices] - reference.mean) / reference.scale @ reference.components.T
        return self.transform(frame) @ left @ right + offset

    def reconstruct_rows(self, frame):
        """Return the weighted rows, as reconstructed from their scores."""
        projected = self.standardize_rows(frame) @ self.components.T @ self.components
        return projected * self.scale + self.mean

    def compute_errors(self, frame):
        residuals = (self.weight_rows(frame) - self.reconstruct_rows(frame)) / self.scale
        return (residuals**2).sum(axis=1)

    def compute_similarities(self):
        """Return the cosine similarity of each pair of columns."""
        loadings = self.components.T * np.sqrt(self.eigenvalues)
        loadings /= np.linalg.norm(loadings, axis=1, keepdims=True)
        return pd.DataFrame(loadings @ loadings.T, self.names, self.names)

    def assert_model(self, model):
        """Assert that `model` has these columns, statistics and eigenpairs."""
        assert model.weighting == self.weighting
        assert sorted(model.names) == self.names
        order = np.argsort(model.names)
        np.testing.assert_allclose(model.mean[order], self.mean, rtol=1e-12)
        np.testing.assert_allclose(model.scale[order], self.scale, rtol=1e-6)
        np.testing.assert_allclose(model.eigenvalues, self.eigenvalues, rtol=1e-6)
        components = model.components[:, order]
        np.testing.assert_allclose(components, self.components, atol=1e-4)
        if not self.is_blocked:
            assert_is_pca(model.eigenvalues, components, self.training_data, None, len(components))

    def assert_scores(self, actual, frame, message=""):
        expected = self.transform(frame)
        assert np.shape(actual) == expected.shape, message
        tolerance = 2e-5 * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=message)

    def assert_errors(self, actual, frame):
        np.testing.assert_allclose(actual, self.compute_errors(frame), rtol=1e-4, atol=1e-6)

    def assert_table(self, table, frame, top_n):
        """Assert that `table` has the scores, errors and recommendations of the rows of `frame`."""
        records = sorted(table.to_pylist(), key=lambda row: int(row["row_id"] or row["line"]))
        self.assert_scores([row["scores"] for row in records], frame)
        self.assert_errors([row["reconstruction_error"] for row in records], frame)
        self.assert_recommendations([row["recommendations"] for row in records], frame, top_n)

    def assert_recommendations(self, actual, frame, top_n):
        """Assert that `actual` lists each row's best absent columns. Near ties may be swapped."""
        values = self.reconstruct_rows(frame) / self.column_weights
        is_absent = self.select_columns(frame) == 0
        for names, row_values, row_is_absent in zip(actual, values, is_absent, strict=True):
            indices = [self.names.index(name) for name in names]
            assert len(set(indices)) == len(indices)
            assert row_is_absent[indices].all()
            expected = np.sort(row_values[row_is_absent])[::-1][:top_n]
            assert len(indices) == len(expected)
            tolerance = 2e-5 * np.abs(row_values).max()
            np.testing.assert_allclose(row_values[indices], expected, rtol=0, atol=tolerance)
