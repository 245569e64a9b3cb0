"""The on-disk cache of prepared data.

An entry is a directory. Its key covers the input files, the settings and the code, so it is never
stale. One process builds it under a file lock, and commits it by an atomic rename.
"""

import hashlib
import json
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from fedexp.core.errors import UsageError

DEFAULT_BUDGET_GIGABYTES = 20
# The coarsest among file systems. A second write within this interval may not change a timestamp.
TIMESTAMP_RESOLUTION_SECONDS = 2.0
_MIN_BYTES_TO_WAIT = 2**26
_STALE_LOCK_SECONDS = 7 * 24 * 3600
_MANIFEST_FILE = "manifest.json"
_SAMPLE_BLOCK_COUNT, _SAMPLE_BLOCK_BYTES = 64, 2**16


class _InputFileStat(NamedTuple):
    """Unlike the modification time, the change time cannot be reset by a copy or a restore."""

    path: str
    inode: int
    byte_count: int
    modification_time_ns: int
    change_time_ns: int


def get_cache_directory() -> Path:
    """Returns `$FEDEXP_CACHE`, or else the platform's cache directory for fedexp."""
    return Path(os.environ.get("FEDEXP_CACHE") or user_cache_path("fedexp")).absolute()


def open_cached[Result](
    files: Sequence[Path],
    settings: Any,
    build_entry: Callable[[Path], None],
    open_entry: Callable[[Path], Result],
) -> Result:
    """Opens the cache entry for `files` and `settings`, and first builds it if there is none.

    Args:
        files: The input files of `build_entry`.
        settings: All other inputs of `build_entry`. Its `repr` is part of the key.
        build_entry: Writes the entry's files to an empty directory.
        open_entry: Reads that directory. Its result must keep the files that it needs open,
            because another process may evict the entry.

    Raises:
        UsageError: If the cache is not writable, or `files` change while the entry is built.
    """
    stats = _stat_files(files)
    key = hashlib.sha256(repr((stats, settings, _compute_code_version())).encode()).hexdigest()[:32]
    entry = _create_entries_directory() / key
    try:
        with FileLock(entry.with_suffix(".lock")):
            if _is_entry_intact(entry):
                os.utime(entry)
                return open_entry(entry)
            is_cacheable = _wait_for_stable_timestamps(stats)
            with _create_partial_directory(entry) as partial_directory:
                build_entry(partial_directory)
                if _stat_files(files) != stats:
                    raise UsageError("The data files changed while they were read. Try again.")
                if not is_cacheable:
                    return open_entry(partial_directory)
                _commit_entry(partial_directory, entry)
            _evict_entries(entry)
            return open_entry(entry)
    except OSError as error:
        raise _create_cache_error(error) from error


def open_uncached[Result](
    build_entry: Callable[[Path], None], open_entry: Callable[[Path], Result]
) -> Result:
    """Like `open_cached`, but always builds: the inputs of a user's code are unknown."""
    with create_scratch_directory() as directory:
        build_entry(directory)
        return open_entry(directory)


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """Yields a private temporary directory in the cache. After a crash, eviction removes it."""
    entry = _create_entries_directory() / uuid4().hex
    with FileLock(entry.with_suffix(".lock")), _create_partial_directory(entry) as directory:
        yield directory
    entry.with_suffix(".lock").unlink(missing_ok=True)


def check_disk_space(directory: Path, required_bytes: int, description: str) -> None:
    """Raises `UsageError`, starting with `description`, if `directory` lacks `required_bytes`."""
    if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
        raise UsageError(
            f"{description} needs {required_bytes / 1e6:,.2f} MB in {get_cache_directory()}, "
            f"where {free_bytes / 1e6:,.2f} MB are free. Free disk space, or set FEDEXP_CACHE to "
            "a directory on a larger disk."
        )


def _create_entries_directory() -> Path:
    directory = get_cache_directory() / "entries"
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)  # the rows may be confidential
    except OSError as error:
        raise _create_cache_error(error) from error
    return directory


def _create_cache_error(error: OSError) -> UsageError:
    return UsageError(
        f"The data could not be prepared: {error}. The cache is in {get_cache_directory()}; "
        "set FEDEXP_CACHE to use another directory."
    )


