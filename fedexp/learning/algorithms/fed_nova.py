"""FedNova (Wang et al., 2020): each update is normalised by its client's effective step count."""

from typing import Any

from keras import ops

from fedexp.aggregators.base import scale_tensors
from fedexp.core.intrinsics.placement import federated_map
from fedexp.core.tracing.tracer import Value
from fedexp.learning.local_training import ClientInput, Trained
from fedexp.learning.models.keras_adapter import Weights
from fedexp.learning.rounds import (
    AggregationResult,
    Algorithm,
    AlgorithmComponents,
    Recipe,
    ServerState,
    algorithm,
)


def build_fed_nova(parts: AlgorithmComponents) -> Algorithm:
    compute_step_size = parts.require_step_size_function("FedNova")

    def normalize_update(trained: Trained, given: ClientInput) -> Trained:
        steps = compute_step_size({**given.rates, "lr": 1.0}, trained.steps)  # the paper's ‖a‖₁
        normalized = scale_tensors(trained.update.trainable, ops.divide_no_nan(1.0, steps))
        update = trained.update._replace(trainable=normalized)
        return trained._replace(update=update, extras={"effective_steps": steps})

    def train_client(given: Value, data: Value) -> Value:
        return federated_map(normalize_update, (parts.learner.train(given, data), given))

    def rescale_update(state: ServerState, aggregated: AggregationResult) -> tuple[Weights, Any]:
        rescaled = scale_tensors(aggregated.update.trainable, aggregated.extras["effective_steps"])
        return aggregated.update._replace(trainable=rescaled), ()

    return algorithm(parts, Recipe(train_client, rescale_update))
