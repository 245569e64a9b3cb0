"""Tracing and inspection of TensorFlow graphs."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import Any

import tensorflow as tf

from fedexp.backends.tensorflow.private_api import keep_functional_control_flow
from fedexp.core.types.values import Tensor


def trace_concrete_function(function: Callable[..., Any], specs: Sequence[Any]) -> Any:
    """Traces `function`, with its branches and loops in the form that every executor runs."""
    with keep_functional_control_flow():
        return tf.function(function, autograph=False).get_concrete_function(*specs)


def iterate_nodes(graph_def: Any) -> Iterator[Any]:
    """Yields the nodes of `graph_def`, and those of every function in its library."""
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def iterate_trace_nodes(traced: Any) -> Iterator[Any]:
    """Yields the nodes of the concrete function `traced`, and those of its callees."""
    return iterate_nodes(traced.graph.as_graph_def())


def get_live_operations(graph: Any) -> list[Any]:
    """Returns the operations of `graph` on which an output or a side effect depends, in order."""
    live_ops = {tensor.op for tensor in graph.outputs}
    for op in reversed(graph.get_operations()):
        if op in live_ops or op.op_def.is_stateful:
            live_ops.update([op, *(tensor.op for tensor in op.inputs)])
    return [op for op in graph.get_operations() if op in live_ops]


def calls_python(graph_def: Any) -> bool:
    return any("PyFunc" in node.op for node in iterate_nodes(graph_def))


def hash_graph(graph: Any) -> bytes:
    """Returns a digest of the operations and edges of `graph`, independent of their names."""
    operations = graph.get_operations()
    indices, digest = {op: index for index, op in enumerate(operations)}, hashlib.sha256()

    def get_edges(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
        return [(indices[tensor.op], tensor.value_index) for tensor in tensors]

    for op in operations:
        node = copy(op.node_def)
        node.ClearField("name")
        node.ClearField("input")
        digest.update(node.SerializeToString(deterministic=True))
        control_indices = [indices[control] for control in op.control_inputs]
        digest.update(repr((get_edges(op.inputs), control_indices)).encode())
    digest.update(repr((get_edges(graph.inputs), get_edges(graph.outputs))).encode())
    return digest.digest()
