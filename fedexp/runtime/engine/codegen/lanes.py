"""The group of clients in one iteration of a block's loop: a single client, or vector lanes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from fedexp.backends.tensorflow.private_api import is_tracing_for_xla
from fedexp.compiler.reducers import ElementwiseReducer, ExtremumReducer, Reducer
from fedexp.core.types.values import Leaves, Tensor
from fedexp.runtime.engine.rewrites.edge_cases import propagate_nan

LaneFunction = Callable[[Leaves], Leaves]


@dataclass(frozen=True)
class SingleLane:
    """One client, at `client_index` in its block. Its tensors have no lane axis."""

    client_index: Tensor

    def map_function(
        self, function: LaneFunction, arguments: Leaves, varies: Sequence[bool]
    ) -> Leaves:
        return function(arguments)

    def broadcast_tensor(self, tensor: Tensor) -> Tensor:
        return tensor

    def select_active(self, mask: Tensor, active_value: Tensor, inactive_value: Tensor) -> Tensor:
        """A single client's loop ends at its last step, so `mask` is always true."""
        return active_value

    def accumulate_clients(
        self, reducer: Reducer, state: Leaves, sent: Leaves, varies: Sequence[bool], fixed: Leaves
    ) -> Leaves:
        next_state = reducer.accumulate(state, sent, fixed)
        return _restore_nan(reducer, next_state, state, (tensor[None] for tensor in sent))


@dataclass(frozen=True)
class VectorLanes:
    """Several clients. A tensor that varies between them has a leading lane axis.

    Attributes:
        client_index: Each lane's index in the block. An inactive lane repeats a client.
        is_active: Whether each lane has a client of its own.
        broadcast_sources: The argument of each `broadcast_tensor`, by its result's reference.
    """

    client_index: Tensor
    is_active: Tensor
    broadcast_sources: dict[Any, Tensor] = field(default_factory=dict)

    def map_function(
        self, function: LaneFunction, arguments: Leaves, varies: Sequence[bool]
    ) -> Leaves:
        """Applies `function` in each lane. `varies` marks the `arguments` that have a lane axis."""
        if not any(varies):
            return list(map(self.broadcast_tensor, function(arguments)))
        pairs = list(zip(arguments, varies, strict=True))
        shared_ids = {id(argument) for argument, has_lanes in pairs if not has_lanes}
        results: Leaves = []

        def trace_lane(lane_slices: Leaves) -> Leaves:
            remaining = iter(lane_slices[1:])
            results[:] = function([next(remaining) if has_lanes else x for x, has_lanes in pairs])
            # vectorized_map fails on a result that was created outside it.
            return [tf.identity(result) for result in results if id(result) not in shared_ids]

        stacked = [argument for argument, has_lanes in pairs if has_lanes]
        mapped = iter(tf.vectorized_map(trace_lane, [self.client_index, *stacked], warn=False))
        return [self.broadcast_tensor(x) if id(x) in shared_ids else next(mapped) for x in results]

    def broadcast_tensor(self, tensor: Tensor) -> Tensor:
        """Returns a copy of `tensor` for each lane."""
        flat = tf.reshape(tensor, [-1])  # so that it is copied in long contiguous ranges
        flat_copies = tf.broadcast_to(flat, [*self.client_index.shape, *flat.shape])
        copies = tf.reshape(flat_copies, [*self.client_index.shape, *tensor.shape])
        self.broadcast_sources[copies.ref()] = tensor
        return copies

    def select_active(self, mask: Tensor, active_value: Tensor, inactive_value: Tensor) -> Tensor:
        """Returns `active_value` in the lanes where `mask` is true, and else `inactive_value`."""
        mask = tf.reshape(mask, [-1] + [1] * (active_value.shape.rank - 1))
        return tf.where(mask, active_value, inactive_value)

    def accumulate_clients(
        self, reducer: Reducer, state: Leaves, sent: Leaves, varies: Sequence[bool], fixed: Leaves
    ) -> Leaves:
        """Reduces `sent` over the active lanes, and merges the result into `state`."""
        assert isinstance(reducer, ElementwiseReducer)
        lane_states = self.map_function(lambda lane: reducer.to_state(lane, fixed), sent, varies)

        def reduce_lanes(leaf: Tensor, zero: Tensor) -> Tensor:
            flat = tf.reshape(leaf, [*self.client_index.shape, -1])  # a short last axis is slow
            masked = self.select_active(self.is_active, flat, tf.reshape(zero, [-1]))
            return tf.reshape(reducer.reduce_client_axis(masked), zero.shape)

        group_state = list(map(reduce_lanes, lane_states, reducer.zero(fixed)))
        return _restore_nan(reducer, reducer.merge(state, group_state, fixed), state, lane_states)


Lanes = SingleLane | VectorLanes


def _restore_nan(
    reducer: Reducer, next_state: Leaves, state: Leaves, lane_states: Iterable[Tensor]
) -> Leaves:
    """Propagates NaN from `state` or `lane_states` to an extremum, since XLA may drop it."""
    if not (isinstance(reducer, ExtremumReducer) and is_tracing_for_xla()):
        return next_state
    return [
        propagate_nan(extremum, tf.math.is_nan(previous) | tf.reduce_any(tf.math.is_nan(lanes), 0))
        if extremum.dtype.is_floating
        else extremum
        for extremum, previous, lanes in zip(next_state, state, lane_states, strict=True)
    ]
