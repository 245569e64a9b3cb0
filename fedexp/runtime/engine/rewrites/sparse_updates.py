"""Rewrites plain SGD on an embedding table to update, in place, only the rows that were read."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fedexp.backends.tensorflow.graphs import get_live_operations
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.types.values import Leaves, Tensor
from fedexp.runtime.engine.rewrites.graph_copy import GraphCopy, Rewrite


def prepare_sparse_updates(step: LocalFunction, zero: Leaves) -> tuple[Leaves, Rewrite]:
    """Prepares a loop over `step` that starts from the state `zero`.

    Returns:
        `zero` with a private copy of each table, and the rewrite that updates the copies in place.
    """
    graph = step.traced.graph
    live_ops = set(get_live_operations(graph))
    state_pairs = zip(graph.inputs, graph.outputs, strict=False)
    update_ops = [_find_table_update(*pair, live_ops) for pair in state_pairs]

    def rewrite_table_update(op: Any, copy: GraphCopy) -> Leaves | None:
        if op not in update_ops:
            return None
        table, (rate, dense_gradient) = op.inputs[0], op.inputs[1].op.inputs
        row_gradients, row_indices, _ = copy.get_inputs(dense_gradient.op)
        readers = (reader for reader in _get_live_consumers(table, live_ops) if reader is not op)
        with tf.control_dependencies([copy[reader.outputs[0]] for reader in readers]):
            row_indices, row_updates = tf.cast(row_indices, tf.int32), copy[rate] * row_gradients
            return [tf.raw_ops.InplaceAdd(x=copy[table], i=row_indices, v=row_updates)]

    pairs = zip(zero, update_ops, strict=False)
    initial_state = [tf.raw_ops.DeepCopy(x=leaf) if op else leaf for leaf, op in pairs]
    return initial_state, rewrite_table_update


def _find_table_update(table: Tensor, output: Tensor, live_ops: set[Any]) -> Any:
    """Returns the addition in `output = table + rate * gather_gradient`, or `None`.

    It is also `None` if an in-place update would be visible to another operation.
    """
    while output.op.type == "Identity" and len(output.op.inputs[0].consumers()) == 1:
        output = output.op.inputs[0]
    addition = output.op
    if addition.type != "AddV2" or (scaling := addition.inputs[1].op).type != "Mul":
        return None
    rate, gradient = scaling.inputs
    if addition.inputs[0] is not table or gradient.op.type != "UnsortedSegmentSum":
        return None
    readers = [op for op in _get_live_consumers(table, live_ops) if op is not addition]
    row_indices = gradient.op.inputs[1]
    # A gather with the same indices has checked that these rows exist.
    is_range_checked = row_indices.op.type == "Reshape" and any(
        _is_row_gather(op) and op.inputs[1] is row_indices.op.inputs[0] for op in readers
    )
    # The update waits for the readers, so they must be copied before it.
    get_position = table.graph.get_operations().index
    are_reads_earlier = all(
        op.type in ("GatherV2", "Shape") and get_position(op) < get_position(addition)
        for op in readers
    )
    has_supported_shapes = (
        rate.shape.rank == 0
        and row_indices.shape.rank == 1
        and table.shape.is_fully_defined()
        and table.shape == gradient.shape
    )
    # In half precision, adding a repeated row's terms one at a time would round them away.
    is_full_precision = table.dtype in (tf.float32, tf.float64)
    is_safe = is_range_checked and are_reads_earlier and has_supported_shapes and is_full_precision
    return addition if is_safe else None


def _is_row_gather(op: Any) -> bool:
    if op.type != "GatherV2":
        return False
    return bool(op.get_attr("batch_dims") == 0 and tf.get_static_value(op.inputs[2]) == 0)


def _get_live_consumers(tensor: Tensor, live_ops: set[Any]) -> Sequence[Any]:
    return [op for op in tensor.consumers() if op in live_ops]
