"""Every use of Keras's private API. `tests/backends/test_keras_private_api.py` checks each."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import keras
from keras.src import backend
from keras.src.backend.common import masking
from keras.src.losses import loss as loss_module
from keras.src.losses import losses as stock_losses
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.trainers import compile_utils
from keras.src.utils import naming

from fedexp.core.types.values import Tensor

Observer = Callable[..., None]


class OutputLoss(NamedTuple):
    """A compiled `loss`, its `weight` in the total, and the `path` of its output."""

    path: tuple[Any, ...]
    loss: Any
    weight: float | None


class CompiledMetric(NamedTuple):
    """A metric that was passed to `compile`. With one output, `output_name` is `None`."""

    metric: Any
    output_index: int
    output_name: str | None
    is_weighted: bool


# Layers and tensors.


def list_layers(layer: Any) -> list[Any]:
    """Returns `layer` and all layers nested in it, each once."""
    return list(layer._flatten_layers())


def get_direct_weights(layer: Any) -> list[Any]:
    """Returns the weights of `layer`, without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def get_mask(tensor: Tensor) -> Tensor | None:
    """Returns the padding mask that a layer attached to `tensor`, if any."""
    return masking.get_keras_mask(tensor)


def set_mask(tensor: Tensor, mask: Tensor | None) -> None:
    """Attaches the padding `mask` to `tensor`, unless it is `None`."""
    if mask is not None:
        masking.set_keras_mask(tensor, mask)


def has_cached_logits(tensor: Tensor) -> bool:
    """Whether `tensor` comes from a softmax or sigmoid that has attached its input to it."""
    return hasattr(tensor, "_keras_logits")


@contextmanager
def override_recurrent_loop(layer: Any, loop: Callable[..., Any]) -> Iterator[None]:
    """Makes the RNN `layer` call `loop`, which has the signature of `run_recurrent_loop`."""
    vars(layer)["inner_loop"] = partial(loop, layer)
    try:
        yield
    finally:
        del vars(layer)["inner_loop"]


def run_recurrent_loop(
    layer: Any, sequences: Tensor, initial_state: Any, mask: Any, training: bool = False
) -> Any:
    """Runs Keras's loop over time. Returns the last output, all outputs and the final states."""
    return type(layer).inner_loop(layer, sequences, initial_state, mask, training)


# Losses.


def resolve_loss(identifier: Any, labels: Tensor, prediction: Tensor) -> Any:
    """Returns the `keras.Loss` that `compile(loss=identifier)` uses for these shapes."""
    return compile_utils.get_loss(identifier, labels, prediction)


def get_loss_function(loss: Any) -> Any:
    """Returns the function that the `keras.Loss` wraps, or `None` if it wraps none."""
    return getattr(loss, "fn", None)


def get_function_arguments(loss_or_metric: Any) -> Mapping[str, Any]:
    """Returns the keyword arguments that a loss or a metric passes to its wrapped function."""
    return getattr(loss_or_metric, "_fn_kwargs", {})


def compute_loss(
    model: Any, inputs: Any, labels: Any, prediction: Any, weight: Tensor | None, training: bool
) -> Tensor:
    """Calls `model.compute_loss`, which may be an override without a `training` parameter."""
    return model._compute_loss(inputs, labels, prediction, weight, training)


def weight_loss_values(
    values: Tensor, sample_weight: Tensor | None, mask: Tensor | None, dtype: Any
) -> tuple[Tensor, Tensor | None]:
    """Returns the weighted terms that a loss sums, and the product of the weight and the mask."""
    values = keras.ops.convert_to_tensor(values, dtype)
    weights = loss_module.apply_mask(sample_weight, mask, values.dtype, "sum")
    if weights is None:
        return values, None
    weights = keras.ops.cast(weights, values.dtype)
    values, weights = loss_module.squeeze_or_expand_to_same_rank(values, weights)
    return values * weights, weights


def sum_additional_losses(model: Any) -> Any:
    """Returns the total of `model.losses`, as `compute_loss` adds it, or 0 if there is none."""
    return sum(map(model._aggregate_additional_loss, model.losses))


def list_output_losses(model: Any) -> list[OutputLoss]:
    """Returns the compiled losses of `model`, whose loss must have been computed once."""
    flat_losses = model._compile_loss._flat_losses
    return [OutputLoss(entry.path, entry.loss, entry.loss_weights) for entry in flat_losses]


def get_compile_arguments(model: Any) -> dict[str, Any]:
    """Returns the `loss_weights`, `metrics` and `weighted_metrics` passed to `model.compile`."""
    loss, metrics = (getattr(model, name, None) for name in ("_compile_loss", "_compile_metrics"))
    return {
        "loss_weights": loss and loss._user_loss_weights,
        "metrics": metrics and metrics._user_metrics,
        "weighted_metrics": metrics and metrics._user_weighted_metrics,
    }


# Metrics.


def has_compiled_metrics(model: Any) -> bool:
    return model._compile_metrics is not None


