"""Detects a full disk, and reserves the space needed to record the failure."""

import errno
import os
import shutil
import tempfile
from pathlib import Path
from shlex import quote
from typing import IO

from fedexp.experiment.storage.results import RunFailedError


class DiskFullError(RunFailedError):
    """A write failed for lack of space. `strerror` is the OS message, as in `OSError`."""

    strerror = ""


def create_disk_full_error(directory: Path, error: BaseException) -> DiskFullError:
    """Wraps `error` with a message that says how to continue.

    Args:
        directory: The path that could not be written. If it is a run directory, the message
            suggests `fedexp resume`.
        error: The `OSError` or `DiskFullError` that the write raised.
    """
    can_resume = (directory / "config.yaml").exists()
    fix = f"run: fedexp resume {quote(str(directory))}" if can_resume else "repeat the command."
    reason = str(getattr(error, "strerror", error))
    failure = DiskFullError(f"{directory} cannot be written: {reason}. Free some space, then {fix}")
    failure.strerror = reason
    return failure


def reserve_space(directory: Path, byte_count: int) -> IO[bytes]:
    """Returns a temporary file of `byte_count` bytes in `directory`. Closing it frees them."""
    reserve = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
    reserve.write(os.urandom(byte_count))  # a file system may compress zeros
    return reserve


def check_free_space(directory: Path, byte_count: int) -> None:
    """Raises `OSError` with `ENOSPC` unless `directory` has `byte_count` free bytes.

    Call it before a write that crashes the process on a full disk, as memory maps and HDF5 do.
    """
    if byte_count > shutil.disk_usage(directory).free:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(directory))


def is_disk_full(error: BaseException) -> bool:
    """Whether `error` reports a full disk, an exceeded quota or a file size limit."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
