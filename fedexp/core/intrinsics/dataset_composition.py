"""Builds each client's dataset at the client, from an argument such as its id."""

from collections.abc import Iterator
from typing import Any

from fedexp.core.intrinsics.placement import federated_map
from fedexp.core.tracing.computation import Computation, trace_federated_computation
from fedexp.core.tracing.iterative_process import IterativeProcess, check_computation
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.definitions import CLIENTS, FederatedType, SequenceType, StructType, Type

MemberPath = tuple[int, ...]


class SequenceTypeNotAssignableError(TypeError):
    """The body takes client sequences, but none accepts the dataset computation's result."""


class SequenceTypeNotFoundError(TypeError):
    """The body has no parameter that is a sequence at the clients."""


class MultipleMatchingSequenceTypesError(TypeError):
    """Several parameters of the body accept the dataset computation's result."""


def compose_dataset_computation_with_computation(
    dataset_computation: Computation, computation_body: Computation
) -> Computation:
    """Makes a computation build its client datasets at the clients.

    Args:
        dataset_computation: A computation of type `(P -> E*)`.
        computation_body: A computation with exactly one parameter, possibly nested in structs, that
            accepts `{E*}@CLIENTS`.

    Returns:
        A computation that takes `{P}@CLIENTS` in place of that parameter.

    Raises:
        SequenceTypeNotFoundError: If the body's struct parameter has no client sequence.
        SequenceTypeNotAssignableError: If it has some, but none accepts `{E*}@CLIENTS`.
        MultipleMatchingSequenceTypesError: If several accept it.
        TypeError: If an argument is not a computation of the required type.
    """
    check_computation("The dataset computation", dataset_computation)
    check_computation("The body", computation_body)
    signature = dataset_computation.type_signature
    parameter = computation_body.type_signature.parameter
    if signature.parameter is None or not isinstance(signature.result, SequenceType):
        raise TypeError(f"dataset_computation must be (P -> E*), but its type is {signature}.")
    if parameter is None:
        raise TypeError(f"{computation_body.name} has no parameter that could take a dataset.")
    path = _find_dataset_path(parameter, signature.result)

    def build_datasets(argument: Value, subpath: MemberPath) -> Any:
        if not subpath:
            return federated_map(dataset_computation, argument)
        members = list(argument)
        members[subpath[0]] = build_datasets(members[subpath[0]], subpath[1:])
        return tuple(members)

    def call_body(argument: Value) -> Any:
        return computation_body(build_datasets(argument, path))

    composed_parameter = _replace_at_path(
        parameter, path, FederatedType(signature.parameter, CLIENTS)
    )
    return trace_federated_computation(computation_body.name, call_body, composed_parameter)


def compose_dataset_computation_with_iterative_process(
    dataset_computation: Computation, process: IterativeProcess
) -> IterativeProcess:
    """Applies `compose_dataset_computation_with_computation` to the `next` of a process.

    Args:
        dataset_computation: A computation of type `(P -> E*)`.
        process: A process whose `next` has exactly one parameter that accepts `{E*}@CLIENTS`.

    Returns:
        A process with the same `initialize`, whose `next` takes `{P}@CLIENTS` at that position.

    Raises:
        TypeError: If `process` is not an `IterativeProcess`, its state contains a sequence, or the
            composition of `next` raises it or one of its subclasses.
    """
    if not isinstance(process, IterativeProcess):
        raise TypeError(f"Expected an IterativeProcess, but got {process!r}.")
    if (state := process.initialize.type_signature.result).contains(SequenceType):
        raise TypeError(f"The state of a composed process cannot hold a sequence: it is {state}.")
    composed = compose_dataset_computation_with_computation(dataset_computation, process.next)
    return IterativeProcess(process.initialize, composed)


def _find_dataset_path(parameter: Type, dataset: SequenceType) -> MemberPath:
    candidates = dict(_iterate_client_sequences(parameter, ()))
    dataset_type = FederatedType(dataset, CLIENTS)
    matches = [
        path for path, candidate in candidates.items() if candidate.is_assignable_from(dataset_type)
    ]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise MultipleMatchingSequenceTypesError(
            f"{dataset_type} matches several members of {parameter}."
        )
    message = f"No member of {parameter} accepts the dataset computation's {dataset_type}."
    if not isinstance(parameter, StructType):
        raise TypeError(message)
    raise (SequenceTypeNotAssignableError if candidates else SequenceTypeNotFoundError)(message)


def _iterate_client_sequences(type_: Type, path: MemberPath) -> Iterator[tuple[MemberPath, Type]]:
    match type_:
        case FederatedType(SequenceType(), placement) if placement is CLIENTS:
            yield path, type_
        case StructType():
            for index, member in enumerate(type_):
                yield from _iterate_client_sequences(member, (*path, index))


def _replace_at_path(type_: Type, path: MemberPath, replacement: Type) -> Type:
    if not (path and isinstance(type_, StructType)):
        return replacement
    members = list(type_)
    members[path[0]] = _replace_at_path(members[path[0]], path[1:], replacement)
    return type_.with_members(members)
