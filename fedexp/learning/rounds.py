"""The round that all algorithms share: send, train, aggregate, update. A `Recipe` fills it in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from keras import ops, tree

from fedexp.aggregators.attacks import Attack
from fedexp.aggregators.base import Aggregator, compute_global_norm, compute_presence_mask
from fedexp.aggregators.mean import build_mean_aggregator, compute_weighted_mean
from fedexp.core.errors import UsageError
from fedexp.core.intrinsics.aggregations import federated_sum
from fedexp.core.intrinsics.placement import (
    federated_broadcast,
    federated_map,
    federated_value,
    federated_zip,
)
from fedexp.core.ir.labels import Label, apply_labels
from fedexp.core.tracing.decorators import federated_computation
from fedexp.core.tracing.iterative_process import IterativeProcess
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.definitions import (
    CLIENTS,
    SERVER,
    FederatedType,
    SequenceType,
    get_leaf_types,
)
from fedexp.core.types.values import Tensor, infer_type
from fedexp.learning.local_training import (
    ClientInfo,
    ClientInput,
    ClientRoundInfo,
    Learner,
    Trained,
)
from fedexp.learning.models import scoring
from fedexp.learning.models.keras_adapter import Model, Weights
from fedexp.learning.optimizers import Optimizer, minus, sgd, to_rates

_SAMPLE_CLIENT_INFO = ClientInfo(np.int64(0), np.float64(1), np.int32(0), np.False_)
CLIENT_INFO_TYPE = infer_type(_SAMPLE_CLIENT_INFO)
CLIENT_ROUND_INFO_TYPE = infer_type(ClientRoundInfo(*_SAMPLE_CLIENT_INFO, row_count=np.int64(0)))


@dataclass(frozen=True)
class AlgorithmComponents:
    """What the config selected. An algorithm's factory receives it as `parts`.

    Attributes:
        model: The Keras model, as a pure function. `model.initial` has its initial weights.
        client_optimizer: The optimizer of local training.
        server_optimizer: The optimizer that applies the aggregated update.
        aggregator: Combines the clients' updates.
        attack: Replaces the updates of corrupt clients.
        population: The number of clients in the dataset.
    """

    model: Model
    client_optimizer: Optimizer
    server_optimizer: Optimizer = field(default_factory=lambda: sgd(1.0))
    aggregator: Aggregator = field(default_factory=build_mean_aggregator)
    attack: Attack = field(default_factory=Attack)
    population: int = 1

    @property
    def learner(self) -> Learner:
        """Runs local training, as in `parts.learner.train(given, data)`."""
        return Learner(self.model, self.client_optimizer)

    @property
    def initial_client_optimizer_state(self) -> Any:
        """The state in which the client optimizer starts, as NumPy arrays."""
        weights = tuple(map(ops.convert_to_tensor, self.model.initial.trainable))
        return tree.map_structure(np.asarray, self.client_optimizer.init(weights))

    def require_step_size_function(self, algorithm_name: str) -> Callable[[Any, Tensor], Tensor]:
        """Returns the client optimizer's `compute_effective_step_size`, or raises `UsageError`."""
        if self.client_optimizer.compute_effective_step_size is None:
            raise UsageError(f"{algorithm_name} is defined only for client_optimizer=sgd.")
        return self.client_optimizer.compute_effective_step_size


class ServerState(NamedTuple):
    """The server's state between rounds.

    Attributes:
        weights: The global model's weights.
        own: The recipe's state.
        optimizer: The server optimizer's state.
        aggregator: The aggregator's state.
        numbers: The hyperparameters, under the keys `recipe`, `client` and `server`.
        round: The number of the next round, from 1.
    """

    weights: Any
    own: Any
    optimizer: Any
    aggregator: Any
    numbers: Any
    round: Any


class AggregationResult(NamedTuple):
    """What the server receives in a round. A recipe's `server` function gets it as `means`.

    Attributes:
        update: The aggregator's result for the clients' updates.
        extras: The weighted mean of the clients' `extras`.
        count: The number of clients behind `update`.
    """

    update: Any
    extras: Any
    count: Any


def broadcast_weights(server: Value, facts: Value) -> tuple[Any, Any]:
    """The default `send` of a recipe."""
    return federated_broadcast(server.weights), ()


