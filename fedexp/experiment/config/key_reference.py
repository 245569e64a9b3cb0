"""Renders `docs/config.md`, the reference of every config key, from the registry."""

from collections.abc import Iterable
from typing import Any

import yaml
from omegaconf import OmegaConf

from fedexp.experiment.config.declarations import Key, flatten_keys
from fedexp.experiment.config.directories import SHIPPED_DIRECTORY
from fedexp.experiment.config.options import GROUPS
from fedexp.experiment.config.options.top_level import TOP_LEVEL_KEYS
from fedexp.experiment.config.resolved_config import flatten_config
from fedexp.experiment.config.value_types import ValueType
from fedexp.experiment.config.yaml_files import read_yaml

_INTRODUCTION = """# Config reference

`fedexp list --markdown` generates this page from the option declarations. Each group's default
option comes first. A default of `???` marks a required key. A list's range applies to each item."""
_TABLE_HEADER = ("| Key | Default | Type and range | Description |", "|---|---|---|---|")


def render_key_reference() -> str:
    """Returns the config reference as Markdown."""
    primary_config: Any = OmegaConf.to_container(read_yaml(SHIPPED_DIRECTORY / "conf/config.yaml"))
    defaults = dict(flatten_config(primary_config))
    top_level_keys = (
        key._replace(default=defaults[key.name]) for key in flatten_keys(TOP_LEVEL_KEYS)
    )
    sections = [_INTRODUCTION, "## Top level", _render_table(top_level_keys)]
    for group, options in GROUPS.items():
        sections.append(f"## `{group}`")
        for name, option in options.items():
            sections.append(f"**`{group}={name}`**: {option.description}")
            if option.keys:
                sections.append(_render_table(flatten_keys(option.keys, f"{group}.")))
    return "\n\n".join(sections) + "\n"


def _render_table(keys: Iterable[Key]) -> str:
    rows = (
        f"| `{key.name}` | `{_format_default(key.default)}` | {_describe_type(key.value_type)} "
        f"| {key.description} |"
        for key in keys
    )
    return "\n".join([*_TABLE_HEADER, *rows])


def _format_default(default: Any) -> str:
    if isinstance(default, str):
        return default
    return yaml.safe_dump(default, default_flow_style=True).splitlines()[0]


def _describe_type(value_type: ValueType) -> str:
    choices = ", ".join(f"`{choice}`" for choice in value_type.choices)
    if choices and not value_type.container:
        return choices
    return "; ".join(filter(None, (value_type.description, choices, value_type.range_description)))
