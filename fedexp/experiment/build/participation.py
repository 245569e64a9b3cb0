"""Which clients take part in each round, and the simulation's inputs to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedexp.compiler.communication import compute_byte_corrections, count_bytes, find_stage_messages
from fedexp.compiler.stages import compile_program
from fedexp.core.errors import UsageError
from fedexp.core.prng import derive_keys
from fedexp.core.types.definitions import StructType
from fedexp.core.types.values import Array
from fedexp.experiment.build.client_inputs import (
    ROUND_INFO_PARAMETER,
    get_client_parameters,
    has_parameter,
)
from fedexp.experiment.build.lazy_sampler import LazySampler, sample_valid_cohort
from fedexp.experiment.build.process_builder import TrainingSetup
from fedexp.experiment.build.row_counts import RowCounter, create_row_counter
from fedexp.experiment.config.resolved_config import Config
from fedexp.learning.rounds import Recipe
from fedexp.simulation.cohort_schedulers import (
    BufferedScheduler,
    Cohort,
    DurationFunction,
    SecretSampler,
    SynchronousScheduler,
)
from fedexp.simulation.samplers import Sampler, create_full_sampler
from fedexp.simulation.system_model import SystemModel


@dataclass(frozen=True, eq=False, kw_only=True)
class Participation:
    """The training clients, and the scheduler of their cohorts.

    Attributes:
        client_sizes: Each client's number of training rows. It is 1 for `dataset=inline`.
        is_corrupt: Whether each client takes part in the attack.
        is_timed: Whether the run has a simulated clock.
        byte_corrections: The bytes down and up, for each client, to add to the executor's count.
        row_counter: Counts the rows that clients read, if the process takes `passes`.
    """

    client_ids: Sequence[str]
    client_sizes: Array
    is_corrupt: Array
    scheduler: SynchronousScheduler | BufferedScheduler
    is_timed: bool
    byte_corrections: Sequence[int]
    row_counter: RowCounter | None
    seed: int

    def compute_round_info(self, round_: int, cohort: Cohort) -> dict[str, Array]:
        """Returns a column over `cohort` for each member of `ClientRoundInfo`."""
        clients, sizes = cohort.clients, self.client_sizes[cohort.clients]
        rows_read = self.row_counter(round_, clients, cohort.shares) if self.row_counter else 0
        return {
            "key": derive_keys(self.seed, "training", round_, clients),
            "passes": rows_read / np.maximum(sizes, 1),
            "staleness": cohort.staleness,
            "is_corrupt": self.is_corrupt[clients],
            "row_count": sizes.astype(np.int64, copy=False),
        }


def build_participation(
    config: Config, training: TrainingSetup, system_model: SystemModel
) -> Participation:
    """Builds the scheduler for the process of `training`, with durations from `system_model`."""
    recipe, train, reader = training.recipe, training.train, training.reader
    compiled = compile_program(training.process.next.program)
    if system_model.has_partial_work and not (reader and has_parameter(reader, "share")):
        raise UsageError("conditions.stragglers needs a composition that takes a share.")
    client_sizes = train.sizes if train else np.ones(len(training.client_ids), np.int64)
    count_rows = create_row_counter(config, train, reader)
    bytes_down, bytes_up = (
        sum(count_bytes(messages[direction]) or 0 for messages in find_stage_messages(compiled))
        for direction in (0, 1)
    )
    is_asynchronous = bool(recipe and recipe.max_staleness)
    is_timed = is_asynchronous or not config["conditions"].traits.is_instantaneous

    def compute_durations(round_: int, clients: Array, shares: Array) -> Array:
        if not is_timed:
            return np.zeros(len(clients))
        example_counts = count_rows(round_, clients, shares) * (recipe.passes if recipe else 1)
        return system_model.compute_durations(clients, example_counts, bytes_down, bytes_up)

    scheduler: SynchronousScheduler | BufferedScheduler
    if recipe and is_asynchronous:
        scheduler = _build_buffered_scheduler(
            config, recipe, training.sampler, client_sizes, system_model, compute_durations
        )
    else:
        scheduler = SynchronousScheduler(_select_sampler(training), system_model, compute_durations)
    info_type = get_client_parameters(training.process).get(ROUND_INFO_PARAMETER)
    takes_passes = isinstance(info_type, StructType) and "passes" in info_type.names
    return Participation(
        client_ids=training.client_ids,
        client_sizes=client_sizes,
        is_corrupt=training.is_corrupt,
        scheduler=scheduler,
        is_timed=is_timed,
        byte_corrections=compute_byte_corrections(compiled),
        row_counter=count_rows if takes_passes else None,
        seed=config.seed,
    )


def _select_sampler(training: TrainingSetup) -> Sampler | SecretSampler:
    """Returns the sampler of a synchronous process. A private run draws from a secret key."""
    if accountant := training.accountant:
        return SecretSampler(accountant.sampling, accountant.simulation_key)
    is_pooled = training.recipe and training.recipe.pools_clients
    sampler = create_full_sampler(1) if is_pooled else training.sampler.sampler
    return partial(sample_valid_cohort, sampler, len(training.client_ids))


def _build_buffered_scheduler(
    config: Config,
    recipe: Recipe,
    sampler: LazySampler,
    client_sizes: Array,
    system_model: SystemModel,
    compute_durations: DurationFunction,
) -> BufferedScheduler:
    assert recipe.max_staleness
    if not (buffer_size := sampler.cohort_size):
        raise UsageError(
            "With asynchronous clients, sampler.clients is the buffer's size, but "
            f"sampler={config['sampler'].label} has no fixed cohort size."
        )
    candidates = np.flatnonzero(client_sizes)
    if not config["sampler"].settings.get("clients"):
        buffer_size = min(buffer_size, len(candidates))
    concurrency = recipe.concurrency or min(2 * buffer_size, len(candidates))
    return BufferedScheduler(
        candidates, buffer_size, concurrency, recipe.max_staleness, system_model, compute_durations
    )
