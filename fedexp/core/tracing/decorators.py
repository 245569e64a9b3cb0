"""Decorators that trace Python functions into computations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fedexp.core.backend import get_backend, require_tensorflow
from fedexp.core.errors import TracingError
from fedexp.core.ir.local_function import trace_local_function
from fedexp.core.tracing.computation import (
    Computation,
    LocalComputation,
    trace_federated_computation,
)
from fedexp.core.tracing.introspection import get_signature
from fedexp.core.tracing.tracer import Value, is_tracing, to_value
from fedexp.core.types.containers import Names, pack_struct
from fedexp.core.types.definitions import StructType, Type, to_type
from fedexp.core.types.values import get_ordered_members, infer_type

Function = Callable[..., Any]
ComputationBuilder = Callable[[str, Function, Type | None], Computation]


def local_computation(*args: Any) -> Any:
    """Decorator that traces tensor code, such as `keras.ops`, on any backend.

    Args:
        *args: The function, the types of its parameters, or both. With types, the function is
            traced when it is defined. Without, it is traced for the argument types of each call.

    Returns:
        The computation, or a decorator if `args` has no function.

    Raises:
        TracingError: If the types have placements or do not match the function's parameters, or the
            function returns `None`.
    """
    return _apply_decorator(_build_local, args)


def tf_computation(*args: Any) -> Any:
    """Decorator that traces TensorFlow code.

    The function may create variables and Keras objects. Each call gets new ones.

    Args:
        *args: The function, the types of its parameters, or both, as for `local_computation`.

    Returns:
        The computation, or a decorator if `args` has no function.

    Raises:
        UsageError: If the backend is not TensorFlow.
        TracingError: As for `local_computation`, or if the function uses an outside variable.
    """
    require_tensorflow("tf_computation")
    return _apply_decorator(_build_local, args)


def federated_computation(*args: Any) -> Any:
    """Decorator that traces a function of intrinsics and calls of other computations.

    The function receives symbolic `Value`s, and returns a `Value` or a container of them.

    Args:
        *args: The function, the types of its parameters, or both, as for `local_computation`.

    Returns:
        The computation, or a decorator if `args` has no function.

    Raises:
        TracingError: If the function does not type-check.
    """
    return _apply_decorator(trace_federated_computation, args)


def to_computation(function: Any, argument: Type | None) -> Computation:
    """Returns `function` as a computation of `argument`. Plain functions are traced as local."""
    if isinstance(function, PolymorphicComputation):
        return function.trace_for_type(argument)
    if isinstance(function, Computation):
        function.check_argument_type(argument)
        return function
    if not callable(function):
        raise TracingError(f"Expected a function, but got {function!r}.")
    return _define_computation(_build_local, function, argument)


class PolymorphicComputation:
    """A computation without declared types, which is traced for each argument type."""

    def __init__(self, function: Function, builder: ComputationBuilder) -> None:
        self._function, self._build = function, builder
        self._traces: dict[Any, Computation] = {}

    def trace_for_type(
        self, parameter: Type | None, positional_count: int | None = None
    ) -> Computation:
        key = parameter, _get_container_key(parameter), positional_count
        if key not in self._traces:
            self._traces[key] = _define_computation(
                self._build, self._function, parameter, positional_count
            )
        return self._traces[key]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = get_signature(self._function).bind(*args, **kwargs)
        if not bound.arguments:
            return self.trace_for_type(None)()
        if len(bound.args) == 1 and not bound.kwargs:
            argument, positional_count = bound.args[0], None
        else:
            positional_count = len(bound.args)
            names = (*_get_positional_names(self._function, positional_count), *bound.kwargs)
            argument = pack_struct(names, [*bound.args, *bound.kwargs.values()])
        if is_tracing() and not get_backend().is_tracing_function():
            argument = to_value(argument)
            return self.trace_for_type(argument.type_signature, positional_count)(argument)
        return self.trace_for_type(infer_type(argument), positional_count)(argument)


def _build_local(name: str, function: Function, parameter: Type | None) -> Computation:
    return LocalComputation(trace_local_function(name, function, parameter))


def _apply_decorator(builder: ComputationBuilder, args: tuple[Any, ...]) -> Any:
    if not args or isinstance(args[0], type) or not callable(args[0]):
        return lambda function: _apply_decorator(builder, (function, *args))
    function, *specs = args
    if len(specs) > 1:
        struct = StructType(
            zip(_get_positional_names(function, len(specs)), map(to_type, specs), strict=True)
        )
        return _define_computation(builder, function, struct, len(specs))
    if get_signature(function).parameters and not specs:
        return PolymorphicComputation(function, builder)
    return _define_computation(builder, function, to_type(specs[0]) if specs else None)


def _define_computation(
    builder: ComputationBuilder,
    function: Function,
    parameter: Type | None,
    positional_count: int | None = None,
) -> Computation:
    """Traces `function`, and unpacks a struct `parameter` if its signature requires that.

    If `positional_count` is set, the struct is always unpacked: that many members are passed by
    position, and the rest by name.
    """
    unwrapped = function.func if isinstance(function, partial) else function
    name = getattr(unwrapped, "__name__", type(unwrapped).__name__).strip("<>_")
    if positional_count is None and _accepts_arguments(function, 1 if parameter else 0):
        return builder(name, function, parameter)
    if positional_count is None and isinstance(parameter, StructType):
        is_by_name = all(parameter.names) and _accepts_arguments(function, 0, parameter.names)
        positional_count = 0 if is_by_name else len(parameter)
    if not (
        isinstance(parameter, StructType)
        and _accepts_arguments(function, positional_count or 0, parameter.names[positional_count:])
    ):
        signature = ", ".join(get_signature(function).parameters)
        raise TracingError(f"{name}({signature}) cannot take {parameter or 'no argument'}.")

    def call_unpacked(argument: Any) -> Any:
        members = list(
            argument if isinstance(argument, Value) else get_ordered_members(argument, parameter)
        )
        by_name = zip(
            map(str, parameter.names[positional_count:]), members[positional_count:], strict=True
        )
        return function(*members[:positional_count], **dict(by_name))

    return builder(name, call_unpacked, parameter)


def _accepts_arguments(
    function: Function, positional_count: int, names: Sequence[str | None] = ()
) -> bool:
    try:
        get_signature(function).bind(*range(positional_count), **dict.fromkeys(map(str, names)))
    except TypeError:
        return False
    return True


def _get_positional_names(function: Function, count: int) -> Names:
    """Returns the names of the first `count` positional parameters, with `None` for `*args`."""
    parameters = get_signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return (*names, *[None] * count)[:count]


def _get_container_key(type_: Type | None) -> tuple[Any, ...]:
    """Returns the containers in `type_`, which type equality ignores but a trace depends on."""
    container = type_.container if isinstance(type_, StructType) else None
    return (container, *map(_get_container_key, type_.get_children())) if type_ else ()
