"""Exception classes, and helpers that add a source location or a suggestion to a message."""

import functools
import linecache
import os
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from types import FrameType
from typing import NamedTuple, NoReturn

NO_CLIENTS_MESSAGE = "federated_mean has no value over zero clients."
SUM_OVERFLOW_MESSAGE = "A secure sum overflows its dtype. Use a wider one."
NO_GRADIENT_MESSAGE = "The model's loss has no gradient for any of its trainable weights."
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_INTERNAL_PATHS = (
    *(os.path.join(_PACKAGE, name, "") for name in ("core", "backends")),
    functools.__file__,
)


class SourceLocation(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": {code}" if code else "")


def get_caller_location() -> SourceLocation:
    """Returns the location of the innermost stack frame outside the core and the backends."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_INTERNAL_PATHS):
        frame = frame.f_back
    return SourceLocation(frame.f_code.co_filename, frame.f_lineno)


class UsageError(Exception):
    """An invalid config, data file or model. The message says how to fix it."""


class TracingError(TypeError):
    """A `TypeError` for a computation that fails to type-check while it is traced.

    Args:
        message: The description of the error.
        hint: A suggested fix, which is appended to the message.

    Attributes:
        where: The file and line of the user's code that caused the error.
    """

    def __init__(self, message: str, hint: str = "") -> None:
        self.where = get_caller_location()
        super().__init__(f"{message}\n  at {self.where}" + (f"\n  {hint}" if hint else ""))


class ComputationError(ValueError):
    """A `ValueError` for an invalid value at run time, such as an index out of range."""


class TypeNotAssignableError(TypeError):
    """A `TypeError` for a value whose type is not assignable to the expected type."""


class TypesNotEquivalentError(TypeError):
    """A `TypeError` for two types that are not assignable from each other."""


def raise_assertion_error(message: str) -> NoReturn:
    """Raises the documented exception for a run-time assertion that failed with `message`."""
    raise (RuntimeError if message == NO_CLIENTS_MESSAGE else ComputationError)(message)


def suggest_name(name: str, valid: Iterable[str]) -> str:
    """Returns a sentence with the closest match to `name` in `valid`, or else with all of them."""
    names = sorted(valid)
    if nearest := get_close_matches(name.lower(), names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There is none to choose from."
