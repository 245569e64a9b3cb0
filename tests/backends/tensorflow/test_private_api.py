"""The behaviour that fedexp relies on in each of TensorFlow's private APIs."""

import platform
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from fedexp.backends.tensorflow import private_api
from fedexp.backends.tensorflow.graphs import iterate_trace_nodes


def trace_function(function, *specs, **options):
    return tf.function(function, autograph=False, **options).get_concrete_function(*specs)


def copy_function_def(traced, name):
    function_def = private_api.create_function_def()
    function_def.CopyFrom(traced.function_def)
    function_def.signature.name = name
    return function_def


def test_keep_functional_control_flow_omits_lowering_attribute():
    def is_lowered():
        traced = trace_function(lambda x: tf.cond(x > 0, lambda: x, lambda: -x), tf.TensorSpec(()))
        return any(map(private_api.uses_switch_merge, iterate_trace_nodes(traced)))

    with private_api.keep_functional_control_flow():
        assert not is_lowered()
    assert is_lowered()


@pytest.mark.parametrize("jit_compile", [False, True])
def test_is_xla_call_detects_only_compiled_callee(jit_compile):
    callee = tf.function(lambda x: x + 1, autograph=False, jit_compile=jit_compile)
    traced = trace_function(lambda x: callee(x), tf.TensorSpec(()))
    assert any(map(private_api.is_xla_call, iterate_trace_nodes(traced))) == jit_compile


def test_colocation_is_detected_and_excluded_from_portable_attributes():
    def compute_colocated_sine(x):
        with tf.compat.v1.colocate_with(x):
            return tf.sin(x)

    traced = trace_function(compute_colocated_sine, tf.TensorSpec(()))
    assert [node.op for node in iterate_trace_nodes(traced) if private_api.is_colocated(node)] == [
        "Sin"
    ]
    assert set(private_api.get_portable_attributes(traced.outputs[0].op.inputs[0].op)) == {"T"}


def test_get_portable_attributes_excludes_recorded_output_shapes():
    graph_def = trace_function(tf.sin, tf.TensorSpec([2])).graph.as_graph_def(add_shapes=True)
    (node,) = (node for node in graph_def.node if node.op == "Sin")
    with tf.Graph().as_default() as graph:
        op = graph.create_op("Sin", [tf.zeros(2)], attrs=dict(node.attr))
    assert len(op.node_def.attr) == 2
    assert set(private_api.get_portable_attributes(op)) == {"T"}


def test_load_function_def_makes_name_callable():
    function_def = copy_function_def(trace_function(tf.square, tf.TensorSpec(())), "loaded_square")
    function = private_api.load_function_def(function_def)
    assert tf.raw_ops.PartitionedCall(args=[3.0], Tout=[tf.float32], f=function.name)[0] == 9


def test_call_flat_takes_captures_as_last_inputs():
    captured = tf.range(1000.0)
    traced = trace_function(lambda x: [x + captured], tf.TensorSpec(()))
    (result,) = private_api.call_flat(traced, [tf.constant(1.0), *traced.captured_inputs])
    np.testing.assert_array_equal(result, np.arange(1, 1001))


def test_register_function_makes_name_callable():
    traced = trace_function(tf.square, tf.TensorSpec(()))
    function_def = copy_function_def(traced, "registered_square")
    private_api.register_function(function_def)
    private_api.register_function(function_def)
    call = tf.raw_ops.PartitionedCall(args=[3.0], Tout=[tf.float32], f="registered_square")
    assert call[0] == 9


def test_import_functions_adds_callees_to_current_graph():
    source = trace_function(lambda: tf.function(lambda: tf.ones(()), autograph=False)())
    target = trace_function(lambda: private_api.import_functions(source.graph))
    libraries = [traced.graph.as_graph_def().library.function for traced in (source, target)]
    assert len(libraries[0]) == 1
    assert libraries[0][0].signature.name == libraries[1][0].signature.name


def test_is_registered_operation_finds_private_operations():
    assert private_api.is_registered_operation("_Arg")
    assert not private_api.is_registered_operation("NoSuchOperation")


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="oneDNN may be absent"
)
@pytest.mark.parametrize("op_type", private_api.ONEDNN_OPERATIONS.values())
def test_onednn_operation_on_x86_linux_has_labelled_float32_cpu_kernel(op_type):
    assert private_api.is_registered_operation(op_type)
    label = private_api.ONEDNN_KERNEL_ATTRIBUTES["_kernel"].s.decode()
    dtypes = {
        dtype
        for kernel in kernels.get_registered_kernels_for_op(op_type).kernel
        if (kernel.device_type, kernel.label) == ("CPU", label)
        for constraint in kernel.constraint
        for dtype in constraint.allowed_values.list.type
    }
    assert tf.float32.as_datatype_enum in dtypes


def test_create_cpu_tensor_converts_to_requested_dtype():
    tensor = private_api.create_cpu_tensor([1, 2], tf.int64)
    assert (tensor.dtype, tensor.numpy().tolist()) == (tf.int64, [1, 2])
    assert tensor.device.endswith("CPU:0")


def test_optimization_barrier_under_xla_and_vectorized_map_keeps_values():
    def double_rows(rows):
        assert private_api.is_tracing_for_xla()
        insert_barrier = private_api.insert_optimization_barrier
        return tf.vectorized_map(lambda row: insert_barrier(2 * row), rows, False)

    traced = trace_function(double_rows, tf.TensorSpec([2]), jit_compile=True)
    assert "XlaOptimizationBarrier" in {node.op for node in iterate_trace_nodes(traced)}
    assert traced(tf.constant([1.0, 2.0])).numpy().tolist() == [2, 4]
    assert not private_api.is_tracing_for_xla()


def test_tape_queries_count_watching_tapes():
    tensor = tf.ones(())
    assert not private_api.is_any_tape_active()
    with tf.GradientTape() as outer:
        outer.watch(tensor)
        assert private_api.is_any_tape_active()
        assert private_api.count_watching_tapes([tensor]) == 1
        with tf.GradientTape() as inner:
            inner.watch(tensor)
            assert private_api.count_watching_tapes([tensor]) == 2
            with private_api.pause_tapes():
                assert private_api.count_watching_tapes([tensor]) == 0


def test_unlifted_variable_restarts_at_each_call():
    def increment_variable(value):
        return private_api.create_unlifted_variable(value, {}).assign_add(1.0) + 0

    traced = trace_function(increment_variable, tf.TensorSpec(()))
    assert [float(traced(value)) for value in (1.0, 5.0)] == [2, 6]


def test_tf_function_creators_expose_created_variables_in_first_trace():
    observed = []

    def record_creators():
        creators = private_api.get_tf_function_creators()
        observed.append(list(map(private_api.get_created_variables, creators)))

    trace_function(record_creators)
    assert observed == [[[]]]
    assert private_api.get_tf_function_creators() == []
