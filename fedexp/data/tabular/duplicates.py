"""Rejects files with the same rows, which would leak from the training into the test split."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array

_MIN_SHARED_ROWS = 20
_MIN_UNIQUE_FRACTION = 0.9
_MIN_FLAT_COLUMNS = 3
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class RowHashes(NamedTuple):
    """For each row, the hash of its `labels`, and of its other cells."""

    features: Array
    labels: Array


def hash_rows(features: Sequence[Any], labels: Sequence[Any], row_count: int) -> RowHashes:
    """Hashes the parsed `features` and `labels`, so that the file format has no effect."""
    columns = _select_flat_columns(features)
    # With enough other columns, text is skipped, so that a copy with new ids is still detected.
    if len(columns) < _MIN_FLAT_COLUMNS:
        texts = [cells for cells in features if isinstance(cells, pa.StringArray)]
        columns += [np.fromiter(map(hash, cells.to_pylist()), np.float64) for cells in texts]
    return RowHashes(
        *(
            _hash_columns(column_group, row_count)
            for column_group in (columns, _select_flat_columns(labels))
        )
    )


def _select_flat_columns(columns: Sequence[Any]) -> list[Array]:
    return [cells for cells in columns if isinstance(cells, np.ndarray) and cells.ndim == 1]


def _hash_columns(columns: Sequence[Array], row_count: int) -> Array:
    hashes = np.zeros(row_count, np.uint64)
    for column in columns:
        hashes ^= column.astype(np.float64, copy=False).view(np.uint64)
        hashes ^= hashes >> np.uint64(32)
        hashes *= _HASH_MULTIPLIER
    return hashes


def check_files_are_distinct(hashes_by_file: Mapping[str, Sequence[RowHashes]]) -> None:
    """Raises if most rows of one file in `hashes_by_file` also occur in another."""
    if len(hashes_by_file) < 2:
        return
    unique_hashes = {}
    for file, blocks in hashes_by_file.items():
        rows = np.concatenate(
            [block.features * _HASH_MULTIPLIER + block.labels for block in blocks]
        )
        hashes, counts = np.unique(rows, return_counts=True)
        # Where rows repeat within a file, as with few columns, files share rows by chance.
        if np.count_nonzero(counts == 1) >= _MIN_UNIQUE_FRACTION * counts.sum():
            unique_hashes[file] = hashes
    if len(files := list(unique_hashes)) < 2:
        return
    sizes = np.array([len(hashes) for hashes in unique_hashes.values()])
    hashes = np.concatenate(list(unique_hashes.values()))
    order = np.argsort(hashes, kind="stable")
    is_repeat = np.diff(hashes[order]) == 0
    left_files, right_files = (
        sizes.cumsum().searchsorted(rows[is_repeat], "right") for rows in (order[:-1], order[1:])
    )
    pairs, shared_counts = np.unique(
        np.stack([left_files, right_files], 1), axis=0, return_counts=True
    )
    for (left, right), shared_count in zip(pairs, shared_counts, strict=True):
        # Files sampled from few possible rows may share half of them by chance, but not 90%.
        min_shared_count = max(_MIN_SHARED_ROWS, _MIN_UNIQUE_FRACTION * sizes[[left, right]].min())
        if shared_count >= min_shared_count and not _have_independent_labels(
            hashes_by_file[files[left]], hashes_by_file[files[right]]
        ):
            raise UsageError(
                f"{files[left]} and {files[right]} have {shared_count:,} identical rows, which "
                "would be counted twice and leak into the test rows. Remove one of the files, "
                "or exclude it with a glob in dataset.path."
            )


def _have_independent_labels(*files: Sequence[RowHashes]) -> bool:
    """Whether rows with equal features differ in their labels about as often as by chance.

    Sites that report a rare event on the same dates share most rows without being copies.
    """
    left, right = (RowHashes(*map(np.concatenate, zip(*blocks, strict=True))) for blocks in files)
    _, left_rows, right_rows = np.intersect1d(left.features, right.features, return_indices=True)
    labels = np.stack([left.labels[left_rows], right.labels[right_rows]])
    values, indices = np.unique(labels, return_inverse=True)
    frequencies = [
        np.bincount(file_indices, minlength=len(values)) / len(file_indices)
        for file_indices in indices
    ]
    return bool(np.mean(labels[0] != labels[1]) > 0.5 * (1 - frequencies[0] @ frequencies[1]))
