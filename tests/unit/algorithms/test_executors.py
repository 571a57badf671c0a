"""The Beam executor and the local executor run the same analyzers to the same model."""

import apache_beam as beam
import numpy as np
import pytest

from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.feature_selection.result import build_selection_model
from beam_epca.algorithms.local_executor import fit_model
from beam_epca.covariance.plans import CovarianceStrategy
from beam_epca.data.blocks import RowBlock
from beam_epca.method_settings import METHODS, Method, MethodSettings
from beam_epca.model import Model
from beam_epca.transforms.fit import FitEPCA
from beam_epca.transforms.methods import fit_transform_for
from beam_epca.transforms.options import local_options
from tests.support.blocks import (
    add_labels,
    build_dense_block,
    fit_method,
    get_selected_indices,
    shard_rows,
)
from tests.support.reading import collect_elements
from tests.support.reference import assert_is_pca, fill_missing, generate_matrix


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_executors_give_equal_models(method):
    data = generate_matrix(0, "measurements")
    rows = [(*row, int(row[1] > 7)) for row in data]
    blocks = shard_rows(rows, np.random.default_rng(0), add_labels(build_dense_block))

    def build_pipeline(pipeline):
        source = pipeline | beam.Create(blocks, reshuffle=False).with_output_types(RowBlock)
        return source | fit_transform_for(method)

    (actual,) = collect_elements(build_pipeline)
    expected = fit_model(blocks, FitContext(method_settings=MethodSettings(method)))
    assert actual.names == expected.names
    all_rows = build_dense_block(list(map(tuple, data))).load()
    np.testing.assert_allclose(
        actual.transform_rows(all_rows), expected.transform_rows(all_rows), atol=1e-5
    )


@pytest.mark.parametrize("strategy", CovarianceStrategy)
def test_local_executor_runs_pca_with_each_strategy(strategy):
    data = generate_matrix(0, "measurements", 200, 120)
    model, _ = fit_method("pca", data, strategy=strategy, components=3)
    data = fill_missing(data)[:, get_selected_indices(model)]
    assert_is_pca(model.eigenvalues, model.components, data, None, 3)


def select_first_by_name(context, columns, _):
    """The entry point of a method that keeps one column, and needs no further pass."""
    names = columns.selected_names.to_pylist()
    reason_codes = np.array([name != min(names) for name in names], int)
    return build_selection_model(context, columns, columns.entropies, reason_codes, ["yes", "no"])


def test_method_is_added_by_one_registry_entry(monkeypatch):
    method = Method(f"{__name__}:select_first_by_name", is_selection=True)
    monkeypatch.setitem(METHODS, "first", method)
    rows = [["b", "c"], ["a", "b"], ["c"]]
    (model,) = collect_elements(lambda p: p | beam.Create(rows) | fit_transform_for("first"))
    model.save("model")
    assert Model.load("model").names == ["a"]


def test_fit_epca_graph_has_the_steps_of_the_paper():
    pipeline = beam.Pipeline(options=local_options())
    pipeline | beam.Create([["a"], ["b"]]) | FitEPCA()
    transforms = pipeline.to_runner_api().components.transforms.values()
    labels = {transform.unique_name for transform in transforms}
    steps = ["CountColumns", "FilterByEntropy", "Covariance", "Eigenpairs"]
    assert {f"FitEPCA/{step}" for step in steps} <= labels
    combine_labels = [
        transform.unique_name
        for transform in transforms
        if transform.spec.urn == "beam:transform:combine_per_key:v1"
    ]
    assert {"CountColumns", "Covariance"} <= {label.split("/")[1] for label in combine_labels}
