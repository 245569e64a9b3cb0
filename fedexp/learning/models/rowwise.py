"""Whether a model's loss treats the rows of a batch independently, so padding can be masked."""

from typing import Any

import keras

from fedexp.backends.keras_private_api import get_loss_function
from fedexp.learning.models.losses import DEFAULT_REDUCTION

_ROWWISE_LAYERS = {
    getattr(keras.layers, name)
    for name in """
        Activation Add Average Concatenate Dense ELU Flatten Identity InputLayer LayerNormalization
        LeakyReLU Multiply Normalization PReLU ReLU Rescaling Reshape Subtract""".split()  # noqa: SIM905
}
_ROWWISE_LOSSES = {
    getattr(keras.losses, name)
    for name in """
        BinaryCrossentropy CategoricalCrossentropy Huber MeanAbsoluteError MeanSquaredError
        SparseCategoricalCrossentropy""".split()  # noqa: SIM905
}
_ROWWISE_LOSS_FUNCTIONS = {get_loss_function(loss_class()) for loss_class in _ROWWISE_LOSSES}


def is_rowwise(model: Any) -> bool:
    """Whether `model` has only built-in layers and losses that are known to be rowwise."""
    return _is_rowwise_layer(model) and _is_mean_over_rows(model.loss)


def _is_rowwise_layer(layer: Any) -> bool:
    if getattr(layer, "activity_regularizer", None):
        return False
    if type(layer) is keras.Sequential:
        return all(map(_is_rowwise_layer, layer.layers))
    if isinstance(layer, keras.Function) and _is_defined_by_keras(type(layer)):
        return all(map(_is_rowwise_layer, layer.operations))
    if type(layer) not in _ROWWISE_LAYERS:
        return False
    return not hasattr(layer, "activation") or _is_defined_by_keras(layer.activation)


def _is_mean_over_rows(identifier: Any) -> bool:
    if keras.tree.is_nested(identifier):
        return all(map(_is_mean_over_rows, keras.tree.flatten(identifier)))
    if not (isinstance(identifier, str) or callable(identifier)):
        return False
    loss = keras.losses.get(identifier)
    if type(loss) not in _ROWWISE_LOSSES:
        return loss in _ROWWISE_LOSS_FUNCTIONS
    return loss.reduction == DEFAULT_REDUCTION and loss.get_config().get("ignore_class") is None


def _is_defined_by_keras(definition: Any) -> bool:
    return bool(definition.__module__.startswith("keras."))
