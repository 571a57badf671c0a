"""Sampled rows with named or numbered fields, and a model's requirements on new input."""

import re
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from beam_epca.data.arrays import Array
from beam_epca.data.schema import InputSchema
from beam_epca.errors import InputError, Setting
from beam_epca.io.parsers.nested import (
    is_entry_type,
    is_list_type,
    is_spark_vector_type,
    unwrap_lists,
)
from beam_epca.io.parsers.numbers import is_numeric_type, to_numbers
from beam_epca.io.parsers.objects import MIXED_NUMERIC_TYPE
from beam_epca.io.schema_inference.list_sample import ListSample, ListType

# "unit" is a number such as 5% or $5. "sparse" is a Spark ML vector, or ids with numbers, as in a
# map. "nested" is any other struct or map, or a list written as text.
FieldType: TypeAlias = Literal["number", "text", "unit", "sparse", "nested"] | ListType
LIST_TYPES = ("ids", "vector", "ambiguous")

# Column names that suggest a user, such as "user_id" or "Customer".
USER_NAME = re.compile(
    r"(?i)(user|session|customer|visitor|client|member|account|order|basket|u)[ _-]?(id|name)?"
)
# Column names that suggest an item, such as "item_id" or "URL".
ITEM_NAME = re.compile(r"(?i)(item|product|site|url|page|movie|article|sku|domain)[ _-]?(id|name)?")

# The number of field names that a message lists, and that are searched for a similar name.
MAX_LISTED_NAMES = 8
MAX_SEARCHED_NAMES = 10_000


class ModelInputSpec(NamedTuple):
    """The properties of a model that determine how new input is read.

    Attributes:
        schema: The input schema of the training data.
        column_names: The names of all training columns, with the selected ones first.
        selected_count: The number of columns that the model uses.
        row_count: The number of training rows.
    """

    schema: InputSchema
    column_names: pa.Array
    selected_count: int
    row_count: int

    @property
    def selected_names(self) -> pa.Array:
        """The names of the columns that the model uses."""
        return self.column_names[: self.selected_count]

    @property
    def has_named_table_columns(self) -> bool:
        """Whether the model was fitted on a table with column names."""
        return self.schema.format == "table" and not self.schema.vector_length


@dataclass
class FieldSample:
    """Sampled rows of any input with fields.

    Attributes:
        header_names: The name of each field in the input, or "" if it has none.
        field_types: The type of each field.
        numbers: Shape (row_count, field_count). An entry is finite where the field is a number.
        list_samples: The statistics of each list field, by name.
        table: The sampled rows, if their fields have types.
        texts: Otherwise, the text of all values, in row-major order.
    """

    header_names: list[str]
    field_types: list[FieldType]
    numbers: Array
    list_samples: dict[str, ListSample] = field(default_factory=dict)
    table: pa.Table | None = None
    texts: pa.Array | None = None

    @classmethod
    def from_table(cls, table: pa.Table, is_from_objects: bool = False) -> "FieldSample":
        """Return the sample of all rows of `table`, which may be converted from Python objects."""
        sample = cls(table.column_names, [], np.full(table.shape, np.nan), table=table)
        for index, (name, column) in enumerate(zip(sample.names, table.columns, strict=True)):
            field_type = classify_type(column.type)
            if is_from_objects and column.type == MIXED_NUMERIC_TYPE:
                field_type = "number"
            if field_type == "number":
                sample.numbers[:, index] = to_numbers(column.combine_chunks())
            elif field_type in LIST_TYPES:
                lists = unwrap_lists(column.combine_chunks())
                sample.list_samples[name] = ListSample.from_lists(lists)
                field_type = sample.list_samples[name].infer_list_type()
            sample.field_types.append(field_type)
        return sample

    @cached_property
    def names(self) -> list[str]:
        """A distinct name for each field. An unnamed field gets its position, from 1.

        For example, the header names ["", "x", "x"] give ["1", "x", "x (3)"].
        """
        # The keys of a dict are an ordered set.
        names: dict[str, None] = {}
        header_names = set(self.header_names)
        for position, name in enumerate(self.header_names, 1):
            if not name:
                name = f"column {position}" if str(position) in header_names else str(position)
            if name in names:
                name = f"{name} ({position})"
            names[name] = None
        return list(names)

    @cached_property
    def index_by_name(self) -> dict[str, int]:
        """The index of each of `names`."""
        return {name: index for index, name in enumerate(self.names)}

    @property
    def has_header_names(self) -> bool:
        """Whether any field has a name in the input."""
        return any(self.header_names)

    @property
    def has_list_fields(self) -> bool:
        """Whether any field holds lists."""
        return any(field_type in LIST_TYPES for field_type in self.field_types)

    def get_type(self, name: str) -> FieldType:
        """Return the type of the field `name`."""
        return self.field_types[self.index_by_name[name]]

    def get_column(self, name: str) -> pa.Array:
        """Return the values of the field `name`, as they are in the input."""
        index = self.index_by_name[name]
        if self.table is not None:
            return self.table.column(index).combine_chunks()
        assert self.texts is not None
        return self.texts[index :: len(self.names)]

    def get_values(self, name: str) -> Array:
        """Return the finite numbers of the field `name`."""
        column = self.numbers[:, self.index_by_name[name]]
        return column[np.isfinite(column)]

    def get_finite_numbers(self) -> Array:
        """Return `numbers`, with NaN for text as well as for missing values."""
        return np.where(np.isfinite(self.numbers), self.numbers, np.nan)

    def resolve_name(self, reference: str | None, setting_name: str) -> str | None:
        """Return the field that a setting refers to, by name or else by position from 1.

        Args:
            reference: The value of the setting. None gives None.
            setting_name: The keyword of the setting, for the error message.
        """
        if reference is None or reference in self.index_by_name:
            return reference
        if reference.isdecimal() and 1 <= int(reference) <= len(self.names):
            return self.names[int(reference) - 1]
        raise InputError(
            Setting(setting_name, reference),
            f" matches no column; {self.describe_names(reference)}",
        )

    def describe_names(self, missing_name: str = "") -> str:
        """Return a clause that lists the first names, and suggests one like `missing_name`."""
        description = f"the input has {', '.join(self.names[:MAX_LISTED_NAMES])}"
        if len(self.names) > MAX_LISTED_NAMES:
            description += ", ..."
        similar_names = get_close_matches(missing_name, self.names[:MAX_SEARCHED_NAMES], 1)
        if similar_names:
            description += f" (is it {similar_names[0]}?)"
        return description


def classify_type(data_type: pa.DataType) -> FieldType:
    """Return the field type that an Arrow type alone implies. A list of integers gives "ids"."""
    if is_numeric_type(data_type):
        return "number"
    if not pa.types.is_nested(data_type):
        return "text"
    if is_spark_vector_type(data_type):
        return "sparse"
    data_type = unwrap_lists(pa.nulls(0, data_type)).type
    if is_list_type(data_type) and is_entry_type(data_type.value_type):
        return "sparse"
    if not is_list_type(data_type) or pa.types.is_nested(data_type.value_type):
        return "nested"
    if is_numeric_type(data_type.value_type) and not pa.types.is_integer(data_type.value_type):
        return "vector"
    return "ids"
