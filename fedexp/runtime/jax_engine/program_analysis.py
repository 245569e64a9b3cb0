"""What the JAX engine needs to know about a program, and whether one XLA program can run it."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedexp.compiler.reducers import ElementwiseReducer
from fedexp.compiler.stages import Leaf, Stage, StagePlan, Step, compile_program
from fedexp.core.client_store import ClientStore, count_batches, find_store
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.ir.program import OperationKind, Program
from fedexp.core.types.definitions import STRING, TensorType, has_static_shapes


@dataclass(frozen=True, eq=False)
class BatchSource:
    """A client's sequence of batches: the step `read` on `store`, followed by `maps`."""

    read: Step
    store: ClientStore
    maps: tuple[LocalFunction, ...] = ()

    @cached_property
    def batch_size(self) -> int:
        return int(self.read.op.attributes["batch_size"])

    @cached_property
    def has_only_full_batches(self) -> bool:
        return not np.any(self.store.sizes % self.batch_size)

    @cached_property
    def static_batch_count(self) -> int | None:
        """The number of batches that each client reads, if that is the same in every round."""
        has_share = any(_get_dtype(leaf).kind == "f" for leaf in self.read.inputs)
        counts = count_batches(self.store.sizes, self.batch_size, self.read.op.attributes["epochs"])
        return None if has_share or counts.min() != counts.max() else int(counts[0])


@dataclass(frozen=True)
class ProgramAnalysis:
    """A program's stages, and how their inputs reach the device.

    Attributes:
        plan: The program, cut into stages.
        constants: The value of each leaf that a `CONSTANT` step assigns. These are run-time inputs.
        sources: The origin of each leaf that is a sequence.
        incompatibility: Why the program cannot be one XLA program, or `None` if it can.
        cache_key: Equal for programs that differ only in their constants and in their stores' rows.
    """

    plan: StagePlan
    constants: dict[Leaf, np.ndarray]
    sources: dict[Leaf, BatchSource]
    incompatibility: str | None
    cache_key: Hashable

    @cached_property
    def reads(self) -> list[BatchSource]:
        return [source for source in self.sources.values() if not source.maps]

    @cached_property
    def parameters(self) -> list[Leaf]:
        """The parameter leaves that go to the device. Client ids stay on the host."""
        leaves = (leaf for part in self.plan.parameters for leaf in part)
        return [leaf for leaf in leaves if _is_static_numeric(leaf)]

    @cached_property
    def device_constants(self) -> list[Leaf]:
        return [leaf for leaf in self.constants if _is_static_numeric(leaf)]

    @cached_property
    def results(self) -> list[Leaf]:
        return list(dict.fromkeys(leaf for part in self.plan.results for leaf in part))

    @cached_property
    def has_client_work(self) -> bool:
        return any(stage.work or stage.aggregations for stage in self.plan.stages)

    @cached_property
    def collects_clients(self) -> bool:
        """Whether a `federated_collect` makes the exact cohort size part of a shape."""
        aggregations = (a for stage in self.plan.stages for a in stage.aggregations)
        return any(aggregation.op.attributes.get("collects") for aggregation in aggregations)

    @cached_property
    def allows_any_order(self) -> bool:
        aggregations = (a for stage in self.plan.stages for a in stage.aggregations)
        return all(isinstance(a.reducer, ElementwiseReducer) for a in aggregations)


def analyze_program(program: Program, stores: Sequence[ClientStore]) -> ProgramAnalysis:
    plan = compile_program(program)
    constants: dict[Leaf, np.ndarray] = {}
    sources: dict[Leaf, BatchSource] = {}
    for step in (step for stage in plan.stages for step in (*stage.prepare, *stage.work)):
        op = step.op
        if op.kind is OperationKind.CONSTANT:
            constants.update(zip(step.results, op.attributes["leaves"], strict=True))
        elif op.kind is OperationKind.READ_BATCHES:
            sources[step.results[0]] = BatchSource(step, find_store(stores, op.attributes["store"]))
        elif op.kind is OperationKind.SEQUENCE_MAP and (source := sources.get(step.inputs[0])):
            sources[step.results[0]] = replace(source, maps=(*source.maps, op.functions[0]))
    host_leaves = {*constants, *(leaf for part in plan.parameters for leaf in part)}
    incompatibility = next(_find_incompatibilities(plan, sources, host_leaves), None)
    return ProgramAnalysis(plan, constants, sources, incompatibility, _compute_cache_key(program))


