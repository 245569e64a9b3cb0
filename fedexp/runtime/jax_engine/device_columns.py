"""Client-placed values that stay on the device between calls, such as the clients' states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedexp.core.types.values import Array, LazyColumn, Leaves, Tensor
from fedexp.runtime.jax_engine.cohort_layout import round_up_size


@dataclass(frozen=True)
class DeviceColumn(LazyColumn):
    """The rows `indices` of a device array. Other executors load them as any lazy column."""

    tensor: Tensor
    indices: Array

    @classmethod
    def from_rows(cls, tensor: Tensor, indices: Array) -> "DeviceColumn":
        return cls(lambda rows: np.asarray(_take_rows(tensor, indices[rows])), tensor, indices)

    def gather_rows(self, rows: Array) -> Tensor:
        """As `load`, but the result stays on the device."""
        return _take_rows(self.tensor, self.indices[rows])

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            return DeviceColumn.from_rows(self.tensor, self.indices[rows])
        return super().__getitem__(rows)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(np.asarray(self.tensor)[self.indices], dtype)


class DeviceStateTable:
    """A `StateTable` on the device. Its last row keeps the initial state, for the index -1."""

    def __init__(
        self,
        initial_leaves: Sequence[Array],
        client_count: int,
        put_on_device: Callable[[Array], Tensor],
    ) -> None:
        self._put_on_device, self._row_count = put_on_device, client_count + 1
        self._tensors = [
            jnp.repeat(put_on_device(leaf[None]), self._row_count, 0) for leaf in initial_leaves
        ]

    def get_columns(self, clients: Array) -> Leaves:
        """The columns are valid until the next `set_columns`."""
        return [DeviceColumn.from_rows(tensor, clients) for tensor in self._tensors]

    def set_columns(self, clients: Array, columns: Leaves) -> None:
        def to_device_column(column: Any) -> DeviceColumn:
            if isinstance(column, DeviceColumn):
                return column
            return DeviceColumn.from_rows(self._put_on_device(column), np.arange(len(column)))

        # A scatter with repeated indices is not deterministic, so a client's last row is selected.
        clients, reversed_rows = np.unique(clients[::-1], return_index=True)
        padding = 0, round_up_size(len(clients)) - len(clients)
        sources = [
            (column.tensor, np.pad(column.indices[::-1][reversed_rows], padding))
            for column in map(to_device_column, columns)
        ]
        rows = np.pad(clients, padding, constant_values=self._row_count)
        # The call deletes the old tensors. A slice assignment from `map` runs no bytecode between
        # the call and the store, so a KeyboardInterrupt cannot lose the new ones.
        self._tensors[:] = chain.from_iterable(map(_set_rows, [self._tensors], [rows], [sources]))


def _set_rows_of_each(tensors: Leaves, rows: Tensor, sources: Sequence[Any]) -> Leaves:
    return [
        tensor.at[rows].set(source[indices], mode="drop")
        for tensor, (source, indices) in zip(tensors, sources, strict=True)
    ]


_take_rows = jax.jit(lambda tensor, rows: tensor[rows])
_set_rows = jax.jit(_set_rows_of_each, donate_argnums=0)
