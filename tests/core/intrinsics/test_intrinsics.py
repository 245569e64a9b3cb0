"""Every intrinsic, through the public API, on each runtime and each backend."""

import numpy as np
import pytest
from keras import ops
from support import assert_same, define_federated, define_local

import fedexp as fx

pytestmark = [pytest.mark.jax, pytest.mark.usefixtures("on_each_runtime")]

INTS, FLOATS = "{int32}@CLIENTS", "{float32}@CLIENTS"
SELECT = "<{int32[3]}@CLIENTS,int32@SERVER,int32[4]@SERVER>"


def add_values(a, b):
    return a + b


def aggregate_with_offset(values):
    return fx.federated_aggregate(values, 0, add_values, add_values, lambda total: total + 100)


def double_all_equal(value):
    return fx.federated_map_all_equal(lambda x: 2 * x, fx.federated_broadcast(value))


def select_entries(keys, max_key, table, intrinsic=fx.federated_select):
    return intrinsic(keys, max_key, table, lambda table, key: table[key])


def select_entries_securely(keys, max_key, table):
    return select_entries(keys, max_key, table, fx.federated_secure_select)


def compute_weighted_mean(values, weights):
    return fx.federated_mean(values, weights)


def build_modular_sum(modulus):
    return lambda values: fx.federated_secure_modular_sum(values, modulus)


CASES = [
    (INTS, aggregate_with_offset, [1, 2, 3], "int32@SERVER", 106),
    (INTS, aggregate_with_offset, [], "int32@SERVER", 100),
    ("int32@SERVER", lambda x: fx.federated_map(ops.abs, x), -2, "int32@SERVER", 2),
    ("int32@SERVER", fx.federated_broadcast, 7, "int32@CLIENTS", 7),
    ("int32@SERVER", double_all_equal, 7, "int32@CLIENTS", 14),
    (INTS, lambda x: fx.federated_map(ops.abs, x), [-1, 2], INTS, [1, 2]),
    (INTS, lambda x: fx.federated_map(ops.abs, x), [], INTS, []),
    ("<>", lambda _: fx.federated_eval(lambda: 3, fx.CLIENTS), (), INTS, []),
    ("<>", lambda _: fx.federated_eval(lambda: 3, fx.SERVER), (), "int32@SERVER", 3),
    (FLOATS, lambda x: fx.federated_mean(x), [1, 2, 6], "float32@SERVER", 3),
    ("{complex64}@CLIENTS", lambda x: fx.federated_mean(x), [1j, 3j], "complex64@SERVER", 2j),
    (f"<{FLOATS},{INTS}>", compute_weighted_mean, ([1, 5], [3, 1]), "float32@SERVER", 2),
    (f"<{FLOATS},{FLOATS}>", compute_weighted_mean, ([], []), "float32@SERVER", np.nan),
    (
        "{<a=int32[2]>}@CLIENTS", fx.federated_sum, [([1, 2],), ([3, 4],)],
        "<a=int32[2]>@SERVER", [[4, 6]],
    ),
    ("{float32[2]}@CLIENTS", fx.federated_sum, [], "float32[2]@SERVER", [0, 0]),
    (INTS, fx.federated_min, [3, -1, 2], "int32@SERVER", -1),
    (INTS, fx.federated_min, [], "int32@SERVER", 2**31 - 1),
    (FLOATS, fx.federated_max, [-3, -1], "float32@SERVER", -1),
    (FLOATS, fx.federated_max, [], "float32@SERVER", np.finfo(np.float32).min),
    ("int32", lambda x: fx.federated_value(x, fx.CLIENTS), 4, "int32@CLIENTS", 4),
    ("int32", lambda x: fx.federated_value(x, fx.SERVER), 4, "int32@SERVER", 4),
    (
        f"<a={INTS},b=<c=int32@CLIENTS>>", fx.federated_zip, ([1, 2], (5,)),
        "{<a=int32,b=<c=int32>>}@CLIENTS", [(1, (5,)), (2, (5,))],
    ),
    (f"<{INTS},{INTS}>", fx.federated_zip, ([], []), "{<int32,int32>}@CLIENTS", []),
    (SELECT, select_entries, ([[3, 0, 3]], 3, [5, 6, 7, 8]), "{int32*}@CLIENTS", [[8, 5, 8]]),
    (
        SELECT, select_entries_securely, ([[1, 2, 0]], 2, [5, 6, 7, 8]),
        "{int32*}@CLIENTS", [[6, 7, 5]],
    ),
    (SELECT, select_entries, ([], 3, [5, 6, 7, 8]), "{int32*}@CLIENTS", []),
    (INTS, lambda x: fx.federated_secure_sum_bitwidth(x, 2), [3, 3, 0], "int32@SERVER", 6),
    (INTS, lambda x: fx.federated_secure_sum_bitwidth(x, 2), [], "int32@SERVER", 0),
    (INTS, lambda x: fx.federated_secure_sum(x, 4), [2, 4], "int32@SERVER", 6),
    (INTS, lambda x: fx.federated_secure_sum(x, 4), [], "int32@SERVER", 0),
    (INTS, build_modular_sum(5), [1, 2, 10], "int32@SERVER", 3),
    (INTS, build_modular_sum(5), [-1, -7], "int32@SERVER", 2),
    (INTS, build_modular_sum(5), [], "int32@SERVER", 0),
    (
        "{<int32,int32>}@CLIENTS", build_modular_sum((5, 7)), [(1, 2), (3, 4), (10, 15)],
        "<int32,int32>@SERVER", (4, 0),
    ),
    ("{int64}@CLIENTS", build_modular_sum(2**63 - 1), [2**63 - 2] * 3, "int64@SERVER", 2**63 - 4),
    (
        "int32*", lambda xs: fx.sequence_map(lambda x: (x, -x), xs), [1, 2],
        "<int32,int32>*", [(1, -1), (2, -2)],
    ),
    ("int32*", lambda xs: fx.sequence_map(ops.abs, xs), [], "int32*", []),
    ("int32*", lambda xs: fx.sequence_reduce(xs, 1, lambda a, x: 10 * a + x), [2, 3], "int32", 123),
    ("int32*", lambda xs: fx.sequence_reduce(xs, 9, add_values), [], "int32", 9),
    ("int32[2]*", fx.sequence_sum, [[1, 2], [3, 4]], "int32[2]", [4, 6]),
    ("int32[2]*", fx.sequence_sum, [], "int32[2]", [0, 0]),
    ("int32*@SERVER", fx.sequence_sum, [1, 2], "int32@SERVER", 3),
    ("{int32*}@CLIENTS", fx.sequence_sum, [[1, 2], [], [5]], INTS, [3, 0, 5]),
]  # fmt: skip


