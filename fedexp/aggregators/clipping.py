"""Clips each client's update to a fixed or an adaptive L2 norm (Andrew et al., 2021)."""

from typing import Any, NamedTuple

import numpy as np
from keras import ops

from fedexp.aggregators.base import (
    Aggregate,
    Aggregator,
    compute_global_norm,
    compute_presence_mask,
    scale_tensors,
)
from fedexp.core.errors import UsageError
from fedexp.core.intrinsics.aggregations import federated_sum
from fedexp.core.intrinsics.placement import federated_broadcast, federated_map
from fedexp.core.ir.labels import Label, apply_labels
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.values import Tensor

DEFAULT_CLIP_RATE = 0.2


class ClipState(NamedTuple):
    """The clipping norm and its adaptation settings. Checkpoints store the field names.

    Attributes:
        norm: The maximum L2 norm of an update in the next round.
        quantile: The quantile of the updates' norms that `norm` tracks.
        rate: The learning rate of the geometric update of `norm`, or 0 if it is fixed.
    """

    norm: Any
    quantile: Any
    rate: Any

    @classmethod
    def from_settings(
        cls, clip: float, quantile: float | None, clip_rate: float | None
    ) -> "ClipState":
        """Returns the initial state for the config keys of the same names."""
        if quantile is None and clip_rate is not None:
            raise UsageError(
                f"aggregator.clip_rate={clip_rate} is ignored unless aggregator.quantile is set."
            )
        rate = 0 if quantile is None else clip_rate or DEFAULT_CLIP_RATE
        return cls(*map(np.float32, (clip, quantile or 0, rate)))

    def adapt_norm(self, unclipped_fraction: Tensor) -> "ClipState":
        """Returns the state after a round with `unclipped_fraction` of updates within `norm`."""
        factor = ops.exp(-self.rate * (unclipped_fraction - self.quantile))
        return self._replace(norm=self.norm * factor)


def clip_update(update: Any, weight: Tensor, max_norm: Tensor) -> tuple[Any, Tensor]:
    """Scales `update` to an L2 norm of at most `max_norm`.

    Returns:
        The scaled update, and a float32 that is 1 if `weight` is positive and `update` was already
        within `max_norm`, and otherwise 0.
    """
    norm = compute_global_norm(update)
    unclipped_mask = compute_presence_mask(weight) * ops.cast(norm <= max_norm, "float32")
    return scale_tensors(update, max_norm / ops.maximum(norm, max_norm)), unclipped_mask


def build_clipping_aggregator(
    inner: Aggregator, clip: float, quantile: float | None = None, clip_rate: float | None = None
) -> Aggregator:
    """Returns an aggregator that clips each update and passes it to `inner`.

    Args:
        inner: Aggregates the clipped updates.
        clip: The maximum L2 norm of an update, or its initial value if `quantile` is set.
        quantile: If set, the maximum norm adapts towards this quantile of the updates' norms.
        clip_rate: The learning rate of that adaptation. The default is `DEFAULT_CLIP_RATE`.

    Raises:
        UsageError: If `clip_rate` is set without `quantile`.
    """
    initial_clip_state = ClipState.from_settings(clip, quantile, clip_rate)

    def adapt_clip_state(clip_state: ClipState, clipped_fraction: Tensor) -> ClipState:
        return clip_state.adapt_norm(1 - clipped_fraction)

    def compute_clipped_fraction(unclipped_count: Tensor, client_count: Tensor) -> Tensor:
        return ops.divide_no_nan(client_count - unclipped_count, client_count)

    def aggregate_updates(state: Value, updates: Value, weights: Value, keys: Value) -> Aggregate:
        clip_state, max_norm = state["clip"], state["clip"].norm
        clipped_updates, unclipped_mask = federated_map(
            clip_update, (updates, weights, federated_broadcast(max_norm))
        )
        with apply_labels(Label.ROBUST):
            aggregate = inner.next(state["inner"], clipped_updates, weights, keys)
            counts = federated_sum((unclipped_mask, federated_map(compute_presence_mask, weights)))
        clipped_fraction = federated_map(compute_clipped_fraction, counts)
        if quantile is not None:
            clip_state = federated_map(adapt_clip_state, (clip_state, clipped_fraction))
        metrics = {"aggregator/clip": max_norm, "aggregator/clipped": clipped_fraction}
        return Aggregate(
            {"clip": clip_state, "inner": aggregate.state},
            aggregate.result,
            metrics | aggregate.metrics,
            counts[1] if aggregate.count is None else aggregate.count,
        )

    return Aggregator(
        lambda: {"clip": initial_clip_state, "inner": inner.init()}, aggregate_updates
    )
