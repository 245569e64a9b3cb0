"""Privacy accounting for one client's whole dataset, with the dp-accounting library."""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf
from typing import Any

import dp_accounting as dp
from scipy.optimize import brentq

from fedexp.core.errors import UsageError
from fedexp.core.privacy_sampling import PrivacySampling

_MIN_NOISE_MULTIPLIER, _MAX_NOISE_MULTIPLIER = 0.1, 1e5

# dp-accounting warns of each Rényi order whose series does not converge, and correctly skips it.
logging.getLogger("absl").addFilter(lambda record: "rdp_privacy" not in record.pathname)


@dataclass(frozen=True)
class Accountant:
    """Computes the epsilon of a number of rounds of the subsampled Gaussian mechanism.

    Attributes:
        sampling: The distribution of cohorts.
        noise_multiplier: The standard deviation of the noise divided by the sensitivity.
        delta: The delta of the guarantee.
        method: "rdp" for Rényi differential privacy, or "pld" for privacy loss distributions.
        simulation_key: If set, the noise and the cohorts are derived from this non-secret key.
            Epsilon is then the value that a secret key would give.
    """

    sampling: PrivacySampling
    noise_multiplier: float
    delta: float
    method: str = "rdp"
    simulation_key: str | None = None
    _loss_distributions: dict[int, Any] = field(default_factory=dict, init=False, compare=False)

    def __post_init__(self) -> None:
        if self.method == "pld" and self.sampling.kind != "poisson":
            raise UsageError(
                "aggregator.accountant=pld has no bound for cohorts of a fixed size. "
                "Use sampler=poisson, or aggregator.accountant=rdp."
            )

    def compute_epsilon(self, round_count: int) -> float:
        """Returns the epsilon after `round_count` rounds. Without noise it is infinite."""
        if not (round_count and self.noise_multiplier):
            return inf if round_count else 0.0
        if self.method == "pld":
            distribution = self._compose_loss_distribution(round_count)
            return float(distribution.get_epsilon_for_delta(self.delta))
        orders, divergences = self._single_round_rdp.orders, self._single_round_rdp.rdp
        return float(dp.rdp.compute_epsilon(orders, round_count * divergences, self.delta)[0])

    def calibrate_noise(self, epsilon: float, round_count: int) -> "Accountant":
        """Returns a copy with the minimum noise, within 0.1%, for `epsilon` after `round_count`."""

        def compute_excess_epsilon(noise_multiplier: float) -> float:
            accountant = replace(self, noise_multiplier=noise_multiplier)
            return accountant.compute_epsilon(round_count) - epsilon

        upper_bound = 1.0
        while compute_excess_epsilon(upper_bound) > 0:
            if (upper_bound := 2 * upper_bound) > _MAX_NOISE_MULTIPLIER:
                raise UsageError(
                    f"No noise multiplier up to {_MAX_NOISE_MULTIPLIER:,.0f} reaches "
                    f"aggregator.target_epsilon={epsilon}. Raise the target."
                )
        lower_bound = upper_bound / 2
        while compute_excess_epsilon(lower_bound) <= 0:
            if (lower_bound := lower_bound / 2) < _MIN_NOISE_MULTIPLIER:
                return replace(self, noise_multiplier=2 * lower_bound)
        root = brentq(compute_excess_epsilon, lower_bound, upper_bound, rtol=2e-4)
        return replace(self, noise_multiplier=root * 1.0005)

    @cached_property
    def _single_round_rdp(self) -> Any:
        """The `RdpAccountant` of one round. Rényi divergences add up over rounds."""
        sampling, gaussian = self.sampling, dp.GaussianDpEvent(self.noise_multiplier)
        if sampling.kind == "poisson":
            event = dp.PoissonSampledDpEvent(sampling.clients / sampling.population, gaussian)
            return dp.rdp.RdpAccountant().compose(event)
        event = dp.SampledWithoutReplacementDpEvent(
            sampling.population, int(sampling.clients), gaussian
        )
        relation = dp.NeighboringRelation.REPLACE_ONE
        return dp.rdp.RdpAccountant(neighboring_relation=relation).compose(event)

    def _compose_loss_distribution(self, round_count: int) -> Any:
        """Returns the privacy loss distribution of `round_count` rounds.

        The order of composition follows the binary digits of `round_count`, and not earlier calls,
        so that a resumed run reports the same epsilon.
        """
        cache = self._loss_distributions
        if round_count in cache:
            return cache[round_count]
        if round_count == 1:
            distribution = dp.pld.privacy_loss_distribution.from_gaussian_mechanism(
                self.noise_multiplier,
                sampling_prob=self.sampling.clients / self.sampling.population,
            )
        else:
            tail_count = min(_get_lowest_bit(round_count), round_count // 2)
            distribution = self._compose_loss_distribution(round_count - tail_count).compose(
                self._compose_loss_distribution(tail_count)
            )
        # Later rounds reuse only powers of two and the binary prefixes of `round_count`.
        for count in list(cache):
            if count not in (_get_lowest_bit(count), round_count & -_get_lowest_bit(count)):
                del cache[count]
        cache[round_count] = distribution
        return distribution


def _get_lowest_bit(count: int) -> int:
    """Returns the largest power of two that divides `count`."""
    return count & -count
