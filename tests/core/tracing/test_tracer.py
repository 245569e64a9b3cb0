import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf
from support import define_federated, define_local

import fedexp as fx


def test_tracing_error_for_wrong_placement_reports_user_source_line():
    def broadcast_readings(readings):
        return fx.federated_broadcast(readings)

    with pytest.raises(fx.TracingError) as caught:
        define_federated("{float32}@CLIENTS", broadcast_readings)
    assert caught.value.where == (__file__, broadcast_readings.__code__.co_firstlineno + 1)
    assert "return fx.federated_broadcast(readings)" in str(caught.value)
    assert "needs a value at SERVER, but got {float32}@CLIENTS" in str(caught.value)
    assert "federated_mean" in str(caught.value)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda s, c: fx.federated_zip((s, c)), "one placement"),
        (lambda s, c: fx.federated_sum(s), "federated_broadcast"),
        (lambda s, c: s + 1, "federated_map"),
        (lambda s, c: s if s else c, "symbolic"),
        (lambda s, c: define_local("int32", tf.abs)(c), "federated_map"),
        (lambda s, c: fx.federated_map(define_local("float32", tf.abs), c), "takes float32"),
        (lambda s, c: fx.federated_value(s, fx.CLIENTS), "no placement"),
        (lambda s, c: fx.sequence_sum(c), "needs a sequence"),
        (lambda s, c: None, "returned None"),
    ],
)
def test_tracing_invalid_body_raises_error_with_hint(body, message):
    with pytest.raises(fx.TracingError, match=message):
        define_federated("<int32@SERVER,{int32}@CLIENTS>", body)


def test_program_with_nested_call_is_flat_without_dead_operations():
    double = define_local("int32", lambda x: 2 * x)
    inner = define_federated("{int32}@CLIENTS", lambda x: fx.federated_map(double, x))

    def sum_doubled(x):
        fx.federated_max(x)
        return fx.federated_sum(inner(x))

    assert str(define_federated("{int32}@CLIENTS", sum_doubled).program).splitlines() == [
        "def sum_doubled:",
        "  v0 = parameter : {int32}@CLIENTS",
        "  v1 = call(lambda, v0) : {int32}@CLIENTS",
        "  v2 = sum(v1) : int32@SERVER",
        "  return v2",
    ]


def test_computation_with_several_parameters_takes_named_struct(on_each_runtime):
    @fx.tf_computation(np.int32, np.int32)
    def subtract_values(a, b):
        return a - b

    assert str(subtract_values.type_signature) == "(<a=int32,b=int32> -> int32)"
    assert (
        subtract_values(5, 3) == subtract_values(b=3, a=5) == subtract_values({"b": 3, "a": 5}) == 2
    )
    with pytest.raises(TypeError, match="takes <a=int32,b=int32>"):
        subtract_values(5, c=3)


def test_computation_with_dataclass_argument_preserves_container(on_each_runtime):
    @dataclass
    class Reading:
        location: str
        values: list

    identity = fx.federated_computation(lambda x: x, Reading(tf.string, [np.int32, np.float32]))
    assert identity(Reading("é", [1, 2.5])) == Reading("é", [1, 2.5])


def test_computation_without_types_is_traced_per_argument_type():
    double = fx.tf_computation(lambda x: x + x)
    assert (double(2), double(1.5), double("ab")) == (4, 3.0, "abab")
    at_clients = define_federated("{int64}@CLIENTS", lambda x: fx.federated_map(double, x))
    assert at_clients([1, 2]) == [2, 4]


@pytest.mark.parametrize("argument", [1.5, "1", 2**40, [1], None])
def test_call_with_lossy_or_invalid_argument_raises_type_error(argument, on_each_runtime):
    with pytest.raises(TypeError, match="int32"):
        define_local("int32", tf.abs)(argument)


