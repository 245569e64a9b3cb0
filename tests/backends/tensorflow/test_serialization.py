import json
import subprocess
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    FederationHarness,
    assert_same,
    build_dense_model,
    define_federated,
    define_local,
    generate_clients,
)

import fedexp as fx

LOAD_AND_RUN = """
import sys, tensorflow as tf, fedexp as fx
for i in range(30):  # uses up the function names that the saving process had
    tf.function(lambda x: tf.cond(x > 0, lambda: x, lambda: -x))(tf.constant(i))
print(fx.load(sys.argv[1])(3, [[1, -2], [3]]))
"""


def compute_scaled_total(scale, readings):
    table = tf.range(1000)

    def add_reading(total, reading, scale):
        return total + scale * tf.cond(reading > 0, lambda: table[reading], lambda: -reading)

    totals = fx.sequence_reduce(readings, 0, add_reading, fx.federated_broadcast(scale))
    return {"total": fx.federated_map(tf.strings.as_string, fx.federated_sum(totals))}


def test_saved_computation_runs_in_process_without_its_code(tmp_path):
    fx.save(
        define_federated("<int32@SERVER,{int32*}@CLIENTS>", compute_scaled_total),
        tmp_path / "saved.fx",
    )
    command = [sys.executable, "-c", LOAD_AND_RUN, "saved.fx"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "{'total': '18'}\n"


def test_load_version_1_file_returns_working_computation():
    computation = fx.load(Path(__file__).parents[2] / "fixtures" / "version_1.fx")
    assert computation(3, [[1, -2], [3]]) == {"total": "18"}


@pytest.mark.parametrize("lowering", ["graph", "xla", "vectorized"])
def test_saved_round_is_bitwise_identical_and_excludes_store_rows(tmp_path, lowering):
    frozen = keras.layers.Dense(50, trainable=False)
    federation = FederationHarness(build_dense_model(frozen), generate_clients([5, 9000, 3]))
    fx.save(federation.process.next, tmp_path / "next.fx")
    loaded = fx.load(tmp_path / "next.fx")
    assert loaded.type_signature == federation.process.next.type_signature
    assert (tmp_path / "next.fx").stat().st_size < federation.store.columns[0].nbytes
    arguments = federation.build_arguments(federation.initial, [0, 2])
    outcome = fx.Engine(stores=[federation.store], lowering=lowering).run(loaded, arguments)
    assert outcome.lowerings == (lowering,)
    assert_same(outcome.value[:2], federation.train([[0, 2]], lowering=lowering))
    with pytest.raises(ValueError, match=federation.store.fingerprint):
        loaded(*arguments)


def test_saved_function_keeps_its_assertion(tmp_path):
    def check_positive(x):
        tf.debugging.assert_positive(x, "must be positive")
        return x

    fx.save(define_local("float32", check_positive), tmp_path / "checked.fx")
    with pytest.raises(fx.ComputationError, match="must be positive"):
        fx.load(tmp_path / "checked.fx")(-1.0)


def test_save_with_python_callback_or_captured_dataset_raises_and_keeps_file(tmp_path):
    path = tmp_path / "saved.fx"
    fx.save(define_local("int32", tf.abs), path)
    with pytest.raises(fx.UsageError, match="calls back into Python"):
        fx.save(define_local("int32", lambda x: tf.numpy_function(np.abs, [x], tf.int32)), path)
    captured_dataset = tf.data.Dataset.range(4)
    with pytest.raises(fx.UsageError, match="dataset from outside"):
        fx.save(fx.tf_computation(lambda: captured_dataset), path)
    assert fx.load(path)(-3) == 3
    assert list(tmp_path.iterdir()) == [path]


def test_load_corrupt_or_newer_file_raises_usage_error(tmp_path):
    path = tmp_path / "saved.fx"
    fx.save(define_local("int32", tf.abs), path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(fx.UsageError, match="damaged"):
        fx.load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("program.json", json.dumps({"format": "fedexp computation", "version": 2}))
    with pytest.raises(fx.UsageError, match="version 2"):
        fx.load(path)
