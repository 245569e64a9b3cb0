"""The JAX engine against NumPy and the reference executor, on programs without a Keras model."""

import os
import subprocess
import sys

import numpy as np
import pytest
from keras import ops
from support import assert_same, create_store, define_federated, generate_clients

import fedexp as fx
from fedexp.core.backend import get_backend
from fedexp.runtime.jax_engine import cohort_layout, jax_executor

pytestmark = pytest.mark.jax

SIZES = [5, 0, 13, 1, 8, 4, 21, 2, 9]


@pytest.fixture(params=[2**24, 2**10], ids=["one_group", "several_groups"])
def with_each_group_size(request, monkeypatch):
    monkeypatch.setitem(cohort_layout._MAX_GROUP_BYTES, "cpu", request.param)
    monkeypatch.setitem(cohort_layout._MAX_GROUP_BYTES, "accelerator", request.param)


def run_compiled(computation, argument, **settings):
    outcome = fx.JaxEngine(**settings).run(computation, argument)
    assert outcome.lowerings == ("jax",)
    return outcome.value


def define_decayed_sums(store, masked=True):
    """Each client's sum depends on the order of its rows, and on the server's value."""

    def add_batch(total, batch, decay, mask=None):
        rows = batch["x"] if mask is None else ops.where(mask[:, None], batch["x"], 0)
        get_backend().assert_all(batch["y"] < 3, "A label is not below 3.")
        return decay * total + ops.sum(rows, 0)

    def compute_sums(decay, ids, keys):
        data = fx.read_batches(store, ids, keys, batch_size=4, epochs=2)
        zero, decay = np.zeros(4, np.float32), fx.federated_broadcast(decay)
        sums = fx.sequence_reduce(data, zero, add_batch, decay, masked=masked)
        centered = fx.federated_map(
            ops.subtract, (sums, fx.federated_broadcast(fx.federated_mean(sums)))
        )
        return fx.federated_max(centered), centered

    return define_federated("<float32@SERVER,{string}@CLIENTS,{int64}@CLIENTS>", compute_sums)


@pytest.mark.usefixtures("with_each_group_size")
def test_two_stages_on_unequal_clients_equal_reference():
    store = create_store(generate_clients(SIZES))
    computation = define_decayed_sums(store)
    for cohort in ([*range(9)], [6, 6, 1]):
        argument = 0.5, store.ids[cohort], [2**40 + client for client in cohort]
        expected = fx.Reference(stores=[store]).run(computation, argument)
        outcome = fx.JaxEngine(stores=[store]).run(computation, argument)
        assert outcome.lowerings == ("jax",)
        assert_same(outcome.value, expected.value, 1e-5)
        assert outcome.traffic == expected.traffic


def test_store_beyond_memory_budget_streams_with_identical_results(monkeypatch):
    store = create_store(generate_clients(SIZES))
    computation, argument = define_decayed_sums(store), (0.5, store.ids[[6, 2, 0]], [1, 2, 3])
    expected = run_compiled(computation, argument, stores=[store])
    monkeypatch.setattr(jax_executor, "_STORE_MEMORY_FRACTION", 0)
    assert_same(run_compiled(computation, argument, stores=[store]), expected)


def test_failed_assertion_raises_only_for_clients_in_cohort():
    clients = generate_clients(SIZES)
    clients[0][1][4] = 3  # the store's first client, to whose rows padding could point
    store = create_store(clients)
    computation = define_decayed_sums(store)
    run_compiled(computation, (0.5, store.ids[1:], range(8)), stores=[store])
    with pytest.raises(fx.ComputationError, match="A label is not below 3"):
        run_compiled(computation, (0.5, store.ids, range(9)), stores=[store])


