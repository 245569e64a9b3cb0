"""The samplers, and the privacy sampling that they declare to the accountant."""

from dataclasses import replace

import numpy as np
import pytest

import fedexp as fx
from fedexp.experiment.build.builder import build_experiment
from fedexp.experiment.config.hydra_composition import compose_config
from fedexp.experiment.config.options import GROUPS
from fedexp.simulation import samplers

PRIVATE_RUN = ["model=linear", "aggregator=dp", "aggregator.noise_multiplier=1"]
POPULATION, ROUND_COUNT = 40, 3000


@pytest.mark.parametrize("option", GROUPS["sampler"])
def test_built_in_sampler_cohorts_match_declared_distribution(option):
    component = compose_config([f"sampler={option}"])["sampler"]
    sampler = component.build(population=lambda: POPULATION, seed=lambda: 0)
    is_present = np.array([np.isin(np.arange(POPULATION), sampler(r)) for r in range(ROUND_COUNT)])
    sizes = is_present.sum(axis=1)
    assert sampler.cohort_size is None or set(sizes) == {sampler.cohort_size}
    if sampler.privacy_sampling:
        kind, clients, population = sampler.privacy_sampling
        rate = clients / population
        expected_variance = clients * (1 - rate) if kind == "poisson" else 0
        assert population == POPULATION
        assert is_present.mean(axis=0) == pytest.approx(rate, abs=0.035)
        assert sizes.var() == pytest.approx(expected_variance, rel=0.1)
        # Independence between rounds, which a cyclic sampler would violate.
        assert np.mean(is_present[1:] & is_present[:-1]) == pytest.approx(rate**2, rel=0.1)


@pytest.mark.parametrize(
    "sampler",
    [
        replace(samplers.create_poisson_sampler(10, 0, 0.5), privacy_sampling=None),
        lambda round_: [round_ % 10],
    ],
)
def test_dp_with_undeclared_built_in_sampler_raises_usage_error(sampler, monkeypatch):
    monkeypatch.setattr(samplers, "create_poisson_sampler", lambda rate: sampler)
    with pytest.raises(fx.UsageError, match="declares no privacy_sampling"):
        build_experiment(compose_config([*PRIVATE_RUN, "sampler=poisson"]))


def test_accountant_with_any_option_name_uses_declared_sampling(monkeypatch):
    monkeypatch.setattr(
        samplers, "create_poisson_sampler", lambda rate: samplers.create_uniform_sampler(10, 0, 3)
    )
    experiment = build_experiment(compose_config([*PRIVATE_RUN, "sampler=poisson"]))
    sampling = experiment.accountant.sampling
    assert (sampling.kind, sampling.clients, sampling.population) == ("uniform", 3, 10)


def test_uniform_sampler_cohort_depends_only_on_seed_and_round():
    sampler = samplers.create_uniform_sampler(100, seed=0, clients=10)
    assert len(set(sampler(3))) == 10
    assert list(sampler(3)) == list(samplers.create_uniform_sampler(100, seed=0, clients=10)(3))
    assert (
        list(sampler(3)) != list(sampler(4)) != list(samplers.create_uniform_sampler(100, 1, 10)(4))
    )


def test_uniform_sampler_with_more_clients_than_population_raises_usage_error():
    with pytest.raises(fx.UsageError, match=r"sampler\.clients is 11"):
        samplers.create_uniform_sampler(10, 0, 11)
