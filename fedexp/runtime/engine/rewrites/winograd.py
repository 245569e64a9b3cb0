"""Replaces a direct convolution and its gradients with Winograd's algorithm, where it is faster.

XLA compiles for each shape, so each call gets a fixed number of images. One NaN or infinity
spreads over its whole tile, so the rewrite requires finite results.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import tensorflow as tf

from fedexp.core.types.values import Leaves, Tensor
from fedexp.runtime.engine.rewrites import onednn, pooling, winograd_kernels
from fedexp.runtime.engine.rewrites.graph_copy import GraphCopy
from fedexp.runtime.engine.rewrites.winograd_kernels import Tiling

_MIN_CHANNELS, _MIN_OUTPUT_SIDE = 16, 12
_GRADIENT_TYPES = {"Conv2DBackpropInput", "Conv2DBackpropFilter"}


class ConvolutionResult(NamedTuple):
    transformed_filter: Tensor
    output: Tensor
    pool: Any = None  # the source graph's pool, if it is fused
    corner_indices: Tensor = None  # the positions of that pool's maxima


def rewrite_to_winograd(op: Any, copy: GraphCopy) -> Leaves | None:
    if op.type == "Conv2D" and (tiling := _find_safe_tiling(op, copy)):
        return [_get_forward_result(op, tiling, copy).output]
    if op.type not in _GRADIENT_TYPES:
        return None
    is_input_gradient = op.type == "Conv2DBackpropInput"
    gradient, operand = op.inputs[2], op.inputs[is_input_gradient]
    for forward in operand.consumers():
        # In a transposed convolution the roles are swapped, and Conv2D comes last.
        is_copied = forward.type == "Conv2D" and forward.outputs[0] in copy
        if not (is_copied and _is_backward_op(op, forward, gradient)):
            continue
        if not (tiling := _find_safe_tiling(forward, copy)):
            continue
        # Both gradients are computed together, which is faster only if both are needed.
        siblings = (x for x in gradient.consumers() if _is_backward_op(x, forward, gradient))
        if {sibling.type for sibling in siblings} == _GRADIENT_TYPES:
            # The branches of a sum share one gradient, and a shared layer has several.
            key = forward, gradient.name
            trace_gradients = partial(_trace_gradients, forward, gradient, tiling, copy)
            return [copy.get_or_create(key, trace_gradients)[is_input_gradient]]
    return None


def _find_safe_tiling(op: Any, copy: GraphCopy) -> Tiling | None:
    """Returns `_find_tiling(op)`, unless a maximum other than a fused pool depends on `op`.

    Rounding breaks the exact ties of a uniform region, which decide where a later maximum sends
    its gradient. Only the fused pool restores them.
    """
    if not (tiling := _find_tiling(op)):
        return None
    maxima = copy.get_or_create("maxima", lambda: _find_maxima(op.graph))
    dependents = [maximum for maximum, ancestors in maxima.items() if op in ancestors]
    if not dependents:
        return tiling
    pool = pooling.find_fusable_pool(op.outputs[0])
    return tiling if dependents == [pool] and _can_fuse_gradients(op, pool) else None


def _find_maxima(graph: Any) -> dict[Any, set[Any]]:
    """Returns each maximum over pixels whose position may matter, with its ancestor operations."""
    maxima: dict[Any, set[Any]] = {}
    for op in graph.get_operations():
        if op.type == "MaxPool":
            is_maximum = any(x.type == "MaxPoolGrad" for x in op.outputs[0].consumers())
        else:
            is_global = op.type == "Max" and op.inputs[0].shape.rank not in (0, 1, 2)
            is_maximum = is_global or (op.type.startswith("MaxPool") and "Grad" not in op.type)
        pending = [op] if is_maximum else []
        while pending:
            parents = {tensor.op for tensor in pending.pop().inputs} - maxima.setdefault(op, set())
            maxima[op] |= parents
            pending += parents
    return maxima


def _can_fuse_gradients(forward: Any, pool: Any) -> bool:
    """Whether every gradient of `pool` is consumed directly by the gradients of `forward`."""
    for op in pool.outputs[0].consumers():
        if op.type == "MaxPoolGradGrad":
            return False
        if op.type != "MaxPoolGrad":
            continue
        gradient = op.outputs[0]
        consumers = gradient.consumers()
        if len(consumers) == 1 and pooling.find_forward_pool(consumers[0]) is pool:
            gradient = consumers[0].outputs[0]  # through the ReLU
        consumers = [x for x in gradient.consumers() if x.type != "BiasAddGrad"]
        # Equal receptive fields give the filter the same gradient, so that one alone is safe too.
        if not any(x.type == "Conv2DBackpropFilter" for x in consumers):
            return False
        if not all(_is_backward_op(x, forward, gradient) for x in consumers):
            return False
    return True


def _find_tiling(op: Any) -> Tiling | None:
    """Returns the tiling for the convolution `op`, or `None` if it is unsupported or too small."""
    if any(tensor.shape.rank != 4 for tensor in op.inputs):
        return None
    image_shape, filter_shape = (tensor.shape.as_list() for tensor in op.inputs)
    (_, *image_size, _), (height, width, *channel_counts) = image_shape, filter_shape
    if None in (*image_size, *channel_counts) or op.get_attr("T") != tf.float32:
        return None
    is_supported = (
        op.get_attr("data_format") == b"NHWC"
        and op.get_attr("padding") != b"EXPLICIT"
        and {*op.get_attr("strides"), *op.get_attr("dilations")} == {1}
        and image_shape[-1] == channel_counts[0]
        and height == width
        and height in (3, 5)
    )
    if not is_supported or min(channel_counts) < _MIN_CHANNELS:
        return None
    padding = height // 2 if op.get_attr("padding") == b"SAME" else 0
    tiling = Tiling(tuple(image_size), height, padding)
    return tiling if min(tiling.output_size) >= _MIN_OUTPUT_SIDE else None


def _is_backward_op(op: Any, forward: Any, gradient: Tensor) -> bool:
    """Whether `op` backpropagates `gradient` to the images or the filter of `forward`."""
    if op.type not in _GRADIENT_TYPES or op.inputs[2] is not gradient:
        return False
    shared_index = int(op.type == "Conv2DBackpropInput")  # of the input that both operations take
    differentiated = forward.inputs[1 - shared_index]
    attribute_names = ("strides", "dilations", "padding", "data_format")
    return (
        op.inputs[shared_index] is forward.inputs[shared_index]
        and op.outputs[0].shape[shared_index:] == differentiated.shape[shared_index:]
        and all(op.get_attr(name) == forward.get_attr(name) for name in attribute_names)
    )


def _get_forward_result(op: Any, tiling: Tiling, copy: GraphCopy) -> ConvolutionResult:
    return copy.get_or_create(op, lambda: _trace_convolution(op, tiling, copy))


def _trace_convolution(op: Any, tiling: Tiling, copy: GraphCopy) -> ConvolutionResult:
    """A pool that follows `op` runs in the same calls, while the images are in the CPU's cache."""
    transformed = _compile_kernel(winograd_kernels.transform_filter, tiling)(copy[op.inputs[1]])
    pool = pooling.find_fusable_pool(op.outputs[0])
    kernel = winograd_kernels.convolve_and_pool if pool else winograd_kernels.convolve_images
    output, *pool_outputs = _map_chunks(
        partial(_compile_kernel(kernel, tiling), transformed),
        [copy[op.inputs[0]]],
        tiling.images_per_call,
        output_count=3 if pool else 1,
    )
    copy.require_finite(pool_outputs[0] if pool else output)
    if not pool:
        return ConvolutionResult(transformed, output)
    maxima, corner_indices = (tf.ensure_shape(x, pool.outputs[0].shape) for x in pool_outputs)
    pooling.set_fused_maxima(pool, maxima, copy)
    return ConvolutionResult(transformed, output, pool, corner_indices)


