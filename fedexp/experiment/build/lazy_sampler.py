"""The group `sampler`, which is built only if the aggregator or the scheduler needs it."""

from functools import cached_property

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.privacy_sampling import PrivacySampling
from fedexp.core.types.values import Array
from fedexp.experiment.build.component_factory import ComponentFactory
from fedexp.simulation.samplers import DeclaredSampler, Sampler

_DEFAULT_COHORT_SIZE = 10


class LazySampler:
    """Builds the configured sampler over `client_count` clients on first use."""

    def __init__(self, factory: ComponentFactory, client_count: int) -> None:
        self._factory, self._config, self._client_count = factory, factory.config, client_count

    @cached_property
    def sampler(self) -> Sampler:
        is_full = self._config["process"].traits.full_participation
        sampler: Sampler = self._factory.build_component(
            "sampler",
            object,
            population=lambda: self._client_count,
            default_cohort_size=lambda: self._client_count if is_full else _DEFAULT_COHORT_SIZE,
        )
        if not callable(sampler):
            raise UsageError(
                f"sampler._target_={self._config['sampler'].target} must return a function from "
                f"the round number to client indices, but it returned {sampler!r}."
            )
        return sampler

    @property
    def cohort_size(self) -> int | None:
        """The fixed size of a cohort, or `None` if the sampler declares none."""
        return self._declared_sampler.cohort_size if self._declared_sampler else None

    def get_max_cohort_size(self) -> int:
        return self.cohort_size or self._client_count

    def get_privacy_sampling(self) -> PrivacySampling:
        """Returns the sampling scheme for privacy accounting.

        Raises:
            UsageError: If the sampler declares none.
        """
        if not (declared := self._declared_sampler and self._declared_sampler.privacy_sampling):
            raise UsageError(
                f"aggregator=dp cannot account for sampler={self._config['sampler'].label}: "
                "epsilon is undefined for a sampler of your own, or for one that declares no "
                "privacy_sampling. Use sampler=poisson."
            )
        return declared

    @property
    def _declared_sampler(self) -> DeclaredSampler | None:
        """`None` for a `_target_`, whose declared properties cannot be verified."""
        is_built_in = not self._config["sampler"].is_custom
        return self.sampler if is_built_in and isinstance(self.sampler, DeclaredSampler) else None


def sample_valid_cohort(sampler: Sampler, client_count: int, round_: int) -> Array:
    """Returns `sampler(round_)`, after checking that it is a vector of valid client indices."""
    cohort = np.asarray(sampler(round_), np.int64)
    if cohort.ndim != 1 or np.any((cohort < 0) | (cohort >= client_count)):
        raise UsageError(
            f"A sampler must return indices from 0 to {client_count - 1}, not {cohort}."
        )
    return cohort
