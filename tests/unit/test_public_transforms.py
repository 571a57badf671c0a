"""The constructors of the public transforms: signatures, validation and display data."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.transforms.display import DisplayData

import beam_epca
from beam_epca import (
    EPCA,
    EPCAScores,
    Evaluate,
    FitBlockPCA,
    FitEPCA,
    FitKernelPCA,
    FitLDA,
    InputError,
    ParseRows,
    ParseVisits,
    Project,
    ReadRows,
    ReadVisits,
    SelectColumns,
    StreamEPCA,
    WriteScores,
)
from beam_epca.adapters.beam_yaml import YamlProject
from beam_epca.keywords import UnknownKeywordError
from beam_epca.transforms.methods import fit_transform_for

EXPORTS = [getattr(beam_epca, name) for name in beam_epca.__all__]
EXPORTED_TRANSFORMS = [
    export for export in EXPORTS if inspect.isclass(export) and issubclass(export, beam.PTransform)
]
PUBLIC_TRANSFORMS = [*EXPORTED_TRANSFORMS, EPCAScores, YamlProject, fit_transform_for]

USER_SCRIPT = """\
from pathlib import Path

from beam_epca import EPCAScores, FitBlockPCA, FitEPCA, Project, ReadVisits, SelectColumns

FitEPCA(componets=3)
FitEPCA(components="3")
FitEPCA("model", components=3, whiten=True, memory="4GB", id_column="user")
FitBlockPCA(5, variance=0.9)
SelectColumns("correlation", max_correlation=0.8)
ReadVisits([Path("visits.txt")], "model", has_label=True)
Project("model", 0.9, reconstruction_error=True)
EPCAScores(["sites"], "scores", method="lda", shrinkage=0.5)
"""


def test_transform_table_covers_exports():
    assert {FitEPCA, ReadVisits, StreamEPCA, WriteScores} <= set(PUBLIC_TRANSFORMS)


@pytest.mark.parametrize("transform_type", PUBLIC_TRANSFORMS)
def test_signature_has_no_variadic_parameters(transform_type):
    parameters = inspect.signature(transform_type).parameters.values()
    variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    assert [parameter for parameter in parameters if parameter.kind in variadic_kinds] == []


@pytest.mark.parametrize("transform_type", PUBLIC_TRANSFORMS)
def test_mistyped_keyword_gets_suggestion(transform_type):
    keyword = max(inspect.signature(transform_type).parameters, key=len)
    typo = keyword + keyword[-1]
    with pytest.raises(UnknownKeywordError) as raised:
        transform_type(**{typo: 1})
    expected = f"has no keyword argument {typo!r}; did you mean {keyword!r}?"
    assert str(raised.value) == f"{transform_type.__name__} {expected}"


@pytest.mark.parametrize(
    "transform_type", [FitEPCA, FitBlockPCA, FitLDA, FitKernelPCA, EPCAScores, fit_transform_for]
)
def test_n_components_points_to_components(transform_type):
    with pytest.raises(UnknownKeywordError, match="did you mean 'components'"):
        transform_type(n_components=3)


@pytest.mark.parametrize(
    ("transform_type", "expected"),
    [
        (FitEPCA, ["align_to"]),
        (FitBlockPCA, ["blocks"]),
        (FitLDA, ["shrinkage"]),
        (FitKernelPCA, ["kernel"]),
        (SelectColumns, ["method"]),
        (fit_transform_for, ["method", "align_to"]),
        (beam_epca.ColumnEntropy, ["entropy"]),
        (Evaluate, ["test"]),
        (Project, ["model", "max_unknown", "reconstruction_error", "top_n"]),
        (YamlProject, ["model", "as_rows"]),
        (ReadRows, ["paths", "like", "exclude", "memory"]),
        (ParseRows, ["models"]),
        (ParseVisits, []),
        (EPCAScores, ["columns", "output_column"]),
        (StreamEPCA, ["output", "model", "watch", "align_to", "poll"]),
    ],
)
def test_positional_parameters_keep_released_order(transform_type, expected):
    parameters = inspect.signature(transform_type).parameters.values()
    actual = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert actual == expected


@pytest.mark.parametrize(
    ("transform_type", "keyword"),
    [
        (FitEPCA, "gamma"),
        (FitBlockPCA, "min_entropy"),
        (FitLDA, "align_to"),
        (SelectColumns, "components"),
        (ParseRows, "encoding"),
        (Evaluate, "method"),
    ],
)
def test_inapplicable_keyword_is_rejected(transform_type, keyword):
    with pytest.raises(UnknownKeywordError, match=f"no keyword argument '{keyword}'"):
        transform_type(**{keyword: 1})


@pytest.mark.parametrize(
    ("construct", "keyword"),
    [
        (lambda: FitEPCA(variance=95), "variance"),
        (lambda: FitEPCA(min_count=0), "min_count"),
        (lambda: FitEPCA(max_rejected=2), "max_rejected"),
        (lambda: FitLDA(whiten=True), "whiten"),
        (lambda: SelectColumns("pca"), "method"),
        (lambda: SelectColumns("entropy", max_correlation=0.5), "max_correlation"),
        (lambda: fit_transform_for("lda", "model"), "align_to"),
        (lambda: ReadVisits("visits.txt", delimiter="pipe"), "delimiter"),
        (lambda: ParseVisits(decimal="comma"), "decimal"),
        (lambda: Project("model", max_unknown=2), "max_unknown"),
        (lambda: YamlProject(skip_fields=-1), "skip_fields"),
        (lambda: Evaluate(max_rows=1), "max_rows"),
        (lambda: EPCAScores("a", min_count=True), "min_count"),
        (lambda: StreamEPCA("out", max_rejected=0.5), "max_rejected"),
    ],
)
def test_constructor_error_names_keyword_and_no_flag(construct, keyword):
    with pytest.raises(InputError, match=f"^{keyword} ") as raised:
        construct()
    assert "--" not in str(raised.value)


@pytest.mark.parametrize(
    "construct",
    [
        lambda: FitEPCA(components=True),
        lambda: FitEPCA(variance=True),
        lambda: FitEPCA(min_entropy=False),
        lambda: FitEPCA(memory=True),
        lambda: FitEPCA(standardize="false"),
        lambda: FitKernelPCA(gamma=True),
        lambda: EPCA(True).fit(np.eye(3)),
        lambda: ReadRows("visits.txt", has_label="no"),
        lambda: ReadRows("visits.txt", max_rejected=False),
        lambda: Project("model", reconstruction_error="false"),
        lambda: WriteScores("scores", flat="false"),
    ],
)
def test_value_of_wrong_type_is_rejected(construct):
    with pytest.raises(InputError, match=r"not (True|False|'false'|'no')"):
        construct()


@pytest.mark.parametrize(
    ("name", "arguments", "keywords", "expected"),
    [
        (
            "ReadVisits",
            ["f"],
            {"has_id": True},
            {"paths": "f", "has_id": "True", "format": "visits"},
        ),
        ("ParseRows", [], {"id_column": "u"}, {"id_column": "u"}),
        ("FitEPCA", [], {"components": 3}, {"components": "3"}),
        ("FitLDA", [0.5], {}, {"method": "lda", "shrinkage": "0.5"}),
        ("Evaluate", [], {"neighbours": 1}, {"neighbours": "1"}),
        ("Project", ["m"], {}, {"model": "m", "max_unknown": "0.5"}),
        ("WriteScores", ["s"], {}, {"folder": "s", "flat": "False"}),
        ("StreamEPCA", ["o"], {"window": "5m"}, {"output": "o", "window": "5m"}),
    ],
)
def test_display_data_shows_arguments(name, arguments, keywords, expected):
    transform = getattr(beam_epca, name)(*arguments, **keywords)
    items = DisplayData.create_from(transform).items
    assert {item.key: item.value for item in items} == expected


@pytest.mark.slow
def test_mypy_rejects_mistyped_keyword_and_wrong_type():
    project_root = Path(beam_epca.__file__).parents[1]
    Path("user.py").write_text(USER_SCRIPT)
    command = [sys.executable, "-m", "mypy", f"--config-file={project_root / 'pyproject.toml'}"]
    result = subprocess.run(
        [*command, "--follow-imports=silent", "user.py"],
        env=os.environ | {"MYPYPATH": str(project_root)},
        capture_output=True,
        text=True,
    )
    errors = re.findall(r"(?m)^(\S+): error: .*\[(.+)\]$", result.stdout)
    assert errors == [("user.py:5", "call-arg"), ("user.py:6", "arg-type")], result
