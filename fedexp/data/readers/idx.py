"""Reads the IDX format of MNIST and Fashion-MNIST."""

import gzip
import zlib
from math import prod
from pathlib import Path

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array

MAX_ARRAY_BYTES = 2**31
_UINT8_MAGIC = b"\0\0\x08"


def read_idx(path: Path, rank: int) -> Array:
    """Returns the uint8 array with `rank` dimensions in `path`, which may be gzipped."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            header = file.read(4 + 4 * rank)
            if len(header) < 4 + 4 * rank or header[:4] != _UINT8_MAGIC + bytes([rank]):
                raise UsageError(f"{path} is not an IDX file of bytes with {rank} dimensions.")
            shape = np.frombuffer(header, ">u4", offset=4).tolist()
            if prod(shape) > MAX_ARRAY_BYTES:
                raise UsageError(
                    f"{path} declares the shape {shape}, which exceeds the limit of 2 GiB."
                )
            content = file.read(prod(shape) + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} cannot be read: {error}. Download the file again.") from error
    if len(content) != prod(shape):
        raise UsageError(
            f"{path} does not match its declared shape {shape}. Download the file again."
        )
    return np.frombuffer(content, np.uint8).reshape(shape)
