"""Federated evaluation, compared with scikit-learn and NumPy on the pooled test rows."""

import keras
import numpy as np
import numpy_algorithms
import pytest
from site_table import SITE_TABLE, write_site_table
from sklearn import metrics as sklearn_metrics
from support import assert_same, get_client_rows, train_experiment

pytestmark = pytest.mark.usefixtures("working_directory")


def predict_test_rows(training):
    """Returns the test labels, and the trained Keras model's outputs on the test rows."""
    x, y = training.experiment.population.stores["test"].columns
    return y, np.asarray(training.experiment.model.to_keras(training.weights)(x))


def split_by_client(training, *columns):
    """Returns each client's slices of `columns`, which are over the test rows."""
    offsets = np.cumsum(training.experiment.population.stores["test"].sizes)[:-1]
    return zip(*(np.split(column, offsets) for column in columns), strict=True)


def test_classification_metrics_pooled_and_per_client_match_sklearn():
    metric_names = "auc,f1,precision,recall,sparse_top_k_categorical_accuracy,F1Score"
    training, _ = train_experiment(
        f"+experiment=quickstart model=linear rounds=3 evaluation.metrics=[{metric_names}]"
    )
    metrics, (y, logits) = training.evaluate_model(), predict_test_rows(training)
    probabilities = np.asarray(keras.ops.softmax(logits))
    predictions = probabilities.argmax(axis=1)
    top_k_accuracy = sklearn_metrics.top_k_accuracy_score(y, probabilities, k=5)
    expected = {
        "auc": sklearn_metrics.roc_auc_score(y, probabilities, multi_class="ovr"),
        "f1": sklearn_metrics.f1_score(y, predictions, average="macro"),
        "f1_score": sklearn_metrics.f1_score(y, predictions, average="macro"),
        "precision": sklearn_metrics.precision_score(y, predictions, average="macro"),
        "recall": sklearn_metrics.recall_score(y, predictions, average="macro"),
        "sparse_top_k_categorical_accuracy": top_k_accuracy,
    }
    assert_same({name: metrics[f"eval/{name}"] for name in expected}, expected, 1e-6)
    client_scores = [
        sklearn_metrics.f1_score(labels, client_predictions, average="macro")
        for labels, client_predictions in split_by_client(training, y, predictions)
        if len(labels)
    ]
    assert_same(metrics["eval/client_mean/f1"], np.mean(client_scores), 1e-9)
    assert_same(metrics["eval/client_worst/f1"], min(client_scores), 1e-9)
    assert metrics["eval/client_worst/loss"] > metrics["eval/loss"]


def test_regression_metrics_with_standardized_label_use_original_units():
    write_site_table()
    training, _ = train_experiment(
        f"{SITE_TABLE} dataset.label=age model=linear rounds=2 "
        "evaluation.metrics=[MeanAbsoluteError]"
    )
    metrics, (y, outputs) = training.evaluate_model(), predict_test_rows(training)
    label_deviation = training.experiment.population.encoder.label_encoder.deviation
    expected_error = sklearn_metrics.mean_absolute_error(y, outputs.ravel()) * label_deviation
    assert_same(metrics["eval/mae"], expected_error, 1e-5)
    assert_same(metrics["eval/r2"], sklearn_metrics.r2_score(y, outputs.ravel()), 1e-5)
    assert 15 < expected_error == pytest.approx(metrics["eval/mean_absolute_error"], rel=1e-5)


def test_binary_metrics_with_large_logits_match_sklearn():
    x = np.random.default_rng(0).normal(size=(1000, 2))
    np.savez("wide.npz", x=200 * x, y=(x[:, 0] + np.sin(9 * x[:, 1]) > 1).astype(int))
    training, _ = train_experiment(
        "dataset=arrays dataset.path=wide.npz model=linear rounds=1 evaluation.metrics=[auc,Recall]"
    )
    metrics, (y, logits) = training.evaluate_model(), predict_test_rows(training)
    log_odds = np.diff(logits)[:, 0]
    assert_same(metrics["eval/auc"], sklearn_metrics.roc_auc_score(y, log_odds), 1e-6)
    assert_same(metrics["eval/recall"], sklearn_metrics.recall_score(y, log_odds > 0), 1e-6)


@pytest.mark.parametrize("executor", ["local", "reference", "tree executor.fanout=2"])
def test_auc_with_nearly_equal_and_tied_scores_is_exact(executor):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 40, (3000, 1)) * 1e-4
    y = (rng.random(3000) < 100 * x[:, 0]).astype(int)
    np.savez("narrow.npz", x=x, y=y, client=rng.choice(4, 3000, p=[0.7, 0.2, 0.09, 0.01]))
    training, _ = train_experiment(
        f"dataset=arrays dataset.path=narrow.npz model=linear rounds=1 executor={executor} "
        "evaluation.metrics=[auc,f1]"
    )
    metrics, (y, logits) = training.evaluate_model(), predict_test_rows(training)
    log_odds = np.diff(logits)[:, 0]
    expected = sklearn_metrics.roc_auc_score(y, log_odds)
    assert metrics["eval/auc"] == pytest.approx(expected, abs=1e-9)
    client_scores = [
        sklearn_metrics.roc_auc_score(labels, scores)
        for labels, scores in split_by_client(training, y, log_odds)
        if len(set(labels)) == 2
    ]
    assert metrics["eval/client_worst/auc"] == pytest.approx(min(client_scores), abs=1e-9)


def test_fine_tuned_evaluation_with_full_batches_matches_numpy():
    write_site_table()
    training, _ = train_experiment(
        f"{SITE_TABLE} dataset.label=ill model=linear rounds=1 evaluation.fine_tune=5 "
        "composition.shuffle=false composition.batch_size=1000 client_optimizer.lr=1"
    )
    metrics, population = training.evaluate_model(), training.experiment.population
    train, test = (get_client_rows(population, split) for split in ("train", "test"))

    def compute_probabilities(weights, x):
        return np.asarray(keras.ops.softmax(np.c_[x, np.ones(len(x))] @ weights.reshape(-1, 2)))

    def compute_gradient(weights, batch):
        x, y = batch
        errors = compute_probabilities(weights, x) - np.eye(2)[y]
        return (np.c_[x, np.ones(len(x))].T @ errors / len(y)).ravel()

    problem = numpy_algorithms.Problem(
        None, compute_gradient, lambda client: [train[client]] * 5, None, None, 12
    )
    global_weights, losses = np.vstack(training.weights.trainable).ravel(), []
    for client, (x, y) in test.items():
        tuned_weights = numpy_algorithms.fine_tune_weights(
            problem, global_weights, client, lambda: numpy_algorithms.Sgd(1)
        )
        losses += list(-np.log(compute_probabilities(tuned_weights, x)[np.arange(len(y)), y]))
    assert_same(metrics["eval/fine_tuned/loss"], np.mean(losses), 1e-5)
    assert metrics["eval/fine_tuned/accuracy"] > metrics["eval/accuracy"] + 0.2
