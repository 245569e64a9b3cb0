"""Decides how the data must be encoded for a user's model, from its task and its own scaling."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.dataset import flatten_columns
from fedexp.data.population import Population
from fedexp.data.preprocessing.encoder import Encoder
from fedexp.data.preprocessing.feature_encodings import ArrayEncoder, NumericEncoder
from fedexp.data.preprocessing.label_encoding import (
    ModelEncoding,
    assign_class_indices,
    parse_class_values,
)
from fedexp.data.preprocessing.transform_config import TransformStep
from fedexp.learning.models.inference_graph import InferenceGraph
from fedexp.learning.models.task import Task

# Pixels in [0, 1] that a model shrinks or shifts this much were meant to be in [0, 255].
_MAX_RESCALING_GAIN, _MIN_PIXEL_OFFSET = 0.1, 20.0
_PROBE_ROW_COUNT = 64
_MAX_MATCHED_COLUMNS = 2000


def choose_encoding(
    network: Any,
    task: Task,
    sample: Mapping[str, Any],
    population: Population,
    steps: Sequence[TransformStep],
) -> ModelEncoding:
    """Returns the encoding of inputs and labels that `network` and its `task` require.

    For a table, the choice reads the encoder and no row, so it is as private as the encoder is.

    Args:
        network: The user's Keras model.
        task: The task that the model's loss defines.
        sample: A batch of the type that the model receives.
        population: The data in the default encoding.
        steps: The fitted transforms.
    """
    graph = InferenceGraph(network, sample["x"])
    raw_inputs = _find_raw_inputs(graph, sample, population.encoder)
    for step in steps if raw_inputs else ():
        if step.name in ("normalize", "standardize"):
            raise UsageError(
                f"{network.name} rescales its own input, so the transform {step.name} would scale "
                "it twice. Remove it from composition.transforms, or remove the model's scaling."
            )
    encoding = ModelEncoding(raw_inputs=raw_inputs)
    if not has_stored_labels(sample, population):
        return encoding
    encoder = population.encoder
    if population.has_image_labels and task.label_encoding in ("indicators", "values"):
        needs_unit_range = task.is_classification or graph.output_activation == "sigmoid"
        follows_input = task.kind == "regression" and not raw_inputs
        return replace(encoding, labels="pixels") if needs_unit_range or follows_input else encoding
    if task.label_encoding == "indices":
        return _choose_class_encoding(encoding, task, encoder)
    if encoder.label_encoder:
        is_scalable = task.is_shift_invariant and graph.output_activation == "linear"
        return encoding if is_scalable else replace(encoding, labels="values")
    if task.output_kind == "margins" and task.kind == "binary" and not encoder.class_names:
        labels = population.train.labels
        # Arrays of -1.0 and 1.0 become classes, so that predictions have those names.
        if labels is not None and labels.ndim == 1 and labels.min() < 0:
            return replace(encoding, labels="classes", class_count=2)
    if task.is_classification or not encoder.class_names:
        return encoding
    if parse_class_values(encoder.class_names):
        return replace(encoding, labels="values")
    if task.kind == "regression" and len(encoder.class_names) > 2:
        raise UsageError(
            f"{network.name} has a regression loss, but the label has {len(encoder.class_names):,} "
            f"classes that are not integers, such as '{encoder.class_names[0]}'. Use a "
            "classification loss, or give the label numeric values."
        )
    return encoding


def has_stored_labels(sample: Mapping[str, Any], population: Population) -> bool:
    """Whether the labels of `sample` have the stored type, which a composition may change."""
    labels, stored = sample["y"], population.train.columns_by_name.get("y")
    if stored is None or keras.tree.is_nested(labels):
        return False
    return bool((labels.dtype, labels.shape[1:]) == (stored.dtype, stored.shape[1:]))


def _choose_class_encoding(encoding: ModelEncoding, task: Task, encoder: Encoder) -> ModelEncoding:
    """Returns `encoding`, changed if the default class indices are not those of `task`."""
    values, ignore_class = parse_class_values(encoder.class_names or ()), task.ignore_class
    if task.stock_loss_name is None:
        # A one-hot encoding inside a custom loss also drops -1, so the probe is inconclusive.
        has_extra_class = values and len(values) > task.output_count and min(values) < 0
        ignore_class = min(values or ()) if has_extra_class else 0 if ignore_class == 0 else None
    class_encoding = replace(
        encoding, labels="classes", class_count=task.output_count, ignore_class=ignore_class
    )
    if not encoder.class_names:
        return class_encoding if encoder.label_encoder else encoding
    indices, _ = assign_class_indices(encoder.class_names, class_encoding, has_known_order=False)
    return encoding if indices == list(range(len(indices))) else class_encoding


def _find_raw_inputs(
    graph: InferenceGraph, sample: Mapping[str, Any], encoder: Encoder
) -> tuple[str, ...]:
    """Returns the columns that the model scales itself, and so must receive unscaled."""
    tensors = keras.tree.flatten(sample["x"])
    inputs = flatten_columns({"x": sample["x"]})
    raw_inputs = []
    for feature in encoder.features:
        if isinstance(feature, ArrayEncoder) and feature.is_image:
            images = tensors[0] if len(tensors) == 1 else inputs.get(feature.column)
            indices = [index for index, tensor in enumerate(tensors) if tensor is images]
            if indices and _rescales_pixels(graph, indices[0], tensors[indices[0]].shape[1:]):
                raw_inputs.append(feature.column)
    numeric_features = [
        feature
        for feature in encoder.features
        if isinstance(feature, NumericEncoder) and not feature.is_date
    ]
    if (
        numeric_features
        and len(tensors) == 1
        and _rescales_numbers(graph, tensors[0], numeric_features, encoder)
    ):
        raw_inputs += [feature.column for feature in numeric_features]
    return tuple(raw_inputs)


def _rescales_pixels(graph: InferenceGraph, input_index: int, shape: Sequence[int]) -> bool:
    """Whether the model's preprocessing of input `input_index` expects pixels in [0, 255]."""
    # A dark and a bright image, whose difference survives pooling and has no constant offset.
    pixels = np.random.default_rng(0).uniform(0, 0.5, (2, *shape))
    pixels[1] += 0.5
    scaled, raw = (graph.preprocess_input(input_index, pixels * scale) for scale in (1, 255))
    input_contrast, scaled_contrast, raw_contrast = (
        np.abs(images[1] - images[0]).mean() for images in (pixels, scaled, raw)
    )
    is_linear = raw_contrast > 100 * scaled_contrast
    is_shrunk = scaled_contrast < _MAX_RESCALING_GAIN * input_contrast
    return bool(is_linear and (is_shrunk or scaled.mean() < -_MIN_PIXEL_OFFSET))


