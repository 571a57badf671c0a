"""`EPCA` and the command line use each other's saved models."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from beam_epca import EPCA, InputError, Model
from tests.support.reference import (
    generate_matrix,
    generate_visits,
    list_varying_names,
    to_dense_matrix,
    write_lines,
    write_visits,
)
from tests.support.sklearn_reference import assert_matches_sklearn_pca


def format_svmlight_line(row):
    return "0 " + " ".join(f"{index + 1}:{row[index]}" for index in np.flatnonzero(row))


def test_project_uses_estimator_model_of_data_frame(cli):
    frame = pd.DataFrame(generate_matrix(0, "measurements", columns=4), columns=list("abcd"))
    estimator = EPCA(2, standardize=True).set_output(transform="pandas")
    expected = estimator.fit_transform(frame)
    assert list(expected) == ["pc_1", "pc_2"]
    estimator.save("model")

    frame[list("dcba")].to_csv("table.csv", index=False)
    run = cli("project", "table.csv", "--model=model")
    np.testing.assert_allclose(run.scores, expected, atol=1e-6)
    loaded = EPCA.load("model")
    np.testing.assert_allclose(loaded.transform(frame[list("badc")]), expected, atol=1e-6)
    with pytest.raises(InputError, match="lacks"):
        loaded.transform(frame[list("abc")])


def test_project_uses_estimator_model_of_sparse_matrix(cli):
    data = generate_matrix(0, "counts")
    estimator = EPCA(2).fit(sp.csr_array(data))
    estimator.save("model")
    path = write_lines("input", map(format_svmlight_line, data))
    run = cli("project", path, "--model=model")
    for actual in (run.scores, EPCA.load("model").transform(data)):
        np.testing.assert_allclose(actual, estimator.transform(data), atol=1e-5)


def test_estimator_and_commands_exchange_models_of_visits(cli):
    rows = generate_visits(0)
    names = list_varying_names(rows)
    data = to_dense_matrix(rows, names)
    matrix = sp.csr_array(data)
    fit_run = cli("fit", write_visits("visits.txt", rows), "--components=4")

    loaded = EPCA.load("out/model", names)
    assert loaded.get_params()["components"] == 4
    assert_matches_sklearn_pca(loaded, data, loaded.transform(matrix))
    loaded_without_names = EPCA.load("out/model")
    actual = loaded_without_names.transform(pd.DataFrame(data, columns=names))
    np.testing.assert_allclose(actual, fit_run.scores, atol=1e-6)
    with pytest.raises(InputError, match="by name"):
        loaded_without_names.transform(matrix)

    EPCA(4, names=names).fit(matrix).save("model")
    np.testing.assert_allclose(Model.load("model").transform(rows), fit_run.scores, atol=1e-5)
    project_run = cli("project", "visits.txt", "--model=model", output="projected")
    np.testing.assert_allclose(project_run.scores, loaded.transform(matrix), atol=1e-5)