def broadcast_weights_and_state(server: Value, facts: Value) -> tuple[Any, Any]:
    """A `send` that also gives the clients the recipe's server state, as `given.shared`."""
    return federated_broadcast(server.weights), federated_broadcast(server.own)


def _forward_update(state: ServerState, aggregated: AggregationResult) -> tuple[Weights, Any]:
    return aggregated.update, state.own


@dataclass(frozen=True)
class Recipe:
    """How an algorithm differs from FedAvg.

    Attributes:
        client: Federated code from each client's `ClientInput` and batches to its `Trained`.
        server: Tensor code from the `ServerState` and the `AggregationResult` to two values: the
            update for the server optimizer, and the next `own`.
        send: Federated code from the server's state and the clients' `ClientRoundInfo` to the
            `weights` and `shared` of `ClientInput`.
        numbers: Hyperparameters. They are inputs of the program, so a sweep traces it once.
        weights: The server's initial weights, if they are only a part of the model's.
        own: The initial value of `ServerState.own`.
        client_state: Each client's initial state.
        personal: From the server's weights and a client's state to that client's model.
        passes: How often a client reads its batches in a round, for the simulated clock.
        pools_clients: Whether one client gets all rows.
        concurrency: With `max_staleness`, the number of clients that train at once.
        max_staleness: If set, clients are asynchronous, and older updates are discarded.
    """

    client: Callable[[Value, Value], Value]
    server: Callable[[ServerState, AggregationResult], tuple[Weights, Any]] = _forward_update
    send: Callable[[Value, Value], tuple[Any, Any]] = broadcast_weights
    numbers: Mapping[str, float] = field(default_factory=dict)
    weights: Weights | None = None
    own: Any = ()
    client_state: Any = ()
    personal: Callable[[Weights, Any], Weights] | None = None
    passes: int = 1
    pools_clients: bool = False
    concurrency: int | None = None
    max_staleness: int | None = None


class Algorithm(NamedTuple):
    """An iterative `process`, and the `recipe` from which it was traced."""

    process: IterativeProcess
    recipe: Recipe


def algorithm(parts: AlgorithmComponents, recipe: Recipe) -> Algorithm:
    """Traces the shared round around `recipe`.

    A round without a usable update changes only the round number.

    Args:
        parts: The model, optimizers, aggregator and attack that the config selected.
        recipe: The algorithm's differences from FedAvg.

    Returns:
        An algorithm whose `process.next(state, client_data, client_facts[, client_states])`
        returns the next state, the metrics, and each client's output.
    """
    weights = parts.model.initial if recipe.weights is None else recipe.weights
    rates = {"client": parts.client_optimizer.rates, "server": parts.server_optimizer.rates}
    numbers = {"recipe": to_rates(**recipe.numbers), **rates}

    def init_server(weights: Weights, own: Any, aggregator_state: Any, numbers: Any) -> ServerState:
        optimizer_state = parts.server_optimizer.init(weights.trainable)
        round_number = ops.ones((), "int64")
        return ServerState(weights, own, optimizer_state, aggregator_state, numbers, round_number)

    def initialize() -> Value:
        constants = weights, recipe.own, parts.aggregator.init(), numbers
        return federated_map(init_server, federated_value(constants, SERVER))

    def next_(
        state: Value, client_data: Value, client_facts: Value, client_states: Any = ()
    ) -> Any:
        return _trace_round(parts, recipe, state, client_data, client_facts, client_states)

    client_types = [SequenceType(parts.model.batch_type), CLIENT_ROUND_INFO_TYPE]
    if get_leaf_types(client_state_type := infer_type(recipe.client_state)):
        client_types.append(client_state_type)
    initialize_fn = federated_computation(initialize)
    next_fn = federated_computation(
        next_,
        initialize_fn.type_signature.result,
        *(FederatedType(member, CLIENTS) for member in client_types),
    )
    return Algorithm(IterativeProcess(initialize_fn, next_fn), recipe)


