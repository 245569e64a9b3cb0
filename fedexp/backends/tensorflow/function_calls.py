"""Selects the TensorFlow executor that runs a traced function."""

import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from fedexp.backends.tensorflow.direct_call import DirectCall
from fedexp.backends.tensorflow.graphs import iterate_trace_nodes
from fedexp.backends.tensorflow.private_api import call_flat, is_colocated, uses_switch_merge
from fedexp.backends.tensorflow.process_settings import THREADS_PER_BLOCK
from fedexp.core.resource_limits import count_usable_cores
from fedexp.core.types.values import Leaves

Caller = Callable[[Leaves], Leaves]


def create_caller(traced: Any, *, on_cpu: bool = True, direct: bool = False) -> Caller:
    """Returns a function that calls the concrete function `traced` eagerly on flat tensors.

    Args:
        traced: The concrete function.
        on_cpu: Whether it will be called inside the `tf.device` scope of a CPU.
        direct: Whether to run on the calling thread if possible. TensorFlow never frees the
            kernels of such a call. Use it for a function that calls XLA, which retains more in
            any case, or for a small one that is called repeatedly.
    """
    is_single_threaded = on_cpu and _can_run_single_threaded(traced)
    if is_single_threaded and direct:
        return DirectCall(traced)
    # An operation that is colocated with an input runs on that input's device, whatever the scope.
    moves_inputs = is_single_threaded and any(map(is_colocated, iterate_trace_nodes(traced)))
    executor_type = "SINGLE_THREADED_EXECUTOR" if is_single_threaded else None

    def call_function(tensors: Leaves) -> Leaves:
        inputs = [*tensors, *traced.captured_inputs]
        if moves_inputs:
            inputs = list(map(tf.identity, inputs))  # between CPUs, this shares the buffer
        with tf.experimental.function_executor_type(executor_type):
            return call_flat(traced, inputs)

    return call_function


def serialize_first_call(caller: Caller) -> Caller:
    """Wraps `caller` so that concurrent calls wait until the first call has returned or failed."""
    first_call_lock, first_call_done = threading.Lock(), threading.Event()

    def call_function(tensors: Leaves) -> Leaves:
        if not first_call_lock.acquire(blocking=False):
            first_call_done.wait()
        try:
            return caller(tensors)
        finally:
            first_call_done.set()

    return call_function


def _can_run_single_threaded(traced: Any) -> bool:
    """Whether the single-threaded executor can run `traced`.

    That executor is faster for small operations, and fixes the order of sums. It cannot run a
    branch or a loop that was traced for the default executor, as one in a user's own `tf.function`
    may have been. It also deadlocks on a function that spans two devices: each partition can block
    on a receive before it has run its send.
    """
    if any(node.device or uses_switch_merge(node) for node in iterate_trace_nodes(traced)):
        return False
    thread_count: int = tf.config.threading.get_inter_op_parallelism_threads()
    return thread_count // THREADS_PER_BLOCK >= count_usable_cores()
