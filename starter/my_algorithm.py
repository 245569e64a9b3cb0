"""An algorithm as a `Recipe`, which defines only how it differs from FedAvg.

Use `keras.ops` for further tensor operations, so that the code runs on TensorFlow and on JAX.

To inspect concrete values in `correct`, add these lines to it and run with executor=debug. The
condition skips the calls that only trace the function.

    from fedexp.core.backend import get_backend

    if not get_backend().is_tracing_function():
        breakpoint()
"""

import numpy as np

from fedexp.learning.optimizers import each, minus, plus
from fedexp.learning.rounds import Recipe, algorithm


def anchored(parts, pull, smoothing):
    """Returns FedAvg with a proximal term at the clients and smoothed updates at the server.

    Args:
        parts: The model, the optimizers and the aggregator that the config selected.
        pull: The coefficient of the proximal term.
        smoothing: The decay of the exponential moving average of the updates.
    """

    def correct(gradients, weights, given):
        """Adds the proximal term to `gradients`. Runs at a client, at each step."""
        return plus(gradients, given.numbers["pull"], minus(weights, given.weights.trainable))

    def client(given, data):
        return parts.learner.train(given, data, correct=correct)

    def server(state, means):
        """Returns the update for the server optimizer, and the next value of `state.own`."""
        update = means.update.trainable
        smoothed = plus(update, state.numbers["recipe"]["smoothing"], minus(state.own, update))
        return means.update._replace(trainable=smoothed), smoothed

    zeros = each(np.zeros_like, parts.model.initial.trainable)
    numbers = {"pull": pull, "smoothing": smoothing}
    return algorithm(parts, Recipe(client, server, numbers=numbers, own=zeros))
