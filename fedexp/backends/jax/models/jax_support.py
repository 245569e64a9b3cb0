"""`ModelSupport` on JAX."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from fedexp.backends import keras_private_api
from fedexp.backends.jax.assertions import collect_assertions
from fedexp.backends.jax.jax_backend import create_shape_struct
from fedexp.backends.jax.models.jaxpr_trace import JaxprTrace, reject_global_generator
from fedexp.backends.jax.models.row_masking import JaxRowMasking
from fedexp.core.backend import get_backend
from fedexp.core.model_support import InferenceTrace, ModelSupport
from fedexp.core.types.definitions import Type, get_tensor_types
from fedexp.core.types.values import Leaves, Tensor

_PROBE_ROW_COUNT = 2


class JaxModelSupport(ModelSupport):
    recovers_logits = False
    row_masking = JaxRowMasking()

    def trace_inference(self, model: Any, sample_inputs: Any) -> InferenceTrace:
        return JaxprTrace(model, sample_inputs)

    def check_stateless(self, model: Any, function: Callable[..., Tensor], parameter: Type) -> None:
        leaves = [create_shape_struct(x, _PROBE_ROW_COUNT) for x in get_tensor_types(parameter)]
        with reject_global_generator(model):
            jax.eval_shape(partial(collect_assertions, function), *leaves)

    def observe_allocations(self, observer: Callable[[int], None]) -> AbstractContextManager[None]:
        def report_size(variable: Any, initializer: Any) -> None:
            observer(prod(variable.shape) * jnp.dtype(variable.dtype).itemsize)

        return keras_private_api.observe_variable_initialization(report_size)

    def optimize_layers(self, model: Any) -> AbstractContextManager[None]:
        """cuDNN's LSTM has no `vmap` rule, and its kernels are opaque to `JaxRowMasking`."""
        return keras_private_api.disable_cudnn_kernels()

    @contextmanager
    def check_indices(self) -> Iterator[None]:
        """Checks the two operations at which TensorFlow's kernels raise and XLA does not.

        A flag cannot leave a transformation that the model opens, such as a scan. There, an
        out-of-range lookup gives NaN, so the client's update is dropped as non-finite.
        """
        trace_state, checks = get_opaque_trace_state(), []

        def check_range(indices: Tensor, start: int, stop: int, message: str) -> None:
            if get_opaque_trace_state() == trace_state:
                indices = jnp.asarray(indices)
                checks.append(((indices >= start) & (indices < stop), message))

        def check_lookup(table: Tensor, indices: Tensor, axis: int | None = None) -> None:
            size = prod(jnp.shape(table)) if axis is None else jnp.shape(table)[axis]
            message = f"An index of a lookup, such as an Embedding, is not in [0, {size})."
            check_range(indices, -size, size, message)  # a negative index counts from the end

        def check_labels(labels: Tensor, output: Tensor, from_logits: bool, axis: int) -> None:
            class_count = jnp.shape(output)[axis]
            message = f"A label is outside the valid range of [0, {class_count})."
            check_range(labels, 0, class_count, message)

        with (
            keras_private_api.observe_lookups(check_lookup),
            keras_private_api.observe_sparse_crossentropy(check_labels),
        ):
            yield
        # Asserted last, because Keras would rewrap an error that is raised inside a loss.
        for condition, message in checks:
            get_backend().assert_all(condition, message)

    def compute_argmax(self, tensor: Tensor, axis: int) -> Tensor:
        if tensor.dtype == jnp.float64:  # in JAX 0.11, argmax fails on float64
            tensor = tensor == tensor.max(axis, keepdims=True)
        return jnp.argmax(tensor, axis=axis)

    def search_sorted_rows(self, sorted_rows: Tensor, values: Tensor, side: str) -> Tensor:
        return jax.vmap(partial(jnp.searchsorted, side=side))(sorted_rows, values)

    def select_rows(self, tensors: Sequence[Tensor], mask: Tensor) -> tuple[Leaves, Tensor | None]:
        def zero_unselected(tensor: Tensor) -> Tensor:
            row_mask = jnp.expand_dims(mask, range(1, tensor.ndim))
            return jnp.where(row_mask, tensor, jnp.zeros((), tensor.dtype))

        return list(map(zero_unselected, tensors)), mask
