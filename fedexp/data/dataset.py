"""The values that a dataset reader returns."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.columns import ChunkedColumns
from fedexp.data.text import TokenizerConfig


@dataclass(frozen=True)
class Examples:
    """Rows of features and labels. All columns have the same number of rows.

    Attributes:
        x: The features. For a model with several inputs, a mapping from their names to arrays.
        y: Numeric labels, with classes numbered from 0. For a model with several outputs, a
            mapping from their names to arrays.
        clients: The client of each row, if the data has natural clients. With `client_names`,
            these are indices into it.
        groups: A value for each row. Rows with equal values stay in the same split.
        client_names: The client ids that `clients` indexes.
        weights: A finite, non-negative factor for the loss of each row or token.

    Raises:
        UsageError: If the columns differ in length, or a label or a weight is invalid.
    """

    x: Any
    y: Any
    clients: Array | None = None
    groups: Array | None = None
    client_names: Sequence[str] | None = None
    weights: Array | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "y", _map_column(_to_labels, self.y))
        if not isinstance(self.x, ChunkedColumns | None):
            object.__setattr__(self, "x", _map_column(np.asarray, self.x))
        if self.weights is not None and np.shape(self.weights)[1:] == (1,):
            object.__setattr__(self, "weights", np.asarray(self.weights)[:, 0])
        columns = flatten_columns(self._get_columns())
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise UsageError(
                f"A dataset's columns must be equally long, but their lengths are {lengths}."
            )
        if self.weights is not None and not np.all(
            np.isfinite(self.weights) & np.greater_equal(self.weights, 0)
        ):
            raise UsageError("Every row's weight must be a finite number, and at least 0.")

    @property
    def labels(self) -> Array:
        """The labels of the first output."""
        return next(iter(flatten_columns({"y": self.y}).values()))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_classes(self) -> bool:
        """Whether each row's label is one integer class."""
        return self.labels.ndim == 1 and np.issubdtype(self.labels.dtype, np.integer)

    def take_rows(self, rows: Array) -> "Examples":
        """Returns the examples at the indices `rows`. An `x` in chunks becomes `None`."""
        columns: dict[str, Any] = {
            name: _map_column(lambda array: np.asarray(array)[rows], column)
            for name, column in self._get_columns().items()
            if not isinstance(column, ChunkedColumns)
        }
        return Examples(columns.pop("x", None), **columns, client_names=self.client_names)

    def _get_columns(self) -> dict[str, Any]:
        columns = {name: getattr(self, name) for name in ("x", "y", "clients", "groups", "weights")}
        return {name: column for name, column in columns.items() if column is not None}


@dataclass(frozen=True)
class Dataset:
    """Training and test examples, before they are partitioned and encoded.

    Attributes:
        train: The training examples.
        test: The test examples. If `None`, test rows are held out of `train`. If only one of
            `train` and `test` has weights, each row of the other gets the weight 1.
        class_names: The name of each class, in the order of the labels.
        scales_label: Whether the label is a regression target that is to be standardized.
        tokenize: The default tokenizer settings for a text feature.
        report: Details of the files and columns, which `fedexp data` shows.
        label_name: The name of a table's label column.
        label_dtype: The labels' dtype in the files, if it differs from that of `train.y`.

    Raises:
        UsageError: If `train` or `test` has no rows.
    """

    train: Examples
    test: Examples | None = None
    class_names: Sequence[str] | None = None
    scales_label: bool = False
    tokenize: TokenizerConfig = field(default_factory=TokenizerConfig)
    report: dict[str, Any] = field(default_factory=dict)
    label_name: str | None = None
    label_dtype: Any = None

    def __post_init__(self) -> None:
        for name, examples in (("train", self.train), ("test", self.test)):
            if examples is not None and not len(examples):
                raise UsageError(f"The dataset has no {name} rows.")
        # The splits share one set of column files, so they must have the same columns.
        if (test := self.test) is not None:
            object.__setattr__(self, "test", _add_unit_weights(test, self.train.weights))
            object.__setattr__(self, "train", _add_unit_weights(self.train, test.weights))

    @property
    def splits(self) -> list[Examples]:
        """`train`, followed by `test` if there is one."""
        return [self.train] if self.test is None else [self.train, self.test]

    @property
    def max_label_pixel(self) -> int | None:
        """The maximum of the labels' dtype, if each label is an image other than a binary mask."""
        labels = self.train.labels
        dtype = labels.dtype if self.label_dtype is None else self.label_dtype
        is_image = labels.ndim > 1 and dtype in (np.uint8, np.uint16) and labels.max(initial=0) > 1
        return int(np.iinfo(dtype).max) if is_image else None

    @property
    def class_count(self) -> int | None:
        """The number of classes, if the labels are integers."""
        if not np.issubdtype(self.train.labels.dtype, np.integer):
            return None
        max_label = max(int(examples.labels.max(initial=0)) for examples in self.splits)
        return max(max_label + 1, len(self.class_names or ()))

    def replace_labels(self, labels: Sequence[Array], class_names: list[str] | None) -> "Dataset":
        """Returns a copy with new `class_names`, and new `labels` for each of `splits`."""
        train, *test = (replace(split, y=y) for split, y in zip(self.splits, labels, strict=True))
        return replace(self, train=train, test=test[0] if test else None, class_names=class_names)


@dataclass(frozen=True)
class DatasetSource:
    """A lazily loaded dataset that depends only on `files` and the config, so it is cacheable."""

    files: Sequence[Path]
    load: Callable[[], Dataset]


@dataclass(frozen=True)
class InlineDataset:
    """One Python value for each client, which the process receives without preprocessing."""

    clients: list[Any]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr(self.clients).encode()).hexdigest()[:16]


def flatten_columns(columns: Mapping[str, Any]) -> dict[str, Array]:
    """Returns `columns` with each mapping replaced by its members, named like `x/image`."""
    return {
        f"{name}/{member}" if member else name: array
        for name, column in columns.items()
        for member, array in (column.items() if isinstance(column, Mapping) else [("", column)])
    }


def _add_unit_weights(examples: Examples, other_weights: Array | None) -> Examples:
    """Returns `examples` with weights of 1, if it has none and the other split has some."""
    if examples.weights is not None or other_weights is None:
        return examples
    shape = len(examples), *np.shape(other_weights)[1:]
    return replace(examples, weights=np.ones(shape, np.float32))


def _map_column(function: Callable[[Any], Array], column: Any) -> Any:
    if isinstance(column, Mapping):
        return {name: function(array) for name, array in column.items()}
    return function(column)


def _to_labels(values: Any) -> Array:
    labels = np.asarray(values)
    if labels.dtype.kind not in "biuf":
        raise UsageError(
            f"Labels must be numbers, with classes numbered from 0, but y has the dtype "
            f"{labels.dtype}."
        )
    labels = labels.astype(np.int32) if labels.dtype == bool else labels
    return labels[:, 0] if labels.shape[1:] == (1,) else labels
