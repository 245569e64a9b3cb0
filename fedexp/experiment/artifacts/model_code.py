"""`model_code.zip`: the user's modules as a run used them, and a manifest to build its model."""

import importlib
import json
import sys
import tempfile
import weakref
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import Any

from fedexp.experiment.artifacts.model_layout import CODE_ARCHIVE_FILE
from fedexp.experiment.config.record_file import parse_versioned_json
from fedexp.experiment.config.user_code import SourceFile, find_user_modules

CODE_ARCHIVE_FORMAT = 1
_MANIFEST_MEMBER = "manifest.json"


def write_code_archive(directory: Path, manifest: Mapping[str, Any], project: Path) -> None:
    """Writes `manifest`, and the user's modules that `manifest["targets"]` have imported.

    No other file is included: one that a config key names may hold credentials or clients' rows.
    """
    loaded_paths = {
        vars(module).get("__file__")
        for module in list(sys.modules.values())
        if hasattr(module, "__dict__")
    }
    modules = {
        name: source
        for name, source in find_user_modules(manifest["targets"], project).items()
        if str(source.path) in loaded_paths
    }
    project_modules = {name: source for name, source in modules.items() if not source.is_installed}
    contents = {
        **manifest,
        "format": CODE_ARCHIVE_FORMAT,
        "modules": list(project_modules),
        "requirements": _list_requirements(modules),
    }
    with zipfile.ZipFile(directory / CODE_ARCHIVE_FILE, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_MANIFEST_MEMBER, json.dumps(contents, indent=1))
        for name, source in project_modules.items():
            archive.writestr(_get_member_name(name, source), source.content)


def read_manifest(directory: Path) -> dict[str, Any]:
    with zipfile.ZipFile(directory / CODE_ARCHIVE_FILE) as archive:
        return parse_versioned_json(
            directory / CODE_ARCHIVE_FILE, archive.read(_MANIFEST_MEMBER), CODE_ARCHIVE_FORMAT
        )


def extract_archive(directory: Path) -> Path:
    """Extracts the archive in `directory` to a temporary directory, and returns its path.

    It is deleted only when the process exits, since a layer may import a module at any call.
    """
    extracted = tempfile.TemporaryDirectory()
    weakref.finalize(sys, extracted.cleanup)
    with zipfile.ZipFile(directory / CODE_ARCHIVE_FILE) as archive:
        archive.extractall(extracted.name)
    return Path(extracted.name)


@contextmanager
def import_targets(root: Path, manifest: Mapping[str, Any]) -> Iterator[None]:
    """Imports the run's modules from `root`, and then restores any that had the same names."""
    packages = {name.partition(".")[0] for name in manifest["modules"]}
    shadowed_modules = _unload_packages(packages)
    sys.path.insert(0, str(root))
    try:
        for target in manifest["targets"]:
            importlib.import_module(target.rpartition(".")[0])
        yield
    finally:
        sys.path.append(sys.path.pop(sys.path.index(str(root))))
        _unload_packages(packages)
        sys.modules.update(shadowed_modules)


def _list_requirements(modules: Mapping[str, SourceFile]) -> list[str]:
    """Pins each installed distribution, except fedexp, that `modules` import or belong to."""
    installed = [name for name, source in modules.items() if source.is_installed]
    imported = [name for source in modules.values() for name in source.imports]
    packages = {name.partition(".")[0] for name in (*installed, *imported)}
    packages -= modules.keys() - installed
    distributions_by_package = packages_distributions()
    distributions = {
        name for package in packages for name in distributions_by_package.get(package, ())
    }
    return [f"{name}=={version(name)}" for name in sorted(distributions - {"fedexp"})]


def _unload_packages(packages: set[str]) -> dict[str, Any]:
    """Removes the modules of `packages` from `sys.modules`, and returns them by name."""
    names = [name for name in sys.modules if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def _get_member_name(module: str, source: SourceFile) -> str:
    parts = module.split(".")
    directories = parts if source.path.stem == "__init__" else parts[:-1]
    return "/".join([*directories, source.path.name])
