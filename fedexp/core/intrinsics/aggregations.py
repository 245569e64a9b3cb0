"""The intrinsics that combine the clients' values into one at the server."""

from typing import Any

import numpy as np

from fedexp.core.backend import get_backend
from fedexp.core.errors import TracingError, get_caller_location
from fedexp.core.intrinsics.operands import (
    INEXACT,
    INTEGER,
    NUMERIC,
    REAL,
    check_accumulator_type,
    check_leaf_types,
    find_invalid_leaf,
    get_value_member_type,
    to_placed_value,
    to_unplaced_value,
)
from fedexp.core.ir.program import OperationKind
from fedexp.core.tracing.computation import Computation
from fedexp.core.tracing.decorators import to_computation
from fedexp.core.tracing.tracer import Value, emit_operation
from fedexp.core.types.definitions import (
    CLIENTS,
    SERVER,
    FederatedType,
    StructType,
    TensorType,
    Type,
    add_batch_axis,
    flatten_type,
    get_tensor_types,
)
from fedexp.core.types.values import flatten_value, unflatten_value

MAX_BITWIDTH = 62


def federated_aggregate(value: Any, zero: Any, accumulate: Any, merge: Any, report: Any) -> Value:
    """Reduces groups of clients from `zero`, merges the groups in order, and reports once.

    The executor chooses the groups, so `zero` should be the identity of an associative `merge`.

    Args:
        value: A value of type `{T}@CLIENTS`.
        zero: The unplaced initial accumulator, of type `A`.
        accumulate: A function or a computation of type `(<A,T> -> A)`.
        merge: A function or a computation of type `(<A,A> -> A)`.
        report: A function or a computation of type `(A -> R)`.

    Returns:
        `R@SERVER`. With no clients, it is `report(zero)`.

    Raises:
        TracingError: If a placement is wrong, or the functions do not have these types.
    """
    return _emit_aggregate(value, zero, accumulate, merge, report)


def federated_collect(value: Any) -> Value:
    """Stacks the tensors of all clients at the server, in client order.

    Memory grows with the client count, so use it only if all values are needed, as for a median.

    Args:
        value: `{T}@CLIENTS`, where `T` has numeric tensors with static shapes.

    Returns:
        `T@SERVER`, with a new leading axis of clients in each tensor.

    Raises:
        TracingError: If `value` has the wrong type or placement.
    """
    values = _to_numeric_operand("federated_collect", value, NUMERIC)
    row_type, tensors = (
        get_value_member_type(values),
        get_tensor_types(get_value_member_type(values)),
    )
    zero = unflatten_value((np.empty((0, *(t.shape or ())), t.dtype) for t in tensors), row_type)
    stacked_type = add_batch_axis(row_type)

    def concatenate_rows(left: Any, right: Any) -> Any:
        pairs = zip(
            flatten_value(left, stacked_type), flatten_value(right, stacked_type), strict=True
        )
        return unflatten_value(map(get_backend().concatenate, pairs), stacked_type)

    def append_row(rows: Any, row: Any) -> Any:
        return concatenate_rows(
            rows, unflatten_value((leaf[None] for leaf in flatten_value(row, row_type)), row_type)
        )

    accumulate = to_computation(append_row, StructType([stacked_type, row_type]))
    return _emit_aggregate(
        values, zero, accumulate, concatenate_rows, lambda rows: rows, collects=True
    )


