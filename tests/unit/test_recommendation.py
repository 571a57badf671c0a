"""`Model.recommend` and `Model.get_similar_columns`, against a dense reference."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from beam_epca import EPCA, InputError
from tests.support.blocks import fit_frame
from tests.support.marks import mark_slow
from tests.support.weighting import (
    FIT_SETTINGS,
    WEIGHTINGS,
    ReferenceModel,
    generate_frames,
    to_dicts,
    to_id_lists,
)

EACH_WEIGHTING = pytest.mark.parametrize("weighting", ["none", *WEIGHTINGS])


@pytest.fixture(scope="module")
def visit_model():
    training, _ = generate_frames(0, "visits")
    return fit_frame(training, container="visits", weighting="degree", **FIT_SETTINGS)


@pytest.mark.parametrize(
    "weighting", mark_slow(["none", *WEIGHTINGS], except_for=["none", "degree"])
)
@pytest.mark.parametrize(
    "container, method, parameters",
    [
        ("visits", "pca", {}),
        ("visits", "block", {"blocks": 3, "standardize": True}),
        ("sparse", "pca", {"standardize": True, "whiten": True}),
        ("dense", "pca", {}),
        ("dense", "block", {"blocks": 2}),
    ],
)
def test_recommendations_and_similarities_match_reference(weighting, container, method, parameters):
    training, new = generate_frames(1, "visits" if container == "visits" else "counts", columns=30)
    settings = FIT_SETTINGS | parameters | {"weighting": weighting}
    model = fit_frame(training, method, 0, container, **settings)
    reference = ReferenceModel(training, **settings)
    rows = {"visits": to_id_lists(new), "sparse": to_dicts(new), "dense": new}[container]
    reference.assert_recommendations(model.recommend(rows), new, 10)
    for top_n in (1, 28, 10**12):
        reference.assert_recommendations(model.recommend(rows, top_n), new, top_n)

    similarities = reference.compute_similarities()["s2"].drop("s2")
    for top_n in (5, 10**12):
        names, cosines = zip(*model.get_similar_columns("s2", top_n), strict=True)
        assert len(set(names)) == len(names)
        np.testing.assert_allclose(cosines, similarities[list(names)], atol=1e-4)
        np.testing.assert_allclose(cosines, np.sort(similarities)[::-1][:top_n], atol=1e-4)


@pytest.mark.parametrize(
    "weighting", mark_slow(["none", *WEIGHTINGS], except_for=["none", "degree"])
)
@pytest.mark.parametrize("row_count", [25, 200])
def test_duplicate_columns_are_ordered_by_name(weighting, row_count):
    training, new = generate_frames(0, "visits", row_count, 40)
    copy_names = ["é", "z", "s10x", "Z", "a10", "a9"]
    training = training.assign(**dict.fromkeys(copy_names, training["s2"]))
    model = fit_frame(training, container="visits", weighting=weighting, **FIT_SETTINGS)
    expected = sorted([*copy_names, "s2"], key=str.encode)
    rows = to_id_lists(new.drop(columns="s2"))
    for row, ranking in zip(rows, model.recommend(rows, 99), strict=True):
        assert [name for name in ranking if name in expected] == expected
        # This limit is inside the tie.
        top_n = ranking.index(expected[2]) + 1
        assert model.recommend([row], top_n) == [ranking[:top_n]]
    similar = model.get_similar_columns("s2", 4)
    assert similar == [(name, pytest.approx(1)) for name in ("Z", "a10", "a9", "s10x")]


@EACH_WEIGHTING
def test_columns_that_are_reconstructed_as_zero_are_ordered_by_name(weighting):
    training, new = generate_frames(0, "visits")
    model = fit_frame(training, container="visits", weighting=weighting, variance=1)
    rows = to_id_lists(new)
    assert model.recommend(rows, 4) == [sorted({*model.names} - {*row})[:4] for row in rows]


def test_recommendations_do_not_depend_on_whitening_alignment_or_batch(visit_model):
    training, new = generate_frames(0, "visits")
    settings = FIT_SETTINGS | {"container": "visits", "weighting": "degree"}
    whitened = fit_frame(training, whiten=True, **settings)
    aligned = visit_model.compare_to(fit_frame(generate_frames(1, "visits")[0], **settings))
    rows = to_id_lists(new)
    expected = visit_model.recommend(rows, 5)
    assert whitened.recommend(rows, 5) == expected
    assert aligned.recommend(rows, 5) == expected
    assert [visit_model.recommend([row], 5)[0] for row in rows] == expected
    assert aligned.get_similar_columns("s1") == visit_model.get_similar_columns("s1")


def test_list_is_short_if_row_lacks_few_columns(visit_model):
    names = visit_model.names
    assert visit_model.recommend([names, names[1:], names], 5) == [[], names[:1], []]
    assert visit_model.recommend([names]) == [[]]
    assert visit_model.recommend([]) == []


def test_zero_and_missing_values_count_as_absent():
    training, _ = generate_frames(0)
    row = training[5:6].assign(s1=0, s2=np.nan, s3=-1)
    (names,) = fit_frame(training, container="dense", **FIT_SETTINGS).recommend(row, 99)
    assert {"s1", "s2", "s3"} & set(names) == {"s1", "s2"}
    (names,) = fit_frame(training, **FIT_SETTINGS).recommend([{"s1": 0, "s3": -1}], 99)
    assert {"s1", "s3"} & set(names) == {"s1"}


@pytest.mark.parametrize("convert", [np.array, sp.csr_array])
def test_columns_of_matrix_are_named_by_position(convert):
    training, _ = generate_frames(0, prefix="")
    matrix = convert(training.to_numpy())
    model = EPCA(weighting="degree", **FIT_SETTINGS).fit(matrix).model_
    reference = ReferenceModel(training, "degree", **FIT_SETTINGS)
    reference.assert_recommendations(model.recommend(matrix, np.int64(4)), training, 4)
    assert model.get_similar_columns(2) == model.get_similar_columns("2")


def test_column_without_loadings_has_similarity_zero():
    training, _ = generate_frames(0)
    training["total"] = training.sum(axis=1)
    model = fit_frame(training, weighting="binary", **FIT_SETTINGS)
    assert model.get_similar_columns("total", 2) == [("s1", 0), ("s10", 0)]
    assert dict(model.get_similar_columns("s1", 99))["total"] == 0


def test_single_column_has_no_similar_columns():
    model = fit_frame(pd.DataFrame({"a": [0.0, 1, 2]}))
    assert model.get_similar_columns("a") == []


@pytest.mark.parametrize("name, reason", [("s13", "filter dropped it"), ("s99", "never saw it")])
def test_get_similar_columns_rejects_column_that_is_not_selected(visit_model, name, reason):
    with pytest.raises(InputError, match=f"no column '{name}'.*{reason}"):
        visit_model.get_similar_columns(name)


@pytest.mark.parametrize("top_n", [0, -1, 2.5, "3", True, None])
def test_invalid_top_n_is_rejected(visit_model, top_n):
    with pytest.raises(InputError, match="top_n must be"):
        visit_model.recommend([["s1"]], top_n)
    with pytest.raises(InputError, match="top_n must be"):
        visit_model.get_similar_columns("s1", top_n)


@pytest.mark.parametrize("method", ["lda", "kernel", "entropy"])
def test_methods_without_reconstruction_have_no_recommendations(method):
    training, new = generate_frames(0)
    model = fit_frame(training, method, labels=np.arange(len(training)) % 2)
    with pytest.raises(InputError, match=f"'{method}' has no recommendations"):
        model.recommend(new)
    with pytest.raises(InputError, match=f"'{method}' has no"):
        model.get_similar_columns("s1")
