"""Traces a `sequence_reduce` over a client's batches, as a plain graph or compiled by XLA."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from fedexp.backends.tensorflow.tensor_conversion import assert_all, get_tensor_specs
from fedexp.compiler.stages import Step
from fedexp.core.ir.local_evaluation import build_step_arguments
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.types.values import Leaves, Tensor
from fedexp.runtime.compilation_cache import get_or_compile
from fedexp.runtime.engine.codegen.batch_gathering import ClientBatches
from fedexp.runtime.engine.codegen.lanes import Lanes, SingleLane, VectorLanes
from fedexp.runtime.engine.rewrites.inlining import (
    GRAPH_REWRITES,
    XLA_REWRITES,
    inline_function,
    inline_speculatively,
    inline_verbatim,
    is_targeting_cpu,
    select_outputs,
)
from fedexp.runtime.engine.rewrites.sparse_updates import prepare_sparse_updates


def trace_loop(
    count: Tensor,
    body: Callable[[Tensor, Leaves], Leaves],
    state: Leaves,
    shape_invariants: Sequence[Tensor] | None = None,
    stride: int = 1,
) -> Leaves:
    """Traces `for i in range(0, count, stride): state = body(i, state)` as a sequential loop."""
    invariants = None if shape_invariants is None else (tf.TensorShape(()), list(shape_invariants))
    _, final_state = tf.while_loop(
        lambda index, _: index < count,
        lambda index, loop_state: (index + stride, body(index, list(loop_state))),
        (tf.zeros((), count.dtype), state),
        shape_invariants=invariants,
        parallel_iterations=1,
    )
    return list(final_state)


def reduce_in_graph(step: Step, batches: ClientBatches, zero: Leaves, context: Leaves) -> Leaves:
    """Traces the loop as a plain graph, and returns its final state.

    If a rewrite's run-time precondition fails in any step, the whole loop runs again without
    rewrites. A branch in each step would be slower, and could not undo an in-place update.
    """
    function = step.op.functions[0]
    initial_state, rewrite_table_update = prepare_sparse_updates(function, zero)
    rewrites, shapes = [rewrite_table_update, *GRAPH_REWRITES], _get_state_shapes(step)
    is_speculative = False

    def run_rewritten_step(index: Tensor, carry: Leaves) -> Leaves:
        nonlocal is_speculative
        *state, all_valid = carry
        arguments = build_step_arguments(step.op, state, batches.gather_batch(index), context)
        state, is_valid = inline_speculatively(function, arguments, rewrites)
        is_speculative = is_valid is not None
        return [*state, all_valid & is_valid if is_speculative else all_valid]

    def run_verbatim_step(index: Tensor, state: Leaves) -> Leaves:
        arguments = build_step_arguments(step.op, state, batches.gather_batch(index), context)
        return inline_verbatim(function, arguments)

    carry, carry_shapes = [*initial_state, tf.constant(True)], [*shapes, tf.TensorShape(())]
    *final_state, all_valid = trace_loop(batches.count, run_rewritten_step, carry, carry_shapes)
    if not is_speculative:
        return final_state
    rerun_loop = partial(trace_loop, batches.count, run_verbatim_step, zero, shapes)
    return select_outputs(all_valid, final_state, rerun_loop)


def reduce_padded(
    step: Step, batches: ClientBatches, zero: Leaves, context: Leaves, lanes: Lanes, chunk_size: int
) -> tuple[Leaves, Tensor]:
    """Traces the loop with one XLA call for each `chunk_size` padded batches.

    Returns:
        The final state, and a boolean scalar that is true if all labels were in range.
    """
    run_chunk = _get_chunk_function(step, lanes.client_index.shape.num_elements(), chunk_size)
    state_varies = [True] * len(zero)

    def run_next_chunk(start_step: Tensor, carry: Leaves) -> Leaves:
        leaves, row_mask, step_mask = batches.gather_chunk(start_step, chunk_size)
        return list(run_chunk(carry, state_varies, leaves, context, [row_mask], step_mask))

    carry = [*_broadcast_zero(step, zero, lanes), tf.constant(True)]
    step_count = tf.reduce_max(batches.count)
    *final_state, are_labels_valid = trace_loop(step_count, run_next_chunk, carry, None, chunk_size)
    return final_state, are_labels_valid


def reduce_single_batch(
    step: Step, batches: ClientBatches, zero: Leaves, context: Leaves, lanes: VectorLanes
) -> tuple[Leaves, Tensor]:
    """Like `reduce_padded`, for lanes that have at most one batch each.

    The lanes share their initial weights, so their matrix products become a single one.
    """
    lane_state = _broadcast_zero(step, zero, lanes)
    leaves, row_mask, step_mask = batches.gather_chunk(0, 1)
    state = [lanes.broadcast_sources.get(leaf.ref(), leaf) for leaf in lane_state]
    state_varies = [leaf is source for leaf, source in zip(lane_state, state, strict=True)]
    run_chunk = _get_chunk_function(step, lanes.client_index.shape.num_elements(), 1)
    *final_state, are_labels_valid = run_chunk(
        [*state, tf.constant(True)], state_varies, leaves, context, [row_mask], step_mask
    )
    return final_state, are_labels_valid


def reduce_unpadded(
    step: Step, batches: ClientBatches, zero: Leaves, context: Leaves, chunk_size: int
) -> Leaves:
    """Traces the loop for a step that takes no mask, and returns its final state.

    XLA runs consecutive full batches. A plain graph runs each short batch, and repeats batches
    that had an index out of range, so that TensorFlow reports the error.
    """
    run_chunk, state_varies = _get_chunk_function(step, 1, chunk_size), [True] * len(zero)

    def run_next_steps(start_step: Tensor, state: Leaves) -> tuple[Tensor, Leaves]:
        is_full = batches.are_full(start_step + tf.range(chunk_size, dtype=tf.int64))
        full_prefix = tf.math.cumprod(tf.cast(is_full, tf.int64))

        def run_compiled_steps() -> Leaves:
            leaves, mask = batches.gather_chunk(start_step, chunk_size).batches, full_prefix > 0
            carry = [*state, tf.constant(True)]
            return list(run_chunk(carry, state_varies, leaves, context, [], mask))

        def run_graph_step() -> Leaves:
            batch = batches.gather_batch(start_step)
            arguments = build_step_arguments(step.op, state, batch, context)
            return inline_function(step.op.functions[0], arguments, GRAPH_REWRITES)

        *next_state, is_valid = tf.cond(is_full[0], run_compiled_steps, lambda: [*state, False])
        return tf.cond(  # type: ignore[no-any-return]
            is_valid,
            lambda: (start_step + tf.reduce_sum(full_prefix), next_state),
            lambda: (start_step + 1, run_graph_step()),
        )

    _, final_state = tf.while_loop(
        lambda start_step, _: start_step < batches.count,
        run_next_steps,
        (tf.zeros((), tf.int64), zero),
        shape_invariants=(tf.TensorShape(()), _get_state_shapes(step)),
        parallel_iterations=1,
    )
    return list(final_state)


def assert_valid_labels(step: Step, are_labels_valid: Tensor) -> None:
    name = step.op.functions[0].name
    assert_all(
        are_labels_valid, f"{name} received a label value outside the valid range of classes."
    )


def _get_state_shapes(step: Step) -> list[Any]:
    return [spec.shape for spec in get_tensor_specs(step.op.result.type)]


def _broadcast_zero(step: Step, zero: Leaves, lanes: Lanes) -> Leaves:
    pairs = zip(zero, step.operands[1], strict=True)
    return [tensor if leaf.varies else lanes.broadcast_tensor(tensor) for tensor, leaf in pairs]


def _get_chunk_function(step: Step, group_size: int, chunk_size: int) -> Any:
    function = step.op.functions[0]
    context_varies = tuple(leaf.varies for leaves in step.operands[2:] for leaf in leaves)
    settings = context_varies, group_size, chunk_size
    key = function.cache_key, settings, is_targeting_cpu()
    return get_or_compile(key, partial(_build_chunk_function, function, *settings))


def _build_chunk_function(
    function: LocalFunction, context_varies: Sequence[bool], group_size: int, chunk_size: int
) -> Any:
    """Returns an XLA function that applies the step `function` to each batch of a chunk.

    It captures nothing, so stages that differ only after their loop share one compilation.
    """

    def run_guarded_step(arguments: Leaves) -> Leaves:
        guards = [tf.constant(True)]
        return [*inline_function(function, arguments, XLA_REWRITES, guards), tf.reduce_all(guards)]

    def run_chunk(
        initial_carry: Leaves,
        state_varies: list[bool],
        batches: Leaves,
        context: Leaves,
        row_masks: Leaves,  # empty if the step takes no mask
        step_mask: Tensor,
    ) -> Leaves:
        lanes: Lanes = (
            SingleLane(0) if group_size == 1 else VectorLanes(tf.range(group_size), step_mask[0])
        )
        varies = [*state_varies, *[True] * len(batches), *context_varies, *[True] * len(row_masks)]

        def run_step(index: Tensor, carry: Leaves) -> Leaves:
            *state, all_valid = carry
            batch, row_mask = ([x[index] for x in leaves] for leaves in (batches, row_masks))
            arguments = [*state, *batch, *context, *row_mask]
            *updated_state, is_valid = lanes.map_function(run_guarded_step, arguments, varies)
            pairs = zip(updated_state, state, strict=True)
            next_state = [lanes.select_active(step_mask[index], *pair) for pair in pairs]
            return [*next_state, all_valid & tf.reduce_all(is_valid | ~step_mask[index])]

        if chunk_size == 1:
            return run_step(0, initial_carry)
        step_count = tf.reduce_max(tf.reduce_sum(tf.cast(step_mask, tf.int32), axis=0))
        return trace_loop(step_count, run_step, initial_carry)

    return tf.function(run_chunk, jit_compile=True, autograph=False)
