"""The built-in models.

Each builder takes `input_shape` and `label_shape`, the shapes of one row, and `classes`: the class
count, or `None` for a regression. A classifier's outputs are logits.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import keras
from keras import layers

from fedexp.core.errors import UsageError

Shape = Sequence[int]


def build_linear_model(input_shape: Shape, classes: int | None, label_shape: Shape = ()) -> Any:
    """Returns one dense layer on the flattened input: logistic or linear regression."""
    hidden_layers = _create_dense_layers([])
    return _build_sequential_model("linear", input_shape, hidden_layers, classes, label_shape)


def build_mlp(
    input_shape: Shape, classes: int | None, hidden: Sequence[int], label_shape: Shape = ()
) -> Any:
    """Returns a multilayer perceptron with a ReLU layer for each width in `hidden`."""
    hidden_layers = _create_dense_layers(hidden)
    return _build_sequential_model("mlp", input_shape, hidden_layers, classes, label_shape)


def build_cnn(
    input_shape: Shape,
    classes: int | None,
    filters: Sequence[int],
    hidden: Sequence[int],
    dropout: float,
    label_shape: Shape = (),
) -> Any:
    """Returns the CNN of Reddi et al. (2021).

    It has an unpadded 3×3 convolution for each of `filters`, one 2×2 max pool, a dense layer for
    each width in `hidden`, and then `dropout`.
    """
    hidden_layers = _create_image_input_layers("cnn", input_shape, min_size=2 * len(filters) + 2)
    hidden_layers += [layers.Conv2D(count, 3, activation="relu") for count in filters]
    hidden_layers += [layers.MaxPool2D(2), *_create_dense_layers(hidden)]
    hidden_layers += [layers.Dropout(dropout)] if dropout else []
    return _build_sequential_model("cnn", input_shape, hidden_layers, classes, label_shape)


def build_lenet(input_shape: Shape, classes: int | None, label_shape: Shape = ()) -> Any:
    """Returns NIID-Bench's LeNet-5 (Li et al., 2022): ReLU, max pools, PyTorch's initializers."""
    hidden_layers = _create_image_input_layers("lenet", input_shape, min_size=16)
    for filter_count in (6, 16):
        hidden_layers += [layers.Conv2D(filter_count, 5, activation="relu"), layers.MaxPool2D(2)]
    hidden_layers += _create_dense_layers([120, 84])
    model = _build_sequential_model("lenet", input_shape, hidden_layers, classes, label_shape)
    for layer in (layer for layer in model.layers if layer.weights):
        bound = prod(layer.kernel.shape[:-1]) ** -0.5
        for weight in layer.weights:
            weight.assign(keras.initializers.RandomUniform(-bound, bound)(weight.shape))
    return model


def build_resnet18(
    input_shape: Shape, classes: int | None, width: int, groups: int, label_shape: Shape = ()
) -> Any:
    """Returns ResNet-18 (He et al., 2016), with GroupNorm for BatchNorm (Hsieh et al., 2020).

    `width` is the first stage's filter count, and `groups` is GroupNorm's. For images under 64
    pixels a side, the first convolution is 3×3 and has no pool after it.
    """
    if width % groups:
        raise UsageError(
            f"model.groups must divide model.width, but they are {groups} and {width}."
        )

    def add_convolution(x: Any, filters: int, kernel_size: int, stride: int = 1) -> Any:
        settings = {"padding": "same", "use_bias": False, "kernel_initializer": "he_normal"}
        x = layers.Conv2D(filters, kernel_size, stride, **settings)(x)
        return layers.GroupNormalization(groups, epsilon=1e-5)(x)

    x = image = keras.Input(tuple(input_shape))
    for layer in _create_image_input_layers("resnet18", input_shape, min_size=1):
        x = layer(x)
    if min(input_shape[:2]) < 64:
        x = layers.ReLU()(add_convolution(x, width, 3))
    else:
        x = layers.MaxPool2D(3, 2, "same")(layers.ReLU()(add_convolution(x, width, 7, 2)))
    for block_index in range(8):
        filters, stride = width << block_index // 2, 2 if block_index in (2, 4, 6) else 1
        residual = add_convolution(
            layers.ReLU()(add_convolution(x, filters, 3, stride)), filters, 3
        )
        x = layers.ReLU()(
            layers.Add()([residual, add_convolution(x, filters, 1, 2) if stride > 1 else x])
        )
    for layer in (layers.GlobalAveragePooling2D(), *_create_output_layers(classes, label_shape)):
        x = layer(x)
    return keras.Model(image, x, name="resnet18")


def build_lstm(
    input_shape: Shape,
    classes: int | None,
    hidden: Sequence[int],
    embedding: int,
    vocabulary: int | None = None,
    label_shape: Shape = (),
) -> Any:
    """Returns stacked LSTMs, one for each width in `hidden`.

    With a `vocabulary` size, a row is token indices, each embedded in `embedding` dimensions.
    Otherwise it is (steps, features). If the label has a step axis, so has the output.
    """
    if not hidden or len(input_shape) != (1 if vocabulary else 2):
        raise UsageError(
            "model=lstm needs a width in model.hidden, and text or rows of (steps, features), "
            f"but a row has the shape {tuple(input_shape)}."
        )
    is_stepwise = tuple(label_shape[:1]) == tuple(input_shape[:1])
    model_layers = [keras.Input(tuple(input_shape), dtype="int32" if vocabulary else None)]
    model_layers += [layers.Embedding(vocabulary, embedding)] if vocabulary else []
    model_layers += [layers.LSTM(width, return_sequences=True) for width in hidden[:-1]]
    model_layers += [layers.LSTM(hidden[-1], return_sequences=is_stepwise)]
    output_layer = layers.Dense(max(classes, 2) if classes else prod(label_shape[is_stepwise:]))
    return keras.Sequential([*model_layers, output_layer], name="lstm")


def _create_dense_layers(widths: Sequence[int]) -> list[Any]:
    return [layers.Flatten(), *(layers.Dense(width, activation="relu") for width in widths)]


def _build_sequential_model(
    name: str, input_shape: Shape, hidden_layers: list[Any], classes: int | None, label_shape: Shape
) -> Any:
    inputs = keras.Input(tuple(input_shape))
    output_layers = _create_output_layers(classes, label_shape)
    return keras.Sequential([inputs, *hidden_layers, *output_layers], name=name)


def _create_output_layers(classes: int | None, label_shape: Shape) -> list[Any]:
    """Returns layers that give a logit for each class, or else an output of `label_shape`."""
    if classes:
        return [layers.Dense(max(classes, 2))]
    dense = layers.Dense(prod(label_shape))
    return [dense, layers.Reshape(tuple(label_shape))] if len(label_shape) > 1 else [dense]


def _create_image_input_layers(model_name: str, shape: Shape, min_size: int) -> list[Any]:
    """Validates the image `shape`, and returns a layer that adds a channel axis if it has none."""
    if len(shape) not in (2, 3) or min(shape[:2]) < min_size:
        raise UsageError(
            f"model={model_name} needs images of (height, width, channels), at least {min_size} a "
            f"side, but a row has the shape {tuple(shape)}. Try model=mlp, or the transform "
            "reshape."
        )
    return [layers.Reshape((*shape, 1))] if len(shape) == 2 else []
