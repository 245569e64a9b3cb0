"""Attacks and aggregators, as a config wires them into the process."""

import numpy as np
import pytest
from support import assert_same, train_experiment

LINEAR = "model=linear partition.clients=20 sampler=all client_optimizer.lr=0.5 rounds=10"


def train_and_evaluate(overrides):
    training, _ = train_experiment(f"{LINEAR} {overrides}")
    return training.evaluate_model()


def test_sign_flip_attack_breaks_mean_but_not_median():
    attack = "attack=sign_flip attack.factor=10"
    assert train_and_evaluate(attack)["eval/accuracy"] < 0.3
    assert train_and_evaluate(f"{attack} aggregator=median")["eval/accuracy"] > 0.85


def test_backdoor_attack_with_corrupt_clients_succeeds_and_keeps_accuracy():
    metrics = train_and_evaluate("attack=backdoor attack.share=0.4")
    assert min(metrics["attack/success_rate"], metrics["eval/accuracy"]) > 0.8


def test_backdoor_attack_without_corrupt_clients_fails():
    assert train_and_evaluate("attack=backdoor attack.share=0")["attack/success_rate"] < 0.1


def test_label_flip_attack_changes_only_corrupt_clients_labels():
    experiment = train_experiment(f"{LINEAR} attack=label_flip rounds=1")[0].experiment
    original, is_corrupt = experiment.population.train, experiment.participation.is_corrupt
    is_flipped = np.repeat(is_corrupt, original.sizes)
    assert is_corrupt.sum() == 4
    assert_same(experiment.train.labels, np.where(is_flipped, 9 - original.labels, original.labels))


def test_secure_sum_with_equal_client_weights_matches_mean():
    overrides = "dataset=synthetic model=linear process=fedexp rounds=1"
    plain, _ = train_experiment(overrides)
    secure, _ = train_experiment(f"{overrides} aggregator=secure_sum aggregator.bound=9")
    assert_same(secure.weights, plain.weights, 1e-3)


@pytest.mark.parametrize("executor", ["local", "reference"])
def test_quantized_aggregator_under_fednova_reduces_only_upload_bytes(executor):
    overrides = f"model=linear rounds=1 process=fednova executor={executor} sampler.clients=2"
    _, (plain,) = train_experiment(overrides)
    _, (quantized,) = train_experiment(f"{overrides} aggregator=quantized")
    assert plain["bytes/up"] - quantized["bytes/up"] == 2 * (650 * 3 - 16)
    assert quantized["bytes/down"] == plain["bytes/down"]
