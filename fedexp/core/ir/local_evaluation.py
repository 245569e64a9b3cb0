"""Evaluates, on the backend's tensors, the operations that involve no communication."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain

import numpy as np

from fedexp.core.backend import get_backend
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.ir.program import Operation, OperationKind, Program, Var
from fedexp.core.types.definitions import StructType, Type, flatten_type, get_tensor_types
from fedexp.core.types.values import Leaves, Tensor


def get_member_slice(op: Operation) -> slice:
    """Returns the range of its operand's leaves that a `MEMBER` operation selects."""
    struct = op.operands[0].member
    assert isinstance(struct, StructType)
    start = sum(len(flatten_type(member)) for member in struct.members[: op.attributes["index"]])
    return slice(start, start + len(flatten_type(op.result.member)))


def create_zeros(type_: Type) -> Leaves:
    """Returns a tensor of zeros for each leaf of `type_`, whose shapes must be static."""
    return [get_backend().fill(leaf.shape or (), 0, leaf.dtype) for leaf in get_tensor_types(type_)]


def build_step_arguments(op: Operation, state: Leaves, element: Leaves, context: Leaves) -> Leaves:
    """Returns the arguments of a `SEQUENCE_REDUCE` step for an `element` without padding."""
    if not op.attributes["masked"]:
        return [*state, *element, *context]
    backend = get_backend()
    mask = backend.fill([backend.get_row_count(element[0])], True, np.bool_)
    return [*state, *element, *context, mask]


def evaluate_operation(op: Operation, operands: Sequence[Leaves]) -> Leaves:
    """Returns the leaves of the result of `op`, given the leaves of each of its operands."""
    leaves = list(chain.from_iterable(operands))
    match op.kind:
        case OperationKind.CONSTANT:
            leaf_types = flatten_type(op.result.type)
            return list(map(get_backend().to_tensor, op.attributes["leaves"], leaf_types))
        case OperationKind.STRUCT | OperationKind.PLACE | OperationKind.BROADCAST:
            return leaves
        case OperationKind.MEMBER:
            return leaves[get_member_slice(op)]
        case OperationKind.CALL:
            return op.functions[0](leaves)
        case OperationKind.SEQUENCE_MAP:
            return [get_backend().map_sequence(leaves[0], op.operands[0].member, op.functions[0])]
        case OperationKind.SEQUENCE_SUM | OperationKind.SEQUENCE_REDUCE:
            return _reduce_sequence(op, operands)
    raise ValueError(f"{op.kind} needs an executor, so it cannot be part of a local function.")


def to_local_function(
    program: Program, free_values: Mapping[Var, Leaves] | None = None
) -> LocalFunction:
    """Converts a `program` without placements, given the leaves of its free variables."""

    def evaluate_program(leaves: Sequence[Tensor]) -> Leaves:
        values = {var: [leaf] for var, leaf in zip(program.parameters, leaves, strict=True)}
        values.update(free_values or {})
        for op in program.operations:
            values[op.result] = evaluate_operation(op, [values[var] for var in op.operands])
        return [values[var][0] for var in program.results]

    return LocalFunction(program.name, program.type, evaluate_program)


def _reduce_sequence(op: Operation, operands: Sequence[Leaves]) -> Leaves:
    backend = get_backend()
    reduce = partial(backend.reduce_sequence, operands[0][0], op.operands[0].member)
    context = list(chain.from_iterable(operands[2:]))

    def add_element(total: Leaves, element: Leaves) -> Leaves:
        return list(map(partial(backend.combine, "sum"), total, element))

    def run_step(state: Leaves, element: Leaves) -> Leaves:
        return op.functions[0](build_step_arguments(op, state, element, context))

    if op.kind is OperationKind.SEQUENCE_SUM:
        return reduce(create_zeros(op.result.type), add_element)
    return reduce(operands[1], run_step) if operands[1] else []
