"""The result files of analytics processes and of personal algorithms."""

import json

import numpy as np
import numpy_aggregators
import pandas as pd
import pytest
from site_table import SITE_TABLE, write_site_table
from support import assert_same, read_client_table, train_experiment

import fedexp as fx


@pytest.fixture(name="site_rows", scope="module", autouse=True)
def create_site_rows(project):
    return write_site_table()


@pytest.fixture(name="raw_features")
def select_raw_features(site_rows):
    return site_rows[["age", "dose"]].astype("float32")


def compute_feature_table(overrides):
    result = fx.run(f"{SITE_TABLE} dataset.features=[age,dose] rounds=1 {overrides}")
    return pd.read_csv(result.folder / "features.csv", index_col="feature")


def test_feature_table_of_statistics_matches_pandas_on_all_raw_rows(raw_features):
    expected = raw_features.astype(float).describe().T[["count", "mean", "std", "min", "max"]]
    table = compute_feature_table("process=statistics")
    assert_same(table.drop(columns="gaps").to_numpy(), expected.to_numpy(), 1e-9)
    assert list(table.gaps) == list(raw_features.isna().sum())


def test_feature_table_of_quantiles_matches_numpy_on_all_raw_rows(raw_features):
    table = compute_feature_table("process=quantiles process.levels=[0,0.1,0.5,0.999,1]")
    expected = np.nanquantile(raw_features, [0, 0.1, 0.5, 0.999, 1], 0, method="inverted_cdf")
    assert_same(table.to_numpy("float32"), expected.T)


def test_feature_table_of_histogram_matches_numpy_on_all_raw_rows(raw_features):
    for name, row in compute_feature_table("process=histogram process.bins=9").iterrows():
        counts, edges = np.histogram(raw_features[name].dropna().astype(float), 9)
        assert_same(row.to_numpy(), np.append(edges, counts), 1e-9)


def test_state_file_of_k_means_matches_lloyd_iterations():
    result = fx.run("process=kmeans rounds=3")
    training, _ = train_experiment("process=kmeans rounds=1")
    points, centres = training.experiment.train.features.reshape(-1, 64), training.state["centre"].T
    for _ in range(2):
        centres = numpy_aggregators.compute_k_means_step(points.astype(float), centres)
    state = json.loads((result.folder / "state.json").read_text())
    assert_same(np.array(state["centre"]).T, centres, 1e-9)
    assert len(points) == 1797
    assert result.history[3]["inertia"] < result.history[1]["inertia"]


def test_ditto_run_evaluates_saves_and_predicts_with_personal_models(site_rows):
    result = fx.run(
        f"{SITE_TABLE} dataset.label=ill process=ditto model=linear sampler=all "
        "client_optimizer.lr=0.5"
    )
    assert result.metrics["eval/accuracy"] > 0.85 > 0.65 > result.metrics["eval/global/accuracy"]
    client_rows = site_rows[site_rows.site == "b"]
    predictions = fx.predict(result.folder, client_rows, "b").prediction
    assert np.mean(predictions == client_rows.ill.astype(str)) > 0.85
    assert {"update_norm", "train/loss", "eval/accuracy"} <= set(read_client_table(result)["b"])
    with pytest.raises(fx.UsageError, match="Set client to an id"):
        fx.predict(result.folder, client_rows, "z")
