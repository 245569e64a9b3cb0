"""Intrinsics on what only TensorFlow has: strings, `tf.data` and unkeyed random numbers."""

import pytest
import tensorflow as tf
from support import assert_same, define_federated

import fedexp as fx

pytestmark = pytest.mark.usefixtures("on_each_runtime")

CASES = [
    ("<int32@SERVER,string@SERVER>", fx.federated_zip, (1, "a"), "<int32,string>@SERVER", (1, "a")),
    ("{string}@CLIENTS", lambda x: x, [tf.constant("a"), "b"], "{string}@CLIENTS", ["a", "b"]),
    (
        "{string[?]}@CLIENTS", lambda x: fx.federated_map(lambda s: s[1:], x), [["a", "b"], []],
        "{string[?]}@CLIENTS", [["b"], []],
    ),
]  # fmt: skip


@pytest.mark.parametrize(("parameter", "body", "strings", "result_type", "expected"), CASES)
def test_intrinsic_on_strings_returns_expected_type_and_value(
    parameter, body, strings, result_type, expected
):
    computation = define_federated(parameter, body)
    assert str(computation.type_signature.result) == result_type
    assert_same(computation(strings), expected)


@pytest.mark.parametrize(
    ("parameter", "body", "error"),
    [("{string}@CLIENTS", fx.federated_min, ValueError), ("string*", fx.sequence_sum, TypeError)],
)
def test_numeric_intrinsic_on_strings_raises_while_tracing(parameter, body, error):
    with pytest.raises(error):
        define_federated(parameter, body)


@pytest.mark.parametrize("global_seed", [None, 1])
def test_federated_eval_with_unkeyed_random_differs_between_clients(global_seed):
    tf.random.set_seed(global_seed)
    draw = define_federated(
        "{int32}@CLIENTS", lambda _: fx.federated_eval(lambda: tf.random.normal([2]), fx.CLIENTS)
    )
    assert len(set(map(tuple, draw([0] * 200)))) == 200


def test_federated_map_with_tf_data_pipeline_returns_batches():
    def filter_and_batch(rows):
        return rows.filter(lambda row: row["b"] > 0).batch(2)

    computation = define_federated(
        "{<b=int32,a=string>*}@CLIENTS", lambda d: fx.federated_map(filter_and_batch, d)
    )
    dataset = tf.data.Dataset.from_tensor_slices({"a": list("wxyz"), "b": [0, 1, 2, 3]})
    from_dataset, from_list = computation([dataset, [{"a": "q", "b": 5}]])
    assert_same(from_dataset, [{"b": [1, 2], "a": ["x", "y"]}, {"b": [3], "a": ["z"]}])
    assert_same(from_list, [{"b": [5], "a": ["q"]}])
