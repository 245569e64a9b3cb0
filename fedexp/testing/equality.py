"""Deep comparison of nested results, on any backend."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_NUMERIC_TYPES = np.ndarray | np.generic | int | float | complex
_SPARSE_COMPONENTS = "indices", "values", "dense_shape"


def difference(
    found: Any, expected: Any, tolerance: float = 0.0, path: str = "result"
) -> str | None:
    """Describes the first mismatch between two nested values.

    Dtypes may differ, but shapes may not. A list equals a tuple, and NaN equals NaN.

    Args:
        found: The actual value: Python values, NumPy arrays, or tensors of TensorFlow or JAX,
            nested in mappings, lists and tuples.
        expected: The value to compare it with.
        tolerance: The allowed absolute error of floats, as a fraction of the largest finite
            magnitude in the expected array, or of 1 if that is larger.
        path: The name of `found` in the description.

    Returns:
        A description such as `result['a'][0] is 1, not 2`, or `None` if the values are equal.
    """
    actual, expected = _to_host_value(found), _to_host_value(expected)

    def compare_members(members: Iterable[tuple[Any, Any, Any]]) -> str | None:
        mismatches = (difference(a, b, tolerance, f"{path}[{key!r}]") for key, a, b in members)
        return next(filter(None, mismatches), None)

    if _is_sparse_tensor(actual) and _is_sparse_tensor(expected):
        return compare_members(
            (name, getattr(actual, name), getattr(expected, name)) for name in _SPARSE_COMPONENTS
        )
    match actual, expected:
        case Mapping(), Mapping() if actual.keys() == expected.keys():
            return compare_members((key, actual[key], expected[key]) for key in expected)
        case list() | tuple(), list() | tuple():
            if len(actual) != len(expected):
                return f"{path} has {len(actual)} elements, not {len(expected)}"
            return compare_members(zip(range(len(actual)), actual, expected, strict=True))
    if isinstance(actual, _NUMERIC_TYPES) or isinstance(expected, _NUMERIC_TYPES):
        return _compare_arrays(actual, expected, tolerance, path)
    has_container = any(isinstance(v, Mapping) or _is_sparse_tensor(v) for v in (actual, expected))
    is_different = has_container or actual != expected
    return f"{path} is {actual!r}, not {expected!r}" if is_different else None


def _get_loaded_tensorflow() -> Any:
    """Returns TensorFlow if it is imported. Otherwise no value can be one of its tensors."""
    return sys.modules.get("tensorflow")


def _is_sparse_tensor(value: Any) -> bool:
    tf = _get_loaded_tensorflow()
    return tf is not None and isinstance(value, tf.SparseTensor)


def _to_host_value(value: Any) -> Any:
    """Converts a dense tensor to NumPy, and returns any other `value` unchanged."""
    if isinstance(value, _NUMERIC_TYPES):
        return value
    if hasattr(type(value), "__array_namespace__"):  # the array API standard, which JAX implements
        return np.asarray(value)
    if (tf := _get_loaded_tensorflow()) is None:
        return value
    if isinstance(value, tf.TensorArray):
        value = value.stack()
    return value.numpy() if isinstance(value, tf.Tensor | tf.Variable) else value


def _compare_arrays(actual: Any, expected: Any, tolerance: float, path: str) -> str | None:
    try:
        actual, expected = np.asarray(actual), np.asarray(expected)
    except ValueError:
        return f"{path} is {actual!r}, not {expected!r}"
    if actual.shape != expected.shape:
        return f"{path} has the shape {actual.shape}, not {expected.shape}"
    dtype_kinds = {actual.dtype.kind, expected.dtype.kind}
    if dtype_kinds <= set("biufcV") and dtype_kinds & set("fcV"):
        # Without the cast, NumPy would round a Python float to the other operand's float32.
        wide_dtype = complex if "c" in dtype_kinds else float
        actual, expected = actual.astype(wide_dtype), expected.astype(wide_dtype)
        scale = np.max(np.abs(expected), initial=1.0, where=np.isfinite(expected))
        is_equal = np.isclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
    else:
        is_equal = actual.astype(object) == expected.astype(object)
    if np.all(is_equal):
        return None
    index = tuple(np.argwhere(~np.asarray(is_equal))[0].tolist())
    return f"{path}{list(index) or ''} is {actual[index]}, not {expected[index]}"
