"""A Keras model as a pure function of its weights, a batch and a PRNG key."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from fedexp.backends import keras_private_api
from fedexp.backends.keras_private_api import get_direct_weights, get_mask
from fedexp.core.errors import UsageError
from fedexp.core.intrinsics.sequences import MASK
from fedexp.core.model_support import get_model_support, raise_hidden_state_error
from fedexp.core.prng import fold_in
from fedexp.core.types.definitions import Type, get_tensor_types, to_type
from fedexp.core.types.values import Tensor, infer_type, unflatten_value
from fedexp.learning.models.losses import (
    get_common_reduction,
    get_single_loss,
    overrides_compute_loss,
)
from fedexp.learning.models.padding import exclude_padding, sum_unpadded
from fedexp.learning.models.rowwise import is_rowwise
from fedexp.learning.models.scoring import Scoring, Totals
from fedexp.learning.models.task import Task
from fedexp.learning.models.task_inference import infer_task

VariableValues = list[tuple[Any, Tensor]]


class Weights(NamedTuple):
    """The weights that are sent. Frozen ones stay in the model, and seeds derive from a key.

    Attributes:
        trainable: The weights that the optimizer updates.
        statistics: The weights that training changes without a gradient, such as BatchNorm's.
    """

    trainable: tuple[Any, ...]
    statistics: tuple[Any, ...]


class ForwardResult(NamedTuple):
    """One batch's `loss` with regularizers, updated `statistics`, `totals` and `prediction`."""

    loss: Tensor
    statistics: tuple[Tensor, ...]
    totals: Totals
    prediction: Any


