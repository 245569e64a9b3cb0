"""The types of federated programs. `str` gives their compact notation."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from math import prod
from typing import Any, TypeGuard

import numpy as np

from fedexp.core.errors import TypeNotAssignableError, TypesNotEquivalentError
from fedexp.core.types.containers import unpack_struct
from fedexp.core.types.shorthands import is_dtype, is_named_member, is_shape, to_dtype

STRING = to_dtype("string")


class Placement(Enum):
    """The location of a federated value: `CLIENTS` or `SERVER`."""

    CLIENTS = "clients"
    SERVER = "server"

    @property
    def uri(self) -> str:
        return self.value

    def __str__(self) -> str:
        return self.name


CLIENTS = Placement.CLIENTS
SERVER = Placement.SERVER


class Type:
    """Base class of the immutable types. `str` returns the notation that `parse_type` reads."""

    def get_children(self) -> tuple[Type, ...]:
        """Returns the types that are directly nested in this one."""
        return ()

    def contains(self, *kinds: type[Type]) -> bool:
        """Returns whether this type, or a type nested in it, is an instance of one of `kinds`."""
        return isinstance(self, kinds) or any(
            child.contains(*kinds) for child in self.get_children()
        )

    def is_assignable_from(self, source: Type) -> bool:
        """Returns whether a value of type `source` is valid where this type is expected.

        Raises:
            TypeError: If the comparison reaches an `AbstractType` in this type.
        """
        return _is_assignable(self, source)

    def is_equivalent_to(self, other: Type) -> bool:
        """Returns whether this type and `other` are assignable from each other."""
        return _is_assignable(self, other) and _is_assignable(other, self)

    def check_assignable_from(self, source: Type) -> None:
        """Raises `TypeNotAssignableError` unless this type is assignable from `source`."""
        if not self.is_assignable_from(source):
            raise TypeNotAssignableError(f"Expected {self}, but got {source}.")

    def check_equivalent_to(self, other: Type) -> None:
        """Raises `TypesNotEquivalentError` unless this type is equivalent to `other`."""
        if not self.is_equivalent_to(other):
            raise TypesNotEquivalentError(f"{self} and {other} are not equivalent.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self})"


@dataclass(frozen=True, init=False, repr=False)
class TensorType(Type):
    """The type of a dense tensor, such as `float32[?,2]`.

    Args:
        dtype: A NumPy or TensorFlow dtype, its name, or a Python scalar type.
        shape: The dimensions, with `None` for an unknown one, or `None` for an unknown rank.

    Raises:
        ValueError: If a dimension is negative.
    """

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None

    def __init__(self, dtype: Any, shape: Iterable[int | None] | None = ()) -> None:
        known_rank = shape is not None and getattr(shape, "rank", 0) is not None
        dims = tuple(d if d is None else int(d) for d in shape or ()) if known_rank else None
        if any(d is not None and d < 0 for d in dims or ()):
            raise ValueError(f"Dimensions must be None or non-negative, but shape={dims}.")
        object.__setattr__(self, "dtype", to_dtype(dtype))
        object.__setattr__(self, "shape", dims)

    @property
    def dtype_name(self) -> str:
        """The dtype's name in the type notation."""
        return "string" if self.dtype == STRING else self.dtype.name

    @property
    def size(self) -> int | None:
        """The number of elements, or `None` if the shape is not fully known."""
        if self.shape is None or None in self.shape:
            return None
        return prod(d or 0 for d in self.shape)

    def __str__(self) -> str:
        if self.shape is None:
            return f"'{self.dtype_name}'(shape=None)"
        dims = ",".join("?" if d is None else str(d) for d in self.shape)
        return f"{self.dtype_name}[{dims}]" if dims else self.dtype_name


