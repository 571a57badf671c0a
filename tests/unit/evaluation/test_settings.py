"""The trials that `EvaluateSettings` defines, and its errors for Python callers."""

import pytest

from beam_epca import InputError
from beam_epca.evaluation.settings import EvaluateSettings
from beam_epca.method_settings import MethodSettings
from beam_epca.settings import FitSettings


def test_unknown_method_is_rejected():
    with pytest.raises(InputError, match=r"^methods must be one of .*'tsne'"):
        EvaluateSettings(methods=["tsne"])


@pytest.mark.parametrize(
    ("keyword", "value"),
    [("sweep_weighting", ["idf"]), ("sweep_components", [0]), ("sweep_components", 8)],
)
def test_invalid_sweep_is_rejected(keyword, value):
    with pytest.raises(InputError, match=f"^{keyword} must be"):
        EvaluateSettings(**{keyword: value})


def test_component_sweep_keeps_weighting_and_replaces_variance():
    settings = FitSettings(weighting="log", variance=0.5)
    trials = EvaluateSettings(sweep_components=[4]).list_trials(MethodSettings(), settings, False)
    assert [trial.settings for trial in trials] == [
        settings,
        FitSettings(weighting="log", components=4),
    ]


def test_parameter_of_no_evaluated_method_is_rejected():
    parameters = MethodSettings(shrinkage=0.5)
    with pytest.raises(InputError, match=r"^shrinkage applies to none .* to methods$"):
        EvaluateSettings().list_trials(parameters, FitSettings())


def test_parameter_reaches_only_the_method_that_uses_it():
    trials = EvaluateSettings(methods="lda").list_trials(
        MethodSettings(shrinkage=0.5), FitSettings()
    )
    actual = [(trial.method.method, trial.method.shrinkage) for trial in trials]
    assert actual == [("pca", None), ("block", None), ("lda", 0.5)]


def test_component_sweep_replaces_the_default_component_count():
    trials = EvaluateSettings(sweep_components=[4, 8]).list_trials(
        MethodSettings(), FitSettings(), has_labels=False
    )
    assert [trial.settings.components for trial in trials] == [4, 8]
