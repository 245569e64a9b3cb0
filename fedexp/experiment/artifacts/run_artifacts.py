"""Writes the files of a run's directory, which are also its MLflow artifacts."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from omegaconf import OmegaConf

from fedexp.core.tracing.iterative_process import IterativeProcess
from fedexp.core.types.containers import unpack_struct
from fedexp.core.types.values import Array
from fedexp.experiment.artifacts.model_files import write_model
from fedexp.experiment.artifacts.model_layout import MODEL_FILES
from fedexp.experiment.artifacts.personal_models import write_personal_models
from fedexp.experiment.artifacts.preprocessing_file import write_preprocessing
from fedexp.experiment.artifacts.result_tables import write_client_table, write_feature_table
from fedexp.experiment.build.client_states import ClientStateStore
from fedexp.experiment.build.experiment import Experiment, get_model_weights
from fedexp.experiment.build.process_builder import get_feature_names
from fedexp.experiment.config.resolved_config import Config
from fedexp.experiment.storage.atomic_files import stage_files, write_text
from fedexp.experiment.storage.results import Metrics

DESCRIPTION_FILES = ("config.yaml", "types.json", "program.txt")
RESULT_FILES = (*MODEL_FILES, "state.json", "features.csv", "clients.csv", "curves.png")
_PRIVACY_STATE_SUFFIX = ("count_noise", "denominator", "key")  # the last fields of `dp`'s state


class TrainingSnapshot(NamedTuple):
    """The state of a run after one round. `TrainingSession` describes the fields."""

    state: Any
    client_states: ClientStateStore
    client_metrics: Mapping[str, Array]
    client_scores: Mapping[str, tuple[Sequence[str], Array]]


def write_config(directory: Path, config: Config) -> None:
    write_text(directory / "config.yaml", OmegaConf.to_yaml(config.to_yaml_values()))


def write_description(directory: Path, process: IterativeProcess, types: Mapping[str, Any]) -> None:
    """Writes `types` to `types.json`, and the programs of `process` to `program.txt`."""
    write_text(directory / "types.json", json.dumps(types, indent=2) + "\n")
    programs = f"{process.initialize.program}\n\n{process.next.program}\n"
    write_text(directory / "program.txt", programs)


def write_results(
    run_directory: Path,
    experiment: Experiment,
    snapshot: TrainingSnapshot,
    history: Mapping[int, Metrics],
) -> None:
    """Writes the `RESULT_FILES` that apply: all or none, so that they are of the same round."""
    with stage_files(run_directory) as directory:
        if experiment.model:
            _write_model_files(directory, experiment, snapshot)
        else:
            state_json = json.dumps(_to_json(snapshot.state)) + "\n"
            (directory / "state.json").write_text(state_json, "utf-8")
        if experiment.population and experiment.config["process"].traits.is_analytics:
            feature_names = get_feature_names(experiment.population, experiment.batch_type)
            write_feature_table(directory / "features.csv", feature_names, snapshot.state)
        write_client_table(
            directory / "clients.csv", experiment, snapshot.client_metrics, snapshot.client_scores
        )
        from fedexp.experiment.artifacts.plots import plot_curves  # matplotlib is slow to import

        plot_curves(directory / "curves.png", history)


def _write_model_files(directory: Path, experiment: Experiment, snapshot: TrainingSnapshot) -> None:
    model, recipe, weights = experiment.model, experiment.recipe, get_model_weights(snapshot.state)
    assert model is not None
    if recipe and recipe.personal:
        write_personal_models(directory, experiment, weights, snapshot.client_states)
        if recipe.weights:  # the server has only the shared layers
            weights = recipe.personal(weights, recipe.client_state)
    write_model(directory, model.to_keras(weights), experiment)
    write_preprocessing(directory, experiment)


def _to_json(value: Any) -> Any:
    """Converts a server state to JSON values, without the secret key of `aggregator=dp`."""
    if not (struct := unpack_struct(value)):
        return np.asarray(value).tolist()
    names, members = struct[0], list(map(_to_json, struct[1]))
    if tuple(names[-3:]) == _PRIVACY_STATE_SUFFIX:
        members[-1] = None
    return dict(zip(names, members, strict=True)) if members and all(names) else members
