"""Seeded synthetic inputs. Each generator yields the file's bytes in chunks.

`python -m benchmarks.inputs PATH` writes the input that `GENERATORS` has for PATH's file name.
"""

import io
import re
import sys
from collections.abc import Iterator
from functools import partial
from itertools import chain, count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from beam_epca.io.sample_data import (
    INTEREST_COUNT,
    draw_indices,
    draw_site_ranks,
    generate_sample_text,
)
from beam_epca.settings import SampleSettings

TABLE_CHUNK_ROWS = 50_000
DAY_SECONDS = 24 * 3600
# The number of files in an input whose name ends in .parts.
PART_COUNT = 10_000
SURVEY_ROW_COUNTS = 50_000, 500_000
SURVEY_SITE_COUNT = 50_000


def generate_visits(
    row_count: int,
    site_count: int,
    mean_length: float,
    skew: float,
    has_label: bool = False,
    seed: int = 1,
) -> Iterator[bytes]:
    """Return visit lines. `skew` is the Zipf exponent of the sites' popularity."""
    settings = SampleSettings(row_count, site_count, seed)
    return generate_sample_text(settings, mean_length, skew, has_label)


def generate_svmlight(
    row_count: int, site_count: int, mean_length: float, decimals: int
) -> Iterator[bytes]:
    """Yield visits with values: small counts if `decimals` is 0, else log-normal weights."""
    random = np.random.default_rng(1)
    for id_lists in _generate_id_lists(row_count, site_count, mean_length):
        values = random.lognormal(0, 0.5, len(id_lists.values))
        values = values.round(decimals).clip(min=10.0**-decimals)
        pairs = pc.binary_join_element_wise(id_lists.values, pa.array(values).cast("string"), ":")
        features = pc.binary_join(pa.ListArray.from_arrays(id_lists.offsets, pairs), " ")
        labels = pa.array(random.choice(["1", "-1"], len(id_lists)))
        lines = pc.binary_join_element_wise(labels, features, "\n", " ")
        yield "".join(lines.to_pylist()).encode()


def generate_table(
    row_count: int, column_count: int, has_label: bool = False, has_missing: bool = False
) -> Iterator[bytes]:
    """Yield a CSV file of correlated columns with four decimals, with a header.

    With `has_missing`, the fraction of missing values in column `i` is `i / 200`.
    """
    random = np.random.default_rng(1)
    factor_decay = np.arange(1, column_count + 1)[:, None] ** 0.7
    mixing = random.normal(size=(column_count, column_count)) / factor_decay
    names = [f"x{index}" for index in range(column_count)]
    for start in range(0, row_count, TABLE_CHUNK_ROWS):
        chunk_rows = min(TABLE_CHUNK_ROWS, row_count - start)
        values = random.normal(size=(chunk_rows, column_count)) @ mixing + 3
        columns = dict(zip(names, values.round(4).T, strict=True))
        if has_missing:
            for index, name in enumerate(names):
                is_missing = random.random(chunk_rows) < index / 200
                columns[name] = pa.array(columns[name], mask=is_missing)
        if has_label:
            columns["label"] = np.where(values[:, 0] + random.normal(size=chunk_rows) > 3, 1, -1)
        yield _encode_csv(pa.table(columns), include_header=start == 0)


def generate_events(user_count: int, site_count: int, mean_length: float) -> Iterator[bytes]:
    """Yield a CSV file with one visit per line."""
    yield _encode_csv(_build_event_table(user_count, site_count, mean_length), include_header=True)


def generate_json_events(
    user_count: int, site_count: int, mean_length: float, has_string_ids: bool = False
) -> Iterator[bytes]:
    """Yield JSON Lines with one visit per line."""
    template = '{"user":{},"item":{},"time":{}}\n'
    if has_string_ids:
        template = '{"user":"u{}","item":"site-{}.example","time":{}}\n'
    *prefixes, suffix = template.split("{}")
    for batch in _build_event_table(user_count, site_count, mean_length).to_batches(
        TABLE_CHUNK_ROWS
    ):
        fields = zip(prefixes, (column.cast("string") for column in batch.columns), strict=True)
        lines = pc.binary_join_element_wise(*chain.from_iterable(fields), suffix, "")
        yield "".join(lines.to_pylist()).encode()


def _build_event_table(user_count: int, site_count: int, mean_length: float) -> pa.Table:
    """Return visits as events, shuffled to scatter each user's events."""
    id_lists = pa.concat_arrays(list(_generate_id_lists(user_count, site_count, mean_length)))
    order = np.random.default_rng(1).permutation(len(id_lists.values))
    columns = {
        "user": pc.list_parent_indices(id_lists).take(order),
        "item": id_lists.values.cast("int32").take(order),
        # Unix time, at 100 events per second.
        "time": 1_700_000_000 + np.arange(len(order)) // 100,
    }
    return pa.table(columns)


def generate_daily_events(
    event_count: int, user_count: int, item_count: int, skew: float = 1, seed: int = 1
) -> Iterator[bytes]:
    """Yield one CSV file of `event_count` events for each day, without end.

    Each user has one interest and a log-normal level of activity, which are the same every day.
    """
    random = np.random.default_rng(seed)
    interests = random.integers(INTEREST_COUNT, size=user_count)
    cumulative_activity = random.lognormal(0, 1, user_count).cumsum()
    cumulative_popularity = np.cumsum(np.arange(1.0, item_count + 1) ** -skew)
    item_id_by_rank = random.permutation(item_count) + 1
    for day in count():
        users = draw_indices(random, cumulative_activity, event_count)
        ranks = draw_site_ranks(random, cumulative_popularity, interests[users])
        columns = {
            "user": users,
            "item": item_id_by_rank.take(ranks, mode="clip"),
            "time": 1_700_000_000 + DAY_SECONDS * day + np.arange(event_count) // 100,
        }
        yield _encode_csv(pa.table(columns), include_header=True)


