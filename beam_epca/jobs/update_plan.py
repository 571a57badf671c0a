"""What one run of `update` will do, from its settings and from the state at its start."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from beam_epca.errors import InputError, Setting
from beam_epca.io import model_files
from beam_epca.io.filesystem import join_path
from beam_epca.io.output_names import get_natural_sort_key
from beam_epca.jobs.partitions import Partition
from beam_epca.jobs.update_settings import (
    ResolvedSettings,
    UpdateSettings,
    select_retained_names,
)
from beam_epca.jobs.update_state import PartitionCommit, UpdateState
from beam_epca.settings import FitSettings
from beam_epca.transforms.model_io import read_model_metadata


@dataclass(frozen=True)
class UpdatePlan:
    """One run's view of the state. It is pickled into the graph, so it has no manifests.

    Attributes:
        run_id: Identifies the run.
        settings: The flags of `update`, with those that carry over.
        resolved_settings: The source of all settings.
        commits: The current commit of each stored partition, oldest first. They are leased.
        previous_path: The directory of the previous model, or None for a new state.
        state_merges_users: Whether the stored partitions are merged, or None for a new state.
    """

    run_id: str
    settings: UpdateSettings
    resolved_settings: ResolvedSettings
    commits: list[PartitionCommit]
    previous_path: str | None
    state_merges_users: bool | None

    @classmethod
    def create(cls, keywords: Mapping[str, Any], run_id: str) -> "UpdatePlan":
        """Lease the state, and return the plan. `keywords` is `ResolvedSettings.given`.

        Raises:
            InputError: If a setting is invalid, or the latest commit cannot be read.
        """
        state = UpdateState(keywords["state"])
        commits = state.acquire_lease(run_id)
        previous_path = None
        previous_settings = {}
        merges_users = None
        if commits:
            latest_partition = state.read_partition(commits[-1])
            previous_path = _find_previous_model(state, commits[-1], keywords.get("align_to"))
            previous_settings = _read_previous_settings(latest_partition, previous_path)
            merges_users = latest_partition.has_user_ids
        resolved = ResolvedSettings(keywords, previous_settings)
        settings = resolved.create_update_settings()
        return cls(run_id, settings, resolved, commits, previous_path, merges_users)

    @property
    def state(self) -> UpdateState:
        return UpdateState(self.settings.state)

    @property
    def run_directory(self) -> str:
        return self.state.get_run_directory(self.settings.partition, self.run_id)

    @property
    def stored_names(self) -> set[str]:
        """The names of the stored partitions, excluding the one that this run replaces."""
        return {commit.partition_name for commit in self.commits} - {self.settings.partition}

    @property
    def retained_names(self) -> list[str]:
        """The names of the partitions that the model is fitted on, in natural order."""
        names = [*self.stored_names, self.settings.partition]
        return select_retained_names(names, self.settings.keep_last)

    @property
    def pruned_names(self) -> list[str]:
        """The names of the stored partitions that this run prunes, in natural order."""
        if not self.settings.prune:
            return []
        return sorted(self.stored_names.difference(self.retained_names), key=get_natural_sort_key)

    def read_retained_partitions(self, new_partition: Partition) -> list[Partition]:
        """Return the partition of each of `retained_names`."""
        commits_by_name = {commit.partition_name: commit for commit in self.commits}
        partitions = []
        for name in self.retained_names:
            if name == self.settings.partition:
                partitions.append(new_partition)
            else:
                partitions.append(self.state.read_partition(commits_by_name[name]))
        return partitions


def _find_previous_model(state: UpdateState, commit: PartitionCommit, align_to: str | None) -> str:
    """Return the model directory of the latest `commit`, or `align_to` if that model is deleted."""
    path = state.get_model_path(commit.partition_name, commit.run_id)
    if state.file_system.exists(join_path(path, model_files.METADATA_FILE)):
        return path
    if align_to:
        return align_to
    raise InputError(
        f"the state's latest model, {path}, is missing; a state keeps only the last two. Pass ",
        Setting("align_to"),
        f" once, with the model in the output of partition {commit.partition_name}",
    )


def _read_previous_settings(partition: Partition, model_path: str) -> dict[str, Any]:
    if partition.settings is not None:
        return partition.settings
    # State format 1 has only the settings of the fit, in the model.
    with model_files.translate_read_errors(model_path):
        return FitSettings.from_json(read_model_metadata(model_path)["settings"]).to_json()
