"""The execution context, which runs a computation when Python calls it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pkgutil import resolve_name
from typing import Any, Protocol

from fedexp.core.backend import get_backend_name

_DEFAULT_CONTEXT_CLASSES = {"tensorflow": "fedexp:Engine", "jax": "fedexp:JaxEngine"}


class ExecutionContext(Protocol):
    def invoke(self, computation: Any, argument: Any) -> Any:
        """Runs a `Computation` on a Python `argument`, which is `None` if it takes none."""


_active_context: ContextVar[ExecutionContext | None] = ContextVar("context", default=None)


def get_current_context() -> ExecutionContext:
    return _active_context.get() or _create_default_context(get_backend_name())


@contextmanager
def using(context: ExecutionContext) -> Iterator[None]:
    """Context manager that selects the runtime on which called computations run.

    Args:
        context: The runtime for the `with` block, such as an `Engine` or a `Reference`.
    """
    token = _active_context.set(context)
    try:
        yield
    finally:
        _active_context.reset(token)


@cache
def _create_default_context(backend_name: str) -> ExecutionContext:
    context: ExecutionContext = resolve_name(_DEFAULT_CONTEXT_CLASSES[backend_name])()
    return context
