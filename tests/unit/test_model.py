"""`Model`: scoring, saving and loading."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from beam_epca import InputError, Model
from tests.support.reference import assert_scores, generate_visits, to_dense_matrix, write_visits

pytestmark = pytest.mark.usefixtures("single_worker")

ROWS = generate_visits(0, prefix="")


@pytest.fixture
def model(cli):
    """A model with all components of `ROWS`, which is saved in out/model."""
    cli("fit", write_visits("visits.txt", ROWS), "--variance", 1)
    return Model.load("out/model")


def test_inverse_transform_recovers_rows_from_all_components(model):
    data = to_dense_matrix(ROWS, model.names)
    scores = model.transform(ROWS)
    assert scores.dtype == np.float32
    assert_scores(scores, model, data)
    np.testing.assert_allclose(model.inverse_transform(scores), data, atol=1e-5)


def test_transform_normalizes_ids_like_the_file_parser(model):
    equivalent_rows = [
        ["1", "2"],
        [1, 2],
        {" 2", "1 "},
        ["1", "2", "2", "unseen"],
        np.array([2, 1]),
    ]
    assert len(np.unique(model.transform(equivalent_rows), axis=0)) == 1


def test_transform_accepts_empty_row_and_empty_input(model):
    assert_scores(model.transform([[]]), model, to_dense_matrix([[]], model.names))
    assert model.transform([]).shape == (0, len(model.eigenvalues))


def test_transform_and_inverse_transform_reject_wrong_shapes(model):
    for rows in (["1", "2"], [1, 2], "12"):
        with pytest.raises(InputError, match="list of rows"):
            model.transform(rows)
    with pytest.raises(InputError, match="components"):
        model.inverse_transform([[1.0]])


def test_transform_does_not_match_dropped_float_id_to_selected_integer_id(cli):
    rows = [*ROWS, ["1", "2.0", "0.5", "1.5"]]
    path = write_visits("visits.txt", rows)
    run = cli("fit", path, "--format=visits", "--min-count=2", "--components=3")
    model = Model.load("out/model")
    assert "2" in model.names
    np.testing.assert_allclose(model.transform(rows[-1:]), run.scores[-1:], atol=1e-6)


def test_save_and_pickle_preserve_model(model):
    model.save("copy")
    for copy in (Model.load(Path("copy")), pickle.loads(pickle.dumps(model))):
        assert copy.build_summary() == model.build_summary()
        assert copy.columns.table() == model.columns.table()
        np.testing.assert_array_equal(copy.transform(ROWS), model.transform(ROWS))


def test_model_files_are_plain_parquet_and_json(model):
    table = pq.read_table("out/model/components.parquet")
    assert table["name"].to_pylist() == model.names
    np.testing.assert_array_equal(table["pc_2"], model.components[1])
    assert json.loads(Path("out/model/model.json").read_text())["format_version"] == 3


def test_load_and_transform_do_not_import_beam(model):
    program = (
        "import sys; from beam_epca import Model; Model.load('out/model').transform([['1']]);"
        "print('apache_beam' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize("file_name", ["model.json", "columns.parquet", "components.parquet"])
def test_load_rejects_truncated_or_missing_file(model, file_name):
    path = Path("out/model", file_name)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="cannot be read"):
        Model.load("out/model")
    path.unlink()
    with pytest.raises(InputError, match="no complete model"):
        Model.load("out/model")


def test_load_rejects_corrupted_loadings(model):
    path = Path("out/model/components.parquet")
    loading_bytes = model.components[0, :2].tobytes()
    path.write_bytes(path.read_bytes().replace(loading_bytes, bytes(len(loading_bytes))))
    with pytest.raises(InputError, match="cannot be read"):
        Model.load("out/model")


def test_load_rejects_files_of_different_fits(model, cli):
    cli("fit", "visits.txt", output="other")
    shutil.copy("other/model/components.parquet", "out/model")
    with pytest.raises(InputError, match="different fits"):
        Model.load("out/model")


def test_load_rejects_newer_format_version(model):
    path = Path("out/model/model.json")
    metadata = json.loads(path.read_text())
    path.write_text(json.dumps(metadata | {"format_version": 99}))
    with pytest.raises(InputError, match="upgrade"):
        Model.load("out/model")
