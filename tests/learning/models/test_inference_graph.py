"""What each backend's trace reports about a model's output and input scaling."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from fedexp.learning.models.inference_graph import InferenceGraph

pytestmark = pytest.mark.jax
IMAGES = np.random.default_rng(0).uniform(0, 255, (2, 4, 4, 1)).astype("float32")
ONES = {"kernel_initializer": "ones"}  # on JAX, a random initializer compiles for each shape


def create_dense(activation=None):
    return layers.Dense(2, activation, **ONES)


def trace_layers(model_layers):
    return InferenceGraph(keras.Sequential([keras.Input(IMAGES.shape[1:]), *model_layers]), IMAGES)


OUTPUT_LAYERS = {
    "dense": (lambda: [create_dense()], "linear"),
    "convolution": (lambda: [layers.Conv2D(2, 1, **ONES), layers.Flatten()], "linear"),
    "mean": (lambda: [create_dense(), layers.GlobalAveragePooling2D()], "linear"),
    "residual": (lambda: [create_dense(), layers.Lambda(lambda x: x + ops.tanh(x))], "linear"),
    "sigmoid": (lambda: [create_dense("sigmoid"), layers.Lambda(lambda x: x[:, -1])], "sigmoid"),
    "softmax": (lambda: [create_dense("softmax"), layers.Dropout(0.5)], "softmax"),
    "softmax axis": (lambda: [create_dense(), layers.Softmax(axis=1)], "softmax"),
    "log_softmax": (lambda: [create_dense("log_softmax")], "other"),
    "relu": (lambda: [create_dense("relu")], "other"),
    "silu": (lambda: [create_dense("silu")], "other"),
    "offset": (lambda: [create_dense(), layers.Lambda(lambda x: x + 5.0)], "other"),
    "rescaled": (lambda: [create_dense("sigmoid"), layers.Rescaling(255.0)], "other"),
    "resized": (lambda: [create_dense(), layers.Resizing(2, 2)], "other"),
    "batch norm": (lambda: [create_dense(), layers.BatchNormalization()], "other"),
    "transposed": (lambda: [layers.Conv2DTranspose(2, 2, **ONES)], "other"),
}


@pytest.mark.parametrize("name", OUTPUT_LAYERS)
def test_output_activation_for_final_layers_is_same_on_each_backend(name):
    create_layers, expected = OUTPUT_LAYERS[name]
    assert trace_layers(create_layers()).output_activation == expected


INPUT_LAYERS = {
    "none": (lambda: [create_dense(), layers.Rescaling(0.5)], IMAGES),
    "rescaling": (lambda: [layers.Rescaling(0.5, -1), layers.Conv2D(2, 1, **ONES)], IMAGES / 2 - 1),
    "lambda": (lambda: [layers.Lambda(ops.log1p), create_dense()], np.log1p(IMAGES)),
    "resizing": (
        lambda: [layers.Resizing(2, 2), layers.Rescaling(0.5), create_dense()],
        IMAGES.reshape(2, 2, 2, 2, 2).mean(axis=(2, 4)) / 2,
    ),
    "embedding": (lambda: [layers.Embedding(256, 2, "ones"), create_dense()], IMAGES),
}


@pytest.mark.parametrize("name", INPUT_LAYERS)
def test_preprocess_input_returns_input_of_first_kernel(name):
    create_layers, expected = INPUT_LAYERS[name]
    actual = trace_layers(create_layers()).preprocess_input(0, IMAGES)
    np.testing.assert_allclose(actual, expected.reshape(2, -1), rtol=1e-5)
