"""Resolves the Keras metrics of a config and of a compiled model, and names them uniquely."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from fedexp.backends import keras_private_api
from fedexp.core.errors import UsageError, suggest_name
from fedexp.core.types.values import Tensor
from fedexp.learning.metrics.metric_arguments import (
    IDENTITY_SCALE,
    build_compiled_arguments,
    build_configured_arguments,
)
from fedexp.learning.metrics.metric_pooling import (
    ArgumentBuilder,
    build_pooled_metric,
    create_trial_batch,
)
from fedexp.learning.metrics.task_metrics import (
    CLASSIFICATION_METRICS,
    REGRESSION_METRICS,
    LabelScale,
    Metric,
)
from fedexp.learning.models.keras_adapter import Model


class _ResolvedMetric(NamedTuple):
    name: str
    keras_metric: Any
    build_arguments: ArgumentBuilder


def build_keras_metrics(
    model: Model,
    entries: Sequence[Any],
    sample: Any,
    scale: LabelScale,
    reserved_names: Sequence[str],
) -> list[Metric]:
    """Builds the metrics in `entries`, and then those that `model` was compiled with.

    Args:
        model: The model that is evaluated.
        entries: Keras metric identifiers from evaluation.metrics.
        sample: A batch.
        scale: The scaling of regression labels, which is undone for the metrics.
        reserved_names: A result with one of these names gets the prefix `keras_`.
    """
    has_compiled_metrics = keras_private_api.has_compiled_metrics(model.keras)
    if not (entries or has_compiled_metrics):
        return []
    prediction = model.keras(sample["x"], training=False)
    trial = create_trial_batch(sample, prediction, model.task.has_output_mask)
    resolved_metrics = [_resolve_entry(model, entry, scale) for entry in entries]
    if has_compiled_metrics:
        resolved_metrics += _resolve_compiled_metrics(model, sample, prediction, scale)
    used_names, metrics = set(reserved_names), []
    for resolved in resolved_metrics:
        metric, unique_names = build_pooled_metric(*resolved, trial), {}
        for key in metric.compute_results(tree.map_structure(ops.convert_to_tensor, metric.zeros)):
            base_name = f"keras_{key}" if key in reserved_names else key
            candidates = (f"{base_name}_{index}" if index else base_name for index in count())
            unique_names[key] = next(name for name in candidates if name not in used_names)
            used_names.add(unique_names[key])
        metrics.append(_rename_results(metric, unique_names))
    return metrics


def _rename_results(metric: Metric, new_names: Mapping[str, str]) -> Metric:
    def compute_results(sums: Any) -> dict[str, Tensor]:
        return {new_names[key]: value for key, value in metric.compute_results(sums).items()}

    return metric._replace(compute_results=compute_results)


def _resolve_entry(model: Model, entry: Any, scale: LabelScale) -> _ResolvedMetric:
    try:
        metric = keras.metrics.get(entry)
    except (ValueError, TypeError, KeyError) as error:
        keras_names = (name for name in dir(keras.metrics) if name[0] != "_")
        valid_names = [*CLASSIFICATION_METRICS, *REGRESSION_METRICS, *keras_names]
        hint = suggest_name(str(entry), valid_names)
        raise UsageError(
            f"evaluation.metrics has {entry!r}, which is neither a built-in metric nor a valid "
            f"Keras metric. {hint[:200]}"
        ) from error
    if isinstance(metric, keras.metrics.Metric):
        type_name = keras_private_api.to_snake_case(type(metric).__name__)
    else:
        type_name = metric.__name__
        metric = keras.metrics.MeanMetricWrapper(metric, name=type_name)
    has_explicit_name = isinstance(entry, Mapping) and entry.get("config", {}).get("name")
    # Keras numbers a default name by how many metrics the process has created so far.
    name = metric.name if has_explicit_name else re.sub(r"_\d+$", "", metric.name)
    build_arguments = partial(build_configured_arguments, model, metric, type_name, scale)
    return _ResolvedMetric(name, metric, build_arguments)


def _resolve_compiled_metrics(
    model: Model, sample: Any, prediction: Any, scale: LabelScale
) -> Iterator[_ResolvedMetric]:
    scale = scale if model.task.kind == "regression" else IDENTITY_SCALE
    labels = tree.map_structure(ops.convert_to_tensor, sample["y"])
    labels, output = model.scoring.align_for_loss(labels, prediction)
    try:
        compiled_metrics = keras_private_api.build_compiled_metrics(model.keras, labels, output)
    except (ValueError, TypeError) as error:
        raise UsageError(f"A compiled metric does not fit the model: {str(error)[:300]}") from error
    identifiers = tree.flatten(keras_private_api.get_compile_arguments(model.keras)["metrics"])
    # The string "accuracy" asks for what every classification already reports.
    skips_accuracy = "accuracy" in identifiers and model.task.is_classification
    names = set()
    for compiled in compiled_metrics:
        prefix = f"{compiled.output_name}_" if compiled.output_name else ""
        is_duplicate = compiled.is_weighted and prefix + compiled.metric.name in names
        name = prefix + "weighted_" * is_duplicate + compiled.metric.name
        names.add(name)
        if not (name == "accuracy" and skips_accuracy):
            build_arguments = partial(build_compiled_arguments, model, compiled, scale)
            yield _ResolvedMetric(name, compiled.metric, build_arguments)
