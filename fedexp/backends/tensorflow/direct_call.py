"""Runs a traced function on the calling thread.

TensorFlow dispatches each call to a thread pool. With every core busy, the pool's thread may wait
milliseconds behind another worker while the caller's core idles. The body of an eager `While` is
the exception, so the function becomes the body of a loop with one iteration.
"""

from copy import deepcopy
from itertools import count
from typing import Any

import tensorflow as tf

from fedexp.backends.tensorflow.private_api import create_function_def, load_function_def
from fedexp.core.types.values import Leaves

_serial_numbers = count()


class DirectCall:
    """Calls the concrete function `traced` through a loop with one iteration.

    The loop's state is the inputs, the outputs, and the condition's current and next value.
    """

    def __init__(self, traced: Any) -> None:
        self._traced = traced  # keeps the functions that the body calls registered
        definitions = _build_loop_functions(traced.function_def, f"direct_{next(_serial_numbers)}")
        self._body, self._condition = map(load_function_def, definitions)
        unset_outputs = [tf.raw_ops.FakeParam(dtype=x.dtype, shape=()) for x in traced.outputs]
        flags = tf.constant(True), tf.constant(False)
        self._constant_state = [*traced.captured_inputs, *unset_outputs, *flags]

    def __call__(self, tensors: Leaves) -> Leaves:
        state = [*tensors, *self._constant_state]
        final_state = tf.raw_ops.While(input=state, cond=self._condition.name, body=self._body.name)
        return list(final_state[len(self._traced.inputs) : -2])


def _build_loop_functions(function_def: Any, name: str) -> tuple[Any, Any]:
    """Returns the `FunctionDef`s of the loop's body and condition."""
    body, condition = deepcopy(function_def), create_function_def()
    body.signature.name, condition.signature.name = f"{name}_body", f"{name}_condition"
    inputs, outputs = function_def.signature.input_arg, function_def.signature.output_arg
    state = body.signature.input_arg
    for output in outputs:
        state.add(name=f"unset_{output.name}", type=output.type)
    current_flag = state.add(name="current_flag", type=tf.bool.as_datatype_enum)
    next_flag = state.add(name="next_flag", type=tf.bool.as_datatype_enum)

    del body.signature.output_arg[:]
    for parameter in inputs:
        _return_parameter(body, parameter)
    body.signature.output_arg.extend(outputs)
    _return_parameter(body, next_flag)
    _return_parameter(body, next_flag)
    condition.signature.input_arg.extend(state)
    _return_parameter(condition, current_flag)
    return body, condition


def _return_parameter(function_def: Any, parameter: Any) -> None:
    """Appends an output to `function_def` that returns `parameter` unchanged."""
    output_name = f"forwarded_{len(function_def.signature.output_arg)}"
    function_def.signature.output_arg.add(name=output_name, type=parameter.type)
    function_def.ret[output_name] = parameter.name
