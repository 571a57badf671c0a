"""The state directory that `update` keeps between runs.

A run writes only to `partitions/NAME/RUN_ID/`, and commits that directory by writing one manifest
beside it, `partitions/NAME/SEQUENCE_NUMBER-RUN_ID.json`. No committed file is ever modified, so
readers need no lock. A run's lease in `leases/` keeps `update_cleanup` from deleting the files that
the run writes or may read.
"""

import json
import re
import time
import uuid
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from beam_epca.beam_io.storage import get_file_system
from beam_epca.errors import InputError, StorageError
from beam_epca.io.filesystem import FileSystem, is_local, join_path
from beam_epca.io.output_names import MODEL_DIRECTORY, PRODUCT
from beam_epca.jobs.partitions import Partition, build_state_file_error

STATE_FORMAT_VERSION = 2
# The path of a manifest, relative to `partitions/`.
MANIFEST_PATH = re.compile(r"(?P<name>[^/]+)/(?P<number>\d{8,})-(?P<run_id>[0-9a-f]{12})\.json")
LEASE_NAME = re.compile(r"(?P<run_id>[0-9a-f]{12})-[0-9a-f]{32}\.txt")
# A lease that is older than this belongs to a killed run.
LEASE_SECONDS = 24 * 3600
# These are in the directory of a run: its manifest before the commit, and after its retirement.
TEMP_MANIFEST_NAME = "marker.draft"
RETIRED_MANIFEST_NAME = "retired-manifest"


class PartitionCommit(NamedTuple):
    """Identifies one committed run. Sorts from the oldest to the latest."""

    sequence_number: int
    run_id: str
    partition_name: str