def test_federated_map_of_federated_computation_inlines_sequence_reduce(on_each_runtime):
    total = define_federated("int32*", lambda xs: fx.sequence_reduce(xs, 0, lambda a, x: a + x))
    at_clients = define_federated("{int32*}@CLIENTS", lambda xs: fx.federated_map(total, xs))
    assert at_clients.program.operations[-1].kind == "sequence_reduce"
    assert at_clients([[1, 2], [], [4]]) == [3, 0, 4]


def test_nested_computation_captures_values_only_inside_enclosing_trace(on_each_runtime):
    leaked = []

    def add_offset(offset, values):
        leaked.append(offset)
        add = define_federated(
            "int32", lambda x: define_local("<int32,int32>", lambda a, b: a + b)(x, offset)
        )
        return fx.federated_map(add, values)

    assert define_federated("<int32,{int32}@CLIENTS>", add_offset)(10, [1, 2]) == [11, 12]
    with pytest.raises(fx.TracingError, match="another computation"):
        fx.federated_computation(lambda: leaked[0])


def test_local_computation_with_external_variable_raises_tracing_error():
    variable = tf.Variable(1)
    with pytest.raises(fx.TracingError, match="variable"):
        define_local("int32", lambda x: x + variable)


def test_import_fedexp_does_not_import_tensorflow():
    code = "import sys, fedexp; fedexp.to_type('int32'); print('tensorflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_computation_with_defaults_or_varargs_binds_passed_arguments():
    def apply_affine(x, scale=1.0, offset=0.0):
        return x * scale + offset

    untyped = fx.tf_computation(apply_affine)
    assert (untyped(2.0), untyped(2.0, 3.0), untyped(2.0, offset=5.0)) == (2, 6, 7)
    assert fx.tf_computation(apply_affine, np.float32, np.float32)(2.0, scale=3.0) == 6
    assert fx.tf_computation(lambda *terms: tf.add_n(terms), int, int, int)(1, 2, 3) == 6
    identity = fx.tf_computation(lambda x: x)
    assert (identity([1, 2]), identity((1, 2))) == ([1, 2], (1, 2))


def test_struct_without_container_preserves_member_names(on_each_runtime):
    struct = fx.StructType([("count", np.int32), ("empty", ()), ("b", np.int32)])
    assert struct.count == fx.TensorType(np.int32)

    @fx.tf_computation(struct)
    @tf.function
    def scale_members(value):
        return tf.nest.map_structure(lambda x: x * value.b, value)

    assert scale_members((3, (), 2)).count == 6
    assert define_federated("<a=int32,b=int32,c=int32>@SERVER", lambda x: x[1:])((1, 2, 3)).c == 3


def test_sequence_operation_with_free_variables_captures_them(on_each_runtime):
    multiply_add = define_local("<int32,int32,int32>", lambda total, x, scale: total + scale * x)

    @fx.federated_computation(np.int32, fx.SequenceType(np.int32))
    def compute_scaled_sum(scale, xs):
        step = define_federated("<int32,int32>", lambda total, x: multiply_add(total, x, scale))
        scaled = fx.sequence_map(define_federated("int32", lambda x: multiply_add(0, x, scale)), xs)
        return fx.sequence_reduce(scaled, 0, step)

    at_clients = define_federated(
        "{<int32,int32*>}@CLIENTS", lambda x: fx.federated_map(compute_scaled_sum, x)
    )
    assert at_clients([(2, [1, 2]), (10, [3])]) == [12, 300]


def test_variable_created_in_computation_is_reset_for_each_call(on_each_runtime):
    def add_to_variable(x):
        total = tf.Variable(10)
        total.assign_add(x)
        return tf.identity(total)

    at_clients = define_federated("{int32}@CLIENTS", lambda x: fx.federated_map(add_to_variable, x))
    assert at_clients(list(range(30))) == at_clients(list(range(30))) == list(range(10, 40))


def test_to_type_with_ragged_spec_raises_type_error():
    with pytest.raises(TypeError, match="dense"):
        fx.to_type(tf.RaggedTensorSpec([None, None], tf.int32))
