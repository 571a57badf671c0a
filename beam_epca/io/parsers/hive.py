"""Hive partition keys: columns whose values are in the path, as in `day=3/part-0.parquet`."""

from collections.abc import Mapping
from pathlib import PurePath
from urllib.parse import unquote

import pyarrow as pa

NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"


def parse_partition_values(path: str) -> dict[str, str | None]:
    """Return the value of each `key=value` directory that directly encloses the file `path`."""
    values: dict[str, str | None] = {}
    for directory in reversed(PurePath(path).parent.parts):
        key, separator, value = directory.partition("=")
        if not (key and separator):
            break
        values.setdefault(unquote(key), None if value == NULL_PARTITION_VALUE else unquote(value))
    return dict(reversed(values.items()))


def append_partition_columns(table: pa.Table, values: Mapping[str, str | None]) -> pa.Table:
    """Return `table` with a constant string column for each of `values`."""
    for name, value in values.items():
        table = table.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(table)))
    return table
