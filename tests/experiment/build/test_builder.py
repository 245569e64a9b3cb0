"""`build_experiment`: which groups it builds, and which configs it rejects."""

from dataclasses import FrozenInstanceError

import pytest
from site_table import SITE_TABLE, write_site_table

import fedexp as fx
from fedexp.experiment.build.builder import build_experiment
from fedexp.experiment.config.hydra_composition import compose_config


def test_build_experiment_without_model_builds_only_requested_groups():
    experiment = build_experiment(compose_config(["+experiment=canonical_sum"]))
    assert experiment.used_groups == {"dataset", "process", "sampler", "conditions", "executor"}
    assert (experiment.model, experiment.population, experiment.evaluations) == (None, None, [])


def test_experiment_on_assignment_raises_frozen_instance_error():
    experiment = build_experiment(compose_config(["+experiment=canonical_sum"]))
    with pytest.raises(FrozenInstanceError):
        experiment.recipe = None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("evaluation.metrics=[acu]", "Did you mean 'auc'"),
        ("evaluation.metrics=[mae]", "needs one output and a regression loss"),
        ("process=local aggregator=median", "aggregator is set"),
        ("process=pooled sampler=all", "sampler is set"),
        ("process=fedper dataset.holdout=clients", "no client that trains has any"),
        ("process=fedbuff sampler=poisson", "buffer's size"),
        ("process=fedbuff process.concurrency=11", "Only 10 clients"),
        ("client_optimizer.nesterov=true", "momentum"),
        ("conditions=realistic conditions.drop_stragglers=true", "stragglers below 1"),
        ("process=statistics composition.epochs=2", "only composition.epochs=1"),
        ("sampler._target_=os.getpid", "sampler._target_=os.getpid must return a function"),
        ("dataset._target_=os.getpid", "dataset._target_=os.getpid must return a Dataset"),
        ("+experiment=temperature dataset.clients=[]", r"dataset.clients must have .* \[\]"),
        ("model=lenet", "at least 16 a side"),
        (SITE_TABLE, "dataset.label needs a value"),
    ],
)
def test_build_experiment_with_invalid_config_raises_usage_error(
    working_directory, overrides, message
):
    write_site_table()
    with pytest.raises(fx.UsageError, match=message):
        build_experiment(compose_config(overrides.split()))