@dataclass(frozen=True)
class UpdateState:
    """The partitions and models that runs of `update` have stored in `directory`."""

    directory: str

    @property
    def file_system(self) -> FileSystem:
        return get_file_system(self.directory)

    @property
    def partitions_directory(self) -> str:
        return join_path(self.directory, "partitions")

    @property
    def leases_directory(self) -> str:
        return join_path(self.directory, "leases")

    def get_run_directory(self, partition_name: str, run_id: str) -> str:
        """Return the directory of the files that one run writes."""
        return join_path(self.partitions_directory, partition_name, run_id)

    def get_model_path(self, partition_name: str, run_id: str) -> str:
        """Return the directory of the model that one run fits."""
        return join_path(self.get_run_directory(partition_name, run_id), MODEL_DIRECTORY)

    def list_commits(self) -> list[PartitionCommit]:
        """Return all commits that are not retired, oldest first. Some may have been replaced."""
        commits = []
        for path in self.file_system.list_files(self.partitions_directory, "*/*.json"):
            match = MANIFEST_PATH.fullmatch(path)
            if match:
                sequence_number = int(match["number"])
                commits.append(PartitionCommit(sequence_number, match["run_id"], match["name"]))
        return sorted(commits)

    def acquire_lease(self, run_id: str) -> list[PartitionCommit]:
        """Return the current commits, oldest first, and lease their files to the run `run_id`.

        The lease covers the rows of each commit, the model of the latest, and the run's own files.
        """
        commits = self.list_commits()
        while True:
            current_commits = select_current_commits(commits)
            entries = [commit.run_id for commit in current_commits]
            entries += [get_model_entry(commit.run_id) for commit in current_commits[-1:]]
            path = join_path(self.leases_directory, f"{run_id}-{uuid.uuid4().hex}.txt")
            self.file_system.write_bytes(path, "\n".join(entries).encode())
            # A cleanup that has not seen the lease deletes only commits that are retired by now.
            leased_commits = commits
            commits = self.list_commits()
            if commits == leased_commits:
                return current_commits

    def release_leases(self, run_id: str) -> None:
        """Delete the leases of the run `run_id`."""
        leases = self.file_system.list_files(self.leases_directory, f"{run_id}-*")
        self.file_system.delete_files(lease.path for lease in leases.values())

    def collect_leased_entries(self) -> set[str]:
        """Delete the expired leases, and return the entries of the others and of their owners.

        An entry is a run id, for that run's rows, or the result of `get_model_entry`.
        """
        entries: set[str] = set()
        for name, lease in self.file_system.list_files(self.leases_directory, "*").items():
            match = LEASE_NAME.fullmatch(name)
            if not match:
                continue
            if lease.modified_time < time.time() - LEASE_SECONDS:
                self.file_system.delete_files([lease.path])
                continue
            entries |= {match["run_id"], get_model_entry(match["run_id"])}
            with suppress(FileNotFoundError):
                entries.update(self.file_system.read_bytes(lease.path).decode().split())
        return entries

    def compute_stored_bytes(self) -> int:
        """Return the size of the files of all partitions, excluding their models."""
        files = self.file_system.list_files(self.partitions_directory, "*/*/*")
        return sum(file.size for file in files.values())

    def is_committed(self, partition_name: str, run_id: str) -> bool:
        """Return whether the run `run_id` has written its manifest, which may now be retired."""
        if any(commit.run_id == run_id for commit in self.list_commits()):
            return True
        run_directory = self.get_run_directory(partition_name, run_id)
        return self.file_system.exists(join_path(run_directory, RETIRED_MANIFEST_NAME))

    def read_partition(self, commit: PartitionCommit) -> Partition:
        """Return the partition of `commit`, which must be leased.

        Raises:
            InputError: If its manifest is corrupt, or has a newer format version.
            OSError: If its manifest has been deleted.
        """
        path = self._get_manifest_path(commit)
        data = self._read_manifest(commit)
        try:
            manifest = json.loads(data)
            version = int(manifest["format_version"])
            is_newer_format = version > STATE_FORMAT_VERSION
            is_valid = is_newer_format or manifest["crc32"] == _compute_crc32(manifest["partition"])
        except (ValueError, KeyError, TypeError):
            is_valid = False
        if not is_valid:
            raise build_state_file_error(path, "is corrupt")
        if is_newer_format:
            raise InputError(
                f"{path} has format version {version}, and this release reads up to "
                f"{STATE_FORMAT_VERSION}; upgrade {PRODUCT}"
            )
        run_directory = self.get_run_directory(commit.partition_name, commit.run_id)
        return Partition(run_directory, manifest["partition"])

    def sync_files(self, partition: Partition) -> None:
        """Make the files of an uncommitted run durable, and delete those of failed attempts.

        Raises:
            OSError: If a file of `partition` is missing.
        """
        files = self.file_system.list_files(partition.directory)
        if not partition.file_names.issubset(files):
            raise OSError(f"files in {partition.directory} were deleted during the run; run again")
        orphan_names = {name for name in files if name.endswith(".arrow")} - partition.file_names
        self.file_system.delete_files(files[name].path for name in orphan_names)
        self.file_system.sync_files(files[name].path for name in files if name not in orphan_names)

    def commit(self, commit: PartitionCommit, partition: Partition) -> None:
        """Write the manifest of `partition`, which makes it visible to other runs."""
        manifest = {
            "product": PRODUCT,
            "format_version": STATE_FORMAT_VERSION,
            "crc32": _compute_crc32(partition.record),
            "partition": partition.record,
        }
        self.file_system.write_atomically(
            self._get_manifest_path(commit),
            json.dumps(manifest, indent=1).encode(),
            temp_path=join_path(partition.directory, TEMP_MANIFEST_NAME),
        )

    def retire_commit(self, commit: PartitionCommit) -> None:
        """Hide `commit` from later runs. Those that have leased it can still read it."""
        path = self._get_manifest_path(commit)
        # A concurrent run may retire it first.
        with suppress(FileNotFoundError):
            self.file_system.move_files({path: self._get_retired_manifest_path(commit)})
            self.file_system.sync_files(
                [join_path(self.partitions_directory, commit.partition_name)]
            )

    def abort_run(self, partition_name: str, run_id: str) -> None:
        """Release the leases of a failed run, and delete its local files unless it has committed.

        On an object store, the next run deletes those files.
        """
        if is_local(self.directory):
            run_directory = self.get_run_directory(partition_name, run_id)
            # A thread that is still running can commit only through the temporary manifest.
            self.file_system.abandon_path(join_path(run_directory, TEMP_MANIFEST_NAME))
            if not self.is_committed(partition_name, run_id):
                self.file_system.abandon_path(run_directory)
                self.file_system.delete_empty_directories(
                    join_path(self.partitions_directory, partition_name), self.partitions_directory
                )
        # Raising would hide the error that stopped the run, and the leases expire by themselves.
        with suppress(PermissionError, StorageError):
            self.release_leases(run_id)

    def _read_manifest(self, commit: PartitionCommit) -> bytes:
        path = self._get_manifest_path(commit)
        for candidate_path in (path, self._get_retired_manifest_path(commit)):
            with suppress(FileNotFoundError):
                return self.file_system.read_bytes(candidate_path)
        raise OSError(f"the state file {path} was deleted during the run; run again")

    def _get_manifest_path(self, commit: PartitionCommit) -> str:
        file_name = f"{commit.sequence_number:08}-{commit.run_id}.json"
        return join_path(self.partitions_directory, commit.partition_name, file_name)

    def _get_retired_manifest_path(self, commit: PartitionCommit) -> str:
        run_directory = self.get_run_directory(commit.partition_name, commit.run_id)
        return join_path(run_directory, RETIRED_MANIFEST_NAME)


def select_current_commits(commits: list[PartitionCommit]) -> list[PartitionCommit]:
    """Return the latest of the sorted `commits` for each partition name, oldest first."""
    return sorted({commit.partition_name: commit for commit in commits}.values())


def get_model_entry(run_id: str) -> str:
    """Return the lease entry for the model of the run `run_id`."""
    return f"{run_id}/{MODEL_DIRECTORY}"


def _compute_crc32(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())
