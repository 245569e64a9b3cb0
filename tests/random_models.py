"""Seeded generators of Keras graphs and their inputs. Sizes are near the rewrites' thresholds."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

CLASS_COUNT = 3


class ModelCase(NamedTuple):
    network: keras.Model
    batch_size: int
    row_counts: list[int]  # of each client
    draw_features: Callable[[np.random.Generator, int], np.ndarray]


class GradientPenalty(layers.Layer):
    """Makes training take the second derivative of `inner`."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def compute_output_shape(self, shape):
        return self.inner.compute_output_shape(shape)

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = self.inner(x)
            score = tf.sin(y)
        self.add_loss(tf.reduce_mean(tape.gradient(score, x) ** 2))
        return y


def merge_branches(random, branches):
    if len({branch.shape for branch in branches}) > 1:
        return layers.Concatenate()([layers.Flatten()(branch) for branch in branches])
    # The gradient of `add_n` is one tensor for all its inputs.
    add_n = layers.Lambda(tf.add_n, output_shape=branches[0].shape[1:])
    return random.choice([add_n, add_n, layers.Add(), layers.Maximum()])(branches)


def add_head(random, inputs, x):
    """Adds the output layer, and randomizes biases, since zeros would hide a misplaced one."""
    x = layers.Dense(CLASS_COUNT)(layers.Flatten()(x))
    network = keras.Model(inputs, x)
    generator = np.random.default_rng(random.getrandbits(32))
    for variable in network.weights:
        if variable.name in ("bias", "beta") and random.random() < 0.7:
            variable.assign(generator.normal(0, 0.1, variable.shape))
    network.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return network


def create_same_size_convolution(random):
    settings = {
        "padding": "same",
        "activation": random.choice([None, "relu", "relu", "tanh"]),
        "use_bias": random.random() < 0.8,
        "trainable": random.random() < 0.85,
    }
    kind = random.choice(["plain"] * 5 + ["transposed"] * 2 + ["grouped", "dilated", "oblong"])
    if kind == "transposed":
        return layers.Conv2DTranspose(16, 3, **settings)
    extra = {"grouped": {"groups": 2}, "dilated": {"dilation_rate": 2}}.get(kind, {})
    size = random.choice([(1, 3), (3, 5), 2, 1] if kind == "oblong" else [3, 3, 3, 5])
    return layers.Conv2D(16, size, **settings, **extra)


def create_pool(random):
    if random.random() < 0.6:
        return layers.MaxPool2D(2)
    size, strides = random.choice([2, 3, (3, 2)]), random.choice([1, 2, 3, (1, 2)])
    return layers.MaxPool2D(size, strides, random.choice(["same", "valid"]))


def add_image_block(random, x):
    """Adds a block whose output has the shape of `x`."""
    convolution, other_convolution = (create_same_size_convolution(random) for _ in range(2))
    match random.choice(["single", "branches", "shared", "repeated", "residual", "penalty"]):
        case "branches":
            return merge_branches(
                random, [convolution(x), other_convolution(layers.Activation("tanh")(x))]
            )
        case "shared":
            return merge_branches(
                random, [convolution(x), convolution(layers.Activation("tanh")(x))]
            )
        case "repeated":
            return convolution(convolution(x))
        case "residual":
            return merge_branches(random, [convolution(x), x])
        case "penalty" if getattr(convolution, "groups", 1) == 1:
            return GradientPenalty(keras.Sequential([convolution, layers.MaxPool2D(2, 1, "same")]))(
                x
            )
    return convolution(x)


def add_reduction(random, x):
    size, strides = random.choice([1, 2, 3, (1, 3)]), random.choice([2, 3, (2, 1)])
    padding = random.choice(["same", "valid"])
    match random.choice(["pool"] * 4 + ["strided", "transposed", "depthwise", "channels_first"]):
        case "strided":
            return layers.Conv2D(random.choice([1, 3, 16]), size, strides, padding)(x)
        case "transposed":
            return layers.Conv2DTranspose(random.choice([1, 2]), size, strides, padding)(x)
        case "depthwise":
            return layers.AveragePooling2D(2)(layers.DepthwiseConv2D(3)(x))
        case "channels_first":
            x = layers.Conv2D(4, 3, data_format="channels_first")(x)
            return layers.MaxPool2D(2, data_format="channels_first")(x)
    if random.random() < 0.7:
        x = layers.Conv2D(16, 3, padding="same", activation=random.choice(["relu", None]))(x)
    pools = [create_pool(random)(x) for _ in range(random.choice([1, 1, 1, 2]))]
    skips = [layers.AveragePooling2D(2)(x)] * (random.random() < 0.25)
    return merge_branches(random, pools + skips) if len(pools + skips) > 1 else pools[0]


def create_image_case(random):
    shape = (12, random.choice([12, 12, 13]), random.choice([3, 16]))
    x = inputs = keras.Input(shape)
    if random.random() < 0.4:  # the pool drops NaN, so a client with some can still train
        if shape[2] == 16:
            x = layers.Conv2D(16, 3, padding="same", activation="relu", trainable=False)(x)
        x = layers.Activation("tanh")(layers.MaxPool2D(2, 1, "same")(x))
    x = layers.Conv2D(16, 1, activation=random.choice([None, "tanh"]))(x)
    for _ in range(random.choice([1, 1, 2])):
        x = add_image_block(random, x)

    def draw_features(generator, row_count):
        images = generator.normal(size=(row_count, *shape)).astype("float32")
        images[::2, :7, :6] = 0  # a zero background, with ties in every pool
        return images

    return ModelCase(
        add_head(random, inputs, add_reduction(random, x)), 2, [3, 1, 2], draw_features
    )


