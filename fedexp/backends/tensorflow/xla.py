"""Compilation with XLA."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from fedexp.core.types.values import Array, Tensor

# TensorFlow's kernels for these operations reject an index out of range, but XLA's do not.
LABEL_LOOKUP = "SparseSoftmaxCrossEntropyWithLogits"
TABLE_LOOKUPS = "GatherV2", "UnsortedSegmentSum"

_COMPILED_NAME_PREFIX = "fedexp_compiled"


def compile_with_xla(function: Callable[..., Any]) -> Any:
    """Returns `function` compiled by XLA, and marks it so that the engine may compile its caller.

    No shape or index in `function` may depend on a tensor's values.
    """
    function.__name__ = _COMPILED_NAME_PREFIX + function.__name__
    return tf.function(function, jit_compile=True, autograph=False)


def run_in_xla[Result](function: Callable[[], Result]) -> Result:
    """Compiles `function` with XLA, and calls it."""
    result: Result = tf.function(function, jit_compile=True, autograph=False)()
    return result


def round_up_to_bucket(sizes: Array, min_size: Tensor) -> Tensor:
    """Returns the smallest of `sizes` that is at least `min_size`, or else the last.

    Padding to that size limits the number of shapes that XLA compiles.
    """
    return tf.reduce_min(tf.where(min_size <= sizes, sizes, sizes[-1]))


def is_compiled_call(op: Any) -> bool:
    """Whether `op` calls a result of `compile_with_xla`."""
    return op.type == "PartitionedCall" and _COMPILED_NAME_PREFIX in op.get_attr("f").name
