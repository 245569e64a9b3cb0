"""Run-time assertions for JAX. XLA cannot raise, so a traced function returns them as flags."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import jax.numpy as jnp

from fedexp.core.errors import raise_assertion_error
from fedexp.core.types.values import Tensor

AssertionFlags = dict[str, Tensor]  # by error message: whether every check passed

_active_flags: ContextVar[AssertionFlags | None] = ContextVar("assertion_flags", default=None)


def assert_all(condition: Tensor, message: str) -> None:
    """Records `condition` for the enclosing `collect_assertions`, or else checks it at once.

    Inside a JAX transformation, such as `jax.vmap`, call it only under `collect_assertions`.
    """
    flags = _active_flags.get()
    if flags is not None:
        flags[message] = jnp.all(condition) & flags.get(message, True)
    elif not jnp.all(condition):
        raise_assertion_error(message)


def assert_flags(flags: Mapping[str, Tensor]) -> None:
    """Passes the flags that `collect_assertions` returned to `assert_all`."""
    for message, flag in flags.items():
        assert_all(flag, message)


def collect_assertions[Result](
    function: Callable[..., Result], *arguments: Any
) -> tuple[Result, AssertionFlags]:
    """Returns `function(*arguments)`, and the flags of the assertions that it made."""
    flags: AssertionFlags = {}
    token = _active_flags.set(flags)
    try:
        return function(*arguments), flags
    finally:
        _active_flags.reset(token)


def is_collecting_assertions() -> bool:
    return _active_flags.get() is not None
