"""The size of tensors in transit between clients and the server."""

from collections.abc import Iterable

import tensorflow as tf

from fedexp.core.types.values import Tensor


def count_transfer_bytes(tensors: Iterable[Tensor]) -> Tensor:
    """Returns the total size of `tensors`, in which a sequence counts as 0.

    The result is a Python integer if static shapes determine it, and otherwise a tensor.
    """
    total = 0
    for tensor in tensors:
        if tensor.dtype == tf.string:
            total += tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64))
        elif tensor.dtype != tf.variant:
            count = tensor.shape.num_elements()
            total += (tf.size(tensor, tf.int64) if count is None else count) * tensor.dtype.size
    return total