def _wait_for_stable_timestamps(stats: Sequence[_InputFileStat]) -> bool:
    """Returns whether any further write would change `stats`. It waits only for large inputs."""
    ages = [
        abs(time.time() - timestamp / 1e9)
        for stat in stats
        for timestamp in (stat.modification_time_ns, stat.change_time_ns)
    ]
    delay = TIMESTAMP_RESOLUTION_SECONDS - min(ages, default=TIMESTAMP_RESOLUTION_SECONDS)
    if delay > 0 and sum(stat.byte_count for stat in stats) < _MIN_BYTES_TO_WAIT:
        return False
    time.sleep(max(delay, 0))
    return True


def _stat_files(files: Sequence[Path]) -> list[_InputFileStat]:
    try:
        stats = [(str(path), path.stat()) for path in files]
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from error
    return [
        _InputFileStat(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for path, stat in stats
    ]


@cache
def _compute_code_version() -> str:
    """Returns a hash of the code that prepares data, and the version of NumPy's generators."""
    package = Path(__file__).parents[1]
    sources = sorted([*package.rglob("*.py"), package.parent / "core" / "prng.py"])
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest() + np.__version__


def _list_data_files(directory: Path) -> list[Path]:
    return [path for path in directory.iterdir() if path.name != _MANIFEST_FILE]


def _compute_manifest(directory: Path) -> dict[str, list[int]]:
    """Returns each file's size and timestamps, which detect writes, and a checksum for bit rot."""
    stats = {path: path.stat() for path in _list_data_files(directory)}
    return {
        path.name: [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, _compute_checksum(path)]
        for path, stat in stats.items()
    }


def _compute_checksum(path: Path) -> int:
    """Returns the CRC-32 of a small file, or of evenly spaced blocks of a large one."""
    size, checksum = path.stat().st_size, 0
    with path.open("rb") as file:
        for offset in range(0, size, max(_SAMPLE_BLOCK_BYTES, size // _SAMPLE_BLOCK_COUNT)):
            file.seek(offset)
            checksum = zlib.crc32(file.read(_SAMPLE_BLOCK_BYTES), checksum)
    return checksum


def _is_entry_intact(entry: Path) -> bool:
    try:
        return bool(json.loads((entry / _MANIFEST_FILE).read_bytes()) == _compute_manifest(entry))
    except (OSError, ValueError):
        return False


@contextmanager
def _create_partial_directory(entry: Path) -> Iterator[Path]:
    """Removes `entry`, and yields an empty directory beside it, which is removed on exit."""
    partial_directory = entry.with_suffix(".partial")
    _remove_directories(entry, partial_directory)
    partial_directory.mkdir()
    try:
        yield partial_directory
    finally:
        _remove_directories(partial_directory)


def _commit_entry(partial_directory: Path, entry: Path) -> None:
    for path in partial_directory.iterdir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    manifest = _compute_manifest(partial_directory)
    (partial_directory / _MANIFEST_FILE).write_text(json.dumps(manifest))
    partial_directory.rename(entry)


def _evict_entries(newest_entry: Path) -> None:
    """Removes abandoned partial directories, and least recently used entries beyond the budget."""
    remaining_bytes = _read_budget_bytes()
    _remove_stale_locks(newest_entry.parent)
    entries = []
    for directory in filter(Path.is_dir, newest_entry.parent.iterdir()):
        with suppress(OSError):
            byte_count = sum(path.stat().st_size for path in _list_data_files(directory))
            entries.append((directory.stat().st_mtime, byte_count, directory))
    for _, byte_count, directory in sorted(entries, reverse=True):
        is_partial = bool(directory.suffix)
        remaining_bytes -= 0 if is_partial else byte_count
        if is_partial or (remaining_bytes < 0 and directory != newest_entry):
            with suppress(Timeout), FileLock(directory.with_suffix(".lock"), timeout=0):
                _remove_directories(directory)


def _read_budget_bytes() -> float:
    gigabytes = os.environ.get("FEDEXP_CACHE_GB", DEFAULT_BUDGET_GIGABYTES)
    try:
        return float(gigabytes) * 1e9
    except ValueError as error:
        raise UsageError(f"FEDEXP_CACHE_GB must be a number, but it is {gigabytes!r}.") from error


def _remove_stale_locks(directory: Path) -> None:
    for lock in directory.glob("*.lock"):
        with suppress(OSError):
            has_entry = lock.with_suffix("").exists()
            if not has_entry and time.time() - lock.stat().st_mtime > _STALE_LOCK_SECONDS:
                lock.unlink()


def _remove_directories(*directories: Path) -> None:
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)
