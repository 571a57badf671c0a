"""The lease that allows only one stream at a time to write to an output directory.

Each run has its own file, `_ledger/leases/GENERATION-RUN_ID.json`, and the run with the highest
generation holds the lease. It renews the lease by rewriting its file. Since no run writes the file
of another, a late renewal cannot undo a takeover, and the storage needs no conditional write.
"""

import json
import logging
import os
import random
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread
from typing import Any, NamedTuple

import apache_beam as beam
import psutil
from apache_beam.options.pipeline_options import GoogleCloudOptions, TestOptions

from beam_epca.errors import InputError
from beam_epca.io.commit import OutputCommitter
from beam_epca.io.output_names import SUMMARY_FILE
from beam_epca.transforms.streaming.output import LEDGER_DIRECTORY, StreamOutput

LEASE_DIRECTORY = "leases"
LEASE_FILE_NAME = re.compile(r"(?P<generation>\d+)-(?P<run_id>\w+)\.json")
# A running job must renew its lease at least this often.
RENEWAL_SECONDS = 3.0
# A lease expires this long after its last renewal.
EXPIRY_SECONDS = 60.0
# How often a run that waits for the lease lists the lease files.
RETRY_SECONDS = 0.25
# The files of previous runs are kept, since they tell a restarted job that it has lost the lease.
RETAINED_GENERATIONS = 20

logger = logging.getLogger("beam_epca.stream")


class LeaseFile(NamedTuple):
    """The lease file of one run. `renewal_time` is its modification time, in Unix seconds."""

    generation: int
    run_id: str
    path: str
    renewal_time: float


