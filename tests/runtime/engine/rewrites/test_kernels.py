"""The rewritten kernels give the same results as TensorFlow's."""

import platform

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import FederationHarness, assert_same, build_dense_model, train_experiment

import fedexp as fx
from fedexp.backends.tensorflow.graphs import (
    get_live_operations,
    iterate_trace_nodes,
    trace_concrete_function,
)
from fedexp.core.ir.local_function import trace_local_function
from fedexp.runtime import compilation_cache
from fedexp.runtime.engine.rewrites.inlining import (
    GRAPH_REWRITES,
    XLA_REWRITES,
    inline_function,
    inline_speculatively,
)

needs_onednn = pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN may be absent")


def draw_normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def add_gradients(function):
    def compute_with_gradients(arguments):
        with tf.GradientTape() as tape:
            tape.watch(arguments := list(arguments))
            result = function(*arguments)
            loss = tf.reduce_sum(tf.sin(result))
        return result, *tape.gradient(loss, arguments)

    return compute_with_gradients


def trace_original_and_rewritten(function, *arguments):
    shapes = (None, *arguments[0].shape[1:]), *(argument.shape for argument in arguments[1:])
    specs = list(map(tf.TensorSpec, shapes))
    original = trace_local_function("step", add_gradients(function), fx.to_type(specs))

    def run_without_fallback(*leaves):
        outputs, is_valid = inline_speculatively(original, leaves, GRAPH_REWRITES)
        tf.debugging.assert_equal(True if is_valid is None else is_valid, True)
        return outputs

    return original, trace_concrete_function(run_without_fallback, specs)


def assert_rewrite_matches(function, *arguments):
    """Compares both versions on one row and on all. Returns the rewritten graph's op types."""
    original, rewritten = trace_original_and_rewritten(function, *arguments)
    for row_count in (1, None):
        tensors = [tf.constant(arguments[0][:row_count]), *map(tf.constant, arguments[1:])]
        for actual, expected in zip(rewritten(*tensors), original(tensors), strict=True):
            np.testing.assert_allclose(actual, expected, 0, 2e-5 * np.abs(expected).max())
    return {node.op for node in iterate_trace_nodes(rewritten)}


@pytest.mark.parametrize(("size", "padding"), [(3, "VALID"), (3, "SAME"), (5, "SAME")])
def test_winograd_with_zero_background_equals_direct_convolution(size, padding):
    def apply_layer(images, kernel):
        return tf.nn.relu(tf.nn.conv2d(images, kernel, 1, padding))

    images = draw_normal(11, 15, 17, 16)
    images[:, :7, :6] = 0
    op_types = assert_rewrite_matches(apply_layer, images, draw_normal(size, size, 16, 20) / 20)
    assert not any("Conv2D" in kernel for kernel in op_types)


@needs_onednn
@pytest.mark.parametrize(
    ("activation", "has_skip", "width"),
    [
        (tf.nn.relu, False, 14),
        (lambda x: x, False, 14),
        (tf.nn.relu, True, 14),
        (tf.nn.relu, False, 13),
    ],
    ids=["relu", "bias", "skip", "odd"],
)
def test_winograd_followed_by_pool_fuses_it_where_allowed(activation, has_skip, width):
    def apply_layer(images, kernel, bias):
        features = activation(tf.nn.bias_add(tf.nn.conv2d(images, kernel, 1, "SAME"), bias))
        pooled = tf.nn.max_pool2d(features, 2, 2, "VALID")
        return pooled + features[:, ::2, ::2] if has_skip else pooled

    images = draw_normal(13, 12, width, 16)
    images[:, :7, :6] = 0  # for ties
    arguments = images, draw_normal(3, 3, 16, 20) / 20, draw_normal(20)
    assert assert_rewrite_matches(apply_layer, *arguments)
    live_ops = get_live_operations(trace_original_and_rewritten(apply_layer, *arguments)[1].graph)
    assert any("MaxPool" in op.type for op in live_ops) == (has_skip or width % 2 == 1)


