"""Cohorts have the distribution that the privacy accountant assumes."""

import numpy as np
import pytest

from fedexp.core.secure_random import SecureRandom
from fedexp.simulation.samplers import create_poisson_sampler, create_uniform_sampler

BINOMIAL_VARIANCE = 50 * 0.2 * 0.8


def assert_cohort_distribution(cohorts, expected_size_variance):
    is_present = np.array([np.isin(np.arange(50), cohort) for cohort in cohorts])
    assert np.abs(is_present.mean(axis=0) - 0.2).max() < 0.03
    assert is_present.sum(axis=1).var() == pytest.approx(expected_size_variance, rel=0.1)


@pytest.mark.parametrize(
    ("sampler", "expected_size_variance"),
    [
        (create_poisson_sampler(50, 0, 0.2), BINOMIAL_VARIANCE),
        (create_uniform_sampler(50, 0, 10), 0),
    ],
)
def test_draw_cohort_with_secret_key_has_declared_distribution(sampler, expected_size_variance):
    draw_cohort = sampler.privacy_sampling.draw_cohort
    cohorts = [draw_cohort(SecureRandom("key", str(index))) for index in range(3000)]
    assert_cohort_distribution(cohorts, expected_size_variance)


def test_poisson_sampler_includes_clients_independently():
    sampler = create_poisson_sampler(50, 0, 0.2)
    assert_cohort_distribution(map(sampler, range(3000)), BINOMIAL_VARIANCE)
