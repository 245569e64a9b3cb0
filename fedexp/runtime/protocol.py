"""The asynchronous executor protocol, and a base class that validates its arguments."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol

from fedexp.core.intrinsics.signatures import INTRINSICS, BoundIntrinsic, Intrinsic
from fedexp.core.ir.program import Operation
from fedexp.core.tracing.computation import Computation
from fedexp.core.tracing.tracer import Value
from fedexp.core.types.containers import pack_struct, unpack_struct
from fedexp.core.types.definitions import (
    FunctionType,
    Placement,
    PlacementType,
    StructType,
    Type,
    to_type,
)
from fedexp.core.types.values import get_ordered_members


@dataclass(frozen=True, eq=False)
class ExecutorValue:
    """A value embedded in an executor. For a struct, `content` is the list of its members."""

    executor: BaseExecutor
    type_signature: Type
    content: Any

    async def compute(self) -> Any:
        """Returns the Python value: a list in client order for `{T}@CLIENTS`, else one value."""
        type_ = self.type_signature
        if isinstance(self.content, Computation | BoundIntrinsic | Placement):
            return self.content
        if isinstance(type_, StructType):
            return pack_struct(
                type_.names, [await m.compute() for m in self.content], type_.container
            )
        return await self.executor._compute_value(self.content, type_)


class Executor(Protocol):
    async def create_value(self, value: Any, type_: Any = None) -> ExecutorValue:
        """Embeds `value`. `type_` is optional if the value has a type signature."""

    async def create_call(
        self, function: ExecutorValue, argument: ExecutorValue | None = None
    ) -> ExecutorValue:
        """Calls an embedded `function` on an embedded `argument`."""

    async def create_struct(self, elements: Any) -> ExecutorValue:
        """Builds a struct from a list of values or `(name, value)` pairs, or from a mapping."""

    async def create_selection(self, source: ExecutorValue, index: int) -> ExecutorValue:
        """Returns the member at `index` of the struct `source`."""

    def close(self) -> None: ...


class BaseExecutor(ABC):
    """Validates arguments and handles structs. Subclasses store data and call functions."""

    async def create_value(self, value: Any, type_: Any = None) -> ExecutorValue:
        declared = None if type_ is None else to_type(type_)
        if isinstance(value, Intrinsic) and declared:
            value = value.bind_type(declared)
        actual = PlacementType() if isinstance(value, Placement) else _get_type_signature(value)
        if actual and declared:
            declared.check_assignable_from(actual)
        if isinstance(value, Value | Operation):
            raise ValueError(f"{value!r} is an IR node, which cannot be embedded by itself.")
        if isinstance(value, BoundIntrinsic) and value.uri not in INTRINSICS:
            raise ValueError(f"There is no intrinsic '{value.uri}'.")
        if actual:
            return ExecutorValue(self, declared or actual, value)
        if declared is None or isinstance(declared, FunctionType | PlacementType):
            raise TypeError(f"{value!r} needs a type that describes it, but got {declared}.")
        if not isinstance(declared, StructType):
            return ExecutorValue(self, declared, await self._embed_value(value, declared))
        pairs = zip(get_ordered_members(value, declared), declared, strict=True)
        return ExecutorValue(self, declared, [await self.create_value(*pair) for pair in pairs])

    async def create_call(
        self, function: ExecutorValue, argument: ExecutorValue | None = None
    ) -> ExecutorValue:
        self.check_call(function, argument)
        signature = function.type_signature
        if isinstance(signature, FunctionType):
            return await self._call_function(function.content, argument, signature.result)
        if isinstance(function.content, BoundIntrinsic):
            raise NotImplementedError(f"{function.content.uri} has no implementation.")
        raise ValueError(f"A value of type {signature} cannot be called.")

    async def create_struct(self, elements: Any) -> ExecutorValue:
        names, members, container = unpack_struct(elements) or ((None,), [elements], None)
        if members and all(isinstance(member, tuple) and len(member) == 2 for member in members):
            (names, members), container = zip(*members, strict=True), None
        self._check_embedded(*members)
        types = zip(names, (member.type_signature for member in members), strict=True)
        return ExecutorValue(self, StructType(types, container), list(members))

    async def create_selection(self, source: ExecutorValue, index: int) -> ExecutorValue:
        self._check_embedded(source)
        if not isinstance(source.type_signature, StructType) or not isinstance(index, int):
            raise TypeError(f"Cannot select member {index!r} of {source.type_signature}.")
        if isinstance(source.content, BoundIntrinsic):
            raise ValueError(f"{source.content.uri} has no members to select.")
        member: ExecutorValue = source.content[index]
        return member

    def check_call(self, function: ExecutorValue, argument: ExecutorValue | None) -> None:
        self._check_embedded(function, *([] if argument is None else [argument]))
        signature = function.type_signature
        parameter = signature.parameter if isinstance(signature, FunctionType) else None
        if parameter and argument:
            parameter.check_assignable_from(argument.type_signature)
        elif parameter or argument:
            raise TypeError(f"A value of type {signature} takes {parameter or 'no argument'}.")

    def close(self) -> None:  # noqa: B027
        """Releases the executor's resources."""

    @abstractmethod
    async def _embed_value(self, value: Any, type_: Type) -> Any:
        """Returns the `content` that represents a tensor, a sequence or a federated value."""

    @abstractmethod
    async def _compute_value(self, content: Any, type_: Type) -> Any: ...

    @abstractmethod
    async def _call_function(
        self, function: Computation | BoundIntrinsic, argument: ExecutorValue | None, result: Type
    ) -> ExecutorValue: ...

    def _check_embedded(self, *values: Any) -> None:
        for value in values:
            if not (isinstance(value, ExecutorValue) and value.executor is self):
                raise TypeError(f"{value!r} is not a value of this executor. Use create_value.")


def _get_type_signature(value: Any) -> Type | None:
    if isinstance(value, Operation):
        return value.result.type
    return value.type_signature if isinstance(value, Computation | BoundIntrinsic | Value) else None
