"""Operations on sequences. On a federated sequence, each runs at every member."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from fedexp.core.client_store import ClientStore
from fedexp.core.errors import TracingError
from fedexp.core.intrinsics.aggregations import get_declared_state_type
from fedexp.core.intrinsics.operands import (
    NUMERIC,
    check_accumulator_type,
    check_leaf_types,
    get_value_member_type,
    to_placed_value,
)
from fedexp.core.ir.local_evaluation import evaluate_operation, to_local_function
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.ir.program import Operation, OperationKind, Var
from fedexp.core.tracing.computation import Computation, FederatedComputation
from fedexp.core.tracing.decorators import to_computation
from fedexp.core.tracing.tracer import (
    Value,
    emit_operation,
    is_placement_free,
    place_value,
    to_value,
    zip_at_placement,
)
from fedexp.core.types.definitions import (
    FederatedType,
    FunctionType,
    Placement,
    SequenceType,
    StructType,
    TensorType,
    Type,
    add_batch_axis,
    add_placement,
    flatten_type,
    get_leaf_types,
    get_member_type,
    get_placement,
    get_tensor_types,
)
from fedexp.core.types.values import Leaves, Tensor

CLIENT_ID, KEY, MASK = TensorType(str), TensorType(np.int64), TensorType(np.bool_, [None])
SHARE = TensorType(np.float32)


def sequence_map(fn: Any, arg: Any, *, rowwise: bool = False) -> Value:
    """Applies a function to each element of a sequence.

    Args:
        fn: A function or a computation of type `(T -> U)`.
        arg: A sequence `T*`, or a federated sequence.
        rowwise: Declares that the elements are batches, and that `fn` maps each row independently.
            The engine may then pass it the rows of many batches at once.

    Returns:
        `U*`, at the placement of `arg`.

    Raises:
        TracingError: If `arg` is not a sequence, or `fn` does not accept `T` or returns no tensor.
    """
    sequence, element, placement = _unpack_sequence_operand("sequence_map", arg)
    function = to_computation(fn, element)
    if not get_leaf_types(function.type_signature.result):
        raise TracingError("The function of sequence_map must return at least one tensor.")
    settings = {"rowwise": True} if rowwise else {}
    result = add_placement(SequenceType(function.type_signature.result), placement)
    return _emit_loop(OperationKind.SEQUENCE_MAP, [sequence], result, function, **settings)


def sequence_sum(value: Any) -> Value:
    """Sums the elements of a sequence.

    Args:
        value: A sequence `T*` of numeric tensors with static shapes, or a federated sequence.

    Returns:
        `T`, at the placement of `value`. For an empty sequence, it is zeros.

    Raises:
        TracingError: If `value` is not such a sequence.
    """
    sequence, element, placement = _unpack_sequence_operand("sequence_sum", value)
    check_leaf_types("sequence_sum", element, NUMERIC)
    return emit_operation(OperationKind.SEQUENCE_SUM, [sequence], add_placement(element, placement))


def sequence_reduce(
    value: Any, zero: Any, op: Any, context: Any = None, *, masked: bool = False
) -> Value:
    """Reduces a sequence in order, with `op(state, element[, context][, mask])`.

    Args:
        value: A sequence, or a federated sequence.
        zero: The initial state: unplaced, or at the placement of `value`.
        op: A function or a computation that returns the next state.
        context: A value that is passed to every step: unplaced, or at the placement of `value`.
        masked: Declares that the elements are batches, and that `op` ignores the rows where `mask`
            is false. The engine may then pad a short batch.

    Returns:
        The final state, at the placement of `value`.

    Raises:
        TracingError: If an operand has the wrong type or placement, or `op` does not return the
            state's type.
    """
    name = "sequence_reduce"
    sequence, element, placement = _unpack_sequence_operand(name, value)
    operands = [sequence, _to_colocated_operand(name, zero, placement, get_declared_state_type(op))]
    if context is not None:
        operands.append(_to_colocated_operand(name, context, placement))
    if masked and not (get_leaf_types(element) and all(t.shape for t in get_tensor_types(element))):
        raise TracingError(f"A masked {name} needs batches of rows, but got {element}.")
    zero_type, *context_types = map(get_value_member_type, operands[1:])
    step = to_computation(
        op, StructType([zero_type, element, *context_types, *([MASK] if masked else [])])
    )
    state_type = get_declared_state_type(step) or zero_type
    check_accumulator_type(f"The op of {name}", step.type_signature.result, state_type)
    result = add_placement(state_type, placement)
    return _emit_loop(OperationKind.SEQUENCE_REDUCE, operands, result, step, masked=masked)


def read_batches(
    store: ClientStore,
    client_id: Any,
    key: Any = None,
    share: Any = None,
    *,
    batch_size: int,
    epochs: int = 1,
    shuffle: bool = True,
    row_keys: bool = False,
) -> Value:
    """Reads a client's rows from a store, as a sequence of batches.

    On the engine, the operands cannot be computed at the clients, because a round is planned from
    its clients' sizes.

    Args:
        store: The client store. The program records only its fingerprint, so pass it to the
            executor too.
        client_id: The client's id, as a string scalar, which may be federated.
        key: An int64 random key. Without it, rows are read in their stored order.
        share: A float32 fraction. The sequence ends after that fraction of its batches, rounded up.
        batch_size: The number of rows in a batch. An epoch's last batch may have fewer.
        epochs: The number of passes over the rows.
        shuffle: Whether `key` shuffles each epoch.
        row_keys: Whether each batch has the additional member `key`, with a random key for each
            row.

    Returns:
        A sequence of batches, at the placement of `client_id`.

    Raises:
        ValueError: If `batch_size` or `epochs` is below 1, or `row_keys` is set without `key`.
        TracingError: If an operand has the wrong type or placement.
    """
    if min(batch_size, epochs) < 1:
        raise ValueError(f"{batch_size=} and {epochs=} must both be at least 1.")
    if row_keys and key is None:
        raise ValueError("read_batches needs a key to make row_keys from.")
    client = to_value(client_id)
    placement, operands = get_placement(client.type_signature), []
    for argument, expected in ((client, CLIENT_ID), (key, KEY), (share, SHARE)):
        if argument is not None:
            operands.append(
                operand := _to_colocated_operand("read_batches", argument, placement, expected)
            )
            if get_value_member_type(operand) != expected:
                raise TracingError(f"read_batches needs {expected}, not {operand.type_signature}.")
    row = store.row_type
    settings = {"store": store.fingerprint, "batch_size": batch_size, "epochs": epochs}
    settings |= {} if shuffle else {"shuffle": False}
    if row_keys:
        row = StructType([*zip(row.names, row, strict=True), ("key", KEY)], row.container)
        settings["row_keys"] = True
    result = add_placement(SequenceType(add_batch_axis(row)), placement)
    return emit_operation(OperationKind.READ_BATCHES, operands, result, (), **settings)


def _emit_loop(
    kind: OperationKind, operands: list[Value], result: Type, body: Computation, **attributes: Any
) -> Value:
    """Emits a sequence operation or, if `body` has free variables, a call that captures them."""
    captured = body.program.free_variables if isinstance(body, FederatedComputation) else []
    if not captured:
        return emit_operation(kind, operands, result, [body.function], **attributes)
    if not is_placement_free(body.program) or any(get_placement(var.type) for var in captured):
        raise TracingError(f"{body.name} runs inside {kind}, so it cannot use federated values.")
    placement = get_placement(result)
    argument = zip_at_placement(
        to_value([*operands, *(Value(var.type, var) for var in captured)]), placement
    )
    parameter = get_value_member_type(argument)

    def run_loop(leaves: Sequence[Tensor]) -> Leaves:
        remaining = iter(leaves)
        member_leaves = [
            list(islice(remaining, len(flatten_type(member))))
            for member in parameter.get_children()
        ]
        function = to_local_function(
            body.program, dict(zip(captured, member_leaves[len(operands) :], strict=True))
        )
        variables = tuple(Var(get_value_member_type(operand)) for operand in operands)
        op = Operation(kind, variables, Var(get_member_type(result)), (function,), attributes)
        return evaluate_operation(op, member_leaves[: len(operands)])

    signature = FunctionType(parameter, get_member_type(result))
    return emit_operation(
        OperationKind.CALL, [argument], result, [LocalFunction(kind, signature, run_loop)]
    )


def _unpack_sequence_operand(name: str, operand: Any) -> tuple[Value, Type, Placement | None]:
    value = to_value(operand)
    sequence = get_value_member_type(value)
    if not isinstance(sequence, SequenceType):
        raise TracingError(f"{name} needs a sequence, but got {value.type_signature}.")
    return value, sequence.element, get_placement(value.type_signature)


def _to_colocated_operand(
    name: str, operand: Any, placement: Placement | None, expected: Type | None = None
) -> Value:
    """Returns `operand` at `placement`, and places it there if it is unplaced."""
    value = to_value(operand, expected)
    if not value.type_signature.contains(FederatedType):
        return place_value(value, placement)
    if placement is None:
        raise TracingError(f"{name} on an unplaced sequence cannot use {value.type_signature}.")
    return to_placed_value(name, value, placement)