def build_compiled_metrics(model: Any, labels: Any, prediction: Any) -> list[CompiledMetric]:
    """Builds the metrics that `model` was compiled with. The unweighted ones come first."""
    container = model._compile_metrics
    container.build(labels, prediction)
    groups = {False: container._flat_metrics, True: container._flat_weighted_metrics}
    return [
        CompiledMetric(metric, output_index, output_metrics.output_name, is_weighted)
        for is_weighted, group in groups.items()
        for output_index, output_metrics in enumerate(group)
        if output_metrics
        for metric in output_metrics.metrics
    ]


def flatten_outputs(model: Any, outputs: Any) -> list[Tensor]:
    """Flattens labels or predictions in the order of `CompiledMetric.output_index`."""
    return list(model._compile_metrics._flatten_y(outputs))


def expects_logits(metric: Any) -> bool:
    """Whether `metric` was created with `from_logits=True`."""
    from_logits = get_function_arguments(metric).get("from_logits")
    return bool(from_logits or getattr(metric, "_from_logits", False))


def to_snake_case(class_name: str) -> str:
    """Returns the default name that Keras derives from `class_name`."""
    return str(naming.to_snake_case(class_name))


# Observing and overriding calls for which Keras has no hook.


def observe_lookups(observer: Observer) -> AbstractContextManager[None]:
    """Calls `observer(table, indices, axis=axis)` before each `keras.ops.take`."""
    return _observe_calls(backend.ops.numpy, "take", observer)


def observe_sparse_crossentropy(observer: Observer) -> AbstractContextManager[None]:
    """Calls `observer(labels, output, from_logits=, axis=)` before each sparse cross-entropy.

    By then, a loss has replaced the labels of its `ignore_class` with 0.
    """
    return _observe_calls(backend.ops.nn, "sparse_categorical_crossentropy", observer)


def observe_variable_initialization(observer: Observer) -> AbstractContextManager[None]:
    """Calls `observer(variable, initializer)` before an initializer allocates a variable."""
    return _observe_calls(keras.Variable, "_initialize_with_initializer", observer)


def override_loss_reduction(reduce: Callable[..., Tensor]) -> AbstractContextManager[None]:
    """Makes each `keras.Loss` call `reduce(values, sample_weight=, mask=, reduction=, dtype=)`."""
    return _override_calls(loss_module, "reduce_weighted_values", reduce)


def override_hinge_labels(convert: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    """Makes hinge losses call `convert(labels)`, to map a batch of 0 and 1 to -1 and 1."""
    return _override_calls(stock_losses, "convert_binary_labels_to_hinge", convert)


def override_batch_moments(compute: Callable[..., Any]) -> AbstractContextManager[None]:
    """Makes BatchNorm get a batch's mean and variance from `compute(layer, inputs, mask)`."""
    return _override_calls(keras.layers.BatchNormalization, "_moments", compute)


@contextmanager
def disable_cudnn_kernels() -> Iterator[None]:
    """Makes LSTMs and attention on the JAX backend use ordinary operations, also on a GPU."""
    with (
        _override_calls(backend.rnn, "cudnn_ok", lambda *args, **kwargs: False),
        _override_calls(backend.ops.nn, "_can_use_flash_attention", lambda *args, **kwargs: False),
    ):
        yield


def _observe_calls(owner: Any, name: str, observer: Observer) -> AbstractContextManager[None]:
    function, _ = _install_hook(owner, name)

    def call_with_observer(*args: Any, **kwargs: Any) -> Any:
        observer(*args, **kwargs)
        return function(*args, **kwargs)

    return _override_calls(owner, name, call_with_observer)


@contextmanager
def _override_calls(owner: Any, name: str, override: Callable[..., Any]) -> Iterator[None]:
    _, implementation = _install_hook(owner, name)
    token = implementation.set(override)
    try:
        yield
    finally:
        implementation.reset(token)


@cache
def _install_hook(owner: Any, name: str) -> tuple[Callable[..., Any], ContextVar[Any]]:
    """Wraps `owner.name` permanently, since restoring it would race with other threads.

    Returns the original function, and the variable that selects what the wrapper calls.
    """
    function = getattr(owner, name)
    implementation = ContextVar(name, default=function)

    @wraps(function)
    def call_implementation(*args: Any, **kwargs: Any) -> Any:
        return implementation.get()(*args, **kwargs)

    setattr(owner, name, call_implementation)
    return function, implementation


# Optimizers.


@contextmanager
def allow_tensor_learning_rates() -> Iterator[None]:
    """Lets an optimizer take a tensor as `learning_rate`, as TFF programs do. Keras 3 refuses."""
    initialize = BaseOptimizer.__init__

    @wraps(initialize)
    def initialize_optimizer(self: Any, learning_rate: Any, *args: Any, **kwargs: Any) -> None:
        is_tensor = keras.ops.is_tensor(learning_rate)
        initialize(self, 0.0 if is_tensor else learning_rate, *args, **kwargs)
        if is_tensor:
            self.learning_rate = keras.ops.cast(learning_rate, self.learning_rate.dtype)

    BaseOptimizer.__init__ = initialize_optimizer
    try:
        yield
    finally:
        BaseOptimizer.__init__ = initialize
