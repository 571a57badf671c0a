"""Execute the commands and Python examples in the manual and in the public docstrings."""

import doctest
import inspect
import re
import shutil
import subprocess
import sys
import tomllib
from datetime import date, timedelta
from pathlib import Path

import apache_beam as beam
import duckdb
import numpy as np
import pytest
import scipy.sparse

import beam_epca
from tests.support.manual import (
    DOCS_DIRECTORY,
    PAGES,
    README,
    ROOT,
    is_tested_elsewhere,
    list_commands,
    list_pages,
    read_code_blocks,
    run_page,
    split_commands,
)
from tests.support.reference import (
    generate_table,
    generate_visits,
    read_scores,
    write_lines,
    write_visits,
)

pytestmark = pytest.mark.usefixtures("single_worker")

# 200 visit rows, each with a leading label of -1 or 1.
LABELED_ROWS = [
    [str(index % 2 * 2 - 1), *row] for index, row in enumerate(generate_visits(0, prefix=""))
]

# Pages whose examples only have to succeed. True if they read the output of an earlier fit.
NEEDS_FIT_OUTPUT = {
    "command-line": False,
    "input": False,
    "method": False,
    "output": True,
    "report": True,
}
PAGES_WITH_DEDICATED_TESTS = {"README", "python", "choosing", "scheduled"}
# The Beam YAML and MLTransform tests execute this page.
INTEGRATION_PAGES = {"integrations"}
# test_guides.py executes these pages.
GUIDE_PAGES = {"classify", "recommend", "segment", "web-logs"}


@pytest.fixture(autouse=True)
def _write_example_inputs():
    """Write a small version of each input file that the manual names."""
    for path in ("visits.txt", "new.txt", "visits/a.txt", "dorothea.txt"):
        write_visits(path, LABELED_ROWS)
    write_lines("sites.csv", ["1,news.example"])
    clicks = [f"u{index},{site}" for index, row in enumerate(LABELED_ROWS) for site in row[1:]]
    for path in ("clicks.csv", "logs/2027-01-31"):
        write_lines(path, ["user,item", *clicks])
    for split in ("train", "valid"):
        np.savetxt(f"arcene_{split}.data", generate_table(0, 40, 60).round().clip(0), "%d")
        write_lines(f"arcene_{split}.labels", [1, -1] * 20)


def has_local_examples(page):
    """Return whether `run_page` would execute anything on `page`."""
    for language, source in read_code_blocks(page):
        if language == "python":
            return True
        if language == "sh" and not all(map(is_tested_elsewhere, split_commands(source))):
            return True
    return False


def count_scored_rows(directory):
    table, _ = read_scores(directory)
    return len(table)


def list_package_files(root):
    return {path.relative_to(root) for path in Path(root, "beam_epca").rglob("*.*")}


