"""k-means clustering. A round is one step of Lloyd's algorithm on the rows of its cohort."""

from typing import Any

import numpy as np
from keras import ops

from fedexp.analytics.row_aggregation import build_analytics_process, sum_over_batches
from fedexp.core.errors import UsageError
from fedexp.core.intrinsics.placement import federated_map
from fedexp.core.tracing.iterative_process import IterativeProcess
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.values import Array, Tensor


def build_k_means_process(
    batch_type: Any, sample_rows: Array, seed: int, clusters: int
) -> IterativeProcess:
    """Returns a process whose state has `centre`, a float64[features, clusters].

    An empty cluster keeps its centre. The metric `inertia` is the weighted mean squared distance
    from a row to its nearest centre, before the round's step.

    Args:
        batch_type: The type of a client's batches.
        sample_rows: A sample of the features, from which k-means++ selects the initial centres.
        seed: The seed of k-means++.
        clusters: The number of clusters.

    Raises:
        UsageError: If the sample has a non-finite value, or fewer rows than `clusters`.
    """
    from sklearn.cluster import kmeans_plusplus

    rows = sample_rows.reshape(len(sample_rows), -1).astype(np.float64)
    if clusters > len(rows):
        raise UsageError(
            f"process.clusters={clusters} exceeds the {len(rows):,} rows that initialise k-means. "
            f"Set it to at most {len(rows):,}."
        )
    if not np.isfinite(rows).all():
        raise UsageError("k-means needs finite features, but a row has a NaN or infinite value.")
    initial_centres = kmeans_plusplus(rows, clusters, random_state=seed)[0].T

    def sum_by_cluster(features: Tensor, weights: Tensor, centres: Tensor) -> Any:
        # The squared distances, minus each row's squared norm, which does not affect the argmin.
        distances = ops.sum(centres**2, axis=0) - 2 * features @ centres
        min_distances = ops.min(distances, axis=1, keepdims=True)
        is_nearest = ops.cast(distances == min_distances, "int32")  # JAX 0.11 has no float64 argmin
        membership = ops.one_hot(ops.argmax(is_nearest, axis=1), clusters, dtype="float64")
        membership *= weights
        inertia = ops.sum(weights * features**2) + ops.sum(weights * min_distances)
        return ops.transpose(features) @ membership, ops.sum(membership, axis=0), inertia

    def update_centres(centres: Tensor, sums: Any) -> Any:
        feature_sums, cluster_weights, inertia = sums
        next_centres = ops.where(cluster_weights > 0, feature_sums / cluster_weights, centres)
        return {"centre": next_centres}, {"inertia": inertia / ops.sum(cluster_weights)}

    def run_round(state: Value, client_data: Value) -> Any:
        zeros = np.zeros_like(initial_centres), np.zeros(clusters), np.float64(0)
        sums = sum_over_batches(client_data, zeros, sum_by_cluster, state.centre)
        return tuple(federated_map(update_centres, (state.centre, sums)))

    return build_analytics_process(batch_type, {"centre": initial_centres}, run_round)
