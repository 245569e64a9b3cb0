"""The weighted mean."""

from typing import Any

from keras import ops

from fedexp.aggregators.base import Aggregate, Aggregator, compute_presence_mask, scale_tensors
from fedexp.core.intrinsics.aggregations import federated_sum
from fedexp.core.intrinsics.placement import federated_map
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.values import Tensor


def build_mean_aggregator() -> Aggregator:
    """Returns the stateless aggregator that averages the updates by the clients' weights."""

    def aggregate_updates(state: Value, updates: Value, weights: Value, keys: Value) -> Aggregate:
        client_count = federated_sum(federated_map(compute_presence_mask, weights))
        return Aggregate(state, compute_weighted_mean(updates, weights), {}, client_count)

    return Aggregator(tuple, aggregate_updates)


def compute_weighted_mean(values: Value, weights: Value) -> Value:
    """Returns the mean of the clients' `values` by their `weights`, at the server.

    Unlike `federated_mean`, it returns zeros if `weights` sum to 0.
    """

    def divide_by_weight(weighted_sum: Any, total_weight: Tensor) -> Any:
        return scale_tensors(weighted_sum, ops.divide_no_nan(1.0, total_weight))

    weighted_sum = federated_sum(federated_map(scale_tensors, (values, weights)))
    return federated_map(divide_by_weight, (weighted_sum, federated_sum(weights)))
