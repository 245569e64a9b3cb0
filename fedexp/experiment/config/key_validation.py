"""Validates one config value against its key's annotation, with pydantic."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fedexp.core.errors import UsageError, suggest_name
from fedexp.experiment.config.declarations import Key

_RANGE_ERRORS = ("greater_than", "less_than", "predicate_failed")
_BOOLEANS = {
    **dict.fromkeys(("yes", "y", "on", "true", "1"), True),
    **dict.fromkeys(("no", "n", "off", "false", "0"), False),
}


def validate_value(key: Key, value: Any) -> Any:
    """Returns `value` as the type of `key`, whose name is its full name.

    Raises:
        UsageError: If `value` has another type, or is outside the key's range or choices.
    """
    converted = _convert_scalars(value, key.value_type.scalar)
    try:
        return _create_adapter(key.annotation).validate_python(converted, strict=True)
    except ValidationError as error:
        raise UsageError(_describe_error(key, value, error)) from None


@cache
def _create_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


def _convert_scalars(value: Any, scalar_type: Any) -> Any:
    """Converts between strings and `scalar_type`, and leaves any other value for pydantic.

    `oc.env` gives numbers as strings, and YAML parses a column named 2024 as a number. pydantic's
    lax mode would cover the former, but would also accept true and 3.0 as integers.
    """
    if isinstance(value, list) and scalar_type is not Any:
        return [_convert_scalars(item, scalar_type) for item in value]
    if isinstance(value, dict):
        return {
            str(name): item if scalar_type is Any else _convert_scalars(item, scalar_type)
            for name, item in value.items()
        }
    if scalar_type is bool and isinstance(value, str | int):
        return _BOOLEANS.get(str(value).lower(), value)
    if scalar_type is str and isinstance(value, int | float | Path):
        return str(value)
    if scalar_type in (int, float, Path) and isinstance(value, str):
        with suppress(ValueError):
            return scalar_type(value)
    return value


def _describe_error(key: Key, value: Any, error: ValidationError) -> str:
    details, value_type = error.errors()[0], key.value_type
    error_type, item = details["type"], details["input"]
    if error_type == "too_long":
        max_length = details["ctx"]["max_length"]
        return f"{key.name} has {len(value):,} entries, and the limit is {max_length}."
    if error_type == "literal_error" and isinstance(item, str):
        return f"{key.name} cannot be '{item}'. {suggest_name(item, value_type.choices)}"
    if error_type.startswith(_RANGE_ERRORS):
        return f"{key.name} must be {value_type.range_description}, but it is {value!r}."
    example = f" An example is {value_type.example}." if value_type.example else ""
    return f"{key.name} must be {value_type.description}, but it is {value!r}.{example}"
