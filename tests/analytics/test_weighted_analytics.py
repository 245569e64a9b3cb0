"""The analytics on a weighted table, from their configs."""

import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import KMeans
from support import train_experiment

TABLE_OVERRIDES = (
    "dataset=table dataset.path=survey.csv dataset.client=site dataset.weight=w rounds=1"
)


@pytest.fixture(name="survey")
def write_survey(working_directory):
    """Writes a table. Returns its weights, and the features with NaN for missing values."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"site": rng.choice([*"abc"], 150), "age": rng.integers(20, 90, 150)})
    frame["w"] = (frame.age * rng.random(150) * (frame.age > 25)).astype(np.float32).astype(float)
    frame["diabetes"] = rng.choice(["no", "yes", None], 150)
    frame.to_csv("survey.csv", index=False)
    indicators = pd.get_dummies(frame.diabetes, dtype=float).mask(frame.diabetes.isna())
    return frame.w, pd.concat([frame.age, indicators], axis=1)


def iterate_feature_results(process, survey):
    """Yields each feature's results, and its present values with their weights."""
    weights, features = survey
    state = train_experiment(f"{TABLE_OVERRIDES} process={process}")[0].state
    for index, name in enumerate(features):
        values = features[name].dropna()
        yield {key: state[key][index] for key in state}, values, weights[values.index]


def test_statistics_with_weights_and_missing_categories_equal_numpy(survey):
    for result, values, weights in iterate_feature_results("statistics", survey):
        assert result == pytest.approx(
            {
                "count": len(values),
                "gaps": 150 - len(values),
                "mean": np.average(values, weights=weights),
                "deviation": np.sqrt(np.cov(values, aweights=weights)),
                "min": values[weights > 0].min(),
                "max": values[weights > 0].max(),
            }
        )


def test_histogram_with_weights_equals_numpy(survey):
    for result, values, weights in iterate_feature_results("histogram process.bins=5", survey):
        counts, edges = np.histogram(values[weights > 0], 5, weights=weights[weights > 0])
        assert result["counts"] == pytest.approx(counts)
        assert result["edges"] == pytest.approx(edges)


def test_quantiles_with_weights_equal_numpy(survey):
    levels = [0, 0.1, 0.5, 0.9, 1]
    for result, values, weights in iterate_feature_results(
        f"quantiles 'process.levels={levels}'", survey
    ):
        expected = np.quantile(values, levels, weights=weights, method="inverted_cdf")
        assert [result[f"{level * 100:g}%"] for level in levels] == expected.tolist()


def test_k_means_with_weights_equals_scikit_learn_step(survey):
    training, _ = train_experiment(f"{TABLE_OVERRIDES} process=kmeans process.clusters=3")
    features, weights = (
        training.experiment.train.columns_by_name[name].astype(float) for name in ("x", "weight")
    )
    expected = KMeans(3, init=training.state["centre"].T, max_iter=1).fit(
        features, sample_weight=weights
    )
    training.run_round(2)
    assert pytest.approx(expected.cluster_centers_) == training.state["centre"].T


def test_analytics_of_large_numbers_keep_double_precision(working_directory):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"amount": 20_000_001 + rng.integers(0, 9, 40), "balance": rng.normal(0, 1e9, 40)}
    )
    frame.assign(site=[*"ab"] * 20, w=1, zone="north").to_csv("survey.csv", index=False)
    state = train_experiment(f"{TABLE_OVERRIDES} process=statistics")[0].state
    assert state["min"][:2].tolist() == frame.min().tolist()
    assert state["deviation"][:2] == pytest.approx(frame.std().to_numpy(), rel=1e-12)
    state = train_experiment(f"{TABLE_OVERRIDES} process=quantiles 'process.levels=[0.1,0.5,1]'")[
        0
    ].state
    expected = np.quantile(frame, [0.1, 0.5, 1], axis=0, method="inverted_cdf")
    assert [state[name][:2].tolist() for name in ("10%", "50%", "100%")] == expected.tolist()
