"""An aggregator that changes the clients' weights and delegates the rest to `inner`.

Try aggregator.inner=clipped.
"""

from keras import ops

import fedexp as fx
from fedexp.aggregators.base import Aggregator


def tempered(inner, power):
    """Returns an aggregator that weights each client by its row count raised to `power`."""

    def temper_weight(row_count):
        """Local code. With `keras.ops`, it runs on TensorFlow and on JAX."""
        return ops.exp(power * ops.log(row_count))

    def next_(state, updates, weights, keys):
        """Federated code: `federated_map` applies `temper_weight` at each client."""
        tempered_weights = fx.federated_map(temper_weight, weights)
        return inner.next(state, updates, tempered_weights, keys)

    return Aggregator(inner.init, next_)
