import numpy as np

from fedexp.core.prng import derive_keys


def test_derive_keys_depends_on_every_argument():
    grid = np.arange(30)
    keys = [
        derive_keys(seed, purpose, grid[:, None], grid) for seed in range(5) for purpose in "ab"
    ]
    assert len(np.unique(keys)) == 5 * 2 * 30 * 30
