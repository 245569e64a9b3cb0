"""The intrinsics that place, move and transform federated values."""

from typing import Any

import numpy as np

from fedexp.core.errors import TracingError
from fedexp.core.intrinsics.operands import (
    get_value_member_type,
    to_placed_value,
    to_unplaced_value,
)
from fedexp.core.ir.program import OperationKind
from fedexp.core.tracing.decorators import to_computation
from fedexp.core.tracing.tracer import Value, emit_operation, place_value
from fedexp.core.types.definitions import (
    CLIENTS,
    SERVER,
    FederatedType,
    Placement,
    SequenceType,
    StructType,
    TensorType,
    get_placement,
    varies_by_client,
)

_KEY = TensorType(np.int32)


def federated_value(value: Any, placement: Placement) -> Value:
    """Places an unplaced value at the server, or at every client.

    Args:
        value: An unplaced value or a constant, of type `T`.
        placement: `SERVER` or `CLIENTS`.

    Returns:
        An all-equal value: `T@SERVER` or `T@CLIENTS`.

    Raises:
        TracingError: If `value` has a placement, or `placement` is invalid.
    """
    return place_value(
        to_unplaced_value("The value of federated_value", value), _validate_placement(placement)
    )


def federated_eval(fn: Any, placement: Placement) -> Value:
    """Calls a function at the server, or separately at each client.

    Args:
        fn: A function or a computation of type `( -> T)`.
        placement: `SERVER` or `CLIENTS`.

    Returns:
        `T@SERVER` or `{T}@CLIENTS`.

    Raises:
        TracingError: If `fn` needs an argument or has placements, or `placement` is invalid.
    """
    return to_computation(fn, None).emit_call(None, _validate_placement(placement))


def federated_broadcast(value: Any) -> Value:
    """Sends the server's value to every client.

    Args:
        value: A value of type `T@SERVER`.

    Returns:
        An all-equal value of type `T@CLIENTS`.

    Raises:
        TracingError: If `value` is not at the server.
    """
    server_value = to_placed_value("federated_broadcast", value, SERVER)
    return emit_operation(
        OperationKind.BROADCAST,
        [server_value],
        FederatedType(get_value_member_type(server_value), CLIENTS, all_equal=True),
    )


def federated_zip(value: Any) -> Value:
    """Converts a struct of federated values to a federated struct.

    Args:
        value: A possibly nested struct of values at one placement.

    Returns:
        One value at that placement, whose member is the struct.

    Raises:
        TracingError: If a member is unplaced, or the placements differ.
    """
    return to_placed_value("federated_zip", value)


def federated_map(fn: Any, arg: Any) -> Value:
    """Applies a function at each client, or at the server.

    Args:
        fn: A function or a computation of type `(T -> U)`.
        arg: `{T}@CLIENTS` or `T@SERVER`. A struct of federated values is zipped first.

    Returns:
        `{U}@CLIENTS` or `U@SERVER`.

    Raises:
        TracingError: If `arg` is not at one placement, or `fn` has placements or does not accept
            `T`.
    """
    argument = to_placed_value("federated_map", arg)
    computation = to_computation(fn, get_value_member_type(argument))
    return computation.emit_call(argument, get_placement(argument.type_signature))


def federated_map_all_equal(fn: Any, arg: Any) -> Value:
    """Applies a deterministic function to a value that is equal at all clients.

    Args:
        fn: A function or a computation of type `(T -> U)`.
        arg: An all-equal value of type `T@CLIENTS`.

    Returns:
        An all-equal value of type `U@CLIENTS`.

    Raises:
        TracingError: If `arg` is not all-equal at the clients, or `fn` does not accept `T`.
    """
    argument = to_placed_value("federated_map_all_equal", arg, CLIENTS)
    if varies_by_client(argument.type_signature):
        raise TracingError(
            f"federated_map_all_equal needs an all-equal value, but got {argument.type_signature}.",
            hint="Use federated_map.",
        )
    function = to_computation(fn, get_value_member_type(argument)).function
    result = FederatedType(function.type.result, CLIENTS, all_equal=True)
    return emit_operation(OperationKind.CALL, [argument], result, [function])


def federated_select(client_keys: Any, max_key: Any, server_val: Any, select_fn: Any) -> Value:
    """Sends each client `select_fn(server_val, key)` for each of its keys.

    Args:
        client_keys: `{int32[N]}@CLIENTS`, with a static `N`. A key outside `[0, max_key]` raises
            `ComputationError` at run time.
        max_key: The largest valid key, as `int32@SERVER`.
        server_val: The value to select from, as `T@SERVER`.
        select_fn: A function or a computation of type `(<T,int32> -> U)`.

    Returns:
        `{U*}@CLIENTS`, in the order of each client's keys.

    Raises:
        TracingError: If an operand has the wrong type or placement.
    """
    return _emit_select(client_keys, max_key, server_val, select_fn, secure=False)


def federated_secure_select(
    client_keys: Any, max_key: Any, server_val: Any, select_fn: Any
) -> Value:
    """Simulates a `federated_select` that hides the keys. No cryptography runs.

    Args:
        client_keys: `{int32[N]}@CLIENTS`, as for `federated_select`.
        max_key: The largest valid key, as `int32@SERVER`.
        server_val: The value to select from, as `T@SERVER`.
        select_fn: A function or a computation of type `(<T,int32> -> U)`.

    Returns:
        `{U*}@CLIENTS`, in the order of each client's keys.

    Raises:
        TracingError: If an operand has the wrong type or placement.
    """
    return _emit_select(client_keys, max_key, server_val, select_fn, secure=True)


def _emit_select(
    client_keys: Any, max_key: Any, server_val: Any, fn: Any, *, secure: bool
) -> Value:
    name = "federated_secure_select" if secure else "federated_select"
    keys = to_placed_value(name, client_keys, CLIENTS)
    key_bound = to_placed_value(name, max_key, SERVER)
    table = to_placed_value(name, server_val, SERVER)
    match get_value_member_type(keys):
        case TensorType(_KEY.dtype, (int(),)):
            pass
        case _:
            raise TracingError(f"{name} needs keys of int32[N], but got {keys.type_signature}.")
    if get_value_member_type(key_bound) != _KEY:
        raise TracingError(f"{name} needs an int32 max_key, but got {key_bound.type_signature}.")
    function = to_computation(fn, StructType([get_value_member_type(table), _KEY])).function
    result = FederatedType(SequenceType(function.type.result), CLIENTS)
    return emit_operation(
        OperationKind.SELECT, [keys, key_bound, table], result, [function], secure=secure
    )


def _validate_placement(placement: Placement) -> Placement:
    if not isinstance(placement, Placement):
        raise TracingError(f"placement must be CLIENTS or SERVER, not {placement!r}.")
    return placement
