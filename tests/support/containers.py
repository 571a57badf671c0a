"""One seeded matrix, and writers that store it in each container."""

import json
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.reference import generate_matrix, write_lines

MATRIX = generate_matrix(0, "counts", rows=40, columns=9)
# Each row's nonzero values, by the column's position from 1.
ENTRIES = [{str(index + 1): row[index].item() for index in np.flatnonzero(row)} for row in MATRIX]
PRESENCE = [dict.fromkeys(entries, 1) for entries in ENTRIES]
USERS = [f"u{index}" for index in range(len(MATRIX))]
EVENTS = [
    {"user": user, "item": item, "rating": value}
    for user, entries in zip(USERS, ENTRIES, strict=True)
    for item, value in entries.items()
]
SPARK_VECTOR_TYPE = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)
# Each takes the lines of a file, and returns a suffix for its name and its text.
TEXT_VARIANTS = {
    "plain": lambda lines: ("", "\n".join(lines) + "\n"),
    "byte order mark": lambda lines: ("", "\ufeff" + "\n".join(lines) + "\n"),
    "CRLF": lambda lines: ("", "\r\n".join(lines) + "\r\n"),
    "blank lines": lambda lines: ("", "\n \n\n".join(lines) + "\n\n"),
    "trailing spaces": lambda lines: ("", " \n".join(lines)),
    **{
        suffix: lambda lines, suffix=suffix: (suffix, "\ufeff" + "\r\n\r\n".join(lines))
        for suffix in (".gz", ".bz2", ".xz", ".zst")
    },
}


def write_json_lines(path, records):
    return write_lines(path, map(json.dumps, records))


def write_parquet(path, row_group_size=None, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)
    return path


def to_spark_vector(row, is_dense):
    """Return the fields in which Spark stores a vector with the values `row`."""
    if is_dense:
        return {"type": 1, "size": None, "indices": None, "values": row.tolist()}
    indices = np.flatnonzero(row)
    return {"type": 0, "size": len(row), "indices": indices.tolist(), "values": list(row[indices])}


def format_request(client, url, user="-", referrer="-", agent="curl/8"):
    """Return one line of the combined log format."""
    return (
        f'{client} - {user} [31/Jan/2027:23:59:00 +0100] "GET {url} HTTP/1.1" 200 512 '
        f'"{referrer}" "{agent}"'
    )


def format_matrix_market(matrix):
    """Return the lines of a coordinate file, with its entries in column-major order."""
    columns, rows = np.nonzero(matrix.T)
    entries = (
        f"{row + 1} {column + 1} {matrix[row, column]}"
        for row, column in zip(rows, columns, strict=True)
    )
    size_line = f"{matrix.shape[0]} {matrix.shape[1]} {len(rows)}"
    return list(chain(["%%MatrixMarket matrix coordinate real general", "%", size_line], entries))


def group_entries(result):
    """Return the summed entries of each row id in a `ReadResult` of events."""
    entries_by_user = {}
    for user, entries in zip(result.ids, result.entries, strict=True):
        user_entries = entries_by_user.setdefault(user, {})
        for item, value in entries.items():
            user_entries[item] = user_entries.get(item, 0) + float(value)
    return entries_by_user
