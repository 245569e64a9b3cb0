"""Finds a stored run, and loads its config in order to resume it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from fedexp.core.errors import UsageError
from fedexp.experiment.config.path_relocation import relocate_config
from fedexp.experiment.config.record_file import RECORD_FILE
from fedexp.experiment.config.resolved_config import (
    RESULT_NEUTRAL_KEYS,
    Config,
    escape_interpolation,
)
from fedexp.experiment.config.validation import validate_config
from fedexp.experiment.config.yaml_files import read_yaml
from fedexp.experiment.storage.migrations import migrate_config
from fedexp.experiment.storage.run_directory import RunRecord, find_linked_runs, read_mlflow_link

_MIN_ID_PREFIX_LENGTH = 6


def find_run_directory(path_or_id: str, output_directory: Path) -> Path:
    """Returns the directory of a stored run.

    Args:
        path_or_id: The path of a run directory, or a prefix of an MLflow run id.
        output_directory: Where to search for the id.

    Raises:
        UsageError: If `path_or_id` does not identify exactly one run.
    """
    if (Path(path_or_id) / "config.yaml").is_file():
        return Path(os.path.abspath(path_or_id))
    can_be_id = len(path_or_id) >= _MIN_ID_PREFIX_LENGTH
    candidates = find_linked_runs(output_directory) if can_be_id else []
    matches = [run for run in candidates if read_mlflow_link(run)["id"].startswith(path_or_id)]
    if len(matches) != 1 or not (matches[0] / "config.yaml").is_file():
        raise UsageError(
            f"'{path_or_id}' is neither a run directory nor the id of exactly one run under "
            f"{output_directory}. To resume a sweep, repeat its command."
        )
    return matches[0]


def load_saved_config(run_directory: Path, overrides: Sequence[str]) -> tuple[Config, RunRecord]:
    """Returns a stored run's config and record, with paths updated to their current locations.

    Args:
        run_directory: The directory of the run.
        overrides: May change `rounds`, keys that affect no result, and the paths of input files.
            One that repeats a stored `oc.env` interpolation accepts the variable's current value.

    Raises:
        UsageError: If there is no run record, or an override would change the results.
    """
    if (record := RunRecord.from_directory(run_directory)) is None:
        raise UsageError(f"{run_directory} has no record of a run: {RECORD_FILE} is missing.")
    saved = read_yaml(run_directory / "config.yaml")
    migrate_config(saved, record.format)
    project = relocate_config(saved, run_directory, Path(record.origin))
    config = validate_config(saved, project, [], set())
    mutable_keys = [
        key for key in ("rounds", *RESULT_NEUTRAL_KEYS, *config.paths) if key != "output_dir"
    ]
    restated_keys = []
    for override in overrides:
        key, _, value = override.partition("=")
        if key in config.paths and key in mutable_keys:
            path = Path(value).expanduser().absolute()
            OmegaConf.update(saved, key, escape_interpolation(str(path)))
        elif key in mutable_keys:
            _apply_override(saved, override)
        elif "${" in value and config.parameters.get(key) == value:
            restated_keys.append(key)
        else:
            raise UsageError(
                f"Cannot resume: {override} would make it another run. "
                f"Only these keys may change: {', '.join(mutable_keys)}."
            )
        if record.parent and key == "rounds":
            raise UsageError(
                f"Cannot resume with {override}: the rounds of a sweep's job are fixed. "
                "Repeat the sweep's command with the new value."
            )
    config = validate_config(saved, project, overrides, set())
    parent = record.parent and str(run_directory.parent / Path(record.parent).name)
    return (
        replace(config, restated_keys=tuple(restated_keys)),
        replace(record, origin=str(project), parent=parent),
    )


def _apply_override(config: DictConfig, override: str) -> None:
    try:
        config.merge_with(OmegaConf.from_dotlist([override]))
    except (YAMLError, OmegaConfBaseException) as error:
        raise UsageError(f"The override {override} cannot be read: {error}") from error
