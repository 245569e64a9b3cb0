"""Reads the Python version of CIFAR-10, with an unpickler that can only construct arrays."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.io.archives import unpack_file
from fedexp.data.io.cache import create_scratch_directory
from fedexp.data.io.file_discovery import translate_read_errors

_ALLOWED_GLOBALS = {
    "_reconstruct": np.empty(0).__reduce__()[0],
    "ndarray": np.ndarray,
    "dtype": np.dtype,
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith("numpy") or name not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"the pickle calls {module}.{name}, which is not allowed")
        return _ALLOWED_GLOBALS[name]


def read_cifar10_archive(archive: Path) -> list[tuple[Array, Array]]:
    """Returns the (images, labels) of the training and the test split in `archive`."""
    with create_scratch_directory() as scratch_directory:
        directory = unpack_file(archive, scratch_directory)
        return [
            _read_batches(archive, sorted(directory.rglob(pattern)))
            for pattern in ("data_batch_*", "test_batch")
        ]


def _read_batches(archive: Path, files: list[Path]) -> tuple[Array, Array]:
    if not files:
        raise UsageError(f"{archive} is not cifar-10-python.tar.gz: its batch files are missing.")
    images, labels = [], []
    for path in files:
        with (
            translate_read_errors(f"{path.name} in {archive}", pickle.UnpicklingError, KeyError),
            path.open("rb") as file,
        ):
            batch = _ArrayUnpickler(file, encoding="bytes").load()
            images.append(batch[b"data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
            labels += batch[b"labels"]
    return np.concatenate(images), np.array(labels, np.int32)
