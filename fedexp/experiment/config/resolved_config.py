"""A validated config, and the components from which its groups are built."""

import hashlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple, cast

from fedexp.core.errors import UsageError, suggest_name
from fedexp.core.tracing.introspection import get_signature
from fedexp.experiment.config.declarations import Option, Traits
from fedexp.experiment.config.directories import get_experiment_directory
from fedexp.experiment.config.options import (
    GROUPS,
    RUNNER_KEYS,
    list_input_path_keys,
    list_result_neutral_keys,
)
from fedexp.experiment.config.options.executors import BACKEND_KEY, THREADS_KEY
from fedexp.experiment.config.options.top_level import TOP_LEVEL_KEYS
from fedexp.experiment.config.user_code import find_user_modules

RESULT_NEUTRAL_KEYS = list_result_neutral_keys()
INPUT_PATH_KEYS = list_input_path_keys()
# Stored runs may lack these keys. At these values they are omitted from a run's parameters and
# identity, so that such a run compares as equal to a new one.
IMPLICIT_DEFAULTS: dict[str, str] = {"executor.backend": BACKEND_KEY.default}
# Stored prefixes of the keys of `Config.code_digests`.
MODULE_PREFIX, FILE_PREFIX = "the module ", "the file of "

KeyPath = tuple[str, ...]


class EnvironmentValue(NamedTuple):
    """A config value that depends on `oc.env`, and the values of the variables that it read."""

    interpolation: str
    variable_values: tuple[str, ...]


class ProcessSettings(NamedTuple):
    """The arguments of `fedexp.runtime.machine.pin`."""

    threads: int
    gpus: bool
    backend: str


class Interpolation(str):
    """An unresolved interpolation, as opposed to a resolved string that contains `${`."""


@dataclass(frozen=True)
class Component:
    """The validated choice of one group.

    Attributes:
        group: The group's name, or a nested key such as `aggregator.inner`.
        option: The built-in option's name, or `None` for a user's `_target_`.
        target: The import path of the factory.
        settings: The values of its keys. A value may itself be a `Component`.
        is_default: Whether it is the group's default option with its default settings.
    """

    group: str
    option: str | None
    target: str
    settings: Mapping[str, Any]
    is_default: bool = False

    @property
    def label(self) -> str:
        return self.option or self.target.rpartition(".")[2]

    @property
    def is_custom(self) -> bool:
        """Whether it is a user's `_target_`."""
        return self.option is None

    @property
    def declaration(self) -> Option | None:
        """The built-in option's declaration, or `None` for a user's `_target_`."""
        return GROUPS[self.group.partition(".")[0]][self.option] if self.option else None

    @property
    def traits(self) -> Traits:
        return self.declaration.traits if self.declaration else Traits()

    @property
    def runner_settings(self) -> dict[str, Any]:
        """The settings that the runner must act on, because `build` does not pass them."""
        runner_keys = {key.name for key in RUNNER_KEYS.get(self.group, ())}
        names = runner_keys - self._get_parameters().keys()
        return {name: value for name, value in self.settings.items() if name in names}

    def walk_components(self) -> Iterator["Component"]:
        """Yields this component and those nested in its settings, outermost first."""
        yield self
        for value in self.settings.values():
            if isinstance(value, Component):
                yield from value.walk_components()

    def accepts_argument(self, name: str) -> bool:
        """Whether the target has a parameter `name` that no setting supplies."""
        return name in self._get_parameters() and name not in self.settings

    def build(self, **providers: Callable[[], Any]) -> Any:
        """Calls the target with its settings, and with the providers' values that it accepts.

        A provider is called only if the target has a parameter of its name.

        Raises:
            UsageError: If the target cannot be imported, or its parameters do not match.
        """
        runner_settings = self.runner_settings
        arguments = {
            name: value.build(**providers) if isinstance(value, Component) else value
            for name, value in self.settings.items()
            if name not in runner_settings
        }
        arguments |= {
            name: provide() for name, provide in providers.items() if self.accepts_argument(name)
        }
        parameters = self._get_parameters()
        accepts_any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        for name in arguments:
            if name not in parameters and not accepts_any_keyword:
                hint = suggest_name(name, set(parameters) - set(providers))
                raise UsageError(f"{self.target} does not take {self.group}.{name}. {hint}")
        for name, parameter in parameters.items():
            is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if is_named and parameter.default is parameter.empty and name not in arguments:
                raise UsageError(f"{self.target} needs '{name}'. Set {self.group}.{name}.")
        return self._import_target()(**arguments)

    def to_dict(self) -> dict[str, Any]:
        choice: dict[str, Any] = {"name": self.option} if self.option else {"_target_": self.target}
        return choice | {
            name: value.to_dict() if isinstance(value, Component) else value
            for name, value in self.settings.items()
        }

    def _get_parameters(self) -> Mapping[str, inspect.Parameter]:
        return get_signature(self._import_target()).parameters

    def _import_target(self) -> Callable[..., Any]:
        try:
            factory = resolve_name(":".join(self.target.rsplit(".", 1)))
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(
                f"{self.group}._target_ cannot load {self.target}: {error}."
            ) from error
        if not callable(factory):
            raise UsageError(f"{self.group}._target_ must name a function, not {self.target}.")
        return cast(Callable[..., Any], factory)


