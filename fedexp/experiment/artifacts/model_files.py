"""Writes a run's trained model, and loads it for prediction.

Keras cannot load a `Lambda`, or a class of the user's own, from its file alone. Such a model is
built again by the user's function, and then takes the saved weights.
"""

import json
import sys
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from omegaconf import OmegaConf

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.preprocessing.batch_transforms import apply_transforms
from fedexp.data.preprocessing.encoder import Encoder
from fedexp.data.preprocessing.transform_config import TransformStep
from fedexp.experiment.artifacts import model_code
from fedexp.experiment.artifacts.model_layout import (
    CODE_ARCHIVE_FILE,
    MODEL_FILE,
    WEIGHTS_FILE,
    read_preprocessing,
)
from fedexp.experiment.build.networks import derive_model_seed
from fedexp.experiment.config.interpolation import resolve_config
from fedexp.experiment.config.record_file import RECORD_FILE
from fedexp.experiment.config.resolved_config import Component, Config, to_providers
from fedexp.experiment.storage.disk_space import check_free_space
from fedexp.experiment.storage.migrations import migrate_identity
from fedexp.experiment.storage.stored_runs import load_saved_config
from fedexp.learning.models import model_loading
from fedexp.learning.models.keras_adapter import create_sample_batch

if TYPE_CHECKING:
    from fedexp.experiment.build.experiment import Experiment

_HDF5_OVERHEAD_BYTES = 2**20
_PROBE_ROW_COUNT, _MAX_PROBE_VALUES = 8, 256


def write_model(directory: Path, network: Any, experiment: "Experiment") -> None:
    """Saves `network` in `directory`, with the user's code if Keras cannot load it without."""
    try:
        network.save(directory / MODEL_FILE)
        with zipfile.ZipFile(directory / MODEL_FILE) as archive:
            serialized = json.loads(archive.read("config.json"))
        needs_code = _has_custom_object(serialized)
    except (NotImplementedError, TypeError, ValueError):  # such as a subclass without get_config
        (directory / MODEL_FILE).unlink(missing_ok=True)
        weight_bytes = sum(weight.nbytes for weight in network.get_weights())
        check_free_space(directory, weight_bytes + _HDF5_OVERHEAD_BYTES)
        network.save_weights(directory / WEIGHTS_FILE)
        print(
            f"Keras cannot serialize this model, so its weights are in {WEIGHTS_FILE}.",
            file=sys.stderr,
        )
        needs_code = True
    if needs_code and experiment.config.user_targets:
        sample = create_sample_batch(experiment.batch_type)["x"]
        manifest = _create_manifest(experiment.config, experiment.model_arguments, sample)
        outputs = _compute_probe_outputs(network, manifest)
        if np.array_equal(outputs, _compute_probe_outputs(network, manifest), equal_nan=True):
            manifest["probe_outputs"] = outputs.tolist()  # unless it is random, as MC dropout is
        model_code.write_code_archive(directory, manifest, experiment.config.project_directory)


def load_trained_model(run_directory: Path) -> Any:
    """Returns the Keras model in `run_directory`, uncompiled."""
    if (run_directory / CODE_ARCHIVE_FILE).exists():
        return _rebuild_from_archive(run_directory)
    try:
        return model_loading.load_model(run_directory / MODEL_FILE, compile=False)
    except UsageError:
        if not (run_directory / RECORD_FILE).exists():
            raise
    return _rebuild_model(run_directory, _recover_manifest(run_directory))


def _rebuild_from_archive(run_directory: Path) -> Any:
    """Rebuilds the model with the archived modules, or else with those in the working directory.

    The latter can read files beside them. They are tried only if probe outputs can verify them.
    """
    manifest, errors = model_code.read_manifest(run_directory), []
    extracted = model_code.extract_archive(run_directory)
    for root in [extracted, Path.cwd()] if "probe_outputs" in manifest else [extracted]:
        try:
            with model_code.import_targets(root, manifest):
                return _rebuild_model(run_directory, manifest)
        except Exception as error:
            errors.append(error)
    reasons = "; ".join(dict.fromkeys(map(str, errors)))
    raise UsageError(
        f"Keras cannot load the model of {run_directory} without calling {manifest['targets'][0]} "
        f"again, which failed: {reasons}\nThat function needs the environment variables and the "
        "files that it had in training, and must draw any random constants from `seed`."
    ) from errors[0]


