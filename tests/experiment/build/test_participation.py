"""Cohorts and the simulated clock under `conditions=realistic`."""

import numpy as np
import pytest
from support import assert_same, train_experiment

from fedexp.simulation.cohort_schedulers import Cohort, SchedulerState

REALISTIC = "+experiment=quickstart model=linear conditions=realistic"


def test_round_with_stragglers_weights_partial_updates_by_row_count():
    training, (metrics,) = train_experiment(
        f"{REALISTIC} conditions.stragglers=1 conditions.spread=0 conditions.dropout=0.3 "
        "composition.epochs=5 rounds=1"
    )
    assert metrics["clients/dropped"] == metrics["clients/absent"] > 0
    assert metrics["clients/absent"] == 10 - metrics["clients/trained"]
    experiment = training.experiment
    cohort = experiment.participation.scheduler.schedule_round(1, SchedulerState())
    initial_state, client_kernels = experiment.process.initialize(), []
    for index in range(len(cohort.clients)):
        single_client = Cohort(*(column[[index]] for column in cohort[:3]))
        arguments = experiment.build_round_arguments(1, single_client, training.client_states)
        outcome = experiment.runtime.run(experiment.process.next, (initial_state, *arguments))
        client_kernels.append(outcome.value[0].weights.trainable[0])
    row_counts = experiment.train.sizes[cohort.clients]
    expected_kernel = np.average(client_kernels, axis=0, weights=row_counts)
    assert_same(training.weights.trainable[0], expected_kernel, 1e-5)
    rows_read = experiment.participation.compute_round_info(1, cohort)["passes"] * row_counts
    assert np.all(np.abs(rows_read - cohort.shares * 5 * row_counts) <= 20)
    assert metrics["time/simulated_s"] == pytest.approx(rows_read.max() / 1000, abs=0.005)


def test_fedbuff_with_unequal_speeds_takes_less_simulated_time_for_equal_download():
    overrides = f"{REALISTIC} conditions.spread=1 rounds=15"
    fedbuff, fedbuff_history = train_experiment(f"{overrides} process=fedbuff")
    _, fedavg_history = train_experiment(f"{overrides} process=fedavg")
    assert fedbuff.evaluate_model()["eval/accuracy"] > 0.85
    assert fedbuff_history[-1]["time/simulated_s"] < 0.6 * fedavg_history[-1]["time/simulated_s"]
    assert fedbuff_history[-1]["bytes/down"] == fedavg_history[-1]["bytes/down"]
