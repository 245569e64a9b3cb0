"""Parses and validates `composition.transforms`, and fits the arguments of `normalize`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import isfinite
from typing import Any, NamedTuple

import numpy as np

from fedexp.core.errors import UsageError, suggest_name
from fedexp.core.types.values import Array
from fedexp.data.columns import ChunkedColumns
from fedexp.data.text import TokenizerConfig


class _ArgumentRule(NamedTuple):
    description: str
    is_valid: Callable[[Any], bool]


def _is_integer(value: Any, min_value: int = 1, max_value: int = 10**6) -> bool:
    return type(value) is int and min_value <= value <= max_value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and isfinite(value)


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) and value else [value]


def _create_list_rule(description: str, is_valid: Callable[[Any], bool]) -> _ArgumentRule:
    """Returns the rule for one value or a non-empty list of values that satisfy `is_valid`."""
    return _ArgumentRule(description, lambda value: all(map(is_valid, _to_list(value))))


_COUNT_RULE = _ArgumentRule("an integer from 1 to 1,000,000", _is_integer)
_SHAPE_RULE = _create_list_rule("positive integers", _is_integer)
# The arguments of each transform. The first may be given without its name.
_ARGUMENT_RULES: dict[str, dict[str, _ArgumentRule]] = {
    "cap": {"rows": _ArgumentRule("a positive integer", lambda rows: _is_integer(rows, 1, 10**9))},
    "tokenize": {
        "unit": _ArgumentRule("character or word", lambda unit: unit in ("character", "word")),
        "length": _COUNT_RULE,
        "vocabulary": _COUNT_RULE,
    },
    "normalize": {
        "mean": _create_list_rule("numbers", _is_number),
        "deviation": _create_list_rule("positive numbers", lambda x: _is_number(x) and x > 0),
    },
    "standardize": {},
    "reshape": {"shape": _SHAPE_RULE},
    "crop": {
        "size": _SHAPE_RULE,
        "padding": _ArgumentRule("from 0 to 1,000", lambda padding: _is_integer(padding, 0, 1000)),
    },
    "flip": {},
}
_REQUIRED_ARGUMENTS = {"cap": "rows", "reshape": "shape", "crop": "size"}


class TransformStep(NamedTuple):
    """A transform and its keyword arguments. `preprocessing.json` stores it as a pair."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class TransformConfig:
    """The validated `composition.transforms`.

    Attributes:
        cap: The maximum number of training rows of a client, applied when the store is written.
        tokenize: The arguments of `tokenize`, which is also applied when the store is written.
        steps: The transforms that run on each batch, in order.
    """

    cap: int | None = None
    tokenize: Mapping[str, Any] | None = None
    steps: Sequence[TransformStep] = field(default_factory=list)

    def resolve_tokenizer_config(self, default: TokenizerConfig) -> TokenizerConfig:
        """Returns `default`, overridden by the arguments of `tokenize`."""
        return replace(default, **self.tokenize or {})

    @property
    def needs_fitting(self) -> bool:
        """Whether `normalize` has no arguments, so that they are computed from the rows."""
        return TransformStep("normalize", {}) in self.steps


def parse_transforms(entries: Sequence[Any]) -> TransformConfig:
    """Parses `entries`, each a transform's name or a mapping from the name to its arguments.

    Raises:
        UsageError: If a transform is unknown or repeated, or an argument is invalid or missing.
    """
    steps = list(map(_parse_step, entries))
    arguments = dict(steps)
    if len(arguments) < len(steps):
        names = [step.name for step in steps]
        raise UsageError(f"composition.transforms names {max(names, key=names.count)} twice.")
    if len(arguments.get("normalize", ())) == 1:
        raise UsageError("In composition.transforms, normalize takes both mean and deviation.")
    batch_steps = [step for step in steps if step.name not in ("cap", "tokenize")]
    max_rows = arguments.get("cap", {}).get("rows")
    return TransformConfig(max_rows, arguments.get("tokenize"), batch_steps)


def fit_transform_steps(steps: Sequence[TransformStep], x: Array) -> list[TransformStep]:
    """Returns `steps`, with a bare `normalize` given each channel's moments in the rows `x`."""
    fitted_steps: list[TransformStep] = []
    row_shape: Sequence[int] = x.shape[1:]
    for name, arguments in steps:
        row_shape = _to_list(arguments["shape"]) if name == "reshape" else row_shape
        if name == "normalize" and not arguments:
            if any(step.name == "standardize" for step in fitted_steps):
                raise UsageError("In composition.transforms, put normalize before standardize.")
            channel_count = 1 if len(row_shape) in (0, 2) else row_shape[-1]
            arguments = _compute_channel_moments(x, channel_count)
        fitted_steps.append(TransformStep(name, arguments))
    return fitted_steps


def _compute_channel_moments(x: Array, channel_count: int) -> dict[str, Any]:
    if x[0].size % channel_count:
        raise UsageError(f"composition.transforms cannot reshape rows of the shape {x.shape[1:]}.")
    # Shifting by one sample avoids cancellation in the variance.
    shift = x[0].reshape(-1, channel_count)[0].astype(np.float64)
    sums = np.zeros((2, channel_count))
    for chunk in ChunkedColumns.from_array(x).read_chunks():
        shifted = chunk["x"].reshape(-1, channel_count) - shift
        sums += np.einsum("rc->c", shifted), np.einsum("rc,rc->c", shifted, shifted)
    mean, mean_square = sums / (x.size // channel_count)
    deviation = np.sqrt(np.maximum(mean_square - mean**2, 0))
    return {
        "mean": (shift + mean).tolist(),
        "deviation": np.where(deviation, deviation, 1).tolist(),
    }


def _parse_step(entry: Any) -> TransformStep:
    if isinstance(entry, Mapping) and len(entry) != 1:
        raise UsageError(
            f"Each entry of composition.transforms must be one transform, such as flip or "
            f"{{crop:24}}, but one is {entry}."
        )
    name, arguments = (
        next(iter(entry.items())) if isinstance(entry, Mapping) else (str(entry), None)
    )
    if name not in _ARGUMENT_RULES:
        raise UsageError(
            f"composition.transforms has no '{name}'. {suggest_name(name, _ARGUMENT_RULES)}"
        )
    rules = _ARGUMENT_RULES[name]
    if not isinstance(arguments, Mapping):
        arguments = {} if arguments is None else {next(iter(rules), "argument"): arguments}
    for key, value in arguments.items():
        if key not in rules:
            raise UsageError(
                f"The transform {name} takes no {key}. {suggest_name(str(key), rules)}"
            )
        if not rules[key].is_valid(value):
            raise UsageError(
                f"In composition.transforms, {name}.{key} must be {rules[key].description}, "
                f"not {value!r}."
            )
    if (required_key := _REQUIRED_ARGUMENTS.get(name)) and required_key not in arguments:
        raise UsageError(f"The transform {name} needs its {required_key}: {{{name}:...}}.")
    return TransformStep(name, dict(arguments))
