"""Conversion between Python containers and the names and members of a struct."""

import dataclasses
from collections import namedtuple
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

Names = tuple[str | None, ...]


class Struct(tuple[Any, ...]):
    """The default container of a struct with named members. Index it by name or position.

    Each tuple of names has a subclass that is a named tuple, so that the backends' tree utilities
    can rebuild it.
    """

    _names: Names

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self._names.index(key) if isinstance(key, str) else key)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return pack_struct, (self._names, tuple(self), None)

    def __repr__(self) -> str:
        pairs = zip(self._names, self, strict=True)
        return f"<{', '.join(f'{n}={v!r}' if n else repr(v) for n, v in pairs)}>"


@cache
def _get_struct_class(names: Names) -> type:
    fields = namedtuple("fields", [name or "" for name in names], rename=True)  # type: ignore[misc]
    return type("Struct", (Struct, fields), {"_names": names})


def unpack_struct(value: Any) -> tuple[Names, Sequence[Any], type | None] | None:
    """Returns the names, members and container of `value`, or `None` if it is not a struct."""
    if isinstance(value, Struct):
        return value._names, value, None
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise TypeError(f"Struct member names must be strings, but the keys are {list(value)}.")
        return tuple(value), list(value.values()), type(value)
    if isinstance(value, list | tuple):
        return getattr(value, "_fields", (None,) * len(value)), value, type(value)
    is_dataclass = dataclasses.is_dataclass(type(value))
    fields = (
        dataclasses.fields(value) if is_dataclass else getattr(type(value), "__attrs_attrs__", None)
    )
    if fields is None:
        return None
    names = tuple(field.name for field in fields)
    return names, [getattr(value, name) for name in names], type(value)


def pack_struct(names: Names, members: Sequence[Any], container: type | None = None) -> Any:
    """Builds a `container` from `names` and `members`. It is the inverse of `unpack_struct`."""
    if container is None:
        return _get_struct_class(names)(*members) if any(names) else tuple(members)
    if container in (list, tuple):
        return container(members)
    return container(**dict(zip(map(str, names), members, strict=True)))
