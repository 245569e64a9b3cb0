"""The files of a trained model, in a run's directory or a logged model. It imports no Keras."""

from pathlib import Path
from typing import Any

from fedexp.core.errors import UsageError
from fedexp.experiment.config.record_file import parse_versioned_json

MODEL_FILE = "model.keras"
WEIGHTS_FILE = "model.weights.h5"
CODE_ARCHIVE_FILE = "model_code.zip"
PREPROCESSING_FILE = "preprocessing.json"
PERSONAL_MODELS_FILE = "personal.npz"
MODEL_FILES = (
    MODEL_FILE,
    WEIGHTS_FILE,
    CODE_ARCHIVE_FILE,
    PREPROCESSING_FILE,
    PERSONAL_MODELS_FILE,
)
PREPROCESSING_FORMAT = 2
# `preprocessing.json` has the key `backend` only for a model that was trained on another one.
DEFAULT_MODEL_BACKEND = "tensorflow"


def read_preprocessing(directory: Path) -> dict[str, Any]:
    """Returns the contents of `preprocessing.json` in `directory`.

    Raises:
        UsageError: If the file is missing, unreadable or in a newer format.
    """
    if not (path := directory / PREPROCESSING_FILE).is_file():
        raise UsageError(
            f"{directory} is not the directory of a run with a model: it has no {path.name}."
        )
    return parse_versioned_json(path, path.read_bytes(), PREPROCESSING_FORMAT)


def read_model_backend(directory: Path) -> str:
    """Returns the name of the backend that trained the model in `directory`."""
    return str(read_preprocessing(directory).get("backend", DEFAULT_MODEL_BACKEND))
