"""Winograd's minimal filtering (Lavin and Gray, 2016) and its gradients, written for XLA.

Each 6×6 tile and the filter are transformed to 36 values, which are multiplied elementwise. That
needs a quarter of the multiplications for a 3×3 filter, and about a third for 5×5.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from fedexp.backends.tensorflow.private_api import insert_optimization_barrier
from fedexp.core.types.values import Array, Leaves, Tensor
from fedexp.runtime.engine.rewrites.fused_pooling import backpropagate_max_pool, compute_max_pool

_INTERPOLATION_POINTS = 0, 1, -1, 0.5, -2  # and infinity
_TILE_SIDE = len(_INTERPOLATION_POINTS) + 1
_TILES_PER_CALL = 128


def _build_vandermonde_matrix(coefficient_count: int) -> Array:
    """Returns the matrix that evaluates a polynomial at each interpolation point."""
    finite_rows = np.vander(_INTERPOLATION_POINTS, coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


_INPUT_TRANSFORM = np.linalg.inv(_build_vandermonde_matrix(_TILE_SIDE)).T


@dataclass(frozen=True)
class Tiling:
    """The tiles of an image for a square filter, with `padding` zeros on each side."""

    image_size: tuple[int, int]
    filter_side: int
    padding: int

    @property
    def stride(self) -> int:
        """The distance between tiles, which is also the side of a tile's output."""
        return _TILE_SIDE + 1 - self.filter_side

    @property
    def output_size(self) -> list[int]:
        return [side + 2 * self.padding - self.filter_side + 1 for side in self.image_size]

    @property
    def tile_counts(self) -> list[int]:
        return [-(-side // self.stride) for side in self.output_size]

    @property
    def images_per_call(self) -> int:
        return -(-_TILES_PER_CALL // int(np.prod(self.tile_counts)))


def convolve_images(tiling: Tiling, transformed_filter: Tensor, images: Tensor) -> Leaves:
    """Returns a list with the convolution of `images`, given the result of `transform_filter`."""
    height, width = (count * tiling.stride for count in tiling.tile_counts)
    channel_count = transformed_filter.shape[-1]
    products = _transform_tiles(tiling, images) @ transformed_filter
    products = tf.reshape(products, [_TILE_SIDE, -1, channel_count])
    output_transform = _build_vandermonde_matrix(tiling.stride).T
    rows = _apply_matrix(output_transform, tf.unstack(products), 1)
    rows = tf.reshape(rows, [_TILE_SIDE, -1, width * channel_count])
    tiles = _apply_matrix(output_transform, tf.unstack(rows), 1)
    output = tf.reshape(tiles, [-1, height, width, channel_count])
    # An all-zero receptive field must give exactly 0, where a ReLU's gradient is discontinuous.
    magnitudes = tf.reduce_max(tf.abs(images), -1, keepdims=True)
    padding = "SAME" if tiling.padding else "VALID"
    magnitudes = tf.nn.max_pool2d(magnitudes, tiling.filter_side, 1, padding)
    output = output[:, : tiling.output_size[0], : tiling.output_size[1]]
    return [output * insert_optimization_barrier(tf.sign(magnitudes))]


def convolve_and_pool(tiling: Tiling, transformed_filter: Tensor, images: Tensor) -> Leaves:
    """Returns the convolution of `images`, its 2×2 maxima, and their corner indices."""
    (output,) = convolve_images(tiling, transformed_filter, images)
    return [output, *compute_max_pool(output, _hash_patches(tiling, images))]


def backpropagate_convolution(
    tiling: Tiling,
    transposed_filter: Tensor,
    images: Tensor,
    gradient: Tensor,
    corner_indices: Tensor = None,
) -> Leaves:
    """Backpropagates the `gradient` of the output or, with `corner_indices`, of its fused pool.

    Returns:
        The gradient of `images`, and the two factors of the transformed filter's gradient, which
        oneDNN multiplies faster than XLA.
    """
    if corner_indices is not None:
        gradient = backpropagate_max_pool(gradient, corner_indices)
    (tile_rows, tile_columns), stride = tiling.tile_counts, tiling.stride
    (height, width), input_depth, depth = tiling.image_size, images.shape[-1], gradient.shape[-1]
    pairs = zip(tiling.tile_counts, tiling.output_size, strict=True)
    paddings = [[0, count * stride - side] for count, side in pairs]
    padded = tf.pad(gradient, [[0, 0], *paddings, [0, 0]])
    tiles = tf.reshape(padded, [-1, stride, tile_columns * stride * depth])
    transform = _build_vandermonde_matrix(stride)
    rows = tf.reshape(_apply_matrix(transform, tf.unstack(tiles, axis=1), 0), [-1, stride, depth])
    tile_gradients = _apply_matrix(transform, tf.unstack(rows, axis=1), 0)
    tile_gradients = tf.reshape(tile_gradients, [_TILE_SIDE**2, -1, depth])
    products = tile_gradients @ transposed_filter
    products = tf.reshape(products, [_TILE_SIDE, -1, tile_columns, input_depth])
    row_gradients = _overlap_add(tiling, products, width)
    row_gradients = tf.reshape(row_gradients, [_TILE_SIDE, -1, tile_rows, width * input_depth])
    image_gradient = tf.reshape(_overlap_add(tiling, row_gradients, height), images.shape)
    return [image_gradient, _transform_tiles(tiling, images), tile_gradients]


def transform_filter(tiling: Tiling, kernel: Tensor) -> Tensor:
    """Returns `kernel` in the Winograd domain, with shape [36, input channels, output channels]."""
    transformed = _transform_leading_axes(_build_vandermonde_matrix(tiling.filter_side), kernel)
    return tf.reshape(transformed, [-1, *kernel.shape[2:]])


def backpropagate_filter_transform(tiling: Tiling, gradient: Tensor) -> Tensor:
    """Returns the kernel's gradient, from the `gradient` of the result of `transform_filter`."""
    gradient = tf.reshape(gradient, [_TILE_SIDE, _TILE_SIDE, *gradient.shape[1:]])
    return _transform_leading_axes(_build_vandermonde_matrix(tiling.filter_side).T, gradient)


def _hash_patches(tiling: Tiling, images: Tensor) -> Tensor:
    """Returns a 32-bit hash of each output pixel's receptive field.

    Equal fields tie in a direct convolution, but here their rounding depends on their position in
    the tile.
    """
    channel_count, side, (height, width) = images.shape[-1], tiling.filter_side, tiling.output_size
    factors = np.random.default_rng(0).integers(0, 2**32, channel_count + side**2, np.uint32) | 1
    bits = tf.bitcast(tf.where(images == 0, 0.0, images), tf.uint32)  # -0.0 equals padding too
    mixed_bits = bits ^ tf.bitwise.right_shift(bits, 23)  # round numbers end in zero bits
    pixel_hashes = tf.reduce_sum(mixed_bits * factors[:channel_count], -1, keepdims=True)
    padded = insert_optimization_barrier(
        tf.pad(pixel_hashes, [[0, 0], *[[tiling.padding] * 2] * 2, [0, 0]])
    )
    offsets = zip(np.ndindex(side, side), factors[channel_count:], strict=True)
    terms = [padded[:, i : i + height, j : j + width] * factor for (i, j), factor in offsets]
    return insert_optimization_barrier(sum(terms[1:], terms[0]))


def _transform_tiles(tiling: Tiling, images: Tensor) -> Tensor:
    """Returns the tiles of `images` in the Winograd domain, with shape [36, tiles, channels]."""
    stride, padding, offsets = tiling.stride, tiling.padding, range(_TILE_SIDE)
    paddings = [
        [padding, (count - 1) * stride + _TILE_SIDE - side - padding]
        for count, side in zip(tiling.tile_counts, tiling.image_size, strict=True)
    ]
    padded = insert_optimization_barrier(tf.pad(images, [[0, 0], *paddings, [0, 0]]))
    height, width = ((count - 1) * stride + 1 for count in tiling.tile_counts)
    row_slices = [padded[:, i : i + height : stride] for i in offsets]
    rows = _apply_matrix(_INPUT_TRANSFORM, row_slices, 0)
    column_slices = [rows[..., i : i + width : stride, :] for i in offsets]
    tiles = _apply_matrix(_INPUT_TRANSFORM, column_slices, 0)
    return tf.reshape(tiles, [_TILE_SIDE**2, -1, images.shape[-1]])


def _overlap_add(tiling: Tiling, values: Tensor, length: int) -> Tensor:
    """Applies the transposed input transform along one image axis, and sums overlapping tiles.

    `values` has shape [6, lines, tiles, depth], and the result has [lines, `length`, depth].
    """
    stride, slices, terms = tiling.stride, tf.unstack(values), []
    shift_count = -(-_TILE_SIDE // stride)
    for shift in range(shift_count):
        term = _apply_matrix(_INPUT_TRANSFORM.T[shift * stride : (shift + 1) * stride], slices, 2)
        paddings = [[0, 0], [shift, shift_count - 1 - shift], [0, stride - term.shape[2]], [0, 0]]
        terms.append(tf.pad(term, paddings))
    lines = tf.reshape(tf.add_n(terms), [values.shape[1], -1, values.shape[3]])
    return insert_optimization_barrier(lines[:, tiling.padding : tiling.padding + length])


def _transform_leading_axes(matrix: Array, tensor: Tensor) -> Tensor:
    """Applies `matrix` along each of the first two axes of `tensor`, and swaps those axes."""
    rows = _apply_matrix(matrix, tf.unstack(tensor), 0)
    return _apply_matrix(matrix, tf.unstack(rows, axis=1), 0)


def _apply_matrix(matrix: Array, slices: Sequence[Tensor], axis: int) -> Tensor:
    """Returns a weighted sum of `slices` for each row of `matrix`, stacked along a new `axis`."""
    shape = [len(slices), -1] + [1] * (slices[0].shape.rank - axis)
    columns = matrix.T.astype(np.float32).reshape(shape)
    terms = [column * tf.expand_dims(x, axis) for column, x in zip(columns, slices, strict=True)]
    return insert_optimization_barrier(sum(terms[1:], terms[0]))
