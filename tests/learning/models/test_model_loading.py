"""Loading and validation of Keras models."""

import keras
import numpy as np
import pytest
from keras import layers
from scored_models import (
    SEQUENCES,
    X,
)
from support import (
    FederationHarness,
    assert_same,
    build_dense_model,
    generate_clients,
)

import fedexp as fx
from fedexp.learning.models import model_loading


def test_lora_model_from_file_trains_both_factors(tmp_path):
    network = build_dense_model()
    network.layers[0].enable_lora(2)
    network.save(tmp_path / "lora.keras")
    clients, loaded = generate_clients([8]), model_loading.load_model(tmp_path / "lora.keras")
    federation = FederationHarness(loaded, clients)
    assert_same(np.asarray(loaded(X)), np.asarray(network(X)), 1e-6)
    trained = federation.model.to_keras(federation.train([[0]])[0].weights)
    assert np.abs(trained.layers[0].kernel - network.layers[0].kernel).max() > 0.01


@pytest.mark.parametrize(
    ("create_layer", "message"),
    [
        (lambda: layers.LSTM(2, stateful=True), "stateful=True"),
        (lambda: layers.IntegerLookup(vocabulary=[7]), "lookup table"),
    ],
)
def test_prepare_model_with_state_outside_the_weights_raises_usage_error(create_layer, message):
    with pytest.raises(fx.UsageError, match=message):
        model_loading.prepare_model(keras.Sequential([create_layer()]), SEQUENCES[:2], classes=2)
