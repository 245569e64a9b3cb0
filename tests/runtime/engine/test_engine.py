import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    FederationHarness,
    assert_same,
    build_dense_model,
    create_store,
    define_federated,
    define_local,
    generate_clients,
)

import fedexp as fx
from fedexp.aggregators.clipping import build_clipping_aggregator
from fedexp.aggregators.mean import build_mean_aggregator
from fedexp.backends.tensorflow import private_api
from fedexp.data.batches import batches
from fedexp.data.store import ClientIdIndex, Store
from fedexp.runtime.engine.execution.worker_pool import WorkerPool
from fedexp.runtime.topology import build_hierarchy

LOWERINGS = ["graph", "xla", "vectorized"]
layers = keras.layers


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_each_lowering_matches_reference_and_is_independent_of_worker_count(lowering):
    sizes = [0, 1, 3, 4, 5, 23, 8, 0, 2] * 5
    network = build_dense_model(
        layers.Dense(8, "tanh", kernel_regularizer="l2"), layers.LayerNormalization()
    )
    federation = FederationHarness(network, generate_clients(sizes), epochs=2, shuffle=True)
    cohorts = [range(len(sizes)), [5, 0, 1]]
    single_worker_result = federation.train(cohorts, lowering=lowering, workers=1)
    assert federation.outcome.lowerings == (lowering,)
    assert_same(federation.train(cohorts, lowering=lowering, workers=2), single_worker_result)
    assert_same(federation.train(cohorts, lowering=lowering, fanout=3), single_worker_result, 1e-5)
    assert_same(federation.train(cohorts, runtime=fx.Reference), single_worker_result, 1e-5)


def test_vectorized_single_batch_path_matches_general_path():
    clients = generate_clients([9, 5] + [0, 1, 4, 3] * 40)
    clients[-1][1][2] = 3
    federation = FederationHarness(build_dense_model(), clients, shuffle=True)
    cohorts = [range(161), range(2, 161), [2, 6], [0]]
    actual = federation.train(cohorts, lowering="vectorized", workers=1)
    assert_same(federation.train(cohorts, lowering="vectorized", workers=2), actual)
    assert_same(federation.train(cohorts, lowering="graph"), actual, 1e-5)
    with pytest.raises(fx.ComputationError, match="label value"):
        federation.train([range(162)], lowering="vectorized")


def compute_masked_sums(store, transform=None):
    """Returns each client's sum of x, and their total, under the vectorized lowering."""

    def add_batch(total, batch, mask):
        return total + tf.reduce_sum(tf.where(mask, batch["x"], 0.0))

    def sum_rows(ids, starts):
        data = fx.federated_map(batches(store, 2, shuffle=False), ids)
        data = fx.sequence_map(transform, data, rowwise=True) if transform else data
        sums = fx.sequence_reduce(data, starts, add_batch, masked=True)
        return sums, fx.federated_sum(sums)

    computation = define_federated("<{string}@CLIENTS,{float32}@CLIENTS>", sum_rows)
    arguments = list(store.ids), np.arange(len(store.ids), dtype="float32")
    outcome = fx.Engine(stores=[store], lowering="vectorized").run(computation, arguments)
    assert outcome.lowerings == ("vectorized",)
    return outcome.value


@pytest.mark.parametrize("sizes", [[0, 1, 2, 5, 1] * 150, [0, 0]], ids=["several calls", "no rows"])
def test_vectorized_span_retains_each_clients_result(monkeypatch, sizes):
    monkeypatch.setattr("fedexp.runtime.engine.planning.lowering.MAX_SPAN_SIZE", 128)
    store = Store.from_clients({str(i): {"x": np.full(n, i, "f4")} for i, n in enumerate(sizes)})
    expected = [i * (n + 1) for i, n in enumerate(sizes)]
    assert compute_masked_sums(store) == (expected, sum(expected))


def test_vectorized_with_strings_or_lookups_reads_outside_xla():
    def look_up_values(batch):
        return {"x": tf.gather([1.0, 2.0], batch["x"])}

    string_store = Store.from_clients({"a": {"x": np.ones(3, "f4"), "note": np.array(list("abc"))}})
    assert compute_masked_sums(string_store, lambda batch: {"x": 2 * batch["x"]}) == ([6], 6)
    with pytest.raises(fx.ComputationError, match=r"is not in \[0, 2\)"):
        compute_masked_sums(Store.from_clients({"a": {"x": np.arange(3)}}), look_up_values)


