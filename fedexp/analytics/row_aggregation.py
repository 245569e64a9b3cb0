"""Building blocks of the analytics: federated reductions over the rows of a cohort."""

from collections.abc import Callable
from math import prod
from operator import add
from typing import Any

import numpy as np
from keras import ops, tree

from fedexp.core.backend import get_backend
from fedexp.core.errors import UsageError
from fedexp.core.intrinsics.aggregations import federated_max, federated_min, federated_sum
from fedexp.core.intrinsics.placement import federated_broadcast, federated_map, federated_value
from fedexp.core.intrinsics.sequences import sequence_reduce
from fedexp.core.tracing.decorators import federated_computation
from fedexp.core.tracing.iterative_process import IterativeProcess
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.definitions import CLIENTS, SERVER, FederatedType, SequenceType
from fedexp.core.types.values import Tensor


def build_analytics_process(
    batch_type: Any, initial_state: Any, run_round: Callable[[Value, Value], Any]
) -> IterativeProcess:
    """Returns a process over clients' sequences of `batch_type`.

    Args:
        batch_type: A struct type with the features `x` and, optionally, the rows' `weight`.
        initial_state: A structure of arrays, each with a first axis of features.
        run_round: Federated code, `run_round(state, client_data)`, that returns the next state, or
            a pair of it and the round's metrics.

    Raises:
        UsageError: If `x` is not a floating-point tensor.
    """
    if not hasattr(batch_type["x"], "dtype") or batch_type["x"].dtype.kind != "f":
        raise UsageError(
            "The analytics need features that are numbers, dates or categories, but a batch's "
            f"features have the type {batch_type['x']}."
        )
    initialize = federated_computation(lambda: federated_value(initial_state, SERVER))
    data_type = FederatedType(SequenceType(batch_type), CLIENTS)
    return IterativeProcess(
        initialize, federated_computation(run_round, initialize.type_signature.result, data_type)
    )


def get_feature_matrix(batch: Any) -> Tensor:
    """Returns the features of `batch` as a float64[rows, features]. A missing value is NaN."""
    return ops.reshape(ops.cast(batch["x"], "float64"), [-1, prod(batch["x"].shape[1:])])


def get_row_weights(batch: Any, mask: Tensor | None) -> Tensor:
    """Returns the weights of `batch` as a float64[rows, 1], with 0 where `mask` is false.

    Without `dataset.weight`, each row's weight is 1.
    """
    if (weights := batch.get("weight")) is None:
        weights = ops.ones_like(get_feature_matrix(batch)[:, 0])
    weights = ops.cast(weights, "float64")
    return (weights if mask is None else weights * ops.cast(mask, "float64"))[:, None]


def sum_over_batches(
    client_data: Value,
    zeros: Any,
    compute_terms: Callable[[Tensor, Tensor, Any], Any],
    server_value: Value,
) -> Value:
    """Returns the sum of `compute_terms(features, weights, server_value)` over all batches.

    `zeros` has the structure, shapes and dtypes of the terms. The sum is at the server.
    """

    def add_batch(totals: Any, batch: Any, server_value: Any, mask: Tensor = None) -> Any:
        terms = compute_terms(get_feature_matrix(batch), get_row_weights(batch, mask), server_value)
        return tree.map_structure(add, totals, terms)

    broadcast_value = federated_broadcast(server_value)
    return federated_sum(_reduce_batches(client_data, zeros, add_batch, broadcast_value))


def compute_feature_ranges(client_data: Value, feature_count: int) -> tuple[Value, Value]:
    """Returns each feature's minimum and maximum over the rows of non-zero weight, at the server.

    Both are float64. They are NaN for a feature whose values are all missing.
    """

    def extend_ranges(ranges: Any, batch: Any, mask: Tensor = None) -> tuple[Tensor, Tensor]:
        (minima, maxima), features = ranges, get_feature_matrix(batch)
        is_excluded = ops.isnan(features) | ops.equal(get_row_weights(batch, mask), 0)
        return (
            ops.minimum(minima, ops.min(ops.where(is_excluded, minima, features), axis=0)),
            ops.maximum(maxima, ops.max(ops.where(is_excluded, maxima, features), axis=0)),
        )

    def mask_empty_ranges(minima: Tensor, maxima: Tensor) -> tuple[Tensor, ...]:
        return tuple(ops.where(minima <= maxima, bounds, np.nan) for bounds in (minima, maxima))

    empty_ranges = np.full(feature_count, np.inf), np.full(feature_count, -np.inf)
    client_minima, client_maxima = _reduce_batches(client_data, empty_ranges, extend_ranges)
    minima, maxima = federated_map(
        mask_empty_ranges, (federated_min(client_minima), federated_max(client_maxima))
    )
    return minima, maxima


def sum_weights_by_bin(
    bin_indices: Tensor, is_counted: Tensor, weights: Tensor, bin_count: int
) -> Tensor:
    """Returns a float64[bin_count] with the sum of `weights` in each bin, where `is_counted`.

    `bin_indices` and `is_counted` have the same shape, to which `weights` is broadcast.
    """
    terms = ops.reshape(ops.cast(is_counted, "float64") * weights, [-1])
    segment_ids = ops.reshape(ops.where(is_counted, bin_indices, 0), [-1])
    return ops.segment_sum(terms, segment_ids, bin_count)


def _reduce_batches(client_data: Value, initial: Any, step: Any, context: Any = None) -> Value:
    """Takes padded batches only where the engine needs them. `step` must accept a mask."""
    masked = get_backend().has_static_shapes
    return sequence_reduce(client_data, initial, step, context, masked=masked)
