"""Samplers, which map a round number to the client indices of its cohort."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.privacy_sampling import PrivacySampling
from fedexp.core.prng import create_generator
from fedexp.core.types.values import Array

Sampler = Callable[[int], Array]


@dataclass(frozen=True)
class DeclaredSampler:
    """A sampler that declares its properties. Each default is the conservative value.

    Attributes:
        draw_cohort: Returns the client indices of a round.
        cohort_size: The size of every cohort, or `None` if it varies.
        privacy_sampling: The distribution of the cohorts. With `None`, no epsilon can be
            computed, so `aggregator=dp` is rejected.
    """

    draw_cohort: Sampler
    cohort_size: int | None = None
    privacy_sampling: PrivacySampling | None = None

    def __call__(self, round_: int) -> Array:
        return self.draw_cohort(round_)


def create_uniform_sampler(
    population: int, seed: int, clients: int | None = None, default_cohort_size: int = 10
) -> DeclaredSampler:
    """Samples `clients` of `population` without replacement, independently in each round.

    If `clients` is `None`, the cohort size is `default_cohort_size`, capped at `population`.
    """
    cohort_size = clients or min(default_cohort_size, population)
    if cohort_size > population:
        raise UsageError(
            f"sampler.clients is {cohort_size:,}, but there are {population:,} clients. "
            "Lower it, or use sampler=all."
        )
    return DeclaredSampler(
        lambda round_: _draw_subset(
            create_generator(seed, "cohort", round_), population, cohort_size
        ),
        cohort_size,
        PrivacySampling("uniform", cohort_size, population),
    )


def create_poisson_sampler(population: int, seed: int, rate: float) -> DeclaredSampler:
    """Samples each of `population` clients independently with the probability `rate`."""

    def draw_cohort(round_: int) -> Array:
        rng = create_generator(seed, "cohort", round_)
        return _draw_subset(rng, population, rng.binomial(population, rate))

    return DeclaredSampler(
        draw_cohort,
        privacy_sampling=PrivacySampling("poisson", rate * population, population),
    )


def create_full_sampler(population: int) -> DeclaredSampler:
    """Selects all `population` clients in every round, which is Poisson sampling at rate 1."""
    return DeclaredSampler(
        lambda _: np.arange(population),
        population,
        PrivacySampling("poisson", population, population),
    )


def _draw_subset(rng: np.random.Generator, population: int, size: int) -> Array:
    return np.sort(rng.choice(population, size, replace=False))
