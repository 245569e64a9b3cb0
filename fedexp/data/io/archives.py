"""Extracts archives, with a limit on their expansion."""

import lzma
import tarfile
import zipfile
from pathlib import Path

from fedexp.core.errors import UsageError
from fedexp.data.io.cache import check_disk_space
from fedexp.data.io.file_discovery import has_suffix, translate_read_errors

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_EXPANSION = 1000  # the ratio of the unpacked size to the archive's size
_ALWAYS_ALLOWED_BYTES = 2**26
_BLOCK_BYTES = 2**20


def check_unpacked_size(archive: Path, byte_count: int) -> None:
    """Raises `UsageError` if `byte_count` unpacked bytes exceed the limit for `archive`."""
    if byte_count > max(_ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * archive.stat().st_size):
        raise UsageError(
            f"{archive} unpacks to over {MAX_EXPANSION:,} times its size, which is past the limit."
        )


def unpack_file(file: Path, scratch_directory: Path) -> Path:
    """Unpacks `file` under `scratch_directory`, if it is an archive or LZMA-compressed.

    Returns:
        The directory of an archive's members, the decompressed file, or else `file` itself.
    """
    destination = scratch_directory / f"{len(list(scratch_directory.iterdir()))}" / file.stem
    destination.parent.mkdir()
    with translate_read_errors(file, RuntimeError):
        if has_suffix(file, [".zip"]):
            _extract_zip(file, destination)
        elif has_suffix(file, ARCHIVE_SUFFIXES):
            _extract_tar(file, destination)
        elif has_suffix(file, [".lzma", ".xz"]):
            _decompress_lzma(file, destination)
        else:
            return file
    return destination


def _extract_zip(file: Path, destination: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        byte_count = sum(member.file_size for member in archive.infolist())
        check_unpacked_size(file, byte_count)
        check_disk_space(destination.parent, byte_count, f"Unpacking {file}")
        archive.extractall(destination)  # it creates no links, and drops `..` from paths


def _extract_tar(file: Path, destination: Path) -> None:
    byte_count = 0
    with tarfile.open(file, "r|*") as archive:
        for member in archive:
            byte_count += member.size
            check_unpacked_size(file, byte_count)
            check_disk_space(destination.parent, member.size, f"Unpacking {file}")
            if member.isfile():
                archive.extract(member, destination, set_attrs=False, filter="data")


def _decompress_lzma(file: Path, destination: Path) -> None:
    with lzma.open(file) as source, destination.open("wb") as output:
        while block := source.read(_BLOCK_BYTES):
            output.write(block)
            check_unpacked_size(file, output.tell())
