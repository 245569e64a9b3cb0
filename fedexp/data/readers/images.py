"""`dataset=images`: image files at CLASS/NAME or CLIENT/CLASS/NAME."""

from collections.abc import Iterator, Sequence
from functools import partial
from os.path import commonpath
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedexp.core.errors import UsageError
from fedexp.data.dataset import DatasetSource
from fedexp.data.io.file_discovery import find_dataset_files, find_split_name, translate_read_errors
from fedexp.data.readers.table import parse_image_size
from fedexp.data.tabular.row_blocks import RowBlock
from fedexp.data.tabular.table_scan import ColumnRoles
from fedexp.data.tabular.type_inference import ParseOptions
from fedexp.data.tabular.typed_table import create_table_source

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_FILES_PER_BLOCK = 64

# A file, and its [client, class] or [class].
_ImageEntry = tuple[Path, Sequence[str]]


def read_images(
    path: Path, test_path: Path | None = None, image_size: Sequence[int] | None = None
) -> DatasetSource:
    """Returns the source of a dataset whose directory names are its classes and clients.

    Args:
        path: The root directory, or a glob. Directories named train and test select the split.
        test_path: The test images, if `path` does not include them.
        image_size: The [height, width] to resize all images to.
    """
    train, test, notes = find_dataset_files(
        path, test_path, IMAGE_SUFFIXES, split_name_parts=slice(-2)
    )
    path_entries = _build_entries([*train, *([] if test_path else test)], path)
    entries_by_split = {
        "train": path_entries[: len(train)],
        "test": path_entries[len(train) :] or _build_entries(test, test_path or path),
    }
    nonempty_splits = {split: entries for split, entries in entries_by_split.items() if entries}
    if not test and any(names in (["test"], ["val"]) for _, names in path_entries):
        raise UsageError(
            f"The test images of {path} have no class directories. "
            "Set dataset.path to the training directory."
        )
    all_entries = [entry for entries in nonempty_splits.values() for entry in entries]
    for file, names in all_entries:
        if len(names) not in (1, 2) or len(names) != len(all_entries[0][1]):
            raise UsageError(
                f"{file} is at the wrong depth. All images must be at CLASS/NAME, or all at "
                "CLIENT/CLASS/NAME, with or without directories named train and test."
            )
    client = "client" if len(all_entries[0][1]) == 2 else None
    types = {"label": "code"} | ({"client": "code"} if client else {})
    roles = ColumnRoles(
        "label", client, parse_options=ParseOptions(types, image_size=parse_image_size(image_size))
    )
    splits = {
        split: partial(_read_labelled_blocks, entries) for split, entries in nonempty_splits.items()
    }
    return create_table_source(
        [file for file, _ in all_entries], splits, roles, ("images", nonempty_splits), notes=notes
    )


def read_image_blocks(files: Sequence[Path], column: str = "image") -> Iterator[RowBlock]:
    """Yields the contents of `files` as blocks with the single column `column`."""
    for start in range(0, len(files), _FILES_PER_BLOCK):
        block_files = files[start : start + _FILES_PER_BLOCK]
        with translate_read_errors(block_files[0].parent):
            cells = pa.array([{"bytes": file.read_bytes()} for file in block_files])
        yield RowBlock(
            "the images", np.arange(len(block_files)), {column: cells}, list(map(str, block_files))
        )


def _read_labelled_blocks(entries: Sequence[_ImageEntry]) -> Iterator[RowBlock]:
    entry_iterator = iter(entries)
    for block in read_image_blocks([file for file, _ in entries]):
        directory_names = [next(entry_iterator)[1] for _ in block.row_numbers]
        columns = map(pa.array, reversed(list(zip(*directory_names, strict=True))))
        yield block._replace(
            cells=block.cells | dict(zip(("label", "client"), columns, strict=False))
        )


def _build_entries(files: Sequence[Path], path: Path) -> list[tuple[Path, list[str]]]:
    """Pairs each of `files` with its directory names under `path`, omitting split names."""
    root = path if path.is_dir() or not files else commonpath([file.parent for file in files])
    directory_names = (file.parent.relative_to(root).parts for file in files)
    return [
        (file, [*(name for name in names[:-1] if not _is_split_name(name)), *names[-1:]])
        for file, names in zip(files, directory_names, strict=True)
    ]


def _is_split_name(directory_name: str) -> bool:
    return find_split_name([directory_name]) is not None
