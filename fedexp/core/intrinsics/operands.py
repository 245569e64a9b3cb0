"""Conversion and validation of the operands of intrinsics."""

from typing import Any

from fedexp.core.errors import TracingError
from fedexp.core.tracing.tracer import Value, to_value, zip_at_placement
from fedexp.core.types.definitions import (
    CLIENTS,
    SERVER,
    FederatedType,
    Placement,
    TensorType,
    Type,
    flatten_type,
    get_leaf_types,
    get_member_type,
    get_placement,
)

INTEGER, REAL, INEXACT, NUMERIC = "iu", "iufV", "fcV", "iufcV"  # bfloat16's kind is V
_KIND_NAMES = {INTEGER: "integer", REAL: "real", INEXACT: "floating-point", NUMERIC: "numeric"}
_PLACEMENT_HINTS = {
    (None, SERVER): "Place it first: federated_value(x, SERVER).",
    (None, CLIENTS): "Place it first: federated_value(x, CLIENTS).",
    (SERVER, CLIENTS): "Send it to the clients first: federated_broadcast(x).",
    (CLIENTS, SERVER): "Combine the clients' values first, for example with federated_mean(x).",
}


def get_value_member_type(value: Value) -> Type:
    return get_member_type(value.type_signature)


def to_placed_value(name: str, operand: Any, placement: Placement | None = None) -> Value:
    """Returns `operand` as one federated value, zipping a struct. Checks `placement` if set."""
    value = to_value(operand)
    placements = {get_placement(part) for part in flatten_type(value.type_signature)} or {placement}
    if len(placements) > 1:
        raise TracingError(
            f"{name} needs values at one placement, but got {value.type_signature}.",
            hint=_PLACEMENT_HINTS[None, CLIENTS if CLIENTS in placements else SERVER]
            if None in placements
            else _PLACEMENT_HINTS[SERVER, CLIENTS],
        )
    actual = placements.pop()
    if actual is None or placement not in (None, actual):
        expected = f"a value at {placement}" if placement else "a federated value"
        raise TracingError(
            f"{name} needs {expected}, but got {value.type_signature}.",
            hint=_PLACEMENT_HINTS[actual, placement or CLIENTS],
        )
    return zip_at_placement(value, actual)


def to_unplaced_value(name: str, operand: Any, expected: Type | None = None) -> Value:
    value = to_value(operand, expected)
    if value.type_signature.contains(FederatedType):
        raise TracingError(f"{name} must have no placement, but it is {value.type_signature}.")
    return value


def find_invalid_leaf(name: str, type_: Type, kinds: str) -> str | None:
    """Returns an error message if a leaf of `type_` is not a static-shape tensor of `kinds`."""
    for leaf in get_leaf_types(type_):
        if not isinstance(leaf, TensorType) or leaf.dtype.kind not in kinds:
            return f"{name} needs {_KIND_NAMES[kinds]} tensors, but {type_} holds {leaf}."
        if leaf.size is None:
            return f"{name} needs fully known shapes, but {type_} holds {leaf}."
    return None


def check_leaf_types(name: str, type_: Type, kinds: str) -> None:
    if message := find_invalid_leaf(name, type_, kinds):
        raise TracingError(message)


def check_accumulator_type(name: str, result_type: Type, state: Type) -> None:
    if not state.is_assignable_from(result_type):
        raise TracingError(
            f"{name} must return its accumulator, {state}, but returns {result_type}.",
            hint="If a shape changes, declare the types with "
            " @local_computation, with None for that dimension.",
        )
