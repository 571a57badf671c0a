"""Memory bounds of the output tables."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from beam_epca.algorithms.context import FitContext
from beam_epca.algorithms.local_executor import fit_model
from beam_epca.data.schema import InputSchema
from beam_epca.method_settings import MethodSettings
from beam_epca.scoring import score_block
from tests.support.memory import MB, build_block, build_names


def test_tables_of_selected_ids_are_bounded_in_name_bytes():
    matrix = sp.csr_array(np.random.default_rng(0).random((1_000, 10)) < 0.5)
    block = replace(build_block(matrix, build_names(10)), schema=InputSchema())
    model = fit_model([block], FitContext(method_settings=MethodSettings("entropy")))
    tables = [scores.table for scores in score_block(model, block, max_bytes=MB // 4)]
    assert sum(map(len, tables)) == 1_000
    assert max(table["ids"].nbytes for table in tables) < MB // 2