def test_vectorized_with_threshold_or_invalid_constant_index_reads_outside_xla():
    store = Store.from_clients({"a": {"x": np.arange(256, dtype="f4")}})
    expected = np.floor(store.columns[0] / 41).sum()
    assert compute_masked_sums(store, lambda batch: {"x": tf.floor(batch["x"] / 41)})[1] == expected
    with pytest.raises(fx.ComputationError, match=r"is not in \[0, 1\)"):
        compute_masked_sums(store, lambda batch: {"x": tf.gather(batch["x"][:, None], 7, axis=1)})


def test_xla_with_unmasked_step_matches_reference():
    sizes = [0, 1, 4, 5, 23, 8, 3]
    network = build_dense_model(layers.Dense(8, "tanh"), layers.BatchNormalization(epsilon=0.1))
    federation = FederationHarness(network, generate_clients(sizes), epochs=2, shuffle=True)
    cohorts = [range(len(sizes)), [4, 0]]
    actual = federation.train(cohorts, lowering="xla", workers=1)
    assert federation.outcome.lowerings == ("xla",)
    assert_same(federation.train(cohorts, lowering="xla", workers=2), actual)
    assert_same(federation.train(cohorts, runtime=fx.Reference), actual, 1e-5)


@pytest.mark.parametrize(("tokens", "expected"), [(5, "xla"), (50_000, "graph")])
def test_recurrent_model_uses_xla_unless_embedding_is_large(tokens, expected):
    network = build_dense_model(layers.Embedding(tokens, 2), layers.GRU(2), shape=(2,))
    federation = FederationHarness(network, [(np.ones((4, 2), "int32"), np.zeros(4, "int32"))])
    federation.train([[0]])
    assert federation.outcome.lowerings == (expected,)


@pytest.mark.parametrize(
    ("shape", "pool"),
    [((8, 8, 1), (2, "valid")), ((9, 10, 3), ((3, 2), "valid")), ((9, 9, 1), (2, "same"))],
)
def test_convolution_and_pooling_rewrites_match_reference(shape, pool):
    clients = generate_clients([9, 1, 6], shape)
    for x, _ in clients:
        x[:, :5] = 1  # equal neighbours make ties in the pool
    model_layers = [
        layers.Conv2D(4, 3, activation="relu"),
        layers.MaxPool2D(pool[0], padding=pool[1]),
        layers.Conv2D(6, 2, strides=2, padding="same", groups=2),
        layers.Flatten(),
    ]
    if shape[-1] == 1:
        model_layers[2] = layers.Conv2D(6, 2, dilation_rate=2, padding="same")
    federation = FederationHarness(build_dense_model(*model_layers, shape=shape), clients)
    actual = federation.train([[0, 1, 2]])
    assert_same(actual, federation.train([[0, 1, 2]], runtime=fx.Reference), 1e-5)
    assert_same(federation.train([[0, 1, 2]], workers=1), actual)


@pytest.mark.parametrize(
    ("hidden", "sizes", "batch_size", "expected"),
    [
        ([], [4] * 64, 4, "vectorized"),
        ([], [4] * 8, 4, "xla"),
        ([], [400] + [4] * 63, 4, "xla"),
        ([], [4] * 8, 1000, "graph"),
        ([layers.Dense(50_000)], [4] * 64, 4, "xla"),
        ([layers.BatchNormalization()], [4] * 64, 4, "graph"),
        ([layers.Dropout(0.5)], [4] * 64, 4, "graph"),
    ],
)
def test_auto_lowering_depends_on_model_and_client_sizes(hidden, sizes, batch_size, expected):
    federation = FederationHarness(
        build_dense_model(*hidden), generate_clients(sizes), batch_size=batch_size
    )
    federation.train([range(len(sizes))])
    assert federation.outcome.lowerings == (expected,)