def _emit_aggregate(
    value: Any, zero: Any, accumulate: Any, merge: Any, report: Any, **attributes: Any
) -> Value:
    values = to_placed_value("federated_aggregate", value, CLIENTS)
    initial_state = to_unplaced_value(
        "The zero of federated_aggregate", zero, get_declared_state_type(accumulate)
    )
    accumulate = to_computation(
        accumulate, StructType([initial_state.type_signature, get_value_member_type(values)])
    )
    state_type = get_declared_state_type(accumulate) or initial_state.type_signature
    merge = to_computation(merge, StructType([state_type, state_type]))
    report = to_computation(report, state_type)
    check_accumulator_type("accumulate", accumulate.type_signature.result, state_type)
    check_accumulator_type("merge", merge.type_signature.result, state_type)
    result = FederatedType(report.type_signature.result, SERVER)
    functions = [accumulate.function, merge.function, report.function]
    return emit_operation(
        OperationKind.AGGREGATE, [values, initial_state], result, functions, **attributes
    )


def federated_sum(value: Any) -> Value:
    """Sums the clients' values elementwise.

    Args:
        value: `{T}@CLIENTS`, where `T` has numeric tensors with static shapes.

    Returns:
        `T@SERVER`. With no clients, it is zeros.

    Raises:
        TracingError: If `value` has the wrong type or placement.
    """
    return _emit_reduction(OperationKind.SUM, _to_numeric_operand("federated_sum", value, NUMERIC))


def federated_mean(value: Any, weight: Any = None) -> Value:
    """Averages the clients' values elementwise, optionally with weights.

    Args:
        value: `{T}@CLIENTS`, where `T` has floating-point or complex tensors with static shapes.
        weight: A real scalar at each client. The result is then Σwx / Σw.

    Returns:
        `T@SERVER`. With no clients, a weighted mean is NaN, and an unweighted mean raises
        `RuntimeError` at run time.

    Raises:
        TracingError: If `value` or `weight` has the wrong type or placement.
    """
    values = _to_numeric_operand("federated_mean", value, INEXACT)
    if weight is None:
        return _emit_reduction(OperationKind.MEAN, values)
    weights = _to_numeric_operand("The weight of federated_mean", weight, REAL)
    if getattr(get_value_member_type(weights), "shape", None) != ():
        raise TracingError(f"weight must be a scalar, but its type is {weights.type_signature}.")
    return _emit_reduction(OperationKind.WEIGHTED_MEAN, values, weights)


def federated_min(value: Any) -> Value:
    """Computes the elementwise minimum of the clients' values.

    Args:
        value: `{T}@CLIENTS`, where `T` has real tensors with static shapes.

    Returns:
        `T@SERVER`. With no clients, it is the dtype's highest value.

    Raises:
        TracingError: If `value` is not at the clients.
        ValueError: If a tensor is not real, or its shape is not static.
    """
    return _emit_reduction(OperationKind.MIN, _to_ordered_operand("federated_min", value))


def federated_max(value: Any) -> Value:
    """Computes the elementwise maximum of the clients' values.

    Args:
        value: `{T}@CLIENTS`, where `T` has real tensors with static shapes.

    Returns:
        `T@SERVER`. With no clients, it is the dtype's lowest value.

    Raises:
        TracingError: If `value` is not at the clients.
        ValueError: If a tensor is not real, or its shape is not static.
    """
    return _emit_reduction(OperationKind.MAX, _to_ordered_operand("federated_max", value))


def federated_secure_sum(value: Any, max_input: Any) -> Value:
    """Simulates a secure sum of integers from 0 to `max_input`. No cryptography runs.

    An input out of range, or a sum that overflows its dtype, raises `ComputationError` at run time.

    Args:
        value: `{T}@CLIENTS`, where `T` has integer tensors with static shapes.
        max_input: An unplaced integer, or a struct of them that matches `T`.

    Returns:
        `T@SERVER`. With no clients, it is zeros.

    Raises:
        TracingError: If `value` or `max_input` has the wrong type or placement.
    """
    return _emit_secure_sum(OperationKind.SECURE_SUM, value, max_input)


