"""A round trip: Spark writes the input, and loads and joins the scores."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from beam_epca import Model
from tests.support.containers import MATRIX
from tests.support.manual import ROOT
from tests.support.reference import assert_is_pca, assert_scores

pytestmark = pytest.mark.spark

# A cast to a float would merge these ids.
FIRST_USER = 2**60
EVENT_FLAGS = "--user-column={key} --item-column=item --weight-column=rating"
# The arguments of each job, its passthrough column, and that column's type in Spark.
JOBS = {
    "vectors": ("users --vector-column=features", "user", "bigint"),
    "maps": ("users --vector-column=visits", "digest", "binary"),
    "partitions": (f"events {EVENT_FLAGS}", "digest", "binary"),
    "json": (f"events-json {EVENT_FLAGS}", "user", "bigint"),
}


def run_spark(step):
    python = str(ROOT / os.environ["SPARK_PYTHON"])
    environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": python}
    script = ROOT / "tests/support/spark_steps.py"
    # -P keeps the script's directory, whose modules could hide others, out of the import path.
    subprocess.run([python, "-P", script, step], env=environment, check=True, timeout=300)


def test_scores_join_to_the_user_table_without_a_cast(cli):
    matrix = MATRIX[MATRIX.any(axis=1)].astype(float)
    Path("rows.json").write_text(json.dumps(list(enumerate(matrix.tolist(), FIRST_USER))))
    run_spark("write")
    for name, (arguments, key, _) in JOBS.items():
        flags = f"--passthrough={key}", "--components=3"
        cli("fit", *arguments.format(key=key).split(), *flags, output=f"out-{name}")
    run_spark("join")

    joined = json.loads(Path("joined.json").read_text())
    for name, (_, _, expected_type) in JOBS.items():
        assert joined[f"out-{name}"]["key_type"] == expected_type
        users, scores = zip(*sorted(joined[f"out-{name}"]["rows"]), strict=True)
        assert list(users) == list(range(FIRST_USER, FIRST_USER + len(matrix)))
        model = Model.load(f"out-{name}/model")
        data = matrix[:, [int(column) - 1 for column in model.names]]
        assert_is_pca(model.eigenvalues, model.components, data, max_components=3)
        assert_scores(np.array(scores), model, data)
