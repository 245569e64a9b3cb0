"""A built experiment: its data, its typed programs, and the executor that runs them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fedexp.core.tracing.computation import Computation
from fedexp.core.tracing.iterative_process import IterativeProcess
from fedexp.core.types.definitions import StructType, Type, get_tensor_types
from fedexp.core.types.values import Array, to_host_leaves, unflatten_value
from fedexp.data.io.memory_maps import release_mapped_pages
from fedexp.data.population import Population
from fedexp.data.preprocessing.transform_config import TransformStep
from fedexp.data.store import Store
from fedexp.experiment.build.client_inputs import (
    ROUND_INFO_PARAMETER,
    STATES_PARAMETER,
    ClientFeed,
    get_batch_type,
    select_members,
)
from fedexp.experiment.build.client_states import ClientStateStore, DeviceStateStore
from fedexp.experiment.build.evaluations import EvaluationPlan
from fedexp.experiment.build.participation import Participation
from fedexp.experiment.config.resolved_config import Config
from fedexp.learning.models.keras_adapter import Model
from fedexp.learning.rounds import Recipe
from fedexp.runtime.machine import return_freed_memory
from fedexp.runtime.outcome import DeviceRuntime, Runtime
from fedexp.simulation.cohort_schedulers import Cohort, SchedulerState

if TYPE_CHECKING:
    from fedexp.aggregators.accounting import Accountant


@dataclass(frozen=True, eq=False, kw_only=True)
class Experiment:
    """The result of `build_experiment`. It holds no training state.

    Attributes:
        used_groups: The config groups that affect the run.
        fingerprint: A digest of the clients' data.
        population: The encoded rows of every split, or `None` for `dataset=inline`.
        steps: The fitted transforms of `composition.transforms`.
        train: The rows that clients train on, after any poisoning or pooling.
        reader: The computation that reads a client's batches from `train`.
        stores: Every store that `process` or an evaluation reads.
        client_parameters: The member type of each parameter of `process.next` after the state.
        feed: Returns the data argument of `process.next` for a round and its cohort.
        recipe: The algorithm's recipe, or `None` if the process is a plain `IterativeProcess`.
        accountant: The privacy accountant, or `None` if the run is not private.
        model: The model, or `None` if the process takes none.
        model_arguments: The arguments that were available to the function of `model`.
    """

    config: Config
    used_groups: frozenset[str]
    fingerprint: str
    population: Population | None
    steps: Sequence[TransformStep]
    train: Store | None
    reader: Computation | None
    stores: Sequence[Store]
    process: IterativeProcess
    client_parameters: Mapping[str, Type]
    feed: ClientFeed
    recipe: Recipe | None
    accountant: "Accountant | None"
    model: Model | None
    model_arguments: Mapping[str, Any]
    participation: Participation
    evaluations: Sequence[EvaluationPlan]
    runtime: Runtime

    @property
    def client_ids(self) -> Sequence[str]:
        """The ids of the training clients, by client index."""
        return self.participation.client_ids

    @property
    def batch_type(self) -> Type:
        """The type of a training batch. `dataset=inline` has none."""
        assert self.reader is not None
        return get_batch_type(self.reader)

    def release_memory(self) -> None:
        """Frees the memory that preparing and evaluating all clients used. No round needs it."""
        for store in self.stores:
            for column in store.columns:
                release_mapped_pages(column)
        return_freed_memory()

    def sample_first_cohort(self) -> Array:
        """Returns the client indices of round 1."""
        return self.participation.scheduler.schedule_round(1, SchedulerState()).clients

    def create_client_states(self) -> ClientStateStore:
        """Returns a store in which every client has the recipe's initial state, or else zeros."""
        state_type = self.client_parameters.get(STATES_PARAMETER, StructType([]))
        leaf_types: Sequence[Any] = get_tensor_types(state_type)
        if self.recipe and leaf_types:
            initial_state = self.recipe.client_state
        else:
            zeros = (np.zeros(leaf.shape or (), leaf.dtype) for leaf in leaf_types)
            initial_state = unflatten_value(zeros, state_type)
        budget_bytes = self.config.client_memory_gb * 1e9
        arguments = initial_state, state_type, budget_bytes, self.config.output_dir
        if leaf_types and isinstance(self.runtime, DeviceRuntime):
            leaves, client_count = to_host_leaves(initial_state, state_type), len(self.client_ids)
            if table := self.runtime.create_state_table(leaves, client_count, budget_bytes / 2):
                return DeviceStateStore(table, *arguments)
        return ClientStateStore(*arguments)

    def build_round_arguments(
        self, round_: int, cohort: Cohort, states: ClientStateStore
    ) -> list[Any]:
        """Returns the arguments of `process.next` that follow the server's state."""

        def build_argument(name: str, member_type: Type) -> Any:
            if name == ROUND_INFO_PARAMETER:
                round_info = self.participation.compute_round_info(round_, cohort)
                return select_members(round_info, member_type)
            if name == STATES_PARAMETER:
                return states.get_stacked_states(cohort.clients)
            return self.feed(round_, cohort)

        return [build_argument(*parameter) for parameter in self.client_parameters.items()]


def get_model_weights(server_state: Any) -> Any:
    """Returns the member `weights` of `server_state`, which is a mapping or a named tuple."""
    return server_state["weights"] if isinstance(server_state, Mapping) else server_state.weights
