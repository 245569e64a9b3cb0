"""FedDyn (Acar et al., 2021): a dynamic regulariser aligns local optima with the global one.

Clients have equal weights.
"""

from typing import Any

import numpy as np
from keras import ops

from fedexp.core.intrinsics.placement import federated_map
from fedexp.core.tracing.tracer import Value
from fedexp.learning.local_training import ClientInput, Trained
from fedexp.learning.models.keras_adapter import Weights
from fedexp.learning.optimizers import Tensors, each, minus, plus
from fedexp.learning.rounds import (
    AggregationResult,
    Algorithm,
    AlgorithmComponents,
    Recipe,
    ServerState,
    algorithm,
)


def build_fed_dyn(parts: AlgorithmComponents, alpha: float) -> Algorithm:
    """A client's state is the paper's gradient at its last optimum, and the server's is h."""
    zeros = each(np.zeros_like, parts.model.initial.trainable)

    def compute_constant_terms(given: ClientInput) -> ClientInput:
        terms = plus(given.state, given.numbers["alpha"], given.weights.trainable)
        return given._replace(shared=terms)

    def add_penalty_gradient(gradients: Tensors, weights: Tensors, given: ClientInput) -> Tensors:
        return minus(plus(gradients, given.numbers["alpha"], weights), given.shared)

    def update_client_state(trained: Trained, given: ClientInput) -> Trained:
        state = plus(given.state, given.numbers["alpha"], trained.update.trainable)
        return trained._replace(weight=ops.sign(trained.weight), state=state)

    def train_client(given: Value, data: Value) -> Value:
        with_terms = federated_map(compute_constant_terms, given)
        trained = parts.learner.train(with_terms, data, correct=add_penalty_gradient)
        return federated_map(update_client_state, (trained, given))

    def correct_update(state: ServerState, aggregated: AggregationResult) -> tuple[Weights, Any]:
        alpha, update = state.numbers["recipe"]["alpha"], aggregated.update.trainable
        h = plus(state.own, alpha * aggregated.count / parts.population, update)
        return aggregated.update._replace(trainable=plus(update, 1 / alpha, h)), h

    numbers = {"alpha": alpha}
    recipe = Recipe(train_client, correct_update, numbers=numbers, own=zeros, client_state=zeros)
    return algorithm(parts, recipe)
