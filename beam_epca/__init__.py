"""Exact PCA for sparse data on Apache Beam, with a filter that drops low-entropy columns."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from beam_epca.adapters.estimator import EPCA as EPCA
    from beam_epca.adapters.ml_transform import EPCAScores as EPCAScores
    from beam_epca.errors import InputError as InputError
    from beam_epca.loading import load_scores as load_scores
    from beam_epca.model import Model as Model
    from beam_epca.report.page import write_report as write_report
    from beam_epca.transforms.combiners import CovarianceFn as CovarianceFn
    from beam_epca.transforms.evaluate import Evaluate as Evaluate
    from beam_epca.transforms.fit import ColumnEntropy as ColumnEntropy
    from beam_epca.transforms.fit import FitEPCA as FitEPCA
    from beam_epca.transforms.methods import FitBlockPCA as FitBlockPCA
    from beam_epca.transforms.methods import FitKernelPCA as FitKernelPCA
    from beam_epca.transforms.methods import FitLDA as FitLDA
    from beam_epca.transforms.methods import SelectColumns as SelectColumns
    from beam_epca.transforms.model_io import SaveModel as SaveModel
    from beam_epca.transforms.options import local_options as local_options
    from beam_epca.transforms.parse import ParseRows as ParseRows
    from beam_epca.transforms.parse import ParseVisits as ParseVisits
    from beam_epca.transforms.project import Project as Project
    from beam_epca.transforms.read import ReadEvents as ReadEvents
    from beam_epca.transforms.read import ReadParquet as ReadParquet
    from beam_epca.transforms.read import ReadRows as ReadRows
    from beam_epca.transforms.read import ReadSvmlight as ReadSvmlight
    from beam_epca.transforms.read import ReadTable as ReadTable
    from beam_epca.transforms.read import ReadVisits as ReadVisits
    from beam_epca.transforms.read import RejectedLines as RejectedLines
    from beam_epca.transforms.streaming.inference import EPCAHandler as EPCAHandler
    from beam_epca.transforms.streaming.stream import StreamEPCA as StreamEPCA
    from beam_epca.transforms.write import WriteScores as WriteScores

__version__ = "0.3.0"

# The module of each export. It is imported on first use, so serving a `Model` never imports Beam.
_EXPORT_MODULES = {
    "ColumnEntropy": "transforms.fit",
    "CovarianceFn": "transforms.combiners",
    "EPCA": "adapters.estimator",
    "EPCAHandler": "transforms.streaming.inference",
    "EPCAScores": "adapters.ml_transform",
    "Evaluate": "transforms.evaluate",
    "FitBlockPCA": "transforms.methods",
    "FitEPCA": "transforms.fit",
    "FitKernelPCA": "transforms.methods",
    "FitLDA": "transforms.methods",
    "InputError": "errors",
    "Model": "model",
    "ParseRows": "transforms.parse",
    "ParseVisits": "transforms.parse",
    "Project": "transforms.project",
    "ReadEvents": "transforms.read",
    "ReadParquet": "transforms.read",
    "ReadRows": "transforms.read",
    "ReadSvmlight": "transforms.read",
    "ReadTable": "transforms.read",
    "ReadVisits": "transforms.read",
    "RejectedLines": "transforms.read",
    "SaveModel": "transforms.model_io",
    "SelectColumns": "transforms.methods",
    "StreamEPCA": "transforms.streaming.stream",
    "WriteScores": "transforms.write",
    "load_scores": "loading",
    "local_options": "transforms.options",
    "write_report": "report.page",
}
# `EPCA` is omitted, so that `import *` works without the optional scikit-learn dependency.
__all__ = [name for name in _EXPORT_MODULES if name != "EPCA"]


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "EPCA" and not find_spec("sklearn"):
        raise ImportError("EPCA needs scikit-learn; run pip install scikit-learn")
    return getattr(import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*_EXPORT_MODULES, "__version__"]
