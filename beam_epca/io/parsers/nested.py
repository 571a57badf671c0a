"""The nested Arrow types in which warehouses store a row's ids and values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_epca.data.arrays import Array
from beam_epca.io.parsers.numbers import is_numeric_type

# The fields of `org.apache.spark.ml.linalg.VectorUDT`.
SPARK_VECTOR_FIELDS = {"type", "size", "indices", "values"}
# Without list inference, BigQuery has a list as the record {list: [{element: ...}]}.
LIST_RECORD_FIELDS = ("list",)
ELEMENT_RECORD_FIELDS = ("element", "item")


def is_list_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a list of any offset width or length. A map is not."""
    return "list" in type(data_type).__name__.lower()


def is_spark_vector_type(data_type: pa.DataType) -> bool:
    if not pa.types.is_struct(data_type):
        return False
    return {field.name for field in data_type} == SPARK_VECTOR_FIELDS


def is_entry_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a struct of an id and a number, like the entries of a map."""
    if not pa.types.is_struct(data_type) or data_type.num_fields != 2:
        return False
    id_type, value_type = (field.type for field in data_type)
    has_numbers = is_numeric_type(value_type) or pa.types.is_null(value_type)
    return has_numbers and not pa.types.is_nested(id_type)


def build_entry_lists(ids: pa.Array, values: pa.Array, indptr: Array) -> pa.Array:
    """Return a list array whose elements satisfy `is_entry_type`."""
    entries = pa.StructArray.from_arrays([ids, values], ["key", "value"])
    return pa.ListArray.from_arrays(indptr, entries)


def unwrap_lists(column: pa.Array) -> pa.Array:
    """Return a map as a list of entries, a list record as a list, and other columns unchanged."""
    if pa.types.is_map(column.type):
        return column.cast(pa.list_(pa.struct([column.type.key_field, column.type.item_field])))
    if _is_record_of(column.type, LIST_RECORD_FIELDS) and is_list_type(column.type[0].type):
        column = pc.struct_field(column, [0])
    if is_list_type(column.type) and _is_record_of(column.type.value_type, ELEMENT_RECORD_FIELDS):
        elements = pc.struct_field(pc.list_flatten(column), [0])
        return pa.ListArray.from_arrays(_compute_indptr(column), elements, mask=column.is_null())
    return column


def flatten_lists(lists: pa.Array | pa.ChunkedArray) -> tuple[pa.Array, Array]:
    """Return the elements of all lists, and the offsets of the lists. A null is an empty list."""
    if isinstance(lists, pa.ChunkedArray):
        lists = lists.combine_chunks()
    if lists.type == pa.null():
        lists = lists.cast(pa.list_(pa.null()))
    lists = unwrap_lists(lists)
    return pc.list_flatten(lists), _compute_indptr(lists)


def _compute_indptr(lists: pa.Array) -> Array:
    return np.r_[0, np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy())]


def _is_record_of(data_type: pa.DataType, field_names: tuple[str, ...]) -> bool:
    """Return whether `data_type` is a struct whose only field has one of `field_names`."""
    has_one_field = pa.types.is_struct(data_type) and data_type.num_fields == 1
    return has_one_field and data_type[0].name in field_names
