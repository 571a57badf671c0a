"""The report of real output directories: its parsed HTML, and the data of its charts."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from beam_epca import InputError, write_report
from beam_epca.cli.main import main
from beam_epca.evaluation.results import RESULT_TYPES
from tests.support.object_stores import s3_bucket as s3_bucket
from tests.support.reference import (
    generate_visits,
    list_varying_names,
    read_scores,
    to_dense_matrix,
    write_lines,
)
from tests.support.report_page import ReportPage

ROWS = generate_visits(0, 300, 40)
LABELS = ["even", "odd"] * 150
NAMES = list_varying_names(ROWS)
DATA = to_dense_matrix(ROWS, NAMES)
MEANS = DATA.mean(axis=0)
ENTROPIES = -MEANS * np.log2(MEANS) - (1 - MEANS) * np.log2(1 - MEANS)
IS_SELECTED = ENTROPIES > 0.3
DASH = "\N{EN DASH}"


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """A directory with the outputs `fit`, `project`, `table`, and `daily` with two partitions."""
    root = tmp_path_factory.mktemp("outputs")
    lines = [" ".join([label, *row]) for label, row in zip(LABELS, ROWS, strict=True)]
    table_lines = ["a,b", *(f"{index % 11}.5,{index**2 % 7}.25" for index in range(300))]
    table_lines += ["1,<b>\x01", "1,2,3"]

    def run_command(command, input_lines, output_name, *flags):
        input_path = write_lines(root / "in.txt", input_lines)
        argv = [command, input_path, "--output", root / output_name, *flags]
        assert main(list(map(str, argv))) == 0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("beam_epca"), "handlers", [])
        run_command("fit", lines, "fit", "--has-label", "--min-entropy=0.3", "--components=5")
        run_command("project", [*lines[:9], "odd new"], "project", "--model", root / "fit/model")
        run_command("fit", table_lines, "table", "--components=1", "--flat")
        flags = "--state", root / "state", "--components=3", "--has-label", "--min-entropy=0.3"
        run_command("update", lines[:100], "daily", "--partition=day9", *flags)
        run_command("update", lines[100:], "daily", "--partition=day10", *flags)
    return root


@pytest.fixture(autouse=True)
def _copy_outputs(outputs, tmp_path):
    shutil.copytree(outputs, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def build_report(monkeypatch):
    """A function that writes and parses a report. It records the charts instead of drawing them."""
    charts = {}

    def record_chart(figure, *_, **__):
        (axes,) = figure.axes
        charts[axes.get_ylabel()] = axes

    monkeypatch.setattr(Figure, "savefig", record_chart)

    def write_and_parse(directory="fit", names=None):
        charts.clear()
        return ReportPage(write_report(directory, names), charts)

    return write_and_parse


def read_summary(directory):
    return json.loads(Path(directory, "summary.json").read_text())


def write_summary(directory, **values):
    write_lines(f"{directory}/summary.json", [json.dumps({"product": "beam-epca"} | values)])


def update_summary(directory, **values):
    write_summary(directory, **(read_summary(directory) | values))


def replace_shards(directory, subdirectory, tables):
    """Replace the files of `subdirectory` by one per table, on disk and in the summary."""
    shutil.rmtree(Path(directory, subdirectory), ignore_errors=True)
    Path(directory, subdirectory).mkdir()
    paths = [path for path in read_summary(directory)["files"] if not path.startswith(subdirectory)]
    for index, table in enumerate(tables):
        paths.append(f"{subdirectory}/{index:05}.parquet")
        pq.write_table(table, Path(directory, paths[-1]))
    update_summary(directory, files=paths)


def replace_labels(labels):
    table = read_scores("fit/scores")[0].drop_columns("label")
    replace_shards("fit", "scores", [table.append_column("label", pa.array(labels, pa.string()))])


def write_selection_output(directory):
    """Write a `select` output, whose selected columns are not those with the highest entropy."""
    shutil.copytree("fit", directory)
    columns = pq.read_table("fit/model/columns.parquet")
    reversed_columns = columns.take(np.arange(len(columns))[::-1])
    reversed_columns = reversed_columns.set_column(1, "kept", columns["kept"])
    pq.write_table(reversed_columns, f"{directory}/model/columns.parquet")
    update_summary(
        directory, command="select", method="window", eigenvalues=[], variance_explained=0.75
    )
    selected = {
        "name": ["s0"],
        "kept": [True],
        "score": [0.5],
        "reason": ["best"],
        "like": pa.nulls(1, pa.string()),
    }
    dropped = {
        "name": [f"d{index}" for index in range(2000)],
        "kept": [False] * 2000,
        "score": pa.nulls(2000, pa.float64()),
        "reason": ["correlated"] * 2000,
        "like": ["s0"] * 2000,
    }
    replace_shards(directory, "selection", [pa.table(selected), pa.table(dropped)])
    replace_shards(directory, "scores", [])


def write_evaluation_output(directory):
    metrics = {"columns": 40, "k": 5, "variance_share": None, "seconds": 1.5, "peak_bytes": 2**21}
    metrics |= {"knn": 0.9, "knn_balanced": 0.8, "svm": 0.7, "svm_balanced": 0.6}
    baseline = {"method": "none", "sweep": None, "value": None, "error": None} | metrics
    sweep = baseline | {"method": "pca", "sweep": "variance"}
    failure = baseline | dict.fromkeys(metrics) | {"method": "lda", "error": "one <label>"}
    write_summary(
        directory,
        command="evaluate",
        rows=300,
        rows_rejected=0,
        rows_train=240,
        rows_test=60,
        layout=read_summary("fit")["layout"],
        seconds=1,
        results=[baseline, sweep | {"value": 0.9}, sweep | {"value": 0.5, "knn": 0.25}, failure],
    )


@pytest.mark.slow
def test_report_is_self_contained_and_imports_neither_beam_nor_pyplot():
    code = """
