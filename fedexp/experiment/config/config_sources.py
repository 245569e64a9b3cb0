"""Hydra plugins that provide the configs: the user's files first, then the built-in ones."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from fedexp.core.errors import UsageError
from fedexp.experiment.config.declarations import Option
from fedexp.experiment.config.directories import SHIPPED_DIRECTORY
from fedexp.experiment.config.hydra_private_api import parse_config_header
from fedexp.experiment.config.options import GROUPS
from fedexp.experiment.config.path_relocation import relocate_config
from fedexp.experiment.config.record_file import read_record_fields
from fedexp.experiment.config.yaml_files import read_yaml

_SUFFIX = ".yaml"

# The state of `use_search_path`. Hydra instantiates plugins itself, so they take no arguments.
_search_path: list[tuple[str, str]] = []
_project_directories: list[Path] = []
_experiment_keys: set[str] = set()


class _TreeSource(ConfigSource):
    """A source whose groups and configs form a tree, addressed by paths such as `model/mlp`."""

    @abstractmethod
    def _list_entries(self, group_path: str) -> Iterable[str]:
        """Returns the names in the group `group_path`, which may end in `.yaml`."""

    def available(self) -> bool:
        return self.is_group("")

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = set()
        for name in self._list_entries(config_path):
            entry_path = f"{config_path}/{name}".lstrip("/")
            is_group = name != "__pycache__" and self.is_group(entry_path)
            if is_group and results_filter is not ObjectType.CONFIG:
                names.add(name)
            if self.is_config(entry_path) and results_filter is not ObjectType.GROUP:
                names.add(name.removesuffix(_SUFFIX))
        return sorted(names)


class RegistrySource(_TreeSource):
    """The built-in options, each with the defaults of its declaration."""

    @staticmethod
    def scheme() -> str:
        return "fedexp-options"

    def load_config(self, config_path: str) -> ConfigResult:
        option = _find_option(config_path)
        assert option is not None  # Hydra calls `is_config` first
        config = OmegaConf.create({"name": option.name, **option.defaults})
        return ConfigResult(self.provider, self.full_path(), config, parse_config_header(""))

    def is_group(self, config_path: str) -> bool:
        return not config_path or config_path in GROUPS

    def is_config(self, config_path: str) -> bool:
        return _find_option(config_path) is not None

    def _list_entries(self, group_path: str) -> Iterable[str]:
        return GROUPS[group_path] if group_path else GROUPS


class DirectorySource(_TreeSource):
    """The directory of `--config-path` or `--config-dir`, which may be a run directory."""

    @staticmethod
    def scheme() -> str:
        return "fedexp-directory"

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._get_file_path(config_path)
        config = read_yaml(path)
        header = parse_config_header(path.read_text("utf-8-sig", "replace"))
        if path.name == "config.yaml" and (record := read_record_fields(path.parent)):
            relocate_config(config, path.parent, Path(record["origin"]))
        return ConfigResult(self.provider, self.full_path(), config, header)

    def is_group(self, config_path: str) -> bool:
        return self._get_path(config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._get_file_path(config_path).is_file()

    def _list_entries(self, group_path: str) -> Iterable[str]:
        return (path.name for path in self._get_path(group_path).iterdir())

    def _get_file_path(self, config_path: str) -> Path:
        return self._get_path(config_path.removesuffix(_SUFFIX) + _SUFFIX)

    def _get_path(self, config_path: str) -> Path:
        return Path(self.path, config_path)


class ProjectSource(DirectorySource):
    """A project directory's `conf/`, with its `experiments/` as the group `experiment`."""

    @staticmethod
    def scheme() -> str:
        return "fedexp"

    def load_config(self, config_path: str) -> ConfigResult:
        result = super().load_config(config_path)
        if config_path.startswith("experiment/"):
            if not result.config:
                raise UsageError(f"{self._get_file_path(config_path)} is empty.")
            result.header["package"] = "_global_"
            experiment: Any = OmegaConf.to_container(result.config)
            for group, settings in experiment.items():
                if isinstance(settings, dict):
                    _experiment_keys.update(f"{group}.{key}" for key in settings)
        return result

    def available(self) -> bool:
        return True

    def _get_path(self, config_path: str) -> Path:
        group, _, name = config_path.partition("/")
        root = Path(self.path)
        return root / "experiments" / name if group == "experiment" else root / "conf" / config_path


class ProjectSearchPath(SearchPathPlugin):
    """Adds the sources of `use_search_path`, and none outside it: other code may use Hydra too."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for provider, uri in _search_path:
            search_path.append(provider, uri)


def get_project_directory() -> Path:
    """Returns the project directory of the active `use_search_path` context."""
    return _project_directories[0]


def get_experiment_keys() -> set[str]:
    """Returns the set that the active `use_search_path` context yields."""
    return _experiment_keys


@contextmanager
def use_search_path(
    project_directory: Path, config_path: Path | None = None, config_dir: Path | None = None
) -> Iterator[set[str]]:
    """Makes Hydra search `config_path`, `project_directory`, fedexp and `config_dir`, in order.

    Yields:
        A set that collects the keys that experiment files set, such as `partition.alpha`. A
        composed config no longer shows where its values came from.
    """
    for plugin in (ProjectSource, RegistrySource, DirectorySource, ProjectSearchPath):
        Plugins.instance().register(plugin)
    sources = [
        ("main", DirectorySource.scheme(), config_path),
        ("project", ProjectSource.scheme(), project_directory),
        ("fedexp", RegistrySource.scheme(), "built-in"),
        ("fedexp", ProjectSource.scheme(), SHIPPED_DIRECTORY),
        ("command-line", DirectorySource.scheme(), config_dir),
    ]
    _search_path[:] = [(name, f"{scheme}://{path}") for name, scheme, path in sources if path]
    _project_directories[:] = [project_directory]
    _experiment_keys.clear()
    try:
        yield _experiment_keys
    finally:
        _project_directories.clear()
        _search_path.clear()


def _find_option(config_path: str) -> Option | None:
    group, _, name = config_path.removesuffix(_SUFFIX).partition("/")
    return GROUPS.get(group, {}).get(name)