def _find_incompatibilities(
    plan: StagePlan, sources: dict[Leaf, BatchSource], host_leaves: set[Leaf]
) -> Iterator[str]:
    collected: set[Leaf] = set()
    for stage in plan.stages:
        for step in stage.prepare:
            if step.op.kind not in (OperationKind.CALL, OperationKind.CONSTANT):
                yield f"{step.op.kind} runs outside the clients"
            elif not collected.isdisjoint(step.inputs):
                collected.update(step.results)  # their shapes follow from the cohort size
            elif step.op.kind is OperationKind.CALL:
                yield from _check_tensors(step.op.functions[0].name, (*step.inputs, *step.results))
        for step in stage.work:
            yield from _check_client_step(step, sources, host_leaves)
        yield from _check_aggregations(stage)
        collects = (a for a in stage.aggregations if a.op.attributes.get("collects"))
        collected.update(leaf for aggregation in collects for leaf in aggregation.results)
    results = [leaf for part in plan.results for leaf in part if leaf not in collected]
    yield from _check_tensors("the result", results)


def _check_client_step(
    step: Step, sources: dict[Leaf, BatchSource], host_leaves: set[Leaf]
) -> Iterator[str]:
    op, source = step.op, sources.get(step.inputs[0]) if step.inputs else None
    match op.kind:
        case OperationKind.CALL:
            yield from _check_tensors(op.functions[0].name, (*step.inputs, *step.results))
        case OperationKind.READ_BATCHES:
            if not host_leaves.issuperset(step.inputs):
                yield "an operand of read_batches is computed by the program"
            if any(c.dtype.kind not in "biuf" for c in sources[step.results[0]].store.columns):
                yield "the store holds text"
        case OperationKind.SEQUENCE_MAP | OperationKind.SEQUENCE_REDUCE if source:
            name = op.functions[0].name
            accepts_padding = op.attributes.get("rowwise") or op.attributes.get("masked")
            if not (accepts_padding or source.has_only_full_batches):
                yield f"{name} cannot take a padded batch"
            if op.kind is OperationKind.SEQUENCE_REDUCE:
                yield from _check_tensors(name, (*step.inputs[1:], *step.results))
        case _:
            yield f"{op.kind} is not a rowwise map or a reduction of read_batches"


def _check_aggregations(stage: Stage) -> Iterator[str]:
    for aggregation in stage.aggregations:
        name = f"federated_{aggregation.op.kind}"
        yield from _check_tensors(name, aggregation.sent)
        is_collect = aggregation.op.attributes.get("collects")
        if not (is_collect or has_static_shapes(aggregation.reducer.state_type)):
            yield f"{name} has a state of unknown shape"


def _check_tensors(name: str, leaves: Sequence[Leaf]) -> Iterator[str]:
    for leaf in leaves:
        if not _is_static_numeric(leaf):
            yield f"{name} has {leaf.type}, which is not a numeric tensor of known shape"


def _is_static_numeric(leaf: Leaf) -> bool:
    return has_static_shapes(leaf.type) and _get_dtype(leaf) != STRING


def _get_dtype(leaf: Leaf) -> np.dtype:
    assert isinstance(leaf.type, TensorType)
    return leaf.type.dtype


def _compute_cache_key(program: Program) -> Hashable:
    indices = program.get_variable_indices()
    operations = tuple(
        (
            op.kind,
            tuple(indices[var] for var in op.operands),
            str(op.result.type),
            op.functions,
            repr({k: v for k, v in op.attributes.items() if k not in ("leaves", "store")}),
        )
        for op in program.operations
    )
    return str(program.type), operations, tuple(indices[var] for var in program.results)
