"""The interface of a fitted mapping from rows to scores."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from beam_epca.data.arrays import Array, Matrix
from beam_epca.data.store import ArrayRef, ArrayStore
from beam_epca.preprocessing.preprocessor import Preprocessor


@dataclass(frozen=True, eq=False)
class Projection(ABC):
    """A fitted mapping from rows to scores, before whitening and alignment.

    Attributes:
        preprocessor: The transformation that is applied to the rows first.
        data: The fitted arrays. Each subclass documents its keys.
    """

    preprocessor: Preprocessor
    data: ArrayRef

    @property
    @abstractmethod
    def output_size(self) -> int:
        """The number of output values per row."""

    @abstractmethod
    def transform(self, matrix: Matrix, column_indices: Array) -> Matrix:
        """Return the output values of the rows, shape (n, `output_size`).

        Args:
            matrix: Dense or sparse rows, not yet preprocessed.
            column_indices: The result of `Preprocessor.find_column_indices` for its columns.
        """

    def move_to(self, store: ArrayStore) -> Self:
        """Return a copy whose arrays, including the column statistics, are in `store`."""
        columns = self.preprocessor.columns
        columns = replace(columns, data=store.put(columns.data.load()))
        preprocessor = replace(self.preprocessor, columns=columns)
        return replace(self, preprocessor=preprocessor, data=store.put(self.data.load()))

    def __getstate__(self) -> dict[str, Any]:
        # Omit the cached properties. They are as large as `data`, which is pickled by reference.
        return {field.name: getattr(self, field.name) for field in fields(self)}