@dataclass(frozen=True, init=False, repr=False)
class StructType(Type):
    """The type of ordered, optionally named members, such as `<a=int32,float32>`.

    Args:
        elements: A mapping, a named tuple, or an iterable of types and `(name, type)` pairs.
        container: The Python class in which values are returned. Equality ignores it.

    Raises:
        ValueError: If two members have the same name.
    """

    names: tuple[str | None, ...]
    members: tuple[Type, ...]
    container: type | None = field(compare=False)

    def __init__(self, elements: Any, container: type | None = None) -> None:
        if isinstance(elements, Mapping) or hasattr(elements, "_fields"):
            names, specs, inferred = unpack_struct(elements) or ((), (), None)
            pairs, container = list(zip(names, specs, strict=True)), container or inferred
        else:
            pairs = [e if is_named_member(e) else (None, e) for e in elements]
        named = [name for name, _ in pairs if name is not None]
        if len(set(named)) < len(named):
            raise ValueError(f"A struct's members need distinct names, but they are {named}.")
        object.__setattr__(self, "names", tuple(name for name, _ in pairs))
        object.__setattr__(self, "members", tuple(to_type(spec) for _, spec in pairs))
        object.__setattr__(self, "container", container)

    def get_children(self) -> tuple[Type, ...]:
        return self.members

    def with_members(self, members: Iterable[Type]) -> StructType:
        """Returns a struct of `members`, with the names and the container of this one."""
        return StructType(zip(self.names, members, strict=True), self.container)

    @cached_property
    def flat_members(self) -> tuple[Type, ...]:
        """The non-struct types nested in this struct, depth first."""
        return tuple(part for member in self.members for part in flatten_type(member))

    def __len__(self) -> int:
        return len(self.members)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Type]:
        return iter(self.members)

    def __getitem__(self, key: int | str) -> Type:
        return self.members[self.names.index(key) if isinstance(key, str) else key]

    def __getattr__(self, name: str) -> Type:
        if name not in vars(self).get("names", ()):
            raise AttributeError(name)
        return self[name]

    def __str__(self) -> str:
        pairs = zip(self.names, self.members, strict=True)
        return f"<{','.join(str(m) if name is None else f'{name}={m}' for name, m in pairs)}>"


@dataclass(frozen=True, init=False, repr=False)
class SequenceType(Type):
    """The type of a dataset of any length, such as `int64*`.

    Args:
        element: The type of each element.

    Raises:
        TypeError: If `element` contains a federated, function or sequence type.
    """

    element: Type

    def __init__(self, element: Any) -> None:
        object.__setattr__(self, "element", to_type(element))
        if self.element.contains(FederatedType, FunctionType, SequenceType):
            raise TypeError(f"A sequence holds tensors and structs of them, not {self.element}.")

    def get_children(self) -> tuple[Type, ...]:
        return (self.element,)

    def __str__(self) -> str:
        return f"{self.element}*"


@dataclass(frozen=True, init=False, repr=False)
class FunctionType(Type):
    """The type of a computation, such as `(int32 -> bool)`.

    Args:
        parameter: The parameter's type, or `None`. Several Python parameters form one struct.
        result: The result's type.
    """

    parameter: Type | None
    result: Type

    def __init__(self, parameter: Any, result: Any) -> None:
        object.__setattr__(self, "parameter", None if parameter is None else to_type(parameter))
        object.__setattr__(self, "result", to_type(result))

    def get_children(self) -> tuple[Type, ...]:
        return (self.result,) if self.parameter is None else (self.parameter, self.result)

    def __str__(self) -> str:
        return f"({self.parameter or ''} -> {self.result})"


@dataclass(frozen=True, init=False, repr=False)
class FederatedType(Type):
    """The type of a placed value, such as `{int32}@CLIENTS` or `int32@SERVER`.

    Args:
        member: The type of the value at each client, or at the server.
        placement: `CLIENTS` or `SERVER`.
        all_equal: Whether all members are equal. By default, true only at `SERVER`.

    Raises:
        TypeError: If `placement` is invalid, or `member` contains a federated or function type.
    """

    member: Type
    placement: Placement
    all_equal: bool

    def __init__(self, member: Any, placement: Placement, all_equal: bool | None = None) -> None:
        if not isinstance(placement, Placement):
            raise TypeError(f"placement must be CLIENTS or SERVER, not {placement!r}.")
        is_all_equal = placement is SERVER if all_equal is None else all_equal
        object.__setattr__(self, "member", to_type(member))
        object.__setattr__(self, "placement", placement)
        object.__setattr__(self, "all_equal", is_all_equal)
        if self.member.contains(FederatedType, FunctionType):
            raise TypeError(f"A federated value cannot hold {self.member}.")

    def get_children(self) -> tuple[Type, ...]:
        return (self.member,)

    def __str__(self) -> str:
        return f"{self.member if self.all_equal else f'{{{self.member}}}'}@{self.placement}"


@dataclass(frozen=True, repr=False)
class AbstractType(Type):
    """A type variable named `label`, in the generic signature of an intrinsic."""

    label: str

    def __str__(self) -> str:
        return self.label


@dataclass(frozen=True, repr=False)
class PlacementType(Type):
    """The type of `CLIENTS` and `SERVER` themselves."""

    def __str__(self) -> str:
        return "placement"


