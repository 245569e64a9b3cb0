"""Local functions: tensor code with a type and no placements, which is opaque to the compiler."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedexp.core.backend import FlatFunction, get_backend
from fedexp.core.errors import TracingError
from fedexp.core.types.definitions import FederatedType, FunctionType, StructType, TensorType, Type
from fedexp.core.types.values import Leaves, Tensor


@dataclass(frozen=True, eq=False)
class LocalFunction:
    """A typed function whose `body` maps the parameter's leaves to the result's leaves."""

    name: str
    type: FunctionType
    body: FlatFunction

    @cached_property
    def traced(self) -> Any:
        """The backend's trace of `body`."""
        return get_backend().trace_function(self.name, self.body, self.type.parameter)

    @cached_property
    def has_stateful_random(self) -> bool:
        """Whether the function draws random numbers without an explicit key."""
        return get_backend().has_stateful_random(self.traced)

    @cached_property
    def cache_key(self) -> Hashable:
        """Equal only for functions that compute the same results, however they were traced."""
        fingerprint = get_backend().compute_fingerprint(self.traced)
        return self if fingerprint is None else (self.name, self.type, fingerprint)

    def __call__(self, leaves: Sequence[Tensor]) -> Leaves:
        return get_backend().call_trace(self.traced, leaves)


TraceCache = dict[Any, LocalFunction]

_active_cache: ContextVar[tuple[TraceCache, Counter[Any]] | None] = ContextVar(
    "trace_cache", default=None
)


@contextmanager
def reuse_traces(cache: TraceCache) -> Iterator[None]:
    """Looks local functions up in `cache` by name, type and occurrence, and adds missing ones.

    The caller guarantees that the enclosed code traces the same functions each time.
    """
    token = _active_cache.set((cache, Counter()))
    try:
        yield
    finally:
        _active_cache.reset(token)


def trace_local_function(
    name: str, function: Callable[..., Any], parameter: Type | None
) -> LocalFunction:
    """Traces a Python `function` of one argument, or of none if `parameter` is `None`."""
    if (active_cache := _active_cache.get()) is None or get_backend().is_tracing_function():
        return _trace_uncached(name, function, parameter)
    cache, occurrence_counts = active_cache
    occurrence_counts[name, parameter] += 1
    if (key := (name, parameter, occurrence_counts[name, parameter])) not in cache:
        cache[key] = _trace_uncached(name, function, parameter)
    return cache[key]


def _trace_uncached(
    name: str, function: Callable[..., Any], parameter: Type | None
) -> LocalFunction:
    if parameter and parameter.contains(FederatedType, FunctionType):
        raise TracingError(
            f"{name} is a local function, so it cannot take {parameter}.",
            hint="Declare the member's type, and apply the function with federated_map.",
        )
    backend = get_backend()
    result_types: deque[Type] = deque(maxlen=2)

    def call_on_leaves(leaves: Sequence[Tensor]) -> Leaves:
        with backend.enter_function_scope():
            result = function(backend.to_structure(leaves, parameter)) if parameter else function()
        if result is None:
            raise TracingError(f"{name} returned None.", hint="Return a value, or () for none.")
        result_leaves, result_type = backend.from_structure(result)
        result_types.append(result_type)
        return result_leaves

    traced = backend.trace_function(name, call_on_leaves, parameter)
    result_type = _generalize_dimensions(result_types[0], result_types[-1])
    local_function = LocalFunction(name, FunctionType(parameter, result_type), call_on_leaves)
    vars(local_function)["traced"] = traced
    return local_function


def _generalize_dimensions(left: Type, right: Type) -> Type:
    """Returns `left`, with each dimension in which two traces differ made unknown."""
    if left == right:
        return left
    if isinstance(left, StructType):
        return left.with_members(map(_generalize_dimensions, left, right.get_children()))
    assert isinstance(left, TensorType)
    assert isinstance(right, TensorType)
    pairs = zip(left.shape or (), right.shape or (), strict=True)
    return TensorType(left.dtype, [size if size == other else None for size, other in pairs])
