"""The client store protocol, and the schedule of rows that `read_batches` reads from a store."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from fedexp.core.prng import fold_in
from fedexp.core.types.definitions import StructType
from fedexp.core.types.values import Array, LazyColumn

ALIGNMENT = 64  # bytes; a backend can use a column without a copy if it has this alignment
_MAX_JOINT_SCHEDULE_ROWS = 2**14


class ClientStore(Protocol):
    """Columnar data in which each client's rows are contiguous."""

    @property
    def fingerprint(self) -> str: ...

    @property
    def row_type(self) -> StructType: ...

    @property
    def columns(self) -> Sequence[Array]: ...

    @property
    def sizes(self) -> Array:
        """The number of rows of every client."""

    def locate_rows(self, ids: Array | LazyColumn) -> tuple[Array, Array]:
        """Returns the start row and the row count of each client in `ids`, which are bytes."""


def find_store(stores: Sequence[ClientStore], fingerprint: str) -> ClientStore:
    for store in stores:
        if store.fingerprint == fingerprint:
            return store
    raise ValueError(
        f"The program reads the store {fingerprint}, which its executor lacks. "
        "Pass the store to the executor: Engine(stores=[store])."
    )


class BatchSchedule(NamedTuple):
    """The store rows of each batch, for several clients.

    Attributes:
        rows: Row indices, in reading order.
        batch_offsets: Batch `b` is `rows[batch_offsets[b]:batch_offsets[b + 1]]`.
        client_offsets: The index of each client's first batch, followed by the end index.
        keys: A random key for each of `rows`, or empty.
    """

    rows: Array
    batch_offsets: Array
    client_offsets: Array
    keys: Array


def count_batches(sizes: Array, batch_size: int, epochs: int) -> Array:
    return np.asarray(-(-sizes // batch_size) * epochs)


def count_batches_and_rows(
    sizes: Array, batch_size: int, epochs: int, shares: Array | None
) -> tuple[Array, Array]:
    """Returns each client's batch and row counts, limited to the fraction `shares` of batches."""
    batches = count_batches(sizes, batch_size, epochs)
    if shares is None or not (shares < 1).any():
        return batches, epochs * sizes
    partial_counts = np.ceil(shares.astype(np.float32).clip(0, 1) * batches.astype(np.float32))
    batches = np.where(shares < 1, partial_counts.astype(np.int64), batches)
    whole_epochs, extra_batches = np.divmod(
        batches, np.maximum(count_batches(sizes, batch_size, 1), 1)
    )
    return batches, whole_epochs * sizes + extra_batches * batch_size


class BatchPlanner:
    """Plans `read_batches` for several clients, given a column for each of its operands."""

    def __init__(
        self,
        store: ClientStore,
        settings: Mapping[str, Any],
        ids: Array | LazyColumn,
        *optional_operands: Array,
    ) -> None:
        self.batch_size, self._epochs = settings["batch_size"], settings["epochs"]
        self._shuffles, self._has_row_keys = settings.get("shuffle", True), settings.get("row_keys")
        self._starts, self._sizes = store.locate_rows(ids)
        self._keys = next(
            (c.astype(np.uint64) for c in optional_operands if c.dtype.kind == "i"), None
        )
        shares = next((column for column in optional_operands if column.dtype.kind == "f"), None)
        self.batch_counts, self.row_counts = count_batches_and_rows(
            self._sizes, self.batch_size, self._epochs, shares
        )
        self.stored_bytes = int(self._sizes.sum()) * sum(c[:1].nbytes for c in store.columns)

    def build_schedule(self, clients: Array | slice = slice(None)) -> BatchSchedule:
        """Returns the schedule of `clients`. A client's batches do not depend on other clients.

        With keys, each epoch is shuffled separately. An epoch's last batch may be short.
        """
        epochs, sizes = self._epochs, self._sizes[clients]
        epoch_sizes = np.repeat(sizes, epochs)
        epoch_indices = np.repeat(np.arange(len(epoch_sizes)), epoch_sizes)
        position = (
            np.arange(len(epoch_indices)) - (np.cumsum(epoch_sizes) - epoch_sizes)[epoch_indices]
        )
        rows, keys = (
            np.repeat(self._starts[clients], epochs)[epoch_indices] + position,
            position[:0],
        )
        if self._keys is not None:
            epoch_keys = fold_in(self._keys[clients, None], np.arange(epochs, dtype=np.uint64))
            ranks = fold_in(epoch_keys.ravel()[epoch_indices], position.astype(np.uint64))
            rows = (
                rows[_argsort_by_epoch_and_rank(epoch_indices, ranks)] if self._shuffles else rows
            )
            keys = fold_in(ranks, ranks).view(np.int64) if self._has_row_keys else keys
        if self.row_counts[clients].sum() < len(rows):
            client, epoch = np.divmod(epoch_indices, epochs)
            is_read = epoch * sizes[client] + position < self.row_counts[clients][client]
            rows, position, keys = rows[is_read], position[is_read], keys[is_read[: len(keys)]]
        batch_offsets = np.append(np.flatnonzero(position % self.batch_size == 0), len(rows))
        return BatchSchedule(
            rows, batch_offsets, np.append(0, np.cumsum(self.batch_counts[clients])), keys
        )

    def create_schedule_builders(
        self, blocks: Sequence[Array]
    ) -> list[Callable[[], BatchSchedule]]:
        """Returns a function for each of `blocks` that builds its schedule.

        If there are few rows, the blocks share one schedule, which is faster to build.
        """
        if self.row_counts.sum() > _MAX_JOINT_SCHEDULE_ROWS:
            return [partial(self.build_schedule, block) for block in blocks]
        joint = self.build_schedule(np.concatenate(blocks))
        starts = accumulate(map(len, blocks), initial=0)
        return [
            partial(joint._replace, client_offsets=joint.client_offsets[start : end + 1])
            for start, end in pairwise(starts)
        ]


def _argsort_by_epoch_and_rank(epochs: Array, ranks: Array) -> Array:
    """Equivalent to `np.lexsort((ranks, epochs))`, but faster. Ranks in an epoch never tie."""
    by_rank, narrow_dtype = np.argsort(ranks), np.min_scalar_type(epochs.max(initial=0))
    return np.asarray(by_rank[np.argsort(epochs[by_rank].astype(narrow_dtype), kind="stable")])


def allocate_aligned(shape: Sequence[int], dtype: Any) -> Array:
    """Returns an uninitialized array whose data is aligned to `ALIGNMENT` bytes."""
    size = prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return np.ndarray(shape, dtype, raw, start)
