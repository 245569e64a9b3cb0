"""2×2 max pooling and its gradient, written for XLA to fuse with a convolution."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from fedexp.backends.tensorflow.private_api import insert_optimization_barrier
from fedexp.core.types.values import Leaves, Tensor

_CORNER_INDICES = np.arange(4, dtype=np.float32).reshape(2, 1, 2, 1)


def compute_max_pool(images: Tensor, patch_hashes: Tensor) -> Leaves:
    """Returns the maximum of each 2×2 window of `images`, and the first corner index that has it.

    Corners with equal `patch_hashes` are tied, even if rounding has made their values differ.
    """
    values, hashes = _split_corners(images), _split_corners(patch_hashes)
    maxima = insert_optimization_barrier(
        tf.maximum(tf.maximum(*values[:2]), tf.maximum(*values[2:]))
    )
    first_ties = [_select_first_match(hashes, target, (0.0, 1.0, 2.0, 3.0)) for target in hashes]
    first_ties = list(map(insert_optimization_barrier, first_ties))
    return [maxima, _select_first_match(values, maxima, first_ties)]


def backpropagate_max_pool(gradient: Tensor, corner_indices: Tensor) -> Tensor:
    """Scatters `gradient` to the corner of each window that `corner_indices` selects."""
    _, height, width, channel_count = gradient.shape
    is_selected = corner_indices[:, :, None, :, None] == _CORNER_INDICES
    windows = tf.where(is_selected, gradient[:, :, None, :, None], 0.0)
    shape = [-1, 2 * height, 2 * width, channel_count]
    return insert_optimization_barrier(tf.reshape(windows, shape))


def _split_corners(images: Tensor) -> Leaves:
    _, height, width, channel_count = images.shape
    windows = tf.reshape(images, [-1, height // 2, 2, width // 2, 2, channel_count])
    return [windows[:, :, row, :, column] for row, column in np.ndindex(2, 2)]


def _select_first_match(candidates: Leaves, target: Tensor, results: Sequence[Tensor]) -> Tensor:
    """Returns elementwise the entry of `results` for the first `candidates` equal to `target`."""
    selected = results[3]
    for index in (2, 1, 0):
        selected = tf.where(candidates[index] == target, results[index], selected)
    return selected
