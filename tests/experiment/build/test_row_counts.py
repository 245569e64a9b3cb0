"""A composition changes which rows a client reads, and never its aggregation weight."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_same, train_experiment

import fedexp as fx
from fedexp.data.dataset import Dataset, Examples
from fedexp.simulation.cohort_schedulers import SchedulerState

SIZES, BATCH_SIZE, LEARNING_RATE = np.array([3, 9, 30]), 4, 0.1
FEATURES = np.random.default_rng(0).normal(size=(SIZES.sum(), 2)).astype("float32")
LABELS = (FEATURES[:, 0] > 0).astype("int32")
# Each transformation of a client's batches: on a tf.data.Dataset, and on a list of row indices.
TRANSFORMATIONS = {
    "take": (lambda data: data.take(2), lambda batches: batches[:2]),
    "repeat": (lambda data: data.repeat().take(5), lambda batches: (batches * 5)[:5]),
    "filter": (
        lambda data: data.filter(lambda batch: tf.size(batch["y"]) == BATCH_SIZE),
        lambda batches: [rows for rows in batches if len(rows) == BATCH_SIZE],
    ),
}


def create_dataset():
    return Dataset(*[Examples(FEATURES, LABELS, np.repeat(["a", "b", "c"], SIZES))] * 2)


def create_composition(store, transformation):
    transform = fx.tf_computation(TRANSFORMATIONS[transformation][0])
    return fx.federated_computation(
        lambda client: transform(fx.read_batches(store, client, batch_size=BATCH_SIZE)), tf.string
    )


def create_keyed_composition(store):
    """Reads one batch or two, depending on the round's key."""

    def read_client(client):
        truncate = fx.tf_computation(lambda data, key: data.take(1 + key % 2))
        return truncate(fx.read_batches(store, client.id, batch_size=2), client.key)

    return fx.federated_computation(read_client, fx.parse_type("<id=string,key=int64>"))


BASE_OVERRIDES = (
    f"dataset._target_={__name__}.create_dataset model=linear rounds=1 "
    f"client_optimizer.lr={LEARNING_RATE} conditions=realistic conditions.spread=0 "
    "conditions.speed=1 conditions.upload=1e20 conditions.download=1e20"
)


def compute_update(initial, x, y, batches):
    """Returns the SGD update of a softmax regression. The last row of `initial` is the bias."""
    weights, x = initial.copy(), np.c_[x, np.ones(len(x))]
    for rows in batches:
        exponentials = np.exp(x[rows] @ weights)
        error = exponentials / exponentials.sum(axis=1, keepdims=True) - np.eye(2)[y[rows]]
        weights -= LEARNING_RATE * x[rows].T @ error / len(rows)
    return initial - weights


@pytest.mark.parametrize(
    ("process", "transformation"), [("fedavg", "take"), ("fedavg", "repeat"), ("fednova", "filter")]
)
def test_round_with_custom_composition_weights_clients_by_dataset_size(process, transformation):
    training, (metrics,) = train_experiment(
        f"{BASE_OVERRIDES} process={process} composition._target_={__name__}.create_composition "
        f"composition.transformation={transformation}"
    )
    initial = np.vstack(training.experiment.model.initial.trainable).astype(float)
    batches = [
        TRANSFORMATIONS[transformation][1](np.split(rows, range(BATCH_SIZE, len(rows), BATCH_SIZE)))
        for rows in np.split(np.arange(SIZES.sum()), np.cumsum(SIZES)[:-1])
    ]
    updates = np.array(
        [compute_update(initial, *training.experiment.train.columns, rows) for rows in batches]
    )
    step_counts = np.array(list(map(len, batches)))
    weights = SIZES * (step_counts > 0)
    if process == "fednova":
        updates *= (
            np.average(step_counts, weights=weights) / np.maximum(step_counts, 1)[:, None, None]
        )
    expected = initial - np.average(updates, axis=0, weights=weights)
    assert_same(np.vstack(training.weights.trainable).astype(float), expected, 1e-5)
    rows_read = np.array([sum(map(len, client_batches)) for client_batches in batches])
    assert metrics["time/simulated_s"] == pytest.approx(rows_read.max())
    participation = training.experiment.participation
    cohort = participation.scheduler.schedule_round(1, SchedulerState())
    round_info = participation.compute_round_info(1, cohort)
    assert round_info["passes"] == pytest.approx(rows_read / SIZES)


def test_clock_with_keyed_composition_advances_by_rows_read_per_round():
    training, history = train_experiment(
        f"{BASE_OVERRIDES} sampler.clients=1 rounds=8 "
        f"composition._target_={__name__}.create_keyed_composition"
    )
    expected = []
    for round_ in range(1, 9):
        cohort = training.experiment.participation.scheduler.schedule_round(
            round_, SchedulerState()
        )
        argument = training.experiment.build_round_arguments(
            round_, cohort, training.client_states
        )[0]
        expected.append(min(2 * (1 + argument.value["key"][0] % 2), SIZES[cohort.clients[0]]))
    assert len(set(expected)) > 1
    assert [metrics["time/simulated_s"] for metrics in history] == pytest.approx(
        np.cumsum(expected)
    )
