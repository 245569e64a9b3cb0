"""Composes configs with Hydra, and converts its errors to `UsageError`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import hydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from fedexp.core.errors import UsageError, suggest_name
from fedexp.experiment.config.config_sources import use_search_path
from fedexp.experiment.config.overrides import to_hydra_overrides
from fedexp.experiment.config.resolved_config import Config
from fedexp.experiment.config.validation import validate_config


@contextmanager
def initialize_hydra(
    project_directory: Path, config_path: Path | None = None, config_dir: Path | None = None
) -> Iterator[set[str]]:
    """Initialises Hydra with the search path of `use_search_path`, and yields what that yields.

    Raises:
        UsageError: In place of a Hydra error inside the context.
    """
    try:
        with (
            use_search_path(project_directory, config_path, config_dir) as experiment_keys,
            hydra.initialize(None, job_name="run", version_base="1.3"),
        ):
            yield experiment_keys
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        if not error.options:
            raise UsageError(f"There is no config '{error.missing_cfg_file}'.") from error
        subject = "There is no experiment" if group == "experiment" else f"{group} has no option"
        raise UsageError(f"{subject} '{name}'. {suggest_name(name, error.options)}") from error
    except OverrideParseException as error:
        raise UsageError(
            f"Hydra cannot parse '{error.override.lstrip('+')}'. Close its brackets and quotes, or "
            """quote the whole value, as in "name='[draft'"."""
        ) from error
    except HydraException as error:
        cause = error.__cause__
        detail = (
            f"\n{str(cause).splitlines()[0]}" if isinstance(cause, OmegaConfBaseException) else ""
        )
        raise UsageError(f"{str(error).strip()}{detail}") from error


def compose_config(overrides: Sequence[str], project_directory: Path | None = None) -> Config:
    """Returns the validated config for `overrides`, as typed on the command line.

    `project_directory` defaults to the working directory.
    """
    project_directory = project_directory or Path.cwd()
    with initialize_hydra(project_directory) as experiment_keys:
        composed = hydra.compose("config", to_hydra_overrides(overrides))
    return validate_config(composed, project_directory, overrides, experiment_keys)
