"""Traces a Python function into a program by calling it on symbolic values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NoReturn

from fedexp.core.errors import TracingError, get_caller_location, suggest_name
from fedexp.core.ir.labels import add_active_labels
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.ir.program import (
    COMMUNICATION_KINDS,
    Operation,
    OperationKind,
    Program,
    Var,
    eliminate_dead_operations,
)
from fedexp.core.types.containers import pack_struct, unpack_struct
from fedexp.core.types.definitions import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    Placement,
    SequenceType,
    StructType,
    Type,
    add_placement,
    flatten_type,
    get_member_type,
    get_placement,
    varies_by_client,
)
from fedexp.core.types.values import get_ordered_members, infer_type, to_host_leaves

_recorded_operations: ContextVar[list[Operation] | None] = ContextVar("recording", default=None)


class Value:
    """A symbolic value in a federated computation, created by tracing or by `to_value`.

    A struct, placed or not, supports `len`, iteration, attribute access, and indexing by name,
    position or slice. Arithmetic and comparisons raise `TracingError`.

    Attributes:
        type_signature: The type of the value.
    """

    def __init__(self, type_signature: Type, content: Var | tuple[Value, ...]) -> None:
        self.type_signature = type_signature
        self._content = content  # a struct stays a tuple until an operation needs its variable

    def __len__(self) -> int:
        return len(self._get_struct_type())

    def __iter__(self) -> Iterator[Value]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: int | str | slice) -> Value:
        struct = self._get_struct_type()
        if isinstance(key, slice):
            members = pack_struct(struct.names[key], list(self)[key])
            return zip_at_placement(to_value(members), get_placement(self.type_signature))
        if isinstance(key, str) and key not in struct.names:
            raise AttributeError(
                f"{struct} has no member '{key}'. {suggest_name(key, filter(None, struct.names))}"
            )
        index = struct.names.index(key) if isinstance(key, str) else range(len(struct))[key]
        if isinstance(self._content, tuple):
            return self._content[index]
        member = struct[index]
        if isinstance(value_type := self.type_signature, FederatedType):
            member = FederatedType(member, value_type.placement, value_type.all_equal)
        return emit_operation(OperationKind.MEMBER, [self], member, index=index)

    def __getattr__(self, name: str) -> Value:
        if name.startswith("_") or not isinstance(get_member_type(self.type_signature), StructType):
            raise AttributeError(f"A value of type {self.type_signature} has no '{name}'.")
        return self[name]

    def _raise_symbolic_error(self, *_: Any, **__: Any) -> NoReturn:
        raise TracingError(
            f"A value of type {self.type_signature} is symbolic: Python cannot compute with it.",
            hint="Put the arithmetic in a function, and apply that with federated_map.",
        )

    __bool__ = __array__ = __neg__ = __lt__ = __gt__ = __le__ = __ge__ = _raise_symbolic_error
    __add__ = __sub__ = __mul__ = __truediv__ = _raise_symbolic_error
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _raise_symbolic_error

    def __repr__(self) -> str:
        return f"Value({self.type_signature})"

    def _get_struct_type(self) -> StructType:
        struct = get_member_type(self.type_signature)
        if not isinstance(struct, StructType):
            raise TracingError(f"{self.type_signature} is not a struct, so it has no members.")
        return struct


def is_tracing() -> bool:
    return _recorded_operations.get() is not None


def emit_operation(
    kind: OperationKind,
    operands: Sequence[Value],
    result: Type,
    functions: Sequence[LocalFunction] = (),
    **attributes: Any,
) -> Value:
    """Appends an operation to the program that is being traced."""
    variables = tuple(map(_to_variable, operands))
    return _record_operation(
        Operation(kind, variables, Var(result), tuple(functions), attributes, get_caller_location())
    )


def to_value(value: Any, expected: Type | None = None) -> Value:
    """Converts a constant or a container to a symbolic value, inside a federated computation.

    Args:
        value: A `Value`, a number, a string, an array, or a container of those.
        expected: The type to convert constants to. By default, it is inferred.

    Returns:
        The `Value`. A container becomes a struct.

    Raises:
        TracingError: If `value` is a dataset, or is a constant and no trace is active.
        TypeError: If `value` cannot be converted to `expected`.
    """
    if isinstance(value, Value):
        return value
    if isinstance(expected, StructType):
        return _create_struct_value(
            expected, list(map(to_value, get_ordered_members(value, expected), expected))
        )
    if (unpacked := unpack_struct(value)) and (expected is None or _contains_symbolic_value(value)):
        names, members, container = unpacked
        values = [to_value(member) for member in members]
        types = [value.type_signature for value in values]
        return Value(StructType(zip(names, types, strict=True), container), tuple(values))
    if expected is None or expected.contains(FederatedType):
        expected = infer_type(value)
    if isinstance(expected, SequenceType):
        raise TracingError("A dataset cannot be a constant.", hint="Make the dataset a parameter.")
    leaves = [leaf.copy() for leaf in to_host_leaves(value, expected)]
    return emit_operation(OperationKind.CONSTANT, [], expected, leaves=leaves)


def place_value(value: Value, placement: Placement | None) -> Value:
    """Places an unplaced `value` at `placement`, as all-equal. Returns a placed one unchanged."""
    if placement is None or get_placement(value.type_signature):
        return value
    return emit_operation(
        OperationKind.PLACE, [value], FederatedType(value.type_signature, placement, all_equal=True)
    )


def zip_at_placement(value: Value, placement: Placement | None) -> Value:
    """Zips a struct whose members are at `placement`, or unplaced, into one value there."""
    struct = value.type_signature
    if not (isinstance(struct, StructType) and struct.contains(FederatedType)):
        return place_value(value, placement)
    members = [zip_at_placement(member, placement) for member in value]
    zipped = struct.with_members(get_member_type(member.type_signature) for member in members)
    return emit_operation(OperationKind.STRUCT, members, add_placement(zipped, placement))


def trace_program(name: str, function: Callable[..., Any], parameter: Type | None) -> Program:
    """Traces a Python function of one argument or, if `parameter` is `None`, of none."""
    for part in flatten_type(parameter) if parameter else ():
        if isinstance(part, FunctionType):
            raise TracingError(f"{name} cannot take the function {part}.", "Call it directly.")
        if isinstance(part, FederatedType) and part.placement is SERVER and not part.all_equal:
            raise TracingError(f"There is one server, so {name} cannot take {part}.")
    parameters = tuple(map(Var, flatten_type(parameter))) if parameter else ()
    operations: list[Operation] = []
    token = _recorded_operations.set(operations)
    try:
        output = (
            function(_unflatten_variables(parameter, iter(parameters))) if parameter else function()
        )
        if output is None:
            raise TracingError(f"{name} returned None.", hint="Return a value, or () for none.")
        result = to_value(output)
        results = tuple(map(_to_variable, _flatten_symbolic_value(result, result.type_signature)))
    finally:
        _recorded_operations.reset(token)
    signature = FunctionType(parameter, result.type_signature)
    program = Program(
        name, signature, parameters, eliminate_dead_operations(results, operations), results
    )
    if not is_tracing():
        check_no_free_variables(program)
    return program


def check_no_free_variables(program: Program) -> None:
    """Raises `TracingError` if `program` captures a value of an enclosing trace."""
    if program.free_variables:
        raise TracingError(
            f"{program.name} uses a value from the trace of another computation.",
            hint="Pass that value in as an argument.",
        )


def inline_program(
    program: Program, argument: Value | None, placement: Placement | None = None
) -> Value:
    """Copies `program` into the current trace, mapped over `placement` if that is set."""
    arguments = (
        _flatten_symbolic_value(argument, program.type.parameter) if argument is not None else []
    )
    values = {
        var: _convert_to_declared_type(value, var.type)
        for var, value in zip(program.parameters, arguments, strict=True)
    }

    def get_value(var: Var) -> Value:
        return place_value(values[var] if var in values else Value(var.type, var), placement)

    for op in program.operations:
        result_placement = None if op.kind is OperationKind.CONSTANT else placement
        values[op.result] = replay_operation(
            op, list(map(get_value, op.operands)), add_placement(op.result.type, result_placement)
        )
    results = [_to_variable(get_value(var)) for var in program.results]
    if placement is None:
        return _unflatten_variables(program.type.result, iter(results))
    members = _unflatten_variables(program.type.result, iter(results), placement)
    return _convert_to_declared_type(
        zip_at_placement(members, placement), add_placement(program.type.result, placement)
    )


def replay_operation(op: Operation, operands: Sequence[Value], result: Type) -> Value:
    """Appends a copy of `op` with the given `operands` and `result` type."""
    return _record_operation(
        replace(op, operands=tuple(map(_to_variable, operands)), result=Var(result))
    )


def is_placement_free(program: Program) -> bool:
    return not program.type.contains(FederatedType) and not any(
        op.kind in COMMUNICATION_KINDS or get_placement(op.result.type) for op in program.operations
    )


def _record_operation(op: Operation) -> Value:
    operations = _recorded_operations.get()
    if operations is None:
        raise TracingError(
            "Federated operations only work inside a federated computation.",
            hint="Decorate the function with @federated_computation.",
        )
    operations.append(add_active_labels(op))
    return Value(op.result.type, op.result)


def _to_variable(value: Value) -> Var:
    if isinstance(value._content, Var):
        return value._content
    assert not value.type_signature.contains(FederatedType)
    return _to_variable(emit_operation(OperationKind.STRUCT, value._content, value.type_signature))


def _create_struct_value(template: StructType, members: Sequence[Value]) -> Value:
    return Value(template.with_members(member.type_signature for member in members), tuple(members))


def _contains_symbolic_value(value: Any) -> bool:
    unpacked = unpack_struct(value)
    return any(map(_contains_symbolic_value, unpacked[1])) if unpacked else isinstance(value, Value)


def _flatten_symbolic_value(value: Value, template: Type | None) -> list[Value]:
    """Returns one value for each type in `flatten_type(template)`."""
    if not isinstance(template, StructType):
        return [value]
    return [
        part
        for member, t in zip(value, template, strict=True)
        for part in _flatten_symbolic_value(member, t)
    ]


def _unflatten_variables(
    type_: Type, variables: Iterator[Var], placement: Placement | None = None
) -> Value:
    if isinstance(type_, StructType):
        return _create_struct_value(
            type_, [_unflatten_variables(member, variables, placement) for member in type_]
        )
    var = next(variables)
    return Value(var.type if placement else type_, var)


def _convert_to_declared_type(value: Value, declared: Type) -> Value:
    """Converts an all-equal `value` to a per-client one if the `declared` type requires it."""
    if varies_by_client(declared) and not varies_by_client(value.type_signature):
        return emit_operation(
            OperationKind.STRUCT, [value], add_placement(StructType([declared.member]), CLIENTS)
        )[0]
    return value
