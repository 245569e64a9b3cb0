"""The only module that uses Hydra's private API. Its test fails when that API changes."""

from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.plugins.config_source import ConfigSource


def get_hydra_application() -> Any:
    """Returns the `hydra._internal.hydra.Hydra` object of the active `hydra.initialize` context.

    `hydra.main`, the public way to run and sweep, crashes on Python 3.14.
    """
    return GlobalHydra.instance().hydra


def parse_config_header(text: str) -> dict[str, str | None]:
    """Returns the directives at the top of a config's `text`, such as `# @package _global_`."""
    return ConfigSource._get_header_dict(text)
