"""Serializes a local function as a `GraphDef` that any process can run."""

import hashlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fedexp.backends.tensorflow.graphs import calls_python, iterate_nodes
from fedexp.backends.tensorflow.private_api import register_function
from fedexp.core.errors import UsageError
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.types.definitions import FunctionType
from fedexp.core.types.values import Leaves, Tensor


def serialize_graph(function: LocalFunction) -> tuple[bytes, list[str], list[str], Leaves]:
    """Returns the graph of `function`, its input names, its output names, and its captures."""
    graph = function.traced.graph
    graph_def = graph.as_graph_def()
    if calls_python(graph_def):
        raise UsageError(f"{function.name} calls back into Python, so it cannot be saved.")
    if any(tensor.dtype == tf.variant for tensor in function.traced.captured_inputs):
        raise UsageError(f"{function.name} uses a dataset from outside, so it cannot be saved.")
    _rename_functions(graph_def)
    inputs, outputs = ([tensor.name for tensor in side] for side in (graph.inputs, graph.outputs))
    return graph_def.SerializeToString(), inputs, outputs, function.traced.captured_inputs


def deserialize_graph(
    name: str,
    signature: FunctionType,
    graph: bytes,
    inputs: Sequence[str],
    outputs: Sequence[str],
    captured: Leaves,
) -> LocalFunction:
    """Returns the local function for the results of `serialize_graph`."""
    graph_def = tf.compat.v1.GraphDef.FromString(graph)
    for function in graph_def.library.function:
        register_function(function)
    # Placeholders that remained would become unfed operations of the new function.
    placeholder_names = {name.partition(":")[0] for name in inputs}
    nodes = [node for node in graph_def.node if node.name not in placeholder_names]
    used_names = {name for node in nodes for name in node.input}
    graph_def.ClearField("node")
    graph_def.node.extend(nodes)

    def import_graph(*leaves: Tensor) -> Leaves:
        arguments = zip(inputs, (*leaves, *map(tf.identity, captured)), strict=True)
        feeds = {name: tensor for name, tensor in arguments if name.partition(":")[0] in used_names}
        return list(tf.graph_util.import_graph_def(graph_def, feeds, outputs) or ())

    def call_graph(leaves: Sequence[Tensor]) -> Leaves:
        if tf.executing_eagerly():
            return list(tf.function(import_graph, autograph=False)(*leaves))
        return import_graph(*leaves)

    return LocalFunction(name, signature, call_graph)


def _rename_functions(graph_def: Any) -> None:
    """Appends a hash to each function's name, which TensorFlow makes unique only per process."""
    suffix = hashlib.sha256(graph_def.SerializeToString(deterministic=True)).hexdigest()[:12]
    signatures = [function.signature for function in graph_def.library.function]
    new_names = {signature.name: f"{signature.name}_{suffix}" for signature in signatures}
    for signature in signatures:
        signature.name = new_names[signature.name]
    for node in iterate_nodes(graph_def):
        node.op = new_names.get(node.op, node.op)
        for value in node.attr.values():
            for reference in (value.func, *value.list.func):
                if reference.name in new_names:
                    reference.name = new_names[reference.name]
