"""The task that each loss defines."""

import numpy as np
import pytest
from keras import losses, ops
from scored_models import (
    BINARY,
    BINARY_LOGITS,
    INDICES,
    MULTI_HOT,
    ONE_HOT,
    ONE_HOT_LOGITS,
    SEQUENCES,
    SPARSE_LOGITS,
    TOKENS,
    VALUES,
    X,
    build_network,
    wrap_loss,
)

import fedexp as fx
from fedexp.core.backend import get_backend_name
from fedexp.learning.models.task import Task
from fedexp.learning.models.task_inference import infer_task


def compute_pinball_loss(y, output):
    errors = ops.reshape(y, (-1, 1)) - output
    return ops.mean(ops.maximum(0.9 * errors, -0.1 * errors), axis=-1)


@pytest.mark.jax
@pytest.mark.parametrize(
    ("loss", "units", "activation", "y", "expected"),
    [
        (losses.CTC(), 3, None, TOKENS, "other values"),
        (losses.Circle(), 3, None, INDICES, "other values"),
        ("crossentropy", 3, "softmax", INDICES, "multiclass probabilities"),
        (["mse"], 1, None, INDICES, "regression values"),
        (losses.BinaryCrossentropy(from_logits=True), 1, None, BINARY, "binary logits"),
        (wrap_loss(losses.sparse_categorical_crossentropy), 3, "softmax", INDICES,
         "multiclass probabilities"),
        (SPARSE_LOGITS, 3, None, INDICES, "multiclass logits"),
        (SPARSE_LOGITS, 3, "log_softmax", np.float32(INDICES), "multiclass logits"),
        (ONE_HOT_LOGITS, 3, None, ONE_HOT, "multiclass logits"),
        (BINARY_LOGITS, 3, None, MULTI_HOT, "multilabel logits"),
        (BINARY_LOGITS, 1, None, BINARY, "binary logits"),
        (wrap_loss(losses.binary_crossentropy), 1, "sigmoid", np.float32(BINARY),
         "binary probabilities"),
        (wrap_loss(losses.binary_crossentropy), 2, "sigmoid", MULTI_HOT[:, :2],
         "multilabel probabilities"),
        (wrap_loss(losses.mean_squared_error), 1, "sigmoid", VALUES / 5, "regression values"),
        (compute_pinball_loss, 1, None, BINARY, "regression values"),
        (compute_pinball_loss, 3, None, INDICES, "other values"),
    ],
)  # fmt: skip
def test_infer_task_for_other_losses_gives_kind_and_output(loss, units, activation, y, expected):
    x = SEQUENCES if y is TOKENS else X
    sample = {"x": np.zeros_like(x[:2]), "y": np.zeros_like(y[:2])}
    classes = int(y.max()) + 1 if y.dtype.kind == "i" else None
    task = infer_task(build_network(loss, units, activation, x), sample, classes)
    assert f"{task.kind} {task.output_kind}" == expected


@pytest.mark.jax
@pytest.mark.parametrize(
    ("loss", "units", "activation", "y", "kind"),
    [
        (losses.BinaryCrossentropy(from_logits=True), 1, "sigmoid", BINARY, "binary"),
        (losses.CategoricalCrossentropy(from_logits=True), 3, "softmax", ONE_HOT, "multiclass"),
    ],
)
def test_infer_task_with_from_logits_after_activation_never_applies_it_twice(
    loss, units, activation, y, kind
):
    arguments = build_network(loss, units, activation), {"x": X[:2], "y": np.zeros_like(y[:2])}
    if get_backend_name() == "jax":
        with pytest.raises(fx.UsageError, match=f"backend jax would apply the {activation} twice"):
            infer_task(*arguments)
    else:
        task = infer_task(*arguments)
        assert (task.kind, task.output_kind) == (kind, "probabilities")


@pytest.mark.jax
def test_infer_task_with_unmasked_custom_loss_finds_no_ignore_class():
    """Unchecked, a negative label would have a loss of 0 on JAX, as if it were ignored."""
    sample = {"x": X[:2], "y": np.zeros(2, "int32")}
    task = infer_task(build_network(SPARSE_LOGITS, 3), sample, classes=3)
    assert task == Task("multiclass", "logits", "indices", output_count=3, averages_ignored=True)
