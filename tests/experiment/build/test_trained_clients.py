"""Personal models are scored only once they have trained, and the baselines train on all rows."""

import numpy as np
import pytest
from support import get_client_rows, train_experiment

import fedexp as fx
from fedexp.data.dataset import Dataset, Examples
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.experiment.run.training import TrainingSession

CLIENT_IDS = [f"c{index:02}" for index in range(12)]
BASE_OVERRIDES = f"dataset._target_={__name__}.create_dataset model.hidden=[3] rounds=1"


def create_dataset():
    """Returns a dataset in which the training rows of c00 are NaN, and c11 has only test rows."""
    x = np.random.default_rng(0).normal(size=(120, 2)).astype("float32")
    y, clients = (x[:, 0] > 0).astype("int32"), np.repeat(CLIENT_IDS, 10)
    train_x = np.where((clients == "c00")[:, None], np.float32("nan"), x)
    return Dataset(Examples(train_x[:110], y[:110], clients[:110]), Examples(x, y, clients))


def create_sampler(cohort):
    return lambda round_: cohort


def compute_losses(training, client_ids):
    """Returns each client's test loss, computed by Keras with its personal model."""
    experiment, losses = training.experiment, []
    for client_id in client_ids:
        state = training.client_states.get_state(experiment.client_ids.index(client_id))
        network = experiment.model.to_keras(experiment.recipe.personal(training.weights, state))
        x, y = get_client_rows(experiment.population, "test")[client_id]
        losses.append(float(network.compute_loss(x, y, network(x))))
    return losses


@pytest.mark.parametrize("process", ["local", "fedper", "ditto"])
def test_personal_evaluation_with_partial_participation_scores_trained_clients(process):
    training, _ = train_experiment(
        f"{BASE_OVERRIDES} process={process} sampler._target_={__name__}.create_sampler "
        "sampler.cohort=[0,2,5]"
    )
    metrics, losses = training.evaluate_model(), compute_losses(training, ["c02", "c05"])
    assert metrics["eval/loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert metrics["eval/client_worst/loss"] == pytest.approx(max(losses), rel=1e-5)
    assert metrics["clients/unscored"] == 10
    assert training.client_scores["eval/loss"][0] == ["c02", "c05"]

    untrained = TrainingSession(training.experiment)
    assert np.isfinite(untrained.evaluate_model()["eval/loss"])
    untrained.client_metrics["rounds_sampled"][0] = 1  # sampled, and dropped for its NaN rows
    assert np.isnan(untrained.evaluate_model()["eval/client_mean/accuracy"])


def test_local_with_default_sampler_trains_every_client():
    training, (metrics,) = train_experiment(
        f"{BASE_OVERRIDES} process=local evaluation.fine_tune=1"
    )
    assert (metrics["clients/trained"], metrics["clients/dropped"]) == (10, 1)
    expected = np.mean(compute_losses(training, CLIENT_IDS[1:11]))
    assert training.evaluate_model()["eval/loss"] == pytest.approx(expected, rel=1e-5)
    assert training.client_scores["eval/fine_tuned/loss"][0] == CLIENT_IDS[:11]


def test_pooled_with_client_dropout_raises_usage_error():
    with pytest.raises(fx.UsageError, match="conditions is set"):
        compose_config(["process=pooled", "conditions=realistic", "conditions.dropout=0.5"])
    assert compose_config(["+experiment=stragglers", "process=pooled"])["conditions"].is_default
