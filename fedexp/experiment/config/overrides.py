"""Translates overrides as users type them into Hydra's grammar.

That grammar has no unquoted form for non-ASCII letters, parentheses or most punctuation, all of
which occur in file and column names. An override that Hydra can parse is unchanged.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from fedexp.core.errors import UsageError
from fedexp.experiment.config.options import GROUPS
from fedexp.experiment.config.yaml_files import MAX_DEPTH

# fedexp creates the run directories and configures logging itself.
_HYDRA_SETTINGS = {
    "hydra.run.dir": ".",
    "hydra.sweep.dir": "${output_dir}/.hydra/${now:%Y-%m-%d_%H-%M-%S}",
    "hydra.output_subdir": "null",
    "hydra/job_logging": "none",
    "hydra/hydra_logging": "none",
}
# A quote opens a string only at the start of an item, so O'Brien is plain text.
_TOKEN_PATTERN = re.compile(r"""(?<![^\s,:\[{(])("[^"]*"|'[^']*')|\\.|.""", re.DOTALL)
# Hydra would read the name 1.50 as the number 1.5.
_NAME_KEY_PATTERN = re.compile(r"name|dataset\.(path|test_path|label|client|group|sheet)")
_PLAIN_VALUE_PATTERN = re.compile(r"[\w./+-]*", re.ASCII)
_ESCAPE_PATTERN = re.compile(r"\$x([0-9a-f]+)\$")


def to_hydra_overrides(overrides: Sequence[str]) -> list[str]:
    """Rewrites `overrides` in Hydra's grammar, and appends fedexp's settings for Hydra.

    Keys are force-added with `++`, so that validation, not Hydra, reports an unknown one.
    """
    rewritten, keys = [], set()
    for override in overrides:
        prefixed_key, equals, value = override.partition("=")
        key = prefixed_key.lstrip("+")
        keys.add(key)
        if not (equals or key.startswith("~")):
            raise UsageError(
                f"'{override}' is not of the form key=value. "
                f"To run an experiment, write +experiment={Path(override).stem}."
            )
        if key.startswith(("hydra", "~")) or "@" in key:
            rewritten.append(override)
            continue
        _split_items(value, ",")  # checks the depth before Hydra's recursive parser sees it
        is_numeric_name = _NAME_KEY_PATTERN.fullmatch(key) and re.fullmatch(r"[\d._]+", value)
        value = f"'{value}'" if is_numeric_name else _quote_value(value)
        if key == "experiment":
            rewritten.append(f"+{key}={value}")
        elif key in GROUPS and not value.startswith("{"):
            rewritten.append(f"{key}={value}")
        elif key.endswith(".inner") and not value.startswith("{"):
            rewritten.append(f"++{key}.name={value}")
        elif column := key.partition("dataset.types.")[2]:  # a dot is part of its name
            rewritten.append(f"++dataset.types.{_escape_key(column).replace('.', '$x2e$')}={value}")
        else:
            rewritten.append(f"++{_escape_key(key)}={value}")
    return rewritten + [f"{k}={v}" for k, v in _HYDRA_SETTINGS.items() if k not in keys]


def get_override_key(override: str) -> str:
    """Returns the key that `override` sets or deletes, without Hydra's prefix."""
    return override.partition("=")[0].lstrip("+~")


def unescape_keys(config: Any) -> Any:
    """Restores the dictionary keys that `to_hydra_overrides` escaped."""
    if isinstance(config, list):
        return list(map(unescape_keys, config))
    if not isinstance(config, dict):
        return config
    return {
        unescape_text(key) if isinstance(key, str) else key: unescape_keys(value)
        for key, value in config.items()
    }


def unescape_text(text: str) -> str:
    """Restores the characters in `text` that `to_hydra_overrides` escaped."""
    return _ESCAPE_PATTERN.sub(lambda match: chr(int(match[1], 16)), text)


def _escape_key(key: str) -> str:
    """Writes each special character of `key` as `$xHEX$`, since Hydra has no quoted keys."""
    return re.sub(r"[^\w$./-]", lambda match: f"$x{ord(match[0]):x}$", key, flags=re.ASCII)


def _quote_value(text: str) -> str:
    """Quotes each item that Hydra cannot parse, and keeps the sweeps, lists and dicts around it."""
    if _can_parse_value(text):
        return text
    text = text.strip()
    if len(items := _split_items(text, ",")) > 1:
        return ",".join(map(_quote_value, items))
    if text.startswith("[") and text.endswith("]"):
        return f"[{_quote_value(text[1:-1])}]"
    if text.startswith("{") and text.endswith("}"):
        return f"{{{','.join(map(_quote_pair, _split_items(text[1:-1], ',')))}}}"
    if text.count("[") > text.count("]") or text.startswith(("{", "'", '"')):
        return text  # an unclosed list, dict or string, which Hydra reports
    return QuotedString(text, Quote.single).with_quotes()


def _quote_pair(text: str) -> str:
    key, *value_parts = _split_items(text, ":")
    if not value_parts:
        return text
    key = re.sub(r"""^(["'])(.*)\1$""", r"\2", key.strip())
    return f"{_escape_key(key)}:{_quote_value(':'.join(value_parts))}"


def _can_parse_value(value: str) -> bool:
    try:
        return bool(
            _PLAIN_VALUE_PATTERN.fullmatch(value)
            or OverridesParser.create().parse_override(f"k={value}")
        )
    except HydraException:
        return False


def _split_items(text: str, separator: str) -> list[str]:
    """Splits at each `separator` that is outside brackets and quotes."""
    items, start, depth = [], 0, 0
    for token in _TOKEN_PATTERN.finditer(text):
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if depth > MAX_DEPTH:
            raise UsageError(f"An override's nesting exceeds the limit of {MAX_DEPTH} levels.")
        if token[0] == separator and depth <= 0:
            items.append(text[start : token.start()])
            start = token.end()
    return [*items, text[start:]]
