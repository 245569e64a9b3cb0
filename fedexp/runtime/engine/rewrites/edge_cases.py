"""Restores TensorFlow's results for operations whose XLA kernels differ at NaN, infinity or 0.

XLA fuses each replacement into one elementwise kernel.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fedexp.core.types.values import Leaves, Tensor
from fedexp.runtime.engine.rewrites.graph_copy import GraphCopy, clone_operation

_SELU_SCALE, _SELU_SCALE_TIMES_ALPHA = 1.0507009873554805, 1.7580993408473768

# Each takes the operation's inputs: `y` is the forward output and `dy` its gradient.
_GRADIENTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "EluGrad": lambda dy, y: tf.where(y < 0, (y + 1) * dy, dy),
    "Relu6Grad": lambda dy, y: tf.where((y > 0) & (y < 6), dy, 0 * dy),
    "ReluGrad": lambda dy, y: tf.where(y > 0, dy, 0 * dy),  # 0 * NaN is NaN
    "RsqrtGrad": lambda y, dy: tf.where(dy == 0, dy, -0.5 * (dy * y) * (y * y)),
    "SeluGrad": lambda dy, y: tf.where(
        y >= 0, dy * _SELU_SCALE, dy * (y + _SELU_SCALE_TIMES_ALPHA)
    ),
    "SqrtGrad": lambda y, dy: tf.where(dy == 0, dy, 0.5 * dy / y),
}


def rewrite_edge_cases(op: Any, copy: GraphCopy) -> Leaves | None:
    inputs = copy.get_inputs(op)
    if not (inputs and inputs[0].dtype.is_floating):
        return None
    match op.type:
        case "Maximum" | "Minimum":
            has_nan = tf.math.is_nan(inputs[0]) | tf.math.is_nan(inputs[1])
            return [propagate_nan(clone_operation(op, inputs)[0], has_nan)]
        case "Max" | "Min":
            has_nan = tf.reduce_any(tf.math.is_nan(inputs[0]), inputs[1], op.get_attr("keep_dims"))
            return [propagate_nan(clone_operation(op, inputs)[0], has_nan)]
        case "ArgMax":  # TensorFlow skips NaN
            values, min_value = inputs[0], tf.constant(-np.inf, inputs[0].dtype)
            without_nan = tf.where(tf.math.is_nan(values), min_value, values)
            return clone_operation(op, [without_nan, inputs[1]])
        case "Cast" if op.outputs[0].dtype in (tf.int32, tf.int64):
            return [_replace_unrepresentable(inputs[0], clone_operation(op, inputs)[0])]
    return [_GRADIENTS[op.type](*inputs)] if op.type in _GRADIENTS else None


def propagate_nan(extremum: Tensor, has_nan: Tensor) -> Tensor:
    """Sets `extremum` to NaN where `has_nan`. XLA's minimum and maximum drop one operand's NaN."""
    return tf.where(has_nan, tf.constant(np.nan, extremum.dtype), extremum)


def _replace_unrepresentable(values: Tensor, integers: Tensor) -> Tensor:
    """Replaces `integers` with the CPU's native cast where `values` is NaN or overflows.

    XLA casts NaN to 0, which is a valid index. TensorFlow and NumPy use the native cast.
    """
    with np.errstate(invalid="ignore"):
        nan_cast, overflow_cast = np.array([np.nan, np.inf]).astype(integers.dtype.as_numpy_dtype)
    promoted = values if values.dtype == tf.float64 else tf.cast(values, tf.float32)
    integers = tf.where(promoted >= -float(integers.dtype.min), overflow_cast, integers)
    return tf.where(tf.math.is_nan(values), nan_cast, integers)
