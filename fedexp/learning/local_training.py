"""Local training: a client's optimizer steps over its batches, and the update that it sends."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops, tree

from fedexp.core.backend import get_backend
from fedexp.core.intrinsics.placement import federated_map
from fedexp.core.intrinsics.sequences import sequence_reduce
from fedexp.core.prng import fold_in
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.values import Tensor
from fedexp.learning.models import scoring
from fedexp.learning.models.keras_adapter import Model, Weights
from fedexp.learning.optimizers import Optimizer, Tensors, create_zeros_like, plus


class ClientInfo(NamedTuple):
    """A `ClientRoundInfo` without `row_count`, for training outside a round, as in fine-tuning."""

    key: Any
    passes: Any
    staleness: Any
    is_corrupt: Any


class ClientRoundInfo(NamedTuple):
    """What the simulator tells a client in a round. A recipe receives it as `given.facts`.

    Attributes:
        key: The client's PRNG key for this round.
        passes: Its passes over its rows: the epoch count, or less for a straggler.
        staleness: The age of its weights, in rounds.
        is_corrupt: Whether it takes part in the attack.
        row_count: Its dataset size, which is its aggregation weight.
    """

    key: Any
    passes: Any
    staleness: Any
    is_corrupt: Any
    row_count: Any


class ClientInput(NamedTuple):
    """What a client has at the start of a round. A recipe receives it as `given`.

    Attributes:
        weights: The server's weights.
        rates: The hyperparameters of the client optimizer in this round.
        numbers: The recipe's hyperparameters.
        shared: Whatever else the recipe's `send` function sent.
        state: The client's state from the last round in which it took part.
        facts: Its `ClientRoundInfo`.
    """

    weights: Any
    rates: Any
    numbers: Any
    shared: Any
    state: Any
    facts: Any


class Trained(NamedTuple):
    """The result of one client's local training.

    Attributes:
        update: The initial weights minus the final ones, which has the sign of a gradient.
        weight: The aggregation weight: the client's dataset size, or 0 if it read no row.
        steps: The number of optimizer steps.
        totals: The sums from which training metrics are computed.
        optimizer: The final state of the client optimizer.
        extras: Further values, whose weighted mean goes to the server.
        state: The client's state for its next round.
    """

    update: Any
    weight: Any
    steps: Any
    totals: Any
    optimizer: Any
    extras: Any = ()
    state: Any = ()


class LocalState(NamedTuple):
    """The state of the loop over batches. `carried` belongs to the update rule."""

    weights: Weights
    carried: Any
    steps: Tensor
    totals: scoring.Totals


# From a batch's gradients and totals to the next `carried` and the next trainable weights.
UpdateRule = Callable[[ClientInput, LocalState, Tensors, scoring.Totals], tuple[Any, Tensors]]


def _get_server_weights(client_input: ClientInput) -> Weights:
    weights: Weights = client_input.weights
    return weights


class Learner(NamedTuple):
    """Trains `model` at each client with `optimizer`. Its methods are federated code."""

    model: Model
    optimizer: Optimizer

    def train(
        self,
        given: Value,
        data: Value,
        *,
        start: Callable[[ClientInput], Weights] = _get_server_weights,
        correct: Callable[[Tensors, Tensors, ClientInput], Tensors] | None = None,
        resume: Callable[[ClientInput], Any] | None = None,
        is_frozen: bool = False,
    ) -> Value:
        """Takes one optimizer step for each batch, at each client.

        Args:
            given: Each client's `ClientInput`.
            data: Each client's sequence of batches.
            start: Returns the initial weights. The default is the server's.
            correct: `correct(gradients, weights, given)` returns the gradients for the optimizer.
            resume: Returns the optimizer's initial state. The default is a new state.
            is_frozen: Whether every step uses that initial state, unchanged.

        Returns:
            Each client's `Trained`.
        """

        def init_optimizer(client_input: ClientInput) -> Any:
            if is_frozen:
                return ()
            if resume:
                return resume(client_input)
            return self.optimizer.init(start(client_input).trainable)

        def apply_optimizer(
            client_input: ClientInput, state: LocalState, gradients: Tensors, _: scoring.Totals
        ) -> tuple[Any, Tensors]:
            weights = state.weights.trainable
            gradients = correct(gradients, weights, client_input) if correct else gradients
            optimizer_state = resume(client_input) if resume and is_frozen else state.carried
            optimizer_state, weights = self.optimizer.next(
                client_input.rates, optimizer_state, weights, gradients
            )
            return () if is_frozen else optimizer_state, self.model.apply_constraints(weights)

        return self._reduce_batches(given, data, start, init_optimizer, apply_optimizer)

    def compute_full_gradient(self, given: Value, data: Value) -> Value:
        """Returns each client's `Trained`, with its gradient over all its rows as the update."""
        is_summed = self.model.scoring.is_summed

        def init_gradient_sum(client_input: ClientInput) -> Tensors:
            return create_zeros_like(client_input.weights.trainable)

        def add_gradients(
            _: ClientInput, state: LocalState, gradients: Tensors, totals: scoring.Totals
        ) -> tuple[Any, Tensors]:
            batch_weight = 1.0 if is_summed else totals["labels"]
            return plus(state.carried, batch_weight, gradients), state.weights.trainable

        def average_gradients(trained: Trained) -> Trained:
            passes = ops.divide_no_nan(trained.totals["examples"], trained.weight)
            scale = ops.divide_no_nan(1.0, passes if is_summed else trained.totals["labels"])
            mean = plus(create_zeros_like(trained.optimizer), scale, trained.optimizer)
            return trained._replace(update=trained.update._replace(trainable=mean), optimizer=())

        sums = self._reduce_batches(
            given, data, _get_server_weights, init_gradient_sum, add_gradients
        )
        return federated_map(average_gradients, sums)

    def _reduce_batches(
        self,
        client_inputs: Value,
        data: Value,
        get_initial_weights: Callable[[ClientInput], Weights],
        init_carried: Callable[[ClientInput], Any],
        update_rule: UpdateRule,
    ) -> Value:
        model = self.model

        def init_local_state(client_input: ClientInput) -> LocalState:
            weights, carried = get_initial_weights(client_input), init_carried(client_input)
            return LocalState(weights, carried, ops.zeros((), "int64"), model.scoring.zeros)

        def train_step(
            state: LocalState, batch: Any, client_input: ClientInput, mask: Tensor
        ) -> LocalState:
            client_key = ops.cast(client_input.facts.key, "uint64")
            key = fold_in(client_key, ops.cast(state.steps, "uint64"))

            def compute_loss(trainable: Tensors) -> tuple[Tensor, Any]:
                weights = Weights(trainable, state.weights.statistics)
                forward = model.forward(weights, batch, key, mask, training=True)
                return forward.loss, (forward.statistics, forward.totals)

            gradients, (statistics, batch_totals) = get_backend().compute_gradients(
                compute_loss, state.weights.trainable
            )
            carried, trainable = update_rule(client_input, state, gradients, batch_totals)
            totals = scoring.add_totals(state.totals, batch_totals)
            return LocalState(Weights(trainable, statistics), carried, state.steps + 1, totals)

        def train_step_unpadded(
            state: LocalState, batch: Any, client_input: ClientInput
        ) -> LocalState:
            return train_step(state, batch, client_input, None)

        def compute_update(state: LocalState, client_input: ClientInput) -> Trained:
            initial_weights = get_initial_weights(client_input)
            update = tree.map_structure(operator.sub, initial_weights, state.weights)
            weight = _compute_aggregation_weight(client_input.facts, state.totals["examples"])
            return Trained(update, weight, state.steps, state.totals, state.carried)

        step = train_step if model.takes_mask else train_step_unpadded
        initial = federated_map(init_local_state, client_inputs)
        final = sequence_reduce(data, initial, step, client_inputs, masked=model.takes_mask)
        return federated_map(compute_update, (final, client_inputs))


def get_final_weights(initial_weights: Weights, trained: Trained) -> Weights:
    """Returns the weights that a client reached from `initial_weights`."""
    final_weights: Weights = tree.map_structure(operator.sub, initial_weights, trained.update)
    return final_weights


def _compute_aggregation_weight(client_info: Any, rows_read: Tensor) -> Tensor:
    """A process chooses the members of its `client_facts`, so `row_count` may be absent."""
    if hasattr(client_info, "row_count"):
        return ops.cast(client_info.row_count, rows_read.dtype) * ops.sign(rows_read)
    return ops.divide_no_nan(rows_read, client_info.passes)
