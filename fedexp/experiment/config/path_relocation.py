"""Maps the absolute paths in a run's config to the current locations of the run and project."""

import glob
import os
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from fedexp.experiment.config.directories import get_experiment_directory
from fedexp.experiment.config.resolved_config import INPUT_PATH_KEYS, escape_interpolation


class DirectoryMove(NamedTuple):
    """A directory's recorded path, and a candidate for its current path."""

    source: Path
    destination: Path


def relocate_config(config: DictConfig, run_directory: Path, recorded_project: Path) -> Path:
    """Rewrites `output_dir` and the input paths of a run's saved `config`, in place.

    `output_dir` may have moved with the project or without it, so each input takes the first of
    its possible locations that exists. The run's identity then verifies the content.

    Returns:
        The project directory, from which `_target_` modules are imported.
    """
    saved: Any = OmegaConf.to_container(config)
    recorded_output = Path(config.output_dir)
    output = _find_output_directory(run_directory, config.name, recorded_output)
    config.output_dir = escape_interpolation(str(output))
    projects = [recorded_project, Path.cwd()]
    if recorded_output.is_relative_to(recorded_project):
        depth = len(recorded_output.relative_to(recorded_project).parts)
        projects.insert(0, Path(*output.parts[: max(1, len(output.parts) - depth)]))
    moves = [
        DirectoryMove(recorded_output, output),
        *(DirectoryMove(recorded_project, p) for p in projects),
    ]
    for group, key in (name.split(".") for name in INPUT_PATH_KEYS):
        is_built_in_path = "_target_" not in saved[group] and saved[group].get(key)
        if is_built_in_path and not OmegaConf.is_interpolation(config[group], key):
            config[group][key] = escape_interpolation(
                str(_find_input_path(Path(config[group][key]), moves))
            )
    names = _list_project_entries(saved)
    return max(
        filter(Path.is_dir, projects),
        key=lambda project: sum((project / name).exists() for name in names),
    )


def _find_output_directory(run_directory: Path, name: str, recorded: Path) -> Path:
    """Returns the output directory that contains `run_directory`, or else the `recorded` one."""
    run_directory = Path(os.path.normpath(run_directory))
    output = run_directory.parent.parent
    if get_experiment_directory(output, name) == run_directory.parent:
        return output
    return recorded if recorded.is_dir() else Path.cwd() / "outputs"


def _find_input_path(path: Path, moves: list[DirectoryMove]) -> Path:
    """Returns the first existing location of `path` under `moves`, or else `path`."""
    moved_paths = (
        move.destination / path.relative_to(move.source)
        for move in moves
        if path.is_relative_to(move.source)
    )
    for candidate in (*moved_paths, Path(os.path.normpath(path))):
        if candidate.exists() or any(glob.iglob(str(candidate), recursive=True)):
            return candidate
    return path


def _list_project_entries(saved: dict[str, Any]) -> list[str]:
    """Returns the entries that identify the project directory: the targets' top-level modules."""
    names = []
    for component in saved.values():
        while isinstance(component, dict):
            if package := str(component.get("_target_", "")).partition(".")[0]:
                names += [package, f"{package}.py"]
            component = component.get("inner")
    return names
