"""Loads a Keras model, and validates and compiles any model before it is trained."""

import re
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np

from fedexp.backends.keras_private_api import get_compile_arguments, list_layers
from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.learning.models.losses import overrides_compute_loss

_MAX_ERROR_LENGTH = 400


def load_model(path: Path, *, compile: bool = True) -> Any:
    """Loads the `.keras` file at `path`, with its loss and metrics if `compile` is true."""
    if not path.is_file() or path.suffix != ".keras":
        raise UsageError(
            f"model.path must name a .keras file, but {path} is not one. "
            "Write it with model.save('NAME.keras')."
        )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
            return keras.saving.load_model(path, compile=compile)
    except Exception as error:
        reason = _summarize_error(error)
        if "safe_mode" in str(error):
            reason = "it holds a Lambda's code. Build such a model in a function: model._target_."
        raise UsageError(f"Keras cannot open {path}: {reason}") from error


def prepare_model(
    model: Any, sample_inputs: Any, classes: int | None, padding: int | None = None
) -> Any:
    """Builds, validates and compiles `model`, with a default loss if it has none.

    Args:
        model: A Keras model, which is changed in place and returned.
        sample_inputs: The inputs of a batch.
        classes: The data's class count, or `None` if its labels are regression targets.
        padding: A label that the loss must ignore.

    Raises:
        UsageError: If the model does not fit the data, or has state outside its weights.
    """
    if not isinstance(model, keras.Model):
        raise UsageError(f"A model must be a keras.Model, but this one is {model!r}.")
    _check_layers(model)
    try:
        output = model(sample_inputs, training=False)
    except ValueError as error:
        shape = keras.tree.map_structure(lambda x: x.shape[1:], sample_inputs)
        raise UsageError(
            f"{model.name} cannot take rows of the shape {shape}: {_summarize_error(error)}"
        ) from error
    _check_layers(model)  # a subclass may create layers in its first call
    _initialize_lora_factors(model)
    loss = getattr(model, "loss", None)
    if loss is None and not overrides_compute_loss(model):
        loss = _create_default_loss(model.name, output, classes, padding)
    settings = loss.get_config() if isinstance(loss, keras.losses.Loss) else {}
    if padding is not None and settings.get("ignore_class") != padding:
        raise UsageError(
            f"{model.name} would be scored on padding. Leave it uncompiled, or give it the loss "
            f"SparseCategoricalCrossentropy(ignore_class={padding})."
        )
    # The optimizer is replaced, because a saved one's state would be stale in the trained model.
    model.compile(optimizer="sgd", loss=loss, **get_compile_arguments(model))
    return model


def set_precision(model: Any, policy: str) -> None:
    """Sets the dtype `policy` from the first layer with weights up to, but excluding, the last."""
    layers = [layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer)]
    weighted_indices = [index for index, layer in enumerate(layers) if layer.weights]
    if len(weighted_indices) < 2:
        raise UsageError(f"precision={policy} needs a model with two or more layers of weights.")
    for top_level_layer in layers[weighted_indices[0] : weighted_indices[-1]]:
        for layer in list_layers(top_level_layer):
            layer.dtype_policy = policy


def get_lora_layers(model: Any) -> list[Any]:
    return [layer for layer in list_layers(model) if getattr(layer, "lora_enabled", False)]


def are_probabilities(output: Array) -> bool:
    """Whether `output` is non-negative and sums to 1 along its last axis."""
    return bool((output >= 0).all() and np.allclose(output.sum(axis=-1), 1, atol=1e-3))


def _initialize_lora_factors(model: Any) -> None:
    """Reinitializes factor A if Keras has loaded both as zeros, where both gradients vanish."""
    for layer in get_lora_layers(model):
        name = "embeddings" if isinstance(layer, keras.layers.Embedding) else "kernel"
        factor_a, factor_b = (getattr(layer, f"lora_{name}_{suffix}", None) for suffix in "ab")
        if factor_a is None or factor_b is None:
            continue
        if not (factor_a.numpy().any() or factor_b.numpy().any()):
            factor_a.assign(keras.initializers.HeUniform()(factor_a.shape, factor_a.dtype))


def _check_layers(model: Any) -> None:
    for layer in list_layers(model):
        if getattr(layer, "stateful", False):
            raise UsageError(
                f"The layer {layer.name} of {model.name} has stateful=True, which would carry "
                "state between unrelated batches and clients. Set stateful=False."
            )
        if isinstance(layer, keras.layers.IntegerLookup | keras.layers.StringLookup):
            raise UsageError(
                f"The layer {layer.name} of {model.name} has a lookup table, which a federated "
                "program cannot hold. Convert the values to indices in the data."
            )


def _create_default_loss(
    model_name: str, output: Any, class_count: int | None, padding: int | None
) -> Any:
    if keras.tree.is_nested(output):
        raise UsageError(f"{model_name} has several outputs. Compile it with a loss.")
    if class_count is None:
        return keras.losses.MeanSquaredError()
    if output.shape[-1] == 1:
        raise UsageError(
            f"{model_name} has one output, which could be a logit, a probability or a regression "
            "value. Compile it with a loss."
        )
    return keras.losses.SparseCategoricalCrossentropy(
        from_logits=not are_probabilities(np.asarray(output)), ignore_class=padding
    )


def _summarize_error(error: Exception) -> str:
    """Returns the message of `error` on one line, without the config that Keras may append."""
    message = re.sub(r"\x1b\[[0-9;]*m", "", str(error))  # ANSI styles
    return " ".join(message.split("Full object config")[0].split())[:_MAX_ERROR_LENGTH]
