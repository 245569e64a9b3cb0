"""Helpers that several test files share."""

import csv
import shlex

import keras
import numpy as np

import fedexp as fx
from fedexp.core.backend import get_backend_name
from fedexp.core.prng import derive_keys
from fedexp.core.types.values import infer_type
from fedexp.data.batches import batches
from fedexp.data.store import Store
from fedexp.experiment.build.dataset_builder import load_clients
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.learning.algorithms.fed_avg import build_fed_avg
from fedexp.learning.models import model_loading
from fedexp.learning.models.keras_adapter import Model, create_sample_batch
from fedexp.learning.optimizers import sgd
from fedexp.learning.rounds import AlgorithmComponents
from fedexp.testing import difference


def create_runtime(stores=(), **settings):
    """Returns the fastest executor of the selected backend, with TensorFlow's `settings`."""
    if get_backend_name() == "jax":
        return fx.JaxEngine(stores=stores)
    return fx.Engine(stores=stores, **settings)


def load_test_population(overrides):
    """Returns the population that `overrides` configure."""
    return load_clients(compose_config(shlex.split(overrides)))


def get_client_rows(population, use="train"):
    """Returns each client's (x, y) in the split `use`."""
    store = population.stores[use]
    x, y = (np.split(column, np.cumsum(store.sizes)[:-1]) for column in store.columns)
    return {client.decode(): rows for client, *rows in zip(store.ids, x, y, strict=True)}


def load_weights(run):
    """Returns the model weights of `run`, which is a result or a run directory."""
    return keras.saving.load_model(getattr(run, "folder", run) / "model.keras").get_weights()


def read_client_table(result):
    with (result.folder / "clients.csv").open(newline="") as file:
        return {row["client"]: row for row in csv.DictReader(file)}


def train_experiment(overrides):
    """Trains without MLflow, and returns the training loop and each round's metrics.

    The default is one worker, because each worker compiles for itself.
    """
    from fedexp.experiment.build.builder import build_experiment
    from fedexp.experiment.run.training import TrainingSession

    overrides += "" if "executor" in overrides else " executor.workers=1"
    training = TrainingSession(build_experiment(compose_config(shlex.split(overrides))))
    return training, [training.run_round(r + 1) for r in range(training.experiment.config.rounds)]


def assert_same(actual, expected, tolerance=0.0):
    mismatch = difference(actual, expected, tolerance)
    assert mismatch is None, mismatch


def define_local(notation, function):
    return fx.local_computation(function, fx.parse_type(notation))


def define_federated(notation, function):
    return fx.federated_computation(function, fx.parse_type(notation))


def generate_clients(sizes, shape=(4,), classes=3, seed=0):
    rng = np.random.default_rng(seed)
    return [
        (rng.normal(size=(n, *shape)).astype("float32"), rng.integers(0, classes, n, "int32"))
        for n in sizes
    ]


def create_store(clients):
    return Store.from_clients({str(i): {"x": x, "y": y} for i, (x, y) in enumerate(clients)})


def build_dense_model(*layers, shape=(4,), classes=3):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(shape), *layers, keras.layers.Dense(classes)])


class FederationHarness:
    """An algorithm, by default FedAvg, on a Keras model and a list of each client's (x, y)."""

    def __init__(
        self, network, clients, client=None, server=None, batch_size=4, epochs=1, shuffle=False,
        steps=(), algorithm=build_fed_avg, corrupt=(), **parts,
    ):  # fmt: skip
        self.store, self.shuffle, self.epochs = create_store(clients), shuffle, epochs
        self.data, self.corrupt = batches(self.store, batch_size, epochs, shuffle, steps), corrupt
        batch = self.data.type_signature.result.element
        self.model = Model(
            model_loading.prepare_model(network, create_sample_batch(batch)["x"], classes=2), batch
        )
        optimizers = client or sgd(0.1), server or sgd(1.0)
        process, self.recipe = algorithm(
            AlgorithmComponents(self.model, *optimizers, population=len(clients), **parts)
        )
        self.process = fx.compose_dataset_computation_with_iterative_process(self.data, process)
        self.initial, self.states = self.process.initialize(), {}

    def build_arguments(self, state, cohort, round_=1, staleness=0):
        cohort = np.asarray(cohort, np.int64)
        ids, count = self.store.ids[cohort], len(cohort)
        if self.shuffle:
            ids = fx.Stacked((ids, derive_keys(0, "batches", round_, cohort)), count)
        keys, passes = (
            derive_keys(0, "training", round_, cohort),
            np.full(count, float(self.epochs)),
        )
        facts = keys, passes, np.zeros(count, "int32") + staleness, np.isin(cohort, self.corrupt)
        facts += (self.store.sizes[cohort].astype(np.int64),)
        client_states = [self.states.get(client, self.recipe.client_state) for client in cohort]
        has_states = len(self.process.next.type_signature.parameter) == 4
        return state, ids, fx.Stacked(facts, count), *[client_states] * has_states

    def train(
        self, cohorts, state=None, runtime=create_runtime, first_round=1, staleness=(), **settings
    ):
        """Returns the final state and metrics. `self.states` then has each client's state."""
        runtime, state = runtime(stores=[self.store], **settings), state or self.initial
        self.states, staleness = {}, iter(staleness)
        for round_, cohort in enumerate(cohorts, start=first_round):
            arguments = self.build_arguments(state, cohort, round_, np.int32(next(staleness, 0)))
            self.outcome = runtime.run(self.process.next, arguments)
            state, metrics, outputs = self.outcome.value
            self.states |= {c: output["state"] for c, output in zip(cohort, outputs, strict=True)}
        return state, metrics


class AggregatorHarness:
    """An aggregator by itself, on updates of two tensors that are given as one vector."""

    def __init__(self, aggregator, size):
        def next_(state, updates, weights, keys):
            aggregate = aggregator.next(state, updates, weights, keys)
            return aggregate._replace(state=fx.federated_zip(aggregate.state))

        self.state, self._runtime = aggregator.init(), create_runtime()
        update = f"<b=float32[2,3],a=float32[{size - 6}]>"
        at_clients = (fx.parse_type(f"{{{t}}}@CLIENTS") for t in (update, "float64", "int64"))
        at_server = fx.FederatedType(infer_type(self.state), fx.SERVER)
        self.next = fx.federated_computation(next_, at_server, *at_clients)

    def run(self, updates, weights, runtime=None):
        count, updates = len(weights), np.asarray(updates, "float32")
        parts = fx.Stacked((updates[:, :6].reshape(-1, 2, 3), updates[:, 6:]), count)
        arguments = self.state, parts, weights, derive_keys(0, "test", np.arange(count))
        aggregate = (runtime or self._runtime).invoke(self.next, arguments)
        self.state = aggregate.state
        return aggregate._replace(result=np.append(aggregate.result.b, aggregate.result.a))
