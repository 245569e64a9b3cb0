"""The cohort distribution, which a sampler declares and a privacy accountant assumes."""

import random
from typing import Literal, NamedTuple

import numpy as np

from fedexp.core.types.values import Array


class PrivacySampling(NamedTuple):
    """A distribution of cohorts for which an epsilon can be computed.

    Attributes:
        kind: With "poisson", each client takes part independently. With "uniform", a cohort is a
            uniformly random subset of a fixed size.
        clients: The cohort size: exact for "uniform", and expected for "poisson".
        population: The number of clients to sample from.
    """

    kind: Literal["poisson", "uniform"]
    clients: float
    population: int

    @property
    def neighbours(self) -> str:
        """The neighbouring relation between datasets that the guarantee refers to."""
        return "add or remove one client" if self.kind == "poisson" else "replace one client"

    @property
    def sensitivity(self) -> int:
        """The sensitivity of a sum in clipping norms: 1 to remove an update, 2 to replace one."""
        return 1 if self.kind == "poisson" else 2

    def draw_cohort(self, rng: random.Random) -> Array:
        """Returns sorted client indices, drawn with `rng` from exactly this distribution."""
        rate, size = self.clients / self.population, int(self.clients)
        if rate == 1:
            return np.arange(self.population)
        size = rng.binomialvariate(self.population, rate) if self.kind == "poisson" else size
        return np.sort(np.array(rng.sample(range(self.population), size), np.int64))
