"""Starts each round on the executor. On a device, it starts the next one before it waits."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from fedexp.core.types.definitions import FederatedType
from fedexp.experiment.build.client_inputs import STATES_PARAMETER
from fedexp.experiment.build.client_states import ClientStateStore
from fedexp.experiment.build.experiment import Experiment
from fedexp.runtime.outcome import DeviceRuntime, Outcome, PendingCall
from fedexp.simulation.cohort_schedulers import Cohort, SchedulerState


class _StartedRound(NamedTuple):
    number: int
    cohort: Cohort
    scheduler_state: SchedulerState  # after the round
    call: PendingCall


class RoundLauncher:
    """Runs the rounds of `experiment`.

    While a device runs round r, the host plans and enqueues round r + 1, which it discards if the
    run stops. That needs a round to depend on the previous one only through the server's state.
    """

    def __init__(self, experiment: Experiment, client_states: ClientStateStore) -> None:
        self._experiment, self._client_states = experiment, client_states
        runtime = experiment.runtime
        self._device_runtime = runtime if isinstance(runtime, DeviceRuntime) else None
        self._can_run_ahead = (
            self._device_runtime is not None
            and self._device_runtime.find_incompatibility(experiment.process.next) is None
            and isinstance(experiment.process.state_type, FederatedType)
            and STATES_PARAMETER not in experiment.client_parameters
        )
        self._next_round: _StartedRound | None = None

    def run_round(
        self, number: int, state: Any, scheduler_state: SchedulerState
    ) -> tuple[Cohort, SchedulerState, Outcome]:
        """Returns the cohort of round `number`, the scheduler's next state, and the outcome."""
        started, self._next_round = self._next_round, None
        if started is None or started.number != number:
            started = self._start_round(number, state, scheduler_state)
        config = self._experiment.config
        # An evaluation would wait for the next round, whose time/round_s would omit that time.
        is_evaluated = self._experiment.evaluations and number % config.evaluation["every"] == 0
        if self._can_run_ahead and number < config.rounds and not is_evaluated:
            with suppress(Exception):  # it is raised again in that round, after this one is logged
                next_state = started.call.first_part
                self._next_round = self._start_round(
                    number + 1, next_state, started.scheduler_state
                )
        return started.cohort, started.scheduler_state, started.call.wait_for_outcome()

    def _start_round(
        self, number: int, state: Any, scheduler_state: SchedulerState
    ) -> _StartedRound:
        experiment, states = self._experiment, self._client_states
        scheduler_state = replace(scheduler_state, in_flight=list(scheduler_state.in_flight))
        cohort = experiment.participation.scheduler.schedule_round(number, scheduler_state)
        arguments = (state, *experiment.build_round_arguments(number, cohort, states))
        if self._device_runtime:
            call = self._device_runtime.start_call(experiment.process.next, arguments)
        else:
            outcome = experiment.runtime.run(
                experiment.process.next, arguments, states.allocate_result
            )
            call = PendingCall(None, lambda: outcome)
        return _StartedRound(number, cohort, scheduler_state, call)