def _rescales_numbers(
    graph: InferenceGraph, sample: Array, features: Sequence[NumericEncoder], encoder: Encoder
) -> bool:
    """Whether the model's own preprocessing suits the raw numbers better than standardised ones."""
    standardized = np.random.default_rng(0).normal(size=(_PROBE_ROW_COUNT, sample[0].size))
    standardized = (standardized - standardized.mean(axis=0)) / standardized.std(axis=0)
    names, raw = encoder.get_feature_names(sample[0].size), standardized.copy()
    indices = {name: index for index, name in enumerate(names)}
    for feature in features:
        if (index := indices.get(feature.column)) is not None:
            raw[:, index] = raw[:, index] * feature.deviation + feature.mean

    def preprocess_rows(rows: Array) -> Array:
        return graph.preprocess_input(0, rows.reshape(-1, *sample.shape[1:]))

    output = preprocess_rows(standardized)
    if not np.isfinite(output).all():  # such as a logarithm of positive values
        return bool(np.isfinite(preprocess_rows(np.abs(raw))).all())
    if output.shape == standardized.shape and len(names) <= _MAX_MATCHED_COLUMNS:
        _check_column_order(standardized, output, features, indices)
    raw_mismatch, standardized_mismatch = (
        _measure_mismatch(rows.mean(axis=0), rows.std(axis=0)).sum()
        for rows in (preprocess_rows(raw), output)
    )
    return bool(raw_mismatch < standardized_mismatch - 0.05)


def _measure_mismatch(means: Array, deviations: Array) -> Array:
    """Returns each column's distance from mean 0 and standard deviation 1."""
    return np.asarray(np.abs(np.log(np.maximum(deviations, 1e-12))) + np.log1p(np.abs(means)))


def _check_column_order(
    standardized: Array,
    output: Array,
    features: Sequence[NumericEncoder],
    indices: Mapping[str, int],
) -> None:
    """Raises if the model standardises the raw columns, but expects them in another order.

    `output` is the model's preprocessing of `standardized`.
    """
    offsets, gains = output.mean(axis=0), output.std(axis=0)
    features = [feature for feature in features if feature.column in indices]
    if not (features and np.allclose(output, standardized * gains + offsets, rtol=1e-3, atol=1e-4)):
        return
    means, deviations = np.array([(f.mean, f.deviation) for f in features]).T[..., None]
    mismatches = _measure_mismatch(means * gains + offsets, deviations * gains)
    current_indices = [indices[feature.column] for feature in features]
    raw_mismatch = mismatches[np.arange(len(features)), current_indices].sum()
    current_mismatch = min(raw_mismatch, _measure_mismatch(offsets, gains)[current_indices].sum())
    if current_mismatch < 2:
        return
    from scipy.optimize import linear_sum_assignment

    rows, best_indices = linear_sum_assignment(mismatches)
    if mismatches[rows, best_indices].sum() < 0.25 * current_mismatch:
        order = ", ".join(features[row].column for row in np.argsort(best_indices))
        raise UsageError(
            f"The model's input scaling fits the numeric columns in the order {order[:500]}, "
            "but the model receives them in another order. List the features in the model's "
            "order in dataset.features; by default they are sorted by name."
        )
