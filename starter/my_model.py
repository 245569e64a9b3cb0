"""A custom Keras model. Compile it to set the loss and additional metrics."""

import keras


def network(input_shape, classes, width):
    """Returns a classifier with one hidden layer of `width` units.

    fedexp supplies `input_shape` and `classes`. `width` is the config key model.width.
    """
    return keras.Sequential(
        [
            keras.Input(input_shape),
            keras.layers.Flatten(),
            keras.layers.Dense(width, activation="relu"),
            keras.layers.Dense(classes),
        ]
    )