class Model:
    """Wraps a built and compiled Keras model.

    Args:
        model: The Keras model.
        batch_type: `<x=...,y=...>`, where each may be a struct of tensors. It may also have a
            `weight` for each row or token.
        task: The prediction task. By default, it is inferred from the model's loss.

    Attributes:
        keras: The Keras model.
        initial: Its initial `Weights`, as NumPy arrays.
        scoring: Computes the totals of a batch for `task`.

    Raises:
        UsageError: If the model cannot be trained as a pure function of its weights.
    """

    def __init__(self, model: Any, batch_type: Any, task: Task | None = None) -> None:
        self.keras = model
        self.batch_type: Any = to_type(batch_type)
        _check_trainable(model, self.batch_type)
        sample = create_sample_batch(self.batch_type)
        if tree.is_nested(sample["y"]):
            # Keras creates a variable for each output's loss at the first call.
            inputs, labels = sample["x"], sample["y"]
            keras_private_api.compute_loss(model, inputs, labels, model(inputs), None, False)
        weight_ids = set(map(id, model.non_trainable_weights))
        self._seed_variables = [v for v in model.non_trainable_variables if id(v) not in weight_ids]
        self._constant_values = [
            (variable, ops.copy(variable.value))
            for variable in (*model.non_trainable_weights, *model.metrics_variables)
        ]
        self.task = task or infer_task(model, sample)
        weight_rank = np.ndim(sample.get("weight", 0))
        self.scoring = Scoring(self.task, get_common_reduction(model), weight_rank)
        self._loss_rank = _find_loss_rank(model, self.scoring, sample)
        self._statistics, self._output_rank = self._probe_training_call()
        self.initial = Weights(*map(_to_arrays, (model.trainable_variables, self._statistics)))

    def forward(
        self,
        weights: Weights,
        batch: Mapping[str, Tensor],
        key: Tensor,
        mask: Tensor | None = None,
        *,
        training: bool,
    ) -> ForwardResult:
        """Calls the model with `weights` on `batch`, and scores the prediction.

        Args:
            weights: The values of the trainable weights and the statistics.
            batch: A value of `batch_type`.
            key: A uint64 scalar, from which the seeds of random layers derive.
            mask: True for each row that is not padding. It requires `takes_mask`.
            training: Keras's flag for dropout and BatchNorm.
        """
        values = [*zip(self.keras.trainable_variables, weights.trainable, strict=True)]
        values += zip(self._statistics, weights.statistics, strict=True)
        with keras.StatelessScope(self._complete_state(values, key), collect_losses=True) as scope:
            prediction, loss, regularization = self._compute_loss(batch, mask, training)
        row_mask = create_full_row_mask(batch) if mask is None else mask
        totals = self.scoring.compute_totals(loss, regularization, batch, prediction, row_mask)
        statistics = tuple(map(scope.get_current_value, self._statistics))
        return ForwardResult(loss, statistics, totals, prediction)

    @cached_property
    def takes_mask(self) -> bool:
        """Whether `forward` accepts a padded batch with a row mask."""
        if (masking := get_model_support().row_masking) is None:
            has_row_losses = self._output_rank <= 2 and not self.scoring.has_token_weights
            return has_row_losses and is_rowwise(self.keras)
        parameter = to_type((infer_type(self.initial), self.batch_type, np.uint64, MASK))

        def call_model(*leaves: Tensor) -> list[Any]:
            weights, batch, key, mask = unflatten_value(leaves, parameter)
            results = []
            for training in (True, False):
                forward = self.forward(weights, batch, key, mask, training=training)
                outputs = tree.flatten(forward.prediction)
                if any(output.shape[:1] != mask.shape for output in outputs):
                    raise ValueError("An output lacks a leading row axis.")
                results += [forward.loss, forward.statistics, outputs, list(map(get_mask, outputs))]
            return results

        return masking.is_padding_invariant(call_model, parameter)

    @property
    def variables(self) -> list[Any]:
        """The Keras variables, in the order of the flattened `Weights`."""
        return [*self.keras.trainable_variables, *self._statistics]

    @property
    def layers(self) -> list[Any]:
        """The layers that directly hold one of `variables`, in Keras's order."""
        variable_ids = set(map(id, self.variables))
        return [
            layer
            for layer in keras_private_api.list_layers(self.keras)
            if not variable_ids.isdisjoint(map(id, get_direct_weights(layer)))
        ]

    def create_weight_mask(self, layers: Iterable[Any]) -> Weights:
        """Returns for each weight whether one of `layers` directly holds it."""
        selected_ids = {id(variable) for layer in layers for variable in get_direct_weights(layer)}
        groups = self.keras.trainable_variables, self._statistics
        return Weights(*(tuple(id(v) in selected_ids for v in group) for group in groups))

    def clip_negative_variances(
        self, statistics: Sequence[Tensor], initial_values: Sequence[Any]
    ) -> tuple[Tensor, ...]:
        """Clips BatchNorm's moving variances at zero, since noise can make them negative.

        Args:
            statistics: The current values of all statistics, or of a subset.
            initial_values: The matching elements of `initial.statistics`, which identify them.
        """
        pairs = zip(self._statistics, self.initial.statistics, strict=True)
        variance_ids = {
            id(initial_value)
            for variable, initial_value in pairs
            if variable.name == "moving_variance"
        }
        return tuple(
            ops.relu(value) if id(initial_value) in variance_ids else value
            for initial_value, value in zip(initial_values, statistics, strict=True)
        )

    def apply_constraints(self, trainable: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Applies the layers' constraints to `trainable`, as Keras does after each step."""
        pairs = zip(self.keras.trainable_variables, trainable, strict=True)
        return tuple(v.constraint(value) if v.constraint else value for v, value in pairs)

    def to_keras(self, weights: Weights) -> Any:
        """Assigns `weights` to the Keras model, and returns that model."""
        for variable, value in zip(self.variables, tree.flatten(weights), strict=True):
            variable.assign(value)
        return self.keras

    def _complete_state(self, weight_values: VariableValues, key: Tensor) -> VariableValues:
        """Returns a value for every variable. Later entries override earlier ones."""
        seeds = [(v, _derive_seed_state(key, i)) for i, v in enumerate(self._seed_variables)]
        return [*self._constant_values, *weight_values, *seeds]

    def _compute_loss(
        self, batch: Any, mask: Tensor | None, training: bool
    ) -> tuple[Any, Tensor, Any]:
        """Returns the prediction, the loss, and its regularization term if `scoring` needs it.

        It must be called in a `keras.StatelessScope`.
        """
        model, support = self.keras, get_model_support()
        # Without `row_masking`, the model is dense, and sample weights exclude the padding.
        row_mask, weight_mask = (mask, None) if support.row_masking else (None, mask)
        # A test batch can have weights that a custom composition omits. `scoring` ignores those.
        batch_weight = batch["weight"] if "weight" in self.batch_type.names else None
        weight, regularization = _compute_sample_weight(batch_weight, weight_mask), 0.0
        with support.optimize_layers(model), support.check_indices(), exclude_padding(row_mask):
            prediction = model(batch["x"], training=training)
            labels, output = self.scoring.align_for_loss(batch["y"], prediction)
            if self._loss_rank > 1:
                weight = self._broadcast_row_weights(weight, output)
            loss = keras_private_api.compute_loss(
                model, batch["x"], labels, output, weight, training
            )
            if self.scoring.separates_regularization and not overrides_compute_loss(model):
                regularization = keras_private_api.sum_additional_losses(model)
        # With reduction=None, Keras differentiates the sum.
        return prediction, sum_unpadded(loss, row_mask) if len(loss.shape) else loss, regularization

    def _broadcast_row_weights(self, weight: Tensor, output: Tensor) -> Tensor:
        """Repeats each row's `weight` for its tokens. Keras would align it with the last axis."""
        shape = list(ops.shape(output))
        if self._loss_rank < len(shape):
            del shape[self.task.class_axis]
        row_weights = ops.reshape(weight, [-1] + [1] * (self._loss_rank - 1))
        return ops.broadcast_to(row_weights, shape[: self._loss_rank])

    def _probe_training_call(self) -> tuple[list[Any], int]:
        """Traces a training call. Returns the weights it assigns, and the highest output rank."""
        model = self.keras
        assigned_weights: list[Any] = []
        output_ranks: list[int] = []
        untracked_paths: list[str] = []

        def call_model(key: Tensor, *leaves: Tensor) -> Tensor:
            batch = unflatten_value(leaves, self.batch_type)
            weights = (*model.trainable_variables, *model.non_trainable_weights)
            zeros = [(variable, ops.zeros(variable.shape, variable.dtype)) for variable in weights]
            with _RecordingScope(self._complete_state(zeros, key), untracked_paths) as scope:
                prediction, loss, _ = self._compute_loss(batch, None, training=True)
            assigned_weights.extend(v for v, x in zeros if scope.get_current_value(v) is not x)
            output_ranks.extend(len(output.shape) for output in tree.flatten(prediction))
            return loss

        get_model_support().check_stateless(
            model, call_model, to_type((np.uint64, self.batch_type))
        )
        if untracked_paths:
            raise_hidden_state_error(model.name, untracked_paths[0])
        _check_assigned_weights(model.name, assigned_weights)
        return assigned_weights, max(output_ranks)


class _RecordingScope(keras.StatelessScope):  # type: ignore[misc]
    """Appends to `untracked_paths` each variable that is read but has no value in `state`."""

    def __init__(self, state: VariableValues, untracked_paths: list[str]) -> None:
        super().__init__(state, collect_losses=True)
        self._untracked_paths = untracked_paths

    def get_current_value(self, variable: Any) -> Tensor | None:
        if (value := super().get_current_value(variable)) is None:
            self._untracked_paths.append(variable.path)
        return value


def create_sample_batch(batch_type: Type) -> dict[str, Any]:
    """Returns a batch of two rows of zeros, with which a model is built and checked."""
    names, leaf_types = getattr(batch_type, "names", ()), get_tensor_types(batch_type)
    if "x" not in names or any(not leaf.shape or None in leaf.shape[1:] for leaf in leaf_types):
        raise UsageError(
            f"A model needs batches of <x=...,y=...> with known row shapes, not {batch_type}."
        )
    shapes: list[Any] = [(2, *(leaf.shape or ())[1:]) for leaf in leaf_types]
    zeros = (np.zeros(shape, leaf.dtype) for shape, leaf in zip(shapes, leaf_types, strict=True))
    batch = unflatten_value(zeros, batch_type)
    return {name: batch[name] for name in names}


def create_full_row_mask(batch: Mapping[str, Any]) -> Tensor:
    """Returns the row mask of a `batch` without padding."""
    return ops.ones(ops.shape(tree.flatten(batch["y"])[0])[:1], "bool")


def _check_trainable(model: Any, batch_type: Type) -> None:
    if getattr(batch_type, "names", ()) not in (("x", "y"), ("x", "y", "weight")):
        raise UsageError(f"A model takes batches of <x=...,y=...>, not {batch_type}.")
    if type(model).train_step is not keras.Model.train_step:
        raise UsageError(
            f"{model.name} overrides train_step, which federated training would not run. "
            "Put the loss in compute_loss."
        )
    if not model.trainable_variables:
        raise UsageError(f"{model.name} has no trainable weights.")


def _check_assigned_weights(model_name: str, assigned_weights: Sequence[Any]) -> None:
    for variable in assigned_weights:
        if variable.trainable or not keras.backend.is_float_dtype(variable.dtype):
            raise UsageError(
                f"{model_name} assigns to {variable.path} in its call. Only non-trainable "
                "floating-point weights can be assigned there, since the server averages them."
            )


def _compute_sample_weight(batch_weight: Tensor | None, mask: Tensor | None) -> Tensor | None:
    if mask is None:
        return batch_weight
    # Keras divides the loss by the padded row count, so the real rows are scaled up.
    is_real = ops.cast(mask, "float32")
    padding_weight = is_real / ops.mean(is_real)
    return padding_weight if batch_weight is None else batch_weight * padding_weight


def _find_loss_rank(model: Any, scoring: Scoring, sample: Mapping[str, Any]) -> int:
    """Returns the rank of the unreduced loss if rows have weights, and otherwise 0."""
    if scoring.weight_rank != 1 or overrides_compute_loss(model):
        return 0
    prediction = model(sample["x"], training=False)
    if (loss := get_single_loss(model, sample["y"], prediction)) is None:
        return 0
    arguments = scoring.align_for_loss(ops.convert_to_tensor(sample["y"]), prediction)
    return np.ndim(loss.call(*(ops.cast(x, loss.dtype) for x in arguments)))


def _to_arrays(variables: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(np.array(variable.numpy()) for variable in variables)


def _derive_seed_state(key: Tensor, generator_index: int) -> Tensor:
    """Returns two 30-bit integers, which fit the seed dtype of every backend."""
    counters = np.array([2 * generator_index, 2 * generator_index + 1], np.uint64)
    bits = fold_in(key, ops.cast(counters, "uint64"))
    return ops.cast(bits // ops.cast(np.array(2**34, np.uint64), "uint64"), "int64")
