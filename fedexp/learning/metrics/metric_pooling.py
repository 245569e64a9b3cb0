"""Wraps a Keras metric as sums over rows, after checking on a trial batch that they pool."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from fedexp.backends.keras_private_api import get_mask, set_mask
from fedexp.core.backend import get_backend, get_backend_name
from fedexp.core.errors import UsageError
from fedexp.core.model_support import get_model_support
from fedexp.core.types.values import Tensor
from fedexp.learning.metrics.metric_arguments import MetricArguments
from fedexp.learning.metrics.task_metrics import Metric

# Each takes a batch and its prediction. The second returns the arguments of `update_state`.
ArgumentBuilder = Callable[[Any, Any], MetricArguments]
_ValueBuilder = Callable[[Any, Any], tuple[Any, ...]]

_CORRELATIONS = keras.metrics.PearsonCorrelation, keras.metrics.ConcordanceCorrelation
_TRIAL_ROW_COUNT, _TRIAL_SPLIT_INDEX = 12, 3
_MAX_ERROR_LENGTH = 300
# From a column of row weights and the labels to the `sample_weight`, whose shape varies by metric.
_WEIGHT_LAYOUTS: Sequence[Callable[[Tensor, Tensor], Tensor]] = (
    lambda column, labels: column[:, 0],
    lambda column, labels: column * ops.ones_like(labels, "float32"),
)


def create_trial_batch(sample: Any, prediction: Any, has_mask: bool) -> tuple[Any, Any]:
    """Returns a batch and its prediction, with rows shaped like `sample` and `prediction`.

    Labels are randomly 0 or 1, and outputs lie between, which every built-in metric accepts.
    """
    rng = np.random.default_rng(0)

    def draw_values(template: Any, is_label: bool = False) -> Tensor:
        values = rng.uniform(0.05, 0.95, (_TRIAL_ROW_COUNT, *template.shape[1:]))
        return ops.cast(values.round() if is_label else values, template.dtype)

    batch = {"y": tree.map_structure(partial(draw_values, is_label=True), sample["y"])}
    if "weight" in sample:
        batch["weight"] = draw_values(sample["weight"])
    trial_prediction = tree.map_structure(draw_values, prediction)
    if has_mask:
        set_mask(trial_prediction, draw_values(ops.cast(get_mask(prediction), "float32")) > 0)
    return batch, trial_prediction


def build_pooled_metric(
    name: str, metric: Any, build_arguments: ArgumentBuilder, trial: tuple[Any, Any]
) -> Metric:
    """Returns the Keras `metric` as a `Metric`. `trial` is the result of `create_trial_batch`.

    Raises:
        UsageError: If it rejects the trial batch, or its value depends on how the rows are split.
    """
    with _translate_metric_errors(name):
        values, mask = build_arguments(*trial)
        metric.update_state(*values)  # creates its variables
    metric.reset_state()
    weight_layout = None if mask is None else _find_weight_layout(name, metric, values)

    def build_values(batch: Any, prediction: Any) -> tuple[Any, ...]:
        return _add_sample_weight(build_arguments(batch, prediction), weight_layout)

    if isinstance(metric, _CORRELATIONS) and tuple(values[1].shape[1:]) == (1,):
        return _build_correlation(name, isinstance(metric, _CORRELATIONS[0]), build_values)
    unscaled = _wrap_metric(name, metric, build_values)
    expected = unscaled.compute_results(unscaled.compute_sums(*trial))
    parts = [_slice_rows(trial, slice(_TRIAL_SPLIT_INDEX))]
    parts += [_slice_rows(trial, slice(_TRIAL_SPLIT_INDEX, None))]
    # A function that returns its batch's mean counts as one row, unless it is scaled by the rows.
    for pooled in (unscaled, _wrap_metric(name, metric, build_values, scales_by_rows=True)):
        sums = pooled.merge_sums(*(pooled.compute_sums(*part) for part in parts))
        if _are_close(pooled.compute_results(sums), expected):
            return pooled
    raise UsageError(
        f"The metric {name} depends on how rows are split into batches, so clients cannot be "
        "pooled. Return one value for each row, or subclass keras.Metric with variables that are "
        "sums. evaluation.metrics offers auc, f1, precision, recall, mae, rmse and r2."
    )


@contextmanager
def _translate_metric_errors(name: str) -> Iterator[None]:
    try:
        with get_backend().translate_errors():
            yield
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        raise UsageError(
            f"The metric {name} does not fit the model's output: {str(error)[:_MAX_ERROR_LENGTH]}"
        ) from error


def _add_sample_weight(arguments: MetricArguments, weight_layout: Any) -> tuple[Any, ...]:
    values, mask = arguments
    if mask is None:
        return values
    return *values, weight_layout(ops.cast(mask, "float32")[:, None], values[0])


def _find_weight_layout(name: str, metric: Any, values: Sequence[Tensor]) -> Any:
    """Returns the layout with which a weight of 0 has the same effect as removing the row."""
    pooled = _wrap_metric(name, metric, lambda values, _: values)

    def evaluate_metric(values: Sequence[Tensor]) -> dict[str, Tensor]:
        return pooled.compute_results(pooled.compute_sums(values, None))

    expected = evaluate_metric([x[_TRIAL_SPLIT_INDEX:] for x in values])
    mask = ops.arange(len(values[0])) >= _TRIAL_SPLIT_INDEX
    zeroed_values, mask = get_model_support().select_rows(values, mask)
    for layout in _WEIGHT_LAYOUTS:
        with suppress(ValueError, TypeError):
            arguments = _add_sample_weight(MetricArguments(tuple(zeroed_values), mask), layout)
            if _are_close(evaluate_metric(arguments), expected):
                return layout
    raise UsageError(
        f"The metric {name} does not exclude a row whose sample_weight is 0, which the backend "
        f"{get_backend_name()} needs to skip padding and ignored labels. Return one value for "
        "each row, apply sample_weight in update_state, or use the backend tensorflow."
    )


def _are_close(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> bool:
    return all(np.allclose(actual[k], expected[k], 1e-4, 1e-6, equal_nan=True) for k in expected)


def _slice_rows(structure: Any, rows: slice) -> Any:
    def slice_tensor(tensor: Tensor) -> Tensor:
        sliced = tensor[rows]
        if (mask := get_mask(tensor)) is not None:
            set_mask(sliced, mask[rows])
        return sliced

    return tree.map_structure(slice_tensor, structure)


def _wrap_metric(
    name: str, metric: Any, build_values: _ValueBuilder, scales_by_rows: bool = False
) -> Metric:
    """Returns a `Metric` whose sums are the variables of the Keras `metric`, in float64."""
    variables = metric.variables
    zeros = [np.zeros(variable.shape) for variable in variables]

    def create_scope(state: Sequence[Any]) -> Any:
        pairs = zip(variables, state, strict=True)
        return keras.StatelessScope([(v, ops.cast(value, v.dtype)) for v, value in pairs])

    def compute_sums(batch: Any, prediction: Any) -> list[Tensor]:
        values = build_values(batch, prediction)
        with create_scope(zeros) as scope:
            metric.update_state(*values)
        sums = [ops.cast(scope.get_current_value(variable), "float64") for variable in variables]
        if not scales_by_rows:
            return sums
        row_count = ops.cast(ops.shape(values[1])[0], "float64")
        return [total * row_count for total in sums]

    def compute_results(state: Sequence[Tensor]) -> dict[str, Tensor]:
        with create_scope(state):
            result = metric.result()
            results = result if isinstance(result, Mapping) else {name: result}
            return {key: ops.mean(ops.cast(x, "float64")) for key, x in results.items()}

    return Metric(zeros, compute_sums, compute_results)


def _build_correlation(name: str, is_pearson: bool, build_values: _ValueBuilder) -> Metric:
    """Correlates over rows. Keras correlates within a row, which is undefined for one output."""

    def compute_sums(batch: Any, prediction: Any) -> Tensor:
        values = (value for value in build_values(batch, prediction) if value is not None)
        y, x, *weight = (ops.reshape(ops.cast(value, "float64"), [-1]) for value in values)
        terms = ops.stack([ops.ones_like(y), x, y, x * x, y * y, x * y])
        return ops.sum(terms * weight[0] if weight else terms, axis=1)

    def compute_results(sums: Tensor) -> dict[str, Tensor]:
        _, x, y, xx, yy, xy = ops.unstack(sums / sums[0])
        x_variance, y_variance, covariance = xx - x * x, yy - y * y, xy - x * y
        if is_pearson:
            is_defined = (x_variance > 1e-12 * xx) & (y_variance > 1e-12 * yy)
            correlation = covariance * ops.rsqrt(x_variance * y_variance)
            return {name: ops.where(is_defined, correlation, np.nan)}
        return {name: 2 * covariance / (x_variance + y_variance + (x - y) ** 2)}

    return Metric(np.zeros(6), compute_sums, compute_results)
