"""Runs a stage's client work: partitions the cohort, runs the blocks, and merges their states."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fedexp.backends.tensorflow.tensor_conversion import to_shared_tensor
from fedexp.compiler.communication import count_bytes
from fedexp.compiler.reducer_packing import pack_reducers
from fedexp.compiler.stages import Leaf, Stage, Step
from fedexp.core.client_store import BatchPlanner, allocate_aligned
from fedexp.core.types.values import Array, Leaves
from fedexp.runtime.compilation_cache import get_or_compile
from fedexp.runtime.engine.codegen.block_function import BlockFunction, BlockResult
from fedexp.runtime.engine.codegen.stage_key import compute_stage_key
from fedexp.runtime.engine.codegen.transfer_size import count_transfer_bytes
from fedexp.runtime.engine.execution.bound_stores import BoundStores
from fedexp.runtime.engine.execution.client_columns import allocate_column, gather_column, to_column
from fedexp.runtime.engine.execution.server_calls import call_on_server
from fedexp.runtime.engine.execution.worker_pool import WorkerPool
from fedexp.runtime.engine.planning.block_partitioning import (
    partition_into_blocks,
    should_run_inline,
)
from fedexp.runtime.engine.planning.lowering import (
    Lowering,
    analyze_stage,
    compute_chunk_size,
    get_block_inputs,
    select_lowering,
)
from fedexp.runtime.outcome import Allocate
from fedexp.runtime.topology import (
    Hierarchy,
    Traffic,
    get_client_groups,
    get_height,
    merge_pairwise,
)

LeafValues = dict[Leaf, Any]

MAX_PENDING_ELEMENTS = 2**25  # in the results of finished blocks that wait for an earlier one


class StageInvocation(NamedTuple):
    """The plan of one stage for one cohort. Running it fills in `retained` and `traffic`."""

    lowering: Lowering
    tree: Hierarchy
    blocks: dict[range, list[Array]]  # for each client group of `tree`, its blocks' client indices
    should_run_inline: bool
    planners: list[BatchPlanner]  # one for each read
    values: LeafValues
    fixed: Leaves  # the aggregations' unplaced operands
    retained: list[Array]  # a column for each leaf of `Stage.retained`
    traffic: Traffic


class StageRunner:
    """Runs `stage` for any cohort, with the lowering `requested` or, if that is `None`, by rule."""

    def __init__(self, stage: Stage, stores: BoundStores, requested: Lowering | None) -> None:
        # Stacking with a reducer would copy quadratically, so these use retained columns instead.
        self._collections = [
            a
            for a in stage.aggregations
            if a.op.attributes.get("collects") and all(leaf.varies for leaf in a.sent)
        ]
        reductions = tuple(a for a in stage.aggregations if a not in self._collections)
        self._collected = [x for a in self._collections for x in a.sent if x not in stage.retained]
        retained = tuple(dict.fromkeys([*stage.retained, *self._collected]))
        self.has_client_work = bool(stage.work or stage.aggregations)
        self.stage = stage = replace(stage, aggregations=reductions, retained=retained)
        self.analysis, self.inputs = analyze_stage(stage), get_block_inputs(stage)
        self._stores, self._requested = stores, requested
        self._cache_key = compute_stage_key(stage)
        self._reducers = get_or_compile(
            self._cache_key, lambda: pack_reducers([a.reducer for a in reductions])
        )
        self._functions: dict[Any, BlockFunction] = {}
        self._chunk_sizes: dict[Lowering, tuple[int, ...]] = {}
        produced = {leaf for step in stage.work for leaf in step.results}
        for read in self.analysis.reads:
            if not produced.isdisjoint(read.inputs):
                raise ValueError(
                    "The engine plans a round from its clients' sizes, so the operands of "
                    f"read_batches cannot be computed at the clients.\n  at {read.op.source}"
                )

    def run_cohort(
        self,
        values: LeafValues,
        client_count: int,
        tree: Hierarchy,
        pool: WorkerPool,
        traffic: Traffic,
        allocate: Allocate,
    ) -> Lowering:
        """Adds the aggregates and the retained columns to `values`, and returns the lowering."""
        stage = self.stage
        invocation = self._plan_invocation(values, client_count, tree, traffic, allocate)
        if client_count:
            aggregates = self.run_blocks(invocation, pool)
        else:
            aggregates = self._reducers.zero(invocation.fixed)
        if not all(a.reducer.has_identity_report for a in stage.aggregations):
            aggregates = call_on_server(self._reducers.report, aggregates)
        result_leaves = (leaf for a in stage.aggregations for leaf in a.results)
        values.update(zip(result_leaves, aggregates, strict=True))
        values.update(zip(stage.retained, invocation.retained, strict=True))
        for collection in self._collections:
            stacked = (to_shared_tensor(values[leaf]) for leaf in collection.sent)
            values.update(zip(collection.results, stacked, strict=True))
        unreduced = {leaf for a in self._collections for leaf in a.sent}.difference(stage.sent)
        for level in range(get_height(tree) + 1):
            traffic.add_bytes(level, up=client_count * (count_bytes(unreduced) or 0))
        return invocation.lowering

    def run_blocks(self, invocation: StageInvocation, pool: WorkerPool) -> Leaves:
        """Runs the blocks of `invocation`, and returns the reducers' merged state."""
        lowering, values = invocation.lowering, invocation.values
        function = self.get_block_function(lowering, self.get_chunk_sizes(lowering), pool.is_on_cpu)
        columns = [c for read in self.analysis.reads for c in self._stores.get_columns(read.op)]
        blocks = [block for group in invocation.blocks.values() for block in group]
        builders = [planner.create_schedule_builders(blocks) for planner in invocation.planners]

        def run_block(index: int) -> BlockResult:
            block = blocks[index]
            inputs = [
                gather_column(values[leaf], block, leaf.type) if leaf.varies else values[leaf]
                for leaf in self.inputs
            ]
            schedules = [read_builders[index]() for read_builders in builders]
            result = function(len(block), inputs, schedules, columns)
            outputs = zip(invocation.retained, result.retained, self.stage.retained, strict=True)
            for column, tensor, leaf in outputs:
                column[block] = to_column(tensor, leaf.type)
            return result

        max_pending = max(2 * pool.size, MAX_PENDING_ELEMENTS // self.analysis.element_count)
        results = pool.map_jobs(run_block, len(blocks), max_pending, invocation.should_run_inline)
        with closing(results):
            states = map(partial(_record_block_traffic, invocation.traffic), results)
            return self._merge_subtree(invocation, states, invocation.tree)

    def merge_states(self, fixed: Leaves, left: Leaves, right: Leaves) -> Leaves:
        return call_on_server(self._reducers.merge, [*left, *right, *fixed], direct=True)

    def get_chunk_sizes(self, lowering: Lowering) -> tuple[int, ...]:
        """Returns the number of batches per XLA call, for each loop that `lowering` compiles."""
        if lowering not in self._chunk_sizes:
            group_size = self.analysis.get_group_size(lowering)
            loops = () if lowering is Lowering.GRAPH else self.analysis.loops
            self._chunk_sizes[lowering] = tuple(
                compute_chunk_size(loop.read, self._stores.get_store(loop.read.op), group_size)
                for loop in loops
            )
        return self._chunk_sizes[lowering]

    def get_block_function(
        self, lowering: Lowering, chunk_sizes: tuple[int, ...], on_cpu: bool
    ) -> BlockFunction:
        if (key := (lowering, chunk_sizes, on_cpu)) not in self._functions:
            reduces = (loop.reduce for loop in self.analysis.loops)
            sizes_by_step = dict(zip(reduces, chunk_sizes, strict=False))
            self._functions[key] = get_or_compile(
                (self._cache_key, key),
                partial(BlockFunction, self.stage, self.analysis, lowering, sizes_by_step, on_cpu),
            )
        return self._functions[key]

    def _plan_invocation(
        self,
        values: LeafValues,
        client_count: int,
        tree: Hierarchy,
        traffic: Traffic,
        allocate: Allocate,
    ) -> StageInvocation:
        analysis, zeros = self.analysis, np.zeros(client_count, np.int64)
        planners = [self._create_planner(read, values, client_count) for read in analysis.reads]
        batch_counts = sum((planner.batch_counts for planner in planners), zeros)
        row_counts = sum((planner.row_counts for planner in planners), zeros)
        byte_count = sum(planner.stored_bytes for planner in planners)
        lowering = select_lowering(analysis, self._requested, batch_counts, row_counts, byte_count)
        return StageInvocation(
            lowering=lowering,
            tree=tree,
            blocks={
                group: partition_into_blocks(analysis, lowering, group, batch_counts)
                for group in get_client_groups(tree)
            },
            should_run_inline=should_run_inline(analysis, lowering, batch_counts),
            planners=planners,
            values=values,
            fixed=[values[leaf] for a in self.stage.aggregations for leaf in a.fixed],
            retained=[
                allocate_column(
                    leaf.type,
                    client_count,
                    allocate_aligned if leaf in self._collected else allocate,
                )
                for leaf in self.stage.retained
            ],
            traffic=traffic,
        )

    def _create_planner(self, read: Step, values: LeafValues, client_count: int) -> BatchPlanner:
        columns = (
            values[leaf] if leaf.varies else np.repeat(values[leaf][None].numpy(), client_count)
            for leaf in read.inputs
        )
        return BatchPlanner(self._stores.get_store(read.op), read.op.attributes, *columns)

    def _merge_subtree(
        self, invocation: StageInvocation, states: Iterator[Leaves], node: Hierarchy
    ) -> Leaves:
        """Consumes from `states` those of the blocks below `node`, and merges them."""
        merge_states = partial(self.merge_states, invocation.fixed)
        if isinstance(node, range):
            return merge_pairwise(merge_states, states, len(invocation.blocks[node]))

        def receive_child_state(child: Hierarchy) -> Leaves:
            state = self._merge_subtree(invocation, states, child)
            invocation.traffic.add_bytes(get_height(node), up=int(count_transfer_bytes(state)))
            return state

        return merge_pairwise(merge_states, map(receive_child_state, node), len(node))


def _record_block_traffic(traffic: Traffic, result: BlockResult) -> Leaves:
    """Adds the bytes of `result` to `traffic`, and returns its state."""
    upload_bytes, download_bytes = result.transfer_bytes.numpy().tolist()
    traffic.add_bytes(0, up=upload_bytes, down=download_bytes)
    return result.state
