"""Deleting what the state of `update` no longer needs, while other runs may be using it.

A cleanup first retires a commit, and then reads the leases. A run first writes its lease, and then
checks that the commits are not retired. So at least one of the two sees the other's step.
"""

import re

from beam_epca.io.filesystem import join_path
from beam_epca.io.output_names import MODEL_DIRECTORY
from beam_epca.jobs.update_settings import select_retained_names
from beam_epca.jobs.update_state import UpdateState, get_model_entry, select_current_commits

# The path of a file of a run, relative to `partitions/`.
RUN_FILE_PATH = re.compile(r"(?P<name>[^/]+)/(?P<run_id>[0-9a-f]{12})/(?P<file>.+)")
# The next run aligns to the latest model, or to the preceding one if a user removes that partition.
RETAINED_MODEL_COUNT = 2


def retire_obsolete_commits(state: UpdateState, keep_last: int | None) -> None:
    """Retire the replaced commits, and those outside the last `keep_last` partitions.

    The latest commit always remains, since it has the coordinates and the settings.
    """
    commits = state.list_commits()
    current_commits = select_current_commits(commits)
    retained_names = select_retained_names((commit.partition_name for commit in commits), keep_last)
    for commit in commits[:-1]:
        if commit not in current_commits or commit.partition_name not in retained_names:
            state.retire_commit(commit)


def delete_unused_files(state: UpdateState) -> None:
    """Delete the files of retired and of killed runs, and old models, unless they are leased."""
    file_system = state.file_system
    paths = file_system.list_files(state.partitions_directory)
    # While the leases are read, other runs may lease a commit that is then retired, or commit and
    # release their lease. The first listing covers the former, and the second the latter.
    used_entries = _list_committed_entries(state)
    used_entries |= state.collect_leased_entries()
    used_entries |= _list_committed_entries(state)

    unused_directories = set()
    partition_names = set()
    for match in filter(None, map(RUN_FILE_PATH.fullmatch, paths)):
        name, run_id, file_name = match.groups()
        is_model_file = file_name.startswith(f"{MODEL_DIRECTORY}/")
        if run_id not in used_entries:
            unused_directories.add(state.get_run_directory(name, run_id))
            partition_names.add(name)
        elif is_model_file and get_model_entry(run_id) not in used_entries:
            unused_directories.add(state.get_model_path(name, run_id))
    for directory in unused_directories:
        file_system.delete_directory(directory)
    for name in partition_names:
        file_system.delete_empty_directories(join_path(state.partitions_directory, name))


def _list_committed_entries(state: UpdateState) -> set[str]:
    """Return the lease entries of all that a run could need if it started now."""
    commits = state.list_commits()
    latest_commits = select_current_commits(commits)[-RETAINED_MODEL_COUNT:]
    model_entries = {get_model_entry(commit.run_id) for commit in latest_commits}
    return {commit.run_id for commit in commits} | model_entries
