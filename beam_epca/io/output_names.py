"""The names of the files and subdirectories of an output directory."""

import re
from datetime import UTC, datetime

# Written into each manifest and model file, to tell them from other programs' files.
PRODUCT = "beam-epca"

# The manifests: a job writes SUMMARY_FILE, and `WriteScores` writes SUCCESS_FILE.
SUMMARY_FILE = "summary.json"
SUCCESS_FILE = "_SUCCESS"
REPORT_FILE = "report.html"

STAGING_DIRECTORY = ".beam-epca-staging"
MODEL_DIRECTORY = "model"
SCORES_DIRECTORY = "scores"
REJECTED_DIRECTORY = "rejected"
ROWS_DIRECTORY = "rows"
SELECTION_DIRECTORY = "selection"
RESULTS_DIRECTORY = "results"
SHARD_DIRECTORIES = (
    SCORES_DIRECTORY,
    REJECTED_DIRECTORY,
    ROWS_DIRECTORY,
    SELECTION_DIRECTORY,
    RESULTS_DIRECTORY,
)

# The paths that a rerun excludes from its input; a final `*` marks a prefix. Users may keep input
# in directories named like the last three, so only the shards in those are excluded.
OUTPUT_PATTERNS = (
    SUMMARY_FILE,
    MODEL_DIRECTORY,
    REPORT_FILE,
    SCORES_DIRECTORY,
    REJECTED_DIRECTORY,
    f"{ROWS_DIRECTORY}/epca-*",
    f"{SELECTION_DIRECTORY}/epca-*",
    f"{RESULTS_DIRECTORY}/epca-*",
)


def get_window_name(start: float, end: float) -> str:
    """Return the directory name of a window, whose bounds are in Unix seconds. Sorts by time."""
    return f"{_format_timestamp(start)}-{_format_timestamp(end)}"


def get_natural_sort_key(name: str) -> tuple[list[int | str], str]:
    """Return a sort key that compares digit runs as numbers, so that day9 precedes day10."""
    # The capture group puts the digit runs at the odd indices.
    parts = re.split(r"(\d+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _format_timestamp(seconds: float) -> str:
    timestamp = datetime.fromtimestamp(seconds, UTC)
    if timestamp.microsecond:
        return f"{timestamp:%Y%m%dT%H%M%S.%f}Z"
    return f"{timestamp:%Y%m%dT%H%M%S}Z"
