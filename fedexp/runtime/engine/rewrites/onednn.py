"""Replaces convolutions and matrix products with oneDNN's kernels.

TensorFlow's own replacement pass does not apply to a loop on the single-threaded executor.
"""

from typing import Any

import tensorflow as tf

from fedexp.backends.tensorflow.private_api import (
    ONEDNN_KERNEL_ATTRIBUTES,
    ONEDNN_OPERATIONS,
    is_registered_operation,
)
from fedexp.core.types.values import Leaves, Tensor
from fedexp.runtime.engine.rewrites.graph_copy import GraphCopy, clone_operation

_MIN_MATRIX_ELEMENTS = 2**12  # for smaller matrices, the kernel's setup takes longer than it saves


def rewrite_to_onednn(op: Any, copy: GraphCopy) -> Leaves | None:
    if not has_kernel(op) or "Pool" in op.type:
        return None
    if "MatMul" in op.type:
        return call_kernel(op, copy.get_inputs(op)) if _is_large_product(op) else None
    if not _is_supported_convolution(op):
        return None
    if op.type != "Conv2D":
        return call_kernel(op, copy.get_inputs(op))
    # For a single image TensorFlow selects oneDNN's reference kernel, which is 1,000 times slower.
    images, kernel = copy.get_inputs(op)
    return [call_kernel(op, [pad_batch(images, 2), kernel])[0][: tf.shape(images)[0]]]


def has_kernel(op: Any) -> bool:
    """Whether this build of TensorFlow has a oneDNN kernel for the dtype and layout of `op`."""
    if op.type not in ONEDNN_OPERATIONS or not is_registered_operation(ONEDNN_OPERATIONS[op.type]):
        return False
    if "MatMul" in op.type:
        return bool(op.outputs[0].dtype == tf.float32)
    return bool(
        op.get_attr("data_format") == b"NHWC"
        and op.get_attr("padding") != b"EXPLICIT"
        and op.get_attr("T") == tf.float32
    )


def call_kernel(op: Any, inputs: Leaves, *extra_dtypes: Any, **attributes: Any) -> Leaves:
    """Adds oneDNN's version of `op` to the current graph, as `clone_operation` does."""
    attributes |= ONEDNN_KERNEL_ATTRIBUTES
    return clone_operation(op, inputs, ONEDNN_OPERATIONS[op.type], extra_dtypes, **attributes)


def pad_batch(images: Tensor, min_count: int) -> Tensor:
    """Appends zero images up to `min_count`.

    For an empty batch, oneDNN's kernels return a wrong shape or abort the process.
    """
    missing_count = tf.maximum(min_count - tf.shape(images)[0], 0)
    return tf.pad(images, [[0, missing_count], [0, 0], [0, 0], [0, 0]])


def multiply_matrices(left: Tensor, right: Tensor, **transposes: bool) -> Tensor:
    """`tf.matmul`, with oneDNN's kernel if the matrices are large enough."""
    product = tf.matmul(left, right, **transposes)
    if not (has_kernel(product.op) and _is_large_product(product.op)):
        return product
    return tf.ensure_shape(call_kernel(product.op, [left, right])[0], product.shape)


def _is_large_product(op: Any) -> bool:
    sizes = (tensor.shape[-2:].num_elements() or 0 for tensor in (*op.inputs, *op.outputs))
    return max(sizes) >= _MIN_MATRIX_ELEMENTS


def _is_supported_convolution(op: Any) -> bool:
    """Whether `op` has static sizes, no groups and no dilation."""
    images = op.outputs[0] if op.type == "Conv2DBackpropInput" else op.inputs[0]
    kernel = op.outputs[0] if op.type == "Conv2DBackpropFilter" else op.inputs[1]
    if not (kernel.shape.is_fully_defined() and images.shape.rank == 4):
        return False
    if op.type == "Conv2DBackpropInput" and op.inputs[0].shape != [4]:  # only height and width
        return False
    # With few channels, the gradient for a strided 1×1 filter writes outside its buffer.
    if 1 in kernel.shape[:2] and max(op.get_attr("strides")) > 1:
        return False
    return bool(images.shape[3] == kernel.shape[2] and set(op.get_attr("dilations")) == {1})
