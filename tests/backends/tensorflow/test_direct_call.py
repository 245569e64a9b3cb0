import threading

import pytest
import tensorflow as tf

from fedexp.backends.tensorflow.direct_call import DirectCall
from fedexp.backends.tensorflow.graphs import trace_concrete_function
from fedexp.backends.tensorflow.tensor_conversion import assert_all, translate_errors
from fedexp.core.errors import ComputationError

INT_SCALAR = tf.TensorSpec((), "int32")


def test_direct_call_runs_once_on_calling_thread():
    thread_ids = []

    def record_thread(x):
        thread_ids.append(threading.get_ident())
        return x + 1

    traced = trace_concrete_function(
        lambda x: tf.numpy_function(record_thread, [x], tf.int32), [INT_SCALAR]
    )
    assert [int(x) for x in DirectCall(traced)([tf.constant(1)])] == [2]
    assert thread_ids == [threading.get_ident()]


def test_direct_call_with_captures_returns_any_dtype_and_shape():
    stride = tf.constant(2)

    def create_outputs(count):
        numbers = tf.range(count) * stride
        handle = tf.data.experimental.to_variant(tf.data.Dataset.from_tensor_slices(numbers))
        return count, tf.strings.as_string(numbers), handle

    call = DirectCall(trace_concrete_function(create_outputs, [INT_SCALAR]))
    for count in (3, 1):
        returned_count, strings, handle = call([tf.constant(count)])
        numbers = tf.data.experimental.from_variant(handle, INT_SCALAR)
        assert int(returned_count) == count
        assert list(map(int, strings.numpy())) == list(map(int, numbers)) == [0, 2, 4][:count]


def test_direct_call_with_assertion_that_no_output_uses_raises():
    def check_positive(x):
        assert_all(x > 0, "It must be positive.")
        return x

    call = DirectCall(trace_concrete_function(check_positive, [tf.TensorSpec(())]))
    with pytest.raises(ComputationError, match=r"^It must be positive\.$"), translate_errors():
        call([tf.constant(0.0)])
