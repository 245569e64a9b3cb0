"""Each client's state between rounds: in memory up to a budget, and on disk beyond it."""

import tempfile
import threading
from collections.abc import Sequence
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedexp.core.client_store import allocate_aligned
from fedexp.core.types.definitions import Type
from fedexp.core.types.values import (
    Array,
    LazyColumn,
    Stacked,
    flatten_value,
    to_host_leaves,
    unflatten_value,
)
from fedexp.experiment.storage.disk_space import check_free_space
from fedexp.runtime.outcome import StateTable

_MAX_CHUNK_BYTES = 2**22


class ClientStateStore:
    """A mapping from client index to state. A client without an entry has `initial_state`.

    Args:
        initial_state: The state of a client that has not trained.
        state_type: The type of one client's state.
        budget_bytes: The memory limit. Half is for stored states, and half for a round's results.
        spill_directory: Where temporary files hold what exceeds the budget.
    """

    def __init__(
        self, initial_state: Any, state_type: Type, budget_bytes: float, spill_directory: Path
    ) -> None:
        self._state_type, self._spill_directory = state_type, spill_directory
        self._initial_leaves = to_host_leaves(initial_state, state_type)
        self._half_budget_bytes = budget_bytes / 2
        leaf_sizes = [leaf.nbytes for leaf in self._initial_leaves]
        self._leaf_offsets = np.cumsum([0, *leaf_sizes]).tolist()
        self._state_bytes: int = sum(leaf_sizes)
        self._leaves_in_memory: dict[int, list[Array]] = {}
        self._spill_offsets: dict[int, int] = {}
        self._spill_lock = threading.Lock()
        self._result_bytes = 0

    @property
    def clients(self) -> list[int]:
        """The sorted indices of the clients that have an entry."""
        return sorted([*self._leaves_in_memory, *self._spill_offsets])

    @property
    def byte_count(self) -> int:
        """The size of all entries, in memory and on disk."""
        return self._state_bytes * (len(self._leaves_in_memory) + len(self._spill_offsets))

    def get_state(self, client: int) -> Any:
        return unflatten_value(self.get_leaves(client), self._state_type)

    def get_leaves(self, client: int) -> list[Array]:
        if client in self._leaves_in_memory:
            return self._leaves_in_memory[client]
        return [
            self._load_column(np.array([client]), leaf_index, np.arange(1))[0, ...]
            for leaf_index in range(len(self._initial_leaves))
        ]

    def get_stacked_states(self, clients: Array) -> Stacked:
        """Returns the states of `clients` as lazy columns. The index -1 has the initial state."""
        columns = (
            LazyColumn(partial(self._load_column, clients, leaf_index))
            for leaf_index in range(len(self._initial_leaves))
        )
        return Stacked(unflatten_value(columns, self._state_type), len(clients))

    def allocate_result(self, shape: Sequence[int], dtype: Any) -> Array:
        """Allocates an array for a round's result, in a temporary file if it exceeds the budget."""
        byte_count = prod(shape) * np.dtype(dtype).itemsize
        self._result_bytes += byte_count
        if self._result_bytes <= self._half_budget_bytes or not byte_count:
            return allocate_aligned(shape, dtype)
        excess_bytes = self._result_bytes - int(self._half_budget_bytes)
        with self._create_temporary_file() as file:
            check_free_space(self._spill_directory, max(byte_count, excess_bytes))
            return np.memmap(file, dtype, "w+", shape=tuple(shape))

    def reset_result_budget(self) -> None:
        """Marks the arrays from `allocate_result` as released, at the end of a round."""
        self._result_bytes = 0

    def commit_states(self, clients: Array, states: Any) -> None:
        """Stores `states`, whose leading axis is over `clients`, and resets the results' budget."""
        self.reset_result_budget()
        if not self._state_bytes:
            return
        columns = [np.asarray(column) for column in flatten_value(states, self._state_type)]
        for row, client in enumerate(clients.tolist()):
            if client in self._leaves_in_memory:
                for leaf, column in zip(self._leaves_in_memory[client], columns, strict=True):
                    leaf[...] = column[row]
            elif (len(self._leaves_in_memory) + 1) * self._state_bytes <= self._half_budget_bytes:
                self._leaves_in_memory[client] = [np.array(column[row]) for column in columns]
            else:
                end_offset = len(self._spill_offsets) * self._state_bytes
                self._spill_file.seek(self._spill_offsets.setdefault(client, end_offset))
                self._spill_file.writelines(
                    np.ascontiguousarray(column[row]).data for column in columns
                )

    def commit_updated_states(self, clients: Array, states: Any, is_updated: Array) -> None:
        """As `commit_states`, for the rows where `is_updated`. The others must be unchanged."""
        self.reset_result_budget()
        columns = flatten_value(states, self._state_type)
        for index in np.flatnonzero(is_updated):
            row = slice(index, index + 1)  # a view, since the states may exceed memory
            state = unflatten_value((column[row] for column in columns), self._state_type)
            self.commit_states(clients[row], state)

    def write_states(self, records: IO[bytes]) -> None:
        """Writes to `records` the raw bytes of each leaf of each of `clients`, in order."""
        for chunk in self._split_clients(np.array(self.clients, int)):
            columns = flatten_value(self.get_stacked_states(chunk).value, self._state_type)
            arrays = (column[np.arange(len(chunk))].reshape(len(chunk), -1) for column in columns)
            records.write(np.hstack([array.view(np.uint8) for array in arrays]).data)

    def restore_states(self, clients: Array, records: IO[bytes]) -> None:
        """Reads the states of `clients` from `records`, as `write_states` wrote them."""
        for chunk in self._split_clients(clients):
            content = np.frombuffer(records.read(len(chunk) * self._state_bytes), np.uint8)
            sections = np.hsplit(content.reshape(len(chunk), -1), self._leaf_offsets[1:-1])
            columns = (
                section.copy().view(leaf.dtype).reshape(len(chunk), *leaf.shape)
                for section, leaf in zip(sections, self._initial_leaves, strict=True)
            )
            self.commit_states(chunk, unflatten_value(columns, self._state_type))

    def _split_clients(self, clients: Array) -> list[Array]:
        """Splits `clients` into chunks of bounded memory. A device transfers a chunk at once."""
        chunk_size = max(1, _MAX_CHUNK_BYTES // max(1, self._state_bytes))
        return [clients[start : start + chunk_size] for start in range(0, len(clients), chunk_size)]

    def _load_column(self, clients: Array, leaf_index: int, rows: Array) -> Array:
        """Returns one leaf of the states of `clients[rows]`, stacked."""
        initial_leaf = self._initial_leaves[leaf_index]
        column = allocate_aligned((len(rows), *initial_leaf.shape), initial_leaf.dtype)
        for row, client in enumerate(clients[rows].tolist()):
            if client in self._spill_offsets:
                offset = self._spill_offsets[client] + self._leaf_offsets[leaf_index]
                with self._spill_lock:
                    self._spill_file.seek(offset)
                    self._spill_file.readinto(column[row : row + 1].data)
            else:
                column[row] = self._leaves_in_memory.get(client, self._initial_leaves)[leaf_index]
        return column

    @cached_property
    def _spill_file(self) -> Any:
        return self._create_temporary_file()

    def _create_temporary_file(self) -> IO[bytes]:
        """Returns an unlinked file, so that even a killed process leaves nothing behind."""
        self._spill_directory.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=self._spill_directory)


class DeviceStateStore(ClientStateStore):
    """A `ClientStateStore` whose entries are in `table`, on the executor's device."""

    def __init__(self, table: StateTable, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._table = table
        self._clients: set[int] = set()

    @property
    def clients(self) -> list[int]:
        return sorted(self._clients)

    @property
    def byte_count(self) -> int:
        return self._state_bytes * len(self._clients)

    def get_leaves(self, client: int) -> list[Array]:
        return [np.asarray(column[0]) for column in self._table.get_columns(np.array([client]))]

    def get_stacked_states(self, clients: Array) -> Stacked:
        columns = self._table.get_columns(clients)
        return Stacked(unflatten_value(columns, self._state_type), len(clients))

    def commit_states(self, clients: Array, states: Any) -> None:
        if len(clients):
            self._table.set_columns(clients, flatten_value(states, self._state_type))
            self._clients.update(clients.tolist())

    def commit_updated_states(self, clients: Array, states: Any, is_updated: Array) -> None:
        # One scatter, whose shape does not depend on `is_updated`, also rewrites unchanged rows.
        self._table.set_columns(clients, flatten_value(states, self._state_type))
        self._clients.update(clients[is_updated].tolist())
