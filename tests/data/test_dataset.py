"""A `Dataset` whose splits differ in whether they have sample weights."""

import numpy as np
import pytest
from support import load_test_population

from fedexp.data.dataset import Dataset, Examples

X, Y = np.zeros((4, 3), "float32"), np.array([0, 1, 0, 1], "int32")


def create_dataset(weighted_split):
    splits = {"train": Examples(X, Y), "test": Examples(X, Y)}
    return Dataset(**splits | {weighted_split: Examples(X, Y, weights=np.full(4, 2.0))})


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize(("weighted", "unweighted"), [("train", "test"), ("test", "train")])
def test_dataset_with_weights_in_one_split_stores_unit_weights_in_other(weighted, unweighted):
    stores = load_test_population(
        f"dataset._target_={__name__}.create_dataset dataset.weighted_split={weighted} "
        "partition.clients=1"
    ).stores
    assert stores[weighted].columns_by_name["weight"].tolist() == [2] * 4
    assert stores[unweighted].columns_by_name["weight"].tolist() == [1] * 4


def test_dataset_with_token_weights_in_one_split_adds_weight_for_each_token():
    dataset = Dataset(Examples(X, X, weights=np.zeros((4, 3))), Examples(X[:2], X[:2]))
    assert dataset.test.weights.tolist() == [[1] * 3] * 2
