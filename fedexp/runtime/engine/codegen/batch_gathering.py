"""Gathers a client's batches from a store's columns by index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from fedexp.backends.tensorflow.private_api import insert_optimization_barrier, is_tracing_for_xla
from fedexp.backends.tensorflow.tensor_conversion import to_handle
from fedexp.core.client_store import BatchSchedule
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.ir.program import Operation
from fedexp.core.types.values import Leaves, Tensor
from fedexp.runtime.engine.rewrites.inlining import inline_function


class BatchChunk(NamedTuple):
    """Consecutive padded batches, stacked along a leading step axis."""

    batches: Leaves
    row_mask: Tensor  # false for a padding row
    step_mask: Tensor  # false for a step after the client's last


@dataclass(frozen=True)
class ClientBatches:
    """The `count` batches of `schedule` from index `offset`, with `maps` applied on gathering.

    `offset` and `count` are scalars for a single client, and vectors for vector lanes.
    """

    read: Operation
    columns: Sequence[Tensor]
    schedule: BatchSchedule
    offset: Tensor
    count: Tensor
    maps: tuple[LocalFunction, ...] = ()

    @classmethod
    def from_schedule(
        cls, read: Operation, columns: Sequence[Tensor], schedule: BatchSchedule, client: Tensor
    ) -> Self:
        offset = tf.gather(schedule.client_offsets, client)
        count = tf.gather(schedule.client_offsets, client + 1) - offset
        return cls(read, columns, schedule, offset, count)

    def add_map(self, function: LocalFunction) -> Self:
        return replace(self, maps=(*self.maps, function))

    def gather_batch(self, step_index: Tensor) -> Leaves:
        """Returns the batch at `step_index`, without padding."""
        indices = self.offset + step_index + tf.range(2, dtype=tf.int64)
        start, stop = tf.unstack(tf.gather(self.schedule.batch_offsets, indices), 2)
        return self._gather_leaves(lambda scheduled: tf.slice(scheduled, [start], [stop - start]))

    def gather_chunk(self, start_step: Tensor, chunk_size: int) -> BatchChunk:
        """Returns `chunk_size` batches from `start_step`.

        Padding repeats a batch's first row, so it is valid input.
        """
        offsets = np.arange(chunk_size).reshape([-1] + [1] * self.count.shape.rank)
        step_indices = start_step + tf.constant(offsets, tf.int64)
        start, stop = (tf.expand_dims(bound, -1) for bound in self._get_bounds(step_indices))
        positions = start + np.arange(self.read.attributes["batch_size"])
        row_mask = positions < stop
        valid_positions = tf.reshape(tf.where(row_mask, positions, start), [-1])
        leaves = self._gather_leaves(lambda scheduled: tf.gather(scheduled, valid_positions))
        batches = [tf.reshape(leaf, [*row_mask.shape, *leaf.shape[1:]]) for leaf in leaves]
        return BatchChunk(batches, row_mask, step_indices < self.count)

    def are_full(self, step_indices: Tensor) -> Tensor:
        """Returns for each of `step_indices` whether its batch exists and has `batch_size` rows."""
        start, stop = self._get_bounds(step_indices)
        return (step_indices < self.count) & (stop - start == self.read.attributes["batch_size"])

    def to_handle(self) -> Tensor:
        """Returns the handle of a dataset of these batches."""
        steps = tf.data.Dataset.range(self.count)
        return to_handle(steps.map(lambda step_index: tuple(self.gather_batch(step_index))))

    def _get_bounds(self, step_indices: Tensor) -> Leaves:
        """Returns each batch's start and stop. An index past the schedule's end is clamped."""
        offsets = self.schedule.batch_offsets
        batch_indices = tf.minimum(self.offset + step_indices, tf.size(offsets, tf.int64) - 2)
        return [tf.gather(offsets, batch_indices + shift) for shift in (0, 1)]

    def _gather_leaves(self, select_entries: Callable[[Tensor], Tensor]) -> Leaves:
        """Gathers the scheduled rows that `select_entries` selects, and applies the maps."""
        row_indices = select_entries(self.schedule.rows)
        leaves = [_gather_rows(column, row_indices) for column in self.columns]
        if self.read.attributes.get("row_keys"):
            leaves.append(select_entries(self.schedule.keys))
        for function in self.maps:
            leaves = inline_function(function, leaves)
        return leaves


def _gather_rows(column: Tensor, row_indices: Tensor) -> Tensor:
    if not (is_tracing_for_xla() and column.shape.rank > 2):
        return tf.gather(column, row_indices)
    # XLA copies a row quickly only if it is flat.
    flat_column = tf.reshape(column, [-1, column.shape[1:].num_elements()])
    flat_rows = insert_optimization_barrier(tf.gather(flat_column, row_indices))
    return tf.reshape(flat_rows, [-1, *column.shape[1:]])
