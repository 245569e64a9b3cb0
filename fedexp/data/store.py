"""The client store: columns in which each client's rows are contiguous."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fedexp.core.client_store import allocate_aligned
from fedexp.core.errors import ComputationError
from fedexp.core.types.definitions import StructType, TensorType
from fedexp.core.types.values import Array, LazyColumn, to_array


class ClientIdIndex:
    """A two-way mapping between client ids and client indices, which stores may share.

    Attributes:
        names: The ids as strings.
        ids: The ids as an array of bytes, which is how a program receives them.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self.ids = names, to_array(names, TensorType(str, [None]))

    def get_ids(self, indices: Array) -> "IndexedIds":
        """Returns the ids at `indices` as a lazy column."""
        return IndexedIds(lambda selection: self.ids[indices[selection]], self, indices)

    def get_indices(self, ids: Array | LazyColumn) -> Array:
        """Returns the index of each of `ids`. Raises `ComputationError` for an unknown id."""
        if isinstance(ids, IndexedIds):
            if ids.id_index is self:
                return ids.indices
            return self.get_indices(ids.id_index.ids[ids.indices])
        indices: Array = self._pandas_index.get_indexer(_to_pandas_index(ids))
        if (indices < 0).any():
            quoted_id = str(ids[indices.argmin()]).removeprefix("b")
            raise ComputationError(f"The store has no client {quoted_id}.")
        return indices

    @cached_property
    def _pandas_index(self) -> Any:
        return _to_pandas_index(self.ids)  # a dict would allocate an int object for each client


@dataclass(frozen=True)
class IndexedIds(LazyColumn):
    """Client ids with their `indices` in `id_index`, which therefore need no lookup there."""

    id_index: ClientIdIndex
    indices: Array


def _to_pandas_index(ids: Any) -> Any:
    import pandas as pd

    return pd.Index(ids, object, copy=False)  # without the dtype, pandas would inspect each id


class Store:
    """The rows of all clients, which `batches` and `read_batches` read by client id.

    Args:
        columns: Equally long arrays by name. Columns named `x/a` and `x/b` are the members of a
            struct `x`.
        sizes: The row count of each client, which may be 0. The first `sizes[0]` rows belong to
            `ids[0]`, and so on.
        ids: The client ids.
        fingerprint: The identifier by which a program refers to the store. The default is a hash
            of the content.
    """

    def __init__(
        self,
        columns: Mapping[str, Array],
        sizes: Array,
        ids: Sequence[str] | ClientIdIndex,
        fingerprint: str | None = None,
    ) -> None:
        self.columns_by_name, self.columns = dict(columns), list(columns.values())
        self.sizes, self.row_type = sizes, _infer_row_type(columns)
        self.id_index = ids if isinstance(ids, ClientIdIndex) else ClientIdIndex(ids)
        self.client_names, self.ids = self.id_index.names, self.id_index.ids
        self.fingerprint = fingerprint or self._compute_fingerprint()
        self._starts = np.cumsum(sizes) - sizes

    @classmethod
    def from_clients(cls, clients: Mapping[str, Mapping[str, Array]]) -> Self:
        """Builds a store by concatenating the clients' columns.

        Args:
            clients: For each client id, its arrays by column name. All clients have the same
                columns, and the first axis of each array is the row axis.

        Returns:
            A store with a copy of the rows, in the order of `clients`.
        """
        tables, columns = list(clients.values()), {}
        for name in tables[0]:
            column = np.concatenate([table[name] for table in tables])
            columns[name] = copy_aligned(column.astype(str) if column.dtype == object else column)
        sizes = np.array([len(next(iter(table.values()))) for table in tables])
        return cls(columns, sizes, list(clients))

    @property
    def features(self) -> Array:
        """The column of the first input."""
        return self.columns[0]

    @property
    def labels(self) -> Array | None:
        """The column of the first output, or `None` if there are no labels."""
        label_names = (name for name in self.columns_by_name if name.partition("/")[0] == "y")
        return next((self.columns_by_name[name] for name in label_names), None)

    def regroup_rows(self, sizes: Array, ids: Sequence[str]) -> "Store":
        """Returns a store that divides the same rows, in order, among `ids` by `sizes`."""
        fingerprint = self.derive_fingerprint((sizes.tolist(), ids))
        return Store(self.columns_by_name, sizes, ids, fingerprint)

    def derive_fingerprint(self, modification: object) -> str:
        """Returns the fingerprint of a modified copy, from the `repr` of `modification`."""
        return hashlib.sha256(f"{self.fingerprint}{modification!r}".encode()).hexdigest()[:16]

    def locate_rows(self, ids: Array | LazyColumn) -> tuple[Array, Array]:
        """Returns the first row and the row count of each of `ids`, which are bytes."""
        indices = self.id_index.get_indices(ids)
        return self._starts[indices], self.sizes[indices]

    def _compute_fingerprint(self) -> str:
        digest = hashlib.sha256(f"{self.row_type}{self.ids.tolist()}".encode())
        for array in (self.sizes, *self.columns):
            digest.update(array.data)
        return digest.hexdigest()[:16]


def copy_aligned(column: Array) -> Array:
    """Returns a writable copy of `column`, aligned so that an engine can read it in place."""
    copy = allocate_aligned(column.shape, column.dtype)
    copy[:] = column
    return copy


def _infer_row_type(columns: Mapping[str, Array]) -> StructType:
    members: dict[str, Any] = {}
    for name, column in columns.items():
        outer_name, _, inner_name = name.partition("/")
        struct = members.setdefault(outer_name, {}) if inner_name else members
        struct[inner_name or outer_name] = TensorType(column.dtype, column.shape[1:])
    return StructType(members)
