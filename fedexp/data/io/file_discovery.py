"""Resolves a path to data files, assigns them to splits, and reports errors in reading them."""

import glob
import lzma
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tarfile import TarError
from typing import Any, NamedTuple
from zipfile import BadZipFile

from fedexp.core.errors import UsageError

_READ_ERRORS = OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, TarError, BadZipFile
_SPLIT_NAME_PATTERN = re.compile(
    r"[-_. ]?(train|test|(?<![a-z])val)(?:ing|id|idation)?(?![a-z])[-_. ]?", re.I
)
_IGNORED_PREFIXES = (".", "~$", "__MACOSX")  # hidden files, Excel's lock files, macOS metadata

FileSelector = Callable[[list[Path]], list[Path]]


def find_files(
    path: Path,
    suffixes: Collection[str],
    key: str = "dataset.path",
    select: FileSelector | None = None,
) -> list[Path]:
    """Returns the files that `path` matches, in natural sort order.

    Args:
        path: A file, a directory to search recursively, or a glob.
        suffixes: The suffixes of the files to return from a directory or a glob.
        key: The config key of `path`, for error messages.
        select: Filters the matches in place of `suffixes`.

    Raises:
        UsageError: If no file matches.
    """
    if path.is_file():
        return [path]
    root = next(directory for directory in (path, *path.parents) if directory.is_dir())
    pattern = "**" if root == path else str(path.relative_to(root))
    matches = map(Path, glob.iglob(pattern, root_dir=root, recursive=True))
    files = [
        root / match
        for match in matches
        if (select or has_suffix(match, suffixes))
        and (root / match).is_file()
        and not any(part.startswith(_IGNORED_PREFIXES) for part in match.parts)
    ]
    files.sort(key=lambda file: get_natural_sort_key(str(file)))
    files = select(files) if select else files
    if not files and root != path and not glob.has_magic(pattern):
        raise UsageError(f"{key} names {path}, which does not exist.")
    if not files:
        raise UsageError(f"{key} names {path}, which has no {', '.join(suffixes)} files.")
    return files


class DatasetFiles(NamedTuple):
    """Disjoint training and test files, and `notes` for the user on how they were assigned."""

    train: list[Path]
    test: list[Path]
    notes: list[str]

    @property
    def files_by_split(self) -> dict[str, list[Path]]:
        return {"train": self.train} | ({"test": self.test} if self.test else {})


def find_dataset_files(
    path: Path,
    test_path: Path | None,
    suffixes: Collection[str],
    split_name_parts: slice = slice(None),
    select: FileSelector | None = None,
) -> DatasetFiles:
    """Finds the training and test files of a dataset.

    If some paths contain `train` and others `test`, those names assign the files to splits. Files
    with `val` are the test data if there is no other.

    Args:
        path: The value of `dataset.path`.
        test_path: The value of `dataset.test_path`. Its files are excluded from `path`.
        suffixes: As for `find_files`.
        split_name_parts: The components of a file's relative path to search for a split name.
        select: As for `find_files`.

    Raises:
        UsageError: If no training file remains, or only some files have a split name.
    """
    test = find_files(test_path, suffixes, "dataset.test_path", select) if test_path else []
    resolved_test_files = {file.resolve() for file in test}
    files = find_files(path, suffixes, select=select)
    files = [file for file in files if file.resolve() not in resolved_test_files]
    if not files:
        raise UsageError("dataset.test_path names every file of dataset.path, so none would train.")
    root = os.path.commonpath([file.parent for file in (*files, *test)])
    split_names = {
        file: find_split_name(file.relative_to(root).parts[split_name_parts])
        for file in (*files, *test)
    }
    has_train_name = "train" in map(split_names.get, files)
    if not has_train_name or {"test", "val"}.isdisjoint(split_names.values()):
        return DatasetFiles(files, test, [])
    return _assign_files_by_name(files, test, split_names)


def _assign_files_by_name(
    files: Sequence[Path], test: list[Path], split_names: Mapping[Path, str | None]
) -> DatasetFiles:
    """Divides `files` by `split_names`. They supply the test files only if `test` is empty."""
    train, notes = [file for file in files if split_names[file] == "train"], []
    if not test:
        test_name = "test" if "test" in split_names.values() else "val"
        test = [file for file in files if split_names[file] == test_name]
        notes.append(f"The {len(test):,} files with '{test_name}' in their path are the test data.")
    unused = set(files) - {*train, *test}
    if validation := sorted(file for file in unused if split_names[file] == "val"):
        notes.append(
            f"The {len(validation):,} files with 'val' in their path, such as {validation[0]}, "
            "are not used. dataset.validation_fraction holds validation rows out of the training "
            "files."
        )
    if unassigned := sorted(unused.difference(validation)):
        raise UsageError(
            f"Some files in dataset.path are named for training, but {unassigned[0]}"
            + f" and {len(unassigned) - 1:,} more" * (len(unassigned) > 1)
            + " would be neither trained nor tested on. Select the files with globs or "
            "directories, as in dataset.path='data/train*' dataset.test_path='data/test*'."
        )
    return DatasetFiles(train, test, notes)


def find_split_name(path_parts: Sequence[str]) -> str | None:
    """Returns the last of "train", "test" and "val" that occurs in `path_parts`, if any does."""
    matches = _SPLIT_NAME_PATTERN.findall("/".join(path_parts))
    return matches[-1].lower() if matches else None


def strip_split_name(name: str) -> str:
    """Returns `name` without split names and their separators: `site1_train` is `site1`."""
    return _SPLIT_NAME_PATTERN.sub("", name)


def has_suffix(path: Path, suffixes: Collection[str]) -> bool:
    """Whether `path`, in lower case, ends with one of `suffixes`."""
    return path.name.lower().endswith(tuple(suffixes))


def get_natural_sort_key(text: str) -> list[Any]:
    """Returns a sort key that compares digits as numbers, so `site2` precedes `site10`."""
    parts = re.split(r"([0-9]{1,30})", text)
    return [[int(part) if index % 2 else part for index, part in enumerate(parts)], text]


@contextmanager
def translate_read_errors(file: Path | str, *extra_errors: type[Exception]) -> Iterator[None]:
    """Raises I/O and decoding errors, and `extra_errors`, as a `UsageError` that names `file`."""
    error_types: tuple[type[Exception], ...] = (*_READ_ERRORS, *extra_errors)
    try:
        yield
    except error_types as error:
        raise UsageError(f"{file} cannot be read: {error}") from error
