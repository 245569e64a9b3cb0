"""The majority-class baseline."""

import numpy as np
import pytest

from fedexp.data.store import Store
from fedexp.experiment.build.baselines import compute_majority_accuracy
from fedexp.learning.models.task import Task


@pytest.mark.parametrize(
    ("task", "columns", "expected"),
    [
        (Task("binary", "logits", "indices", 2, ignore_class=9), {"y": [9, 9, 9, 1, 1, 0]}, 2 / 3),
        (Task("multilabel", "logits", "indicators", 2), {"y": [[1, 0], [1, 0], [0, 0]]}, 5 / 6),
        (Task("multiclass", "logits", "indices", 3), {"y": [[2, 0, 0]], "weight": [[1, 0, 0]]}, 1),
    ],
)
def test_majority_accuracy_for_each_task_counts_only_scored_labels(task, columns, expected):
    store = Store.from_clients({"a": {name: np.array(rows) for name, rows in columns.items()}})
    assert compute_majority_accuracy(task, store, store) == pytest.approx(expected)
