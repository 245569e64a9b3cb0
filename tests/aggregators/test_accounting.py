"""The privacy accountant against published values and dp-accounting."""

import dp_accounting
import pytest

import fedexp as fx
from fedexp.aggregators.accounting import Accountant
from fedexp.core.privacy_sampling import PrivacySampling


@pytest.mark.parametrize(
    ("noise_multiplier", "rate", "round_count", "delta", "method", "expected", "tolerance"),
    [
        (1.3, 0.0025, 6000, 1e-5, "rdp", 0.7242234026, 1e-9),
        (1.0, 0.001, 30_000, 1e-7, "rdp", 1.4154988495, 1e-9),
        (4.530877117, 1, 1, 1e-6, "rdp", 1.0, 1e-4),
        (0.5, 0.2, 3, 0.15594, "pld", 1.0, 1e-3),
        (1.0, 0.1, 100, 1e-5, "rdp", 7.9039, 1e-4),
    ],
)
def test_epsilon_with_poisson_sampling_equals_published_value(
    noise_multiplier, rate, round_count, delta, method, expected, tolerance
):
    sampling = PrivacySampling("poisson", rate * 1000, 1000)
    accountant = Accountant(sampling, noise_multiplier, delta, method)
    assert accountant.compute_epsilon(round_count) == pytest.approx(expected, abs=tolerance)


def test_fixed_cohort_size_has_rdp_bound_and_rejects_pld():
    sampling = PrivacySampling("uniform", 100, 1000)
    assert Accountant(sampling, 1, 1e-5).compute_epsilon(100) == pytest.approx(14.0538, abs=1e-4)
    with pytest.raises(fx.UsageError, match="sampler=poisson"):
        Accountant(sampling, 1, 1e-5, "pld")


def test_incremental_pld_equals_library_and_bounds_its_cache():
    sampling = PrivacySampling("poisson", 100, 1000)
    accountant = Accountant(sampling, 2, 1e-5, "pld")
    epsilon = [accountant.compute_epsilon(round_count) for round_count in range(1, 24)][-1]
    event = dp_accounting.PoissonSampledDpEvent(0.1, dp_accounting.GaussianDpEvent(2))
    expected = dp_accounting.pld.PLDAccountant().compose(event, 23).get_epsilon(1e-5)
    assert epsilon == pytest.approx(expected, rel=1e-6)
    assert epsilon == Accountant(sampling, 2, 1e-5, "pld").compute_epsilon(23)
    assert len(accountant._loss_distributions) <= 9
