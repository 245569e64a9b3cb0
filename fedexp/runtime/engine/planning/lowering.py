"""Analyzes a stage, and selects its lowering.

The rules read the program, the stores and the cohort's sizes, but neither a timer nor the worker
count, so results are bitwise identical on any number of cores.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import chain
from typing import NamedTuple

import numpy as np

from fedexp.compiler.reducers import ElementwiseReducer
from fedexp.compiler.stages import Leaf, Stage, Step
from fedexp.core.client_store import ClientStore, count_batches
from fedexp.core.ir.program import OperationKind
from fedexp.core.types.definitions import STRING, TensorType, get_tensor_types, has_static_shapes
from fedexp.core.types.values import Array
from fedexp.runtime.engine.planning.xla_compatibility import (
    calls_compiled_function,
    find_xla_incompatibility,
    has_threshold,
)

MAX_GROUP_ELEMENTS = 2**19  # so that the state of all lanes stays in the CPU's cache
MAX_GROUP_STORED_BYTES = 2**26  # their rows are read in random order, so should stay in memory
MAX_CHUNK_ELEMENTS = 2**19  # of the data that is gathered for one XLA call
MIN_LANES, MAX_LOOP_LANES, MAX_LANES = 4, 64, 1024
MAX_SPAN_SIZE = 1024
MIN_VECTORIZED_COHORT = 64
MIN_REAL_ROW_FRACTION = 1 / 3  # of the rows after padding


class Lowering(StrEnum):
    """How clients run: in a plain graph, each loop in XLA, or in groups of vector lanes in XLA."""

    GRAPH = auto()
    XLA = auto()
    VECTORIZED = auto()


class BatchLoop(NamedTuple):
    """A `sequence_reduce` whose batches come from a store, directly or through rowwise maps."""

    reduce: Step
    read: Step

    @property
    def is_masked(self) -> bool:
        """Whether the step accepts padded batches. If not, XLA runs only the full batches."""
        return bool(self.reduce.op.attributes["masked"])


@dataclass(frozen=True)
class StageAnalysis:
    """The properties of a stage from which its lowering and its blocks are selected.

    Attributes:
        reads: The `read_batches` steps.
        loops: The loops over the batches of `reads`.
        incompatibilities: For each lowering, why the stage cannot use it, or `None`.
        element_count: The size of the largest operand, result or contribution of one client.
        client_io_element_count: The total size of one client's inputs and retained values.
        allows_any_order: Whether the aggregations accept the clients in any order.
        benefits_from_xla: Whether compiling the loops is expected to save time.
        can_read_in_xla: Whether XLA can also gather the batches and apply their maps.
    """

    reads: tuple[Step, ...]
    loops: tuple[BatchLoop, ...]
    incompatibilities: dict[Lowering, str | None]
    element_count: int
    client_io_element_count: int
    allows_any_order: bool
    benefits_from_xla: bool
    can_read_in_xla: bool

    @property
    def lane_count(self) -> int:
        """The number of clients that the vectorized lowering runs together."""
        capacity = max(MAX_GROUP_ELEMENTS // self.element_count, 2)
        return min(1 << (capacity.bit_length() - 1), MAX_LOOP_LANES if self.loops else MAX_LANES)

    def get_group_size(self, lowering: Lowering) -> int:
        """Returns the number of clients that `lowering` runs together."""
        return self.lane_count if lowering is Lowering.VECTORIZED else 1

    def get_span_size(self, lowering: Lowering) -> int:
        """Returns the number of clients in a span, or 0 if `lowering` reads outside XLA.

        A span is the clients that a single XLA call reads, trains and accumulates.
        """
        if lowering is not Lowering.VECTORIZED or not self.can_read_in_xla:
            return 0
        capacity = min(MAX_CHUNK_ELEMENTS // max(self.client_io_element_count, 1), MAX_SPAN_SIZE)
        return max(capacity // self.lane_count, 1) * self.lane_count

    def has_predictable_cost(self, lowering: Lowering) -> bool:
        """Whether `element_count` predicts the cost of a step under `lowering`.

        It does not for a convolution or a recurrent layer, which uses each weight many times.
        """
        return lowering is not Lowering.GRAPH and all(loop.is_masked for loop in self.loops)


def analyze_stage(stage: Stage) -> StageAnalysis:
    reads = [step for step in stage.work if step.op.kind is OperationKind.READ_BATCHES]
    sources = {step.results[0]: step for step in reads}  # from a sequence to its read
    for step in stage.work:
        if step.op.attributes.get("rowwise") and step.inputs[0] in sources:
            sources[step.results[0]] = sources[step.inputs[0]]
    reduces = [step for step in stage.work if step.op.kind is OperationKind.SEQUENCE_REDUCE]
    loops = [BatchLoop(s, sources[s.inputs[0]]) for s in reduces if s.inputs[0] in sources]
    input_steps = [step for step in stage.work if not sources.keys().isdisjoint(step.results)]
    other_steps = [step for step in stage.work if step not in (*reduces, *input_steps)]
    unmasked_functions = [loop.reduce.op.functions[0] for loop in loops if not loop.is_masked]

    loop_reason = _get_first_reason(map(_find_loop_incompatibility, loops))
    if len(loops) < len(reduces):
        loop_reason = "a loop's batches do not come from a store through rowwise maps alone"
    mask_reason = _get_first_reason(
        f"{function.name} does not accept padded batches" for function in unmasked_functions
    )
    vector_reason = mask_reason or loop_reason or _find_vector_incompatibility(other_steps, stage)
    sizes = [_count_elements(leaves) for s in stage.work for leaves in (*s.operands, s.results)]
    client_leaves = [leaf for leaf in (*get_block_inputs(stage), *stage.retained) if leaf.varies]
    return StageAnalysis(
        reads=tuple(reads),
        loops=tuple(loops),
        incompatibilities={
            Lowering.GRAPH: None,
            Lowering.XLA: loop_reason if reduces else "the stage has no loop over data",
            Lowering.VECTORIZED: vector_reason,
        },
        element_count=max(1, _count_elements(stage.sent), *sizes),
        client_io_element_count=_count_elements(client_leaves),
        allows_any_order=all(isinstance(a.reducer, ElementwiseReducer) for a in stage.aggregations),
        # A step that calls a compiled function incurs the compilation time in any case.
        benefits_from_xla=all(map(calls_compiled_function, unmasked_functions)),
        can_read_in_xla=bool(loops) and all(map(_can_read_in_xla, input_steps)),
    )


def get_block_inputs(stage: Stage) -> list[Leaf]:
    """Returns the leaves that a block of `stage` receives, excluding the operands of its reads."""
    produced = {leaf for step in stage.work for leaf in step.results}
    used = [step.inputs for step in stage.work if step.op.kind is not OperationKind.READ_BATCHES]
    used += [stage.retained, *((*a.sent, *a.fixed) for a in stage.aggregations)]
    return [leaf for leaf in dict.fromkeys(chain(*used)) if leaf not in produced]


def select_lowering(
    analysis: StageAnalysis,
    requested: Lowering | None,
    batch_counts: Array,
    row_counts: Array,
    stored_bytes: int,
) -> Lowering:
    """Returns the lowering for one cohort.

    Args:
        analysis: The analysis of the stage.
        requested: The lowering to use if the stage allows it, or `None` to select one by rule.
        batch_counts: The number of batches that each client reads.
        row_counts: The number of rows that each client reads.
        stored_bytes: The size of the cohort's rows in the stores.
    """
    if requested:
        return Lowering.GRAPH if analysis.incompatibilities[requested] else requested
    batch_size = max((read.op.attributes["batch_size"] for read in analysis.reads), default=0)
    lane_count, max_padded_rows = analysis.lane_count, row_counts.sum() / MIN_REAL_ROW_FRACTION
    if (
        not analysis.incompatibilities[Lowering.VECTORIZED]
        and lane_count >= MIN_LANES
        and len(batch_counts) >= MIN_VECTORIZED_COHORT
        and stored_bytes / len(batch_counts) * lane_count <= MAX_GROUP_STORED_BYTES
        and np.sort(batch_counts)[::-lane_count].sum() * lane_count * batch_size <= max_padded_rows
    ):
        return Lowering.VECTORIZED
    is_dense = batch_counts.sum() * batch_size <= max_padded_rows
    if not analysis.incompatibilities[Lowering.XLA] and analysis.benefits_from_xla and is_dense:
        return Lowering.XLA
    return Lowering.GRAPH


def compute_chunk_size(read: Step, store: ClientStore, group_size: int) -> int:
    """Returns the number of batches for one XLA call: the median client's, if they fit."""
    batch_size, epochs = read.op.attributes["batch_size"], read.op.attributes["epochs"]
    batch_counts = count_batches(store.sizes, batch_size, epochs)
    median = int(np.median(batch_counts[batch_counts > 0])) if batch_counts.any() else 1
    rounded_median = 1 << (median - 1).bit_length()  # so that similar splits share a compilation
    row_size = sum(tensor.size or 0 for tensor in get_tensor_types(store.row_type))
    return max(1, min(rounded_median, MAX_CHUNK_ELEMENTS // (group_size * batch_size * row_size)))


def _find_loop_incompatibility(loop: BatchLoop) -> str | None:
    op = loop.reduce.op
    batch_types = get_tensor_types(op.operands[0].member.get_children()[0])
    if any(t.dtype == STRING or None in (t.shape or ())[1:] for t in batch_types):
        return "the batches contain strings, or rows of unknown shape"
    if not _are_static_numeric([*loop.reduce.results, *loop.reduce.inputs[1:]]):
        return f"the state of {op.functions[0].name} has a string, a sequence or an unknown shape"
    return find_xla_incompatibility(op.functions[0], guarded=True, has_fallback=not loop.is_masked)


def _find_vector_incompatibility(steps: Sequence[Step], stage: Stage) -> str | None:
    """Returns why `steps` and the aggregations of `stage` cannot be vectorized, or `None`."""
    if not all(
        isinstance(a.reducer, ElementwiseReducer) and a.reducer.can_reduce_client_axis
        for a in stage.aggregations
    ):
        return "an aggregation accumulates one client at a time"
    step_leaves = (leaf for step in steps for leaf in step.inputs + step.results)
    if not _are_static_numeric([*stage.sent, *stage.retained, *step_leaves]):
        return "a client's value is a string, a sequence or of unknown shape"
    return _get_first_reason(find_xla_incompatibility(step.op.functions[0]) for step in steps)


def _can_read_in_xla(step: Step) -> bool:
    """Whether XLA can run `step`, which is a read or a rowwise map."""
    batch_types = get_tensor_types(step.op.result.member.get_children()[0])
    if any(has_threshold(f) or find_xla_incompatibility(f) for f in step.op.functions):
        return False
    return all(tensor.dtype != STRING for tensor in batch_types)


def _are_static_numeric(leaves: Iterable[Leaf]) -> bool:
    return all(
        has_static_shapes(leaf.type) and get_tensor_types(leaf.type)[0].dtype != STRING
        for leaf in leaves
    )


def _count_elements(leaves: Iterable[Leaf]) -> int:
    return sum(leaf.type.size or 0 for leaf in leaves if isinstance(leaf.type, TensorType))


def _get_first_reason(reasons: Iterable[str | None]) -> str | None:
    return next(filter(None, reasons), None)