def federated_secure_sum_bitwidth(value: Any, bitwidth: Any) -> Value:
    """Simulates a secure sum of integers from 0 to `2**bitwidth - 1`. No cryptography runs.

    An input or a `bitwidth` out of range, or a sum that overflows its dtype, raises
    `ComputationError` at run time.

    Args:
        value: `{T}@CLIENTS`, where `T` has integer tensors with static shapes.
        bitwidth: An unplaced integer from 1 to 62, or a struct of them that matches `T`.

    Returns:
        `T@SERVER`. With no clients, it is zeros.

    Raises:
        TracingError: If `value` or `bitwidth` has the wrong type or placement.
    """
    return _emit_secure_sum(OperationKind.SECURE_SUM_BITWIDTH, value, bitwidth)


def federated_secure_modular_sum(value: Any, modulus: Any) -> Value:
    """Simulates a secure sum of any integers, modulo `modulus`. No cryptography runs.

    Args:
        value: `{T}@CLIENTS`, where `T` has integer tensors with static shapes.
        modulus: An unplaced integer, or a struct of them that matches `T`. If it is not positive,
            or its residues do not fit the dtype, `ComputationError` is raised at run time.

    Returns:
        `T@SERVER`. With no clients, it is zeros.

    Raises:
        TracingError: If `value` or `modulus` has the wrong type or placement.
    """
    return _emit_secure_sum(OperationKind.SECURE_MODULAR_SUM, value, modulus)


def get_declared_state_type(step: Any) -> Type | None:
    """Returns the first parameter type of a reduction `step`, or `None` if it is undeclared."""
    parameter = step.type_signature.parameter if isinstance(step, Computation) else None
    return parameter[0] if isinstance(parameter, StructType) and len(parameter) else None


def get_bound_indices(bound: Type, value: Type, start: int = 0) -> list[int]:
    """Returns, for each leaf of a secure sum's `value`, the index of its leaf in `bound`."""
    if not (isinstance(bound, StructType) and isinstance(value, StructType)):
        return [start] * len(flatten_type(value))
    indices = []
    for bound_member, value_member in zip(bound, value, strict=True):
        indices += get_bound_indices(bound_member, value_member, start)
        start += len(flatten_type(bound_member))
    return indices


def _to_numeric_operand(name: str, operand: Any, kinds: str) -> Value:
    values = to_placed_value(name, operand, CLIENTS)
    check_leaf_types(name, values.type_signature, kinds)
    return values


def _to_ordered_operand(name: str, operand: Any) -> Value:
    values = to_placed_value(name, operand, CLIENTS)
    if message := find_invalid_leaf(name, values.type_signature, REAL):
        raise ValueError(f"{message}\n  at {get_caller_location()}")
    return values


def _emit_reduction(kind: OperationKind, values: Value, *extra_operands: Value) -> Value:
    return emit_operation(
        kind, [values, *extra_operands], FederatedType(get_value_member_type(values), SERVER)
    )


def _emit_secure_sum(kind: OperationKind, operand: Any, parameter: Any) -> Value:
    name = f"federated_{kind}"
    values = _to_numeric_operand(name, operand, INTEGER)
    needs_int64 = isinstance(parameter, int) and parameter >= 2**31
    bound = to_unplaced_value(
        f"The bound of {name}", parameter, TensorType("int64") if needs_int64 else None
    )
    check_leaf_types(name, bound.type_signature, INTEGER)
    if not _is_valid_bound_type(bound.type_signature, get_value_member_type(values)):
        raise TracingError(
            f"{name} needs one integer, or a struct of them that matches "
            f"{get_value_member_type(values)}, but got {bound.type_signature}."
        )
    return _emit_reduction(kind, values, bound)


def _is_valid_bound_type(bound: Type, value: Type) -> bool:
    if isinstance(bound, StructType) and isinstance(value, StructType) and len(bound) == len(value):
        same_names = all(
            b in (None, v) or not v for b, v in zip(bound.names, value.names, strict=True)
        )
        return same_names and all(map(_is_valid_bound_type, bound, value))
    return isinstance(bound, TensorType) and bound.shape == ()
