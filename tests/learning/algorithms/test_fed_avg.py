"""FedAvg against NumPy and against plain Keras."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import (
    FederationHarness,
    assert_same,
    build_dense_model,
    generate_clients,
)

from fedexp.core.backend import get_backend_name
from fedexp.learning.optimizers import adam, sgd

LOWERINGS = ["graph", "xla", "vectorized"]


def compute_numpy_gradients(weights, x, y, l2):
    """Differentiates the mean cross-entropy of a network with one L2-regularized ReLU layer."""
    w1, b1, w2, b2 = weights
    hidden = np.maximum(x @ w1 + b1, 0)
    logits = hidden @ w2 + b2
    d_logits = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    d_logits[np.arange(len(y)), y] -= 1
    d_logits /= len(y)
    d_hidden = (d_logits @ w2.T) * (hidden > 0)
    return [x.T @ d_hidden + 2 * l2 * w1, d_hidden.sum(0), hidden.T @ d_logits, d_logits.sum(0)]


def run_numpy_fed_avg(weights, clients, cohorts, lr, momentum, l2, batch_size, epochs):
    for cohort in cohorts:
        client_weights, sizes = [], []
        for x, y in (clients[i] for i in cohort):
            local_weights, velocity = [w.astype(float) for w in weights], [0] * 4
            for start in list(range(0, len(y), batch_size)) * epochs:
                rows = slice(start, start + batch_size)
                gradients = compute_numpy_gradients(local_weights, x[rows], y[rows], l2)
                velocity = [momentum * v + g for v, g in zip(velocity, gradients, strict=True)]
                local_weights = [w - lr * v for w, v in zip(local_weights, velocity, strict=True)]
            client_weights.append(local_weights)
            sizes.append(len(y))
        weights = [
            np.average(values, axis=0, weights=sizes)
            for values in zip(*client_weights, strict=True)
        ]
    return weights


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_fed_avg_with_unequal_clients_equals_numpy(lowering, momentum):
    clients = generate_clients([1, 7, 30, 4, 13])
    cohorts = [[0, 1, 2], [3, 4], [2, 0, 4, 1], [1]]
    network = build_dense_model(
        layers.Dense(6, "relu", kernel_regularizer=keras.regularizers.L2(0.01))
    )
    expected = run_numpy_fed_avg(network.get_weights(), clients, cohorts, 0.1, momentum, 0.01, 4, 2)
    federation = FederationHarness(network, clients, sgd(0.1, momentum), epochs=2)
    state, _ = federation.train(cohorts, lowering=lowering)
    assert federation.outcome.lowerings == (lowering,)
    assert_same(state.weights.trainable, expected, 1e-5)


def generate_shifted_clients():
    clients = generate_clients([6, 3])
    return [(x - x.mean(0) + shift, y) for (x, y), shift in zip(clients, (0, 10), strict=True)]


def test_fed_avg_with_batch_norm_averages_statistics_by_row_count():
    network = build_dense_model(layers.BatchNormalization(momentum=0.5))
    state, _ = FederationHarness(network, generate_shifted_clients(), batch_size=8).train([[0, 1]])
    assert_same(state.weights.statistics[0], np.full(4, (6 * 0 + 3 * 5) / 9), 1e-6)


def test_fed_avg_with_server_adam_does_not_apply_it_to_statistics():
    def train_weights(server_optimizer):
        network = build_dense_model(layers.BatchNormalization(momentum=0.1))
        federation = FederationHarness(network, generate_shifted_clients(), server=server_optimizer)
        return federation.train([[0, 1]] * 5)[0].weights

    adam_weights = train_weights(adam(1.0))
    assert_same(adam_weights.statistics, train_weights(sgd(1.0)).statistics)
    assert (adam_weights.statistics[1] > 0).all()
    assert all(np.isfinite(weight).all() for weight in adam_weights.trainable)


def test_fed_avg_on_shared_worker_resets_state_between_clients():
    clients = generate_clients([9] * 20)
    for x, _ in clients[:-1]:
        x[-1] = np.nan  # these clients fill the momentum buffer, and are then dropped
    federation = FederationHarness(
        build_dense_model(layers.BatchNormalization()), clients, sgd(0.1, 0.9)
    )
    cohort_state = federation.train([range(20)], workers=1)[0]
    assert_same(cohort_state, federation.train([[19]], workers=1)[0])


def test_dropout_masks_differ_by_client_round_and_step_and_repeat_by_seed():
    rows = np.ones((2, 64), "float32"), np.zeros(2, "int32")
    network = build_dense_model(layers.Dropout(0.5), shape=(64,))
    federation = FederationHarness(
        network, [rows, rows, (rows[0][:1], rows[1][:1])], sgd(1e-3), batch_size=1
    )
    assert federation.initial.weights.statistics == ()

    def get_changed_inputs(client, round_):
        state, _ = federation.train([[client]], first_round=round_)
        return (state.weights.trainable[0] != federation.initial.weights.trainable[0])[:, 0]

    assert np.array_equal(get_changed_inputs(0, 1), get_changed_inputs(0, 1))
    assert not np.array_equal(get_changed_inputs(0, 1), get_changed_inputs(1, 1))
    assert not np.array_equal(get_changed_inputs(0, 1), get_changed_inputs(0, 2))
    # One mask covers about half of the 64 inputs, and two cover about three quarters.
    assert 20 < get_changed_inputs(2, 1).sum() < 41 < get_changed_inputs(0, 1).sum()


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_fed_avg_with_empty_clients_gives_them_no_weight(lowering):
    federation = FederationHarness(
        build_dense_model(), generate_clients([5, 0, 0]), server=sgd(1.0, momentum=0.9)
    )
    state, metrics = federation.train([[0, 1]], lowering=lowering)
    assert metrics["clients"] == {"trained": 1, "dropped": 0, "aggregated": 1}
    assert_same(state, federation.train([[0]], lowering=lowering)[0])
    for cohort in ([1, 2], []):
        next_state, metrics = federation.train([cohort], state, lowering=lowering)
        assert_same(next_state, state._replace(round=state.round + 1))
        assert metrics["clients"] == {"trained": 0, "dropped": 0, "aggregated": 0}


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_fed_avg_with_non_finite_client_drops_and_counts_it(lowering, value):
    clients = generate_clients([5, 6, 7, 8, 9])
    clients[2][0][3, 1] = value
    federation = FederationHarness(build_dense_model(layers.Dense(5, "relu")), clients)
    state, metrics = federation.train([range(5)], lowering=lowering)
    expected, expected_metrics = federation.train([[0, 1, 3, 4]], lowering=lowering)
    assert_same((state, metrics["train"]), (expected, expected_metrics["train"]), 1e-6)
    assert metrics["clients"] == {"trained": 4, "dropped": 1, "aggregated": 4}


def test_fed_avg_with_frozen_weights_neither_sends_nor_changes_them():
    frozen = [layers.Dense(100, trainable=False), layers.BatchNormalization(trainable=False)]
    network = build_dense_model(*frozen)
    initial_weights = network.get_weights()
    federation = FederationHarness(network, generate_clients([5]))
    state, _ = federation.train([[0]])
    assert federation.outcome.traffic.down == [4 * (303 + 1)]  # the head, and the learning rate
    final_weights = federation.model.to_keras(state.weights).get_weights()
    assert_same(final_weights[:-2], initial_weights[:-2])
    assert not np.array_equal(final_weights[-1], initial_weights[-1])


class PenalizedModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = layers.Dense(5, "relu"), layers.Dense(3)

    def call(self, x):
        hidden = self.hidden(x)
        self.add_loss(0.1 * keras.ops.var(hidden))
        return self.head(hidden)


def compile_network(network, loss):
    network.compile(loss=loss)
    return network


NETWORKS = {
    "batch norm": lambda: build_dense_model(
        layers.Dense(5), layers.BatchNormalization(), layers.ReLU()
    ),
    "activity": lambda: build_dense_model(
        layers.Dense(5, activity_regularizer="l1", bias_regularizer="l2")
    ),
    "constraint": lambda: build_dense_model(layers.Dense(5, kernel_constraint="non_neg")),
    "subclass": PenalizedModel,
    "softmax": lambda: keras.Sequential([keras.Input((4,)), layers.Dense(3, "softmax")]),
    "summed": lambda: compile_network(
        build_dense_model(),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="sum"),
    ),
    "binary": lambda: compile_network(
        keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid")]), "binary_crossentropy"
    ),
    "convolution": lambda: build_dense_model(
        layers.Reshape((2, 2, 1)), layers.Conv2D(2, 2), layers.Flatten()
    ),
    "embedding": lambda: build_dense_model(
        layers.Lambda(ops.abs), layers.Embedding(5, 2), layers.Flatten()
    ),
    "recurrent": lambda: build_dense_model(layers.Reshape((2, 2)), layers.LSTM(3)),
}
JAX_NETWORKS = "batch norm", "convolution", "embedding", "recurrent"


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.jax] * (name in JAX_NETWORKS)) for name in NETWORKS],
)
def test_fed_avg_with_one_client_equals_keras_fit(name):
    ((x, y),) = generate_clients([10], classes=2)
    is_jax = get_backend_name() == "jax"
    if is_jax:  # one batch size, since JAX compiles for each
        x, y = x[:8], y[:8]
    federation = FederationHarness(NETWORKS[name](), [(x, y)], sgd(0.1, 0.5))
    state, metrics = federation.train([[0]])
    network = federation.model.keras
    network.compile(
        keras.optimizers.SGD(0.1, 0.5), network.loss, metrics=["accuracy"], run_eagerly=not is_jax
    )
    history = network.fit(x, y, batch_size=4, shuffle=False, verbose=0).history
    expected = network.get_weights()
    assert_same(federation.model.to_keras(state.weights).get_weights(), expected, 1e-5)
    assert_same(metrics["train"]["accuracy"], history["accuracy"][0], 1e-5)
    if name != "summed":  # where Keras reports a batch's sum, and fedexp the mean over examples
        assert_same(metrics["train"]["loss"], history["loss"][0], 1e-5)


def test_fed_avg_with_other_learning_rate_in_state_reuses_trace():
    clients = generate_clients([5, 6])
    slow, fast = (FederationHarness(build_dense_model(), clients, sgd(lr)) for lr in (0.01, 0.5))
    assert_same(slow.train([[0, 1]], fast.initial), fast.train([[0, 1]]))


def test_fed_avg_with_dense_model_and_stepwise_labels_trains_client():
    clients = [(x, np.zeros((5, 7), "int32")) for x, _ in generate_clients([5], (7, 3))]
    _, metrics = FederationHarness(build_dense_model(shape=(7, 3)), clients).train([[0]])
    assert metrics["clients"]["trained"] == 1
