"""Generate a seeded, labeled visit file that resembles the private data of the E-PCA paper."""

import filecmp
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from beam_epca.data.arrays import Array, iter_slices
from beam_epca.errors import InputError
from beam_epca.io.local_filesystem import LOCAL_FILE_SYSTEM
from beam_epca.settings import SampleSettings

# Each user has one interest. The site of popularity rank r serves interest r % INTEREST_COUNT.
INTEREST_COUNT = 40
# The fraction of visits that are redirected to a nearby rank that serves the user's interest.
INTEREST_VISIT_FRACTION = 0.4
# The fraction of users whose label is the parity of their interest, which a model can learn.
PREDICTABLE_LABEL_FRACTION = 0.8
# Users per chunk. The random draws, and thus the file for a given seed, depend on this value.
CHUNK_ROW_COUNT = 250_000


def write_sample(path: str, settings: SampleSettings) -> None:
    """Write a sample to the local file `path`, compressed if its suffix names a codec.

    Raises:
        InputError: If `path` is a URL, or exists with different content.
    """
    if "://" in path:
        raise InputError(f"sample writes local files only; write one and copy it to {path}")
    output_path = Path(path)
    temp_path = output_path.with_name(f".{os.getpid()}-{output_path.name}")
    try:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with pa.output_stream(temp_path) as file:
            file.writelines(generate_sample_text(settings))
        if output_path.exists() and not filecmp.cmp(temp_path, output_path, shallow=False):
            raise InputError(
                f"{path} exists with different content; remove it or choose another name"
            )
        LOCAL_FILE_SYSTEM.commit_file(str(temp_path), str(output_path))
    finally:
        temp_path.unlink(missing_ok=True)


def draw_indices(rng: np.random.Generator, cumulative_weights: Array, count: int) -> Array:
    """Return `count` indices, each with a probability proportional to its weight."""
    return cumulative_weights.searchsorted(rng.uniform(0, cumulative_weights[-1], count))


def draw_site_ranks(rng: np.random.Generator, cumulative_weights: Array, interests: Array) -> Array:
    """Return the popularity rank of each visit's site, given the interest of its user.

    A redirected rank may exceed the last one.
    """
    ranks = draw_indices(rng, cumulative_weights, len(interests))
    is_redirected = rng.random(len(ranks)) < INTEREST_VISIT_FRACTION
    return ranks + is_redirected * (interests - ranks % INTEREST_COUNT)


def generate_sample_text(
    settings: SampleSettings, visits: float = 9, skew: float = 1.15, has_label: bool = True
) -> Iterator[bytes]:
    """Yield chunks of lines, each line with one user's label (1 or -1) and site ids.

    Args:
        settings: The row count, the site count and the seed.
        visits: The mean of the log-normal distribution of a user's visit count.
        skew: The r-th most popular site is visited with probability proportional to r ** -skew.
        has_label: Whether each line starts with the label.
    """
    rng = np.random.default_rng(settings.seed)
    cumulative_weights = np.cumsum(np.arange(1.0, settings.sites + 1) ** -skew)
    site_id_by_rank = rng.permutation(settings.sites) + 1
    for row_slice in iter_slices(settings.rows, CHUNK_ROW_COUNT):
        user_count = row_slice.stop - row_slice.start
        interests = rng.integers(INTEREST_COUNT, size=user_count)
        # The exponential of a normal variable with mean -0.5 and variance 1 has mean 1.
        visit_counts = (visits * np.exp(rng.normal(-0.5, 1, user_count))).astype(int).clip(1)

        ranks = draw_site_ranks(rng, cumulative_weights, interests.repeat(visit_counts))

        # A CSR matrix sorts each user's site ids and removes the duplicates.
        site_ids = site_id_by_rank.take(ranks, mode="clip")
        indptr = np.r_[0, visit_counts.cumsum()]
        matrix = sp.csr_array((np.ones(len(ranks), bool), site_ids, indptr))
        matrix.sum_duplicates()
        id_texts = pa.array(matrix.indices).cast(pa.string())
        lines = pc.binary_join(pa.LargeListArray.from_arrays(matrix.indptr, id_texts), " ")
        if has_label:
            is_predictable = rng.random(user_count) < PREDICTABLE_LABEL_FRACTION
            is_positive = (interests % 2 == 0) == is_predictable
            lines = pc.binary_join_element_wise(pc.if_else(is_positive, "1", "-1"), lines, " ")
        yield ("\n".join(lines.to_pylist()) + "\n").encode()
