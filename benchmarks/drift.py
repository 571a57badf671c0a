"""Measure the retained variance between two windows of public data, with and without a shift.

Each event gets a random day, so that all days are statistically identical. A shift gives new ids
to a random subset of the items in the later window.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse

from beam_epca import EPCA, Model
from benchmarks.peer import read_visit_matrix
from benchmarks.run import add_data_argument

COMPONENT_COUNT = 64
WEIGHTINGS = ("none", "degree")
# Whether the lines of each file start with a user id.
DATA_SETS = {
    "gowalla-train.txt": True,
    "yelp2018-train.txt": True,
    "kosarak-70k.txt": False,
    "retail.dat": False,
}


class Scenario(NamedTuple):
    """Two windows of `window_days`, the second `offset_days` later than the first.

    In the second, `renamed_fraction` of the items have new ids: on the days that only it has, or
    on all its days if `is_retroactive`.
    """

    window_days: int
    offset_days: int
    renamed_fraction: float = 0
    is_retroactive: bool = False


SCENARIOS = {
    "Next day, stable": Scenario(30, 1),
    "Next day, stable, window of 7": Scenario(7, 1),
    "Next day, shift in the new day": Scenario(30, 1, 0.3),
    "Next day, shift in all days": Scenario(30, 1, 0.3, is_retroactive=True),
    "30 days later, stable": Scenario(30, 30),
    "30 days later, shift in all days": Scenario(30, 30, 0.3),
}


def fit_window(events: sparse.coo_array, is_included: np.ndarray, weighting: str) -> Model:
    """Return the model of the users who have an event with `is_included`."""
    users = np.unique(events.row[is_included], return_inverse=True)[1]
    coordinates = users, events.col[is_included]
    shape = users.max() + 1, events.shape[1]
    matrix = sparse.csr_array((events.data[is_included], coordinates), shape=shape)
    return EPCA(components=COMPONENT_COUNT, weighting=weighting).fit(matrix).model_


def measure_retained_variance(
    matrix: sparse.csr_array, scenario: Scenario, weighting: str
) -> float:
    random = np.random.default_rng(0)
    events = matrix.tocoo()
    user_count, item_count = matrix.shape
    days = random.integers(scenario.window_days + scenario.offset_days, size=events.nnz)
    is_renamed_item = random.random(item_count) < scenario.renamed_fraction
    events.resize(user_count, 2 * item_count)
    previous_model = fit_window(events, days < scenario.window_days, weighting)
    is_shifted = (days >= scenario.window_days) | scenario.is_retroactive
    events.col = events.col + item_count * (is_renamed_item[events.col] & is_shifted)
    model = fit_window(events, days >= scenario.offset_days, weighting)
    return model.compare_to(previous_model, aligned=False).drift["variance_retained"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_argument(parser)
    data_directory: Path = parser.parse_args().data
    matrices = [
        read_visit_matrix(str(data_directory / name), has_label=has_id)
        for name, has_id in DATA_SETS.items()
    ]
    print(f"| Data | {' | '.join(DATA_SETS)} |")
    for name, scenario in SCENARIOS.items():
        cells = [
            ", ".join(
                f"{measure_retained_variance(matrix, scenario, weighting):.3f}"
                for weighting in WEIGHTINGS
            )
            for matrix in matrices
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
