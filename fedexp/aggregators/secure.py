"""The weighted mean by a simulated secure sum of integers (Bonawitz et al., 2017)."""

from typing import Any

from keras import ops

from fedexp.aggregators.base import (
    Aggregate,
    Aggregator,
    compute_presence_mask,
    from_vector,
    to_vector,
)
from fedexp.aggregators.compression import round_stochastically
from fedexp.core.intrinsics.aggregations import federated_max, federated_secure_sum, federated_sum
from fedexp.core.intrinsics.placement import federated_broadcast, federated_map
from fedexp.core.ir.labels import Label, apply_labels
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.values import Tensor


def build_secure_sum_aggregator(bits: int, bound: float, most_clients: int) -> Aggregator:
    """Returns an aggregator that computes the weighted mean from a secure sum of integers.

    A client clips its update, scales it by its weight over the cohort's maximum weight, and rounds
    it stochastically. Computing that maximum takes an extra round trip.

    Args:
        bits: The bit width of each integer that a client sends.
        bound: Each element of an update is clipped to [-bound, bound].
        most_clients: The maximum cohort size, which determines the dtype of the sum.
    """
    max_magnitude = 2 ** (bits - 1) - 1
    dtype = "int32" if 2 * max_magnitude * most_clients < 2**31 else "int64"

    def encode_update(update: Any, weight: Tensor, max_weight: Tensor, key: Tensor) -> Any:
        vector = to_vector(update)
        relative_weight = ops.cast(ops.divide_no_nan(weight, max_weight), "float32")
        # The integer weight. It is also the offset that makes the levels non-negative.
        units = ops.round(relative_weight * max_magnitude)
        units = ops.maximum(units, compute_presence_mask(weight))
        levels = round_stochastically(ops.clip(vector / bound, -1, 1) * units, key) + units
        message = {"levels": levels, "units": units, "count": ops.sign(units)}
        clipped_fraction = ops.mean(ops.cast(ops.abs(vector) > bound, "float32"))
        return {name: ops.cast(value, dtype) for name, value in message.items()}, clipped_fraction

    def average_fractions(fraction_sum: Tensor, client_count: Tensor) -> Tensor:
        return ops.divide_no_nan(fraction_sum, client_count)

    def aggregate_updates(state: Value, updates: Value, weights: Value, keys: Value) -> Aggregate:
        def decode_sums(sums: Any) -> Any:
            signed_levels = ops.cast(sums["levels"] - sums["units"], "float32")
            mean = signed_levels * ops.divide_no_nan(bound, ops.cast(sums["units"], "float32"))
            return from_vector(mean, updates), ops.cast(sums["count"], "float32")

        max_weight = federated_broadcast(federated_max(weights))
        messages, fractions = federated_map(encode_update, (updates, weights, max_weight, keys))
        sums = federated_secure_sum(messages, 2 * max_magnitude)
        mean_update, client_count = federated_map(decode_sums, sums)
        with apply_labels(Label.DIAGNOSTIC, Label.UNSENT):
            fraction = federated_map(average_fractions, (federated_sum(fractions), client_count))
        return Aggregate(state, mean_update, {"aggregator/out_of_bound": fraction}, client_count)

    return Aggregator(tuple, aggregate_updates)
