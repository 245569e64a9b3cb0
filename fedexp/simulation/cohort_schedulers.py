"""Schedulers, which decide whose updates form each round, and advance the simulated clock."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.privacy_sampling import PrivacySampling
from fedexp.core.prng import create_generator
from fedexp.core.secure_random import SecureRandom, create_secret_key
from fedexp.core.types.values import Array
from fedexp.simulation.samplers import Sampler
from fedexp.simulation.system_model import SystemModel

DurationFunction = Callable[[int, Array, Array], Array]  # (round, clients, work shares) -> seconds


class Cohort(NamedTuple):
    """The clients whose updates the server aggregates in one round.

    Attributes:
        clients: The client indices.
        shares: The fraction of its batches that each client completes.
        staleness: The number of rounds since each client received its weights.
        absent_count: The number of sampled clients that dropped out or were too stale.
    """

    clients: Array
    shares: Array
    staleness: Array
    absent_count: int = 0

    @classmethod
    def from_clients(cls, clients: Any) -> "Cohort":
        """Returns the cohort in which all of `clients` complete their work without staleness."""
        size = len(clients)
        return cls(
            np.asarray(clients, np.int64), np.ones(size, np.float32), np.zeros(size, np.int32)
        )


@dataclass
class SchedulerState:
    """The state that a scheduler updates in each round. Checkpoints store it by field name.

    Attributes:
        clock: The simulated time in seconds.
        started: The number of asynchronous client tasks that have been started.
        in_flight: A heap of `[arrival time, task number, client, start round, work share]`.
        cohort_key: The secret key from which a private run draws its cohorts.
    """

    clock: float = 0.0
    started: int = 0
    in_flight: list[list[Any]] = field(default_factory=list)
    cohort_key: str = field(default_factory=create_secret_key, repr=False, compare=False)


@dataclass(frozen=True)
class SecretSampler:
    """Draws cohorts from `sampling` with `simulation_key`, or else with the state's secret key."""

    sampling: PrivacySampling
    simulation_key: str | None = None

    def draw_cohort(self, round_: int, state: SchedulerState) -> Array:
        key = self.simulation_key or state.cohort_key
        return self.sampling.draw_cohort(SecureRandom(key, f"cohort/{round_}"))


@dataclass(frozen=True)
class SynchronousScheduler:
    """Ends a round when its slowest client reports. It does not wait for clients that drop out."""

    sampler: Sampler | SecretSampler
    system_model: SystemModel
    compute_durations: DurationFunction

    def schedule_round(self, round_: int, state: SchedulerState) -> Cohort:
        """Returns the cohort of `round_`, and advances `state.clock` by the round's duration."""
        if isinstance(self.sampler, SecretSampler):
            sampled_clients = self.sampler.draw_cohort(round_, state)
        else:
            sampled_clients = self.sampler(round_)
        shares = self.system_model.draw_work_shares(round_, sampled_clients)
        clients, shares = sampled_clients[shares > 0], shares[shares > 0]
        state.clock += float(self.compute_durations(round_, clients, shares).max(initial=0))
        absent_count = len(sampled_clients) - len(clients)
        return Cohort.from_clients(clients)._replace(shares=shares, absent_count=absent_count)


@dataclass(frozen=True)
class BufferedScheduler:
    """Asynchronous training, in which a round consists of the next `buffer_size` updates.

    Attributes:
        candidates: The indices of the clients that have rows.
        buffer_size: The number of updates in a round.
        concurrency: The number of clients that train at the same time.
        max_staleness: The age in rounds above which an update is discarded.
        system_model: Decides which clients drop out or straggle.
        compute_durations: Returns the time that each client takes.
    """

    candidates: Array
    buffer_size: int
    concurrency: int
    max_staleness: int
    system_model: SystemModel
    compute_durations: DurationFunction

    def __post_init__(self) -> None:
        if max(self.buffer_size, self.concurrency) > len(self.candidates):
            raise UsageError(
                f"Only {len(self.candidates):,} clients have rows, which is fewer than "
                f"sampler.clients={self.buffer_size} or process.concurrency={self.concurrency}."
            )

    def schedule_round(self, round_: int, state: SchedulerState) -> Cohort:
        """Returns the cohort of `round_`, and advances `state` to the last arrival in it."""
        buffer: dict[int, tuple[float, int]] = {}  # by client: its work share and staleness
        busy_clients, absent_count = {client for _, _, client, _, _ in state.in_flight}, 0
        candidate_count = len(self.candidates)
        while len(buffer) < self.buffer_size:
            while len(state.in_flight) < self.concurrency and len(busy_clients) < candidate_count:
                busy_clients.add(self._start_client(round_, state, busy_clients))
            state.clock, _, client, start_round, share = heapq.heappop(state.in_flight)
            if share and round_ - start_round <= self.max_staleness:
                buffer[client] = share, round_ - start_round
            else:
                busy_clients.remove(client)
                absent_count += 1
        shares, staleness = np.array(list(buffer.values())).T
        clients = np.array(list(buffer))
        return Cohort(clients, shares.astype(np.float32), staleness.astype(np.int32), absent_count)

    def _start_client(self, round_: int, state: SchedulerState, busy_clients: set[int]) -> int:
        """Adds a task for a random idle client to `state.in_flight`, and returns that client."""
        state.started += 1
        rng, client = create_generator(self.system_model.seed, "arrival", state.started), -1
        while client < 0 or client in busy_clients:
            client = int(self.candidates[rng.integers(len(self.candidates))])
        clients = np.array([client])
        shares = self.system_model.draw_work_shares(state.started, clients)
        # A client that drops out occupies its slot for the duration of all its work.
        duration = float(self.compute_durations(round_, clients, np.where(shares, shares, 1))[0])
        task = [state.clock + duration, state.started, client, round_, float(shares[0])]
        heapq.heappush(state.in_flight, task)
        return client
