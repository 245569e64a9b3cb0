"""Splits a program at its aggregations into stages, each with one round trip to the clients."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

from fedexp.compiler.reducers import Reducer, create_reducer
from fedexp.core.ir.labels import Label, has_label
from fedexp.core.ir.local_evaluation import get_member_slice
from fedexp.core.ir.program import AGGREGATION_KINDS, Operation, OperationKind, Program, Var
from fedexp.core.types.definitions import Type, get_leaf_types, get_placement, varies_by_client

# These only rename or regroup leaves, so no stage has to run them.
RENAMING_KINDS = frozenset(
    {OperationKind.STRUCT, OperationKind.MEMBER, OperationKind.PLACE, OperationKind.BROADCAST}
)
# Recomputing these sequences in a later stage is cheaper than storing them for every client.
_RECOMPUTED_KINDS = frozenset({OperationKind.READ_BATCHES, OperationKind.SEQUENCE_MAP})


@dataclass(frozen=True, eq=False)
class Leaf:
    """A tensor or a sequence. If `varies` is true, each client has a separate value."""

    type: Type
    varies: bool


@dataclass(frozen=True, eq=False)
class Step:
    """An operation with its operands and its result flattened to leaves."""

    op: Operation
    operands: tuple[tuple[Leaf, ...], ...]
    results: tuple[Leaf, ...]

    @property
    def inputs(self) -> tuple[Leaf, ...]:
        return tuple(chain.from_iterable(self.operands))


@dataclass(frozen=True, eq=False)
class Aggregation:
    op: Operation
    reducer: Reducer
    sent: tuple[Leaf, ...]
    fixed: tuple[Leaf, ...]
    results: tuple[Leaf, ...]


@dataclass(frozen=True, eq=False)
class Stage:
    """One round trip to the clients.

    Attributes:
        prepare: The steps that the server runs first.
        broadcast: The leaves that the server then sends.
        work: The steps that each client runs.
        aggregations: The aggregations of the clients' results.
        retained: The client leaves that the program's result or a later stage needs.
        unsent: The leaves in `broadcast` that only the simulation needs.
    """

    prepare: tuple[Step, ...]
    broadcast: tuple[Leaf, ...]
    work: tuple[Step, ...]
    aggregations: tuple[Aggregation, ...]
    retained: tuple[Leaf, ...]
    unsent: frozenset[Leaf]

    @property
    def sent(self) -> list[Leaf]:
        """The leaves that a client uploads. A leaf that two aggregations use occurs once."""
        return list(dict.fromkeys(leaf for a in self.aggregations for leaf in a.sent))


@dataclass(frozen=True, eq=False)
class StagePlan:
    """A compiled program. Its last stage has no aggregation, and computes the results."""

    parameters: tuple[tuple[Leaf, ...], ...]
    stages: tuple[Stage, ...]
    results: tuple[tuple[Leaf, ...], ...]


def compute_aggregation_depths(program: Program) -> dict[Var, int]:
    """Returns, for each variable, the length of the longest aggregation chain it depends on."""
    depth = dict.fromkeys(program.parameters, 0)
    for op in program.operations:
        operand_depth = max((depth[var] for var in op.operands), default=0)
        depth[op.result] = operand_depth + (op.kind in AGGREGATION_KINDS)
    return depth


def compile_program(program: Program) -> StagePlan:
    leaves, steps = flatten_program(program)
    depth = compute_aggregation_depths(program)
    stage_count = max(depth.values(), default=0) + 1
    prepare: list[list[Step]] = [[] for _ in range(stage_count)]
    broadcast: list[list[Leaf]] = [[] for _ in range(stage_count)]
    aggregations: list[list[Aggregation]] = [[] for _ in range(stage_count)]
    required: list[list[Leaf]] = [[] for _ in range(stage_count)]
    client_steps: list[Step] = []
    transmitted: set[Leaf] = set()
    for step in steps:
        stage = depth[step.op.result]
        if step.op.kind in AGGREGATION_KINDS:
            aggregations[stage - 1].append(_create_aggregation(step))
            required[stage - 1] += step.inputs
        elif step.op.kind is OperationKind.BROADCAST:
            broadcast[stage] += step.results
            transmitted.update(() if has_label(step.op, Label.UNSENT) else step.results)
        elif step.op.kind not in RENAMING_KINDS:
            (client_steps if varies_by_client(step.op.result.type) else prepare[stage]).append(step)
    for var in program.results:
        required[depth[var]] += leaves[var]
    returned = [leaf for var in program.results for leaf in leaves[var]]
    work, retained = _schedule_client_steps(client_steps, required, set(returned))
    stages = [
        Stage(
            tuple(p),
            tuple(dict.fromkeys(b)),
            tuple(w),
            tuple(a),
            tuple(r),
            frozenset(b) - transmitted,
        )
        for p, b, w, a, r in zip(prepare, broadcast, work, aggregations, retained, strict=True)
    ]
    return StagePlan(
        tuple(leaves[var] for var in program.parameters),
        tuple(stages),
        tuple(leaves[var] for var in program.results),
    )


def flatten_program(program: Program) -> tuple[Mapping[Var, tuple[Leaf, ...]], list[Step]]:
    def create_leaves(var: Var) -> tuple[Leaf, ...]:
        return tuple(Leaf(leaf, varies_by_client(var.type)) for leaf in get_leaf_types(var.type))

    leaves, steps = {var: create_leaves(var) for var in program.parameters}, []
    for op in program.operations:
        operands = tuple(leaves[var] for var in op.operands)
        if op.kind is OperationKind.MEMBER:
            leaves[op.result] = operands[0][get_member_slice(op)]
        else:
            is_renaming = op.kind in RENAMING_KINDS
            leaves[op.result] = tuple(chain(*operands)) if is_renaming else create_leaves(op.result)
        steps.append(Step(op, operands, leaves[op.result]))
    return leaves, steps


def _create_aggregation(step: Step) -> Aggregation:
    def select_leaves(are_placed: bool) -> tuple[Leaf, ...]:
        pairs = zip(step.op.operands, step.operands, strict=True)
        return tuple(
            chain(*(leaves for var, leaves in pairs if bool(get_placement(var.type)) == are_placed))
        )

    return Aggregation(
        step.op, create_reducer(step.op), select_leaves(True), select_leaves(False), step.results
    )


def _schedule_client_steps(
    steps: list[Step], required: list[list[Leaf]], returned: set[Leaf]
) -> tuple[list[list[Step]], list[list[Leaf]]]:
    """Returns each stage's client steps and retained leaves. Steps run as late as possible."""
    work: list[list[Step]] = []
    scheduled: set[Step] = set()
    for leaves in required:
        live, stage_steps = set(leaves), []
        for step in reversed(steps):
            if not live.isdisjoint(step.results) and (
                step not in scheduled or step.op.kind in _RECOMPUTED_KINDS
            ):
                live.update(step.inputs)
                stage_steps.append(step)
        work.append(stage_steps[::-1])
        scheduled.update(stage_steps)
    retained, live_out = [], returned
    for stage_steps, leaves in zip(reversed(work), reversed(required), strict=True):
        produced = dict.fromkeys(leaf for step in stage_steps for leaf in step.results)
        retained.append([leaf for leaf in produced if leaf in live_out])
        live_out = live_out.union(leaves, *(step.inputs for step in stage_steps)).difference(
            produced
        )
    return work, retained[::-1]
