"""Compiles a process with one round trip to the clients into the canonical form."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

from fedexp.compiler.canonical_form import CanonicalForm
from fedexp.compiler.reducer_packing import pack_reducers
from fedexp.compiler.reducers import create_reducer
from fedexp.compiler.stages import compute_aggregation_depths
from fedexp.core.ir.program import (
    AGGREGATION_KINDS,
    COMMUNICATION_KINDS,
    Operation,
    OperationKind,
    Program,
    Var,
    eliminate_dead_operations,
)
from fedexp.core.tracing.computation import (
    Computation,
    LocalComputation,
    trace_federated_computation,
)
from fedexp.core.tracing.iterative_process import IterativeProcess
from fedexp.core.tracing.tracer import (
    Value,
    replay_operation,
    to_value,
    trace_program,
    zip_at_placement,
)
from fedexp.core.types.definitions import (
    CLIENTS,
    SERVER,
    FederatedType,
    Placement,
    StructType,
    Type,
    flatten_type,
    get_member_type,
    get_placement,
    varies_by_client,
)

_UNSUPPORTED_KINDS = frozenset(
    {OperationKind.SELECT, OperationKind.SECURE_SUM, OperationKind.SECURE_MODULAR_SUM}
)


class CanonicalFormCompilationError(Exception):
    """A parameter or a result of a process's `next` has the wrong placement."""


def to_canonical_form(process: IterativeProcess) -> CanonicalForm:
    """Compiles a process into the canonical form.

    Args:
        process: A process whose `next` has the type `(<S@SERVER,{D}@CLIENTS> ->
            <S@SERVER,X@SERVER,{Y}@CLIENTS>)`. The last result may be absent.

    Returns:
        The equivalent `CanonicalForm`.

    Raises:
        TypeError: If `process` is not an `IterativeProcess` with that structure.
        CanonicalFormCompilationError: If a parameter or a result of `next` has the wrong placement.
        ValueError: If a broadcast depends on an aggregate, the round aggregates nothing, it uses a
            select or a secure sum other than by bitwidth, two parts would share an unkeyed random
            draw, or `initialize` communicates with the clients.
    """
    program = _zip_next_results(process)
    _check_single_round_trip(program)
    state, data = program.parameters
    broadcasts = [op for op in program.operations if op.kind is OperationKind.BROADCAST]
    secure_ops = [op for op in program.operations if op.kind is OperationKind.SECURE_SUM_BITWIDTH]
    plain_ops = [
        op for op in program.operations if op.kind in AGGREGATION_KINDS and op not in secure_ops
    ]
    reducers = [create_reducer(op) for op in plain_ops]
    packed = pack_reducers(reducers)

    def trace_prepare(argument: Value) -> Any:
        return _UnplacedReplayer(program, {state: argument}).replay_all(
            op.operands[0] for op in broadcasts
        )

    def trace_work(argument: Value) -> Any:
        replayer = _UnplacedReplayer(
            program, {data: argument[0], **_bind_results(broadcasts, argument[1])}
        )
        sent = [
            replayer.replay_all(v for v in op.operands if get_placement(v.type)) for op in plain_ops
        ]
        to_aggregate = tuple(values[0] if len(values) == 1 else values for values in sent)
        to_sum = replayer.replay_all(op.operands[0] for op in secure_ops)
        return (to_aggregate, to_sum), replayer.replay_variable(program.results[2])

    def trace_fixed_operands() -> Any:
        replayer = _UnplacedReplayer(program, {})
        return tuple(
            replayer.replay_all(v for v in op.operands if not get_placement(v.type))
            for op in plain_ops
        )

    def trace_update(argument: Value) -> Any:
        bindings = {
            state: argument[0],
            **_bind_results(plain_ops, argument[1][0]),
            **_bind_results(secure_ops, argument[1][1]),
        }
        return _UnplacedReplayer(program, bindings).replay_all(program.results[:2])

    zero, accumulate, merge, report = map(LocalComputation, packed)
    broadcast_types, aggregate_types, sum_types = (
        _get_result_types(ops) for ops in (broadcasts, plain_ops, secure_ops)
    )
    accumulator_type, sent_types = _get_parameter_types(accumulate)[:2]
    return CanonicalForm(
        _extract_initialize(process.initialize.program),
        trace_federated_computation("prepare", trace_prepare, state.member),
        trace_federated_computation("work", trace_work, StructType([data.member, broadcast_types])),
        trace_federated_computation("zero", lambda: zero(trace_fixed_operands()), None),
        trace_federated_computation(
            "accumulate",
            lambda p: accumulate(*p, trace_fixed_operands()),
            StructType([accumulator_type, sent_types]),
        ),
        trace_federated_computation(
            "merge",
            lambda pair: merge(*pair, trace_fixed_operands()),
            StructType([accumulator_type, accumulator_type]),
        ),
        report,
        trace_federated_computation(
            "bitwidth",
            lambda: _UnplacedReplayer(program, {}).replay_all(op.operands[1] for op in secure_ops),
            None,
        ),
        trace_federated_computation(
            "update",
            trace_update,
            StructType([state.member, StructType([aggregate_types, sum_types])]),
        ),
    )


