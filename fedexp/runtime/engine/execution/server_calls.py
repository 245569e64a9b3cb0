"""Calls of the server's local functions."""

from weakref import WeakKeyDictionary, WeakSet

import tensorflow as tf

from fedexp.backends.tensorflow.function_calls import Caller, create_caller
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.types.values import Leaves

_callers: WeakKeyDictionary[LocalFunction, Caller] = WeakKeyDictionary()
_called_once: WeakSet[LocalFunction] = WeakSet()


def call_on_server(function: LocalFunction, tensors: Leaves, *, direct: bool = False) -> Leaves:
    """Calls `function` with `tensors` on the first CPU.

    Unless `direct` is set, only the second and later calls are direct. A function with stateful
    random operations never switches, because that would reset their state.
    """
    if function not in _callers:
        _callers[function] = create_caller(function.traced, direct=direct)
        if not (direct or function.has_stateful_random):
            _called_once.add(function)
    elif function in _called_once:
        _called_once.discard(function)
        _callers[function] = create_caller(function.traced, direct=True)
    # Without a device scope, TensorFlow would split the function between a GPU and the CPU.
    with tf.device("CPU:0"):
        return _callers[function](tensors)
