"""TensorFlow Federated's module paths, such as `tff.templates`, for fedexp's top-level names.

The modules have no source files: a `tensorflow.py` or `types.py` in the package would shadow the
real module whenever the package directory is on `sys.path`.
"""

import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

_TYPE_ERRORS = "TypeNotAssignableError TypesNotEquivalentError"
# A member is a top-level name, or `tff_name=top_level_name`.
_MEMBERS = {
    "framework": f"Computation {_TYPE_ERRORS}",
    "templates": "IterativeProcess",
    "tensorflow": "computation=tf_computation to_type",
    "types": f"""
        AbstractType FederatedType FunctionType PlacementType SequenceType StructType
        StructWithPythonType TensorType Type tensorflow_to_type=to_type to_type {_TYPE_ERRORS}""",
}


def register_namespaces(package: str, get_export: Callable[[str], Any]) -> dict[str, ModuleType]:
    """Makes each namespace importable from `package`, and returns them by name."""
    modules: dict[str, ModuleType] = {}
    for path, members in _MEMBERS.items():
        pairs = (member.partition("=") for member in members.split())
        exports = {name: export or name for name, _, export in pairs}
        module = modules[path] = _create_module(f"{package}.{path}", exports, get_export)
        sys.modules[module.__name__] = module
    return modules


def _create_module(
    module_name: str, exports: Mapping[str, str], get_export: Callable[[str], Any]
) -> ModuleType:
    """Members are resolved on access, because most of them import TensorFlow."""

    def get_member(name: str) -> Any:
        if name not in exports:
            raise AttributeError(f"module '{module_name}' has no attribute '{name}'")
        return get_export(exports[name])

    module = module_from_spec(ModuleSpec(module_name, loader=None))
    namespace = vars(module)
    namespace.update(
        __getattr__=get_member, __all__=list(exports), __dir__=lambda: [*namespace, *exports]
    )
    return module
