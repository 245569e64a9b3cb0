"""TensorFlow Federated's module paths, and a program that is written with them."""

import subprocess
import sys
from collections import OrderedDict
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import fedexp as tff


def test_tff_path_as_attribute_and_import_is_top_level_object():
    renamed_paths = {
        "tensorflow.computation": "tf_computation",
        "types.tensorflow_to_type": "to_type",
    }
    paths = [
        *renamed_paths,
        "backends.mapreduce.federated_secure_modular_sum",
        "framework.TypeNotAssignableError",
        "simulation.compose_dataset_computation_with_computation",
        "simulation.compose_dataset_computation_with_iterative_process",
        "templates.IterativeProcess",
        "tensorflow.to_type",
        *(f"types.{name}" for name in tff.types.__all__ if name != "tensorflow_to_type"),
    ]
    for path in paths:
        module_name, _, name = path.rpartition(".")
        expected = getattr(tff, renamed_paths.get(path, name))
        assert attrgetter(path)(tff) is expected
        assert getattr(import_module(f"fedexp.{module_name}"), name) is expected
    with pytest.raises(AttributeError, match=r"fedexp\.templates.*MeasuredProcess"):
        _ = tff.templates.MeasuredProcess


def test_tff_namespaces_on_import_neither_load_nor_shadow_tensorflow():
    code = """if True:
        import importlib.util, sys
        import fedexp.tensorflow, fedexp.backends.mapreduce
        from fedexp.types import TensorType
        assert "tensorflow" not in sys.modules
        assert {"tensorflow", "types"}.isdisjoint(fedexp.__all__)
        sys.path.insert(0, fedexp.__path__[0])
        print(importlib.util.find_spec("tensorflow").origin)
    """
    origin = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    assert Path(origin) == Path(tf.__file__)


def test_struct_with_python_type_returns_values_in_container():
    struct = tff.StructWithPythonType([("b", np.int32), ("a", np.int32)], OrderedDict)
    assert struct == tff.parse_type("<b=int32,a=int32>")
    assert isinstance(struct, tff.StructWithPythonType)
    assert not isinstance(tff.StructType([np.int32]), tff.StructWithPythonType)

    @tff.federated_computation(struct)
    def return_argument(value):
        assert isinstance(value, tff.Value)
        return tff.to_value(value, None)

    result = return_argument((1, 2))
    assert (type(result), list(result.items())) == (OrderedDict, [("b", 1), ("a", 2)])


def build_regression_process():
    line_type = tff.tensorflow.to_type(
        OrderedDict(slopes=tf.TensorSpec([2]), intercept=tf.TensorSpec([]))
    )
    points_type = tff.tensorflow.to_type(
        OrderedDict(inputs=tf.TensorSpec([None, 2]), targets=tf.TensorSpec([None]))
    )
    dataset_type = tff.types.SequenceType(points_type)

    @tff.tensorflow.computation(line_type, points_type, np.float32)
    def descend_gradient(line, points, step_size):
        variables = tf.nest.map_structure(tf.Variable, line)
        optimizer = tf.keras.optimizers.SGD(step_size)

        @tf.function
        def minimize_error():
            with tf.GradientTape() as tape:
                predictions = tf.linalg.matvec(points["inputs"], variables["slopes"])
                error = tf.reduce_mean(
                    (predictions + variables["intercept"] - points["targets"]) ** 2
                )
            flat_variables = list(variables.values())
            optimizer.apply(tape.gradient(error, flat_variables), flat_variables)

        minimize_error()
        return variables

    @tff.federated_computation(line_type, dataset_type)
    def fit_client(line, dataset):
        @tff.federated_computation((line_type, np.float32), points_type)
        def fit_points(state, points):
            return descend_gradient(state[0], points, state[1]), state[1]

        return tff.sequence_reduce(dataset, (line, 0.125), fit_points)[0]

    @tff.federated_computation
    def initialize():
        line = OrderedDict(slopes=np.zeros(2, np.float32), intercept=0.0)
        return tff.federated_value(line, tff.SERVER)

    @tff.federated_computation(
        tff.FederatedType(line_type, tff.SERVER), tff.FederatedType(dataset_type, tff.CLIENTS)
    )
    def run_round(line, datasets):
        lines = tff.federated_map(fit_client, [tff.federated_broadcast(line), datasets])
        return tff.federated_mean(lines)

    return tff.templates.IterativeProcess(initialize_fn=initialize, next_fn=run_round)


def fit_client_with_numpy(coefficients, dataset):
    for points in dataset:
        design = np.c_[points["inputs"], np.ones(len(points["inputs"]))]
        residuals = design @ coefficients - points["targets"]
        coefficients = coefficients - 0.125 * 2 * design.T @ residuals / len(design)
    return coefficients


def test_federated_averaging_in_tff_style_matches_numpy():
    rng = np.random.default_rng(0)
    datasets = [
        [{"inputs": rng.normal(size=(size, 2)), "targets": rng.normal(size=size)} for size in sizes]
        for sizes in ([4, 4, 1], [3], [])
    ]
    process = build_regression_process()
    for runtime in (tff.Engine(), tff.Reference()):
        with tff.using(runtime):
            line, expected = process.initialize(), np.zeros(3)
            for _ in range(3):
                line = process.next(line, datasets)
                expected = np.mean([fit_client_with_numpy(expected, d) for d in datasets], axis=0)
        np.testing.assert_allclose([*line["slopes"], line["intercept"]], expected, atol=1e-6)
