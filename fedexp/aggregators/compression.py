"""Update compression. A client encodes its update, and the server decodes it for `inner`."""

from collections.abc import Callable
from math import ceil
from typing import Any

import numpy as np
from keras import ops, tree

from fedexp.aggregators.base import (
    Aggregate,
    Aggregator,
    from_leaves,
    from_vector,
    get_leaf_sizes,
    to_vector,
)
from fedexp.core.intrinsics.placement import federated_map
from fedexp.core.ir.labels import Label, apply_labels
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.values import Tensor

_GOLDEN_RATIO = (1 + 5**0.5) / 2


def build_quantizing_aggregator(inner: Aggregator, bits: int) -> Aggregator:
    """Returns an aggregator with unbiased uniform quantization (Konečný et al., 2016).

    Args:
        inner: Aggregates the decoded updates.
        bits: 1, 2, 4 or 8. Each tensor is rounded to `2**bits` levels from its minimum to its
            maximum, and the levels are packed into bytes.
    """
    max_level, levels_per_byte = 2**bits - 1, 8 // bits
    multipliers = 2 ** (bits * np.arange(levels_per_byte, dtype=np.int32)[:, None])

    def encode_tensor(tensor: Tensor, key: Tensor) -> Any:
        values = ops.reshape(ops.cast(tensor, "float32"), [-1])
        min_value = ops.min(values)
        step = (ops.max(values) - min_value) / max_level
        levels = round_stochastically((values - min_value) * ops.divide_no_nan(1.0, step), key)
        levels = ops.pad(ops.minimum(levels, max_level), [[0, -values.shape[0] % levels_per_byte]])
        shifted_levels = ops.reshape(levels, [levels_per_byte, -1]) * multipliers.astype(np.float32)
        return ops.cast(ops.sum(shifted_levels, axis=0), "uint8"), min_value, step

    def decode_tensor(encoded_tensor: Any, size: int) -> Tensor:
        levels, min_value, step = encoded_tensor
        if levels_per_byte > 1:
            levels = ops.cast(levels, "int32") // multipliers % (max_level + 1)
        return min_value + step * ops.cast(ops.reshape(levels, [-1])[:size], "float32")

    def encode_update(update: Any, key: Tensor) -> Any:
        return [encode_tensor(tensor, key) for tensor in tree.flatten(update)]

    def decode_message(message: Any, template: Value) -> Any:
        return from_leaves(map(decode_tensor, message, get_leaf_sizes(template)), template)

    return build_compressing_aggregator(inner, encode_update, decode_message)


def build_top_k_aggregator(inner: Aggregator, share: float) -> Aggregator:
    """Returns an aggregator with top-k sparsification (Aji and Heafield, 2017).

    Args:
        inner: Aggregates the decoded updates.
        share: The fraction of values that a client sends: those of the largest magnitude. It
            discards the rest, and keeps no residual.
    """

    def encode_update(update: Any, key: Tensor) -> Any:
        vector = to_vector(update)
        _, indices = ops.top_k(ops.abs(vector), ceil(share * vector.shape[0]), sorted=False)
        return ops.take(vector, indices, axis=0), indices

    def decode_message(message: Any, template: Value) -> Any:
        values, indices = message
        vector = ops.scatter(indices[:, None], values, [sum(get_leaf_sizes(template))])
        return from_vector(vector, template)

    return build_compressing_aggregator(inner, encode_update, decode_message)


def build_compressing_aggregator(
    inner: Aggregator,
    encode_update: Callable[[Any, Tensor], Any],
    decode_message: Callable[[Any, Value], Any],
) -> Aggregator:
    """Returns an aggregator whose clients upload an encoded message instead of their update.

    Args:
        inner: Aggregates the decoded updates.
        encode_update: Maps an update and the client's key to a message. `bytes/up` counts its size.
        decode_message: Maps a message and the federated updates, as a type template, to an update.
    """

    def aggregate_updates(state: Value, updates: Value, weights: Value, keys: Value) -> Aggregate:
        def receive_message(message: Any) -> Any:
            return decode_message(message, updates)

        messages = federated_map(encode_update, (updates, keys))
        with apply_labels(Label.RECEIVED):
            decoded_updates = federated_map(receive_message, messages)
        return inner.next(state, decoded_updates, weights, keys)

    return Aggregator(inner.init, aggregate_updates)


def round_stochastically(values: Tensor, key: Tensor) -> Tensor:
    """Rounds each element of the vector `values` up, with its fractional part as the probability.

    The thresholds are a low-discrepancy sequence with one random shift, which `key` determines.
    Each is uniform, so the rounding is unbiased. Independent draws would cost more than training.
    """
    multiples = ops.arange(values.shape[0], dtype="float64") * _GOLDEN_RATIO
    shift = ops.cast(key % 2**24, "float32") / 2**24
    thresholds = ops.cast(multiples - ops.floor(multiples), "float32") + shift
    floors = ops.floor(values)
    return floors + ops.cast(values - floors > thresholds - ops.floor(thresholds), "float32")
