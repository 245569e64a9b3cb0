"""Derives the `Task` from a model's loss: by table for a built-in loss, or else by probing it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from keras import losses, tree

from fedexp.backends import keras_private_api
from fedexp.core.backend import get_backend_name
from fedexp.core.errors import UsageError
from fedexp.core.model_support import get_model_support
from fedexp.core.types.values import Tensor
from fedexp.learning.models.inference_graph import InferenceGraph
from fedexp.learning.models.loss_probe import LossProbe, are_shapes_compatible, has_softmax
from fedexp.learning.models.losses import get_single_loss
from fedexp.learning.models.task import LabelEncoding, OutputKind, Task, TaskKind

_STOCK_LOSSES: dict[Any, tuple[LabelEncoding, OutputKind]] = {
    losses.sparse_categorical_crossentropy: ("indices", "probabilities"),
    losses.sparse_categorical_focal_crossentropy: ("indices", "probabilities"),
    losses.categorical_generalized_cross_entropy: ("indices", "probabilities"),
    losses.categorical_crossentropy: ("one_hot", "probabilities"),
    losses.categorical_focal_crossentropy: ("one_hot", "probabilities"),
    losses.kl_divergence: ("one_hot", "probabilities"),
    losses.categorical_hinge: ("one_hot", "margins"),
    losses.binary_crossentropy: ("indicators", "probabilities"),
    losses.binary_focal_crossentropy: ("indicators", "probabilities"),
    losses.dice: ("indicators", "probabilities"),
    losses.tversky: ("indicators", "probabilities"),
    losses.hinge: ("indicators", "margins"),
    losses.squared_hinge: ("indicators", "margins"),
    losses.mean_squared_error: ("values", "values"),
    losses.mean_absolute_error: ("values", "values"),
    losses.huber: ("values", "values"),
    losses.log_cosh: ("values", "values"),
    losses.mean_absolute_percentage_error: ("values", "values"),
    losses.mean_squared_logarithmic_error: ("values", "values"),
    losses.poisson: ("values", "values"),
    losses.cosine_similarity: ("values", "values"),
}
_SHIFT_INVARIANT_LOSSES = (
    losses.mean_squared_error,
    losses.mean_absolute_error,
    losses.huber,
    losses.log_cosh,
)
OVERLAP_LOSSES = (losses.dice, losses.tversky)
_UNSCORED_LOSSES = (losses.ctc, losses.circle)


def infer_task(model: Any, sample: Mapping[str, Any], classes: int | None = None) -> Task:
    """Returns the task that the loss of `model` defines.

    Args:
        model: A built and compiled Keras model.
        sample: A batch of two rows.
        classes: The data's class count, if its labels are classes.

    Raises:
        UsageError: If a built-in loss does not fit the output, which it might silently broadcast.
    """
    labels, prediction = sample["y"], model(sample["x"], training=False)
    if tree.is_nested(prediction) or tree.is_nested(labels):
        return Task()
    loss = get_single_loss(model, labels, prediction)
    loss_function = keras_private_api.get_loss_function(loss)
    if loss_function in _UNSCORED_LOSSES:
        return Task(stock_loss_name=loss_function.__name__)
    if loss_function in _STOCK_LOSSES:
        task = _infer_stock_task(model, loss, sample, prediction)
    else:
        task = LossProbe(model, sample, prediction).infer_task(classes)
    return task if task.kind == "other" else _add_shape_fields(task, sample, prediction)


def _infer_stock_task(model: Any, loss: Any, sample: Mapping[str, Any], prediction: Tensor) -> Task:
    function = keras_private_api.get_loss_function(loss)
    settings = keras_private_api.get_function_arguments(loss)
    encoding, output_kind = _STOCK_LOSSES[function]
    label_shape, output_shape = sample["y"].shape[1:], tuple(prediction.shape[1:])
    if settings.get("from_logits") and not _is_activation_bypassed(model, sample["x"], prediction):
        output_kind = "logits"
    if function in OVERLAP_LOSSES and output_shape[-1:] > (1,):
        is_softmax = has_softmax(InferenceGraph(model, sample["x"]), prediction)
        encoding = "one_hot" if is_softmax else encoding
    class_axis, expected_shape, expands_labels = -1, output_shape, False
    if encoding in ("indices", "one_hot") and output_shape:
        if function not in OVERLAP_LOSSES:
            rank = len(prediction.shape)
            class_axis = settings.get("axis", -1) % rank - rank
        index_shape = tuple(np.delete(output_shape, class_axis).tolist())
        has_output_shape = are_shapes_compatible(output_shape, label_shape)
        expands_labels = encoding == "one_hot" and not has_output_shape
        if encoding == "indices" or expands_labels:
            encoding, expected_shape = "indices", index_shape
    if not are_shapes_compatible(expected_shape, label_shape):
        raise UsageError(
            f"{model.name} gives outputs of the shape {output_shape}, which {function.__name__} "
            f"cannot compare with labels of the shape {label_shape}. Unless a model is "
            "compiled with a loss, integer labels are classes, and others are regression targets."
        )
    if encoding in ("indices", "one_hot") and (output_shape or (1,))[class_axis] == 1:
        raise UsageError(
            f"{model.name} has one output, but {function.__name__} needs one for each class. "
            "For a single probability, use binary_crossentropy."
        )
    return Task(
        "regression" if encoding == "values" else "multiclass",
        output_kind,
        encoding,
        class_axis=class_axis,
        ignore_class=settings.get("ignore_class"),
        expands_labels=expands_labels,
        is_shift_invariant=function in _SHIFT_INVARIANT_LOSSES,
        stock_loss_name=function.__name__,
    )


def _is_activation_bypassed(model: Any, inputs: Any, prediction: Tensor) -> bool:
    """Whether a loss with `from_logits=True` reads the input of a final softmax or sigmoid."""
    if get_model_support().recovers_logits:
        return keras_private_api.has_cached_logits(prediction)
    if (activation := InferenceGraph(model, inputs).output_activation) in ("sigmoid", "softmax"):
        raise UsageError(
            f"{model.name} ends in a {activation}, but its loss has from_logits=True, so the "
            f"backend {get_backend_name()} would apply the {activation} twice. Set "
            "from_logits=False, or remove the activation."
        )
    return False


def _add_shape_fields(task: Task, sample: Mapping[str, Any], prediction: Tensor) -> Task:
    """Sets the fields that follow from the shape of `prediction`, including the final `kind`."""
    shape, mask = tuple(prediction.shape), keras_private_api.get_mask(prediction)
    mask_rank = 1 if mask is None else len(mask.shape)
    token_rank = max(mask_rank, np.ndim(sample.get("weight", 0)))
    is_elementwise = task.label_encoding in ("indicators", "values")
    adds_output_axis = is_elementwise and token_rank >= len(shape)
    shape += (1,) * adds_output_axis
    output_count = shape[task.class_axis]
    kind: TaskKind = task.kind
    if task.label_encoding == "indicators":
        kind = "binary" if output_count == 1 else "multilabel"
    elif task.is_classification:
        kind = "binary" if output_count == 2 else "multiclass"
    # Otherwise Keras would drop the output's last axis, and then reduce over the tokens.
    needs_token_axis = is_elementwise and (adds_output_axis or token_rank > 1)
    return replace(
        task,
        kind=kind,
        output_count=output_count,
        is_per_token=len(shape) > 2,
        has_output_mask=mask is not None,
        adds_output_axis=adds_output_axis,
        reshapes_labels=task.reshapes_labels or bool(task.stock_loss_name and needs_token_axis),
    )
