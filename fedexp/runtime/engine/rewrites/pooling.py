"""Runs max pooling with oneDNN, and moves it before the bias and the ReLU that feed it.

Both are monotonic, so applying them after the pool gives the same result from fewer values.
NaN is unordered, so the rewrite requires finite inputs.
"""

from typing import Any, NamedTuple

import tensorflow as tf

from fedexp.core.types.values import Leaves, Tensor
from fedexp.runtime.engine.rewrites import onednn
from fedexp.runtime.engine.rewrites.graph_copy import GraphCopy, clone_operation

_WITH_WORKSPACE = {"workspace_enabled": tf.compat.v1.AttrValue(b=True)}


class PoolResult(NamedTuple):
    """The input and the two outputs of oneDNN's kernel, and `output` after the bias and ReLU."""

    images: Tensor
    maxima: Tensor
    workspace: Tensor  # the positions of the maxima
    output: Tensor


def rewrite_max_pool(op: Any, copy: GraphCopy) -> Leaves | None:
    """Rewrites a max pool, its gradient, and the gradient of the bias before it."""
    if _is_supported_pool(op):
        return [_get_pool_result(op, copy).output]
    if pool := find_forward_pool(op):
        images, maxima, workspace, _ = _get_pool_result(pool, copy)
        gradient = get_pooled_gradient(op, copy)
        inputs = [images, maxima, onednn.pad_batch(gradient, 1), workspace]
        (padded_gradient,) = onednn.call_kernel(_skip_relu_gradient(op), inputs, **_WITH_WORKSPACE)
        return [padded_gradient[: tf.shape(gradient)[0]]]
    is_bias_gradient = op.type == "BiasAddGrad" and op.get_attr("data_format") == b"NHWC"
    if is_bias_gradient and find_forward_pool(op.inputs[0].op):
        return clone_operation(op, [get_pooled_gradient(op.inputs[0].op, copy)])
    return None


def rewrite_second_derivative(op: Any, copy: GraphCopy) -> Leaves | None:
    """Rewrites `MaxPoolGradGrad` as a gather, for a pool that preserves the shape.

    In a graph, TensorFlow's kernel then reuses its input's buffer for its output, and overwrites
    values that later windows still read.
    """
    if op.type != "MaxPoolGradGrad" or op.get_attr("data_format") != b"NHWC":
        return None
    window, strides, padding = map(op.get_attr, ("ksize", "strides", "padding"))
    if set(strides) != {1} or padding != b"SAME":
        return None
    images, _, gradient = copy.get_inputs(op)
    _, indices = tf.nn.max_pool_with_argmax(
        images, window, strides, "SAME", include_batch_in_index=True
    )
    return [tf.gather(tf.reshape(gradient, [-1]), indices)]


def find_fusable_pool(images: Tensor) -> Any:
    """Returns the 2×2 max pool with stride 2 of `images`, or `None`. The sides must be even."""
    if any(side % 2 for side in images.shape[1:3]):
        return None
    pools = (
        op
        for op in images.graph.get_operations()
        if _is_supported_pool(op)
        and _find_pool_source(op)[0] is images
        and op.get_attr("ksize") == op.get_attr("strides") == [1, 2, 2, 1]
    )
    return next(pools, None)


def set_fused_maxima(pool: Any, maxima: Tensor, copy: GraphCopy) -> None:
    """Records `maxima` as the result of `pool`, so that its own kernel is not run."""
    copy.get_or_create((pool, "maxima"), lambda: maxima)


def find_forward_pool(op: Any) -> Any:
    """Returns the pool whose gradient `op` computes, possibly through its ReLU, or `None`."""
    gradient_op = _skip_relu_gradient(op)
    if gradient_op.type != "MaxPoolGrad":
        return None
    pool = gradient_op.inputs[1].op
    if not _is_supported_pool(pool) or gradient_op.inputs[0] is not pool.inputs[0]:
        return None
    names = "ksize", "strides", "padding", "data_format"
    return pool if all(gradient_op.get_attr(x) == pool.get_attr(x) for x in names) else None


def get_pooled_gradient(op: Any, copy: GraphCopy) -> Tensor:
    """Returns the gradient with respect to the maxima of `find_forward_pool(op)`."""
    _, pooled, gradient = _skip_relu_gradient(op).inputs
    if op.type != "ReluGrad":
        return copy[gradient]
    return copy.get_or_create(op, lambda: clone_operation(op, [copy[gradient], copy[pooled]])[0])


def _is_supported_pool(op: Any) -> bool:
    if op.type != "MaxPool" or not onednn.has_kernel(op):
        return False
    window, strides = op.get_attr("ksize"), op.get_attr("strides")
    return bool(window[0] == window[3] == strides[0] == strides[3] == 1)


def _skip_relu_gradient(op: Any) -> Any:
    """Returns the pool's gradient if `op` is that of the ReLU before the pool, or else `op`."""
    if op.type != "ReluGrad" or (producer := op.inputs[0].op).type != "MaxPoolGrad":
        return op
    activation = op.inputs[1]
    return producer if producer.inputs[0] is activation and activation.op.type == "Relu" else op


def _find_pool_source(pool: Any) -> tuple[Tensor, list[Any]]:
    """Returns the tensor to pool, and the operations to move from before `pool` to after it."""
    source = pool.inputs[0]
    deferred_ops: list[Any] = []
    if source.op.type == "Relu" and not _are_gradients_masked(pool):
        return source, deferred_ops
    for op_type in ("Relu", "BiasAdd"):
        if source.op.type == op_type and source.op.node_def.attr["data_format"].s != b"NCHW":
            deferred_ops.insert(0, source.op)
            source = source.op.inputs[0]
    return source, deferred_ops


def _are_gradients_masked(pool: Any) -> bool:
    """Whether each gradient of `pool` is consumed only by the gradient of its ReLU.

    A ReLU ties all negative values, so deferring it changes which of them gets the gradient. Only
    the ReLU's own gradient, which is 0 for all of them, hides that.
    """
    return all(
        _skip_relu_gradient(consumer) is op
        for op in pool.outputs[0].consumers()
        if op.type == "MaxPoolGrad"
        for consumer in op.outputs[0].consumers()
    )


def _get_pool_result(pool: Any, copy: GraphCopy) -> PoolResult:
    return copy.get_or_create(pool, lambda: _trace_pool(pool, copy))


def _trace_pool(pool: Any, copy: GraphCopy) -> PoolResult:
    source, deferred_ops = _find_pool_source(pool)
    images = onednn.pad_batch(copy[source], 1)
    maxima, workspace = onednn.call_kernel(pool, [images], tf.uint8, **_WITH_WORKSPACE)

    def get_checked_maxima() -> Tensor:
        copy.require_finite(images)
        return maxima[: tf.shape(copy[source])[0]]

    output = copy.get_or_create((pool, "maxima"), get_checked_maxima)  # see `set_fused_maxima`
    for op in deferred_ops:
        if op.type == "BiasAdd":
            copy.require_finite(copy[op.inputs[1]])
        (output,) = clone_operation(op, [output, *copy.get_inputs(op)[1:]])
    return PoolResult(images, maxima, workspace, output)
