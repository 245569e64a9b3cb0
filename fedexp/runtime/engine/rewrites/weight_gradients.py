"""Rewrites a dense layer's weight gradient for a small batch as a sum of outer products.

XLA fuses the sum into the optimizer's step, so the gradient is never written to memory.
"""

from typing import Any

import tensorflow as tf

from fedexp.backends.tensorflow.private_api import insert_optimization_barrier
from fedexp.core.types.values import Leaves, Tensor
from fedexp.runtime.engine.rewrites.graph_copy import GraphCopy

_MAX_ROWS, _MIN_WEIGHTS = 16, 2**10


def rewrite_weight_gradient(op: Any, copy: GraphCopy) -> Leaves | None:
    if op.type != "MatMul" or not op.get_attr("transpose_a") or op.get_attr("transpose_b"):
        return None
    left, right = copy.get_inputs(op)
    row_count = left.shape[0] or right.shape[0] or 0
    weight_count = (left.shape[1] or 0) * (right.shape[1] or 0)
    if left.dtype == tf.float32 and 0 < row_count <= _MAX_ROWS and weight_count >= _MIN_WEIGHTS:
        return [_sum_outer_products(left, right, row_count)]
    return None


def _sum_outer_products(left: Tensor, right: Tensor, row_count: int) -> Tensor:
    columns = tf.unstack(insert_optimization_barrier(left)[..., None], row_count)
    rows = tf.unstack(insert_optimization_barrier(right)[:, None], row_count)
    return tf.add_n(list(map(tf.multiply, columns, rows)))