def _compute_probe_outputs(network: Any, manifest: dict[str, Any]) -> Array:
    """Returns a subset of the outputs on fixed synthetic rows, which reveal no client's data."""
    rng, dtypes = np.random.default_rng(0), manifest["input_dtypes"]

    def create_rows(dtype: str, shape: Sequence[int]) -> Array:
        rows = rng.normal(size=(_PROBE_ROW_COUNT, *shape))
        return np.asarray(rows if "float" in dtype else rows > 0, dtype)

    shapes = _restore_tuples(manifest["arguments"]["input_shape"])
    rows = keras.tree.map_structure_up_to(dtypes, create_rows, dtypes, shapes)
    outputs = keras.tree.flatten(network(rows, training=False))
    values = np.concatenate([np.ravel(output).astype(np.float64) for output in outputs])
    return values[:: 1 + len(values) // _MAX_PROBE_VALUES]


def _has_custom_object(serialized: Any) -> bool:
    """Whether a serialized model names anything outside Keras, except its loss and metrics."""
    if isinstance(serialized, list):
        return any(map(_has_custom_object, serialized))
    if not isinstance(serialized, dict):
        return False
    class_name = str(serialized.get("class_name", "__"))
    package = str(serialized.get("module")).partition(".")[0]
    if class_name == "__lambda__" or not (class_name.startswith("__") or package == "keras"):
        return True
    return any(_has_custom_object(v) for k, v in serialized.items() if k != "compile_config")


def _create_manifest(config: Config, arguments: Mapping[str, Any], sample: Any) -> dict[str, Any]:
    """Returns the inputs of `_rebuild_model`. `sample` is a batch of the model's inputs."""
    model, stored = config["model"], config.to_yaml_values()
    return {
        # The classes of a .keras file may be registered by the module of any target.
        "targets": [model.target] if model.is_custom else config.user_targets,
        "config": {key: stored[key] for key in ("model", "seed", "precision")},
        "arguments": dict(arguments),
        "input_dtypes": keras.tree.map_structure(lambda column: column.dtype.name, sample),
    }


def _recover_manifest(run_directory: Path) -> dict[str, Any]:
    """Derives the manifest of a run without a code archive, such as a run of release 0.1.0."""
    config, record = load_saved_config(run_directory, [])
    digests = config.code_digests
    recorded = migrate_identity(record.identity, record.format, digests)
    if changed := [name for name, digest in digests.items() if recorded.get(name) != digest]:
        raise UsageError(f"The model needs the run's own code, but {changed[0]} has changed.")
    preprocessing = read_preprocessing(run_directory)
    tokens = Encoder.from_json(preprocessing["encoder"]).token_encoder
    rows = np.zeros((2, *preprocessing["row_shape"]), np.int32 if tokens else np.float32)
    sample = np.asarray(
        apply_transforms([TransformStep(*step) for step in preprocessing["transforms"]], rows)
    )
    columns = [name or "" for name, *_ in preprocessing["outputs"]]
    label_size = sum(name.startswith("prediction/") for name in columns)
    arguments = {
        "input_shape": sample.shape[1:],
        "label_shape": (label_size,) if label_size else (),
        "classes": sum(name.startswith("probability/") for name in columns) or None,
        "vocabulary": tokens.vocabulary_size if tokens else None,
    }
    return _create_manifest(config, arguments, sample)


def _rebuild_model(run_directory: Path, manifest: dict[str, Any]) -> Any:
    """Calls the user's model function as in training, and loads the trained weights into it."""
    config = OmegaConf.create(manifest["config"])
    if "_target_" not in config.model:
        return model_loading.load_model(run_directory / MODEL_FILE, compile=False)
    settings, _ = resolve_config(config.model)
    component = Component("model", None, settings.pop("_target_"), settings)
    arguments = {name: _restore_tuples(value) for name, value in manifest["arguments"].items()}
    # As in training, for the constants that the function draws.
    keras.utils.set_random_seed(derive_model_seed(config.seed))
    network = component.build(**to_providers(arguments | {"seed": config.seed}))
    _compute_probe_outputs(network, manifest)  # builds a subclass's layers
    if config.precision == "mixed_bfloat16":
        model_loading.set_precision(network, config.precision)
    path = run_directory / (WEIGHTS_FILE if (run_directory / WEIGHTS_FILE).exists() else MODEL_FILE)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
            network.load_weights(path)
    except (ValueError, OSError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} does not fit {component.target}: {error}"[:600]) from error
    if expected := manifest.get("probe_outputs"):
        tolerance = 5e-2 if config.precision == "mixed_bfloat16" else 1e-4
        scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max()
        actual = _compute_probe_outputs(network, manifest)
        if not np.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True):
            raise UsageError("its model's outputs differ from those of the trained model.")
    return network


def _restore_tuples(value: Any) -> Any:
    """Converts the lists in `value` to tuples, since JSON stores a shape as a list."""
    if isinstance(value, dict):
        return {key: _restore_tuples(member) for key, member in value.items()}
    return tuple(map(_restore_tuples, value)) if isinstance(value, list) else value
