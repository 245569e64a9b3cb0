"""Downloads to the cache: verified by hash, renamed atomically, and locked across processes."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from filelock import FileLock

from fedexp.core.errors import UsageError
from fedexp.data.io.cache import get_cache_directory


def fetch_files(
    path: Path | None,
    base_url: str,
    hashes: Mapping[str, str],
    alternative_names: Sequence[str] = (),
) -> list[Path]:
    """Returns the local path of each file of a public dataset.

    Args:
        path: The user's copy: a directory, or the file itself if there is only one. If `None`,
            the files are downloaded, unless they are cached.
        base_url: The URL to which a file's name is appended.
        hashes: The SHA-256 of each file by name.
        alternative_names: Other names that a single-file dataset may have in the directory `path`.

    Raises:
        UsageError: If `path` lacks a file, or a download fails.
    """
    if path is None:
        return [_download_file(base_url, name, hashes) for name in hashes]
    if len(hashes) == 1 and path.is_file():
        return [path]
    return [_find_file(path, [name, *alternative_names]) for name in hashes]


def _find_file(directory: Path, names: Sequence[str]) -> Path:
    """Returns the first of `names` that exists. A browser or TFF may have decompressed it."""
    for name in names:
        for candidate in (directory / name, (directory / name).with_suffix("")):
            if candidate.is_file():
                return candidate
    raise UsageError(
        f"dataset.path must be a directory that holds {' or '.join(names)}, but {directory} "
        "does not."
    )


def _download_file(base_url: str, name: str, hashes: Mapping[str, str]) -> Path:
    import pooch

    directory = get_cache_directory() / "downloads"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / f"{name}.lock"):
            if not (directory / name).exists():
                print(f"Downloading {base_url}{name}", file=sys.stderr)
            return Path(pooch.create(directory, base_url, registry=dict(hashes)).fetch(name))
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{base_url}{name} could not be downloaded: {error}\n"
            f"Put {', '.join(hashes)} in a directory, and add dataset.path=DIRECTORY."
        ) from error
