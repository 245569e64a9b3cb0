"""Reads a config file, within limits that bound the time and memory of parsing it."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedexp.core.errors import UsageError
from fedexp.experiment.config.omegaconf_private_api import create_yaml_loader

MAX_FILE_BYTES = 2 * 2**20
MAX_DEPTH = 32
MAX_EXPANDED_VALUES = 20_000  # added by aliases, and separately by interpolations

_NAME_LIST_KEYS = ("known", "features", "ignore")
_NAME_MAPPING_KEYS = ("known", "types")
_TAG_PREFIX = "tag:yaml.org,2002:"
# YAML 1.1 reads these as booleans, or as octal and base-60 integers.
_AMBIGUOUS_SCALAR_PATTERN = re.compile(r"yes|no|on|off|0\d+|\d+([_:]\d+)+", re.IGNORECASE)


def read_yaml(path: Path) -> DictConfig:
    """Returns the config in the file at `path`.

    Raises:
        UsageError: If the file is not a YAML mapping, or exceeds a limit.
    """
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise UsageError(f"{path} has {size:,} bytes. A config's limit is {MAX_FILE_BYTES:,}.")
        config = OmegaConf.create(_parse_mapping(path, path.read_bytes()))
    except (yaml.YAMLError, OSError, OmegaConfBaseException) as error:
        has_nbsp = path.is_file() and "\xa0" in path.read_text("utf-8", "replace")
        hint = "\nIt contains a non-breaking space (U+00A0). Replace it with a space." * has_nbsp
        raise UsageError(f"{path} cannot be read as YAML: {error}{hint}") from error
    # `inner: median` is short for `inner: {name: median}`, into which overrides can merge.
    node = config.get("aggregator", config)
    while isinstance(node, DictConfig) and "inner" in node:
        node.inner = {"name": node.inner} if isinstance(node.inner, str) else node.inner
        node = node.inner
    return config


@lru_cache(64)  # a sweep composes the same files for each job
def _parse_mapping(path: Path, content: bytes) -> dict[Any, Any]:
    _check_limits(path, content)
    loader = create_yaml_loader(content)
    if (root := loader.get_single_node()) is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        node_type = "sequence" if isinstance(root, yaml.SequenceNode) else "scalar"
        raise UsageError(f"{path} must be a mapping of keys and values, but it is a {node_type}.")
    _tag_names_as_strings(root, ())
    return dict(loader.construct_document(root))


def _check_limits(path: Path, content: bytes) -> None:
    """Raises `UsageError` if `content` is nested too deeply, or its aliases expand too much.

    It reads the event stream, which needs no recursion and expands no alias.
    """
    anchors: dict[str | None, tuple[int, int]] = {}  # the value count and the depth of each
    open_nodes: list[list[Any]] = [[None, 0, 0]]  # the anchor, value count and depth so far
    aliased_count = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        anchor, count, depth = None, 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = 1, MAX_DEPTH  # an alias to an open node is infinitely deep
            open_nodes.append([event.anchor, 1, 0])
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, count, depth = open_nodes.pop()
            depth += 1
        elif isinstance(event, yaml.ScalarEvent):
            anchor, count = event.anchor, 1 + len(event.value) // 1000
        elif isinstance(event, yaml.AliasEvent):
            count, depth = anchors.get(event.anchor, (1, 0))
            aliased_count += count
        anchors[anchor] = count, depth
        parent = open_nodes[-1]
        parent[1:] = parent[1] + count, max(parent[2], depth)
        location = f"{path}, line {event.start_mark and event.start_mark.line + 1}"
        if len(open_nodes) - 1 + depth > MAX_DEPTH:
            raise UsageError(f"{location}: the nesting exceeds the limit of {MAX_DEPTH} levels.")
        if aliased_count > MAX_EXPANDED_VALUES:
            raise UsageError(
                f"{location}: aliases expand to more than the limit of "
                f"{MAX_EXPANDED_VALUES:,} values."
            )


def _tag_names_as_strings(node: yaml.MappingNode, parent_keys: tuple[str, ...]) -> None:
    """Retags names as strings: in `known: {smoker: [no, yes]}`, the items are not booleans."""
    for key, value in node.value:
        keys = (*parent_keys, key.value)
        names = [key] if parent_keys and parent_keys[-1] in _NAME_MAPPING_KEYS else []
        if isinstance(value, yaml.MappingNode):
            _tag_names_as_strings(value, keys)
        elif isinstance(value, yaml.SequenceNode) and any(k in _NAME_LIST_KEYS for k in keys[-2:]):
            names += value.value
        for name in names:
            if isinstance(name, yaml.ScalarNode) and _AMBIGUOUS_SCALAR_PATTERN.fullmatch(
                name.value
            ):
                name.tag = f"{_TAG_PREFIX}str"