import sys, matplotlib
from beam_epca.report.page import write_report
original_rc_params = [*dict.items(matplotlib.rcParams)]
print(write_report('fit/'))
assert [*dict.items(matplotlib.rcParams)] == original_rc_params
assert not {'apache_beam', 'matplotlib.pyplot'} & set(sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, "fit/report.html\n"), process.stderr
    page = ReportPage("fit/report.html", {})
    assert page.find_texts(".//h2") == [
        "Input",
        "Selected columns",
        "Explained variance",
        "Loadings",
        "Scores",
    ]
    # The first link is the empty icon.
    link_prefixes = re.findall(r'(?:src|href)="(.{,27})', page.source)
    assert link_prefixes[1:] == ["data:image/png;base64,iVBOR"] * 6
    assert not re.search(r"://|url\(|<script", page.source)
    assert sorted(os.listdir("fit")) == ["model", "report.html", "scores", "summary.json"]


@pytest.mark.slow
def test_input_section_lists_row_counts_and_input_schema(build_report):
    page = build_report()
    assert page.find_texts(".//dt") == ["Rows", "Input schema", "Weighting"]
    assert page.find_texts(".//dd")[0] == "300 read, 0 rejected"


def test_selected_columns_section_matches_numpy(build_report):
    page = build_report()
    selected_count = IS_SELECTED.sum()
    variance_fractions = DATA.var(axis=0) / DATA.var(axis=0).sum()
    assert f"{selected_count} of {len(NAMES)} columns were selected" in page.text
    assert f"{variance_fractions[~IS_SELECTED].sum():.1%} of the total variance" in page.text

    lines = page.get_chart_lines("entropy (bits)")
    np.testing.assert_allclose(lines["selected"][:, 1], np.sort(ENTROPIES[IS_SELECTED])[::-1])
    np.testing.assert_allclose(lines["dropped"][:, 1], np.sort(ENTROPIES[~IS_SELECTED])[::-1])
    assert lines[f"cutoff: {selected_count}"][0, 0] == selected_count + 0.5
    last_point = page.get_chart_lines("cumulative fraction of variance")["selected"][-1]
    np.testing.assert_allclose(last_point, [selected_count, variance_fractions[IS_SELECTED].sum()])


