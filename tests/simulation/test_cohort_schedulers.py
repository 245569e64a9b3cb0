import numpy as np

from fedexp.simulation.cohort_schedulers import (
    BufferedScheduler,
    SchedulerState,
    SynchronousScheduler,
)
from fedexp.simulation.samplers import create_full_sampler
from fedexp.simulation.system_model import SystemModel


def compute_durations_from_index(round_, clients, shares):
    return (clients + 1.0) * shares


def test_synchronous_scheduler_advances_clock_by_the_slowest_client():
    scheduler = SynchronousScheduler(
        create_full_sampler(9), SystemModel(0, dropout=0.5), compute_durations_from_index
    )
    state = SchedulerState()
    cohorts = [scheduler.schedule_round(round_, state) for round_ in (1, 2)]
    assert state.clock == sum(cohort.clients.max() + 1 for cohort in cohorts)
    assert all(0 < cohort.absent_count == 9 - len(cohort.clients) for cohort in cohorts)


def test_buffered_scheduler_returns_updates_in_arrival_order():
    scheduler = BufferedScheduler(
        np.array([0, 2, 9]), 1, 3, 4, SystemModel(0), compute_durations_from_index
    )
    state = SchedulerState()
    actual = []
    for round_ in range(1, 15):
        cohort = scheduler.schedule_round(round_, state)
        actual.append((state.clock, *cohort.clients, *cohort.staleness, cohort.absent_count))
    assert actual[:5] == [(1, 0, 0, 0), (2, 0, 0, 0), (3, 2, 2, 0), (3, 0, 1, 0), (4, 0, 0, 0)]
    assert [time for time, *_, absent_count in actual if absent_count] == [
        10
    ]  # client 9 was too stale


def test_buffered_scheduler_never_repeats_a_client_in_a_cohort():
    scheduler, state = (
        BufferedScheduler(np.arange(6), 5, 6, 3, SystemModel(0, 0.3), compute_durations_from_index),
        SchedulerState(),
    )
    for cohort in (scheduler.schedule_round(round_, state) for round_ in range(1, 30)):
        assert len(set(cohort.clients)) == 5
        assert cohort.staleness.max() <= 3
