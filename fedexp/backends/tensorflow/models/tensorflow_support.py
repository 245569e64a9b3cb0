"""`ModelSupport` on TensorFlow."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from math import prod
from typing import Any

import tensorflow as tf

from fedexp.backends.tensorflow.models.graph_trace import GraphTrace
from fedexp.backends.tensorflow.models.recurrent_scan import use_fast_recurrence
from fedexp.backends.tensorflow.tensor_conversion import get_tensor_specs
from fedexp.core.model_support import InferenceTrace, ModelSupport, raise_hidden_state_error
from fedexp.core.types.definitions import Type
from fedexp.core.types.values import Leaves, Tensor

_STATE_READING_PREFIXES = "Random", "ReadVariable", "Trunc"


class TensorFlowModelSupport(ModelSupport):
    recovers_logits = True
    row_masking = None

    def trace_inference(self, model: Any, sample_inputs: Any) -> InferenceTrace:
        return GraphTrace(model, sample_inputs)

    def check_stateless(self, model: Any, function: Callable[..., Tensor], parameter: Type) -> None:
        specs = get_tensor_specs(parameter)
        graph = tf.function(function, autograph=False).get_concrete_function(*specs).graph
        for op in graph.get_operations():
            if op.op_def.is_stateful and op.type.startswith(_STATE_READING_PREFIXES):
                raise_hidden_state_error(model.name, op.name)

    @contextmanager
    def observe_allocations(self, observer: Callable[[int], None]) -> Iterator[None]:
        def create_variable(create_next: Callable[..., Any], **arguments: Any) -> Any:
            if (shape := arguments.get("shape")) is not None and arguments.get("dtype"):
                element_count = prod(size or 1 for size in shape)
                observer(element_count * tf.as_dtype(arguments["dtype"]).size)
            return create_next(**arguments)

        with tf.variable_creator_scope(create_variable):
            yield

    def optimize_layers(self, model: Any) -> AbstractContextManager[None]:
        return use_fast_recurrence(model)

    def check_indices(self) -> AbstractContextManager[None]:
        """TensorFlow's kernels check indices, and the engine guards those that XLA compiles."""
        return nullcontext()

    def compute_argmax(self, tensor: Tensor, axis: int) -> Tensor:
        return tf.argmax(tensor, axis=axis)

    def search_sorted_rows(self, sorted_rows: Tensor, values: Tensor, side: str) -> Tensor:
        return tf.searchsorted(sorted_rows, values, side)

    def select_rows(self, tensors: Sequence[Tensor], mask: Tensor) -> tuple[Leaves, Tensor | None]:
        return [tf.boolean_mask(tensor, mask) for tensor in tensors], None
