"""Seeded event logs, their `update` command lines, and the dense matrix of their users."""

import numpy as np
import pandas as pd

from beam_epca import Model
from tests.support.reference import assert_scores, read_scores
from tests.support.weighting import ReferenceModel

EVENT_FLAGS = ("--user-column=user", "--item-column=item")
COMPONENT_COUNT = 3


def generate_events(seed, event_count=150, user_count=40, item_count=14, user_prefix="u"):
    """Return a table of events, with the columns user, item and weight."""
    random = np.random.default_rng(seed)
    popularity = 1 / np.arange(1, item_count + 1)
    items = random.choice(item_count, event_count, p=popularity / popularity.sum())
    users = random.integers(user_count, size=event_count)
    return pd.DataFrame(
        {
            "user": [f"{user_prefix}{user}" for user in users],
            "item": [f"s{item}" for item in items],
            "weight": random.integers(1, 5, event_count),
        }
    )


def prepare_update(name, events, *flags):
    """Write `events` as the input of partition `name`, and return the argv without --output."""
    events.to_csv(f"{name}.csv", index=False)
    flags = (*EVENT_FLAGS, f"--components={COMPONENT_COUNT}", *flags)
    return "update", f"{name}.csv", "--state=state", f"--partition={name}", *flags


def to_user_frame(event_tables, values="presence"):
    """Return one row per user of the "presence", the "counts" or the summed "weights" of items."""
    events = pd.concat(event_tables)
    grouped = events.groupby(["user", "item"])["weight"]
    frame = (grouped.sum() if values == "weights" else grouped.size()).unstack(fill_value=0)
    return frame.clip(upper=1) if values == "presence" else frame


def assert_fits_users(output_directory, user_frame, weighting="none"):
    """Assert that an output has the PCA of `user_frame`, and one row of scores for each user."""
    model = Model.load(f"{output_directory}/model")
    reference = ReferenceModel(user_frame, weighting, COMPONENT_COUNT)
    reference.assert_model(model)
    table, scores = read_scores(f"{output_directory}/scores")
    user_ids = table["row_id"].to_pylist()
    assert sorted(user_ids) == sorted(user_frame.index)
    weighted = pd.DataFrame(reference.weight_rows(user_frame.loc[user_ids]), None, reference.names)
    assert_scores(scores, model, weighted[model.names].to_numpy())
