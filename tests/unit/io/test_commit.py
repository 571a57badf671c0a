"""`OutputCommitter` under crashes, retries and concurrent runs."""

import json
from functools import partial
from itertools import count

import pytest

from beam_epca.io.commit import OutputCommitter, StagedFile
from beam_epca.io.local_filesystem import LOCAL_FILE_SYSTEM, LocalFileSystem
from tests.support.faults import SimulatedCrashError, read_files
from tests.support.reference import write_lines


def build_manifest(files_by_name):
    return {"files": list(files_by_name)}


def stage_run(text, shard_count):
    """Stage a model file and shards that all contain `text`, and return the run's commit call."""
    committer = OutputCommitter(LOCAL_FILE_SYSTEM, "out", "summary.json", ("scores",))

    def stage_file(subdirectory, name=None):
        return StagedFile(write_lines(committer.generate_temp_path(), [text]), subdirectory, name)

    shards = [stage_file("scores") for _ in range(shard_count)]
    return partial(committer.commit, [stage_file("model", "m"), *shards])


def read_committed_text():
    """Return the text that all output files contain, or None if there is no manifest."""
    files = {name: data for name, data in read_files("out").items() if not name.startswith(".")}
    if "summary.json" not in files:
        return None
    assert json.loads(files.pop("summary.json"))["files"] == sorted(files)
    (text,) = set(files.values())
    return text.decode().strip()


def inject_crash(monkeypatch, crash_index):
    """Raise instead of moving or deleting the `crash_index`-th file."""
    operation_indices = count()
    move_files = LocalFileSystem.move_files
    delete_files = LocalFileSystem.delete_files

    def count_operation():
        if next(operation_indices) == crash_index:
            raise SimulatedCrashError

    def move_or_crash(self, targets_by_source):
        for source, target in targets_by_source.items():
            count_operation()
            move_files(self, {source: target})

    def delete_or_crash(self, paths):
        for path in paths:
            count_operation()
            delete_files(self, [path])

    monkeypatch.setattr(LocalFileSystem, "move_files", move_or_crash)
    monkeypatch.setattr(LocalFileSystem, "delete_files", delete_or_crash)


@pytest.mark.parametrize("recovery", ["retry", "new run"])
@pytest.mark.parametrize("crash_index", range(8))
def test_commit_recovers_from_crash_at_any_step(crash_index, recovery, monkeypatch):
    stage_run("old", shard_count=3)(build_manifest)
    commit = stage_run("new", shard_count=2)
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrashError):
        inject_crash(patch, crash_index)
        commit(build_manifest)
    # The first operation deletes the old manifest.
    assert read_committed_text() == ("old" if crash_index == 0 else None)
    if recovery == "new run":
        commit = stage_run("new", shard_count=1)
    for _ in range(2):
        commit(build_manifest)
        assert read_committed_text() == "new"
    assert not any(name.startswith(".") for name in read_files("out"))


def test_repeated_commit_returns_stored_manifest_without_rebuilding_it():
    commit = stage_run("new", shard_count=2)
    expected = commit(build_manifest)
    assert len(expected["files"]) == 3
    assert commit(lambda _: pytest.fail("the manifest was rebuilt")) == expected


def test_slower_of_two_concurrent_runs_fails():
    commit_slower = stage_run("slower", shard_count=2)
    commit_faster = stage_run("faster", shard_count=2)
    commit_faster(build_manifest)
    with pytest.raises(OSError, match="another run"):
        commit_slower(build_manifest)
    assert read_committed_text() == "faster"
