"""Configs that keep a private or robust aggregator's guarantee, and those that are rejected."""

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient
from support import assert_same, train_experiment

import fedexp as fx
from fedexp.experiment.tracking.mlflow_store import get_tracking_uri

DP = "aggregator=dp aggregator.noise_multiplier=1 aggregator.noise_seed=0 sampler=poisson"
TABLE = "dataset=table dataset.path=a.csv dataset.label=y"


@pytest.fixture(scope="module", autouse=True)
def write_tables(project):
    rows = {"age": np.arange(40), "ward": ["ICU", "day"] * 20, "y": ["well", "ill"] * 20}
    pd.DataFrame(rows).to_csv("a.csv", index=False)
    pd.DataFrame(rows | {"seen": "13/01/2024"}).to_csv("b.csv", index=False)


def test_private_run_logs_epsilon_and_its_assumptions(project):
    result = fx.run(f"{DP} sampler.rate=0.1 aggregator.delta=1e-5 rounds=100 evaluation.every=100")
    epsilons = [result.history[round_]["privacy/epsilon"] for round_ in range(1, 101)]
    assert epsilons == sorted(epsilons)
    assert 7.9 < epsilons[-1] <= 7.91
    assert min(step.get("clients/trained", 1) for step in result.history.values()) == 0
    tags = MlflowClient(get_tracking_uri(project / "outputs")).get_run(result.run_id).data.tags
    privacy_tags = [tags[f"privacy.{name}"] for name in ("unit", "delta", "sampler", "accountant")]
    assert privacy_tags == ["client", "1e-05", "poisson, 1 of 10", "rdp"]
    assert "every metric but privacy/*" in tags["privacy.outside_bound"]


def test_private_round_without_clients_adds_noise_and_epsilon_ignores_epochs():
    overrides = f"{DP} sampler.rate=1e-6 rounds=1 model=linear"
    training, (metrics,) = train_experiment(overrides)
    assert metrics["clients/trained"] == 0
    assert training.weights.trainable[1].all()
    _, (two_epoch_metrics,) = train_experiment(f"{overrides} composition.epochs=2")
    assert two_epoch_metrics["privacy/epsilon"] == metrics["privacy/epsilon"]


def test_private_run_with_batch_norm_noises_statistics_and_clips_variance():
    targets = "dataset._target_=own.load_sites model._target_=own.build_network model.width=50"
    training, history = train_experiment(f"{DP} {targets} sampler=all rounds=3 aggregator.clip=10")
    mean, variance = training.weights.statistics
    assert mean.std() == pytest.approx(10 / 4 * 3**0.5, rel=0.3)
    assert variance.min() == 0
    assert history[-1]["clients/trained"] == 4


def test_private_run_on_table_with_known_encodings_uses_them():
    known = "dataset.known={age:{mean:50,deviation:20},ward:[day,ICU,other],y:[well,ill,dead]}"
    population = train_experiment(f"{DP} {TABLE} {known} rounds=1")[0].experiment.population
    x, y = population.train.columns
    ages = np.round(x[:, 0] * 20 + 50)
    assert_same(x[:, 1:], np.c_[0 * ages, ages % 2, 1 - ages % 2, 0 * ages])
    assert (list(y), population.class_count) == (list(ages % 2), 3)


@pytest.mark.parametrize(
    "overrides",
    [
        "process=feddyn aggregator.quantile=0.5 aggregator.count_noise=1",
        "process=ditto attack=sign_flip",
        "process=fedper",
    ],
)
def test_private_run_with_update_only_algorithm_reports_epsilon(overrides):
    _, (metrics,) = train_experiment(f"{DP} {overrides} rounds=1")
    assert metrics["privacy/epsilon"] > 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{DP} process=scaffold", "control_variate reaches the server's state"),
        (f"{DP} process=fednova", "effective_steps"),
        (f"{DP} process=fedexp", "squared_norm"),
        (f"{DP} process=fedbuff sampler=uniform", "asynchronous"),
        (f"{DP} attack=little_is_enough", "or other clients without noise"),
        (f"{DP} attack=backdoor", "the trigger"),
        (f"{DP} process=feddyn sampler=uniform", "keep a state"),
        (f"{DP} {TABLE} dataset.path=b.csv", "Set dataset.dates"),
        ("aggregator=top_k aggregator.inner=quantized", "has decoded"),
        (
            f"{DP} sampler._target_=fedexp.simulation.samplers.create_full_sampler",
            "sampler of your own",
        ),
        (f"{DP} composition.transforms=[normalize]", "normalize would be fitted"),
        (f"{DP} {TABLE}", "encoding of age, ward, y would be fitted"),
        (f"{DP} {TABLE} dataset.known={{aeg:[1]}}", "Did you mean 'age'"),
        (f"{DP} {TABLE} dataset.known={{y:[ill]}}", "lacks the class 'well'"),
        (
            "aggregator._target_=own.build_leaky_aggregator aggregator.inner=dp "
            "aggregator.inner.noise_multiplier=1",
            r"(?s)invalid: the max .*own\.py",
        ),
        (
            "aggregator=clipped aggregator.quantile=0.5 aggregator.inner=dp "
            "aggregator.inner.noise_multiplier=1",
            "invalid",
        ),
        ("aggregator=median process=scaffold", "control_variate reaches .* unprotected"),
        (
            "aggregator._target_=own.build_leaky_aggregator aggregator.inner=krum",
            "bypass the aggregator",
        ),
        ("aggregator=bulyan aggregator.corrupt=2", "needs 11 clients"),
        ("attack=noise attack.share=0.01", "none of the 10 clients"),
    ],
)
def test_config_that_invalidates_guarantee_raises_usage_error(overrides, message):
    with pytest.raises(fx.UsageError, match=message):
        train_experiment(overrides)
