"""Each feature's exact quantiles, by radix selection. Clients send only histograms."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from keras import ops

from fedexp.analytics.row_aggregation import (
    build_analytics_process,
    sum_over_batches,
    sum_weights_by_bin,
)
from fedexp.core.errors import UsageError
from fedexp.core.intrinsics.placement import federated_map, federated_value
from fedexp.core.tracing.iterative_process import IterativeProcess
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.definitions import SERVER
from fedexp.core.types.values import Tensor

_RADIX = 256
_SHIFTS = range(56, -1, -8)  # the bit offset of each byte of a key, from the most significant
_SIGN_BIT = np.int64(-(2**63))
_LEVEL_TOLERANCE = 1e-13  # 0.07 * 100 rows is just over 7 in floating point


def build_quantiles_process(
    batch_type: Any, feature_names: Sequence[str], levels: Sequence[float]
) -> IterativeProcess:
    """Returns a process whose state has each feature's quantile at each of `levels`.

    A quantile is the smallest value with at least that fraction of the total weight at or below it.
    A round makes eight round trips, each of which determines one byte of its sort key.

    Raises:
        UsageError: If `levels` is empty or has duplicates.
    """
    level_names = [f"{level * 100:g}%" for level in levels]
    if not levels or len(set(level_names)) < len(level_names):
        raise UsageError(
            f"process.levels must list distinct fractions, such as [0.25,0.5,0.75], "
            f"but it is {list(levels)}."
        )
    shape = (len(feature_names), len(levels))
    zero_counts, empty_prefixes = np.zeros((*shape, _RADIX)), np.zeros(shape, np.int64)

    def compute_ranks(counts: Tensor) -> Tensor:
        fractions = ops.convert_to_tensor(np.array(levels) - _LEVEL_TOLERANCE, "float64")
        return ops.sum(counts, axis=-1) * fractions

    def decode_quantiles(keys: Tensor) -> dict[str, Tensor]:
        return dict(zip(level_names, ops.unstack(_from_sort_keys(keys), axis=1), strict=True))

    def run_round(state: Value, client_data: Value) -> Value:
        prefixes, ranks = federated_value(empty_prefixes, SERVER), None
        for shift in _SHIFTS:
            count_digits = partial(_count_digits, shift=shift)
            counts = sum_over_batches(client_data, zero_counts, count_digits, prefixes)
            ranks = federated_map(compute_ranks, counts) if ranks is None else ranks
            extend_prefixes = partial(_extend_prefixes, shift=shift)
            prefixes, ranks = federated_map(extend_prefixes, (prefixes, ranks, counts))
        return federated_map(decode_quantiles, prefixes)

    initial_state = dict.fromkeys(level_names, np.zeros(len(feature_names)))
    return build_analytics_process(batch_type, initial_state, run_round)


def _count_digits(features: Tensor, weights: Tensor, prefixes: Tensor, shift: int) -> Tensor:
    """Returns the histogram of the byte at `shift`, over the sort keys that start with `prefixes`.

    `prefixes` is an int64[features, levels], and the result is a float64[features, levels, 256].
    """
    divisor = ops.convert_to_tensor(np.int64(2**shift), "int64")
    leading_bytes = _to_sort_keys(features)[..., None] // divisor
    # The first byte has no prefix, but the signed division gives -1 if its top bit is set.
    has_prefix = ops.equal(leading_bytes // _RADIX, prefixes) | (shift == _SHIFTS[0])
    is_counted = has_prefix & ~ops.isnan(features)[..., None]
    feature_count, level_count = prefixes.shape
    bin_count = feature_count * level_count * _RADIX
    offsets = ops.reshape(ops.arange(0, bin_count, _RADIX, dtype="int64"), prefixes.shape)
    bin_indices = leading_bytes % _RADIX + offsets
    counts = sum_weights_by_bin(bin_indices, is_counted, weights[..., None], bin_count)
    return ops.reshape(counts, (feature_count, level_count, _RADIX))


def _extend_prefixes(prefixes: Tensor, ranks: Tensor, counts: Tensor, shift: int) -> Any:
    """Appends the byte whose bin contains `ranks`. Also returns the ranks within those bins."""
    totals = ops.cumsum(counts, axis=-1)
    # The clamp keeps rounding in the sums from selecting an empty bin after the last value.
    is_below = (totals < ops.minimum(ranks[..., None], totals[..., -1:])) | ops.equal(totals, 0)
    # If every value is missing, each digit is 255, which decodes to NaN.
    digits = ops.minimum(ops.sum(ops.cast(is_below, "int64"), axis=-1), _RADIX - 1)
    weight_below = ops.sum(counts * ops.cast(is_below, "float64"), axis=-1)
    if shift == _SHIFTS[0]:
        digits = ops.where(digits < _RADIX // 2, digits, digits - _RADIX)  # as a signed byte
    return prefixes * _RADIX + digits, ranks - weight_below


def _to_sort_keys(values: Tensor) -> Tensor:
    """Returns int64 keys whose order as unsigned integers is that of the float64 `values`."""
    bits = ops.view(values, "int64")
    return ops.where(bits >= 0, _flip_sign_bit(bits), -1 - bits)


def _from_sort_keys(keys: Tensor) -> Tensor:
    return ops.view(ops.where(keys < 0, _flip_sign_bit(keys), -1 - keys), "float64")


def _flip_sign_bit(bits: Tensor) -> Tensor:
    return bits ^ ops.convert_to_tensor(_SIGN_BIT, "int64")
