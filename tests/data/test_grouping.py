import numpy as np
import pytest

from fedexp.data.grouping import argsort_stable


@pytest.mark.parametrize("upper_bound", [5, 70_000, 2**33])
def test_argsort_stable_matches_numpy(upper_bound):
    keys = np.random.default_rng(0).integers(0, upper_bound, 200).repeat(3)
    assert np.array_equal(argsort_stable(keys), np.argsort(keys, kind="stable"))