def generate_skewed_visits(row_count: int) -> Iterator[bytes]:
    return generate_visits(row_count, SURVEY_SITE_COUNT, mean_length=10, skew=1, seed=7)


def generate_visits_with_long_rows(row_count: int) -> Iterator[bytes]:
    """Yield skewed visits, then one crawler's row of 5,000 sites for every 10,000 rows."""
    yield from generate_skewed_visits(row_count)
    random = np.random.default_rng(7)
    for _ in range(row_count // 10_000):
        site_ids = 1 + random.choice(SURVEY_SITE_COUNT, 5_000, replace=False)
        yield " ".join(map(str, site_ids)).encode() + b"\n"


def generate_visits_with_string_ids(row_count: int) -> Iterator[bytes]:
    for chunk in generate_skewed_visits(row_count):
        yield re.sub(rb"(\d+)", rb"www.site-\1.example", chunk)


def write_chunks(path: Path, chunks: Iterator[bytes]) -> None:
    """Write `chunks` to `path` atomically.

    The suffix .gz gives a gzip file, and .parts a directory of `PART_COUNT` files.
    """
    temp_path = path.with_name(f"temp-{path.name}")
    if path.suffix == ".parts":
        temp_path.mkdir(exist_ok=True)
        lines = b"".join(chunks).splitlines(keepends=True)
        for index in range(PART_COUNT):
            (temp_path / f"{index:05}.txt").write_bytes(b"".join(lines[index::PART_COUNT]))
    else:
        with pa.output_stream(temp_path) as stream:
            stream.writelines(chunks)
    temp_path.rename(path)


def _generate_id_lists(row_count: int, site_count: int, mean_length: float) -> Iterator[pa.Array]:
    for chunk in generate_visits(row_count, site_count, mean_length, skew=1):
        yield pc.split_pattern(pa.array(chunk.decode().splitlines()), " ")


def _encode_csv(table: pa.Table, include_header: bool) -> bytes:
    buffer = io.BytesIO()
    # Arrow would quote the column names.
    if include_header:
        buffer.write((",".join(table.column_names) + "\n").encode())
    pyarrow.csv.write_csv(table, buffer, pyarrow.csv.WriteOptions(include_header=False))
    return buffer.getvalue()


_generate_labeled_visits = partial(generate_visits, mean_length=12, has_label=True)

# Each input's generator, by file name.
GENERATORS = {
    "paper.txt": partial(generate_visits, 5_000, 282_669, mean_length=9, skew=1.15),
    "tall.txt": partial(generate_visits, 2_000_000, 2_000, mean_length=12, skew=1),
    "wide.txt": partial(generate_visits, 1_000_000, 282_669, mean_length=12, skew=1.05),
    "counts.svm": partial(generate_svmlight, 2_000_000, 2_000, mean_length=12, decimals=0),
    "weights.svm": partial(generate_svmlight, 2_000_000, 2_000, mean_length=12, decimals=4),
    "table.csv": partial(generate_table, 2_000_000, 128),
    "events.csv": partial(generate_events, 2_000_000, 2_000, mean_length=12),
    "events.jsonl": partial(generate_json_events, 1_165_000, 2_000, mean_length=12),
    "named-events.jsonl": partial(
        generate_json_events, 1_030_000, 50_000, mean_length=12, has_string_ids=True
    ),
    "labelled-tall.txt": partial(_generate_labeled_visits, 2_000_000, 2_000, skew=1),
    "labelled-wide.txt": partial(_generate_labeled_visits, 1_000_000, 282_669, skew=1.05),
    "labelled-200k.txt": partial(_generate_labeled_visits, 200_000, 2_000, skew=1),
    "labelled-20k-sites.txt": partial(_generate_labeled_visits, 200_000, 20_000, skew=0.9),
    "labelled.csv": partial(generate_table, 500_000, 128, has_label=True),
    "gaps.csv": partial(generate_table, 500_000, 128, has_label=True, has_missing=True),
}
# These take a row count. Their seeds and shapes differ from those of the main workloads.
SURVEY_GENERATORS = {
    "skewed.txt": generate_skewed_visits,
    "skewed.txt.gz": generate_skewed_visits,
    "skewed.parts": generate_skewed_visits,
    "flat.txt": partial(generate_visits, site_count=5_000, mean_length=10, skew=0, seed=8),
    "narrow.txt": partial(generate_visits, site_count=3_000, mean_length=10, skew=0.9, seed=9),
    "classes.txt": partial(
        generate_visits, site_count=3_000, mean_length=10, skew=0.9, has_label=True, seed=10
    ),
    "long.txt": generate_visits_with_long_rows,
    "names.txt": generate_visits_with_string_ids,
}
GENERATORS |= {
    f"{row_count}-{name}": partial(generate, row_count)
    for name, generate in SURVEY_GENERATORS.items()
    for row_count in SURVEY_ROW_COUNTS
}


def main() -> None:
    path = Path(sys.argv[1])
    write_chunks(path, GENERATORS[path.name]())


if __name__ == "__main__":
    main()
