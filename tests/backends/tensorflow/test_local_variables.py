"""Variables and Keras optimizers inside local computations, against NumPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedexp as fx
from fedexp.data.batches import batches
from fedexp.data.store import Store
from fedexp.runtime.reference.executor_stack import create_debug_runtime

VECTOR = fx.TensorType(np.float32, [3])
CLIENT_VALUES = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)


def map_at_clients(computation):
    return fx.federated_computation(
        lambda values: fx.federated_map(computation, values), fx.FederatedType(VECTOR, fx.CLIENTS)
    )


def add_one_in_place(x):
    variable = tf.Variable(x)
    variable.assign_add(tf.ones(3))
    return variable


def initialize_from_variable(x):
    source = tf.Variable(2 * x)
    copy = tf.Variable(source)
    source[0].assign(7.0)
    return source - copy + x


def initialize_with_unknown_shape(x):
    positives = tf.Variable(tf.boolean_mask(x, x > 0))
    positives.assign(positives * 2)
    return x + tf.reduce_sum(positives)


def create_in_each_nested_call(x):
    @tf.function
    def add_ten(value):
        return tf.Variable(tf.fill([3], 10.0)).assign_add(tf.Variable(value))

    return tf.data.Dataset.range(2).reduce(add_ten(x), lambda value, _: add_ten(value))


def create_in_first_nested_call(x):
    totals = []

    @tf.function
    def accumulate(value):
        if not totals:
            totals.append(tf.Variable(tf.zeros(3)))
        return totals[0].assign_add(value)

    accumulate(x)
    return accumulate(2 * x)


def apply_momentum_steps(x):
    variable, optimizer = tf.Variable(x), keras.optimizers.SGD(tf.abs(x[0]), momentum=0.5)
    apply_gradient = tf.function(lambda: optimizer.apply_gradients([(tf.ones(3), variable)]))
    apply_gradient()
    apply_gradient()
    return variable


@pytest.mark.parametrize(
    ("function", "oracle"),
    [
        (add_one_in_place, lambda x: x + 1),
        (initialize_from_variable, lambda x: np.r_[7 - x[0], x[1:]]),
        (initialize_with_unknown_shape, lambda x: x + 2 * x[x > 0].sum()),
        (create_in_each_nested_call, lambda x: x + 30),
        (create_in_first_nested_call, lambda x: 3 * x),
        (apply_momentum_steps, lambda x: x - (1 + 1.5) * abs(x[0])),
    ],
)
def test_variable_on_each_runtime_and_after_load_matches_numpy(function, oracle, tmp_path):
    computation = fx.tf_computation(function, VECTOR)
    mapped, values = map_at_clients(computation), CLIENT_VALUES.copy()
    fx.save(mapped, tmp_path / "mapped.fx")
    expected = [oracle(x) for x in CLIENT_VALUES]
    np.testing.assert_allclose([computation(x) for x in values], expected, atol=1e-5)
    np.testing.assert_allclose(fx.load(tmp_path / "mapped.fx")(values), expected, atol=1e-5)
    for runtime in (fx.Engine(), fx.Reference(), create_debug_runtime()):
        np.testing.assert_allclose(runtime.invoke(mapped, values), expected, atol=1e-5)
    np.testing.assert_array_equal(values, CLIENT_VALUES)


@pytest.mark.parametrize("lowering", ["graph", "xla", "vectorized"])
def test_variable_in_store_loop_under_each_lowering_matches_numpy(lowering):
    rows = {str(index): np.arange(index + 1, dtype=np.float32) for index in range(5)}
    store = Store.from_clients({client: {"x": x} for client, x in rows.items()})
    read_rows = batches(store, batch_size=2, shuffle=False)

    def add_batch(total, batch, mask):
        return tf.Variable(total).assign_add(tf.reduce_sum(tf.where(mask, batch["x"], 0.0)))

    @fx.federated_computation(fx.FederatedType(str, fx.CLIENTS))
    def sum_rows(client_ids):
        datasets = fx.federated_map(read_rows, client_ids)
        return fx.sequence_reduce(datasets, 1.0, add_batch, masked=True)

    engine = fx.Engine(stores=[store], lowering=lowering, workers=2)
    assert engine.invoke(sum_rows, list(rows)) == [1 + x.sum() for x in rows.values()]


def test_variable_under_init_scope_raises_tracing_error():
    def add_persistent_variable(x):
        with tf.init_scope():
            variable = tf.Variable(1.0)
        return x + variable

    with pytest.raises(fx.TracingError, match="outside variable"):
        fx.tf_computation(add_persistent_variable, VECTOR)


def test_variable_from_nested_argument_shared_by_calls_raises_tracing_error():
    totals = []

    @tf.function
    def accumulate(value):
        if not totals:
            totals.append(tf.Variable(value))
        return totals[0].assign_add(value)

    with pytest.raises(fx.TracingError, match="own body"):
        fx.tf_computation(lambda x: accumulate(accumulate(x)), VECTOR)


def test_keras_optimizer_after_trace_is_unpatched():
    original = keras.src.optimizers.base_optimizer.BaseOptimizer.__init__
    with pytest.raises(ZeroDivisionError):
        fx.tf_computation(lambda x: 1 / 0, VECTOR)
    assert keras.src.optimizers.base_optimizer.BaseOptimizer.__init__ is original
