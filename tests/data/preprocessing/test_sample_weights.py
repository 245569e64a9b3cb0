import numpy as np
import pandas as pd
import pytest
from support import load_test_population

from fedexp import UsageError

TABLE = "dataset=table dataset.path=a.csv dataset.client=site dataset.label=outcome"
DP = "aggregator=dp aggregator.noise_multiplier=1"
SURVEY = pd.DataFrame({"site": ["a"] * 20 + ["b"] * 20, "age": range(40), "outcome": [0, 1] * 20})

pytestmark = pytest.mark.usefixtures("working_directory")


def load_weights(weights, overrides=""):
    SURVEY.assign(w=weights).to_csv("a.csv", index=False)
    population = load_test_population(f"{TABLE} dataset.weight=w {overrides}")
    return {
        name: store.columns_by_name["weight"].tolist() for name, store in population.stores.items()
    }


@pytest.mark.parametrize("scale", [1e-6, 1, 500])
def test_weights_with_any_scale_have_mean_one_and_keep_their_ratios(scale):
    weights = load_weights(np.repeat([1, 3], 20) * scale)
    assert weights == {"train": [0.5] * 16 + [1.5] * 16, "test": [0.5] * 4 + [1.5] * 4}


def test_weights_with_dp_do_not_depend_on_other_clients():
    client_weights = np.arange(1, 21)
    weights, weights_after_change = (
        load_weights([*client_weights, *[other_weight] * 20], DP)["train"]
        for other_weight in (1, 900)
    )
    assert weights == weights_after_change
    assert np.mean(weights[:16]) == pytest.approx(1)


def test_weights_for_statistics_keep_their_unit():
    assert load_weights(500, "process=statistics") == {"train": [500] * 40}


def test_weights_that_are_all_zero_raise_usage_error():
    with pytest.raises(UsageError, match="is 0 in every train row"):
        load_weights(0)
