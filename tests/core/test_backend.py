"""The contract of `Backend`, against NumPy. It runs once for each backend."""

import numpy as np
import pytest
from keras import ops

import fedexp as fx
from fedexp.core.backend import get_backend, get_backend_name
from fedexp.core.prng import fold_in

pytestmark = [pytest.mark.jax, pytest.mark.usefixtures("on_each_runtime")]


def test_local_computation_keeps_64_bit_values():
    @fx.local_computation(np.int64, np.float64)
    def increment_both(count, total):
        return count + 1, total + 2.0**-40

    assert increment_both(2**60, 1.0) == (2**60 + 1, 1 + 2.0**-40)


def test_fold_in_on_tensors_equals_splitmix64_reference():
    """The first three outputs of SplitMix64 for the seed 0, from Vigna's reference code."""
    expected = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    keys, indices = np.zeros(3, np.uint64), np.arange(3, dtype=np.uint64)
    assert fold_in(keys, indices).tolist() == expected
    assert fx.local_computation(fold_in)(keys, indices).tolist() == expected


def test_compute_gradients_returns_dense_gradients_and_auxiliary():
    def compute_test_gradients(table, unused):
        def compute_loss(weights):
            rows = ops.take(weights[0], np.array([2, 2, 0]), axis=0)
            return ops.sum(rows**2), {"rows": rows}

        return get_backend().compute_gradients(compute_loss, (table, unused))

    table = np.arange(6, dtype=np.float32).reshape(3, 2)
    gradients, auxiliary = fx.local_computation(compute_test_gradients)(
        table, np.ones(2, np.float32)
    )
    np.testing.assert_array_equal(gradients[0], 2 * table * [[1], [0], [2]])
    np.testing.assert_array_equal(gradients[1], [0, 0])
    np.testing.assert_array_equal(auxiliary["rows"], table[[2, 2, 0]])


def test_compute_gradients_of_constant_loss_raises_usage_error():
    def compute_test_gradients(weight):
        return get_backend().compute_gradients(lambda w: (ops.stop_gradient(w[0]), ()), (weight,))

    with pytest.raises(fx.UsageError, match="no gradient"):
        fx.local_computation(compute_test_gradients, np.float32)


def test_assertion_under_nested_call_and_gradient_raises_computation_error():
    @fx.local_computation(np.float32)
    def differentiate_root(value):
        def compute_root(weights):
            get_backend().assert_all(weights[0] > 0, "value must be positive.")
            return ops.sqrt(weights[0]), ()

        return get_backend().compute_gradients(compute_root, (value,))[0][0]

    outer = fx.local_computation(lambda value: 2 * differentiate_root(value), np.float32)
    assert outer(4.0) == 0.5
    with pytest.raises(fx.ComputationError, match=r"^value must be positive\.$"):
        outer(-1.0)


def test_draw_normal_like_is_standard_normal_and_keyed():
    draw_noise = fx.local_computation(
        lambda key: get_backend().draw_normal_like([ops.zeros(20_000)] * 2, key)
    )
    noise, second_leaf = draw_noise(np.array([2**40, 1]))
    assert abs(noise.mean()) < 0.03
    assert abs(noise.std() - 1) < 0.03
    np.testing.assert_array_equal(draw_noise(np.array([2**40, 1]))[0], noise)
    for other_noise in (
        second_leaf,
        draw_noise(np.array([2**41, 1]))[0],
        draw_noise(np.array([2**40, 2]))[0],
    ):
        assert abs(np.corrcoef(noise, other_noise)[0, 1]) < 0.03


def test_call_on_host_runs_numpy_at_each_call():
    def sort_on_host(values):
        result_types = [fx.TensorType(np.float32, [3])]
        return get_backend().call_on_host(lambda array: [np.sort(array)], [values], result_types)[0]

    computation = fx.local_computation(sort_on_host, (np.float32, [3]))
    assert computation([3.0, 1.0, 2.0]).tolist() == [1, 2, 3]
    assert computation([0.0, -1.0, 5.0]).tolist() == [-1, 0, 5]


def test_call_on_host_keeps_64_bit_and_boolean_values():
    def step_on_host(*arguments):
        result_types = [fx.TensorType(tensor.dtype, tensor.shape) for tensor in arguments]
        return get_backend().call_on_host(
            lambda count, total, flag: [count + 1, total * 2, ~flag], arguments, result_types
        )

    computation = fx.local_computation(step_on_host, np.int64, np.float64, np.bool_)
    assert computation(2**60, 0.1, False) == [2**60 + 1, 0.2, True]


def test_set_backend_after_another_has_loaded_raises_usage_error():
    inactive_name = "jax" if get_backend_name() == "tensorflow" else "tensorflow"
    with pytest.raises(fx.UsageError, match=f"already uses {get_backend_name()}"):
        fx.set_backend(inactive_name)
    with pytest.raises(fx.UsageError, match="Did you mean 'jax'"):
        fx.set_backend("jaxx")


@pytest.mark.parametrize("row_counts", [range(1, 9), (17, 70)])
def test_reduce_sorted_columns_sorts_excluded_values_last(row_counts):
    @fx.local_computation((np.float32, [None, 1000]), (np.bool_, [None]), np.int32)
    def select_rank(matrix, is_included, rank):
        return get_backend().reduce_sorted_columns(
            lambda columns: ops.take(columns, rank, axis=0), matrix, is_included
        )

    rng = np.random.default_rng(0)
    for row_count in row_counts:
        matrix = rng.normal(size=(row_count, 1000)).astype(np.float32).round(1)
        matrix[0, :3] = np.nan, np.inf, -np.inf
        is_included = np.arange(row_count) % 5 != 2
        expected = np.sort(np.where(is_included[:, None] & ~np.isnan(matrix), matrix, np.inf), 0)
        actual = [select_rank(matrix, is_included, rank) for rank in range(row_count)]
        np.testing.assert_array_equal(actual, expected)
