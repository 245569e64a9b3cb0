"""The interface between the federated language and a tensor framework, and its selection."""

import os
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pkgutil import resolve_name
from typing import Any, Protocol

from fedexp.core.errors import UsageError, suggest_name
from fedexp.core.types.definitions import TensorType, Type
from fedexp.core.types.values import Leaves, Tensor

FlatFunction = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_BACKEND_CLASSES = {
    "tensorflow": "fedexp.backends.tensorflow.tensorflow_backend:TensorFlowBackend",
    "jax": "fedexp.backends.jax.jax_backend:JaxBackend",
}
_backend_name = "tensorflow"


class Backend(Protocol):
    """What the core and the algorithms need from a framework, beyond `keras.ops`.

    A leaf is a tensor, or the backend's handle of a sequence. A trace is the backend's own
    representation of a function from leaves to leaves.

    Attributes:
        has_static_shapes: Whether its engine compiles only steps that take padded batches.
    """

    has_static_shapes: bool

    # Tracing and calling local functions.

    def trace_function(self, name: str, body: FlatFunction, parameter: Type | None) -> Any:
        """Returns the trace of `body` for the leaves of `parameter`.

        To learn which result dimensions are unknown, it may run `body` with several sizes.
        """

    def call_trace(self, trace: Any, leaves: Sequence[Tensor]) -> Leaves:
        """Runs `trace`, or adds a call of it to the function that is being traced."""

    def is_tracing_function(self) -> bool:
        """Whether the caller is inside the trace of a local function."""

    def enter_function_scope(self) -> AbstractContextManager[None]:
        """Returns the context in which a user's local function runs."""

    def has_stateful_random(self, trace: Any) -> bool:
        """Whether `trace` draws random numbers without an explicit key."""

    def compute_fingerprint(self, trace: Any) -> Hashable | None:
        """Returns a value that only equivalent traces share, or `None` if there is none."""

    def use_device(self, device: str | None) -> AbstractContextManager[Any]:
        """Returns a context that runs calls on `device`, such as "CPU:0"."""

    def translate_errors(self) -> AbstractContextManager[None]:
        """Returns a context that raises a kernel's errors as `ComputationError`."""

    # Conversion between host values, leaves, and the values that users' functions see.

    def to_tensor(self, host_leaf: Any, leaf_type: Type, /) -> Tensor: ...

    def from_tensor(self, tensor: Tensor, leaf_type: Type, /) -> Any: ...

    def to_structure(self, leaves: Sequence[Tensor], type_: Type) -> Any: ...

    def from_structure(self, value: Any, type_: Type | None = None) -> tuple[Leaves, Type]: ...

    # Sequences inside a local function.

    def map_sequence(self, handle: Tensor, sequence_type: Type, function: FlatFunction) -> Tensor:
        """Returns the handle of the sequence of `function(element)`."""

    def reduce_sequence(
        self,
        handle: Tensor,
        sequence_type: Type,
        initial_state: Leaves,
        step: Callable[[Leaves, Leaves], Leaves],
    ) -> Leaves:
        """Returns the state after `state = step(state, element)` for each element."""

    # Array operations for the core, which cannot import Keras. Dtypes are NumPy's.

    def fill(self, shape: Sequence[Any], value: Any, dtype: Any) -> Tensor: ...

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor: ...

    def get_row_count(self, tensor: Tensor) -> Tensor:
        """Returns the size of the first axis, as a tensor if it is not known statically."""

    def concatenate(self, tensors: Sequence[Tensor]) -> Tensor:
        """Joins `tensors` along their first axis."""

    def combine(self, reduction: str, left: Tensor, right: Tensor) -> Tensor:
        """Applies "sum", "min" or "max" elementwise to two tensors of one dtype."""

    def reduce_rows(self, reduction: str, tensor: Tensor) -> Tensor:
        """Applies "sum", "min" or "max" along the first axis, and keeps the dtype."""

    # What `keras.ops` lacks.

    def compute_gradients(
        self, loss_function: Callable[[Any], tuple[Tensor, Any]], weights: Sequence[Tensor]
    ) -> tuple[tuple[Tensor, ...], Any]:
        """Differentiates `loss, auxiliary = loss_function(weights)`.

        Returns:
            A dense gradient for each of `weights`, and `auxiliary`, a structure of tensors.

        Raises:
            UsageError: If the loss depends on none of `weights`.
        """

    def assert_all(self, condition: Tensor, message: str) -> None:
        """Fails the computation with `message` unless every element of `condition` is true."""

    def draw_normal_like(self, tensors: Sequence[Tensor], key: Tensor) -> Leaves:
        """Returns standard normal noise for each of `tensors`. `key` is an int64[2]."""

    def reduce_sorted_columns(
        self, reduce_columns: Callable[[Tensor], Tensor], matrix: Tensor, is_included: Tensor
    ) -> Tensor:
        """Sorts each column of `matrix`, and reduces it to one value.

        Args:
            reduce_columns: Maps a matrix of any subset of the sorted columns to a vector with one
                value for each. It runs under XLA. The rows are in ascending order, and may be
                padded at the end with infinity.
            matrix: A float32 matrix with at least one row, and a static column count.
            is_included: A boolean for each row. Excluded values and NaN are sorted as infinity.
        """

    def clear_global_seed(self) -> None:
        """Unsets the framework's global seed, which `keras.utils.set_random_seed` sets."""

    def run_compiled[Result](self, function: Callable[[], Result]) -> Result:
        """Runs `function` under XLA. No shape in it may depend on a tensor's values."""

    def call_on_host(
        self,
        function: Callable[..., Sequence[Any]],
        arguments: Sequence[Tensor],
        result_types: Sequence[TensorType],
    ) -> Leaves:
        """Calls a NumPy `function` at run time. A program that does so cannot be saved."""


def get_backend_name() -> str:
    return _backend_name


def set_backend(name: str) -> None:
    """Selects the framework that traces and runs local functions, for the whole process.

    Call it before importing Keras, and before defining a computation.

    Args:
        name: "tensorflow", which is the default, or "jax", which needs the extra `jax`.

    Raises:
        UsageError: If `name` is unknown, or the process already uses another backend.
    """
    global _backend_name
    if name not in _BACKEND_CLASSES:
        raise UsageError(f"There is no backend '{name}'. {suggest_name(name, _BACKEND_CLASSES)}")
    if (active_name := find_conflicting_backend(name)) is not None:
        raise UsageError(
            f"Cannot select the backend {name}: this process already uses {active_name}. "
            "Select it in a new process, before Keras is imported."
        )
    _backend_name = os.environ["KERAS_BACKEND"] = name
    os.environ["KERAS_X64_MODE"] = "explicit_x64"  # keys are 64-bit, and totals are float64


def find_conflicting_backend(name: str) -> str | None:
    """Returns the backend that fedexp or Keras has already loaded, unless that is `name`."""
    active_names = [_backend_name] if get_backend.cache_info().currsize else []
    if keras := sys.modules.get("keras"):
        active_names.append(keras.backend.backend())
    return next((active_name for active_name in active_names if active_name != name), None)


@cache
def get_backend() -> Backend:
    """Returns the selected backend. The first call imports its framework."""
    backend: Backend = resolve_name(_BACKEND_CLASSES[_backend_name])()
    return backend


def require_tensorflow(feature: str) -> None:
    """Raises `UsageError` unless the backend is TensorFlow, which `feature` needs."""
    if _backend_name != "tensorflow":
        raise UsageError(f"{feature} needs the backend tensorflow, but it is {_backend_name}.")
