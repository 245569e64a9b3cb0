"""Byzantine-robust aggregators. The server holds all of a round's updates in memory.

Of the built-in rules, only the geometric median uses the magnitudes of the clients' weights.
"""

from collections.abc import Callable

import numpy as np
from keras import ops

from fedexp.aggregators.base import Aggregate, Aggregator, from_vector, to_vector
from fedexp.aggregators.robust_rules import (
    compute_bulyan,
    compute_geometric_median,
    compute_multi_krum,
    compute_trimmed_mean,
    count_true,
)
from fedexp.core.backend import get_backend
from fedexp.core.errors import UsageError
from fedexp.core.intrinsics.aggregations import federated_collect
from fedexp.core.intrinsics.placement import federated_map
from fedexp.core.ir.labels import Label, apply_labels
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.definitions import TensorType
from fedexp.core.types.values import Array, Tensor

_TRIM_TOLERANCE = 1e-9  # 0.29 * 100 clients is just under 29 in floating point


def build_median_aggregator() -> Aggregator:
    """Returns the coordinate-wise median (Yin et al., 2018)."""

    def apply_rule(updates: Tensor, weights: Tensor) -> Tensor:
        return compute_trimmed_mean(updates, weights > 0, (count_true(weights > 0) - 1) // 2)

    return _build_collecting_aggregator(apply_rule)


def build_trimmed_mean_aggregator(share: float) -> Aggregator:
    """Returns the coordinate-wise trimmed mean (Yin et al., 2018).

    Args:
        share: The fraction of the values to discard at each end. The count is rounded down.
    """

    def apply_rule(updates: Tensor, weights: Tensor) -> Tensor:
        client_count = ops.cast(count_true(weights > 0), "float64")
        trim_count = ops.cast(share * client_count + _TRIM_TOLERANCE, "int32")
        return compute_trimmed_mean(updates, weights > 0, trim_count)

    return _build_collecting_aggregator(apply_rule)


def build_krum_aggregator(
    corrupt: int | None = None, most_clients: int | None = None
) -> Aggregator:
    """Returns Krum, which is `build_multi_krum_aggregator` with `keep=1`."""
    return build_multi_krum_aggregator(corrupt, 1, most_clients)


def build_multi_krum_aggregator(
    corrupt: int | None = None, keep: int | None = None, most_clients: int | None = None
) -> Aggregator:
    """Returns the mean of the updates nearest to their neighbours (Blanchard et al., 2017).

    Args:
        corrupt: The number of corrupt clients to tolerate. A round needs `2 * corrupt + 3` clients.
            By default it is the maximum for each round's client count.
        keep: The number of updates to average. By default it is the client count minus `corrupt`.
        most_clients: The maximum cohort size, if it is known.

    Raises:
        UsageError: If `most_clients` is too small for `corrupt` or `keep`.
    """
    min_krum_client_count = 2 * (corrupt or 0) + 3
    _check_cohort_size(min_krum_client_count, most_clients, "corrupt", corrupt)
    _check_cohort_size(keep or 0, most_clients, "keep", keep)
    min_client_count = max(min_krum_client_count, keep or 0)

    def apply_rule(updates: Tensor, weights: Tensor) -> Tensor:
        client_count = count_true(weights > 0)
        corrupt_count = (client_count - 3) // 2 if corrupt is None else corrupt
        keep_count = keep or client_count - corrupt_count
        return compute_multi_krum(updates, weights > 0, corrupt_count, keep_count)

    return _build_collecting_aggregator(apply_rule, min_client_count)


def build_bulyan_aggregator(
    corrupt: int | None = None, most_clients: int | None = None
) -> Aggregator:
    """Returns Bulyan: repeated Krum, and then a trimmed mean (El Mhamdi et al., 2018).

    Args:
        corrupt: The number of corrupt clients to tolerate. A round needs `4 * corrupt + 3` clients.
            By default it is the maximum for each round's client count.
        most_clients: The maximum cohort size, if it is known.

    Raises:
        UsageError: If `most_clients` is too small for `corrupt`.
    """
    min_client_count = 4 * (corrupt or 0) + 3
    _check_cohort_size(min_client_count, most_clients, "corrupt", corrupt)

    def apply_rule(updates: Tensor, weights: Tensor) -> Tensor:
        corrupt_count = (count_true(weights > 0) - 3) // 4 if corrupt is None else corrupt
        return compute_bulyan(updates, weights > 0, corrupt_count)

    return _build_collecting_aggregator(apply_rule, min_client_count)


def build_geometric_median_aggregator(iterations: int) -> Aggregator:
    """Returns the weighted geometric median (Pillutla et al., 2022).

    Args:
        iterations: The number of smoothed Weiszfeld steps, which start from the weighted mean.
    """

    def apply_rule(updates: Tensor, weights: Tensor) -> Tensor:
        return compute_geometric_median(updates, weights, iterations)

    return _build_collecting_aggregator(apply_rule)


def robust(rule: Callable[[Array, Array], Array], min_client_count: int = 1) -> Aggregator:
    """Returns an aggregator that applies a NumPy function to all of a round's updates.

    `rule` runs in Python in every round, so `fedexp.save` cannot save a program that uses it.

    Args:
        rule: `rule(updates, weights)` returns the aggregated update as a vector. `updates` is a
            float32 matrix with one flattened update for each client of positive weight, and
            `weights` has those clients' weights.
        min_client_count: A round with fewer clients does not call `rule`, and changes nothing.
    """

    def call_rule(updates: Array, weights: Array) -> list[Array]:
        is_present = weights > 0
        present_updates = updates if is_present.all() else updates[is_present]
        return [np.asarray(rule(present_updates, weights[is_present]), np.float32).ravel()]

    def apply_rule(updates: Tensor, weights: Tensor) -> Tensor:
        result_type = TensorType(np.float32, [updates.shape[1]])
        return get_backend().call_on_host(call_rule, [updates, weights], [result_type])[0]

    return _build_collecting_aggregator(apply_rule, min_client_count)


def _build_collecting_aggregator(
    apply_rule: Callable[[Tensor, Tensor], Tensor], min_client_count: int = 1
) -> Aggregator:
    """Returns an aggregator that calls `apply_rule(update_matrix, weights)` at the server.

    With fewer than `min_client_count` clients of positive weight, its result and count are zero.
    """

    def reduce_matrix(matrix: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        def skip_round() -> tuple[Tensor, Tensor]:
            return ops.zeros([matrix.shape[1]], "float32"), ops.zeros((), "float32")

        if matrix.shape[0] == 0:  # JAX cannot trace a rule for an empty matrix
            return skip_round()
        client_count = count_true(weights > 0)
        vector, count = ops.cond(
            client_count >= min_client_count,
            lambda: (apply_rule(matrix, weights), ops.cast(client_count, "float32")),
            skip_round,
        )
        return vector, count

    def aggregate_updates(state: Value, updates: Value, weights: Value, keys: Value) -> Aggregate:
        def combine_updates(matrix: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
            vector, client_count = reduce_matrix(matrix, weights)
            return from_vector(vector, updates), client_count

        with apply_labels(Label.ROBUST):
            matrix_and_weights = federated_collect((federated_map(to_vector, updates), weights))
        result, client_count = federated_map(combine_updates, matrix_and_weights)
        return Aggregate(state, result, {}, client_count)

    return Aggregator(tuple, aggregate_updates)


def _check_cohort_size(
    min_client_count: int, max_client_count: int | None, key: str, value: int | None
) -> None:
    """Raises `UsageError` if the cohort is below `min_client_count`, which `key=value` requires."""
    if max_client_count is None or max_client_count >= min_client_count:
        return
    subject = f"aggregator.{key}={value}" if value else "The aggregator"
    alternative = f", or lower aggregator.{key}" if value else ""
    raise UsageError(
        f"{subject} needs {min_client_count} clients per round, but the cohort has at most "
        f"{max_client_count}. Raise sampler.clients{alternative}."
    )
