"""A row that spells one id in two ways has one entry, to which the weighting is applied."""

import numpy as np
import pytest
import scipy.sparse as sp

from beam_epca import EPCA
from beam_epca.settings import WEIGHTINGS
from tests.support.reference import generate_matrix


@pytest.mark.parametrize("weighting", WEIGHTINGS)
def test_integer_and_float_spellings_are_summed_before_weighting(weighting):
    matrix = sp.csr_array(generate_matrix(0, "counts"))
    model = EPCA(3, weighting=weighting, names=range(100, 114)).fit(matrix).model_
    expected = model.transform([{"101": 3, "102": 1}])
    actual = model.transform([{"101": 1, "101.0": 2, "102": 1}])
    np.testing.assert_allclose(actual, expected, atol=1e-6)
