"""The test accuracy of always predicting the class that is most frequent in training."""

from collections.abc import Iterator

import numpy as np

from fedexp.core.types.values import Array
from fedexp.data.store import Store
from fedexp.learning.models.task import Task

BASELINE_ACCURACY = "baseline/accuracy"
_CHUNK_ELEMENTS = 2**22


def compute_majority_accuracy(task: Task, train: Store, test: Store) -> float | None:
    """Returns the accuracy on `test` of the majority class in `train`, or `None` without labels.

    For a multilabel task, each label has its own majority.
    """
    train_counts, test_counts = (_count_classes(task, store) for store in (train, test))
    if not test_counts.any():
        return None
    majority = train_counts.argmax(axis=1)
    return float(test_counts[np.arange(len(majority)), majority].sum() / test_counts.sum())


def _count_classes(task: Task, store: Store) -> Array:
    """Returns class counts: a row for each label of a multilabel task, or else a single row."""
    is_multilabel = task.kind == "multilabel"
    counts = np.zeros((task.output_count, 2) if is_multilabel else (1, task.class_count), np.int64)
    for classes in _iterate_scored_classes(task, store):
        if is_multilabel:
            counts += np.stack([(~classes).sum(axis=0), classes.sum(axis=0)], axis=1)
        else:
            counts[0] += np.bincount(classes.ravel(), minlength=task.class_count)
    return counts


def _iterate_scored_classes(task: Task, store: Store) -> Iterator[Array]:
    """Yields chunks of the class labels in `store`, without ignored or zero-weight ones."""
    labels, weights = store.labels, store.columns_by_name.get("weight")
    assert labels is not None
    chunk_size = max(1, _CHUNK_ELEMENTS // max(1, labels[:1].size))
    for start in range(0, len(labels), chunk_size):
        chunk = labels[start : start + chunk_size]
        classes: Array
        if task.label_encoding == "indicators":
            classes = (chunk > 0.5).reshape(-1, task.output_count)
        elif task.label_encoding == "one_hot":
            classes = chunk.argmax(axis=task.class_axis).reshape(-1, 1)
        else:
            classes = chunk.astype(np.int64).reshape(-1, 1)
        is_scored = (classes[:, 0] >= 0) & (classes[:, 0] < task.class_count)
        if task.ignore_class is not None:
            is_scored &= classes[:, 0] != task.ignore_class
        if weights is not None and weights.ndim > 1:
            token_weights = weights[start : start + chunk_size].ravel()
            is_scored &= np.repeat(token_weights > 0, len(classes) // len(token_weights))
        yield classes if is_scored.all() else classes[is_scored]