@dataclass(frozen=True)
class Config:
    """A validated config: the top-level keys, and a component for each group. Paths are absolute.

    Attributes:
        project_directory: The working directory of the command that started the run.
        from_environment: The values that depend on `oc.env`, by key path.
        restated_keys: The keys of `from_environment` whose new values `fedexp resume` accepts.
    """

    name: str
    seed: int
    rounds: int
    output_dir: Path
    precision: str
    evaluation: Mapping[str, Any]
    checkpoint: Mapping[str, Any]
    client_memory_gb: float
    components: Mapping[str, Component]
    project_directory: Path
    from_environment: Mapping[KeyPath, EnvironmentValue] = field(default_factory=dict, repr=False)
    restated_keys: tuple[str, ...] = ()

    def __getitem__(self, group: str) -> Component:
        return self.components[group]

    @property
    def threads(self) -> int:
        return self.process_settings.threads

    @property
    def process_settings(self) -> ProcessSettings:
        """The process-wide settings that the executor needs: `pin(*config.process_settings)`."""
        settings, traits = self["executor"].settings, self["executor"].traits
        # A user's `_target_` may give the key `backend` a meaning of its own.
        backend = "jax" if settings.get("backend") == "jax" else BACKEND_KEY.default
        return ProcessSettings(
            threads=int(settings.get("threads", THREADS_KEY.default)),
            gpus=traits.uses_gpus,
            backend=traits.backend or backend,
        )

    @property
    def experiment_directory(self) -> Path:
        return get_experiment_directory(self.output_dir, self.name)

    @property
    def flat_settings(self) -> dict[str, Any]:
        """Every value by its full key, such as `client_optimizer.lr`."""
        return dict(flatten_config(self.to_dict()))

    @property
    def parameters(self) -> dict[str, str]:
        """The logged parameters: flat strings, without the values of environment variables."""
        return to_parameters(self.to_stored())

    @property
    def paths(self) -> dict[str, Path]:
        return {key: value for key, value in self.flat_settings.items() if isinstance(value, Path)}

    @property
    def result_affecting_settings(self) -> dict[str, Any]:
        settings = self.flat_settings.items()
        return {key: value for key, value in settings if key not in RESULT_NEUTRAL_KEYS}

    @property
    def user_targets(self) -> list[str]:
        return [target for key, target in self.flat_settings.items() if key.endswith("._target_")]

    @cached_property
    def code_digests(self) -> dict[str, str]:
        """SHA-256 of each file that a key of `model` names, and of each of the user's modules."""
        self.make_targets_importable()
        digests = {}
        for keys, value in walk_config(dict(self["model"].settings)):
            if isinstance(value, str | Path) and os.path.isfile(self.project_directory / value):
                with (self.project_directory / value).open("rb") as file:
                    name = f"{FILE_PREFIX}model.{'.'.join(map(str, keys))}"
                    digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
        modules = find_user_modules(self.user_targets, self.project_directory)
        return digests | {MODULE_PREFIX + name: source.digest for name, source in modules.items()}

    def make_targets_importable(self) -> None:
        """Adds the project directory to `sys.path`, if the config has a `_target_`."""
        if self.user_targets and str(self.project_directory) not in sys.path:
            sys.path.insert(0, str(self.project_directory))

    def to_dict(self) -> dict[str, Any]:
        """Returns the values in the structure that `conf/config.yaml` composes to."""
        top_level = {key.name: getattr(self, key.name) for key in TOP_LEVEL_KEYS}
        return top_level | {group: choice.to_dict() for group, choice in self.components.items()}

    def to_stored(
        self, mask: Callable[[str, Any], str] = lambda interpolation, _: interpolation
    ) -> dict[str, Any]:
        """Like `to_dict`, with `mask(interpolation, value)` for each value that may be a secret.

        Any value from the environment may be one, except those by which stored runs are organised:
        `name`, `output_dir`, the choice of options, and the numeric values of built-in keys.
        """

        def mask_values(value: Any, path: KeyPath, is_custom: bool) -> Any:
            source = self.from_environment.get(path)
            is_choice = path[-1:] == ("_target_",) or (path[-1:] == ("name",) and not is_custom)
            if source and not is_choice and path != ("output_dir",):
                items = value if isinstance(value, list) else [value]
                if is_custom or not all(isinstance(item, int | float | None) for item in items):
                    return Interpolation(mask(source.interpolation, value))
            if isinstance(value, Mapping):
                is_custom = is_custom or "_target_" in value
                return {k: mask_values(v, (*path, str(k)), is_custom) for k, v in value.items()}
            if isinstance(value, list):
                return [mask_values(v, (*path, str(i)), is_custom) for i, v in enumerate(value)]
            return value

        return dict(mask_values(self.to_dict(), (), False))

    def to_yaml_values(self) -> dict[str, Any]:
        """Returns `to_stored()`, escaped so that OmegaConf resolves it to this config again."""
        return dict(_escape_values(self.to_stored()))

    def redact_secrets(self, text: str) -> str:
        """Replaces in `text` the values of the environment variables that `to_stored` masks."""
        masked: dict[str, str] = {}
        self.to_stored(lambda interpolation, _: masked.setdefault(interpolation, ""))
        for interpolation, values in self.from_environment.values():
            for value in filter(None, values) if interpolation in masked else ():
                text = text.replace(value, "***")
        return text


def to_providers(values: Mapping[str, Any]) -> dict[str, Callable[[], Any]]:
    """Wraps `values` that are already computed as providers for `Component.build`."""
    return {name: (lambda value=value: value) for name, value in values.items()}  # type: ignore[misc]


def to_parameters(config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the values of the nested `config` as strings by full key, less implicit defaults."""
    parameters = ((key, str(value)) for key, value in flatten_config(config))
    return {key: value for key, value in parameters if IMPLICIT_DEFAULTS.get(key) != value}


def walk_config(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields each container and leaf of `value`, with the keys and indices that lead to it."""
    yield path, value
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk_config(member, (*path, key))


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value of the nested `config` that is not a mapping, with its dotted key."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def escape_interpolation(value: Any) -> Any:
    """Escapes `${` in a resolved string, so that OmegaConf does not resolve `value` again."""
    return value.replace("${", r"\${") if isinstance(value, str) else value


def _escape_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escape_values(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_escape_values, value))
    if isinstance(value, Interpolation):
        return str(value)
    return escape_interpolation(str(value) if isinstance(value, Path) else value)
