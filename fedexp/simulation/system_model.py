"""Simulates clients' dropout, partial work, compute speed and bandwidth."""

from dataclasses import dataclass

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.prng import draw_uniform
from fedexp.core.types.values import Array

_MEGABITS_PER_BYTE = 8e-6


@dataclass(frozen=True)
class SystemModel:
    """The settings of the config group `conditions`.

    Attributes:
        seed: The seed of all draws.
        dropout: The probability that a sampled client never reports.
        stragglers: The probability that it completes only a uniform fraction of its batches.
        drop_stragglers: Whether a straggler's update is discarded.
        speed: The median compute speed, in examples per second.
        upload: The median upload bandwidth, in megabits per second.
        download: The median download bandwidth, in megabits per second.
        spread: The standard deviation of the logarithms of the clients' speeds and bandwidths.
    """

    seed: int
    dropout: float = 0.0
    stragglers: float = 0.0
    drop_stragglers: bool = False
    speed: float = 1000.0
    upload: float = 10.0
    download: float = 50.0
    spread: float = 0.5

    def __post_init__(self) -> None:
        if self.drop_stragglers and not 0 < self.stragglers < 1:
            raise UsageError(
                "conditions.drop_stragglers needs conditions.stragglers below 1 and above 0, "
                f"but it is {self.stragglers}."
            )

    @property
    def has_partial_work(self) -> bool:
        """Whether a client can report after only a fraction of its batches."""
        return bool(self.stragglers) and not self.drop_stragglers

    def draw_work_shares(self, draw_index: int, clients: Array) -> Array:
        """Returns the fraction of its batches that each of `clients` completes, or 0 for dropout.

        `draw_index` is the round, or the number of an asynchronous task.
        """
        if not (self.dropout or self.stragglers):
            return np.ones(len(clients), np.float32)
        dropout_draws, straggler_draws, partial_shares = draw_uniform(
            self.seed, "fate", draw_index, clients, np.arange(3)[:, None]
        )
        is_straggler = straggler_draws < self.stragglers
        shares = np.where(is_straggler, partial_shares * self.has_partial_work, 1)
        return np.where(dropout_draws < self.dropout, 0, shares).astype(np.float32)

    def compute_durations(
        self, clients: Array, example_counts: Array, download_bytes: int, upload_bytes: int
    ) -> Array:
        """Returns the seconds that each of `clients` takes to download, train and upload.

        A client has one fixed factor for its compute time, and one for both bandwidths.
        """
        radius, angle = draw_uniform(self.seed, "device", clients, np.arange(2)[:, None])
        normals = np.sqrt(-2 * np.log(radius)) * np.exp(2j * np.pi * angle)  # Box-Muller
        compute_factors = np.exp(self.spread * normals.real)
        transfer_factors = np.exp(self.spread * normals.imag)
        compute_seconds = example_counts / self.speed
        transfer_seconds = (
            download_bytes / self.download + upload_bytes / self.upload
        ) * _MEGABITS_PER_BYTE
        return np.asarray(compute_seconds * compute_factors + transfer_seconds * transfer_factors)


def create_ideal_system_model(seed: int) -> SystemModel:
    """Returns the model without dropout or stragglers, with the default speeds."""
    return SystemModel(seed)
