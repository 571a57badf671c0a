"""Write this directory's fixtures into the working directory. Runs only on release 0.2.1."""

import json
import os
import runpy
import shutil
from pathlib import Path
from unittest import mock

import apache_beam as beam
import numpy as np
import pyarrow.parquet as pq
import scipy.sparse as sp
from apache_beam.ml.transforms.base import MLTransform

import beam_epca
from beam_epca import EPCA, EPCAScores, Model, local_options
from beam_epca.cli.main import main

# Each model's input, and the command that fits it.
MODELS = {
    "pca-visits": ("visits.txt", "fit --has-id --has-label --components=3 --min-entropy=0.45"),
    "pca-table": ("table.csv", "fit --id-column=id --components=3 --standardize --whiten"),
    "pca-svmlight": ("counts.svm", "fit --variance=0.6"),
    "pca-events": (
        "events.csv",
        "fit --user-column=user --item-column=item --weight-column=weight --components=3",
    ),
    "pca-aligned": ("visits-2.txt", "fit --has-id --has-label --align-to=models/pca-visits/model"),
    "block": ("visits.txt", "fit --has-id --has-label --method=block --blocks=2 --components=2"),
    "lda": ("visits.txt", "fit --has-id --has-label --method=lda"),
    "kernel": ("table.csv", "fit --id-column=id --method=kernel --landmarks=20 --components=3"),
    "entropy": ("visits.txt", "select --has-id --has-label --method=entropy --max-columns=5"),
    "missing": ("table.csv", "select --id-column=id --method=missing --max-missing=0.15"),
    "variance": ("counts.svm", "select --method=variance --top=4"),
    "correlation": ("table.csv", "select --id-column=id --method=correlation --max-correlation=.5"),
    "target": ("counts.svm", "select --method=target --correlation=spearman --top=3"),
    "window": ("visits.txt", "select --has-id --has-label --method=window --window-share=0.1"),
}
# Each state's input. A partition stores cross-products when they are smaller than its rows.
STATES = {
    "visits-rows": ("short-visits.txt", "--no-id --no-label"),
    "visits-cross-products": ("long-visits.txt", "--no-id --no-label"),
    "table-rows": ("wide-table.csv", ""),
    "table-cross-products": ("long-table.csv", ""),
}
random = np.random.default_rng(21)


def run_command(command):
    assert main(command.split()) == 0, command


def write_lines(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines))


def write_input(name, lines, rows):
    """Write an input file, and beside it the same `rows` in the form `Model.transform` takes."""
    write_lines(f"inputs/{name}", lines)
    write_lines(f"inputs/{name}.json", [json.dumps(rows)])


def generate_visits(row_count, site_count):
    weights = 1 / np.arange(1, site_count + 1)
    draws = random.choice(site_count, (row_count, 5), p=weights / weights.sum())
    return [[f"s{site}" for site in dict.fromkeys(draw)] for draw in draws]


def generate_table(row_count, names="abcde"):
    """Return CSV lines and dicts of correlated columns. Later columns have more missing values."""
    mixing = random.normal(size=(len(names), len(names)))
    values = np.round(random.normal(size=(row_count, len(names))) @ mixing + 10, 3)
    is_missing = random.random(values.shape) < np.linspace(0, 0.3, len(names))
    is_missing[:2] = False
    rows = np.where(is_missing, None, values).tolist()
    lines = [",".join("" if value is None else str(value) for value in row) for row in rows]
    return lines, [dict(zip(names, row, strict=True)) for row in rows]


