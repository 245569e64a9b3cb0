"""Finds the functions that XLA and vectorization run with equal results and at least as fast.

Convolutions and loops are excluded because XLA runs them slowly on a CPU, random floats because
XLA draws different values, and data-dependent indices because XLA clamps one that is out of range.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from fedexp.backends.tensorflow.graphs import get_live_operations
from fedexp.backends.tensorflow.xla import LABEL_LOOKUP, TABLE_LOOKUPS, is_compiled_call
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.types.values import Tensor

_SHAPE_OPERATIONS = frozenset({"Shape", "ShapeN", "Size", "Rank"})
_UNRESTRICTED_OPERATIONS = frozenset(
    """
    Abs Add AddN AddV2 BatchMatMulV2 BiasAdd BiasAddGrad Cast Const Cos DivNoNan Elu EluGrad
    EnsureShape Equal Erf Exp Expm1 Floor Greater GreaterEqual Identity IdentityN IsFinite IsInf
    IsNan LeakyRelu LeakyReluGrad Less LessEqual Log Log1p LogSoftmax LogicalAnd LogicalNot
    LogicalOr MatMul Maximum Minimum Mul MulNoNan Neg NoOp NotEqual OnesLike Pack Placeholder
    RealDiv Reciprocal Relu Relu6 Relu6Grad ReluGrad Rsqrt RsqrtGrad Select SelectV2 Selu SeluGrad
    Sigmoid SigmoidGrad Sign Sin Softmax Softplus SoftplusGrad Sqrt SqrtGrad Square
    SquaredDifference Squeeze StopGradient Sub Tanh TanhGrad Unpack ZerosLike
    """.split()  # noqa: SIM905
) | {LABEL_LOOKUP, *_SHAPE_OPERATIONS}
# For other operations, the inputs that must not depend on data: shapes, axes, indices and divisors.
_STATIC_INPUTS = {
    op_type: inputs
    for op_types, inputs in (
        ("All Any ArgMax ExpandDims BroadcastTo FloorDiv FloorMod GatherV2 Max Mean", slice(1, 3)),
        ("Min Pad Pow Prod Reshape Slice StridedSlice Sum Tile Transpose", slice(1, 4)),
        ("BroadcastGradientArgs ConcatOffset DynamicStitch", slice(None)),
        ("InvertPermutation Range", slice(None)),
        ("Fill Split", slice(0, 1)),
        ("Cumsum ReverseV2", slice(1, 2)),
        ("StridedSliceGrad", slice(0, 4)),
        ("ConcatV2", slice(-1, None)),
    )
    for op_type in op_types.split()
}
_ROUNDING_OPERATIONS = "Floor", "FloorDiv", "FloorMod", "Sign"
_MAX_TABLE_ELEMENTS = 2**16  # XLA writes a table's whole gradient in each step
_DTYPES = (tf.bool, tf.int32, tf.int64, tf.uint8, tf.bfloat16, tf.float16, tf.float32, tf.float64)


def find_xla_incompatibility(
    function: LocalFunction, *, guarded: bool = False, has_fallback: bool = False
) -> str | None:
    """Returns why `function` must run as a plain graph, or `None` if XLA can run it.

    Args:
        function: The function whose traced graph is checked.
        guarded: Whether the caller range-checks labels, which allows a lookup by label.
        has_fallback: Whether the caller reruns a failed step as a plain graph. This allows
            assertions, lookups in small tables, and calls of compiled functions.
    """
    graph = function.traced.graph
    data_dependent = {tensor.name for tensor in graph.inputs}
    for op in get_live_operations(graph):
        if has_fallback and _is_part_of_assertion(op):
            continue
        if has_fallback and (is_compiled_call(op) or _uses_small_table(op, data_dependent)):
            pass
        elif op.type in _STATIC_INPUTS:
            static_inputs = list(op.inputs)[_STATIC_INPUTS[op.type]]
            if any(tensor.name in data_dependent for tensor in static_inputs):
                return f"{function.name} passes {op.type} an index or a size that depends on data"
            if op.type == "GatherV2" and _is_out_of_range(*op.inputs):
                return f"{function.name} has an index that is out of range"
        elif op.type not in _UNRESTRICTED_OPERATIONS or (op.type == LABEL_LOOKUP and not guarded):
            return f"{function.name} uses {op.type}"
        if unsupported := [tensor.dtype for tensor in op.outputs if tensor.dtype not in _DTYPES]:
            return f"{function.name} computes with {unsupported[0].name}"
        if op.type not in _SHAPE_OPERATIONS and any(t.name in data_dependent for t in op.inputs):
            data_dependent.update(tensor.name for tensor in op.outputs)
    return None


def has_threshold(function: LocalFunction) -> bool:
    """Whether `function` discretizes floats, so that XLA's rounding could change a category."""

    def is_threshold(op: Any) -> bool:
        if op.type in _SHAPE_OPERATIONS or not any(t.dtype.is_floating for t in op.inputs):
            return False
        return op.type in _ROUNDING_OPERATIONS or not all(t.dtype.is_floating for t in op.outputs)

    return any(map(is_threshold, get_live_operations(function.traced.graph)))


def calls_compiled_function(function: LocalFunction) -> bool:
    return any(map(is_compiled_call, get_live_operations(function.traced.graph)))


def _is_out_of_range(table: Tensor, indices: Tensor, axis: Tensor) -> bool:
    """Whether `indices` is a constant with an entry outside `axis` of `table`."""
    static_indices, static_axis = tf.get_static_value(indices), tf.get_static_value(axis)
    if static_indices is None or static_axis is None:
        return False
    size = table.shape[int(static_axis)]
    return size is not None and bool(np.any((static_indices < 0) | (static_indices >= size)))


def _is_part_of_assertion(op: Any) -> bool:
    is_message = op.type == "Const" and op.outputs[0].dtype == tf.string
    consumers = op.outputs[0].consumers() if is_message else [op]
    return all(consumer.type == "Assert" for consumer in consumers)


def _uses_small_table(op: Any, data_dependent: set[str]) -> bool:
    if op.type not in TABLE_LOOKUPS or op.inputs[2].name in data_dependent:
        return False
    shape = (op.inputs[0] if op.type == "GatherV2" else op.outputs[0]).shape
    return bool(shape.is_fully_defined() and shape.num_elements() <= _MAX_TABLE_ELEMENTS)