def test_explained_variance_and_loadings_match_numpy(build_report):
    page = build_report()
    eigenvalues, eigenvectors = np.linalg.eigh(np.cov(DATA[:, IS_SELECTED].T))
    ratios = eigenvalues[::-1][:5] / eigenvalues.sum()
    components = eigenvectors.T[::-1][:5]
    cumulative_ratios = page.charts["cumulative explained variance"].lines[0].get_ydata()
    np.testing.assert_allclose(cumulative_ratios, ratios.cumsum())

    loadings_by_heading = page.get_loadings()
    assert list(loadings_by_heading) == [
        f"Component {number} {ratio:.1%}" for number, ratio in enumerate(ratios, 1)
    ]
    for loadings, component in zip(loadings_by_heading.values(), components, strict=True):
        top_indices = np.argsort(-abs(component))[:10]
        assert list(loadings) == list(np.array(NAMES)[IS_SELECTED][top_indices])
        actual = np.array(list(loadings.values()))
        expected = component[top_indices]
        np.testing.assert_allclose(actual * np.sign(actual @ expected), expected, rtol=0.006)


def test_scatter_plots_color_each_row_by_label(build_report):
    page = build_report()
    _, scores = read_scores("fit/scores")
    assert page.find_texts(".//li") == ["even (150)", "odd (150)"]
    legend_colors = [swatch.get("style")[-7:] for swatch in page.root.iterfind(".//li/i")]
    for y_label, score_indices in (("component 2", [0, 1]), ("component 4", [2, 3])):
        points = page.charts[y_label].collections[0]
        colors = map(to_hex, points.get_facecolors())
        actual = zip(points.get_offsets().tolist(), colors, strict=True)
        expected = zip(scores[:, score_indices].tolist(), legend_colors * 150, strict=True)
        assert sorted(actual) == sorted(expected)


def test_rejected_lines_are_escaped_and_located(build_report):
    page = build_report("table")
    assert "300 read, 2 rejected" in page.text
    reasons = pq.read_table("table/rejected")["reason"].to_pylist()
    assert page.get_table_rows() == [
        [r"1,<b>\x01", reasons[0].replace("\x01", r"\x01"), "in.txt:302"],
        ["1,2,3", reasons[1], "in.txt:303"],
    ]


def test_single_flat_component_is_plotted_as_histogram(build_report):
    page = build_report("table")
    assert sum(bar.get_height() for bar in page.charts["rows"].patches) == 300
    assert "no labels" in page.text


def test_rejected_sample_includes_rare_reason_and_truncates_text(build_report):
    records = {
        "source": [None] * 50,
        "line": range(1, 51),
        "text": ["x" * 10**5] * 50,
        "reason": ["common"] * 49 + ["rare"],
    }
    replace_shards("table", "rejected", [pa.table(records)])
    page = build_report("table")
    assert [row[1] for row in page.get_table_rows()] == ["common"] * 7 + ["rare"]
    assert len(page.source) < 20_000


def test_legend_groups_rare_and_missing_labels(build_report):
    replace_labels(["common"] * 50 + [None] * 10 + [f"u{index:03}" for index in range(240)])
    legend = build_report().find_texts(".//li")
    assert len(legend) == 10
    assert legend[0] == "common (50)"
    assert legend[-1] == "232 more, or no label (242)"


