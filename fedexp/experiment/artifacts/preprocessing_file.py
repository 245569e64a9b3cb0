"""Writes `preprocessing.json`: how raw rows become a model's inputs, and its outputs' meaning."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import keras
import numpy as np

from fedexp.core.backend import get_backend_name
from fedexp.data.population import Population
from fedexp.data.preprocessing.feature_encodings import ArrayEncoder
from fedexp.experiment.artifacts.model_layout import (
    DEFAULT_MODEL_BACKEND,
    PREPROCESSING_FILE,
    PREPROCESSING_FORMAT,
)
from fedexp.experiment.artifacts.prediction import decode_outputs
from fedexp.experiment.build.experiment import Experiment
from fedexp.experiment.config.resolved_config import Config
from fedexp.experiment.storage.atomic_files import write_text
from fedexp.learning.models.keras_adapter import create_sample_batch

_Specs = list[list[Any]]  # [name, dtype, shape] of each input or output; a column has no shape


def write_preprocessing(directory: Path, experiment: Experiment) -> None:
    """Writes the file for the model of `experiment` to `directory`."""
    config, population, model = experiment.config, experiment.population, experiment.model
    assert population is not None
    assert model is not None
    x = create_sample_batch(experiment.batch_type)["x"]
    output = model.keras(x)
    if incompatibility := _find_raw_input_incompatibility(config, population, x, output):
        inputs, outputs = _describe_tensors(x), _describe_tensors(output)
    else:
        columns = decode_outputs(np.asarray(output), model.task, population.encoder)
        inputs = _describe_raw_inputs(population)
        outputs = [
            [name, "string" if column.dtype.kind == "U" else "double", None]
            for name, column in columns.items()
        ]
    table_settings = config["dataset"].settings if config["dataset"].traits.is_tabular else {}
    contents: dict[str, Any] = {
        "format": PREPROCESSING_FORMAT,
        "obstacle": incompatibility,
        "inputs": inputs,
        "outputs": outputs,
        "encoder": population.encoder.to_json(),
        "row_shape": population.train.features.shape[1:],
        "transforms": experiment.steps,
        "task": asdict(model.task),
        "has_shared_model": not (experiment.recipe and experiment.recipe.weights),
        "sheet": table_settings.get("sheet"),
        "encoding": table_settings.get("encoding", "utf-8"),
    }
    if get_backend_name() != DEFAULT_MODEL_BACKEND:
        contents["backend"] = get_backend_name()
    if experiment.accountant:
        for parser_spec in contents["encoder"]["readings"].values():
            if "unit" in parser_spec:
                parser_spec["unit"] = ""  # text from the clients' cells, which no noise protects
    write_text(directory / PREPROCESSING_FILE, json.dumps(contents, indent=1) + "\n")


def _find_raw_input_incompatibility(
    config: Config, population: Population, x: Any, output: Any
) -> str | None:
    """Returns the reason why the model cannot predict on raw rows, if there is one."""
    tokens = population.encoder.token_encoder
    if tokens and tokens.predicts_next:
        return "it predicts the next token of a text"
    if keras.tree.is_nested(x) or keras.tree.is_nested(output):
        return "it has several inputs or outputs"
    return "it was trained with a custom composition" if config["composition"].is_custom else None


def _describe_raw_inputs(population: Population) -> _Specs:
    """Describes one tensor for array or image data, or else the feature columns of a table."""
    encoder, features = population.encoder, population.train.features
    if len(encoder.features) == 1 and isinstance(feature := encoder.features[0], ArrayEncoder):
        dtype = encoder.get_pixel_dtype(feature.column) if feature.is_image else features.dtype
        return [[None, np.dtype(dtype).name, [-1, *features.shape[1:]]]]
    return [
        [column["header"], None, None]
        for column in population.report["columns"]
        if column["name"] in encoder.parser_specs
    ]


def _describe_tensors(value: Any) -> _Specs:
    """Describes a tensor, or each member of a dict by its key, or of a list by its index."""
    if not keras.tree.is_nested(value):
        return [[None, keras.backend.standardize_dtype(value.dtype), [-1, *value.shape[1:]]]]
    members = value.items() if isinstance(value, dict) else enumerate(value)
    return [[str(name), *_describe_tensors(tensor)[0][1:]] for name, tensor in members]
