"""Each feature's counts, mean, standard deviation, minimum and maximum over a cohort."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from fedexp.analytics.row_aggregation import (
    build_analytics_process,
    compute_feature_ranges,
    sum_over_batches,
)
from fedexp.core.intrinsics.placement import federated_map
from fedexp.core.tracing.iterative_process import IterativeProcess
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.values import Tensor

_STATISTIC_NAMES = ("count", "gaps", "mean", "deviation", "min", "max")  # columns of features.csv
_POWER_SUM_COUNT = 6


def build_statistics_process(batch_type: Any, feature_names: Sequence[str]) -> IterativeProcess:
    """Returns a process whose state has the summary statistics of each feature.

    `count` and `gaps` are the numbers of present and missing values. `deviation` is the standard
    deviation of `numpy.cov` with `aweights`, which does not depend on the scale of the weights.
    """
    zeros = np.zeros(len(feature_names))

    def run_round(state: Value, client_data: Value) -> Value:
        minima, maxima = compute_feature_ranges(client_data, len(feature_names))
        sums = sum_over_batches(client_data, (zeros,) * _POWER_SUM_COUNT, _sum_powers, minima)
        return federated_map(_compute_statistics, (sums, minima, maxima))

    return build_analytics_process(batch_type, dict.fromkeys(_STATISTIC_NAMES, zeros), run_round)


def _sum_powers(features: Tensor, weights: Tensor, minima: Tensor) -> tuple[Tensor, ...]:
    """Returns a batch's sufficient statistics. Subtracting `minima` avoids cancellation."""
    is_missing = ops.isnan(features)
    offsets = ops.where(is_missing, 0, features - minima)
    presence_mask = ops.cast(~is_missing, "float64")
    weights = weights * presence_mask
    counts = presence_mask, 1 - presence_mask
    terms = *counts, weights, weights**2, weights * offsets, weights * offsets**2
    return tuple(ops.sum(term, axis=0) for term in terms)


def _compute_statistics(sums: Any, minima: Tensor, maxima: Tensor) -> dict[str, Tensor]:
    count, missing_count, weight_sum, squared_weight_sum, offset_sum, squared_offset_sum = sums
    mean = minima + offset_sum / weight_sum
    sum_of_squares = ops.maximum(squared_offset_sum - offset_sum**2 / weight_sum, 0)
    standard_deviation = ops.sqrt(sum_of_squares / (weight_sum - squared_weight_sum / weight_sum))
    statistics = count, missing_count, mean, standard_deviation, minima, maxima
    return dict(zip(_STATISTIC_NAMES, statistics, strict=True))
