"""Copies the operations of a traced graph into the graph that is being traced."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from fedexp.backends.tensorflow.private_api import get_portable_attributes, import_functions
from fedexp.core.types.values import Leaves, Tensor

# Hints on a matrix product, which oneDNN's kernels reject.
_GRADIENT_HINTS = "grad_a", "grad_b", "grad_x", "grad_y"


class GraphCopy:
    """A copy in progress of `traced`, called with `arguments`.

    `copy[tensor]` is the tensor in the current graph for `tensor` of the source graph.
    """

    def __init__(self, traced: Any, arguments: Sequence[Tensor]) -> None:
        inputs = zip(traced.graph.inputs, [*arguments, *traced.captured_inputs], strict=True)
        self._tensors = {placeholder.name: tensor for placeholder, tensor in inputs}
        self._shared_values: dict[Hashable, Any] = {}
        self.checksums: Leaves = []  # the copy equals the source only if these are all finite
        import_functions(traced.graph)

    def __getitem__(self, tensor: Tensor) -> Tensor:
        return self._tensors[tensor.name]

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.name in self._tensors

    def require_finite(self, tensor: Tensor) -> None:
        """Adds the run-time precondition that `tensor` is finite. A sum is the cheapest test."""
        self.checksums.append(tf.reduce_sum(tensor))

    def set_outputs(self, op: Any, outputs: Leaves) -> None:
        for tensor, output in zip(op.outputs, outputs, strict=True):
            output.set_shape(tensor.shape)
            self._tensors[tensor.name] = output

    def get_inputs(self, op: Any) -> Leaves:
        return [self[tensor] for tensor in op.inputs]

    def get_or_create[Value](self, key: Hashable, create_value: Callable[[], Value]) -> Value:
        """Memoizes `create_value()` under `key`, for values that several operations share."""
        if key not in self._shared_values:
            self._shared_values[key] = create_value()
        value: Value = self._shared_values[key]
        return value


# Returns replacement outputs for an operation of the source graph, or `None` if it does not apply.
Rewrite = Callable[[Any, GraphCopy], Leaves | None]


def clone_operation(
    op: Any, inputs: Leaves, op_type: str = "", extra_dtypes: Sequence[Any] = (), **attributes: Any
) -> Leaves:
    """Adds a copy of `op` with `inputs` to the current graph, and returns its outputs.

    A different `op_type` may have additional outputs of `extra_dtypes`, and more `attributes`.
    """
    inherited = {k: v for k, v in get_portable_attributes(op).items() if k not in _GRADIENT_HINTS}
    dtypes = [*(tensor.dtype for tensor in op.outputs), *extra_dtypes]
    clone = tf.compat.v1.get_default_graph().create_op(
        op_type or op.type, inputs, dtypes, name=op.type, attrs=inherited | attributes
    )
    return list(clone.outputs)
