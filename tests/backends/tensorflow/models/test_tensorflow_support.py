"""Model checks that involve TensorFlow's own operations."""

import pytest
import tensorflow as tf
from keras import layers
from support import (
    FederationHarness,
    build_dense_model,
    generate_clients,
)

import fedexp as fx


def test_model_with_tensorflow_random_op_raises_usage_error():
    network = build_dense_model(layers.Lambda(lambda x: x + tf.random.normal([4])))
    with pytest.raises(fx.UsageError, match="SeedGenerator"):
        FederationHarness(network, generate_clients([4]))
