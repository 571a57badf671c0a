"""The final statistics of each column, ranked by entropy."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import Array, concatenate_arrays, copy_array, find_indices
from beam_epca.data.store import IN_MEMORY_STORE, ArrayRef, Arrays, ArrayStore, InMemoryArrayRef
from beam_epca.errors import InputError
from beam_epca.runtime.resources import release_unused_memory
from beam_epca.statistics.accumulator import ColumnStatisticsAccumulator
from beam_epca.statistics.entropy import compute_presence_entropy, compute_value_entropy
from beam_epca.statistics.histograms import Bins
from beam_epca.statistics.partial_statistics import ColumnMoments, add_implicit_zeros, is_binary

# Maps each numeric array's key in `ColumnStatistics.data` to its name in `ColumnStatistics.table`.
TABLE_COLUMN_NAMES = {
    "counts": "count",
    "entropies": "entropy",
    "means": "mean",
    "variances": "variance",
    "missing": "missing",
}
# The same, for the arrays of a fitted weighting. They are 0 for a column that is not selected.
WEIGHTING_COLUMN_NAMES = {
    "weights": "weight",
    "weighted_means": "weighted_mean",
    "weighted_variances": "weighted_variance",
}


@dataclass(frozen=True, eq=False)
class ColumnStatistics:
    """The statistics of every input column. Each array property has shape (column_count,).

    The selected columns come first. The selected and the other columns are each sorted by
    descending entropy, then by name.

    Attributes:
        data: The arrays, under "names", the keys of `TABLE_COLUMN_NAMES` and, if there is a
            weighting, those of `WEIGHTING_COLUMN_NAMES`.
        row_count: The number of rows.
        selected_count: The number of leading columns that are selected.
        is_binary: Whether every value is 0 or 1.
        weighting: The name of the fitted weighting, which a `Preprocessor` applies.
        mean_row_size: The `Weighting.mean_row_size` of that weighting.
    """

    data: ArrayRef
    row_count: int
    selected_count: int
    is_binary: bool
    weighting: str = "none"
    mean_row_size: float = 0

    @property
    def names(self) -> pa.Array:
        return self.data.load()["names"]

    @property
    def selected_names(self) -> pa.Array:
        """The names of the selected columns, shape (selected_count,)."""
        return self.names[: self.selected_count]

    @property
    def counts(self) -> Array:
        """The number of values that are neither zero nor missing: for a site, its visitors."""
        return self.data.load()["counts"]

    @property
    def missing_counts(self) -> Array:
        return self.data.load()["missing"]

    @property
    def entropies(self) -> Array:
        """H = -sum p log2 p, in bits, over the values that are not missing."""
        return self.data.load()["entropies"]

    @property
    def means(self) -> Array:
        """The mean of the values that are not missing."""
        return self.data.load()["means"]

    @property
    def variances(self) -> Array:
        """The sample variance (`ddof=1`), with missing values imputed by the mean."""
        return self.data.load()["variances"]

    @property
    def weights(self) -> Array:
        """The column weights of the weighting, which are all 1 if there is none."""
        if self.weighting == "none":
            return np.ones(len(self.names))
        return self.data.load()["weights"]

    def table(self) -> pa.Table:
        """Return one row per column: name, kept, count, entropy, mean, variance and missing.

        A weighting adds weight, weighted_mean and weighted_variance.
        """
        arrays = self.data.load()
        names = arrays["names"]
        fields = {"name": names, "kept": np.arange(len(names)) < self.selected_count}
        for key, field_name in get_table_column_names(self.weighting).items():
            fields[field_name] = arrays[key]
        return pa.table(fields)

    def add_weighting(
        self, weighting: str, mean_row_size: float, selected_arrays: Arrays, store: ArrayStore
    ) -> "ColumnStatistics":
        """Return a copy with a fitted weighting, whose arrays have shape (selected_count,)."""
        arrays = dict(self.data.load())
        for key in WEIGHTING_COLUMN_NAMES:
            arrays[key] = np.pad(selected_arrays[key], (0, len(self.names) - self.selected_count))
        return replace(
            self, data=store.put(arrays), weighting=weighting, mean_row_size=mean_row_size
        )

    def to_weighted(self) -> "ColumnStatistics":
        """Return the statistics of rows to which the weighting has already been applied."""
        if self.weighting == "none":
            return self
        arrays = self.data.load()
        moments = {"means": arrays["weighted_means"], "variances": arrays["weighted_variances"]}
        unchanged = {key: arrays[key] for key in ("names", *TABLE_COLUMN_NAMES)}
        return ColumnStatistics(
            InMemoryArrayRef(unchanged | moments),
            self.row_count,
            self.selected_count,
            is_binary=self.weighting == "binary",
        )

    def select_by_name(self, names: pa.Array) -> "ColumnStatistics":
        """Return only the columns in `names`, in that order, and all selected.

        Raises:
            InputError: If a name is not a column of the input.
        """
        indices = find_indices(names, self.names)
        if np.any(indices < 0):
            unknown_name = names[int(indices.argmin())].as_py()
            raise InputError(f"no row has the column {unknown_name!r}")
        return self.reorder(indices, len(indices), IN_MEMORY_STORE)

    def reorder(self, indices: Array, selected_count: int, store: ArrayStore) -> "ColumnStatistics":
        """Return the columns at `indices`, of which the first `selected_count` are selected."""
        arrays = {key: values.take(indices) for key, values in self.data.load().items()}
        return replace(self, data=store.put(arrays), selected_count=selected_count)


def get_table_column_names(weighting: str) -> dict[str, str]:
    """Return the key and the table column name of each numeric array of a `ColumnStatistics`."""
    if weighting == "none":
        return TABLE_COLUMN_NAMES
    return TABLE_COLUMN_NAMES | WEIGHTING_COLUMN_NAMES


def rank_columns(
    accumulator: ColumnStatisticsAccumulator,
    store: ArrayStore = IN_MEMORY_STORE,
    presence: bool = False,
) -> ColumnStatistics:
    """Return all columns, selected, by descending entropy and then by name compared bytewise.

    Args:
        accumulator: The partial statistics of all rows.
        store: Where the result's arrays are put.
        presence: Whether entropy is over two outcomes, zero and nonzero, instead of over values.
    """
    row_count = max(accumulator.row_count, 1)
    arrays = concatenate_arrays(
        [_finalize_statistics(shard, row_count, presence) for shard in accumulator.iter_shards()]
    )
    if accumulator.is_sharded:
        # The per-shard copies of the names were just freed, and sorting allocates another copy.
        release_unused_memory()
    order = pc.sort_indices(
        pa.table({"entropies": arrays["entropies"], "names": arrays["names"]}),
        [("entropies", "descending"), ("names", "ascending")],
    )
    unranked = ColumnStatistics(
        InMemoryArrayRef(arrays),
        accumulator.row_count,
        selected_count=0,
        is_binary=accumulator.is_binary,
    )
    return unranked.reorder(order.to_numpy().astype(int), len(order), store)


def _finalize_statistics(statistics: Arrays, row_count: int, presence: bool) -> Arrays:
    """Return the `ColumnStatistics` arrays for partial `statistics`, with no view of those."""
    if is_binary(statistics):
        arrays = _finalize_binary(statistics["counts"], row_count)
    else:
        arrays = _finalize_numeric(add_implicit_zeros(statistics, row_count), row_count)
    if is_binary(statistics) or presence:
        value_counts = row_count - arrays["missing"]
        arrays["entropies"] = compute_presence_entropy(statistics["counts"], value_counts)
    return arrays | {key: copy_array(statistics[key]) for key in ("names", "counts")}


def _finalize_binary(counts: Array, row_count: int) -> dict[str, Array]:
    means = counts / row_count
    variances = means * (row_count - counts) / max(row_count - 1, 1)
    return {"means": means, "variances": variances, "missing": np.zeros_like(counts)}


def _finalize_numeric(statistics: Arrays, row_count: int) -> dict[str, Array]:
    moments = ColumnMoments.from_arrays(statistics)
    shifted_means = moments.shifted_sums / np.maximum(moments.explicit_counts, 1)
    entropies = compute_value_entropy(Bins.from_arrays(statistics), moments.explicit_counts)
    centered_squares = moments.shifted_squares - moments.shifted_sums * shifted_means
    # A constant column has a variance of exactly 0, regardless of rounding error.
    centered_squares = np.where(entropies > 0, centered_squares, 0)
    return {
        "means": moments.shifts + shifted_means,
        "variances": centered_squares / max(row_count - 1, 1),
        "missing": moments.missing_counts,
        "entropies": entropies,
    }