@pytest.mark.parametrize(("sizes", "lowering"), [([4, 12, 0], "jax"), ([4, 7, 0], "reference")])
def test_step_without_mask_is_compiled_only_if_all_batches_are_full(sizes, lowering):
    store = create_store(generate_clients(sizes))
    computation, argument = define_decayed_sums(store, masked=False), (0.5, store.ids, range(3))
    engine = fx.JaxEngine(stores=[store])
    outcome = engine.run(computation, argument)
    assert outcome.lowerings == (lowering,)
    assert_same(outcome.value, fx.Reference(stores=[store]).invoke(computation, argument), 1e-5)
    reason = None if lowering == "jax" else "add_batch cannot take a padded batch"
    assert engine.find_incompatibility(computation) == reason


@pytest.mark.usefixtures("with_each_group_size")
def test_aggregations_on_padded_cohort_equal_numpy():
    def aggregate_all(values, counts):
        digits = fx.federated_aggregate(
            counts,
            (np.int64(0), np.int64(1)),
            lambda state, digit: (state[0] * 10 + digit, state[1] * 10),
            lambda left, right: (left[0] * right[1] + right[0], left[1] * right[1]),
            lambda state: state[0],
        )
        return (
            fx.federated_sum(values),
            fx.federated_min(values),
            fx.federated_mean(values, fx.federated_map(lambda x: ops.cast(x, "float32"), counts)),
            fx.federated_secure_sum(counts, 9),
            fx.federated_secure_modular_sum(counts, 7),
            digits,
            fx.federated_map(lambda rows: rows[::-1], fx.federated_collect(counts)),
        )

    computation = define_federated("<{float64[50]}@CLIENTS,{int64}@CLIENTS>", aggregate_all)
    values, counts = (
        np.random.default_rng(0).random((9, 50)) + 1,
        np.array([3, 1, 4, 1, 5, 9, 2, 6, 5]),
    )
    mean = np.average(values, 0, counts)
    expected = values.sum(0), values.min(0), mean, 36, 1, 314159265, counts[::-1]
    assert_same(run_compiled(computation, (values, counts)), expected, 1e-12)
    with pytest.raises(fx.ComputationError, match="above its bound"):
        run_compiled(computation, (values, counts + 1))


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "float16", "uint32", "uint64", "complex64"]
)
def test_values_of_each_dtype_pass_through_unchanged(dtype):
    values = np.array([[0, 1, 2**63 + 201], [2**32 - 1, 77, 0]], np.uint64).astype(dtype)
    member = fx.TensorType(dtype, [3])
    flip = fx.federated_computation(
        lambda rows: fx.federated_map(lambda row: row[::-1], rows),
        fx.FederatedType(member, fx.CLIENTS),
    )
    result = np.array(run_compiled(flip, values))
    assert result.dtype == dtype
    np.testing.assert_array_equal(result, values[:, ::-1])


def test_program_beyond_memory_limit_raises_usage_error_with_sizes():
    computation = define_federated("{float32[100000]}@CLIENTS", fx.federated_sum)
    with pytest.raises(
        fx.UsageError, match=r"needs 0\.00\d+ GB on each device.*limit is 0\.001 GB"
    ):
        run_compiled(computation, np.ones((4, 100_000), np.float32), memory_gb=0.001)


def test_cohort_sizes_share_few_layouts_with_little_padding():
    layouts = {count: cohort_layout.plan_layout(count, 1000, 1) for count in range(50, 201)}
    assert len(set(layouts.values())) <= 9
    assert all(count <= layout.lane_count < 1.25 * count for count, layout in layouts.items())


@pytest.mark.skipif("FEDEXP_TEST_DEVICES" in os.environ, reason="this is the child process")
def test_this_file_passes_on_three_host_devices():
    variables = {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu", "FEDEXP_TEST_DEVICES": "3"}
    selection = "two_stages or aggregations or failed_assertion or device_count"
    command = [sys.executable, "-m", "pytest", "-n0", "--backend=jax", __file__, "-k", selection]
    child = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout


def test_device_count_above_available_raises_usage_error():
    device_count = int(os.environ.get("FEDEXP_TEST_DEVICES", 1))
    assert fx.JaxEngine(devices=device_count).device_description.startswith(f"{device_count} × ")
    with pytest.raises(fx.UsageError, match=r"executor\.devices=99"):
        fx.JaxEngine(devices=99)
