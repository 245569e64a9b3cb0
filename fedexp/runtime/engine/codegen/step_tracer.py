"""Traces a stage's steps for one group of clients."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from fedexp.backends.tensorflow.private_api import insert_optimization_barrier, is_tracing_for_xla
from fedexp.backends.tensorflow.tensor_conversion import assert_all, to_handle
from fedexp.compiler.stages import Leaf, Stage, Step
from fedexp.core.ir.local_evaluation import evaluate_operation
from fedexp.core.ir.program import OperationKind
from fedexp.core.types.values import Leaves, Tensor
from fedexp.runtime.engine.codegen.batch_gathering import ClientBatches
from fedexp.runtime.engine.codegen.batch_loops import (
    assert_valid_labels,
    reduce_in_graph,
    reduce_padded,
    reduce_single_batch,
    reduce_unpadded,
)
from fedexp.runtime.engine.codegen.boxing import unbox_leaf
from fedexp.runtime.engine.codegen.lanes import Lanes, VectorLanes
from fedexp.runtime.engine.codegen.transfer_size import count_transfer_bytes
from fedexp.runtime.engine.rewrites.inlining import inline_function


class StepTracer:
    """Holds the value of each leaf for the clients in `lanes`, while their steps are traced.

    Attributes:
        has_single_batch: Whether every lane has at most one batch.
        label_checks: For each loop inside a span, whether its labels were in range.
        download_bytes: The size of the slices that `federated_select` sent to these clients.
    """

    def __init__(
        self,
        lanes: Lanes,
        inputs: Mapping[Leaf, Tensor],
        sequences: Mapping[Leaf, ClientBatches],
        chunk_sizes: Mapping[Step, int],
        has_single_batch: bool,
    ) -> None:
        self._lanes, self._chunk_sizes = lanes, chunk_sizes
        self.has_single_batch = has_single_batch
        self.label_checks: dict[Step, Tensor] = {}
        self.download_bytes: Any = 0
        self._values: dict[Leaf, Any] = {
            leaf: unbox_leaf(tf.gather(x, lanes.client_index), leaf.type) if leaf.varies else x
            for leaf, x in inputs.items()
        }
        self._values.update(sequences)

    def get_tensors(self, leaves: Sequence[Leaf]) -> Leaves:
        values = (self._values[leaf] for leaf in leaves)
        return [x.to_handle() if isinstance(x, ClientBatches) else x for x in values]

    def trace_steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if step.op.kind is not OperationKind.READ_BATCHES:
                self._values.update(zip(step.results, self._trace_step(step), strict=True))

    def materialize_values(self) -> None:
        """Makes XLA store the current values, instead of recomputing them for each consumer."""
        for leaf, value in self._values.items():
            if leaf.varies and not isinstance(value, ClientBatches):
                self._values[leaf] = insert_optimization_barrier(value)

    def accumulate_clients(self, stage: Stage, states: list[Leaves]) -> list[Leaves]:
        """Returns `states`, one for each aggregation of `stage`, with these clients added."""
        return [
            self._lanes.accumulate_clients(
                aggregation.reducer,
                state,
                self.get_tensors(aggregation.sent),
                [leaf.varies for leaf in aggregation.sent],
                self.get_tensors(aggregation.fixed),
            )
            for aggregation, state in zip(stage.aggregations, states, strict=True)
        ]

    def _trace_step(self, step: Step) -> Leaves:
        op, source = step.op, self._values[step.inputs[0]] if step.inputs else None
        match op.kind:
            case OperationKind.CALL:
                function = partial(inline_function, op.functions[0])
                varies = [leaf.varies for leaf in step.inputs]
                return self._lanes.map_function(function, self.get_tensors(step.inputs), varies)
            case OperationKind.SELECT:
                return [self._trace_select(step)]
            case OperationKind.SEQUENCE_MAP if isinstance(source, ClientBatches):
                return [source.add_map(op.functions[0])]
            case OperationKind.SEQUENCE_REDUCE if isinstance(source, ClientBatches):
                return self._trace_reduce(step, source)
        return evaluate_operation(op, [self.get_tensors(leaves) for leaves in step.operands])

    def _trace_reduce(self, step: Step, batches: ClientBatches) -> Leaves:
        zero = self.get_tensors(step.operands[1])
        arguments = step, batches, zero, self.get_tensors(step.inputs[1 + len(zero) :])
        if step not in self._chunk_sizes:
            return reduce_in_graph(*arguments)
        chunk_size = self._chunk_sizes[step]
        if not step.op.attributes["masked"]:
            return reduce_unpadded(*arguments, chunk_size)
        if self.has_single_batch:
            assert isinstance(self._lanes, VectorLanes)
            final_state, are_labels_valid = reduce_single_batch(*arguments, self._lanes)
        else:
            final_state, are_labels_valid = reduce_padded(*arguments, self._lanes, chunk_size)
        if is_tracing_for_xla():
            self.label_checks[step] = are_labels_valid
        else:
            assert_valid_labels(step, are_labels_valid)
        return final_state

    def _trace_select(self, step: Step) -> Tensor:
        keys, max_key, *table = self.get_tensors(step.inputs)
        assert_all(
            (keys >= 0) & (keys <= max_key), "A key of federated_select is not in [0, max_key]."
        )
        select_slice, key_dataset = step.op.functions[0], tf.data.Dataset.from_tensor_slices(keys)
        slices = key_dataset.map(lambda key: tuple(select_slice([*table, key])))
        self.download_bytes += slices.reduce(
            tf.zeros((), tf.int64), lambda total, leaves: total + count_transfer_bytes(leaves)
        )
        return to_handle(slices)
