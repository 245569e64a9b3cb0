"""Reads from a model's trace how it scales its inputs and how it bounds its output.

Unlike the layers' configs, a trace shows what a `Lambda` layer or a subclass's `call` does.
"""

from typing import Any

import numpy as np
from keras import tree

from fedexp.core.errors import ComputationError
from fedexp.core.model_support import OutputActivation, get_model_support
from fedexp.core.types.values import Array


class InferenceGraph:
    """A trace of `model` with `training=False`, for inputs structured like `sample_inputs`."""

    def __init__(self, model: Any, sample_inputs: Any) -> None:
        self._sample_leaves = tree.flatten(sample_inputs)
        self._trace = get_model_support().trace_inference(model, sample_inputs)

    @property
    def output_activation(self) -> OutputActivation:
        return self._trace.output_activation

    def preprocess_input(self, input_index: int, rows: Array) -> Array:
        """Returns a matrix of what the first layer with a kernel receives for each of `rows`.

        Args:
            input_index: The index of `rows` in the flattened inputs. The other inputs are zeros.
            rows: A batch of that input.
        """
        inputs = [np.zeros((len(rows), *x.shape[1:]), x.dtype) for x in self._sample_leaves]
        inputs[input_index] = rows.astype(inputs[input_index].dtype)
        try:
            output = np.asarray(self._trace.compute_kernel_input(inputs, input_index), np.float64)
        except ComputationError:  # such as an index outside an embedding
            output = rows
        # A tensor that is not divisible into rows is a statistic of the whole batch.
        return (rows if output.size % len(rows) else output).reshape(len(rows), -1)
