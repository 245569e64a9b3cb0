"""SCAFFOLD (Karimireddy et al., 2020), with option II: control variates cancel a client's drift.

The server's variate is the mean of all clients', and all start at zero. Clients have equal weights.
"""

import operator
from typing import Any

import numpy as np
from keras import ops

from fedexp.aggregators.base import scale_tensors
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
    broadcast_weights_and_state,
)


def build_scaffold(parts: AlgorithmComponents) -> Algorithm:
    compute_step_size = parts.require_step_size_function("SCAFFOLD")
    zeros = each(np.zeros_like, parts.model.initial.trainable)

    def compute_correction(given: ClientInput) -> ClientInput:
        return given._replace(shared=minus(given.shared, given.state))

    def add_correction(gradients: Tensors, weights: Tensors, given: ClientInput) -> Tensors:
        return each(operator.add, gradients, given.shared)

    def update_client_variate(trained: Trained, given: ClientInput) -> Trained:
        scale = ops.divide_no_nan(1.0, compute_step_size(given.rates, trained.steps))
        change = minus(scale_tensors(trained.update.trainable, scale), given.shared)
        return trained._replace(
            weight=ops.sign(trained.weight),
            extras={"control_variate": change},
            state=each(operator.add, given.state, change),
        )

    def train_client(given: Value, data: Value) -> Value:
        with_correction = federated_map(compute_correction, given)
        trained = parts.learner.train(with_correction, data, correct=add_correction)
        return federated_map(update_client_variate, (trained, given))

    def update_variate(state: ServerState, aggregated: AggregationResult) -> tuple[Weights, Any]:
        fraction = aggregated.count / parts.population
        return aggregated.update, plus(state.own, fraction, aggregated.extras["control_variate"])

    send = broadcast_weights_and_state
    recipe = Recipe(train_client, update_variate, send, own=zeros, client_state=zeros)
    return algorithm(parts, recipe)
