"""Losses whose mean over batches differs from the loss on the pooled rows."""

import keras
import numpy as np
import pytest
from keras import layers, losses
from scored_models import (
    SEQUENCES,
    TOKEN_WEIGHTS,
    TOKENS,
    evaluate_in_batches,
)


@pytest.mark.jax
def test_loss_of_several_outputs_with_ignore_class_equals_keras_on_one_batch():
    inputs = keras.Input((5, 4))
    outputs = [layers.Dense(3, "softmax", name=name)(inputs) for name in ("tag", "all")]
    network = keras.Model(inputs, outputs)
    loss = [losses.SparseCategoricalCrossentropy(ignore_class=label) for label in (0, None)]
    network.compile(loss=loss, loss_weights=[2.0, 1.0])
    y = {"tag": TOKENS * np.int32(TOKEN_WEIGHTS), "all": TOKENS}
    _, actual = evaluate_in_batches(network, y, x=SEQUENCES)
    tags, tokens = network(SEQUENCES)
    expected = 2 * loss[0](y["tag"], tags) + loss[1](TOKENS, tokens)
    assert actual == pytest.approx({"loss": float(expected)}, rel=1e-5)