def list_anchors(page):
    """Return the URL fragment that GitHub generates for each heading of `page`."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_page_with_examples_has_a_test():
    expected = PAGES_WITH_DEDICATED_TESTS | INTEGRATION_PAGES | GUIDE_PAGES | set(NEEDS_FIT_OUTPUT)
    assert {page.stem for page in PAGES if has_local_examples(page)} == expected


def test_list_pages_raises_without_pages(tmp_path):
    with pytest.raises(FileNotFoundError, match="No Markdown pages"):
        list_pages(tmp_path)


def test_page_without_code_blocks_is_an_error(cli):
    page = Path("empty.md")
    page.write_text("# Title\n")
    with pytest.raises(ValueError, match="No shell commands"):
        list_commands([page])
    with pytest.raises(AssertionError, match="no executable examples"):
        run_page(page, cli)


def test_readme_examples_segment_and_score_rows(cli):
    namespace = run_page(README, cli)
    assert set(namespace["segments"]) == set(range(5))
    assert beam_epca.Model.load("out/model").weighting == "tfidf"
    assert count_scored_rows("scored/scores") == 200


@pytest.mark.slow
def test_python_page_examples_produce_documented_results(cli):
    namespace = run_page(DOCS_DIRECTORY / "python.md", cli)
    assert namespace["scores"].shape == (1, 16)
    assert namespace["approximate_rows"].shape == (1, len(namespace["model"].names))
    assert count_scored_rows(next(Path("windows").glob("2*/scores"))) == 3
    user_scores, _ = read_scores("users/scores")
    assert sorted(user_scores["row_id"].to_pylist()) == ["ann", "bob", "eve"]
    assert sorted(beam_epca.load_scores("grouped/scores").ids) == ["ann", "bob", "eve"]
    np.testing.assert_allclose(namespace["reloaded_scores"], namespace["reduced"], atol=1e-6)
    assert namespace["invalid_settings"] == ["min_count"]


@pytest.mark.slow
def test_choosing_page_examples_produce_embeddings_and_feature_ranking(cli):
    namespace = run_page(DOCS_DIRECTORY / "choosing.md", cli)
    assert len(namespace["embeddings"]) == 7
    for embedding in (*namespace["embeddings"].values(), namespace["nmf_factors"]):
        assert embedding.shape == (len(namespace["X"]), 2)
        assert np.ptp(embedding, axis=0).all()
    assert len(namespace["top_features"]) == 10
    assert set(namespace["top_features"]) <= set(namespace["selector"].names)


@pytest.mark.slow
@pytest.mark.parametrize("page_name", NEEDS_FIT_OUTPUT)
def test_page_examples_succeed(cli, page_name):
    if NEEDS_FIT_OUTPUT[page_name]:
        cli("fit", "visits.txt")
    run_page(DOCS_DIRECTORY / f"{page_name}.md", cli)


@pytest.mark.slow
def test_scheduled_page_reads_only_complete_scores(cli):
    page = DOCS_DIRECTORY / "scheduled.md"
    flags = "--user-column=user", "--item-column=item", "--components=64", "--state=state"
    lines = Path("clicks.csv").read_text().splitlines()
    write_lines("old.csv", [*lines, "former user,1"])
    cli("update", "old.csv", *flags, "--partition=2027-01-30", output="scores")
    # One later day is incomplete, and another has no scores.
    shutil.copytree("scores/2027-01-30/scores", "scores/2027-02-01/scores")
    write_lines("scores/2027-02-02/summary.json", ["{}"])

    namespace = run_page(page, cli)
    (script,) = (source for language, source in read_code_blocks(page) if language == "sql")
    connection = duckdb.connect().execute(script)
    views = {name: connection.table(name).df() for name in ("latest_scores", "all_scores")}
    expected, _ = read_scores("scores/2027-01-31/scores")
    for tables in (namespace, views):
        for column in ("row_id", "model_id"):
            assert tables["latest_scores"][column].tolist() == expected[column].to_pylist()
        row_counts = tables["all_scores"]["day"].value_counts().to_dict()
        assert row_counts == {"2027-01-30": 201, "2027-01-31": 201}


@pytest.mark.slow
def test_crontab_entry_scores_previous_day():
    code_blocks = [block for page in PAGES for block in read_code_blocks(page)]
    (entry,) = (source for language, source in code_blocks if language == "crontab")
    yesterday = date.today() - timedelta(days=1)
    shutil.copy("clicks.csv", f"logs/{yesterday}")
    Path(".venv").symlink_to(sys.prefix)
    # The command follows the five schedule fields. Cron would unescape the percent signs.
    command = entry.split(maxsplit=5)[5].replace("\\%", "%").replace("/data/epca", ".")
    subprocess.run(command, shell=True, check=True, capture_output=True)
    assert count_scored_rows(f"scores/{yesterday}/scores") == 200


@pytest.mark.slow
def test_pip_install_from_clone_includes_all_package_files():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [argv[2] for _, argv in list_commands() if argv[:2] == ["pip", "install"]]
    documented_extras = set(re.findall(r"\w+", " ".join(requirements)))
    assert documented_extras <= set(project["optional-dependencies"])

    shutil.copytree(
        ROOT / "beam_epca", "clone/beam_epca", ignore=shutil.ignore_patterns("__pycache__")
    )
    for file_name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file_name, "clone")
    offline_flags = "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
    command = [sys.executable, "-m", "pip", "install", *offline_flags]
    command += ["--no-compile", "--target=../site", requirements[0]]
    subprocess.run(command, cwd="clone", check=True, capture_output=True)

    installed_files = list_package_files("site")
    assert installed_files == list_package_files("clone")
    assert Path("beam_epca/py.typed") in installed_files


@pytest.mark.slow
def test_public_docstring_examples_pass(cli):
    cli("fit", "visits.txt", "--components=8")
    public_objects = {
        name: getattr(beam_epca, name) for name in dir(beam_epca) if not name.startswith("_")
    }
    runner = doctest.DocTestRunner()
    parser = doctest.DocTestParser()
    for name, public_object in public_objects.items():
        namespace = public_objects | {"beam": beam, "scipy": scipy}
        runner.run(parser.get_doctest(inspect.getdoc(public_object), namespace, name, None, 0))
    assert runner.failures == 0
    assert runner.tries > 10


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_link_targets_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target_path = page.parent / target if target else page
        assert target_path.is_file()
        if anchor:
            assert anchor in list_anchors(target_path)
