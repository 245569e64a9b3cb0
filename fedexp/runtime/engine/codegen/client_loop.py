"""Traces the loop over a block's clients. Within a span, XLA compiles that loop too."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from fedexp.backends.tensorflow.tensor_conversion import get_tensor_specs
from fedexp.backends.tensorflow.xla import round_up_to_bucket, run_in_xla
from fedexp.compiler.stages import Leaf, Stage, Step
from fedexp.core.client_store import BatchSchedule
from fedexp.core.types.values import Leaves, Tensor
from fedexp.runtime.engine.codegen.batch_gathering import ClientBatches
from fedexp.runtime.engine.codegen.batch_loops import assert_valid_labels, trace_loop
from fedexp.runtime.engine.codegen.boxing import get_column_spec
from fedexp.runtime.engine.codegen.client_group_step import ClientGroupStep
from fedexp.runtime.engine.codegen.lanes import Lanes, SingleLane, VectorLanes
from fedexp.runtime.engine.codegen.step_tracer import StepTracer
from fedexp.runtime.engine.planning.lowering import Lowering, StageAnalysis

_SCHEDULE_BUCKETS = 4 ** np.arange(7, 16, dtype=np.int32)  # XLA compiles once for each length


@dataclass(frozen=True)
class BlockArguments:
    """The arguments of a block function. `inputs` has a column for each leaf that varies."""

    client_count: Tensor
    inputs: Mapping[Leaf, Tensor]
    schedules: Mapping[Step, BatchSchedule]
    store_columns: Mapping[Step, Leaves]

    def slice_clients(self, start: Tensor, size: int) -> Self:
        """Returns up to `size` clients from index `start`, with columns padded to `size`."""
        indices = start + tf.range(size + 1)
        client_indices = tf.minimum(indices[:-1], self.client_count - 1)
        offset_indices = tf.minimum(indices, self.client_count)
        return replace(
            self,
            client_count=tf.minimum(self.client_count - start, size),
            inputs={
                leaf: tf.gather(tensor, client_indices) if leaf.varies else tensor
                for leaf, tensor in self.inputs.items()
            },
            schedules={
                read: s._replace(client_offsets=tf.gather(s.client_offsets, offset_indices))
                for read, s in self.schedules.items()
            },
        )


class BlockTotals(NamedTuple):
    states: list[Leaves]  # of each reducer
    label_checks: Leaves  # for each loop in a span, whether its labels were in range
    transfer_bytes: Tensor  # uploaded, and downloaded


LoopResult = tuple[BlockTotals, Leaves]  # the totals, and the clients' retained values


class ClientLoop:
    def __init__(
        self,
        stage: Stage,
        analysis: StageAnalysis,
        lowering: Lowering,
        chunk_sizes: Mapping[Step, int],
    ) -> None:
        self._stage, self._group_step = stage, ClientGroupStep(stage, analysis, lowering)
        self._group_size = analysis.get_group_size(lowering)
        self._span_size = analysis.get_span_size(lowering)
        # A span reads one batch at a time, so `chunk_sizes` only gives the median batch count.
        self._expects_single_batch = self._span_size > 0 and set(chunk_sizes.values()) == {1}
        self._chunk_sizes = dict.fromkeys(chunk_sizes, 1) if self._span_size else chunk_sizes
        self._span_loops = list(chunk_sizes) if self._span_size else []

    def trace_block(self, block: BlockArguments) -> LoopResult:
        """Traces the stage for every client of `block`."""
        zeros = [
            a.reducer.zero([block.inputs[leaf] for leaf in a.fixed])
            for a in self._stage.aggregations
        ]
        label_checks = [tf.constant(True)] * len(self._span_loops)
        totals = BlockTotals(zeros, label_checks, tf.zeros(2, tf.int64))
        if not self._span_size:
            return self._trace_groups(block, block.client_count, totals)
        schedules = {read: _pad_schedule(read, s) for read, s in block.schedules.items()}
        block = replace(block, schedules=schedules)
        totals, retained = self._trace_strided_loop(
            self._trace_span, self._span_size, block, block.client_count, totals
        )
        for step, are_labels_valid in zip(self._span_loops, totals.label_checks, strict=True):
            assert_valid_labels(step, are_labels_valid)  # XLA ignores an assertion
        return totals, retained

    def _trace_span(self, block: BlockArguments, start: Tensor, totals: BlockTotals) -> LoopResult:
        span = block.slice_clients(start, self._span_size)
        return run_in_xla(partial(self._trace_groups, span, self._span_size, totals))

    def _trace_groups(
        self, block: BlockArguments, column_length: Tensor, totals: BlockTotals
    ) -> LoopResult:
        return self._trace_strided_loop(
            self._trace_group, self._group_size, block, column_length, totals
        )

    def _trace_group(self, block: BlockArguments, start: Tensor, totals: BlockTotals) -> LoopResult:
        lanes = self._create_lanes(start, block.client_count)
        sequences = {
            read.results[0]: ClientBatches.from_schedule(
                read.op, block.store_columns[read], schedule, lanes.client_index
            )
            for read, schedule in block.schedules.items()
        }
        active_count = tf.cast(tf.minimum(block.client_count - start, self._group_size), tf.int64)

        def trace_branch(has_single_batch: bool) -> LoopResult:
            tracer = StepTracer(lanes, block.inputs, sequences, self._chunk_sizes, has_single_batch)
            result = self._group_step.trace_group(tracer, totals.states)
            pairs = zip(self._span_loops, totals.label_checks, strict=True)
            label_checks = [all_valid & tracer.label_checks[step] for step, all_valid in pairs]
            group_bytes = tf.stack([active_count * result.upload_bytes, tracer.download_bytes])
            transfer_bytes = totals.transfer_bytes + group_bytes
            return BlockTotals(result.states, label_checks, transfer_bytes), result.retained

        if not self._expects_single_batch:
            return trace_branch(False)
        max_batch_count = tf.reduce_max([batches.count for batches in sequences.values()])
        branch_result: LoopResult = tf.cond(
            max_batch_count > 1, partial(trace_branch, False), partial(trace_branch, True)
        )
        return branch_result

    def _trace_strided_loop(
        self,
        trace_body: Callable[[BlockArguments, Tensor, BlockTotals], LoopResult],
        stride: int,
        block: BlockArguments,
        column_length: Tensor,
        totals: BlockTotals,
    ) -> LoopResult:
        """Applies `trace_body` to `stride` clients at a time.

        The columns of retained values are padded to `column_length`.
        """

        def run_iteration(start: Tensor, carry: Leaves) -> Leaves:
            next_totals, retained = trace_body(block, start, carry[0])
            pairs = zip(carry[1], retained, strict=True)
            return [next_totals, [array.write(start // stride, value) for array, value in pairs]]

        stage, iteration_count = self._stage, -(-column_length // stride)
        lane_shape = [stride] if stride > 1 else []
        arrays = [
            tf.TensorArray(s.dtype, iteration_count, element_shape=[*lane_shape, *s.shape[1:]])
            for s in (get_column_spec(leaf.type) for leaf in stage.retained)
        ]
        shapes: Any = tf.nest.map_structure(lambda tensor: tensor.shape, totals)
        state_shapes = [
            [s.shape for s in get_tensor_specs(a.reducer.state_type)] for a in stage.aggregations
        ]
        invariants = [shapes._replace(states=state_shapes), [tf.TensorShape(None)] * len(arrays)]
        totals, arrays = trace_loop(
            block.client_count, run_iteration, [totals, arrays], invariants, stride
        )
        return totals, [x.concat()[:column_length] if stride > 1 else x.stack() for x in arrays]

    def _create_lanes(self, start: Tensor, client_count: Tensor) -> Lanes:
        if self._group_size == 1:
            return SingleLane(start)
        indices = start + tf.range(self._group_size)
        return VectorLanes(tf.minimum(indices, client_count - 1), indices < client_count)


def _pad_schedule(read: Step, schedule: BatchSchedule) -> BatchSchedule:
    """Zero-pads `schedule` to a bucket length. A lane without a batch then reads row 0."""
    length = round_up_to_bucket(_SCHEDULE_BUCKETS, tf.size(schedule.rows) + 1)

    def pad_vector(vector: Tensor) -> Tensor:
        return tf.pad(vector, [[0, length - tf.size(vector)]])

    return schedule._replace(
        rows=pad_vector(schedule.rows),
        batch_offsets=pad_vector(schedule.batch_offsets),
        keys=pad_vector(schedule.keys) if read.op.attributes.get("row_keys") else schedule.keys,
    )
