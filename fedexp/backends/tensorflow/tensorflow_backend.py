"""`Backend` on TensorFlow. A trace is a concrete function, and a sequence is a dataset's handle."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from fedexp.backends.tensorflow import column_sorting, tensor_conversion
from fedexp.backends.tensorflow.graphs import hash_graph, iterate_nodes, trace_concrete_function
from fedexp.backends.tensorflow.local_variables import local_variable_scope
from fedexp.backends.tensorflow.private_api import call_flat
from fedexp.backends.tensorflow.tensor_conversion import from_handle, get_tensor_specs, to_handle
from fedexp.backends.tensorflow.xla import run_in_xla
from fedexp.core.backend import Backend, FlatFunction
from fedexp.core.errors import NO_GRADIENT_MESSAGE, TracingError, UsageError
from fedexp.core.types.definitions import TensorType, Type
from fedexp.core.types.values import Leaves, Tensor

_BINARY_OPERATIONS = {"sum": tf.add, "min": tf.minimum, "max": tf.maximum}
_REDUCTIONS = {"sum": tf.reduce_sum, "min": tf.reduce_min, "max": tf.reduce_max}


class TensorFlowBackend(Backend):
    has_static_shapes = False
    enter_function_scope = staticmethod(local_variable_scope)
    translate_errors = staticmethod(tensor_conversion.translate_errors)
    to_tensor = staticmethod(tensor_conversion.to_tensor)
    from_tensor = staticmethod(tensor_conversion.from_tensor)
    to_structure = staticmethod(tensor_conversion.to_structure)
    from_structure = staticmethod(tensor_conversion.from_structure)
    assert_all = staticmethod(tensor_conversion.assert_all)
    reduce_sorted_columns = staticmethod(column_sorting.reduce_sorted_columns)

    def trace_function(self, name: str, body: FlatFunction, parameter: Type | None) -> Any:
        def call_body(*leaves: Tensor) -> Leaves:
            return list(body(leaves))

        trace = trace_concrete_function(call_body, get_tensor_specs(parameter) if parameter else [])
        if any(captured.dtype == tf.resource for captured in trace.captured_inputs):
            raise TracingError(
                f"{name} uses a table or an outside variable, but a computation keeps no state.",
                hint="Pass the value in as an argument, and return the new one.",
            )
        return trace

    def call_trace(self, trace: Any, leaves: Sequence[Tensor]) -> Leaves:
        if tf.executing_eagerly():
            return call_flat(trace, [*leaves, *trace.captured_inputs])
        return list(trace(*leaves))

    def is_tracing_function(self) -> bool:
        return bool(tf.inside_function())

    def has_stateful_random(self, trace: Any) -> bool:
        return any("seed2" in node.attr for node in iterate_nodes(trace.graph.as_graph_def()))

    def compute_fingerprint(self, trace: Any) -> Hashable | None:
        has_state = trace.captured_inputs or self.has_stateful_random(trace)
        return None if has_state else hash_graph(trace.graph)

    def use_device(self, device: str | None) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = tf.device(device)
        return scope

    def map_sequence(self, handle: Tensor, sequence_type: Type, function: FlatFunction) -> Tensor:
        dataset = from_handle(handle, sequence_type)
        return to_handle(dataset.map(lambda *element: tuple(function(element))))

    def reduce_sequence(
        self,
        handle: Tensor,
        sequence_type: Type,
        initial_state: Leaves,
        step: Callable[[Leaves, Leaves], Leaves],
    ) -> Leaves:
        dataset = from_handle(handle, sequence_type)
        return list(dataset.reduce(tuple(initial_state), lambda *pair: tuple(step(*pair))))

    def fill(self, shape: Sequence[Any], value: Any, dtype: Any) -> Tensor:
        if not value:
            return tf.zeros(shape, dtype)
        return tf.fill(shape, np.array(value, dtype)) if shape else tf.constant(value, dtype)

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        return tf.cast(tensor, dtype)

    def get_row_count(self, tensor: Tensor) -> Tensor:
        return tf.shape(tensor)[0]

    def concatenate(self, tensors: Sequence[Tensor]) -> Tensor:
        return tf.concat(list(tensors), axis=0)

    def combine(self, reduction: str, left: Tensor, right: Tensor) -> Tensor:
        return _BINARY_OPERATIONS[reduction](left, right)

    def reduce_rows(self, reduction: str, tensor: Tensor) -> Tensor:
        return _REDUCTIONS[reduction](tensor, axis=0)

    def compute_gradients(
        self, loss_function: Callable[[Any], tuple[Tensor, Any]], weights: Sequence[Tensor]
    ) -> tuple[tuple[Tensor, ...], Any]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            loss, auxiliary = loss_function(weights)
        gradients = tape.gradient(loss, weights)
        if all(gradient is None for gradient in gradients):
            raise UsageError(NO_GRADIENT_MESSAGE)
        dense_gradients = tuple(
            tf.zeros_like(weight) if gradient is None else tf.convert_to_tensor(gradient)
            for gradient, weight in zip(gradients, weights, strict=True)
        )
        return dense_gradients, auxiliary

    def draw_normal_like(self, tensors: Sequence[Tensor], key: Tensor) -> Leaves:
        seeds = tf.unstack(tf.random.split(key, len(tensors), alg="philox"), len(tensors))
        return [
            tf.random.stateless_normal(tensor.shape, seed, dtype=tensor.dtype, alg="philox")
            for tensor, seed in zip(tensors, seeds, strict=True)
        ]

    def clear_global_seed(self) -> None:
        tf.random.set_seed(None)

    def run_compiled[Result](self, function: Callable[[], Result]) -> Result:
        return run_in_xla(function)

    def call_on_host(
        self,
        function: Callable[..., Sequence[Any]],
        arguments: Sequence[Tensor],
        result_types: Sequence[TensorType],
    ) -> Leaves:
        def call_on_views(*tensors: Tensor) -> Sequence[Any]:
            return function(*(np.asarray(memoryview(tensor)) for tensor in tensors))

        results = tf.py_function(call_on_views, arguments, [leaf.dtype for leaf in result_types])
        pairs = zip(results, result_types, strict=True)
        return [tf.ensure_shape(result, leaf.shape) for result, leaf in pairs]
