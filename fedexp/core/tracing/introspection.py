"""Reads the parameters of users' functions without evaluating their annotations."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

_SIGNATURE_OPTIONS: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    # By default, an annotation that is imported under TYPE_CHECKING raises NameError.
    _SIGNATURE_OPTIONS["annotation_format"] = Format.FORWARDREF


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function, **_SIGNATURE_OPTIONS)
