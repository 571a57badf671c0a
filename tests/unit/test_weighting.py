"""Weighted fits and their models, without a pipeline, against a dense reference."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from sklearn.decomposition import KernelPCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_extraction.text import TfidfTransformer

from beam_epca import EPCA, InputError, Model
from beam_epca.covariance.plans import CovarianceStrategy
from tests.support.blocks import fit_frame
from tests.support.marks import mark_slow
from tests.support.reference import assert_same_up_to_sign
from tests.support.weighting import (
    FIT_SETTINGS,
    MIN_COUNT,
    WEIGHTINGS,
    ReferenceModel,
    ReferenceWeighting,
    generate_frames,
    to_dicts,
    to_id_lists,
)

EACH_WEIGHTING = pytest.mark.parametrize("weighting", WEIGHTINGS)
EACH_CONTAINER = pytest.mark.parametrize("container", ["sparse", "dense"])
INVALID_VALUES = [
    *(("dense", weighting, np.nan, "missing") for weighting in WEIGHTINGS),
    *(("sparse", weighting, -0.5, "negative") for weighting in ("log", "tfidf", "degree")),
    ("dense", "degree", -0.5, "negative"),
]


def test_reference_tfidf_equals_scikit_learn():
    training, new = generate_frames(0)
    reference = ReferenceWeighting(training, "tfidf")
    transformer = TfidfTransformer().fit(np.log1p(reference.select_columns(training)))
    expected = transformer.transform(np.log1p(reference.select_columns(new))).toarray()
    np.testing.assert_allclose(reference.weight_rows(new), expected, rtol=1e-12)


@EACH_WEIGHTING
@pytest.mark.parametrize("container", ["visits", "sparse", "dense"])
@pytest.mark.parametrize("seed", mark_slow(range(4), except_for=[2, 3]))
def test_model_matches_reference_for_any_sharding(weighting, container, seed):
    # With 90 columns, the rows stay sparse in the fit, and there are fewer rows than columns.
    column_count = 90 if seed in (1, 2) else 12
    data_kind = "visits" if container == "visits" else "counts"
    training, new = generate_frames(seed, data_kind, columns=column_count)
    settings = FIT_SETTINGS | {
        "weighting": weighting,
        "standardize": seed % 2 == 1,
        "whiten": seed > 1,
    }
    reference = ReferenceModel(training, **settings)
    fitted = fit_frame(training, "pca", seed, container, **settings)
    fitted.save("model")
    for model in (fitted, Model.load("model"), pickle.loads(pickle.dumps(fitted))):
        reference.assert_model(model)
        reference.assert_scores(model.transform(new), new)
        reference.assert_errors(model.reconstruction_error(new), new)
        if container == "visits":
            reference.assert_scores([model.transform([row])[0] for row in to_id_lists(new)], new)


@pytest.mark.parametrize("weighting", mark_slow(WEIGHTINGS, except_for=["degree"]))
@pytest.mark.parametrize("strategy", CovarianceStrategy)
def test_eigenvalues_match_reference_for_each_strategy(weighting, strategy):
    training, _ = generate_frames(0, rows=150, columns=80)
    model = fit_frame(training, weighting=weighting, strategy=strategy, **FIT_SETTINGS)
    expected = ReferenceModel(training, weighting, **FIT_SETTINGS).eigenvalues
    np.testing.assert_allclose(model.eigenvalues, expected, rtol=1e-6)


@EACH_WEIGHTING
def test_entropy_filter_sees_raw_values_and_sums_omit_dropped_columns(weighting):
    training, new = generate_frames(0)
    unweighted = fit_frame(training, max_columns=6, components=3)
    model = fit_frame(training, max_columns=6, components=3, weighting=weighting)
    assert model.names == unweighted.names
    reference = ReferenceModel(training[model.names], weighting, 3)
    reference.assert_model(model)
    reference.assert_scores(model.transform(new), new)


@EACH_WEIGHTING
def test_transform_weights_lists_of_ids_in_each_container(weighting):
    training, new = generate_frames(0, "visits")
    model = fit_frame(training, container="visits", weighting=weighting, **FIT_SETTINGS)
    reference = ReferenceModel(training, weighting, **FIT_SETTINGS)
    lists = to_id_lists(new)
    containers = {
        "lists": lists,
        "repeated ids": [row + row[:1] for row in lists],
        "sets": list(map(set, lists)),
        "records": [{"user": "ann", "sites": row} for row in lists],
        "Arrow": pa.array(lists),
        "pandas": pd.Series(lists),
        "Polars": pl.from_arrow(pa.table({"sites": lists})),
    }
    for name, rows in containers.items():
        reference.assert_scores(model.transform(rows), new, name)
    reference.assert_scores([model.transform([row + row[:1]])[0] for row in lists], new)


@pytest.mark.parametrize("weighting", mark_slow(WEIGHTINGS, except_for=["log", "tfidf"]))
@EACH_CONTAINER
def test_transform_weights_values_in_each_container(weighting, container):
    training, new = generate_frames(0)
    model = fit_frame(training, container=container, weighting=weighting, **FIT_SETTINGS)
    reference = ReferenceModel(training, weighting, **FIT_SETTINGS)
    containers = {
        "dicts with zeros": new.to_dict("records"),
        "reversed pandas": new.iloc[:, ::-1],
        "integer pandas": new.astype(np.int8),
        "float32 pandas": new.astype(np.float32),
        "sparse pandas": new.astype(pd.SparseDtype(float, 0)),
        "Arrow": pa.Table.from_pandas(new),
        "Polars": pl.from_pandas(new),
    }
    if container == "sparse":
        containers["dicts"] = to_dicts(new)
    for name, rows in containers.items():
        reference.assert_scores(model.transform(rows), new, name)


@EACH_WEIGHTING
@pytest.mark.parametrize("dtype", [float, np.float32, np.uint8, bool])
@pytest.mark.parametrize("convert", [np.array, sp.csr_array])
def test_estimator_matches_reference_and_leaves_input_unchanged(weighting, dtype, convert):
    training, new = generate_frames(1, "visits" if dtype is bool else "counts")
    settings = FIT_SETTINGS | {"weighting": weighting}
    reference = ReferenceModel(training, **settings)
    matrix = convert(training.to_numpy(dtype))
    estimator = EPCA(names=list(training), **settings)
    reference.assert_scores(estimator.fit_transform(matrix), training)
    reference.assert_model(estimator.model_)
    np.testing.assert_array_equal(sp.csr_array(matrix).toarray(), training)
    expected_mean = pd.Series(reference.mean, reference.names).reindex(list(training), fill_value=0)
    np.testing.assert_allclose(estimator.mean_, expected_mean, rtol=1e-12)
    estimator.save("model")
    loaded = EPCA.load("model", list(new))
    assert loaded.weighting == weighting
    reference.assert_scores(loaded.transform(convert(new.to_numpy(dtype))), new)


@EACH_WEIGHTING
def test_stored_zeros_and_duplicate_entries_of_sparse_matrix_are_values(weighting):
    training, _ = generate_frames(0)
    row_count, column_count = training.shape
    # Each entry, zero or not, is stored as two halves.
    halves = np.tile(training.to_numpy() / 2, 2).ravel()
    indices = np.tile(np.arange(column_count), 2 * row_count)
    matrix = sp.csr_array((halves, indices, np.arange(row_count + 1) * 2 * column_count))
    estimator = EPCA(names=list(training), weighting=weighting, **FIT_SETTINGS)
    reference = ReferenceModel(training, weighting, **FIT_SETTINGS)
    reference.assert_scores(estimator.fit_transform(matrix), training)


@pytest.mark.parametrize("weighting", mark_slow(WEIGHTINGS, except_for=["tfidf", "degree"]))
@pytest.mark.parametrize("convert", [np.array, sp.csr_array])
def test_partial_fit_equals_fit_of_all_rows_so_far(weighting, convert):
    # Without a weighting, this many rows would be replaced by their cross-products.
    training, _ = generate_frames(0, rows=600)
    estimator = EPCA(names=list(training), weighting=weighting, **FIT_SETTINGS)
    estimator.fit(convert(training[:300]))
    for start, stop in ((300, 301), (301, 500), (500, 600)):
        estimator.partial_fit(convert(training[start:stop]))
        ReferenceModel(training[:stop], weighting, **FIT_SETTINGS).assert_model(estimator.model_)


@EACH_WEIGHTING
@pytest.mark.parametrize("data_kind", ["visits", "counts"])
@pytest.mark.parametrize("convert", [np.array, sp.csr_array])
def test_partial_fit_reweights_cross_products_only_by_a_constant(weighting, data_kind, convert):
    training, _ = generate_frames(0, data_kind, rows=600)
    estimator = EPCA(names=list(training), **FIT_SETTINGS).partial_fit(convert(training[:550]))
    estimator.set_params(weighting=weighting).partial_fit(convert(training[550:]))
    if data_kind == "visits" and weighting in ("binary", "log"):
        ReferenceModel(training, weighting, **FIT_SETTINGS).assert_model(estimator.model_)
        estimator.set_params(standardize=True).partial_fit(convert(training[:1]))
        all_rows = pd.concat([training, training[:1]])
        reference = ReferenceModel(all_rows, weighting, standardize=True, **FIT_SETTINGS)
        reference.assert_model(estimator.model_)
        return
    with pytest.raises(InputError, match="only their cross-products"):
        estimator.transform(convert(training))


@EACH_WEIGHTING
@pytest.mark.parametrize("is_scaled", [False, True])
def test_inverse_transform_inverts_weighting_at_full_rank(weighting, is_scaled):
    training, new = generate_frames(0)
    new = new[list(training)]
    estimator = EPCA(variance=1, min_count=MIN_COUNT, weighting=weighting)
    estimator.set_params(standardize=is_scaled, whiten=is_scaled).fit(training)
    reference = ReferenceWeighting(training, weighting, MIN_COUNT)
    expected = reference.select_columns(new)
    if weighting == "binary":
        expected = expected != 0
    if weighting == "tfidf":
        unit_rows = reference.weight_rows(new)
        expected = np.expm1(unit_rows * reference.mean_row_norm / reference.column_weights)
    scores = estimator.transform(new)
    actual = pd.DataFrame(estimator.inverse_transform(scores), columns=list(new))
    np.testing.assert_allclose(actual[reference.names], expected, rtol=1e-5, atol=1e-4)
    dropped = training.drop(columns=reference.names)
    np.testing.assert_allclose(actual[list(dropped)], np.tile(dropped.mean(), (len(new), 1)))

    estimator.save("model")
    model = Model.load("model")
    np.testing.assert_allclose(model.inverse_transform(scores), actual[model.names], atol=1e-5)
    np.testing.assert_allclose(
        model.inverse_transform(scores[5]), actual[model.names].iloc[5], atol=1e-5
    )


@pytest.mark.parametrize("weighting", mark_slow(WEIGHTINGS, except_for=["binary", "degree"]))
@pytest.mark.parametrize("container", ["visits", "sparse", "dense"])
@pytest.mark.parametrize("seed", range(2))
def test_block_pca_weights_rows_over_all_blocks(weighting, container, seed):
    data_kind = "visits" if container == "visits" else "counts"
    training, new = generate_frames(seed, data_kind, columns=(16, 70)[seed])
    settings = FIT_SETTINGS | {
        "weighting": weighting,
        "blocks": 3,
        "standardize": container == "dense",
    }
    reference = ReferenceModel(training, **settings)
    fit_frame(training, "block", seed, container, **settings).save("model")
    model = Model.load("model")
    reference.assert_model(model)
    reference.assert_scores(model.transform(new), new)
    reference.assert_errors(model.reconstruction_error(new), new)


@pytest.mark.parametrize("weighting", mark_slow(WEIGHTINGS, except_for=["tfidf"]))
@EACH_CONTAINER
def test_lda_equals_scikit_learn_on_weighted_rows(weighting, container):
    training, new = generate_frames(0)
    labels = np.arange(len(training)) % 3
    settings = {"weighting": weighting, "min_count": MIN_COUNT}
    fit_frame(training, "lda", 0, container, labels=labels, shrinkage=0, **settings).save("model")
    reference = ReferenceWeighting(training, **settings)
    weighted = reference.weight_rows(training)
    lda = LinearDiscriminantAnalysis(solver="eigen").fit(weighted, labels)
    expected = lda.transform(reference.weight_rows(new)) - lda.transform(weighted).mean(axis=0)
    assert_same_up_to_sign(Model.load("model").transform(new), expected)


@pytest.mark.parametrize("weighting", mark_slow(WEIGHTINGS, except_for=["tfidf"]))
@pytest.mark.parametrize("kernel", ["rbf", "cosine", "polynomial"])
@pytest.mark.parametrize("container, column_count", [("dense", 12), ("sparse", 90)])
def test_kernel_pca_equals_scikit_learn_on_weighted_rows(
    weighting, kernel, container, column_count
):
    training, new = generate_frames(0, columns=column_count)
    settings = FIT_SETTINGS | {"weighting": weighting, "standardize": kernel == "polynomial"}
    fit_frame(training, "kernel", 0, container, kernel=kernel, **settings).save("model")
    model = Model.load("model")
    reference = ReferenceModel(training, **settings)
    weighted = reference.weight_rows(training) / reference.scale
    if kernel == "rbf":
        assert model.facts["gamma"] == pytest.approx(0.5 / weighted.var(axis=0, ddof=1).sum())
    kernel_pca = KernelPCA(3, kernel=kernel.removesuffix("nomial"), gamma=model.facts["gamma"])
    expected = kernel_pca.fit(weighted).transform(reference.weight_rows(new) / reference.scale)
    assert_same_up_to_sign(model.transform(new), expected)


@EACH_CONTAINER
@pytest.mark.parametrize("is_standardized", mark_slow([False, True], except_for=[True]))
@pytest.mark.parametrize(
    "method, parameters",
    [
        ("pca", {"variance": 1}),
        ("block", {"blocks": 2, "components": 2}),
        ("block", {"blocks": 15, "components": 1}),
        ("lda", {"shrinkage": 0}),
        ("lda", {}),
        ("kernel", {"components": 3}),
    ],
)
def test_column_that_weighting_makes_constant_has_no_effect(
    method, parameters, container, is_standardized
):
    training, _ = generate_frames(0)
    settings = parameters | {"weighting": "binary", "standardize": is_standardized}
    if method == "lda":
        settings["labels"] = np.arange(len(training)) % 3
    # The filter drops the constant `total`, and keeps the one that varies but is never zero.
    expected = fit_frame(training.assign(total=1.0), method, 0, container, **settings)
    training["total"] = training.sum(axis=1)
    model = fit_frame(training, method, 0, container, **settings)
    assert model.scale[model.names.index("total")] == 1
    np.testing.assert_allclose(model.eigenvalues, expected.eigenvalues, rtol=1e-6)
    assert_same_up_to_sign(model.transform(training), expected.transform(training))


@EACH_CONTAINER
def test_column_that_tfidf_makes_constant_up_to_rounding_has_scale_one(container):
    # Each row is a multiple of (1, 1, 0) or (1, 0, 1) after the logarithm.
    counts = np.arange(1.0, 41)
    is_odd = counts % 2
    frame = pd.DataFrame({"a": counts, "b": counts * is_odd, "c": counts * (1 - is_odd)})
    settings = {"weighting": "tfidf", "standardize": True, "components": 1}
    model = fit_frame(frame, container=container, **settings)
    assert model.scale[model.names.index("a")] == 1
    ReferenceModel(frame, **settings).assert_model(model)


@pytest.mark.parametrize("weighting", ["binary", "tfidf"])
def test_fit_rejects_weighting_that_makes_all_rows_equal(weighting):
    with pytest.raises(InputError, match="makes every selected column constant"):
        EPCA(weighting=weighting).fit(np.arange(1.0, 9)[:, None] * [1, 1])


@EACH_WEIGHTING
@EACH_CONTAINER
@pytest.mark.parametrize("is_standardized", [False, True])
def test_column_with_large_mean_matches_reference(weighting, container, is_standardized):
    training, _ = generate_frames(0)
    training["large"] = 1e9 + np.random.default_rng(0).normal(size=len(training))
    settings = FIT_SETTINGS | {"weighting": weighting, "standardize": is_standardized}
    model = fit_frame(training, container=container, **settings)
    reference = ReferenceModel(training, **settings)
    reference.assert_model(model)
    reference.assert_scores(model.transform(training), training)


@pytest.mark.parametrize("container, weighting, value, problem", INVALID_VALUES)
def test_invalid_value_is_an_error_only_in_a_selected_column(container, weighting, value, problem):
    training, new = generate_frames(0)
    settings = FIT_SETTINGS | {"weighting": weighting}
    reference = ReferenceModel(training, **settings)
    # This replaces an entry, so the rare column stays below `min_count`.
    training.loc[0, "s13"] = value
    new.loc[4, ["s13", "s14", "s15"]] = value
    model = fit_frame(training, container=container, **settings)
    reference.assert_model(model)
    reference.assert_scores(model.transform(new), new)

    training.loc[7, "s2"] = value
    message = f"{problem} value in column 's2'.*weighting"
    for method in ("pca", "block", "kernel"):
        with pytest.raises(InputError, match=message):
            fit_frame(training, method, container=container, **settings)
    for score in (model.transform, model.reconstruction_error, model.recommend):
        with pytest.raises(InputError, match=message):
            score(training)


@EACH_CONTAINER
def test_binary_weighting_accepts_negative_values(container):
    training, new = generate_frames(0)
    model = fit_frame(-training, container=container, weighting="binary", **FIT_SETTINGS)
    reference = ReferenceModel(training, "binary", **FIT_SETTINGS)
    reference.assert_model(model)
    reference.assert_scores(model.transform(-new), new)
    reference.assert_recommendations(model.recommend(-new, 4), new, 4)


@pytest.mark.parametrize("weighting", mark_slow(WEIGHTINGS, except_for=["degree"]))
@pytest.mark.parametrize("is_scaled", [False, True])
def test_alignment_is_least_squares_fit_to_weighted_reference(weighting, is_scaled):
    settings = FIT_SETTINGS | {"weighting": weighting, "standardize": is_scaled}
    frames = [generate_frames(seed)[0] for seed in (0, 1)]
    first, second = (ReferenceModel(frame, **settings) for frame in frames)
    first_model, second_model = (fit_frame(frame, **settings) for frame in frames)
    second_model.compare_to(first_model).save("model")
    expected = second.align_scores(frames[1], first)
    np.testing.assert_allclose(Model.load("model").transform(frames[1]), expected, atol=5e-5)


@pytest.mark.parametrize("weighting", ["binary", "log"])
def test_alignment_offset_includes_columns_that_only_the_reference_selected(weighting):
    settings = FIT_SETTINGS | {"weighting": weighting}
    reference_model = fit_frame(generate_frames(0)[0], **settings)
    training = generate_frames(1)[0].assign(s1=3.0, s2=0.0, s3=0.0)
    training.loc[:1, "s2"] = 4
    model = fit_frame(training, **settings).compare_to(reference_model)
    expected = reference_model.transform(training).mean(axis=0)
    np.testing.assert_allclose(model.transform(training).mean(axis=0), expected, atol=1e-5)


@pytest.mark.parametrize("weightings", [("none", "log"), ("tfidf", "none"), ("tfidf", "degree")])
def test_compare_to_aligns_only_equal_weightings(weightings):
    training, _ = generate_frames(0)
    model, reference_model = (fit_frame(training, weighting=name) for name in weightings)
    with pytest.raises(InputError, match=f"fitted with weighting.*{weightings[1]}.*same weighting"):
        model.compare_to(reference_model)
    assert model.compare_to(reference_model, aligned=False).drift


@pytest.mark.parametrize("weighting", ["idf", "TFIDF", "", None, True, ["log"]])
def test_fit_rejects_unknown_weighting(weighting):
    with pytest.raises(InputError, match="weighting must be one of none, binary, log"):
        EPCA(weighting=weighting).fit(np.eye(3))
