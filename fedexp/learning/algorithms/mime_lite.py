"""MimeLite (Karimireddy et al., 2020): clients step with the server's optimizer state, unchanged.

The server advances that state by the mean of the clients' gradients at its own weights.
"""

from typing import Any

from keras import tree

from fedexp.core.errors import UsageError
from fedexp.core.intrinsics.placement import federated_map
from fedexp.core.tracing.tracer import Value
from fedexp.learning.local_training import Trained
from fedexp.learning.models.keras_adapter import Weights
from fedexp.learning.rounds import (
    AggregationResult,
    Algorithm,
    AlgorithmComponents,
    Recipe,
    ServerState,
    algorithm,
    broadcast_weights_and_state,
)


def build_mime_lite(parts: AlgorithmComponents) -> Algorithm:
    optimizer, learner = parts.client_optimizer, parts.learner
    initial_state = parts.initial_client_optimizer_state
    if not tree.flatten(initial_state):
        raise UsageError(
            "With plain SGD, MimeLite is FedAvg at twice the cost. "
            "Set client_optimizer.momentum=0.9, or client_optimizer=adam."
        )

    def add_gradient(trained: Trained, full_gradient: Trained) -> Trained:
        return trained._replace(extras={"gradient": full_gradient.update.trainable})

    def train_client(given: Value, data: Value) -> Value:
        trained = learner.train(given, data, resume=lambda given: given.shared, is_frozen=True)
        return federated_map(add_gradient, (trained, learner.compute_full_gradient(given, data)))

    def update_optimizer(state: ServerState, aggregated: AggregationResult) -> tuple[Weights, Any]:
        rates, weights = state.numbers["client"], state.weights.trainable
        next_state, _ = optimizer.next(rates, state.own, weights, aggregated.extras["gradient"])
        return aggregated.update, next_state

    send = broadcast_weights_and_state
    recipe = Recipe(train_client, update_optimizer, send, own=initial_state, passes=2)
    return algorithm(parts, recipe)
