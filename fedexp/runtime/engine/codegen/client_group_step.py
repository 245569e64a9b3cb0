"""One iteration of a block's loop: the steps and the accumulation for one group of clients."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import tensorflow as tf

from fedexp.backends.tensorflow.xla import run_in_xla
from fedexp.compiler.stages import Stage, Step
from fedexp.core.types.values import Leaves, Tensor
from fedexp.runtime.engine.codegen.boxing import box_leaf
from fedexp.runtime.engine.codegen.step_tracer import StepTracer
from fedexp.runtime.engine.codegen.transfer_size import count_transfer_bytes
from fedexp.runtime.engine.planning.lowering import Lowering, StageAnalysis


class ClientGroupResult(NamedTuple):
    states: list[Leaves]  # of each reducer
    retained: Leaves
    upload_bytes: Tensor  # of one client


class ClientGroupStep:
    def __init__(self, stage: Stage, analysis: StageAnalysis, lowering: Lowering) -> None:
        self._stage, self._is_vectorized = stage, lowering is Lowering.VECTORIZED
        # The head ends with the last loop, and the tail is the steps after it.
        tail_start = max((stage.work.index(loop.reduce) + 1 for loop in analysis.loops), default=0)
        self._head, self._tail = stage.work[:tail_start], stage.work[tail_start:]
        # Outside XLA, each operation of the tail would write every lane's copy of the weights.
        is_in_span = analysis.get_span_size(lowering) > 0
        self._compiles_tail = self._is_vectorized and bool(analysis.loops) and not is_in_span

    def trace_group(self, tracer: StepTracer, states: list[Leaves]) -> ClientGroupResult:
        """Traces the stage for the clients of `tracer`, and accumulates them into `states`."""
        if tracer.has_single_batch:
            # The step after the loop computes the update, so the new weights are never stored.
            tracer.trace_steps([*self._head, *self._tail[:1]])
            tracer.materialize_values()
            return self._trace_tail(tracer, states, self._tail[1:])
        tracer.trace_steps(self._head)
        trace_tail = partial(self._trace_tail, tracer, states, self._tail)
        return run_in_xla(trace_tail) if self._compiles_tail else trace_tail()

    def _trace_tail(
        self, tracer: StepTracer, states: list[Leaves], steps: Sequence[Step]
    ) -> ClientGroupResult:
        stage = self._stage
        tracer.trace_steps(steps)
        sent_by_one_client = [
            tensor[0] if leaf.varies and self._is_vectorized else tensor
            for tensor, leaf in zip(tracer.get_tensors(stage.sent), stage.sent, strict=True)
        ]
        retained_types = (leaf.type for leaf in stage.retained)
        retained = list(map(box_leaf, tracer.get_tensors(stage.retained), retained_types))
        upload_bytes = tf.cast(count_transfer_bytes(sent_by_one_client), tf.int64)
        return ClientGroupResult(tracer.accumulate_clients(stage, states), retained, upload_bytes)