def test_display_names_and_labels_are_escaped_and_truncated(build_report):
    printable_texts = ["<script>alert(1)</script>", r"$\frac{$", "_hidden", "東京 &amp;"]
    texts = [*printable_texts, "a\x1b\u202eb", "w" * 5000]
    replace_labels(texts * 50)
    lines = [f"{name}\t{texts[index % 6]}" for index, name in enumerate(NAMES)]
    page = build_report(names=write_lines("names.tsv", lines))
    expected_texts = {*printable_texts, r"a\x1b\u202eb"}
    assert set(page.find_texts(".//li/bdi")) == {*expected_texts, "w" * 60 + "…"}
    assert set(page.find_texts(".//div/span/bdi")) == {*expected_texts, "w" * 80 + "…"}


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (None, "cannot be read.*; names takes a CSV"),
        (b"", "no id in"),
        (b"s1\ns2\n", "no id in"),
        (b"shop,s1\nnews,s2\n", r"no id in names.csv .* such as 's\d+'"),
        (b"PK\3\4\x14\0\0\0\xe9\x81", "save a workbook as CSV"),
        ("s1;Café".encode("cp1252"), "pass encoding"),
    ],
)
def test_write_report_rejects_invalid_names_file(content, expected_message):
    if content is not None:
        Path("names.csv").write_bytes(content)
    with pytest.raises(InputError, match=expected_message):
        write_report("fit", "names.csv")
    assert not Path("fit/report.html").exists()


def test_report_command_names_flags_in_errors(cli):
    Path("names.csv").write_bytes("s1;Café".encode("cp1252"))
    assert "pass --encoding" in cli.expect_error("report", "fit", "--names=names.csv", output=None)


def test_write_report_suggests_keyword_for_typo():
    with pytest.raises(TypeError, match="did you mean 'names'"):
        write_report("fit", name="names.csv")


def test_report_states_that_run_has_no_scores(build_report):
    replace_shards("fit", "scores", [])
    assert "wrote no scores" in build_report().text


def test_project_report_has_scores_but_no_loadings(build_report):
    page = build_report("project")
    assert "10 read" in page.text
    assert "Unknown ids1 of the visits" in page.text
    assert not page.get_loadings()
    assert len(page.charts["component 2"].collections[0].get_offsets()) == 10


def test_update_report_shows_latest_partition_and_drift(build_report):
    page = build_report("daily")
    latest_summary = read_summary("daily/day10")
    drift = latest_summary["drift"]
    assert latest_summary["model_id"] in page.text
    assert "From day9 to day10" in page.text
    rows = page.get_table_rows()
    assert [row[:3] for row in rows] == [["day9", "1", "100"], ["day10", "2", "200"]]
    assert rows[1][-1] == f"{drift['variance_retained']:.1%}"
    assert page.get_chart_lines("retained variance")["retained"][1, 1] == drift["variance_retained"]
    assert f"Median principal angle{drift['angles'][1]:.1f}°" in page.text
    assert drift["columns_left"] == len(drift["left"]) > 0
    assert page.get_chart_lines("columns")["removed"][1, 1] == drift["columns_left"]
    assert f"Columns removed{drift['columns_left']}: {', '.join(drift['left'])}" in page.text
    assert "aligned score 2" in page.charts


def test_stream_report_shows_last_window_that_has_a_model(build_report):
    shutil.copytree("fit", "live/1")
    update_summary("live/1", command="stream")
    write_summary(
        "live/2",
        command="stream",
        rows=1,
        rows_rejected=0,
        seconds=0,
        files=[],
        skipped="one row",
        components=0,
        eigenvalues=[],
    )
    write_lines("live/other/summary.json", ["written by another program"])
    page = build_report("live")
    assert len(page.get_loadings()) == 5
    assert [row[0] for row in page.get_table_rows()] == ["1", "2 (no model: one row)"]
    assert "No modelone row" in build_report("live/2").text


