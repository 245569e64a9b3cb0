"""`Backend` on JAX. A trace is a jitted function. Local functions take only numeric tensors."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from fedexp.backends.jax import assertions
from fedexp.backends.jax.assertions import assert_flags, collect_assertions
from fedexp.core.backend import Backend, FlatFunction
from fedexp.core.errors import NO_GRADIENT_MESSAGE, TracingError, UsageError
from fedexp.core.types.definitions import STRING, TensorType, Type, flatten_type
from fedexp.core.types.values import Leaves, Tensor, flatten_value, infer_type, unflatten_value

# JAX needs concrete shapes. A result dimension is unknown if it differs between these two sizes.
PROBE_SIZES = 83, 89
_BINARY_OPERATIONS = {"sum": jnp.add, "min": jnp.minimum, "max": jnp.maximum}


class JaxBackend(Backend):
    has_static_shapes = True
    assert_all = staticmethod(assertions.assert_all)

    def __init__(self) -> None:
        jax.config.update("jax_explicit_x64_dtypes", "allow")
        # By default, a GPU would round the inputs of float32 products to TF32.
        jax.config.update("jax_default_matmul_precision", "highest")

    def trace_function(self, name: str, body: FlatFunction, parameter: Type | None) -> Any:
        leaf_types = [_check_supported(name, leaf) for leaf in _flatten_parameter(parameter)]

        def call_body(*leaves: Tensor) -> Any:
            return collect_assertions(lambda: list(body(leaves)))

        call_body.__name__ = name
        trace = jax.jit(call_body)
        is_static = all(leaf.size is not None for leaf in leaf_types)
        for size in PROBE_SIZES[: 1 if is_static else 2]:
            trace.eval_shape(*(create_shape_struct(leaf, size) for leaf in leaf_types))
        return trace

    def call_trace(self, trace: Any, leaves: Sequence[Tensor]) -> Leaves:
        results, flags = trace(*leaves)
        assert_flags(flags)
        return list(results)

    def is_tracing_function(self) -> bool:
        return assertions.is_collecting_assertions()

    def enter_function_scope(self) -> AbstractContextManager[None]:
        return nullcontext()

    def has_stateful_random(self, trace: Any) -> bool:
        return False

    def compute_fingerprint(self, trace: Any) -> Hashable | None:
        return None

    def use_device(self, device: str | None) -> AbstractContextManager[Any]:
        if device is None:
            return nullcontext()
        platform, _, index = device.removeprefix("/device:").lower().partition(":")
        scope: AbstractContextManager[Any] = jax.default_device(
            jax.devices(platform)[int(index or 0)]
        )
        return scope

    def translate_errors(self) -> AbstractContextManager[None]:
        return nullcontext()

    def to_tensor(self, host_leaf: Any, leaf_type: Type) -> Tensor:
        # Without an explicit dtype, JAX narrows 64-bit values.
        return jnp.asarray(host_leaf, _check_supported("A local function", leaf_type).dtype)

    def from_tensor(self, tensor: Tensor, leaf_type: Type) -> Any:
        return np.asarray(tensor)

    def to_structure(self, leaves: Sequence[Tensor], type_: Type) -> Any:
        return unflatten_value(leaves, type_)

    def from_structure(self, value: Any, type_: Type | None = None) -> tuple[Leaves, Type]:
        type_ = type_ or infer_type(value)
        return list(map(self.to_tensor, flatten_value(value, type_), flatten_type(type_))), type_

    def map_sequence(self, handle: Tensor, sequence_type: Type, function: FlatFunction) -> Tensor:
        _raise_unsupported_type("A local function", sequence_type)

    def reduce_sequence(
        self,
        handle: Tensor,
        sequence_type: Type,
        initial_state: Leaves,
        step: Callable[[Leaves, Leaves], Leaves],
    ) -> Leaves:
        _raise_unsupported_type("A local function", sequence_type)

    def fill(self, shape: Sequence[Any], value: Any, dtype: Any) -> Tensor:
        return jnp.broadcast_to(jnp.asarray(np.array(value, dtype), dtype), shape)

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        return jnp.asarray(tensor, dtype)

    def get_row_count(self, tensor: Tensor) -> Tensor:
        return len(tensor)

    def concatenate(self, tensors: Sequence[Tensor]) -> Tensor:
        return jnp.concatenate(tensors)

    def combine(self, reduction: str, left: Tensor, right: Tensor) -> Tensor:
        return _BINARY_OPERATIONS[reduction](left, right)

    def reduce_rows(self, reduction: str, tensor: Tensor) -> Tensor:
        if reduction == "sum":
            return jnp.sum(tensor, 0, tensor.dtype)
        return (jnp.min if reduction == "min" else jnp.max)(tensor, 0)

    def compute_gradients(
        self, loss_function: Callable[[Any], tuple[Tensor, Any]], weights: Sequence[Tensor]
    ) -> tuple[tuple[Tensor, ...], Any]:
        tangents = []

        def record_tangent(primals: Any, loss_tangents: Any) -> Any:
            """JAX calls this rule only if the loss depends on a weight."""
            tangents.append(True)
            return primals[0], loss_tangents[0]

        require_gradient = jax.custom_jvp(lambda loss: loss)
        require_gradient.defjvp(record_tangent)

        def compute_loss(weights: Any) -> Any:
            (loss, auxiliary), flags = collect_assertions(loss_function, weights)
            return require_gradient(loss), (auxiliary, flags)

        gradients, (auxiliary, flags) = jax.grad(compute_loss, has_aux=True)(tuple(weights))
        if not tangents:
            raise UsageError(NO_GRADIENT_MESSAGE)
        assert_flags(flags)
        return gradients, auxiliary

    def draw_normal_like(self, tensors: Sequence[Tensor], key: Tensor) -> Leaves:
        words = jnp.asarray(key[0], np.uint32), jnp.asarray(key[0] >> 32 ^ key[1], np.uint32)
        keys = jax.random.split(jax.random.wrap_key_data(jnp.stack(words)), len(tensors))
        return [jax.random.normal(keys[i], x.shape, x.dtype) for i, x in enumerate(tensors)]

    def reduce_sorted_columns(
        self, reduce_columns: Callable[[Tensor], Tensor], matrix: Tensor, is_included: Tensor
    ) -> Tensor:
        matrix = jnp.where(is_included[:, None] & ~jnp.isnan(matrix), matrix, jnp.inf)
        return reduce_columns(jnp.sort(matrix, axis=0, stable=False))

    def clear_global_seed(self) -> None:
        """JAX has no global seed."""

    def run_compiled[Result](self, function: Callable[[], Result]) -> Result:
        return function()

    def call_on_host(
        self,
        function: Callable[..., Sequence[Any]],
        arguments: Sequence[Tensor],
        result_types: Sequence[TensorType],
    ) -> Leaves:
        # Values cross as bytes, because a callback narrows 64-bit arguments and results.
        argument_types = [TensorType(tensor.dtype, tensor.shape) for tensor in arguments]

        def call_on_bytes(*buffers: Tensor) -> Leaves:
            results = function(*map(_from_bytes, map(np.asarray, buffers), argument_types))
            pairs = zip(results, result_types, strict=True)
            return [_to_bytes(np.asarray(result, leaf.dtype)) for result, leaf in pairs]

        byte_counts = [(leaf.size or 0) * leaf.dtype.itemsize for leaf in result_types]
        shapes = [jax.ShapeDtypeStruct([count], np.uint8) for count in byte_counts]
        buffers = jax.pure_callback(
            call_on_bytes, shapes, *map(_to_bytes, arguments), vmap_method="sequential"
        )
        return list(map(_from_bytes, buffers, result_types))


def create_shape_struct(leaf_type: TensorType, unknown_size: int = 0) -> Any:
    """Returns the shape and dtype of `leaf_type`, with `unknown_size` for unknown dimensions."""
    shape = [unknown_size if size is None else size for size in leaf_type.shape or ()]
    return jax.ShapeDtypeStruct(shape, leaf_type.dtype)


def _to_bytes(array: Tensor) -> Tensor:
    return array.reshape(-1).view(np.uint8)


def _from_bytes(buffer: Tensor, leaf_type: TensorType) -> Tensor:
    return buffer.view(leaf_type.dtype).reshape(leaf_type.shape)


def _flatten_parameter(parameter: Type | None) -> Sequence[Type]:
    return flatten_type(parameter) if parameter else ()


def _check_supported(name: str, leaf_type: Type) -> TensorType:
    if (
        not isinstance(leaf_type, TensorType)
        or leaf_type.dtype == STRING
        or leaf_type.shape is None
    ):
        _raise_unsupported_type(name, leaf_type)
    return leaf_type


def _raise_unsupported_type(name: str, leaf_type: Type) -> NoReturn:
    raise TracingError(
        f"{name} uses {leaf_type}, but on the backend jax a local function takes and returns only "
        "numeric tensors of known rank.",
        hint="Use sequence_map or sequence_reduce for a sequence, or the backend tensorflow.",
    )
