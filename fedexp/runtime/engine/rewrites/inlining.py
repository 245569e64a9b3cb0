"""Inlines a local function into the graph that is being traced, and applies rewrites to it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from fedexp.backends.tensorflow.graphs import get_live_operations
from fedexp.backends.tensorflow.private_api import is_tracing_for_xla
from fedexp.backends.tensorflow.xla import LABEL_LOOKUP, TABLE_LOOKUPS
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.types.values import Leaves, Tensor
from fedexp.runtime.engine.rewrites.edge_cases import rewrite_edge_cases
from fedexp.runtime.engine.rewrites.graph_copy import GraphCopy, Rewrite, clone_operation
from fedexp.runtime.engine.rewrites.onednn import rewrite_to_onednn
from fedexp.runtime.engine.rewrites.pooling import rewrite_max_pool, rewrite_second_derivative
from fedexp.runtime.engine.rewrites.weight_gradients import rewrite_weight_gradient
from fedexp.runtime.engine.rewrites.winograd import rewrite_to_winograd

GRAPH_REWRITES: Sequence[Rewrite] = rewrite_to_winograd, rewrite_max_pool, rewrite_to_onednn
XLA_REWRITES: Sequence[Rewrite] = (rewrite_weight_gradient,)

_is_targeting_cpu: ContextVar[bool] = ContextVar("is_targeting_cpu", default=True)


@contextmanager
def set_target_device(on_cpu: bool) -> Iterator[None]:
    """Unless `on_cpu`, functions that are inlined in this context get no CPU-specific rewrites."""
    token = _is_targeting_cpu.set(on_cpu)
    try:
        yield
    finally:
        _is_targeting_cpu.reset(token)


def is_targeting_cpu() -> bool:
    return _is_targeting_cpu.get()


def inline_function(
    function: LocalFunction,
    arguments: Sequence[Tensor],
    rewrites: Sequence[Rewrite] = (),
    guards: list[Tensor] | None = None,
) -> Leaves:
    """Inlines `function`, with a fallback for when a rewrite's run-time precondition fails.

    Args:
        function: The function to inline.
        arguments: The leaves of its argument.
        rewrites: The optimizations to try. For a function with a convolution, the default is
            `GRAPH_REWRITES`.
        guards: If set, receives a boolean scalar for each assertion and each range check of an
            index, which TensorFlow enforces and XLA does not.
    """
    if any(op.type == "Conv2D" for op in get_live_operations(function.traced.graph)):
        rewrites = rewrites or GRAPH_REWRITES  # no lowering passes a convolution to XLA
    outputs, is_valid = inline_speculatively(function, arguments, rewrites, guards)
    if is_valid is None:
        return outputs
    return select_outputs(is_valid, outputs, lambda: inline_verbatim(function, arguments))


def select_outputs(is_valid: Tensor, outputs: Leaves, recompute: Callable[[], Leaves]) -> Leaves:
    """Traces `outputs if is_valid else recompute()`."""
    # Without `strict`, a list of one tensor would be unpacked.
    return list(tf.compat.v1.cond(is_valid, lambda: outputs, recompute, strict=True))


def inline_verbatim(function: LocalFunction, arguments: Sequence[Tensor]) -> Leaves:
    """Inlines `function` with only the rewrites that are required for correctness."""
    return inline_speculatively(function, arguments, ())[0]


def inline_speculatively(
    function: LocalFunction,
    arguments: Sequence[Tensor],
    rewrites: Sequence[Rewrite],
    guards: list[Tensor] | None = None,
) -> tuple[Leaves, Tensor | None]:
    """Like `inline_function`, but without the fallback.

    Returns:
        The outputs, and whether the rewrites' run-time preconditions held, or `None` if they have
        none. If they did not hold, the caller must discard the outputs and use `inline_verbatim`.
    """
    source_graph = function.traced.graph
    operations = get_live_operations(source_graph)
    if any(map(_has_persistent_state, operations)) or function.has_stateful_random:
        return function(arguments), None
    copy = GraphCopy(function.traced, arguments)
    rewrites = [*rewrites, rewrite_second_derivative] if is_targeting_cpu() else []
    if is_tracing_for_xla():
        rewrites = [*rewrites, rewrite_edge_cases]
    for op in (op for op in operations if op.type != "Placeholder"):
        if guards is not None and op.type in (LABEL_LOOKUP, *TABLE_LOOKUPS):
            guards.append(_is_in_range(op.type, *copy.get_inputs(op)))
            if (origin := _find_index_origin(op.inputs[1])).dtype.is_floating:
                guards.append(tf.reduce_all(tf.math.is_finite(copy[origin])))  # NaN may cast to 0
        if guards is not None and op.type == "Assert":
            guards.append(copy[op.inputs[0]])
        elif op.type == "Identity":
            copy.set_outputs(op, copy.get_inputs(op))
        else:
            rewritten = next(filter(None, (rewrite(op, copy) for rewrite in rewrites)), None)
            copy.set_outputs(op, rewritten or clone_operation(op, copy.get_inputs(op)))
    is_valid = tf.math.is_finite(tf.add_n(copy.checksums)) if copy.checksums else None
    return [copy[tensor] for tensor in source_graph.outputs], is_valid


def _is_in_range(op_type: str, table: Tensor, indices: Tensor, axis: Any = -1) -> Tensor:
    """Whether all `indices` are valid. For `UnsortedSegmentSum`, `axis` is the segment count."""
    limit = axis if op_type == "UnsortedSegmentSum" else tf.shape(table)[axis]
    return tf.reduce_all((indices >= 0) & (indices < tf.cast(limit, indices.dtype)))


def _find_index_origin(indices: Tensor) -> Tensor:
    """Returns the tensor from which `indices` was cast or reshaped."""
    is_conversion = indices.op.type in ("Cast", "ExpandDims", "Identity", "Reshape", "Squeeze")
    if is_conversion and indices.dtype.is_integer:
        return _find_index_origin(indices.op.inputs[0])
    return indices


def _has_persistent_state(op: Any) -> bool:
    # TensorFlow also marks as stateful an assertion, and a branch or a call that contains one.
    is_pure = not op.op_def.is_stateful or op.type in ("Assert", "If", "StatefulPartitionedCall")
    return not is_pure or any(tensor.dtype in (tf.resource, tf.variant) for tensor in op.outputs)