def _trace_gradients(forward: Any, gradient: Tensor, tiling: Tiling, copy: GraphCopy) -> Leaves:
    """Backpropagates `gradient` through `forward`. Returns the filter's, then the images'."""
    transformed, _, pool, corner_indices = _get_forward_result(forward, tiling, copy)
    if pool and pooling.find_forward_pool(gradient.op) is pool:
        upstream = [pooling.get_pooled_gradient(gradient.op, copy), corner_indices]
    else:
        upstream = [copy[gradient]]
    kernel = _compile_kernel(winograd_kernels.backpropagate_convolution, tiling)
    backpropagate = partial(kernel, tf.transpose(transformed, [0, 2, 1]))

    def backpropagate_chunk(*arguments: Tensor) -> Leaves:
        *chunks, total = arguments
        image_gradient, tiles, tile_gradients = backpropagate(*chunks)
        product = onednn.multiply_matrices(tiles, tile_gradients, transpose_a=True)
        return [image_gradient, total + product]

    image_gradient, transformed_gradient = _map_chunks(
        backpropagate_chunk,
        [copy[forward.inputs[0]], *upstream],
        tiling.images_per_call,
        output_count=1,
        totals=[tf.zeros_like(transformed)],
    )
    copy.require_finite(transformed_gradient)
    backpropagate_filter = _compile_kernel(winograd_kernels.backpropagate_filter_transform, tiling)
    return [backpropagate_filter(transformed_gradient), image_gradient]


def _map_chunks(
    function: Callable[..., Leaves],
    batches: Sequence[Tensor],
    chunk_size: int,
    output_count: int,
    totals: Sequence[Tensor] = (),
) -> Leaves:
    """Applies `function` to `chunk_size` rows of `batches` at a time.

    `function` takes a chunk of each batch, and the running `totals`. It returns a chunk of each of
    `output_count` new batches, and the new totals. The result has whole batches and final totals.
    """
    row_count = tf.shape(batches[0])[0]
    # An empty TensorArray has no shape to concatenate.
    chunk_count = tf.maximum(-(-row_count // chunk_size), 1)
    padded_batches = [
        tf.pad(batch, [[0, chunk_count * chunk_size - row_count], *[[0, 0]] * 3])
        for batch in batches
    ]

    def process_chunk(index: Tensor, carry: Leaves) -> tuple[Tensor, Leaves]:
        start = index * [chunk_size, 0, 0, 0]
        chunks = [tf.slice(x, start, [chunk_size, *x.shape[1:]]) for x in padded_batches]
        results = function(*chunks, *carry[output_count:])
        pairs = zip(carry[:output_count], results, strict=False)
        return index + 1, [*(array.write(index, x) for array, x in pairs), *results[output_count:]]

    arrays = [
        tf.TensorArray(tf.float32, chunk_count, infer_shape=False) for _ in range(output_count)
    ]
    _, carry = tf.while_loop(
        lambda index, _: index < chunk_count,
        process_chunk,
        (0, [*arrays, *totals]),
        parallel_iterations=1,
    )
    return [*(array.concat()[:row_count] for array in carry[:output_count]), *carry[output_count:]]


@cache
def _compile_kernel(kernel: Callable[..., Any], tiling: Tiling) -> Any:
    return tf.function(partial(kernel, tiling), jit_compile=True, autograph=False)
