"""Loss and accuracy against their definitions on the pooled rows."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops
from scipy import special
from scored_models import (
    BINARY,
    INDICES,
    MULTI_HOT,
    ONE_HOT,
    SEQUENCES,
    SPARSE_LOGITS,
    TOKEN_WEIGHTS,
    TOKENS,
    VALUES,
    X,
    build_network,
    evaluate_in_batches,
)
from sklearn import metrics as sk

# The loss's class name: the units, the activation, the labels, the task and the output's kind.
STOCK_LOSSES = {
    "SparseCategoricalCrossentropy": (3, "softmax", INDICES, "multiclass", "probabilities"),
    "SparseCategoricalFocalCrossentropy": (3, "softmax", INDICES, "multiclass", "probabilities"),
    "CategoricalGeneralizedCrossEntropy": (3, "softmax", INDICES, "multiclass", "probabilities"),
    "CategoricalCrossentropy": (3, "softmax", ONE_HOT, "multiclass", "probabilities"),
    "CategoricalFocalCrossentropy": (3, "softmax", ONE_HOT, "multiclass", "probabilities"),
    "KLDivergence": (3, "softmax", ONE_HOT, "multiclass", "probabilities"),
    "CategoricalHinge": (3, None, ONE_HOT, "multiclass", "margins"),
    "BinaryCrossentropy": (1, "sigmoid", BINARY, "binary", "probabilities"),
    "BinaryFocalCrossentropy": (3, "sigmoid", MULTI_HOT, "multilabel", "probabilities"),
    "Dice": (1, "sigmoid", BINARY, "binary", "probabilities"),
    "Tversky": (3, "softmax", ONE_HOT, "multiclass", "probabilities"),
    "Hinge": (1, None, 2.0 * BINARY - 1, "binary", "margins"),
    "SquaredHinge": (1, None, BINARY, "binary", "margins"),
    "MeanSquaredError": (1, None, INDICES, "regression", "values"),
    "MeanAbsoluteError": (1, None, VALUES, "regression", "values"),
    "Huber": (1, None, VALUES, "regression", "values"),
    "LogCosh": (1, None, VALUES, "regression", "values"),
    "MeanAbsolutePercentageError": (1, None, VALUES, "regression", "values"),
    "MeanSquaredLogarithmicError": (1, "softplus", VALUES, "regression", "values"),
    "Poisson": (1, "exponential", INDICES, "regression", "values"),
    "CosineSimilarity": (3, None, ONE_HOT, "regression", "values"),
}
JAX_LOSSES = "SparseCategoricalCrossentropy", "BinaryFocalCrossentropy", "Tversky", "Huber"


def test_stock_losses_table_covers_keras():
    names = {name for name in dir(losses) if name[0].isupper()} - {"Loss"}
    assert names == {*STOCK_LOSSES, "CTC", "Circle"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.jax] * (name in JAX_LOSSES)) for name in STOCK_LOSSES],
)
def test_evaluation_with_stock_loss_equals_pooled_definition(name):
    units, activation, y, kind, output_kind = STOCK_LOSSES[name]
    network = build_network(getattr(losses, name)(), units, activation)
    task, actual = evaluate_in_batches(network, y)
    output = np.asarray(network(X))
    assert (task.kind, task.output_kind) == (kind, output_kind)
    expected = {"loss": float(getattr(losses, name)()(y, output))}
    if kind == "regression":
        expected |= {"mae": sk.mean_absolute_error(y, output), "r2": sk.r2_score(y, output)}
    elif kind == "multiclass":
        expected["accuracy"] = sk.accuracy_score(INDICES, output.argmax(axis=1))
    else:
        predicted = output > (0 if output_kind == "margins" else 0.5)
        expected["accuracy"] = sk.accuracy_score(y.ravel() > 0, predicted.ravel())
    assert actual == pytest.approx(expected, rel=1e-4)


class SquaredError(losses.Loss):
    def call(self, y, output):
        return ops.mean((y - output) ** 2, axis=-1)


@pytest.mark.parametrize(
    ("loss", "tail"),
    [
        (SquaredError(), []),
        (losses.MeanSquaredError(reduction=None), []),
        ("mse", [layers.Reshape(())]),
    ],
)
def test_weighted_loss_with_unaligned_shapes_compares_each_row_once(loss, tail):
    network = build_network(loss, 1, tail=tail)
    _, actual = evaluate_in_batches(network, VALUES, weight=VALUES)
    errors = (VALUES - np.ravel(network(X))) ** 2
    assert actual["loss"] == pytest.approx(np.mean(VALUES * errors), rel=1e-5)


def test_one_hot_loss_with_class_indices_equals_sparse_loss():
    network = build_network("categorical_crossentropy", 3, "softmax")
    _, actual = evaluate_in_batches(network, INDICES)
    assert actual["loss"] == pytest.approx(
        -np.log(np.asarray(network(X))[ONE_HOT > 0]).mean(), rel=1e-5
    )


@pytest.mark.parametrize(
    "reduction",
    ["sum_over_batch_size", pytest.param("sum", marks=pytest.mark.jax), "mean_with_sample_weight"],
)
def test_token_weights_keep_padding_out_of_loss_and_accuracy(reduction):
    loss = losses.SparseCategoricalCrossentropy(reduction=reduction)
    head = layers.Dense(3, "softmax", kernel_regularizer=keras.regularizers.L2(0.1))
    network = build_network(loss, 3, x=SEQUENCES, tail=[head])
    _, actual = evaluate_in_batches(network, TOKENS, ["f1"], SEQUENCES, weight=TOKEN_WEIGHTS)
    y, output = TOKENS[TOKEN_WEIGHTS > 0], np.asarray(network(SEQUENCES))[TOKEN_WEIGHTS > 0]
    expected = {
        "loss": sk.log_loss(y, output) + 0.1 * np.sum(head.kernel.numpy() ** 2),
        "accuracy": sk.accuracy_score(y, output.argmax(1)),
        "f1": sk.f1_score(y, output.argmax(1), average="macro"),
    }
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "is_masked"),
    [
        ("mse", False),
        pytest.param("mse", True, marks=pytest.mark.jax),
        ("binary_crossentropy", False),
        ("binary_crossentropy", True),
    ],
)
def test_scores_with_one_output_per_token_exclude_padding(loss, is_masked):
    x, y, is_real = SEQUENCES * TOKEN_WEIGHTS[..., None], np.float32(TOKENS > 0), TOKEN_WEIGHTS > 0
    model_layers = [layers.Masking()] * is_masked + [layers.Dense(1, "sigmoid")]
    network = keras.Sequential([keras.Input((5, 4)), *model_layers])
    network.compile(loss=loss)
    weight = {} if is_masked else {"weight": TOKEN_WEIGHTS}
    _, actual = evaluate_in_batches(network, y, x=x, **weight)
    y, output = y[is_real], np.asarray(network(x))[is_real].ravel()
    expected = {"loss": sk.log_loss(y, output), "accuracy": sk.accuracy_score(y, output > 0.5)}
    if loss == "mse":
        errors = sk.mean_squared_error, sk.mean_absolute_error, sk.r2_score
        expected = dict(zip(["loss", "mae", "r2"], (f(y, output) for f in errors), strict=True))
    assert actual == pytest.approx(expected, rel=1e-4)


def test_row_weights_with_a_class_axis_apply_to_each_token_of_the_row():
    loss = losses.CategoricalCrossentropy(from_logits=True, axis=1)
    network = build_network(loss, 3, x=SEQUENCES, tail=[layers.Permute((2, 1))])
    _, actual = evaluate_in_batches(network, TOKENS, x=SEQUENCES, weight=VALUES)
    output = special.log_softmax(np.asarray(network(SEQUENCES)), axis=1)
    token_losses = -np.take_along_axis(output, TOKENS[:, None], axis=1)[:, 0]
    expected = np.mean(token_losses * VALUES[:, None]), np.mean(output.argmax(1) == TOKENS)
    assert (actual["loss"], actual["accuracy"]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("padding", [0, -100])
@pytest.mark.parametrize("divides_by_tokens", [False, True])
def test_custom_loss_that_masks_padding_is_pooled_without_it(padding, divides_by_tokens):
    def compute_masked_loss(y, output):
        mask = ops.cast(y != padding, "float32")
        values = mask * SPARSE_LOGITS(ops.maximum(y, 0), output)
        return ops.sum(values) / ops.sum(mask) if divides_by_tokens else values

    y = np.int32(np.where(TOKEN_WEIGHTS > 0, TOKENS % 2 + 1, padding))
    network = build_network(compute_masked_loss, 3, x=SEQUENCES)
    _, actual = evaluate_in_batches(network, y, x=SEQUENCES)
    output = np.asarray(network(SEQUENCES))
    accuracy = np.mean((output.argmax(-1) == y)[y != padding])
    expected = {"loss": float(np.mean(compute_masked_loss(y, output))), "accuracy": accuracy}
    assert actual == pytest.approx(expected, rel=1e-5)