def _trace_round(
    parts: AlgorithmComponents,
    recipe: Recipe,
    server: Value,
    data: Value,
    client_info: Value,
    client_states: Any,
) -> Any:
    def update_server(
        state: ServerState, aggregated: AggregationResult, aggregator_state: Any
    ) -> ServerState:
        update, recipe_state = recipe.server(state, aggregated)
        optimizer = parts.server_optimizer
        rates = optimizer.get_round_rates(state.numbers["server"], state.round)
        optimizer_state, trainable = optimizer.next(
            rates, state.optimizer, state.weights.trainable, update.trainable
        )
        statistics = parts.model.clip_negative_variances(
            minus(state.weights.statistics, update.statistics),
            (recipe.weights or parts.model.initial).statistics,
        )
        updated_state = state._replace(
            weights=Weights(trainable, statistics),
            own=recipe_state,
            optimizer=optimizer_state,
            aggregator=aggregator_state,
        )
        next_state = _select_structure(aggregated.count > 0, updated_state, state)
        # A ring buffer of past weights is indexed by round, so it needs a skipped round's too.
        recipe_state = recipe_state if recipe.max_staleness else next_state.own
        return next_state._replace(round=state.round + 1, own=recipe_state)

    get_round_rates = parts.client_optimizer.get_round_rates
    rates = federated_map(get_round_rates, (server.numbers["client"], server.round))
    weights, shared = recipe.send(server, client_info)
    rates, numbers = federated_broadcast((rates, server.numbers["recipe"]))
    inputs = federated_zip(ClientInput(weights, rates, numbers, shared, client_states, client_info))
    trained = recipe.client(inputs, data)
    sent, report, outputs = federated_map(_mask_nonfinite_result, (trained, inputs.state))
    updates = parts.attack.corrupt_updates(
        sent.update, sent.weight, client_info.key, client_info.is_corrupt
    )
    aggregate = parts.aggregator.next(server.aggregator, updates, sent.weight, client_info.key)
    with apply_labels(Label.DIAGNOSTIC):
        report = federated_sum(report)
    count = aggregate.count
    if count is None:
        count = federated_sum(federated_map(compute_presence_mask, sent.weight))
    has_extras = get_leaf_types(sent.extras.type_signature)
    extras = compute_weighted_mean(sent.extras, sent.weight) if has_extras else ()
    aggregated = AggregationResult(aggregate.result, extras, count)
    next_state = federated_map(update_server, (server, aggregated, aggregate.state))
    metrics = federated_map(_compute_round_metrics, (report, count, aggregate.metrics))
    return next_state, metrics, outputs


def _select_structure[Structure](
    condition: Tensor, if_true: Structure, if_false: Structure
) -> Structure:
    """Selects on flat leaves, because JAX's conditional would sort the keys of each dict."""
    tree.assert_same_structure(if_true, if_false)
    leaves = ops.cond(condition, lambda: tree.flatten(if_true), lambda: tree.flatten(if_false))
    selected: Structure = tree.pack_sequence_as(if_true, leaves)
    return selected


def _mask_nonfinite_result(trained: Trained, previous_state: Any) -> Any:
    """Gives a client whose loss or result is not finite the weight 0, and its previous state."""
    update_norm = compute_global_norm(trained.update)
    leaves = tree.flatten([update_norm, trained.totals["loss"], trained.extras, trained.state])
    # A sum is finite only if every term is, and it takes one pass that writes nothing.
    is_finite = ops.isfinite(sum(ops.cast(ops.sum(leaf), "float64") for leaf in leaves))
    is_included = is_finite & (trained.weight > 0)

    def mask_excluded(value: Any) -> Any:
        return tree.map_structure(
            lambda leaf: ops.where(is_included, leaf, ops.zeros((), leaf.dtype)), value
        )

    sent = mask_excluded({name: getattr(trained, name) for name in ("update", "weight", "extras")})
    counts = {"trained": ops.cast(is_included, "int32"), "dropped": ops.cast(~is_finite, "int32")}
    state = tree.map_structure(partial(ops.where, is_included), trained.state, previous_state)
    output = {
        "state": state,
        "train": scoring.compute_means(trained.totals),
        "update_norm": update_norm,
    }
    output |= {"is_state_updated": is_included} if tree.flatten(state) else {}
    return sent, {"totals": mask_excluded(trained.totals), "clients": counts}, output


def _compute_round_metrics(
    report: Any, aggregated_count: Tensor, aggregator_metrics: Mapping[str, Any]
) -> dict[str, Any]:
    counts = {**report["clients"], "aggregated": aggregated_count}
    return {
        "train": scoring.compute_means(report["totals"]),
        "clients": counts,
        **aggregator_metrics,
    }
