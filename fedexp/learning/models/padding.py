"""Keras's reductions over a batch, in losses and in BatchNorm, without the padded rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any

import keras
from keras import ops

from fedexp.backends import keras_private_api
from fedexp.core.model_support import get_model_support
from fedexp.core.types.values import Tensor


@contextmanager
def exclude_padding(row_mask: Tensor | None) -> Iterator[None]:
    """Makes losses and BatchNorm ignore each row whose `row_mask` is false, if there is a mask."""
    if row_mask is None:
        yield
        return
    with (
        keras_private_api.override_loss_reduction(partial(_reduce_loss, row_mask)),
        keras_private_api.override_hinge_labels(partial(_convert_hinge_labels, row_mask)),
        keras_private_api.override_batch_moments(partial(_compute_moments, row_mask)),
    ):
        yield


def sum_unpadded(values: Tensor, row_mask: Tensor | None, axes: Any = None) -> Tensor:
    """Sums `values` over `axes`, which include axis 0, for the rows where `row_mask` is true."""
    if row_mask is None:
        return ops.sum(values, axes)
    masking = get_model_support().row_masking
    assert masking is not None
    sums = masking.sum_rows(values, row_mask)
    return ops.sum(sums, axes and [axis - 1 for axis in axes if axis])


def _reduce_loss(
    row_mask: Tensor,
    values: Tensor,
    sample_weight: Tensor | None,
    mask: Tensor | None,
    reduction: str | None,
    dtype: Any,
) -> Tensor:
    """Reduces a loss's `values` as Keras would in a batch of only the real rows."""
    terms, weights = keras_private_api.weight_loss_values(values, sample_weight, mask, dtype)
    if reduction in (None, "none") or not terms.shape:
        return terms
    total = sum_unpadded(terms, row_mask)
    if reduction == "sum":
        return total
    if reduction == "mean_with_sample_weight" and weights is not None:
        return ops.divide_no_nan(total, sum_unpadded(weights, row_mask))
    is_counted = ops.ones_like(terms) if mask is None else ops.cast(mask, terms.dtype)
    terms_per_count = prod(terms.shape) // prod(is_counted.shape)
    return ops.divide_no_nan(total, sum_unpadded(is_counted, row_mask) * terms_per_count)


def _convert_hinge_labels(row_mask: Tensor, labels: Tensor) -> Tensor:
    is_nonbinary = ops.cast((labels != 0) & (labels != 1), "int32")
    return ops.where(sum_unpadded(is_nonbinary, row_mask) > 0, labels, 2 * labels - 1)


def _compute_moments(
    row_mask: Tensor, layer: Any, inputs: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the mean and the variance of the BatchNorm `layer`, over the real rows."""
    rank = len(inputs.shape)
    axes = [axis for axis in range(rank) if axis != layer.axis % rank]
    is_counted = ops.broadcast_to(True if mask is None else mask[..., None], inputs.shape)
    count = sum_unpadded(ops.cast(is_counted, inputs.dtype), row_mask, axes)
    count += 0 if mask is None else keras.config.epsilon()

    def compute_mean(values: Tensor) -> Tensor:
        return sum_unpadded(ops.where(is_counted, values, 0), row_mask, axes) / count

    mean = compute_mean(inputs)
    return mean, compute_mean(ops.square(inputs - ops.expand_dims(mean, axes)))
