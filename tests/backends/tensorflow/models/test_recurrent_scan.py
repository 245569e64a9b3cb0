"""The faster LSTM and GRU loop against Keras's."""

import keras
import numpy as np
import pytest
from keras import layers
from support import (
    FederationHarness,
    assert_same,
    build_dense_model,
)

from fedexp.backends.tensorflow.models import recurrent_scan
from fedexp.learning.optimizers import sgd


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(
    "create_layers",
    [
        lambda: [layers.LSTM(4, return_sequences=True), layers.GRU(3, go_backwards=True)],
        lambda: [layers.Bidirectional(layers.GRU(2, return_sequences=True)), layers.Flatten()],
        lambda: [layers.LSTM(128, return_sequences=True), layers.Flatten()],
    ],
    ids=["stacked", "bidirectional", "every output"],
)
def test_fast_recurrence_in_training_equals_keras_fit(create_layers, is_masked, monkeypatch):
    monkeypatch.setattr(recurrent_scan, "_MIN_STRIPED_SIZE", 0)  # 128 units give two strips
    x = np.array([[1, 2, 3, 4], [0, 0, 2, 1], [3, 0, 1, 0], [0, 0, 0, 0], [4, 4, 1, 2]], "int32")
    y = np.array([0, 1, 2, 1, 0], "int32")
    network = build_dense_model(layers.Embedding(5, 3, mask_zero=is_masked), *create_layers())
    network.set_weights([weight + 0.1 for weight in network.get_weights()])  # biases start at 0
    batch_size = 3 if is_masked else 5  # a full and a short batch, or one that the loop pads to 6
    federation = FederationHarness(network, [(x, y)], sgd(1.0), batch_size=batch_size)
    state, _ = federation.train([[0]])
    step = next(
        f for f in federation.process.next.program.functions if "step" in f.name
    ).traced.graph
    assert federation.outcome.lowerings == ("xla",)
    assert "_backward" in str(step.as_graph_def())
    network.compile(keras.optimizers.SGD(1.0), network.loss, run_eagerly=True)
    network.fit(x, y, batch_size=batch_size, shuffle=False, verbose=0)
    assert_same(state.weights.trainable, network.get_weights(), 1e-5)
