"""A run's model as an MLflow `pyfunc`, with fedexp as a wheel.

Logged models name this module as their loader, so it cannot move. Saving imports no Keras.
"""

import shutil
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from fedexp.core.backend import find_conflicting_backend, set_backend
from fedexp.experiment.artifacts.model_code import read_manifest
from fedexp.experiment.artifacts.model_layout import (
    CODE_ARCHIVE_FILE,
    DEFAULT_MODEL_BACKEND,
    MODEL_FILES,
    PERSONAL_MODELS_FILE,
    read_model_backend,
    read_preprocessing,
)
from fedexp.experiment.artifacts.model_wheel import WHEEL_NAME, build_wheel


def save_pyfunc(run_directory: Path, output_directory: Path, *, is_private: bool) -> Path:
    """Saves the model in `run_directory` as an MLflow model, and returns that model's directory.

    Args:
        run_directory: The directory of a finished run.
        output_directory: An empty directory to write into.
        is_private: Whether to omit the clients' personal weights, which no noise protects.
    """
    import mlflow.pyfunc
    from mlflow.models import Model

    data_directory, model_directory = output_directory / "run", output_directory / "model"
    data_directory.mkdir()
    for name in MODEL_FILES:
        if (run_directory / name).exists() and not (is_private and name == PERSONAL_MODELS_FILE):
            shutil.copy(run_directory / name, data_directory)
    mlflow.pyfunc.save_model(
        model_directory,
        loader_module=__name__,
        data_path=str(data_directory),
        mlflow_model=Model(signature=_build_signature(data_directory)),
        # MLflow installs from the model's directory, so the relative path resolves.
        pip_requirements=[f"wheels/{WHEEL_NAME}", *_list_requirements(data_directory)],
    )
    (wheel_directory := model_directory / "wheels").mkdir()
    (wheel_directory / WHEEL_NAME).write_bytes(build_wheel())
    return model_directory


def _list_requirements(data_directory: Path) -> list[str]:
    """Pins the libraries that affect predictions, and those that the user's code imports."""
    libraries = (read_model_backend(data_directory), "keras", "numpy")
    requirements = [f"{name}=={version(name)}" for name in libraries]
    if (data_directory / CODE_ARCHIVE_FILE).exists():
        requirements += read_manifest(data_directory)["requirements"]
    return list(dict.fromkeys(requirements))


def _build_signature(data_directory: Path) -> Any:
    """Returns the model's signature. A table's columns take any type, since fedexp parses them."""
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
    from mlflow.types.schema import AnyType

    any_type: Any = AnyType

    def build_schema(specs: Sequence[Sequence[Any]]) -> Any:
        return Schema(
            [
                ColSpec(dtype or any_type(), name)
                if shape is None
                else TensorSpec(np.dtype(dtype), shape, name)
                for name, dtype, shape in specs
            ]
        )

    preprocessing = read_preprocessing(data_directory)
    is_personal = (data_directory / PERSONAL_MODELS_FILE).exists()
    parameters: Any = ParamSchema([ParamSpec("client", "string", "")]) if is_personal else None
    inputs, outputs = build_schema(preprocessing["inputs"]), build_schema(preprocessing["outputs"])
    return ModelSignature(inputs, outputs, parameters)


class _PyfuncModel:
    """Predicts on raw rows or, for a model that takes none, on its Keras inputs."""

    def __init__(self, data_directory: Path) -> None:
        backend = read_model_backend(data_directory)
        if backend != DEFAULT_MODEL_BACKEND and find_conflicting_backend(backend) is None:
            set_backend(backend)
        from fedexp.experiment.artifacts.prediction import Predictor  # imports Keras

        self._predictor = Predictor(data_directory)

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        client = (params or {}).get("client") or None
        if self._predictor.raw_input_incompatibility:
            return self._predictor.get_network(client).predict(model_input, verbose=0)
        return self._predictor.predict_rows(model_input, client)


def _load_pyfunc(data_path: str) -> _PyfuncModel:
    """MLflow calls this function by name."""
    return _PyfuncModel(Path(data_path))
