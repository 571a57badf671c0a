"""Path functions, and atomic writes on the local file system."""

import os

import pytest

from beam_epca.io.arrow_filesystem import resolve_uri
from beam_epca.io.filesystem import join_path
from beam_epca.io.local_filesystem import LOCAL_FILE_SYSTEM
from tests.support.faults import read_files
from tests.support.filesystems import assert_file_system_contract


def test_local_file_system_meets_contract():
    assert_file_system_contract(LOCAL_FILE_SYSTEM, "run[1]")


@pytest.mark.parametrize(
    ("directory", "names", "expected"),
    [
        ("out", ["a", "b"], "out/a/b"),
        ("s3://bucket/out/", ["a", "b"], "s3://bucket/out/a/b"),
        ("gs://bucket", [""], "gs://bucket/"),
    ],
)
def test_join_path_inserts_one_separator(directory, names, expected):
    assert join_path(directory, *names) == expected


def test_resolve_uri_maps_file_uri_to_local_file_system(tmp_path):
    assert resolve_uri(f"{tmp_path.as_uri()}/") == (LOCAL_FILE_SYSTEM, str(tmp_path))


def test_failed_atomic_write_keeps_old_content_and_no_temp_file(monkeypatch):
    LOCAL_FILE_SYSTEM.write_atomically("out/file", b"old", temp_path="out/temp")

    def fail_sync(_descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail_sync)
    with pytest.raises(OSError, match="No space left"):
        LOCAL_FILE_SYSTEM.write_atomically("out/file", b"new", temp_path="out/temp")
    assert read_files("out") == {"file": b"old"}
