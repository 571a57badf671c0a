"""A worker's memory budget, and the thread count that it allows.

In each function, `memory` is the user's setting: a byte count, a size such as "4GB", or None for
the default.
"""

import math

import numpy as np

from beam_epca.errors import InputError, MessagePart, Setting
from beam_epca.runtime import resources
from beam_epca.validation import format_size, parse_size

# The baseline of a process that has imported Beam and Arrow.
PROCESS_BYTES = 250 * 2**20
# The working memory of a thread that processes one block.
THREAD_BYTES = 150 * 2**20
# The statistics of one column, excluding the text of its name.
COLUMN_BYTES = 200


def get_memory_budget(memory: int | str | None) -> int:
    """Return the budget in bytes. The default is half of the process's memory limit."""
    if memory is None:
        return resources.get_memory_limit() // 2
    return parse_size(memory)


def get_thread_count(memory: int | str | None) -> int:
    """Return how many blocks a worker may process concurrently.

    The threads use at most one core each, and at most half of the budget above the baseline.
    """
    available_bytes = get_memory_budget(memory) - PROCESS_BYTES
    return int(np.clip(available_bytes // (2 * THREAD_BYTES), 1, resources.get_core_count()))


def get_available_bytes(memory: int | str | None, column_count: int, name_bytes: int = 0) -> int:
    """Return the budget minus `estimate_overhead_bytes` at its thread count, and at least 0."""
    budget = get_memory_budget(memory)
    overhead_bytes = estimate_overhead_bytes(get_thread_count(budget), column_count, name_bytes)
    return max(0, budget - overhead_bytes)


def estimate_overhead_bytes(thread_count: int, column_count: int, name_bytes: int = 0) -> int:
    """Return the memory of the process, its threads' blocks and the column statistics.

    Args:
        thread_count: The number of blocks that are processed concurrently.
        column_count: The number of columns that have statistics.
        name_bytes: The total size of the column names.
    """
    return PROCESS_BYTES + thread_count * THREAD_BYTES + COLUMN_BYTES * column_count + name_bytes


def get_accumulator_bytes(memory: int | str | None) -> int:
    """Return the bytes of column statistics that each thread may hold before it spills them."""
    budget = get_memory_budget(memory)
    # All threads together get a quarter, because merging and ranking make copies.
    return get_available_bytes(budget, 0) // (4 * get_thread_count(budget))


def check_budget(
    memory: int | str | None, required_bytes: int, cause: MessagePart, remedy: MessagePart
) -> None:
    """Raise `InputError` if a single-threaded step needs more memory than the budget allows.

    Args:
        memory: The budget.
        required_bytes: What the step allocates, beyond the process's baseline.
        cause: The subject of the error message.
        remedy: The alternative to a larger budget.
    """
    budget = get_memory_budget(memory)
    if required_bytes <= max(budget - PROCESS_BYTES, THREAD_BYTES):
        return
    # Leave a margin for the later steps, so that the suggested value is not rejected in turn.
    suggested_bytes = estimate_overhead_bytes(thread_count=2, column_count=0) + required_bytes
    suggested_gigabytes = math.ceil(suggested_bytes / 2**30 * 10) / 10
    raise InputError(
        cause,
        f" needs about {format_size(PROCESS_BYTES + required_bytes)}, and ",
        Setting("memory"),
        f" is {format_size(budget)}. Pass ",
        Setting("memory", f"{suggested_gigabytes}GB"),
        ", or ",
        remedy,
    )
