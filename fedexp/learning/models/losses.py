"""Queries about the loss that a Keras model was compiled with."""

from typing import Any

import keras
from keras import tree

from fedexp.backends import keras_private_api

DEFAULT_REDUCTION = "sum_over_batch_size"


def overrides_compute_loss(model: Any) -> bool:
    return type(model).compute_loss is not keras.Model.compute_loss


def get_single_loss(model: Any, labels: Any, prediction: Any) -> Any:
    """Returns the `keras.Loss` of `model`, or `None` unless it has one loss and one output."""
    identifiers = tree.flatten(model.loss)
    if len(identifiers) != 1 or tree.is_nested(prediction) or tree.is_nested(labels):
        return None
    return keras_private_api.resolve_loss(identifiers[0], labels, prediction)


def get_common_reduction(model: Any) -> str | None:
    """Returns the reduction that all losses of `model` share, or else Keras's default."""
    losses = (loss for loss in tree.flatten(model.loss) if loss is not None)
    reductions = {getattr(loss, "reduction", DEFAULT_REDUCTION) for loss in losses}
    return reductions.pop() if len(reductions) == 1 else DEFAULT_REDUCTION