def write_inputs():
    for name, site_count in ("visits.txt", 14), ("visits-2.txt", 17):
        rows = generate_visits(40, site_count)
        lines = [f"u{index} {'xyz'[index % 3]} {' '.join(row)}" for index, row in enumerate(rows)]
        write_input(name, lines, rows)

    lines, rows = generate_table(40)
    lines = [f"r{index},{line}" for index, line in enumerate(lines)]
    write_input("table.csv", ["id,a,b,c,d,e", *lines], rows)

    counts = random.integers(1, 6, (40, 9)) * (random.random((40, 9)) < 0.5)
    lines = []
    for index, row in enumerate(counts):
        entries = " ".join(f"{column + 1}:{row[column]}" for column in np.flatnonzero(row))
        lines.append(f"{index % 2} {entries}")
    rows = [{str(column + 1): int(row[column]) for column in np.flatnonzero(row)} for row in counts]
    write_input("counts.svm", lines, rows)

    rows = [{site: int(random.integers(1, 5)) for site in row} for row in generate_visits(30, 10)]
    lines = [f"u{index},{site},{row[site]}" for index, row in enumerate(rows) for site in row]
    write_input("events.csv", ["user,item,weight", *lines], rows)

    write_lines("inputs/short-visits.txt", map(" ".join, generate_visits(12, 30)))
    write_lines("inputs/long-visits.txt", map(" ".join, generate_visits(300, 8)))
    names = [f"x{index}" for index in range(30)]
    write_lines("inputs/wide-table.csv", [",".join(names), *generate_table(8, names)[0]])
    write_lines("inputs/long-table.csv", ["a,b,c,d,e", *generate_table(300)[0]])
    return counts


def write_scores(name, input_name):
    """Store what `project` and `Model.transform` return for the model `name`."""
    directory = f"models/{name}"
    run_command(f"project inputs/{input_name} --model={directory}/model --output=temp/project")
    (scores_directory,) = {path.parent for path in Path("temp/project").rglob("*.parquet")}
    pq.write_table(pq.read_table(scores_directory), f"{directory}/project.parquet")
    shutil.rmtree("temp/project")
    rows = json.loads(Path(f"inputs/{input_name}.json").read_text())
    scores = Model.load(f"{directory}/model").transform(rows)
    np.save(f"{directory}/transform.npy", scores.toarray() if sp.issparse(scores) else scores)


def write_models(counts):
    for name, (input_name, command) in MODELS.items():
        run_command(f"{command} --input=inputs/{input_name} --output=temp/{name}")
        shutil.copytree(f"temp/{name}/model", f"models/{name}/model")
        write_scores(name, input_name)
    EPCA(3).fit(sp.csr_array(counts)).save("models/pca-estimator/model")
    write_scores("pca-estimator", "counts.svm")


def write_states():
    for name, (input_name, flags) in STATES.items():
        run_command(
            f"update inputs/{input_name} --state=states/{name} --partition=day1 --components=2 "
            f"--output=temp/{name} {flags}"
        )


def write_stream():
    helper_path = Path(__file__).parents[2] / "support/watched_stream.py"
    run_watched_stream = runpy.run_path(str(helper_path))["run_watched_stream"]
    lines = Path("inputs/visits.txt").read_text().splitlines()
    write_lines("stream/incoming/a.txt", lines[:20])
    write_lines("stream/incoming/b.txt", lines[20:30])
    os.chdir("stream")
    # The ledger and the summary name each input by its canonical path: root it at /stream.
    with mock.patch(
        "beam_epca.transforms.storage.canonical", lambda path: f"/stream/{os.path.relpath(path)}"
    ):
        run_watched_stream(
            "out", watch="incoming", window="1m", has_id=True, has_label=True, components=2
        )
    os.chdir("..")


def write_artifacts():
    visits = json.loads(Path("inputs/visits.txt.json").read_text())
    rows = [{"user": f"u{index}", "sites": sites} for index, sites in enumerate(visits)]
    with beam.Pipeline(options=local_options()) as pipeline:
        fit = MLTransform(write_artifact_location="ml_transform/artifacts")
        scores = EPCAScores(columns=["sites"], output_column="embedding", components=3, whiten=True)
        (
            pipeline
            | beam.Create(rows)
            | fit.with_transform(scores)
            | beam.Map(json.dumps)
            | beam.io.WriteToText("ml_transform/expected.jsonl", shard_name_template="")
        )


if __name__ == "__main__":
    assert beam_epca.__version__ == "0.2.1"
    write_models(write_inputs())
    write_states()
    write_stream()
    write_artifacts()
    shutil.rmtree("temp")