def test_winograd_filter_shared_with_transposed_convolution_equals_original():
    def apply_layer(images, kernel):
        code = tf.nn.conv2d(images, kernel, 1, "SAME")
        return tf.nn.conv2d_transpose(tf.tanh(code), kernel, tf.shape(images), 1)

    assert assert_rewrite_matches(
        apply_layer, draw_normal(3, 12, 12, 16), draw_normal(3, 3, 16, 16) / 20
    )


@needs_onednn
@pytest.mark.parametrize(("window", "stride", "padding"), [(2, 2, "VALID"), (3, 2, "SAME")])
@pytest.mark.parametrize("activation", [tf.nn.relu, tf.identity, tf.negative])
def test_pool_moved_before_bias_and_relu_sends_gradient_to_first_tie(
    window, stride, padding, activation
):
    def apply_layer(images, bias):
        return tf.nn.max_pool2d(activation(tf.nn.bias_add(images, bias)), window, stride, padding)

    assert "MaxPoolGrad" not in assert_rewrite_matches(
        apply_layer, draw_normal(3, 7, 9, 5).round(), draw_normal(5)
    )


@needs_onednn
def test_inlining_with_call_and_assertion_keeps_both():
    def apply_layer(rows, matrix):
        tf.debugging.assert_less(rows, 9.0, "too large")
        return tf.function(tf.tanh)(rows @ matrix)

    rows, matrix = draw_normal(5, 80), draw_normal(80, 300) / 9
    assert "MatMul" not in assert_rewrite_matches(apply_layer, rows, matrix)
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        trace_original_and_rewritten(apply_layer, rows, matrix)[1](
            tf.constant(rows + 9), tf.constant(matrix)
        )


def test_weight_gradient_of_small_batch_becomes_outer_products():
    inputs, gradients = draw_normal(4, 500), draw_normal(4, 10)
    parameter_type = fx.to_type([tf.TensorSpec(x.shape) for x in (inputs, gradients)])
    function = trace_local_function(
        "step", lambda pair: tf.matmul(*pair, transpose_a=True), parameter_type
    )
    rewritten = tf.function(
        lambda *tensors: inline_function(function, tensors, XLA_REWRITES), jit_compile=True
    )
    assert_same(rewritten(inputs, gradients)[0].numpy(), inputs.T @ gradients, 1e-5)
    graph = rewritten.get_concrete_function(inputs, gradients).graph
    assert not any(op.node_def.attr["transpose_a"].b for op in graph.get_operations())


def test_sparse_update_runs_in_place_and_each_client_starts_from_server_table():
    tokens = np.random.default_rng(0).integers(0, 9, (3, 10, 4), "int32")
    clients = [(x, x[:, 0] % 3) for x in tokens]
    network = build_dense_model(keras.layers.Embedding(30, 5), keras.layers.Flatten())
    federation, previous_keys = FederationHarness(network, clients), set(compilation_cache._entries)
    actual, expected = (
        federation.train([[0, 1, 2]] * 2, runtime=r) for r in (fx.Engine, fx.Reference)
    )
    assert_same(actual, expected, 1e-6)
    entries = (
        entry for key, entry in compilation_cache._entries.items() if key not in previous_keys
    )
    traces = (entry._traced for entry in entries if hasattr(entry, "_traced"))
    assert "InplaceAdd" in {node.op for trace in traces for node in iterate_trace_nodes(trace)}


def test_mixed_precision_keeps_float32_weights_close_to_full_precision(working_directory):
    full, mixed = (
        train_experiment(f"rounds=3 precision={p}")[0] for p in ("float32", "mixed_bfloat16")
    )
    assert_same(mixed.weights, full.weights, 0.02)
    assert not np.array_equal(mixed.weights.trainable[0], full.weights.trainable[0])
    assert mixed.weights.trainable[0].dtype == np.float32
