"""The transforms of the methods other than E-PCA, and the transform that takes a method's name."""

import os
from dataclasses import dataclass

from beam_epca.field_groups import (
    BlockFields,
    ComponentFields,
    EntropyFilterFields,
    FitFields,
    KernelFields,
    LDAFields,
    MemoryFields,
    MethodFields,
    RowFields,
    SelectionFields,
)
from beam_epca.keywords import check_constructor_keywords
from beam_epca.method_settings import SELECT_METHODS, MethodSettings
from beam_epca.transforms.fit import FitMethod
from beam_epca.validation import check_choice


@dataclass(frozen=True, eq=False, repr=False)
class _FitBlockPCAArguments(RowFields, MemoryFields, ComponentFields):
    blocks: int = BlockFields.blocks


@check_constructor_keywords
class FitBlockPCA(_FitBlockPCAArguments, FitMethod):
    """Fit block PCA: a separate PCA of each range of columns, with the scores concatenated.

    The input and output are those of `FitEPCA`. There is no entropy filter. The other keywords are
    those of `ComponentFields`, `MemoryFields` and `RowFields` in `beam_epca.field_groups`, such as
    `components`, `variance` and `id_column`.

    Args:
        blocks: The number of equal ranges of columns, in id order.

    Raises:
        InputError: If a keyword is unknown, or a value is invalid.
    """

    method = "block"


@dataclass(frozen=True, eq=False, repr=False)
class _FitLDAArguments(RowFields, FitFields):
    shrinkage: float | None = LDAFields.shrinkage


@check_constructor_keywords
class FitLDA(_FitLDAArguments, FitMethod):
    """Fit linear discriminant analysis to labeled rows.

    The input, the output and the other keywords, such as `components` and `label_column`, are
    those of `FitEPCA`. `align_to` and `whiten` do not apply.

    Args:
        shrinkage: The shrinkage of the within-class covariance, from 0 to 1. The default is
            d / (d + n), for n rows and d selected columns.

    Raises:
        InputError: If a keyword is unknown or does not apply, or a value is invalid.
    """

    method = "lda"


@dataclass(frozen=True, eq=False, repr=False)
class _FitKernelPCAArguments(RowFields, FitFields, KernelFields):
    kernel: str = KernelFields.kernel


@check_constructor_keywords
class FitKernelPCA(_FitKernelPCAArguments, FitMethod):
    """Fit kernel PCA with the Nystrom approximation.

    The input, the output and the other keywords, such as `components`, are those of `FitEPCA`.
    `align_to` does not apply.

    Args:
        kernel: "rbf", "cosine" or "polynomial".
        gamma: The coefficient of the rbf and polynomial kernels. None derives it from the data.
        degree: The degree of the polynomial kernel.
        coef0: The constant term of the polynomial kernel.
        landmarks: The number of rows to sample. The fit is exact if there are no more rows.
        seed: The seed of that sample.

    Raises:
        InputError: If a keyword is unknown or does not apply to `kernel`, or a value is invalid.
    """

    method = "kernel"


@dataclass(frozen=True, eq=False, repr=False)
class _SelectColumnsArguments(RowFields, MemoryFields, EntropyFilterFields, SelectionFields):
    method: str


@check_constructor_keywords
class SelectColumns(_SelectColumnsArguments, FitMethod):
    """Select a subset of the original columns.

    The input is that of `FitEPCA`. The output is one `Model` for each window, whose `selection`
    table has the score of each column. `Project` applies the selection to rows.

    `beam_epca.field_groups` documents all keywords, in `SelectionFields`, `EntropyFilterFields`,
    `MemoryFields` and `RowFields`. The most common ones follow.

    Args:
        method: "entropy", "missing", "variance", "correlation", "target" or "window".
        max_columns: The number of highest-entropy columns that pass the entropy filter.
        max_correlation: For "correlation", the largest absolute correlation of two kept columns.
        top: For "variance" and "target", the number of columns to keep.

    Raises:
        InputError: If a keyword is unknown or does not apply to `method`, or a value is invalid.

    >>> with beam.Pipeline(options=local_options()) as p:
    ...     rows = p | beam.Create([["a", "b"], ["a", "b", "c"], ["c"], ["d"]])
    ...     _ = rows | SelectColumns("correlation") | beam.Map(lambda model: print(model.names))
    ['a', 'c', 'd']
    """

    def __post_init__(self) -> None:
        check_choice("method", self.method, SELECT_METHODS)
        super().__post_init__()


@dataclass(frozen=True, eq=False, repr=False)
class _AnyMethodArguments(RowFields, MethodFields, FitFields):
    method: str = MethodSettings.method
    align_to: str | os.PathLike[str] | None = None


# Named like a function, since users' copies of provider.yaml contain this path. It is a class so
# that it can inherit its keywords.
@check_constructor_keywords
class fit_transform_for(_AnyMethodArguments, FitMethod):
    """Fit the method with the name `method`. Beam YAML calls this transform `FitEPCA`.

    The input and output are those of `FitEPCA`. The other keywords are those of `FitEPCA`, such as
    `components`, and the parameters of `method` (`beam_epca.field_groups.MethodFields`).

    Args:
        method: "pca", "block", "lda", "kernel", or a method of `SelectColumns`.
        align_to: For "pca", the path of a saved model whose coordinates to keep.

    Raises:
        InputError: If a keyword is unknown or does not apply to `method`, or a value is invalid.
    """

    def default_label(self) -> str:
        return "FitEPCA" if self.method == "pca" else "FitMethod"