def to_type(spec: Any) -> Type:
    """Converts a shorthand to a type.

    Args:
        spec: A type, a dtype, a `(dtype, shape)` pair, a TensorFlow spec, or a list, tuple, dict,
            named tuple, dataclass or attrs instance of those.

    Returns:
        The type. A container becomes a `StructType` whose values are returned in that container.

    Raises:
        TypeError: If `spec` describes no type, or is ragged or sparse.
    """
    if isinstance(spec, Type):
        return spec
    if isinstance(spec, tuple) and len(spec) == 2 and is_dtype(spec[0]) and is_shape(spec[1]):
        return TensorType(*spec)
    if is_dtype(spec):
        return TensorType(spec)
    if hasattr(spec, "element_spec"):
        return SequenceType(spec.element_spec)
    if unpacked := unpack_struct(spec):
        names, specs, container = unpacked
        if not any(names) and any(map(is_named_member, specs)):
            return StructType(specs)
        return StructType(zip(names, map(to_type, specs), strict=True), container)
    if type(spec).__name__.startswith(("Ragged", "Sparse")):
        raise TypeError(f"A {type(spec).__name__} has no type. Use its dense components.")
    if hasattr(spec, "dtype") and hasattr(spec, "shape"):
        return TensorType(spec.dtype, spec.shape)
    raise TypeError(f"{spec!r} does not describe a type.")


def flatten_type(type_: Type) -> tuple[Type, ...]:
    """Returns the non-struct types in `type_`, depth first. Federated types are not expanded."""
    return type_.flat_members if isinstance(type_, StructType) else (type_,)


def get_leaf_types(type_: Type) -> tuple[Type, ...]:
    """Returns the tensor and sequence types in `type_`, including those in federated types."""
    return tuple(
        leaf for part in flatten_type(type_) for leaf in flatten_type(get_member_type(part))
    )


def get_tensor_types(type_: Type) -> tuple[TensorType, ...]:
    """Returns the tensor types among the leaves of `type_`."""
    return tuple(leaf for leaf in get_leaf_types(type_) if isinstance(leaf, TensorType))


def has_static_shapes(type_: Type) -> bool:
    """Returns whether every leaf of `type_` is a tensor with a fully known shape."""
    return all(isinstance(t, TensorType) and t.size is not None for t in get_leaf_types(type_))


def get_member_type(type_: Type) -> Type:
    return type_.member if isinstance(type_, FederatedType) else type_


def get_placement(type_: Type) -> Placement | None:
    return type_.placement if isinstance(type_, FederatedType) else None


def add_placement(member: Type, placement: Placement | None) -> Type:
    return member if placement is None else FederatedType(member, placement)


def varies_by_client(type_: Type) -> TypeGuard[FederatedType]:
    """Returns whether `type_` is federated and its members may differ."""
    return isinstance(type_, FederatedType) and not type_.all_equal


def _is_assignable(target: Type, source: Type) -> bool:
    match target, source:
        case AbstractType(), _:
            raise TypeError(f"Assignability is not defined for the abstract type {target}.")
        case TensorType(dtype, shape), TensorType(source_dtype, source_shape):
            if shape is None or source_shape is None:
                return dtype == source_dtype and shape is None
            dims_match = all(t in (None, s) for t, s in zip(shape, source_shape, strict=False))
            return dtype == source_dtype and len(shape) == len(source_shape) and dims_match
        case StructType(), StructType() if len(target) == len(source):
            names = zip(target.names, source.names, strict=True)
            return all(actual in (None, expected) for expected, actual in names) and all(
                map(_is_assignable, target.members, source.members)
            )
        case SequenceType(), SequenceType():
            return _is_assignable(target.element, source.element)
        case FunctionType(argument), FunctionType(param):
            accepts = _is_assignable(param, argument) if param and argument else param is argument
            return accepts and _is_assignable(target.result, source.result)
        case FederatedType(), FederatedType():
            return (
                target.placement is source.placement
                and source.all_equal >= target.all_equal
                and _is_assignable(target.member, source.member)
            )
    return isinstance(target, PlacementType) and isinstance(source, PlacementType)


def add_batch_axis(row: Type) -> Type:
    """Returns `row` with a leading dimension of unknown size added to each tensor."""
    if isinstance(row, StructType):
        return row.with_members(map(add_batch_axis, row))
    assert isinstance(row, TensorType)
    return TensorType(row.dtype, [None, *(row.shape or ())])
