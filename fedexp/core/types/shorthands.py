"""Recognizes the Python values that denote a dtype, a shape or a named struct member."""

from typing import Any

import numpy as np


def to_dtype(spec: Any) -> np.dtype[Any]:
    """Converts `spec` to a NumPy dtype. Python's `int` and `float` map to 32-bit dtypes."""
    if isinstance(spec, str) and spec == "string":
        return np.dtype(np.str_)
    if spec is int or spec is float:
        return np.dtype(np.int32 if spec is int else np.float32)
    dtype: np.dtype[Any] = np.dtype(getattr(spec, "as_numpy_dtype", spec))
    return np.dtype(np.str_) if dtype.kind in "OSUT" else dtype


def is_dtype(spec: Any) -> bool:
    if isinstance(spec, type):
        return issubclass(spec, np.generic | int | float | str | bytes)
    if isinstance(spec, str):
        return spec in ("string", "bfloat16") or (len(spec) > 2 and spec in np.sctypeDict)
    return isinstance(spec, np.dtype) or hasattr(spec, "as_numpy_dtype")


def is_shape(spec: Any) -> bool:
    if isinstance(spec, list | tuple):
        return all(d is None or isinstance(d, int | np.integer) for d in spec)
    return spec is None or hasattr(spec, "as_list")


def is_named_member(spec: Any) -> bool:
    """Returns whether `spec` is a `(name, type)` pair, and not a `(dtype, shape)` pair."""
    is_pair = type(spec) is tuple and len(spec) == 2
    return (
        is_pair
        and isinstance(spec[0], str | None)
        and not (is_dtype(spec[0]) and is_shape(spec[1]))
    )
