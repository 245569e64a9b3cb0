import subprocess
import sys

import pytest
import tensorflow as tf

import fedexp as fx

# The single-threaded executor deadlocks on a function that spans two devices. This runs in a
# subprocess, because a deadlock cannot be cancelled and both devices must exist on any machine.
SCRIPT = '''
import contextlib, faulthandler, math, random
import tensorflow as tf
from fedexp.core.resource_limits import count_usable_cores
from fedexp.backends.tensorflow.process_settings import THREADS_PER_BLOCK

tf.config.set_visible_devices([], "GPU")
tf.config.threading.set_inter_op_parallelism_threads(THREADS_PER_BLOCK * count_usable_cores())
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

import fedexp as fx
from fedexp.backends.tensorflow.function_calls import create_caller
from fedexp.backends.tensorflow.graphs import trace_concrete_function
from fedexp.core.ir.local_function import trace_local_function
from fedexp.runtime.engine.execution.server_calls import call_on_server

faulthandler.dump_traceback_later(60, exit=True)


def exchange_values(x, y, get_scope, sin=tf.sin):
    """Alternates between two scopes at random, since the deadlock depends on the node order."""
    generator, values = random.Random(0), [x, y]
    for _ in range(12):
        with get_scope(generator.randrange(2)):
            values.append(sin(generator.choice(values)) * generator.choice(values))
    return [sum(values)]


def use_devices(x, y):
    return exchange_values(x, y, lambda index: tf.device(f"CPU:{index}"))


def use_colocation(x, y):
    return exchange_values(x, y, lambda index: tf.compat.v1.colocate_with((x, y)[index]))


def use_nested_call(x, y):
    return tf.function(use_devices)(x, y)


def create_scalar(index):
    with tf.device(f"CPU:{index}"):
        return tf.identity(1.0)


(expected,) = exchange_values(1.0, 1.0, contextlib.nullcontext, math.sin)
specs = [tf.TensorSpec(())] * 2
for function in (use_devices, use_colocation, use_nested_call):
    for scope, *indices in [(s, x, y) for s in (0, 1) for x in (0, 1) for y in (0, 1)]:
        arguments = list(map(create_scalar, indices))
        local = trace_local_function("exchange", lambda pair: function(*pair), fx.to_type(specs))
        with tf.device(f"CPU:{scope}"):
            results = [call_on_server(local, arguments) for _ in range(2)]
            results.append(create_caller(trace_concrete_function(function, specs))(arguments))
        for (result,) in results:
            assert math.isclose(result, expected, rel_tol=1e-5), (function, result)
print("no deadlock")

double = trace_local_function("double", lambda x: 2 * x, fx.to_type(tf.float32))
with tf.device("CPU:1"):  # simulates a GPU, which is the default device wherever there is one
    print(*(call_on_server(double, [create_scalar(1)])[0].device[-5:] for _ in range(3)))
'''


@pytest.fixture(scope="module")
def completed_process():
    return subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)


def test_create_caller_function_spanning_two_devices_returns_its_result(completed_process):
    assert completed_process.stdout.startswith("no deadlock"), completed_process.stderr


def test_call_on_server_other_default_device_runs_on_first_cpu(completed_process):
    assert completed_process.stdout.endswith("CPU:0 CPU:0 CPU:0\n"), completed_process.stderr


def test_call_on_server_seeded_draws_advance_between_calls():
    draw = fx.tf_computation(lambda: tf.random.uniform([], seed=1))
    draw_at_server = fx.federated_computation(lambda: fx.federated_eval(draw, fx.SERVER))
    engine = fx.Engine()
    assert len({float(engine.invoke(draw_at_server, None)) for _ in range(3)}) == 3
