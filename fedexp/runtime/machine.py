"""Process-wide settings that a framework reads once, at its start, and that affect results."""

import ctypes
import platform
import sys
from typing import NamedTuple

from fedexp.backends.tensorflow.process_settings import start_tensorflow
from fedexp.core.backend import find_conflicting_backend, set_backend
from fedexp.core.errors import UsageError


class _PinnedSettings(NamedTuple):
    threads: int
    gpus: bool


_pinned_settings: _PinnedSettings | None = None


def can_pin(threads: int, gpus: bool = False, backend: str = "tensorflow") -> bool:
    """Whether `pin` would succeed with these arguments."""
    return _find_conflict(threads, gpus, backend) is None


def pin(threads: int, gpus: bool = False, backend: str = "tensorflow") -> None:
    """Starts the backend with the settings that make results bitwise reproducible.

    Call it before importing TensorFlow or Keras. The settings last as long as the process.

    Args:
        threads: TensorFlow's threads for each kernel. They affect a convolution's rounding.
        gpus: Whether TensorFlow may see the GPUs.
        backend: "tensorflow" or "jax". JAX ignores the other two arguments.

    Raises:
        UsageError: If the process has already started a backend with other settings.
    """
    global _pinned_settings
    if conflict := _find_conflict(threads, gpus, backend):
        raise UsageError(f"{conflict}. Run this job with a command of its own.")
    set_backend(backend)
    if backend == "tensorflow" and _pinned_settings is None:
        start_tensorflow(threads, gpus)
        _pinned_settings = _PinnedSettings(threads, gpus)


def _find_conflict(threads: int, gpus: bool, backend: str) -> str | None:
    if active_backend := find_conflicting_backend(backend):
        return f"This process already uses the backend {active_backend}, so it cannot use {backend}"
    tensorflow = sys.modules.get("tensorflow")
    if backend != "tensorflow" or tensorflow is None:
        return None
    if _pinned_settings is None or _pinned_settings.threads != threads:
        consequence = f"executor.threads={threads} cannot take effect"
    elif _pinned_settings.gpus == gpus or not tensorflow.config.list_physical_devices("GPU"):
        return None
    elif gpus:
        consequence = "executor=devices cannot see the GPUs"
    else:
        consequence = "it cannot hide the GPUs from an executor other than devices"
    return f"TensorFlow has already started in this process with other settings, so {consequence}"


def return_freed_memory() -> None:
    """Returns glibc's free pages to the system, after work whose buffers no round will reuse."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
