"""Applies a run's model, and the preprocessing that was fitted for it, to raw rows."""

from collections.abc import Mapping
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

import keras
import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.dataset import Examples
from fedexp.data.preprocessing.batch_transforms import apply_transforms
from fedexp.data.preprocessing.encoder import Encoder
from fedexp.data.preprocessing.transform_config import TransformStep
from fedexp.experiment.artifacts.model_files import load_trained_model
from fedexp.experiment.artifacts.model_layout import read_preprocessing
from fedexp.experiment.artifacts.personal_models import load_personal_weights
from fedexp.learning.models import model_loading
from fedexp.learning.models.task import Task

_BATCH_SIZE = 1024


def predict(run: str | PathLike[str], rows: Any, client: str | None = None) -> Any:
    """Predicts on raw rows with the model of a finished run.

    It uses this process's backend, which `fedexp.set_backend` selects.

    Args:
        run: The run's directory, such as `result.folder`.
        rows: A path, a DataFrame, a list of texts or an array, in the training data's format.
        client: The id of the client whose model to use, after a personal algorithm.

    Returns:
        A DataFrame with a `prediction` for each row and, for a classifier, each class's
        probability.

    Raises:
        UsageError: If `run` has no model, if `rows` do not match the training data, or if `client`
            has no model.
    """
    return Predictor(Path(run)).predict_rows(rows, client)


class Predictor:
    """The model and the preprocessing in `directory`.

    Attributes:
        raw_input_incompatibility: The reason why the model takes no raw rows, if there is one.
        get_network: Returns the Keras model of a client id, or the shared one for `None`.
    """

    def __init__(self, directory: Path) -> None:
        self._directory, self._preprocessing = directory, read_preprocessing(directory)
        self.raw_input_incompatibility: str | None = self._preprocessing["obstacle"]
        self.get_network = lru_cache(1)(self._load_network)

    def predict_rows(self, rows: Any, client: str | None) -> Any:
        """Returns the DataFrame that `predict` describes."""
        import pandas as pd

        from fedexp.data.readers.unlabelled import read_unlabelled

        if reason := self.raw_input_incompatibility:
            raise UsageError(f"The model takes no raw rows, since {reason}. Use model.keras.")
        preprocessing = self._preprocessing
        encoder = Encoder.from_json(preprocessing["encoder"])
        raw_rows, source_columns = read_unlabelled(
            rows, encoder, preprocessing["encoding"], preprocessing["sheet"]
        )
        if not len(raw_rows):
            raise UsageError("There are no rows to predict for.")
        network = self.get_network(client)
        chunks = encoder.encode(Examples(raw_rows, np.zeros(len(raw_rows))), by_value=True)
        output = np.concatenate([self._compute_outputs(network, chunk["x"]) for chunk in chunks])
        columns = decode_outputs(output, _read_task(preprocessing, output), encoder)
        index = rows.index if isinstance(rows, pd.DataFrame) else None
        return pd.DataFrame(source_columns | columns, index)

    def _compute_outputs(self, network: Any, x: Array) -> Array:
        """Applies the transforms and `network` to the encoded rows `x`, in batches."""
        row_shape = self._preprocessing["row_shape"]
        if np.squeeze(x[0]).shape != tuple(size for size in row_shape if size != 1):
            raise UsageError(f"The model takes rows of the shape {row_shape}, not {x.shape[1:]}.")
        steps = [TransformStep(*step) for step in self._preprocessing["transforms"]]
        batches = np.split(x.reshape(-1, *row_shape), range(_BATCH_SIZE, len(x), _BATCH_SIZE))
        inputs = (apply_transforms(steps, keras.ops.convert_to_tensor(batch)) for batch in batches)
        return np.concatenate([np.asarray(network(batch)) for batch in inputs])

    def _load_network(self, client: str | None) -> Any:
        network = load_trained_model(self._directory)
        has_shared_model = self._preprocessing["has_shared_model"]
        load_personal_weights(network, self._directory, client, has_shared_model)
        return network


def decode_outputs(output: Array, task: Task, encoder: Encoder) -> dict[str, Any]:
    """Converts the model's `output` to prediction columns, in class names or the label's units."""
    scores = output  # a probability may be clipped or saturated, which would make ties
    if task.is_classification and task.output_kind != "margins":
        output = _compute_probabilities(output, task)
    if task.kind not in ("binary", "multiclass") or task.is_per_token:
        output = output.reshape(len(output), -1)
        if encoder.label_encoder:
            output = (
                output.astype(np.float64) * encoder.label_encoder.deviation
                + encoder.label_encoder.mean
            )
        return {
            f"prediction/{i}" if output.shape[1] > 1 else "prediction": column
            for i, column in enumerate(output.T)
        }
    is_margin = task.output_kind == "margins"
    if task.label_encoding == "indicators":
        positive = np.ravel(output)
        scores = output = np.stack([-positive if is_margin else 1 - positive, positive], axis=1)
    names = [*(encoder.class_names or ())][: output.shape[1]]
    unnamed = map(str, range(len(names), output.shape[1]))
    names += [f"output_{name}" if name in names else name for name in unnamed]
    prefix = "score" if is_margin else "probability"
    columns = {f"{prefix}/{name}": output[:, index] for index, name in enumerate(names)}
    return {"prediction": np.array(names)[scores.argmax(axis=1)], **columns}


def _compute_probabilities(output: Array, task: Task) -> Array:
    is_logit = task.output_kind == "logits"
    if task.label_encoding == "indicators":
        return np.asarray(keras.ops.sigmoid(output)) if is_logit else output
    if is_logit:
        return np.asarray(keras.ops.softmax(output, task.class_axis))
    if np.allclose(output.sum(axis=task.class_axis), 1, atol=1e-3) and output.min() >= 0:
        return output
    output = np.maximum(output, 1e-7)  # a cross-entropy normalises such outputs in this way
    return np.asarray(output / output.sum(axis=task.class_axis, keepdims=True))


def _read_task(preprocessing: Mapping[str, Any], output: Array) -> Task:
    """Returns the stored task. Format 1 has only the key `output`, from which it is derived."""
    if "task" in preprocessing:
        return Task(**preprocessing["task"])
    output_kind = preprocessing["output"]
    if output_kind in ("class", "one-hot") and output.ndim == 2:
        is_normalized = model_loading.are_probabilities(output)
        return Task("multiclass", "probabilities" if is_normalized else "logits", "indices")
    if output_kind in ("logit", "probability") and output.ndim <= 2 and output[0].size == 1:
        return Task("binary", "logits" if output_kind == "logit" else "probabilities", "indicators")
    return Task()
