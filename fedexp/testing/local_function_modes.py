"""Runs a `LocalFunction` in each of TensorFlow's run modes, for `fedexp check`."""

from collections.abc import Callable

import tensorflow as tf

from fedexp.backends.tensorflow.graphs import calls_python
from fedexp.backends.tensorflow.tensor_conversion import get_tensor_specs
from fedexp.core.ir.local_function import LocalFunction
from fedexp.core.types.definitions import SequenceType
from fedexp.core.types.values import Leaves, Tensor
from fedexp.runtime.engine.planning.xla_compatibility import find_xla_incompatibility
from fedexp.testing.run_modes import RunMode, in_mode


def find_mode_incompatibility(function: LocalFunction, mode: RunMode) -> str | None:
    """Returns the reason why fedexp never runs `function` in `mode`, if there is one."""
    if mode is RunMode.XLA:
        return find_xla_incompatibility(function, guarded=True)
    if mode is RunMode.SAVED and calls_python(function.traced.graph.as_graph_def()):
        return "a SavedModel cannot hold Python code"
    if mode is RunMode.SAVED and function.type.contains(SequenceType):
        return "a SavedModel cannot take a sequence"
    return None


def create_mode_runner(function: LocalFunction) -> Callable[[RunMode, Leaves], Leaves]:
    """Returns `run_in_mode(mode, leaves)`, which calls the body of `function` in `mode`."""

    def call_body(*leaves: Tensor) -> Leaves:
        return list(function.body(leaves))

    unconverted = tf.autograph.experimental.do_not_convert(call_body)
    parameter = function.type.parameter
    signature = get_tensor_specs(parameter) if parameter else []
    traced = tf.function(unconverted, input_signature=signature)
    return lambda mode, leaves: list(in_mode(mode, unconverted, traced)(*leaves))
