"""Shortens the import of a large library by deferring modules that it rarely uses."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any


class _DeferredModule(ModuleType):
    """A proxy that imports the module of the same name at the first attribute access."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.remove_from_sys_modules()
        return getattr(import_module(self.__name__), name)

    def __dir__(self) -> list[str]:
        return dir(import_module(self.__name__))

    def remove_from_sys_modules(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


@contextmanager
def defer_imports(*module_names: str) -> Iterator[None]:
    """Within this context, importing one of `module_names` returns a lazy proxy."""
    deferred = [_DeferredModule(name) for name in module_names if name not in sys.modules]
    sys.modules.update((module.__name__, module) for module in deferred)
    gc.disable()  # the import creates a million long-lived objects, and no garbage
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for module in deferred:
            module.remove_from_sys_modules()
