"""Taint analysis that finds client values which bypass the protected aggregations."""

from collections.abc import Collection

from fedexp.compiler.stages import RENAMING_KINDS, Leaf, flatten_program
from fedexp.core.ir.labels import Label, has_label
from fedexp.core.ir.program import AGGREGATION_KINDS, Operation, OperationKind, Program


def count_label_uses(program: Program, label: Label) -> int:
    return sum(has_label(op, label) for op in program.operations)


def find_unprotected_aggregation(
    program: Program, state_result_count: int, mechanisms: Collection[Label], *, to_clients: bool
) -> Operation | None:
    """Returns an unprotected aggregation whose result reaches the state, or `None`.

    Args:
        program: The program of a round.
        state_result_count: The number of leading `program.results` that form the state.
        mechanisms: The labels that mark an aggregation as protected, unless it is `DIAGNOSTIC`.
        to_clients: Whether to also report a result that reaches a message to the clients.
    """
    leaves, steps = flatten_program(program)
    taint_sources: dict[Leaf, Operation] = {}
    for step in steps:
        op, source = (
            step.op,
            next((taint_sources[x] for x in step.inputs if x in taint_sources), None),
        )
        if op.kind in (OperationKind.BROADCAST, OperationKind.SELECT) and source and to_clients:
            return source
        if op.kind in AGGREGATION_KINDS:
            is_mechanism = any(has_label(op, label) for label in mechanisms)
            source = None if is_mechanism and not has_label(op, Label.DIAGNOSTIC) else op
        if source and op.kind not in RENAMING_KINDS:
            taint_sources.update(dict.fromkeys(step.results, source))
    state = (leaf for var in program.results[:state_result_count] for leaf in leaves[var])
    return next((taint_sources[leaf] for leaf in state if leaf in taint_sources), None)