def test_block_components_are_ranked_across_blocks(build_report):
    update_summary(
        "fit",
        method="block",
        eigenvalues=[3, 1, 4, 1.5, 0.5],
        block_components=[2, 3],
        variance_share=0.5,
    )
    loadings = {"pc_1": [0.6, 0.8, 1, 0], "pc_2": [0.8, -0.6, 0, 1], "pc_3": [0, 0, 0.5, 0.25]}
    table = pa.table({"name": list("abcd"), "block": [1, 1, 2, 2]} | loadings)
    pq.write_table(table, "fit/model/components.parquet")
    page = build_report()
    assert list(page.get_loadings().items())[:4] == [
        ("Component 3 20.0%, block 2", {"c": 1}),
        ("Component 1 15.0%, block 1", {"b": 0.8, "a": 0.6}),
        ("Component 4 7.5%, block 2", {"d": 1}),
        ("Component 2 5.0%, block 1", {"a": 0.8, "b": -0.6}),
    ]
    cumulative_ratios = page.charts["cumulative explained variance"].lines[0].get_ydata()
    np.testing.assert_allclose(cumulative_ratios, [0.2, 0.35, 0.425, 0.475, 0.5])
    assert page.charts["component 1"].get_xlabel() == "component 3"
    assert "entropy (bits)" not in page.charts


def test_lda_report_plots_separation(build_report):
    update_summary("fit", method="lda")
    assert "cumulative explained separation" in build_report().charts


def test_kernel_report_has_no_loadings(build_report):
    update_summary("fit", method="kernel")
    pq.write_table(pa.table({"pc_1": [1.0]}), "fit/model/components.parquet")
    assert "columns have no loadings" in build_report().text


def test_select_report_lists_selected_and_dropped_columns(build_report):
    write_selection_output("selected")
    page = build_report("selected", write_lines("names.csv", ["s0,Home"]))
    assert "window method selected 1 of 2,001 columns" in page.text
    assert "explain 75.0%" in page.text
    rows = page.get_table_rows()
    assert rows[:2] == [["Home s0", "0.5"], ["d0", DASH, "Home s0"]]
    assert len(rows) == 16
    assert page.find_texts(".//div/p") == ["Reason: best.", "Reason: correlated."]
    # The columns were not selected by entropy, so the chart has no cutoff line.
    assert list(page.get_chart_lines("entropy (bits)")) == ["dropped", "selected"]


def test_fit_report_includes_selection_in_subdirectory(build_report):
    write_selection_output("selected")
    shutil.move("selected", "fit")
    assert build_report().find_texts(".//h2")[-2:] == ["Scores", "Feature selection selected/"]


@pytest.mark.parametrize("directory", ["fit", "fit/evaluation"])
def test_evaluation_section_shows_results_failures_and_sweeps(build_report, directory):
    write_evaluation_output("fit/evaluation")
    page = build_report(directory)
    metrics = ["90.0%", "80.0%", "70.0%", "60.0%", "40", "5", DASH, "1.50", "2.0"]
    assert page.get_table_rows()[:2] == [["none", *metrics], ["pca --variance 0.9", *metrics]]
    assert "lda could not run: one <label>" in page.text
    assert page.get_chart_lines("accuracy")["KNN"][:, 1].tolist() == [0.25, 0.9]