@pytest.mark.parametrize(("parameter", "body", "argument", "result_type", "expected"), CASES)
def test_intrinsic_with_valid_argument_returns_expected_type_and_value(
    parameter, body, argument, result_type, expected
):
    computation = define_federated(parameter, body)
    assert str(computation.type_signature.result) == result_type
    assert_same(computation(argument), expected)


@pytest.mark.parametrize(
    ("parameter", "body", "argument", "error"),
    [
        (FLOATS, lambda x: fx.federated_mean(x), [], RuntimeError),
        (INTS, lambda x: fx.federated_secure_sum(x, 1), [2, 4], ValueError),
        (INTS, lambda x: fx.federated_secure_sum(x, 1), [-1], ValueError),
        (INTS, lambda x: fx.federated_secure_sum_bitwidth(x, 2), [4], ValueError),
        (INTS, lambda x: fx.federated_secure_sum_bitwidth(x, 2), [-1], ValueError),
        (INTS, lambda x: fx.federated_secure_sum_bitwidth(x, 63), [1], ValueError),
        (INTS, lambda x: fx.federated_secure_sum_bitwidth(x, 31), [2**31 - 1] * 2, ValueError),
        (INTS, build_modular_sum(0), [1], ValueError),
        (SELECT, select_entries, ([[0, 1, 3]], 2, [5, 6, 7, 8]), ValueError),
        (SELECT, select_entries_securely, ([[0, 1, -1]], 2, [5, 6, 7, 8]), ValueError),
        (f"<{INTS},{INTS}>", fx.federated_zip, ([1], [1, 2]), ValueError),
        (INTS, fx.federated_sum, 3, TypeError),
        ("int32@CLIENTS", fx.federated_sum, [1, 1], TypeError),
    ],
)
def test_intrinsic_with_invalid_argument_raises_at_run_time(parameter, body, argument, error):
    computation = define_federated(parameter, body)
    with pytest.raises(error):
        computation(argument)


@pytest.mark.parametrize(
    ("parameter", "body", "error"),
    [
        (INTS, lambda x: fx.federated_mean(x), TypeError),
        (f"<{FLOATS},{{float32[1]}}@CLIENTS>", compute_weighted_mean, TypeError),
        ("{int32[?]}@CLIENTS", fx.federated_sum, TypeError),
        ("{bool}@CLIENTS", fx.federated_sum, TypeError),
        ("{complex64}@CLIENTS", fx.federated_max, ValueError),
        (FLOATS, lambda x: fx.federated_secure_sum(x, 1), TypeError),
        (INTS, lambda x: fx.federated_secure_sum(x, 1.0), TypeError),
        ("{<int32,int32>}@CLIENTS", build_modular_sum((1, 2, 3)), TypeError),
        (SELECT.replace("[3]", "[?]"), select_entries, TypeError),
        (SELECT.replace("int32[3]", "int64[3]"), select_entries, TypeError),
        ("int32*", lambda xs: fx.sequence_reduce(xs, 0, lambda a, x: 1.0), TypeError),
        (INTS, lambda x: fx.federated_map_all_equal(ops.abs, x), TypeError),
    ],
)
def test_intrinsic_with_invalid_type_raises_while_tracing(parameter, body, error):
    with pytest.raises(error):
        define_federated(parameter, body)


def test_federated_mean_of_float16_accumulates_in_float32():
    mean = define_federated(f"<{{float16}}@CLIENTS,{INTS}>", compute_weighted_mean)
    assert mean([0.5, 0.5], [40_000, 40_000]) == 0.5


def test_federated_aggregate_with_growing_accumulator_preserves_client_order():
    append = define_local("<int32[?],int32>", lambda values, x: ops.concatenate([values, x[None]]))
    join = define_local("<int32[?],int32[?]>", lambda a, b: ops.concatenate([a, b]))
    collect = define_federated(
        INTS, lambda x: fx.federated_aggregate(x, [], append, join, lambda values: values)
    )
    assert_same(collect(list(range(30))), list(range(30)))


def test_computation_with_two_round_trips_returns_expected_value():
    def center_values(values):
        mean = fx.federated_broadcast(fx.federated_mean(values))
        offsets = fx.federated_map(lambda x, m: x - m, (values, mean))
        return fx.federated_max(offsets), offsets

    assert_same(define_federated(FLOATS, center_values)([1, 2, 6]), (3, [-2, -1, 3]))
