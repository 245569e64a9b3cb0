"""Writes NumPy's .npz format one array at a time, so that only one needs to be in memory."""

from typing import Any
from zipfile import ZipFile

import numpy as np


def write_array(archive: ZipFile, name: str, array: Any) -> None:
    """Adds `array` to `archive`, from which `numpy.load` reads it under `name`."""
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.save(member, array, allow_pickle=False)
