"""Sorts the columns of a wide matrix with a bitonic network, which XLA vectorises across columns.

`tf.sort` and `NthElement` process one column at a time, and are several times slower.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from fedexp.backends.tensorflow.private_api import insert_optimization_barrier
from fedexp.core.types.values import Tensor

_CHUNK_ELEMENT_COUNT = 2**16  # a chunk and its copy fit in the L2 cache
_WIDTH_ALIGNMENT = 32
_MAX_LEVEL_COUNT = 30
# In each stage, row i is compared with row i ^ mask, and the lower row gets the minimum. Level k
# merges sorted runs of 2**k rows, so the first levels alone sort a smaller matrix.
_STAGE_MASKS = np.array(
    [
        mask
        for level in range(_MAX_LEVEL_COUNT)
        for mask in (2 ** (level + 1) - 1, *(2**bit for bit in reversed(range(level))))
    ],
    np.int32,
)


def reduce_sorted_columns(
    reduce_columns: Callable[[Tensor], Tensor], matrix: Tensor, is_included: Tensor
) -> Tensor:
    """Implements `Backend.reduce_sorted_columns`, in chunks of columns that fit in the cache."""
    row_count, column_count = tf.shape(matrix)[0], matrix.shape[1]
    padded_row_count = _round_up_row_count(row_count)
    partners = _compute_partners(padded_row_count)
    width = tf.maximum(_CHUNK_ELEMENT_COUNT // padded_row_count // _WIDTH_ALIGNMENT, 1)
    width = tf.minimum(width * _WIDTH_ALIGNMENT, column_count)
    padding = tf.zeros([padded_row_count - row_count, width], matrix.dtype)
    is_included = tf.pad(is_included, [[0, padded_row_count - row_count]])

    def sort_and_reduce(chunk: Tensor) -> Tensor:
        chunk = tf.where(is_included[:, None] & ~tf.math.is_nan(chunk), chunk, np.inf)
        return reduce_columns(_sort_columns(chunk, partners))

    compiled_function = tf.function(sort_and_reduce, jit_compile=True, autograph=False)

    def reduce_chunk(start: Tensor) -> Tensor:
        chunk = tf.concat([tf.slice(matrix, [0, start], [-1, width]), padding], axis=0)
        return compiled_function(chunk)

    # The last chunk overlaps the one before, so that XLA compiles for only one width.
    starts = tf.minimum(tf.range(0, column_count, width), column_count - width)
    results = tf.map_fn(reduce_chunk, starts, fn_output_signature=matrix.dtype)
    vector = tf.concat([tf.reshape(results, [-1])[: starts[-1]], results[-1]], axis=0)
    return tf.ensure_shape(vector, [column_count])


def _round_up_row_count(row_count: Tensor) -> Tensor:
    """Rounds up to one of at most 8 sizes per power of two, since XLA compiles for each size."""
    step = tf.maximum(2 ** _count_levels(row_count) // 16, 4)
    return -(-row_count // step) * step


def _count_levels(row_count: Tensor) -> Tensor:
    """Returns the base-2 logarithm of `row_count`, rounded up."""
    return tf.reduce_sum(tf.cast(2 ** tf.range(_MAX_LEVEL_COUNT) < row_count, tf.int32))


def _compute_partners(row_count: Tensor) -> Tensor:
    """Returns the index of the row to compare with, for each stage and row.

    The stage count is rounded up to even. An extra stage leaves sorted columns unchanged.
    """
    level_count, rows = _count_levels(row_count), tf.range(row_count)
    stage_count = level_count * (level_count + 1) // 2
    partners = tf.constant(_STAGE_MASKS)[: stage_count + stage_count % 2, None] ^ rows
    return tf.where(partners < row_count, partners, rows)


def _sort_columns(chunk: Tensor, partners: Tensor) -> Tensor:
    def apply_stage(values: Tensor, partner_rows: Tensor) -> Tensor:
        partner_values = tf.gather(values, partner_rows)
        is_lower_row = tf.range(tf.shape(values)[0]) < partner_rows
        is_less = values < partner_values
        return tf.where(
            is_lower_row[:, None],
            tf.where(is_less, values, partner_values),
            tf.where(is_less, partner_values, values),
        )

    # With two stages per iteration, two buffers alternate and nothing is copied. The barrier stops
    # XLA from fusing the stages, which is 30 times slower.
    def apply_two_stages(stage: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        shape = values.shape
        values = insert_optimization_barrier(apply_stage(values, partners[stage]))
        return stage + 2, tf.ensure_shape(apply_stage(values, partners[stage + 1]), shape)

    stage_count = tf.shape(partners)[0]
    return tf.while_loop(lambda stage, _: stage < stage_count, apply_two_stages, (0, chunk))[1]
