"""A stateful process, defined by an initialization and a round."""

from dataclasses import dataclass

from fedexp.core.tracing.computation import Computation
from fedexp.core.types.definitions import StructType, Type


@dataclass(frozen=True, init=False)
class IterativeProcess:
    """A pair of computations that create a state and advance it by one round.

    Args:
        initialize_fn: A computation without parameters that returns the initial state.
        next_fn: A computation that takes the state as its first or only parameter, and returns the
            new state as its first or only result.

    Attributes:
        initialize: `initialize_fn`.
        next: `next_fn`.
        state_type: The type of the state, as `next` declares it.

    Raises:
        TypeError: If an argument is not a computation with declared types, `initialize_fn` has a
            parameter, or the state types do not match.
    """

    initialize: Computation
    next: Computation
    state_type: Type

    def __init__(self, initialize_fn: Computation, next_fn: Computation) -> None:
        check_computation("initialize", initialize_fn)
        check_computation("next", next_fn)
        initial_type, next_type = initialize_fn.type_signature, next_fn.type_signature
        if initial_type.parameter is not None:
            raise TypeError(
                f"initialize must take no argument, but it takes {initial_type.parameter}."
            )
        candidates = _get_state_candidates(next_type.parameter)
        state = next((t for t in candidates if t.is_assignable_from(initial_type.result)), None)
        if state is None:
            raise TypeError(
                f"initialize returns {initial_type.result}, which is not the first parameter "
                f"of next: {next_type}."
            )
        if not any(map(state.is_assignable_from, _get_state_candidates(next_type.result))):
            raise TypeError(
                f"next must return the state {state} first, but its type is {next_type}."
            )
        object.__setattr__(self, "initialize", initialize_fn)
        object.__setattr__(self, "next", next_fn)
        object.__setattr__(self, "state_type", state)


def check_computation(role: str, candidate: object) -> None:
    if not isinstance(candidate, Computation):
        raise TypeError(
            f"{role} must be a computation with declared types, but it is {candidate!r}. "
            "Decorate it with @federated_computation(...) or @local_computation(...)."
        )


def _get_state_candidates(type_: Type | None) -> list[Type]:
    if isinstance(type_, StructType):
        return [type_, *type_.members[:1]]
    return [type_] if type_ else []
