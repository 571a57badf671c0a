"""Expansion of input paths, directories and globs."""

import os
from pathlib import Path

import pytest

from beam_epca import InputError
from beam_epca.beam_io.listing import list_input
from tests.support.reference import write_lines


def create_files(*paths):
    for path in paths:
        write_lines(path, ["content"])


def list_paths(*patterns, **options):
    return [file.path for file in list_input(patterns, **options)]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.txt", ["a.txt"]),
        ("logs", ["logs/b.txt", "logs/day1/c.txt", "logs/day1/d.csv"]),
        ("logs/", ["logs/b.txt", "logs/day1/c.txt", "logs/day1/d.csv"]),
        ("l*/day?", ["logs/day1/c.txt", "logs/day1/d.csv"]),
        ("./logs/*/[cx].*", ["./logs/day1/c.txt"]),
        ("logs/**/*.txt", ["logs/b.txt", "logs/day1/c.txt"]),
        ("logs/**.txt", ["logs/b.txt", "logs/day1/c.txt"]),
        ("logs/_tmp", ["logs/_tmp/e.txt"]),
    ],
)
def test_list_input_expands_patterns(pattern, expected):
    create_files("a.txt", "logs/b.txt", "logs/day1/c.txt", "logs/day1/d.csv")
    create_files("logs/_tmp/e.txt", "logs/.f.txt")
    assert list_paths(pattern) == expected


@pytest.mark.parametrize("pattern", ["logs", "logs/*", "logs/*/a.txt", "logs/**/a.txt"])
def test_list_input_follows_symbolic_links_once(pattern):
    create_files("logs/day1/a.txt", "archive/day2/a.txt")
    os.symlink("../archive/day2", "logs/day2")
    os.symlink("day1", "logs/latest")
    os.symlink("..", "logs/day1/parent")
    actual = sorted(map(os.path.realpath, list_paths(pattern)))
    assert actual == list(map(os.path.realpath, ["archive/day2/a.txt", "logs/day1/a.txt"]))


@pytest.mark.parametrize("pattern", ["logs", "logs/*/*.txt"])
def test_list_input_rejects_unreadable_directory(pattern, monkeypatch):
    create_files("logs/day1/a.txt", "logs/day2/a.txt")
    list_directory = os.listdir

    def deny_day2(path):
        # Permission bits do not restrict the root user.
        if path.endswith("day2"):
            raise PermissionError(13, "Permission denied", path)
        return list_directory(path)

    monkeypatch.setattr(os, "listdir", deny_day2)
    with pytest.raises(InputError, match=r"logs/day2 cannot be read \(Permission denied\)"):
        list_paths(pattern)
    assert list_paths(pattern, required=False) == ["logs/day1/a.txt"]


def test_list_input_rejects_link_without_target():
    create_files("logs/day1/a.txt")
    os.symlink("../unmounted/day2", "logs/day2")
    with pytest.raises(InputError, match="logs/day2 cannot be read"):
        list_paths("logs")


def test_list_input_treats_existing_names_as_literal():
    create_files("run[1]/a.txt", "run1/b.txt", "empty1/c.txt")
    Path("empty[1]").mkdir()
    assert list_paths("run[1]") == list_paths("run[1]/*.txt") == ["run[1]/a.txt"]
    with pytest.raises(InputError, match="no input file matches"):
        list_paths("empty[1]")


@pytest.mark.parametrize(
    ("table_format", "metadata_file", "data_directory"),
    [
        ("Delta Lake", "_delta_log/00000000000000000000.json", "."),
        ("Delta Lake", "_delta_log/00000000000000000007.json", "year=2026/day=3"),
        ("Iceberg", "metadata/v1.metadata.json", "data/day=3"),
        ("Iceberg", "metadata/00001-ab.metadata.json", "data/0101/1100/day=3"),
        ("Hudi", ".hoodie/hoodie.properties", "3"),
    ],
)
def test_list_input_rejects_transactional_tables(table_format, metadata_file, data_directory):
    data_file = f"lake/table/{data_directory}/part-0.parquet"
    create_files(data_file, "lake/plain/part-0.parquet", "lake/plain/metadata/notes.json")
    assert list_paths("lake/table") == [os.path.normpath(data_file)]
    create_files(f"lake/table/{metadata_file}")
    for pattern in ("lake", "lake/table", f"lake/table/{data_directory}/*.parquet", data_file):
        with pytest.raises(InputError, match=f"lake/table is a table in .*{table_format}"):
            list_paths(pattern)
    assert len(list_paths("lake/plain")) == 2
