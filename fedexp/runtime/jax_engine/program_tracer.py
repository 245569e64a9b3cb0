"""Traces all stages of a program as one JAX function: lanes by `vmap`, and groups by `scan`."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from fedexp.backends.jax.assertions import collect_assertions
from fedexp.compiler.reducers import ElementwiseReducer
from fedexp.compiler.stages import Aggregation, Leaf, Stage, Step
from fedexp.core.ir.program import OperationKind
from fedexp.core.types.values import Leaves, Tensor
from fedexp.runtime.jax_engine.cohort_layout import CohortLayout
from fedexp.runtime.jax_engine.device_batches import BatchTable, LaneBatches, gather_batch
from fedexp.runtime.jax_engine.device_set import CLIENT_AXIS, DeviceSet
from fedexp.runtime.jax_engine.program_analysis import ProgramAnalysis

Values = dict[Leaf, Tensor]


class ProgramInputs(NamedTuple):
    """The arguments of the traced function. A value that varies has a leading axis of lanes.

    Attributes:
        values: Those of the analysis's parameters, and then of its constants.
        is_active: Whether each lane holds a client.
        tables: The batches of each read.
        lane_batches: For each read, which of those batches each lane has.
    """

    values: Leaves
    is_active: Tensor
    tables: list[BatchTable]
    lane_batches: list[LaneBatches]


class _LaneInputs(NamedTuple):
    values: Leaves
    is_active: Tensor
    batches: list[LaneBatches]


class ProgramTracer:
    """XLA cannot raise, so assertions become an error code: 0, or 1 + an index into `messages`.

    Args:
        analysis: The program.
        layout: How the lanes are divided into devices and groups.
        devices: Their `matmul_precision` applies only to the steps over batches.
        client_count: The exact cohort size, which only `federated_collect` needs.
    """

    def __init__(
        self,
        analysis: ProgramAnalysis,
        layout: CohortLayout,
        devices: DeviceSet,
        client_count: int | None,
    ) -> None:
        self._analysis, self._layout, self._devices = analysis, layout, devices
        self._client_count = client_count
        self._read_indices = {source.read: index for index, source in enumerate(analysis.reads)}
        self.messages: list[str] = []

    def trace_program(self, inputs: ProgramInputs) -> tuple[Values, Tensor]:
        """Returns the value of each leaf outside the lanes, and the error code."""
        analysis = self._analysis
        leaves = [*analysis.parameters, *analysis.device_constants]
        values = dict(zip(leaves, inputs.values, strict=True))

        def run_stages() -> Tensor:
            error_code = jnp.int32(0)
            for stage in analysis.plan.stages:
                for step in stage.prepare:
                    if step.op.kind is OperationKind.CALL:
                        _run_call(step, values)
                if stage.work or stage.aggregations:
                    error_code = jnp.maximum(error_code, self._run_clients(stage, values, inputs))
            return error_code

        error_codes = self._call_checked(run_stages)
        return values, jnp.maximum(*error_codes)

    def _call_checked[Result](self, function: Callable[[], Result]) -> tuple[Result, Tensor]:
        """Returns the result of `function`, and the error code of its assertions."""
        result, flags = collect_assertions(function)
        error_code = jnp.int32(0)
        for message, has_passed in reversed(flags.items()):
            if message not in self.messages:
                self.messages.append(message)
            error_code = jnp.where(has_passed, error_code, self.messages.index(message) + 1)
        return result, error_code

    def _run_clients(self, stage: Stage, values: Values, inputs: ProgramInputs) -> Tensor:
        """Adds the stage's aggregates and retained leaves to `values`. Returns the error code."""
        collects = [a for a in stage.aggregations if a.op.attributes.get("collects")]
        reductions = [a for a in stage.aggregations if a not in collects]
        outputs = [*stage.retained, *(leaf for a in collects for leaf in a.sent)]
        shared = [leaf for leaf in values if not leaf.varies]
        varying = [leaf for leaf in values if leaf.varies]

        def run_device(shared_values: Leaves, tables: list[BatchTable], lanes: _LaneInputs) -> Any:
            context = dict(zip(shared, shared_values, strict=True))

            def run_group(states: list[Leaves], group: _LaneInputs) -> Any:
                max_counts = [jnp.max(batches.batch_count) for batches in group.batches]

                def run_lane(lane: _LaneInputs) -> Any:
                    lane_values = context | dict(zip(varying, lane.values, strict=True))
                    run = partial(self._run_work, stage, lane_values, tables, lane, max_counts)
                    error_code = jnp.where(lane.is_active, jnp.maximum(*self._call_checked(run)), 0)
                    sent = [[lane_values[leaf] for leaf in a.sent] for a in reductions]
                    return sent, [lane_values[leaf] for leaf in outputs], error_code

                sent, lane_outputs, lane_errors = jax.vmap(run_lane)(group)
                accumulated = [
                    self._accumulate_group(a, state, lane_sent, group.is_active, context)
                    for a, state, lane_sent in zip(reductions, states, sent, strict=True)
                ]
                codes = [jnp.max(lane_errors), *(code for _, code in accumulated)]
                return [s for s, _ in accumulated], (lane_outputs, reduce(jnp.maximum, codes))

            zeros, zero_error = self._call_checked(
                lambda: [a.reducer.zero([context[leaf] for leaf in a.fixed]) for a in reductions]
            )
            group_shape = self._layout.group_count, self._layout.group_size
            groups = jax.tree.map(lambda x: x.reshape(*group_shape, *x.shape[1:]), lanes)
            states, (stacked, errors) = jax.lax.scan(run_group, zeros, groups)
            lane_outputs = [jax.lax.collapse(output, 0, 2) for output in stacked]
            errors = jnp.maximum(errors, zero_error)
            return jax.tree.map(lambda state: state[None], states), lane_outputs, errors

        lanes = _LaneInputs([values[x] for x in varying], inputs.is_active, inputs.lane_batches)
        device_states, lane_outputs, errors = self._shard_over_devices(run_device)(
            [values[leaf] for leaf in shared], inputs.tables, lanes
        )
        stacked_outputs = dict(zip(outputs, lane_outputs, strict=True))
        values.update((leaf, stacked_outputs[leaf]) for leaf in stage.retained)
        for aggregation in collects:
            collected = (stacked_outputs[leaf][: self._client_count] for leaf in aggregation.sent)
            values.update(zip(aggregation.results, collected, strict=True))
        for aggregation, stacked_state in zip(reductions, device_states, strict=True):
            reducer, fixed = aggregation.reducer, [values[leaf] for leaf in aggregation.fixed]
            states = ([x[i] for x in stacked_state] for i in range(self._layout.device_count))
            state = reduce(partial(reducer.merge, fixed=fixed), states)
            values.update(zip(aggregation.results, reducer.report(state), strict=True))
        return jnp.max(errors)

    def _shard_over_devices(self, run_device: Callable[..., Any]) -> Callable[..., Any]:
        if self._layout.device_count == 1:
            return run_device
        replicated, sharded = PartitionSpec(), PartitionSpec(CLIENT_AXIS)
        in_specs = replicated, replicated, sharded
        sharded_function: Callable[..., Any] = jax.shard_map(
            run_device,
            mesh=self._devices.mesh,
            in_specs=in_specs,
            out_specs=sharded,
            check_vma=False,
        )
        return sharded_function

    def _run_work(
        self,
        stage: Stage,
        values: Values,
        tables: Sequence[BatchTable],
        lane: _LaneInputs,
        max_counts: Sequence[Tensor],
    ) -> Tensor:
        """Runs one lane's steps, and returns the error code of its loops."""
        error_code = jnp.int32(0)
        for step in stage.work:
            if step.op.kind is OperationKind.CALL:
                _run_call(step, values)
            elif step.op.kind is OperationKind.SEQUENCE_REDUCE:
                index = self._read_indices[self._analysis.sources[step.inputs[0]].read]
                loop_error = self._run_loop(
                    step, values, tables[index], lane.batches[index], max_counts[index]
                )
                error_code = jnp.maximum(error_code, loop_error)
        return error_code

    def _run_loop(
        self, step: Step, values: Values, table: BatchTable, batches: LaneBatches, max_count: Tensor
    ) -> Tensor:
        """Runs `max_count` iterations. Those past the lane's own batches change nothing."""
        source = self._analysis.sources[step.inputs[0]]
        static_count = source.static_batch_count
        context = [values[leaf] for operand in step.operands[2:] for leaf in operand]

        def run_iteration(index: Tensor, carry: tuple[Leaves, Tensor]) -> tuple[Leaves, Tensor]:
            state, error_code = carry

            def run_step() -> Leaves:
                batch, mask = gather_batch(source, table, batches.start + index)
                masks = [mask] if step.op.attributes["masked"] else []
                with jax.default_matmul_precision(self._devices.matmul_precision):
                    return list(step.op.functions[0].body([*state, *batch, *context, *masks]))

            next_state, step_error = self._call_checked(run_step)
            next_carry = next_state, jnp.maximum(error_code, step_error)
            if static_count is not None:
                return next_carry
            return _select_tree(index < batches.batch_count, next_carry, carry)

        initial = [values[leaf] for leaf in step.operands[1]], jnp.int32(0)
        bound = max_count if static_count is None else static_count
        state, error_code = jax.lax.fori_loop(0, bound, run_iteration, initial)
        values.update(zip(step.results, state, strict=True))
        return error_code

    def _accumulate_group(
        self,
        aggregation: Aggregation,
        state: Leaves,
        sent: Leaves,
        is_active: Tensor,
        context: Values,
    ) -> tuple[Leaves, Tensor]:
        """Adds the active lanes of `sent` to `state`. Also returns the error code."""
        reducer, fixed = aggregation.reducer, [context[leaf] for leaf in aggregation.fixed]

        def to_lane_state(lane_sent: Leaves, is_lane_active: Tensor) -> Leaves:
            assert isinstance(reducer, ElementwiseReducer)
            lane_state = reducer.to_state(lane_sent, fixed)
            return _select_tree(is_lane_active, lane_state, reducer.zero(fixed))

        def accumulate_lane(state: Leaves, lane: tuple[Leaves, Tensor]) -> tuple[Leaves, Tensor]:
            accumulated = self._call_checked(lambda: reducer.accumulate(state, lane[0], fixed))
            return _select_tree(lane[1], accumulated, (state, jnp.int32(0)))

        if isinstance(reducer, ElementwiseReducer) and reducer.can_reduce_client_axis:
            lane_states = jax.vmap(to_lane_state)(sent, is_active)
            group_state = list(map(reducer.reduce_client_axis, lane_states))
            return reducer.merge(state, group_state, fixed), jnp.int32(0)
        state, error_codes = jax.lax.scan(accumulate_lane, state, (sent, is_active))
        return state, jnp.max(error_codes)


def _run_call(step: Step, values: Values) -> None:
    """Runs the Python body, so that JAX sees its captured arrays, such as frozen weights."""
    results = step.op.functions[0].body([values[leaf] for leaf in step.inputs])
    values.update(zip(step.results, results, strict=True))


def _select_tree[Tree](condition: Tensor, if_true: Tree, if_false: Tree) -> Tree:
    selected: Tree = jax.tree.map(partial(jnp.where, condition), if_true, if_false)
    return selected
