"""Runs one round or one evaluation, and holds the state between them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from fedexp.core.client_store import allocate_aligned
from fedexp.core.types.containers import unpack_struct
from fedexp.core.types.definitions import (
    StructType,
    Type,
    flatten_type,
    has_static_shapes,
    varies_by_client,
)
from fedexp.core.types.values import (
    Array,
    Stacked,
    flatten_value,
    get_ordered_members,
    unflatten_value,
)
from fedexp.experiment.build.evaluations import ATTACK_PREFIX, EvaluationPlan
from fedexp.experiment.build.experiment import Experiment, get_model_weights
from fedexp.experiment.build.trained_clients import restrict_to_trained
from fedexp.experiment.run.round_launcher import RoundLauncher
from fedexp.experiment.storage.results import UNSCORED_CLIENTS, Metrics, RunFailedError
from fedexp.runtime.topology import Traffic
from fedexp.simulation.cohort_schedulers import SchedulerState

# A cohort may consist of one bad client, but this many in a row mean that the model has diverged.
MAX_CONSECUTIVE_DROPS = 10


class TrainingSession:
    """The mutable state of a run of `experiment`.

    Attributes:
        state: The server's state. Its leaves are as the executor returned them, so they may be
            device arrays.
        lowerings: The lowerings that the executor has used.
        client_metrics: For each scalar that clients output, its last value by client index.
        client_scores: For each metric of the last evaluation, the client ids and their scores.
        has_trained: Whether any round has aggregated an update.
        consecutive_drop_count: The clients dropped for non-finite results since one last trained.
    """

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.state = experiment.runtime.run(experiment.process.initialize).value
        self.client_states = experiment.create_client_states()
        self.scheduler_state = SchedulerState()
        self.lowerings: set[str] = set()
        self.client_metrics = {"rounds_sampled": np.zeros(len(experiment.client_ids))}
        self.client_scores: dict[str, tuple[Sequence[str], Array]] = {}
        self.has_trained = False
        self.consecutive_drop_count = 0
        self._last_cohort_size = 0
        self._launcher = RoundLauncher(experiment, self.client_states)

    @property
    def weights(self) -> Any:
        return get_model_weights(self.state)

    def run_round(self, round_: int) -> Metrics:
        """Runs round `round_`, counted from 1, and returns its metrics."""
        start_time, experiment = time.perf_counter(), self.experiment
        cohort, self.scheduler_state, outcome = self._launcher.run_round(
            round_, self.state, self.scheduler_state
        )
        metrics = self._unpack_result(outcome.value, cohort.clients)
        metrics |= self._compute_byte_metrics(outcome.traffic, len(cohort.clients))
        self._last_cohort_size = len(cohort.clients)
        self.lowerings.update(outcome.lowerings)
        np.add.at(self.client_metrics["rounds_sampled"], cohort.clients, 1.0)
        if experiment.participation.is_timed:
            metrics["clients/absent"] = cohort.absent_count
            metrics["time/simulated_s"] = self.scheduler_state.clock
            metrics["clients/dropped"] = metrics.get("clients/dropped", 0) + cohort.absent_count
        if experiment.accountant:
            metrics["privacy/epsilon"] = experiment.accountant.compute_epsilon(round_)
        return metrics | {"time/round_s": time.perf_counter() - start_time}

    def evaluate_model(self) -> Metrics:
        """Runs every evaluation. After round 0, a personal model counts only if it has trained."""
        recipe, metrics = self.experiment.recipe, Metrics()
        has_private_state = bool(recipe and keras.tree.flatten(recipe.client_state))
        skips_untrained = has_private_state and self.client_metrics["rounds_sampled"].any()
        for evaluation in self.experiment.evaluations:
            if skips_untrained and evaluation.train_indices is not None:
                metrics |= self._evaluate_trained_clients(evaluation)
            else:
                metrics |= self._run_evaluation(evaluation)
        return metrics

    def check_progress(self, round_: int, metrics: Metrics) -> None:
        """Updates the progress counters from the `metrics` of `round_`.

        Raises:
            RunFailedError: If `MAX_CONSECUTIVE_DROPS` clients in a row gave non-finite results, or
                if `round_` is the last and no round has aggregated an update.
        """
        if metrics.get("clients/trained", self._last_cohort_size):
            self.has_trained |= bool(metrics.get("clients/aggregated", 1))
            self.consecutive_drop_count = 0
        else:
            self.consecutive_drop_count += int(
                metrics.get("clients/dropped", 0) - metrics.get("clients/absent", 0)
            )
        ends_untrained = round_ == self.experiment.config.rounds and not self.has_trained
        if self.consecutive_drop_count < MAX_CONSECUTIVE_DROPS and not ends_untrained:
            return
        if not self.consecutive_drop_count:
            raise RunFailedError("No round had enough clients with data. Sample more clients.")
        raise RunFailedError(
            f"By round {round_}, the last {self.consecutive_drop_count} clients with data had all "
            "returned NaN or infinity. Lower client_optimizer.lr, or check the data for missing "
            "values."
        )

    def _evaluate_trained_clients(self, evaluation: EvaluationPlan) -> Metrics:
        client_sizes = self.experiment.participation.client_sizes
        is_trained = np.zeros(len(client_sizes), bool)
        is_trained[self.client_states.clients] = True
        restricted = restrict_to_trained(evaluation, is_trained, client_sizes)
        if restricted.client_ids:
            metrics = self._run_evaluation(restricted)
        else:  # without NaN, the last logged value of each metric would be that of step 0
            metrics = dict.fromkeys(self._run_evaluation(evaluation, masks_scores=True), np.nan)
        if evaluation.prefix == "eval":
            unscored_count = len(evaluation.client_ids) - len(restricted.client_ids)
            metrics[UNSCORED_CLIENTS] = float(unscored_count)
        return metrics

    def _run_evaluation(self, evaluation: EvaluationPlan, masks_scores: bool = False) -> Metrics:
        """Runs `evaluation`, and updates `client_scores`: with NaN if `masks_scores` is set."""
        arguments = self.weights, evaluation.build_argument(self.client_states)
        scores = self.experiment.runtime.run(evaluation.program, arguments, allocate_aligned).value
        result_type: Any = evaluation.program.type_signature.result
        stacked_scores = _stack_client_values(scores["clients"], result_type["clients"])
        per_client = {name: np.asarray(column) for name, column in stacked_scores.items()}
        if evaluation.prefix != ATTACK_PREFIX:
            for name, column in per_client.items():
                recorded = np.full(len(column), np.nan) if masks_scores else column
                self.client_scores[f"{evaluation.prefix}/{name}"] = evaluation.client_ids, recorded
        return evaluation.compute_metrics(scores["pooled"], per_client)

    def _unpack_result(self, result: Any, clients: Array) -> Metrics:
        """Stores the state and the clients' outputs in `result`, and returns its server metrics."""
        process, metrics = self.experiment.process, Metrics()
        result_type = process.next.type_signature.result
        is_state = process.state_type.is_assignable_from(result_type)
        if is_state or not isinstance(result_type, StructType):
            self.state = result
            return metrics
        self.state, *outputs = get_ordered_members(result, result_type)
        for output, output_type in zip(outputs, result_type.members[1:], strict=True):
            if varies_by_client(output_type):
                columns = _stack_client_values(output, output_type)
                is_round_applied = metrics.get("clients/aggregated") != 0
                self._record_client_outputs(columns, clients, is_round_applied)
            else:
                scalars = iterate_numeric_leaves(output, rank=0)
                metrics.update((name, float(value)) for name, value in scalars)
        return metrics

    def _record_client_outputs(self, columns: Any, clients: Array, is_round_applied: bool) -> None:
        """Commits the member `state` of `columns`, and stores their scalars in `client_metrics`."""
        if isinstance(columns, Mapping) and "state" in columns:
            columns = dict(columns)
            is_updated = columns.pop("is_state_updated", True) if self.experiment.recipe else True
            is_committed = np.logical_and(np.asarray(is_updated), is_round_applied)
            self._commit_states(clients, columns.pop("state"), is_committed)
        for name, column in iterate_numeric_leaves(columns, rank=1):
            if name not in self.client_metrics:
                # Widening float32 would add spurious digits to clients.csv.
                dtype = np.float32 if column.dtype == np.float32 else float
                self.client_metrics[name] = np.full(len(self.experiment.client_ids), np.nan, dtype)
            self.client_metrics[name][clients] = column

    def _commit_states(self, clients: Array, states: Any, is_committed: Any) -> None:
        """Commits the rows of `states` where `is_committed`, so that only those have an entry."""
        if np.all(is_committed):
            self.client_states.commit_states(clients, states)
        elif np.any(is_committed):
            self.client_states.commit_updated_states(clients, states, is_committed)
        else:
            self.client_states.reset_result_budget()

    def _compute_byte_metrics(self, traffic: Traffic, cohort_size: int) -> Metrics:
        down_correction, up_correction = self.experiment.participation.byte_corrections
        metrics = {
            "bytes/up": float(traffic.up[0] + up_correction * cohort_size),
            "bytes/down": float(traffic.down[0] + down_correction * cohort_size),
        }
        for level in range(1, len(traffic.up)):
            metrics[f"bytes/level_{level}/up"] = traffic.up[level]
            metrics[f"bytes/level_{level}/down"] = traffic.down[level]
        return metrics


def iterate_numeric_leaves(value: Any, rank: int, path: str = "") -> Iterator[tuple[str, Array]]:
    """Yields the path and the host array of each numeric leaf of `value` that has `rank` axes."""
    if struct := unpack_struct(value):
        for index, (name, member) in enumerate(zip(struct[0], struct[1], strict=True)):
            parent = path or ("output" if name is None else "")
            member_path = f"{parent}/{name or index}" if parent else str(name)
            yield from iterate_numeric_leaves(member, rank, member_path)
    elif np.ndim(value) == rank and (array := np.asarray(value)).dtype.kind in "biuf":
        yield path or "output", array


def _stack_client_values(value: Any, federated_type: Any) -> Any:
    """Stacks the clients' values along a leading axis. A leaf of unknown shape becomes `None`."""
    if isinstance(value, Stacked):
        return value.value
    member_type: Type = federated_type.member
    rows = [flatten_value(client_value, member_type) for client_value in value]
    columns = (
        np.array([row[index] for row in rows]) if has_static_shapes(leaf_type) else None
        for index, leaf_type in enumerate(flatten_type(member_type))
    )
    return unflatten_value(columns, member_type)
