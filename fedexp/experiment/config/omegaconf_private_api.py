"""The only module that uses OmegaConf's private API. Its test fails when that API changes."""

from typing import Any

import yaml
from omegaconf._utils import get_yaml_loader
from omegaconf.resolvers import oc


def create_yaml_loader(content: bytes) -> yaml.SafeLoader:
    """Returns OmegaConf's loader for `content`, which parses 1e-3 and rejects duplicate keys."""
    loader: yaml.SafeLoader = get_yaml_loader()(content)
    return loader


def call_env_resolver(*arguments: Any) -> str | None:
    """Calls OmegaConf's own `oc.env` resolver with a variable name and an optional default."""
    return oc.env(*arguments)