def zip_client_parameters(process: IterativeProcess) -> IterativeProcess:
    """If `next` has several client parameters after the state, zips them into one."""
    parameter = process.next.type_signature.parameter
    if not isinstance(parameter, StructType) or len(parameter) < 3:
        return process
    if any(get_placement(member) is not CLIENTS for member in parameter.members[1:]):
        return process
    zipped = StructType(
        zip(parameter.names[1:], map(get_member_type, parameter.members[1:]), strict=True)
    )
    pair = StructType([parameter[0], FederatedType(zipped, CLIENTS)])
    next_fn = trace_federated_computation(
        "next", lambda argument: process.next(argument[0], *argument[1]), pair
    )
    return IterativeProcess(process.initialize, next_fn)


class _UnplacedReplayer:
    """Copies the operations that a variable depends on into the trace, without placements."""

    def __init__(self, program: Program, bindings: dict[Var, Value]) -> None:
        self._operations, self._values = program.operations, bindings

    def replay_all(self, variables: Iterable[Var]) -> tuple[Value, ...]:
        return tuple(map(self.replay_variable, variables))

    def replay_variable(self, var: Var) -> Value:
        missing = (op for op in self._operations if op.result not in self._values)
        for op in eliminate_dead_operations([var], missing):
            operands = [self._values[operand] for operand in op.operands]
            is_place_op = op.kind is OperationKind.PLACE
            self._values[op.result] = (
                operands[0] if is_place_op else replay_operation(op, operands, op.result.member)
            )
        return self._values[var]


def _zip_next_results(process: IterativeProcess) -> Program:
    """Traces `next` with three zipped results: state, server output and client output."""
    if not isinstance(process, IterativeProcess):
        raise TypeError(f"Only an IterativeProcess has a canonical form, not {process!r}.")
    if get_placement(state_type := process.initialize.type_signature.result) is not SERVER:
        raise TypeError(f"initialize must return a value at the server, not {state_type}.")
    parameter, result = process.next.type_signature.parameter, process.next.type_signature.result
    if not (isinstance(parameter, StructType) and len(parameter) == 2):
        raise TypeError(
            f"next must take the state and the clients' data, but it takes {parameter}."
        )
    if not (isinstance(result, StructType) and len(result) in (2, 3)):
        raise TypeError(f"next must return two or three results, but it returns {result}.")
    placements = (SERVER, SERVER, CLIENTS)
    for actual, expected in zip(parameter, (SERVER, CLIENTS), strict=True):
        _check_placement([actual], expected)
    for actual, expected in zip(result, placements, strict=False):
        _check_placement(flatten_type(actual), expected)

    def call_next(argument: Value) -> Any:
        return tuple(map(zip_at_placement, [*process.next(argument), to_value(())], placements))

    return trace_program("next", call_next, parameter)


def _check_placement(types: Sequence[Type], expected: Placement) -> None:
    for actual in types:
        if get_placement(actual) is not expected:
            raise CanonicalFormCompilationError(f"next has {actual} where it needs {expected}.")


def _check_single_round_trip(program: Program) -> None:
    depth = compute_aggregation_depths(program)
    for op in program.operations:
        if op.kind is OperationKind.BROADCAST and depth[op.result]:
            raise ValueError(
                "The round makes a second trip to the clients: it has a broadcast dependent on "
                f"aggregate.\n  at {op.source}"
            )
        if op.kind in _UNSUPPORTED_KINDS:
            raise ValueError(
                f"The canonical form does not support federated_{op.kind}.\n  at {op.source}"
            )
    if random_op := _find_repeated_random_draw(program):
        raise ValueError(
            "The form would draw this random value more than once. Give it a key from the state."
            f"\n  at {random_op.source}"
        )
    if not any(op.kind in AGGREGATION_KINDS for op in program.operations):
        raise ValueError("The round aggregates nothing.")


def _find_repeated_random_draw(program: Program) -> Operation | None:
    """Returns an unkeyed random operation that two parts, or all clients, would recompute."""
    local_ops = [
        op
        for op in program.operations
        if op.kind not in AGGREGATION_KINDS | {OperationKind.BROADCAST}
    ]

    def find_dependencies(kinds: Container[OperationKind], *results: Var) -> set[Operation]:
        operands = (var for op in program.operations if op.kind in kinds for var in op.operands)
        return set(eliminate_dead_operations([*operands, *results], local_ops))

    prepare, update = (
        find_dependencies({OperationKind.BROADCAST}),
        find_dependencies((), *program.results[:2]),
    )
    repeated = (prepare & update) | find_dependencies(AGGREGATION_KINDS, program.results[2])
    shared = (op for op in local_ops if op in repeated and not varies_by_client(op.result.type))
    return next((op for op in shared if any(f.has_stateful_random for f in op.functions)), None)


def _extract_initialize(program: Program) -> Computation:
    if any(
        op.kind in COMMUNICATION_KINDS and op.kind is not OperationKind.PLACE
        for op in program.operations
    ):
        raise ValueError("The canonical form does not support communication in initialize.")
    return trace_federated_computation(
        "initialize",
        lambda: _UnplacedReplayer(program, {}).replay_variable(program.results[0]),
        None,
    )


def _bind_results(operations: Sequence[Operation], packed: Value) -> dict[Var, Value]:
    return {op.result: value for op, value in zip(operations, packed, strict=True)}


def _get_result_types(operations: Sequence[Operation]) -> StructType:
    return StructType([op.result.member for op in operations])


def _get_parameter_types(computation: Computation) -> tuple[Type, ...]:
    assert computation.type_signature.parameter
    return computation.type_signature.parameter.get_children()
