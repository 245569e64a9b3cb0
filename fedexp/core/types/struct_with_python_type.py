"""TensorFlow Federated's spelling of a struct type that has a container."""

from typing import Any

from fedexp.core.types.definitions import StructType


class _StructWithPythonTypeMeta(type):
    def __call__(cls, elements: Any, container_type: type) -> StructType:
        return StructType(elements, container_type)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, StructType) and instance.container is not None


class StructWithPythonType(metaclass=_StructWithPythonTypeMeta):
    """Constructs a `StructType` with a `container`, and matches such types in `isinstance`.

    Args:
        elements: The members, as for `StructType`.
        container_type: The Python class in which values of the type are returned.
    """