def add_recurrent_block(random, x, return_sequences):
    kind, units = random.choice([layers.LSTM, layers.GRU]), random.choice([1, 4, 4])

    def create_layer(**settings):
        defaults = {
            "return_sequences": return_sequences,
            "go_backwards": random.random() < 0.3,
            "zero_output_for_mask": random.random() < 0.3,
            "unroll": random.random() < 0.2,
            "use_bias": random.random() < 0.9,
            "trainable": random.random() < 0.85,
        }
        return kind(units, **defaults | settings)

    match random.choice(["single", "bidirectional", "decoder", "shared", "penalty"]):
        case "bidirectional":
            merge_mode = random.choice(["concat", "sum"])
            return layers.Bidirectional(create_layer(go_backwards=False), merge_mode)(x)
        case "decoder":
            _, *states = create_layer(return_state=True)(x)
            return create_layer()(x, initial_state=states)
        case "shared":
            layer = create_layer(return_state=True)
            return layer(x, initial_state=layer(x)[1:])[0]
        case "penalty":
            return GradientPenalty(create_layer(unroll=True))(x)
    return create_layer()(x)


def create_sequence_case(random):
    length, has_tokens = random.choice([1, 4, 4]), random.random() < 0.6
    if has_tokens:
        inputs = keras.Input((length,), dtype="int32")
        constraint = random.choice([None, None, None, keras.constraints.MaxNorm(0.1, axis=1)])
        embedding = layers.Embedding(
            6, 3, "normal", mask_zero=random.random() < 0.6, embeddings_constraint=constraint
        )
        x = embedding(inputs)
        if random.random() < 0.2:
            x = layers.Add()([x, embedding(keras.ops.flip(inputs, 1))])
    else:
        inputs = keras.Input((length, 3))
        x = layers.Masking()(inputs) if random.random() < 0.6 else inputs
    if random.random() < 0.2:
        x = layers.MaxPool1D(2, 1, "same")(layers.Conv1D(4, 2, padding="causal")(x))
    if random.random() < 0.3:
        x = add_recurrent_block(random, x, return_sequences=True)
    x = add_recurrent_block(random, x, return_sequences=random.random() < 0.5)

    def draw_features(generator, row_count):
        if has_tokens:  # with repeated, masked and negative indices
            return generator.integers(-2, 4, (row_count, length), "int32")
        is_unmasked = generator.random((row_count, length, 1)) < 0.7
        return (generator.normal(size=(row_count, length, 3)) * is_unmasked).astype("float32")

    return ModelCase(add_head(random, inputs, x), 3, [4, 1, 6], draw_features)


def add_dense_block(random, x):
    def create_dense(units):
        return layers.Dense(
            units,
            random.choice([None, "relu", "relu", "relu6", "tanh", "selu", "elu", "softmax"]),
            kernel_regularizer=random.choice([None, None, "l2"]),
            kernel_constraint=random.choice([None, None, None, "non_neg", "max_norm"]),
            trainable=random.random() < 0.85,
        )

    width = x.shape[-1]
    match random.choice(["single", "branches", "repeated", "layer_norm", "batch_norm", "prelu"]):
        case "branches":
            merge = random.choice([layers.Add, layers.Multiply, layers.Maximum, layers.Concatenate])
            return merge()([create_dense(width)(x), x])
        case "repeated":
            layer = create_dense(width)
            return layer(layer(x))
        case "layer_norm":
            x = layers.LayerNormalization(epsilon=0.1)(x)
        case "batch_norm":
            x = layers.BatchNormalization(epsilon=0.1)(x)
        case "prelu":
            x = layers.PReLU(keras.initializers.Constant(0.2))(x)
    return create_dense(random.choice([8, 32, 130]))(x)


def create_table_case(random):
    width, batch_size = random.choice([5, 40, 130]), random.choice([4, 20])
    x = inputs = keras.Input((width,))
    for _ in range(random.choice([1, 2])):
        x = add_dense_block(random, x)
    if random.random() < 0.2:
        x = layers.Dense(1024, "tanh")(layers.Dense(128)(x))

    def draw_features(generator, row_count):
        rows = generator.normal(size=(row_count, width)).astype("float32")
        rows[2::3] = 0  # puts an activation exactly at its kink
        return rows

    # With one batch in a typical client, the vectorized lowering shares weights between lanes.
    row_counts = random.choice([[1, 1, 0.2, 0.5, 0], [2.3, 0.2, 3, 1.5, 0]])
    row_counts = [int(np.ceil(batches * batch_size)) for batches in row_counts]
    return ModelCase(add_head(random, inputs, x), batch_size, row_counts, draw_features)


def create_case(family, seed):
    keras.utils.set_random_seed(seed)
    creators = {"image": create_image_case, "sequence": create_sequence_case}
    return creators.get(family, create_table_case)(Random(seed))