@dataclass(frozen=True)
class WriterLease:
    """The lease of the run `output.run_id`. All processes of that run share it."""

    output: StreamOutput

    def acquire_for_pipeline(self, pipeline: beam.Pipeline) -> None:
        """Acquire the lease while `pipeline` is built, unless its job may start later or never.

        In that case, the job acquires the lease with its first renewal.

        Raises:
            InputError: If another stream is running, or the directory is not writable.
        """
        output = self.output
        committer = OutputCommitter(output.file_system, output.directory, SUMMARY_FILE, ())
        committer.check_writable(subdirectories=[LEDGER_DIRECTORY])
        cloud_options = pipeline.options.view_as(GoogleCloudOptions)
        # An update replaces the job that holds the lease.
        if cloud_options.update or pipeline.options.view_as(TestOptions).dry_run:
            return
        if cloud_options.template_location:
            self._wait_until_available()
        else:
            self.acquire()

    def acquire(self) -> None:
        """Take the lease. If its holder may have crashed, wait for a renewal or the expiry.

        Raises:
            InputError: If another stream is running.
        """
        file_system = self.output.file_system
        while True:
            latest_files = self._wait_until_available()
            if [file.run_id for file in latest_files] == [self.output.run_id]:
                generation = latest_files[0].generation
            else:
                generation = max((file.generation for file in latest_files), default=0) + 1
            path = self._get_path(f"{generation}-{self.output.run_id}.json")
            self._write_file(path)
            other_files = [file for file in self._list_files() if file.run_id != self.output.run_id]
            if all(file.generation < generation for file in other_files):
                break
            # Of two concurrent runs, at least one lists the file of the other, and retries.
            file_system.delete_files([path])
            time.sleep(random.uniform(0, RETRY_SECONDS))
        min_generation = generation - RETAINED_GENERATIONS
        file_system.delete_files(
            file.path for file in other_files if file.generation < min_generation
        )

    def renew(self) -> None:
        """Check that this run still holds the lease, and extend it.

        Raises:
            InputError: If another stream has taken the lease. The caller must not write.
        """
        files = self._list_files()
        run_file = self._find_run_file(files)
        if run_file is None:
            self.acquire()
        elif run_file.generation < files[-1].generation:
            raise InputError(
                f"another stream has taken over {self.output.directory}, so this job must not "
                "write to it; cancel this job"
            )
        # All workers renew the same file, and GCS limits the write rate of an object.
        elif not 0 <= time.time() - run_file.renewal_time < RENEWAL_SECONDS / 2:
            self._write_file(run_file.path)

    @contextmanager
    def renew_in_background(self) -> Iterator[None]:
        """Call `renew`, and then repeat it in a thread until the `with` block ends."""
        self.renew()
        stop_event = Event()
        thread = Thread(target=self._renew_until, args=(stop_event,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def release(self) -> None:
        """Let the next stream start without waiting. Call this only after the job has ended."""
        try:
            run_file = self._find_run_file(self._list_files())
            if run_file is not None:
                self._write_file(run_file.path, is_released=True)
        except OSError as error:
            logger.warning("The lease of %s was not released: %s", self.output.directory, error)

    def _renew_until(self, stop_event: Event) -> None:
        while not stop_event.wait(RENEWAL_SECONDS):
            try:
                self.renew()
            except InputError:
                # The next call of `renew` outside this thread raises the error again.
                return
            except OSError as error:
                logger.warning("The lease of %s was not renewed: %s", self.output.directory, error)

    def _wait_until_available(self) -> list[LeaseFile]:
        """Wait until no other run holds the lease, and return the files of the last generation."""
        # The modification times come from the clock of the storage, which may be ahead.
        deadline = time.monotonic() + EXPIRY_SECONDS
        renewal_times: dict[str, float] = {}
        while True:
            files = self._list_files()
            latest_files = [file for file in files if file.generation == files[-1].generation]
            holders = {
                file: self._read_holder(file)
                for file in latest_files
                if file.run_id != self.output.run_id
                and time.time() - file.renewal_time <= EXPIRY_SECONDS
            }
            held_files = [file for file, holder in holders.items() if _may_be_running(holder)]
            if not held_files or time.monotonic() > deadline:
                return latest_files
            if not renewal_times:
                logger.info(
                    "Another stream has the lease of %s; waiting up to %d seconds for it to expire",
                    self.output.directory,
                    EXPIRY_SECONDS,
                )
            for file in held_files:
                holder = holders[file]
                initial_time = renewal_times.setdefault(file.run_id, file.renewal_time)
                # A partially written file may be a release instead of a renewal.
                if holder and file.renewal_time != initial_time:
                    raise InputError(
                        f"another stream is writing to {self.output.directory} (process "
                        f"{holder['pid']} on {holder['host']}); stop that stream, or choose "
                        "another output directory"
                    )
            time.sleep(RETRY_SECONDS)

    def _get_path(self, *names: str) -> str:
        return self.output.get_path(LEDGER_DIRECTORY, LEASE_DIRECTORY, *names)

    def _list_files(self) -> list[LeaseFile]:
        """Return the lease files of all runs, in ascending order of generation."""
        files = []
        for name, file in self.output.file_system.list_files(self._get_path(), "*").items():
            match = LEASE_FILE_NAME.fullmatch(name)
            if match:
                generation = int(match["generation"])
                files.append(LeaseFile(generation, match["run_id"], file.path, file.modified_time))
        return sorted(files)

    def _find_run_file(self, files: list[LeaseFile]) -> LeaseFile | None:
        return max((file for file in files if file.run_id == self.output.run_id), default=None)

    def _read_holder(self, file: LeaseFile) -> dict[str, Any]:
        """Return the content of `file`, or an empty dict if it is being rewritten or deleted."""
        try:
            return dict(json.loads(self.output.file_system.read_bytes(file.path)))
        except (FileNotFoundError, json.JSONDecodeError):
            return {}

    def _write_file(self, path: str, is_released: bool = False) -> None:
        holder = {
            "host": socket.gethostname(),
            "pid_namespace": _get_pid_namespace(),
            "pid": os.getpid(),
            "is_released": is_released,
        }
        self.output.file_system.write_bytes(path, json.dumps(holder).encode())


def _may_be_running(holder: dict[str, Any]) -> bool:
    """Return whether the run that wrote `holder` to its lease file may still be running."""
    if holder.get("is_released"):
        return False
    if holder.get("pid_namespace") != _get_pid_namespace():
        return True
    # Beam does not report the end of a pipeline, so the next one in this process replaces it.
    return holder["pid"] != os.getpid() and _is_process_running(holder["pid"])


def _get_pid_namespace() -> str:
    """Return a string that is equal for two processes only if they can compare process ids."""
    parts = [socket.gethostname()]
    # Containers, and machines that were cloned from one image, may have the same host name.
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(parts)


def _is_process_running(pid: int) -> bool:
    try:
        # A killed process remains as a zombie until its parent waits for it.
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        # /proc may hide the processes of other users.
        return psutil.pid_exists(pid)
    except psutil.AccessDenied:
        return True
