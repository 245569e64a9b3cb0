"""Each feature's histogram, with bins of equal width from its minimum to its maximum."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from fedexp.analytics.row_aggregation import (
    build_analytics_process,
    compute_feature_ranges,
    sum_over_batches,
    sum_weights_by_bin,
)
from fedexp.core.intrinsics.placement import federated_map, federated_zip
from fedexp.core.tracing.iterative_process import IterativeProcess
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.values import Tensor


def build_histogram_process(
    batch_type: Any, feature_names: Sequence[str], bins: int
) -> IterativeProcess:
    """Returns a process whose state has each feature's `edges` and `counts`, in `bins` bins.

    A bin includes its lower edge, and the last bin also its upper edge. If the rows have weights,
    a count is the sum of their weights.
    """
    feature_count = len(feature_names)
    count_dtype = np.float64 if "weight" in batch_type.names else np.int64
    zero_counts = np.zeros((feature_count, bins), count_dtype)

    def compute_edges(minima: Tensor, maxima: Tensor) -> Tensor:
        return ops.linspace(minima, maxima, bins + 1, dtype="float64", axis=1)

    def count_batch(features: Tensor, weights: Tensor, edges: Tensor) -> Tensor:
        bin_indices = _find_bin_indices(features, edges[:, :-1])
        counts = sum_weights_by_bin(bin_indices, ~ops.isnan(features), weights, zero_counts.size)
        return ops.reshape(ops.cast(counts, zero_counts.dtype), zero_counts.shape)

    def run_round(state: Value, client_data: Value) -> Value:
        edges = federated_map(compute_edges, compute_feature_ranges(client_data, feature_count))
        counts = sum_over_batches(client_data, zero_counts, count_batch, edges)
        return federated_zip({"edges": edges, "counts": counts})

    initial_state = {"edges": np.zeros((feature_count, bins + 1)), "counts": zero_counts}
    return build_analytics_process(batch_type, initial_state, run_round)


def _find_bin_indices(features: Tensor, lower_edges: Tensor) -> Tensor:
    """Returns the index, in the flattened `lower_edges`, of the bin of each value in `features`.

    It is a binary search in each feature's row of edges. `ops.searchsorted` takes only one row.
    """
    feature_count, bin_count = lower_edges.shape
    flat_edges = ops.reshape(lower_edges, [-1])
    first_indices = bin_count * np.arange(feature_count, dtype=np.int32)
    indices = ops.zeros_like(features, "int32") + first_indices
    for bit in reversed(range((bin_count - 1).bit_length())):
        candidates = ops.minimum(indices + 2**bit, first_indices + bin_count - 1)
        indices = ops.where(features < ops.take(flat_edges, candidates, 0), indices, candidates)
    return indices
