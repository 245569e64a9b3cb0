"""FedBuff (Nguyen et al., 2022): the server steps whenever its buffer of updates is full.

A round is one such step. Each client trains from the weights that were current when it started,
and its update is scaled by 1 / sqrt(1 + staleness). Clients have equal weights.
"""

from typing import Any

import numpy as np
from keras import ops, tree

from fedexp.aggregators.base import scale_tensors
from fedexp.core.intrinsics.placement import federated_broadcast, federated_map
from fedexp.core.ir.labels import Label, apply_labels
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.values import Tensor
from fedexp.learning.local_training import ClientInput, Trained, get_final_weights
from fedexp.learning.models.keras_adapter import Weights
from fedexp.learning.optimizers import minus
from fedexp.learning.rounds import (
    AggregationResult,
    Algorithm,
    AlgorithmComponents,
    Recipe,
    ServerState,
    algorithm,
)


def build_fed_buff(
    parts: AlgorithmComponents, max_staleness: int, concurrency: int | None = None
) -> Algorithm:
    """The server keeps past weights in a ring buffer: round r is at index r % `max_staleness`."""
    history = tree.map_structure(lambda leaf: np.stack([leaf] * max_staleness), parts.model.initial)

    def get_stale_weights(
        current: Weights, history: Weights, round_number: Tensor, staleness: Tensor
    ) -> Any:
        index = (round_number - ops.cast(staleness, "int64")) % max_staleness
        return tree.map_structure(
            lambda leaf, past: ops.where(staleness > 0, past[index], leaf), current, history
        )

    def send_stale_weights(server: Value, facts: Value) -> tuple[Any, Any]:
        with apply_labels(Label.UNSENT):
            sources = federated_broadcast((server.weights, server.own, server.round))
        with apply_labels(Label.ADDRESSED):
            weights = federated_map(get_stale_weights, (*sources, facts.staleness))
            return weights, sources[0].statistics

    def discount_update(trained: Trained, given: ClientInput) -> Trained:
        factor = ops.rsqrt(1 + ops.cast(given.facts.staleness, "float32"))
        # Statistics are averaged as values, because a stale change could make a variance negative.
        statistics = minus(given.shared, get_final_weights(given.weights, trained).statistics)
        update = Weights(scale_tensors(trained.update.trainable, factor), statistics)
        return trained._replace(update=update, weight=ops.sign(trained.weight))

    def train_client(given: Value, data: Value) -> Value:
        return federated_map(discount_update, (parts.learner.train(given, data), given))

    def update_history(state: ServerState, aggregated: AggregationResult) -> tuple[Weights, Any]:
        index = ops.reshape(ops.cast(state.round % max_staleness, "int32"), (1, 1))
        next_history = tree.map_structure(
            lambda past, leaf: ops.scatter_update(past, index, leaf[None]), state.own, state.weights
        )
        return aggregated.update, next_history

    recipe = Recipe(
        train_client,
        update_history,
        send_stale_weights,
        own=history,
        concurrency=concurrency,
        max_staleness=max_staleness,
    )
    return algorithm(parts, recipe)
