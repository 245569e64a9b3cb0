"""Task metrics and Keras metrics against scikit-learn on the pooled rows."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import losses, ops
from scipy import special, stats
from scored_models import (
    BINARY,
    INDICES,
    MULTI_HOT,
    ONE_HOT,
    VALUES,
    X,
    build_network,
    evaluate_in_batches,
)
from sklearn import metrics as sk

import fedexp as fx
from fedexp.core.backend import get_backend_name


@pytest.mark.parametrize(
    ("loss", "units", "activation", "y"),
    [
        (losses.BinaryCrossentropy(from_logits=True), 1, None, BINARY),
        ("sparse_categorical_crossentropy", 2, "softmax", BINARY),
        ("binary_crossentropy", 3, "sigmoid", MULTI_HOT),
    ],
)
def test_binary_and_multilabel_metrics_equal_scikit_learn(loss, units, activation, y):
    network = build_network(loss, units, activation)
    entries = ["f1", "precision", "recall", "auc"]
    entries += ["F1Score", "MeanSquaredError", "BinaryCrossentropy", "Recall"]
    _, actual = evaluate_in_batches(network, y, entries)
    output = np.asarray(network(X)).astype(float)
    probabilities = special.expit(output) if activation is None else output
    probabilities = probabilities[:, -1] if y.ndim == 1 else probabilities
    predicted = probabilities > 0.5
    settings = {"average": "binary" if y.ndim == 1 else "macro", "zero_division": 0}
    has_positives = (..., slice(2)) if y.ndim > 1 else ...
    expected = {
        "f1": sk.f1_score(y, predicted, **settings),
        "f1_score": sk.f1_score(y, predicted, **settings),
        "precision": sk.precision_score(y, predicted, **settings),
        "recall": sk.recall_score(y, predicted, **settings),
        "keras_recall": sk.recall_score(y.ravel(), predicted.ravel()),
        "mean_squared_error": sk.mean_squared_error(y, probabilities),
        "binary_crossentropy": sk.log_loss(y.ravel(), probabilities.ravel()),
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    auc = sk.roc_auc_score(y[has_positives], probabilities[has_positives])
    assert actual["auc"] == pytest.approx(auc, abs=1e-9)


def test_keras_metrics_for_multiclass_task_equal_scikit_learn():
    network = build_network(losses.SparseCategoricalCrossentropy(from_logits=True), 3)
    configs = [
        ("MeanIoU", {"num_classes": 3, "name": "iou"}),
        ("SparseTopKCategoricalAccuracy", {"k": 2, "name": "top"}),
        ("SparseTopKCategoricalAccuracy", {"k": 1, "name": "top"}),
        ("CategoricalCrossentropy", {"from_logits": True, "name": "loss"}),
    ]
    entries = [{"class_name": name, "config": config} for name, config in configs]
    _, actual = evaluate_in_batches(network, INDICES, entries)
    output = special.softmax(np.asarray(network(X)).astype(float), axis=1)
    accuracy, loss = sk.accuracy_score(INDICES, output.argmax(1)), sk.log_loss(INDICES, output)
    expected = {
        "iou": sk.jaccard_score(INDICES, output.argmax(1), average="macro"),
        "top": sk.top_k_accuracy_score(INDICES, output, k=2),
        **dict.fromkeys(["accuracy", "top_1"], accuracy),
        **dict.fromkeys(["loss", "keras_loss"], loss),
    }
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.jax
def test_metrics_with_ignore_class_exclude_ignored_labels():
    """On JAX, the ignored rows stay in the batch with a weight of 0."""
    network = build_network(losses.SparseCategoricalCrossentropy(ignore_class=-1), 3, "softmax")
    is_scored = VALUES > 2
    labels = np.int32(np.where(is_scored, INDICES, -1))
    _, actual = evaluate_in_batches(network, labels, ["auc", "f1", "Precision"])
    y, output = INDICES[is_scored], np.asarray(network(X))[is_scored]
    expected = {
        "loss": sk.log_loss(y, output),
        "accuracy": sk.accuracy_score(y, output.argmax(1)),
        "auc": sk.roc_auc_score(y, output, multi_class="ovr"),
        "f1": sk.f1_score(y, output.argmax(1), average="macro"),
        "precision": sk.precision_score(ONE_HOT[is_scored].ravel(), output.ravel() > 0.5),
    }
    assert actual == pytest.approx(expected, rel=1e-5)


class RowCounter(keras.metrics.Sum):
    def update_state(self, y, output, sample_weight=None):
        super().update_state(ops.ones_like(y[:, 0]))


@pytest.mark.jax
def test_metric_that_ignores_sample_weight_never_counts_ignored_labels():
    network = build_network(losses.SparseCategoricalCrossentropy(ignore_class=0), 3, "softmax")
    entries = [RowCounter(name="rows")]
    if get_backend_name() == "jax":
        with pytest.raises(fx.UsageError, match="rows does not exclude a row whose sample_weight"):
            evaluate_in_batches(network, INDICES, entries)
    else:
        assert evaluate_in_batches(network, INDICES, entries)[1]["rows"] == np.sum(INDICES != 0)


def compute_mean_error(y, output):
    return ops.mean(ops.abs(ops.reshape(y, (-1, 1)) - output))


def test_regression_metrics_with_scaled_labels_are_pooled_in_label_units():
    network = build_network("mse", 1, metrics=["mae", compute_mean_error])
    entries = ["PearsonCorrelation", "R2Score"]
    _, actual = evaluate_in_batches(network, VALUES, entries, scale=(50.0, 10.0))
    y, output = VALUES * 10 + 50, np.ravel(network(X)) * 10 + 50
    expected = {
        "loss": sk.mean_squared_error(y, output) / 100,
        "pearson_correlation": stats.pearsonr(y, output).statistic,
        **dict.fromkeys(["r2", "r2_score"], sk.r2_score(y, output)),
        **dict.fromkeys(
            ["mae", "keras_mae", "compute_mean_error"], sk.mean_absolute_error(y, output)
        ),
    }
    assert actual == pytest.approx(expected, rel=1e-4)


def test_metric_that_depends_on_the_batches_raises_usage_error():
    def compute_batch_rmse(y, output):
        return ops.sqrt(ops.mean((ops.reshape(y, (-1, 1)) - output) ** 2))

    with pytest.raises(fx.UsageError, match="compute_batch_rmse depends on how rows are split"):
        evaluate_in_batches(build_network("mse", 1, metrics=[compute_batch_rmse]), VALUES)


@pytest.mark.usefixtures("working_directory")
def test_keras_r2_score_of_labels_with_a_large_mean_equals_scikit_learn():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    frame = pd.DataFrame({"x": x, "y": 1e6 + x + rng.normal(size=200)})
    frame[:150].to_csv("train.csv", index=False)
    frame[150:].to_csv("test.csv", index=False)
    result = fx.run(
        "dataset=table dataset.path=train.csv dataset.test_path=test.csv dataset.label=y "
        "partition.clients=2 model=linear rounds=1 evaluation.metrics=[R2Score]"
    )
    expected = sk.r2_score(frame.y[150:], fx.predict(result.folder, "test.csv").prediction)
    assert result.metrics["eval/r2_score"] == pytest.approx(expected, abs=1e-4)
