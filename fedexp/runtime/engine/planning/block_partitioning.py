"""Partitions a cohort into blocks. The result depends on neither timing nor the worker count."""

import numpy as np

from fedexp.core.types.values import Array
from fedexp.runtime.engine.planning.lowering import Lowering, StageAnalysis

# The unit of cost is the time to process one tensor element, which is about a nanosecond.
CALL_OVERHEAD = 20_000  # of one client or one step in a plain graph
TARGET_BLOCK_COST, MIN_BLOCK_COST = 8_000_000, 5_000_000  # starting a block costs about a million
MIN_PARALLEL_COST = 10_000_000  # below it, a second worker does not amortize its own compilation
MIN_BLOCKS, MAX_BLOCKS = 8, 256


def partition_into_blocks(
    analysis: StageAnalysis, lowering: Lowering, clients: range, batch_counts: Array
) -> list[Array]:
    """Splits `clients` into blocks of similar cost, and returns each block's client indices.

    If the aggregations allow any client order, the most expensive block comes first.
    `batch_counts` has one entry for each client of the cohort.
    """
    if not clients:
        return []
    order = np.arange(clients.start, clients.stop)
    if analysis.allows_any_order and analysis.reads:
        order = order[np.argsort(-batch_counts[order], kind="stable")]
    costs = _estimate_group_costs(analysis, lowering, batch_counts[order])
    min_block_count = MIN_BLOCKS
    if analysis.has_predictable_cost(lowering):
        while min_block_count > 2 and costs.sum() < min_block_count * MIN_BLOCK_COST:
            min_block_count //= 2
    block_count = np.clip(costs.sum() // TARGET_BLOCK_COST, min_block_count, MAX_BLOCKS)
    block_indices = ((np.cumsum(costs) - costs) / costs.sum() * block_count).astype(int)
    starts = np.flatnonzero(np.diff(block_indices, prepend=-1))
    blocks = np.split(order, starts[1:] * analysis.get_group_size(lowering))
    if not analysis.allows_any_order:
        return blocks
    return [blocks[i] for i in np.argsort(-np.add.reduceat(costs, starts), kind="stable")]


def should_run_inline(analysis: StageAnalysis, lowering: Lowering, batch_counts: Array) -> bool:
    """Whether the stage is cheap enough for the calling thread alone. Results are unaffected."""
    if lowering is not Lowering.XLA or not analysis.has_predictable_cost(lowering):
        return False
    return bool(_estimate_group_costs(analysis, lowering, batch_counts).sum() < MIN_PARALLEL_COST)


def _estimate_group_costs(
    analysis: StageAnalysis, lowering: Lowering, batch_counts: Array
) -> Array:
    """Returns the cost of each group of clients that `lowering` runs together."""
    group_size = analysis.get_group_size(lowering)
    step_counts = batch_counts[::group_size]
    # Accumulation costs one more call, except for vector lanes with a single step.
    call_counts = step_counts + (step_counts != 1 if group_size > 1 else 1)
    return np.asarray(call_counts * (CALL_OVERHEAD + group_size * analysis.element_count))
