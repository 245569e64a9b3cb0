"""Conversion between Python values and the flat leaves of their types.

On the host, a tensor leaf is an array, with strings as bytes. A sequence leaf is a list of each
element's leaves.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedexp.core.types.containers import pack_struct, unpack_struct
from fedexp.core.types.definitions import (
    STRING,
    SequenceType,
    StructType,
    TensorType,
    Type,
    flatten_type,
    to_type,
    varies_by_client,
)

Array = NDArray[Any]
Tensor = Any  # of the selected backend
Leaves = list[Any]


def _to_bytes(text: Any) -> bytes:
    text = text.numpy() if hasattr(text, "numpy") else text
    return text if isinstance(text, bytes) else str.encode(text, errors="surrogateescape")


def _encode_strings(texts: Array) -> Array:
    is_encoded = set(map(type, texts.ravel().tolist())) == {bytes}
    return texts.copy() if is_encoded else np.asarray(_encode_elements(texts), object)


_encode_elements = np.frompyfunc(_to_bytes, 1, 1)
_decode_elements = np.frompyfunc(lambda raw: raw.decode(errors="surrogateescape"), 1, 1)


@dataclass(frozen=True)
class Stacked:
    """A `{T}@CLIENTS` argument in columnar form, which avoids a Python object per client.

    Args:
        value: One `T` whose tensors have an additional leading axis of clients.
        count: The number of clients.
    """

    value: Any
    count: int

    def __len__(self) -> int:
        return self.count


@dataclass(frozen=True)
class LazyColumn:
    """A tensor of a `Stacked` value. `load` returns its rows for an array of client indices."""

    load: Callable[[Array], Array]

    def __getitem__(self, clients: Any) -> Any:
        return self.load(clients) if np.ndim(clients) else self.load(np.array([clients]))[0]


def get_ordered_members(value: Any, struct: StructType) -> Sequence[Any]:
    """Returns the members of `value` in the order of `struct`, matched by position or name."""
    unpacked = unpack_struct(value)
    if unpacked and len(unpacked[0]) == len(struct):
        names, members, _ = unpacked
        if all(
            name in (None, expected) for name, expected in zip(names, struct.names, strict=True)
        ):
            return members
        if set(names) == set(struct.names) and None not in names:
            return [members[names.index(name)] for name in struct.names]
    raise TypeError(f"Expected {struct}, but got {_abbreviate_repr(value)}.")


def flatten_value(value: Any, type_: Type) -> Leaves:
    """Returns one entry of `value` for each type in `flatten_type(type_)`."""
    if not isinstance(type_, StructType):
        return [value]
    pairs = zip(get_ordered_members(value, type_), type_.members, strict=True)
    return [leaf for member, member_type in pairs for leaf in flatten_value(member, member_type)]


def unflatten_value(leaves: Iterable[Any], type_: Type) -> Any:
    remaining = iter(leaves)
    if not isinstance(type_, StructType):
        return next(remaining)
    return pack_struct(
        type_.names, [unflatten_value(remaining, t) for t in type_.members], type_.container
    )


def infer_type(value: Any) -> Type:
    """Returns the type of `value`. Python numbers get 32-bit dtypes, and a list is a struct."""
    if unpacked := unpack_struct(value):
        names, members, container = unpacked
        return StructType(zip(names, map(infer_type, members), strict=True), container)
    if hasattr(value, "element_spec") or hasattr(value, "dtype"):
        return TensorType(type(value)) if np.isscalar(value) else to_type(value)
    if isinstance(value, int | float | str | bytes):
        return to_type(type(value))
    raise TypeError(f"{_abbreviate_repr(value)} is not a tensor, a dataset or a container of them.")


def to_array(value: Any, tensor: TensorType) -> Array:
    """Converts `value` to type `tensor`. A lossy cast, such as 1.5 to int32, raises `TypeError`."""
    try:
        raw = np.asarray(value, dtype=object if tensor.dtype == STRING else None)
        array = _encode_strings(raw) if tensor.dtype == STRING else _cast_losslessly(raw, tensor)
    except (TypeError, ValueError) as error:
        raise TypeError(f"Expected {tensor}, but got {_abbreviate_repr(value)}.") from error
    if array.shape != tensor.shape:
        tensor.check_assignable_from(TensorType(tensor.dtype, array.shape))
    return array


def to_host_leaves(value: Any, type_: Type) -> Leaves:
    """Converts `value` to host leaves. `type_` must have no placements."""
    pairs = zip(flatten_value(value, type_), flatten_type(type_), strict=True)
    return [_leaf_to_host(leaf, leaf_type) for leaf, leaf_type in pairs]


def from_host_leaves(leaves: Iterable[Any], type_: Type) -> Any:
    pairs = zip(leaves, flatten_type(type_), strict=True)
    return unflatten_value((_leaf_from_host(leaf, leaf_type) for leaf, leaf_type in pairs), type_)


def split_by_client(value: Any, member: Type, count: int | None = None) -> Any:
    """Returns a `{member}@CLIENTS` argument as a sequence of `count` per-client values."""
    if isinstance(value, Stacked):
        columns = flatten_value(value.value, member)
        value = [
            unflatten_value((column[i] for column in columns), member) for i in range(value.count)
        ]
    if not (isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0):
        raise TypeError(
            f"Expected a list with each client's {member}, but got {_abbreviate_repr(value)}."
        )
    if count not in (None, len(value)):
        raise ValueError(f"There are {count} clients, but the list has {len(value)} values.")
    return value


def count_clients(value: Any, type_: Type, default: int = 0) -> int:
    """Returns the common length of the client lists in `value`, or `default` if it has none."""
    counts = set(_iterate_client_counts(value, type_))
    if len(counts) > 1:
        raise ValueError(f"The arguments disagree on the number of clients: {sorted(counts)}.")
    return counts.pop() if counts else default


def _iterate_client_counts(value: Any, type_: Type) -> Iterator[int]:
    for part, part_type in zip(flatten_value(value, type_), flatten_type(type_), strict=True):
        if varies_by_client(part_type):
            yield len(
                part if isinstance(part, Stacked) else split_by_client(part, part_type.member)
            )


def _cast_losslessly(raw: Array, tensor: TensorType) -> Array:
    if raw.dtype == tensor.dtype:
        return raw
    if raw.dtype.kind in "iu" and tensor.dtype.kind in "iu":
        return raw.astype(tensor.dtype, casting="same_value")
    return raw.astype(tensor.dtype, casting="same_kind" if raw.size else "unsafe")


def _leaf_to_host(value: Any, leaf: Type) -> Any:
    if isinstance(leaf, TensorType):
        return to_array(value, leaf)
    if not isinstance(leaf, SequenceType) or isinstance(value, str | bytes | Mapping):
        raise TypeError(f"Expected {leaf}, but got {_abbreviate_repr(value)}.")
    return [to_host_leaves(element, leaf.element) for element in value]


def _leaf_from_host(value: Any, leaf: Type) -> Any:
    if isinstance(leaf, SequenceType):
        return [from_host_leaves(element, leaf.element) for element in value]
    array = np.asarray(value)
    return _decode_elements(array) if array.dtype.kind in "OS" else array[()]


def _abbreviate_repr(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
