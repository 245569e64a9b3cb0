from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import get_client_rows, load_test_population

from fedexp import UsageError

ARRAYS = "dataset=arrays dataset.path=a.npz"
SIZES = [1, 10, 20, 30, 40, 50, 60, 70, 80, 100]


@pytest.fixture(autouse=True)
def _write_indexed_rows(working_directory):
    rows = np.arange(sum(SIZES))
    np.savez("a.npz", x=rows, y=rows % 2, client=np.repeat(list("abcdefghij"), SIZES))


def get_row_sets(population):
    return {
        split_name: set(store.columns[0].ravel()) for split_name, store in population.stores.items()
    }


@pytest.mark.parametrize("holdout", ["rows", "clients"])
@pytest.mark.parametrize("partition", ["natural", "dirichlet"])
def test_holdout_assigns_each_row_to_exactly_one_split(holdout, partition):
    overrides = f"dataset.holdout={holdout} dataset.validation_fraction=0.1 partition={partition}"
    row_sets = get_row_sets(load_test_population(f"{ARRAYS} {overrides}"))
    assert list(row_sets) == ["train", "validation", "test"]
    assert sorted(row for rows in row_sets.values() for row in rows) == list(range(sum(SIZES)))


def test_holdout_by_rows_takes_the_fraction_from_each_client():
    population = load_test_population(f"{ARRAYS} dataset.validation_fraction=0.1")
    for split_name, fraction in (("test", 0.2), ("validation", 0.1)):
        assert list(population.stores[split_name].sizes) == [size * fraction for size in SIZES[1:]]
    assert population.train.sizes[0] == 1


def test_holdout_by_clients_gives_disjoint_client_sets():
    population = load_test_population(
        f"{ARRAYS} dataset.holdout=clients dataset.validation_fraction=0.1"
    )
    train, validation, test = (
        set(get_client_rows(population, split_name)) for split_name in population.stores
    )
    assert (len(train), len(validation), len(test), len(train | validation | test)) == (7, 1, 2, 10)


def test_holdout_test_rows_depend_on_seed_but_not_on_partition_or_validation():
    def load_test_rows(overrides):
        return get_row_sets(load_test_population(f"{ARRAYS} {overrides}"))["test"]

    assert (
        load_test_rows("")
        == load_test_rows("partition=shards")
        == load_test_rows("dataset.validation_fraction=0.3")
    )
    assert load_test_rows("") != load_test_rows("seed=1")


def test_holdout_with_groups_keeps_each_group_in_one_split():
    person = np.arange(300) // 3
    frame = pd.DataFrame({"site": person % 4, "person": person, "v": person, "y": person % 2})
    frame.to_csv("a.csv", index=False)
    roles = "dataset.client=site dataset.label=y dataset.group=person"
    row_sets = get_row_sets(load_test_population(f"dataset=table dataset.path=a.csv {roles}"))
    assert (len(row_sets["train"]), len(row_sets["test"])) == (80, 20)
    assert not row_sets["train"] & row_sets["test"]
    with pytest.raises(UsageError, match="both training and test rows"):
        load_test_population(
            f"dataset=table dataset.path=a.csv {roles} dataset.holdout=clients partition=iid"
        )


def test_cap_limits_only_training_rows():
    capped = load_test_population(f"{ARRAYS} composition.transforms=[{{cap:10}}]")
    assert list(capped.train.sizes) == [1, 8] + [10] * 8
    assert get_row_sets(capped)["train"] < get_row_sets(load_test_population(ARRAYS))["train"]
    assert get_row_sets(capped)["test"] == get_row_sets(load_test_population(ARRAYS))["test"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("dataset.test_path=b.npz dataset.test_fraction=0.1", "test_fraction would be ignored"),
        ("dataset.test_path=b.npz dataset.holdout=clients", "holdout would be ignored"),
        ("dataset.test_path=a.npz", "none would train"),
        ("dataset.validation_fraction=0.8", "nothing to train on"),
        ("dataset.holdout=clients dataset.test_fraction=0.01", "No rows were held out for test"),
        ("dataset.path=absent.npz", "does not exist"),
    ],
)
def test_holdout_with_invalid_settings_raises_usage_error(overrides, message):
    Path("b.npz").write_bytes(Path("a.npz").read_bytes())
    with pytest.raises(UsageError, match=message):
        load_test_population(f"{ARRAYS} {overrides}")
