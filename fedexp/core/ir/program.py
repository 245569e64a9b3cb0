"""The flat IR: a list of typed operations, each of which assigns one variable once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import cached_property
from typing import Any

from fedexp.core.errors import SourceLocation
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.types.definitions import FunctionType, Type, get_member_type
from fedexp.core.types.values import from_host_leaves, unflatten_value


class OperationKind(StrEnum):
    """The kinds of operation. Each comment lists "operands; functions and attributes"."""

    # These run where their result is placed: at each client, at the server, or unplaced.
    CONSTANT = auto()  # ; leaves
    STRUCT = auto()  # members...
    MEMBER = auto()  # struct; index
    CALL = auto()  # [argument]; function
    READ_BATCHES = auto()  # id, [key], [share]; store, batch_size, epochs, [shuffle, row_keys]
    SEQUENCE_MAP = auto()  # sequence; function, [rowwise]
    SEQUENCE_REDUCE = auto()  # sequence, zero, [context]; step, masked
    SEQUENCE_SUM = auto()  # sequence

    # These move values.
    PLACE = auto()  # value
    BROADCAST = auto()  # value
    SELECT = auto()  # keys, max_key, value; function, secure
    AGGREGATE = auto()  # value, zero; accumulate, merge, report, [collects]
    SUM = auto()  # value
    MIN = auto()  # value
    MAX = auto()  # value
    MEAN = auto()  # value
    WEIGHTED_MEAN = auto()  # value, weight
    SECURE_SUM = auto()  # value, max_input
    SECURE_SUM_BITWIDTH = auto()  # value, bitwidth
    SECURE_MODULAR_SUM = auto()  # value, modulus


SECURE_SUM_KINDS = frozenset(
    {OperationKind.SECURE_SUM, OperationKind.SECURE_SUM_BITWIDTH, OperationKind.SECURE_MODULAR_SUM}
)
AGGREGATION_KINDS = SECURE_SUM_KINDS.union(
    {
        OperationKind.AGGREGATE,
        OperationKind.SUM,
        OperationKind.MIN,
        OperationKind.MAX,
        OperationKind.MEAN,
        OperationKind.WEIGHTED_MEAN,
    }
)
COMMUNICATION_KINDS = AGGREGATION_KINDS | {
    OperationKind.PLACE,
    OperationKind.BROADCAST,
    OperationKind.SELECT,
}


@dataclass(frozen=True, eq=False)
class Var:
    """An IR variable. Its type is either federated or free of placements."""

    type: Type

    @property
    def member(self) -> Type:
        return get_member_type(self.type)


@dataclass(frozen=True, eq=False)
class Operation:
    kind: OperationKind
    operands: tuple[Var, ...]
    result: Var
    functions: tuple[LocalFunction, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    source: SourceLocation | None = None


@dataclass(frozen=True, eq=False)
class Program:
    """A computation's IR, with a variable per entry of its flattened parameter and result types."""

    name: str
    type: FunctionType
    parameters: tuple[Var, ...]
    operations: tuple[Operation, ...]
    results: tuple[Var, ...]

    @property
    def functions(self) -> list[LocalFunction]:
        return list(dict.fromkeys(f for op in self.operations for f in op.functions))

    @cached_property
    def free_variables(self) -> list[Var]:
        """The variables of an enclosing trace that this program uses."""
        used = [*(var for op in self.operations for var in op.operands), *self.results]
        defined = self.get_variable_indices()
        return [var for var in dict.fromkeys(used) if var not in defined]

    def get_variable_indices(self) -> dict[Var, int]:
        assigned = [*self.parameters, *(op.result for op in self.operations)]
        return {var: index for index, var in enumerate(assigned)}

    def __str__(self) -> str:
        names = {var: f"v{index}" for var, index in self.get_variable_indices().items()}
        lines = [f"def {self.name}:"]
        lines += [f"  {names[var]} = parameter : {var.type}" for var in self.parameters]
        for op in self.operations:
            arguments = [f.name for f in op.functions]
            arguments += [names.get(var, "outer") for var in op.operands] + _format_attributes(op)
            text = f"{op.kind}({', '.join(arguments)})"
            lines.append(f"  {names[op.result]} = {text} : {op.result.type}")
        result = unflatten_value(
            (names.get(var, "outer") for var in self.results), self.type.result
        )
        return "\n".join([*lines, f"  return {result}".replace("'", "")])


def eliminate_dead_operations(
    results: Iterable[Var], operations: Iterable[Operation]
) -> tuple[Operation, ...]:
    """Returns the `operations` that `results` depend on, in their original order."""
    live, live_operations = set(results), []
    for op in reversed(list(operations)):
        if op.result in live:
            live.update(op.operands)
            live_operations.append(op)
    return tuple(reversed(live_operations))


def _format_attributes(op: Operation) -> list[str]:
    if op.kind is not OperationKind.CONSTANT:
        return [f"{name}={value}".replace("'", "") for name, value in op.attributes.items()]
    leaves = op.attributes["leaves"]
    is_scalar = len(leaves) == 1 and leaves[0].ndim == 0
    return [str(from_host_leaves(leaves, op.result.type)) if is_scalar else "..."]
