"""`dataset=arrays`: an .npz file, or a directory of .npy files, which are memory-mapped."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.columns import ChunkedColumns, Column
from fedexp.data.dataset import Dataset, DatasetSource, Examples
from fedexp.data.io.archives import check_unpacked_size
from fedexp.data.io.file_discovery import find_dataset_files, has_suffix, translate_read_errors

_MAX_CHANNELS = 4


def read_arrays(
    path: Path,
    test_path: Path | None = None,
    features: Sequence[str] = ("x",),
    label: str = "y",
    client: str | None = None,
    weight: str | None = None,
) -> DatasetSource:
    """Returns the source of a dataset that is stored as NumPy arrays.

    An array name `x` also matches `x_train` and `x_test`, or `train_x` and `test_x`.

    Args:
        path: An .npz file, or a directory or glob of .npy files.
        test_path: The test files, if `path` does not include them.
        features: The feature arrays. Several become model inputs with those names.
        label: The label array.
        client: The array of client ids. The default is `client`, if it exists.
        weight: The array of sample weights.
    """
    train_files, test_files, _ = find_dataset_files(
        path, test_path, (".npz", ".npy"), split_name_parts=slice(0)
    )
    if not features:
        raise UsageError("dataset.features must name an array.")

    def load_dataset() -> Dataset:
        arrays = _load_arrays(train_files)
        splits = [(arrays, "train", path)]
        if test_files or not arrays.keys().isdisjoint(
            _list_candidate_names(features[0], "test")[:2]
        ):
            splits.append(
                (_load_arrays(test_files) if test_files else arrays, "test", test_path or path)
            )
        client_array_name = client or (
            "client" if {"client", "client_train"} & set(arrays) else None
        )
        raw_labels = [_find_array(label, *split) for split in splits]
        labels, class_names = _encode_array_labels(raw_labels)
        train, *test = (
            Examples(
                _build_feature_columns({name: _find_array(name, *split) for name in features}),
                y,
                _find_array(client_array_name, *split).ravel() if client_array_name else None,
                weights=_find_array(weight, *split) if weight else None,
            )
            for split, y in zip(splits, labels, strict=True)
        )
        if test and train.x.columns != test[0].x.columns:
            raise UsageError(f"In {path}, the training and test images have different dtypes.")
        report = {"files": list(map(str, (*train_files, *test_files)))}
        label_dtype = raw_labels[0].dtype
        return Dataset(
            train, test[0] if test else None, class_names, report=report, label_dtype=label_dtype
        )

    return DatasetSource([*train_files, *test_files], load_dataset)


def _load_arrays(files: Sequence[Path]) -> dict[str, Array]:
    """Returns the arrays in `files` by lower-case name."""
    arrays: dict[str, Array] = {}
    for file in files:
        with translate_read_errors(file, MemoryError):
            if has_suffix(file, [".npy"]):
                file_arrays = {file.stem: np.load(file, "r")}
            else:
                with zipfile.ZipFile(file) as archive:
                    check_unpacked_size(
                        file, sum(member.file_size for member in archive.infolist())
                    )
                file_arrays = dict(np.load(file))
        for name, array in file_arrays.items():
            if arrays.setdefault(name.lower(), array) is not array:
                raise UsageError(f"{file} has an array '{name}', which another file also has.")
    return arrays


def _list_candidate_names(name: str, split: str) -> list[str]:
    return [f"{name.lower()}_{split}", f"{split}_{name.lower()}", name.lower()]


def _find_array(name: str, arrays: Mapping[str, Array], split: str, path: Path) -> Array:
    """Returns the array `name` of `split`. `path` is for error messages."""
    for candidate in _list_candidate_names(name, split):
        if np.ndim(array := arrays.get(candidate, np.zeros(()))):
            if array.dtype.kind == "f":
                _check_finite(array, candidate, path)
            return array.astype(str) if array.dtype.kind == "S" else array
    raise UsageError(
        f"{path} has no array '{name}' or '{name}_{split}', but only {', '.join(arrays)}. "
        "Check dataset.features, dataset.label, dataset.client and dataset.weight."
    )


def _check_finite(array: Array, name: str, path: Path) -> None:
    for rows, chunk in ChunkedColumns.from_array(array).iterate_chunks():
        if not np.isfinite(chunk["x"]).all():
            row = rows.start + np.argwhere(~np.isfinite(chunk["x"]))[0, 0]
            raise UsageError(f"In {path}, {name}[{row}] has NaN or infinity.")


def _build_feature_columns(arrays_by_name: Mapping[str, Array]) -> ChunkedColumns:
    for x in arrays_by_name.values():
        if x.dtype.kind not in "biuf":
            raise UsageError(
                f"Features must be numbers, not {x.dtype}. For text, use dataset=table."
            )
    arrays = {
        f"x/{name}" if len(arrays_by_name) > 1 else "x": x[..., None] if x.ndim == 1 else x
        for name, x in arrays_by_name.items()
    }
    columns = [
        Column(name, "image", bit_depth=8 * x.itemsize)
        if _is_image_array(x)
        else Column(name, "array")
        for name, x in arrays.items()
    ]
    return replace(ChunkedColumns.from_arrays(arrays), columns=columns)


def _is_image_array(x: Array) -> bool:
    """Whether `x` is pixels. uint16 may be token ids, so it needs channels or a square shape."""
    if x.dtype == np.uint16:
        is_square = x.ndim == 3 and x.shape[1] == x.shape[2]
        return is_square or (x.ndim > 3 and x.shape[-1] <= _MAX_CHANNELS)
    return x.dtype == np.uint8 and x.ndim > 2


def _fits_int32(y: Array) -> bool:
    if y.dtype.kind not in "biu":
        return False
    return y.itemsize < 4 or -(2**31) <= int(y.min(initial=0)) <= int(y.max(initial=0)) < 2**31


def _encode_array_labels(splits: list[Array]) -> tuple[list[Array], list[str] | None]:
    """Returns each split's labels, and class names for strings and negative integers."""
    has_negative_class = (
        splits[0].dtype.kind == "i" and splits[0].size == len(splits[0]) and splits[0].min() < 0
    )
    if splits[0].dtype.kind != "U" and not has_negative_class:
        dtype = np.int32 if all(map(_fits_int32, splits)) else np.float32
        return [y.astype(dtype) for y in splits], None
    class_names = np.unique(np.concatenate(splits))
    return [np.searchsorted(class_names, y).astype(np.int32) for y in splits], list(
        map(str, class_names)
    )
