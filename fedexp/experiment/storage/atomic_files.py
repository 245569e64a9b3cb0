"""Atomic file writes: a killed process or a full disk leaves no partial file."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

_STAGING_DIRECTORY = ".partial"


@contextmanager
def replace_file(path: Path, permissions: int = 0o666) -> Iterator[IO[bytes]]:
    """Yields a temporary file that replaces `path` if the block exits without an exception.

    Args:
        path: The file to create or replace.
        permissions: The mode of the new file, before the umask is applied.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    temporary_path.unlink(missing_ok=True)  # an existing file would keep its permissions
    try:
        with open(temporary_path, "wb", opener=partial(os.open, mode=permissions)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Atomically writes `text` to `path` as UTF-8."""
    with replace_file(path) as file:
        file.write(text.encode())


@contextmanager
def stage_files(directory: Path) -> Iterator[Path]:
    """Yields a temporary directory whose files move into `directory` once all are complete."""
    staging_directory = directory / _STAGING_DIRECTORY
    shutil.rmtree(staging_directory, ignore_errors=True)  # a killed process may have left it
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        paths = list(staging_directory.iterdir())
        for path in paths:
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        for path in paths:
            path.replace(directory / path.name)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
