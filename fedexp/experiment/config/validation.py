"""Validates a composed config against the registry, so that no key is silently ignored."""

import sys
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from fedexp.core.errors import UsageError, suggest_name
from fedexp.experiment.config.declarations import REQUIRED, Key, KeySection, Option
from fedexp.experiment.config.directories import find_config_files
from fedexp.experiment.config.interpolation import resolve_config
from fedexp.experiment.config.key_validation import validate_value
from fedexp.experiment.config.options import (
    GROUPS,
    TARGET_KEYS,
    find_options_with_key,
    get_default_option,
)
from fedexp.experiment.config.options.top_level import TOP_LEVEL_KEYS
from fedexp.experiment.config.overrides import get_override_key
from fedexp.experiment.config.resolved_config import Component, Config
from fedexp.experiment.config.value_types import NestedOption
from fedexp.experiment.config.yaml_files import read_yaml

# Dropping these would remove a protection or an attack, so outside a sweep it is an error.
_SECURITY_GROUPS = ("aggregator", "attack")


class MissingValueError(UsageError):
    """A required key has no value."""


class UnusedKeyError(UsageError):
    """This config does not use `key`, though another job of a sweep might."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def validate_config(
    composed: DictConfig,
    project_directory: Path,
    overrides: Sequence[str],
    experiment_keys: Set[str],
    in_sweep: bool = False,
) -> Config:
    """Resolves and validates a config that Hydra has composed.

    Args:
        composed: The config, without Hydra's own node.
        project_directory: The base of relative paths, which may hold the user's `conf/`.
        overrides: The command-line overrides that it was composed with.
        experiment_keys: The group keys that experiment files set, such as `partition.alpha`.
        in_sweep: Whether the config is one job of a sweep.

    Raises:
        UsageError: If a key is unknown, missing or unused, or a value is invalid.
    """
    values, from_environment = resolve_config(composed)
    override_keys = set(map(get_override_key, overrides))
    validator = _ConfigValidator(project_directory, override_keys, experiment_keys)
    top_level = validator.validate_keys(
        TOP_LEVEL_KEYS, {key: value for key, value in values.items() if key not in GROUPS}
    )
    components = {group: validator.create_component(group, values.get(group)) for group in GROUPS}
    validator.reset_unused_groups(components, in_sweep)
    validator.reset_unused_settings(components, top_level["evaluation"])
    config = Config(
        **top_level,
        components=components,
        project_directory=project_directory,
        from_environment=from_environment,
    )
    if config.process_settings.backend == "jax" and find_spec("jax") is None:
        raise UsageError(
            "The backend jax needs JAX, which is not installed. "
            "Install fedexp's extra `jax`: pip install 'fedexp[jax]'"
        )
    return config


@dataclass(frozen=True)
class _ConfigValidator:
    """Validates the parts of one config.

    An unused key from a command-line override is an error. One that an experiment file sets is
    dropped with a notice, if an override has replaced the option that used it.
    """

    project_directory: Path
    override_keys: Set[str] = frozenset()
    experiment_keys: Set[str] = frozenset()

    def create_component(self, path: str, values: Any) -> Component:
        """Validates the `values` at `path`: a group, or a nested key such as `aggregator.inner`."""
        group = path.partition(".")[0]
        options = GROUPS[group]
        if not isinstance(values, dict):
            raise UsageError(
                f"{group} is a group, but the config sets it to {values!r}. In a file, choose an "
                f"option under defaults, as in '- override /{group}: {next(iter(options))}'."
            )
        settings, name = dict(values), str(values.get("name"))
        if "_target_" in settings:
            target = str(settings.pop("_target_"))
            if name in options:
                self._drop_keys_under_target(path, options[name], settings)
            for key in TARGET_KEYS.get(group, ()):
                if key.name in settings:
                    settings[key.name] = self._validate_key(key, settings[key.name], f"{path}.")
            return Component(path, None, target, settings)
        if name not in options:
            raise UsageError(f"{path} has no option '{name}'. {suggest_name(name, options)}")
        del settings["name"]
        option = options[name]
        if path in self.override_keys:
            self._drop_keys_of_replaced_option(group, option, settings)
        settings = option.defaults | settings
        is_default = option is get_default_option(group) and settings == option.defaults
        settings = self.validate_keys(option.keys, settings, f"{path}.", f"{path}={name}")
        return Component(path, name, f"fedexp.{option.factory}", settings, is_default)

    def validate_keys(
        self,
        keys: Sequence[Key | KeySection],
        values: Mapping[str, Any],
        prefix: str = "",
        owner: str = "The config",
    ) -> dict[str, Any]:
        """Returns the validated value of each of `keys`. Errors name `prefix` and `owner`."""
        key_names = [key.name for key in keys]
        for name in values:
            if name not in key_names:
                hint = _suggest_key(prefix, str(name), key_names)
                full_name = f"{prefix}{name}"
                raise UnusedKeyError(full_name, f"{owner} has no key '{full_name}'. {hint}")
        return {
            key.name: self._validate_key(key, values.get(key.name, REQUIRED), prefix)
            for key in keys
        }

    def reset_unused_groups(self, components: dict[str, Component], in_sweep: bool) -> None:
        """Resets the groups that an overriding process does not use, in place."""
        process = components["process"]
        is_process_overridden = "process" in self.override_keys
        for group in process.traits.unused_groups:
            if components[group].is_default:
                continue
            # `+experiment=x process=pooled` discards the sampler that x sets for FedAvg.
            is_explicit = not is_process_overridden or self._is_overridden(group)
            if is_explicit or (group in _SECURITY_GROUPS and not in_sweep):
                raise UnusedKeyError(
                    group, f"{group} is set, but {process.label} would not use it."
                )
            _print_notice(f"Ignoring {group}, which {process.label} does not use.")
            components[group] = self._create_default_component(group)
        is_inherited = not (self._is_overridden("sampler") or components["sampler"].is_default)
        if process.traits.resets_sampler and is_process_overridden and is_inherited:
            _print_notice(
                "Ignoring the experiment's sampler, "
                f"since process={process.label} trains every client."
            )
            components["sampler"] = self._create_default_component("sampler")

    def reset_unused_settings(
        self, components: dict[str, Component], evaluation: dict[str, Any]
    ) -> None:
        """Resets the epoch count and evaluation interval of an overriding process, in place."""
        process, composition = components["process"], components["composition"]
        is_process_overridden = "process" in self.override_keys
        has_epochs = composition.traits.has_fixed_batches and composition.settings["epochs"] > 1
        if process.traits.is_single_pass and has_epochs:
            if "composition.epochs" in self.override_keys or not is_process_overridden:
                raise UnusedKeyError(
                    "composition.epochs", f"{process.label} takes only composition.epochs=1."
                )
            _print_notice(
                f"Ignoring composition.epochs, since {process.label} reads each row once."
            )
            settings = {**composition.settings, "epochs": 1}
            components["composition"] = replace(composition, settings=settings)
        is_interval_inherited = "evaluation.every" not in self.override_keys
        if process.traits.is_analytics and is_process_overridden and is_interval_inherited:
            evaluation["every"] = 1

    def _is_overridden(self, group: str) -> bool:
        return any(key.partition(".")[0] == group for key in self.override_keys)

    def _create_default_component(self, group: str) -> Component:
        return self.create_component(group, {"name": get_default_option(group).name})

    def _create_nested_component(self, path: str, value: Any) -> Component:
        """Hydra composes no defaults for a nested option, so a user's option file is read here."""
        group = path.partition(".")[0]
        values = dict(value) if isinstance(value, dict) else {"name": value}
        name = values.pop("name", get_default_option(group).name)
        if "_target_" not in values:
            file = find_config_files(f"conf/{group}", self.project_directory).get(str(name))
            values = (_read_option_file(file) if file else {"name": name}) | values
        return _ConfigValidator(self.project_directory).create_component(path, values)

    def _validate_key(self, key: Key | KeySection, value: Any, prefix: str) -> Any:
        full_name = prefix + key.name
        if value == REQUIRED:
            raise MissingValueError(f"{full_name} needs a value. Add {full_name}=...")
        if isinstance(key, KeySection):
            if not isinstance(value, dict):
                names = [member.name for member in key.keys]
                raise UsageError(f"{full_name} has the keys {names}, but is set to {value!r}.")
            return self.validate_keys(key.keys, value, f"{full_name}.")
        if key.annotation is NestedOption:
            return self._create_nested_component(full_name, value)
        value = validate_value(key._replace(name=full_name), value)
        return self.project_directory / value.expanduser() if isinstance(value, Path) else value

    def _drop_keys_under_target(self, group: str, option: Option, settings: dict[str, Any]) -> None:
        """Removes from `settings` the keys of the built-in `option` that a `_target_` replaces."""
        target_keys = self.override_keys
        if f"{group}._target_" not in self.override_keys:
            target_keys = target_keys | self.experiment_keys
        for key in ("name", *option.key_names):
            if f"{group}.{key}" in target_keys:
                continue
            if f"{group}.{key}" in self.experiment_keys:
                _print_notice(f"Ignoring {group}.{key}, which was set for {group}={option.name}.")
            settings.pop(key, None)

    def _drop_keys_of_replaced_option(
        self, group: str, option: Option, settings: dict[str, Any]
    ) -> None:
        """`+experiment=x partition=iid` discards the alpha that x sets for its Dirichlet."""
        inherited_keys = self.experiment_keys - self.override_keys
        choice = f"{group}={option.name}"
        for key in [key for key in settings if f"{group}.{key}" in inherited_keys]:
            if key in option.key_names:
                _print_notice(
                    f"Keeping the experiment's {group}.{key}={settings[key]} for {choice}."
                )
            elif find_options_with_key(group, key):
                _print_notice(f"Ignoring {group}.{key}, which {choice} lacks.")
                del settings[key]


def _suggest_key(prefix: str, name: str, valid_names: Sequence[str]) -> str:
    """Returns a hint for the unknown key `name` under `prefix`, where `valid_names` exist."""
    group, path = prefix.partition(".")[0], prefix.rstrip(".")
    if group in GROUPS and (options := find_options_with_key(group, name)):
        return f"It belongs to {' or '.join(f'{path}={option}' for option in options)}."
    if prefix:
        return suggest_name(name, valid_names) if valid_names else "It takes no keys."
    if groups := [group for group in GROUPS if find_options_with_key(group, name)]:
        return f"Did you mean {' or '.join(f'{group}.{name}' for group in groups)}?"
    return suggest_name(name, [*valid_names, *GROUPS])


def _read_option_file(path: Path) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(read_yaml(path)))


def _print_notice(text: str) -> None:
    print(text, file=sys.stderr)
