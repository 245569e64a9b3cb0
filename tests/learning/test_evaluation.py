"""Evaluation as a federated program."""

import keras
import numpy as np
import pytest
from keras import layers
from support import (
    FederationHarness,
    assert_same,
    build_dense_model,
    create_runtime,
    generate_clients,
)

import fedexp as fx
from fedexp.data.batches import batches
from fedexp.learning.evaluation import (
    build_federated_evaluation,
)


def evaluate_federation(federation):
    model, store = federation.model, federation.store
    program = build_federated_evaluation(model, batches(store, 64, shuffle=False))
    clients = [{"data": client} for client in store.ids]
    return create_runtime([store]).invoke(program, (model.initial, clients))


@pytest.mark.jax
def test_evaluation_with_unequal_clients_pools_rows_and_scores_each_client():
    network = build_dense_model(shape=(1,), classes=2)
    network.set_weights([np.zeros((1, 2)), np.array([1.0, 0.0])])
    labels = [np.zeros(10, "int32"), np.arange(990, dtype="int32") % 2]
    federation = FederationHarness(network, [(np.zeros((len(y), 1), "float32"), y) for y in labels])
    scores = evaluate_federation(federation)
    assert scores["pooled"]["accuracy"] == 0.505
    assert [client["accuracy"] for client in scores["clients"]] == [1.0, 0.5]


def test_evaluation_when_compiled_equals_graph_lowering():
    clients = generate_clients([3, 4, 1, 2] * 20)
    federation = FederationHarness(build_dense_model(), clients)
    store, model = federation.store, federation.model
    reader = batches(store, 4, 1, False, training=False)
    arguments = model.initial, fx.Stacked({"data": store.ids}, len(clients))
    graph, compiled = (
        fx.Engine(stores=[store]).run(
            build_federated_evaluation(model, reader, compiles=c), arguments
        )
        for c in (False, True)
    )
    assert (graph.lowerings, compiled.lowerings) == (("graph",), ("vectorized",))
    assert_same(compiled.value, graph.value, 1e-6)


@pytest.mark.parametrize("setting", ["plain", "mask", "ignore_class", "sum"])
def test_evaluation_of_sequences_averages_over_scored_labels(setting):
    x = np.random.default_rng(0).integers(0, 3, (70, 5), "int32")
    y = np.random.default_rng(1).integers(0, 3, (70, 5), "int32")
    network = build_dense_model(layers.Embedding(3, 2, mask_zero=setting == "mask"), shape=(5,))
    options = {"ignore_class": {"ignore_class": 0}, "sum": {"reduction": "sum"}}.get(setting, {})
    network.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options))
    logits = network(x).numpy()
    is_scored = {"mask": x != 0, "ignore_class": y != 0}.get(setting, x >= 0)
    token_losses = (
        np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, y[..., None], -1)[..., 0]
    )
    expected = {
        "loss": token_losses[is_scored].mean(),
        "accuracy": (logits.argmax(-1) == y)[is_scored].mean(),
    }
    assert_same(
        evaluate_federation(FederationHarness(network, [(x[:3], y[:3]), (x[3:], y[3:])]))["pooled"],
        expected,
        1e-5,
    )