def test_auto_lowering_above_stored_byte_limit_is_not_vectorized(monkeypatch):
    monkeypatch.setattr(
        "fedexp.runtime.engine.planning.lowering.MAX_GROUP_STORED_BYTES", 64 * 4 * 20 - 1
    )
    federation = FederationHarness(build_dense_model(), generate_clients([4] * 64))
    federation.train([range(64)])
    assert federation.outcome.lowerings == ("xla",)


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("label", [3, -1, np.nan])
def test_invalid_label_raises_under_each_lowering(lowering, label):
    clients = [(x, y.astype("f4") if np.isnan(label) else y) for x, y in generate_clients([6, 6])]
    clients[1][1][5] = label
    federation = FederationHarness(build_dense_model(), clients)
    federation.train([[0]], lowering=lowering)
    assert federation.outcome.lowerings == (lowering,)
    with pytest.raises(fx.ComputationError, match="label value"):
        federation.train([[0, 1]], lowering=lowering)


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_invalid_token_raises_under_each_lowering(lowering):
    def create_client(row, token=0, label=0):
        tokens, labels = np.ones((9, 2), "int32"), np.zeros(9, "int32")
        tokens[row, 1], labels[row] = token, label
        return tokens, labels

    clients = [
        create_client(0),
        create_client(5, 5),
        create_client(5, -6),
        create_client(8, 5),
        create_client(5, label=3),
    ]
    network = build_dense_model(layers.Embedding(5, 2), layers.Flatten(), shape=(2,))
    federation = FederationHarness(network, clients)
    federation.train([[0]], lowering=lowering)
    assert federation.outcome.lowerings == ("xla" if lowering == "xla" else "graph",)
    for client_index, message in enumerate([r"is not in \[0, 5\)"] * 3 + ["label value"], 1):
        with pytest.raises(fx.ComputationError, match=message):
            federation.train([[client_index]], lowering=lowering)


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_index_out_of_range_raises_under_each_lowering(lowering):
    store = create_store(generate_clients([6], classes=9))

    def add_batch(total, batch, mask):
        return total + tf.reduce_sum(tf.where(mask, tf.gather([1.0, 2.0], batch["y"]), 0.0))

    def sum_lookups(ids):
        return fx.sequence_reduce(
            fx.federated_map(batches(store, 4, 1, False), ids), 0.0, add_batch, masked=True
        )

    engine = fx.Engine(stores=[store], lowering=lowering)
    with pytest.raises(fx.ComputationError, match=r"is not in \[0, 2\)"):
        engine.run(define_federated("{string}@CLIENTS", sum_lookups), ["0"])


def test_store_batches_feed_maps_dataset_pipelines_and_later_stages():
    clients = generate_clients([5, 0, 2])
    store = create_store(clients)

    def scale_batch_sizes(ids):
        data = fx.federated_map(batches(store, 2, shuffle=False), ids)
        sizes = fx.sequence_map(lambda batch: tf.size(batch["y"]), data)
        total = fx.federated_broadcast(fx.federated_sum(fx.sequence_sum(sizes)))
        scaled = fx.sequence_reduce(
            sizes, 0, lambda partial_sum, size, scale: partial_sum + size * scale, total
        )
        return scaled, fx.federated_map(lambda dataset: dataset.take(2), sizes)

    for runtime in (fx.Engine, fx.Reference):
        actual = runtime(stores=[store]).invoke(
            define_federated("{string}@CLIENTS", scale_batch_sizes), ["0", "1", "2"]
        )
        assert actual == ([35, 0, 14], [[2, 2], [], [2]])


def test_indexed_ids_from_another_index_locate_rows_and_round_trip():
    store = create_store(generate_clients([5, 0, 2]))
    indexed_ids = ClientIdIndex(["2", "0"]).get_ids(np.array([1, 0]))
    assert_same(store.locate_rows(indexed_ids), (np.array([0, 5]), np.array([5, 2])))
    identity = define_federated("{string}@CLIENTS", lambda ids: ids)
    assert identity(fx.Stacked(indexed_ids, 2)) == ["0", "2"]


def test_store_with_string_column_is_readable():
    store = Store.from_clients({"a": {"x": np.ones(2), "note": np.array(["q", "é"], object)}})

    def add_batch(total, batch, mask):
        return total + tf.reduce_sum(tf.cast(mask, tf.int32))

    def count_rows(ids):
        data = fx.federated_map(batches(store, 2, shuffle=False), ids)
        return fx.sequence_reduce(data, 0, add_batch, masked=True)

    computation = define_federated("{string}@CLIENTS", count_rows)
    assert fx.Engine(stores=[store]).invoke(computation, ["a"]) == [2]


