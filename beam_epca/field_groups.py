"""The name, type, default and meaning of every setting, in groups of related fields.

A settings class inherits its groups and validates them. A transform inherits the groups that
apply to it, which makes their fields its keyword arguments. To add a setting, add one field here.

The groups define neither `__eq__` nor `__repr__`, so that a transform keeps those of `PTransform`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

Settings = TypeVar("Settings")


class FieldGroup:
    """The base class of all groups."""

    def __post_init__(self) -> None:
        """Validate the fields. A generated `__init__` calls this only if its class has it."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RowFields(FieldGroup):
    """How to interpret input rows. A field that is None is inferred from a sample of the input.

    A column is identified by its name, or by its 1-based index.

    Attributes:
        format: "visits", "svmlight", "table", "events", "parquet", "jsonl" or "mtx".
        delimiter: "space", "tab", "comma", "semicolon", or the characters themselves, as in "::".
        lead_delimiter: The character after a row id or label, if it differs from `delimiter`.
        has_id: Whether each row begins with a row id.
        has_label: Whether each row begins with a label, after the row id if there is one.
        skip_fields: The number of fields to drop after the row id and label.
        spmf: Whether -1 and -2 are SPMF separators instead of ids.
        counts: Whether to count each occurrence of an id in a row, instead of only its presence.
        zero_based: Whether ids are column indices from 0 or from 1, for a model whose columns
            have no names.
        decimal: The decimal separator, "point" or "comma".
        columns: Names or globs of the columns to use as features.
        id_column: The column with the row id.
        label_column: The column with the label.
        user_column: In an event log, the column whose values become rows.
        item_column: In an event log, the column whose values become columns.
        item_pattern: In an event log, a regular expression whose first group is the item id. An
            event without a match is skipped and counted.
        weight_column: In an event log, the column that is summed for each user and item.
        time_column: A timestamp column, which is not a feature. In a stream, the event time.
        list_column: The column that contains lists of ids.
        values_column: The column that contains the values of the ids in `list_column`.
        vector_column: The column that contains numeric lists, Spark ML vectors, or maps from id
            to value.
        passthrough: Columns to copy to the scores, with their own names and types.
        max_rejected: A batch fails if more than this fraction of its rows cannot be parsed.
    """

    format: str | None = None
    delimiter: str | None = None
    lead_delimiter: str | None = None
    has_id: bool | None = None
    has_label: bool | None = None
    skip_fields: int | None = None
    spmf: bool | None = None
    counts: bool | None = None
    zero_based: bool | None = None
    decimal: str | None = None
    columns: str | Sequence[str] | None = None
    id_column: str | None = None
    label_column: str | None = None
    user_column: str | None = None
    item_column: str | None = None
    item_pattern: str | None = None
    weight_column: str | None = None
    time_column: str | None = None
    list_column: str | None = None
    values_column: str | None = None
    vector_column: str | None = None
    passthrough: str | Sequence[str] | None = None
    max_rejected: float = 0.01


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FileFields(FieldGroup):
    """The read settings that apply to files, and not to a PCollection.

    Attributes:
        skip_lines: The number of lines to drop from the start of each file.
        encoding: The text encoding. None means UTF-8.
        multiline: Whether quoted fields can contain line breaks.
        header: Whether a header line names the columns.
        label_file: One or more files with one label per line, in row order.
        transpose: Whether the columns of a MatrixMarket file are the rows.
    """

    skip_lines: int | None = None
    encoding: str | None = None
    multiline: bool | None = None
    header: bool | None = None
    label_file: str | Sequence[str] | None = None
    transpose: bool | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EntropyFilterFields(FieldGroup):
    """Which columns to keep. The default keeps every column that is not constant.

    `min_entropy`, `entropy_share` and `max_columns` are mutually exclusive.

    Attributes:
        min_entropy: Keep the columns with more entropy than this, in bits.
        entropy_share: Keep the highest-entropy columns that reach this fraction of the total.
        max_columns: Keep this many of the highest-entropy columns.
        min_count: Keep only columns that are nonzero in at least this many rows.
        entropy: Compute entropy over "values", or over "presence" (zero or nonzero).
    """

    min_entropy: float | None = None
    entropy_share: float | None = None
    max_columns: int | None = None
    min_count: int = 1
    entropy: str = "values"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ComponentFields(FieldGroup):
    """How to weight the values, how many components to compute, and how to scale them.

    `variance` and `components` are mutually exclusive. With neither, the fit stops at
    `settings.DEFAULT_VARIANCE` or at `settings.DEFAULT_MAX_COMPONENTS`, whichever comes first.

    Attributes:
        variance: Keep the fewest components that explain this fraction of the variance.
        components: Keep this many components.
        weighting: "none", "binary", "log", "tfidf" (for classifying and clustering rows) or
            "degree" (for recommendations). The model applies it to every row that it scores.
        standardize: Scale each column to unit variance before fitting.
        whiten: Scale each score to unit variance.
        max_restarts: The restart limit of the iterative solver, before it uses its fallback.
    """

    variance: float | None = None
    components: int | None = None
    weighting: str = "none"
    standardize: bool = False
    whiten: bool = False
    max_restarts: int = 500


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MemoryFields(FieldGroup):
    """The memory budget.

    Attributes:
        memory: The budget of one worker, in bytes or as text such as "4GB". None means half of
            the worker's memory.
    """

    memory: int | str | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SolverFields(FieldGroup):
    """How PCA finds its components. Every choice has the same accuracy.

    Attributes:
        solver: "auto", "covariance", "gram", "iterative" or "distributed". "auto" takes the
            fastest one that fits in `memory`.
        max_passes: The number of passes of the distributed solver that the pipeline has stages
            for. One worker makes any further passes.
    """

    solver: str = "auto"
    max_passes: int = 16


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FitFields(SolverFields, MemoryFields, ComponentFields, EntropyFilterFields):
    """All fields of `FitSettings`."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class BlockFields(FieldGroup):
    """The parameters of block PCA.

    Attributes:
        blocks: The number of equal ranges of columns, in id order, that are fitted separately.
    """

    blocks: int = 5


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LDAFields(FieldGroup):
    """The parameters of linear discriminant analysis.

    Attributes:
        shrinkage: The shrinkage of the within-class covariance, from 0 to 1. None means
            d / (d + n), for n rows and d selected columns.
    """

    shrinkage: float | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class KernelFields(FieldGroup):
    """The parameters of kernel PCA.

    Attributes:
        kernel: "rbf", "cosine" or "polynomial".
        gamma: The coefficient of the rbf and polynomial kernels. None derives it from the data.
        degree: The degree of the polynomial kernel.
        coef0: The constant term of the polynomial kernel.
        landmarks: The number of rows that the Nystrom approximation samples.
        seed: The seed of that sample.
    """

    kernel: str = "rbf"
    gamma: float | None = None
    degree: int = 3
    coef0: float = 1
    landmarks: int = 1_000
    seed: int = 0


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SelectionFields(FieldGroup):
    """The parameters of the feature selection methods. Each entry begins with its methods.

    Attributes:
        max_missing: missing: drop columns that lack a value in more than this fraction of rows.
        min_variance: variance: the minimum variance of a column, after scaling to [0, 1].
        max_correlation: correlation: the largest absolute correlation between two kept columns.
        min_correlation: target: the minimum absolute correlation with the label.
        correlation: target: "pearson" or "spearman".
        top: variance, target: keep this many columns, instead of applying the threshold.
        window_share: window: the fraction of all columns that each round drops.
        stop_share: window: stop when the range of the columns' summed correlations falls below
            this fraction of its initial value.
    """

    max_missing: float = 0.5
    min_variance: float = 0.01
    max_correlation: float = 0.9
    min_correlation: float = 0.1
    correlation: str = "pearson"
    top: int | None = None
    window_share: float = 0.05
    stop_share: float = 0.1


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MethodFields(SelectionFields, KernelFields, LDAFields, BlockFields):
    """The parameters of all methods."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EvaluationFields(FieldGroup):
    """Which reductions to compare, and how many rows to compare them on.

    Attributes:
        methods: Methods to compare in addition to "pca" and, if the rows have labels, "block".
        sweep_entropy: Values of `min_entropy`, each of which adds a PCA fit.
        sweep_variance: Values of `variance`, each of which adds a PCA fit.
        sweep_weighting: Values of `weighting`, each of which adds a PCA fit.
        sweep_components: Values of `components`, each of which adds a PCA fit for each weighting.
        neighbours: The number of neighbors of the KNN classifier.
        max_rows: The maximum number of rows that the classifiers are trained on or, without
            labels, that recommendations are evaluated on.
    """

    methods: Sequence[str] = ()
    sweep_entropy: Sequence[float] = ()
    sweep_variance: Sequence[float] = ()
    sweep_weighting: Sequence[str] = ()
    sweep_components: Sequence[int] = ()
    neighbours: int = 5
    max_rows: int = 20_000


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ScoreFields(FieldGroup):
    """The columns of the score output.

    Attributes:
        flat: Write the columns pc_1 ... pc_k instead of one list column.
        reconstruction_error: Add a column with each row's squared distance from its projection.
        top_n: Add the column `recommendations`, with this many columns that each row lacks.
    """

    flat: bool = False
    reconstruction_error: bool = False
    top_n: int | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class WindowFields(FieldGroup):
    """Event-time windows. Each duration is in seconds, or text such as "30s", "5m", "1h" or "1d".

    Attributes:
        window: The length of a window.
        every: The period of sliding windows. None means fixed windows.
        allowed_lateness: How long to wait for rows after the end of a window. None means 0, or
            `settings.TIME_COLUMN_LATENESS` if there is a `time_column`.
    """

    window: float | str = "1m"
    every: float | str | None = None
    allowed_lateness: float | str | None = None


def get_field_values(source: object, dataclass_type: Any) -> dict[str, Any]:
    """Return the attributes of `source` that are fields of `dataclass_type`, by name."""
    names = [field.name for field in fields(dataclass_type)]
    return {name: getattr(source, name) for name in names if hasattr(source, name)}


def extract_settings(source: FieldGroup, settings_type: type[Settings]) -> Settings:
    """Return a validated `settings_type` with the fields that `source` has, and else defaults."""
    return settings_type(**get_field_values(source, settings_type))
