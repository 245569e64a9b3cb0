"""Each attack against its NumPy oracle, on both backends."""

from functools import partial

import numpy as np
import numpy_aggregators as oracle
import pytest
from support import assert_same, create_runtime

import fedexp as fx
from fedexp.aggregators import attacks

pytestmark = pytest.mark.jax

UPDATES, WEIGHTS = oracle.generate_cohort(12, 23)


def apply_attack(attack, corrupt_count):
    """Returns what the clients send if the first `corrupt_count` are corrupt."""
    types = "{float32[23]}@CLIENTS", "{float64}@CLIENTS", "{int64}@CLIENTS", "{bool}@CLIENTS"
    program = fx.federated_computation(partial(attack.corrupt_updates), *map(fx.parse_type, types))
    with fx.using(create_runtime()):
        return np.array(program(UPDATES, WEIGHTS, np.arange(12), np.arange(12) < corrupt_count))


@pytest.mark.parametrize(
    ("attack", "expected"),
    [
        (attacks.build_sign_flip_attack(0.3, 2), -2 * UPDATES[:4]),
        (attacks.build_scaling_attack(0.3, 10), 10 * UPDATES[:4]),
        (
            attacks.build_little_is_enough_attack(0.3),
            [oracle.forge_little_is_enough(UPDATES[4:], 12, 4)] * 4,
        ),
        (
            attacks.build_little_is_enough_attack(0.3, z=1.5),
            [UPDATES[4:].mean(axis=0) - 1.5 * UPDATES[4:].std(axis=0)] * 4,
        ),
    ],
)
def test_attack_replaces_only_corrupt_updates(attack, expected):
    assert_same(apply_attack(attack, 4), np.concatenate([expected, UPDATES[4:]]), 1e-5)


def test_noise_attack_sends_distinct_noise_with_given_standard_deviation():
    updates = apply_attack(attacks.build_noise_attack(0.9, 3), 11)
    assert updates[:11].std() == pytest.approx(3, rel=0.15)
    assert not np.array_equal(updates[0], updates[1])
    assert_same(updates[11], UPDATES[11])
