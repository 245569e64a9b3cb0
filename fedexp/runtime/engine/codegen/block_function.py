"""The TensorFlow function that runs a stage's client steps and accumulation for one block."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any, NamedTuple

import tensorflow as tf

from fedexp.backends.tensorflow.function_calls import create_caller, serialize_first_call
from fedexp.backends.tensorflow.graphs import iterate_trace_nodes, trace_concrete_function
from fedexp.backends.tensorflow.private_api import create_cpu_tensor, is_xla_call
from fedexp.backends.tensorflow.tensor_conversion import get_tensor_spec, get_tensor_specs
from fedexp.compiler.stages import Stage, Step
from fedexp.core.client_store import BatchSchedule
from fedexp.core.types.values import Leaves, Tensor
from fedexp.runtime.engine.codegen.boxing import get_column_spec
from fedexp.runtime.engine.codegen.client_loop import BlockArguments, ClientLoop
from fedexp.runtime.engine.planning.lowering import Lowering, StageAnalysis, get_block_inputs
from fedexp.runtime.engine.rewrites.inlining import set_target_device


class BlockResult(NamedTuple):
    state: Leaves  # the concatenated states of the stage's reducers
    retained: Leaves  # a column for each leaf of `Stage.retained`
    transfer_bytes: Tensor  # uploaded, and downloaded


class BlockFunction:
    """A traced function that captures no data, so it serves every stage with an equal cache key.

    `chunk_sizes` has the number of batches per XLA call for each loop that is to be compiled.
    """

    def __init__(
        self,
        stage: Stage,
        analysis: StageAnalysis,
        lowering: Lowering,
        chunk_sizes: Mapping[Step, int],
        on_cpu: bool,
    ) -> None:
        self._reads, self._inputs = analysis.reads, get_block_inputs(stage)
        self._loop = ClientLoop(stage, analysis, lowering, chunk_sizes)
        self._state_leaf_count = sum(
            len(get_tensor_specs(a.reducer.state_type)) for a in stage.aggregations
        )
        with set_target_device(on_cpu):
            self._traced = trace_concrete_function(self._trace_block, self._get_input_specs())
        calls_xla = bool(chunk_sizes) or any(map(is_xla_call, iterate_trace_nodes(self._traced)))
        self._call = create_caller(self._traced, on_cpu=on_cpu, direct=calls_xla)
        if analysis.get_span_size(lowering):  # one worker compiles, and the others load the result
            self._call = serialize_first_call(self._call)
        functions = (function for step in stage.work for function in step.op.functions)
        self._has_stateful_random = any(function.has_stateful_random for function in functions)

    def __call__(
        self,
        client_count: int,
        inputs: Leaves,
        schedules: Sequence[BatchSchedule],
        store_columns: Leaves,
    ) -> BlockResult:
        """Runs one block.

        Args:
            client_count: The number of clients in the block.
            inputs: For each leaf of `get_block_inputs`, a column if it varies, or else a tensor.
            schedules: The block's schedule for each read.
            store_columns: The columns of each read's store, concatenated.
        """
        indices = [create_cpu_tensor(array, tf.int64) for array in chain(*schedules)]
        arguments = [create_cpu_tensor(client_count, tf.int32), *inputs, *indices, *store_columns]
        # Each device has its own copy of a seeded random kernel, and would repeat another's draws.
        with tf.device("CPU:0") if self._has_stateful_random else nullcontext():
            *outputs, transfer_bytes = self._call(arguments)
        split_index = self._state_leaf_count
        return BlockResult(outputs[:split_index], outputs[split_index:], transfer_bytes)

    def _get_input_specs(self) -> list[Any]:
        return [
            tf.TensorSpec((), tf.int32),
            *((get_column_spec if x.varies else get_tensor_spec)(x.type) for x in self._inputs),
            *[tf.TensorSpec([None], tf.int64)] * (len(BatchSchedule._fields) * len(self._reads)),
            *chain.from_iterable(map(_get_store_column_specs, self._reads)),
        ]

    def _trace_block(self, client_count: Tensor, *arguments: Tensor) -> BlockResult:
        remaining = iter(arguments)
        inputs = {leaf: next(remaining) for leaf in self._inputs}
        schedules = {
            read: BatchSchedule(*(next(remaining) for _ in BatchSchedule._fields))
            for read in self._reads
        }
        columns = {
            read: [next(remaining) for _ in _get_store_column_specs(read)] for read in self._reads
        }
        block = BlockArguments(client_count, inputs, schedules, columns)
        totals, retained = self._loop.trace_block(block)
        return BlockResult(list(chain(*totals.states)), retained, totals.transfer_bytes)


def _get_store_column_specs(read: Step) -> list[Any]:
    specs = get_tensor_specs(read.op.result.member.get_children()[0])
    return specs[:-1] if read.op.attributes.get("row_keys") else specs
