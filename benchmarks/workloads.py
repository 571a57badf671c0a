"""The PCA workloads. Synthetic inputs are generated on first use; public ones must be supplied."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    """An input, and how beam-epca and the peer are to fit it.

    Attributes:
        file_name: A key of `inputs.GENERATORS`, or the name of a public input.
        n_components: As in scikit-learn: a component count, or a variance fraction below 1.
        solvers: The peer's candidate solvers, with the one expected to be fastest first.
        reader: A key of `peer.READERS`.
        flags: Additional flags of `beam-epca fit`.
        is_public: Whether the input is a public data set, which the user supplies.
    """

    file_name: str
    n_components: float
    solvers: tuple[str, ...]
    reader: str = "visits"
    flags: tuple[str, ...] = ()
    is_public: bool = False


# Only these two accept a variance fraction.
FULL_SOLVERS = ("covariance_eigh", "full")
ITERATIVE_SOLVERS = ("propack", "arpack")
# For inputs with few enough columns to form the covariance matrix.
TALL_SOLVERS = ("covariance_eigh", *ITERATIVE_SOLVERS)

WORKLOADS = {
    "paper": Workload("paper.txt", 0.95, FULL_SOLVERS),
    "kosarak-5k": Workload("kosarak-5k.txt", 0.95, FULL_SOLVERS, is_public=True),
    "dorothea": Workload(
        "dorothea.txt", 0.95, ("full",), "labelled", ("--has-label",), is_public=True
    ),
    "tall": Workload("tall.txt", 64, TALL_SOLVERS),
    "tall-200k": Workload("labelled-200k.txt", 64, TALL_SOLVERS, "labelled", ("--has-label",)),
    "wide": Workload("wide.txt", 64, ITERATIVE_SOLVERS),
    "epinions": Workload("epinions.txt", 64, ITERATIVE_SOLVERS, is_public=True),
    "retail": Workload("retail.dat", 64, ITERATIVE_SOLVERS, is_public=True),
    "bms-webview-2": Workload("bms-webview-2.txt", 0.95, FULL_SOLVERS, is_public=True),
    "svmlight-counts": Workload("counts.svm", 64, TALL_SOLVERS, "svmlight"),
    "svmlight-weights": Workload("weights.svm", 64, TALL_SOLVERS, "svmlight"),
    "table": Workload("table.csv", 16, ("covariance_eigh",), "table"),
    "events": Workload("events.csv", 64, TALL_SOLVERS, "events", ("--format", "events")),
}
# The same inputs, which the peer parses with pandas' multithreaded Arrow engine.
WORKLOADS["table-arrow"] = replace(WORKLOADS["table"], reader="table-arrow")
WORKLOADS["events-arrow"] = replace(WORKLOADS["events"], reader="events-arrow")
# JSON Lines, which the peer parses with pandas, with its Arrow engine, or with Polars.
for _parser in ("pandas", "arrow", "polars"):
    _workload = replace(WORKLOADS["events"], file_name="events.jsonl", reader=f"json-{_parser}")
    WORKLOADS[f"json-{_parser}"] = _workload
    WORKLOADS[f"named-json-{_parser}"] = replace(
        _workload, file_name="named-events.jsonl", solvers=ITERATIVE_SOLVERS
    )
