"""The smallest graph for each precondition of a rewrite, against eager TensorFlow."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import FederationHarness, build_dense_model, create_store, define_federated

import fedexp as fx
from fedexp.backends.tensorflow.function_calls import create_caller
from fedexp.backends.tensorflow.graphs import trace_concrete_function
from fedexp.backends.tensorflow.models.recurrent_scan import use_fast_recurrence
from fedexp.core.ir.local_function import trace_local_function
from fedexp.data.batches import batches
from fedexp.runtime.engine.rewrites.inlining import GRAPH_REWRITES, inline_function
from fedexp.runtime.engine.rewrites.sparse_updates import prepare_sparse_updates


def draw_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def add_gradients(function):
    def compute_with_gradients(*arguments):
        with tf.GradientTape() as tape:
            tape.watch(arguments)
            result = function(*arguments)
            loss = tf.reduce_sum(tf.sin(result))
        return [result, *tape.gradient(loss, arguments)]

    return compute_with_gradients


def assert_all_close(actual, expected):
    for left, right in zip(actual, map(np.asarray, expected), strict=True):
        scale = np.abs(right[np.abs(right) < 1e30]).max(initial=0)
        np.testing.assert_allclose(left, right, 1e-6, 1e-4 * scale, strict=True)


def assert_rewritten_equals_eager(function, *arguments):
    specs = [tf.TensorSpec([None, *arguments[0].shape[1:]])]
    specs += [tf.TensorSpec(argument.shape) for argument in arguments[1:]]
    local = trace_local_function("step", lambda leaves: function(*leaves), fx.to_type(specs))
    rewritten = create_caller(
        trace_concrete_function(
            lambda *leaves: inline_function(local, leaves, GRAPH_REWRITES), specs
        )
    )
    tensors = list(map(tf.constant, arguments))
    with tf.device("CPU:0"):
        assert_all_close(rewritten(tensors), function(*tensors))


def apply_convolution(images, kernel):
    return tf.nn.conv2d(images, kernel, 1, "SAME")


def apply_max_pool(images):
    return tf.nn.max_pool2d(images, 2, 2, "VALID")


IMAGES = draw_normal(2, 12, 12, 16)
KERNELS = [draw_normal(3, 3, 16, 16, seed=seed) / 12 for seed in range(2)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: tf.add_n([apply_convolution(x, a), apply_convolution(tf.tanh(x), b)]),
        lambda x, a, b: tf.nn.conv2d_transpose(apply_convolution(x, a), b, tf.shape(x), 1),
    ],
    ids=["shared_gradient", "transposed"],
)
def test_winograd_two_convolutions_get_separate_gradients(function):
    assert_rewritten_equals_eager(add_gradients(function), IMAGES, *KERNELS)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_winograd_nonfinite_pixel_reaches_only_its_receptive_field(value):
    images = IMAGES.copy()
    images[0, 5, 6, 3] = value
    assert_rewritten_equals_eager(
        lambda x, k: [apply_max_pool(apply_convolution(x, k))], images, KERNELS[0]
    )


@pytest.mark.parametrize("stride", [2, 1], ids=["fused", "separate"])
def test_winograd_uniform_regions_send_pool_gradient_to_first_tie(stride):
    images = IMAGES.copy()
    images[0, 2:] = images[0, 0, 0]
    images[1] = IMAGES[1, 0][np.add.outer(range(12), range(12)) % 12]  # diagonal stripes
    function = add_gradients(
        lambda x, k: tf.nn.max_pool2d(apply_convolution(x, k), 2, stride, "VALID")
    )
    assert_rewritten_equals_eager(function, images, KERNELS[0])


def test_pool_nan_windows_equal_tensorflow():
    images = draw_normal(2, 4, 4, 3)
    images[0, :2, :2] = images[1, 0, 0] = np.nan
    function = add_gradients(
        lambda x, bias: tf.tanh(apply_max_pool(tf.nn.relu(tf.nn.bias_add(x, bias))))
    )
    assert_rewritten_equals_eager(function, images, draw_normal(3))


def test_pool_gradient_for_relu_output_goes_to_first_tie():
    def compute_gradient(x):
        activation = tf.nn.relu(x)
        return add_gradients(apply_max_pool)(activation)

    assert_rewritten_equals_eager(compute_gradient, draw_normal(2, 4, 4, 3) - 2)


def test_pool_second_derivative_with_stride_1_equals_eager():
    def compute_gradient(x):
        return add_gradients(lambda x: tf.nn.max_pool2d(x, 2, 1, "SAME"))(x)[1]

    assert_rewritten_equals_eager(add_gradients(compute_gradient), draw_normal(2, 4, 4, 3))


@pytest.mark.parametrize("channel_count", [3, 16], ids=["onednn", "winograd"])
def test_convolution_and_pool_empty_batch_equal_tensorflow(channel_count):
    function = add_gradients(lambda x, kernel: apply_max_pool(apply_convolution(x, kernel)))
    arguments = IMAGES[:0, ..., :channel_count], KERNELS[0][:, :, :channel_count]
    assert_rewritten_equals_eager(function, *arguments)


def test_sparse_update_table_read_afterwards_sees_old_rows():
    def update_table(table, _):
        indices = tf.constant([[1, 1]])
        row_gradients = tf.reshape(tf.gather(table, indices), [2, 2])
        updated = table + 0.5 * tf.math.unsorted_segment_sum(
            row_gradients, tf.reshape(indices, [-1]), 3
        )
        return [updated, tf.gather(table, 1)]

    def run_step(*state):
        state, rewrite = prepare_sparse_updates(local, list(state))
        return inline_function(local, state, [rewrite])

    state = [tf.constant(draw_normal(3, 2)), tf.zeros(2)]
    specs = list(map(tf.TensorSpec.from_tensor, state))
    local = trace_local_function("step", lambda leaves: update_table(*leaves), fx.to_type(specs))
    assert_all_close(tf.function(run_step)(*state), update_table(*state))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_xla_edge_cases_equal_tensorflow(dtype):
    def apply_operations(a, b):
        pairs, ops = tf.stack([a, b], 1), tf.raw_ops
        activations = ops.ReluGrad, ops.Relu6Grad
        return [
            *(f(a, b) for f in (tf.maximum, tf.minimum)),
            *(f(pairs, 1) for f in (tf.reduce_max, tf.reduce_min, tf.argmax)),
            *(f(a) for f in (tf.nn.relu, tf.nn.relu6, tf.nn.leaky_relu)),
            *(f(gradients=a, features=b) for f in activations),
            *(f(gradients=a, outputs=b) for f in (ops.EluGrad, ops.SeluGrad)),
            *(f(y=a, dy=b) for f in (ops.SqrtGrad, ops.RsqrtGrad)),
            *(tf.cast(a, integer) for integer in (tf.int32, tf.int64)),
        ]

    values = np.array([np.nan, np.inf, -np.inf, 0, -1, 6, 7, 3e9], dtype)
    arguments = [tf.constant(grid.ravel()) for grid in np.meshgrid(values, values)]
    specs = list(map(tf.TensorSpec.from_tensor, arguments))
    local = trace_local_function(
        "step", lambda leaves: apply_operations(*leaves), fx.to_type(specs)
    )
    actual = tf.function(lambda *leaves: inline_function(local, leaves), jit_compile=True)(
        *arguments
    )
    for left, right in zip(actual, apply_operations(*arguments), strict=True):
        np.testing.assert_allclose(left, right, 1e-6)


def test_xla_nan_token_raises_as_in_tensorflow():
    network = build_dense_model(keras.layers.Embedding(5, 2), keras.layers.Flatten(), shape=(2,))
    tokens = np.float32([[1, 2], [np.nan, 3]])
    federation = FederationHarness(network, [(tokens, np.zeros(2, "int32"))], batch_size=2)
    with pytest.raises(fx.ComputationError, match=r"is not in \[0, 5\)"):
        federation.train([[0]], lowering="xla")


@pytest.mark.parametrize("lowering", ["xla", "vectorized"])
def test_federated_max_one_nan_client_gives_nan(lowering):
    clients = [(np.float32([[value]]), np.zeros(1, "int32")) for value in (1, 3, np.nan, 2)]
    store = create_store(clients)
    read_batches = batches(store, 1, 1, False)

    def add_rows(total, batch, mask):
        return total + tf.reduce_sum(tf.where(mask, batch["x"][:, 0], 0.0))

    def compute_extremes(ids):
        totals = fx.sequence_reduce(fx.federated_map(read_batches, ids), 0.0, add_rows, masked=True)
        return fx.federated_max(totals), fx.federated_min(totals)

    computation = define_federated("{string}@CLIENTS", compute_extremes)
    outcome = fx.Engine(stores=[store], lowering=lowering).run(computation, list(store.ids))
    assert outcome.lowerings == (lowering,)
    assert np.isnan(list(outcome.value)).all()


def test_fast_recurrence_frozen_layer_has_second_derivative():
    """Only the inner tape watches the layer's inputs, so the fast loop runs."""
    keras.utils.set_random_seed(0)
    layer = keras.layers.GRU(1, return_sequences=True, unroll=True)
    sequences, mask = tf.constant(draw_normal(2, 3, 2)), tf.constant([[1, 0, 1], [0, 1, 1]]) > 0
    layer.build(sequences.shape)

    def compute_gradient(scale, model):
        with tf.GradientTape(watch_accessed_variables=False) as outer:
            outer.watch(scale)
            with (
                use_fast_recurrence(model),
                tf.GradientTape(watch_accessed_variables=False) as inner,
            ):
                inner.watch(inputs := tf.identity(sequences))
                score = tf.sin(scale * layer(inputs, mask=mask))
            penalty = tf.reduce_sum(inner.gradient(score, inputs) ** 2)
        return [penalty, outer.gradient(penalty, scale)]

    expected = compute_gradient(tf.constant(2.0), keras.layers.Identity())
    traced = trace_concrete_function(
        lambda scale: compute_gradient(scale, layer), [tf.TensorSpec(())]
    )
    assert "fedexp_compiled_forward" in str(traced.graph.as_graph_def())
    assert_all_close(traced(tf.constant(2.0)), expected)
