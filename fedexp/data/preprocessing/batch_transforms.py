"""The transforms that run on each batch. A row's result does not depend on the other rows."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from keras import ops

from fedexp.core.backend import get_backend
from fedexp.core.errors import UsageError
from fedexp.core.prng import fold_in
from fedexp.core.types.values import Tensor
from fedexp.data.preprocessing.transform_config import TransformStep

RANDOM_TRANSFORMS = ("crop", "flip")
_VARIANCE_EPSILON = 1e-6
# Folded into a row's key, so that its random draws are independent.
_FLIP_STREAM, _CROP_TOP_STREAM, _CROP_LEFT_STREAM = range(3)


def apply_transforms(
    steps: Sequence[TransformStep], x: Tensor, keys: Tensor | None = None
) -> Tensor:
    """Applies `steps` in order to the batch `x`.

    Args:
        steps: Transforms whose arguments are complete, as `fit_transform_steps` returns them.
        x: A batch. For `crop` and `flip` its shape is (rows, height, width[, channels]).
        keys: An int64 key for each row, which makes `crop` and `flip` random. With `None`, `crop`
            takes the centre and `flip` does nothing.

    Raises:
        UsageError: If a step does not fit the shape of its input.
    """
    for name, arguments in steps:
        if name in RANDOM_TRANSFORMS:
            if len(x.shape) not in (3, 4):
                raise UsageError(
                    f"The transform {name} needs images, but the rows have the shape "
                    f"{_get_row_shape(x)}."
                )
            arguments = {"keys": keys, **arguments}
        x = _TRANSFORMS[name](x, **arguments)
    return x


def _normalize_channels(x: Tensor, mean: Any, deviation: Any) -> Tensor:
    if not {np.size(mean), np.size(deviation)} <= {1, x.shape[-1]}:
        raise UsageError(
            f"normalize takes one mean and deviation, or {x.shape[-1]} of each, but it has "
            f"mean={mean} and deviation={deviation}."
        )
    return (ops.cast(x, "float32") - np.float32(mean)) * (1 / np.float32(deviation))


def _standardize_rows(x: Tensor) -> Tensor:
    x = ops.cast(x, "float32")
    mean, variance = ops.moments(x, list(range(1, len(x.shape))), keepdims=True)
    return (x - mean) * ops.rsqrt(variance + _VARIANCE_EPSILON)


def _reshape_rows(x: Tensor, shape: Any) -> Tensor:
    dimensions = np.atleast_1d(shape).tolist()
    if prod(dimensions) != prod(_get_row_shape(x)):
        raise UsageError(
            f"composition.transforms has reshape, but rows of the shape {_get_row_shape(x)} "
            f"cannot be reshaped to {shape}."
        )
    return ops.reshape(x, [-1, *dimensions])


def _crop_images(x: Tensor, keys: Tensor | None, size: Any, padding: int = 0) -> Tensor:
    if np.size(size) > 2 or np.any(np.array(x.shape[1:3]) + 2 * padding < size):
        raise UsageError(
            f"composition.transforms has crop, but images of the shape {_get_row_shape(x)} "
            f"cannot be cropped to {size}."
        )
    crop_height, crop_width = np.broadcast_to(size, 2).tolist()
    x = ops.pad(x, [[0, 0]] + [[padding] * 2] * 2 + [[0, 0]] * (len(x.shape) - 3))
    height, width, *channel_shape = _get_row_shape(x)
    max_top, max_left = height - crop_height, width - crop_width
    if keys is None:
        top, left = max_top // 2, max_left // 2
        return x[:, top : top + crop_height, left : left + crop_width]
    tops = _draw_integers(keys, _CROP_TOP_STREAM, max_top + 1)
    lefts = _draw_integers(keys, _CROP_LEFT_STREAM, max_left + 1)
    # One gather by flat pixel index: on TensorFlow, `take_along_axis` also transposes the batch.
    origins = (ops.arange(ops.shape(x)[0], dtype="int32") * height + tops) * width + lefts
    offsets = np.add.outer(np.arange(crop_height) * width, np.arange(crop_width)).astype(np.int32)
    return ops.take(ops.reshape(x, [-1, *channel_shape]), origins[:, None, None] + offsets, axis=0)


def _flip_images(x: Tensor, keys: Tensor | None) -> Tensor:
    if keys is None:
        return x
    is_flipped = _draw_integers(keys, _FLIP_STREAM, 2) > 0
    return ops.where(ops.reshape(is_flipped, [-1] + [1] * (len(x.shape) - 1)), ops.flip(x, 2), x)


def _draw_integers(keys: Tensor, stream: int, upper_bound: int) -> Tensor:
    """Returns an int32 in [0, `upper_bound`) for each of `keys`."""
    random_bits = fold_in(ops.cast(keys, "uint64"), get_backend().fill((), stream, np.uint64))
    return ops.cast(random_bits % upper_bound, "int32")


def _get_row_shape(x: Tensor) -> tuple[int, ...]:
    return tuple(x.shape[1:])


_TRANSFORMS: dict[str, Callable[..., Tensor]] = {
    "normalize": _normalize_channels,
    "standardize": _standardize_rows,
    "reshape": _reshape_rows,
    "crop": _crop_images,
    "flip": _flip_images,
}
