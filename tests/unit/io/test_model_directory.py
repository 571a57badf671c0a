"""Replacing a saved model, with a crash at each step."""

import os
from itertools import count

import numpy as np
import pytest

from beam_epca import EPCA, Model
from beam_epca.io.local_filesystem import LocalFileSystem
from beam_epca.io.model_files import MODEL_FILES
from beam_epca.transforms import model_io
from tests.support.faults import SimulatedCrashError
from tests.support.reference import generate_table, write_lines


def inject_crash(monkeypatch, crash_index):
    """Raise at the `crash_index`-th file operation. A file being created is left truncated."""
    operation_indices = count()

    def wrap_operation(method_name):
        operation = getattr(LocalFileSystem, method_name)

        def run_or_crash(self, argument):
            if next(operation_indices) != crash_index:
                return operation(self, argument)
            if method_name == "create_file":
                with operation(self, argument) as file:
                    file.write(b"PAR1")
            raise SimulatedCrashError

        monkeypatch.setattr(LocalFileSystem, method_name, run_or_crash)

    for method_name in ("create_file", "move_files", "delete_files"):
        wrap_operation(method_name)


@pytest.mark.parametrize("save_model", [Model.save, model_io.save_model])
@pytest.mark.parametrize("crash_index", range(9))
def test_crash_during_save_leaves_a_complete_model(save_model, crash_index, monkeypatch):
    data = generate_table(0)
    old_model = EPCA(2).fit(data).model_
    new_model = EPCA(3).fit(data).model_
    save_model(old_model, "model")
    write_lines("model/notes.txt", ["the user's file"])
    # The fifth operation renames model.json, which commits the new model.
    expected = old_model if crash_index <= 4 else new_model
    for _ in range(2):
        with monkeypatch.context() as patch, pytest.raises(SimulatedCrashError):
            inject_crash(patch, crash_index)
            save_model(new_model, "model")
        for actual in (Model.load("model"), model_io.load_model("model")):
            np.testing.assert_array_equal(actual.transform(data), expected.transform(data))
    save_model(new_model, "model")
    assert set(os.listdir("model")) == {*MODEL_FILES, "notes.txt"}
