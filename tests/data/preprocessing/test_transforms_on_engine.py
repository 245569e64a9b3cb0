"""Batch transforms on the TensorFlow engine."""

import numpy as np
import pytest
from support import (
    FederationHarness,
    assert_same,
    build_dense_model,
    create_store,
    generate_clients,
)

import fedexp as fx
from fedexp.data.batches import batches
from fedexp.data.preprocessing.transform_config import fit_transform_steps, parse_transforms

IMAGE = np.arange(12, dtype="float32").reshape(1, 3, 4, 1)
AUGMENTATION = ["normalize", {"crop": {"size": 4, "padding": 1}}, "flip", "standardize"]


def test_batches_without_shuffle_augment_differently_in_each_epoch_and_round():
    store = create_store([(IMAGE.repeat(20, axis=0), np.arange(20))])
    steps = parse_transforms(["flip"]).steps
    computation = batches(store, 20, epochs=2, shuffle=False, steps=steps)
    (first_epoch, second_epoch), (next_round, _) = (
        fx.Engine(stores=[store]).invoke(computation, ("0", key)) for key in (1, 2)
    )
    assert list(first_epoch["y"]) == list(second_epoch["y"]) == list(range(20))
    assert not np.array_equal(first_epoch["x"], second_epoch["x"])
    assert not np.array_equal(first_epoch["x"], next_round["x"])


@pytest.mark.parametrize("lowering", ["graph", "xla", "vectorized"])
def test_transforms_with_each_lowering_match_the_reference(lowering):
    clients = generate_clients([9, 3, 0, 6], (4, 4, 2))
    config = parse_transforms([*AUGMENTATION, {"reshape": 32}])
    steps = fit_transform_steps(config.steps, clients[0][0])
    federation = FederationHarness(
        build_dense_model(shape=(32,)), clients, shuffle=True, steps=steps
    )
    actual = federation.train([range(4)], lowering=lowering)
    assert federation.outcome.lowerings == (lowering,)
    assert_same(actual, federation.train([range(4)], runtime=fx.Reference), 1e-5)
