"""The checks of `Model`, when it is built and when it runs."""

import keras
import numpy as np
import pytest
from keras import layers, losses
from scored_models import (
    INDICES,
    X,
)
from support import (
    FederationHarness,
    build_dense_model,
    generate_clients,
)

import fedexp as fx
from fedexp.learning.models.keras_adapter import Model

pytestmark = pytest.mark.jax


class CustomStepModel(keras.Sequential):
    def train_step(self, data):
        return {}


class CountingLayer(layers.Layer):
    def build(self, shape):
        self.count = self.add_weight((), "zeros", "int32", trainable=False)

    def call(self, x):
        self.count.assign_add(1)
        return x


def build_noisy_model(seed):
    return build_dense_model(
        layers.Lambda(lambda x: x + keras.random.normal([4], seed=seed), output_shape=(4,))
    )


def build_compiled_model(loss, *hidden_layers):
    network = build_dense_model(*hidden_layers)
    network.compile(loss=loss)
    return network


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (lambda: CustomStepModel([layers.Dense(3)]), "train_step"),
        (lambda: build_noisy_model(seed=None), "SeedGenerator"),
        (lambda: build_noisy_model(keras.random.SeedGenerator(0)), "SeedGenerator"),
        (lambda: build_dense_model(CountingLayer()), "assigns to"),
        (lambda: build_dense_model(classes=1), "Compile it"),
        (lambda: build_compiled_model("mse"), r"shape \(3,\).*labels of the shape \(\)"),
        (lambda: build_dense_model(shape=(5,)), r"shape \(4,\)"),
    ],
)
def test_model_with_unsupported_network_raises_usage_error(build_model, message):
    with pytest.raises(fx.UsageError, match=message):
        FederationHarness(build_model(), generate_clients([4]))


def test_training_with_label_outside_classes_raises_computation_error():
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    clients = [(X[:4], np.array([0, 1, 2, label], "int32")) for label in (-1, -2, 3)]
    federation = FederationHarness(build_compiled_model(loss), clients)
    assert federation.train([[0]])[1]["clients"]["trained"] == 1
    for client_index in (1, 2):
        with pytest.raises(fx.ComputationError, match=r"outside the valid range of \[0, 3\)"):
            federation.train([[client_index]])


def test_training_with_index_outside_embedding_raises_computation_error():
    clients = [(np.array([[0, 1, 2, index]], "int32"), INDICES[:1]) for index in (4, 5)]
    network = build_dense_model(layers.Embedding(5, 2), layers.Flatten())
    federation = FederationHarness(network, clients)
    assert federation.train([[0]])[1]["clients"]["trained"] == 1
    with pytest.raises(fx.ComputationError, match=r"is not in \[0, 5\)"):
        federation.train([[1]])


def test_forward_with_weights_outside_batch_type_ignores_them():
    batch_type = fx.parse_type("<x=float32[?,4],y=int32[?]>")
    network = build_compiled_model(losses.SparseCategoricalCrossentropy(from_logits=True))
    model, key = Model(network, batch_type), keras.ops.convert_to_tensor(0, "uint64")
    batch = keras.tree.map_structure(keras.ops.convert_to_tensor, {"x": X[:4], "y": INDICES[:4]})
    weights = keras.tree.map_structure(keras.ops.convert_to_tensor, model.initial)
    expected = model.forward(weights, batch, key, training=False).loss
    actual = model.forward(
        weights, batch | {"weight": keras.ops.zeros(4)}, key, training=False
    ).loss
    assert float(actual) == float(expected) > 0
