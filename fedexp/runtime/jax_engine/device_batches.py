"""A cohort's batches as index arrays, planned on the host and gathered on the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fedexp.core.client_store import BatchPlanner, ClientStore, count_batches
from fedexp.core.types.values import Array, Leaves, Tensor
from fedexp.runtime.jax_engine.cohort_layout import round_up_size
from fedexp.runtime.jax_engine.program_analysis import BatchSource


class LaneBatches(NamedTuple):
    """For each lane: the index of its first batch in a `BatchTable`, and its batch count."""

    start: Tensor
    batch_count: Tensor


class BatchTable(NamedTuple):
    """Batch `b` is the rows `rows[offsets[b]:offsets[b + 1]]` of `columns`, with their `keys`."""

    rows: Tensor
    offsets: Tensor
    keys: Tensor
    columns: Leaves


class DeviceStores:
    """Keeps stores on the device up to `budget` bytes. For others, each call sends its rows."""

    def __init__(self, budget: float, put_on_device: Callable[[Array], Tensor]) -> None:
        self._budget, self._put_on_device = budget, put_on_device
        self._columns: dict[str, Leaves | None] = {}
        self._capacities: dict[tuple[Any, int], tuple[int, int]] = {}

    def build_table(
        self, source: BatchSource, planner: BatchPlanner, clients: Array
    ) -> tuple[BatchTable, LaneBatches]:
        """Returns the batches that `planner` has for each lane's client, padded to static sizes."""
        rows, offsets, client_offsets, keys = planner.build_schedule()
        row_capacity, batch_capacity = self._get_capacities(source, len(clients))
        row_capacity = max(row_capacity, _round_up_to_power_of_two(len(rows)))
        batch_capacity = max(batch_capacity, _round_up_to_power_of_two(len(offsets)))
        if (columns := self._get_resident_columns(source.store)) is None:
            unique_rows, rows = np.unique(rows, return_inverse=True)
            columns = [
                self._put_on_device(_pad_rows(column[unique_rows], row_capacity))
                for column in source.store.columns
            ]
        index_dtype = np.int32 if max(len(columns[0]), row_capacity) < 2**31 else np.int64
        table = BatchTable(
            _pad_rows(rows, row_capacity, index_dtype),
            _pad_rows(offsets, batch_capacity, index_dtype),
            _pad_rows(keys, row_capacity if source.read.op.attributes.get("row_keys") else 0),
            columns,
        )
        starts, counts = client_offsets[clients], planner.batch_counts[clients]
        return table, LaneBatches(starts.astype(index_dtype), counts.astype(index_dtype))

    def release_columns(self) -> None:
        self._columns.clear()

    def _get_capacities(self, source: BatchSource, lane_count: int) -> tuple[int, int]:
        """Room for the largest cohort, so that no later round compiles again."""
        if (key := (source.read, lane_count)) not in self._capacities:
            sizes = np.sort(source.store.sizes)[-lane_count:]
            epochs = source.read.op.attributes["epochs"]
            batch_count = count_batches(sizes, source.batch_size, epochs).sum()
            self._capacities[key] = (
                _round_up_to_power_of_two(epochs * sizes.sum()),
                _round_up_to_power_of_two(batch_count + 1),
            )
        return self._capacities[key]

    def _get_resident_columns(self, store: ClientStore) -> Leaves | None:
        if store.fingerprint not in self._columns:
            row_count = round_up_size(len(store.columns[0]))  # so that similar splits share code
            byte_count = row_count * sum(column[:1].nbytes for column in store.columns)
            self._columns[store.fingerprint] = None
            resident = (column for columns in self._columns.values() for column in columns or ())
            if byte_count + sum(column.nbytes for column in resident) <= self._budget:
                padded = (_pad_rows(column, row_count) for column in store.columns)
                self._columns[store.fingerprint] = list(map(self._put_on_device, padded))
        return self._columns[store.fingerprint]


def gather_batch(source: BatchSource, table: BatchTable, index: Tensor) -> tuple[Leaves, Tensor]:
    """Returns the batch `index` of `table`, and its mask. Padding repeats the batch's first row."""
    start, stop = table.offsets[index], table.offsets[index + 1]
    positions = start + jnp.arange(source.batch_size, dtype=start.dtype)
    mask = jnp.ones(source.batch_size, bool) if source.has_only_full_batches else positions < stop
    positions = jnp.where(mask, positions, start)
    batch: Sequence[Tensor] = [column[table.rows[positions]] for column in table.columns]
    batch = [*batch, table.keys[positions]] if table.keys.size else batch
    for function in source.maps:
        batch = function.body(batch)
    return list(batch), mask


def _round_up_to_power_of_two(size: int) -> int:
    return 1 << int(max(size, 1) - 1).bit_length()


def _pad_rows(array: Array, row_count: int, dtype: Any = None) -> Array:
    padded = np.zeros((row_count, *array.shape[1:]), dtype or array.dtype)
    padded[: len(array)] = array
    return padded