def test_while_loop_traced_for_default_executor_runs():
    @tf.function(input_signature=[tf.TensorSpec((), tf.int32)])
    def count_halvings(x):
        return tf.while_loop(lambda x, _: x > 1, lambda x, n: (x // 2, n + 1), (x, 0))[1]

    count_halvings(8)
    computation = define_federated("{int32}@CLIENTS", lambda x: fx.federated_map(count_halvings, x))
    assert computation([8, 3]) == [3, 1]


def test_cohorts_of_different_sizes_are_traced_once():
    federation = FederationHarness(build_dense_model(), generate_clients(range(4, 24)))
    engine = fx.Engine(stores=[federation.store])
    counts = []
    for size in range(1, 20, 3):
        engine.run(
            federation.process.next, federation.build_arguments(federation.initial, range(size))
        )
        counts.append(len(private_api.context.context().list_function_names()))
    assert counts[-1] <= counts[1]


def test_tree_topology_reports_traffic_at_each_level():
    def sum_products(state, data):
        return fx.federated_sum(
            fx.federated_map(tf.multiply, (fx.federated_broadcast(state), data))
        )

    computation = define_federated("<float32[5]@SERVER,{float32}@CLIENTS>", sum_products)
    value, traffic, _ = fx.Engine(fanout=3).run(computation, ([1] * 5, list(range(10))))
    assert_same(value, [45] * 5)
    assert traffic.up == traffic.down == [10 * 20, 4 * 20, 2 * 20]


def test_build_hierarchy_groups_consecutive_clients_up_to_fanout():
    assert build_hierarchy(2, 3) == range(2)
    assert build_hierarchy(7, 3) == [range(3), range(3, 6), range(6, 7)]
    assert build_hierarchy(5, 2) == [[range(2), range(2, 4)], [range(4, 5)]]


def test_large_cohort_without_loop_is_vectorized():
    def double_and_reduce(values):
        doubled = fx.federated_map(lambda x: 2 * x, values)
        return fx.federated_sum(doubled), fx.federated_min(doubled), doubled

    outcome = fx.Engine().run(
        define_federated("{int64}@CLIENTS", double_and_reduce), range(3, 3003)
    )
    assert outcome.lowerings == ("vectorized",)
    assert outcome.value == (2 * sum(range(3, 3003)), 6, list(range(6, 6006, 2)))


def test_stages_differing_only_after_loop_share_its_compilation(monkeypatch):
    monkeypatch.setattr("fedexp.runtime.compilation_cache._entries", {})
    clients = generate_clients([5, 9, 4])
    FederationHarness(build_dense_model(), clients).train([[0, 1, 2]], lowering="xla")
    monkeypatch.setattr(
        "fedexp.runtime.engine.codegen.batch_loops._build_chunk_function",
        lambda *_: pytest.fail("compiled again"),
    )
    clipped_federation = FederationHarness(
        build_dense_model(),
        clients,
        aggregator=build_clipping_aggregator(build_mean_aggregator(), 0.01),
    )
    expected = clipped_federation.train([[0, 1, 2]], runtime=fx.Reference)
    assert_same(clipped_federation.train([[0, 1, 2]], lowering="xla"), expected, 1e-5)


@pytest.mark.parametrize("size", [1, 5000], ids=["embedded", "captured"])
def test_functions_differing_in_constant_or_operand_order_are_not_shared(size):
    def run_mapped(number, order):
        table = tf.fill([size], number)
        function = define_local(
            "<int32,int32>", lambda a, b: tf.subtract(*(a, b)[::order]) * table[0]
        )
        pairs = define_federated("{<int32,int32>}@CLIENTS", lambda x: fx.federated_map(function, x))
        return pairs([(5, 3)])

    assert [run_mapped(1, 1), run_mapped(2, 1), run_mapped(2, -1)] == [[2], [4], [-4]]


def test_low_cost_stage_runs_inline_unless_workers_is_set(monkeypatch):
    federation, submitted_jobs = (
        FederationHarness(build_dense_model(), generate_clients([5, 9, 4])),
        [],
    )
    run_on_thread_device = WorkerPool.run_on_thread_device
    monkeypatch.setattr(
        WorkerPool,
        "run_on_thread_device",
        lambda *a: submitted_jobs.append(1) or run_on_thread_device(*a),
    )
    inline_result = federation.train([[0, 1, 2]], lowering="xla")
    assert not submitted_jobs
    assert_same(federation.train([[0, 1, 2]], lowering="xla", workers=2), inline_result)
    assert submitted_jobs
