"""A record of what is sent to and from the clients."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fedexp.core.types.definitions import STRING, TensorType, Type, flatten_type
from fedexp.core.types.values import to_host_leaves


class TensorSize(NamedTuple):
    """The size of one tensor. For strings, `elements` is the number of bytes."""

    elements: int
    dtype: np.dtype[Any]

    @property
    def bytes(self) -> int:
        return self.elements * (1 if self.dtype == STRING else self.dtype.itemsize)

    @property
    def bits(self) -> int:
        return self.elements if self.dtype == np.bool_ else 8 * self.bytes


@dataclass
class TransferSizes:
    broadcast: list[TensorSize] = field(default_factory=list)
    aggregate: list[TensorSize] = field(default_factory=list)


def measure_sizes(value: Any, type_: Type) -> list[TensorSize]:
    """Returns the size of each tensor in `value`. Sequences are omitted."""
    return [
        TensorSize(sum(map(len, leaf.flat)) if tensor.dtype == STRING else leaf.size, tensor.dtype)
        for leaf, tensor in zip(to_host_leaves(value, type_), flatten_type(type_), strict=True)
        if isinstance(tensor, TensorType)
    ]
