"""The framework-specific operations that Keras model adapters and metrics need."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pkgutil import resolve_name
from typing import Any, Literal, NoReturn, Protocol

from fedexp.core.backend import get_backend_name
from fedexp.core.errors import UsageError
from fedexp.core.types.definitions import Type
from fedexp.core.types.values import Array, Leaves, Tensor

OutputActivation = Literal["linear", "sigmoid", "softmax", "other"]

_MODEL_SUPPORT_CLASSES = {
    "tensorflow": "fedexp.backends.tensorflow.models.tensorflow_support:TensorFlowModelSupport",
    "jax": "fedexp.backends.jax.models.jax_support:JaxModelSupport",
}


class InferenceTrace(Protocol):
    """A trace of a model's call with `training=False`."""

    @property
    def output_activation(self) -> OutputActivation:
        """The operation that produces the output, apart from layout changes and means."""

    def compute_kernel_input(self, inputs: Sequence[Array], input_index: int) -> Array:
        """Returns what the first kernel, lookup or loop receives of `inputs[input_index]`.

        `inputs` are the model's flattened inputs. If there is no such operation, or it does not
        receive floating-point values, the result is `inputs[input_index]`.

        Raises:
            ComputationError: If the model rejects the values.
        """


class RowMasking(Protocol):
    """Excludes the padding of a batch, which follows the real rows and repeats one of them."""

    def sum_rows(self, values: Tensor, row_mask: Tensor) -> Tensor:
        """Sums `values` over axis 0, without the rows for which `row_mask` is false.

        Axis 0 may have several consecutive elements for each row.
        """

    def is_padding_invariant(self, function: Callable[..., Any], parameter: Type) -> bool:
        """Whether `function(*leaves)` provably combines rows only through `sum_rows`.

        In the leaves of `parameter`, the unknown dimension is the row count.
        """


class ModelSupport(Protocol):
    """What differs between the frameworks for Keras models, beyond `keras.ops` and `Backend`.

    Attributes:
        recovers_logits: Whether a Keras cross-entropy bypasses a final softmax or sigmoid.
        row_masking: Set if the backend's shapes are static, so that its engine pads every batch.
            Otherwise padding is only an optimization, for small dense models.
    """

    recovers_logits: bool
    row_masking: RowMasking | None

    # Inspecting a model.

    def trace_inference(self, model: Any, sample_inputs: Any) -> InferenceTrace:
        """Traces `model` for inputs with the structure and row shapes of `sample_inputs`."""

    def check_stateless(self, model: Any, function: Callable[..., Tensor], parameter: Type) -> None:
        """Traces `function(*leaves)`, which calls `model`, once for the leaves of `parameter`.

        Raises:
            UsageError: If it reads the framework's own state, such as a global random generator.
        """

    def observe_allocations(self, observer: Callable[[int], None]) -> AbstractContextManager[None]:
        """Returns a context that passes each new variable's bytes to `observer`, beforehand."""

    # Calling a model.

    def optimize_layers(self, model: Any) -> AbstractContextManager[None]:
        """Returns a context in which the layers of `model` use faster, equivalent code."""

    def check_indices(self) -> AbstractContextManager[None]:
        """Returns a context in which an out-of-range label or lookup fails the computation."""

    # What `keras.ops` lacks, or implements with operations that an engine cannot compile.

    def compute_argmax(self, tensor: Tensor, axis: int) -> Tensor:
        """Returns the index of the first maximum along `axis`."""

    def search_sorted_rows(self, sorted_rows: Tensor, values: Tensor, side: str) -> Tensor:
        """Applies `numpy.searchsorted` to each pair of rows of two matrices."""

    def select_rows(self, tensors: Sequence[Tensor], mask: Tensor) -> tuple[Leaves, Tensor | None]:
        """Returns the rows of `tensors` for which `mask` is true, and `None`.

        A backend with static shapes instead zeroes the other rows, and returns `mask` as well.
        """


def raise_hidden_state_error(model_name: str, state_name: str) -> NoReturn:
    raise UsageError(
        f"{model_name} has state outside its weights ({state_name}), so a run would not be "
        "reproducible. Give each random layer its own keras.random.SeedGenerator."
    )


@cache
def get_model_support() -> ModelSupport:
    """Returns the implementation for the selected backend. The first call imports it."""
    support: ModelSupport = resolve_name(_MODEL_SUPPORT_CLASSES[get_backend_name()])()
    return support
