"""Memory-mapped arrays. This is the only module that uses NumPy's private `memmap._mmap`."""

import mmap
import sys

import numpy as np

from fedexp.core.types.values import Array


def release_mapped_pages(array: Array) -> None:
    """Drops the pages of `array` from the resident set, if it is a read-only memory map."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if isinstance(array, np.memmap) and array.mode == "r" and sys.platform != "win32":
        array._mmap.madvise(mmap.MADV_DONTNEED)  # type: ignore[attr-defined]
