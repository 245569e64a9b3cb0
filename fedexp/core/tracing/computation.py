"""Computations: typed functions of tensor code (local) or of intrinsics (federated)."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

from fedexp.core.backend import get_backend
from fedexp.core.context import get_current_context
from fedexp.core.errors import TracingError
from fedexp.core.ir.local_evaluation import to_local_function
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.ir.program import OperationKind, Program
from fedexp.core.tracing.tracer import (
    Value,
    check_no_free_variables,
    emit_operation,
    inline_program,
    is_placement_free,
    is_tracing,
    to_value,
    trace_program,
)
from fedexp.core.types.containers import pack_struct
from fedexp.core.types.definitions import (
    FunctionType,
    Placement,
    StructType,
    Type,
    add_placement,
    get_member_type,
)


class Computation(ABC):
    """A traced function with a type. The computation decorators create its instances.

    Attributes:
        name: The name of the Python function.
        type_signature: The `FunctionType`.
    """

    name: str
    type_signature: FunctionType

    @property
    @abstractmethod
    def program(self) -> Program:
        """The flat IR. `print(computation.program)` lists its operations."""

    @property
    @abstractmethod
    def function(self) -> LocalFunction:
        """The computation as a local function. Raises `TracingError` if it has placements."""

    @abstractmethod
    def emit_call(self, argument: Value | None, placement: Placement | None = None) -> Value:
        """Appends a call of this computation to the current trace.

        Args:
            argument: The symbolic argument, or `None` if there is no parameter.
            placement: If set, the computation is applied to each member at this placement.

        Returns:
            The symbolic result.

        Raises:
            TracingError: If no trace is active, or `placement` is set and the computation has
                placements.
        """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the computation on the current runtime or, during tracing, inlines it.

        `{T}@CLIENTS` is a list in client order, and an all-equal type is one value.

        Args:
            *args: The whole argument, or the members of a struct parameter by position.
            **kwargs: The remaining members, by name.

        Returns:
            The result, which is symbolic during tracing.

        Raises:
            TypeError: If the arguments do not match the parameter's type.
            ComputationError: If a value is invalid at run time.
        """
        parameter, argument = self.type_signature.parameter, self._pack_arguments(args, kwargs)
        if (backend := get_backend()).is_tracing_function():
            leaves = backend.from_structure(argument, parameter)[0] if parameter else []
            return backend.to_structure(self.function(leaves), self.type_signature.result)
        if not is_tracing():
            check_no_free_variables(self.program)
            return get_current_context().invoke(self, argument)
        value = to_value(argument, parameter) if parameter else None
        self.check_argument_type(None if value is None else value.type_signature)
        return self.emit_call(value)

    def check_argument_type(self, argument: Type | None) -> None:
        """Checks that the computation accepts an argument type.

        Args:
            argument: The argument's type, or `None` for no argument.

        Raises:
            TracingError: If `argument` is not assignable to the parameter.
        """
        parameter = self.type_signature.parameter
        if parameter and argument and parameter.is_assignable_from(argument):
            return
        if parameter or argument:
            is_member = (
                parameter and argument and parameter.is_assignable_from(get_member_type(argument))
            )
            raise TracingError(
                f"{self.name} takes {parameter or 'no argument'}, but got {argument or 'none'}.",
                hint="Apply it to the members with federated_map." if is_member else "",
            )

    def _pack_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        parameter = self.type_signature.parameter
        if parameter and len(args) == 1 and not kwargs:
            return args[0]
        if not (parameter or args or kwargs):
            return None
        if isinstance(parameter, StructType) and len(args) + len(kwargs) == len(parameter):
            keyword_names = parameter.names[len(args) :]
            if set(keyword_names) == set(kwargs):
                return pack_struct(
                    parameter.names, [*args, *(kwargs[str(name)] for name in keyword_names)]
                )
        actual = ", ".join([f"{len(args)} by position", *kwargs])
        raise TracingError(f"{self.name} takes {parameter or 'no argument'}, but got {actual}.")

    def __repr__(self) -> str:
        return f"<computation {self.name}: {self.type_signature}>"


class LocalComputation(Computation):
    def __init__(self, function: LocalFunction) -> None:
        self.name, self.type_signature, self._function = function.name, function.type, function

    @cached_property
    def program(self) -> Program:
        parameter = self.type_signature.parameter
        return trace_program(self.name, lambda argument=None: self.emit_call(argument), parameter)

    @property
    def function(self) -> LocalFunction:
        return self._function

    def emit_call(self, argument: Value | None, placement: Placement | None = None) -> Value:
        operands = [] if argument is None else [argument]
        result = add_placement(self.type_signature.result, placement)
        return emit_operation(OperationKind.CALL, operands, result, [self._function])


class FederatedComputation(Computation):
    def __init__(self, program: Program) -> None:
        self.name, self.type_signature, self._program = program.name, program.type, program

    @property
    def program(self) -> Program:
        return self._program

    @cached_property
    def function(self) -> LocalFunction:
        self._check_placement_free()
        check_no_free_variables(self._program)
        return to_local_function(self._program)

    def emit_call(self, argument: Value | None, placement: Placement | None = None) -> Value:
        if placement:
            self._check_placement_free()
        return inline_program(self._program, argument, placement)

    def _check_placement_free(self) -> None:
        if not is_placement_free(self._program):
            raise TracingError(
                f"{self.name} has placements, so it cannot run at a single client or the server.",
                hint="Call it directly from a federated computation.",
            )


def trace_federated_computation(
    name: str, function: Callable[..., Any], parameter: Type | None
) -> Computation:
    """Traces `function`, which receives a struct `parameter` as one argument."""
    return FederatedComputation(trace_program(name, function, parameter))
