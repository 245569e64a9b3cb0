"""`InferenceTrace` on TensorFlow, read from the graph of a concrete function."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from keras import tree

from fedexp.backends.tensorflow.tensor_conversion import translate_errors
from fedexp.core.model_support import OutputActivation
from fedexp.core.types.values import Array, Tensor

_LINEAR_OPS = {"MatMul", "BatchMatMulV2", "Einsum", "Conv2D", "Conv3D", "DepthwiseConv2dNative"}
_LAYOUT_OPS = {"Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "Transpose", "StridedSlice"}
_OPAQUE_OPS = {"PartitionedCall", "StatefulPartitionedCall", "While", "StatelessWhile"}
_PREPROCESSING_END_OPS = {
    *_LINEAR_OPS,
    *_OPAQUE_OPS,
    *("Conv2DBackpropInput", "TensorListFromTensor", "GatherV2", "ResourceGather"),
}
_SHAPE_OPS = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}


class GraphTrace:
    def __init__(self, model: Any, sample_inputs: Any) -> None:
        self.output_activation: OutputActivation = "other"

        def call_model(*inputs: Tensor) -> list[Tensor]:
            output = model(tree.pack_sequence_as(sample_inputs, inputs), training=False)
            if not tree.is_nested(output):
                self.output_activation = _find_activation(output)
            return list(map(_find_kernel_input, inputs))

        specs = [tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in tree.flatten(sample_inputs)]
        self._function = tf.function(call_model, autograph=False).get_concrete_function(*specs)

    def compute_kernel_input(self, inputs: Sequence[Array], input_index: int) -> Array:
        with translate_errors():
            return np.asarray(self._function(*map(tf.constant, inputs))[input_index])


def _find_activation(tensor: Tensor) -> OutputActivation:
    op = tensor.op
    if op.type in _LAYOUT_OPS or op.type == "Mean":
        return _find_activation(op.inputs[0])
    if op.type in ("Sigmoid", "Softmax"):
        return "sigmoid" if op.type == "Sigmoid" else "softmax"
    if op.type in ("Add", "AddV2", "BiasAdd"):
        # A constant offset means that the model already converts to the label's units.
        has_offset = any(tf.get_static_value(term) is not None for term in op.inputs)
        is_linear = not has_offset and "linear" in map(_find_activation, op.inputs)
        return "linear" if is_linear else "other"
    return "linear" if op.type in _LINEAR_OPS else "other"


def _find_kernel_input(placeholder: Tensor) -> Tensor:
    """Returns the first tensor derived from `placeholder` that enters a kernel or a subgraph."""
    derived_ops = {placeholder.op.name}
    for op in placeholder.graph.get_operations():  # in topological order
        derived_inputs = [tensor for tensor in op.inputs if tensor.op.name in derived_ops]
        if derived_inputs and op.type in _PREPROCESSING_END_OPS:
            return derived_inputs[0] if derived_inputs[0].dtype.is_floating else placeholder
        if derived_inputs and op.type not in _SHAPE_OPS:
            derived_ops.add(op.name)
    return placeholder
