"""FedExP (Jhunjhunwala et al., 2023): the server step grows as the client updates diverge.

Clients have equal weights. The model is the last iterate, not the mean of the last two.
"""

from typing import Any

from keras import ops

from fedexp.aggregators.base import compute_global_norm, scale_tensors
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
)


def build_fed_exp(parts: AlgorithmComponents, epsilon: float) -> Algorithm:
    """`epsilon` is added to the denominator of the server's step size."""

    def add_squared_norm(trained: Trained) -> Trained:
        extras = {"squared_norm": ops.square(compute_global_norm(trained.update.trainable))}
        return trained._replace(weight=ops.sign(trained.weight), extras=extras)

    def train_client(given: Value, data: Value) -> Value:
        return federated_map(add_squared_norm, parts.learner.train(given, data))

    def extrapolate_update(
        state: ServerState, aggregated: AggregationResult
    ) -> tuple[Weights, Any]:
        update = aggregated.update.trainable
        denominator = 2 * (
            ops.square(compute_global_norm(update)) + state.numbers["recipe"]["epsilon"]
        )
        step_size = ops.maximum(1.0, aggregated.extras["squared_norm"] / denominator)
        return aggregated.update._replace(trainable=scale_tensors(update, step_size)), ()

    return algorithm(parts, Recipe(train_client, extrapolate_update, numbers={"epsilon": epsilon}))