@pytest.mark.parametrize(
    ("task", "metrics", "y_label"),
    [
        ("recommendation", ["recall_at_20", "ndcg_at_20"], "recall@20"),
        ("classification", ["knn_balanced", "svm_balanced", "knn", "svm"], "KNN balanced accuracy"),
    ],
)
def test_evaluation_section_compares_weightings_with_baseline(build_report, task, metrics, y_label):
    def create_result(metric_value, weighting, sweep=None, value=None, method="pca"):
        result = {"method": method, "weighting": weighting, "sweep": sweep, "value": value}
        return dict.fromkeys(RESULT_TYPES) | result | dict.fromkeys(metrics, metric_value)

    write_evaluation_output("evaluation")
    baseline = create_result(0.5, "none", method="popular" if task == "recommendation" else "none")
    best = {"result_index": 2, "metric": metrics[0], "command": "fit"}
    update_summary(
        "evaluation",
        task=task,
        best=best | {"settings": {"weighting": "degree"}},
        read_settings={"columns": ["<b>", "x"]},
        results=[
            baseline,
            create_result(0.1, "none", "components", 8),
            create_result(0.4, "degree", "components", 8),
            create_result(0.3, "degree", "components", 2),
        ],
        **{"ids_held_out": 90, "ids_unknown": 7, "ids_repeated": 0, "rows_unmatched": 0},
    )
    page = build_report("evaluation")
    assert "beat every setting" in page.text
    assert ("7 held-out ids are in no training row" in page.text) == (task == "recommendation")
    assert page.find_texts(".//code") == [
        "beam-epca fit INPUT --columns '<b>' --columns x --weighting degree"
    ]
    assert page.get_table_rows()[2][0] == "pca --weighting degree --components 8"
    lines = {label: points[:, 1] for label, points in page.get_chart_lines(y_label).items()}
    np.testing.assert_equal(
        lines, {"none": [np.nan, 0.1], "degree": [0.3, 0.4], "baseline": [0.5, 0.5]}
    )

    results = [create_result(0.1, "none", "weighting"), create_result(0.6, "degree", "weighting")]
    update_summary("evaluation", results=[baseline, *results])
    page = build_report("evaluation")
    assert "beat every setting" not in page.text
    assert [bar.get_height() for bar in page.charts[y_label].patches] == [0.1, 0.6]


def test_report_names_weighting_and_reads_summary_without_one(build_report):
    settings = read_summary("fit")["settings"]
    update_summary("fit", settings=settings | {"weighting": "tfidf"})
    page = build_report()
    assert page.find_texts(".//dd")[2].startswith("tfidf: ")
    assert "of the selected columns, after tfidf weighting" in page.text
    assert "values before weighting" in page.text

    del settings["weighting"]
    update_summary("fit", settings=settings)
    page = build_report()
    assert page.find_texts(".//dd")[2] == "none"
    assert "weighting" not in page.text


@pytest.mark.slow
def test_write_report_preserves_report_of_another_program(build_report):
    Path("table/report.html").write_text("<!doctype html>other")
    with pytest.raises(InputError, match="not written by beam-epca"):
        build_report("table")
    assert Path("table/report.html").read_text() == "<!doctype html>other"


def test_write_report_replaces_previous_report(build_report):
    build_report("project")
    update_summary("project", rows=12_345)
    assert "12,345" in build_report("project").text


@pytest.mark.parametrize("directory", ["absent", "state", "in.txt", ""])
def test_write_report_rejects_directory_without_output(directory):
    with pytest.raises(InputError, match=r"no summary\.json"):
        write_report(directory)


@pytest.mark.parametrize("relative_path", ["summary.json", "model/columns.parquet"])
def test_corrupt_output_preserves_previous_report(build_report, relative_path):
    previous_source = build_report("table").source
    os.truncate(f"table/{relative_path}", 100)
    with pytest.raises(InputError, match="copy it again"):
        build_report("table")
    assert Path("table/report.html").read_text("utf-8") == previous_source


def test_write_report_names_the_extra_if_matplotlib_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(InputError, match="pip install matplotlib"):
        write_report("fit")


@pytest.mark.slow
def test_report_on_object_store_equals_local_report(s3_bucket, build_report, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_bucket.proxy.get_url())
    s3_bucket.put_directory("daily")
    original_keys = s3_bucket.list_keys("daily/")
    assert write_report("s3://data/daily/") == "s3://data/daily/report.html"
    assert s3_bucket.list_keys("daily/") == original_keys | {"report.html"}
    assert s3_bucket.get_object("daily/report.html").decode() == build_report("daily").source
