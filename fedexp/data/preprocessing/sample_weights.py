"""Rescales sample weights, so that their unit does not act as a learning rate."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.data.dataset import Dataset
from fedexp.data.holdout import DataSplit


def normalize_weights(
    dataset: Dataset, splits: Mapping[str, DataSplit], is_private: bool
) -> Dataset:
    """Returns `dataset` with the weights of each of `splits` scaled to a mean of 1.

    With `is_private`, the training mean is per client, so that no client affects another's rows.
    """
    if any(part.weights is None or np.ndim(part.weights) != 1 for part in dataset.splits):
        return dataset
    weights = np.concatenate([np.asarray(part.weights, np.float64) for part in dataset.splits])
    for name, (rows, partition) in splits.items():
        if not weights[rows].any():
            raise UsageError(f"dataset.weight is 0 in every {name} row.")
        is_per_client = is_private and name == "train"
        groups = partition.owners if is_per_client else np.zeros(len(rows), np.int8)
        means = np.bincount(groups, weights[rows]) / np.maximum(np.bincount(groups), 1)
        weights[rows] /= np.where(means > 0, means, 1)[groups]
    train_weights, test_weights = np.split(weights, [len(dataset.train)])
    test = None if dataset.test is None else replace(dataset.test, weights=test_weights)
    return replace(dataset, train=replace(dataset.train, weights=train_weights), test=test)
